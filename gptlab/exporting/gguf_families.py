"""The families that are written as GGUF: their names in llama.cpp, and where it differs from transformers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gptlab.hf.base import most_positions

_TANH_GELU = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")
_PLAIN_YARN = {"rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings"}
_USUAL_CONTEXT = 4096


class NotCovered(Exception):
    """Why gptlab cannot write this model as GGUF, as a clause. llama.cpp's converter may still be able to."""


@dataclass(frozen=True)
class Family:
    arch: str
    describe: Callable[[Any, Any], None] = lambda writer, config: None  # its keys beyond the common ones
    activations: tuple[str, ...] = ("silu",)
    scalings: tuple[str, ...] = ("default", "linear", "yarn")  # of its rotary positions
    pairs_neighbours: bool = False  # rotates neighbouring channels, not the two halves of a head
    norm_offset: float = 0.0  # that transformers adds to a norm's gains
    scaled_query: str | None = None  # the layer that takes up a scale of the scores which llama.cpp lacks
    transposed: bool = False  # transformers holds its blocks' matrices as (in, out)
    slides: bool = False  # llama.cpp has its sliding window


def _gemma(writer: Any, config: Any) -> None:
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


def _gemma2(writer: Any, config: Any) -> None:
    if not (config.tie_word_embeddings and config.attn_logit_softcapping and config.final_logit_softcapping):
        raise NotCovered("llama.cpp's Gemma 2 has tied embeddings and capped scores")
    _gemma(writer, config)
    writer.add_attn_logit_softcapping(config.attn_logit_softcapping)


def _phi2(_: Any, config: Any) -> None:
    if config.qk_layernorm or config.tie_word_embeddings:
        raise NotCovered("llama.cpp's Phi-2 has neither norms on its queries nor tied embeddings")


def _smollm3(_: Any, config: Any) -> None:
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


def family_of(config: Any) -> Family:
    """This and the functions below take the config of a language model, without any encoder of images."""
    if not (family := FAMILIES.get(config.model_type)):
        raise NotCovered(f"it is a {config.model_type} model")
    activation = _first(config, "hidden_activation", "hidden_act", "activation_function")
    if activation not in family.activations:
        raise NotCovered(f"its activation is {activation}")
    scaling = (rope := _rope(config)).get("rope_type", "default")
    if scaling not in family.scalings or (scaling == "yarn" and rope.keys() - _PLAIN_YARN):
        raise NotCovered(f"its positions are scaled by {scaling}")
    return family


def describe(writer: Any, config: Any) -> dict[str, Tensor]:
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


def _describe_positions(writer: Any, config: Any) -> dict[str, Tensor]:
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
    if scaling == "llama3":  # as what each plain frequency is divided by
        plain = rope["rope_theta"] ** -(torch.arange(0, channels, 2) / channels)
        return {"rope_freqs.weight": plain / ROPE_INIT_FUNCTIONS[scaling](config)[0]}
    if scaling == "longrope":
        writer.add_rope_scaling_attn_factors(ROPE_INIT_FUNCTIONS[scaling](config)[1])
        return {
            f"rope_factors_{span}.weight": torch.tensor(rope[f"{span}_factor"]) for span in ("long", "short")
        }
    return {}


def converted(config: Any, name: str, tensor: Tensor) -> Tensor:
    """A weight as llama.cpp takes it. The name is transformers', as in `layers.0.mlp.up_proj.weight`."""
    family = family_of(config)
    if family.transposed and name.startswith("h."):
        return tensor.t()
    if family.norm_offset and name.endswith("norm.weight"):
        tensor = tensor.float() + family.norm_offset
    return with_rows_converted(config, name, tensor)


def with_rows_converted(config: Any, name: str, tensor: Tensor) -> Tensor:
    """The part of that which acts on a layer's outputs, and so on an adapter's second matrix too."""
    family, head_dim = family_of(config), _head_dim(config)
    if family.pairs_neighbours and (".q_proj." in name or ".k_proj." in name):
        return tensor.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)
    if f".{family.scaled_query}." in name:
        # llama.cpp knows the 27B models, whose scale is another, by their depth.
        is_27b = config.num_hidden_layers == {"gemma2": 46, "gemma3": 62}[family.arch]
        assumed = config.hidden_size // config.num_attention_heads if is_27b else head_dim
        return tensor.float() * (assumed / config.query_pre_attn_scalar) ** 0.5
    return tensor


def lost_window(config: Any) -> int | None:
    """A sliding window that llama.cpp will not apply. Within it, the model is the same."""
    kinds, window = getattr(config, "layer_types", None), getattr(config, "sliding_window", None)
    slides = (
        window and (not kinds or "sliding_attention" in kinds) and window < config.max_position_embeddings
    )
    return window if slides and not FAMILIES[config.model_type].slides else None


def context_for(config: Any, seq_len: int) -> int:
    """To serve it with. It stays within what llama.cpp computes as transformers does, if the examples did.

    Given more than its unscaled context, llama.cpp stretches every position of a Phi.
    """
    most = most_positions(config) or 2**31
    if _rope(config).get("rope_type") == "longrope" and seq_len <= _unscaled_context(config):
        most = _unscaled_context(config)
    if config.model_type in FAMILIES and seq_len <= (window := lost_window(config) or 0):
        most = min(most, window)
    return min(most, max(seq_len, _USUAL_CONTEXT))


def _rope(config: Any) -> dict[str, Any]:
    rope = getattr(config, "rope_parameters", None) or {}
    return rope.get("full_attention", rope)


def _unscaled_context(config: Any) -> int:
    name = "original_max_position_embeddings"
    return _rope(config).get(name) or _first(config, name, "max_position_embeddings")


def _head_dim(config: Any) -> int:
    return _first(config, "head_dim") or config.hidden_size // config.num_attention_heads


def _first(config: Any, *names: str) -> Any:
    return next(filter(None, (getattr(config, name, None) for name in names)), None)
