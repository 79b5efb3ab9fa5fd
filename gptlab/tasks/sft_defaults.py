"""A fine-tune's default length, learning rate and loader, each with its reason."""

import math
from dataclasses import replace

from gptlab.config.compose import Request
from gptlab.config.schema import DataConfig, OptimConfig, TrainConfig, TrainingConfig
from gptlab.datasets.workload import usual_batch_size
from gptlab.errors import UserError
from gptlab.model.shape import BaseShape
from gptlab.model.workload import Workload
from gptlab.optim.rules import rule_for
from gptlab.planning.hyperparameters import ENDS_EARLY, has_length, may_end_early, rounded
from gptlab.planning.plan import Situation
from gptlab.planning.settings import Notes

EPOCHS, MOST_EPOCHS, FEWEST_STEPS = 3, 6, 50
# In a short answer, such as a label or a row of JSON, only a few tokens decide anything. Fifty steps teach
# its form, and leave those tokens half learned.
_SHORT_ANSWER_TOKENS, _FEWEST_SHORT_ANSWER_STEPS = 64, 100
_PLAIN_EPOCHS = 2  # on raw text, a third epoch overfits
_TRIAL_STEPS = 3
_TOKEN_LR_GAIN = 10  # an adapter's change is the product of two matrices, and a row's is its steps alone
_WORTH_GATHERING = 0.08  # of the tokens; to share them, a GPU copies every key and value


def settle_length(situation: Situation, examples: int, workload: Workload, notes: Notes) -> TrainingConfig:
    """How long the run is, how often it validates, and how long its sample answers are."""
    train = situation.request.config.train
    if situation.trial:
        notes.warn(
            "With no length given, this is a SHORT TRIAL of the set-up. Use gpu=auto, or give train.epochs."
        )
        train = replace(train, max_steps=notes.decide("train.max_steps", _TRIAL_STEPS, "for a short trial"))
    elif not has_length(train):
        epochs = _usual_epochs(train, examples, workload, preferences=situation.data.preferences)
        train = replace(train, epochs=notes.decide("train.epochs", float(epochs), "suits this many examples"))
    elif may_end_early(train):
        train = replace(train, epochs=notes.decide("train.epochs", float(MOST_EPOCHS), ENDS_EARLY))
    if train.epochs and not has_validation_interval(train):
        every = 1.0 if train.epochs > 1 and examples < 2000 else 0.25
        train = replace(
            train, val_every_epochs=notes.decide("train.val_every_epochs", every, "to find the best")
        )
    answer_tokens = 64
    if not workload.plain:  # twice a mean answer
        answer_tokens = min(256, max(64, 32 * math.ceil(workload.mean_tokens * workload.label_share / 16)))
    sample_tokens = notes.settle(
        "train.sample_tokens", train.sample_tokens, answer_tokens, "room for most answers"
    )
    return replace(train, sample_tokens=sample_tokens)


def has_validation_interval(train: TrainingConfig) -> bool:
    return bool(train.val_every != "auto" or train.val_every_minutes or train.val_every_epochs)


def _usual_epochs(train: TrainingConfig, examples: int, workload: Workload, *, preferences: bool) -> int:
    if examples >= 50_000:
        return 1
    if workload.plain:
        return _PLAIN_EPOCHS
    batch_size = usual_batch_size(examples) if train.batch_size == "auto" else train.batch_size
    is_short = workload.mean_tokens * workload.label_share <= _SHORT_ANSWER_TOKENS
    steps = _FEWEST_SHORT_ANSWER_STEPS if is_short and not preferences else FEWEST_STEPS
    return min(MOST_EPOCHS, max(EPOCHS, math.ceil(steps * batch_size / examples)))


def settle_optimizer(request: Request[TrainConfig], base: BaseShape, notes: Notes) -> OptimConfig:
    optim = request.config.optim
    if not rule_for(optim.rule_name).finetunes:
        if request.given("optim") or request.given("optim.name"):
            raise UserError(f"Fine-tuning does not support optim={optim.name}. Use optim=adamw or adamw8bit.")
        optim = replace(optim, name=notes.decide("optim.name", "adamw", "as pretrained models were trained"))
    usual = rule_for(optim.rule_name).defaults(base.d_model)
    if usual.adam_scale:
        lr = (2e-5 if base.method == "full" else 3e-4) * (2048 / max(256, base.d_model)) ** 0.5
        reason = f"usual for {base.method}, and lower for wider models"
    else:
        lr, reason = usual.lr / 10, f"{usual.reason}; a tenth of it, for trained weights"
    lr = notes.settle("optim.lr", optim.lr, rounded(lr), reason)
    decay = notes.settle("optim.weight_decay", optim.weight_decay, 0.0, "the pretrained weights should stay")
    optim = replace(optim, lr=lr, weight_decay=decay)
    if base.token_rows and optim.embedding_lr == "auto":
        reason = "higher, for tokens that are new to the model"
        embedding_lr = notes.decide("optim.embedding_lr", rounded(_TOKEN_LR_GAIN * float(lr)), reason)
        optim = replace(optim, embedding_lr=embedding_lr)
    return optim


def settle_loader(
    situation: Situation, base: BaseShape, notes: Notes, *, needs_sharing: bool
) -> tuple[DataConfig, BaseShape]:
    """The base comes back with another workload if prefixes are not to be shared."""
    data, saved_share = situation.request.config.data, base.workload.saved_share
    if data.share_prefix is True and not data.packing:
        notes.warn("data.share_prefix=true has no effect with data.packing=false.")
    shares, reason = True, "wherever it is exact"
    saves_little = 0 < saved_share < _WORTH_GATHERING and not needs_sharing
    if data.share_prefix == "auto" and situation.hardware.kind == "cuda" and saves_little:
        shares, reason = False, f"it would save {saved_share:.0%}, and cost a GPU as much"
        base = replace(base, workload=base.workload.unshared())
    data = replace(
        data,
        share_prefix=notes.settle("data.share_prefix", data.share_prefix, shares, reason),
        drop_last=notes.settle("data.drop_last", data.drop_last, False, "every example counts"),
        preload=notes.settle("data.preload", data.preload, False, "a step reads only a few examples"),
        workers=notes.settle("data.workers", data.workers, 0, "a step reads only a few examples"),
        pin_memory=notes.settle("data.pin_memory", data.pin_memory, False, "a step's examples are small"),
    )
    return data, base
