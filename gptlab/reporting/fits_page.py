"""Write `docs/fits.md` from the planner."""

import sys

from gptlab.config.compose import TRAIN, compose
from gptlab.data.tokens import DataFacts, SourceFacts
from gptlab.diagnosis.table import what_fits
from gptlab.reporting.diagnosis import FITS_LEGEND, fits_rows

_OPENING = """\
# What fits where

`make docs` writes this page from the planner, for GPT-2's vocabulary, a large corpus, bf16 and the default
optimizer. `gptlab diagnose table=true` gives it for your own data and settings. Any number of sequences in a
step fits, since a step is cut into forward passes.
"""
_TOKENS = 10**10
_CORPUS = DataFacts(
    documents=10**7,
    characters=4 * _TOKENS,
    text_bytes=4 * _TOKENS,
    train_tokens=_TOKENS,
    val_tokens=2 * 10**6,
    val_bytes=8 * 10**6,
    vocab_size=50257,
    tokenizer="hf",
    tokenizer_reason=None,
    end_token=50256,
    start_token=50256,
    fingerprint="",
    sources=(SourceFacts("", _TOKENS, 1.0),),
)


def render() -> str:
    headings, rows = fits_rows(what_fits(compose(TRAIN).config, _CORPUS))
    table = [f"| {' | '.join(row)} |" for row in (headings, ["---"] * len(headings), *rows)]
    return "\n".join([_OPENING, *table, "", FITS_LEGEND, ""])


if __name__ == "__main__":
    sys.stdout.buffer.write(render().encode("utf-8"))
