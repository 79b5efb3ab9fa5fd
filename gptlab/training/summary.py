"""The figures of `summary.json`, and which part of a run took more than its fair share of the time."""

from collections.abc import Mapping
from typing import Any, get_args

import torch

from gptlab.data.facts import FACTS, DataFacts
from gptlab.hardware.detect import peak_memory_bytes
from gptlab.planning.settings import Plan
from gptlab.runs.folder import RunFolder
from gptlab.runs.index import CheckpointIndex
from gptlab.training.clock import TASK_PHASES, Clock, Phase

# Of the time after start-up.
FAIR_SHARES: dict[Phase, float] = {
    "data": 0.1,
    "optimizer": 0.35,
    "compile": 0.25,
    "validation": 0.25,
    "saving": 0.1,
}
_WORTH_SAVING_SECONDS = 3  # of any phase but the wait for data, which a short trial is meant to reveal


def summarize(
    run: RunFolder,
    plan: Plan,
    data: DataFacts,
    clock: Clock,
    state: Mapping[str, Any],
    saved: CheckpointIndex,
) -> dict[str, Any]:
    """`state` is what the module and the callbacks would save, in one mapping; empty before any step."""
    step, tokens, sequences = (state.get(key, 0) for key in ("step", "tokens", "sequences"))
    rate, val_loss, before = clock.tokens_per_second, state.get("val_loss"), state.get("before")
    wall_seconds, timed = clock.wall_seconds(), clock.read()
    split = {phase: timed[phase] for phase in get_args(Phase) if phase not in TASK_PHASES or timed[phase]}
    split["other"] += max(0.0, wall_seconds - sum(split.values()))  # what follows the last step
    bottleneck, advice = find_bottleneck(split, plan, has_answers=bool(before))
    peak = peak_memory_bytes(torch.device(plan.hardware.kind))
    comparison = before and {
        "val_loss_before": before["val_loss"],
        "answers_before": before["answers"],
        "answers": state["answers"] or [],
    }
    return {
        **(comparison or {}),
        **({"val_tokens": sampled} if (sampled := plan.monitoring.last_val_tokens) else {}),
        **({"teacher": FACTS.dump(data)["teacher"]} if data.teacher else {}),
        "run": str(run.path),
        "trial": plan.trial,
        "steps": step,
        "tokens": tokens,
        "computed_tokens": tokens - state.get("saved_tokens", 0),
        "sequences": sequences,
        "epochs": sequences / data.epoch_sequences(plan.seq_len),
        "parameters": plan.model.parameters,
        "train_loss": state.get("train_loss"),
        "val_loss": val_loss,
        "val_bits_per_byte": val_loss and data.bits_per_byte(val_loss),
        "overfit": False,
        "ended_early": plan.may_end_early and step == plan.length.max_steps,
        "tokens_per_second": rate,
        "samples_per_second": rate and rate * sequences / tokens,
        "mfu": rate and measured_mfu(plan, data, rate, state.get("saved_tokens", 0) / tokens),
        "mfu_against": "a measured matrix product" if plan.hardware.peak_measured else "the published peak",
        "train_seconds": state.get("train_seconds", 0.0),
        "wall_seconds": wall_seconds,
        "time_split": split,
        "bottleneck": bottleneck,
        "advice": advice,
        "profile": state.get("profile"),
        "batch_size": plan.execution.micro_batch_size,
        "accumulation": plan.accumulation,
        "skipped_steps": state.get("skipped_steps", 0),
        "memory_retries": state.get("memory_retries", 0),
        "peak_memory_bytes": max(state.get("peak_memory_bytes", 0), peak),
        "state_bytes": state.get("state_bytes"),
        "devices": plan.layout.ranks,
        "saved_step": saved.latest and saved.latest.step,
        "best_step": saved.best and saved.best.step,
        "sample": state.get("last_sample"),
    }


def measured_mfu(plan: Plan, data: DataFacts, tokens_per_second: float, saved_share: float) -> float:
    """Under a checker, no plan knows what share of the tokens will be computed, so the real one counts."""
    if data.has_checker:
        tokens_per_second *= (1 - saved_share) / (1 - plan.model.workload.saved_share)
    return plan.mfu(tokens_per_second)


def find_bottleneck(
    seconds: Mapping[Phase, float], plan: Plan, *, has_answers: bool = False
) -> tuple[Phase, str] | tuple[None, None]:
    total = sum(seconds.values()) - seconds["startup"]
    excess = {
        phase: seconds[phase] - fair * total
        for phase, fair in FAIR_SHARES.items()
        if seconds[phase] > max(fair * total, 0.1 if phase == "data" else _WORTH_SAVING_SECONDS)
    }
    if not excess:
        return None, None
    phase = max(excess, key=lambda name: excess[name])
    what, remedy = _advice(phase, plan, has_answers)
    return phase, f"{what} took {seconds[phase] / total:.0%} of the time after start-up. {remedy}."


def _advice(phase: Phase, plan: Plan, has_answers: bool) -> tuple[str, str]:
    if phase == "data":
        workers = plan.loader.workers
        if plan.loader.preload:
            remedy = "Try data.workers=0" if workers else "Look for other programs that use the processor"
        else:
            remedy = f"Try data.preload=true, data.workers={workers + 2}, or a faster disk as GPTLAB_CACHE"
        return "Data is the bottleneck: waiting for it", remedy
    if phase == "optimizer":
        larger = f"A larger batch, such as train.batch_size={4 * plan.global_batch_size}, needs it less often"
        return "The optimizer", larger + ("; gpu.offload slows it" if plan.execution.offload else "")
    if phase == "compile":
        if plan.execution.compile:
            return "Compiling", "For a run this short, try gpu.compile=false"
        return "Checking and recording the fast paths", "A longer run spends no more time on it"
    if phase == "validation":
        if has_answers:  # a fine-tune holds out few rows, and its verdict counts as validation
            return "Validation", "train.sample_tokens=0 leaves out the answers of the verdict"
        return "Validation", "Try a smaller data.val_fraction, or a larger train.val_every"
    if not plan.monitoring.background_saves:
        return "Saving", "Try a faster disk as out, or checkpoint.enabled=false when only speed matters"
    return "Saving", "Save less often (checkpoint.every_steps, train.val_every), or to a faster disk"
