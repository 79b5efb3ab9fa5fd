"""A sweep's results: one row for each job, read from the jobs' folders."""

import csv
import io
from pathlib import Path
from typing import Any

from gptlab.config.arguments import key_name, unquote
from gptlab.files import read_versioned, write_json, write_text
from gptlab.runs.folder import FORMAT_VERSION, RunFolder

MEASURES = (
    "val_loss",
    "train_loss",
    "steps",
    "tokens",
    "tokens_per_second",
    "peak_memory_bytes",
    "train_seconds",
)
_JOB_FILE = "job.json"


def record_job(folder: Path, overrides: list[str], exit_status: int, error: str) -> None:
    """A job that was refused or killed leaves no summary, so its end is recorded from outside."""
    record = {"overrides": overrides, "exit_status": exit_status, "error": error}
    folder.mkdir(exist_ok=True)
    write_json(folder / _JOB_FILE, {"format_version": FORMAT_VERSION, **record})


def is_sweep(folder: Path) -> bool:
    return (folder / "multirun.yaml").is_file() or (folder / "sweep.csv").is_file()


def swept_keys(rows: list[dict[str, Any]]) -> list[str]:
    names = list(rows[0])
    return names[names.index("job") + 1 : names.index("status")]


def _job_in(folder: Path) -> dict[str, Any] | None:
    if (folder / _JOB_FILE).exists():
        return read_versioned(folder / _JOB_FILE, FORMAT_VERSION)
    if (run := RunFolder(folder)).has_begun:  # it goes on, or the whole sweep was killed
        status = "in progress" if run.is_locked() else "crashed"
        return {"overrides": run.record()["overrides"], "exit_status": 1, "error": "", "status": status}
    return None


def gather_rows(folder: Path) -> list[dict[str, Any]]:
    numbered = sorted(
        (path for path in folder.glob("[0-9]*") if path.name.isdecimal()), key=lambda path: int(path.name)
    )
    found = {path: job for path in numbered if (job := _job_in(path))}
    jobs = list(found.values())
    settings = [{key_name(o): unquote(o).partition("=")[2] for o in job["overrides"]} for job in jobs]
    swept = [key for key in (settings[0] if jobs else {}) if len({s.get(key) for s in settings}) > 1]
    rows = []
    for path, job, setting in zip(found, jobs, settings, strict=True):
        summary_path = RunFolder(path).summary
        summary = read_versioned(summary_path, FORMAT_VERSION) if summary_path.exists() else {}
        rows.append(
            {
                "job": int(path.name),
                **{key: setting.get(key) for key in swept},
                "status": summary.get("status")
                or job.get("status")
                or ("interrupted" if job["exit_status"] > 128 else "failed"),
                **{key: summary.get(key) for key in MEASURES},
                "best": False,
                "fastest": False,
                "exit_status": job["exit_status"],
                "error": job["error"],
            }
        )
    if finished := [row for row in rows if row["status"] == "finished"]:
        min(finished, key=lambda row: row["val_loss"])["best"] = True
        max(finished, key=lambda row: row["tokens_per_second"])["fastest"] = True
    return rows


def write_csv(folder: Path, rows: list[dict[str, Any]]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, fieldnames=list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows({key: _cell(value) for key, value in row.items()} for row in rows)
    write_text(folder / "sweep.csv", text.getvalue())


def _cell(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    # A spreadsheet would run a file name that begins like a formula.
    return (
        f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value
    )
