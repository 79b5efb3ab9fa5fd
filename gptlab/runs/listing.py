"""Find the runs under a folder, and say of each what it is and how far it has come."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gptlab.errors import UserError
from gptlab.runs.folder import RunFolder
from gptlab.runs.metrics import headline_metrics
from gptlab.runs.reading import Damage, RunView
from gptlab.runs.record import RECORD_FILE

_RESULT_KEYS = ("val_match", "test_match", "forgetting", "val_loss")
_NEVER_SEARCHED = ("node_modules", "site-packages", "__pycache__")


def find_runs(folder: Path) -> Iterator[RunFolder]:
    """The runs in the order of their paths, with a sweep's jobs by their numbers.

    The search follows links, and leaves out hidden folders and what a run keeps in its own folder.
    """
    seen = set()
    for place, folders, files in os.walk(folder, followlinks=True):
        real_place = os.path.realpath(place)
        if real_place in seen:
            folders.clear()
            continue
        seen.add(real_place)
        run, skipped = RunFolder(Path(place)), list(_NEVER_SEARCHED)
        # Other programs write a `run.json` too.
        if RECORD_FILE in files and ("plan.json" in files or "config.yaml" in files):
            yield run
            skipped += [run.checkpoints.name, run.base.name]
        folders[:] = [name for name in folders if name not in skipped and not name.startswith(".")]
        folders.sort(key=lambda name: (int(name) if name.isdecimal() else float("inf"), name))


def describe_run(run: RunFolder, damage: Damage) -> tuple[dict[str, Any], RunView | None]:
    """What `runs json=true` says of the run. There is no view of a run that cannot be read at all."""
    entry: dict[str, Any] = {"run": str(run.path)}
    entry |= dict.fromkeys(
        ("kind", "task", "method", "base", "data", "status", "steps", "max_steps", "progress")
    )
    entry |= dict.fromkeys((*_RESULT_KEYS, "error"))
    try:
        view = RunView.of(run, damage, history=False)
    except (UserError, OSError) as error:  # such as a run of a newer gptlab
        return entry | {"status": "unknown", "error": str(error)}, None
    settings, length = view.settings, view.plan.get("length", {})
    if view.base:
        entry |= {
            "kind": "finetune",
            "task": settings.get("finetune.task"),
            "method": settings.get("finetune.method"),
        }
    elif settings:
        entry["kind"] = "pretrain"
    # A run that is being resumed still has its last summary for a moment.
    status = "in progress" if run.is_locked() else view.status
    steps = view.summary.get("steps") or view.latest("step") or 0
    entry |= {
        "base": view.base or settings.get("init"),
        "data": view.data_name,
        "status": status,
        "steps": steps,
        "max_steps": length.get("max_steps"),
        "progress": 1.0 if status == "finished" else _share_done(view, steps),
        "error": view.summary.get("error"),
    }
    result_keys = (*_RESULT_KEYS, *(metric.val_key for metric in headline_metrics(view.metrics)))
    return entry | {key: view.latest(key) for key in result_keys}, view


def _share_done(view: RunView, steps: int) -> float | None:
    """The share of the nearer limit that is used up. Rows hold only the time in steps, so it errs low."""
    length, shares = view.plan.get("length", {}), []
    if length.get("max_steps"):
        shares.append(steps / length["max_steps"])
    if length.get("max_seconds"):
        shares.append(
            (view.summary.get("wall_seconds") or view.latest("seconds") or 0) / length["max_seconds"]
        )
    return min(1.0, max(shares)) if shares else None
