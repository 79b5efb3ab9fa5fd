"""Grouped products: rows that are sorted by their expert, each times the matrix of that expert.

No shape depends on where the router sends the tokens, so the host need not read that, and a CUDA graph can
replay the products.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

ALIGNMENT = 8  # PyTorch's kernel takes only widths that are a multiple of 16 bytes

# (experts, inputs, outputs), or a function that makes the matrices of the given experts, or else of all.
Matrices = Tensor | Callable[[Tensor | None], Tensor]


class GroupedKernels(NamedTuple):
    """The last argument of each says where each expert's rows end."""

    product: Callable[[Tensor, Tensor, Tensor], Tensor]  # (rows, in), (experts, in, out) -> (rows, out)
    outer_product: Callable[[Tensor, Tensor, Tensor], Tensor]  # (rows, in), (rows, out) -> (experts, in, out)


TORCH_KERNELS = GroupedKernels(
    product=lambda rows, matrices, ends: F.grouped_mm(rows, matrices, offs=ends),
    outer_product=lambda left, right, ends: F.grouped_mm(left.T, right, offs=ends),
)


def torch_waits_for_the_host(device: torch.device, dtype: torch.dtype) -> bool:
    """PyTorch has a real kernel only for bf16 on an H100 or a B200. On other cards it loops on the host."""
    if device.type != "cuda":
        return False
    return dtype != torch.bfloat16 or torch.cuda.get_device_capability(device)[0] not in (9, 10)


class Groups:
    """A row for each choice of an expert by a token, sorted by the expert."""

    def __init__(self, chosen: Tensor, expert_count: int, kernels: GroupedKernels) -> None:
        """`chosen` is (tokens, choices), the numbers of each token's experts."""
        self.experts, self._order = chosen.flatten().sort(stable=True)  # the expert of each row
        self._tokens = self._order // chosen.size(1)  # the token of each row
        numbers = torch.arange(len(self._order), device=chosen.device)
        self._rows = torch.empty_like(numbers).scatter_(0, self._order, numbers).view_as(chosen)
        all_experts = torch.arange(expert_count, device=chosen.device)
        self._ends = torch.searchsorted(self.experts, all_experts, right=True, out_int32=True)
        self._kernels = kernels

    def spread(self, hidden: Tensor) -> Tensor:
        """From (tokens, width) to (rows, width)."""
        return _Spread.apply(hidden, self._tokens, self._rows)

    def collect(self, rows: Tensor) -> Tensor:
        """From (rows, width) to (tokens, width): the sum of each token's rows."""
        return _Collect.apply(rows, self._tokens, self._rows)

    def by_row(self, values: Tensor) -> Tensor:
        """From (tokens, choices) to (rows, 1)."""
        return values.flatten().index_select(0, self._order)[:, None]

    def product(self, rows: Tensor, matrices: Matrices) -> Tensor:
        is_decoding = not torch.is_grad_enabled() and len(rows) <= len(self._ends)
        waits = self._kernels is TORCH_KERNELS and torch_waits_for_the_host(rows.device, rows.dtype)
        if is_decoding and (callable(matrices) or waits):  # a matrix for each row is then less than all
            return torch.bmm(rows[:, None], matrices_of(matrices, self.experts).to(rows.dtype))[:, 0]
        return _Product.apply(rows, matrices, self._ends, self._kernels)


def matrices_of(matrices: Matrices, experts: Tensor | None = None) -> Tensor:
    if not isinstance(matrices, Tensor):
        return matrices(experts)
    if experts is None:
        return matrices
    if matrices.mT.is_contiguous():  # copied as they lie, since a transposing copy is slow
        return matrices.mT.index_select(0, experts).mT
    return matrices.index_select(0, experts)


class _Product(torch.autograd.Function):
    """Matrices that are dequantized or cast for the product are not kept, but made again for the gradient."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, matrices: Matrices, ends: Tensor, kernels: GroupedKernels) -> Tensor:
        is_tensor = isinstance(matrices, Tensor)
        ctx.save_for_backward(
            rows if ctx.needs_input_grad[1] else None, matrices if is_tensor else None, ends
        )
        ctx.make_matrices, ctx.kernels = None if is_tensor else matrices, kernels
        return kernels.product(rows, matrices_of(matrices).to(rows.dtype), ends)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, saved_matrices, ends = ctx.saved_tensors
        gradient, rows_gradient, matrices_gradient = gradient.contiguous(), None, None
        if ctx.needs_input_grad[0]:
            matrices = matrices_of(ctx.make_matrices or saved_matrices).to(gradient.dtype)
            rows_gradient = ctx.kernels.product(gradient, matrices.mT, ends)
        if ctx.needs_input_grad[1]:
            matrices_gradient = ctx.kernels.outer_product(rows, gradient, ends)
        return rows_gradient, matrices_gradient, None, None


def _summed(rows: Tensor, rows_of_tokens: Tensor) -> Tensor:
    """By gathering, since `index_add` would add in 16 bits and in no fixed order."""
    return rows.index_select(0, rows_of_tokens.flatten()).unflatten(0, rows_of_tokens.shape).sum(1)


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, tokens_of_rows: Tensor, rows_of_tokens: Tensor) -> Tensor:
        ctx.save_for_backward(rows_of_tokens)
        return hidden.index_select(0, tokens_of_rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _summed(gradient, *ctx.saved_tensors), None, None


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, tokens_of_rows: Tensor, rows_of_tokens: Tensor) -> Tensor:
        ctx.save_for_backward(tokens_of_rows)
        return _summed(rows, rows_of_tokens)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient.index_select(0, *ctx.saved_tensors), None, None
