"""The page of a run, alone or with others laid over it."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from gptlab.config.options import show
from gptlab.reporting.page import Page, Section
from gptlab.reporting.plots import Bars, Line, bar_charts, line_chart
from gptlab.reporting.results import PHASE_NAMES
from gptlab.runs.reading import RunView
from gptlab.units import GIB, format_bytes, format_count, format_duration

_FIGURES: dict[str, tuple[str, Callable[[Any], str]]] = {
    "val_loss": ("validation loss", "{:.4f}".format),
    "val_bits_per_byte": ("bits per byte", "{:.3f}".format),
    "tokens": ("tokens", format_count),
    "wall_seconds": ("time", format_duration),
    "tokens_per_second": ("tokens/s", format_count),
    "mfu": ("MFU", "{:.0%}".format),
    "peak_memory_bytes": ("peak memory", format_bytes),
}
_STATUS = {
    "in progress": "In progress: this page shows the steps so far.",
    "crashed": "Crashed or killed: it left no summary. resume= goes on from its last checkpoint.",
    "interrupted": "Interrupted. resume= goes on with it.",
    "finished": "Finished.",
}
_MOST_SAMPLES = 8


def run_page(views: Sequence[RunView]) -> Page:
    first, named = views[0], dict(zip(_names(views), views, strict=True))
    alone = len(views) == 1

    def of(name: str, what: str) -> str:
        return what if alone else f"{name}: {what}"

    sections = [
        Section("Learning", [] if first.rows else ["No step has been logged yet."], learning_plots(named)),
        Section(
            "Speed and memory",
            [of(n, a) for n, v in named.items() if (a := v.summary.get("advice"))],
            _cost_plots(named),
        ),
        Section(
            "Samples",
            blocks=[(of(n, what), text) for n, v in named.items() for what, text in _samples(v, alone)],
        ),
        Section(
            "The plan" if alone else f"The plan of {next(iter(named))}",
            [f"Warning: {warning}" for warning in first.plan.get("warnings", ())],
            headings=["setting", "value", "why"],
            rows=[[own["key"], show(own["value"]), own["reason"]] for own in first.record["decisions"]],
        ),
        Section(
            "To repeat it", blocks=[("" if alone else name, view.command()) for name, view in named.items()]
        ),
    ]
    if alone:
        return Page(str(first.run.path), _status(first), _figures(first), sections)
    return Page(", ".join(named), "A comparison of runs.", {}, [*_comparison(named), *sections])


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
    if not view.plan:
        return state
    plan, model = view.plan, view.plan["model"]
    size = f"{model['n_layer']} layers × {model['d_model']}, {format_count(plan['parameters'])} parameters"
    devices = view.summary.get("devices", 1)
    where = f"{devices} × " * (devices > 1) + plan["hardware"]["name"]
    return f"{'A short trial. ' * plan['trial']}{state} {size}, in {plan['precision']} on {where}."


def _figures(view: RunView) -> dict[str, str]:
    return {
        name: shown(value)
        for key, (name, shown) in _FIGURES.items()
        if (value := view.latest(key)) is not None
    }


def _comparison(named: dict[str, RunView]) -> list[Section]:
    figures = [_figures(view) for view in named.values()]
    results = [[name, *(own.get(name) for own in figures)] for name, _ in _FIGURES.values()]
    settings = [view.settings for view in named.values()]
    differing = [
        [key, *values]
        for key in dict.fromkeys(key for own in settings for key in own)
        if len(set(values := [show(own.get(key)) for own in settings])) > 1
    ]
    vocabularies = {(v.record["data"]["tokenizer"], v.record["data"]["vocab_size"]) for v in named.values()}
    notes = ["The tokenizers differ, so compare bits per byte, not losses."] * (len(vocabularies) > 1)
    return [
        Section(
            "Results",
            notes,
            headings=["", *named],
            rows=[["status", *(v.status for v in named.values())], *results],
        ),
        Section("Settings that differ", ["None."] * (not differing), headings=["", *named], rows=differing),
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


def loss_plot(named: dict[str, RunView], x: str) -> bytes | None:
    lines = [
        *_lines(named, x, "train_loss", "training", faint=True),
        *_lines(named, x, "val_loss", "validation", style="o-"),
    ]
    title = "Loss" if len(named) == 1 else "Validation loss, and training loss (faint)"
    return line_chart(title, "tokens" if x == "tokens" else "seconds of training", lines) if lines else None


def learning_plots(named: dict[str, RunView]) -> dict[str, bytes]:
    plots = {"loss-by-tokens": loss_plot(named, "tokens"), "loss-by-time": loss_plot(named, "seconds")}
    for name, key, title in (
        ("learning-rate", "lr", "Learning rate"),
        ("gradient-norm", "grad_norm", "Gradient norm, before clipping"),
    ):
        lines = _lines(named, "step", key)
        plots[name] = line_chart(title, "step", lines, from_zero=True) if lines else None
    return {name: png for name, png in plots.items() if png}


def _cost_plots(named: dict[str, RunView]) -> dict[str, bytes]:
    def predicted(key: str, unit: float) -> list[Line]:
        return [
            Line(
                "predicted" * (number == 0),
                [0, view.rows[-1]["step"]],
                [view.plan[key] / unit] * 2,
                number,
                "--",
                True,
            )
            for number, view in enumerate(named.values())
            if view.rows and view.plan
        ]

    plots = {}
    for name, title, key, planned, unit in (
        ("throughput", "Tokens per second", "tokens_per_second", "tokens_per_second", 1),
        ("memory", "Peak memory, GiB", "peak_memory_bytes", "memory_bytes", GIB),
    ):
        if lines := _lines(named, "step", key, "measured", unit):
            plots[name] = line_chart(title, "step", [*lines, *predicted(planned, unit)], from_zero=True)
    splits = [
        [Bars("Where the time went" if len(named) == 1 else name, split, format_duration)]
        for name, view in named.items()
        if (split := _time_split(view))
    ]
    return plots | ({"time": bar_charts(splits)} if splits else {})


def _time_split(view: RunView) -> dict[str, float]:
    if split := view.summary.get("time_split"):
        return {PHASE_NAMES.get(phase, phase): seconds for phase, seconds in split.items()}
    # Until the summary is written, the rows tell steps from the rest. A resume's pause is left out.
    gaps = [
        (b["unix_time"] - a["unix_time"], b["seconds"] - a["seconds"], "val_loss" in a)
        for a, b in pairwise(view.rows)
    ]
    validation = sum(max(0.0, wall - steps) for wall, steps, validated in gaps if validated)
    return {"steps": view.rows[-1]["seconds"], "validation and saving": validation} if view.rows else {}


def _samples(view: RunView, all_along: bool) -> list[tuple[str, str]]:
    count = len(view.samples)
    kept = (
        sorted({round(n * (count - 1) / (_MOST_SAMPLES - 1)) for n in range(_MOST_SAMPLES)}) if count else []
    )
    losses = dict(zip(*view.series("step", "val_loss"), strict=True))
    samples = [
        ("before training", f"{own['prompt']}\n{own['text']}")
        for own in view.summary.get("answers_before", ())
    ]
    for sample in (view.samples[number] for number in kept):
        loss = f", validation loss {losses[sample['step']]:.3f}" if sample["step"] in losses else ""
        samples.append((f"step {sample['step']:,}{loss}", sample["text"]))
    return samples if all_along else samples[-1:]
