"""What the terminal shows at the end of a run, a sweep or an export."""

from pathlib import Path
from typing import Any

from gptlab.errors import printable
from gptlab.reporting.advice import result_notes
from gptlab.reporting.figures import (
    BITS_PER_BYTE,
    LOSS,
    MEMORY,
    MFU,
    SPEED,
    TIME,
    TOKENS,
    Figure,
    metric_lines,
    outcome_figures,
)
from gptlab.reporting.terminal import command, print_table, quoted
from gptlab.reporting.verdict import SIDES, print_verdict
from gptlab.runs import ranking
from gptlab.runs.folder import RunFolder
from gptlab.runs.reading import Damage
from gptlab.runs.sweep_table import sweep_metrics, sweep_ranking, swept_keys
from gptlab.training.titles import fast_path_title
from gptlab.units import format_count, format_duration, format_number, format_size

_PHASES = {"startup": "start-up", "data": "data wait", "forward_backward": "forward and backward"}


def print_summary(stored: dict[str, Any]) -> None:
    """A finished run that is resumed shows its stored summary, with a question mark for what that lacks."""
    damage, run = Damage(), RunFolder(Path(stored["run"]))
    summary, metrics = damage.summary(run, stored), damage.metrics(run)
    damage.warn()
    has_verdict = summary.keys() >= {"verdict", "forgetting"}

    if profile := summary.get("profile"):
        _print_profile(profile)
    if sample := summary.get("sample"):
        print("\nSample\n" + quoted(sample))
    if summary.keys() >= {"answers_before", "answers"} and not _verdict_shows_the_samples(summary):
        print_answers(summary)
    trial = "a SHORT TRIAL of " if summary.get("trial") else ""
    steps = f"{summary['steps']:,}" if "steps" in summary else "?"
    training = format_duration(summary["train_seconds"]) if "train_seconds" in summary else "?"
    print(
        f"\nFinished {trial}{steps} steps, {_shown(TOKENS, summary)} tokens, in {_shown(TIME, summary)} "
        f"({training} of training)"
    )
    is_rewarded = any(metric.is_objective for metric in metrics)  # then its loss is only the reward, negated
    lines = {} if is_rewarded else {"validation": _validation_line(summary)}
    if not has_verdict:  # a verdict has the metrics, and the next step
        lines |= metric_lines(metrics, summary)
    lines |= _cost_lines(summary, skips_groups=is_rewarded)
    if summary.get("advice") and not (has_verdict and summary.get("bottleneck") == "validation"):
        lines["advice"] = summary["advice"]
    if "result" in summary:
        lines["result"] = f"{summary['result']}, from the {summary.get('result_weights', '?')} checkpoint"
    if summary.get("teacher") and run.teacher_rows.exists():
        lines["rows"] = f"{run.teacher_rows} has the teacher's, to read, to mend and to train on again"
    if summary.get("report"):
        lines["report"] = summary["report"]
    if summary.get("best_step") and not has_verdict:
        lines["next"] = command("generate", run=summary["run"])
    print("\n".join(printable(f"  {label + ' ':<12}{line}") for label, line in lines.items()))

    notes = result_notes(summary, metrics)
    if "result_weights" not in summary and summary.get("best_step") not in (None, summary.get("steps")):
        notes.append(
            f"Validation was best at step {summary['best_step']:,}; add weights=best for that model."
        )
    for paragraph in filter(None, ("\n".join(notes), summary.get("suggestion"))):
        print("\n" + printable(paragraph))
    if has_verdict:
        print_verdict(summary, metrics)


def _shown(figure: Figure, summary: dict[str, Any]) -> str:
    return figure.shown(summary) or "?"


def _print_profile(profile: dict[str, Any]) -> None:
    print(f"\nTop operators in {profile['steps']} steps; open {profile['trace']} in Perfetto")
    rows = [
        [
            operator["name"][:70],
            operator["calls"],
            f"{1000 * operator['seconds']:.1f}",
            f"{operator['share']:.0%}",
        ]
        for operator in profile["operators"]
    ]
    print_table(["operator", "calls", "ms", "share"], rows)


