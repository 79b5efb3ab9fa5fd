"""The experts of a mixture, with their LoRA adapters. The router and the activation stay transformers' own.

    y = Σ_e w_e × down_e(activation(gate_up_e(x))),    where each matrix gives  x W_e.T + (x A_e.T) B_e.T

peft would form W + B A for every expert in each pass, and keep it and its gradient.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from gptlab.hf.grouping import ALIGNMENT, TORCH_KERNELS, GroupedKernels, Groups, Matrices, matrices_of
from gptlab.hf.quantized_stack import QuantizedStack, quantized_stacks, replace_stack
from gptlab.hf.tiles import Tiles, in_tiles

STACKS = ("gate_up_proj", "down_proj")


def is_groupable(module: Any) -> bool:
    """Whether it is a layer of gated experts that transformers describes in its common way."""
    if not (getattr(module, "has_gate", False) and hasattr(module, "_apply_gate")):
        return False
    stacks = [getattr(module, name, None) for name in STACKS]
    return not getattr(module, "has_post_expert_norm", False) and all(
        (type(stack) is nn.Parameter or isinstance(stack, QuantizedStack))
        and len(stack.shape) == 3
        and not any(width % ALIGNMENT for width in stack.shape[1:])
        for stack in stacks
    )


class _Projection(NamedTuple):
    """One of the two matrices of every expert."""

    matrices: Matrices
    a: Tensor | None  # (experts, inputs, rank)
    b: Tensor | None  # (experts, rank, outputs), with LoRA's scaling in it
    bias: Tensor | None  # (experts, outputs)

    def grouped(self, rows: Tensor, groups: Groups) -> Tensor:
        """Without the bias."""
        result = groups.product(rows, self.matrices)
        if self.a is None or self.b is None:
            return result
        return groups.product(groups.product(rows, self.a), self.b).add_(result)

    def of_one(self, rows: Tensor, expert: Tensor) -> Tensor:
        """`expert` is (1,)."""
        result = rows @ matrices_of(self.matrices, expert)[0].to(rows.dtype)
        if self.a is not None and self.b is not None:
            result = result + rows @ self.a[expert][0].to(rows.dtype) @ self.b[expert][0].to(rows.dtype)
        return result if self.bias is None else result + self.bias[expert].to(rows.dtype)


class ExpertLayer:
    """Stands in for the `forward` of a layer's experts, or of the wrappers that peft has put round them."""

    def __init__(self, outermost: Any) -> None:
        self._outermost = self._experts = outermost
        self._wrappers: dict[str, Any] = {}  # by the name of the stack that each adapts
        while hasattr(self._experts, "base_layer"):
            self._wrappers[self._experts.parameter_name] = self._experts
            self._experts = self._experts.base_layer
        self._kernels: GroupedKernels | None = None
        self.tiles: Tiles | None = None

    @property
    def is_stock(self) -> bool:
        """Whether it has neither adapters nor 4-bit weights, so that transformers' own code serves well."""
        return not (self._wrappers or isinstance(self._experts.down_proj, QuantizedStack))

    def use(self, kernels: GroupedKernels | None) -> None:
        """Compute by grouped products, or with None in the plain way."""
        self._kernels, self._outermost.forward = kernels, self._forward

    def release(self) -> None:
        """Leave the layer to transformers and peft."""
        vars(self._outermost).pop("forward", None)

    @torch._disable_dynamo  # the compiler knows grouped products only in bf16, and would gain little here
    def _forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Takes (tokens, width), and each token's experts and their weights, both (tokens, choices)."""
        compute = self._computation(hidden_states.device.type)
        if self.tiles:
            return in_tiles(compute, self.tiles, hidden_states, top_k_index, top_k_weights)
        return compute(hidden_states, top_k_index, top_k_weights)

    def _computation(self, device: str) -> Callable[..., Tensor]:
        if not self._kernels and self.is_stock:
            return partial(type(self._experts).forward, self._experts)
        dtype = self._experts.down_proj.dtype
        if dtype == torch.float32 and torch.is_autocast_enabled(device):
            dtype = torch.get_autocast_dtype(device)
        # The tiles' gradients are added up in the adapters' type, for which 16 bits are too few.
        gate_up, down = (self._projection(name, torch.float32 if self.tiles else dtype) for name in STACKS)
        method = self._grouped if self._kernels else self._one_by_one

        def compute(hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
            with torch.autocast(device, enabled=False):
                return method(hidden.to(dtype), chosen, weights.to(dtype), gate_up, down).to(hidden.dtype)

        return compute

    def _grouped(
        self, hidden: Tensor, chosen: Tensor, weights: Tensor, gate_up: _Projection, down: _Projection
    ) -> Tensor:
        assert self._kernels
        expert_count = self._experts.down_proj.shape[0]
        groups = Groups(chosen, expert_count, self._kernels)
        joined = gate_up.grouped(groups.spread(hidden), groups)
        if gate_up.bias is not None:
            joined = joined + gate_up.bias.index_select(0, groups.experts).to(joined.dtype)
        # The router's weights go in before the last product, whose wide output then need not be kept.
        activated = self._experts._apply_gate(joined) * groups.by_row(weights)
        result = groups.collect(down.grouped(activated.contiguous(), groups))
        if down.bias is None:
            return result
        all_weights = weights.new_zeros(len(hidden), expert_count).scatter(1, chosen, weights)
        return torch.addmm(result, all_weights, down.bias.to(result.dtype))

    def _one_by_one(
        self, hidden: Tensor, chosen: Tensor, weights: Tensor, gate_up: _Projection, down: _Projection
    ) -> Tensor:
        """The plain twin. Each expert runs again for its gradient, so that its matrices are not kept."""

        def through(expert: Tensor, rows: Tensor) -> Tensor:
            return down.of_one(self._experts._apply_gate(gate_up.of_one(rows, expert)), expert)

        total = torch.zeros_like(hidden, dtype=torch.float32)
        for expert in chosen.unique()[:, None]:
            tokens, choices = torch.where(chosen == expert)
            rows = checkpoint(through, expert, hidden[tokens], use_reentrant=False, preserve_rng_state=False)
            total.index_add_(0, tokens, (rows * weights[tokens, choices, None]).float())
        return total

    def _projection(self, name: str, adapter_dtype: torch.dtype) -> _Projection:
        stack, wrapper = getattr(self._experts, name), self._wrappers.get(name)
        inputs_first, a, b = self._experts.is_transposed, None, None
        if isinstance(stack, QuantizedStack):
            matrices: Matrices = partial(_dequantized, stack, inputs_first)
        else:
            matrices = stack if inputs_first else stack.mT
        if wrapper and not wrapper.disable_adapters:
            # peft lays A out as (experts × rank, inputs), and B as (outputs, rank × experts).
            rank, padding = wrapper.r["default"], (0, 0, 0, -wrapper.r["default"] % ALIGNMENT)
            a = wrapper.lora_A["default"].weight.unflatten(0, (-1, rank))
            b = wrapper.lora_B["default"].weight.unflatten(1, (rank, -1)).permute(2, 1, 0)
            a = F.pad(a.to(adapter_dtype), padding).mT
            b = F.pad((b * wrapper.scaling["default"]).to(adapter_dtype), padding).contiguous()
        bias = getattr(self._experts, f"{name}_bias") if self._experts.has_bias else None
        return _Projection(matrices, a, b, bias)


def _dequantized(stack: QuantizedStack, inputs_first: bool, experts: Tensor | None) -> Tensor:
    matrices = stack.dequantized(experts)
    return matrices if inputs_first else matrices.mT


def expert_layers(model: nn.Module) -> list[ExpertLayer]:
    """Those that `ExpertLayer` can compute."""
    found = []
    for child in model.children():
        inner: Any = child
        while type(inner).__name__ == "ParamWrapper" and inner.parameter_name in STACKS:
            inner = inner.base_layer
        if is_groupable(inner):
            found.append(ExpertLayer(child))
        elif not hasattr(child, "base_layer"):  # another kind of adapter must run its own code
            found += expert_layers(child)
    return found


def group_experts(model: nn.Module) -> None:
    """Take over the experts that transformers and peft compute slowly, or not at all."""
    for layer in expert_layers(model):
        if not layer.is_stock:
            layer.use(TORCH_KERNELS)


@contextmanager
def adaptable_experts(model: nn.Module) -> Iterator[None]:
    """Inside, peft finds a parameter of the right shape, with no storage, in place of each 4-bit stack."""
    stacks = quantized_stacks(model)
    for module, name, stack in stacks:
        replace_stack(module, name, torch.zeros((), device=stack.device).expand(stack.shape))
    try:
        yield
    finally:
        for module, name, stack in stacks:
            replace_stack(module, name, stack)
    if stacks:
        group_experts(model)
