"""The figures of a run that tiles and tables show, with their labels and forms."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gptlab.runs import ranking
from gptlab.runs.metrics import Metric, headline_metrics
from gptlab.units import format_bytes, format_count, format_duration, format_share


@dataclass(frozen=True)
class Figure:
    key: str  # in the summary, and in rows of `metrics.jsonl`
    label: str
    show: Callable[[float], str]

    def shown(self, values: Mapping[str, Any]) -> str | None:
        value = values.get(self.key)
        return None if value is None else self.show(value)


TEST_MATCH = Figure("test_match", "test match", format_share)
VAL_MATCH = Figure("val_match", ranking.MATCH.label, format_share)
FORGETTING = Figure("forgetting", "forgetting", "{:.2f}".format)
LOSS = Figure("val_loss", ranking.LOSS.label, "{:.4f}".format)
BITS_PER_BYTE = Figure("val_bits_per_byte", ranking.BITS_PER_BYTE.label, "{:.3f}".format)
TOKENS = Figure("tokens", "tokens", format_count)
TIME = Figure("wall_seconds", "time", format_duration)
SPEED = Figure("tokens_per_second", "tokens/s", format_count)
MFU = Figure("mfu", "MFU", "{:.0%}".format)
MEMORY = Figure("peak_memory_bytes", "peak memory", format_bytes)


def figure_of(metric: Metric) -> Figure:
    """The figure for the metric's validation value."""
    usual = {figure.key: figure for figure in (VAL_MATCH, LOSS, BITS_PER_BYTE)}
    return usual.get(metric.val_key) or Figure(metric.val_key, metric.label, metric.show)


def metric_figures(metrics: Sequence[Metric]) -> list[Figure]:
    return [figure_of(metric) for metric in headline_metrics(metrics)]


def outcome_figures(metrics: Sequence[Metric]) -> list[Figure]:
    """The figures that say what a run has learned, with the most telling first."""
    return [VAL_MATCH, TEST_MATCH, *metric_figures(metrics), FORGETTING, LOSS]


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
