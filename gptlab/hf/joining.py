"""Layers that take the same input, such as q, k and v, as one product with one adapter.

The adapters' A matrices are stacked and their B matrices placed along a diagonal:

    [q k v] = x [Wq; Wk; Wv].T + x [Aq; Ak; Av].T diag(Bq, Bk, Bv).T

The parameters stay peft's own. They are gathered and cast once for each forward pass, for all layers at once.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gptlab.hf.kernels import AdaptedLinear, FrozenMatrix, is_frozen_matrix, is_plain_lora, without_adapter


class Adapter(NamedTuple):
    a: Tensor  # (ranks together, inputs)
    b: Tensor  # (outputs together, ranks together), with LoRA's scaling in it


class JoinedLinear:
    """The outputs of the layers that `parent` has under those names, side by side."""

    def __init__(self, parent: nn.Module, *names: str, onednn: bool) -> None:
        self._parent, self._names = parent, names
        self.frozen: FrozenMatrix | None = None
        layers = self.layers
        bases = [getattr(layer, "base_layer", layer) for layer in layers]
        joinable = all(is_plain_lora(layer) or is_frozen_matrix(layer) for layer in layers)
        if joinable and any(map(is_plain_lora, layers)) and len({base.bias is None for base in bases}) == 1:
            self.frozen = FrozenMatrix(bases, onednn=onednn)

    @property
    def layers(self) -> list[Any]:
        return [getattr(self._parent, name) for name in self._names]

    def __call__(self, x: Tensor, adapter: Adapter | None) -> Tensor:
        if self.frozen:
            return (
                AdaptedLinear.apply(x, *adapter, self.frozen) if adapter else without_adapter(x, self.frozen)
            )
        layers, device = self.layers, x.device.type
        if len(layers) == 1:
            return layers[0](x)
        plain = all(type(layer) is nn.Linear for layer in layers)
        if plain and torch.is_autocast_enabled(device) and layers[0].weight.dtype == torch.float32:
            # Weights that are trained have to be cast in any case, so joining them adds no copy to keep.
            dtype = torch.get_autocast_dtype(device)
            bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
            return F.linear(x, torch.cat([layer.weight.to(dtype) for layer in layers]), bias)
        return torch.cat([layer(x) for layer in layers], dim=-1)


class _Stacked(torch.autograd.Function):
    """`torch.stack`, but one kernel adds the gradients, where autograd would launch one for each weight."""

    @staticmethod
    def forward(ctx: Any, *weights: Tensor) -> Tensor:
        ctx.weights = weights
        return torch.stack(weights)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        parts, totals = gradient.contiguous().unbind(), [weight.grad for weight in ctx.weights]
        if any(total is None for total in totals):
            return parts
        torch._foreach_add_(totals, parts)
        return (None,) * len(parts)


class _Part(NamedTuple):
    """One layer's part of a joined product."""

    outputs: int
    rank: int  # 0 if it has no adapter
    scaling: float


class Adapters:
    """Gathers the adapters of many joined products. Those of one shape take a few kernels together."""

    def __init__(self, products: Sequence[JoinedLinear], *, hooked: bool) -> None:
        """`hooked` says that something waits for each parameter's gradient to arrive, as DDP does."""
        self._hooked = hooked
        self._kinds: dict[tuple[int, tuple[_Part, ...]], list[JoinedLinear]] = defaultdict(list)
        for product in products:
            if product.frozen:
                inputs = product.frozen.layers[0].in_features
                self._kinds[inputs, tuple(map(_part_of, product.layers))].append(product)

    def gather(self) -> dict[JoinedLinear, Adapter]:
        gathered: dict[JoinedLinear, Adapter] = {}
        for (_, layout), products in self._kinds.items():
            a, b = self._of_kind(layout, products)
            gathered.update(zip(products, map(Adapter, a.unbind(), b.unbind()), strict=True))
        return gathered

    def _of_kind(self, layout: Sequence[_Part], products: list[JoinedLinear]) -> tuple[Tensor, Tensor]:
        frozen = products[0].frozen
        assert frozen
        ranks, before = sum(part.rank for part in layout), 0
        a_parts, b_parts = [], []
        for part, layers in zip(
            layout, zip(*(product.layers for product in products), strict=True), strict=True
        ):
            if not part.rank:
                shape, device = (len(products), part.outputs, ranks), layers[0].weight.device
                b_parts.append(torch.zeros(shape, dtype=frozen.dtype, device=device))
                continue
            a_parts.append(self._stack([layer.lora_A["default"].weight for layer in layers]).to(frozen.dtype))
            b = self._stack([layer.lora_B["default"].weight for layer in layers]) * part.scaling
            b_parts.append(F.pad(b.to(frozen.dtype), (before, ranks - before - part.rank)))
            before += part.rank
        return torch.cat(a_parts, dim=1), torch.cat(b_parts, dim=1)

    def _stack(self, weights: list[Tensor]) -> Tensor:
        return torch.stack(weights) if self._hooked else _Stacked.apply(*weights)


def _part_of(layer: Any) -> _Part:
    if is_plain_lora(layer):
        return _Part(layer.out_features, layer.r["default"], layer.scaling["default"])
    return _Part(layer.out_features, 0, 0.0)
