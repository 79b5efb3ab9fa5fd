"""What all readers share: a row, the limits, and the count of what was left out."""

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gptlab.errors import UserError

MAX_RECORD_CHARACTERS = 2**26  # twenty times War and Peace
MAX_NESTING = 100
FENCE = re.compile(r"```\w*")  # left round rows that were copied from a chat or a web page

# Why something is left out, as the report words it after a count.
HIDDEN = "hidden files and folders"
BINARY = "binary files"
EMPTY = "empty files and rows"
NO_TEXT_FIELD = "files with no text field"
BAD_ROWS = "broken rows"
BAD_BYTES = "undecodable characters"


class Row(NamedTuple):
    place: str  # as in "line 3"
    value: Any


class NotText(UserError):
    """A file that is refused when it is named alone, and skipped when it is one of many."""

    kind = BINARY


class NoTextField(NotText):
    kind = NO_TEXT_FIELD


@dataclass
class Tally:
    """What one pass over a corpus met."""

    skip_bad_rows: bool = False
    skipped: dict[str, int] = field(default_factory=dict)
    first_skipped: dict[str, str] = field(default_factory=dict)  # an example of each kind
    formats: dict[str, int] = field(default_factory=dict)  # files, by how they were read
    notices: dict[str, str] = field(default_factory=dict)  # the first on each topic

    def skip(self, kind: str, example: str, count: int = 1) -> None:
        self.skipped[kind] = self.skipped.get(kind, 0) + count
        self.first_skipped.setdefault(kind, example)

    def read_as(self, description: str) -> None:
        self.formats[description] = self.formats.get(description, 0) + 1

    def warnings(self) -> list[str]:
        """Of what was lost, or guessed."""
        losses = [
            f"Skipped {kind}: {self.skipped[kind]:,}. The first: {self.first_skipped[kind].rstrip('.')}."
            for kind in (BAD_ROWS, BAD_BYTES, NO_TEXT_FIELD)
            if kind in self.skipped
        ]
        return [*losses, *self.notices.values()]

    def bad_row(
        self,
        name: str,
        place: str,
        cause: str,
        remedy: str = "Correct it",
        kind: str = BAD_ROWS,
        count: int = 1,
    ) -> None:
        """Returns only if bad rows are skipped."""
        if not self.skip_bad_rows:
            raise UserError(
                f"{name}, {place}: {cause}. {remedy}, or give data.skip_bad_rows=true to skip {kind}."
            )
        self.skip(kind, f"{name}, {place}: {cause}", count)


def too_long() -> str:
    return f"the record is longer than the limit of {MAX_RECORD_CHARACTERS:,} characters"
