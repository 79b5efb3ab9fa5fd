"""How tokens meet outside attention in a hybrid model: in short convolutions, and in the gated delta rule.

A model's layers call a `Mixing` for both. The one here serves a packed row, and `state_cache` has
generation's.
"""

from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

from gptlab.data.examples.packing import Branches
from gptlab.engine import delta_rule
from gptlab.engine.attention import recomputed
from gptlab.engine.chunks import Chunks, tree_chunks
from gptlab.engine.delta_rule import LEAST_LOG_DECAY, DeltaInputs, SequenceKernel


class Mixing(Protocol):
    """It lasts for one forward pass."""

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        """A causal convolution of each channel of `x` (tokens, channels) with `weight` (channels, taps)."""

    def delta_rule(self, inputs: DeltaInputs) -> Tensor:
        """The outputs (tokens, heads, value_dim)."""


def convolution(x: Tensor, weight: Tensor, table: Tensor, earlier: Tensor) -> Tensor:
    """`earlier` (taps - 1, tokens) has the rows of `table` that come before each token, the oldest first."""
    *taps, last_tap = weight.to(x.dtype).T.contiguous()
    output = x * last_tap
    for tap, rows in zip(taps, earlier, strict=True):
        output.addcmul_(table.index_select(0, rows), tap)
    return output


class PackedMixing:
    """Each example of a packed row is computed as if it stood alone."""

    def __init__(self, branches: Branches, tokens: int, kernel: SequenceKernel | None = None) -> None:
        """`kernel` is a faster one for the delta rule, if there is any."""
        self._branches, self._tokens, self._kernel = branches, tokens, kernel
        self._earlier: dict[int, Tensor] = {}  # by the number of taps

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        if (taps := weight.size(1)) not in self._earlier:
            places, example_starts = self._in_paths
            before = places - torch.arange(taps - 1, 0, -1, device=x.device)[:, None]
            rows = self._branches.paths[before.clamp(min=0)]
            self._earlier[taps] = rows.masked_fill(before < example_starts, self._tokens)
        return convolution(x, weight, F.pad(x, (0, 0, 0, 1)), self._earlier[taps])  # a last row of zeros

    def delta_rule(self, inputs: DeltaInputs) -> Tensor:
        if self._branches.lengths and not self._kernel:
            return delta_rule.by_chunk(inputs, self._chunks)
        if self._branches.shares:
            return recomputed(self._along_paths, *inputs)
        return self._end_to_end(inputs)

    def _along_paths(self, *inputs: Tensor) -> Tensor:
        """Each example gets a copy of its prefix, as in attention. No shape then depends on the tree."""
        gathered = DeltaInputs(*(tensor.index_select(0, self._branches.paths) for tensor in inputs))
        return self._end_to_end(gathered).index_select(0, self._in_paths[0])

    def _end_to_end(self, inputs: DeltaInputs) -> Tensor:
        """Whole examples as one sequence, in which the state decays to nothing where each begins."""
        g = inputs.g.index_fill(0, self._branches.bounds[1, :-1].long(), LEAST_LOG_DECAY - 1)
        return (self._kernel or delta_rule.plain_sequence)(inputs._replace(g=g))

    @cached_property
    def _chunks(self) -> Chunks:
        return tree_chunks(self._branches.lengths, self._branches.shared, self._branches.paths.device)

    @cached_property
    def _in_paths(self) -> tuple[Tensor, Tensor]:
        """For each token, its place in `paths`, and where its example begins there."""
        starts, path_starts = self._branches.bounds.long()
        tokens = torch.arange(self._tokens, device=starts.device)
        branch = torch.bucketize(tokens, starts[1:-1], right=True)
        return tokens + (path_starts - starts)[branch + 1], path_starts[branch]
