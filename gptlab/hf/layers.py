"""A base model's layers: which of them read text, how large they are, and which get adapters."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from gptlab.config.schema import LoraConfig, TrainConfig
from gptlab.errors import UserError, did_you_mean
from gptlab.extras import library
from gptlab.hf.balancing import balancing_coefficient, balancing_of
from gptlab.hf.base import Base, loading
from gptlab.hf.token_rows import is_token_rows, token_adapter, without_rows
from gptlab.model.shape import BaseShape
from gptlab.model.workload import Workload

EXPERTS = "experts"  # as `lora.targets` names their matrices
# Mamba's kernels read these layers' weights without calling them, so an adapter would have no effect.
_MAMBA_BYPASSES = ("out_proj", "dt_proj")
_MAMBAS = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")


def has_llama_layers(config: Any) -> bool:
    """Whether `LlamaLayer` computes what its layers do. A few tokens cannot show that, so they are listed."""
    families = ("llama", "mistral", "qwen2", "qwen3", "smollm3", "granite")
    return config.model_type in families and config.hidden_act == "silu"


def outline(base: Base) -> Any:
    """The model with no weights."""
    with loading(f"base={base.name}"), torch.device("meta"):
        model = getattr(library("transformers"), base.loader).from_config(
            base.sized_config, trust_remote_code=False
        )
    return text_part(model) if base.text_only else model


def text_prefix(model: Any) -> str:
    """Where the language model lies in one that also takes images or sound, and otherwise nothing."""
    inner = getattr(model.base_model, "language_model", None)
    return next((f"{name}." for name, own in model.named_modules() if own is inner), "")


def text_part(model: Any) -> Any:
    """In place, without the encoders of images and sound. The rest keeps its names."""
    for name, own in list(model.base_model.named_children()) if text_prefix(model) else ():
        if name != "language_model" and own is not model.get_output_embeddings():
            setattr(model.base_model, name, None)
    return model


def end_names(model: Any) -> tuple[str, str]:
    """Of the embedding and of the output layer."""
    names = {module: name for name, module in model.named_modules()}
    return names[model.get_input_embeddings()], names[model.get_output_embeddings()]


def is_tied(model: Any) -> bool:
    return model.get_output_embeddings().weight is model.get_input_embeddings().weight


def linear_layers(model: nn.Module) -> dict[str, Any]:
    """All but the output layer. GPT-2's are of a class of their own."""
    kinds = (nn.Linear, library("transformers").pytorch_utils.Conv1D)
    head = model.get_output_embeddings()  # type: ignore[operator]
    return {name: own for name, own in model.named_modules() if isinstance(own, kinds) and own is not head}


def expert_matrices(model: nn.Module) -> dict[str, nn.Parameter]:
    """A mixture of experts stacks all its experts' matrices in one tensor: (experts, rows, columns)."""
    return {name: own for name, own in model.named_parameters() if own.ndim == 3 and f".{EXPERTS}." in name}


def _active_experts(model: Any) -> int:
    text = model.config.get_text_config()
    return _setting(text, "num_experts_per_tok") or _setting(text, "top_k_experts") or 1


def _setting(config: Any, name: str) -> Any:
    """The largest, where layers differ in it, as Gemma 4's heads do."""
    layers = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
    values = [getattr(own, name, None) for own in layers]
    return max((max(own) if isinstance(own, list) else own for own in values if own), default=None)


def target_names(model: Any, lora: LoraConfig) -> list[str]:
    """The last parts of the names of the layers that get adapters, and `experts` if those do."""
    known = sorted({name.rpartition(".")[2] for name in linear_layers(model)})
    if model.config.model_type in _MAMBAS:
        known = [name for name in known if name not in _MAMBA_BYPASSES]
    experts = [EXPERTS] * bool(expert_matrices(model))
    if lora.targets in ("all", "all-linear"):
        return known + experts * (lora.experts and not lora.dropout)  # peft has no dropout for them
    wanted = [name.strip(" '\"") for name in lora.targets.strip("[]").replace(";", ",").split(",")]
    for name in wanted:
        if name not in known + experts:
            raise UserError(
                f"lora.targets names {name}, which the model lacks.{did_you_mean(name, known)} It has "
                f"{', '.join(known + experts)}."
            )
    if EXPERTS in wanted and lora.dropout:
        raise UserError(
            "Adapters on experts take no dropout. Drop lora.dropout, or experts from lora.targets."
        )
    return wanted


