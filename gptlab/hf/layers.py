"""A base model's layers: which of them read text, and where its matrices and experts are."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from gptlab.extras import library
from gptlab.hf.base import Base, loading

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

EXPERTS = "experts"  # in `lora.targets`, the matrices of a mixture of experts


def has_llama_layers(config: PreTrainedConfig) -> bool:
    """Whether `LlamaLayer` computes what its layers do. A few tokens cannot show that, so they are listed."""
    families = ("llama", "mistral", "qwen2", "qwen3", "smollm3", "granite")
    return config.model_type in families and config.hidden_act == "silu"


def outline(base: Base) -> PreTrainedModel:
    """The model with no weights."""
    with loading(f"base={base.name}"), torch.device("meta"):
        model = getattr(library("transformers"), base.loader).from_config(
            base.sized_config, trust_remote_code=False
        )
    return text_part(model) if base.text_only else model


def text_prefix(model: PreTrainedModel) -> str:
    """The prefix of the language model's names in a model that also takes images or sound, else ""."""
    inner = getattr(model.base_model, "language_model", None)
    return next((f"{name}." for name, module in model.named_modules() if module is inner), "")


def text_part(model: PreTrainedModel) -> PreTrainedModel:
    """Remove any encoders of images and sound, in place. The rest keeps its names."""
    if text_prefix(model):
        for name, child in list(model.base_model.named_children()):
            if name != "language_model" and child is not model.get_output_embeddings():
                setattr(model.base_model, name, None)
    return model


def end_names(model: PreTrainedModel) -> tuple[str, str]:
    """The names of the embedding and of the output layer."""
    names = {module: name for name, module in model.named_modules()}
    return names[model.get_input_embeddings()], names[model.get_output_embeddings()]


def is_tied(model: PreTrainedModel) -> bool:
    return model.get_output_embeddings().weight is model.get_input_embeddings().weight


def linear_layers(model: nn.Module) -> dict[str, Any]:
    """The linear layers by name, without the output layer. GPT-2's have the class `Conv1D`."""
    kinds = (nn.Linear, library("transformers").pytorch_utils.Conv1D)
    head = model.get_output_embeddings()  # type: ignore[operator]
    return {
        name: layer for name, layer in model.named_modules() if isinstance(layer, kinds) and layer is not head
    }


def expert_matrices(model: nn.Module) -> dict[str, nn.Parameter]:
    """A mixture of experts stacks all its experts' matrices in one tensor: (experts, rows, columns)."""
    return {
        name: stack for name, stack in model.named_parameters() if stack.ndim == 3 and f".{EXPERTS}." in name
    }


def active_experts(model: PreTrainedModel) -> int:
    """How many experts each token passes in a layer."""
    text = model.config.get_text_config()
    return largest_setting(text, "num_experts_per_tok") or largest_setting(text, "top_k_experts") or 1


def largest_setting(config: PreTrainedConfig, name: str) -> Any:
    """A config's value, or None. Where the layers differ in it, as Gemma 4's heads do, the largest."""
    layers = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
    values = [getattr(layer, name, None) for layer in layers]
    return max((max(value) if isinstance(value, list) else value for value in values if value), default=None)
