"""Tokenized examples on disk, and the ones of them that fit a length limit."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

FORMAT_VERSION = 1
TOKENS_FILE, INDEX_FILE, FACTS_FILE = "examples.bin", "index.bin", "examples.json"
LABELLED = 1 << 31  # a token's top bit says that it carries loss
# `hash` is of the row that the example came from, so that copies are held out together.
INDEX_ROW = np.dtype(
    [("start", "<u8"), ("length", "<u4"), ("first_label", "<u4"), ("hash", "<u8"), ("plain", "u1")]
)
# Beside the index, if any row is a preference. A pair's rejected tokens follow its chosen ones, and `parting`
# counts those that both begin with.
RATINGS_FILE = "ratings.bin"
RATING_ROW = np.dtype(
    [("bad", "u1"), ("rejected_length", "<u4"), ("rejected_label", "<u4"), ("parting", "<u4")]
)


class Tokens(NamedTuple):
    ids: np.ndarray
    labelled: np.ndarray  # whether each token is to be predicted


class ExampleBatch(NamedTuple):
    examples: Sequence[Tokens]
    in_part: bool = True  # the split is small, so every validation covers all of it
    first: int | None = None  # of a training step: how many examples the run has taken before it

    @property
    def sequences(self) -> int:
        return len(self.examples)

    @property
    def tokens(self) -> int:
        return sum(len(example.ids) for example in self.examples)

    @property
    def loss_tokens(self) -> int:
        return sum(int(example.labelled[1:].sum()) for example in self.examples)

    def to(self, *_: object, **__: object) -> "ExampleBatch":
        """Examples stay on the host until they are packed into micro-batches."""
        return self


class Examples:
    """Each is cut at `seq_len`. One that this leaves with nothing to predict is left out."""

    def __init__(self, folder: Path, index: np.ndarray, seq_len: int) -> None:
        self._path = folder / TOKENS_FILE
        self._uncut, self.index = index, index[index["first_label"] < seq_len]
        self.lengths = np.minimum(self.index["length"], seq_len).astype(np.int64)
        self.totals, self.seq_len = self.lengths, seq_len  # with the rejected side of any pair
        self.dropped = len(index) - len(self.index)
        self.cut = int((self.index["length"] > seq_len).sum())

    @cached_property
    def _stored(self) -> np.ndarray:
        return np.memmap(self._path, dtype="<u4", mode="r")

    def preload(self) -> None:
        self._stored = np.array(self._stored)

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker maps the file itself; pickling the map would copy all of it.
        return {name: value for name, value in vars(self).items() if name != "_stored"}

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, number: int) -> Tokens:
        return self._read(int(self.index["start"][number]), int(self.lengths[number]))

    def _read(self, start: int, length: int) -> Tokens:
        stored = np.asarray(self._stored[start : start + length])
        return Tokens((stored % LABELLED).astype(np.int64), stored >= LABELLED)

    def __iter__(self) -> Iterator[Tokens]:
        return (self[number] for number in range(len(self)))

    @property
    def tokens(self) -> int:
        return int(self.totals.sum())

    def good(self) -> "Examples":
        """Those whose answers are to be given."""
        return self

    def first(self, count: int) -> "Examples":
        return Examples(self._path.parent, self.index[:count], self.seq_len)

    def cut_at(self, seq_len: int) -> "Examples":
        return Examples(self._path.parent, self._uncut, seq_len)

    def largest_id(self) -> int:
        blocks = (self._stored[at : at + 2**22] for at in range(0, len(self._stored), 2**22))
        return max(int((block % LABELLED).max()) for block in blocks)

    def batch(self, numbers: Iterable[int]) -> Any:
        return ExampleBatch([self[number] for number in numbers])

    def in_order(self, size: int) -> Iterator[Any]:
        return (self.batch(range(first, min(len(self), first + size))) for first in range(0, len(self), size))


def common_length(one: np.ndarray, other: np.ndarray) -> int:
    shorter = min(len(one), len(other))
    return int(np.append(one[:shorter] != other[:shorter], True).argmax())


def read_index(folder: Path) -> np.ndarray:
    """With the ratings' columns, which are zero where there are none."""
    stored = np.fromfile(folder / INDEX_FILE, INDEX_ROW)
    index = np.zeros(len(stored), INDEX_ROW.descr + RATING_ROW.descr)
    index[list(INDEX_ROW.names or ())] = stored
    if (folder / RATINGS_FILE).exists():
        index[list(RATING_ROW.names or ())] = np.fromfile(folder / RATINGS_FILE, RATING_ROW)
    return index


def held_out(index: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Which examples validate: about `count`, from whole rows, and never all."""
    rows, row_of, sizes = np.unique(index["hash"], return_inverse=True, return_counts=True)
    keys = [hashlib.blake2b(f"{seed} {row}".encode(), digest_size=8).digest() for row in rows.tolist()]
    order = np.array(sorted(range(len(rows)), key=keys.__getitem__), dtype=np.int64)
    taken = min(int(np.searchsorted(np.cumsum(sizes[order]), count)) + 1, len(rows) - 1)
    return np.isin(row_of, order[: max(0, taken)])
