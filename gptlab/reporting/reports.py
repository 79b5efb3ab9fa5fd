"""Write a report as one self-contained HTML page, with its plots in a folder beside it."""

import base64
import logging
import re
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from gptlab import __version__
from gptlab.errors import UserError, one_line, printable
from gptlab.files import user_path
from gptlab.reporting.page import Page
from gptlab.reporting.pages import comparison_page, run_page, sweep_page
from gptlab.reporting.plots import SIGNATURE
from gptlab.runs.folder import RunFolder
from gptlab.runs.reading import Damage, RunView
from gptlab.runs.sweep_table import gather_rows, is_sweep
from gptlab.staging import staged

log = logging.getLogger(__name__)

_OUR_PAGE = re.compile(
    rb'<!doctype html>.*\n<p class="quiet">gptlab \S+</p>\s*</body>\s*</html>\s*', re.DOTALL
)


def write_report(name: str | None, others: Sequence[str] = (), to: str | None = None) -> dict[str, Any]:
    folder, damage = user_path(name or ""), Damage()
    if name and is_sweep(folder):
        if others:
            raise UserError(
                f"run={name} is a sweep, and compare takes runs. Name a job, as in run={folder / '0'}."
            )
        if not (rows := gather_rows(folder, damage)):
            raise UserError(f"No job of the sweep in {name} has begun. Try again once one has.")
        page, status = sweep_page(folder, rows, damage), "sweep"
    else:
        runs = [RunFolder.open(name, "run"), *(RunFolder.open(other, "compare") for other in others)]
        views = [RunView.of(run, damage) for run in {run.path.resolve(): run for run in runs}.values()]
        page = run_page(views[0]) if len(views) == 1 else comparison_page(views)
        status = views[0].status
    path = user_path(to) if to else folder / "report.html"
    if path.is_dir():
        path /= "report.html"
    if path.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"to={to} would not open as a page. Give a name that ends in .html.")
    plots = _save(page, str(damage), path)
    damage.warn()
    return {"report": str(path), "plots": list(map(str, plots)), "status": status}


def _save(page: Page, damage: str, path: Path) -> list[Path]:
    """Only an earlier report and its plots are replaced. The plots that were saved are returned."""
    with staged(path, ours=lambda old: bool(_OUR_PAGE.fullmatch(old.read_bytes()))) as partial:
        earlier_page = path.read_bytes() if path.exists() else b""
        partial.write_bytes(_html(page, damage).encode("utf-8"))

    def ours(plot: Path) -> bool:
        png = plot.read_bytes()  # the first release did not sign its plots, but its page has a copy of each
        return SIGNATURE in png or b'base64,%b"' % base64.b64encode(png) in earlier_page

    folder = path.with_name("plots" if path.name == "report.html" else f"{path.stem}-plots")
    saved = []
    refusals = []
    for name, png in (plot for section in page.sections for plot in section.plots.items()):
        try:
            with staged(file := folder / f"{name}.png", ours=ours) as partial:
                partial.write_bytes(png)
            saved.append(file)
        except UserError as error:
            refusals.append(error)
    if refusals:
        log.warning(
            "The page has every plot, but %d could not be saved as PNG. %s", len(refusals), refusals[0]
        )
    return saved


def _html(page: Page, damage: str) -> str:
    """Every value that goes into the page is escaped, so all text stays text."""
    import jinja2

    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["base64"] = lambda png: base64.b64encode(png).decode()
    template = resources.files("gptlab.reporting").joinpath("page.html").read_text(encoding="utf-8")
    return printable(environment.from_string(template).render(page=page, damage=damage, version=__version__))


def try_report(folder: Path) -> str | None:
    """Write the page at the end of a run, which must not fail if its page does."""
    try:
        return write_report(str(folder))["report"]
    except Exception as error:
        log.warning("The report was not written: %s. `report run=%s` tries again.", one_line(error), folder)
        return None
