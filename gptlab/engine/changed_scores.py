"""Attention whose scores are soft-capped, as in Gemma 2, or compete with a sink, as in gpt-oss.

A sink is one more key, with a learned score for each head and a value of zero. So it can be added to any
kernel's result that comes with its log-sum-exp. A cap cannot, and needs the scores themselves.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F


class ScoreChanges(NamedTuple):
    softcap: float | None = None
    sinks: Tensor | None = None  # (heads,)


def by_scores(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout: float,
    scale: float | None,
    window: int | None,
    changes: ScoreChanges,
) -> Tensor:
    """On (rows, heads, time, head_dim). The queries are the last of the keys' tokens."""
    queries, keys = q.size(2), k.size(2)
    is_seen = q.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries)
    if window:
        is_seen = is_seen.triu(keys - queries - window + 1)
    scores = ((q * (scale or q.size(-1) ** -0.5)) @ k.mT).float()
    if changes.softcap is not None:
        scores = torch.tanh(scores / changes.softcap) * changes.softcap
    scores = scores.masked_fill(~is_seen, -torch.inf)
    if changes.sinks is not None:
        scores = torch.cat(
            [scores, changes.sinks.float().view(-1, 1, 1).expand(*scores.shape[:3], 1)], dim=-1
        )
    return F.dropout(scores.softmax(-1)[..., :keys], dropout).to(v.dtype) @ v


def with_sinks(output: Tensor, log_sum: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
    """A kernel's output (..., heads, time, head_dim) and log-sum-exp (..., heads, time), with the sinks.

    Given these two, the kernel's backward pass gives the right gradients of the queries, keys and values.
    """
    total = torch.logaddexp(log_sum, sinks.float()[:, None])
    return output.mul_((log_sum - total).exp_()[..., None]), total


def sink_gradient(gradient: Tensor, output: Tensor, log_sum: Tensor, sinks: Tensor) -> Tensor:
    """From what `with_sinks` gave for one row, and the gradient of that output."""
    weights = (sinks.float()[:, None] - log_sum).exp()
    return -(weights * (gradient.float() * output).sum(-1)).sum(-1).view_as(sinks).to(sinks.dtype)


class FlashWithSinks(torch.autograd.Function):
    """Variable-length FlashAttention on (time, heads, head_dim). PyTorch's has no gradient for its sums."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor,
        starts: Tensor,
        key_starts: Tensor,
        longest: int,
        scale: float | None,
        keys_to_the_left: int,  # -1 for all
    ) -> Tensor:
        ctx.settings = (longest, longest, 0.0, True)  # no dropout, causal
        ctx.named = {"scale": scale, "window_size_left": keys_to_the_left, "window_size_right": 0}
        output, log_sum, *random_state, _ = torch.ops.aten._flash_attention_forward(
            q, k, v, starts, key_starts, *ctx.settings, False, **ctx.named
        )
        _, log_sum = with_sinks(output.transpose(0, 1), log_sum, sinks)
        ctx.save_for_backward(q, k, v, output, log_sum, sinks, starts, key_starts, *random_state)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, output, log_sum, sinks, starts, key_starts, *random_state = ctx.saved_tensors
        tensors = (gradient.contiguous(), q, k, v, output, log_sum, starts, key_starts)
        gradients = torch.ops.aten._flash_attention_backward(
            *tensors, *ctx.settings, *random_state, **ctx.named
        )
        of_sinks = None
        if ctx.needs_input_grad[3]:
            of_sinks = sink_gradient(gradient.transpose(0, 1), output.transpose(0, 1), log_sum, sinks)
        return *gradients, of_sinks, None, None, None, None, None
