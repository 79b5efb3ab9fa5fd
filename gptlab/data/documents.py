"""One pass over a source: its documents, in pieces."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import IO

from gptlab.data.hub import HubSet
from gptlab.data.readers.fields import TextField
from gptlab.data.readers.formats import read_stream
from gptlab.data.readers.listing import Listing
from gptlab.data.readers.reading import EMPTY, HIDDEN, NO_TEXT_FIELD, NotText, Tally
from gptlab.data.readers.streams import open_streams
from gptlab.data.sources import Source
from gptlab.data.text import pieces
from gptlab.errors import UserError


class Documents:
    """Iterating gives (whether a document starts here, a piece of it), to about `most_characters`."""

    def __init__(self, source: Source, tally: Tally, most_characters: int | None = None) -> None:
        self._source, self._tally, self._most = source, tally, most_characters
        self.characters = 0
        self._total_bytes = self._done_bytes = 0
        self._file: IO[bytes] | None = None
        self._refusal: NotText | None = None

    def __iter__(self) -> Iterator[tuple[bool, str]]:
        for name, chunks in self._documents():
            parts = pieces(chunks)
            first = next(parts, "")
            second = next(parts, None)
            if second is None and not first.strip():
                self._tally.skip(EMPTY, name)
                continue
            for index, piece in enumerate([first] if second is None else chain([first, second], parts)):
                yield index == 0, piece
                self.characters += len(piece)
                if self._most and self.characters >= self._most:
                    return
        if self._refusal and not self.characters:
            raise self._refusal

    def share_read(self) -> float:
        """Of the files' bytes. A stream's size is not known."""
        position = 0
        with suppress(ValueError):  # it has just been closed
            position = self._file.tell() if self._file else 0
        return (self._done_bytes + position) / max(1, self._total_bytes)

    def _documents(self) -> Iterator[tuple[str, Iterable[str]]]:
        source = self._source
        if isinstance(source.origin, HubSet):
            texts = TextField(source.settings.text_field).texts(
                source.name, "a stream", source.origin.rows(), self._tally
            )
            yield from ((source.name, [text]) for text in texts)
            return
        try:
            yield from self._read_files(source.origin)
        except OSError as error:
            where = error.filename or source.name
            raise UserError(
                f"Cannot read {where}: {error.strerror}. Check the path and its rights."
            ) from error

    def _read_files(self, listing: Listing) -> Iterator[tuple[str, Iterable[str]]]:
        tally = self._tally
        for path in listing.hidden:
            tally.skip(HIDDEN, str(path))
        sizes = [path.stat().st_size for path in listing.files]
        self._total_bytes = sum(sizes)
        for path, size in zip(listing.files, sizes, strict=True):
            with path.open("rb") as self._file:
                for stream in open_streams(path, self._file, tally, alone=listing.alone):
                    try:
                        for chunks in read_stream(stream, self._source.settings, tally):
                            yield stream.name, chunks
                    except NotText as refusal:
                        tally.skip(
                            refusal.kind, str(refusal) if refusal.kind == NO_TEXT_FIELD else stream.name
                        )
                        if self._refusal is None or (refusal.kind == NO_TEXT_FIELD != self._refusal.kind):
                            self._refusal = refusal
            self._file, self._done_bytes = None, self._done_bytes + size
