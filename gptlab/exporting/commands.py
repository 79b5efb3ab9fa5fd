"""The commands that an export prints, which serve it to an OpenAI client."""

import json
from pathlib import Path

from gptlab.config.schema import TrainConfig
from gptlab.exporting import llama_cpp
from gptlab.exporting.card import adapter_loading_lines
from gptlab.exporting.gguf_file import DIRECT_TYPES
from gptlab.exporting.modelfile import MODELFILE, model_name
from gptlab.hardware.builds import command
from gptlab.hf.base import Base
from gptlab.hf.layers import outline

_VLLM_RANKS = (8, 16, 32, 64, 128, 256)  # the values that --max-lora-rank takes


def for_ollama(folder: Path, name: str) -> list[str]:
    name = model_name(name)
    return [command("ollama", "create", name, "-f", folder / MODELFILE), command("ollama", "run", name)]


def for_gguf(file: Path, context: int, temperature: float | None) -> list[str]:
    """`temperature` is None for a file that holds its sampling settings."""
    options = llama_cpp.server_options(context)
    if temperature is not None:
        options += llama_cpp.sampling_options(temperature)
    return [command("llama-server", "-m", file, *options)]


def for_gguf_adapter(file: Path, context: int, temperature: float) -> list[str]:
    options = [*llama_cpp.server_options(context), *llama_cpp.sampling_options(temperature)]
    options += ["--chat-template-file", str(file.with_suffix(".jinja"))]
    return [command("llama-server", "-m", "BASE.gguf", "--lora", file, *options)]


def for_hf(folder: Path, temperature: float) -> list[str]:
    return [command("vllm", "serve", folder, *_vllm_sampling(temperature))]


def for_adapter(folder: Path, name: str, base: Base, config: TrainConfig, temperature: float) -> list[str]:
    """vLLM's command, or else one that loads the adapter with peft.

    vLLM takes neither DoRA nor trained embedding rows, and would not quantize the base as QLoRA did.
    """
    method = config.finetune.method
    has_token_rows = base.trained_tokens or (base.adapter or {}).get("trainable_token_indices")
    is_dora = base.adapter.get("use_dora") if base.adapter else config.lora.dora
    if has_token_rows or is_dora or method == "qlora":
        lines = adapter_loading_lines(base.place, str(folder), outline(base), method)
        return [command("python", "-c", "; ".join(["import peft, transformers", *lines]))]
    max_rank = min((rank for rank in _VLLM_RANKS if rank >= config.lora.rank), default=config.lora.rank)
    lora = ("--enable-lora", "--lora-modules", f"{model_name(name)}={folder}", "--max-lora-rank", max_rank)
    return [command("vllm", "serve", base.place, *lora, "--tokenizer", folder, *_vllm_sampling(temperature))]


def for_converter(folder: Path, file: Path, gguf_type: str) -> list[str]:
    """The llama.cpp commands that make a GGUF file from an `hf` export."""
    convert = ("python", "llama.cpp/convert_hf_to_gguf.py", folder)
    if gguf_type in DIRECT_TYPES:
        return [command(*convert, "--outtype", gguf_type, "--outfile", file)]
    unquantized = file.with_suffix(".f16.gguf")
    return [
        command(*convert, "--outtype", "f16", "--outfile", unquantized),
        command("llama-quantize", unquantized, file, gguf_type),
    ]


def _vllm_sampling(temperature: float) -> list[str]:
    """vLLM ignores `do_sample` and an adapter's generation config, so the command gives the temperature."""
    settings = json.dumps({"temperature": temperature})
    return ["--generation-config", "vllm", "--override-generation-config", settings]
