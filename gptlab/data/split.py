"""Hold tokens out for validation, with no list in memory that grows with the corpus.

Documents fall into buckets by a seeded hash of their text, and whole buckets are held out. So copies of
a document are always on the same side, wherever they stand in the corpus.
"""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from gptlab.config.options import Auto
from gptlab.data.encoding import INDEX_ROW

VAL_FRACTION = 0.1
MAX_VAL_TOKENS = 2_000_000  # enough to know a loss within about 0.002
MANY_DOCUMENTS = 10

_BUCKETS = 2**18
_BLOCK_ROWS, _BLOCK_BYTES = 2**16, 2**20


@dataclass(frozen=True)
class Segment:
    """One source's part of the token file and of the index."""

    tokens: int
    index_rows: int


@dataclass(frozen=True)
class Split:
    train_tokens: list[int]  # of each source
    by_document: bool


def hold_out(
    file: BinaryIO,
    index: BinaryIO,
    spare: BinaryIO,
    segments: Sequence[Segment],
    fraction: float | Auto,
    token_bytes: int,
) -> Split:
    """Rearrange `file` in place so that the validation tokens come last. `spare` holds them meanwhile."""
    total = sum(segment.tokens for segment in segments)
    share = min(VAL_FRACTION, MAX_VAL_TOKENS / max(1, total)) if fraction == "auto" else fraction
    first_rows = np.cumsum([0, *(segment.index_rows for segment in segments)]).tolist()
    many = [segment.index_rows >= MANY_DOCUMENTS for segment in segments]

    sizes = np.zeros(_BUCKETS, dtype=np.int64)
    for segment, first_row, by_document in zip(segments, first_rows, many, strict=False):
        for lengths, buckets in _index_blocks(index, first_row, segment.index_rows * by_document):
            np.add.at(sizes, buckets, lengths)
    chosen = _choose_buckets(sizes, share)

    mover, train_tokens = _Mover(file, spare, token_bytes), []
    for segment, first_row, by_document in zip(segments, first_rows, many, strict=False):
        before = mover.kept
        if by_document and chosen is not None:
            for lengths, buckets in _index_blocks(index, first_row, segment.index_rows):
                held = chosen[buckets]
                starts = np.flatnonzero(np.diff(held, prepend=~held[0]))  # of runs on one side
                for start, tokens in zip(starts, np.add.reduceat(lengths, starts).tolist(), strict=True):
                    mover.move(tokens, held_out=held[start])
        else:
            kept = int(segment.tokens * (1 - share))
            mover.move(kept, held_out=False)
            mover.move(segment.tokens - kept, held_out=True)
        train_tokens.append(mover.kept - before)
    file.seek(mover.kept * token_bytes)
    spare.seek(0)
    shutil.copyfileobj(spare, file)
    return Split(train_tokens, chosen is not None)


def _index_blocks(index: BinaryIO, first_row: int, rows: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    index.seek(first_row * INDEX_ROW.itemsize)
    for done in range(0, rows, _BLOCK_ROWS):
        block = np.frombuffer(index.read(min(_BLOCK_ROWS, rows - done) * INDEX_ROW.itemsize), INDEX_ROW)
        yield block["tokens"].astype(np.int64), (block["hash"] % _BUCKETS).astype(np.int64)


def _choose_buckets(sizes: np.ndarray, share: float) -> np.ndarray | None:
    """None if whole documents cannot make a split of about that share."""
    total, used = int(sizes.sum()), np.flatnonzero(sizes)
    target, taken, chosen = share * total, 0, np.zeros(len(sizes), dtype=bool)
    for bucket, size in zip(used.tolist(), sizes[used].tolist(), strict=True):
        if taken >= target:
            break
        if taken + size <= min(1.25 * target, (target + total) / 2):
            chosen[bucket], taken = True, taken + size
    if taken < target / 2:  # what is left is all too large, so take the least
        left = used[~chosen[used]]
        if len(left) < 2 or taken + sizes[left].min() > max(total / 2, target):
            return None
        chosen[left[sizes[left].argmin()]] = True
    return chosen if chosen.any() else None


class _Mover:
    """Goes through the file once: what is kept moves up over the gaps that held-out tokens leave."""

    def __init__(self, file: BinaryIO, spare: BinaryIO, token_bytes: int) -> None:
        self._file, self._spare, self._token_bytes = file, spare, token_bytes
        self.kept = self._passed = 0

    def move(self, tokens: int, *, held_out: bool) -> None:
        size, source, target = (count * self._token_bytes for count in (tokens, self._passed, self.kept))
        for done in range(0, size if held_out or source != target else 0, _BLOCK_BYTES):
            self._file.seek(source + done)
            block = self._file.read(min(_BLOCK_BYTES, size - done))
            if held_out:
                self._spare.write(block)
            else:
                self._file.seek(target + done)
                self._file.write(block)
        self._passed += tokens
        self.kept += 0 if held_out else tokens
