"""What a run and a sweep end with."""

import textwrap
from pathlib import Path
from typing import Any

from gptlab.reporting.examples import print_answers
from gptlab.reporting.terminal import command, print_table, printable
from gptlab.runs.sweep_table import swept_keys
from gptlab.units import format_bytes, format_count, format_duration

PHASE_NAMES = {"startup": "start-up", "data": "data wait", "forward_backward": "forward and backward"}


def print_summary(summary: dict[str, Any]) -> None:
    if profile := summary["profile"]:
        print(f"\nTop operators in {profile['steps']} steps; open {profile['trace']} in Perfetto")
        rows = [
            [o["name"][:70], o["calls"], f"{1000 * o['seconds']:.1f}", f"{o['share']:.0%}"]
            for o in profile["operators"]
        ]
        print_table(["operator", "calls", "ms", "share"], rows)
    if sample := summary["sample"]:
        print("\nSample\n" + textwrap.indent(printable(sample).strip("\n"), "  | ", lambda _: True))
    before = ""
    if "val_loss_before" in summary:
        print_answers(summary)
        before = f" (before: {summary['val_loss_before']:.4f})"
    print(
        f"\n{'Finished a SHORT TRIAL of' if summary['trial'] else 'Finished'} {summary['steps']:,} steps, "
        f"{format_count(summary['tokens'])} tokens, in {format_duration(summary['wall_seconds'])} "
        f"({format_duration(summary['train_seconds'])} of training)\n"
        f"  validation  loss {summary['val_loss']:.4f}{before}, {summary['val_bits_per_byte']:.3f} bits "
        "per byte\n"
        f"  speed       {format_count(summary['tokens_per_second'])} tokens/s, "
        f"MFU {summary['mfu']:.0%} of {summary['mfu_against']}\n"
        f"  memory      {format_bytes(summary['peak_memory_bytes'])} at the peak"
    )
    print_time_split(summary)
    if "result" in summary:
        print(f"  result      {summary['result']}, from the {summary['result_weights']} checkpoint")
    if summary.get("report"):
        print(f"  report      {summary['report']}")
    if best_step := summary["best_step"]:
        print(f"  next        {command('generate', run=summary['run'])}")
        if best_step != summary["steps"]:
            print(
                f"              Validation was best at step {best_step:,}; add weights=best for that model."
            )


def describe_interruption(summary: dict[str, Any]) -> str:
    step, saved_step = summary["steps"], summary["saved_step"]
    saved = (
        "saved" if saved_step == step else f"saved up to step {saved_step:,}" if saved_step else "not saved"
    )
    resume = command("finetune" if "val_loss_before" in summary else "train", resume=summary["run"])
    return f"the run was interrupted after step {step:,}, and is {saved}. To go on:\n  {resume}"


def print_time_split(summary: dict[str, Any]) -> None:
    total = sum(summary["time_split"].values())
    shares = [
        f"{PHASE_NAMES.get(phase, phase)} {seconds / total:.0%}"
        for phase, seconds in summary["time_split"].items()
    ]
    print(f"  time        {', '.join(shares[:4])},\n              {', '.join(shares[4:])}")
    if summary["advice"]:
        print(f"  advice      {summary['advice']}")


def print_sweep(folder: Path, rows: list[dict[str, Any]], page: str | None = None) -> None:
    if rows:
        print()
        print_table(*sweep_lines(rows))
        print(f"\nSaved as {folder / 'sweep.csv'}" + (f", with plots in {page}" if page else ""))


def sweep_lines(rows: list[dict[str, Any]]) -> tuple[list[str], list[list[Any]]]:
    """The headings and the cells of a sweep's table."""
    swept = ["job", *swept_keys(rows)]
    lines = []
    for row in rows:
        measured = [
            row["val_loss"] and f"{row['val_loss']:.4f}",
            row["tokens"] and format_count(row["tokens"]),
            row["tokens_per_second"] and format_count(row["tokens_per_second"]),
            row["peak_memory_bytes"] and format_bytes(row["peak_memory_bytes"]),
        ]
        marks = ", ".join(mark for key, mark in (("best", "best loss"), ("fastest", "fastest")) if row[key])
        note = (
            marks if row["status"] == "finished" else ": ".join(filter(None, (row["status"], row["error"])))
        )
        lines.append([*(row[key] for key in swept), *measured, note])
    return [*swept, "val loss", "tokens", "tokens/s", "memory", ""], lines
