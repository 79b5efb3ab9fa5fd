"""Load a base model's weights, and give it adapters."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gptlab.config.schema import LoraConfig, Method
from gptlab.hf.base import Base, library, loading
from gptlab.hf.shape import linear_layers, target_names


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
        model = transformers.AutoModelForCausalLM.from_pretrained(
            **base.source,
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


def trained_weights(model: Any) -> dict[str, Tensor]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


@torch.no_grad()
def put_trained_weights(model: Any, state_dict: Mapping[str, Tensor]) -> None:
    """`state_dict` is a checkpoint's."""
    for name, parameter in trained_weights(model).items():
        parameter.copy_(state_dict[f"model.{name}"])
