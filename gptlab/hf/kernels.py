"""Faster forms of a frozen matrix with its LoRA adapter, and of RMSNorm. Their results are the same."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gptlab.model.cpu import RmsNorm, times_transposed


class _AdaptedLinear(torch.autograd.Function):
    """The adapter's product is added in place. peft makes three more tensors of the output's size."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, a: Tensor, b: Tensor, base: Any, scale: float, onednn: bool) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            weight = _dense_weight(base)
            flat, a, b = x.reshape(-1, x.size(-1)).to(weight.dtype), a.to(weight.dtype), b.to(weight.dtype)
            narrow = flat @ a.T
            y = times_transposed(flat, weight, onednn).addmm_(narrow, b.T, alpha=scale)
            if base.bias is not None:
                y += base.bias
        ctx.save_for_backward(flat, a, b, narrow)
        ctx.base, ctx.scale, ctx.onednn = base, scale, onednn
        return y.view(*x.shape[:-1], -1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        flat, a, b, narrow = ctx.saved_tensors
        rows = gradient.reshape(-1, gradient.size(-1))
        narrow_gradient, x_gradient = (rows @ b).mul_(ctx.scale), None
        if ctx.needs_input_grad[0]:
            x_gradient = times_transposed(rows, _dense_weight(ctx.base).T, ctx.onednn)
            x_gradient = x_gradient.addmm_(narrow_gradient, a).view(*gradient.shape[:-1], -1)
        return x_gradient, narrow_gradient.T @ flat, (rows.T @ narrow).mul_(ctx.scale), None, None, None


def _dense_weight(base: Any) -> Tensor:
    """A 4-bit matrix is widened for each product, and never kept."""
    if type(base) is nn.Linear:
        return base.weight
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(base.weight.data, base.weight.quant_state).to(base.compute_dtype)


def _fused_forward(layer: Any, onednn: bool, x: Tensor) -> Tensor:
    if type(layer.base_layer) is not nn.Linear and x.size(-2) == 1:  # decoding has a 4-bit kernel of its own
        return type(layer).forward(layer, x)
    if layer.disable_adapters:
        return _without_adapter(layer.base_layer, x, onednn)
    a, b = layer.lora_A["default"].weight, layer.lora_B["default"].weight
    return _AdaptedLinear.apply(x, a, b, layer.base_layer, layer.scaling["default"], onednn)


def _without_adapter(base: Any, x: Tensor, onednn: bool) -> Tensor:
    """By the same kernel as with one, so that an adapter that adds zero changes no rounding either."""
    with torch.autocast(x.device.type, enabled=False):
        weight = _dense_weight(base)
        y = times_transposed(x.reshape(-1, x.size(-1)).to(weight.dtype), weight, onednn)
    return (y if base.bias is None else y.add_(base.bias)).view(*x.shape[:-1], -1)


def fuse_adapters(model: nn.Module, *, onednn: bool) -> None:
    """Of the layers that are a frozen matrix, plain or of 4 bits, with an adapter and no dropout."""
    layers: Any = model.modules()
    for layer in layers:
        known = type(getattr(layer, "base_layer", None)).__name__ in ("Linear", "Linear4bit")
        plain = known and not (layer.lora_variant or layer.lora_bias["default"])  # DoRA is a variant
        if plain and isinstance(layer.lora_dropout["default"], nn.Identity):
            layer.forward = partial(_fused_forward, layer, onednn)


def unfuse_adapters(model: nn.Module) -> None:
    for layer in model.modules():
        if hasattr(layer, "base_layer"):
            vars(layer).pop("forward", None)


@torch.no_grad()
def fuse_norms(model: nn.Module) -> None:
    """For fp32 on a CPU. Families differ in what they call RMSNorm, so each layer is compared first."""
    layers: Any = model.modules()
    for layer in layers:
        if (
            type(layer).__name__.endswith("RMSNorm")
            and hasattr(layer, "variance_epsilon")
            and hasattr(layer, "weight")
        ):
            x = torch.linspace(-1, 2, 2 * layer.weight.numel()).view(1, 2, *layer.weight.shape)
            if layer.weight.ndim == 1 and torch.allclose(_fused_norm(layer, x), layer(x), atol=1e-6):
                layer.forward = partial(_fused_norm, layer)


def _fused_norm(layer: Any, x: Tensor, *others: Any, **named: Any) -> Tensor:
    if others or named:  # a gate, in some recurrent layers
        return type(layer).forward(layer, x, *others, **named)
    return RmsNorm.apply(x, None, layer.weight, layer.variance_epsilon)
