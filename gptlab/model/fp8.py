"""The blocks' matrix products in 8-bit floats, through torchao. Weights and gradients keep their types."""

import logging
from typing import Any

import torch
from torch import nn

from gptlab.errors import one_line
from gptlab.extras import require
from gptlab.model.gpt import GPT

log = logging.getLogger(__name__)

TILE = 16  # the kernels take only multiples of it, in every dimension


def fp8_library() -> Any:
    return require("torchao.float8", "gpu.precision=fp8", extra="fp8")


def use_fp8(model: GPT, device: str) -> None:
    """Off CUDA it is emulated, which tests the arithmetic."""
    library = fp8_library()
    config = library.Float8LinearConfig(emulate=device != "cuda")
    try:
        with torch.random.fork_rng(devices=[]), torch.autocast(device, torch.bfloat16):
            trial = library.convert_to_float8_training(nn.Linear(TILE, TILE), config=config).to(device)
            trial(torch.ones(TILE, TILE, device=device)).sum().backward()
    except RuntimeError as error:
        log.warning("fp8 does not work on this device, so the run goes on in bf16: %s", one_line(error))
        return
    library.convert_to_float8_training(model.blocks, config=config)
    # Samples and the last window of a validation have any number of tokens, so only training uses fp8.
    for layer in model.blocks.modules():
        if isinstance(layer, nn.Linear):
            layer.forward = _while_training(layer)  # type: ignore[method-assign]


def _while_training(layer: nn.Linear) -> Any:
    in_fp8 = layer.forward
    return lambda x: in_fp8(x) if torch.is_grad_enabled() else nn.Linear.forward(layer, x)
