"""A task's metrics, from what `loss` returns to their means, with no wait for the device in between."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gptlab.data.examples.packing import IGNORE
from gptlab.errors import UserError
from gptlab.runs.metrics import Metric


class Mean(NamedTuple):
    """A micro-batch's part of a metric that is a mean over something other than its targets."""

    total: Tensor
    terms: Tensor  # how many values the total is the sum of


def as_vector(
    metrics: Sequence[Metric], loss: Tensor, values: Mapping[str, Tensor | Mean], targets: Tensor
) -> Tensor:
    """The loss, then each metric's total and count. A CUDA graph returns one tensor, and ranks add up one."""
    if unknown := sorted(values.keys() - {metric.name for metric in metrics}):
        raise UserError(
            f"The task's loss returns {unknown[0]}, which its `metrics` do not name. Add it there."
        )
    if not metrics:
        return loss
    parts = []
    for metric in _measured(metrics):
        value = values.get(metric.name)
        if value is None:
            value = Mean(loss.new_zeros(()), loss.new_zeros(()))
        elif not isinstance(value, Mean):
            value = Mean(value.sum(), (targets != IGNORE).sum())
        parts += [value.total.detach().float(), value.terms.float()]
    return torch.stack([loss.float(), *parts])


def loss_in(vector: Tensor) -> Tensor:
    return vector[0] if vector.ndim else vector


class MetricSums:
    """Adds up the vectors of `as_vector`."""

    def __init__(self, metrics: Sequence[Metric]) -> None:
        self._metrics, self._names = metrics, [metric.name for metric in _measured(metrics)]
        self._sums: Tensor | None = None

    def add(self, vector: Tensor) -> None:
        if vector.ndim:
            self._sums = vector[1:] if self._sums is None else self._sums.to(vector.device) + vector[1:]

    def take(self) -> dict[str, float]:
        """The means since the last call, of the metrics that were measured. This waits for the device."""
        means = {name: total / count for name, (total, count) in self.state_dict().items() if count}
        self._sums = None
        for metric in self._metrics:
            if metric.difference_of and all(name in means for name in metric.difference_of):
                first, second = metric.difference_of
                means[metric.name] = means[first] - means[second]
        return means

    def state_dict(self) -> dict[str, list[float]]:
        """Each metric's total and count."""
        if self._sums is None:
            return {}
        return dict(zip(self._names, self._sums.view(-1, 2).tolist(), strict=True))

    def load_state_dict(self, state: Mapping[str, Sequence[float]]) -> None:
        pairs = [state.get(name, (0.0, 0.0)) for name in self._names]
        self._sums = torch.tensor(pairs).flatten() if state else None


def _measured(metrics: Sequence[Metric]) -> list[Metric]:
    return [metric for metric in metrics if not metric.difference_of]
