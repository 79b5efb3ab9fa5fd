"""A Llama or a Qwen3 of transformers as one GGUF file, for llama.cpp and Ollama."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gptlab.errors import UserError
from gptlab.exporting.gguf_vocabulary import write_vocabulary
from gptlab.extras import require

_Q8_BLOCK = 32


def check_family(config: Any) -> None:
    scaling = (getattr(config, "rope_parameters", None) or {}).get("rope_type", "default")
    if config.model_type not in ("llama", "qwen3"):
        raise UserError(
            f"format=gguf covers modern runs, Llama and Qwen3, and this is a {config.model_type} model. "
            "Use format=hf."
        )
    if scaling not in ("default", "llama3") or getattr(config, "use_sliding_window", False):
        raise UserError(
            "format=gguf does not cover this model's scaled positions or sliding window. Use format=hf."
        )


def write_gguf(path: Path, name: str, model: Any, tokenizer: Any, *, q8: bool) -> None:
    gguf, config = require("gguf", "format=gguf", extra="export"), model.config
    family = config.model_type
    writer = gguf.GGUFWriter(path, family)
    writer.add_name(name)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0 if q8 else gguf.LlamaFileType.MOSTLY_F16)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    write_vocabulary(writer, tokenizer, config.vocab_size)

    if config.rope_parameters["rope_type"] == "llama3":  # as what each plain frequency is divided by
        plain = config.rope_parameters["rope_theta"] ** -(
            torch.arange(0, config.head_dim, 2) / config.head_dim
        )
        writer.add_tensor("rope_freqs.weight", (plain / model.base_model.rotary_emb.inv_freq).float().numpy())
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], config.num_hidden_layers)
    for key, parameter in model.named_parameters():
        tensor = parameter.detach().float()
        if family == "llama" and (".q_proj." in key or ".k_proj." in key):
            tensor = _pairs_side_by_side(tensor, config.head_dim)
        stored, values = names.get_name(key, try_suffixes=(".weight", ".bias")), tensor.numpy()
        if values.ndim == 2 and q8 and values.shape[1] % _Q8_BLOCK == 0:
            kind = gguf.GGMLQuantizationType.Q8_0
            writer.add_tensor(stored, gguf.quantize(values, kind), raw_dtype=kind)
        else:
            writer.add_tensor(stored, values.astype(np.float16) if values.ndim == 2 else values)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def _pairs_side_by_side(tensor: Tensor, head_dim: int) -> Tensor:
    """llama.cpp's Llama rotates neighbouring channels, where transformers pairs the two halves of a head."""
    return tensor.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2).contiguous()
