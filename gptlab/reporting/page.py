"""A self-contained HTML page. Everything that goes into it is escaped, so all text stays text."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path

from gptlab import __version__
from gptlab.files import atomic_write
from gptlab.reporting.terminal import printable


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

    def save(self, path: Path) -> list[Path]:
        """The plots are also saved in a folder beside it, and their paths returned."""
        import jinja2

        environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
        environment.filters |= {"base64": lambda png: base64.b64encode(png).decode(), "printable": printable}
        template = resources.files("gptlab.reporting").joinpath("page.html").read_text(encoding="utf-8")
        html = environment.from_string(template).render(page=self, version=__version__)
        folder = path.with_name("plots" if path.name == "report.html" else f"{path.stem}-plots")
        plots = {folder / f"{name}.png": png for own in self.sections for name, png in own.plots.items()}
        for file, content in (plots | {path: html.encode("utf-8", "replace")}).items():
            file.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(file) as stream:
                stream.write(content)
        return list(plots)
