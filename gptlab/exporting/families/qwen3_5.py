"""Qwen 3.5 and its mixture of experts, in which most layers have linear attention."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from gptlab.exporting.families.family import (
    Family,
    NotCovered,
    attention_period,
    expert_names,
    head_dim,
)

if TYPE_CHECKING:
    from gguf import GGUFWriter
    from transformers import PreTrainedConfig


def _describe(writer: GGUFWriter, config: PreTrainedConfig) -> None:
    if config.linear_key_head_dim != config.linear_value_head_dim:
        raise NotCovered("llama.cpp's linear attention has keys and values of one width")
    writer.add_full_attention_interval(attention_period(config))
    writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
    writer.add_ssm_state_size(config.linear_key_head_dim)
    writer.add_ssm_group_count(config.linear_num_key_heads)
    writer.add_ssm_time_step_rank(config.linear_num_value_heads)
    writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)
    # RoPE's frequencies take turns among an image's three axes. In text, each axis is the token's position.
    frequencies = int(head_dim(config) * config.rope_parameters.get("partial_rotary_factor", 1)) // 2
    writer.add_rope_dimension_sections([*(len(range(axis, frequencies, 3)) for axis in range(3)), 0])


def _value_heads_in_turn(config: PreTrainedConfig, rows: Tensor) -> Tensor:
    """transformers keeps the value heads of one key head together. llama.cpp cycles through the key heads."""
    key_heads = config.linear_num_key_heads
    by_key_head = rows.unflatten(0, (key_heads, config.linear_num_value_heads // key_heads, -1))
    return by_key_head.transpose(0, 1).flatten(0, 2)


def _rows(config: PreTrainedConfig, name: str, tensor: Tensor) -> Tensor:
    part = name.partition(".linear_attn.")[2].removesuffix(".weight")
    if part in ("in_proj_qkv", "conv1d"):
        first_value = 2 * config.linear_num_key_heads * config.linear_key_head_dim
        return torch.cat([tensor[:first_value], _value_heads_in_turn(config, tensor[first_value:])])
    if part in ("in_proj_z", "in_proj_a", "in_proj_b", "A_log", "dt_bias"):
        return _value_heads_in_turn(config, tensor)
    return tensor


def _columns(config: PreTrainedConfig, name: str, tensor: Tensor) -> Tensor:
    return _value_heads_in_turn(config, tensor.T).T if ".linear_attn.out_proj." in name else tensor


def _values(_: PreTrainedConfig, name: str, tensor: Tensor) -> Tensor:
    if name.endswith(".A_log"):
        return -tensor.float().exp()
    if name.endswith(".conv1d.weight"):
        return tensor.squeeze(1)
    if name.endswith("norm.weight") and ".linear_attn." not in name:  # transformers adds 1 to these
        return tensor.float() + 1
    return tensor


QWEN_3_5 = Family(
    "qwen35",
    _describe,
    names={"linear_attn.dt_bias": ("ssm_dt.bias",), **expert_names("mlp")},
    rows=_rows,
    columns=_columns,
    values=_values,
    llama_cpp_from="b7992",
    ollama_from="0.17.5",
)
QWEN_3_5_MOE = replace(QWEN_3_5, arch="qwen35moe")
