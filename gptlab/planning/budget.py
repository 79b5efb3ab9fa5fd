"""What a text can teach in a given number of tokens: what repeats are worth, and what keeps them useful.

The constants were fitted on 120 KB to 5 MB of prose and code, with models up to 4 × 192.
"""

import math
from dataclasses import replace

from gptlab.config.schema import TrainConfig
from gptlab.data.facts import DataFacts
from gptlab.errors import UserError
from gptlab.model.shape import GPTShape
from gptlab.planning.settings import Notes

# The loss law of Hoffmann et al. (2022), as refitted by Besiroglu et al. (2024), less its constant.
_A, _ALPHA, _B, _BETA = 482.0, 0.348, 2085.0, 0.366
# Muennighoff et al. (2023) let repeats lose their worth over 15 epochs. Small texts lose it sooner.
_REPEAT_EPOCHS = 6
# These three are values of `wear`.
_HARMLESS_WEAR = 4  # beyond it a model starts to learn its text by heart
_BIGRAM_WEAR = 6  # up to it, a text counts as fresh enough for a bigram start and a sampled softmax
_MOST_WEAR = 28  # beyond it no regularisation keeps up
_WIDEST_UNTIED = 384  # beyond it runs are long, and a second embedding costs more memory than it saves time
_SAMPLED_SHARE = 0.7  # the rest has the whole softmax, which sets the rare tokens right
_AVERAGED_SHARE, _LARGEST_AVERAGED = 0.2, 10**8  # a larger model has better uses for the memory


def excess_loss(shape: GPTShape, tokens: float, unique_tokens: int) -> float:
    """The scaling law's loss. It only ranks sizes, since its constants come from other models and text."""
    repeats = max(0.0, tokens / unique_tokens - 1)
    worth = min(tokens, unique_tokens) * (1 + _REPEAT_EPOCHS * (1 - math.exp(-repeats / _REPEAT_EPOCHS)))
    return _A / shape.matrix_parameters**_ALPHA + _B / max(1.0, worth) ** _BETA


def most_matrix_parameters(data: DataFacts) -> float:
    """The most weights that a regularised model can use: five a byte for 100 KB, and one for 100 MB."""
    return 100 * (data.train_tokens * data.bytes_per_token) ** 0.75


def wear(shape: GPTShape, data: DataFacts, tokens: float) -> float:
    """How much a text is overused: the epochs of a large character-level model that would overfit as much.

    Subwords are learned by heart sooner, and a model that is small for its text does that later. So does
    any model of a long text: from gigabytes up, four epochs are harmless (Muennighoff et al., 2023).
    """
    text_bytes = data.train_tokens * data.bytes_per_token
    slower = min(1.0, shape.parameters / text_bytes) ** 0.3 * min(1.0, 1e6 / text_bytes) ** 0.1
    return tokens / data.train_tokens * max(1.0, data.bytes_per_token) ** 0.75 * slower


def useful_epochs(shape: GPTShape, data: DataFacts) -> float:
    return float(max(1, round(_MOST_WEAR / wear(shape, data, data.train_tokens))))


def regularisation(worn: float) -> float:
    """A strength from 0 for fresh text, to about 1 where more epochs stop helping."""
    return min(1.5, math.log(max(1.0, worn / _HARMLESS_WEAR)) / math.log(6))


def settle_for_wear(
    config: TrainConfig, shape: GPTShape, data: DataFacts, worn: float, notes: Notes
) -> tuple[TrainConfig, GPTShape]:
    """Fresh text gets a head start, and repeated text gets dropout, noise and averaged weights."""
    model, strength = config.model, regularisation(worn)
    reason = "the text is repeated" if strength else "for new weights on repeated text only"
    dropout = notes.settle("model.dropout", model.dropout, round(0.1 * strength, 2), reason)
    attention, why = 2 * dropout, reason
    noise = round(0.12 * strength, 2) if data.bytes_per_token > 2 else 0.0  # for subwords only
    if model.dropout != "auto":
        attention, noise, why = dropout, 0.0, "model.dropout was given"

    untie = worn < _BIGRAM_WEAR and shape.d_model <= _WIDEST_UNTIED and shape.arch == "modern"
    untie = untie if model.bigram_start == "auto" else model.bigram_start
    tied = notes.settle("model.tied", model.tied, not untie, "untied for a bigram start alone")
    if model.bigram_start is True and (tied or config.init):
        other = "init" if config.init else "model.tied=true"
        raise UserError(f"model.bigram_start=true sets two new embeddings, and {other} does not. Drop one.")
    why_start = "it suits a small, untied model on fresh text"
    start = untie and not (tied or config.init)
    start = notes.settle("model.bigram_start", model.bigram_start, start, why_start)
    share = _AVERAGED_SHARE if strength > 0 and shape.parameters < _LARGEST_AVERAGED else 0.0
    average = notes.settle("train.average", config.train.average, share, "for a small model on repeated text")
    shape = replace(
        shape,
        tied=tied,
        dropout=dropout,
        attention_dropout=notes.settle("model.attention_dropout", model.attention_dropout, attention, why),
        token_noise=notes.settle("model.token_noise", model.token_noise, noise, why),
    )
    model, train = replace(model, bigram_start=start), replace(config.train, average=average)
    return replace(config, model=model, train=train), shape


def settle_sampled_softmax(
    config: TrainConfig, shape: GPTShape, usual_batch_size: int, worn: float, notes: Notes
) -> TrainConfig:
    """On one CPU it makes steps quicker. Each step learns a little less, so it pays only in a time limit."""
    train = config.train
    tokens = shape.context * (usual_batch_size if train.batch_size == "auto" else train.batch_size)
    fresh = train.max_time and not (train.max_steps or config.init) and worn <= _BIGRAM_WEAR
    costly = shape.vocab_size * shape.d_model >= shape.matrix_parameters and shape.vocab_size >= 2 * tokens
    share = _SAMPLED_SHARE if fresh and costly and not train.label_smoothing else 0.0
    reason = "where the time is short, and the output layer takes most of it"
    share = notes.settle("train.sampled_softmax", train.sampled_softmax, share, reason)
    return replace(config, train=replace(train, sampled_softmax=share))
