"""The text that a BPE vocabulary is learned from: a bounded sample, with none of the held-out text.

The split is counted in tokens, so it is known only once there is a vocabulary. The sample therefore leaves
out a little more than the split is expected to take, and is then checked against the real one.
"""

import hashlib
import re
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from gptlab.data.documents import Piece
from gptlab.data.sources import Source
from gptlab.data.text.encoding import text_hasher
from gptlab.data.text.validation_split import BUCKETS, MANY_DOCUMENTS, bucket_of, choose_buckets

# The trainer's memory and time grow with the distinct words. In text without spaces every run is one.
_LONG_RUN = re.compile(r"\S{64}")
_UNSPACED_COST = 8
_MARGIN = 1.3  # times the share that is to be held out
# Where a piece comes from. `start` counts the characters of its source.
_FIELDS = ("source", "document", "start", "bucket")
_NO_BUCKET = -1  # until the piece's document has ended
_PLACE = np.dtype([(field, "i8") for field in _FIELDS])


@dataclass
class _SourceCounts:
    """What has been read of one source."""

    bucket_sizes: np.ndarray  # in characters
    documents: int = 0
    characters: int = 0


class Sample:
    """Every n-th piece of a text of unknown length, with n doubling whenever there are too many."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._texts: list[bytes] = []
        self._places = array("q")  # a `_PLACE` for each text
        self._sources: list[_SourceCounts] = []
        self._seen, self._stride, self._cost = 0, 1, 0

    def reading(self, source: Source, pieces: Iterator[Piece]) -> Iterator[Piece]:
        """Pass the source's pieces on, and keep some of them."""
        read = _SourceCounts(np.zeros(BUCKETS, dtype=np.int64))
        self._sources.append(read)
        seeded, document_start = text_hasher(source), 0
        text_hash = seeded.copy()
        for piece in pieces:
            if piece.starts_document:
                self._end_document(text_hash, read.characters - document_start)
                text_hash, document_start = seeded.copy(), read.characters
                read.documents += 1
            content = piece.text.encode("utf-8")
            text_hash.update(content)
            if self._seen % self._stride == 0:
                self._texts.append(content)
                self._places.extend((len(self._sources) - 1, read.documents - 1, read.characters, _NO_BUCKET))
                self._cost += _cost(content)
                self.thin(self._most_bytes)
            self._seen += 1
            read.characters += len(piece.text)
            yield piece
        self._end_document(text_hash, read.characters - document_start)

    def _end_document(self, text_hash: hashlib.blake2b, characters: int) -> None:
        """Now that the document's hash is known, give its pieces their bucket."""
        bucket = bucket_of(text_hash.digest())
        self._sources[-1].bucket_sizes[bucket] += characters
        position = len(self._places) - 1  # the bucket is the last field of a place
        while position > 0 and self._places[position] == _NO_BUCKET:
            self._places[position] = bucket
            position -= len(_FIELDS)

    @property
    def _table(self) -> np.ndarray:
        return np.frombuffer(self._places.tobytes(), _PLACE)

    def _keep(self, numbers: np.ndarray) -> None:
        self._texts = [self._texts[number] for number in numbers]
        self._places = array("q", self._table[numbers].tobytes())
        self._cost = sum(map(_cost, self._texts))

    def thin(self, most_bytes: int) -> None:
        """Drop every second piece until the sample is within that size."""
        while self._cost > most_bytes and len(self._texts) > 1:
            self._keep(np.arange(0, len(self._texts), 2))
            self._stride *= 2

    def leave_out_expected(self, share: float) -> None:
        """Leave out what `hold_out` would take if each character were a token, and a margin."""
        wider = min(_MARGIN * share, (1 + share) / 2)
        sizes = np.zeros(BUCKETS, dtype=np.int64)
        for read in self._sources:
            if read.documents >= MANY_DOCUMENTS:
                sizes += read.bucket_sizes
        chosen, more = choose_buckets(sizes, share), choose_buckets(sizes, wider)
        for number, read in enumerate(self._sources):
            if chosen is not None and read.documents >= MANY_DOCUMENTS:
                self.leave_out_documents(number, chosen if more is None else chosen | more, ())
            else:
                self.leave_out_end(number, int((1 - wider) * read.characters))

    def documents(self, source: int) -> np.ndarray:
        """The numbers of the source's documents that the sample has pieces of."""
        table = self._table
        return np.unique(table["document"][table["source"] == source])

    def leave_out_documents(self, source: int, buckets: np.ndarray, numbers: Sequence[int]) -> bool:
        """Leave out the documents in the marked buckets or with these numbers. Says if there were any."""
        table = self._table
        held = (table["source"] == source) & (buckets[table["bucket"]] | np.isin(table["document"], numbers))
        self._keep(np.flatnonzero(~held))
        return bool(held.any())

    def reaches(self, source: int, characters: int) -> bool:
        """Whether the sample has any of the source's text after that many characters."""
        table = self._table
        numbers = np.flatnonzero(table["source"] == source)
        if len(numbers) == 0:
            return False
        last = numbers[-1]
        return bool(table["start"][last] + len(self._texts[last].decode()) > characters)

    def leave_out_end(self, source: int, characters: int) -> None:
        """Leave out all of the source's text after that many characters."""
        table = self._table
        self._keep(np.flatnonzero((table["source"] != source) | (table["start"] < characters)))
        if self.reaches(source, characters):
            table = self._table
            last = np.flatnonzero(table["source"] == source)[-1]
            self._texts[last] = self._texts[last].decode()[: characters - table["start"][last]].encode()

    def __iter__(self) -> Iterator[str]:
        """The texts, cut after every 64 characters with no space. No text holds the mark that cuts them."""
        for text in self._texts:
            yield from _LONG_RUN.sub("\\g<0>\ud800", text.decode("utf-8")).split("\ud800")


def _cost(piece: bytes) -> int:
    """The piece's bytes, with those outside of usual words counted several times."""
    spaced = 12 * (piece.count(b" ") + piece.count(b"\n") + 1)  # as many bytes as usual words would fill
    return len(piece) + (_UNSPACED_COST - 1) * max(0, len(piece) - 2 * spaced)
