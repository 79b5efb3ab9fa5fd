"""The families that are written as GGUF: their names in llama.cpp, and where it differs from transformers.

Each `config` here is the config of a language model, without any image encoder.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gptlab.hf.base import most_positions

if TYPE_CHECKING:
    from gguf import GGUFWriter
    from transformers import PreTrainedConfig

_TANH_GELU = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")
_PLAIN_YARN = {"rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings"}
_USUAL_CONTEXT = 4096


class NotCovered(Exception):
    """Why gptlab cannot write this model as GGUF, as a clause. llama.cpp's converter may still be able to."""


@dataclass(frozen=True)
class Family:
    arch: str
    # Writes the GGUF keys that only this family has, or raises NotCovered.
    describe: Callable[[GGUFWriter, PreTrainedConfig], None] = lambda writer, config: None
    activations: tuple[str, ...] = ("silu",)
    scalings: tuple[str, ...] = ("default", "linear", "yarn")  # the RoPE scalings that llama.cpp has for it
    pairs_neighbours: bool = False  # llama.cpp's RoPE pairs adjacent channels, not the halves of a head
    norm_offset: float = 0.0  # transformers adds this to a norm's weights, and llama.cpp does not
    scaled_query: str | None = None  # the layer into which the attention scale is folded
    transposed: bool = False  # transformers holds its blocks' matrices as (in, out)
    slides: bool = False  # llama.cpp has its sliding window


def _gemma(writer: GGUFWriter, config: PreTrainedConfig) -> None:
    kinds = config.layer_types
    period = kinds.index("full_attention") + 1 if "full_attention" in kinds else len(kinds) + 1
    if any((kind == "full_attention") != (n % period == 0) for n, kind in enumerate(kinds, 1)):
        raise NotCovered("its sliding windows follow no regular pattern")
    writer.add_sliding_window(config.sliding_window)
    writer.add_sliding_window_pattern(period)
    if local := config.rope_parameters.get("sliding_attention"):
        writer.add_rope_freq_base_swa(local["rope_theta"])
    if config.final_logit_softcapping:
        writer.add_final_logit_softcapping(config.final_logit_softcapping)


def _gemma2(writer: GGUFWriter, config: PreTrainedConfig) -> None:
    if not (config.tie_word_embeddings and config.attn_logit_softcapping and config.final_logit_softcapping):
        raise NotCovered("llama.cpp's Gemma 2 has tied embeddings and capped scores")
    _gemma(writer, config)
    writer.add_attn_logit_softcapping(config.attn_logit_softcapping)


def _phi2(_: GGUFWriter, config: PreTrainedConfig) -> None:
    if config.qk_layernorm or config.tie_word_embeddings:
        raise NotCovered("llama.cpp's Phi-2 has neither norms on its queries nor tied embeddings")


def _smollm3(_: GGUFWriter, config: PreTrainedConfig) -> None:
    if any(bool(config.no_rope_layers[n]) == (n % 4 == 3) for n in range(config.num_hidden_layers)):
        raise NotCovered("llama.cpp's SmolLM3 leaves out the positions in every fourth layer")


_LLAMA = Family("llama", scalings=("default", "linear", "yarn", "llama3"), pairs_neighbours=True)
_GEMMA: dict[str, Any] = {"activations": _TANH_GELU, "norm_offset": 1.0, "slides": True}
FAMILIES = {  # by transformers' `model_type`
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "smollm3": Family("smollm3", _smollm3, pairs_neighbours=True),
    "qwen2": Family("qwen2"),
    "qwen3": Family("qwen3"),
    "gemma2": Family("gemma2", _gemma2, scaled_query="q_proj", **_GEMMA),
    "gemma3_text": Family("gemma3", _gemma, scaled_query="q_norm", **_GEMMA),
    "phi3": Family("phi3", lambda writer, _: writer.add_sliding_window(0), scalings=("default", "longrope")),
    "phi": Family("phi2", _phi2, _TANH_GELU),
    "gpt2": Family("gpt2", activations=_TANH_GELU, transposed=True),
}


