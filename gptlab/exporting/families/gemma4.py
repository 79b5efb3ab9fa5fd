"""Gemma 4: with embeddings for each layer and shared keys and values, or dense, or with experts."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gptlab.exporting.families.family import (
    TANH_GELU,
    Family,
    NotCovered,
    layer_configs,
)

if TYPE_CHECKING:
    from gguf import GGUFWriter
    from transformers import PreTrainedConfig


def _describe(writer: GGUFWriter, config: PreTrainedConfig) -> None:
    slides = [kind == "sliding_attention" for kind in config.layer_types]
    local_rope = config.rope_parameters["sliding_attention"]
    if not any(slides) or local_rope["rope_type"] != "default":
        raise NotCovered("llama.cpp's Gemma 4 has sliding windows, in which positions are not scaled")
    shared_layers = config.num_kv_shared_layers
    if shared_layers and slides[:-shared_layers][-2:] != [True, False]:
        raise NotCovered(
            "llama.cpp's Gemma 4 shares the keys of a sliding layer and of the full one after it"
        )
    layer_input_width = getattr(config, "hidden_size_per_layer_input", 0)
    if layer_input_width and config.vocab_size_per_layer_input != config.vocab_size:
        raise NotCovered("its layers' embeddings have another vocabulary than the model")
    local_head_dim = layer_configs(config)[slides.index(True)].head_dim
    writer.add_sliding_window(config.sliding_window)
    writer.add_sliding_window_pattern(slides)
    writer.add_key_length_swa(local_head_dim)
    writer.add_value_length_swa(local_head_dim)
    writer.add_rope_dimension_count_swa(local_head_dim)
    writer.add_rope_freq_base_swa(local_rope["rope_theta"])
    writer.add_shared_kv_layers(shared_layers)
    writer.add_embedding_length_per_layer_input(layer_input_width or 0)
    writer.add_final_logit_softcapping(config.final_logit_softcapping or 0.0)  # llama.cpp's default is 30


GEMMA_4 = Family(
    "gemma4",
    _describe,
    TANH_GELU,
    scalings=("proportional",),
    names={
        "layer_scalar": ("layer_output_scale.weight",),
        "router.scale": ("ffn_gate_inp.scale",),
        "router.per_expert_scale": ("ffn_down_exps.scale",),
        "experts.gate_up_proj": ("ffn_gate_up_exps.weight",),
        "experts.down_proj": ("ffn_down_exps.weight",),
    },
    slides=True,
    takes_no_adapter=("per_layer_model_projection",),
    llama_cpp_from="b8771",
    ollama_from="0.21.0",
)
