"""From files as people save them to rows. Here is what all readers share, and their registry."""

import io
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple, TypeVar

from gptlab.errors import UserError

T = TypeVar("T")

MAX_RECORD_CHARACTERS = 2**26  # twenty times War and Peace
MAX_NESTING = 100
SURROGATE = re.compile("[\ud800-\udfff]")  # half a character, as a text cut in UTF-16 may end with
FENCE = re.compile(r"```\w*")  # left round rows that were copied from a chat or a web page

# Why something is left out, as the report words it after a count.
HIDDEN = "hidden files and folders"
BINARY = "binary files"
EMPTY = "empty files and rows"
NO_TEXT_FIELD = "files with no text field"
BAD_ROWS = "broken rows"
BAD_BYTES = "undecodable characters"
MEND = "Correct it"  # the usual remedy for a broken row


@dataclass(frozen=True)
class Stream:
    name: str  # for messages: a path, and the member if it is in an archive
    head: bytes  # its first bytes, which `file` has yet to give
    file: IO[bytes]
    alone: bool = False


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

    def half_character(self, name: str, place: str) -> None:
        notice = f"Half characters, as in {name}, {place}, are replaced by U+FFFD."
        self.notices.setdefault("surrogates", notice)

    def warnings(self) -> list[str]:
        """Of what was lost, or guessed."""
        losses = [
            f"Skipped {kind}: {self.skipped[kind]:,}. The first: {self.first_skipped[kind].rstrip('.')}."
            for kind in (BAD_ROWS, BAD_BYTES, NO_TEXT_FIELD)
            if kind in self.skipped
        ]
        return [*losses, *self.notices.values()]

    def bad_row(
        self, name: str, place: str, cause: str, remedy: str = MEND, kind: str = BAD_ROWS, count: int = 1
    ) -> None:
        """Returns only if bad rows are skipped."""
        if not self.skip_bad_rows:
            raise UserError(
                f"{name}, {place}: {cause}. {remedy}, or give data.skip_bad_rows=true to skip {kind}."
            )
        self.skip(kind, f"{name}, {place}: {cause}", count)


def numbered(values: Iterable[Any]) -> Iterator[Row]:
    """Rows that have no line to be named by."""
    return (Row(f"row {number}", value) for number, value in enumerate(values, 1))


def batched(items: Iterable[T], size_of: Callable[[T], int], limit: int) -> Iterator[list[T]]:
    """Lists of items, each ending with the one that brings its size up to `limit`."""
    batch, size = [], 0
    for item in items:
        batch.append(item)
        if (size := size + size_of(item)) >= limit:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def too_long() -> str:
    return f"the record is longer than the limit of {MAX_RECORD_CHARACTERS:,} characters"


Read = Callable[[Stream, Tally], Iterator[Row]]
READERS: dict[str, tuple[Callable[[Stream], bool], Read]] = {}


def reader(name: str, recognises: Callable[[Stream], bool]) -> Callable[[Read], Read]:
    """Register a function that gives a stream's rows, for pretraining and fine-tuning alike.

    Every module in this folder is imported, so a new format is one new file. `formats.py` has two examples.
    """

    def register(read: Read) -> Read:
        READERS[name] = recognises, read
        return read

    return register


def added_readers() -> list[str]:
    """Those from outside the package, which change what a file gives."""
    return [name for name, (_, read) in READERS.items() if not read.__module__.startswith(__name__)]


def as_file(blocks: Iterator[bytes]) -> io.BufferedReader:
    """A file that takes each block only when it is read that far."""
    return io.BufferedReader(_Blocks(blocks), 2**16)


class _Blocks(io.RawIOBase):
    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._held = filter(None, blocks), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        held = self._held or memoryview(next(self._blocks, b""))
        size = min(len(buffer), len(held))
        buffer[:size], self._held = held[:size], held[size:]
        return size
