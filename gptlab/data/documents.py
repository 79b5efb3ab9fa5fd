"""One pass over a source: its documents, in one normal form, in pieces that can be tokenized apart."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, islice
from typing import IO, NamedTuple, TypeVar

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
from gptlab.data.readers.fields import fold
from gptlab.data.readers.file_names import skip_about_file
from gptlab.data.readers.formats import Table, open_contents
from gptlab.data.readers.listing import Listing
from gptlab.data.readers.plain_text import read_plain
from gptlab.data.readers.streams import open_streams
from gptlab.data.readers.text_field import TextField
from gptlab.data.sources import HubSet, Source, split_of
from gptlab.errors import UserError

PIECE_CHARACTERS = 2**13
COPIES = "copies of held-out documents"
_ROWS_AHEAD = 200  # read past a broken row, to tell one slip from many

# Tokenizers start a new word at these places anyway, so a cut there changes no token.
_LAST_WORD_START = re.compile(r".*\S(?= \S)", re.DOTALL)
_LAST_LINE_END = re.compile(r".*\w(?=\n)", re.DOTALL)
_MOST_MARKS = 64  # combining marks on one letter; Unicode's stream-safe limit is 30

T = TypeVar("T")
FromRows = Callable[[str, str, Iterator[Row]], Iterable[T]]
FromText = Callable[[str, int, Iterable[str]], T]
# Called with what is being done, and the share of it that is done, if that is known.
Watcher = Callable[[str, float | None], None]


class Piece(NamedTuple):
    starts_document: bool
    text: str


class _Document(NamedTuple):
    file_name: str
    first_pieces: tuple[str, ...]  # up to two, by which copies are known
    other_pieces: Iterator[str]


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
    """Iterating gives the source's text in pieces, up to about `most_characters`."""

    def __init__(self, source: Source, tally: Tally, most_characters: int | None = None) -> None:
        self._source, self._tally, self._most = source, tally, most_characters
        self.characters = self._total_bytes = self._done_bytes = 0
        self._file: IO[bytes] | None = None
        self._split = source.split
        self.refusal: NotText | None = None  # why a file was skipped; raised if no file gives anything

    def __iter__(self) -> Iterator[Piece]:
        held_out = self._held_out_hashes()
        for document in self._documents():
            if held_out and hash(document.first_pieces) in held_out:
                self._tally.skip(COPIES, document.file_name)
                continue
            for index, text in enumerate(chain(document.first_pieces, document.other_pieces)):
                yield Piece(index == 0, text)
                self.characters += len(text)
                if self._most and self.characters >= self._most:
                    return
        if self.refusal and not self.characters:
            raise self.refusal

    def _documents(self) -> Iterator[_Document]:
        text_field, tally = self._source.settings.text_field, self._tally

        def from_text(name: str, _number: int, chunks: Iterable[str]) -> _Document:
            all_pieces = pieces(chunks)
            return _Document(name, tuple(islice(all_pieces, 2)), all_pieces)

        def from_rows(name: str, kind: str, rows: Iterator[Row]) -> Iterator[_Document]:
            return (from_text(name, 1, [text]) for text in read_texts(name, kind, rows, text_field, tally))

        for document in self.read(TextOrChat(text_field), from_rows, from_text):
            if len(document.first_pieces) < 2 and not "".join(document.first_pieces).strip():
                tally.skip(EMPTY, document.file_name)
            else:
                yield document

    def _held_out_hashes(self) -> set[int]:
        """The hashes of the starts of the documents in files that are named for another split."""
        source, hashes = self._source, set[int]()
        if source.split != "train" or not isinstance(source.origin, Listing):
            return hashes
        if any(source.origin.splits.get(path, "train") == "train" for path in source.origin.files):
            for split in set(source.origin.splits.values()) - {"train"}:
                with suppress(UserError):  # a fault in those files is reported when they are scored
                    documents = Documents(split_of(source, split), Tally(skip_bad_rows=True))
                    hashes.update(hash(document.first_pieces) for document in documents._documents())
        return hashes

    def share_read(self) -> float:
        """The share of the files' bytes that has been read. A Hub stream has no size, and gives 0."""
        position = self._file.tell() if self._file and not self._file.closed else 0
        return (self._done_bytes + position) / max(1, self._total_bytes)

    def read(self, field: TextField, from_rows: FromRows[T], from_text: FromText[T]) -> Iterator[T]:
        """What `from_rows(name, format, rows)` and `from_text(name, number, chunks)` make of each file.

        What belongs to other splits than the source's is left out, and noted in the tally's `splits`.
        """
        tally, count, past_broken = self._tally, 0, 0
        tally.splits.clear()
        try:
            for item in self._read(field, from_rows, from_text):
                count += 1
                if not tally.broken:
                    yield item
                    continue
                past_broken += 1
                if past_broken > _ROWS_AHEAD:
                    break
        except UserError as refusal:
            if not tally.broken:
                self._mention_hidden(refusal)
                raise
        if tally.broken:
            raise tally.refusal()
        if not count and tally.splits and self._split == "train":  # the user gave only a test split, say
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
                    for contents in open_contents(stream, data, field, tally):
                        with self._skipping(contents.name):  # one sheet can be skipped too
                            if isinstance(contents, Table):
                                rows = self._rows_of_split(stream, contents, field)
                                yield from from_rows(contents.name, contents.kind, rows)
                            elif self._takes(stream.split, stream.name):
                                for number, chunks in enumerate(read_plain(contents, data, tally), 1):
                                    yield from_text(stream.name, number, chunks)

    @contextmanager
    def _skipping(self, name: str) -> Iterator[None]:
        """Skip and count a file that holds no text. Keep the first refusal, or the first about a field."""
        try:
            yield
        except NotText as refusal:
            self._tally.skip_file(refusal.kind, name, str(refusal))
            if self.refusal is None or (refusal.kind == NO_TEXT_FIELD and self.refusal.kind != NO_TEXT_FIELD):
                self._mention_hidden(refusal)
                self.refusal = refusal

    def _takes(self, split: str | None, where: str) -> bool:
        """Whether what lies in that split is read. If not, the tally notes the split's first place."""
        split = split or "train"
        if self._split in (None, split):
            return True
        self._tally.splits.setdefault(split, where)
        return False

    def _rows_of_split(self, stream: Stream, table: Table, field: TextField) -> Iterator[Row]:
        """A row's split is that of its list or sheet, else of its field `split`, else of its file."""
        split_columns: list[str] | None = None  # the first row with fields tells whether there is one
        for row in table.rows:
            split = row.split
            if isinstance(row.value, dict):
                if split_columns is None:
                    split_columns = [key for key in row.value if fold(str(key)) == "split"][:1]
                for column in split_columns:
                    if named := split_named(row.value.get(column)):
                        split = split or named
                        if not field.needs_column(column):
                            del row.value[column]
            split = split or stream.split
            if (self._split == "train" and not split) or self._takes(split, f"{table.name}, {row.place}"):
                yield row

    def _streams(self, listing: Listing) -> Iterator[Stream]:
        if self._split in (None, "train"):
            for path in listing.hidden:
                self._tally.skip(HIDDEN, str(path))
        for path in listing.about:
            skip_about_file(str(path), self._tally)
        files = [path for path in listing.files if self._opens(listing.splits.get(path), str(path))]
        sizes = [path.stat().st_size for path in files]
        self._total_bytes = sum(sizes)
        for path, size in zip(files, sizes, strict=True):
            with path.open("rb") as file:
                self._file = file
                for stream in open_streams(path, file, self._tally, listing.splits.get(path)):
                    if self._opens(stream.split, stream.name):
                        yield stream
            self._done_bytes += size

    def _opens(self, split: str | None, name: str) -> bool:
        """A file that is not named for a held-out split is always opened, since its rows may name any."""
        return split in (None, "train") or self._takes(split, name)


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
    """Whether the character may belong to the one before it."""
    return character == "\n" or unicodedata.category(character)[0] == "M" or "\u1160" <= character <= "\u11ff"
