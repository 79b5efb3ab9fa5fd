"""`plan()`: a pure function from the config, the hardware, the data and the task to a run's settings."""

from dataclasses import replace
from math import ceil, inf, log2
from typing import NamedTuple, Protocol

from gptlab.config.compose import Request
from gptlab.config.options import flatten
from gptlab.config.schema import DataConfig, Precision, TrainConfig
from gptlab.data.facts import DataFacts
from gptlab.data.text.tokens import token_dtype
from gptlab.engine.execution import Execution
from gptlab.errors import UserError
from gptlab.hardware.facts import Hardware
from gptlab.model.shape import BaseShape, ModelShape
from gptlab.planning import hyperparameters
from gptlab.planning.device import settle_device, settle_precision
from gptlab.planning.execution import settle_execution, settle_layout
from gptlab.planning.layout import ONE_DEVICE, Layout, candidates, count_devices
from gptlab.planning.memory import capacity_bytes, checkpoint_bytes
from gptlab.planning.problem import Problem
from gptlab.planning.settings import (
    VALIDATION_SPEEDUP,
    Closing,
    Interval,
    Length,
    Loader,
    Monitoring,
    Notes,
    Plan,
)
from gptlab.planning.speed import COMPILE_SECONDS, RECORDING_SECONDS
from gptlab.units import MIB, format_bytes, format_duration, parse_duration

PRELOAD_SHARE = 0.05  # the share of the capacity that preloaded tokens may take by default
PRELOAD_BYTES = 32 * MIB  # more would slow the start, and the disk keeps up with any GPU
_SAVE_BYTES_PER_SECOND = 3e8
_REPORT_SECONDS = 1.5
_VALIDATION_SHARE = 0.02  # the share of a time limit that the last validation should take
_FEWEST_VAL_TOKENS = 2**16
_SAMPLE_SECONDS_PER_LAYER = 4e-4  # for each token


class Situation(NamedTuple):
    """What is known before a task settles its defaults."""

    request: Request[TrainConfig]
    hardware: Hardware  # what one rank has
    ranks: int
    capacity_bytes: int
    data: DataFacts
    base: BaseShape | None
    trial: bool  # the card that was named is absent, and no length was given
    precision: Precision = "fp32"


class TaskDefaults(NamedTuple):
    """What a task settles for the planner."""

    config: TrainConfig  # with the task's `auto` keys settled; the planner settles the rest
    shape: ModelShape
    global_batch_size: int  # unless the config sets it
    preload_in_host: bool = False  # whether `data.preload` holds the tokens in the host, not on the device
    regularisation: float = 0.0  # from 0 to about 1, by how often the text is repeated
    first_sight: float = 0.0  # work that each example needs only once, as a share of its time in a step


class Recipe(Protocol):
    """What the planner asks of a task."""

    recordable: bool

    def defaults(self, situation: Situation, notes: Notes) -> TaskDefaults:
        """`notes` takes the reason for each choice."""

    def footprint(self, config: TrainConfig, shape: ModelShape, /) -> int:
        """The bytes that the task holds on each device, beyond the model's own."""


