"""The mean loss over tokens."""

import torch
from torch import Tensor
from torchmetrics import Metric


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
        return self.loss_sum / self.tokens

    def take(self) -> float:
        """The mean since the last call. This waits for the device."""
        mean = float(self.compute())
        self.reset()
        return mean
