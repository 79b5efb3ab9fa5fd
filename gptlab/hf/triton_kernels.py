"""Triton kernels for the work between a layer's products, and for the loss.

Each reads its input once where PyTorch's kernels take many passes, and computes in fp32. They are built in
a second or two, where `torch.compile` takes a minute. Only a GPU that has Triton imports this module.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_HEADS_AT_ONCE, _CHANNELS_AT_ONCE, _LOGITS_AT_ONCE = 8, 1024, 8192


@triton.jit(do_not_specialize=["heads"])
def _rotate(
    source: tl.tensor,
    result: tl.tensor,
    gradient: tl.tensor,
    gain: tl.tensor,
    gain_gradient: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    source_stride: tl.tensor,
    result_stride: tl.tensor,
    heads: tl.tensor,
    eps: tl.tensor,
    HALF: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    HEADS_AT_ONCE: tl.constexpr,
    NORM: tl.constexpr,
    BACKWARD: tl.constexpr,
    TRAINED_GAIN: tl.constexpr,
) -> None:
    """For some heads of one token: RMSNorm and then the rotation, or the gradient of both."""
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * HEADS_AT_ONCE + tl.arange(0, HEADS_AT_ONCE)[:, None]
    channel = tl.arange(0, PADDED_HALF)[None, :]
    in_head = channel < HALF
    inside, place = (head < heads) & in_head, head * 2 * HALF + channel
    cosine = tl.load(cos + token * 2 * HALF + channel, in_head, 0).to(tl.float32)
    sine = tl.load(sin + token * 2 * HALF + channel, in_head, 0).to(tl.float32)
    if NORM or not BACKWARD:
        low = tl.load(source + token * source_stride + place, inside, 0).to(tl.float32)
        high = tl.load(source + token * source_stride + place + HALF, inside, 0).to(tl.float32)
    if NORM:
        low_gain = tl.load(gain + channel, in_head, 0).to(tl.float32)
        high_gain = tl.load(gain + channel + HALF, in_head, 0).to(tl.float32)
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1)[:, None] / (2 * HALF) + eps)
        low, high = low * scale, high * scale
    if BACKWARD:
        low_given = tl.load(gradient + token * heads * 2 * HALF + place, inside, 0).to(tl.float32)
        high_given = tl.load(gradient + token * heads * 2 * HALF + place + HALF, inside, 0).to(tl.float32)
        low_result = low_given * cosine + high_given * sine
        high_result = high_given * cosine - low_given * sine
        if TRAINED_GAIN:
            row = gain_gradient + (token * tl.num_programs(1) + tl.program_id(1)) * 2 * HALF + channel
            tl.store(row, tl.sum(low_result * low, 0)[None, :], in_head)
            tl.store(row + HALF, tl.sum(high_result * high, 0)[None, :], in_head)
        if NORM:
            low_result, high_result = low_result * low_gain, high_result * high_gain
            along = tl.sum(low_result * low + high_result * high, 1)[:, None] / (2 * HALF)
            low_result, high_result = (low_result - low * along) * scale, (high_result - high * along) * scale
    else:
        if NORM:
            low, high = low * low_gain, high * high_gain
        low_result, high_result = low * cosine - high * sine, high * cosine + low * sine
    tl.store(result + token * result_stride + place, low_result, inside)
    tl.store(result + token * result_stride + place + HALF, high_result, inside)


def _launch_rotate(
    source: Tensor,
    result: Tensor,
    gradient: Tensor | None,
    gain: Tensor | None,
    angles: tuple[Tensor, Tensor],
    eps: float,
    trained_gain: bool = False,
) -> Tensor | None:
    """Forward, or with a `gradient` backward. Returns the gain's gradient, if that is trained."""
    tokens, heads, head_dim = result.shape
    groups, gain_gradient = triton.cdiv(heads, _HEADS_AT_ONCE), None
    if trained_gain:
        gain_gradient = result.new_empty(tokens * groups, head_dim, dtype=torch.float32)
    _rotate[tokens, groups](
        *(source, result, gradient, gain, gain_gradient, *angles, source.stride(0), result.stride(0)),
        *(heads, eps, head_dim // 2, triton.next_power_of_2(head_dim // 2), _HEADS_AT_ONCE),
        NORM=gain is not None,
        BACKWARD=gradient is not None,
        TRAINED_GAIN=trained_gain,
        num_warps=2,
    )
    return None if gain_gradient is None else gain_gradient.sum(0)


class RotatedHeads(torch.autograd.Function):
    """Queries, keys and values from their joined product, which is (tokens, heads of all three, head_dim)."""

    @staticmethod
    def forward(
        ctx: Any,
        joined: Tensor,
        query_gain: Tensor | None,
        key_gain: Tensor | None,
        cos: Tensor,
        sin: Tensor,
        heads: tuple[int, int, int],
        eps: float,
    ) -> tuple[Tensor, Tensor, Tensor]:
        angles, normalises = (cos.contiguous(), sin.contiguous()), query_gain is not None
        raw_queries, raw_keys, values = joined.split(heads, 1)
        queries, keys = joined.new_empty(raw_queries.shape), joined.new_empty(raw_keys.shape)
        _launch_rotate(raw_queries, queries, None, query_gain, angles, eps)
        _launch_rotate(raw_keys, keys, None, key_gain, angles, eps)
        ctx.save_for_backward(joined if normalises else None, query_gain, key_gain, *angles)
        ctx.heads, ctx.eps = heads, eps
        # Without a norm nothing needs the joined tensor again, and a view of it would keep it.
        return queries, keys, values if normalises else values.contiguous()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        joined, query_gain, key_gain, cos, sin = ctx.saved_tensors
        tokens, _, head_dim = gradients[0].shape
        joined_gradient = gradients[0].new_empty(tokens, sum(ctx.heads), head_dim)
        results = joined_gradient.split(ctx.heads, 1)
        sources = results if joined is None else joined.split(ctx.heads, 1)
        gain_gradients = [
            _launch_rotate(source, result, gradient.contiguous(), gain, (cos, sin), ctx.eps, trained)
            for source, result, gradient, gain, trained in zip(
                sources, results, gradients, (query_gain, key_gain), ctx.needs_input_grad[1:3], strict=False
            )
        ]
        results[2].copy_(gradients[2])
        return joined_gradient, *gain_gradients, None, None, None, None


@triton.jit
def _swiglu(
    joined: tl.tensor,
    result: tl.tensor,
    gradient: tl.tensor,
    width: tl.tensor,
    AT_ONCE: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)
    inside, place = channel < width, token * 2 * width + channel
    gate = tl.load(joined + place, inside, 0).to(tl.float32)
    up = tl.load(joined + place + width, inside, 0).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    if BACKWARD:
        given = tl.load(gradient + token * width + channel, inside, 0).to(tl.float32)
        tl.store(result + place, given * up * sigmoid * (1 + gate * (1 - sigmoid)), inside)
        tl.store(result + place + width, given * gate * sigmoid, inside)
    else:
        tl.store(result + token * width + channel, gate * sigmoid * up, inside)


class SwiGLU(torch.autograd.Function):
    """silu(gate) × up, from (tokens, 2 × width) with the gate first."""

    @staticmethod
    def forward(ctx: Any, joined: Tensor) -> Tensor:
        ctx.save_for_backward(joined)
        tokens, width = len(joined), joined.size(1) // 2
        result, grid = joined.new_empty(tokens, width), (tokens, triton.cdiv(width, _CHANNELS_AT_ONCE))
        _swiglu[grid](joined, result, None, width, _CHANNELS_AT_ONCE, BACKWARD=False)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (joined,), (tokens, width) = ctx.saved_tensors, gradient.shape
        result, grid = torch.empty_like(joined), (tokens, triton.cdiv(width, _CHANNELS_AT_ONCE))
        _swiglu[grid](joined, result, gradient.contiguous(), width, _CHANNELS_AT_ONCE, BACKWARD=True)
        return result


@triton.jit(do_not_specialize=["with_gradient"], do_not_specialize_on_alignment=["targets"])
def _cross_entropy(
    logits: tl.tensor,
    targets: tl.tensor,
    losses: tl.tensor,
    smoothing: tl.tensor,
    with_gradient: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    """One token's loss, with a running maximum as in flash attention. Its gradient replaces its logits."""
    token = tl.program_id(0).to(tl.int64)
    row, target = logits + token * VOCAB_SIZE, tl.load(targets + token)
    largest, total, logit_sum = -float("inf"), 0.0, 0.0
    for start in range(0, VOCAB_SIZE, AT_ONCE):
        column = start + tl.arange(0, AT_ONCE)
        scores = tl.load(row + column, column < VOCAB_SIZE, -float("inf")).to(tl.float32)
        new_largest = tl.maximum(largest, tl.max(scores, 0))
        total = total * tl.exp(largest - new_largest) + tl.sum(tl.exp(scores - new_largest), 0)
        logit_sum += tl.sum(tl.where(column < VOCAB_SIZE, scores, 0.0), 0)
        largest = new_largest
    log_total = largest + tl.log(total)
    right = tl.load(row + tl.maximum(target, 0)).to(tl.float32)
    loss = log_total - (1 - smoothing) * right - smoothing * logit_sum / VOCAB_SIZE
    tl.store(losses + token, tl.where(target >= 0, loss, 0.0))
    tl.debug_barrier()  # every thread must have read the target's logit before any overwrites it
    if with_gradient:
        for start in range(0, VOCAB_SIZE, AT_ONCE):
            column = start + tl.arange(0, AT_ONCE)
            scores = tl.load(row + column, column < VOCAB_SIZE, 0).to(tl.float32)
            wanted = tl.where(column == target, 1 - smoothing, 0.0) + smoothing / VOCAB_SIZE
            gradient = tl.where(target >= 0, tl.exp(scores - log_total) - wanted, 0.0)
            tl.store(row + column, gradient, column < VOCAB_SIZE)


def score_chunk(
    logits: Tensor, targets: Tensor, vocab_size: int, smoothing: float, with_gradient: bool
) -> tuple[Tensor, Tensor | None]:
    """As `engine.loss.score_chunk`, for a vocabulary with no padding."""
    assert logits.size(1) == vocab_size and logits.is_contiguous()
    losses = logits.new_empty(len(logits), dtype=torch.float32)
    settings = (float(smoothing), int(with_gradient), vocab_size, _LOGITS_AT_ONCE)
    _cross_entropy[(len(logits),)](logits, targets.contiguous(), losses, *settings, num_warps=16)
    return losses, logits if with_gradient else None
