"""Count a base model's parameters from its config, with no weights loaded."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from gptlab.config.schema import TrainConfig
from gptlab.errors import UserError, did_you_mean
from gptlab.hf.base import Base, library, loading
from gptlab.model.base_shape import BaseShape
from gptlab.planning.tuning_recipe import default_step_size


def linear_layers(model: nn.Module) -> dict[str, Any]:
    """All but the output layer. GPT-2's are of a class of their own."""
    kinds = (nn.Linear, library("transformers").pytorch_utils.Conv1D)
    head = model.get_output_embeddings()  # type: ignore[operator]
    return {
        name: layer for name, layer in model.named_modules() if isinstance(layer, kinds) and layer is not head
    }


def target_names(model: nn.Module, targets: str) -> list[str]:
    """The last parts of the names of the layers that get adapters."""
    known = sorted({name.rpartition(".")[2] for name in linear_layers(model)})
    wanted = (
        known
        if targets in ("all", "all-linear")
        else [name.strip(" '\"") for name in targets.strip("[]").replace(";", ",").split(",")]
    )
    for name in wanted:
        if name not in known:
            raise UserError(
                f"lora.targets names {name}, which the model lacks.{did_you_mean(name, known)} It has "
                f"{', '.join(known)}."
            )
    return wanted


def base_shape(
    base: Base, config: TrainConfig, seq_len: int, lengths: Sequence[int] | np.ndarray, label_share: float
) -> BaseShape:
    with loading(f"base={base.name}"), torch.device("meta"):
        model = library("transformers").AutoModelForCausalLM.from_config(base.config)
    text, layers, method = base.config.get_text_config(), linear_layers(model), config.finetune.method
    parameters = trainable = sum(parameter.numel() for parameter in model.parameters())
    if method != "full":
        names = target_names(model, config.lora.targets)
        adapted = (layer for name, layer in layers.items() if name.rpartition(".")[2] in names)
        trainable = config.lora.rank * sum(sum(layer.weight.shape) for layer in adapted)
    vocab_size, width = model.get_output_embeddings().weight.shape
    heads = getattr(text, "num_attention_heads", None) or 1
    step_size = config.train.batch_size
    if step_size == "auto":  # which `gpu` keys may yet raise
        step_size = default_step_size(len(lengths)) if config.gpu.accumulation == "auto" else len(lengths)
    return BaseShape(
        name=base.name,
        method=method,
        arch="modern" if any("gate" in name for name in layers) else "gpt2",
        vocab_size=vocab_size,
        context=seq_len,
        n_layer=text.num_hidden_layers,
        d_model=width,
        n_head=heads,
        n_kv_head=getattr(text, "num_key_value_heads", None) or heads,
        d_head=getattr(text, "head_dim", None) or width // heads,
        d_mlp=getattr(text, "intermediate_size", None) or 4 * width,
        qk_norm=any(name.endswith("q_norm") for name, _ in model.named_modules()),
        dropout=max(config.lora.dropout * (method != "full"), getattr(text, "resid_pdrop", 0)),
        all_parameters=parameters,
        linear_parameters=sum(layer.weight.numel() for layer in layers.values()),
        trainable_parameters=trainable,
        mean_tokens=float(np.mean(lengths)),
        label_share=label_share,
        most_step_tokens=int(np.sort(lengths)[-step_size:].sum()),
    )
