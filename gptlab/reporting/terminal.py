"""Printing that all views share."""

import shlex
import shutil
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path

from rich.box import HORIZONTALS
from rich.console import Console
from rich.progress import Progress, ProgressColumn, Task
from rich.table import Column, Table
from rich.text import Text

from gptlab.config.output import forgiving
from gptlab.errors import printable

LINE_SECONDS = 10  # between progress lines when output is piped


class ProgressBar(Progress):
    """A bar of the given columns, then the description. Start it only if `console.is_interactive`."""

    def __init__(self, *columns: ProgressColumn) -> None:
        console = Console(file=sys.stdout, force_interactive=None if sys.stdout.isatty() else False)
        super().__init__(*columns, _Description(), console=console, transient=True, refresh_per_second=4)

    def start(self) -> None:
        streams = sys.stdout, sys.stderr
        super().start()
        # To print above the bar, rich replaces both streams until `stop`. Its streams pass escapes on.
        if streams != (sys.stdout, sys.stderr):
            sys.stdout, sys.stderr = forgiving(sys.stdout), forgiving(sys.stderr, redraws=True)


class _Description(ProgressColumn):
    def __init__(self) -> None:
        super().__init__(Column(no_wrap=True))

    def render(self, task: Task) -> Text:
        return Text(printable(task.description))


def quoted(text: str) -> str:
    return textwrap.indent(printable(text).strip("\n"), "  | ", lambda _: True)


def command(verb: str, **values: object) -> str:
    """A command to copy, for the Python that is running now."""
    words = [f"{key}={shlex.quote(str(value))}" for key, value in values.items()]
    return " ".join([shlex.quote(_python()), "-m", f"gptlab.{verb}", *words])


def print_table(headings: Sequence[str], rows: Sequence[Sequence[object]], *, lines: bool = False) -> None:
    """`lines` draws a rule between the rows, which suits cells of running text."""
    table = Table(box=HORIZONTALS if lines else None, show_lines=lines, show_edge=False, pad_edge=False)
    for heading in headings:
        table.add_column(Text(printable(heading)), overflow="fold")
    for row in rows:
        table.add_row(*(Text("" if cell is None else printable(str(cell))) for cell in row))
    piped_width = 120 if lines else 1000  # in a pipe, only running text is wrapped
    console = Console(width=None if sys.stdout.isatty() else piped_width)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()), file=console.file, flush=True)


def _python() -> str:
    python = Path(sys.executable)
    if (found := shutil.which("python")) and Path(found).parent == python.parent:
        return "python"
    return str(python.relative_to(Path.cwd()) if python.is_relative_to(Path.cwd()) else python)
