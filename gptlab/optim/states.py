"""How the optimizer's moments are held between steps: on the device or the host, in 32 bits or 8."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gptlab.optim.rules import BUNDLE_ELEMENTS, QUANTIZATION_BLOCK, eight_bit_kernels

State = dict[str, Tensor]

LEAST_QUANTIZED = 4096  # gains and biases are too small to be worth it


@dataclass(frozen=True)
class MomentStore:
    offload: bool = False
    eight_bit: bool = False

    def new(self, parameter: Tensor, names: Sequence[str]) -> State:
        place: dict[str, Any] = {"device": parameter.device}
        if self.offload:
            place = {"device": "cpu", "pin_memory": parameter.is_cuda}
        if not self._quantizes(parameter):
            return {name: torch.zeros(parameter.shape, **place) for name in names}
        blocks = -(-parameter.numel() // QUANTIZATION_BLOCK)
        codes = {name: torch.zeros(parameter.shape, dtype=torch.uint8, **place) for name in names}
        return codes | {f"{name}_scale": torch.zeros(blocks, **place) for name in names}

    def bundles(self, parameters: list[Tensor]) -> Iterator[list[Tensor]]:
        """The parameters in lists that are updated together, so that few moments are loaded at a time."""
        bundle: list[Tensor] = []
        size = 0
        if self.offload:  # by shape, so that Muon still finds matrices to stack
            parameters = sorted(parameters, key=lambda parameter: parameter.shape)
        for parameter in parameters:
            if (self.offload or self.eight_bit) and bundle and size + parameter.numel() > BUNDLE_ELEMENTS:
                yield bundle
                bundle, size = [], 0
            bundle.append(parameter)
            size += parameter.numel()
        if bundle:
            yield bundle

    @contextmanager
    def opened(self, parameters: list[Tensor], states: list[State], name: str) -> Iterator[list[Tensor]]:
        """One moment of each parameter, in fp32 on its device. What is written to them is kept."""
        if not (self.offload or self.eight_bit):
            yield [state[name] for state in states]
            return
        moments = [
            self._load(parameter, state, name) for parameter, state in zip(parameters, states, strict=True)
        ]
        yield moments
        for moment, state in zip(moments, states, strict=True):
            self._keep(moment, state, name)

    def _quantizes(self, tensor: Tensor) -> bool:
        return self.eight_bit and tensor.numel() >= LEAST_QUANTIZED

    def _load(self, parameter: Tensor, state: State, name: str) -> Tensor:
        def fetched(key: str) -> Tensor:
            return state[key].to(parameter.device, non_blocking=parameter.is_cuda, copy=self.offload)

        if not self._quantizes(parameter):
            return fetched(name)
        moment = eight_bit_kernels().dequantize_blockwise(
            fetched(name), absmax=fetched(f"{name}_scale"), blocksize=QUANTIZATION_BLOCK
        )
        return moment.square_() if name == "exp_avg_sq" else moment

    def _keep(self, moment: Tensor, state: State, name: str) -> None:
        if self._quantizes(moment):
            # The second moment spans the square of the first's range. Stored as it is, its small values
            # would round to zero, and the steps that are divided by them would explode.
            root = moment.sqrt_() if name == "exp_avg_sq" else moment
            moment, scales = eight_bit_kernels().quantize_blockwise(root, blocksize=QUANTIZATION_BLOCK)
            state[f"{name}_scale"].copy_(scales.absmax, non_blocking=moment.is_cuda)
        state[name].copy_(moment.view_as(state[name]), non_blocking=moment.is_cuda)
