"""LFM2 and its mixture of experts, in which most layers have a short convolution in place of attention."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from torch import Tensor

from gptlab.exporting.families.family import (
    Family,
    NotCovered,
    expert_names,
)

if TYPE_CHECKING:
    from gguf import GGUFWriter
    from transformers import PreTrainedConfig

_SIGMOID = 2  # llama.cpp's number for this function of a router's logits


def _describe(writer: GGUFWriter, config: PreTrainedConfig) -> None:
    if config.conv_bias:
        raise NotCovered("llama.cpp's LFM2 has no biases")
    writer.add_shortconv_l_cache(config.conv_L_cache)


def _describe_mixture(writer: GGUFWriter, config: PreTrainedConfig) -> None:
    if not (config.use_expert_bias and config.norm_topk_prob and config.routed_scaling_factor == 1):
        raise NotCovered("llama.cpp's LFM2 MoE has a bias for each expert, and weights that add up to 1")
    _describe(writer, config)
    writer.add_leading_dense_block_count(config.num_dense_layers)
    writer.add_uint32(f"{writer.arch}.expert_gating_func", _SIGMOID)


def _flat_kernels(_: PreTrainedConfig, name: str, tensor: Tensor) -> Tensor:
    return tensor.squeeze(1) if name.endswith(".conv.conv.weight") else tensor


LFM2 = Family(
    "lfm2",
    _describe,
    values=_flat_kernels,
    recurrent_kinds=("conv",),
    llama_cpp_from="b6318",
    ollama_from="0.11.5",
)
LFM2_MOE = replace(
    LFM2,
    arch="lfm2moe",
    describe=_describe_mixture,
    names={"feed_forward.expert_bias": ("exp_probs_b.bias",), **expert_names("feed_forward")},
    llama_cpp_from="b6730",
    ollama_from="0.12.6",
)
