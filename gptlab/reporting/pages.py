"""What a report shows: of a run, of several laid over each other, or of a sweep."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from gptlab.config.options import show
from gptlab.errors import printable
from gptlab.reporting.advice import result_notes
from gptlab.reporting.figures import run_figures
from gptlab.reporting.plots import Bars, Line, bar_charts, line_chart
from gptlab.reporting.results import sweep_lines, time_split
from gptlab.reporting.verdict import verdict_lines, verdict_table
from gptlab.runs.folder import RunFolder
from gptlab.runs.metrics import Metric
from gptlab.runs.reading import Damage, RunView
from gptlab.runs.sweep_table import swept_keys
from gptlab.tasks import verb_for
from gptlab.training.titles import fast_path_title
from gptlab.units import GIB, capitalized, format_count, format_duration

_STATUS = {
    "in progress": "In progress: this page shows the steps so far.",
    "crashed": "Crashed or killed: it left no summary. resume= goes on from its last checkpoint.",
    "interrupted": "Interrupted. resume= goes on with it.",
    "finished": "Finished.",
    "unknown": "How it ended is not known.",
}
_MEASURES = {
    "speed": ("Throughput, tokens/s", "tokens_per_second", 1),
    "memory": ("Peak memory, GiB", "peak_memory_bytes", GIB),
    "loss": ("Validation loss", "val_loss", 1),
}
_WIDE_RANGE = 7  # values that span more than this are drawn on a logarithmic axis
_MOST_SAMPLES = 8


@dataclass(frozen=True)
class Section:
    title: str
    notes: Sequence[str] = ()
    plots: Mapping[str, bytes] = field(default_factory=dict)  # PNG, by a name that suits a file
    headings: Sequence[str] = ()
    rows: Sequence[Sequence[object]] = ()
    blocks: Sequence[tuple[str, str]] = ()  # a caption, and text that keeps its layout


@dataclass(frozen=True)
class Page:
    title: str
    status: str
    figures: Mapping[str, str]
    sections: Sequence[Section]


def run_page(views: Sequence[RunView]) -> Page:
    first, named = views[0], dict(zip(_names(views), views, strict=True))
    alone = len(views) == 1

    def of(name: str, what: str) -> str:
        return what if alone else f"{name}: {what}"

    advice = [of(name, view.summary["advice"]) for name, view in named.items() if view.summary.get("advice")]
    samples = [(of(name, what), text) for name, view in named.items() for what, text in _samples(view, alone)]
    reasons = [[own["key"], show(own["value"]), own["reason"]] for own in first.record.get("decisions", ())]
    warnings = [f"Warning: {warning}" for warning in first.plan.get("warnings", ())]
    plan = "The plan" if alone else f"The plan of {next(iter(named))}"
    results = [
        of(name, note) for name, view in named.items() for note in result_notes(view.summary, view.metrics)
    ]
    used = {
        frozenset(name for name, path in view.summary.get("fast_paths", {}).items() if path["used"])
        for view in views
    }
    with_fast_paths = named if alone or len(used) > 1 else {}  # a comparison shows only what differs
    sections = [
        *(
            _verdict(of(name, "Verdict"), v.summary, v.metrics)
            for name, v in named.items()
            if v.summary.keys() >= {"verdict", "forgetting"}
        ),
        Section(
            "Learning", results if first.rows else ["No step has been logged yet."], _learning_plots(named)
        ),
        Section("Speed and memory", advice, _cost_plots(named)),
        *(_fast_paths(of(name, "Fast paths"), view.summary) for name, view in with_fast_paths.items()),
        Section("Samples", blocks=samples),
        Section(plan, warnings, headings=["setting", "value", "why"], rows=reasons),
        Section(
            "To repeat it",
            blocks=[
                ("" if alone else name, v.command(verb_for(v.record.get("base"))))
                for name, v in named.items()
            ],
        ),
    ]
    if alone:
        return Page(str(first.run.path), _status(first), _figures(first), sections)
    return Page(", ".join(named), "A comparison of runs.", {}, [*_comparison(named), *sections])


def _verdict(title: str, summary: Mapping[str, Any], metrics: Sequence[Metric]) -> Section:
    (headings, rows), lines = verdict_table(summary, metrics, 12), verdict_lines(summary, metrics)
    notes = [lines.pop("verdict"), *(f"{label.capitalize()}: {line}" for label, line in lines.items())]
    return Section(title, notes, headings=headings, rows=rows)


def _fast_paths(title: str, summary: Mapping[str, Any]) -> Section:
    rows = [
        [fast_path_title(name), "yes" if path["used"] else "no", path.get("why") or _how_it_compared(path)]
        for name, path in summary.get("fast_paths", {}).items()
    ]
    return Section(title, headings=["", "used", "notes"], rows=rows)


def _how_it_compared(path: Mapping[str, Any]) -> str:
    difference, speedup = path.get("gradient_difference"), path.get("speedup")
    if not isinstance(difference, float):
        return ""
    checked = f"checked at the start: its gradient differs by {difference:.2%}"
    return f"{checked}, and a pass is {speedup:.2f}× as fast" if isinstance(speedup, float) else checked


def _names(views: Sequence[RunView]) -> list[str]:
    """The shortest that tell them apart. A sweep's job has more than its number."""
    paths = [view.run.path.resolve() for view in views]
    for parts in range(1, max(len(path.parts) for path in paths)):
        names = [str(Path(*path.parts[-parts - path.name.isdigit() :])) for path in paths]
        if len(set(names)) == len(paths):
            return names
    return list(map(str, paths))


