"""One pass over a source: its documents, in one normal form, in pieces that can be tokenized apart."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from typing import IO, TypeVar

from gptlab.data.readers import EMPTY, HIDDEN, NO_TEXT_FIELD, SURROGATE, NotText, Row, Stream, Tally
from gptlab.data.readers.decoding import Decoded
from gptlab.data.readers.fields import TextField
from gptlab.data.readers.formats import open_rows, read_plain
from gptlab.data.readers.streams import Listing, open_streams
from gptlab.data.sources import HubSet, Source
from gptlab.errors import UserError

PIECE_CHARACTERS = 2**13

# Tokenizers start a new word at these places anyway, so a cut there changes no token.
_LAST_WORD_START = re.compile(r".*\S(?= \S)", re.DOTALL)
_LAST_LINE_END = re.compile(r".*\w(?=\n)", re.DOTALL)
_MOST_MARKS = 64  # on one letter; Unicode's own stream-safe limit is 30

T = TypeVar("T")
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
        self.refusal: NotText | None = None  # of a file that was skipped, to raise if no other gives anything

    def __iter__(self) -> Iterator[tuple[bool, str]]:
        field, tally = TextField(self._source.settings.text_field), self._tally

        def from_rows(name: str, kind: str, rows: Iterator[Row]) -> Iterator[tuple[str, Iterable[str]]]:
            return ((name, [text]) for text in field.texts(name, kind, rows, tally))

        for name, chunks in self.read(field, from_rows, lambda name, _, chunks: (name, chunks)):
            parts = pieces(chunks)
            start = list(islice(parts, 2))
            if len(start) < 2 and not "".join(start).strip():
                tally.skip(EMPTY, name)
                continue
            for index, piece in enumerate(chain(start, parts)):
                yield index == 0, piece
                self.characters += len(piece)
                if self._most and self.characters >= self._most:
                    return
        if self.refusal and not self.characters:
            raise self.refusal

    def share_read(self) -> float:
        """Of the files' bytes. A stream's size is not known."""
        position = self._file.tell() if self._file and not self._file.closed else 0
        return (self._done_bytes + position) / max(1, self._total_bytes)

    def read(
        self,
        field: TextField,
        from_rows: Callable[[str, str, Iterator[Row]], Iterable[T]],
        from_text: Callable[[str, int, Iterable[str]], T],
    ) -> Iterator[T]:
        """What `from_rows(name, format, rows)` and `from_text(name, number, chunks)` make of each file."""
        origin, data, tally = self._source.origin, self._source.settings, self._tally
        if isinstance(origin, HubSet):
            yield from from_rows(self._source.name, "a stream", origin.rows())
            return
        with reading_files(self._source):
            for stream in self._streams(origin):
                try:
                    opened = open_rows(stream, data, field, tally)
                    if isinstance(opened, Decoded):
                        for number, chunks in enumerate(read_plain(opened, data.separator, tally), 1):
                            yield from_text(stream.name, number, chunks)
                    else:
                        yield from from_rows(stream.name, *opened)
                except NotText as refusal:
                    tally.skip(refusal.kind, str(refusal) if refusal.kind == NO_TEXT_FIELD else stream.name)
                    if self.refusal is None or (refusal.kind == NO_TEXT_FIELD != self.refusal.kind):
                        self.refusal = refusal

    def _streams(self, listing: Listing) -> Iterator[Stream]:
        for path in listing.hidden:
            self._tally.skip(HIDDEN, str(path))
        sizes = [path.stat().st_size for path in listing.files]
        self._total_bytes = sum(sizes)
        for path, size in zip(listing.files, sizes, strict=True):
            with path.open("rb") as self._file:
                yield from open_streams(path, self._file, self._tally)
            self._done_bytes += size


def normalise(prompt: str) -> str:
    """A typed text in the form that files are read in."""
    if SURROGATE.search(prompt):
        raise UserError("The prompt holds bytes that are not text. Set the terminal's encoding to UTF-8.")
    return _compose(prompt)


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


def _compose(text: str) -> str:
    return unicodedata.normalize("NFC", re.sub(r"\r\n?", "\n", text) if "\r" in text else text)


def _composed(chunks: Iterable[str]) -> Iterator[str]:
    held = ""
    for chunk in chunks:
        if held:
            # Keep a letter with its accents, a Hangul syllable with its parts, and \r with its \n.
            near_end = range(len(held) - 1, max(-1, len(held) - 1 - _MOST_MARKS), -1)
            cut = next((index for index in near_end if not _joins(held[index])), near_end[-1])
            yield _compose(held[:cut])
            held = held[cut:]
        held += chunk
    yield _compose(held)


def _joins(character: str) -> bool:
    return character == "\n" or unicodedata.category(character)[0] == "M" or "\u1160" <= character <= "\u11ff"
