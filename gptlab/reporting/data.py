"""Preparing data as a person sees it: a progress bar, then what the data holds."""

import sys
import time
from functools import partial
from typing import TYPE_CHECKING, Any

from rich import progress as bars
from rich.console import Console

from gptlab.config.schema import DataConfig
from gptlab.planning.shapes import MAX_EPOCHS, PRESETS, TOKENS_PER_PARAMETER, data_verdict, preset_shape
from gptlab.reporting.terminal import LINE_SECONDS, print_table, printable
from gptlab.runs.start import Start
from gptlab.units import format_count, format_number

if TYPE_CHECKING:  # numpy and the tokenizers are imported when there is work, not for --help
    from gptlab.data.tokens import DataFacts, PreparedData
    from gptlab.hf.prepared import PreparedExamples

_VERDICTS = {
    "enough": f"enough, within {MAX_EPOCHS} epochs",
    "short": "it will learn, but more text would help",
    "too little": "it would learn the text by heart",
}


class _Stages:
    """A bar on a terminal, and a line now and then when output is piped."""

    def __init__(self) -> None:
        console = Console(file=sys.stdout)
        self._live = sys.stdout.isatty() and console.is_interactive
        columns = bars.BarColumn(bar_width=24), bars.TaskProgressColumn(), bars.TimeRemainingColumn()
        self._bar = bars.Progress(
            *columns,
            bars.TextColumn("{task.description}", markup=False),
            console=console,
            transient=True,
            refresh_per_second=4,
        )
        self._stage: str | None = None
        self._printed_at = time.monotonic()

    def __call__(self, stage: str, share: float | None) -> None:
        if self._live:
            if stage != self._stage:
                for task in self._bar.task_ids:
                    self._bar.remove_task(task)
                self._stage = stage
                self._bar.add_task(printable(stage), total=None if share is None else 1.0)
                self._bar.start()
            self._bar.update(self._bar.task_ids[0], completed=share)
        elif time.monotonic() - self._printed_at >= LINE_SECONDS:
            self._printed_at = time.monotonic()
            print(stage + ("" if share is None else f": {min(1, share):.0%}"), flush=True)

    def close(self) -> None:
        if self._stage:
            self._bar.stop()


def prepare_in_view(config: DataConfig, **options: Any) -> "PreparedData":
    from gptlab.data.prepare import prepare

    stages = _Stages()
    try:
        return prepare(config, stages, **options)
    finally:
        stages.close()


def data_in_view(start: Start, **options: Any) -> "PreparedData | PreparedExamples":
    if not start.request.config.base:
        from gptlab.runs.same_data import data_for

        return data_for(start, partial(prepare_in_view, **options))
    from gptlab.hf.starting import examples_for

    stages = _Stages()
    try:
        return examples_for(start, stages)
    finally:
        stages.close()


def model_sizes(facts: "DataFacts") -> list[dict[str, Any]]:
    counts = {name: preset_shape(name, facts.vocab_size).parameters for name in PRESETS}
    return [
        {
            "model": name,
            "parameters": count,
            "tokens_per_parameter": facts.train_tokens / count,
            "verdict": data_verdict(count, facts.train_tokens),
        }
        for name, count in counts.items()
    ]


def describe_reading(data: "PreparedData") -> str:
    """One line, for a run's checklist."""
    documents, skipped = data.facts.documents, _skipped(data)
    read = f"{format_number(documents, 'document')} from {_formats(data)}"
    return printable(f"{read}; skipped {skipped}" if skipped else read)


def print_data(data: "PreparedData") -> None:
    facts = data.facts
    reason = f" ({facts.tokenizer_reason})" if facts.tokenizer_reason else ""
    mix = (f"{s.name} {s.weight:.0%} ({format_count(s.train_tokens)} tokens)" for s in facts.sources)
    lines = {
        "read": _formats(data),
        "documents": f"{facts.documents:,}, with {facts.characters:,} characters",
        "skipped": _skipped(data) or "nothing",
        "tokenizer": f"{facts.tokenizer}, {facts.vocab_size:,} tokens{reason}",
        "tokens": f"{facts.train_tokens:,} to train on, at {facts.bytes_per_token:.2f} bytes per token",
        "held out": f"{facts.val_tokens:,} tokens: {data.provenance.validation}",
        "mix": ", ".join(mix) if len(facts.sources) > 1 else "",
        "cache": f"{data.folder} (fingerprint {facts.fingerprint})",
    }
    print("Found in the cache" if data.cached else "Prepared")
    for label, line in lines.items():
        if line:
            print(f"  {label:<11}{printable(line)}")
    print(
        f"\nModels that this data supports (about {TOKENS_PER_PARAMETER} tokens for each parameter is ideal)"
    )
    rows = []
    for size in model_sizes(facts):
        ratio = size["tokens_per_parameter"]
        shown = f"{ratio:,.0f}" if ratio >= 10 else f"{ratio:.2g}"
        rows.append([size["model"], format_count(size["parameters"]), shown, _VERDICTS[size["verdict"]]])
        if size["verdict"] == "too little":
            break
    print_table(["model", "parameters", "tokens for each", ""], rows)


def _formats(data: "PreparedData") -> str:
    formats = data.provenance.formats.items()
    return "; ".join(kind + (f" ({count:,} files)" if count > 1 else "") for kind, count in formats)


def _skipped(data: "PreparedData") -> str:
    return ", ".join(f"{kind}: {count:,}" for kind, count in data.provenance.skipped.items())
