"""The defaults of fine-tuning, where they differ from those of pretraining."""

import math
from dataclasses import replace

from gptlab.config.compose import Request
from gptlab.config.schema import TrainConfig
from gptlab.errors import UserError
from gptlab.model.base_shape import BaseShape
from gptlab.planning.length import has_length
from gptlab.planning.notes import Notes

EPOCHS, MOST_EPOCHS, FEWEST_STEPS = 3, 6, 50
TRIAL_STEPS = 3


def default_step_size(examples: int) -> int:
    return min(examples, 8 if examples < 2000 else 16 if examples < 20_000 else 32)


def settle_tuning(
    request: Request[TrainConfig], shape: BaseShape, examples: int, notes: Notes, *, trial: bool
) -> Request[TrainConfig]:
    """The request with fine-tuning's own choices in place of `auto`."""
    config = request.config
    train, optim = config.train, config.optim
    if optim.name == "muon":
        if request.given("optim") or request.given("optim.name"):
            raise UserError("Fine-tuning does not support optim=muon. Use optim=adamw or adamw8bit.")
        optim = replace(optim, name=notes.decide("optim.name", "adamw", "as pretrained models were trained"))
    step_size = default_step_size(examples) if train.batch_size == "auto" else train.batch_size
    if trial:
        notes.warn(
            "With no length given, this is a SHORT TRIAL of the set-up. Use gpu=auto, or give train.epochs."
        )
        train = replace(train, max_steps=notes.decide("train.max_steps", TRIAL_STEPS, "for a short trial"))
    elif not has_length(train):
        epochs = (
            1
            if examples >= 50_000
            else min(MOST_EPOCHS, max(EPOCHS, math.ceil(FEWEST_STEPS * step_size / examples)))
        )
        train = replace(train, epochs=notes.decide("train.epochs", float(epochs), "suits this many examples"))
    if train.val_every == "auto" and train.epochs and not (train.val_every_minutes or train.val_every_epochs):
        every = 1.0 if train.epochs > 1 and examples < 2000 else 0.25
        train = replace(
            train, val_every_epochs=notes.decide("train.val_every_epochs", every, "to find the best")
        )
    train = replace(
        train, sample_tokens=notes.settle("train.sample_tokens", train.sample_tokens, 64, "a short answer")
    )

    usual = 2e-5 if shape.method == "full" else 3e-4
    rate = float(f"{usual * (2048 / max(256, shape.d_model)) ** 0.5:.2g}")
    lr = notes.settle("optim.lr", optim.lr, rate, f"usual for {shape.method}, and lower for wider models")
    decay = notes.settle("optim.weight_decay", optim.weight_decay, 0.0, "the pretrained weights should stay")
    data = replace(config.data, drop_last=False, preload=False, workers=0, pin_memory=False)
    return replace(
        request,
        config=replace(config, train=train, optim=replace(optim, lr=lr, weight_decay=decay), data=data),
    )
