"""What a run, a sweep, and quantization or pruning end with."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gptlab.errors import printable
from gptlab.reporting.advice import result_notes
from gptlab.reporting.figures import LOSS, MEMORY, SPEED, TOKENS, metric_figures, metric_lines, run_figures
from gptlab.reporting.terminal import command, print_table, quoted
from gptlab.reporting.verdict import SIDES, print_verdict
from gptlab.runs.folder import RunFolder
from gptlab.runs.reading import Damage
from gptlab.runs.sweep_table import sweep_metrics, swept_keys
from gptlab.training.titles import fast_path_title
from gptlab.units import format_count, format_duration, format_number, format_size

_PHASES = {"startup": "start-up", "data": "data wait", "forward_backward": "forward and backward"}


def print_summary(stored: dict[str, Any]) -> None:
    """A finished run that is resumed shows its stored summary, with a question mark for what that lacks."""
    damage = Damage()
    run = RunFolder(Path(stored["run"]))
    summary, metrics = damage.summary(run, stored), damage.metrics(run)
    forms = {figure.key: figure.show for figure in run_figures(metrics)}
    damage.warn()

    def shown(key: str, form: Callable[[Any], str] | None = None) -> str:
        return (form or forms[key])(summary[key]) if key in summary else "?"

    if profile := summary.get("profile"):
        print(f"\nTop operators in {profile['steps']} steps; open {profile['trace']} in Perfetto")
        rows = [
            [o["name"][:70], o["calls"], f"{1000 * o['seconds']:.1f}", f"{o['share']:.0%}"]
            for o in profile["operators"]
        ]
        print_table(["operator", "calls", "ms", "share"], rows)
    if sample := summary.get("sample"):
        print("\nSample\n" + quoted(sample))
    judged = summary.keys() >= {"verdict", "forgetting"}
    shown_below = [
        row["prompt"] for name in SIDES for row in summary.get("verdict", {}).get(name, {}).get("answers", ())
    ]
    if summary.keys() >= {"answers_before", "answers"} and not any(
        answer["prompt"] in shown_below for answer in summary["answers"]
    ):
        print_answers(summary)
    before = f" (before: {summary['val_loss_before']:.4f})" if "val_loss_before" in summary else ""
    trial = "a SHORT TRIAL of " if summary.get("trial") else ""
    print(
        f"\nFinished {trial}{shown('steps', '{:,}'.format)} steps, "
        f"{shown('tokens')} tokens, in {shown('wall_seconds')} "
        f"({shown('train_seconds', format_duration)} of training)"
    )
    split = time_split(summary)
    shares = [f"{phase} {seconds / (sum(split.values()) or 1):.0%}" for phase, seconds in split.items()]
    saved = 1 - summary.get("computed_tokens", math.inf) / (summary.get("tokens") or 1)
    bits = f", {shown('val_bits_per_byte')} bits per byte" if "val_bits_per_byte" in summary else ""
    scored = ", of the averaged weights" if summary.get("averaged") else ""
    if summary.get("held_out") is False:
        scored += ", on training data, since nothing is held out"
    if "val_tokens" in summary:
        scored += f", on {format_count(summary['val_tokens'])} of the held-out tokens"
    paths = summary.get("fast_paths", {})
    checked = [name for name, path in paths.items() if path["used"] and "gradient_difference" in path]
    lines = {
        "validation": f"loss {shown('val_loss')}{before}{bits}{scored}",
        **({} if judged else metric_lines(metrics, summary)),
        "speed": f"{shown('tokens_per_second')} tokens/s, MFU {shown('mfu')} of {shown('mfu_against', str)}",
        "fast paths": ", ".join(map(fast_path_title, checked)),
        "shared": saved >= 0.005
        and f"{format_count(summary['computed_tokens'])} tokens computed; shared prefixes saved {saved:.0%}",
        "memory": f"{shown('peak_memory_bytes')} at the peak",
        "time": shares and f"{', '.join(shares[:4])},\n{'':<14}{', '.join(shares[4:])}",
        "advice": not (judged and summary.get("bottleneck") == "validation") and summary.get("advice"),
        "result": "result" in summary
        and f"{summary['result']}, from the {shown('result_weights', str)} checkpoint",
        "report": summary.get("report"),
        "next": not judged and summary.get("best_step") and command("generate", run=summary["run"]),
    }
    print("\n".join(printable(f"  {label:<12}{line}") for label, line in lines.items() if line))
    notes = result_notes(summary, metrics)
    if "result_weights" not in summary and summary.get("best_step") not in (None, summary.get("steps")):
        notes.append(
            f"Validation was best at step {summary['best_step']:,}; add weights=best for that model."
        )
    for paragraph in filter(None, ("\n".join(notes), summary.get("suggestion"))):
        print("\n" + printable(paragraph))
    if judged:
        print_verdict(summary, metrics)


def time_split(summary: dict[str, Any]) -> dict[str, float]:
    return {_PHASES.get(phase, phase): seconds for phase, seconds in summary.get("time_split", {}).items()}


def print_answers(summary: dict[str, Any]) -> None:
    for before, after in zip(summary["answers_before"], summary["answers"], strict=False):
        print("\nPrompt\n" + quoted(after["prompt"][-400:]))
        for title, answer in (("Before", before), ("After", after)):
            end = "stopped by itself" if answer["stop"] == "eos" else "cut off"
            print(f"{title} ({end})\n{quoted(answer['text'])}")


def describe_interruption(summary: dict[str, Any], verb: str) -> str:
    step, saved_step = summary["steps"], summary["saved_step"]
    partly = f"saved up to step {saved_step:,}" if saved_step else "not saved"
    saved = "saved" if saved_step == step else partly
    resume = command(verb, resume=summary["run"])
    return f"the run was interrupted after step {step:,}, and is {saved}. To go on:\n  {resume}"


def print_sweep(folder: Path, rows: list[dict[str, Any]], page: str | None = None) -> None:
    if rows:
        print()
        print_table(*sweep_lines(folder, rows))
        print(f"\nSaved as {folder / 'sweep.csv'}" + (f", with plots in {page}" if page else ""))


def sweep_lines(folder: Path, rows: list[dict[str, Any]]) -> tuple[list[str], list[list[Any]]]:
    """The headings and the cells of a sweep's table."""
    swept = ["job", *swept_keys(rows)]
    figures = [*metric_figures(sweep_metrics(folder)), LOSS, TOKENS, SPEED, MEMORY]
    lines = []
    for row in rows:
        marks = ", ".join(mark for key, mark in (("best", "best loss"), ("fastest", "fastest")) if row[key])
        failure = ": ".join(filter(None, (row["status"], row["error"])))
        measured = [figure.shown(row) for figure in figures]
        lines.append(
            [*(row[key] for key in swept), *measured, marks if row["status"] == "finished" else failure]
        )
    return [*swept, *(figure.label for figure in figures), ""], lines