def _status(view: RunView) -> str:
    state = _STATUS.get(view.status) or f"Failed: {view.summary.get('error', 'the cause is not recorded.')}"
    if not view.plan.keys() >= {"model", "parameters", "hardware", "trial", "precision"}:
        return state
    plan, model = view.plan, view.plan["model"]
    size = f"{model['n_layer']} layers × {model['d_model']}, {format_count(plan['parameters'])} parameters"
    devices = view.summary.get("devices", 1)
    where = f"{devices} × " * (devices > 1) + plan["hardware"]["name"]
    return f"{'A short trial. ' * plan['trial']}{state} {size}, in {plan['precision']} on {where}."


def _figures(view: RunView) -> dict[str, str]:
    values = {figure: view.latest(figure.key) for figure in run_figures(view.metrics)}
    return {figure.label: figure.show(value) for figure, value in values.items() if value is not None}


def _comparison(named: dict[str, RunView]) -> list[Section]:
    figures = [_figures(view) for view in named.values()]
    labels = [figure.label for figure in run_figures(_metrics_of(named))]
    results = [[label, *(shown.get(label) for shown in figures)] for label in labels]
    settings = [view.settings for view in named.values()]
    differing = [
        [key, *(show(own.get(key)) if own else "?" for own in settings)]
        for key in dict.fromkeys(key for own in settings for key in own)
        if len({show(own.get(key)) for own in settings if own}) > 1
    ]
    vocabularies = {(d["tokenizer"], d["vocab_size"]) for v in named.values() if (d := v.record.get("data"))}
    notes = ["The tokenizers differ, so compare bits per byte, not losses."] * (len(vocabularies) > 1)
    results.insert(0, ["status", *(view.status for view in named.values())])
    return [
        Section("Results", notes, headings=["", *named], rows=results),
        Section(
            "Settings that differ",
            ["None." if all(settings) else "None that are known."] * (not differing),
            headings=["", *named],
            rows=differing,
        ),
    ]


def _lines(
    named: dict[str, RunView], x: str, y: str, label: str = "", unit: float = 1, **look: Any
) -> list[Line]:
    """A single run's lines are told apart by `label`, and several runs' by their names."""
    lines = []
    for number, (name, view) in enumerate(named.items()):
        xs, ys = view.series(x, y)
        shown = label if len(named) == 1 else "" if look.get("faint") else name
        lines += [Line(shown, xs, [value / unit for value in ys], colour=number, **look)] * bool(xs)
    return lines


def _loss_plots(named: dict[str, RunView]) -> dict[str, bytes]:
    title, plots = "Loss" if len(named) == 1 else "Validation loss, and training loss (faint)", {}
    for name, x, x_label in (("tokens", "tokens", "tokens"), ("time", "seconds", "seconds of training")):
        training = _lines(named, x, "train_loss", "training", faint=True)
        if lines := [*training, *_lines(named, x, "val_loss", "validation", style="o-")]:
            plots[f"loss-by-{name}"] = line_chart(title, x_label, lines)
    return plots


def _metrics_of(named: dict[str, RunView]) -> list[Metric]:
    return list({metric.name: metric for view in named.values() for metric in view.metrics}.values())


def _metric_plots(named: dict[str, RunView]) -> dict[str, bytes]:
    """Colours tell runs apart, so metrics share a chart only on the page of a single run."""
    charts: dict[str, list[Metric]] = defaultdict(list)
    for metric in _metrics_of(named):
        charts[metric.chart if metric.chart and len(named) == 1 else capitalized(metric.label)].append(metric)
    plots = {}
    for title, metrics in charts.items():
        lines = []
        for number, metric in enumerate(metrics):
            label = f"{metric.label}, " if len(metrics) > 1 else ""
            training = _lines(named, "step", metric.train_key, f"{label}training", faint=True)
            validation = _lines(named, "step", metric.val_key, f"{label}validation", style="o-")
            lines += [replace(line, colour=line.colour + number) for line in training + validation]
        if lines:
            name = re.sub(r"\W+", "-", title.lower())
            plots[name] = line_chart(title, "step", lines, from_zero=metrics[0].is_share)
    return plots


def _learning_plots(named: dict[str, RunView]) -> dict[str, bytes]:
    plots = _loss_plots(named) | _metric_plots(named)
    for name, key, title in (
        ("learning-rate", "lr", "Learning rate"),
        ("gradient-norm", "grad_norm", "Gradient norm, before clipping"),
    ):
        if lines := _lines(named, "step", key):
            plots[name] = line_chart(title, "step", lines, from_zero=True)
    return plots


