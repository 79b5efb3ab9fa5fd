"""What a hybrid model keeps for each row beside the KV cache: the states of its other layers.

A state stands for a whole text. Unlike keys and values, it cannot be cut back to a shorter one.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from gptlab.engine import delta_rule
from gptlab.engine.chunks import Chunks, tree_chunks
from gptlab.engine.delta_rule import DeltaInputs
from gptlab.engine.mixing import convolution


class StateCache:
    def __init__(self, rows: int, device: torch.device) -> None:
        self.rows, self.device = rows, device
        self._layers: list[Tensor] = []
        self.advances = torch.ones((), dtype=torch.bool, device=device)  # a tensor, for CUDA graphs to read

    @property
    def nbytes(self) -> int:
        return sum(states.nbytes for states in self._layers)

    def layer(self, number: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """The states (rows, *shape) of a convolution or a recurrence. The first pass allocates them."""
        if number == len(self._layers):
            self._layers.append(torch.zeros(self.rows, *shape, dtype=dtype, device=self.device))
        return self._layers[number]

    def clear(self, rows: Sequence[int]) -> None:
        cleared = torch.tensor(rows, dtype=torch.long).to(self.device)
        for states in self._layers:
            states.index_fill_(0, cleared, 0)

    def copy(self, copies: Tensor) -> None:
        """`copies` (2, count) are rows, and those that they are copied from."""
        for states in self._layers:
            states.index_copy_(0, copies[0], states.index_select(0, copies[1]))

    @contextmanager
    def held(self) -> Iterator[None]:
        """Inside, a step leaves the states as they are, so that it can be taken again."""
        self.advances.fill_(False)
        try:
            yield
        finally:
            self.advances.fill_(True)


class StateView:
    """One forward pass's `Mixing` over the cache. The layers must call it in the same order in every pass."""

    def __init__(self, cache: StateCache, rows: Sequence[int], lengths: Sequence[int] | None = None) -> None:
        """Each of the ascending rows adds that many tokens, or else one."""
        self._cache, self._lengths, self._layers_done = cache, lengths, 0
        self._neighbours = slice(rows[0], rows[-1] + 1)
        has_gaps = rows[-1] + 1 - rows[0] > len(rows)
        self._scattered = torch.tensor(rows).to(cache.device) if has_gaps else None
        self._windows: dict[int, tuple[Tensor, Tensor]] = {}  # by the number of inputs that a row keeps

    @contextmanager
    def _states(self, shape: Sequence[int], dtype: torch.dtype) -> Iterator[Tensor]:
        """The next layer's states in those rows, to be changed in place."""
        stored = self._cache.layer(self._layers_done, shape, dtype)
        self._layers_done += 1
        if self._scattered is None:
            yield stored[self._neighbours]
        else:
            yield (states := stored.index_select(0, self._scattered))
            stored.index_copy_(0, self._scattered, states)

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        """A row's state is its last inputs, the oldest first."""
        kept = weight.size(1) - 1
        with self._states((kept, x.size(1)), x.dtype) as states:
            if self._lengths is None:
                window = torch.cat([states, x[:, None]], dim=1)
                states.copy_(torch.where(self._cache.advances, window[:, 1:], states))
                return (window * weight.T).sum(1).to(x.dtype)
            if kept not in self._windows:
                self._windows[kept] = _windows(self._lengths, kept, x.device)
            (earlier, last), table = self._windows[kept], torch.cat([states.flatten(0, 1), x])
            states.copy_(table[last])
            return convolution(x, weight, table, earlier)

    def delta_rule(self, inputs: DeltaInputs) -> Tensor:
        with self._states((*inputs.k.shape[1:], inputs.v.size(2)), torch.float32) as states:
            if self._lengths is None:
                return delta_rule.by_token(inputs, states, self._cache.advances)
            return delta_rule.by_chunk(inputs, self._chunks, states)

    @cached_property
    def _chunks(self) -> Chunks:
        assert self._lengths
        return tree_chunks(self._lengths, [0] * len(self._lengths), self._cache.device)


def _windows(lengths: Sequence[int], kept: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Places in a table of all rows' kept inputs and then the new ones.

    They are those before each new token (kept, tokens), and the last ones of each row (rows, kept).
    """
    earlier, last = [], []
    starts = accumulate(lengths, initial=len(lengths) * kept)
    for row, (start, length) in enumerate(zip(starts, lengths, strict=False)):
        text = np.concatenate([row * kept + np.arange(kept), start + np.arange(length)])
        earlier.append(text[np.arange(kept)[:, None] + np.arange(length)])
        last.append(text[length:])
    return (
        torch.from_numpy(np.concatenate(earlier, axis=1)).to(device),
        torch.from_numpy(np.stack(last)).to(device),
    )
