"""A fine-tune as a person sees it: its examples before, and its answers after."""

import textwrap
from itertools import groupby
from typing import TYPE_CHECKING, Any

from gptlab.reporting.terminal import printable
from gptlab.units import format_count

if TYPE_CHECKING:
    from gptlab.hf.prepared import PreparedExamples

_SHOWN_CHARACTERS = 400  # of each prompt and answer


def example_lines(data: "PreparedExamples") -> dict[str, str]:
    provenance, stop = data.provenance, data.chat.tokenizer.eos_token
    skipped = "".join(f", {kind}: {count:,}" for kind, count in provenance.skipped.items())
    return {
        "format": "; ".join(provenance.formats),
        "examples": f"{len(data.train):,} with {format_count(data.facts.train_tokens)} tokens, "
        f"and {len(data.val):,} held out",
        "limit": f"{data.seq_len:,} tokens; cut: {provenance.cut:,}, "
        f"dropped: {provenance.dropped:,}{skipped}",
        "template": f"{'none, for plain text' if data.plain else data.chat.origin}; answers end with {stop}",
    }


def marked_example(data: "PreparedExamples") -> str:
    """One of middling length, with «these marks» round what carries loss."""
    ids, labelled = data.train[int(data.train.lengths.argsort(kind="stable")[len(data.train) // 4])]
    parts = []
    for carries_loss, pairs in groupby(
        zip(ids.tolist(), labelled.tolist(), strict=True), key=lambda pair: pair[1]
    ):
        text = data.chat.tokenizer.decode([token for token, _ in pairs])
        if len(text) > _SHOWN_CHARACTERS:
            text = f"{text[: _SHOWN_CHARACTERS // 2]} … {text[-_SHOWN_CHARACTERS // 2 :]}"
        parts.append(f"«{text}»" if carries_loss else text)
    return "An example; the loss falls on what is between « and »\n" + _quoted("".join(parts))


def print_answers(summary: dict[str, Any]) -> None:
    for before, after in zip(summary["answers_before"], summary["answers"], strict=False):
        print("\nPrompt\n" + _quoted(after["prompt"][-_SHOWN_CHARACTERS:]))
        for title, own in (("Before", before), ("After", after)):
            print(
                f"{title} "
                f"({'stopped by itself' if own['stop'] == 'eos' else 'cut off'})\n{_quoted(own['text'])}"
            )


def _quoted(text: str) -> str:
    return textwrap.indent(printable(text).strip("\n"), "  | ", lambda _: True)
