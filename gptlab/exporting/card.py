"""An export's model card. It names no local path, since an export is often shared."""

import re
from typing import TYPE_CHECKING

import yaml

from gptlab import __version__
from gptlab.config.schema import ExportConfig, Method
from gptlab.errors import printable
from gptlab.exporting.shipped import Shipped
from gptlab.hf.weights import QLORA_QUANTIZATION
from gptlab.runs.folder import RunFolder
from gptlab.runs.reading import Damage
from gptlab.tasks import task_for
from gptlab.units import format_count

if TYPE_CHECKING:
    from transformers import PreTrainedModel

CARD = "README.md"
_LIBRARIES = {"hf": "transformers", "adapter": "peft"}


def model_card(
    run: RunFolder,
    name: str,
    network: "PreTrainedModel",
    config: ExportConfig,
    shipped: Shipped,
    commands: list[str],
    hub_base: str | None,
) -> str:
    """`hub_base` is the name of the run's base model, if that model is on the Hub."""
    record = run.record()
    front_matter = {
        "library_name": _LIBRARIES.get(config.format, "gguf"),
        "pipeline_tag": "text-generation",
        "tags": ["gptlab"],
    }
    if hub_base:
        front_matter["base_model"] = hub_base
    kind = "An adapter for a language model," if config.format.endswith("adapter") else "A language model"
    facts = _facts(run, network, config) | {"temperature": f"{shipped.temperature:g}"}
    parts = [
        f"---\n{yaml.safe_dump(front_matter)}---",
        f"# {name}",
        f"{kind} {task_for(record.config).origin(record.config)} with gptlab {__version__}.",
        "\n".join(["| | |", "|---|---|", *(f"| {label} | {value} |" for label, value in facts.items())]),
    ]
    if config.format in _LIBRARIES:
        code = _loading_code(config, config.push or name, hub_base, network, record.config.finetune.method)
        parts.append(_fenced(code, "python"))
    else:
        parts.append(_fenced("\n".join(commands), "sh"))
    for prompt in shipped.system_prompts:
        parts.append("Its chat template holds this system prompt, which all of the training examples had:")
        parts.append(_fenced(printable(prompt), "text"))
    return "\n\n".join(parts) + "\n"


def _facts(run: RunFolder, network: "PreTrainedModel", config: ExportConfig) -> dict[str, str]:
    damage = Damage()
    summary = damage.summary(run)
    damage.warn()
    finished = summary if summary.get("status") == "finished" else {}
    facts = {
        "architecture": network.config.model_type,
        "parameters": format_count(sum(parameter.numel() for parameter in network.parameters())),
        "context in training": f"{run.record().config.train.seq_len:,} tokens",
    }
    if "tokens" in finished:
        facts["tokens trained on"] = format_count(finished["tokens"])
    if "val_loss" in finished and config.weights in ("auto", finished.get("result_weights", "latest")):
        facts["validation loss"] = f"{finished['val_loss']:.4f}"
    changes = []
    if config.prune:
        changes.append(f"{config.prune:.0%} of the MLP channels pruned")
    if (stored_as := config.quantize or config.dtype) not in ("auto", "fp32"):
        changes.append(f"{stored_as} weights")
    if changes:
        facts["changed after training"] = ", ".join(changes)
    return facts


def _loading_code(
    config: ExportConfig, place: str, hub_base: str | None, network: "PreTrainedModel", method: Method
) -> str:
    if config.format == "hf":
        lines = [
            "import transformers\n",
            f"model = transformers.AutoModelForCausalLM.from_pretrained({place!r})",
        ]
    elif hub_base:
        lines = [
            "import peft, transformers\n",
            f"model = peft.AutoPeftModelForCausalLM.from_pretrained({place!r}{_base_options(method)})",
        ]
    else:
        lines = [
            "import peft, transformers\n",
            "# BASE is the folder of the model that it was tuned from.",
            *adapter_loading_lines("BASE", place, network, method),
        ]
    lines.append(f"tokenizer = transformers.AutoTokenizer.from_pretrained({place!r})")
    if config.format == "adapter":  # peft would keep the base's generation config
        lines.append(f"model.generation_config = transformers.GenerationConfig.from_pretrained({place!r})")
    return "\n".join(lines)


def adapter_loading_lines(
    base_place: str, place: str, network: "PreTrainedModel", method: Method
) -> list[str]:
    """Python that loads a base, resizes it for any tokens that the run added, and attaches the adapter."""
    return [
        f"base = transformers.AutoModelForCausalLM.from_pretrained({base_place!r}{_base_options(method)})",
        f"base.resize_token_embeddings({len(network.get_input_embeddings().weight)})",
        f"model = peft.PeftModel.from_pretrained(base, {place!r})",
    ]


def _base_options(method: Method) -> str:
    """A QLoRA adapter was trained on the 4-bit base, so the base must be loaded in 4 bits again."""
    if method != "qlora":
        return ""
    settings = ", ".join(f"{key}={value!r}" for key, value in QLORA_QUANTIZATION.items())
    return f", quantization_config=transformers.BitsAndBytesConfig({settings})"


def _fenced(text: str, language: str) -> str:
    """The fence is longer than any run of backticks in the text, which therefore stays text."""
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{language}\n{text}\n{fence}"
