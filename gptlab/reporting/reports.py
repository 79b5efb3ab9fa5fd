"""Write the page of a folder, be it a run's or a sweep's."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gptlab.errors import UserError, one_line
from gptlab.files import user_path
from gptlab.reporting.run_page import run_page
from gptlab.reporting.sweep_page import sweep_page
from gptlab.runs.folder import RunFolder
from gptlab.runs.reading import RunView
from gptlab.runs.sweep_table import gather_rows, is_sweep

log = logging.getLogger(__name__)


def write_report(name: str | None, others: Sequence[str] = (), to: str | None = None) -> dict[str, Any]:
    folder = user_path(name or "")
    if name and is_sweep(folder):
        if others:
            raise UserError(
                f"run={name} is a sweep, and compare takes runs. Name a job, as in run={folder / '0'}."
            )
        if not (rows := gather_rows(folder)):
            raise UserError(f"No job of the sweep in {name} has begun. Try again once one has.")
        page, status = sweep_page(folder, rows), "sweep"
    else:
        runs = [RunFolder.open(name), *(RunFolder.open(other, "compare") for other in others)]
        views = [RunView.of(run) for run in {run.path.resolve(): run for run in runs}.values()]
        page, status = run_page(views), views[0].status
    path = user_path(to) if to else folder / "report.html"
    if path.is_dir():
        path /= "report.html"
    if path.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"to={to} would not open as a page. Give a name that ends in .html.")
    try:
        plots = page.save(path)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Give another place as to.") from error
    return {"report": str(path), "plots": list(map(str, plots)), "status": status}


def try_report(folder: Path) -> str | None:
    """At the end of a run, whose outcome must not depend on its page."""
    try:
        return write_report(str(folder))["report"]
    except Exception as error:
        log.warning("The report was not written: %s. `report run=%s` tries again.", one_line(error), folder)
        return None
