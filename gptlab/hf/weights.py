"""Load a base model's weights, however they are stored, and ask them what the config does not say."""

import copy
import logging
from pathlib import Path
from typing import Any, cast

import torch

from gptlab.config.schema import Method
from gptlab.data.cache import build_once, cache_key
from gptlab.data.chat import Chat
from gptlab.errors import UserError
from gptlab.files import read_versioned, write_json
from gptlab.hf.base import WIDENED, Base, library, loading, pretrained

log = logging.getLogger(__name__)

_PROBE_FILE, _PROBE_VERSION = "probe.json", 1


def load_weights(base: Base, method: Method, dtype: torch.dtype | str, device: str, **options: Any) -> Any:
    """Straight onto the device in its final type, so the host never holds a second copy."""
    transformers = library("transformers")
    if base.quantization == "bitsandbytes" or method == "qlora":
        library("bitsandbytes")
    if widening := WIDENED.get(base.quantization or ""):
        options["quantization_config"] = getattr(transformers, widening)(dequantize=True)
    elif method == "qlora" and not base.quantization:
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=dtype,
        )
    with loading(f"the weights of base={base.name}"):
        model = pretrained(
            base.loader,
            base.place,
            revision=base.revision,
            dtype=dtype,
            device_map={"": torch.cuda.current_device() if device == "cuda" else device},
            **options,
        )
    if base.quantization == "torchao":
        del model.config.quantization_config
        model.hf_quantizer, model.is_quantized, model._weight_conversions = None, False, None
    for layer in model.modules():
        if type(weight := getattr(layer, "weight", None)).__module__.startswith("torchao"):
            layer.weight = torch.nn.Parameter(cast(Any, weight).dequantize().to(model.dtype))
        # With this set, one pass in eval mode repacks the weights, and no gradient passes after that.
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False
        # A base that is stored in 4 bits names a type of its own, which the card may lack.
        if type(layer).__name__ == "Linear4bit" and isinstance(dtype, torch.dtype):
            layer.compute_dtype, layer.compute_type_is_set = dtype, True
    return model


def is_quantized(model: Any) -> bool:
    return getattr(model.config, "quantization_config", None) is not None


def dequantized(model: Any, base: Base, dtype: torch.dtype) -> Any:
    """For merging. Added to quantized weights, an adapter's small changes would be rounded away."""
    if not is_quantized(model):
        return model
    try:
        return model.dequantize(dtype=dtype).to(dtype)
    except NotImplementedError as error:
        raise UserError(
            f"base={base.name} is stored as {base.quantization}, into which an adapter cannot be merged. "
            "Use the adapter as it is, with format=adapter."
        ) from error


def as_causal_lm(model: Any, base: Base) -> Any:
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


def choose_chat(base: Base, template: str = "auto", *, download: bool = True) -> Chat:
    """Without `download`, a model whose weights are not here is not asked whether it ends its turns."""

    def ask(texts: list[list[int]]) -> float | None:
        @torch.no_grad()
        def write(folder: Path) -> None:
            log.info("Asking %s whether it ends its turns, which its config does not say", base.name)
            model = load_weights(base, "lora", "auto", "cpu", local_files_only=not download)
            with loading(f"base={base.name}"):
                known = max(map(max, texts)) < len(model.get_input_embeddings().weight)
                scores = [model(input_ids=torch.tensor([ids[:-1]])).logits[0, -1] for ids in texts * known]
            chances = [
                float(own.float().softmax(0)[ids[-1]]) for own, ids in zip(scores, texts, strict=False)
            ]
            write_json(
                folder / _PROBE_FILE, {"format_version": _PROBE_VERSION, "chance": sum(chances) / len(texts)}
            )

        try:
            key = cache_key(f"{base.digest() or (base.place, base.revision)} {texts}")
            folder, _ = build_once(
                "probes", key, write, check=lambda own: read_versioned(own / _PROBE_FILE, _PROBE_VERSION)
            )
        except UserError as error:
            log.log(logging.WARNING if download else logging.DEBUG, "%s", error)
            return None
        return read_versioned(folder / _PROBE_FILE, _PROBE_VERSION)["chance"]

    chat = Chat.choose(base.tokenizer(), base.end_tokens(), template, ask)
    if chat.origin.startswith("a plain one"):
        _space_after_special_tokens(chat.tokenizer)
    return chat


def _space_after_special_tokens(tokenizer: Any) -> None:
    """If it puts one before a text. Such a base met one after each start token, and llama.cpp adds them."""
    splitter = tokenizer.backend_tokenizer.pre_tokenizer if tokenizer.is_fast else None
    if splitter and getattr(splitter, "prepend_scheme", None) == "first":
        splitter.prepend_scheme = "always"
        tokenizer.legacy = tokenizer.init_kwargs["legacy"] = True
