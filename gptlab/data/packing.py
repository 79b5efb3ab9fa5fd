"""Cut a step's examples into micro-batches under a budget of tokens, with common beginnings stored once.

In dictionary order, examples that begin alike are neighbours. Each then adds to the row only what follows the
beginning that it has in common with the one before, and that lays out their prefix tree depth first:

    examples  S S a a x     S S a a y     S S b
    row       S S a a x     y             b           7 tokens in place of 13
    positions 0 1 2 3 4     4             2
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import accumulate, groupby, pairwise, takewhile
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from gptlab.data.examples import Tokens


class Targeted(Tokens):
    """An example whose labelled places have `targets` of their own, and not the tokens that follow them."""

    targets: np.ndarray


class _Inputs(NamedTuple):
    ids: np.ndarray
    scored: np.ndarray  # the positions whose next token carries loss
    targets: np.ndarray

    @classmethod
    def of(cls, example: Tokens, *, trimmed: bool = False) -> "_Inputs":
        """No loss depends on the tokens from the last target on, so `trimmed` leaves them out."""
        # By position, not by id, so an end token keeps its label even if it is also the pad token.
        scored = np.flatnonzero(example.labelled[1:])
        end = scored[-1] + 1 if trimmed and len(scored) else None
        return cls(
            example.ids[:end],
            scored,
            example.targets if isinstance(example, Targeted) else example.ids[scored + 1],
        )


Example = TypeVar("Example", Tokens, _Inputs)


@dataclass(frozen=True)
class Branches:
    """Who attends to whom in a packed row. A branch is the tokens that one example adds to it."""

    lengths: tuple[int, ...]
    shared: tuple[int, ...]  # how many tokens come before each branch in its example
    paths: Tensor  # the places in the row of each example's tokens, one example after the other
    bounds: Tensor  # (2, branches + 1): where the branches begin in the row, and their examples in `paths`
    longest: int  # of the examples
    shares: bool

    @cached_property
    def blocks(self) -> list[tuple[slice, slice]]:
        """Queries, and the keys of an earlier branch that all of them see."""
        starts, found = [0, *accumulate(self.lengths)], []
        for branch, before in enumerate(self.shared):
            first = branch + 1
            for depth, later in groupby(takewhile(before.__lt__, accumulate(self.shared[first:], min))):
                last, start = first + len(list(later)), starts[branch]
                found.append((slice(starts[first], starts[last]), slice(start, start + depth - before)))
                first = last
        return found


@dataclass(frozen=True)
class Pack:
    """Examples in one row, or, where that is not safe, one to a row with padding after."""

    ids: Tensor  # (rows, time)
    positions: Tensor  # the same; of each token in its example
    branches: Branches
    labelled: Tensor  # places in the flattened rows; a shared one, once for each example that learns from it
    targets: Tensor  # the token that follows each of them
    saved_tokens: int  # by sharing

    def to(self, device: torch.device) -> "Pack":
        return replace(_moved(self, device), branches=_moved(self.branches, device))


def _moved(holder: Any, device: torch.device) -> Any:
    cuda, values = device.type == "cuda", {own.name: getattr(holder, own.name) for own in fields(holder)}
    tensors = {name: value for name, value in values.items() if isinstance(value, Tensor)}
    pinned = {name: tensor.pin_memory() if cuda else tensor for name, tensor in tensors.items()}
    return replace(holder, **{name: own.to(device, non_blocking=cuda) for name, own in pinned.items()})


def in_tree_order(examples: Sequence[Example]) -> tuple[list[Example], list[int]]:
    """Sorted, and how many tokens each has in common with the one before."""
    ordered = sorted(examples, key=lambda example: example.ids.astype(">u4").tobytes())
    return ordered, [0] * bool(ordered) + [common_length(a.ids, b.ids) for a, b in pairwise(ordered)]


def common_length(one: np.ndarray, other: np.ndarray) -> int:
    shorter = min(len(one), len(other))
    return int(np.append(one[:shorter] != other[:shorter], True).argmax())


def tree_tokens(examples: Sequence[Tokens]) -> int:
    """With each common beginning counted once."""
    return sum(len(example.ids) for example in examples) - sum(in_tree_order(examples)[1])


def packed(
    examples: Sequence[Tokens], budget: int, multiple: int = 1, *, share: bool = False, most_keys: int = 2**62
) -> Iterator[Pack]:
    """`multiple` rounds a pack up, for few shapes. `most_keys` limits its tokens as if none were shared."""
    inputs = [_Inputs.of(example, trimmed=share) for example in examples]
    ordered, common = in_tree_order(inputs) if share else (inputs, [0] * len(inputs))
    # Each group is its examples' numbers, its tokens and its keys.
    groups = {n: ([n], len(example.ids), len(example.ids)) for n, example in enumerate(ordered)}

    def joined(one: Any, other: Any, saved: int) -> Any:
        both = (one[0] + other[0], one[1] + other[1] - saved, one[2] + other[2])
        return both if both[1] <= budget and both[2] <= most_keys else None

    # Neighbours join first where they share most. Then the largest group goes into the first pack with room.
    for link in sorted(filter(common.__getitem__, range(len(common))), key=lambda link: -common[link]):
        first = max(number for number in groups if number < link)
        if both := joined(groups[first], groups[link], common[link]):
            groups[first] = both
            del groups[link]
    packs, by_all = list[Any](), min(common[1:], default=0)
    for group in sorted(groups.values(), key=lambda group: -group[1]):
        room = next((n for n, own in enumerate(packs) if joined(own, group, by_all)), None)
        if room is None:
            packs.append(group)
        else:
            packs[room] = joined(packs[room], group, by_all)
    for numbers, _, _ in packs:
        own = [ordered[number] for number in numbers]
        own, shared = in_tree_order(own) if share else (own, [0] * len(own))
        lengths = [len(example.ids) for example in own]
        # Filler is examples with no label, short enough for any model's positions.
        spare, longest = (sum(shared) - sum(lengths)) % multiple, max(lengths)
        fillers = [_blank(min(longest, spare - done)) for done in range(0, spare, longest)]
        yield _pack([*own, *fillers], shared + [0] * len(fillers))


def padded(examples: Sequence[Tokens], budget: int) -> Iterator[Pack]:
    """Grouped by length. Padding comes after the tokens, where a causal model cannot see it."""
    waiting = sorted(examples, key=lambda example: -len(example.ids))
    while waiting:
        width = len(waiting[0].ids)
        count = min(max(1, budget // width), sum(2 * len(example.ids) > width for example in waiting))
        own, waiting = waiting[:count], waiting[count:]
        rows = [_Inputs.of(row)._replace(ids=np.pad(row.ids, (0, width - len(row.ids)))) for row in own]
        yield _pack(rows, [0] * count, rows=count)


def dealt(examples: Sequence[Tokens], ranks: int, *, share: bool = False) -> list[list[Tokens]]:
    """About as many tokens to each rank. With `share`, examples that begin alike stay together."""
    hands: list[list[Tokens]] = [[] for _ in range(ranks)]
    if share and examples:
        ordered, common = in_tree_order(examples)
        by_all = min(common[1:], default=0)  # which every rank computes
        added = np.array([len(own.ids) + 1 for own in ordered]) - np.maximum(common, by_all)
        for example, middle in zip(ordered, added.cumsum() - added / 2, strict=True):
            hands[int(middle * ranks / added.sum())].append(example)
        return hands
    for example in sorted(examples, key=lambda example: -len(example.ids)):
        min(hands, key=lambda own: sum(len(e.ids) for e in own)).append(example)
    return hands


def empty_pack() -> Pack:
    """A micro-batch that adds nothing, for a rank that must keep in step with the others."""
    return _pack([_blank(2)], [0])


def _blank(length: int) -> _Inputs:
    return _Inputs(np.zeros(length, dtype=np.int64), np.arange(0), np.arange(0))


def _pack(examples: Sequence[_Inputs], shared: Sequence[int], rows: int = 1) -> Pack:
    path, end, branches, labelled = np.arange(0), 0, [], []
    for (ids, scored, _), before in zip(examples, shared, strict=True):
        path = np.concatenate([path[:before], np.arange(end, end := end + len(ids) - before)])
        if before < len(ids):  # a copy of the example before adds only its labels
            branches.append((ids[before:], np.arange(before, len(ids)), path, before))
        labelled.append(path[scored])
    saved = sum(shared)
    tokens, positions, paths, shared = zip(*branches, strict=True)
    sizes = [[len(own) for own in parts] for parts in (tokens, paths)]
    bounds = torch.tensor([[0, *accumulate(own)] for own in sizes], dtype=torch.int32)
    return Pack(
        ids=_joined(tokens).view(rows, -1),
        positions=_joined(positions).view(rows, -1),
        branches=Branches(tuple(sizes[0]), shared, _joined(paths), bounds, max(sizes[1]), any(shared)),
        labelled=_joined(labelled),
        targets=_joined([example.targets for example in examples]),
        saved_tokens=saved,
    )


def _joined(parts: Sequence[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.concatenate(parts))
