"""Cut a step's examples into micro-batches under a budget of tokens, with common beginnings stored once.

In dictionary order, examples that begin alike are neighbours. Each then adds to the row only what follows the
beginning that it has in common with the one before, and that lays out their prefix tree depth first:

    examples  S S a a x     S S a a y     S S b
    row       S S a a x     y             b           7 tokens in place of 13
    positions 0 1 2 3 4     4             2
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, groupby, pairwise, takewhile
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import register_pytree_node, tree_map_only

from gptlab.data.examples.store import Tokens, common_length


class Targeted(Tokens):
    """An example whose labelled places have `targets` of their own, and not the tokens that follow them."""

    targets: np.ndarray


class _Inputs(NamedTuple):
    ids: np.ndarray
    scored: np.ndarray  # the positions whose next token carries loss
    targets: np.ndarray
    number: int = 0  # among the examples that are being packed

    @classmethod
    def of(cls, number: int, example: Tokens, *, trimmed: bool = False) -> "_Inputs":
        """No loss depends on the tokens from the last target on, so `trimmed` leaves them out."""
        # By position, not by id, so an end token keeps its label even if it is also the pad token.
        scored = np.flatnonzero(example.labelled[1:])
        end = scored[-1] + 1 if trimmed and len(scored) else None
        return cls(
            example.ids[:end],
            scored,
            example.targets if isinstance(example, Targeted) else example.ids[scored + 1],
            number,
        )


class _Unit(NamedTuple):
    """Examples that must be in one pack."""

    ids: np.ndarray  # that they all begin with
    members: list[_Inputs]


class _HasIds(Protocol):
    @property
    def ids(self) -> np.ndarray: ...


Example = TypeVar("Example", bound=_HasIds)
Tree = TypeVar("Tree")  # tensors, in any tuples or packs


@dataclass(frozen=True)
class Branches:
    """Who attends to whom in a packed row. A branch is the tokens that one example adds to it."""

    lengths: tuple[int, ...]  # this and the next are empty once a pack is filled for a CUDA graph
    shared: tuple[int, ...]  # how many tokens come before each branch in its example
    paths: Tensor  # the places in the row of each example's tokens, one example after the other
    bounds: Tensor  # (2, branches + 1): where the branches begin in the row, and their examples in `paths`
    longest: int  # no example is longer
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
    owners: np.ndarray  # on the host: the number of the example that each target is of

    def to(self, device: torch.device) -> "Pack":
        return replace(to_device(self, device), saved_tokens=self.saved_tokens, owners=self.owners)


# As arguments of a CUDA graph. What a pack knows only for the host's sake is left behind.
register_pytree_node(
    Branches,
    lambda branches: ([branches.paths, branches.bounds], _plain_values(branches)),
    lambda tensors, plain: Branches(*plain[:2], *tensors, *plain[2:]),
)
register_pytree_node(
    Pack,
    lambda pack: ([pack.ids, pack.positions, pack.branches, pack.labelled, pack.targets], None),
    lambda parts, _: Pack(*parts, saved_tokens=0, owners=np.arange(0)),  # type: ignore[misc]
)


def _plain_values(branches: Branches) -> tuple[Any, ...]:
    return branches.lengths, branches.shared, branches.longest, branches.shares


def to_device(tensors: Tree, device: torch.device) -> Tree:
    """From pinned memory, so that the host does not wait for the device to finish the step before."""
    if device.type == "cuda":
        return tree_map_only(
            Tensor, lambda tensor: tensor.pin_memory().to(device, non_blocking=True), tensors
        )
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), tensors)


def in_tree_order(examples: Sequence[Example]) -> tuple[list[Example], list[int]]:
    """Sorted, and how many tokens each has in common with the one before."""
    ordered = sorted(examples, key=lambda example: example.ids.astype(">u4").tobytes())
    return ordered, [0] * bool(ordered) + [common_length(a.ids, b.ids) for a, b in pairwise(ordered)]


def tree_tokens(examples: Sequence[_HasIds]) -> int:
    """With each common beginning counted once."""
    return sum(len(example.ids) for example in examples) - sum(in_tree_order(examples)[1])


def _units(examples: Sequence[Tokens], together: int, *, trimmed: bool = False) -> list[_Unit]:
    inputs = [_Inputs.of(*own, trimmed=trimmed) for own in enumerate(examples)]
    runs = (inputs[at : at + together] for at in range(0, len(inputs), together))
    return [_Unit(own[0].ids[: min(common_length(own[0].ids, e.ids) for e in own)], own) for own in runs]


def packed(
    examples: Sequence[Tokens],
    budget: int,
    *,
    share: bool = False,
    most_keys: int = 2**62,
    together: int = 1,
) -> Iterator[Pack]:
    """`most_keys` limits a pack's tokens as if none were shared. Each run of `together` stays in one pack."""
    units = _units(examples, together, trimmed=share)
    ordered, common = in_tree_order(units) if share else (units, [0] * len(units))
    keys = [sum(len(own.ids) for own in unit.members) for unit in ordered]
    # Each group is its examples, its tokens and its keys.
    groups = {
        n: (unit.members, keys[n] - share * (together - 1) * len(unit.ids), keys[n])
        for n, unit in enumerate(ordered)
    }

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
    for members, _, _ in packs:
        yield _pack(*in_tree_order(members)) if share else _pack(members, [0] * len(members))


def padded(examples: Sequence[Tokens], budget: int, together: int = 1) -> Iterator[Pack]:
    """Grouped by length. Padding comes after the tokens, where a causal model cannot see it."""

    def longest(unit: _Unit) -> int:
        return max(len(own.ids) for own in unit.members)

    waiting = sorted(_units(examples, together), key=lambda unit: -longest(unit))
    while waiting:
        width = longest(waiting[0])
        count = min(max(1, budget // width // together), sum(2 * longest(unit) > width for unit in waiting))
        own, waiting = [row for unit in waiting[:count] for row in unit.members], waiting[count:]
        rows = [row._replace(ids=np.pad(row.ids, (0, width - len(row.ids)))) for row in own]
        yield _pack(rows, [0] * len(rows), rows=len(rows))


def dealt(examples: Sequence[Example], ranks: int, *, share: bool = False) -> list[list[Example]]:
    """About as many tokens to each rank. With `share`, examples that begin alike stay together."""
    hands: list[list[Example]] = [[] for _ in range(ranks)]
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
    for (ids, scored, *_), before in zip(examples, shared, strict=True):
        path = np.concatenate([path[:before], np.arange(end, end := end + len(ids) - before)])
        if before < len(ids):  # a copy of the example before adds only its labels
            branches.append((ids[before:], np.arange(before, len(ids)), path, before))
        labelled.append(path[scored])
    saved = sum(shared)
    tokens, positions, paths, shared = zip(*branches, strict=True)
    sizes = [[len(own) for own in parts] for parts in (tokens, paths)]
    bounds = torch.from_numpy(np.array([[0, *accumulate(row)] for row in sizes], dtype=np.int32))
    return Pack(
        ids=_joined(tokens).view(rows, -1),
        positions=_joined(positions).view(rows, -1),
        branches=Branches(tuple(sizes[0]), shared, _joined(paths), bounds, max(sizes[1]), any(shared)),
        labelled=_joined(labelled),
        targets=_joined([example.targets for example in examples]),
        saved_tokens=saved,
        owners=np.repeat([own.number for own in examples], [len(own.targets) for own in examples]),
    )


def _joined(parts: Sequence[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.concatenate(parts))