def _expert_rank(model: Any, lora: LoraConfig) -> int:
    """A token passes several experts, whose ranks add up to `lora.rank`."""
    return max(1, lora.rank // _active_experts(model))


def lora_keys(adapter: Mapping[str, Any]) -> dict[str, Any]:
    """What a config of peft's says of the `lora` keys."""
    names = {"rank": "r", "alpha": "lora_alpha", "dropout": "lora_dropout"}
    keys = {key: adapter[name] for key, name in names.items() if name in adapter}
    return keys | {"experts": bool(adapter.get("target_parameters"))}


def changes_base_weights(adapter: Mapping[str, Any]) -> bool:
    """PiSSA and its like take the adapter's first value out of the base, each time that it is loaded."""
    return str(adapter.get("init_lora_weights")).lower().startswith(("pissa", "olora", "loftq"))


def adapter_config(base: Base, lora: LoraConfig) -> Any:
    if base.adapter:
        changes: dict[str, Any] = {"base_model_name_or_path": base.place, "revision": base.revision}
        # A run's own adapter was trained on the base as it is stored.
        if "init_lora_weights" in base.adapter and not (
            base.adapter_place and changes_base_weights(base.adapter)
        ):
            changes["init_lora_weights"] = True
        with loading("the adapter's config"):
            return library("peft").PeftConfig.from_peft_type(**base.adapter | changes)
    model = outline(base)
    names, alpha = target_names(model, lora), 2 * lora.rank if lora.alpha == "auto" else lora.alpha
    stacks = sorted({".".join(name.split(".")[-2:]) for name in expert_matrices(model)}) * (EXPERTS in names)
    layers: Any = [name for name in names if name != EXPERTS]
    if layers and base.text_only and (prefix := text_prefix(model)):  # an image encoder has a q_proj too
        layers = rf"{re.escape(prefix)}(.*\.)?({'|'.join(layers)})"
    rank, causal = _expert_rank(model, lora), base.loader == "AutoModelForCausalLM"
    ends = end_names(model)[: 1 if is_tied(model) else 2]  # peft ties the rows of tied ones itself
    token_rows = {name: list(base.trained_tokens) for name in ends} if base.trained_tokens else None
    return library("peft").LoraConfig(
        task_type="CAUSAL_LM" if causal else None,
        auto_mapping=None
        if causal
        else {"base_model_class": type(model).__name__, "parent_library": "transformers"},
        base_model_name_or_path=base.place,
        revision=base.revision,
        r=lora.rank,
        lora_alpha=alpha,
        lora_dropout=lora.dropout,
        target_modules=layers,
        target_parameters=stacks or None,
        trainable_token_indices=token_rows,
        rank_pattern=dict.fromkeys(stacks, rank),
        alpha_pattern=dict.fromkeys(stacks, alpha * rank / lora.rank),
        fan_in_fan_out=any(type(layer).__name__ == "Conv1D" for layer in linear_layers(model).values()),
    )


def add_adapters(model: Any, base: Base, lora: LoraConfig) -> Any:
    """In place. Returns peft's wrapper, which is needed only to merge them."""
    if model.device.type == "meta" or not (base.adapter_place and Path(base.adapter_place).is_dir()):
        base = replace(base, adapter_place=None)
    config = adapter_config(base, lora)
    with loading("adapters for this model"):
        wrapper = library("peft").get_peft_model(model, config)
    if base.adapter_place:
        _load_adapter(wrapper, base.adapter_place)
    return wrapper


def _load_adapter(wrapper: Any, folder: str) -> None:
    """peft leaves what the file lacks at its first value, and passes over what it has no place for."""
    peft, prefix = library("peft"), text_prefix(wrapper.get_base_model())
    remedy = "Restore its files, or correct base_model_name_or_path in its adapter_config.json."
    with loading(f"the adapter in {folder}"):
        weights = peft.load_peft_weights(folder, device="cpu")
        try:
            report = peft.set_peft_model_state_dict(wrapper, weights)
        except KeyError as error:
            raise UserError(f"The adapter in {folder} has no weights for {error}. {remedy}") from error
        except RuntimeError as error:
            if not (clash := re.search(r"size mismatch for (\S+):", str(error))):
                raise
            raise UserError(
                f"The adapter in {folder} was made for another model: {clash[1]} has another size. {remedy}"
            ) from error
    parameters = dict(wrapper.named_parameters(remove_duplicate=False))
    loaded = {parameter for key, parameter in parameters.items() if key not in report.missing_keys}
    if lacking := [
        key for key in report.missing_keys if ".default" in key and parameters.get(key) not in loaded
    ]:
        raise UserError(f"The adapter in {folder} has no weights for {lacking[0]}. {remedy}")
    # Those for an encoder of images have no effect on text.
    if unused := [key for key in report.unexpected_keys if "lora_" in key and prefix in key]:
        raise UserError(f"The adapter in {folder} has {unused[0]}, for which its base has no place. {remedy}")


def merge_adapters(wrapper: Any) -> Any:
    """The model, with no layer of peft's left. Tied embeddings that the adapters part are untied."""
    model = wrapper.get_base_model()
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if getattr(wrapper.active_peft_config, "layer_replication", None):  # whose copies share their weights
        for module in set(model.modules()) - {*embedding.modules(), *head.modules()}:
            for name, weight in list(module.named_parameters(recurse=False)):
                setattr(module, name, nn.Parameter(weight.detach().clone(), requires_grad=False))
    if not any(hasattr(end, name) for end in (embedding, head) for name in ("original_module", "base_layer")):
        return wrapper.merge_and_unload()
    if not ((rows := token_adapter(head)) and rows.tied_adapter):
        layer = getattr(head, "base_layer", without_rows(head))
        layer = getattr(layer, "original_module", layer)
        layer.weight = nn.Parameter(layer.weight.detach().clone(), requires_grad=False)
    model = wrapper.merge_and_unload()
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = is_tied(model)
    return model


def base_shape(base: Base, config: TrainConfig, context: int, workload: Workload) -> BaseShape:
    model, method, lora = outline(base), base.method_for(config.finetune.method), config.lora
    text, layers, stacks = base.config.get_text_config(), linear_layers(model), expert_matrices(model)
    parameters = trainable = sum(parameter.numel() for parameter in model.parameters())
    names = target_names(model, lora) if method != "full" else []
    if method != "full":
        adapted = (layer for name, layer in layers.items() if name.rpartition(".")[2] in names)
        trainable = lora.rank * sum(sum(layer.weight.shape) for layer in adapted)
        stacked = sum(len(own) * sum(own.shape[1:]) for own in stacks.values())
        trainable += _expert_rank(model, lora) * stacked * (EXPERTS in names)
    vocab_size, width = model.get_output_embeddings().weight.shape
    token_rows = 0 if method == "full" else len(base.trained_tokens)
    trainable += token_rows * width * (1 if is_tied(model) else 2)
    if base.adapter:
        add_adapters(adapted_model := outline(base), base, lora)
        trained = {name: weight for name, weight in adapted_model.named_parameters() if weight.requires_grad}
        trainable = sum(weight.numel() for weight in trained.values())
        token_rows = max((len(weight) for name, weight in trained.items() if is_token_rows(name)), default=0)
        names, lora = [EXPERTS] * lora_keys(base.adapter)["experts"], replace(lora, **lora_keys(base.adapter))
    balanced = method == "full" and balancing_of(model)
    heads, n_layer = _setting(text, "num_attention_heads") or 1, text.num_hidden_layers
    active = _active_experts(model) * sum(own[0].numel() for own in stacks.values())
    # What an MLP's last matrix takes in. Some families derive that width, so their config does not have it.
    inner = (own.in_features for name, own in layers.items() if name.endswith((".down_proj", ".w2")))
    d_mlp = max(inner, default=0 if stacks else _setting(text, "intermediate_size") or 4 * width)
    d_heads = (own for module in model.modules() if isinstance(own := getattr(module, "head_dim", None), int))
    return BaseShape(
        name=base.name,
        method=method,
        arch="modern" if stacks or any("gate" in name or ".w3" in name for name in layers) else "gpt2",
        vocab_size=vocab_size,
        n_layer=n_layer,
        d_model=width,
        n_head=heads,
        n_kv_head=_setting(text, "num_key_value_heads") or heads,
        d_head=max(d_heads, default=width // heads),
        d_mlp=d_mlp + active // (3 * width * n_layer),
        qk_norm=any(name.endswith("q_norm") for name, _ in model.named_modules()),
        dropout=max(lora.dropout * (method != "full"), getattr(text, "resid_pdrop", 0)),
        attention_dropout=max(getattr(text, key, 0) or 0 for key in ("attention_dropout", "attn_pdrop")),
        fused_layers=has_llama_layers(base.config) and config.data.packing,
        attends_only=_attends_only(text),
        all_parameters=parameters,
        linear_parameters=sum(layer.weight.numel() for layer in layers.values()),
        active_expert_parameters=active,
        balanced_experts=max(map(len, stacks.values()), default=1) if balanced else 0,
        token_rows=token_rows,
        trainable_parameters=trainable,
        adapter_keys=tuple(lora_keys(base.adapter).items()) if base.adapter else (),
        trained_parts=_trained_parts(model, method, names, base),
        tied=is_tied(model),
        context=context,
        workload=workload,
    )


def _trained_parts(model: Any, method: str, names: list[str], base: Base) -> str:
    """In words, for a model of which that is not plain."""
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
        parts.append(f"the experts {'have' if EXPERTS in names else 'have no'} adapters")
        if method == "qlora":
            parts.append("they are not held in 4 bits")
    return "; ".join(parts)


def may_share(base: Base, config: TrainConfig) -> bool:
    """Whether shared prefixes can be exact, as far as the configs show. The model itself is probed later."""
    text = base.config.get_text_config()
    rates = [rate for key, rate in text.to_dict().items() if key.endswith(("_pdrop", "attention_dropout"))]
    drops = any(rates) or (config.lora.dropout and config.finetune.method != "full")
    balances = config.finetune.method == "full" and balancing_coefficient(base.config)
    return _attends_only(text) and not drops and not balances


def _attends_only(config: Any) -> bool:
    """Whether tokens meet only in attention, and in no convolution or recurrence."""
    kinds = set(getattr(config, "layer_types", None) or ())
    return kinds <= {"full_attention", "sliding_attention"} and bool(_setting(config, "num_attention_heads"))