def _verdict_shows_the_samples(summary: dict[str, Any]) -> bool:
    verdict = summary.get("verdict", {})
    asked = {row["prompt"] for name in SIDES if name in verdict for row in verdict[name]["answers"]}
    # A verdict keeps only some of its rows, so the samples' prompts may be among those that it left out.
    is_cut = any(
        verdict[name].get("count", 0) > len(verdict[name]["answers"]) for name in SIDES if name in verdict
    )
    return is_cut or any(answer["prompt"] in asked for answer in summary["answers"])


def _validation_line(summary: dict[str, Any]) -> str:
    line = f"loss {_shown(LOSS, summary)}"
    if "val_loss_before" in summary:
        line += f" (before: {LOSS.show(summary['val_loss_before'])})"
    if bits := BITS_PER_BYTE.shown(summary):
        line += f", {bits} bits per byte"
    if summary.get("averaged"):
        line += ", of the averaged weights"
    if summary.get("held_out") is False:
        line += ", on training data, since nothing is held out"
    if "val_tokens" in summary:
        line += f", on {format_count(summary['val_tokens'])} of the held-out tokens"
    return line


def _cost_lines(summary: dict[str, Any], *, skips_groups: bool) -> dict[str, str]:
    mfu = f"MFU {_shown(MFU, summary)} of {summary.get('mfu_against', '?')}"
    lines = {"speed": f"{_shown(SPEED, summary)} tokens/s, {mfu}"}
    paths = summary.get("fast_paths", {})
    if checked := [name for name, path in paths.items() if path["used"] and "gradient_difference" in path]:
        lines["fast paths"] = ", ".join(map(fast_path_title, checked))
    if "computed_tokens" in summary and summary.get("tokens"):
        computed = summary["computed_tokens"]
        if (saved := 1 - computed / summary["tokens"]) >= 0.005:
            savers = "shared prefixes and groups with no signal" if skips_groups else "shared prefixes"
            lines["shared"] = f"{format_count(computed)} tokens computed; {savers} saved {saved:.0%}"
    lines["memory"] = f"{_shown(MEMORY, summary)} at the peak"
    if split := time_split(summary):
        total_seconds = sum(split.values()) or 1
        shares = [f"{phase} {seconds / total_seconds:.0%}" for phase, seconds in split.items()]
        lines["time"] = f"{', '.join(shares[:4])},\n{'':<14}{', '.join(shares[4:])}"
    return lines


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
    if saved_step == step:
        saved = "saved"
    else:
        saved = f"saved up to step {saved_step:,}" if saved_step else "not saved"
    resume = command(verb, resume=summary["run"])
    return f"the run was interrupted after step {step:,}, and is {saved}. To go on:\n  {resume}"


def print_sweep(folder: Path, rows: list[dict[str, Any]], page: str | None = None) -> None:
    if rows:
        print()
        print_table(*sweep_lines(folder, rows))
        print(f"\nSaved as {folder / 'sweep.csv'}" + (f", with plots in {page}" if page else ""))


def sweep_lines(folder: Path, rows: list[dict[str, Any]]) -> tuple[list[str], list[list[Any]]]:
    """The headings and the cells of a sweep's table. A figure that no job has gets no column."""
    swept = ["job", *swept_keys(rows)]
    figures = [*outcome_figures(sweep_metrics(folder)), TOKENS, SPEED, MEMORY]
    figures = [figure for figure in figures if any(figure.shown(row) for row in rows)]
    ranked_by = sweep_ranking(folder, rows)
    marks = {
        "best": "best loss" if ranked_by == ranking.LOSS else f"best {ranked_by.label}",
        "fastest": "fastest",
    }
    lines = []
    for row in rows:
        if row["status"] == "finished":
            remark = ", ".join(mark for key, mark in marks.items() if row[key])
        else:
            remark = ": ".join(filter(None, (row["status"], row["error"])))
        lines.append([*(row[key] for key in swept), *(figure.shown(row) for figure in figures), remark])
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
