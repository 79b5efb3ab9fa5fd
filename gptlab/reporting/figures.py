"""The figures of a run that tiles and tables show, with their labels and forms."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gptlab.runs.metrics import Metric, headline_metrics
from gptlab.units import format_bytes, format_count, format_duration


@dataclass(frozen=True)
class Figure:
    key: str  # in the summary, and in rows of `metrics.jsonl`
    label: str
    show: Callable[[float], str]

    def shown(self, values: Mapping[str, Any]) -> str | None:
        value = values.get(self.key)
        return None if value is None else self.show(value)


LOSS = Figure("val_loss", "validation loss", "{:.4f}".format)
BITS_PER_BYTE = Figure("val_bits_per_byte", "bits per byte", "{:.3f}".format)
TOKENS = Figure("tokens", "tokens", format_count)
TIME = Figure("wall_seconds", "time", format_duration)
SPEED = Figure("tokens_per_second", "tokens/s", format_count)
MFU = Figure("mfu", "MFU", "{:.0%}".format)
MEMORY = Figure("peak_memory_bytes", "peak memory", format_bytes)


def metric_figures(metrics: Sequence[Metric]) -> list[Figure]:
    return [Figure(metric.val_key, metric.label, metric.show) for metric in headline_metrics(metrics)]


def run_figures(metrics: Sequence[Metric]) -> list[Figure]:
    """In the order in which they are shown."""
    return [*metric_figures(metrics), LOSS, BITS_PER_BYTE, TOKENS, TIME, SPEED, MFU, MEMORY]


def metric_lines(
    metrics: Sequence[Metric], values: Mapping[str, Any], prefix: str = "val_"
) -> dict[str, str]:
    """A line for each group of metrics, by the group's name. `values` has them as `<prefix><name>`."""
    parts: dict[str, list[str]] = {}
    for metric in metrics:
        value = values.get(prefix + metric.name)
        if value is not None:
            parts.setdefault(metric.group, []).append(f"{metric.label_in_group} {metric.show(value)}")
    return {group: ", ".join(shown) for group, shown in parts.items()}
