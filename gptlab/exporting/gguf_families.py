"""The families that are written as GGUF, and the keys and conversions that they have in common.

Each `config` here is the config of a language model, without any image encoder.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gptlab.exporting.families import gemma, gemma4, gpt2, granite, lfm2, llama, phi, qwen, qwen3_5
from gptlab.exporting.families.family import Family, NotCovered, head_dim, layer_configs, setting
from gptlab.hf.base import most_positions

if TYPE_CHECKING:
    from gguf import GGUFWriter
    from transformers import PreTrainedConfig

_PLAIN_YARN = {"rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings"}
_USUAL_CONTEXT = 4096
_STANDS_STILL = 1e30  # as the divisor of a frequency of RoPE

# By transformers' `model_type`: the family, or a function that chooses one.
FAMILIES: dict[str, Family | Callable[[PreTrainedConfig], Family]] = {
    "llama": llama.LLAMA,
    "mistral": llama.LLAMA,
    "smollm3": llama.SMOLLM3,
    "qwen2": qwen.QWEN_2,
    "qwen3": qwen.QWEN_3,
    "qwen3_moe": qwen.QWEN_3_MOE,
    "qwen3_5_text": qwen3_5.QWEN_3_5,
    "qwen3_5_moe_text": qwen3_5.QWEN_3_5_MOE,
    "gemma2": gemma.GEMMA_2,
    "gemma3_text": gemma.GEMMA_3,
    "gemma4_text": gemma4.GEMMA_4,
    "gemma4_unified_text": gemma4.GEMMA_4,
    "lfm2": lfm2.LFM2,
    "lfm2_moe": lfm2.LFM2_MOE,
    "granite": granite.GRANITE,
    "granitemoe": granite.GRANITE_MOE,
    "granitemoehybrid": granite.granite_4,
    "phi3": phi.PHI_3,
    "phi": phi.PHI_2,
    "gpt2": gpt2.GPT_2,
}


def listed_family(config: PreTrainedConfig) -> Family | None:
    """The family of this type of model, even if its settings are ones that llama.cpp lacks."""
    listed = FAMILIES.get(config.model_type)
    return listed(config) if callable(listed) else listed


def family_of(config: PreTrainedConfig) -> Family:
    if not (family := listed_family(config)):
        raise NotCovered(f"it is a {config.model_type} model")
    activation = setting(config, "hidden_activation", "hidden_act", "activation_function") or "silu"
    if activation not in family.activations:
        raise NotCovered(f"its activation is {activation}")
    rope = _rope(config)
    scaling = rope.get("rope_type", "default")
    if scaling not in family.scalings or (scaling == "yarn" and rope.keys() - _PLAIN_YARN):
        raise NotCovered(f"its positions are scaled by {scaling}")
    return family


def describe(
    writer: GGUFWriter, config: PreTrainedConfig, shapes: Mapping[str, Sequence[int]]
) -> dict[str, Tensor]:
    """Write the model's keys, given its weights' shapes by llama.cpp's names.

    Returns the tensors that llama.cpp needs beside the weights.
    """
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(_one_or_each(_key_heads(config)))
    writer.add_key_length(head_dim(config))
    writer.add_value_length(head_dim(config))
    if rms_eps := setting(config, "rms_norm_eps", "norm_eps"):
        writer.add_layer_norm_rms_eps(rms_eps)
    else:
        writer.add_layer_norm_eps(setting(config, "layer_norm_eps", "layer_norm_epsilon"))
    _describe_mlps(writer, config, shapes)
    family_of(config).describe(writer, config)
    return _describe_positions(writer, config) if _rope(config) else {}


def _key_heads(config: PreTrainedConfig) -> list[int]:
    counts = [setting(layer, "num_key_value_heads", "num_attention_heads") for layer in layer_configs(config)]
    if not (recurrent := family_of(config).recurrent_kinds):
        return counts
    return [0 if kind in recurrent else count for kind, count in zip(config.layer_types, counts, strict=True)]


def _one_or_each(by_layer: list[int]) -> int | list[int]:
    return by_layer[0] if len(set(by_layer)) == 1 else by_layer


def _describe_mlps(writer: GGUFWriter, config: PreTrainedConfig, shapes: Mapping[str, Sequence[int]]) -> None:
    """Some families derive an MLP's width, so it is read from what the MLP's last matrix takes in."""
    dense, experts, shared = (
        [shape for name, shape in shapes.items() if name.endswith(f".{matrix}.weight")]
        for matrix in ("ffn_down", "ffn_down_exps", "ffn_down_shexp")
    )
    writer.add_feed_forward_length(_one_or_each([shape[-1] for shape in dense or experts]))
    if experts:
        count, _, width = experts[0]
        writer.add_expert_count(count)
        writer.add_expert_used_count(setting(config, "num_experts_per_tok", "top_k_experts"))
        writer.add_expert_feed_forward_length(width)
    if shared:
        writer.add_expert_shared_feed_forward_length(shared[0][-1])


def _describe_positions(writer: GGUFWriter, config: PreTrainedConfig) -> dict[str, Tensor]:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope = _rope(config)
    scaling, channels = rope["rope_type"], int(head_dim(config) * rope.get("partial_rotary_factor", 1))
    writer.add_rope_freq_base(rope["rope_theta"])
    if scaling == "proportional":  # the frequencies are those of a whole head, and only the first ones turn
        writer.add_rope_dimension_count(head_dim(config))
        turns = torch.arange(head_dim(config) // 2) < channels // 2
        return {"rope_freqs.weight": torch.where(turns, float(rope.get("factor", 1)), _STANDS_STILL)}
    writer.add_rope_dimension_count(channels)
    if scaling in ("yarn", "longrope") or config.model_type == "phi3":
        writer.add_rope_scaling_orig_ctx_len(_unscaled_context(config))
    if scaling in ("linear", "yarn"):
        writer.add_string(f"{writer.arch}.rope.scaling.type", scaling)
        writer.add_rope_scaling_factor(rope["factor"])
    if scaling == "llama3":  # llama.cpp takes the divisor of each unscaled frequency
        plain = rope["rope_theta"] ** -(torch.arange(0, channels, 2) / channels)
        return {"rope_freqs.weight": plain / ROPE_INIT_FUNCTIONS[scaling](config)[0]}
    if scaling == "longrope":
        writer.add_rope_scaling_attn_factors(ROPE_INIT_FUNCTIONS[scaling](config)[1])
        return {
            f"rope_factors_{span}.weight": torch.tensor(rope[f"{span}_factor"]) for span in ("long", "short")
        }
    return {}


def converted(config: PreTrainedConfig, name: str, tensor: Tensor) -> Tensor:
    """A weight as llama.cpp takes it. The name is transformers', as in `layers.0.mlp.up_proj.weight`."""
    family = family_of(config)
    for conversion in (family.values, family.rows, family.columns):
        tensor = conversion(config, name, tensor)
    return tensor


