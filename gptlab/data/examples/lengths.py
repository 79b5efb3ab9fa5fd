"""The length limit of a fine-tune, and the windows that it cuts plain text into."""

from pathlib import Path
from typing import Protocol

import numpy as np

from gptlab.config.schema import TrainConfig
from gptlab.data.examples.store import read_index
from gptlab.errors import UserError
from gptlab.units import format_number

USUAL_LIMIT = 2048  # of a window of plain text
NO_LIMIT = 2**31
_WINDOWS, _SHORTEST_WINDOW = 32, 128
_FEWEST_WHOLE_TEXTS = 10  # with fewer texts, windows are held out, and not whole texts


class HasPositions(Protocol):
    """A base model, as far as the limit depends on it."""

    @property
    def name(self) -> str: ...
    @property
    def most_positions(self) -> int | None: ...


def length_limit(config: TrainConfig, base: HasPositions, index: np.ndarray, val_index: np.ndarray) -> int:
    """By default no answer is cut, since it would lose its conclusion and its stop token."""
    positions, seq_len = base.most_positions, config.train.seq_len
    if seq_len != "auto":
        if positions and seq_len > positions:
            raise UserError(
                f"train.seq_len={seq_len} is more than the positions of base={base.name}. Give {positions} "
                "or less."
            )
        return seq_len
    uncut = _never_windowed(np.concatenate([index, val_index]))
    needed = longest(uncut)
    if positions and needed > positions:
        too_long = np.count_nonzero(np.maximum(uncut["length"], uncut["rejected_length"]) > positions)
        raise UserError(
            f"base={base.name} has {positions:,} positions, too few for {too_long:,} of the "
            f"{format_number(len(uncut), 'example')}: the longest has {needed:,} tokens. Shorten those "
            f"or use another base, or give train.seq_len={positions} to train on them without their ends."
        )
    window = _window_for(int(index["length"].sum())) if index["plain"].all() else USUAL_LIMIT
    limit = max(min(window, longest(index)), needed)
    return min(positions or NO_LIMIT, -(-limit // 64) * 64)


def needed_length(folder: Path) -> int:
    """The limit that cuts none of the answers in that folder of examples."""
    return longest(_never_windowed(read_index(folder)))


def longest(index: np.ndarray) -> int:
    return int(max(index["length"].max(initial=1), index["rejected_length"].max(initial=1)))


def _never_windowed(index: np.ndarray) -> np.ndarray:
    return index[(index["plain"] == 0) | (index["rejected_length"] > 0)]


def _window_for(tokens: int) -> int:
    """Raw text can be cut anywhere, so a short one gets shorter windows, and with them enough steps."""
    return min(USUAL_LIMIT, max(_SHORTEST_WINDOW, (1 << (tokens // _WINDOWS).bit_length()) // 2))


def windowed(index: np.ndarray, seq_len: int) -> np.ndarray:
    """A long plain text loses nothing: it becomes several examples, each sharing a token with the next."""
    counts = np.where(index["plain"], -(-(index["length"].astype(np.int64) - 1) // (seq_len - 1)), 1)
    windows = np.repeat(index, counts)
    offsets = (np.arange(len(windows)) - np.repeat(np.cumsum(counts) - counts, counts)) * (seq_len - 1)
    windows["start"] += offsets.astype(np.uint64)
    remaining = windows["length"] - offsets
    windows["length"] = np.where(windows["plain"], np.minimum(remaining, seq_len), remaining)
    if len(np.unique(index["hash"])) < _FEWEST_WHOLE_TEXTS:
        windows["hash"] += offsets.astype(np.uint64)
    return windows
