"""Tokenized examples on disk, and the ones of them that fit a length limit."""

import hashlib
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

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

    @property
    def targets(self) -> np.ndarray:
        """The tokens that carry loss. The first token never does, since nothing predicts it."""
        return self.ids[1:][self.labelled[1:]]


class Examples:
    """Each example is cut at `seq_len`. An example that then has nothing to predict is left out."""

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
        """The examples whose answers the model should learn to give."""
        return self

    def subset(self, selection: np.ndarray | slice) -> Self:
        return type(self)(self._path.parent, self.index[selection], self.seq_len)

    def cut_at(self, seq_len: int) -> "Examples":
        return Examples(self._path.parent, self._uncut, seq_len)

    def largest_id(self) -> int:
        blocks = (self._stored[first : first + 2**22] for first in range(0, len(self._stored), 2**22))
        return max(int((block % LABELLED).max()) for block in blocks)


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    shorter = min(len(first), len(second))
    return int(np.append(first[:shorter] != second[:shorter], True).argmax())


def read_index(folder: Path) -> np.ndarray:
    """The index with the ratings' columns, which are zero where there are no ratings."""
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
