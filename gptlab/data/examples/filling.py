"""Fill a pack up to one of a few shapes, since a CUDA graph serves only the shape that it was recorded for.

Filler is tokens at the end of the row, in branches of their own that no example sees, and targets that carry
no loss, with zeros in every column. The shape is a function of the pack alone, so a resumed run rounds as an
unbroken one does.
"""

from dataclasses import dataclass, replace
from math import ceil

import numpy as np
import torch
from torch import Tensor

from gptlab.data.examples.packing import IGNORE, Branches, Pack

_FEWEST_FILLER_BRANCHES, _MULTIPLE = 4, 32
_SIZES_PER_DOUBLING = 4  # which makes about 8% of the tokens filler
_LABEL_MARGIN, _LEAST_LABEL_SHARE = 1.3, 0.125


@dataclass(frozen=True, kw_only=True)
class Filling:
    budget: int  # the most tokens in a pack, before it is filled
    context: int  # the most in one example
    label_share: float  # of a usual pack's tokens
    shares: bool  # whether any pack of the run may have shared prefixes
    largest: bool = False  # whether every pack is filled as one of the whole budget is

    def tokens(self, needed: int) -> int:
        if self.largest:
            needed = max(needed, self.budget + _MULTIPLE)
        step = max(_MULTIPLE, 2 ** (needed.bit_length() - 1) // _SIZES_PER_DOUBLING)
        largest = _rounded_up(max(needed, self.budget + _MULTIPLE), _MULTIPLE)
        return min(_rounded_up(needed, step), largest)

    def targets(self, real: int, tokens: int) -> int:
        """Most packs of one size get the same number, so that the targets add few shapes."""
        share = min(1.0, max(_LEAST_LABEL_SHARE, _LABEL_MARGIN * self.label_share))
        rounded = _rounded_up(max(1, real), _rounded_up(ceil(share * tokens), _MULTIPLE))
        return min(rounded, _rounded_up(max(1, real), tokens))

    def keys(self, real: int, tokens: int) -> int:
        if not self.shares:
            return tokens
        return _rounded_up(max(real, tokens + 1), tokens // 2 if real <= 2 * tokens else tokens)

    def __call__(self, pack: Pack) -> Pack:
        real, branches = pack.ids.numel(), pack.branches
        examples = len(branches.lengths)
        fillers = max(8, 2 ** (examples - 1).bit_length()) + _FEWEST_FILLER_BRANCHES - examples
        tokens = self.tokens(real + fillers)  # so that no branch is empty
        filler = tokens - real
        filler_keys = self.keys(len(branches.paths) + filler, tokens) - len(branches.paths)
        sizes = (np.array([[filler], [filler_keys]]) + np.arange(fillers)) // fillers  # (2, fillers)
        bounds = branches.bounds.numpy()
        bounds = np.concatenate([bounds, bounds[:, -1:] + sizes.cumsum(1, dtype=np.int32)], axis=1)
        # Attention's kernel is launched for examples of this length, so it must not follow the pack's own.
        longest = max(self.context, tokens // _FEWEST_FILLER_BRANCHES)
        while longest < max(branches.longest, sizes.max()):
            longest *= 2
        paths = _followed_by(branches.paths, np.arange(real, real + filler_keys) % tokens)
        spare_targets = self.targets(len(pack.targets), tokens) - len(pack.targets)
        zeros = np.zeros((1, filler), dtype=np.int64)
        return replace(
            pack,
            ids=_followed_by(pack.ids, zeros),
            positions=_followed_by(pack.positions, zeros),
            branches=Branches((), (), paths, torch.from_numpy(bounds), longest, self.shares),
            labelled=_followed_by(pack.labelled, np.arange(spare_targets) % tokens),
            targets=_followed_by(pack.targets, np.full(spare_targets, IGNORE)),
            columns={name: with_zero_rows(values, spare_targets) for name, values in pack.columns.items()},
        )


def with_zero_rows(values: Tensor, count: int) -> Tensor:
    array = values.numpy()
    return torch.from_numpy(np.concatenate([array, np.zeros((count, *array.shape[1:]), array.dtype)]))


def _rounded_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def _followed_by(tensor: Tensor, filler: np.ndarray) -> Tensor:
    return torch.from_numpy(np.concatenate([tensor.numpy(), filler], axis=-1))
