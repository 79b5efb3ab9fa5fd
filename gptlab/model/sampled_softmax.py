"""`train.sampled_softmax`: score each target against a sample of the vocabulary (Jean et al., 2015).

In a small model the output layer is most of the arithmetic, and a small step's targets are few of its rows.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from gptlab.data.batches import Candidates
from gptlab.data.examples.packing import IGNORE
from gptlab.engine.loss import ChunkedLoss

_LEAST_SHARE = 8  # at least one in this many tokens of the vocabulary is a candidate
_CHANNELS = 8  # added to the width. One carries the bias, and the rest keep the products aligned


def draw_candidates(targets: Tensor, vocab_size: int, seed: int) -> Candidates:
    """All the targets of a step, so that its micro-batches change nothing, and others at random."""
    count = min(vocab_size, max(targets.numel(), vocab_size // _LEAST_SHARE))
    wanted = torch.zeros(vocab_size, dtype=torch.bool, device=targets.device)
    wanted[targets.clamp(min=0)] = True
    chances = torch.rand(vocab_size, generator=torch.Generator().manual_seed(seed)).to(targets.device)
    ids, present = (chances + wanted).topk(count, sorted=False).indices.sort().values, wanted.sum()
    stands_for = (vocab_size - present) / (count - present).clamp(min=1)
    return Candidates(ids, torch.where(wanted[ids], 0, stands_for.log()))


def sampled_cross_entropy(
    hidden: Tensor, weight: Tensor, targets: Tensor, candidates: Candidates, chunk_tokens: int
) -> Tensor:
    """The summed loss. The softmax's denominator is estimated without bias."""
    ids, bias = candidates
    rows = torch.cat([F.embedding(ids, weight), F.pad(bias[:, None], (0, _CHANNELS - 1))], dim=1)
    among = torch.where(targets == IGNORE, IGNORE, torch.searchsorted(ids, targets.contiguous()))
    return ChunkedLoss(len(ids), chunk_tokens)(F.pad(hidden, (0, _CHANNELS), value=1), rows, among)
