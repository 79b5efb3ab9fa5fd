"""Noise for training on repeated text, and `model.quick_dropout`'s ways to make it cheap on a CPU.

On a CPU torch draws a random number for each value, on one thread, which is a third of a small model's step.
"""

import torch
from torch import Tensor, nn

from gptlab.engine.attention import repeat_kv
from gptlab.model.shape import GPTShape


class Dropout(nn.Dropout):
    def __init__(self, shape: GPTShape) -> None:
        super().__init__(shape.dropout)
        self.quick = shape.quick_dropout and shape.dropout > 0

    def forward(self, x: Tensor) -> Tensor:
        if not (self.quick and self.training and x.is_cpu):
            return super().forward(x)
        return x * _mask(x.shape, self.p, x.dtype)


def dropped_attention(q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
    """Causal attention on (batch, heads, time, head_dim). All sequences share one dropout mask."""
    k, v = repeat_kv(q, k, v)
    batch, heads, time, width = q.shape
    with torch.autocast("cpu", enabled=False):
        q, k, v = (tensor.float().reshape(-1, time, width) for tensor in (q, k, v))
        future = torch.full((time, time), -torch.inf).triu_(1)
        weights = torch.baddbmm(future, q, k.mT, alpha=width**-0.5).softmax(-1).unflatten(0, (batch, heads))
        return (weights * _mask(weights.shape[1:], dropout, q.dtype)) @ v.unflatten(0, (batch, heads))


def with_noise(ids: Tensor, share: float) -> Tensor:
    """Replace that share of the tokens by others of the micro-batch, so that no passage recurs exactly."""
    if not share:
        return ids
    others = ids.flatten()[torch.randint(ids.numel(), ids.shape, device=ids.device)]
    return torch.where(torch.rand(ids.shape, device=ids.device) < share, others, ids)


def _mask(shape: torch.Size, dropout: float, dtype: torch.dtype) -> Tensor:
    """A dropout mask, scaled to a mean of one. Each 64-bit draw serves four values."""
    if torch.compiler.is_compiling():
        return (torch.rand(shape) >= dropout).to(dtype) / (1 - dropout)
    words = torch.empty(-(-shape.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
    kept = words.view(torch.int16)[: shape.numel()].view(shape) >= int(dropout * 2**16) - 2**15
    return kept.to(dtype).div_(1 - dropout)
