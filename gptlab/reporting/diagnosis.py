"""A diagnosis as a checklist, and the table of what fits where, for the terminal and for the manual."""

import sys
from collections.abc import Sequence
from dataclasses import asdict
from itertools import product
from typing import Any

from gptlab.config.compose import TRAIN, compose
from gptlab.data.tokens import DataFacts
from gptlab.diagnosis.diagnosis import Diagnosis
from gptlab.diagnosis.table import MODELS, TIERS, what_fits
from gptlab.hardware.cards import imagine
from gptlab.planning.fitting import DoesNotFit
from gptlab.planning.plan import plan
from gptlab.planning.settings import Memory
from gptlab.reporting.checklist import plan_lines
from gptlab.reporting.terminal import print_table
from gptlab.tasks.pretrain import Pretrain
from gptlab.units import format_bytes, format_count, format_duration

FITS_LEGEND = (
    "Micro-batch size, and the estimated peak memory. R: with gradient checkpointing. O: with offload."
)
_PARTS = {
    "tokens": "the data",
    "checkpoint": "checkpoint copy",
    "optimizer": "optimizer state",
    "loss": "loss chunks",
}

_OPENING = """\
# What fits where

`make docs` writes this page from the planner, for GPT-2's vocabulary, a large corpus, bf16 and the default
optimizer. `gptlab diagnose table=true` gives it for your own data and settings. Any global batch size
fits, since gradient accumulation cuts a step into micro-batches.
"""
_SCALING = """\
## Several GPUs

Tokens a second on H100s, 8 to a machine, in steps of 2,048 × 1,024 tokens. **These are estimates** from the
[communication model](parallel.md#the-communication-model); nothing here was measured on several GPUs.
In brackets is the share of perfect scaling.
"""
_GLOBAL_BATCH_SIZE = 2048
_CORPUS = DataFacts.assumed(tokens=10**10, val_tokens=2 * 10**6, vocab_size=50257)


def print_diagnosis(found: Diagnosis) -> None:
    for section, checks in found.sections.items():
        print(section)
        for check in checks:
            print(f"  [{' ok ' if check.ok else 'FAIL'}] {check.name:<15}{check.finding}")
            if check.remedy:
                print(f"{'':<24}{check.remedy}")
    where = f"Plan for {found.hardware.name}"
    where += "" if found.present else " (not here, so all of it is an estimate)"
    if isinstance(found.refusal, DoesNotFit):
        print(f"{where}: it does not fit, even at its smallest")
        _print_memory(found.refusal.memory, found.refusal.problem.capacity_bytes)
    if (plan := found.plan) is None:
        return
    print(where)
    for label, line in plan_lines(plan).items():
        print(f"  {label:<11}{line}")
    _print_memory(plan.memory, plan.capacity_bytes)
    speed, time = f"{format_count(plan.tokens_per_second)} tokens/s", format_duration(plan.seconds)
    if found.speed_range:
        low, high = found.speed_range
        speed = f"about {speed}, from {format_count(low)} to {format_count(high)}"
        shortest, longest = (format_duration(plan.at_rate(rate).seconds) for rate in (high, low))
        time = time if shortest == longest else f"about {time}, from {shortest} to {longest}"
    print(f"  {'speed':<11}{speed} ({found.speed_basis})\n  {'time':<11}{time}")


def _print_memory(memory: Memory, capacity_bytes: int) -> None:
    print(f"  {'memory':<11}{format_bytes(memory.total)} of {format_bytes(capacity_bytes)} (an estimate)")
    for part, size in asdict(memory).items():
        if size:
            bar = "#" * round(30 * size / max(capacity_bytes, memory.total))
            print(f"{'':<13}{_PARTS.get(part, part):<16}{format_bytes(size):>9}  {bar}".rstrip())


def fits_rows(cells: list[dict[str, Any]]) -> tuple[list[str], list[list[str]]]:
    def shown(cell: dict[str, Any]) -> str:
        if not cell["fits"]:
            return "no"
        marks = " R" * bool(cell["recompute"]) + " O" * cell["offload"]
        return f"{cell['batch_size']}{marks}, {format_bytes(cell['memory_bytes'])}"

    rows = []
    for model in MODELS:
        own = [cell for cell in cells if cell["model"] == model]
        context = next((f"{cell['seq_len']:,}" for cell in own if cell["fits"]), "")
        rows.append([model, context, *map(shown, own)])
    return ["model", "context", *TIERS], rows


def print_fits(cells: list[dict[str, Any]]) -> None:
    print("\nWhat fits where, with this data's vocabulary")
    print_table(*fits_rows(cells))
    print(FITS_LEGEND)


def render() -> str:
    """`docs/fits.md`, which this module prints when it is run."""
    fits = _table(*fits_rows(what_fits(compose(TRAIN).config, _CORPUS)))
    return "\n".join([_OPENING, *fits, "", FITS_LEGEND, "", _SCALING, *_scaling_table(), ""])


def _scaling_table() -> list[str]:
    rows = []
    for model, strategy in product(("gpt2", "gpt_medium", "gpt_xl"), ("ddp", "fsdp")):
        rates = {count: _throughput(model, strategy, count) for count in (1, 8, 64)}
        cells = [f"{format_count(rates[n])} ({rates[n] / n / rates[1]:.0%})" for n in (8, 64)]
        rows.append([model, strategy, format_count(rates[1]), *cells])
    return _table(["model", "parallel", "1 GPU", "8 GPUs", "64 GPUs"], rows)


def _throughput(model: str, strategy: str, gpus: int) -> float:
    words = [f"model={model}", f"parallel={strategy}", f"train.batch_size={_GLOBAL_BATCH_SIZE}"]
    counts = [f"parallel.devices={min(gpus, 8)}", f"parallel.nodes={max(1, gpus // 8)}"]
    request = compose(TRAIN, ["gpu=h100", "gpu.compile=default", *words, *counts])
    card = imagine(request.config.gpu)
    assert card is not None
    return plan(request, card.hardware, _CORPUS, Pretrain()).tokens_per_second


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    return [f"| {' | '.join(row)} |" for row in (headings, ["---"] * len(headings), *rows)]


if __name__ == "__main__":
    sys.stdout.buffer.write(render().encode("utf-8"))
