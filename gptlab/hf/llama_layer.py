"""A layer of Llama's kind in few kernels, for packed rows. It uses the weights of transformers' own layer.

Every other family goes through transformers' code.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from gptlab.data.examples.packing import Branches
from gptlab.engine.attention import Kernel
from gptlab.hf.joining import Adapter, JoinedLinear
from gptlab.hf.kernels import rms_norm
from gptlab.hf.tiles import Tiles, in_tiles


class LlamaLayer:
    def __init__(self, layer: Any, *, onednn: bool) -> None:
        attention, mlp, config = layer.self_attn, layer.mlp, layer.self_attn.config
        self._layer, self._attention = layer, attention
        self.products = (
            JoinedLinear(attention, "q_proj", "k_proj", "v_proj", onednn=onednn),
            JoinedLinear(attention, "o_proj", onednn=onednn),
            JoinedLinear(mlp, "gate_proj", "up_proj", onednn=onednn),
            JoinedLinear(mlp, "down_proj", onednn=onednn),
        )
        self._heads = (config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads)
        mistrals_window = config.sliding_window if config.model_type == "mistral" else None
        self._window = getattr(attention, "sliding_window", mistrals_window)
        self._rotates = getattr(attention, "use_rope", True)  # some of SmolLM3's layers do not
        self._residual_gain = getattr(layer, "residual_multiplier", 1.0)  # Granite's
        self.triton: Any = None  # `triton_kernels`, if they are in use
        self.tiles: Tiles | None = None

    def __call__(
        self,
        hidden: Tensor,  # (1, tokens, width)
        *,
        angles: tuple[Tensor, Tensor],  # cosines and sines, each (1, tokens, head_dim)
        branches: Branches,
        kernel: Kernel,
        adapters: Sequence[Adapter | None],  # one for each product
    ) -> Tensor:
        layer, attention, x = self._layer, self._attention, hidden.squeeze(0)
        qkv, output, _, _ = self.products
        qkv_adapter, output_adapter, *mlp_adapters = adapters
        joined = qkv(layer.input_layernorm(x), qkv_adapter).unflatten(-1, (-1, attention.head_dim))
        q, k, v = (heads.transpose(0, 1)[None] for heads in self._split_heads(joined, *angles))
        dropout = attention.attention_dropout if attention.training else 0.0
        mixed = kernel(q, k, v, branches, dropout, attention.scaling, self._window).reshape(len(x), -1)
        x = torch.add(x, output(mixed, output_adapter), alpha=self._residual_gain)
        if not self.tiles:
            return self._with_mlp(mlp_adapters, x)[None]
        # The tiles' gradients are added up in the adapters' type, for which 16 bits are too few.
        in_fp32 = [adapter and Adapter(adapter.a.float(), adapter.b.float()) for adapter in mlp_adapters]
        return in_tiles(partial(self._with_mlp, in_fp32), self.tiles, x)[None]

    def _with_mlp(self, adapters: Sequence[Adapter | None], x: Tensor) -> Tensor:
        (_, _, gate_up, down), (gate_up_adapter, down_adapter) = self.products, adapters
        activated = self._swiglu(gate_up(self._layer.post_attention_layernorm(x), gate_up_adapter))
        return torch.add(x, down(activated, down_adapter), alpha=self._residual_gain)

    def _split_heads(self, joined: Tensor, cos: Tensor, sin: Tensor) -> Sequence[Tensor]:
        """Queries, keys and values, each (tokens, heads, head_dim), with norms and rotary positions."""
        if not self._rotates:
            return joined.split(self._heads, 1)
        query_gain, key_gain, eps = None, None, 0.0
        if hasattr(attention := self._attention, "q_norm"):
            query_gain, key_gain = attention.q_norm.weight, attention.k_norm.weight
            eps = attention.q_norm.variance_epsilon
        compiling = torch.compiler.is_compiling()
        if self.triton and not compiling:
            return self.triton.RotatedHeads.apply(joined, query_gain, key_gain, cos, sin, self._heads, eps)
        query_heads, key_heads, _ = self._heads
        both, values = joined.split([query_heads + key_heads, key_heads], 1)
        if query_gain is not None and key_gain is not None:
            gains = torch.cat([query_gain.expand(query_heads, -1), key_gain.expand(key_heads, -1)])
            both = rms_norm(both, gains, eps)
        cos, sin = cos.transpose(0, 1), sin.transpose(0, 1)
        if compiling:
            low, high = both.chunk(2, dim=-1)
            both = both * cos + torch.cat([-high, low], dim=-1) * sin
        elif torch.is_grad_enabled():
            both = _Rotated.apply(both, cos, sin)
        else:
            both = _rotated(both, cos, sin, 1)
        # A view of the values would keep all of the joined tensor for the backward pass.
        return *both.to(values.dtype).split([query_heads, key_heads], 1), values.contiguous()

    def _swiglu(self, joined: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            gate, up = joined.chunk(2, dim=-1)
            return F.silu(gate) * up
        if not (self.triton or torch.is_grad_enabled()):
            return _swiglu(joined)
        return (self.triton.SwiGLU if self.triton else _SwiGLU).apply(joined)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    half, result = x.size(-1) // 2, x * cos
    result[..., :half].addcmul_(x[..., half:], sin[..., :half], value=-direction)
    result[..., half:].addcmul_(x[..., :half], sin[..., half:], value=direction)
    return result


class _Rotated(torch.autograd.Function):
    """The gradient of a rotation is the rotation back."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotated(x, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return _rotated(gradient, cos, sin, -1), None, None


def _swiglu(joined: Tensor) -> Tensor:
    gate, up = joined.chunk(2, dim=-1)
    return F.silu(gate).mul_(up)


class _SwiGLU(torch.autograd.Function):
    """silu(gate) × up. It keeps only its input, and writes both halves of the gradient into one tensor."""

    @staticmethod
    def forward(ctx: Any, joined: Tensor) -> Tensor:
        ctx.save_for_backward(joined)
        return _swiglu(joined)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (joined,) = ctx.saved_tensors
        (gate, up), joined_gradient = joined.chunk(2, dim=-1), torch.empty_like(joined)
        gate_gradient, up_gradient = joined_gradient.chunk(2, dim=-1)
        torch.ops.aten.silu.out(gate, out=up_gradient).mul_(gradient)
        torch.mul(gradient, up, out=gate_gradient)
        torch.ops.aten.silu_backward.grad_input(gate_gradient, gate, grad_input=gate_gradient)
        return joined_gradient
