"""An adapter of peft's that is given as a base: whether gptlab computes it, and what it does to its model."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from gptlab.config.schema import LoraConfig
from gptlab.errors import UserError
from gptlab.extras import library
from gptlab.hf.adapters import add_adapters, changes_base_weights
from gptlab.hf.base import Base, loading
from gptlab.hf.layers import end_names, outline
from gptlab.hf.streaming import StoredModel
from gptlab.hf.token_rows import token_adapter

_PREFIX = "base_model.model."  # of the names in an adapter's file
_FROM_DATA = ("corda", "astra", "lora_ga")  # values of init_lora_weights
# These act in peft's wrapper round the model, or through other adapters, and so cannot be merged.
_NEED_THE_WRAPPER = ("num_virtual_tokens", "alora_invocation_tokens", "arrow_config", "xlora_depth")
# Variants of LoRA that a run cannot continue: they change the model's layers, keep more than
# trained weights, or train in another way.
_NOT_CONTINUED = (
    *("layer_replication", "lora_bias", "use_bdlora", "use_qalora"),
    *("kasa_config", "monteclora_config", "velora_config"),
)


def check_adapter(name: str, adapter: Mapping[str, Any]) -> None:
    if (task := adapter.get("task_type")) not in (None, "CAUSAL_LM"):
        raise UserError(
            f"base={name} has task_type={task}, so it does not predict the next token. Give an adapter for "
            "CAUSAL_LM, or its base."
        )
    if key := next((key for key in _NEED_THE_WRAPPER if adapter.get(key)), None):
        raise UserError(
            f"base={name} is an adapter ({adapter.get('peft_type')}) with {key}, which works only through "
            "peft's own model class. Give a LoRA adapter without that, or its base."
        )
    if (initialization := adapter.get("init_lora_weights")) in _FROM_DATA:
        raise UserError(
            f"base={name} has init_lora_weights={initialization}, which changed its base by data that the "
            "adapter does not hold. Save it as plain LoRA, with peft's "
            "path_initial_model_for_weight_conversion."
        )


def vocab_size_for(base: Base) -> int | None:
    """How many rows the base's adapter needs in the embeddings, or None if they have that many."""
    model = outline(base)
    stored = len(model.get_input_embeddings().weight)
    starts = tuple(f"{_PREFIX}{name}." for name in end_names(model))
    for key, tensor in _weights(base).items():
        if key.startswith(starts) and not re.search("lora_A|lora_embedding_B|_tokens_delta|magnitude", key):
            size = tensor.size(1 if "lora_embedding_A" in key else 0)
            return None if size == stored else size
    indices = (base.adapter or {}).get("trainable_token_indices") or []
    if isinstance(indices, dict):  # a list for each table
        indices = [token for ids in indices.values() for token in ids]
    size = 1 + max(indices, default=0)
    if (tokens := len(base.tokenizer())) > max(stored, size) and tokens > len(base.bare().tokenizer()):
        size = tokens
    return size if size > stored else None


def tokens_trained_by(base: Base) -> set[int]:
    """The tokens whose rows the base's adapter replaces, in both the embedding and the output layer."""
    add_adapters(model := outline(base), base, LoraConfig())
    size, by_end = base.sized_config.get_text_config().vocab_size, []
    for end in (model.get_input_embeddings(), model.get_output_embeddings()):
        if adapter := token_adapter(end):
            by_end.append(set(adapter.token_indices["default"]))
        else:
            by_end.append(set(range(size)) if hasattr(end, "modules_to_save") else set())
    return set.intersection(*by_end)


def obstacles_to_continuing(base: Base) -> list[str]:
    """What keeps a run from training the base's adapter further, in words.

    A run saves only what it trains, so all other weights must be the base's as they are stored.
    """
    adapter = base.adapter or {}
    if adapter.get("peft_type") != "LORA":
        return [f"its type, {adapter.get('peft_type')}"]
    if changes_base_weights(adapter):
        return [f"its init_lora_weights={adapter['init_lora_weights']}"]
    if variants := [f"its {key}" for key in _NOT_CONTINUED if adapter.get(key)]:
        return variants
    stored = base.config.get_text_config().vocab_size
    if base.vocab_size:  # stock peft grows the embeddings to the tokenizer's size, and fills them at random
        grown = set(range(stored, base.vocab_size))
        if not (grown and base.vocab_size == len(base.tokenizer()) and grown <= tokens_trained_by(base)):
            return ["its resized vocabulary"]
    return ["the base's weights that it replaces"] if _replaces_frozen_weights(base, stored) else []


def _replaces_frozen_weights(base: Base, stored_rows: int) -> bool:
    """peft saves the embeddings with an adapter whenever they may have changed. Mostly they have not."""
    wrapper = add_adapters(outline(base), base, LoraConfig())
    trained = library("peft").get_peft_model_state_dict(wrapper, save_embedding_layers=False)
    frozen = {
        key: tensor for key, tensor in _weights(base).items() if key not in trained and "lora_" not in key
    }
    if not frozen:
        return False
    files = StoredModel(replace(base.bare(), vocab_size=None))
    with loading(f"the adapter in base={base.name}"):
        for key, tensor in frozen.items():
            name = re.sub(r"\.(base_layer|original_module|token_adapter)", "", key.removeprefix(_PREFIX))
            if re.search(r"\.(modules_to_save|trainable_tokens_\w+)\b", name):  # copies of what is trained
                continue
            if not tensor[:stored_rows].float().equal(files.read(name)[:stored_rows].float()):
                return True
    return False


def _weights(base: Base) -> dict[str, Tensor]:
    with loading(f"the adapter in {Path(base.adapter_place or '')}"):
        return library("peft").load_peft_weights(base.adapter_place, device="cpu")
