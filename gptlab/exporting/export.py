"""Write a run for other tools, whole or not at all, and check it before it gets its name."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import yaml

from gptlab import __version__
from gptlab.config.schema import ExportConfig
from gptlab.data.chat import Chat
from gptlab.errors import GptlabError, UserError
from gptlab.exporting.gguf_file import check_family, write_gguf
from gptlab.files import user_path, write_text
from gptlab.hf.base import library, pretrained
from gptlab.hf.model import HFModel
from gptlab.hf.results import write_adapter
from gptlab.inference.compression import measure, prune, quantize, run_samples, validation_samples
from gptlab.model.generation import TextModel
from gptlab.runs.checkpoints import load_for_use
from gptlab.runs.folder import RunFolder
from gptlab.runs.reading import Damage
from gptlab.staging import staged
from gptlab.tasks import task_for
from gptlab.tasks.sft import ChatPrompter
from gptlab.units import format_count

TOLERANCE = 1e-4  # on logits, as a share of the largest
_CHECKED_TOKENS = 16
_A_BUG = "so nothing was written. Please report this."


def export(run: RunFolder, config: ExportConfig) -> dict[str, Any]:
    target, task = _target(config), task_for(run.record().config)
    if config.format == "adapter" and not task.has_adapter(run.record().config):
        raise UserError(f"{run.path} is no LoRA run, so it has no adapter. Use format=hf.")
    if config.format == "adapter" and (config.prune or config.quantize):
        raise UserError("An adapter cannot be pruned or quantized. Use format=hf, which merges it.")
    if config.format == "hf" and config.quantize in ("f16", "q8_0"):
        raise UserError(f"quantize={config.quantize} is a GGUF type. Use format=gguf, or quantize=int8.")
    report: dict[str, Any] = {}
    with staged(target, folder=config.format != "gguf", label="export") as partial:
        if config.format == "adapter":
            write_adapter(run, config.weights, partial)
        else:
            report = _write_model(run, config, partial, target.resolve().name.removesuffix(".gguf"))
    files = sorted(target.iterdir()) if target.is_dir() else [target]
    written = {"files": [path.name for path in files], "size_bytes": sum(p.stat().st_size for p in files)}
    return {"to": str(target), "format": config.format, **written, **report}


@torch.no_grad()
def _write_model(run: RunFolder, config: ExportConfig, partial: Path, name: str) -> dict[str, Any]:
    task = task_for(settled := run.record().config)
    _, checkpoint = load_for_use(run, config.weights)
    network, tokenizer = task.as_stock(run, checkpoint)
    if config.format == "gguf":
        check_family(network.config)
    size = (1, min(_CHECKED_TOKENS, int(settled.train.seq_len)))
    ids, report = torch.randint(len(tokenizer), size, generator=torch.Generator().manual_seed(0)), {}
    expected = task.load(run, checkpoint, "cpu", merged=False).logits(ids)
    stock = TextModel(HFModel(network), ChatPrompter(Chat(tokenizer, ""), plain=True))
    int8 = config.format == "hf" and config.quantize == "int8"
    if config.prune or int8:
        _compare(stock.logits(ids), expected)
        train, val = run_samples(run) if config.prune else ([], validation_samples(run))
        report["before"] = measure(stock, val)
        if config.prune:
            prune(network, config.prune, train)
        if int8:
            recipe = library("transformers").TorchAoConfig(quantize(stock.model))
            # transformers' quantizer knows how torchao's tensors go into safetensors.
            network.hf_quantizer = library("transformers.quantizers").AutoHfQuantizer.from_config(recipe)
            network.config.quantization_config = recipe
        report["after"], expected = measure(stock, val), stock.logits(ids)
    if config.format == "gguf":
        _compare(stock.logits(ids), expected)
        write_gguf(partial, name, network, tokenizer, q8=config.quantize in ("int8", "q8_0"))
        return report

    generation = network.generation_config
    generation.pad_token_id = tokenizer.eos_token_id
    if not generation.do_sample:  # transformers will not save settings that have no effect
        generation.update(temperature=None, top_p=None, top_k=None, min_p=None)
    network.save_pretrained(partial)
    tokenizer.save_pretrained(partial)
    write_text(partial / "README.md", model_card(run, name, network, config))
    reloaded = pretrained("AutoModelForCausalLM", partial, dtype=torch.float32, device_map={"": "cpu"})
    text = tokenizer.decode(ids[0])
    if pretrained("AutoTokenizer", partial)(text)["input_ids"] != tokenizer(text)["input_ids"]:
        raise GptlabError(f"The exported tokenizer gives other ids than the run's, {_A_BUG}")
    difference = _compare(replace(stock, model=HFModel(reloaded)).logits(ids), expected)
    return report | {"logit_difference": difference}


def _compare(actual: torch.Tensor, expected: torch.Tensor) -> float:
    difference = float((actual - expected).abs().max())
    if not difference <= TOLERANCE * max(1.0, float(expected.abs().max())):
        raise GptlabError(f"The export's logits differ from the run's by {difference:.2g}, {_A_BUG}")
    return difference


def _target(config: ExportConfig) -> Path:
    if not config.to:
        raise UserError("No destination is named. Give to=, as in to=my-model.")
    path = user_path(config.to)
    if config.format == "gguf" and path.suffix != ".gguf":
        path = path / "model.gguf" if path.is_dir() else path.with_name(f"{path.name}.gguf")
    return path


def model_card(run: RunFolder, name: str, model: Any, config: ExportConfig) -> str:
    """It names no local path, since an export is often shared."""
    record, damage = run.record(), Damage()
    summary = damage.summary(run)
    damage.warn()
    ended = summary if summary.get("status") == "finished" else {}
    described = config.weights in ("auto", ended.get("result_weights", "latest"))
    front = {"library_name": "transformers", "pipeline_tag": "text-generation", "tags": ["gptlab"]}
    origin, hub_base = task_for(record.config).origin(record)
    if hub_base:
        front["base_model"] = hub_base
    changes = [f"{config.prune:.0%} of the MLP channels pruned"] * bool(config.prune)
    changes += ["int8 weights"] * (config.quantize == "int8")
    facts = {
        "architecture": model.config.model_type,
        "parameters": format_count(sum(parameter.numel() for parameter in model.parameters())),
        "context in training": f"{record.config.train.seq_len:,} tokens",
        "tokens trained on": "tokens" in ended and format_count(ended["tokens"]),
        "validation loss": described and "val_loss" in ended and f"{ended['val_loss']:.4f}",
        "changed after training": ", ".join(changes),
    }
    table = "".join(f"| {label} | {value} |\n" for label, value in facts.items() if value)
    return (
        f"---\n{yaml.safe_dump(front)}---\n\n# {name}\n\n"
        f"A language model {origin} with gptlab {__version__}.\n\n| | |\n|---|---|\n{table}\n"
        "```python\nfrom transformers import AutoModelForCausalLM, AutoTokenizer\n\n"
        f"model = AutoModelForCausalLM.from_pretrained({name!r})\n"
        f"tokenizer = AutoTokenizer.from_pretrained({name!r})\n```\n"
    )
