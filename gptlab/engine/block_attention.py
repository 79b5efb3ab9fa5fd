"""Packed attention on a CPU, as blocks of queries and keys that PyTorch's flash kernel takes one by one.

Softmaxes over disjoint sets of keys merge exactly, each weighted by its sum of exponentials.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from gptlab.data.examples.packing import Branches
from gptlab.engine.changed_scores import sink_gradient, with_sinks

_SMALLEST_HALVED = 128

Block = tuple[slice, slice]  # queries, and the keys that they see. If the two are equal, it is causal.


class BlockAttention(torch.autograd.Function):
    """Queries, keys, values and the result are (1, heads, time, head_dim), in fp32."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        branches: Branches,
        scale: float | None,
    ) -> Tensor:
        def attend(queries: slice, keys: slice) -> tuple[Tensor, Tensor]:
            """The output, and the log of each query's sum of exponentials."""
            return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                q[:, :, queries], k[:, :, keys], v[:, :, keys], is_causal=queries == keys, scale=scale
            )

        spans = pairwise([0, *accumulate(branches.lengths)])
        blocks = [block for start, end in spans for block in _causal_blocks(start, end)]
        ctx.diagonal = [queries for queries, keys in blocks if queries == keys]  # they cover the row once
        ctx.off_diagonal = [(queries, keys) for queries, keys in blocks if queries != keys] + branches.blocks
        ctx.scale = scale
        outputs, log_sums = zip(*(attend(span, span) for span in ctx.diagonal), strict=True)
        output, log_sum = _joined_in_time(outputs), _joined_in_time(log_sums)
        for queries, keys in ctx.off_diagonal:
            part, part_log_sum = attend(queries, keys)
            output[:, :, queries].lerp_(part, (part_log_sum - log_sum[:, :, queries]).sigmoid_()[..., None])
            log_sum[:, :, queries] = torch.logaddexp(log_sum[:, :, queries], part_log_sum)
        if sinks is not None:
            output, log_sum = with_sinks(output, log_sum, sinks)
        ctx.save_for_backward(q, k, v, output, log_sum, sinks)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, output, log_sum, sinks = ctx.saved_tensors

        def gradients(queries: slice, keys: slice) -> tuple[Tensor, Tensor, Tensor]:
            """Given the merged output and sums, the kernel gives this block's share of the gradients."""
            return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                gradient[:, :, queries],
                q[:, :, queries],
                k[:, :, keys],
                v[:, :, keys],
                output[:, :, queries],
                log_sum[:, :, queries],
                dropout_p=0.0,
                is_causal=queries == keys,
                scale=ctx.scale,
            )

        on_diagonal = zip(*(gradients(span, span) for span in ctx.diagonal), strict=True)
        q_gradient, k_gradient, v_gradient = map(_joined_in_time, on_diagonal)
        for queries, keys in ctx.off_diagonal:
            q_part, k_part, v_part = gradients(queries, keys)
            q_gradient[:, :, queries] += q_part
            k_gradient[:, :, keys] += k_part
            v_gradient[:, :, keys] += v_part
        of_sinks = sink_gradient(gradient, output, log_sum, sinks) if ctx.needs_input_grad[3] else None
        return q_gradient, k_gradient, v_gradient, of_sinks, None, None


def _causal_blocks(start: int, end: int) -> list[Block]:
    """The kernel scores 512 keys at a time and masks afterwards, so halving a long span saves work."""
    if end - start < _SMALLEST_HALVED:
        return [(slice(start, end), slice(start, end))]
    middle = (start + end) // 2
    return [
        *_causal_blocks(start, middle),
        (slice(middle, end), slice(start, middle)),
        *_causal_blocks(middle, end),
    ]


def _joined_in_time(parts: Sequence[Tensor]) -> Tensor:
    """In the result's memory, time comes before the heads, as it does in the kernel's outputs."""
    return torch.cat([part.transpose(1, 2) for part in parts], dim=1).transpose(1, 2)
