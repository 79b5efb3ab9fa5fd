"""Load a base model's weights, however they are stored."""

from __future__ import annotations

import copy
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor

from gptlab.config.schema import Method
from gptlab.errors import UserError
from gptlab.extras import library
from gptlab.hf.base import DEQUANTIZED_ON_LOAD, Base, loading, pretrained
from gptlab.hf.experts import expert_layers, group_experts
from gptlab.hf.quantized_stack import quantized_stacks, replace_stack

if TYPE_CHECKING:
    from transformers import PreTrainedModel

QLORA_QUANTIZATION = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
_COMPARED_TOKENS = 16
_TOLERANCE = 1e-3  # as a share of the largest logit


def load_weights(
    base: Base, method: Method, dtype: torch.dtype | str, device: str, **options: Any
) -> PreTrainedModel:
    """Load the base straight onto the device in its final type, so the host never holds a second copy."""
    transformers = library("transformers")
    if base.quantization == "bitsandbytes" or method == "qlora":
        library("bitsandbytes")
    if dequantizing := DEQUANTIZED_ON_LOAD.get(base.quantization or ""):
        options["quantization_config"] = getattr(transformers, dequantizing)(dequantize=True)
    elif method == "qlora" and not base.quantization:
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            **QLORA_QUANTIZATION, bnb_4bit_compute_dtype=None if dtype == "auto" else dtype
        )
        if base.quantizes_experts:
            from gptlab.hf.expert_quantizer import QUANT_METHOD

            options["quantization_config"].quant_method = QUANT_METHOD
    with loading(f"the weights of base={base.name}"):
        model, report = pretrained(
            base.loader,
            base.place,
            revision=base.revision,
            dtype=dtype,
            device_map={"": torch.cuda.current_device() if device == "cuda" else device},
            output_loading_info=True,
            **options,
        )
    _check_whole(base, model, report)
    if base.quantization == "torchao":
        del model.config.quantization_config
        model.hf_quantizer, model.is_quantized, model._weight_conversions = None, False, None
    for layer in model.modules():
        if type(weight := getattr(layer, "weight", None)).__module__.startswith("torchao"):
            layer.weight = torch.nn.Parameter(cast(Any, weight).dequantize().to(model.dtype))
        # With this set, one pass in eval mode repacks the weights, and no gradient passes after that.
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False
        # A base that is stored in 4 bits names its type for computing, which the card may lack.
        if type(layer).__name__ == "Linear4bit" and isinstance(dtype, torch.dtype):
            layer.compute_dtype, layer.compute_type_is_set = dtype, True
    if base.vocab_size:
        _resize_embeddings(model, base.vocab_size)
    group_experts(model)
    return model


def _check_whole(base: Base, model: PreTrainedModel, report: Mapping[str, Any]) -> None:
    """transformers fills what the files lack with random values, and passes over what it has no place for."""
    missing, unexpected = (sorted(report[key]) for key in ("missing_keys", "unexpected_keys"))
    if missing:
        found = f" Its files have {_listed(unexpected)} instead." if unexpected else ""
        raise UserError(
            f"base={base.name} has no weights for {_listed(missing)}, so they would be random.{found} Save "
            "the whole causal model with save_pretrained, outside any wrapper such as torch.compile."
        )
    if ignored := [key for key in unexpected if _belongs_to_the_model(model, key)]:
        raise UserError(
            f"base={base.name} has weights that its config.json gives no place: {_listed(ignored)}. Restore "
            "the config.json that it was saved with, or save the model again with save_pretrained."
        )


def _belongs_to_the_model(model: PreTrainedModel, key: str) -> bool:
    """Whether an unused weight is an extra layer or a matrix's bias. Other heads and buffers are harmless."""
    config, owner = model.config.get_text_config(), key.rpartition(".")[0]
    with suppress(AttributeError):
        return type(model.get_submodule(owner)) is torch.nn.Linear
    # Layers that predict several tokens ahead are stored after the others.
    predicts_ahead = any("nextn" in name or "mtp" in name for name in config.to_dict())
    layer = re.match(r"(?:model\.(?:language_model\.)?layers|(?:transformer\.)?h)\.(\d+)\.", key)
    return bool(layer and int(layer[1]) >= config.num_hidden_layers and not predicts_ahead)


def _listed(keys: Sequence[str]) -> str:
    return ", ".join(keys[:3]) + (f" and {len(keys) - 3:,} more" if len(keys) > 3 else "")


@torch.no_grad()
def _resize_embeddings(model: PreTrainedModel, size: int) -> None:
    stored = len(model.get_input_embeddings().weight)
    model.resize_token_embeddings(size, mean_resizing=False)
    for end in (model.get_input_embeddings(), model.get_output_embeddings()):
        for table in end.parameters():
            table[stored:] = table[:stored].mean(0, dtype=torch.float32)


def resized(table: Tensor, size: int) -> Tensor:
    """A table with a row for each token, as `load_weights` resizes it: each new row is the others' mean."""
    if size <= len(table):
        return table[:size]
    mean = table.mean(0, dtype=torch.float32).to(table.dtype)
    return torch.cat([table, mean.expand(size - len(table), *mean.shape)])


def some_ids(vocab_size: int, most: int = _COMPARED_TOKENS) -> Tensor:
    """A text on which to compare two models, with the last token of the vocabulary in it."""
    return torch.linspace(0, vocab_size - 1, min(most, _COMPARED_TOKENS)).long()[None]


def same_logits(actual: Tensor, expected: Tensor) -> bool:
    return bool((actual - expected).abs().max() <= _TOLERANCE * expected.abs().max().clamp(min=1))


def is_quantized(model: PreTrainedModel) -> bool:
    return getattr(model.config, "quantization_config", None) is not None


def dequantized(model: PreTrainedModel, base: Base, dtype: torch.dtype) -> PreTrainedModel:
    """The model in plain floats. Merged into quantized weights, an adapter would be rounded away."""
    if not is_quantized(model):
        return model
    for layer in expert_layers(model):
        layer.release()
    for module, name, stack in quantized_stacks(model):
        replace_stack(module, name, stack.dequantized(dtype=dtype))
    try:
        return model.dequantize(dtype=dtype).to(dtype)
    except NotImplementedError as error:
        raise UserError(
            f"base={base.name} is stored as {base.quantization}, into which an adapter cannot be merged. "
            "Use the adapter as it is, with format=adapter."
        ) from error


def as_causal_lm(model: PreTrainedModel, base: Base) -> PreTrainedModel:
    """A model that only a loader for images knows becomes its language model, which any tool loads."""
    if base.loader == "AutoModelForCausalLM":
        return model
    config, head = copy.deepcopy(model.config.get_text_config()), model.get_output_embeddings()
    config.tie_word_embeddings = head.weight is model.get_input_embeddings().weight
    with torch.device("meta"):
        text = library("transformers").AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    setattr(text, text.base_model_prefix, model.base_model.language_model)
    text.set_output_embeddings(head)
    return text
