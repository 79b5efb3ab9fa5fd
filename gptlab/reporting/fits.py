"""`docs/fits.md`, which this module prints when it is run."""

import sys
from collections.abc import Sequence
from itertools import product

from gptlab.config.compose import TRAIN, compose
from gptlab.diagnosis.catalog import CatalogData, catalog
from gptlab.diagnosis.table import TIERS, what_fits
from gptlab.diagnosis.yardsticks import LARGE_CORPUS, YARDSTICKS
from gptlab.hardware.cards import imagine
from gptlab.planning.plan import plan
from gptlab.reporting.diagnosis import FITS_LEGEND, catalog_legend, catalog_rows, fits_rows
from gptlab.tasks.pretrain import Pretrain
from gptlab.units import format_count

_OPENING = """\
# What fits where

```sh
gptlab diagnose catalog=true gpu=rtx3060 data.path=chat.jsonl    # fine-tuning, for your card and examples
gptlab diagnose table=true data.path=books/                      # training from scratch, for your text
```

`make docs` writes this page from the planner, so all of gptlab's figures here are estimates.

## Fine-tuning
"""
_PRETRAINING = """\
## Training from scratch

For GPT-2's vocabulary, a large corpus, bf16 and the default optimizer. Any global batch size fits, since
gradient accumulation cuts a step into micro-batches.
"""
_YARDSTICKS = """\
## Estimates beside known figures

In tokens a second, compiled. The fine-tunes take 2 × 2,048 packed tokens a step with gradient checkpointing,
as torchtune's README does; Surogate's settings may differ. The [formula](diagnose.md#speed) was fitted to the
rows that have a tolerance, and a test holds it to that. The others have kernels of their own.
"""
_SCALING = """\
## Several GPUs

Tokens a second on H100s, 8 to a machine, in steps of 2,048 × 1,024 tokens. **These are estimates** from the
[communication model](parallel.md#the-communication-model); nothing here was measured on several GPUs.
In brackets is the share of perfect scaling.
"""
_GLOBAL_BATCH_SIZE = 2048


def render() -> str:
    lines, work = [_OPENING], CatalogData.assumed(compose(TRAIN).config)
    lines += [catalog_legend(work).replace("*", "\\*"), ""]
    for tier in TIERS:
        request = compose(TRAIN, [f"gpu={tier}"])
        card = imagine(request.config.gpu)
        assert card is not None
        lines += [
            f"### {tier}, at the speed of an {card.like or tier.upper()}",
            "",
            *_table(*catalog_rows(catalog(request, card.hardware, work))),
            "",
        ]
    lines += [
        _PRETRAINING,
        *_table(*fits_rows(what_fits(compose(TRAIN).config, LARGE_CORPUS))),
        "",
        FITS_LEGEND,
        "",
    ]
    return "\n".join([*lines, _YARDSTICKS, *_yardstick_table(), "", _SCALING, *_scaling_table(), ""])


def _yardstick_table() -> list[str]:
    rows = []
    for known in YARDSTICKS:
        work, estimate = " ".join(filter(None, [known.model, known.method])), known.estimate()
        figures = [
            format_count(known.tokens_per_second),
            format_count(estimate),
            f"{estimate / known.tokens_per_second - 1:+.0%}",
        ]
        rows.append(
            [work, known.gpu, known.source, *figures, f"{known.tolerance:.0%}" if known.tolerance else "–"]
        )
    return _table(
        ["work", "card", "source", "its figure", "gptlab's estimate", "difference", "tolerance"], rows
    )


def _scaling_table() -> list[str]:
    rows = []
    for model, strategy in product(("gpt2", "gpt_medium", "gpt_xl"), ("ddp", "fsdp")):
        rates = {count: _throughput(model, strategy, count) for count in (1, 8, 64)}
        cells = [f"{format_count(rates[gpus])} ({rates[gpus] / gpus / rates[1]:.0%})" for gpus in (8, 64)]
        rows.append([model, strategy, format_count(rates[1]), *cells])
    return _table(["model", "parallel", "1 GPU", "8 GPUs", "64 GPUs"], rows)


def _throughput(model: str, strategy: str, gpus: int) -> float:
    words = [f"model={model}", f"parallel={strategy}", f"train.batch_size={_GLOBAL_BATCH_SIZE}"]
    counts = [f"parallel.devices={min(gpus, 8)}", f"parallel.nodes={max(1, gpus // 8)}"]
    request = compose(TRAIN, ["gpu=h100", "gpu.compile=default", *words, *counts])
    card = imagine(request.config.gpu)
    assert card is not None
    return plan(request, card.hardware, LARGE_CORPUS, Pretrain()).tokens_per_second


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    return [f"| {' | '.join(row)} |" for row in (headings, ["---"] * len(headings), *rows)]


if __name__ == "__main__":
    sys.stdout.buffer.write(render().encode("utf-8"))
