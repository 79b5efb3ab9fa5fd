"""One pass over a source: its documents, in one normal form, in pieces that can be tokenized apart."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, TypeVar

from gptlab.data.chat.layouts import TextOrChat, read_texts
from gptlab.data.readers import (
    EMPTY,
    HIDDEN,
    HIDDEN_COLUMNS,
    HIDDEN_ROWS,
    NO_TEXT_FIELD,
    SURROGATE,
    NotText,
    Row,
    Stream,
    Tally,
    composed,
    split_named,
)
from gptlab.data.readers.decoding import Decoded
from gptlab.data.readers.fields import MISSING, TextField, fold
from gptlab.data.readers.formats import Table, open_contents, read_plain
from gptlab.data.readers.streams import Listing, open_streams, pass_over
from gptlab.data.sources import HubSet, Source, split_of
from gptlab.errors import UserError

PIECE_CHARACTERS = 2**13
COPIES = "copies of held-out documents"
_ROWS_AHEAD = 200  # read past a broken row, to tell a slip from a kind of row

# Tokenizers start a new word at these places anyway, so a cut there changes no token.
_LAST_WORD_START = re.compile(r".*\S(?= \S)", re.DOTALL)
_LAST_LINE_END = re.compile(r".*\w(?=\n)", re.DOTALL)
_MOST_MARKS = 64  # on one letter; Unicode's own stream-safe limit is 30

T = TypeVar("T")
FromRows = Callable[[str, str, Iterator[Row]], Iterable[T]]
FromText = Callable[[str, int, Iterable[str]], T]
# Called with what is being done, and the share of it that is done, if that is known.
Watcher = Callable[[str, float | None], None]


def unwatched(_stage: str, _share: float | None) -> None:
    """Show nothing."""


@contextmanager
def reading_files(source: Source) -> Iterator[None]:
    """Turn a file that cannot be read into one message."""
    try:
        yield
    except OSError as error:
        where = error.filename or source.name
        raise UserError(f"Cannot read {where}: {error.strerror}. Check the path and its rights.") from error


class Documents:
    """Iterating gives (whether a document starts here, a piece of it), to about `most_characters`."""

    def __init__(self, source: Source, tally: Tally, most_characters: int | None = None) -> None:
        self._source, self._tally, self._most = source, tally, most_characters
        self.characters = self._total_bytes = self._done_bytes = 0
        self._file: IO[bytes] | None = None
        self._split = source.split
        self.refusal: NotText | None = None  # of a file that was skipped, to raise if no other gives anything

    def __iter__(self) -> Iterator[tuple[bool, str]]:
        held_out = self._held_out()
        for name, start, rest in self._documents():
            if held_out and hash(start) in held_out:
                self._tally.skip(COPIES, name)
                continue
            for index, piece in enumerate(chain(start, rest)):
                yield index == 0, piece
                self.characters += len(piece)
                if self._most and self.characters >= self._most:
                    return
        if self.refusal and not self.characters:
            raise self.refusal

    def _documents(self) -> Iterator[tuple[str, tuple[str, ...], Iterator[str]]]:
        """Each with its file's name, its first two pieces, and the others."""
        text_field, tally = self._source.settings.text_field, self._tally

        def from_rows(name: str, kind: str, rows: Iterator[Row]) -> Iterator[tuple[str, Iterable[str]]]:
            return ((name, [text]) for text in read_texts(name, kind, rows, text_field, tally))

        for name, chunks in self.read(
            TextOrChat(text_field), from_rows, lambda name, _, chunks: (name, chunks)
        ):
            parts = pieces(chunks)
            start = tuple(islice(parts, 2))
            if len(start) < 2 and not "".join(start).strip():
                tally.skip(EMPTY, name)
            else:
                yield name, start, parts

    def _held_out(self) -> set[int]:
        """The hashes of how the documents begin that are in files named for another split."""
        source, hashes = self._source, set[int]()
        if source.split != "train" or not isinstance(source.origin, Listing):
            return hashes
        if any(source.origin.splits.get(path, "train") == "train" for path in source.origin.files):
            for split in set(source.origin.splits.values()) - {"train"}:
                with suppress(UserError):  # a fault in them is for whatever scores them to report
                    documents = Documents(split_of(source, split), Tally(skip_bad_rows=True))
                    hashes.update(hash(start) for _, start, _ in documents._documents())
        return hashes

    def share_read(self) -> float:
        """Of the files' bytes. A stream's size is not known."""
        position = self._file.tell() if self._file and not self._file.closed else 0
        return (self._done_bytes + position) / max(1, self._total_bytes)

    def read(self, field: TextField, from_rows: FromRows[T], from_text: FromText[T]) -> Iterator[T]:
        """What `from_rows(name, format, rows)` and `from_text(name, number, chunks)` make of each file.

        What belongs to other splits than the source's is left out, and noted in the tally's `splits`.
        """
        tally, count, ahead = self._tally, 0, 0
        tally.splits.clear()
        try:
            for count, item in enumerate(self._read(field, from_rows, from_text), 1):  # noqa: B007
                if not tally.broken:
                    yield item
                elif (ahead := ahead + 1) > _ROWS_AHEAD:
                    break
        except UserError as refusal:
            if not tally.broken:
                self._mention_hidden(refusal)
                raise
        if tally.broken:
            raise tally.refusal()
        if not count and tally.splits and self._split == "train":  # a test split that is given alone is meant
            self._split, self._done_bytes = None, 0
            yield from self.read(field, from_rows, from_text)

    def _mention_hidden(self, refusal: UserError) -> None:
        """The field or the rows that a refusal misses may be in the sheet, out of sight."""
        for kind in (HIDDEN_COLUMNS, HIDDEN_ROWS):
            place = self._tally.first_skipped.get(kind, "")
            sheet, _, first = place.rpartition(", ")
            if place and sheet in str(refusal):
                refusal.args = (
                    f"{refusal} Its {kind}, such as {first}, are not read: show any that it needs.",
                )

    def _read(self, field: TextField, from_rows: FromRows[T], from_text: FromText[T]) -> Iterator[T]:
        origin, data, tally = self._source.origin, self._source.settings, self._tally
        if isinstance(origin, HubSet):
            yield from from_rows(self._source.name, "a stream", origin.rows())
            return
        with reading_files(self._source):
            for stream in self._streams(origin):
                with self._skipping(stream.name):
                    for opened in open_contents(stream, data, field, tally):
                        with self._skipping(opened.name):
                            if not isinstance(opened, Decoded):
                                yield from from_rows(
                                    opened.name, opened.kind, self._rows_of_split(stream, opened, field)
                                )
                            elif self._takes(stream.split, stream.name):
                                for number, chunks in enumerate(read_plain(opened, data, tally), 1):
                                    yield from_text(stream.name, number, chunks)

    @contextmanager
    def _skipping(self, name: str) -> Iterator[None]:
        try:
            yield
        except NotText as refusal:
            self._tally.skip_file(refusal.kind, name, str(refusal))
            if self.refusal is None or (refusal.kind == NO_TEXT_FIELD != self.refusal.kind):
                self._mention_hidden(refusal)
                self.refusal = refusal

    def _takes(self, split: str | None, where: str) -> bool:
        if self._split in (None, split := split or "train"):
            return True
        self._tally.splits.setdefault(split, where)
        return False

    def _rows_of_split(self, stream: Stream, table: Table, field: TextField) -> Iterator[Row]:
        """A row's split is that of its list or sheet, of its own field `split`, or of its file."""
        column: Any = MISSING
        for row in table.rows:
            split = row.split
            if isinstance(row.value, dict):
                if column is MISSING:
                    column = next((key for key in row.value if fold(str(key)) == "split"), None)
                if column and (named := split_named(row.value.get(column))):
                    split = split or named
                    if not field.needs_column(column):
                        del row.value[column]
            split = split or stream.split
            if (self._split == "train" and not split) or self._takes(split, f"{table.name}, {row.place}"):
                yield row

    def _streams(self, listing: Listing) -> Iterator[Stream]:
        for path in listing.hidden if self._split in (None, "train") else ():
            self._tally.skip(HIDDEN, str(path))
        for path in listing.about:
            pass_over(str(path), self._tally)
        files = [path for path in listing.files if path not in listing.splits or self._wants(listing, path)]
        sizes = [path.stat().st_size for path in files]
        self._total_bytes = sum(sizes)
        for path, size in zip(files, sizes, strict=True):
            with path.open("rb") as self._file:
                for stream in open_streams(path, self._file, self._tally, listing.splits.get(path)):
                    if stream.split in (None, "train") or self._takes(stream.split, stream.name):
                        yield stream
            self._done_bytes += size

    def _wants(self, listing: Listing, path: Path) -> bool:
        return listing.splits[path] == "train" or self._takes(listing.splits[path], str(path))


