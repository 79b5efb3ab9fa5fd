"""Attention over a packed row, in which each token sees only those before it in its own example.

A mask over the row would score every pair of its tokens. These kernels compute the same without one.
transformers calls them with queries (1, heads, time, head_dim), and takes (1, time, heads, head_dim) back.
"""

import inspect
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel, varlen
from torch.nn.attention.bias import causal_lower_right
from torch.utils.checkpoint import checkpoint

from gptlab.data.examples.packing import Branches
from gptlab.engine.execution import KEPT_KEYS
from gptlab.extras import library

Kernel = Callable[[Tensor, Tensor, Tensor, Any, float, float | None, int | None], Tensor]

# Not the math kernel, which keeps all the scores, and not cuDNN's, which plans anew for each length.
_GPU_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
_UNKNOWN = ("softcap", "s_aux", "position_bias")  # changes to the scores that some models ask for
_SMALLEST_HALVED = 128
_CAUSAL_FROM_BOTTOM_RIGHT = 2
# Before torch 2.12 it takes grouped heads without being told.
_GROUPED: Any = (
    {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters else {}
)


def register(kernel: Kernel) -> str:
    """The name under which transformers now knows it."""

    def attend(
        _layer: object,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None = None,
        dropout: float = 0.0,
        scaling: float | None = None,
        sliding_window: int | None = None,
        branches: Branches | None = None,
        **others: Any,
    ) -> tuple[Tensor, None]:
        if attention_mask is not None or any(others.get(name) is not None for name in _UNKNOWN):
            raise NotImplementedError("this model changes its attention scores")
        query, key = query.to(value.dtype), key.to(value.dtype)  # rotary positions may have widened them
        return kernel(query, key, value, branches, dropout, scaling, sliding_window), None

    library("transformers").AttentionInterface.register(name := f"gptlab_{kernel.__name__}", attend)
    return name


def has_flash_attention(device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    """A T4 has none, and neither has any card on Windows."""
    if device.type != "cuda":
        return False
    head = torch.zeros(1, 1, 8, head_dim, device=device, dtype=dtype, requires_grad=True)
    cuda = torch.backends.cuda
    return cuda.can_use_flash_attention(cuda.SDPAParams(head, head, head, None, 0.0, True, False))


def variable_length(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    branches: Branches,
    dropout: float,
    scale: float | None,
    window: int | None,
) -> Tensor:
    """One call of flash attention."""
    if dropout:
        return by_branch(q, k, v, branches, dropout, scale, window)
    starts, key_starts, longest = *branches.bounds, branches.longest
    seen = ((window or 0) - 1, 0)  # aligned at the bottom right, where a branch has more keys than queries

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Any:
        return varlen.varlen_attn(
            q, k, v, starts, key_starts, longest, longest, scale=scale, window_size=seen, **_GROUPED
        )

    return _with_gathered_keys(attend, q, k, v, branches)


def variable_length_efficient(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    branches: Branches,
    dropout: float,
    scale: float | None,
    window: int | None,
) -> Tensor:
    """One call of the memory-efficient kernel, for a card that has no flash attention, and for fp32.

    No example may be longer than the window, of which PyTorch would not tell the backward pass.
    """
    if dropout:
        return by_branch(q, k, v, branches, dropout, scale, window)
    starts, key_starts, longest = *branches.bounds, branches.longest

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if (group := q.size(1) // k.size(1)) > 1:  # it takes no grouped heads
            k, v = (heads[:, :, None].expand(-1, -1, group, -1).flatten(1, 2) for heads in (k, v))
        sizes = (starts, key_starts, min(longest, len(q)), min(longest, len(k)))  # it refuses looser bounds
        return torch.ops.aten._efficient_attention_forward(
            q[None], k[None], v[None], None, *sizes, 0.0, _CAUSAL_FROM_BOTTOM_RIGHT, True, scale=scale
        )[0].squeeze(0)

    return _with_gathered_keys(attend, q, k, v, branches)


def _with_gathered_keys(
    attend: Callable[[Tensor, Tensor, Tensor], Tensor], q: Tensor, k: Tensor, v: Tensor, branches: Branches
) -> Tensor:
    """Each query once, and for each branch the keys and values of its whole example."""
    q, k, v = (heads.squeeze(0).transpose(0, 1) for heads in (q, k, v))  # (time, heads, head_dim)
    if not branches.shares:
        return attend(q, k, v)[None]

    def gathering(q: Tensor, k: Tensor, v: Tensor, paths: Tensor) -> Tensor:
        return attend(q, k.index_select(0, paths), v.index_select(0, paths))

    return _called(gathering, q, k, v, branches.paths, keeps=len(branches.paths) <= KEPT_KEYS * len(q))[None]


@torch.compiler.disable  # its loop would be compiled anew for each set of lengths
def by_branch(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    branches: Branches | None,
    dropout: float,
    scale: float | None,
    window: int | None,
) -> Tensor:
    """One call for each branch, on any device. Without `branches`, each row is one example."""

    def attend(q: Tensor, k: Tensor, v: Tensor, path: Tensor | None) -> Tensor:
        k, v = (k, v) if path is None else (k.index_select(2, path), v.index_select(2, path))
        if (group := q.size(1) // k.size(1)) > 1:  # the memory-efficient kernel takes no grouped heads
            k, v = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)
        queries, keys, mask = q.size(2), k.size(2), None
        if window and keys > window:
            mask = q.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries)
            mask = mask.triu(keys - queries - window + 1)
        elif keys > queries:
            mask = causal_lower_right(queries, keys)
        with sdpa_kernel([*_GPU_KERNELS, *[SDPBackend.MATH] * (not q.is_cuda)]):
            return F.scaled_dot_product_attention(q, k, v, mask, dropout, mask is None, scale=scale)

    dtype, device = v.dtype, v.device.type
    if device == "cpu":  # whose backward pass is slow in 16 bits
        q, k, v = q.float(), k.float(), v.float()
    lengths, shared = (branches.lengths, branches.shared) if branches else ((q.size(2),), (0,))
    paths = branches.paths.split([*map(sum, zip(lengths, shared, strict=True))]) if branches else (None,)
    parts = zip(shared, paths, q.split(lengths, 2), k.split(lengths, 2), v.split(lengths, 2), strict=True)
    with torch.autocast(device, enabled=False):
        outputs = [
            _called(attend, own_q, k, v, path, keeps=False) if before else attend(own_q, own_k, own_v, None)
            for before, path, own_q, own_k, own_v in parts
        ]
    return torch.cat([output.transpose(1, 2) for output in outputs], dim=1).to(dtype)


def _called(attend: Callable[..., Tensor], *tensors: Tensor | None, keeps: bool) -> Tensor:
    """Gathered keys are a copy of the prefix for each branch, so the backward pass gathers them again."""
    if keeps or not torch.is_grad_enabled():
        return attend(*tensors)
    return checkpoint(attend, *tensors, use_reentrant=False, preserve_rng_state=False)


@torch.compiler.disable
def by_block(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    branches: Branches,
    dropout: float,
    scale: float | None,
    window: int | None,
) -> Tensor:
    """For a CPU. Nothing is gathered: all the queries that see a prefix meet its keys in one call."""
    if dropout or (window and window < branches.longest):
        return by_branch(q, k, v, branches, dropout, scale, window)
    with torch.autocast("cpu", enabled=False):
        return _Blocks.apply(q.float(), k.float(), v.float(), branches, scale).transpose(1, 2).to(v.dtype)


class _Blocks(torch.autograd.Function):
    """Softmaxes over disjoint keys merge exactly, each weighted by its sum of exponentials."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, branches: Branches, scale: float | None) -> Tensor:
        def attend(queries: slice, keys: slice) -> tuple[Tensor, Tensor]:
            return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                q[:, :, queries], k[:, :, keys], v[:, :, keys], is_causal=queries == keys, scale=scale
            )

        spans = pairwise([0, *accumulate(branches.lengths)])
        tiles = [tile for start, end in spans for tile in _causal_tiles(start, end)]
        ctx.own = [queries for queries, keys in tiles if queries == keys]
        ctx.blocks, ctx.scale = [tile for tile in tiles if tile[0] != tile[1]] + branches.blocks, scale
        parts = zip(*(attend(own, own) for own in ctx.own), strict=True)
        output, log_sum = (_end_to_end(own) for own in parts)
        for queries, keys in ctx.blocks:
            part, part_log_sum = attend(queries, keys)
            output[:, :, queries].lerp_(part, (part_log_sum - log_sum[:, :, queries]).sigmoid_()[..., None])
            log_sum[:, :, queries] = torch.logaddexp(log_sum[:, :, queries], part_log_sum)
        ctx.save_for_backward(q, k, v, output, log_sum)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, output, log_sum = ctx.saved_tensors

        def gradients(queries: slice, keys: slice) -> tuple[Tensor, ...]:
            """Given the merged output and sums, the kernel gives this block's share of the whole."""
            return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                *(gradient[:, :, queries], q[:, :, queries], k[:, :, keys], v[:, :, keys]),
                *(output[:, :, queries], log_sum[:, :, queries], 0.0, queries == keys),
                scale=ctx.scale,
            )

        totals = [_end_to_end(own) for own in zip(*(gradients(own, own) for own in ctx.own), strict=True)]
        for queries, keys in ctx.blocks:
            for total, part, places in zip(
                totals, gradients(queries, keys), (queries, keys, keys), strict=True
            ):
                total[:, :, places] += part
        return *totals, None, None


def _causal_tiles(start: int, end: int) -> list[tuple[slice, slice]]:
    """Queries and keys. The kernel scores 512 keys at a time and masks after, so halving saves work."""
    if end - start < _SMALLEST_HALVED:
        return [(slice(start, end), slice(start, end))]
    middle = (start + end) // 2
    return [
        *_causal_tiles(start, middle),
        (slice(middle, end), slice(start, middle)),
        *_causal_tiles(middle, end),
    ]


def _end_to_end(parts: tuple[Tensor, ...]) -> Tensor:
    """Along time, which comes before the heads in memory."""
    return torch.cat([part.transpose(1, 2) for part in parts], dim=1).transpose(1, 2)