def plan(
    request: Request[TrainConfig],
    hardware: Hardware,
    data: DataFacts,
    task: Recipe,
    base: BaseShape | None = None,
    kept: Execution | None = None,
    kept_layout: Layout = ONE_DEVICE,
) -> Plan:
    """`hardware` is what one process has to itself. A resumed run keeps its execution, `kept`, if that fits.

    plan(compose(TRAIN, ["model=gpt_small"]), hardware, data.facts, task).execution.micro_batch_size
    """
    notes, parallel = Notes(), request.config.parallel
    layouts = candidates(parallel, count_devices(parallel, hardware.gpus))
    if data.tokenizer_reason:
        notes.decide("data.tokenizer", data.tokenizer, data.tokenizer_reason)
    gpu, absent = settle_device(request, hardware, notes)
    precision = settle_precision(gpu, hardware, notes, exact=request.given("gpu.precision"))
    capacity = capacity_bytes(hardware, gpu.memory_gb)
    trial = absent and not hyperparameters.has_length(request.config.train)
    situation = Situation(request, hardware, layouts[0].ranks, capacity, data, base, trial, precision)
    defaults = task.defaults(situation, notes)
    config, shape = defaults.config, defaults.shape
    drop_last = notes.settle("data.drop_last", config.data.drop_last, True, "every step has a full batch")
    config = replace(config, data=replace(config.data, drop_last=drop_last))
    if config.optim._target_ and request.given("optim.name"):
        raise UserError("optim.name and optim._target_ each choose the optimizer. Drop one of them.")

    token_bytes = data.train_tokens * token_dtype(data.vocab_size).itemsize
    tokens_off_device = defaults.preload_in_host and hardware.kind == "cuda"
    room = (hardware.host_bytes or capacity) if tokens_off_device else capacity
    loader = _settle_loader(config.data, hardware, room, token_bytes, notes)
    average = notes.settle("train.average", config.train.average, 0.0, "little to gain in this kind of run")
    task_bytes = task.footprint(replace(config, gpu=replace(config.gpu, precision=precision)), shape)
    problem = Problem(
        request=replace(request, config=config),
        gpu=gpu,
        hardware=hardware,
        data=data,
        shape=shape,
        optimizer=config.optim.rule_name,
        precision=precision,
        default_global_batch_size=defaults.global_batch_size,
        capacity_bytes=capacity,
        token_bytes=token_bytes if loader.preload and not tokens_off_device else 0,
        task_bytes=task_bytes + shape.trained_bytes if average else task_bytes,
        recordable=task.recordable,
    )
    if kept and kept_layout in layouts and replace(problem, layout=kept_layout).fits(kept):
        layouts = [kept_layout]
    problem = replace(problem, layout=settle_layout(problem, layouts, notes))
    if average and not problem.layout.holds_whole_model:
        if request.given("train.average"):
            raise UserError("train.average needs each device to hold the whole model. Drop it, or use ddp.")
        average = notes.decide("train.average", 0.0, "no device holds the whole model")
        problem = replace(problem, task_bytes=task_bytes)
    sampled = _settle_sampled_softmax(problem, notes)
    unchanged = kept and problem.layout == kept_layout and kept.masked == config.data.mask_documents
    if kept and unchanged and config.train.batch_size != "auto" and problem.fits(kept):
        execution, global_batch_size = kept, config.train.batch_size
    else:
        execution, global_batch_size = settle_execution(problem, notes)
    length = hyperparameters.settle_length(config, shape, data, global_batch_size, notes)

    step_seconds = problem.step_time(execution, global_batch_size).seconds
    step_tokens = round(global_batch_size * shape.workload.mean_tokens)
    throughput = step_tokens / step_seconds
    compile_seconds = COMPILE_SECONDS[hardware.kind] if execution.compile else 0
    if execution.cuda_graphs and shape.workload.varying_batches:
        compile_seconds += RECORDING_SECONDS
    examples_seen = min(data.examples or 0, length.max_sequences or inf)
    warm_up_seconds = (
        compile_seconds + defaults.first_sight * examples_seen / global_batch_size * step_seconds
    )
    steps, seconds = _expected_length(length, step_seconds, warm_up_seconds)
    hyperparameters.check_repeats(data, steps * step_tokens, notes)
    # The hyperparameters follow the step limit if there is one, so that they are the same on every device.
    # The epochs that a time limit is cut to are only a ceiling.
    planned = steps if hyperparameters.may_end_early(request.config.train) else length.max_steps or steps
    optimizer = hyperparameters.settle_optimizer(
        config, shape, planned, notes, step_tokens, defaults.regularisation
    )
    schedule = hyperparameters.settle_schedule(config, planned, notes)
    time_limit = None if steps == length.max_steps else length.max_seconds
    monitoring = _settle_monitoring(problem, time_limit, steps, step_tokens, notes, trial=trial)
    monitoring = _settle_last_validation(problem, monitoring, throughput, notes)
    copy_bytes = _background_copy_bytes(problem, execution, monitoring, steps, seconds, notes)
    closing = _estimate_closing(problem, monitoring, throughput, notes)
    made = Plan(
        hardware=hardware,
        model=shape,
        execution=execution,
        global_batch_size=global_batch_size,
        length=length,
        optimizer=optimizer,
        schedule=schedule,
        label_smoothing=config.train.label_smoothing,
        boundary_token=data.end_token if execution.masked else None,
        seed=config.train.seed,
        loader=loader,
        monitoring=replace(monitoring, background_saves=copy_bytes > 0),
        trial=trial,
        capacity_bytes=capacity,
        memory=replace(problem.memory(execution), checkpoint=0 if problem.cuda else copy_bytes),
        tokens_per_second=throughput,
        warm_up_seconds=warm_up_seconds,
        closing=closing,
        decisions=tuple(notes.decisions.values()),
        warnings=tuple(notes.warnings),
        layout=problem.layout,
        average=average,
        sampled_softmax=sampled,
        teacher_seconds=data.teacher_seconds,
    )
    if execution is kept:  # running out of memory may have lowered it below what the user gave
        asked = flatten(made.resolve(config))
        for key, value in made.execution_keys().items():
            if asked[key] not in ("auto", value):
                notes.decide(key, value, "as the run went before")
    return replace(made, decisions=tuple(notes.decisions.values()))


