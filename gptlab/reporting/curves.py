"""A report's charts, as PNG by their file names: of runs over their steps, and of a sweep by its keys."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

from gptlab.errors import printable
from gptlab.reporting.plots import Bars, Line, bar_charts, line_chart
from gptlab.reporting.results import time_split
from gptlab.runs.metrics import Metric
from gptlab.runs.ranking import LOSS
from gptlab.runs.reading import RunView
from gptlab.units import GIB, capitalized, format_duration

Views = Mapping[str, RunView]  # by the names that a page gives the runs
Plots = dict[str, bytes]

_WIDE_RANGE = 7  # swept values that span more than this factor are drawn on a logarithmic axis


class _Measure(NamedTuple):
    title: str
    key: str
    unit: float = 1
    from_zero: bool = True


_SPEED = _Measure("Throughput, tokens/s", "tokens_per_second")
_MEMORY = _Measure("Peak memory, GiB", "peak_memory_bytes", GIB)
_LOSS = _Measure("Validation loss", "val_loss", from_zero=False)


def metrics_of(views: Views) -> list[Metric]:
    """The metrics of all the runs' tasks, each once."""
    return list({metric.name: metric for view in views.values() for metric in view.metrics}.values())


def _lines(
    views: Views, x: str, y: str, label: str = "", unit: float = 1, *, style: str = "-", faint: bool = False
) -> list[Line]:
    """A single run's lines are told apart by `label`, and several runs' by their names."""
    lines = []
    for number, (name, view) in enumerate(views.items()):
        xs, ys = view.series(x, y)
        if len(views) > 1:
            label = "" if faint else name
        if xs:
            lines.append(Line(label, xs, [value / unit for value in ys], number, style, faint))
    return lines


def loss_plots(views: Views) -> Plots:
    title = "Loss" if len(views) == 1 else "Validation loss, and training loss (faint)"
    plots = {}
    for name, x, x_label in (("tokens", "tokens", "tokens"), ("time", "seconds", "seconds of training")):
        training = _lines(views, x, "train_loss", "training", faint=True)
        if lines := [*training, *_lines(views, x, "val_loss", "validation", style="o-")]:
            plots[f"loss-by-{name}"] = line_chart(title, x_label, lines)
    return plots


def _metric_plots(views: Views) -> Plots:
    """Colours tell runs apart, so metrics share a chart only on the page of a single run."""
    charts: dict[str, list[Metric]] = defaultdict(list)
    for metric in metrics_of(views):
        charts[metric.chart if metric.chart and len(views) == 1 else capitalized(metric.label)].append(metric)
    plots = {}
    for title, metrics in charts.items():
        lines = []
        for number, metric in enumerate(metrics):
            label = f"{metric.label}, " if len(metrics) > 1 else ""
            training = _lines(views, "step", metric.train_key, f"{label}training", faint=True)
            validation = _lines(views, "step", metric.val_key, f"{label}validation", style="o-")
            lines += [replace(line, colour=line.colour + number) for line in training + validation]
        if lines:
            plots[_file_name(title.lower())] = line_chart(title, "step", lines, shares=metrics[0].is_share)
    return plots


def learning_plots(views: Views) -> Plots:
    are_rewarded = all(any(metric.is_objective for metric in view.metrics) for view in views.values())
    plots = ({} if are_rewarded else loss_plots(views)) | _metric_plots(views)
    for name, key, title in (
        ("learning-rate", "lr", "Learning rate"),
        ("gradient-norm", "grad_norm", "Gradient norm, before clipping"),
    ):
        if lines := _lines(views, "step", key):
            plots[name] = line_chart(title, "step", lines, from_zero=True)
    return plots


def cost_plots(views: Views) -> Plots:
    plots = {}
    for name, measure, plan_key in (
        ("throughput", _SPEED, "tokens_per_second"),
        ("memory", _MEMORY, "memory_bytes"),
    ):
        if lines := _lines(views, "step", measure.key, "measured", measure.unit):
            for number, view in enumerate(views.values()):
                if view.rows and plan_key in view.plan:
                    predicted, label = view.plan[plan_key] / measure.unit, "" if number else "predicted"
                    steps = [0, view.rows[-1]["step"]]
                    lines.append(Line(label, steps, [predicted, predicted], number, "--", faint=True))
            plots[name] = line_chart(measure.title, "step", lines, from_zero=True)
    bars = []
    for name, view in views.items():
        if split := _time_split(view):
            bars.append([Bars("Where the time went" if len(views) == 1 else name, split, format_duration)])
    if bars:
        plots["time"] = bar_charts(bars)
    return plots


def _time_split(view: RunView) -> dict[str, float]:
    """Until the summary is written, the rows tell the time in steps from the time after a validation."""
    if split := time_split(view.summary):
        return split
    rows = [row for row in view.rows if "seconds" in row and "unix_time" in row]
    if not rows:
        return {}
    validation_seconds = 0.0
    for row, next_row in pairwise(rows):
        if "val_loss" in row:
            wall_seconds = next_row["unix_time"] - row["unix_time"]
            validation_seconds += max(0.0, wall_seconds - (next_row["seconds"] - row["seconds"]))
    return {"steps": rows[-1]["seconds"], "validation and saving": validation_seconds}


def sweep_plots(
    key: str, swept_keys: Sequence[str], rows: Sequence[Mapping[str, Any]], ranked_by: Metric
) -> Plots:
    """The results against one swept key, with a line for each combination of the other swept keys."""
    try:
        points: list[tuple[Any, Mapping[str, Any]]] = [(float(row[key]), row) for row in rows]
        points.sort(key=lambda point: point[0])
        style, is_wide = "o-", bool(points) and 0 < _WIDE_RANGE * points[0][0] < points[-1][0]
    except (TypeError, ValueError):  # the values are words
        points = [(printable(str(row[key]))[-24:], row) for row in rows]
        style, is_wide = "o", False
    groups = defaultdict(list)
    for x, row in points:
        groups[", ".join(f"{other}={row[other]}" for other in swept_keys if other != key)].append((x, row))

    measures = {"loss": _LOSS, "speed": _SPEED, "memory": _MEMORY}
    if ranked_by != LOSS:
        first = _Measure(capitalized(ranked_by.label), ranked_by.val_key, from_zero=False)
        measures = {ranked_by.name: first} | measures
    plots = {}
    for name, measure in measures.items():
        lines = []
        for number, (label, group) in enumerate(groups.items()):
            if measured := [
                (x, row[measure.key] / measure.unit) for x, row in group if row[measure.key] is not None
            ]:
                xs, ys = zip(*measured, strict=True)
                lines.append(Line(label, xs, ys, number, style))
        if lines:
            shares = name == ranked_by.name and ranked_by.is_share
            chart = line_chart(
                measure.title, key, lines, from_zero=measure.from_zero, shares=shares, log_x=is_wide
            )
            plots[_file_name(f"{name}-by-{key}")] = chart
    return plots


def _file_name(text: str) -> str:
    return re.sub(r"[^\w.]+", "-", text)