def family_of(config: PreTrainedConfig) -> Family:
    if not (family := FAMILIES.get(config.model_type)):
        raise NotCovered(f"it is a {config.model_type} model")
    activation = _first(config, "hidden_activation", "hidden_act", "activation_function")
    if activation not in family.activations:
        raise NotCovered(f"its activation is {activation}")
    rope = _rope(config)
    scaling = rope.get("rope_type", "default")
    if scaling not in family.scalings or (scaling == "yarn" and rope.keys() - _PLAIN_YARN):
        raise NotCovered(f"its positions are scaled by {scaling}")
    return family


def describe(writer: GGUFWriter, config: PreTrainedConfig) -> dict[str, Tensor]:
    """Write the model's keys. Returns the tensors that llama.cpp needs beside the weights."""
    heads = config.num_attention_heads
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(_first(config, "intermediate_size", "n_inner") or 4 * config.hidden_size)
    writer.add_head_count(heads)
    writer.add_head_count_kv(_first(config, "num_key_value_heads") or heads)
    writer.add_key_length(_head_dim(config))
    writer.add_value_length(_head_dim(config))
    if hasattr(config, "rms_norm_eps"):
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    else:
        writer.add_layer_norm_eps(_first(config, "layer_norm_eps", "layer_norm_epsilon"))
    family_of(config).describe(writer, config)
    return _describe_positions(writer, config) if _rope(config) else {}


def _describe_positions(writer: GGUFWriter, config: PreTrainedConfig) -> dict[str, Tensor]:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope = _rope(config)
    scaling, channels = rope["rope_type"], int(_head_dim(config) * rope.get("partial_rotary_factor", 1))
    writer.add_rope_dimension_count(channels)
    writer.add_rope_freq_base(rope["rope_theta"])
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
    if family.transposed and name.startswith("h."):
        return tensor.t()
    if family.norm_offset and name.endswith("norm.weight"):
        tensor = tensor.float() + family.norm_offset
    return with_rows_converted(config, name, tensor)


def with_rows_converted(config: PreTrainedConfig, name: str, tensor: Tensor) -> Tensor:
    """The conversions that act on a layer's output rows, which LoRA's B matrix needs too."""
    family, head_dim = family_of(config), _head_dim(config)
    if family.pairs_neighbours and (".q_proj." in name or ".k_proj." in name):
        return tensor.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)
    if f".{family.scaled_query}." in name:
        # llama.cpp recognises the 27B models by their depth, and assumes another scale for them.
        is_27b = config.num_hidden_layers == {"gemma2": 46, "gemma3": 62}[family.arch]
        assumed = config.hidden_size // config.num_attention_heads if is_27b else head_dim
        return tensor.float() * (assumed / config.query_pre_attn_scalar) ** 0.5
    return tensor


def lost_window(config: PreTrainedConfig) -> int | None:
    """The size of a sliding window that llama.cpp will not apply. Shorter texts are unaffected."""
    kinds, window = getattr(config, "layer_types", None), getattr(config, "sliding_window", None)
    if not window or window >= config.max_position_embeddings or (kinds and "sliding_attention" not in kinds):
        return None
    return None if FAMILIES[config.model_type].slides else window


def context_for(config: PreTrainedConfig, seq_len: int) -> int:
    """The context length to serve the model with.

    llama.cpp differs from transformers past a lost sliding window, and at every position of a Phi that is
    given more than its unscaled context. The result stays within both limits, if `seq_len` does.
    """
    most = most_positions(config) or 2**31
    if _rope(config).get("rope_type") == "longrope" and seq_len <= _unscaled_context(config):
        most = _unscaled_context(config)
    if config.model_type in FAMILIES and seq_len <= (window := lost_window(config) or 0):
        most = min(most, window)
    return min(most, max(seq_len, _USUAL_CONTEXT))


def _rope(config: PreTrainedConfig) -> dict[str, Any]:
    rope = getattr(config, "rope_parameters", None) or {}
    return rope.get("full_attention", rope)


def _unscaled_context(config: PreTrainedConfig) -> int:
    name = "original_max_position_embeddings"
    return _rope(config).get(name) or _first(config, name, "max_position_embeddings")


def _head_dim(config: PreTrainedConfig) -> int:
    return _first(config, "head_dim") or config.hidden_size // config.num_attention_heads


def _first(config: PreTrainedConfig, *names: str) -> Any:
    """The first of these attributes that is set. Families have different names for one setting."""
    return next(filter(None, (getattr(config, name, None) for name in names)), None)
