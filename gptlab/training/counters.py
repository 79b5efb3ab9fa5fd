"""What the module counts as a run goes on, and how Lightning's counters are made to agree with it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from gptlab.files import Serializer


class TokenMean(Metric):
    """Adds up losses and target counts without waiting for the device.

    `MeanMetric` reads back to look for NaN, and with that check turned off it ignores its weights.
    """

    full_state_update = False
    loss_sum: Tensor
    tokens: Tensor

    def __init__(self) -> None:
        super().__init__(sync_on_compute=False)  # what it is given is already summed over the ranks
        self.add_state("loss_sum", torch.tensor(0.0), dist_reduce_fx="sum")
        self.add_state("tokens", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, loss_sum: Tensor, tokens: Tensor | int) -> None:
        self.loss_sum += loss_sum
        self.tokens += tokens

    def compute(self) -> Tensor:
        return self.loss_sum / self.tokens.clamp(min=1)

    def take(self) -> float:
        """The mean since the last call. This waits for the device."""
        mean = float(self.compute())
        self.reset()
        return mean


@dataclass
class Counters:
    step: int = 0
    sequences: int = 0
    tokens: int = 0
    saved_tokens: int = 0  # those of them that were shared, and so not computed
    memory_retries: int = 0
    val_loss: float | None = None  # of the latest validation
    val_part_loss: float | None = None  # on its fixed part


@dataclass
class SchedulePosition:
    lr_share: float = 0.0  # the last step's learning rate, as a share of the peak
    clock_share: float = 0.0  # how much of the schedule the clock has used up
    # Where the schedule starts from: the run's start, or the last change of its length.
    start_step: int = 0
    start_lr_share: float = 0.0
    at_end: bool = False


COUNTERS = Serializer(Counters, "step sequences tokens saved_tokens memory_retries val_loss val_part_loss")
POSITION = Serializer(
    SchedulePosition, "rate:lr_share clock_share start_step start_rate:start_lr_share last:at_end"
)


def set_loop_counters(loop: dict[str, Any], step: int, *, validating: bool) -> None:
    """Make Lightning's counters those of a save just after `step`, in the middle of the run's one epoch.

    As saved, they depend on which hook saved, and on whether that `fit` had ended its epoch. `validating`
    leaves a validation begun, which Lightning then runs before anything else.
    """

    def tracker(**counts: int) -> dict[str, Any]:
        return {"total": counts, "current": dict(counts)}

    begun = int(validating)
    loop.get("state_dict", {}).pop("combined_loader", None)  # the DataModule has the position
    loop["epoch_progress"] = tracker(ready=1, started=1, processed=0, completed=0)
    loop["epoch_loop.state_dict"] = {"_batches_that_stepped": step - 1}
    loop["epoch_loop.manual_optimization.optim_step_progress"] = tracker(ready=step, completed=step)
    for key, counts in (
        ("epoch_loop.batch_progress", tracker(ready=step, started=step, processed=step, completed=step - 1)),
        ("epoch_loop.val_loop.batch_progress", tracker(ready=begun, started=begun, processed=0, completed=0)),
    ):
        loop[key] = counts | {"is_last_batch": False}
