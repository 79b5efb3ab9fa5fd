"""A base model's layers: count them from its config, load their weights, and give them adapters."""

from typing import Any

import torch
from torch import nn

from gptlab.config.schema import LoraConfig, Method, TrainConfig
from gptlab.errors import UserError, did_you_mean
from gptlab.hf.base import Base, library, loading, pretrained
from gptlab.model.spec import BaseShape


def outline(base: Base) -> Any:
    """The model with no weights."""
    with loading(f"base={base.name}"), torch.device("meta"):
        return library("transformers").AutoModelForCausalLM.from_config(base.config, trust_remote_code=False)


def linear_layers(model: nn.Module) -> dict[str, Any]:
    """All but the output layer. GPT-2's are of a class of their own."""
    kinds = (nn.Linear, library("transformers").pytorch_utils.Conv1D)
    head = model.get_output_embeddings()  # type: ignore[operator]
    return {name: own for name, own in model.named_modules() if isinstance(own, kinds) and own is not head}


def target_names(model: nn.Module, targets: str) -> list[str]:
    """The last parts of the names of the layers that get adapters."""
    known = sorted({name.rpartition(".")[2] for name in linear_layers(model)})
    if targets in ("all", "all-linear"):
        return known
    wanted = [name.strip(" '\"") for name in targets.strip("[]").replace(";", ",").split(",")]
    for name in wanted:
        if name not in known:
            raise UserError(
                f"lora.targets names {name}, which the model lacks.{did_you_mean(name, known)} It has "
                f"{', '.join(known)}."
            )
    return wanted


def base_shape(base: Base, config: TrainConfig, **of_examples: Any) -> BaseShape:
    model = outline(base)
    text, layers, method = base.config.get_text_config(), linear_layers(model), config.finetune.method
    parameters = trainable = sum(parameter.numel() for parameter in model.parameters())
    if method != "full":
        names = target_names(model, config.lora.targets)
        adapted = (layer for name, layer in layers.items() if name.rpartition(".")[2] in names)
        trainable = config.lora.rank * sum(sum(layer.weight.shape) for layer in adapted)
    vocab_size, width = model.get_output_embeddings().weight.shape
    heads = getattr(text, "num_attention_heads", None) or 1
    return BaseShape(
        name=base.name,
        method=method,
        arch="modern" if any("gate" in name for name in layers) else "gpt2",
        vocab_size=vocab_size,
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
        tied=model.get_output_embeddings().weight is model.get_input_embeddings().weight,
        **of_examples,
    )


def may_share(base: Base, config: TrainConfig) -> bool:
    """Whether shared prefixes can be exact, as far as the configs show. The model itself is probed later."""
    text = base.config.get_text_config()
    rates = [rate for key, rate in text.to_dict().items() if key.endswith(("_pdrop", "attention_dropout"))]
    attends = all(
        kind in ("full_attention", "sliding_attention") for kind in getattr(text, "layer_types", None) or ()
    )
    drops = any(rates) or (config.lora.dropout and config.finetune.method != "full")
    return attends and hasattr(text, "num_attention_heads") and not drops


def load_weights(base: Base, method: Method, dtype: torch.dtype, device: str) -> Any:
    """Straight onto the device in its final type, so the host never holds a second copy."""
    transformers, options = library("transformers"), {}
    if method == "qlora":
        library("bitsandbytes")
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=dtype,
        )
    with loading(f"the weights of base={base.name}"):
        model = pretrained(
            "AutoModelForCausalLM",
            base.place,
            revision=base.revision,
            dtype=torch.float32 if method == "full" else dtype,
            device_map={"": torch.cuda.current_device() if device == "cuda" else device},
            **options,
        )
    for layer in model.modules():
        # With this set, one pass in eval mode repacks the weights, and no gradient passes after that.
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False
    return model


def adapter_config(model: Any, lora: LoraConfig, place: str, revision: str | None = None) -> Any:
    return library("peft").LoraConfig(
        task_type="CAUSAL_LM",
        base_model_name_or_path=place,
        revision=revision,
        r=lora.rank,
        lora_alpha=2 * lora.rank if lora.alpha == "auto" else lora.alpha,
        lora_dropout=lora.dropout,
        target_modules=target_names(model, lora.targets),
        fan_in_fan_out=any(type(layer).__name__ == "Conv1D" for layer in linear_layers(model).values()),
    )


def add_adapters(model: Any, lora: LoraConfig) -> Any:
    """In place. Returns peft's wrapper, which is needed only to merge them."""
    with loading("adapters for this model"):
        return library("peft").get_peft_model(model, adapter_config(model, lora, model.name_or_path))
