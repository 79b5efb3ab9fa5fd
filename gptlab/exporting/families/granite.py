"""Granite: Llama with four scales. From Granite 4 on, it may have Mamba-2 layers, and no positions."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from torch import Tensor

from gptlab.exporting.families.family import (
    Family,
    NotCovered,
    expert_names,
)
from gptlab.exporting.families.llama import paired_neighbours

if TYPE_CHECKING:
    from gguf import GGUFWriter
    from transformers import PreTrainedConfig

_EXPERTS = {"block_sparse_moe.router.weight": ("ffn_gate_inp.weight",), **expert_names("block_sparse_moe")}
_SHARED_EXPERT = {
    "shared_mlp.input_linear.weight": ("ffn_gate_shexp.weight", "ffn_up_shexp.weight"),
    "shared_mlp.output_linear.weight": ("ffn_down_shexp.weight",),
}
_ONLY_MLP = {
    "shared_mlp.input_linear.weight": ("ffn_gate.weight", "ffn_up.weight"),
    "shared_mlp.output_linear.weight": ("ffn_down.weight",),
}


def _describe(writer: GGUFWriter, config: PreTrainedConfig) -> None:
    writer.add_attention_scale(config.attention_multiplier)
    writer.add_embedding_scale(config.embedding_multiplier)
    writer.add_residual_scale(config.residual_multiplier)
    writer.add_logit_scale(config.logits_scaling)
    # llama.cpp reads this key as whether Granite has RoPE at all.
    writer.add_rope_scaling_finetuned(getattr(config, "position_embedding_type", "rope") == "rope")


def _describe_hybrid(writer: GGUFWriter, config: PreTrainedConfig) -> None:
    if config.mamba_expand != 2 or config.mamba_proj_bias:
        raise NotCovered("llama.cpp's Mamba layers are twice as wide as the model, and have no biases")
    _describe(writer, config)
    writer.add_ssm_conv_kernel(config.mamba_d_conv)
    writer.add_ssm_state_size(config.mamba_d_state)
    writer.add_ssm_group_count(config.mamba_n_groups)
    writer.add_ssm_time_step_rank(config.mamba_n_heads)
    writer.add_ssm_inner_size(config.mamba_expand * config.hidden_size)


def _mamba_values(config: PreTrainedConfig, name: str, tensor: Tensor) -> Tensor:
    match name.partition(".mamba.")[2]:
        case "A_log":
            return -tensor.float().exp()[:, None]
        case "D":
            return tensor[:, None]
        case "conv1d.weight":
            return tensor.squeeze(1)
        case "norm.weight":
            return tensor.unflatten(0, (config.mamba_n_groups, -1))
    return tensor


GRANITE = Family("granite", _describe, rows=paired_neighbours)
GRANITE_MOE = replace(GRANITE, arch="granitemoe", names=_EXPERTS)


def granite_4(config: PreTrainedConfig) -> Family:
    """transformers has one class for the models that llama.cpp tells apart by their layers."""
    if config.num_local_experts:
        family = replace(
            GRANITE_MOE, names=_EXPERTS | _SHARED_EXPERT, llama_cpp_from="b6318", ollama_from="0.11.5"
        )
    else:
        family = replace(GRANITE, names=_ONLY_MLP)
    if "linear_attention" not in config.layer_types:
        return family
    return replace(
        family,
        arch="granitehybrid",
        describe=_describe_hybrid,
        names={"mamba.dt_bias": ("ssm_dt.bias",), **family.names},
        values=_mamba_values,
        recurrent_kinds=("linear_attention",),
        llama_cpp_from="b6318",
        ollama_from="0.11.5",
    )
