"""Write a run for other tools, whole or not at all, and check it before it gets its name."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
import yaml

from gptlab import __version__
from gptlab.config.schema import ExportConfig
from gptlab.errors import GptlabError, UserError
from gptlab.exporting.gguf_file import check_family, write_gguf
from gptlab.files import user_path, write_text
from gptlab.hf.base import library
from gptlab.hf.chat import Chat
from gptlab.hf.tuned import as_stock, load_tuned, write_adapter
from gptlab.inference import shrinking
from gptlab.inference.loading import load_run
from gptlab.inference.models import AnyModel, TunedModel
from gptlab.runs.checkpoints import load_checkpoint
from gptlab.runs.folder import RunFolder
from gptlab.runs.index import CheckpointIndex
from gptlab.runs.reading import Damage
from gptlab.staging import staged
from gptlab.units import format_count

TOLERANCE = 1e-4  # on logits, as a share of the largest
_CHECKED_TOKENS = 16


def export(run: RunFolder, config: ExportConfig) -> dict[str, Any]:
    target, method = (
        _target(config),
        run.record().get("base") and run.record()["settled"]["finetune"]["method"],
    )
    if config.format == "adapter" and method not in ("lora", "qlora"):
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
    size_bytes = sum(path.stat().st_size for path in files)
    return {
        "to": str(target),
        "format": config.format,
        "files": [p.name for p in files],
        "size_bytes": size_bytes,
        **report,
    }


def _write_model(run: RunFolder, config: ExportConfig, partial: Path, name: str) -> dict[str, Any]:
    checkpoint, tuned = (
        load_checkpoint(CheckpointIndex(run.checkpoints), config.weights)[1],
        run.record().get("base"),
    )
    network, tokenizer = as_stock(run, checkpoint)
    if config.format == "gguf":
        check_family(network.config)
    stock, report = TunedModel(network, None, Chat(tokenizer, ""), plain=True), {}
    own: AnyModel = (
        replace(stock, model=load_tuned(run, checkpoint["state_dict"], "cpu", merged=False)[0])
        if tuned
        else load_run(run, config.weights)
    )
    ids = torch.randint(
        len(tokenizer),
        (1, min(_CHECKED_TOKENS, run.record()["settled"]["train"]["seq_len"])),
        generator=torch.Generator().manual_seed(0),
    )
    expected = _logits(own, ids)
    del own
    int8 = config.format == "hf" and config.quantize == "int8"
    if config.prune or int8:
        _compare(_logits(stock, ids), expected)
        train, val = shrinking.run_samples(run) if config.prune else ([], shrinking.validation_samples(run))
        report["before"] = asdict(shrinking.measure(stock, val))
        if config.prune:
            shrinking.prune(network, config.prune, train)
        if int8:
            shrinking.quantise(network)
            network.config.quantization_config = library("transformers").TorchAoConfig(
                shrinking.int8_config()
            )
        report["after"], expected = asdict(shrinking.measure(stock, val)), _logits(stock, ids)
    if config.format == "gguf":
        _compare(_logits(stock, ids), expected)
        write_gguf(partial, name, network, tokenizer, q8=config.quantize in ("int8", "q8_0"))
        return report

    network.generation_config.pad_token_id = network.generation_config.eos_token_id = tokenizer.eos_token_id
    changes = [f"{config.prune:.0%} of the MLP channels pruned"] * bool(config.prune) + [
        "int8 weights"
    ] * int8
    _save(network, partial, int8=int8)
    tokenizer.save_pretrained(partial)
    write_text(partial / "README.md", model_card(run, name, network, changes))
    transformers = library("transformers")
    reloaded = transformers.AutoModelForCausalLM.from_pretrained(
        partial, dtype=torch.float32, device_map={"": "cpu"}
    )
    text = tokenizer.decode(ids[0])
    if transformers.AutoTokenizer.from_pretrained(partial)(text)["input_ids"] != tokenizer(text)["input_ids"]:
        raise GptlabError(
            "The exported tokenizer gives other ids than the run's, so nothing was written. Please report "
            "this."
        )
    return report | {"logit_difference": _compare(_logits(replace(stock, model=reloaded), ids), expected)}


def _save(network: Any, folder: Path, *, int8: bool) -> None:
    if int8:  # transformers' quantizer knows how torchao's tensors go into safetensors
        network.hf_quantizer = library("transformers.quantizers").AutoHfQuantizer.from_config(
            network.config.quantization_config
        )
    network.save_pretrained(folder)


@torch.no_grad()
def _logits(model: AnyModel, ids: torch.Tensor) -> torch.Tensor:
    return model.logits(ids)


def _compare(actual: torch.Tensor, expected: torch.Tensor) -> float:
    difference = float((actual - expected).abs().max())
    if not difference <= TOLERANCE * max(1.0, float(expected.abs().max())):
        raise GptlabError(
            f"The export's logits differ from the run's by {difference:.2g}, so nothing was written. "
            "Please report this."
        )
    return difference


def _target(config: ExportConfig) -> Path:
    if not config.to:
        raise UserError("No destination is named. Give to=, as in to=my-model.")
    path = user_path(config.to)
    if config.format == "gguf" and path.suffix != ".gguf":
        path = path / "model.gguf" if path.is_dir() else path.with_name(f"{path.name}.gguf")
    return path


def model_card(run: RunFolder, name: str, model: Any, changes: list[str]) -> str:
    """It names no local path, since an export is often shared."""
    record, damage = run.record(), Damage()
    summary = damage.summary(run)
    damage.warn()
    ended = summary if summary.get("status") == "finished" else {}
    front = {"library_name": "transformers", "pipeline_tag": "text-generation", "tags": ["gptlab"]}
    origin = f"trained with gptlab {__version__}"
    if base := record.get("base"):
        origin = f"fine-tuned ({record['settled']['finetune']['method']}) with gptlab {__version__}"
        if base["digest"] is None:  # from the Hub
            front["base_model"] = base["name"]
    facts = {
        "architecture": model.config.model_type,
        "parameters": format_count(sum(parameter.numel() for parameter in model.parameters())),
        "context in training": f"{record['settled']['train']['seq_len']:,} tokens",
        "tokens trained on": "tokens" in ended and format_count(ended["tokens"]),
        "validation loss at the run's end": "val_loss" in ended and f"{ended['val_loss']:.4f}",
        "changed after training": ", ".join(changes),
    }
    table = "".join(f"| {label} | {value} |\n" for label, value in facts.items() if value)
    return (
        f"---\n{yaml.safe_dump(front)}---\n\n# {name}\n\nA language model {origin}.\n\n| | "
        f"|\n|---|---|\n{table}\n"
        "```python\nfrom transformers import AutoModelForCausalLM, AutoTokenizer\n\n"
        f"model = AutoModelForCausalLM.from_pretrained({name!r})\ntokenizer = "
        f"AutoTokenizer.from_pretrained({name!r})\n```\n"
    )
