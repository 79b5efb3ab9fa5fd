"""What to do next: when a text is too small to train on from scratch, and when a run had time to spare."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gptlab.config.schema import DataConfig, TrainConfig
from gptlab.data.facts import DataFacts
from gptlab.planning.hyperparameters import rounded
from gptlab.reporting.terminal import command
from gptlab.runs.metrics import Metric
from gptlab.units import format_count

SMALL_TEXT_BYTES = 20_000_000
SUGGESTED_BASE = "HuggingFaceTB/SmolLM2-135M"
_SOURCE_KEYS = ("path", "hub", "hub_config", "hub_split", "format", "encoding", "text_field", "separator")


def small_text_advice(config: TrainConfig, data: DataFacts) -> str | None:
    """Advice to fine-tune instead, if the text is small. The advice ends with the command to run."""
    if config.base or config.init or data.text_bytes > SMALL_TEXT_BYTES:
        return None
    values = {key: getattr(config.data, key) for key in _SOURCE_KEYS}
    given = {key: value for key, value in values.items() if value != getattr(DataConfig, key)}
    if not (config.data.path or config.data.hub):  # a mix, or a corpus that has a name
        given = {"path": "YOUR_TEXT"}
    adapt = command("finetune", base=SUGGESTED_BASE, **{f"data.{key}": value for key, value in given.items()})
    return (
        f"From scratch, {format_count(data.text_bytes)} bytes of text give a model that imitates its look, "
        f"and makes no sense.\nTo write in its style, adapt a pretrained model:\n{adapt}"
    )


class Finding(NamedTuple):
    finding: str
    step: str  # what to do next


def metric_faults(summary: Mapping[str, Any], metrics: Sequence[Metric]) -> dict[str, Finding]:
    """A finding for each metric that ended below its floor, by the metric's name."""
    faults = {}
    for metric in metrics:
        value = summary.get(metric.val_key)
        if metric.floor and value is not None and value < metric.floor.value:
            finding = metric.sentence(metric.floor.finding, value, held_out=summary.get("held_out", True))
            faults[metric.name] = Finding(finding, metric.floor.remedy)
    return faults


def result_notes(summary: Mapping[str, Any], metrics: Sequence[Metric]) -> list[str]:
    """Notes on a finished run: which weights are its result, and whether more time would have helped."""
    notes, steps, step = [], summary.get("steps"), summary.get("result_step")
    earlier = bool(step and steps and step < steps)
    if summary.get("overfit"):
        remedy = "Add data, or train for less"
        if earlier and "epochs" in summary:
            remedy += f", as with train.epochs={rounded(summary['epochs'] * step / steps):g}"
        note = "The run overfitted: validation got worse while training got better."
        notes.append(note if "verdict" in summary else f"{note} {remedy}.")
    if earlier:
        last = f", at a loss of {summary['latest_val_loss']:.4f}" if "latest_val_loss" in summary else ""
        notes.append(f"The result is that of step {step:,}. weights=latest gives the last step's{last}.")
    if "verdict" not in summary:  # a verdict states these faults itself
        notes += [f"{fault.finding} {fault.step}" for fault in metric_faults(summary, metrics).values()]
    if summary.get("ended_early"):
        notes.append("The run ended before its time limit, since more epochs would not help. Add data.")
    return notes
