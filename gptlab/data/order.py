"""Where each sequence of a run starts: a pure function of the seed, the data and its number."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_BLOCK = 4096  # starts are worked out this many at a time, since numpy is slow on a handful
_WHOLE = 2**32  # shares are whole numbers out of this, so that no rounding builds up


def windows_in(tokens: int, seq_len: int) -> int:
    """Whole windows in one epoch. Neighbours share a token: one's last target is the next's first input."""
    return (tokens - 1) // seq_len


class WindowOrder:
    """Each epoch visits every window once, in its own order, with no index held in memory.

    Each epoch after the first also shifts the windows' borders, so that a repeated text is cut in
    new places. The window that this pushes past the end wraps round to the start.
    """

    def __init__(self, tokens: int, seq_len: int, seed: int, fingerprint: str) -> None:
        self.windows = windows_in(tokens, seq_len)
        self._seq_len = seq_len
        self._salt = f"{seed} {fingerprint}"
        self._size = min(_BLOCK, max(64, 4 * self.windows))  # a block spans few epochs
        self._cached_index, self._cached_block = -1, np.empty(0, dtype=np.int64)

    def starts(self, first: int, count: int) -> np.ndarray:
        """Token offsets of the run's sequences `first` to `first + count`."""
        size = self._size
        blocks = [self._block(index) for index in range(first // size, (first + count - 1) // size + 1)]
        return np.concatenate(blocks)[first % size :][:count]

    def _block(self, index: int) -> np.ndarray:
        if self._cached_index != index:
            epochs, places = np.divmod(np.arange(self._size) + index * self._size, self.windows)
            parts = [self._in_epoch(epoch, places[epochs == epoch]) for epoch in np.unique(epochs).tolist()]
            self._cached_index, self._cached_block = index, np.concatenate(parts)
        return self._cached_block

    def _in_epoch(self, epoch: int, places: np.ndarray) -> np.ndarray:
        # Keys come from a hash, since numpy does not promise the same random streams across versions.
        keys = np.frombuffer(hashlib.sha512(f"{self._salt} {epoch}".encode()).digest(), dtype="<u8")
        shift = int(keys[-1]) % self._seq_len if epoch else 0
        return _permute(places, self.windows, keys[:-1]) * self._seq_len + shift


class _MixedSource(NamedTuple):
    order: WindowOrder
    offset: int  # of its first token among all the sources'
    share: int  # of the turns that the sources before it leave, out of `_WHOLE`


class MixedOrder:
    """Sources take turns by weight, evenly enough that every step has about the same mixture.

    `sources` gives each one's tokens and weight, in the order in which they are stored. Each goes through
    its own epochs.
    """

    def __init__(
        self, sources: Sequence[tuple[int, float]], seq_len: int, seed: int, fingerprint: str
    ) -> None:
        self._sources: list[_MixedSource] = []
        offset = 0
        for index, (tokens, weight) in enumerate(sources):
            order = WindowOrder(tokens, seq_len, seed, f"{fingerprint} {index}" if index else fingerprint)
            share = round(_WHOLE * weight / sum(later for _, later in sources[index:]))
            self._sources.append(_MixedSource(order, offset, share))
            offset += tokens

    def starts(self, first: int, count: int) -> np.ndarray:
        """Token offsets of the run's sequences `first` to `first + count`."""
        starts, open_places = np.empty(count, dtype=np.int64), np.arange(count)
        for order, offset, share in self._sources:
            # A source takes a turn whenever the running sum of its share passes a whole number.
            taken_before, remainder = divmod(first * share, _WHOLE)
            takes = np.diff((remainder + share * np.arange(len(open_places) + 1)) // _WHOLE) > 0
            if takes.any():
                starts[open_places[takes]] = offset + order.starts(taken_before, int(takes.sum()))
            open_places, first = open_places[~takes], first - taken_before
        return starts


def _permute(values: np.ndarray, size: int, keys: np.ndarray) -> np.ndarray:
    """A Feistel network permutes a power of four; values that land past `size` go through again."""
    half_bits = np.uint64(max(1, ((size - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half_bits) - np.uint64(1)
    values = values.astype(np.uint64)
    pending = np.arange(len(values))
    while len(pending):
        left, right = values[pending] >> half_bits, values[pending] & mask
        for key in keys:
            mixed = (right ^ key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
            left, right = right, left ^ ((mixed >> np.uint64(32)) & mask)
        values[pending] = (left << half_bits) | right
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)
