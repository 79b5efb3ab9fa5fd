"""What the planner needs to know of a base, read from its config and from an outline without weights."""

from __future__ import annotations

from dataclasses import replace
from math import ceil
from typing import TYPE_CHECKING, NamedTuple

from gptlab.config.schema import LoraConfig, Method, TrainConfig
from gptlab.hf.adapters import add_adapters, expert_rank, lora_keys, target_names
from gptlab.hf.balancing import balancing_coefficient, balancing_of
from gptlab.hf.base import Base
from gptlab.hf.experts import expert_layers
from gptlab.hf.families import hybrid_sizes
from gptlab.hf.grouping import ALIGNMENT
from gptlab.hf.layers import (
    EXPERTS,
    active_experts,
    expert_matrices,
    has_llama_layers,
    is_tied,
    largest_setting,
    linear_layers,
    outline,
)
from gptlab.hf.tiles import plain_mlps
from gptlab.hf.token_rows import is_token_rows
from gptlab.model.shape import BaseShape
from gptlab.model.workload import Workload

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel


def base_shape(base: Base, config: TrainConfig, context: int, workload: Workload) -> BaseShape:
    model, method = outline(base), base.method_for(config.finetune.method)
    text, layers, stacks = base.config.get_text_config(), linear_layers(model), expert_matrices(model)
    lora = replace(config.lora, **lora_keys(base.adapter)) if base.adapter else config.lora
    trained = _trained(model, base, method, config.lora)
    vocab_size, width = model.get_output_embeddings().weight.shape
    balanced = method == "full" and balancing_of(model)
    heads, n_layer = largest_setting(text, "num_attention_heads") or 1, text.num_hidden_layers
    active = active_experts(model) * sum(stack[0].numel() for stack in stacks.values())
    # Some families derive an MLP's width, so it is read from what the MLP's last matrix takes in.
    mlp_widths = (layer.in_features for name, layer in layers.items() if name.endswith((".down_proj", ".w2")))
    d_mlp = max(mlp_widths, default=0 if stacks else largest_setting(text, "intermediate_size") or 4 * width)
    d_heads = (
        module.head_dim for module in model.modules() if type(getattr(module, "head_dim", None)) is int
    )
    padded_rank = ALIGNMENT * ceil(expert_rank(model, lora) / ALIGNMENT)
    return BaseShape(
        name=base.name,
        method=method,
        arch="modern" if stacks or any("gate" in name or ".w3" in name for name in layers) else "gpt2",
        vocab_size=vocab_size,
        n_layer=n_layer,
        d_model=width,
        n_head=heads,
        n_kv_head=largest_setting(text, "num_key_value_heads") or heads,
        d_head=max(d_heads, default=width // heads),
        d_mlp=d_mlp + active // (3 * width * n_layer),
        qk_norm=any(name.endswith("q_norm") for name, _ in model.named_modules()),
        dropout=max(0.0 if method == "full" else lora.dropout, getattr(text, "resid_pdrop", 0)),
        attention_dropout=max(getattr(text, key, 0) or 0 for key in ("attention_dropout", "attn_pdrop")),
        fused_layers=has_llama_layers(base.config) and config.data.packing,
        takes_packs=_takes_packs(text),
        hybrid=hybrid_sizes(text),
        all_parameters=sum(parameter.numel() for parameter in model.parameters()),
        linear_parameters=sum(layer.weight.numel() for layer in layers.values()),
        active_expert_parameters=active,
        expert_parameters=sum(stack.numel() for stack in stacks.values()),
        chosen_experts=active_experts(model) if stacks else 0,
        largest_stack=max((stack.numel() for stack in stacks.values()), default=0),
        expert_adapter_values=padded_rank * _expert_sides(model) if trained.adapts_experts else 0,
        quantizable_experts=_quantizes_experts(model, base),
        tileable=bool(expert_layers(model) if stacks else plain_mlps(model)),
        extra_norms=max(0, _norms_of_width(model, width) // n_layer - 2),
        most_positions=base.most_positions,
        balanced_experts=max(map(len, stacks.values()), default=1) if balanced else 0,
        token_rows=trained.token_rows,
        trainable_parameters=trained.parameters,
        adapter_keys=tuple(lora_keys(base.adapter).items()) if base.adapter else (),
        trained_parts=_trained_parts(model, method, base, trained),
        dora=lora.dora and method != "full",
        tied=is_tied(model),
        context=context,
        workload=workload,
    )


class _Trained(NamedTuple):
    parameters: int
    token_rows: int  # rows of the embedding that are trained beside adapters
    adapts_experts: bool


def _trained(model: PreTrainedModel, base: Base, method: Method, lora: LoraConfig) -> _Trained:
    names = [] if method == "full" else target_names(model, lora)  # this refuses a name that the model lacks
    if base.adapter:
        add_adapters(adapted := outline(base), base, lora)
        weights = {name: weight for name, weight in adapted.named_parameters() if weight.requires_grad}
        token_rows = max((len(weight) for name, weight in weights.items() if is_token_rows(name)), default=0)
        parameters = sum(weight.numel() for weight in weights.values())
        return _Trained(parameters, token_rows, lora_keys(base.adapter)["experts"])
    if method == "full":
        return _Trained(sum(parameter.numel() for parameter in model.parameters()), 0, False)
    layers = [layer for name, layer in linear_layers(model).items() if name.rpartition(".")[2] in names]
    parameters = lora.rank * sum(sum(layer.weight.shape) for layer in layers)
    if lora.dora:  # a length for each output, whose number GPT-2's layers call `nf`
        parameters += sum(getattr(layer, "nf", None) or layer.out_features for layer in layers)
    if EXPERTS in names:
        parameters += expert_rank(model, lora) * _expert_sides(model)
    token_rows, tables = len(base.trained_tokens), 1 if is_tied(model) else 2
    parameters += token_rows * model.get_output_embeddings().weight.size(1) * tables
    return _Trained(parameters, token_rows, EXPERTS in names)


def _norms_of_width(model: PreTrainedModel, width: int) -> int:
    gains = (gain for name, gain in model.named_parameters() if name.endswith("layernorm.weight"))
    return sum(gain.shape == (width,) for gain in gains)


def _expert_sides(model: PreTrainedModel) -> int:
    """The inputs and outputs of all the experts' matrices, and so the weights of their adapters at rank 1."""
    return sum(len(stack) * sum(stack.shape[1:]) for stack in expert_matrices(model).values())


def _quantizes_experts(model: PreTrainedModel, base: Base) -> bool:
    return base.quantizes_experts and bool(expert_layers(model))


def _trained_parts(model: PreTrainedModel, method: Method, base: Base, trained: _Trained) -> str:
    """What is trained, in words, where that is not simply every layer."""
    parts = []
    if base.adapter:
        parts.append("it goes on with the adapter that it was given")
    if base.text_only and base.config.sub_configs:
        parts.append("only the language model")
    if expert_matrices(model) and method == "full":
        loss = (
            "with the model's load-balancing loss"
            if balancing_of(model)
            else "which have no loss of their own"
        )
        parts.append(f"the experts and their routers too, {loss}")
    elif expert_matrices(model):
        parts.append(f"the experts {'have' if trained.adapts_experts else 'have no'} adapters")
        if method == "qlora":
            parts.append(f"they are {'held' if _quantizes_experts(model, base) else 'not held'} in 4 bits")
    return "; ".join(parts)


def may_share(base: Base, config: TrainConfig) -> bool:
    """Whether shared prefixes can be exact, as far as the configs show. The model itself is probed later."""
    text = base.config.get_text_config()
    rates = [rate for key, rate in text.to_dict().items() if key.endswith(("_pdrop", "attention_dropout"))]
    drops = any(rates) or (config.lora.dropout and config.finetune.method != "full")
    balances = config.finetune.method == "full" and balancing_coefficient(base.config)
    return _takes_packs(text) and not drops and not balances


def _takes_packs(config: PreTrainedConfig) -> bool:
    """Whether tokens meet only in attention, or else in the layers of a hybrid family that gptlab knows."""
    if hybrid_sizes(config):
        return True
    kinds = set(getattr(config, "layer_types", None) or ())
    return kinds <= {"full_attention", "sliding_attention"} and bool(
        largest_setting(config, "num_attention_heads")
    )