def print_change(change: dict[str, Any]) -> None:
    rows = []
    for title, side in (("before", change["before"]), ("after", change["after"])):
        loss = side["loss"] and f"{side['loss']:.4f}"
        rows.append([title, format_size(side["size_bytes"]), f"{side['tokens_per_second']:,.0f}", loss])
    print_table(["", "size", "tokens/s", "loss on a sample"], rows)


def print_export(result: dict[str, Any]) -> None:
    if "before" in result:
        print_change(result)
    kind = f"{result['quantize']}, " if "quantize" in result else ""
    print(f"Wrote {result['to']} ({kind}{format_size(result['size_bytes'])})")
    if "logit_difference" in result:
        print(f"Read back, its logits differ from the run's by at most {result['logit_difference']:.1e}.")
    _print_check(result.get("check", {}), result.get("quantize", ""))
    temperature = result["temperature"]
    print(
        f"It samples at temperature {temperature:g}."
        if temperature
        else "It answers greedily (temperature 0)."
    )
    for prompt in result["system_prompts"]:
        print("Its chat template holds the system prompt of the training examples, for anyone to read:")
        print(quoted(prompt))
    if "url" in result:
        print(f"Uploaded to {result['url']}")
    print("To run it, and serve it to an OpenAI client:", *result["commands"], sep="\n  ")
    if result["format"] == "ollama" and temperature:
        print(f"Ollama's OpenAI endpoint has a temperature of its own, so send temperature={temperature:g}.")


def _print_check(check: dict[str, Any], stored_as: str) -> None:
    if "texts" in check:
        print(
            f"llama.cpp gives the run's tokens for {format_number(check['texts'], 'text')}, and its prompts."
        )
    if "answers" in check:
        print(f"{check['same_answers']} of its {check['answers']} greedy answers in a chat are the run's.")
        print(f"{check['same_token_share']:.1%} of their tokens are the run's first choice.")
        print(f"It is {check['kl_divergence']:.4f} nats a token from the run (KL divergence).")
        if check["same_token_share"] < 1 and stored_as[0] in "qi":
            finer = "f16" if stored_as == "q8_0" else "q8_0"
            print(f"Quantizing changed some answers. quantize={finer} is larger, and keeps more of them.")
    if ollama := check.get("ollama"):
        print(
            f"In Ollama {ollama['version']}, {ollama['same_answers']} of {ollama['answers']} are the run's."
        )
