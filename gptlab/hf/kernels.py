"""Faster forms of a frozen matrix with its LoRA adapter, and of RMSNorm. Their results are the same."""

from collections.abc import Sequence
from itertools import pairwise
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gptlab.model.cpu import RmsNorm, times_transposed


class FrozenMatrix:
    """The weights of frozen layers that take the same input, one below the other. They may be of 4 bits."""

    def __init__(self, layers: Sequence[Any], *, onednn: bool) -> None:
        self.layers, self.onednn = list(layers), onednn
        self._weight: Tensor | None = None
        self._bias: Tensor | None = None
        self.join()

    @torch.no_grad()
    def join(self) -> None:
        """Each layer's weight becomes a view of the joined one, so none is held twice."""
        first, *others = self.layers
        if not others or (self._weight is not None and self._weight.data_ptr() == first.weight.data_ptr()):
            return
        if first.bias is not None:
            self._bias = torch.cat([layer.bias for layer in self.layers])
        if all(type(layer) is nn.Linear for layer in self.layers):
            self._weight = _one_below_the_other([layer.weight for layer in self.layers])
            for layer, rows in zip(self.layers, self._weight.split(self.heights), strict=True):
                layer.weight.data = rows

    @property
    def heights(self) -> list[int]:
        return [layer.out_features for layer in self.layers]

    @property
    def dtype(self) -> torch.dtype:
        first = self.layers[0]
        return first.weight.dtype if type(first) is nn.Linear else first.compute_dtype

    @property
    def bias(self) -> Tensor | None:
        return self.layers[0].bias if len(self.layers) == 1 else self._bias

    def weight(self) -> Tensor:
        """A 4-bit matrix is dequantized for each product, and never kept."""
        first = self.layers[0]
        if len(self.layers) == 1:
            return _dense_weight(first).to(self.dtype)
        if self._weight is not None:
            return self._weight
        if torch.compiler.is_compiling():
            return torch.cat([_dense_weight(layer) for layer in self.layers]).to(self.dtype)
        joined = torch.empty(
            sum(self.heights), first.in_features, dtype=self.dtype, device=first.weight.device
        )
        for layer, rows in zip(self.layers, joined.split(self.heights), strict=True):
            if rows.is_cuda and type(layer) is not nn.Linear and layer.weight.quant_state.dtype == rows.dtype:
                _dense_weight(layer, out=rows)
            else:
                rows.copy_(_dense_weight(layer))
        return joined


def _one_below_the_other(weights: Sequence[Tensor]) -> Tensor:
    """A view, if the weights lie like that already because they have been joined before, or else a copy."""
    first = weights[0]
    for above, below in pairwise(weights):
        same_storage = torch._C._is_alias_of(above, below)  # type: ignore[attr-defined]
        follows = same_storage and below.storage_offset() == above.storage_offset() + above.numel()
        if not (follows and above.is_contiguous() and below.is_contiguous()):
            return torch.cat(list(weights))
    return first.detach().as_strided((sum(map(len, weights)), first.size(1)), first.stride())


def _dense_weight(layer: Any, out: Tensor | None = None) -> Tensor:
    if type(layer) is nn.Linear:
        return layer.weight
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(layer.weight.data, layer.weight.quant_state, out=out)


def _product_sum(
    x: Tensor, weight: Tensor, low_rank: Tensor, b: Tensor, bias: Tensor | None, onednn: bool
) -> Tensor:
    """x @ weight.T + low_rank @ b + bias. The large product comes last, and adds the rest as it writes."""
    if onednn and x.dtype == torch.float32:  # oneDNN's kernel adds nothing but a bias
        return times_transposed(x, weight, onednn, bias).addmm_(low_rank, b)
    update = low_rank @ b if bias is None else torch.addmm(bias.to(x.dtype), low_rank, b)
    return update.addmm_(x, weight.T)


class AdaptedLinear(torch.autograd.Function):
    """x @ (W + B A).T in three products. peft makes three more tensors of the output's size."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, a: Tensor, b: Tensor, frozen: FrozenMatrix) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            weight = frozen.weight()
            flat, a, b = x.reshape(-1, x.size(-1)).to(weight.dtype), a.to(weight.dtype), b.to(weight.dtype)
            low_rank = flat @ a.T
            y = _product_sum(flat, weight, low_rank, b.T, frozen.bias, frozen.onednn)
        ctx.save_for_backward(flat, a, b, low_rank)
        ctx.frozen = frozen
        return y.view(*x.shape[:-1], -1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        flat, a, b, low_rank = ctx.saved_tensors
        rows = gradient.reshape(-1, gradient.size(-1))
        low_rank_gradient, x_gradient = rows @ b, None
        if ctx.needs_input_grad[0]:
            x_gradient = _product_sum(
                rows, ctx.frozen.weight().T, low_rank_gradient, a, None, ctx.frozen.onednn
            )
            x_gradient = x_gradient.view(*gradient.shape[:-1], -1)
        return x_gradient, low_rank_gradient.T @ flat, rows.T @ low_rank, None


def without_adapter(x: Tensor, frozen: FrozenMatrix) -> Tensor:
    """x @ W.T by `AdaptedLinear`'s kernel, so that it rounds as it does with an adapter that adds zero."""
    with torch.autocast(x.device.type, enabled=False):
        weight = frozen.weight()
        flat = x.reshape(-1, x.size(-1)).to(weight.dtype)
        zeros = flat.new_zeros(len(flat), 1), flat.new_zeros(1, len(weight))
        return _product_sum(flat, weight, *zeros, frozen.bias, frozen.onednn).view(*x.shape[:-1], -1)


