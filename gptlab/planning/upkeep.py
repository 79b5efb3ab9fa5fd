"""What goes on around the steps: loading, logging, validating and saving."""

from gptlab.config.schema import DataConfig
from gptlab.errors import UserError
from gptlab.hardware.facts import Hardware
from gptlab.model.spec import Execution
from gptlab.planning.memory import HEADROOM, checkpoint_bytes
from gptlab.planning.problem import Problem
from gptlab.planning.settings import VALIDATION_SPEEDUP, Interval, Closing, Length, Loader, Monitoring, Notes
from gptlab.units import MIB, format_bytes, format_duration, parse_duration

PRELOAD_SHARE = 0.05  # of the capacity
PRELOAD_BYTES = 32 * MIB  # more would slow the start, and the disk keeps up with any GPU
_SAVE_BYTES_PER_SECOND = 3e8
_REPORT_SECONDS = 1.5
_SAMPLE_SECONDS_PER_LAYER = 4e-4  # for each token


def settle_loader(config: DataConfig, hardware: Hardware, capacity: int, size: int, notes: Notes) -> Loader:
    """`size` is that of the training tokens, and `capacity` that of the memory that would hold them."""
    small = size <= min(PRELOAD_SHARE * capacity, PRELOAD_BYTES)
    reason = "the tokens fit easily" if small else f"{format_bytes(size)} of tokens are read from disk"
    preload = notes.settle("data.preload", config.preload, small, reason)
    if config.preload is True and size > capacity / 2:
        raise UserError(
            f"data.preload=true would take {format_bytes(size)} of the {format_bytes(capacity)} available. "
            "Use data.preload=false."
        )
    if hardware.windows:
        workers, reason = 0, "processes are slow to start on Windows"
    elif preload:
        workers, reason = 0, "the tokens are preloaded"
    elif hardware.kind == "cpu":
        workers, reason = 0, "the model needs every core"
    else:
        workers, reason = min(2, hardware.cores - 1), "they hide the disk's delay"
    cuda = hardware.kind == "cuda"
    pin_memory = notes.settle("data.pin_memory", config.pin_memory, cuda, "it helps copies to a CUDA device")
    if pin_memory and not cuda:
        notes.warn("data.pin_memory=true has no effect without a CUDA device.")
    return Loader(
        preload=preload,
        workers=notes.settle("data.workers", config.workers, workers, reason),
        persistent_workers=config.persistent_workers,
        prefetch=notes.settle("data.prefetch", config.prefetch, 4, "enough to ride out a slow read"),
        pin_memory=pin_memory and cuda,
    )


def settle_monitoring(
    problem: Problem, length: Length, steps: int, step_tokens: int, notes: Notes, *, trial: bool
) -> Monitoring:
    """`steps` is the number expected, which for a run limited by time is an estimate."""
    train, checkpoint, data = problem.request.config.train, problem.request.config.checkpoint, problem.data
    rows = next((every for every in (50, 20, 10, 5, 2) if steps >= 25 * every), 1)
    log_every = notes.settle("train.log_every", train.log_every, rows, "logging waits for the device")

    every_steps, minutes, reason = 0, train.val_every_minutes, "validation is by time or epochs"
    if train.val_every == "auto" and not (minutes or train.val_every_epochs):
        times = min(20, max(4, steps // 200))
        if steps == length.max_steps:
            every_steps, reason = max(20, -(-steps // (times * rows)) * rows), "spread over the run"
        elif length.max_seconds:
            spacing = round(max(3, length.max_seconds / times) / 60, 2)
            minutes = notes.decide("train.val_every_minutes", spacing, "spread over the run")
    every_steps = notes.settle("train.val_every", train.val_every, every_steps, reason)
    part = min(data.val_tokens, max(2**14, min(8 * step_tokens, 2**19)))
    sample_tokens = 200 if data.tokenizer in ("char", "byte") else 80
    saves = Interval(
        steps=checkpoint.every_steps,
        seconds=_seconds(checkpoint.every_minutes),
        epochs=checkpoint.every_epochs,
    )
    return Monitoring(
        log_every=log_every,
        validation=Interval(
            steps=every_steps or None, seconds=_seconds(minutes), epochs=train.val_every_epochs
        ),
        val_part_tokens=notes.settle("train.val_tokens", train.val_tokens, part, "a few steps' worth"),
        val_whole=not trial,
        sample_tokens=notes.settle("train.sample_tokens", train.sample_tokens, sample_tokens, "a few lines"),
        sample_prompt=train.sample_prompt,
        checkpoints=saves if checkpoint.enabled else None,
        keep_checkpoints=checkpoint.keep,
        compress=checkpoint.compress,
        patience=train.patience,
        profile=train.profile,
    )


def saves_in_background(
    problem: Problem, run: Execution, monitoring: Monitoring, steps: int, seconds: float, notes: Notes
) -> bool:
    """Whether there are saves before the last, and room in the host for a copy of the model's state."""
    if monitoring.checkpoints is None or not any(
        (interval.steps or steps) < steps
        or (interval.seconds or 2 * seconds) < 2 * seconds
        or interval.epochs
        for interval in (monitoring.checkpoints, monitoring.validation)
    ):
        return False
    size, hardware = problem.checkpoint_bytes(), problem.hardware
    if hardware.kind == "cuda":
        room = (hardware.host_bytes or float("inf")) / (4 if run.offload else 2)
    else:
        room = problem.capacity_bytes * (1 - HEADROOM) - problem.memory(run).total
    if size > room:
        notes.warn(
            f"Training will wait for each save, for want of room for a copy of {format_bytes(size)}. "
            "Free some memory if that takes too long."
        )
    return size <= room


def estimate_closing(problem: Problem, monitoring: Monitoring, throughput: float, notes: Notes) -> Closing:
    config, shape, data = problem.request.config, problem.shape, problem.data
    val_tokens = data.val_tokens if monitoring.val_whole else monitoring.val_part_tokens
    closing = Closing(
        validation=val_tokens / (VALIDATION_SPEEDUP * throughput),
        sample=monitoring.sample_tokens * (shape.n_layer + 1) * _SAMPLE_SECONDS_PER_LAYER,
        save=config.checkpoint.enabled * checkpoint_bytes(shape, problem.optimizer) / _SAVE_BYTES_PER_SECOND,
        report=config.report * _REPORT_SECONDS,
    )
    if config.train.max_time and closing.validation > parse_duration(config.train.max_time) / 3:
        notes.warn(
            f"The last validation should take about {format_duration(closing.validation)} of "
            f"train.max_time={config.train.max_time}. Give more time, or a smaller data.val_fraction."
        )
    return closing


def _seconds(minutes: float | None) -> float | None:
    return None if minutes is None else 60 * minutes
