"""The defaults of pretraining and of supervised fine-tuning."""

import math
from dataclasses import replace

from gptlab.config.compose import Request
from gptlab.config.schema import (
    OptimConfig,
    TrainConfig,
    TrainingConfig,
)
from gptlab.errors import UserError
from gptlab.model.spec import BaseShape, ModelSpec
from gptlab.optim.rules import rule_for
from gptlab.planning.hyperparameters import default_step_size, has_length, rounded
from gptlab.planning.plan import Situation, TaskDefaults
from gptlab.planning.settings import (
    Notes,
)
from gptlab.planning.sizing import settle_shape
from gptlab.planning.speed import arithmetic_tokens_per_second, matrix_seconds

_TRIAL_SECONDS, _TRIAL_MOST_STEPS, _TRIAL_FEWEST_STEPS = 30, 20, 3
_SHORTEST_CONTEXT = 16
_REASON = "for a short trial"


class PretrainRecipe:
    def defaults(self, situation: Situation, notes: Notes) -> TaskDefaults:
        config, hardware, data = situation.request.config, situation.hardware, situation.data
        # All the ranks count as one faster device, for sizing a model to the time there is.
        together = replace(hardware, peak_flops=hardware.peak_flops * situation.ranks)
        shape = settle_shape(config, together, situation.capacity_bytes, data, notes)
        step_size = default_step_size(shape, data, config.train.epochs)
        if situation.trial:
            return _shrink_to_trial(situation, shape, step_size, notes)
        return TaskDefaults(config, shape, step_size)

    def footprint(self, config: TrainConfig, spec: ModelSpec) -> int:
        return 0


def _shrink_to_trial(situation: Situation, shape: ModelSpec, step_size: int, notes: Notes) -> TaskDefaults:
    """Cut the run down to about `_TRIAL_SECONDS`. Given values stay."""
    request, hardware, config = situation.request, situation.hardware, situation.request.config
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
    step_size = min(step_size, _power_of_two(max(2, step_tokens // shape.context)))
    sequences = step_size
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
    return TaskDefaults(replace(config, train=train, optim=optim), shape, step_size)


def _power_of_two(at_most: int) -> int:
    return 2 ** (at_most.bit_length() - 1)


EPOCHS, MOST_EPOCHS, FEWEST_STEPS = 3, 6, 50
_SFT_TRIAL_STEPS = 3


class SFTRecipe:
    def defaults(self, situation: Situation, notes: Notes) -> TaskDefaults:
        config, base, examples = situation.request.config, situation.base, situation.data.examples
        assert base and examples
        notes.settle(
            "train.seq_len", config.train.seq_len, base.context, "the longest example, within a limit"
        )
        optim = _sft_optimizer(situation.request, base, notes)
        train, data = _sft_length(situation, examples, notes), config.data
        data = replace(
            data,
            drop_last=notes.settle("data.drop_last", data.drop_last, False, "every example counts"),
            preload=notes.settle("data.preload", data.preload, False, "a step reads only a few examples"),
            workers=notes.settle("data.workers", data.workers, 0, "a step reads only a few examples"),
            pin_memory=notes.settle("data.pin_memory", data.pin_memory, False, "a step's examples are small"),
        )
        config = replace(config, train=train, optim=optim, data=data)
        return TaskDefaults(config, base, sft_step_size(examples), preload_in_host=True)

    def footprint(self, config: TrainConfig, spec: ModelSpec) -> int:
        return 0


def sft_step_size(examples: int) -> int:
    return min(examples, 8 if examples < 2000 else 16 if examples < 20_000 else 32)


def _sft_length(situation: Situation, examples: int, notes: Notes) -> TrainingConfig:
    train = situation.request.config.train
    step_size = sft_step_size(examples) if train.batch_size == "auto" else train.batch_size
    if situation.trial:
        notes.warn(
            "With no length given, this is a SHORT TRIAL of the set-up. Use gpu=auto, or give train.epochs."
        )
        train = replace(
            train, max_steps=notes.decide("train.max_steps", _SFT_TRIAL_STEPS, "for a short trial")
        )
    elif not has_length(train):
        enough = max(EPOCHS, math.ceil(FEWEST_STEPS * step_size / examples))
        epochs = 1 if examples >= 50_000 else min(MOST_EPOCHS, enough)
        train = replace(train, epochs=notes.decide("train.epochs", float(epochs), "suits this many examples"))
    if train.val_every == "auto" and train.epochs and not (train.val_every_minutes or train.val_every_epochs):
        every = 1.0 if train.epochs > 1 and examples < 2000 else 0.25
        train = replace(
            train, val_every_epochs=notes.decide("train.val_every_epochs", every, "to find the best")
        )
    sample_tokens = notes.settle("train.sample_tokens", train.sample_tokens, 64, "a short answer")
    return replace(train, sample_tokens=sample_tokens)


def _sft_optimizer(request: Request[TrainConfig], base: BaseShape, notes: Notes) -> OptimConfig:
    optim = request.config.optim
    if not rule_for(optim.rule_name).finetunes:
        if request.given("optim") or request.given("optim.name"):
            raise UserError(f"Fine-tuning does not support optim={optim.name}. Use optim=adamw or adamw8bit.")
        optim = replace(optim, name=notes.decide("optim.name", "adamw", "as pretrained models were trained"))
    usual = rule_for(optim.rule_name).defaults(base.d_model)
    lr, reason = usual.lr / 10, f"{usual.reason}; a tenth of it, for trained weights"
    if usual.adam_scale:
        lr = (2e-5 if base.method == "full" else 3e-4) * (2048 / max(256, base.d_model)) ** 0.5
        reason = f"usual for {base.method}, and lower for wider models"
    lr = notes.settle("optim.lr", optim.lr, rounded(lr), reason)
    decay = notes.settle("optim.weight_decay", optim.weight_decay, 0.0, "the pretrained weights should stay")
    return replace(optim, lr=lr, weight_decay=decay)
