"""`gptlab runs [FOLDER]`: a table of the runs under a folder. Nothing here imports torch."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gptlab.config.command import Result, run_command
from gptlab.config.compose import RUNS, Request
from gptlab.config.job_file import is_job_file
from gptlab.config.schema import RunsConfig
from gptlab.errors import UserError
from gptlab.files import user_path
from gptlab.reporting.figures import LOSS, TEST_MATCH, VAL_MATCH, metric_figures
from gptlab.reporting.terminal import print_table
from gptlab.runs.listing import describe_run, find_runs
from gptlab.runs.metrics import Metric
from gptlab.runs.reading import Damage
from gptlab.units import format_number, format_share

_HEADINGS = ("run", "kind", "base", "data", "status", "progress", "result")
_NAME_CHARACTERS, _ERROR_CHARACTERS = 36, 60


def list_runs(request: Request[RunsConfig]) -> Result:
    usual = Path("outputs") if Path("outputs").is_dir() else Path()
    folder = user_path(request.config.folder) if request.config.folder else usual
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. Give the folder that holds the runs, such as outputs.")
    damage, entries, rows = Damage(), [], []
    for run in find_runs(folder):
        entry, view = describe_run(run, damage)
        entries.append(entry)
        rows.append(_cells(entry, view.metrics if view else ()))
    if rows:
        print_table(_HEADINGS, rows)
    else:
        print(f"There is no run under {folder.absolute()}.")
    damage.warn()
    return {"folder": str(folder), "runs": entries}


def _cells(entry: Mapping[str, Any], metrics: Sequence[Metric]) -> list[str | None]:
    kind = entry["kind"]
    if details := [str(entry[key]) for key in ("task", "method") if entry[key]]:
        kind = f"{kind} ({', '.join(details)})"
    base, data = _end_of(entry["base"]), _end_of(entry["data"])
    return [entry["run"], kind, base, data, entry["status"], _progress(entry), _result(entry, metrics)]


def _end_of(name: object) -> str | None:
    if not name:
        return None
    text = str(name)
    return text if len(text) <= _NAME_CHARACTERS else f"…{text[1 - _NAME_CHARACTERS :]}"


def _progress(entry: Mapping[str, Any]) -> str | None:
    if entry["steps"] is None:
        return None
    if entry["status"] == "finished" or entry["progress"] is None:
        return format_number(entry["steps"], "step")
    return f"{format_share(entry['progress'])}, step {entry['steps']:,}"


def _result(entry: Mapping[str, Any], metrics: Sequence[Metric]) -> str:
    """The match rates, or else the task's first metric, or else the loss. A failure gives its cause."""
    if error := entry["error"]:
        return error if len(error) <= _ERROR_CHARACTERS else f"{error[:_ERROR_CHARACTERS]}…"
    for figures in ([VAL_MATCH, TEST_MATCH], metric_figures(metrics)[:1], [LOSS]):
        if shown := [f"{figure.label} {value}" for figure in figures if (value := figure.shown(entry))]:
            return ", ".join(shown)
    return ""


def main(words: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if words is None else words)
    for place, word in enumerate(words):
        follows_a_flag = place > 0 and words[place - 1].startswith("-")
        is_folder = user_path(word).is_dir() or not ("=" in word or word.startswith("-") or is_job_file(word))
        if is_folder and not follows_a_flag:
            words[place] = f"folder={word}"
    if sum(word.startswith("folder=") for word in words) > 1:
        print("error: runs takes one folder. Give the folder that holds them all.", file=sys.stderr)
        return UserError.exit_status
    return run_command(RUNS, list_runs, words)
