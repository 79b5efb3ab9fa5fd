"""Cut a step's examples into micro-batches under a budget of tokens, with common beginnings stored once.

In dictionary order, examples that begin alike are neighbours. Each then adds to the row only what follows the
beginning that it has in common with the one before, and that lays out their prefix tree depth first:

    examples  S S a a x     S S a a y     S S b
    row       S S a a x     y             b           7 tokens in place of 13
    positions 0 1 2 3 4     4             2
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, groupby, pairwise, takewhile
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import register_pytree_node, tree_map_only

from gptlab.data.examples.store import Tokens, common_length

IGNORE = -100  # a target that carries no loss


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
        return cls(example.ids[:end], scored, example.ids[scored + 1], number)


class _Unit(NamedTuple):
    """Examples that must be in one pack."""

    ids: np.ndarray  # that they all begin with
    members: list[_Inputs]


class _Bin(NamedTuple):
    """Examples on their way into one pack."""

    members: list[_Inputs]
    tokens: int  # with shared ones counted once
    keys: int  # tokens, as if none were shared


class _HasIds(Protocol):
    @property
    def ids(self) -> np.ndarray: ...


Example = TypeVar("Example", bound=_HasIds)
Tree = TypeVar("Tree")  # tensors, in any tuples, dictionaries or packs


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
    # The batch's columns: the values of this pack's targets, and of all of the batch's examples.
    columns: dict[str, Tensor] = field(default_factory=dict)
    example_columns: dict[str, Tensor] = field(default_factory=dict)
    # The rest is for the host alone.
    saved_tokens: int = 0  # by sharing
    owners: np.ndarray = field(default_factory=lambda: np.arange(0))  # the number of each target's example

    def to(self, device: torch.device) -> "Pack":
        return replace(to_device(self, device), saved_tokens=self.saved_tokens, owners=self.owners)

    def with_targets(self, kept: np.ndarray) -> Self:
        """The same tokens, with only the targets that a mask keeps. The pack must be on the host."""

        def select(values: Tensor) -> Tensor:
            return torch.from_numpy(values.numpy()[kept])

        return replace(
            self,
            labelled=select(self.labelled),
            targets=select(self.targets),
            columns={name: select(values) for name, values in self.columns.items()},
            owners=self.owners[kept],
        )

    def sum_by_example(self, values: Tensor) -> Tensor:
        """From a value for each target to a sum for each example of a batch that has `example_columns`.

        An example that is in another pack gets 0.
        """
        examples = len(next(iter(self.example_columns.values())))
        return values.new_zeros(examples).index_add(0, self.columns["example"], values)


def _branches_as_arguments(branches: Branches) -> tuple[list[Tensor], tuple[Any, ...]]:
    plain_values = (branches.lengths, branches.shared, branches.longest, branches.shares)
    return [branches.paths, branches.bounds], plain_values


def _branches_from_arguments(tensors: Any, plain_values: tuple[Any, ...]) -> Branches:
    (paths, bounds), (lengths, shared, longest, shares) = tensors, plain_values
    return Branches(lengths, shared, paths, bounds, longest, shares)


def _pack_as_arguments(pack: Pack) -> tuple[list[Any], None]:
    parts = [pack.ids, pack.positions, pack.branches, pack.labelled, pack.targets]
    return [*parts, pack.columns, pack.example_columns], None


# A CUDA graph takes its arguments apart into tensors, and leaves behind what is for the host alone.
register_pytree_node(Branches, _branches_as_arguments, _branches_from_arguments)
register_pytree_node(Pack, _pack_as_arguments, lambda parts, _: Pack(*parts))


def to_device(tensors: Tree, device: torch.device) -> Tree:
    """A GPU gets them from pinned memory, so that the host does not wait for the step before to finish."""

    def move(tensor: Tensor) -> Tensor:
        if device.type == "cuda" and tensor.is_cpu:
            return tensor.pin_memory().to(device, non_blocking=True)
        return tensor.to(device)

    return tree_map_only(Tensor, move, tensors)


def in_tree_order(examples: Sequence[Example]) -> tuple[list[Example], list[int]]:
    """The examples in dictionary order, and how many tokens each has in common with the one before."""
    if not examples:
        return [], []
    ordered = sorted(examples, key=lambda example: example.ids.astype(">u4").tobytes())
    return ordered, [0, *(common_length(before.ids, after.ids) for before, after in pairwise(ordered))]


def tree_tokens(examples: Sequence[_HasIds]) -> int:
    """The examples' tokens, with each common beginning counted once."""
    return sum(len(example.ids) for example in examples) - sum(in_tree_order(examples)[1])


