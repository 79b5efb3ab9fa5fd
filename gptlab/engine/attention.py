"""Causal attention for both kinds of model: over whole rows, and over a row that is packed with examples.

In a packed row each token sees only the earlier tokens of its example. A mask would say so at the price of
scoring every pair of the row's tokens, so the packed kernels take the examples' bounds (`Branches`) instead.
They take queries (1, heads, time, head_dim) and return (1, time, heads, head_dim), as transformers expects.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from gptlab.data.examples.packing import Branches, to_device
from gptlab.engine.block_attention import BlockAttention
from gptlab.engine.changed_scores import FlashWithSinks, ScoreChanges, by_scores
from gptlab.engine.execution import KEPT_KEYS, AttentionKernel

# (queries, keys, values, dropout). All tensors, the result too, are (rows, heads, time, head_dim).
RowKernel = Callable[[Tensor, Tensor, Tensor, float], Tensor]
# (queries, keys, values, branches, dropout, scale, sliding window), and `changes` if the model has any
Kernel = Callable[..., Tensor]

# The kernels that keep no scores, but for cuDNN's, which builds a new plan for every length.
_FUSED_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
_CAUSAL_FROM_BOTTOM_RIGHT = 2
_TILE_QUERIES_ON_CPU, _TILE_QUERIES = 128, 512  # whose scores are held at a time, where no kernel serves
# Before torch 2.12, `varlen_attn` takes grouped heads without being told.
_TORCH_RELEASE = tuple(map(int, torch.__version__.split(".")[:2]))
_ENABLE_GQA: dict[str, Any] = {"enable_gqa": True} if _TORCH_RELEASE >= (2, 12) else {}
# As `torch.compiler.disable`, but importing this file does not import the compiler, which takes 1.5 s.
uncompiled = torch._disable_dynamo


# Whole rows


def causal_attention(q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
    """PyTorch chooses the kernel. On an H100 that is cuDNN's: 1.09 ms, where FlashAttention took 1.40."""
    return F.scaled_dot_product_attention(
        q, k, v, None, dropout, is_causal=True, enable_gqa=q.size(1) != k.size(1)
    )


