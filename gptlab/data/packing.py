"""Cut a step's examples into micro-batches under a budget of tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gptlab.data.examples import Tokens


@dataclass(frozen=True)
class Pack:
    """Examples end to end in one row, or, where that is not safe, one to a row with padding after."""

    ids: Tensor  # (rows, time)
    positions: Tensor  # the same; each example counts from 0
    lengths: tuple[int, ...]
    labelled: Tensor  # places in the flattened rows whose next token carries loss
    targets: Tensor  # those next tokens

    def to(self, device: torch.device) -> "Pack":
        ids, positions, labelled, targets = (
            (tensor.pin_memory() if device.type == "cuda" else tensor).to(
                device, non_blocking=device.type == "cuda"
            )
            for tensor in (self.ids, self.positions, self.labelled, self.targets)
        )
        return Pack(ids, positions, self.lengths, labelled, targets)


def packed(examples: Sequence[Tokens], budget: int, multiple: int = 1) -> Iterator[Pack]:
    """Longest first, each into the first pack with room. `multiple` rounds a pack up, for few shapes."""
    packs: list[list[Tokens]] = []
    for example in sorted(examples, key=lambda example: -len(example.ids)):
        room = (own for own in packs if sum(len(e.ids) for e in own) + len(example.ids) <= budget)
        if (found := next(room, None)) is None:
            packs.append([example])
        else:
            found.append(example)
    for own in packs:
        spare = -sum(len(example.ids) for example in own) % multiple
        # Filler is examples with no label, short enough for any model's positions.
        longest = len(own[0].ids)
        fillers = [_blank(min(longest, spare - done)) for done in range(0, spare, longest)]
        yield _pack([*own, *fillers], rows=1)


def padded(examples: Sequence[Tokens], budget: int) -> Iterator[Pack]:
    """Grouped by length. Padding comes after the tokens, where a causal model cannot see it."""
    waiting = sorted(examples, key=lambda example: -len(example.ids))
    while waiting:
        width = len(waiting[0].ids)
        count = min(max(1, budget // width), sum(2 * len(example.ids) > width for example in waiting))
        own, waiting = waiting[:count], waiting[count:]
        rows = [Tokens(*(np.pad(part, (0, width - len(part))) for part in example)) for example in own]
        yield _pack(rows, rows=len(rows))


def dealt(examples: Sequence[Tokens], hands: int) -> list[list[Tokens]]:
    """Longest first, each to the hand that holds the fewest tokens."""
    dealt_out: list[list[Tokens]] = [[] for _ in range(hands)]
    for example in sorted(examples, key=lambda example: -len(example.ids)):
        min(dealt_out, key=lambda own: sum(len(e.ids) for e in own)).append(example)
    return dealt_out


def empty_pack() -> Pack:
    """A micro-batch that adds nothing, for a rank that must keep in step with the others."""
    return _pack([_blank(2)], rows=1)


def _blank(length: int) -> Tokens:
    return Tokens(np.zeros(length, dtype=np.int64), np.zeros(length, dtype=bool))


def _pack(examples: Sequence[Tokens], *, rows: int) -> Pack:
    ids = np.concatenate([example.ids for example in examples])
    positions = np.concatenate([np.arange(len(example.ids)) for example in examples])
    # By position, not by id, so an end token keeps its label even if it is also the pad token.
    targets = np.flatnonzero(np.concatenate([example.labelled for example in examples]) & (positions > 0))
    return Pack(
        ids=torch.from_numpy(ids).view(rows, -1),
        positions=torch.from_numpy(positions).view(rows, -1),
        lengths=tuple(len(example.ids) for example in examples),
        labelled=torch.from_numpy(targets - 1),
        targets=torch.from_numpy(ids[targets]),
    )
