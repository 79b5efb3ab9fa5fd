"""From files as people save them to rows. Here is what all readers share, and their registry."""

import io
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import islice
from typing import IO, Any, NamedTuple, TypeVar

from gptlab.errors import UserError

T = TypeVar("T")

# Raise this with any change that gives some file other tokens. Runs record it, and the cache's keys hold it.
RULES_VERSION = 3
MAX_RECORD_CHARACTERS = 2**26  # twenty times War and Peace
MAX_NESTING = 100
SURROGATE = re.compile("[\ud800-\udfff]")  # half a character, left where UTF-16 text was cut
FENCE = re.compile(r"```\w*")  # a Markdown code fence, left round rows copied from a chat

# Why something is left out, as the report words it after a count.
HIDDEN = "hidden files and folders"
BINARY = "binary files"
EMPTY = "empty files and rows"
NO_TEXT_FIELD = "files with no text field"
BAD_ROWS = "broken rows"
BAD_BYTES = "undecodable characters"
ABOUT = "READMEs and licences"
NO_PROMPT, NO_ANSWER = "rows with no prompt", "rows with no answer"
HIDDEN_ROWS, HIDDEN_COLUMNS, HIDDEN_CELLS = "hidden rows", "hidden columns", "hidden cells"
ERROR_CELLS = "cells with errors such as #N/A"
HIDDEN_TEXT, DELETED_TEXT = "pieces of hidden text", "pieces of deleted text"
COMMENTS, MENUS = "comments", "navigation menus"
OBJECTS = "charts, equations and other embedded objects"
_WARNED_OF = (
    *(BAD_ROWS, BAD_BYTES, NO_PROMPT, NO_ANSWER, HIDDEN_ROWS, HIDDEN_COLUMNS, HIDDEN_CELLS, ERROR_CELLS),
    *(HIDDEN_TEXT, DELETED_TEXT, OBJECTS),
)

MEND = "Correct it"  # the usual remedy for a broken row
# Most single-byte encodings decode any file without an error, so the advice says when cp1252 is right.
ENCODING_REMEDY = (
    "Save the file as UTF-8, or name the encoding that it was saved in: data.encoding=cp1252 is the usual "
    "one for Excel on Windows, in English and other Western European languages"
)
_MOST_LISTED, _MOST_FIELDS = 20, 1000
_FILE_NAME = "\0"  # stands for a file's name in a message, so that files with one reason share an entry
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


@dataclass(frozen=True)
class Stream:
    name: str  # for messages: a path, and the member if it is in an archive
    head: bytes  # a copy of the first bytes; `file` still starts at the beginning
    file: IO[bytes]
    split: str | None = None  # train, val or test, if the file's name says so
    needs_column: Callable[[str], bool] = lambda _name: False  # see `TextField.needs_column`


class Row(NamedTuple):
    place: str  # as in "line 3"
    value: Any
    split: str | None = None  # train, val or test, if the row's sheet or list is named so


class NotText(UserError):
    """A file that is refused when it is named alone, and skipped when it is one of many."""

    kind = BINARY  # what it is counted as when it is skipped


class NoTextField(NotText):
    kind = NO_TEXT_FIELD


class Number(float):
    """A number that remembers how it was written, so that a price of 1.50 is not learned as 1.5."""

    __slots__ = ("spelling",)

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling


class DecimalNumber(Number):
    """A number that its file stores as an exact decimal."""

    __slots__ = ()


class Shown(str):
    """The text that a viewer shows for a cell, which remembers the number or the date that is stored."""

    value: object

    @classmethod
    def of(cls, value: object, text: str) -> "Shown":
        shown = cls(text)
        shown.value = value
        return shown


def stored_value(cell: Any) -> Any:
    """A cell with the type that its file gives it. Training reads its text instead."""
    if isinstance(cell, Shown):
        return cell.value
    return Decimal(cell.spelling) if isinstance(cell, DecimalNumber) else cell


class BrokenRow(NamedTuple):
    problem: str  # with the file and the place
    remedy: str