def _cost_plots(named: dict[str, RunView]) -> dict[str, bytes]:
    plots = {}
    for name, planned, (title, key, unit) in (
        ("throughput", "tokens_per_second", _MEASURES["speed"]),
        ("memory", "memory_bytes", _MEASURES["memory"]),
    ):
        if lines := _lines(named, "step", key, "measured", unit):
            for number, view in enumerate(named.values()):
                if view.rows and planned in view.plan:
                    xs, ys = [0, view.rows[-1]["step"]], [view.plan[planned] / unit] * 2
                    lines.append(Line("predicted" * (number == 0), xs, ys, number, "--", faint=True))
            plots[name] = line_chart(title, "step", lines, from_zero=True)
    splits = [
        [Bars("Where the time went" if len(named) == 1 else name, split, format_duration)]
        for name, view in named.items()
        if (split := _time_split(view))
    ]
    return plots | ({"time": bar_charts(splits)} if splits else {})


def _time_split(view: RunView) -> dict[str, float]:
    if split := time_split(view.summary):
        return split
    # Until the summary is written, the rows tell steps from the rest. A resume's pause is left out.
    rows = [row for row in view.rows if "seconds" in row and "unix_time" in row]
    gaps = [
        (b["unix_time"] - a["unix_time"], b["seconds"] - a["seconds"], "val_loss" in a)
        for a, b in pairwise(rows)
    ]
    validation = sum(max(0.0, wall - steps) for wall, steps, validated in gaps if validated)
    return {"steps": rows[-1]["seconds"], "validation and saving": validation} if rows else {}


def _samples(view: RunView, all_along: bool) -> list[tuple[str, str]]:
    count = len(view.samples)
    kept = sorted({round(n * (count - 1) / (_MOST_SAMPLES - 1)) for n in range(_MOST_SAMPLES) if count})
    losses = dict(zip(*view.series("step", "val_loss"), strict=True))
    samples = [
        ("before training", f"{own['prompt']}\n{own['text']}")
        for own in view.summary.get("answers_before", ())
    ]
    for sample in (view.samples[number] for number in kept):
        loss = f", validation loss {losses[sample['step']]:.3f}" if sample["step"] in losses else ""
        samples.append((f"step {sample['step']:,}{loss}", sample["text"]))
    return samples if all_along else samples[-1:]


def sweep_page(folder: Path, rows: list[dict[str, Any]], damage: Damage) -> Page:
    keys, finished = swept_keys(rows), [row for row in rows if row["status"] == "finished"]

    def label(row: dict[str, Any]) -> str:
        return ", ".join(f"{key}={row[key]}" for key in keys if row[key] is not None) or f"job {row['job']}"

    runs = {row["job"]: RunFolder(folder / str(row["job"])) for row in rows}
    views = {label(row): RunView.of(run, damage) for row in rows if (run := runs[row["job"]]).has_begun}
    headings, lines = sweep_lines(folder, rows)
    sections = [
        Section("Jobs", headings=headings, rows=lines),
        *(Section(f"Against {key}", plots=_against(key, keys, finished)) for key in keys or ["job"]),
        Section("Learning", plots=_loss_plots(views)),
        Section(
            "To repeat a job",
            blocks=[(name, view.command(verb_for(view.record.get("base")))) for name, view in views.items()],
        ),
    ]
    figures = {f"best loss, {row['val_loss']:.4f}": label(row) for row in rows if row["best"]}
    for row in (row for row in rows if row["fastest"]):
        figures[f"fastest, {format_count(row['tokens_per_second'])} tokens/s"] = label(row)
    status = f"A sweep: {len(finished)} of {len(rows)} jobs finished. Each job's folder has its own page."
    return Page(str(folder), status, figures, sections)


def _against(key: str, keys: list[str], rows: list[dict[str, Any]]) -> dict[str, bytes]:
    """A line for each combination of the other swept keys."""
    try:
        places: list[Any] = [float(row[key]) for row in rows]
    except (TypeError, ValueError):
        places = [printable(str(row[key]))[-24:] for row in rows]
    numeric = bool(places) and isinstance(places[0], float)
    groups = defaultdict(list)
    for place, row in sorted(zip(places, rows, strict=True), key=lambda pair: pair[0] if numeric else 0):
        groups[", ".join(f"{other}={row[other]}" for other in keys if other != key)].append((place, row))
    wide = numeric and 0 < _WIDE_RANGE * min(places) < max(places)
    plots = {}
    for name, (title, measure, unit) in _MEASURES.items():
        lines = []
        for number, (label, own) in enumerate(groups.items()):
            if points := [(place, row[measure] / unit) for place, row in own if row[measure] is not None]:
                xs, ys = zip(*points, strict=True)
                lines.append(Line(label, xs, ys, number, "o-" if numeric else "o"))
        if lines:
            file_name = name + "-by-" + re.sub(r"[^\w.]", "-", key)
            plots[file_name] = line_chart(title, key, lines, from_zero=name != "loss", log_x=wide)
    return plots
