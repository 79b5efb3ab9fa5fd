"""The figures of `summary.json`."""

from typing import Any, get_args

from gptlab.runs.folder import RunFolder
from gptlab.runs.index import CheckpointIndex
from gptlab.training.bottleneck import find_bottleneck
from gptlab.training.progress import Progress
from gptlab.training.stopwatch import Phase


def measurements(run: RunFolder, progress: Progress, saved: CheckpointIndex) -> dict[str, Any]:
    plan, rate, val_loss = progress.plan, progress.tokens_per_second, progress.val_loss
    wall_seconds, timed = progress.wall_seconds(), progress.stopwatch.read()
    split = {phase: timed[phase] for phase in get_args(Phase)}
    split["other"] += max(0.0, wall_seconds - sum(split.values()))
    bottleneck, advice = find_bottleneck(split, plan)
    tuning = {}
    if progress.before:
        tuning = {
            "val_loss_before": progress.before["val_loss"],
            "answers_before": progress.before["answers"],
            "answers": progress.answers or [],
        }
    return {
        **tuning,
        "run": str(run.path),
        "trial": plan.trial,
        "steps": progress.step,
        "tokens": progress.tokens,
        "sequences": progress.sequences,
        "epochs": progress.epochs,
        "parameters": plan.model.parameters,
        "train_loss": progress.train_loss,
        "val_loss": val_loss,
        "val_bits_per_byte": val_loss and progress.data.bits_per_byte(val_loss),
        "tokens_per_second": rate,
        "samples_per_second": rate and rate * progress.sequences / progress.tokens,
        "mfu": rate and plan.mfu(rate),
        "mfu_against": "a measured matrix product" if plan.hardware.peak_measured else "the published peak",
        "train_seconds": progress.train_seconds,
        "wall_seconds": wall_seconds,
        "time_split": split,
        "bottleneck": bottleneck,
        "advice": advice,
        "profile": progress.profile,
        "batch_size": plan.execution.batch_size,
        "accumulation": plan.accumulation,
        "skipped_steps": progress.skipped_steps,
        "memory_retries": progress.memory_retries,
        "peak_memory_bytes": progress.peak_memory_bytes(),
        "state_bytes": progress.held_bytes,
        "devices": plan.layout.ranks,
        "saved_step": saved.latest and saved.latest.step,
        "best_step": saved.best and saved.best.step,
        "sample": progress.last_sample,
    }
