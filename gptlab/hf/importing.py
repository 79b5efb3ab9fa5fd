"""A GPT-2, Llama or Qwen3 of transformers as a native GPT, stored as a run that `init` can start from."""

from __future__ import annotations

import logging
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tokenizers
import torch

from gptlab.config.schema import TrainConfig
from gptlab.data.cache import build_once, cache_key
from gptlab.data.facts import DataFacts
from gptlab.data.text.tokenizer import CharTokenizer, SubwordTokenizer, Tokenizer
from gptlab.errors import UserError
from gptlab.hf.base import Base
from gptlab.hf.layers import is_tied
from gptlab.hf.native import native_weights, streamed_stock_model
from gptlab.hf.weights import load_weights, same_logits, some_ids
from gptlab.model.shape import GPTShape
from gptlab.runs.checkpoints import FORMAT_VERSION, write_checkpoint
from gptlab.runs.folder import RunFolder
from gptlab.runs.index import CheckpointIndex, Entry
from gptlab.runs.record import RunRecord

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

log = logging.getLogger(__name__)

_USUAL_CONTEXT = 1024


def native_shape(base: Base) -> GPTShape:
    config, family = base.config, base.config.model_type
    rope = getattr(config, "rope_parameters", None) or {}
    obstacles = {
        f"it is a {family} model": family not in ("gpt2", "llama", "qwen3"),
        "its rotary positions are scaled": rope.get("rope_type", "default") != "default",
        "it has a sliding window": getattr(config, "use_sliding_window", False),
        "its layers have biases": getattr(config, "attention_bias", False)
        or getattr(config, "mlp_bias", False),
        "it has another activation": getattr(config, "hidden_act", "silu") != "silu"
        or getattr(config, "activation_function", "gelu_new") not in ("gelu_new", "gelu_pytorch_tanh"),
        "it scales attention in another way": getattr(config, "scale_attn_by_inverse_layer_idx", False)
        or not getattr(config, "scale_attn_weights", True),
    }
    if obstacle := next((words for words, found in obstacles.items() if found), None):
        raise UserError(
            f"init={base.name} does not fit gptlab's GPT: {obstacle}. Use finetune base={base.name}."
        )
    width, heads, is_gpt2 = config.hidden_size, config.num_attention_heads, family == "gpt2"
    positions = config.max_position_embeddings
    return GPTShape(
        arch="gpt2" if is_gpt2 else "modern",
        vocab_size=config.vocab_size,
        context=positions if is_gpt2 else min(positions, _USUAL_CONTEXT),
        n_layer=config.num_hidden_layers,
        d_model=width,
        n_head=heads,
        n_kv_head=heads if is_gpt2 else config.num_key_value_heads,
        d_head=getattr(config, "head_dim", None) or width // heads,
        d_mlp=(config.n_inner or 4 * width) if is_gpt2 else config.intermediate_size,
        qk_norm=family == "qwen3",
        tied=config.tie_word_embeddings,
        norm_eps=config.layer_norm_epsilon if is_gpt2 else config.rms_norm_eps,
        rope_theta=float(rope.get("rope_theta", GPTShape.rope_theta)),
    )


def import_model(name: str) -> Path:
    """Convert the model, unless that has been done, and return its folder in the cache."""
    base = Base.open(name, key="init")
    shape = native_shape(base)
    key = cache_key(f"{base.place} {base.identity()} {shape}")
    return build_once("imported", key, lambda folder: _write(RunFolder(folder), base, shape))[0]


def _write(run: RunFolder, base: Base, shape: GPTShape) -> None:
    log.info("Importing %s", base.name)
    tokenizer = _native_tokenizer(base.tokenizer())
    if tokenizer.vocab_size > shape.vocab_size:
        raise UserError(
            f"The tokenizer of init={base.name} has more tokens than the model. Use another model."
        )
    shape = replace(shape, vocab_size=tokenizer.vocab_size)  # some models pad theirs
    network = load_weights(base, "full", torch.float32, "cpu")
    shape = replace(shape, tied=is_tied(network))  # its files may untie what its config ties
    weights = native_weights(shape, network)
    ids = some_ids(shape.vocab_size, shape.context)
    with torch.no_grad():
        expected = network(input_ids=ids, use_cache=False).logits[..., : shape.vocab_size]
    if not same_logits(
        streamed_stock_model(shape, weights.__getitem__, tokenizer.eos_id).logits(ids), expected
    ):
        raise UserError(
            f"init={base.name} does not fit gptlab's GPT, which gives other logits with its weights. Use "
            f"finetune base={base.name}."
        )
    header = {"format_version": FORMAT_VERSION, "shape": shape.to_dict(), "start_token": tokenizer.eos_id}
    checkpoint = {
        "gptlab": header,
        "state_dict": {f"model.{name}": tensor for name, tensor in weights.items()},
    }
    path = (index := CheckpointIndex(run.checkpoints)).path_for(0)
    index.add(Entry(0, path.name, sha256=write_checkpoint(checkpoint, path)), keep=1)
    tokenizer.save(run.vocabulary)
    config: dict[str, Any] = asdict(TrainConfig())
    sizes = {key: value for key, value in shape.to_dict().items() if value is not None}
    config["model"] |= {key: value for key, value in sizes.items() if key in config["model"]}
    config["train"]["seq_len"] = shape.context
    config["data"]["tokenizer"] = "char" if tokenizer.kind == "char" else base.name
    facts = DataFacts.assumed(0, 0, shape.vocab_size)
    RunRecord(id=run.path.stem, requested=config, settled=config, data=facts).save(run.path, None)


def _native_tokenizer(stock: PreTrainedTokenizerBase) -> Tokenizer:
    if stock.init_kwargs.get("gptlab_characters"):
        return CharTokenizer(token for token in stock.get_vocab() if token != stock.eos_token)
    model = tokenizers.Tokenizer.from_str(stock.backend_tokenizer.to_str())
    return SubwordTokenizer("hf", model, stock.eos_token)
