"""Tokenized examples on disk, and the ones of them that fit a length limit."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gptlab.data.order import WindowOrder

FORMAT_VERSION = 1
TOKENS_FILE, INDEX_FILE, FACTS_FILE = "examples.bin", "index.bin", "examples.json"
LABELLED = 1 << 31  # a token's top bit says that it carries loss
# `hash` is of the row that the example came from, so that copies are held out together.
INDEX_ROW = np.dtype(
    [("start", "<u8"), ("length", "<u4"), ("first_label", "<u4"), ("hash", "<u8"), ("plain", "u1")]
)


class Tokens(NamedTuple):
    ids: np.ndarray
    labelled: np.ndarray  # whether each token is to be predicted


@dataclass(frozen=True)
class ExampleBatch:
    examples: Sequence[Tokens]

    @property
    def tokens(self) -> int:
        return sum(len(example.ids) for example in self.examples)

    @property
    def targets(self) -> int:
        return sum(int(example.labelled[1:].sum()) for example in self.examples)


class Examples:
    """Each is cut at `seq_len`. One that this leaves with nothing to predict is left out."""

    def __init__(self, folder: Path, index: np.ndarray, seq_len: int) -> None:
        self._tokens = np.memmap(folder / TOKENS_FILE, dtype="<u4", mode="r")
        self.index = index[index["first_label"] < seq_len]
        self.lengths = np.minimum(self.index["length"], seq_len).astype(np.int64)
        self.dropped = len(index) - len(self.index)
        self.cut = int((self.index["length"] > seq_len).sum())

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, number: int) -> Tokens:
        start = int(self.index["start"][number])
        stored = np.asarray(self._tokens[start : start + self.lengths[number]])
        return Tokens((stored % LABELLED).astype(np.int64), stored >= LABELLED)

    def __iter__(self) -> Iterator[Tokens]:
        return (self[number] for number in range(len(self)))

    def largest_id(self) -> int:
        return max(
            int((self._tokens[at : at + 2**22] % LABELLED).max()) for at in range(0, len(self._tokens), 2**22)
        )

    def in_order(self, size: int) -> Iterator[ExampleBatch]:
        for first in range(0, len(self), size):
            yield ExampleBatch([self[number] for number in range(first, min(len(self), first + size))])

    def steps(self, first: int, end: int, size: int, seed: int, fingerprint: str) -> Iterator[ExampleBatch]:
        """Examples `first` to `end` of a run. Each epoch visits all once, in its own order."""
        order = WindowOrder(len(self) + 1, 1, seed, fingerprint)
        for start in range(first, end, size):
            yield ExampleBatch([self[number] for number in order.starts(start, min(size, end - start))])


def held_out(index: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Which examples validate: about `count`, from whole rows, and never all."""
    rows, row_of, sizes = np.unique(index["hash"], return_inverse=True, return_counts=True)
    keys = [hashlib.blake2b(f"{seed} {row}".encode(), digest_size=8).digest() for row in rows.tolist()]
    order = np.array(sorted(range(len(rows)), key=keys.__getitem__), dtype=np.int64)
    taken = min(int(np.searchsorted(np.cumsum(sizes[order]), count)) + 1, len(rows) - 1)
    return np.isin(row_of, order[: max(0, taken)])
