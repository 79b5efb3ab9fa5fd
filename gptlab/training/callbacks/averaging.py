"""`train.average`: a moving average of the weights, which validation sees in their place."""

from itertools import takewhile
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from gptlab.training.callbacks.control import Control

_SCALE, _STEP = 0.9, 0.1
_TRIALS = 4  # on the fixed part, before the last validation


class Averaging(Callback):
    """Training never reads the average. It must follow `Samples`, and come before anything that saves.

    While the learning rate is high the average is much the better model. The decay closes most of that gap,
    so the last validation first tries both on its fixed part, and goes on with the winner. A model that has
    seen its text many times is too sure of itself, so the average's logits are first scaled to suit that part
    (temperature scaling; Guo et al., 2017).
    """

    def __init__(self, control: Control) -> None:
        self.control, self.module = control, control.module
        # By the names in a checkpoint's `state_dict`.
        self._average: dict[str, Tensor] = {}
        self._calibrated: dict[str, Tensor] = {}  # what the last validation had in place of some of those
        self._plain: dict[str, Tensor] = {}  # the trained weights, while the average stands in for them
        self._validated = False  # whether the last step was validated with the average

    def on_load_checkpoint(
        self, _trainer: Trainer, _module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._average = checkpoint["gptlab"].get("average", {})

    def on_save_checkpoint(
        self, _trainer: Trainer, _module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        state = {"average": self._average, "calibrated": self._calibrated, "averaged": self._validated}
        checkpoint["gptlab"] = state  # to which the module adds

    def on_train_start(self, *_: object) -> None:
        validation, self._weights = self.control.validation, self.module.state_dict()
        self.module.clock.more_validations["average"] = _TRIALS * validation.part_tokens / validation.tokens
        self._average = {
            name: self._average.get(name, weight).to(weight, copy=True)
            for name, weight in self._weights.items()
        }

    def on_train_batch_end(self, *_: object, **__: object) -> None:
        module = self.module
        steps, first = module.counters.step, module.position.start_step
        step_share = module.share_done() / max(1, steps - first)
        blend = min(1.0, max(1 / steps, step_share / module.plan.average))
        torch._foreach_lerp_(list(self._average.values()), list(self._weights.values()), blend)
        self._validated = False

    def on_validation_start(self, *_: object) -> None:
        plain_loss = self._part_loss() if self.module.position.at_end else None
        self._plain = {name: weight.to("cpu", copy=True) for name, weight in self._weights.items()}
        self._put(self._average)
        self._validated = plain_loss is None or self._calibrate() < plain_loss
        if not self._validated:
            self._put(self._plain)

    def on_validation_end(self, *_: object) -> None:
        self._put(self._plain)
        self._plain = {}

    def _calibrate(self) -> float:
        """The loss, at the lowest point of a parabola through three scales."""
        if not (names := [f"model.{name}" for name in self.module.model.logit_gains()]):
            return self._part_loss()

        def scale(steps: float) -> None:
            self._calibrated = {name: self._average[name] * (_SCALE + steps * _STEP) for name in names}
            self._put(self._calibrated)

        def loss_at(steps: float) -> float:
            scale(steps)
            return self._part_loss()

        low, middle, high = map(loss_at, (-1, 0, 1))
        slope, curve = (high - low) / 2, high + low - 2 * middle
        steps = min(2.0, max(-2.0, -slope / curve)) if curve > 0 else 1.0
        scale(steps)
        return middle + slope * steps + curve * steps**2 / 2

    def _part_loss(self) -> float:
        return self.module.mean_loss(takewhile(lambda batch: batch.in_part, self.control.validation))

    def _put(self, values: dict[str, Tensor]) -> None:
        """By value, since a CUDA graph holds the weights' addresses."""
        for name, value in values.items():
            self._weights[name].copy_(value)
