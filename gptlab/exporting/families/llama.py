"""Llama, Mistral and SmolLM3."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor

from gptlab.exporting.families.family import (
    Family,
    NotCovered,
    head_dim,
)

if TYPE_CHECKING:
    from gguf import GGUFWriter
    from transformers import PreTrainedConfig


def paired_neighbours(config: PreTrainedConfig, name: str, tensor: Tensor) -> Tensor:
    """llama.cpp's RoPE for these families pairs adjacent channels, and not the halves of a head."""
    if ".q_proj." in name or ".k_proj." in name:
        return tensor.unflatten(0, (-1, 2, head_dim(config) // 2)).transpose(1, 2).flatten(0, 2)
    return tensor


def _describe_smollm3(_: GGUFWriter, config: PreTrainedConfig) -> None:
    if any(bool(config.no_rope_layers[n]) == (n % 4 == 3) for n in range(config.num_hidden_layers)):
        raise NotCovered("llama.cpp's SmolLM3 leaves out the positions in every fourth layer")


LLAMA = Family("llama", scalings=("default", "linear", "yarn", "llama3"), rows=paired_neighbours)
SMOLLM3 = Family("smollm3", _describe_smollm3, rows=paired_neighbours)
