"""A sweep's results: one row for each job, read from the jobs' folders."""

import csv
import io
import logging
import re
import signal
from operator import itemgetter
from pathlib import Path
from typing import Any

from gptlab.config.overrides import key_name, unquote
from gptlab.data.table_files import starts_like_a_formula
from gptlab.errors import GptlabError
from gptlab.files import to_json
from gptlab.runs.folder import FORMAT_VERSION, RunFolder
from gptlab.runs.metrics import Metric, headline_metrics
from gptlab.runs.ranking import best_of, ranking_metric
from gptlab.runs.reading import Damage, unrecorded_status
from gptlab.runs.shapes import JOB, OVERRIDES
from gptlab.staging import staged

log = logging.getLogger(__name__)

_MEASURES = (
    "val_loss",
    "train_loss",
    "steps",
    "tokens",
    "tokens_per_second",
    "peak_memory_bytes",
    "train_seconds",
)
_OF_A_VERDICT = ("val_match", "test_match", "forgetting")  # columns only if a job has them
_JOB_FILE = "job.json"


def record_job(folder: Path, overrides: list[str], exit_status: int, error: str) -> None:
    """A job that was refused or killed leaves no summary, so its end is recorded from outside."""
    record = {"overrides": overrides, "exit_status": exit_status, "error": error}
    text = to_json({"format_version": FORMAT_VERSION, **record}, indent=2) + "\n"
    _write(folder / _JOB_FILE, text, rb'\{\s*"format_version": \d+,\s*"overrides"')


def update_sweep(run: RunFolder) -> Path | None:
    """If a resumed run is a sweep's job, bring that sweep's table up to date, and return its folder."""
    folder, summary = run.path.resolve(), run.stored_summary()
    if not (folder.name.isdecimal() and is_sweep(folder.parent)):
        return None
    statuses = {"finished": 0, "interrupted": 128 + summary.get("signal", signal.SIGINT)}
    try:
        overrides = (_job_in(run, Damage()) or {}).get("overrides", [])
        record_job(folder, overrides, statuses.get(summary.get("status", ""), 1), summary.get("error", ""))
        write_csv(folder.parent, gather_rows(folder.parent))
    except GptlabError as failure:
        log.warning("The sweep's table is not up to date. %s", failure)
    return folder.parent


def _write(path: Path, text: str, our_start: bytes) -> None:
    """A sweep that goes on writes its files again. It tells them from the user's by how they start."""
    with staged(path, ours=lambda old: bool(re.match(our_start, old.read_bytes()))) as partial:
        partial.write_bytes(text.encode("utf-8", "backslashreplace"))


def is_sweep(folder: Path) -> bool:
    return (folder / "multirun.yaml").is_file() or (folder / "sweep.csv").is_file()


def swept_keys(rows: list[dict[str, Any]]) -> list[str]:
    names = list(rows[0])
    return names[names.index("job") + 1 : names.index("status")]


def _job_in(run: RunFolder, damage: Damage) -> dict[str, Any] | None:
    path = run.path / _JOB_FILE
    if not (path.exists() or run.has_begun):
        return None
    job = damage.read(path, JOB) if path.exists() else {}
    if "overrides" not in job and run.has_begun:  # the job is running, or the sweep was killed
        job |= damage.read(run.path / "run.json", {"overrides": OVERRIDES})
    summary = damage.summary(run)
    if exit_status := job.get("exit_status"):
        status = "interrupted" if exit_status > 128 else "failed"
    else:
        status = unrecorded_status(run) if exit_status is None else "unknown"
    known = {key: job[key] for key in JOB if key in job}
    return {"status": status, **summary, "overrides": [], "exit_status": 1, "error": "", **known}


def job_folders(folder: Path) -> dict[int, RunFolder]:
    """The folders of a sweep's jobs by their numbers, in order."""
    numbered = sorted((int(path.name), path) for path in folder.glob("[0-9]*") if path.name.isdecimal())
    return {number: RunFolder(path) for number, path in numbered}


def sweep_metrics(folder: Path) -> list[Metric]:
    """The headline metrics of the jobs' tasks, each once."""
    metrics = (metric for run in job_folders(folder).values() for metric in Damage().metrics(run))
    return list({metric.name: metric for metric in headline_metrics(metrics)}.values())


def sweep_ranking(folder: Path, rows: list[dict[str, Any]]) -> Metric:
    """The metric by which the best job is named."""
    return ranking_metric([row for row in rows if row["status"] == "finished"], sweep_metrics(folder))


def gather_rows(folder: Path, damage: Damage | None = None) -> list[dict[str, Any]]:
    jobs = {}
    for number, run in job_folders(folder).items():
        if job := _job_in(run, damage or Damage()):
            jobs[number] = job
    settings = {number: _settings_of(job["overrides"]) for number, job in jobs.items()}
    swept = _differing_keys([setting for setting in settings.values() if setting])
    measures = [*_MEASURES, *(metric.val_key for metric in sweep_metrics(folder))]
    measures += [key for key in _OF_A_VERDICT if any(key in job for job in jobs.values())]
    rows = [
        {
            "job": number,
            **{key: settings[number].get(key) for key in swept},
            **{key: job.get(key) for key in ("status", *measures)},
            "best": False,
            "fastest": False,
            "exit_status": job["exit_status"],
            "error": job["error"],
        }
        for number, job in jobs.items()
    ]
    finished = {row["job"]: row for row in rows if row["status"] == "finished"}
    if (best := best_of(finished, sweep_ranking(folder, rows))) is not None:
        finished[best]["best"] = True
    if timed := [row for row in finished.values() if row["tokens_per_second"] is not None]:
        max(timed, key=itemgetter("tokens_per_second"))["fastest"] = True
    return rows


def _settings_of(overrides: list[str]) -> dict[str, str]:
    return {key_name(override): unquote(override).partition("=")[2] for override in overrides}


def _differing_keys(settings: list[dict[str, str]]) -> list[str]:
    keys = dict.fromkeys(key for setting in settings[:1] for key in setting)
    return [key for key in keys if len({setting.get(key) for setting in settings}) > 1]


def write_csv(folder: Path, rows: list[dict[str, Any]]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, fieldnames=list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows({key: _cell(value) for key, value in row.items()} for row in rows)
    _write(folder / "sweep.csv", text.getvalue(), rb"job,.*,exit_status,error\n")


def _cell(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    return f"'{value}" if isinstance(value, str) and starts_like_a_formula(value) else value
