"""The model card of an export."""

from typing import Any

import yaml

from gptlab import __version__
from gptlab.runs.folder import RunFolder
from gptlab.units import format_count


def model_card(run: RunFolder, name: str, model: Any, changes: list[str]) -> str:
    """It names no local path, since an export is often shared."""
    record, summary = run.record(), run.finished_summary() or {}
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
        "tokens trained on": summary and format_count(summary["tokens"]),
        "validation loss at the run's end": summary and f"{summary['val_loss']:.4f}",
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