def is_frozen_matrix(layer: Any) -> bool:
    if type(layer) is nn.Linear and type(layer.weight).__module__.startswith("torchao"):  # of 8 bits
        return False
    return type(layer).__name__ in ("Linear", "Linear4bit") and not (
        hasattr(layer, "base_layer") or any(weight.requires_grad for weight in layer.parameters())
    )


def _can_be_fused(layer: Any) -> bool:
    """A frozen matrix with an adapter of LoRA or DoRA that has no dropout and no bias."""
    return (
        hasattr(layer, "lora_A")
        and is_frozen_matrix(getattr(layer, "base_layer", None))
        and (not layer.lora_variant or layer.use_dora["default"])
        and not layer.lora_bias["default"]
        and isinstance(layer.lora_dropout["default"], nn.Identity)
    )


def is_plain_lora(layer: Any) -> bool:
    return _can_be_fused(layer) and not layer.lora_variant


@torch.no_grad()
def _row_norms(frozen: FrozenMatrix, a: Tensor, b: Tensor) -> Tensor:
    """The length of each row of W + B A, without making that matrix. DoRA takes these as constants."""
    with torch.autocast(a.device.type, enabled=False):
        weight, a, b = frozen.weight(), a.float(), b.float()
        squares = torch.linalg.vector_norm(weight, dim=1, dtype=torch.float32).square()
        overlap = (weight @ a.T.to(weight.dtype)).float()  # (outputs, rank)
        return (squares + (b * (2 * overlap + b @ (a @ a.T))).sum(1)).sqrt()


def _with_magnitudes(y: Tensor, magnitudes: Tensor, frozen: FrozenMatrix, a: Tensor, b: Tensor) -> Tensor:
    """DoRA's output, given LoRA's. The factors lie too near to 1 for 16 bits, so only the change is cast."""
    change = (magnitudes / _row_norms(frozen, a, b) - 1).to(y.dtype)
    return y + change * (y if frozen.bias is None else y - frozen.bias.to(y.dtype))


def _fused_forward(layer: Any, x: Tensor) -> Tensor:
    frozen = layer.frozen_matrix
    # Decoding has a 4-bit kernel of its own.
    if type(layer.base_layer) is not nn.Linear and x.size(-2) == 1 and not layer.lora_variant:
        return type(layer).forward(layer, x)
    if layer.disable_adapters:
        return without_adapter(x, frozen)
    a, b = layer.lora_A["default"].weight, layer.lora_B["default"].weight * layer.scaling["default"]
    y = AdaptedLinear.apply(x, a, b, frozen)
    if layer.lora_variant:
        return _with_magnitudes(y, layer.lora_magnitude_vector["default"].weight, frozen, a, b)
    return y


def fuse_adapters(model: nn.Module, *, onednn: bool) -> None:
    layers: Any = model.modules()
    for layer in filter(_can_be_fused, layers):
        layer.frozen_matrix = FrozenMatrix([layer.base_layer], onednn=onednn)
        # As a method, since the compiler would make a graph for each `partial`, and so for each layer.
        layer.forward = MethodType(_fused_forward, layer)


def unfuse_adapters(model: nn.Module) -> None:
    for layer in model.modules():
        if hasattr(layer, "base_layer"):
            vars(layer).pop("forward", None)


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    """RMSNorm over the last dimension. The gain is (width,), or (heads, width) with a row for each head."""
    with torch.autocast(x.device.type, enabled=False):
        if x.is_cpu and not torch.compiler.is_compiling():
            return RmsNorm.apply(x, None, gain, eps)
        if gain.ndim == 1 and gain.dtype == x.dtype:  # one kernel on CUDA
            return F.rms_norm(x, x.shape[-1:], gain, eps)
        return F.rms_norm(x, x.shape[-1:], None, eps) * gain


@torch.no_grad()
def plain_norms(model: nn.Module) -> list[Any]:
    """The layers that `rms_norm` can replace. Families differ in what they call RMSNorm, so each is tried."""
    found = []
    layers: Any = model.modules()
    for layer in layers:
        named = type(layer).__name__.endswith("RMSNorm") and hasattr(layer, "variance_epsilon")
        if named and getattr(layer, "weight", None) is not None and layer.weight.ndim == 1:
            x = torch.linspace(-1, 2, 2 * len(layer.weight), device=layer.weight.device).view(1, 2, -1)
            fused = rms_norm(x, layer.weight, layer.variance_epsilon)
            if torch.allclose(fused, layer(x).float(), atol=1e-6):
                found.append(layer)
    return found


def fuse_norms(norms: Sequence[Any], *, fused: bool) -> None:
    for layer in norms:
        if fused:
            layer.forward = MethodType(_fused_norm, layer)
        else:
            vars(layer).pop("forward", None)


def _fused_norm(layer: Any, x: Tensor, *others: Any, **named: Any) -> Tensor:
    if others or named:  # a gate, in some recurrent layers
        return type(layer).forward(layer, x, *others, **named)
    return rms_norm(x, layer.weight, layer.variance_epsilon)
