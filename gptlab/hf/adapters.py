"""LoRA adapters through peft: which layers get them, and adding, loading and merging them."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from gptlab.config.schema import LoraConfig
from gptlab.errors import UserError, did_you_mean
from gptlab.extras import library
from gptlab.hf.base import Base, loading
from gptlab.hf.experts import adaptable_experts
from gptlab.hf.layers import (
    EXPERTS,
    active_experts,
    end_names,
    expert_matrices,
    is_tied,
    linear_layers,
    outline,
    text_prefix,
)
from gptlab.hf.token_rows import token_adapter, without_rows

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# Mamba's kernels read these layers' weights without calling them, so an adapter would have no effect.
_MAMBA_BYPASSES = ("out_proj", "dt_proj")
_MAMBAS = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")


def target_names(model: PreTrainedModel, lora: LoraConfig) -> list[str]:
    """The last parts of the names of the layers that get adapters, and `experts` if those do."""
    known = sorted({name.rpartition(".")[2] for name in linear_layers(model)})
    if model.config.model_type in _MAMBAS:
        known = [name for name in known if name not in _MAMBA_BYPASSES]
    experts = [EXPERTS] if expert_matrices(model) else []
    if lora.targets in ("all", "all-linear"):
        adapts_experts = lora.experts and not (lora.dropout or lora.dora)  # peft has neither for experts
        return known + experts if adapts_experts else known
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
    if EXPERTS in wanted and lora.dora:
        raise UserError("peft has no DoRA for experts. Drop lora.dora, or experts from lora.targets.")
    return wanted


def expert_rank(model: PreTrainedModel, lora: LoraConfig) -> int:
    """A token passes several experts, whose ranks add up to `lora.rank`."""
    return max(1, lora.rank // active_experts(model))


def lora_keys(adapter: Mapping[str, Any]) -> dict[str, Any]:
    """gptlab's `lora` keys, as an adapter's peft config sets them."""
    names = {"rank": "r", "alpha": "lora_alpha", "dropout": "lora_dropout"}
    keys = {key: adapter[name] for key, name in names.items() if name in adapter}
    switches = {"experts": "target_parameters", "dora": "use_dora", "rslora": "use_rslora"}
    return keys | {key: bool(adapter.get(name)) for key, name in switches.items()}


def changes_base_weights(adapter: Mapping[str, Any]) -> bool:
    """PiSSA and its like subtract the adapter's initial value from the base each time that it is loaded."""
    return str(adapter.get("init_lora_weights")).lower().startswith(("pissa", "olora", "loftq"))


def adapter_config(base: Base, lora: LoraConfig) -> Any:
    """peft's config: that of the adapter which comes with the base, or else one made from `lora`."""
    return _given_config(base, base.adapter) if base.adapter else _new_config(base, lora)


def _given_config(base: Base, adapter: dict[str, Any]) -> Any:
    changes: dict[str, Any] = {"base_model_name_or_path": base.place, "revision": base.revision}
    # A run's adapter was trained on the base as it is stored. Only a given folder's may change the base.
    if "init_lora_weights" in adapter and not (base.adapter_place and changes_base_weights(adapter)):
        changes["init_lora_weights"] = True
    with loading("the adapter's config"):
        return library("peft").PeftConfig.from_peft_type(**adapter | changes)


def _new_config(base: Base, lora: LoraConfig) -> Any:
    model = outline(base)
    names = target_names(model, lora)
    alpha = 2 * lora.rank if lora.alpha == "auto" else lora.alpha
    stacks = []
    if EXPERTS in names:
        stacks = sorted({".".join(name.split(".")[-2:]) for name in expert_matrices(model)})
    layers: list[str] | str = [name for name in names if name != EXPERTS]
    if layers and base.text_only and (prefix := text_prefix(model)):  # an image encoder has a q_proj too
        layers = rf"{re.escape(prefix)}(.*\.)?({'|'.join(layers)})"
    rank, causal = expert_rank(model, lora), base.loader == "AutoModelForCausalLM"
    expert_alpha = alpha * rank / lora.rank  # which gives the experts' adapters the others' scale
    if lora.rslora:
        expert_alpha = alpha * math.sqrt(rank / lora.rank)
    embedding, head = end_names(model)
    tables = [embedding] if is_tied(model) else [embedding, head]  # peft ties the rows of tied ones itself
    token_rows = {name: list(base.trained_tokens) for name in tables} if base.trained_tokens else None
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
        use_dora=lora.dora,
        use_rslora=lora.rslora,
        target_modules=layers,
        target_parameters=stacks or None,
        trainable_token_indices=token_rows,
        rank_pattern=dict.fromkeys(stacks, rank),
        alpha_pattern=dict.fromkeys(stacks, expert_alpha),
        fan_in_fan_out=any(type(layer).__name__ == "Conv1D" for layer in linear_layers(model).values()),
    )


def add_adapters(model: PreTrainedModel, base: Base, lora: LoraConfig) -> Any:
    """Add adapters in place. Returns peft's wrapper, which is needed only to merge them."""
    if model.device.type == "meta" or not (base.adapter_place and Path(base.adapter_place).is_dir()):
        base = replace(base, adapter_place=None)
    config = adapter_config(base, lora)
    with loading("adapters for this model"), adaptable_experts(model):
        wrapper = library("peft").get_peft_model(model, config)
    if base.adapter_place:
        _load_adapter(wrapper, base.adapter_place)
    return wrapper


def _load_adapter(wrapper: Any, folder: str) -> None:
    """Refuse a file with missing or extra weights. peft would keep their initial values, or ignore them."""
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
    # Adapters on an encoder of images have no effect on text.
    if unused := [key for key in report.unexpected_keys if "lora_" in key and prefix in key]:
        raise UserError(f"The adapter in {folder} has {unused[0]}, for which its base has no place. {remedy}")


def merge_adapters(wrapper: Any) -> PreTrainedModel:
    """The model with no layer of peft's left. Tied embeddings that the adapters make differ are untied."""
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