def _ungrouped_attention(q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
    return causal_attention(q, *repeat_kv(q, k, v), dropout)


def _fp32_attention(q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
    with torch.autocast("cpu", enabled=False):
        return causal_attention(q.float(), k.float(), v.float(), dropout)


ROW_KERNELS: dict[AttentionKernel, RowKernel] = {
    "fastest": causal_attention,
    "ungrouped": _ungrouped_attention,
    "fp32": _fp32_attention,
}


def repeat_kv(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Keys and values with a head for each query head, since the memory-efficient kernel needs that."""
    group = q.size(1) // k.size(1)
    if group == 1:
        return k, v
    return k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)


# A packed row in one call. These kernels read the bounds on the device, so a CUDA graph can replay them.


def has_flash_attention(device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    """A T4 has none, and neither has any card on Windows."""
    if device.type != "cuda":
        return False
    head = torch.zeros(1, 1, 8, head_dim, device=device, dtype=dtype, requires_grad=True)
    cuda = torch.backends.cuda
    return cuda.can_use_flash_attention(cuda.SDPAParams(head, head, head, None, 0.0, True, False))


def variable_length_kernel(device: torch.device, dtype: torch.dtype, head_dim: int) -> Kernel | None:
    """The device's kernel that takes a packed row in one call, if it has one."""
    if has_flash_attention(device, dtype, head_dim):
        return variable_length
    return variable_length_efficient if device.type == "cuda" else None


def variable_length(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    branches: Branches,
    dropout: float,
    scale: float | None,
    window: int | None,
    changes: ScoreChanges | None = None,
) -> Tensor:
    """One call of FlashAttention."""
    if changes and changes.softcap is not None:
        raise NotImplementedError("PyTorch's FlashAttention cannot cap its scores")
    if dropout:
        return by_branch(q, k, v, branches, dropout, scale, window, changes)
    starts, key_starts, longest = *branches.bounds, branches.longest
    # Keys seen to the left and to the right. A branch with more keys than queries is aligned at its end.
    seen = (window - 1 if window else -1, 0)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Any:
        from torch.nn.attention import varlen  # it imports the compiler

        if changes:
            return FlashWithSinks.apply(q, k, v, changes.sinks, starts, key_starts, longest, scale, seen[0])
        return varlen.varlen_attn(
            q, k, v, starts, key_starts, longest, longest, scale=scale, window_size=seen, **_ENABLE_GQA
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
    changes: ScoreChanges | None = None,
) -> Tensor:
    """One call of the memory-efficient kernel, for a card that has no FlashAttention, and for fp32.

    No example may be longer than the sliding window, since PyTorch does not pass that to the backward pass.
    """
    if changes:
        raise NotImplementedError("the memory-efficient kernel takes no changes of its scores")
    if dropout:
        return by_branch(q, k, v, branches, dropout, scale, window)
    starts, key_starts, longest = *branches.bounds, branches.longest

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        k, v = repeat_kv(q, k, v)
        sizes = (starts, key_starts, min(longest, len(q)), min(longest, len(k)))  # it refuses looser bounds
        return torch.ops.aten._efficient_attention_forward(
            q[None], k[None], v[None], None, *sizes, 0.0, _CAUSAL_FROM_BOTTOM_RIGHT, True, scale=scale
        )[0].squeeze(0)

    return _with_gathered_keys(attend, q, k, v, branches)


def _with_gathered_keys(
    attend: Callable[[Tensor, Tensor, Tensor], Tensor], q: Tensor, k: Tensor, v: Tensor, branches: Branches
) -> Tensor:
    """Give `attend` each query once, and for each branch the keys and values of its whole example."""
    q, k, v = (heads.squeeze(0).transpose(0, 1) for heads in (q, k, v))  # (time, heads, head_dim)
    if not branches.shares:
        return attend(q, k, v)[None]

    def gather_and_attend(q: Tensor, k: Tensor, v: Tensor, paths: Tensor) -> Tensor:
        return attend(q, k.index_select(0, paths), v.index_select(0, paths))

    if len(branches.paths) <= KEPT_KEYS * len(q):
        return gather_and_attend(q, k, v, branches.paths)[None]
    return recomputed(gather_and_attend, q, k, v, branches.paths)[None]


def recomputed(attend: Callable[..., Tensor], *tensors: Tensor, is_random: bool = False) -> Tensor:
    """Only the arguments are kept. Gathered keys, for one, are a copy of the prefix for each branch."""
    if not torch.is_grad_enabled():
        return attend(*tensors)
    return checkpoint(attend, *tensors, use_reentrant=False, preserve_rng_state=is_random)


# A packed row in several calls, on any device. Their loops would be compiled anew for each set of lengths.


@uncompiled
def by_branch(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    branches: Branches | None,
    dropout: float,
    scale: float | None,
    window: int | None,
    changes: ScoreChanges | None = None,
) -> Tensor:
    """One call for each branch. Without `branches`, each row is one example."""

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        k, v = repeat_kv(q, k, v)
        if changes:
            return _by_tile(q, k, v, dropout, scale, window, changes)
        queries, keys, mask = q.size(2), k.size(2), None
        if window and keys > window:
            mask = q.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries)
            mask = mask.triu(keys - queries - window + 1)
        elif keys > queries:
            from torch.nn.attention.bias import causal_lower_right  # it imports the compiler

            mask = causal_lower_right(queries, keys)
        with sdpa_kernel(_FUSED_BACKENDS if q.is_cuda else [*_FUSED_BACKENDS, SDPBackend.MATH]):
            return F.scaled_dot_product_attention(q, k, v, mask, dropout, mask is None, scale=scale)

    def gather_and_attend(q: Tensor, k: Tensor, v: Tensor, path: Tensor) -> Tensor:
        return attend(q, k.index_select(2, path), v.index_select(2, path))

    dtype = v.dtype
    if v.is_cpu:  # a CPU's backward pass is slow in 16 bits
        q, k, v = q.float(), k.float(), v.float()
    outputs = []
    with torch.autocast(v.device.type, enabled=False):
        if branches is None:
            outputs.append(attend(q, k, v))
        else:
            lengths, prefixes = branches.lengths, branches.shared
            paths = branches.paths.split([sum(sizes) for sizes in zip(lengths, prefixes, strict=True)])
            parts = zip(prefixes, paths, *(heads.split(lengths, 2) for heads in (q, k, v)), strict=True)
            for prefix, path, branch_q, branch_k, branch_v in parts:
                if prefix:
                    outputs.append(recomputed(gather_and_attend, branch_q, k, v, path))
                else:
                    outputs.append(attend(branch_q, branch_k, branch_v))
    return torch.cat([output.transpose(1, 2) for output in outputs], dim=1).to(dtype)


def _by_tile(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout: float,
    scale: float | None,
    window: int | None,
    changes: ScoreChanges,
) -> Tensor:
    """A few queries at a time, with the keys that they see. The backward pass computes their scores again."""
    attend = partial(by_scores, dropout=dropout, scale=scale, window=window, changes=changes)
    outputs, start = [], k.size(2) - q.size(2)
    for tile in q.split(_TILE_QUERIES_ON_CPU if q.is_cpu else _TILE_QUERIES, dim=2):
        seen = slice(max(0, start - window + 1) if window else 0, start + tile.size(2))
        outputs.append(recomputed(attend, tile, k[:, :, seen], v[:, :, seen], is_random=dropout > 0))
        start = seen.stop
    return torch.cat(outputs, dim=2)


@uncompiled
def by_block(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    branches: Branches,
    dropout: float,
    scale: float | None,
    window: int | None,
    changes: ScoreChanges | None = None,
) -> Tensor:
    """For a CPU. Nothing is gathered: all the queries that see a shared prefix meet its keys in one call."""
    softcap, sinks = changes or ScoreChanges()
    if dropout or softcap is not None or (window and window < branches.longest):
        return by_branch(q, k, v, branches, dropout, scale, window, changes)
    with torch.autocast("cpu", enabled=False):
        output = BlockAttention.apply(q.float(), k.float(), v.float(), sinks, branches, scale)
    return output.transpose(1, 2).to(v.dtype)


@uncompiled
def by_length(
    q: Tensor, k: Tensor, v: Tensor, branches: Branches, dropout: float, attend: RowKernel
) -> Tensor:
    """For hundreds of branches that share no prefix: those of about one length are the rows of one call.

    The rows are padded at their ends, where causal attention does not look.
    """
    groups = _length_groups(branches.lengths, q.device)
    sizes = [rows * time for rows, time in groups.shapes]
    padded = (heads[0].transpose(0, 1).index_select(0, groups.sources).split(sizes) for heads in (q, k, v))
    outputs = []
    with sdpa_kernel([*_FUSED_BACKENDS, SDPBackend.MATH]):  # the last is for heads of odd widths, and dropout
        for shape, *group in zip(groups.shapes, *padded, strict=True):
            group_q, group_k, group_v = (heads.unflatten(0, shape).transpose(1, 2) for heads in group)
            outputs.append(attend(group_q, group_k, group_v, dropout).transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs).index_select(0, groups.places)[None]


class _LengthGroups(NamedTuple):
    shapes: list[tuple[int, int]]  # the rows and the time of each group
    sources: Tensor  # for each place in the padded groups, the token of the packed row that goes there
    places: Tensor  # for each token of the packed row, its place in the padded groups


@lru_cache(maxsize=2)  # every layer asks for the same
@torch.inference_mode(False)  # a training step may be the next to ask, and keep them for its backward pass
def _length_groups(branch_lengths: tuple[int, ...], device: torch.device) -> _LengthGroups:
    """The lengths in a group are within a factor of √2, which bounds both the padding and the calls."""
    lengths = np.array(branch_lengths)
    starts, tokens = lengths.cumsum() - lengths, int(lengths.sum())
    group_of = np.ceil(2 * np.log2(lengths))
    shapes, sources, real = [], [], []
    for group in np.unique(group_of):
        members = group_of == group
        offsets = np.arange(lengths[members].max())
        shapes.append((int(members.sum()), len(offsets)))
        sources.append((starts[members, None] + offsets).ravel() % tokens)  # any token serves as padding
        real.append((offsets < lengths[members, None]).ravel())
    all_sources, real_places = np.concatenate(sources), np.flatnonzero(np.concatenate(real))
    places = np.empty(tokens, dtype=np.int64)
    places[all_sources[real_places]] = real_places
    return _LengthGroups(
        shapes, *to_device([torch.from_numpy(all_sources), torch.from_numpy(places)], device)
    )
