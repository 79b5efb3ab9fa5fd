"""A Llama or a Qwen3 of transformers as one GGUF file, for llama.cpp and Ollama."""

import json
import re
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gptlab.errors import UserError
from gptlab.extras import require
from gptlab.hf.native import byte_symbols

_Q8_BLOCK = 32
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = 1, 2, 3, 4, 5, 6  # llama.cpp's kinds of token
_NO_MERGE = "<none> <none>"  # llama.cpp insists on one


class _Checked(np.ndarray):
    """numpy's own `tofile` loses the error of its last write, so a full disk would cut the file short."""

    def tofile(self, file: Any, *_: Any, **__: Any) -> None:
        file.write(np.ascontiguousarray(self).data)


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
    _write_vocabulary(writer, tokenizer, config.vocab_size)

    if config.rope_parameters["rope_type"] == "llama3":  # as what each plain frequency is divided by
        exponents = torch.arange(0, config.head_dim, 2) / config.head_dim
        plain = config.rope_parameters["rope_theta"] ** -exponents
        divisors = (plain / model.base_model.rotary_emb.inv_freq).float().numpy()
        writer.add_tensor("rope_freqs.weight", divisors.view(_Checked))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], config.num_hidden_layers)
    for key, parameter in model.named_parameters():
        tensor = parameter.detach().float()
        if family == "llama" and (".q_proj." in key or ".k_proj." in key):
            tensor = _pairs_side_by_side(tensor, config.head_dim)
        stored, values = names.get_name(key, try_suffixes=(".weight", ".bias")), tensor.numpy()
        if values.ndim == 2 and q8 and values.shape[1] % _Q8_BLOCK == 0:
            kind = gguf.GGMLQuantizationType.Q8_0
            writer.add_tensor(stored, gguf.quantize(values, kind).view(_Checked), raw_dtype=kind)
        else:
            writer.add_tensor(stored, values.astype("f2" if values.ndim == 2 else "f4").view(_Checked))
    with closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def _pairs_side_by_side(tensor: Tensor, head_dim: int) -> Tensor:
    """llama.cpp's Llama rotates neighbouring channels, where transformers pairs the two halves of a head."""
    return tensor.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2).contiguous()


def _write_vocabulary(writer: Any, tokenizer: Any, size: int) -> None:
    """Only tokenizers that llama.cpp splits in the same way are accepted."""
    spec = json.loads(tokenizer.backend_tokenizer.to_str())
    added = {token["id"]: _CONTROL if token["special"] else _USER_DEFINED for token in spec["added_tokens"]}
    by_id = {number: token for token, number in tokenizer.get_vocab().items()}
    tokens = [by_id.get(number, f"[PAD{number}]") for number in range(size)]
    kinds = [added.get(number, _NORMAL) if number in by_id else _UNUSED for number in range(size)]
    if spec["model"].get("byte_fallback"):  # SentencePiece, whose earlier tokens merge first
        kinds = [_BYTE if re.fullmatch("<0x[0-9A-F]{2}>", t) else kinds[n] for n, t in enumerate(tokens)]
        if tokenizer.unk_token_id is not None:
            kinds[tokenizer.unk_token_id] = _UNKNOWN
        writer.add_tokenizer_model("llama")
        writer.add_add_space_prefix(tokenizer.tokenize("a")[0].startswith("▁"))
        writer.add_token_scores([-float(number) for number in range(size)])
    else:
        merges = [m if isinstance(m, str) else " ".join(m) for m in spec["model"].get("merges", ())]
        by_character = tokenizer.init_kwargs.get("gptlab_characters")
        if by_character:  # as bytes, with the merges that put each character together
            signs = byte_symbols()
            plain = {n: "".join(signs[b] for b in t.encode()) for n, t in enumerate(tokens) if n not in added}
            tokens = [plain.get(number, token) for number, token in enumerate(tokens)]
            merges = sorted({f"{own[:at]} {own[at]}" for own in plain.values() for at in range(1, len(own))})
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("gpt-2" if by_character else _splitter(spec))
        writer.add_token_merges(merges or [_NO_MERGE])
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    start = tokenizer.bos_token_id
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_bos_token_id(tokenizer.eos_token_id if start is None else start)
    writer.add_add_bos_token(start is not None and tokenizer("a")["input_ids"][:1] == [start])
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)


def _splitter(spec: dict[str, Any]) -> str:
    whole = spec["pre_tokenizer"] or {}
    steps = whole.get("pretokenizers", [whole])
    kinds = [step.get("type") for step in steps]
    pattern = steps[0].get("pattern", {}).get("Regex", "")
    if spec["model"]["type"] == "BPE" and not any(step.get("add_prefix_space") for step in steps):
        if kinds == ["ByteLevel"]:
            return "gpt-2"
        if kinds == ["Digits", "ByteLevel"] and steps[0]["individual_digits"]:
            return "smollm"
        if kinds == ["Split", "ByteLevel"] and r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" in pattern:
            return "llama-bpe"
        if kinds == ["Split", "ByteLevel"] and r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*" in pattern:
            return "qwen2"
    raise UserError("llama.cpp would split text differently from this model's tokenizer. Use format=hf.")
