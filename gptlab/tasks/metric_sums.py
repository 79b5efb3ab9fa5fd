"""A task's metrics, from what `loss` returns to their means, with no wait for the device in between."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gptlab.data.examples.batch import Figure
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
    parts, nothing = [], loss.new_zeros(())
    for metric in _measured(metrics):
        value = values.get(metric.name)
        if value is None:
            value = Mean(nothing, nothing)
        elif not isinstance(value, Mean):
            value = Mean(value.sum(), (targets != IGNORE).sum())
        parts += [value.total.detach().float(), value.terms.float()]
    return torch.stack([loss.float(), *parts])


def loss_in(vector: Tensor) -> Tensor:
    return vector[0] if vector.ndim else vector


class MetricSums:
    """Adds up the vectors of `as_vector`, and the figures that batches bring with them."""

    def __init__(self, metrics: Sequence[Metric]) -> None:
        self._metrics, self._names = metrics, [metric.name for metric in _measured(metrics)]
        self._sums: Tensor | None = None
        self._on_host: dict[str, list[float]] = {}

    def add(self, vector: Tensor, figures: Mapping[str, Figure] | None = None) -> None:
        for name, figure in (figures or {}).items():
            total, count = self._on_host.get(name, (0.0, 0))
            self._on_host[name] = [total + figure.total, count + figure.terms]
        if vector.ndim:
            self._sums = vector[1:] if self._sums is None else self._sums.to(vector.device) + vector[1:]

    def take(self) -> dict[str, float]:
        """The means since the last call, of the metrics that were measured. This waits for the device."""
        means = {name: total / count for name, (total, count) in self.state_dict().items() if count}
        self._sums, self._on_host = None, {}
        for metric in self._metrics:
            if metric.difference_of and all(name in means for name in metric.difference_of):
                first, second = metric.difference_of
                means[metric.name] = means[first] - means[second]
        return means

    def state_dict(self) -> dict[str, list[float]]:
        """Each metric's total and count."""
        sums = dict(self._on_host)
        if self._sums is not None:
            for name, (total, count) in zip(self._names, self._sums.view(-1, 2).tolist(), strict=True):
                host_total, host_count = sums.get(name, (0.0, 0))
                sums[name] = [host_total + total, host_count + count]
        return sums

    def load_state_dict(self, state: Mapping[str, Sequence[float]]) -> None:
        """The device goes on adding where it stopped, so that a resumed run rounds as an unbroken one."""
        stored = torch.tensor([state.get(name, (0.0, 0)) for name in self._names], dtype=torch.float64)
        self._sums = stored.float().flatten() if self._names else None
        self._on_host = dict(zip(self._names, (stored - stored.float()).tolist(), strict=True))


def _measured(metrics: Sequence[Metric]) -> list[Metric]:
    return [metric for metric in metrics if not metric.difference_of]
