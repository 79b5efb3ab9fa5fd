"""Pretraining: a native GPT learns to predict each next token of a text.

Torch is imported inside the methods that need it, since `prepare` reads a corpus in little memory without it.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from gptlab.data.documents import Watcher, unwatched
from gptlab.datasets.text import TextDataset
from gptlab.planning.budget import (
    regularisation,
    settle_for_wear,
    settle_sampled_softmax,
    useful_epochs,
    wear,
)
from gptlab.planning.hyperparameters import (
    ENDS_EARLY,
    LARGE_TEXT_TOKENS,
    MAX_EPOCHS,
    has_length,
    may_end_early,
    pretrained_epochs,
)
from gptlab.planning.plan import Situation, TaskDefaults
from gptlab.planning.settings import Notes
from gptlab.planning.sizing import (
    expected_tokens,
    settle_shape,
    usual_batch_size,
)
from gptlab.planning.speed import arithmetic_tokens_per_second, matrix_seconds
from gptlab.runs.resume import Start
from gptlab.tasks.task import Task

if TYPE_CHECKING:
    from torch import Tensor

    from gptlab.data.batches import Windows
    from gptlab.data.examples.batch import MicroBatch
    from gptlab.engine.causal_lm import CausalLM
    from gptlab.tasks.task_engine import TaskEngine

_TRIAL_SECONDS, _TRIAL_MOST_STEPS, _TRIAL_FEWEST_STEPS = 30, 20, 3
_SHORTEST_CONTEXT = 16
_REASON = "for a short trial"


class Pretrain(Task[TextDataset, "Windows"]):
    recordable = True

    def data(self, start: Start, watcher: Watcher = unwatched, *, reread: bool = False) -> TextDataset:
        return TextDataset.read(start, watcher, reread=reread)

    def defaults(self, situation: Situation, notes: Notes) -> TaskDefaults:
        config, hardware, data = situation.request.config, situation.hardware, situation.data
        # All the ranks count as one faster device, for sizing a model to the time there is.
        together = replace(hardware, peak_flops=hardware.peak_flops * situation.ranks)
        shape = settle_shape(config, together, situation.capacity_bytes, data, notes)
        epochs, reason = None, ENDS_EARLY
        if config.init and not (has_length(config.train) or situation.trial):
            epochs, reason = pretrained_epochs(shape, data), "suits trained weights and this much text"
        elif may_end_early(config.train):
            epochs = MAX_EPOCHS if config.init else useful_epochs(shape, data)
        if epochs:
            train = replace(config.train, epochs=notes.decide("train.epochs", float(epochs), reason))
            spaced = train.val_every != "auto" or train.val_every_minutes or train.val_every_epochs
            if config.init and epochs > 1 and data.train_tokens < LARGE_TEXT_TOKENS and not spaced:
                every = notes.decide("train.val_every_epochs", 0.5, "trained weights can overfit early")
                train = replace(train, val_every_epochs=every)
            config = replace(config, train=train)
        tokens = expected_tokens(config, shape, together, data)
        # Trained weights are held back by their low learning rate, and were not trained with dropout.
        worn = 0.0 if config.init or situation.trial else wear(shape, data, tokens)
        config, shape = settle_for_wear(config, shape, data, worn, notes)
        made = TaskDefaults(config, shape, usual_batch_size(config, shape, data, tokens))
        if situation.trial:
            return _shrink_to_trial(situation, made, notes)
        if hardware.kind == "cpu" and situation.ranks == 1:
            config = settle_sampled_softmax(config, shape, made.global_batch_size, worn, notes)
        return made._replace(config=config, regularisation=regularisation(worn))

    def prepare_batch(self, batch: Windows, engine: TaskEngine[TextDataset]) -> Windows:
        """The steps of `train.sampled_softmax` get their part of the vocabulary."""
        from gptlab.model.sampled_softmax import draw_candidates

        train = engine.config.train
        if not engine.model.training or engine.share_done >= float(train.sampled_softmax):
            return batch
        seed = hash((train.seed, engine.step))
        return batch._replace(candidates=draw_candidates(batch.targets, engine.model.spec.vocab_size, seed))

    def loss(self, model: CausalLM, micro_batch: MicroBatch, smoothing: float) -> Tensor:
        from gptlab.model.sampled_softmax import sampled_cross_entropy

        (windows,) = micro_batch
        hidden = model.at_targets(windows)
        if not windows.candidates:
            return model.cross_entropy(hidden, windows.targets, smoothing)
        return sampled_cross_entropy(
            hidden, model.output_weight, windows.targets, windows.candidates, model.loss.chunk_tokens
        )


def _shrink_to_trial(situation: Situation, usual: TaskDefaults, notes: Notes) -> TaskDefaults:
    """Cut the run down to about `_TRIAL_SECONDS`. Given values stay."""
    request, hardware = situation.request, situation.hardware
    config, shape, global_batch_size = usual.config, usual.shape, usual.global_batch_size
    train, gpu, optim = config.train, config.gpu, config.optim
    notes.warn(
        "With no length given, this is a SHORT TRIAL of the set-up, not a trained model. For a real run, "
        "use gpu=auto or give train.max_steps, train.epochs or train.max_time."
    )
    chosen = request.given("optim") or request.given("optim.name")
    if not chosen and matrix_seconds(shape, hardware, optim.rule_name) > _TRIAL_SECONDS / _TRIAL_MOST_STEPS:
        optim = replace(optim, name=notes.decide("optim.name", "adamw", _REASON))

    tokens = int(_TRIAL_SECONDS * arithmetic_tokens_per_second(shape, hardware, compiled=False))
    step_tokens = tokens // _TRIAL_MOST_STEPS
    global_batch_size = min(global_batch_size, _power_of_two(max(2, step_tokens // shape.context)))
    sequences = global_batch_size
    if train.batch_size != "auto":
        sequences = train.batch_size
    else:
        if gpu.batch_size != "auto" and request.given("gpu.batch_size"):
            sequences = max(sequences, gpu.batch_size)
        if gpu.accumulation != "auto":
            sequences *= gpu.accumulation
    context = _power_of_two(max(_SHORTEST_CONTEXT, step_tokens // sequences))
    if train.seq_len == "auto" and context < shape.context:
        shape = replace(shape, context=notes.decide("train.seq_len", context, _REASON))

    steps = min(_TRIAL_MOST_STEPS, max(_TRIAL_FEWEST_STEPS, tokens // (sequences * shape.context)))
    train = replace(
        train,
        max_steps=notes.decide("train.max_steps", steps, _REASON),
        val_every=notes.settle("train.val_every", train.val_every, 0, _REASON),
        val_tokens=notes.settle("train.val_tokens", train.val_tokens, max(512, tokens // 4), _REASON),
        sample_tokens=notes.settle("train.sample_tokens", train.sample_tokens, 16, _REASON),
    )
    return TaskDefaults(replace(config, train=train, optim=optim), shape, global_batch_size)


def _power_of_two(at_most: int) -> int:
    return 2 ** (at_most.bit_length() - 1)