def _units(examples: Sequence[Tokens], together: int, *, trimmed: bool = False) -> list[_Unit]:
    inputs = [_Inputs.of(number, example, trimmed=trimmed) for number, example in enumerate(examples)]
    units = []
    for first in range(0, len(inputs), together):
        members = inputs[first : first + together]
        common = min(common_length(members[0].ids, member.ids) for member in members)
        units.append(_Unit(members[0].ids[:common], members))
    return units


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
    bins: dict[int, _Bin] = {}  # by the place of its first unit in `ordered`
    for place, unit in enumerate(ordered):
        keys = sum(len(member.ids) for member in unit.members)
        saved = (together - 1) * len(unit.ids) if share else 0
        bins[place] = _Bin(unit.members, keys - saved, keys)

    def joined(first: _Bin, second: _Bin, saved: int) -> _Bin | None:
        tokens, keys = first.tokens + second.tokens - saved, first.keys + second.keys
        return (
            _Bin(first.members + second.members, tokens, keys)
            if tokens <= budget and keys <= most_keys
            else None
        )

    # Neighbours join first where they share most.
    sharing = (place for place, length in enumerate(common) if length)
    for place in sorted(sharing, key=lambda place: -common[place]):
        before = max(start for start in bins if start < place)
        if both := joined(bins[before], bins[place], common[place]):
            bins[before] = both
            del bins[place]

    # Then the largest bin goes into the first pack with room.
    packs: list[_Bin] = []
    common_to_all = min(common[1:], default=0)
    for waiting in sorted(bins.values(), key=lambda waiting: -waiting.tokens):
        for number, pack in enumerate(packs):
            if both := joined(pack, waiting, common_to_all):
                packs[number] = both
                break
        else:
            packs.append(waiting)
    for pack in packs:
        yield _pack(*in_tree_order(pack.members)) if share else _pack(pack.members, [0] * len(pack.members))


def padded(examples: Sequence[Tokens], budget: int, together: int = 1) -> Iterator[Pack]:
    """Examples of like length share a pack. Padding comes last, where a causal model cannot see it."""

    def longest(unit: _Unit) -> int:
        return max(len(member.ids) for member in unit.members)

    waiting = sorted(_units(examples, together), key=lambda unit: -longest(unit))
    while waiting:
        width = longest(waiting[0])
        count = min(max(1, budget // width // together), sum(2 * longest(unit) > width for unit in waiting))
        members, waiting = [member for unit in waiting[:count] for member in unit.members], waiting[count:]
        rows = [member._replace(ids=np.pad(member.ids, (0, width - len(member.ids)))) for member in members]
        yield _pack(rows, [0] * len(rows), rows=len(rows))


def split_across_ranks(
    examples: Sequence[Example], ranks: int, *, share: bool = False
) -> list[list[Example]]:
    """About as many tokens to each rank. With `share`, examples that begin alike stay together."""
    shards: list[list[Example]] = [[] for _ in range(ranks)]
    if share and examples:
        ordered, common = in_tree_order(examples)
        common_to_all = min(common[1:], default=0)  # which every rank computes
        added = np.array([len(example.ids) + 1 for example in ordered]) - np.maximum(common, common_to_all)
        for example, middle in zip(ordered, added.cumsum() - added / 2, strict=True):
            shards[int(middle * ranks / added.sum())].append(example)
        return shards
    tokens = [0] * ranks
    for example in sorted(examples, key=lambda example: -len(example.ids)):
        lightest = tokens.index(min(tokens))
        shards[lightest].append(example)
        tokens[lightest] += len(example.ids)
    return shards


def empty_pack() -> Pack:
    """A micro-batch that adds nothing, for a rank that must keep in step with the others."""
    return _pack([_Inputs(np.zeros(2, dtype=np.int64), np.arange(0), np.arange(0))], [0])


def _pack(examples: Sequence[_Inputs], shared: Sequence[int], rows: int = 1) -> Pack:
    """`shared` counts the tokens that each example has in common with the one before."""
    branch_ids, positions, paths, branch_shared, labelled = [], [], [], [], []
    path, row_length = np.arange(0), 0
    for example, before in zip(examples, shared, strict=True):
        added = len(example.ids) - before
        path = np.concatenate([path[:before], np.arange(row_length, row_length + added)])
        row_length += added
        if added:  # a copy of the example before adds only its labels
            branch_ids.append(example.ids[before:])
            positions.append(np.arange(before, len(example.ids)))
            paths.append(path)
            branch_shared.append(before)
        labelled.append(path[example.scored])
    lengths, path_lengths = tuple(map(len, branch_ids)), tuple(map(len, paths))
    bounds = np.array([[0, *accumulate(lengths)], [0, *accumulate(path_lengths)]], dtype=np.int32)
    branches = Branches(
        lengths=lengths,
        shared=tuple(branch_shared),
        paths=_joined(paths),
        bounds=torch.from_numpy(bounds),
        longest=max(path_lengths),
        shares=any(branch_shared),
    )
    target_counts = [len(example.targets) for example in examples]
    return Pack(
        ids=_joined(branch_ids).view(rows, -1),
        positions=_joined(positions).view(rows, -1),
        branches=branches,
        labelled=_joined(labelled),
        targets=_joined([example.targets for example in examples]),
        saved_tokens=sum(shared),
        owners=np.repeat([example.number for example in examples], target_counts),
    )


def _joined(parts: Sequence[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.concatenate(parts))
