"""A native GPT and its tokenizer as the stock transformers classes that compute the same."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from itertools import product
from typing import TYPE_CHECKING, Any

import tokenizers
import torch
from torch import Tensor
from torch.nn import functional as F

from gptlab.data.text.tokenizer import END_OF_TEXT, CharTokenizer, SubwordTokenizer, Tokenizer
from gptlab.extras import library
from gptlab.hf.streaming import Streamed, from_config
from gptlab.model.shape import GPTShape

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

_GPT2_OUTER_NAMES = {"positions.weight": "wpe.weight", "norm.weight": "ln_f.weight", "norm.bias": "ln_f.bias"}
_GPT2_NAMES = {
    "attention_norm": "ln_1",
    "attention.qkv": "attn.c_attn",
    "attention.out": "attn.c_proj",
    "mlp_norm": "ln_2",
    "mlp.up": "mlp.c_fc",
    "mlp.out": "mlp.c_proj",
}
_MODERN_NAMES = {
    "attention_norm": ["input_layernorm"],
    "attention.qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "attention.q_norm": ["self_attn.q_norm"],
    "attention.k_norm": ["self_attn.k_norm"],
    "attention.out": ["self_attn.o_proj"],
    "mlp_norm": ["post_attention_layernorm"],
    "mlp.up": ["mlp.gate_proj", "mlp.up_proj"],
    "mlp.out": ["mlp.down_proj"],
}


def stock_model(shape: GPTShape, weights: Mapping[str, Tensor], end_token: int) -> PreTrainedModel:
    return streamed_stock_model(shape, weights.__getitem__, end_token).whole()


def streamed_stock_model(shape: GPTShape, read: Callable[[str], Tensor], end_token: int) -> Streamed:
    """The stock model, whose weights `read` gives by the native GPT's names."""

    gpt2_outer_names = {stock: native for native, stock in _GPT2_OUTER_NAMES.items()}
    gpt2_names = {stock: native for native, stock in _GPT2_NAMES.items()}
    qkv_widths = [heads * shape.head_dim for heads in (shape.n_head, shape.n_kv_head, shape.n_kv_head)]

    def stock_weight(name: str) -> Tensor:
        if name == "lm_head.weight":
            return read("head.weight")[: shape.vocab_size]
        name = name.partition(".")[2]  # without "model." or "transformer."
        if name in ("wte.weight", "embed_tokens.weight"):
            return read("embedding.weight")[: shape.vocab_size]
        if not name.startswith(("h.", "layers.")):
            return read(gpt2_outer_names.get(name, name))
        _, block, *path, kind = name.split(".")
        layer = ".".join(path)
        if shape.arch == "gpt2":  # transformers stores GPT-2's matrices transposed
            return read(f"blocks.{block}.{gpt2_names[layer]}.{kind}").t()
        native, parts = next((native, parts) for native, parts in _MODERN_NAMES.items() if layer in parts)
        fused = read(f"blocks.{block}.{native}.{kind}")
        pieces = fused.split(qkv_widths) if native == "attention.qkv" else fused.chunk(len(parts))
        return pieces[parts.index(layer)]

    return Streamed(from_config(stock_config(shape, end_token)), stock_weight)


def native_weights(shape: GPTShape, model: PreTrainedModel) -> dict[str, Tensor]:
    """A stock model's weights under the native GPT's names."""
    stock, blocks = model.base_model.state_dict(), range(shape.n_layer)

    def padded(rows: Tensor) -> Tensor:
        return F.pad(rows[: shape.vocab_size].detach(), (0, 0, 0, shape.padded_vocab_size - shape.vocab_size))

    weights = {"embedding.weight": padded(model.get_input_embeddings().weight)}
    if not shape.tied:
        weights["head.weight"] = padded(model.lm_head.weight)
    if shape.arch == "gpt2":
        weights |= {native_name: stock[stock_name] for native_name, stock_name in _GPT2_OUTER_NAMES.items()}
        for block, (native_name, stock_name), kind in product(
            blocks, _GPT2_NAMES.items(), ("weight", "bias")
        ):
            weights[f"blocks.{block}.{native_name}.{kind}"] = (
                stock[f"h.{block}.{stock_name}.{kind}"].t().contiguous()
            )
        return weights
    for block, (native_name, parts) in product(blocks, _MODERN_NAMES.items()):
        if shape.qk_norm or native_name not in ("attention.q_norm", "attention.k_norm"):
            fused = [stock[f"layers.{block}.{part}.weight"] for part in parts]
            weights[f"blocks.{block}.{native_name}.weight"] = torch.cat(fused)
    return weights | {"norm.weight": stock["norm.weight"]}


def stock_config(shape: GPTShape, end_token: int) -> PreTrainedConfig:
    transformers = library("transformers")
    shared = {"vocab_size": shape.vocab_size, "tie_word_embeddings": shape.tied}
    shared |= {"bos_token_id": end_token, "eos_token_id": end_token}
    if shape.arch == "gpt2":
        return transformers.GPT2Config(
            **shared,
            **dict.fromkeys(("resid_pdrop", "embd_pdrop"), shape.dropout),
            attn_pdrop=shape.dropped_attention,
            n_positions=shape.context,
            n_embd=shape.d_model,
            n_layer=shape.n_layer,
            n_head=shape.n_head,
            n_inner=shape.d_mlp,
            layer_norm_epsilon=shape.norm_eps,
        )
    return (transformers.Qwen3Config if shape.qk_norm else transformers.LlamaConfig)(
        **shared,
        max_position_embeddings=shape.context,
        hidden_size=shape.d_model,
        num_hidden_layers=shape.n_layer,
        num_attention_heads=shape.n_head,
        num_key_value_heads=shape.n_kv_head,
        head_dim=shape.head_dim,
        intermediate_size=shape.d_mlp,
        rms_norm_eps=shape.norm_eps,
        rope_parameters={"rope_type": "default", "rope_theta": shape.rope_theta},
    )


def stock_tokenizer(tokenizer: Tokenizer) -> PreTrainedTokenizerBase:
    options: dict[str, Any] = {"eos_token": END_OF_TEXT}
    if isinstance(tokenizer, SubwordTokenizer):
        model = tokenizers.Tokenizer.from_str(tokenizer.model.to_str())
        options["eos_token"] = tokenizer.eos_token
        model.post_processor = None  # the model never saw a start token
    else:
        by_character = isinstance(tokenizer, CharTokenizer)
        symbols = tokenizer.characters if isinstance(tokenizer, CharTokenizer) else byte_symbols()
        vocabulary = {symbol: number for number, symbol in enumerate([*symbols, END_OF_TEXT])}
        model = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
        model.decoder = tokenizers.decoders.Fuse() if by_character else tokenizers.decoders.ByteLevel()
        if by_character:
            options["gptlab_characters"] = True
        else:
            model.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    return library("transformers").PreTrainedTokenizerFast(
        tokenizer_object=model, clean_up_tokenization_spaces=False, **options
    )


def byte_symbols() -> list[str]:
    """Byte-level BPE writes a byte as itself if that is a visible character, else as one from U+0100 on."""
    visible = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    stand_ins = iter(range(0x100, 0x200))
    return [chr(byte if byte in visible else next(stand_ins)) for byte in range(256)]
