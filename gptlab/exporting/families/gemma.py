"""Gemma 2 and Gemma 3."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from torch import Tensor

from gptlab.exporting.families.family import (
    TANH_GELU,
    Family,
    NotCovered,
    attention_period,
    head_dim,
)

if TYPE_CHECKING:
    from gguf import GGUFWriter
    from transformers import PreTrainedConfig

_LAYERS_OF_27B = {"gemma2": 46, "gemma3_text": 62}


def _describe(writer: GGUFWriter, config: PreTrainedConfig) -> None:
    writer.add_sliding_window(config.sliding_window)
    writer.add_sliding_window_pattern(attention_period(config))
    if local := config.rope_parameters.get("sliding_attention"):
        writer.add_rope_freq_base_swa(local["rope_theta"])
    if config.final_logit_softcapping:
        writer.add_final_logit_softcapping(config.final_logit_softcapping)


def _describe_gemma2(writer: GGUFWriter, config: PreTrainedConfig) -> None:
    if not (config.tie_word_embeddings and config.attn_logit_softcapping and config.final_logit_softcapping):
        raise NotCovered("llama.cpp's Gemma 2 has tied embeddings and capped scores")
    _describe(writer, config)
    writer.add_attn_logit_softcapping(config.attn_logit_softcapping)


def _whole_gains(_: PreTrainedConfig, name: str, tensor: Tensor) -> Tensor:
    """transformers adds 1 to a norm's weights, and llama.cpp does not."""
    return tensor.float() + 1 if name.endswith("norm.weight") else tensor


def _scaled_queries(config: PreTrainedConfig, name: str, tensor: Tensor) -> Tensor:
    """llama.cpp takes no attention scale, so it is folded into the last layer that a query passes."""
    if (".q_proj." if config.model_type == "gemma2" else ".q_norm.") not in name:
        return tensor
    # llama.cpp recognises the 27B models by their depth, and assumes another scale for them.
    is_27b = config.num_hidden_layers == _LAYERS_OF_27B[config.model_type]
    assumed = config.hidden_size // config.num_attention_heads if is_27b else head_dim(config)
    return tensor.float() * (assumed / config.query_pre_attn_scalar) ** 0.5


GEMMA_3 = Family("gemma3", _describe, TANH_GELU, rows=_scaled_queries, values=_whole_gains, slides=True)
GEMMA_2 = replace(GEMMA_3, arch="gemma2", describe=_describe_gemma2)
