"""Write `docs/fits.md` from the planner."""

import sys
from collections.abc import Sequence
from itertools import product

from gptlab.config.compose import TRAIN, compose
from gptlab.data.tokens import DataFacts
from gptlab.diagnosis.table import what_fits
from gptlab.hardware.absent import imagine
from gptlab.planning.plan import plan
from gptlab.reporting.diagnosis import FITS_LEGEND, fits_rows
from gptlab.units import format_count

_OPENING = """\
# What fits where

`make docs` writes this page from the planner, for GPT-2's vocabulary, a large corpus, bf16 and the default
optimizer. `gptlab diagnose table=true` gives it for your own data and settings. Any number of sequences in a
step fits, since a step is cut into forward passes.
"""
_SCALING = """\
## Several GPUs

Tokens a second on H100s, 8 to a machine, in steps of 2,048 × 1,024 tokens. **These are estimates** from the
[communication model](parallel.md#the-communication-model); nothing here was measured on several GPUs.
In brackets is the share of perfect scaling.
"""
_STEP_SIZE = 2048
_CORPUS = DataFacts.assumed(tokens=10**10, val_tokens=2 * 10**6, vocab_size=50257)


def render() -> str:
    fits = _table(*fits_rows(what_fits(compose(TRAIN).config, _CORPUS)))
    return "\n".join([_OPENING, *fits, "", FITS_LEGEND, "", _SCALING, *_scaling_table(), ""])


def _scaling_table() -> list[str]:
    rows = []
    for model, strategy in product(("gpt2", "gpt_medium", "gpt_xl"), ("ddp", "fsdp")):
        rates = {count: _rate(model, strategy, count) for count in (1, 8, 64)}
        cells = [f"{format_count(rates[n])} ({rates[n] / n / rates[1]:.0%})" for n in (8, 64)]
        rows.append([model, strategy, format_count(rates[1]), *cells])
    return _table(["model", "parallel", "1 GPU", "8 GPUs", "64 GPUs"], rows)


def _rate(model: str, strategy: str, gpus: int) -> float:
    words = [
        f"model={model}",
        f"parallel={strategy}",
        f"train.batch_size={_STEP_SIZE}",
        "gpu.compile=default",
    ]
    counts = [f"parallel.devices={min(gpus, 8)}", f"parallel.nodes={max(1, gpus // 8)}"]
    request = compose(TRAIN, ["gpu=h100", *words, *counts])
    card = imagine(request.config.gpu)
    assert card is not None
    return plan(request, card.hardware, _CORPUS).tokens_per_second


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    return [f"| {' | '.join(row)} |" for row in (headings, ["---"] * len(headings), *rows)]


if __name__ == "__main__":
    sys.stdout.buffer.write(render().encode("utf-8"))
