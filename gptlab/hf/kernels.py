"""Faster forms of two things that fine-tuning spends its time on. Each computes what the stock form does."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gptlab.model.cpu import times_transposed

EACH_EXAMPLE = "gptlab_each_example"  # the name under which transformers knows `attend_to_each_example`


def attend_to_each_example(
    _layer: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _mask: None = None,
    *,
    example_lengths: tuple[int, ...],
    dropout: float = 0.0,
    scaling: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """A mask over a whole pack would score every pair of its tokens. This scores those in one example."""
    grouped = query.size(1) != key.size(1)
    with torch.autocast(query.device.type, enabled=False):  # a CPU's backward pass is slow in 16 bits
        parts = zip(
            *(tensor.float().split(example_lengths, dim=2) for tensor in (query, key, value)), strict=True
        )
        outputs = [
            F.scaled_dot_product_attention(
                q, k, v, None, dropout, True, scale=scaling, enable_gqa=grouped
            ).transpose(1, 2)
            for q, k, v in parts
        ]
    return torch.cat(outputs, dim=1).to(value.dtype), None  # (1, time, heads, head_dim)


class _AdaptedLinear(torch.autograd.Function):
    """The adapter's product is added in place. peft makes three more tensors of the output's size."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        a: Tensor,
        b: Tensor,
        scale: float,
        onednn: bool,
    ) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            flat, a, b = x.reshape(-1, x.size(-1)).to(weight.dtype), a.to(weight.dtype), b.to(weight.dtype)
            narrow = flat @ a.T
            y = times_transposed(flat, weight, onednn).addmm_(narrow, b.T, alpha=scale)
            if bias is not None:
                y += bias
        ctx.save_for_backward(flat, weight, a, b, narrow)
        ctx.scale, ctx.onednn = scale, onednn
        return y.view(*x.shape[:-1], -1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        flat, weight, a, b, narrow = ctx.saved_tensors
        rows = gradient.reshape(-1, gradient.size(-1))
        narrow_gradient, x_gradient = (rows @ b).mul_(ctx.scale), None
        if ctx.needs_input_grad[0]:
            x_gradient = times_transposed(rows, weight.T, ctx.onednn).addmm_(narrow_gradient, a)
            x_gradient = x_gradient.view(*gradient.shape[:-1], -1)
        return x_gradient, None, None, narrow_gradient.T @ flat, (rows.T @ narrow).mul_(ctx.scale), None, None


def fuse_adapters(model: nn.Module, *, onednn: bool) -> None:
    """Of the layers that are a plain frozen matrix with an adapter and no dropout."""

    def fuse(layer: Any) -> None:
        base, a, b = layer.base_layer, layer.lora_A["default"], layer.lora_B["default"]
        scale = layer.scaling["default"]
        layer.forward = lambda x: _AdaptedLinear.apply(
            x, base.weight, base.bias, a.weight, b.weight, scale, onednn
        )

    layers: Any = model.modules()
    for layer in layers:
        if type(getattr(layer, "base_layer", None)) is nn.Linear and isinstance(
            layer.lora_dropout["default"], nn.Identity
        ):
            fuse(layer)


def unfuse_adapters(model: nn.Module) -> None:
    for layer in model.modules():
        if hasattr(layer, "base_layer"):
            vars(layer).pop("forward", None)
