"""Which of several runs is best. The test split has no say, so that its score stays an honest one."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from gptlab.runs.metrics import Metric, headline_metrics

Name = TypeVar("Name")

MATCH = Metric("match", "held-out match", higher_is_better=True, is_share=True)
LOSS = Metric("loss", "validation loss", higher_is_better=False)
BITS_PER_BYTE = Metric("bits_per_byte", "bits per byte", higher_is_better=False)


def ranking_metric(results: Sequence[Mapping[str, Any]], metrics: Sequence[Metric]) -> Metric:
    """The match rate, or else the task's first headline metric, if there are runs to compare by it."""
    for metric in (MATCH, *headline_metrics(metrics)):
        measured = sum(result.get(metric.val_key) is not None for result in results)
        if measured >= 2 or measured == len(results) == 1:
            return metric
    return LOSS


def best_of(results: Mapping[Name, Mapping[str, Any]], metric: Metric) -> Name | None:
    """The name of the best result by that metric. The lower validation loss breaks a tie."""

    def rank(name: Name) -> tuple[float, float]:
        value, loss = results[name][metric.val_key], results[name].get("val_loss")
        return -value if metric.higher_is_better else value, float("inf") if loss is None else loss

    measured = [name for name, result in results.items() if result.get(metric.val_key) is not None]
    return min(measured, key=rank, default=None)
