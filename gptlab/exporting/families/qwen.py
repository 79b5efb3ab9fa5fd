"""Qwen 2.5, Qwen 3 and its mixture of experts."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gptlab.exporting.families.family import (
    Family,
    NotCovered,
    expert_names,
)

if TYPE_CHECKING:
    from gguf import GGUFWriter
    from transformers import PreTrainedConfig


def _describe_mixture(_: GGUFWriter, config: PreTrainedConfig) -> None:
    if config.mlp_only_layers or config.decoder_sparse_step != 1 or not config.norm_topk_prob:
        raise NotCovered("llama.cpp's Qwen 3 MoE has experts in every layer, whose weights add up to 1")


QWEN_2 = Family("qwen2")
QWEN_3 = Family("qwen3")
QWEN_3_MOE = Family(
    "qwen3moe", _describe_mixture, names=expert_names("mlp"), llama_cpp_from="b5233", ollama_from="0.6.6"
)