def _expected_length(length: Length, step_seconds: float, warm_up_seconds: float) -> tuple[int, float]:
    """The steps and the seconds that the run should take, by whichever limit comes first."""
    time_limit = length.max_seconds or inf
    if length.max_steps and (seconds := length.max_steps * step_seconds + warm_up_seconds) <= time_limit:
        return length.max_steps, seconds
    return max(1, int(time_limit / step_seconds)), time_limit


def _settle_sampled_softmax(problem: Problem, notes: Notes) -> float:
    train = problem.request.config.train
    share = notes.settle("train.sampled_softmax", train.sampled_softmax, 0.0, "it is for short runs on a CPU")
    if share and (problem.data.examples or train.label_smoothing or problem.layout.pipeline > 1):
        raise UserError(
            "train.sampled_softmax does not go with fine-tuning, train.label_smoothing or parallel.pipeline. "
            "Give train.sampled_softmax=0."
        )
    return share


def _settle_loader(config: DataConfig, hardware: Hardware, capacity: int, size: int, notes: Notes) -> Loader:
    """`size` is the bytes of the training tokens, and `capacity` is the memory that would hold them."""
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


def _settle_monitoring(
    problem: Problem, time_limit: float | None, steps: int, step_tokens: int, notes: Notes, *, trial: bool
) -> Monitoring:
    """`steps` is the number expected, which is an estimate if a `time_limit` ends the run first."""
    train, checkpoint, data = problem.request.config.train, problem.request.config.checkpoint, problem.data
    usual_log_every = next((every for every in (50, 20, 10, 5, 2) if steps >= 25 * every), 1)
    log_every = notes.settle(
        "train.log_every", train.log_every, usual_log_every, "logging waits for the device"
    )

    every_steps, minutes, reason = 0, train.val_every_minutes, "validation is by time or epochs"
    if train.val_every == "auto" and not (minutes or train.val_every_epochs):
        times, spread = min(20, max(4, steps // 200)), "spread over the run"
        # Planned epochs may overrun the time limit, and the clock must time a validation before the last.
        ceiling = train.max_time and "train.epochs" in notes.decisions and parse_duration(train.max_time)
        if limit := time_limit or ceiling:
            spacing = round(max(3, limit / times) / 60, 2)
            minutes = notes.decide("train.val_every_minutes", spacing, spread)
        if not time_limit:
            every_steps = max(20, ceil(steps / (times * usual_log_every)) * usual_log_every)
            reason = spread
    every_steps = notes.settle("train.val_every", train.val_every, every_steps, reason)
    seconds = minutes and 60 * minutes
    part = min(data.val_tokens, max(2**14, min(8 * step_tokens, 2**19)))
    sample_tokens = 200 if data.tokenizer in ("char", "byte") else 80
    save_seconds = checkpoint.every_minutes and 60 * checkpoint.every_minutes
    saves = Interval(steps=checkpoint.every_steps, seconds=save_seconds, epochs=checkpoint.every_epochs)
    return Monitoring(
        log_every=log_every,
        validation=Interval(steps=every_steps or None, seconds=seconds, epochs=train.val_every_epochs),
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


def _settle_last_validation(
    problem: Problem, usual: Monitoring, throughput: float, notes: Notes
) -> Monitoring:
    train, data = problem.request.config.train, problem.data
    tokens, reason = 0, "the whole split"
    if train.max_time and not data.examples:
        affordable = _VALIDATION_SHARE * parse_duration(train.max_time) * VALIDATION_SPEEDUP * throughput
        if 2 * (enough := max(_FEWEST_VAL_TOKENS, affordable)) < data.val_tokens:
            tokens, reason = 2 ** int(log2(enough)), "the whole split would take too much of the time"
    tokens = notes.settle("train.last_val_tokens", train.last_val_tokens, tokens, reason)
    if tokens and data.examples:
        raise UserError("A fine-tune validates on all its held-out examples. Drop train.last_val_tokens.")
    tokens = tokens and max(tokens, usual.val_part_tokens)
    return replace(usual, last_val_tokens=tokens if tokens < data.val_tokens else 0)


def _background_copy_bytes(
    problem: Problem, run: Execution, monitoring: Monitoring, steps: int, seconds: float, notes: Notes
) -> int:
    """The size of the copy that one rank saves from in the background.

    It is 0 if the run saves only at its end, or if the host has no room for the copy.
    """
    if monitoring.checkpoints is None or not any(
        (every.steps or inf) < steps or (every.seconds or inf) < 2 * seconds or every.epochs
        for every in (monitoring.checkpoints, monitoring.validation)
    ):
        return 0
    shards = problem.layout.ranks if problem.layout.saves_shards else 1
    size = checkpoint_bytes(problem.shape, problem.optimizer) // shards
    if problem.cuda:
        room = (problem.hardware.host_bytes or inf) / (4 if run.offload else 2)
    else:
        room = problem.usable_bytes - problem.memory(run).total
    if size > room:
        notes.warn(
            f"Training will wait for each save, for want of room for a copy of {format_bytes(size)}. "
            "Free some memory if that takes too long."
        )
    return size if size <= room else 0


def _estimate_closing(problem: Problem, monitoring: Monitoring, throughput: float, notes: Notes) -> Closing:
    config, shape, data = problem.request.config, problem.shape, problem.data
    val_tokens = monitoring.last_val_tokens or data.val_tokens
    val_tokens = val_tokens if monitoring.val_whole else monitoring.val_part_tokens
    save_seconds = checkpoint_bytes(shape, problem.optimizer) / _SAVE_BYTES_PER_SECOND
    closing = Closing(
        validation=val_tokens / (VALIDATION_SPEEDUP * throughput),
        sample=monitoring.sample_tokens * (shape.n_layer + 1) * _SAMPLE_SECONDS_PER_LAYER,
        save=save_seconds if config.checkpoint.enabled else 0.0,
        report=_REPORT_SECONDS if config.report else 0.0,
    )
    if config.train.max_time and closing.validation > parse_duration(config.train.max_time) / 3:
        notes.warn(
            f"The last validation should take about {format_duration(closing.validation)} of "
            f"train.max_time={config.train.max_time}. Give more time, or a smaller data.val_fraction."
        )
    return closing
