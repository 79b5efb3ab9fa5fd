"""Cut a packed row into the chunks of a recurrence, and order them so that many are computed at once.

A chunk ends wherever another example branches off, so that its state can be handed to each branch:

    examples  S S S a a a     S S S b     c c
    level 0   S S    c c                            with chunks of two tokens
    level 1   S
    level 2   a a    b                              both go on from the state after level 1
    level 3   a
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gptlab.data.examples.packing import to_device
from gptlab.engine.execution import CHUNK_TOKENS


class Chunks(NamedTuple):
    """They are listed level by level. A chunk goes on from the state of one in the level before."""

    counts: list[int]  # of each level's chunks
    # For each level, its chunks' parents among the level before. None if they are just that level, in order.
    parents: list[Tensor | None]
    sources: Tensor  # (chunks, CHUNK_TOKENS): the token of the row that goes to each place
    is_padding: Tensor  # the same shape
    places: Tensor  # for each token of the row, its place in the flattened chunks
    branches: Tensor  # (chunks,): the branch that each lies in


class _Chunk(NamedTuple):
    start: int
    end: int
    branch: int
    parent: int  # its number in the level before


def tree_chunks(lengths: Sequence[int], shared: Sequence[int], device: torch.device) -> Chunks:
    """For branches of those lengths, each of which follows `shared` tokens of the example before it."""
    starts = [0, *accumulate(lengths)]
    forks = _forks(starts, shared)
    cuts = sorted({*starts, *(fork for fork in forks if fork is not None)})
    levels: list[list[_Chunk]] = []
    ending_at: dict[int | None, tuple[int, int]] = {None: (-1, 0)}  # a chunk's level, and its number there
    branch = 0
    for cut, next_cut in pairwise(cuts):
        if cut == starts[branch + 1]:
            branch += 1
        for start in range(cut, next_cut, CHUNK_TOKENS):
            parent_level, parent = ending_at[forks[branch] if start == starts[branch] else start]
            level, end = parent_level + 1, min(start + CHUNK_TOKENS, next_cut)
            if level == len(levels):
                levels.append([])
            ending_at[end] = level, len(levels[level])
            levels[level].append(_Chunk(start, end, branch, parent))
    return _as_tensors(levels, device)


def _forks(starts: Sequence[int], shared: Sequence[int]) -> list[int | None]:
    """For each branch, the place in the row where the prefix that it shares ends."""
    forks: list[int | None] = []
    ancestors: list[int] = []  # the branches that make up the latest example
    for branch, before in enumerate(shared):
        while ancestors and shared[ancestors[-1]] >= before:
            ancestors.pop()
        forks.append(starts[ancestors[-1]] + before - shared[ancestors[-1]] if before else None)
        ancestors.append(branch)
    return forks


def _as_tensors(levels: list[list[_Chunk]], device: torch.device) -> Chunks:
    starts, ends, branches, parents = np.array([chunk for level in levels for chunk in level]).T.copy()
    sources = starts[:, None] + np.arange(CHUNK_TOKENS)
    is_padding = sources >= ends[:, None]
    places = np.empty(ends.max(), dtype=np.int64)
    places[sources[~is_padding]] = np.flatnonzero(~is_padding)
    arrays = [parents, np.minimum(sources, ends[:, None] - 1), is_padding, places, branches]
    all_parents, *tensors = to_device([torch.from_numpy(array) for array in arrays], device)
    counts = [len(level) for level in levels]
    level_parents: list[Tensor | None] = [None]
    for (before, level), numbers in zip(pairwise(levels), all_parents.split(counts)[1:], strict=True):
        is_in_order = [chunk.parent for chunk in level] == list(range(len(before)))
        level_parents.append(None if is_in_order else numbers)
    return Chunks(counts, level_parents, *tensors)


def chain_chunks(tokens: int, device: torch.device) -> Chunks:
    """For one sequence. Nothing comes from the host, so a CUDA graph can record this."""
    count = -(-tokens // CHUNK_TOKENS)
    places = torch.arange(count * CHUNK_TOKENS, device=device)
    sources = places.view(count, CHUNK_TOKENS)
    return Chunks(
        counts=[1] * count,
        parents=[None] * count,
        sources=sources.clamp(max=tokens - 1),
        is_padding=sources >= tokens,
        places=places[:tokens],
        branches=places.new_zeros(count),
    )
