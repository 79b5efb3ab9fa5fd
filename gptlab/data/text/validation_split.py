"""Hold tokens out for validation, in flat memory.

Documents fall into buckets by a seeded hash of their text, and whole buckets are held out. So copies of a
document are always on the same side, wherever they stand. A source of few documents holds out its end.
"""

import shutil
from collections.abc import Iterator, Sequence
from typing import BinaryIO, NamedTuple

import numpy as np

from gptlab.data.text.encoding import INDEX_ROW, Written

MANY_DOCUMENTS = 10
VAL_FRACTION = 0.1
BUCKETS = 2**18
_BLOCK_ROWS, _BLOCK_BYTES = 2**16, 2**20


class Split(NamedTuple):
    train_tokens: list[int]  # for each source
    held_buckets: np.ndarray | None  # [BUCKETS] of bool; None if every source holds out its end


class _Stretch(NamedTuple):
    """A run of tokens that are all on one side."""

    tokens: int
    held_out: bool


def bucket_of(digest: bytes) -> int:
    return int.from_bytes(digest, "little") % BUCKETS


def hold_out(
    file: BinaryIO, index: BinaryIO, spare: BinaryIO, parts: Sequence[Written], share: float, token_bytes: int
) -> Split:
    """Move the validation tokens to the end of `file`, in place. `spare` holds them meanwhile."""
    bucket_tokens = np.zeros(BUCKETS, dtype=np.int64)
    for part in parts:
        if part.rows >= MANY_DOCUMENTS:
            for lengths, buckets in _index_blocks(index, part):
                np.add.at(bucket_tokens, buckets, lengths)
    held_buckets = choose_buckets(bucket_tokens, share)

    # One pass through the file: what is kept moves up over the gaps that held-out tokens leave.
    train_tokens, read_offset, write_offset = [0] * len(parts), 0, 0
    for number, part in enumerate(parts):
        for stretch in _stretches(index, part, held_buckets, share):
            size = stretch.tokens * token_bytes
            if stretch.held_out:
                _copy(file, read_offset, spare, spare.tell(), size)
            else:
                if read_offset != write_offset:
                    _copy(file, read_offset, file, write_offset, size)
                write_offset += size
                train_tokens[number] += stretch.tokens
            read_offset += size
    file.seek(write_offset)
    spare.seek(0)
    shutil.copyfileobj(spare, file)
    return Split(train_tokens, held_buckets)


def _stretches(
    index: BinaryIO, part: Written, held_buckets: np.ndarray | None, share: float
) -> Iterator[_Stretch]:
    if held_buckets is None or part.rows < MANY_DOCUMENTS:
        kept = int(part.tokens * (1 - share))
        yield _Stretch(kept, held_out=False)
        yield _Stretch(part.tokens - kept, held_out=True)
        return
    for lengths, buckets in _index_blocks(index, part):
        held = held_buckets[buckets]
        starts = np.flatnonzero(np.diff(held, prepend=~held[0]))  # the documents at which the side changes
        yield from map(_Stretch, np.add.reduceat(lengths, starts).tolist(), held[starts].tolist())


def _copy(source: BinaryIO, source_offset: int, target: BinaryIO, target_offset: int, size: int) -> None:
    for done in range(0, size, _BLOCK_BYTES):
        source.seek(source_offset + done)
        block = source.read(min(_BLOCK_BYTES, size - done))
        target.seek(target_offset + done)
        target.write(block)


def held_documents(
    index: BinaryIO, part: Written, held_buckets: np.ndarray, numbers: np.ndarray
) -> list[int]:
    """Which of the part's documents with these numbers are held out."""
    held = []
    for block, (_, buckets) in enumerate(_index_blocks(index, part)):
        held += np.intersect1d(block * _BLOCK_ROWS + np.flatnonzero(held_buckets[buckets]), numbers).tolist()
    return held


def _index_blocks(index: BinaryIO, part: Written) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The lengths and the buckets of the part's documents, a block at a time."""
    index.seek(part.first_row * INDEX_ROW.itemsize)
    for done in range(0, part.rows, _BLOCK_ROWS):
        block = np.frombuffer(index.read(min(_BLOCK_ROWS, part.rows - done) * INDEX_ROW.itemsize), INDEX_ROW)
        yield block["tokens"].astype(np.int64), (block["hash"] % BUCKETS).astype(np.int64)


def choose_buckets(sizes: np.ndarray, share: float) -> np.ndarray | None:
    """Mark buckets that hold about that share of the sizes. None if whole buckets cannot come near it."""
    total, filled = int(sizes.sum()), np.flatnonzero(sizes)
    target = share * total
    most = min(1.25 * target, (target + total) / 2)
    taken, chosen = 0, np.zeros(len(sizes), dtype=bool)
    for bucket, size in zip(filled.tolist(), sizes[filled].tolist(), strict=True):
        if taken >= target:
            break
        if taken + size <= most:
            chosen[bucket] = True
            taken += size
    if taken < target / 2:  # the buckets that are left are all too large, so take the smallest
        left = filled[~chosen[filled]]
        if len(left) < 2 or taken + sizes[left].min() > max(total / 2, target):
            return None
        chosen[left[sizes[left].argmin()]] = True
    return chosen if chosen.any() else None