def lost_window(config: PreTrainedConfig) -> int | None:
    """The size of a sliding window that llama.cpp will not apply. Shorter texts are unaffected."""
    if not (family := listed_family(config)) or family.slides:
        return None
    kinds, window = getattr(config, "layer_types", None), getattr(config, "sliding_window", None)
    if not window or window >= config.max_position_embeddings or (kinds and "sliding_attention" not in kinds):
        return None
    return window


def context_for(config: PreTrainedConfig, seq_len: int) -> int:
    """The context length to serve the model with.

    llama.cpp differs from transformers past a lost sliding window, and at every position of a Phi that is
    given more than its unscaled context. The result stays within both limits, if `seq_len` does.
    """
    most = most_positions(config) or 2**31
    if _rope(config).get("rope_type") == "longrope" and seq_len <= _unscaled_context(config):
        most = _unscaled_context(config)
    if seq_len <= (window := lost_window(config) or 0):
        most = min(most, window)
    return min(most, max(seq_len, _USUAL_CONTEXT))


def _rope(config: PreTrainedConfig) -> dict[str, Any]:
    rope = getattr(config, "rope_parameters", None) or {}
    return rope.get("full_attention", rope)


def _unscaled_context(config: PreTrainedConfig) -> int:
    name = "original_max_position_embeddings"
    return _rope(config).get(name) or setting(config, name, "max_position_embeddings")
