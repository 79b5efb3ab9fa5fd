"""Printing that all views share."""

import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

LINE_SECONDS = 10  # between progress lines when output is piped


def printable(text: str) -> str:
    """A model can emit control characters, which a terminal would obey."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", text)


def command(verb: str, **values: object) -> str:
    """A command to copy, for the Python that is running now."""
    words = [f"{key}={shlex.quote(str(value))}" for key, value in values.items()]
    return " ".join([shlex.quote(_python()), "-m", f"gptlab.{verb}", *words])


def print_table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(Text(heading), overflow="fold")
    for row in rows:
        table.add_row(*(Text("" if cell is None else str(cell)) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else 1000)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()), flush=True)


def _python() -> str:
    python = Path(sys.executable)
    if (found := shutil.which("python")) and Path(found).parent == python.parent:
        return "python"
    return str(python.relative_to(Path.cwd()) if python.is_relative_to(Path.cwd()) else python)
