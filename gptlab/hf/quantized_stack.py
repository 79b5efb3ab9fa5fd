"""The stacked matrices of a layer's experts, held in 4 bits (NF4)."""

import torch
from torch import Tensor, nn

from gptlab.model.shape import NF4_BLOCK


class QuantizedStack(nn.Module):
    """It takes the place of the parameter (experts, rows, columns), under the same name.

    A block's scale is its largest weight, in the weights' own type. Quantizing the scales too, as in the
    other matrices, would save 3% and tie each expert's rounding to that of the others.
    """

    def __init__(self, stack: Tensor) -> None:
        from bitsandbytes.functional import quantize_4bit

        super().__init__()
        self.shape, size = stack.shape, stack[0].numel()
        codes = stack.new_empty(len(stack), size // 2, dtype=torch.uint8)
        scales = stack.new_empty(len(stack), size // NF4_BLOCK)
        for number, matrix in enumerate(stack.detach()):  # one by one, since a CPU works on copies in fp32
            packed, state = quantize_4bit(matrix.contiguous(), blocksize=NF4_BLOCK, quant_type="nf4")
            codes[number], scales[number] = packed.flatten(), state.absmax
        self.codes = nn.Parameter(codes, requires_grad=False)
        self.scales = nn.Parameter(scales, requires_grad=False)

    @property
    def dtype(self) -> torch.dtype:
        return self.scales.dtype

    @property
    def device(self) -> torch.device:
        return self.scales.device

    def dequantized(self, experts: Tensor | None = None, dtype: torch.dtype | None = None) -> Tensor:
        """The matrices of those experts, or of all."""
        from bitsandbytes.functional import QuantState, dequantize_4bit

        codes, scales = self.codes.data, self.scales.data
        if experts is not None:
            codes, scales = codes.index_select(0, experts), scales.index_select(0, experts)
        state = QuantState(
            absmax=scales.flatten().float(),
            shape=torch.Size([scales.numel(), NF4_BLOCK]),
            blocksize=NF4_BLOCK,
            quant_type="nf4",
            dtype=dtype or self.dtype,
        )
        return dequantize_4bit(codes.view(-1, 1), state).view(-1, *self.shape[1:])


def quantized_stacks(model: nn.Module) -> list[tuple[nn.Module, str, QuantizedStack]]:
    """Each with the module that has it, and its name there."""
    return [
        (module, name, child)
        for module in model.modules()
        for name, child in module.named_children()
        if isinstance(child, QuantizedStack)
    ]


def replace_stack(module: nn.Module, name: str, stack: Tensor | QuantizedStack) -> None:
    delattr(module, name)
    setattr(module, name, nn.Parameter(stack, requires_grad=False) if isinstance(stack, Tensor) else stack)
