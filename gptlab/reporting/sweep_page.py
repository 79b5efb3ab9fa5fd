"""The page of a sweep: speed, memory and loss against each swept key."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from gptlab.reporting.page import Page, Section
from gptlab.reporting.plots import Line, line_chart
from gptlab.reporting.results import sweep_lines
from gptlab.reporting.run_page import loss_plot
from gptlab.runs.folder import RunFolder
from gptlab.runs.reading import RunView
from gptlab.runs.sweep_table import swept_keys
from gptlab.units import GIB, format_count

_MEASURES = {
    "speed": ("Tokens per second", "tokens_per_second", 1),
    "memory": ("Peak memory, GiB", "peak_memory_bytes", GIB),
    "loss": ("Validation loss", "val_loss", 1),
}
_WIDE_RANGE = 7  # values that span more than this are drawn on a logarithmic axis


def sweep_page(folder: Path, rows: list[dict[str, Any]]) -> Page:
    keys, finished = swept_keys(rows), [row for row in rows if row["status"] == "finished"]

    def label(row: dict[str, Any]) -> str:
        return ", ".join(f"{key}={row[key]}" for key in keys) or f"job {row['job']}"

    runs = {row["job"]: RunFolder(folder / str(row["job"])) for row in rows}
    views = {label(row): RunView.of(run) for row in rows if (run := runs[row["job"]]).has_begun}
    curves = {
        f"loss-by-{name}": loss_plot(views, x) for name, x in (("tokens", "tokens"), ("time", "seconds"))
    }
    headings, lines = sweep_lines(rows)
    sections = [
        Section("Jobs", headings=headings, rows=lines),
        *(
            Section(f"Against {key}", plots=_against(key, keys, finished))
            for key in keys or ["job"]
            if finished
        ),
        Section("Learning", plots={name: png for name, png in curves.items() if png}),
        Section("To repeat a job", blocks=[(name, view.command()) for name, view in views.items()]),
    ]
    figures = {f"best loss, {row['val_loss']:.4f}": label(row) for row in rows if row["best"]}
    figures |= {
        f"fastest, {format_count(row['tokens_per_second'])} tokens/s": label(row)
        for row in rows
        if row["fastest"]
    }
    status = f"A sweep: {len(finished)} of {len(rows)} jobs finished. Each job's folder has its own page."
    return Page(str(folder), status, figures, sections)


def _against(key: str, keys: list[str], rows: list[dict[str, Any]]) -> dict[str, bytes]:
    """A line for each combination of the other swept keys."""
    try:
        places: list[Any] = [float(row[key]) for row in rows]
    except (TypeError, ValueError):
        places = [str(row[key])[-24:] for row in rows]
    numeric = isinstance(places[0], float)
    groups = defaultdict(list)
    for place, row in sorted(zip(places, rows, strict=True), key=lambda pair: pair[0] if numeric else 0):
        groups[", ".join(f"{other}={row[other]}" for other in keys if other != key)].append((place, row))
    wide = numeric and 0 < _WIDE_RANGE * min(places) < max(places)
    plots = {}
    for name, (title, measure, unit) in _MEASURES.items():
        lines = [
            Line(
                label,
                [place for place, _ in own],
                [row[measure] / unit for _, row in own],
                number,
                "o-" if numeric else "o",
            )
            for number, (label, own) in enumerate(groups.items())
        ]
        file_name = name + "-by-" + re.sub(r"[^\w.]", "-", key)
        plots[file_name] = line_chart(title, key, lines, from_zero=name != "loss", log_x=wide)
    return plots