def normalise(prompt: str) -> str:
    """A typed text in the form that files are read in."""
    if SURROGATE.search(prompt):
        raise UserError("The prompt holds bytes that are not text. Set the terminal's encoding to UTF-8.")
    return composed(prompt)


def pieces(chunks: Iterable[str]) -> Iterator[str]:
    """The text with `\\n` for every line end and accents composed (NFC).

    Where it is cut depends on that text alone, not on how it was saved or on the chunks it came in.
    """
    held = ""
    for chunk in _composed(chunks):
        held, start = held + chunk, 0
        while len(held) - start > PIECE_CHARACTERS:
            end = start + PIECE_CHARACTERS
            found = _LAST_WORD_START.match(held, start, end) or _LAST_LINE_END.match(held, start, end)
            end = found.end() if found else end
            yield held[start:end]
            start = end
        held = held[start:]
    if held:
        yield held


def _composed(chunks: Iterable[str]) -> Iterator[str]:
    held = ""
    for chunk in chunks:
        if held:
            # Keep a letter with its accents, a Hangul syllable with its parts, and \r with its \n.
            near_end = range(len(held) - 1, max(-1, len(held) - 1 - _MOST_MARKS), -1)
            cut = next((index for index in near_end if not _joins(held[index])), near_end[-1])
            yield composed(held[:cut])
            held = held[cut:]
        held += chunk
    yield composed(held)


def _joins(character: str) -> bool:
    return character == "\n" or unicodedata.category(character)[0] == "M" or "\u1160" <= character <= "\u11ff"