@dataclass
class Tally:
    """What one pass over a corpus met: how its files were read, and what was left out."""

    skip_bad_rows: bool = False
    skipped: dict[str, int] = field(default_factory=dict)  # counts, by kind
    first_skipped: dict[str, str] = field(default_factory=dict)  # an example of each kind
    skipped_files: dict[str, dict[str, None]] = field(default_factory=dict)  # names, by their message
    formats: dict[str, int] = field(default_factory=dict)  # counts of files, by how they were read
    notices: dict[str, str] = field(default_factory=dict)  # the first on each topic
    unused: dict[str, None] = field(default_factory=dict)  # fields with a value that nothing read
    splits: dict[str, str] = field(default_factory=dict)  # the splits left out, each with its first place
    # Where the first table of examples had its prompts and its answers.
    prompt_fields: list[str] = field(default_factory=list)
    answer_fields: list[str] = field(default_factory=list)
    broken: list[BrokenRow] = field(default_factory=list)  # these will stop the command

    def skip(self, kind: str, example: str, count: int = 1) -> None:
        self.skipped[kind] = self.skipped.get(kind, 0) + count
        self.first_skipped.setdefault(kind, example)

    def skip_file(self, kind: str, name: str, message: str) -> None:
        """`message` names the file, and gives the reason and the remedy."""
        names = self.skipped_files.setdefault(message.replace(name, _FILE_NAME), {})
        if name not in names:
            self.skip(kind, name)
            names[name] = None

    def read_as(self, description: str) -> None:
        self.formats[description] = self.formats.get(description, 0) + 1

    def not_read(self, name: str) -> None:
        if len(self.unused) < _MOST_FIELDS:  # where a row's keys are ids, each row has new ones
            self.unused[name] = None

    def half_character(self, name: str, place: str) -> None:
        notice = f"Half characters, as in {name}, {place}, are replaced by U+FFFD."
        self.notices.setdefault("surrogates", notice)

    def warnings(self) -> list[str]:
        """A sentence for each kind of thing that was lost or guessed."""
        losses = [
            f"Skipped {kind}: {count:,}. The first: {self.first_skipped[kind].rstrip('.')}."
            for kind, count in self.skipped.items()
            if kind in _WARNED_OF
        ]
        for message, (first, *others) in islice(self.skipped_files.items(), _MOST_LISTED):
            more = f" The same goes for {listed(others)}." if others else ""
            losses.append("Skipped: " + message.replace(_FILE_NAME, first) + more)
        unlisted = islice(self.skipped_files.values(), _MOST_LISTED, None)
        if rest := [name for names in unlisted for name in names]:
            losses.append(f"Skipped for other reasons: {listed(rest)}. Give one alone to see why.")
        return [*losses, *self.notices.values()]

    def bad_row(self, name: str, place: str, cause: str, remedy: str = MEND) -> None:
        """Report a broken row. Unless those are skipped, reading goes on only to see if there are more."""
        if self.skip_bad_rows:
            self.skip(BAD_ROWS, f"{name}, {place}: {cause}")
            return
        self.broken.append(BrokenRow(f"{name}, {place}: {cause}", remedy))
        if len(self.broken) > _MOST_LISTED:
            raise self.refusal()

    def refusal(self) -> UserError:
        """The error for the first broken row. It advises skipping only where few rows would be lost."""
        first, others = self.broken[0], len(self.broken) - 1
        message = f"{first.problem}. {first.remedy}"
        if others > 1:
            return UserError(f"{message}. At least {others} more rows are broken too.")
        if first.remedy == ENCODING_REMEDY:
            return UserError(f"{message}.")
        return UserError(f"{message}, or give data.skip_bad_rows=true to skip {BAD_ROWS}.")


def listed(names: Sequence[str]) -> str:
    """The first names with commas between, and a count of the rest."""
    more = f" and {len(names) - _MOST_LISTED:,} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(names[:_MOST_LISTED]) + more


def split_named(word: object) -> str | None:
    """`train`, `val` or `test`, if that is what the name of a file, a sheet or a key means."""
    return _SPLITS.get(word.strip().lower()) if isinstance(word, str) and len(word) < 20 else None


def composed(text: str) -> str:
    """The text with `\\n` for every line end, and accents composed (NFC)."""
    return unicodedata.normalize("NFC", re.sub(r"\r\n?", "\n", text) if "\r" in text else text)


def numbered(values: Iterable[Any], split: str | None = None) -> Iterator[Row]:
    """Rows named "row 1", "row 2" and so on, for a format that has no lines."""
    return (Row(f"row {number}", value, split) for number, value in enumerate(values, 1))


def batched(items: Iterable[T], size_of: Callable[[T], int], limit: int) -> Iterator[list[T]]:
    """Lists of items, each ending with the one that brings its size up to `limit`."""
    batch, size = [], 0
    for item in items:
        batch.append(item)
        size += size_of(item)
        if size >= limit:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def too_long() -> str:
    return f"the record is longer than the limit of {MAX_RECORD_CHARACTERS:,} characters"


Read = Callable[[Stream, Tally], Iterator[Row]]


class Reader(NamedTuple):
    recognises: Callable[[Stream], bool]
    read: Read


READERS: dict[str, Reader] = {}


def reader(name: str, recognises: Callable[[Stream], bool]) -> Callable[[Read], Read]:
    """Register a function that gives a stream's rows, for pretraining and fine-tuning alike.

    Every module in this folder is imported, so a new format is one new file. `wet.py` is an example.
    """

    def register(read: Read) -> Read:
        READERS[name] = Reader(recognises, read)
        return read

    return register


def added_readers() -> list[str]:
    """The names of the readers from outside the package. They change what a file gives."""
    return [name for name, entry in READERS.items() if not entry.read.__module__.startswith(__name__)]


def as_file(blocks: Iterator[bytes]) -> io.BufferedReader:
    """A file that takes each block only when it is read that far."""
    return io.BufferedReader(_Blocks(blocks), 2**16)


class _Blocks(io.RawIOBase):
    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._unread = filter(None, blocks), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._unread:
            self._unread = memoryview(next(self._blocks, b""))
        size = min(len(buffer), len(self._unread))
        buffer[:size] = self._unread[:size]
        self._unread = self._unread[size:]
        return size
