"""Forms of the GPT's parts that are faster on a CPU when nothing is compiled. Each computes the same.

PyTorch's CPU kernels for these are slow or unfused. The backward passes of RMSNorm and GELU that are written
here give about 5% and 3 to 4% more tokens a second. fp32 products through oneDNN are 1.2 to 1.9× as fast on
AMD CPUs with AVX-512, and no faster on Intel's.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gptlab.model.gpt import GPT, MLP, Norm

_GELU_SCALE, _GELU_CUBE = 2 * math.sqrt(2 / math.pi), 0.044715


def use_cpu_forms(model: GPT, *, onednn: bool) -> None:
    modules: Any = model.modules()
    for module in modules:
        if isinstance(module, MLP):
            module.gelu = _gelu
        elif isinstance(module, Norm):
            module.rms_norm = RmsNorm.apply
        elif onednn and type(module) is nn.Linear:
            module.forward = functools.partial(_linear, module)  # type: ignore[method-assign]


def times_transposed(x: Tensor, weight: Tensor, onednn: bool, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias."""
    if onednn and x.dtype == torch.float32:
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)


def _linear(layer: nn.Linear, x: Tensor) -> Tensor:
    if torch.is_autocast_enabled("cpu") or x.size(1) == 1:  # one token at a time is decoding
        return F.linear(x, layer.weight, layer.bias)
    return _Linear.apply(x, layer.weight, layer.bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return times_transposed(x, weight, onednn=True, bias=bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        rows = gradient.flatten(0, -2)
        return (
            times_transposed(gradient, weight.T, onednn=True),
            _weight_gradient(rows, x.flatten(0, -2)),
            rows.sum(0) if ctx.needs_input_grad[2] else None,
        )


def _weight_gradient(gradient: Tensor, x: Tensor) -> Tensor:
    """oneDNN copies a first factor that is transposed, so this takes the order that moves fewer values."""
    if x.numel() + gradient.size(1) * x.size(1) < gradient.numel():
        return times_transposed(x.T, gradient.T, onednn=True).T
    return times_transposed(gradient.T, x.T, onednn=True)


def _gelu(x: Tensor) -> Tensor:
    # The exact GELU has a fast kernel, and differs from GPT-2's by less than bf16's rounding.
    if x.dtype == torch.bfloat16:
        return F.gelu(x)
    return _Gelu.apply(x) if x.dtype == torch.float32 else F.gelu(x, approximate="tanh")


class _Gelu(torch.autograd.Function):
    """GPT-2's tanh form, as x × sigmoid(u), with its slope taken while x is in cache."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        scale = x.new_full((), _GELU_SCALE)
        factor = torch.addcmul(scale, x, x, value=_GELU_SCALE * _GELU_CUBE)
        gate = (factor * x).sigmoid_()
        y = x.detach().mul_(gate)  # nothing else reads the product that x comes from
        if ctx.needs_input_grad[0]:  # gate + (1 - gate) × y × du/dx, where du/dx = 3 × factor - 2 × scale
            ctx.save_for_backward(gate.lerp_(scale.new_ones(()), factor.lerp_(scale, -2).mul_(y)))
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return ctx.saved_tensors[0].mul_(gradient)


class RmsNorm(torch.autograd.Function):
    """The gain is (width,), or (heads, width) with one row for each head."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, _shape: object, gain: Tensor, eps: float) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        scale = length.square_().div_(x.size(-1)).add_(eps).rsqrt_().to(x.dtype)
        unit = x * scale
        ctx.save_for_backward(unit, scale, gain)
        return unit * gain

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        unit, scale, gain = ctx.saved_tensors
        products = gradient * unit
        gain = gain.to(products.dtype)
        along = products @ gain if gain.ndim == 1 else torch.linalg.vecdot(products, gain)
        x_gradient = (gradient * gain).addcmul_(unit, along[..., None], value=-1 / unit.size(-1)).mul_(scale)
        gain_gradient = products.flatten(0, -1 - gain.ndim).sum(0) if ctx.needs_input_grad[2] else None
        return x_gradient, None, gain_gradient, None
