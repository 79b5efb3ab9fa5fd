"""`plan()`: a pure function from the config, the hardware, the data and the task to a run's settings."""

from dataclasses import replace
from typing import NamedTuple, Protocol

from gptlab.config.compose import Request
from gptlab.config.options import flatten
from gptlab.config.schema import TrainConfig
from gptlab.data.tokens import DataFacts, token_dtype
from gptlab.errors import UserError
from gptlab.hardware.facts import Hardware
from gptlab.model.spec import BaseShape, Execution, ModelSpec
from gptlab.planning.device import settle_device, settle_precision
from gptlab.planning.execution import settle_execution, settle_layout
from gptlab.planning.hyperparameters import (
    check_repeats,
    has_length,
    settle_length,
    settle_optimizer,
    settle_schedule,
)
from gptlab.planning.layout import ONE_DEVICE, Layout, candidates, count_devices
from gptlab.planning.memory import capacity_bytes
from gptlab.planning.problem import Problem
from gptlab.planning.settings import Notes, Plan
from gptlab.planning.speed import COMPILE_SECONDS
from gptlab.planning.upkeep import estimate_closing, saves_in_background, settle_loader, settle_monitoring


class Situation(NamedTuple):
    """What is known before a task settles its defaults."""

    request: Request[TrainConfig]
    hardware: Hardware  # of one rank
    ranks: int
    capacity_bytes: int
    data: DataFacts
    base: BaseShape | None
    trial: bool  # the card that was named is absent, and no length was given


class TaskDefaults(NamedTuple):
    config: TrainConfig  # with the task's own `auto` keys settled; the planner settles the rest
    spec: ModelSpec
    global_batch_size: int  # the global batch size, unless the config sets it
    preload_in_host: bool = False  # whether `data.preload` holds the tokens there, and not on the device


class Recipe(Protocol):
    """What the planner asks of a task."""

    def defaults(self, situation: Situation, notes: Notes) -> TaskDefaults:
        """`notes` takes the reason for each choice."""

    def footprint(self, config: TrainConfig, spec: ModelSpec) -> int:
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
    """`hardware` is what one process has to itself. `kept` is how the run went before, and stays if it fits.

    plan(compose(TRAIN, ["model=gpt_small"]), hardware, data.facts, task).execution.micro_batch_size
    """
    notes, parallel = Notes(), request.config.parallel
    layouts = candidates(parallel, count_devices(parallel, 1 if hardware.gpus is None else hardware.gpus))
    if data.tokenizer_reason:
        notes.decide("data.tokenizer", data.tokenizer, data.tokenizer_reason)
    gpu, absent = settle_device(request, hardware, notes)
    precision = settle_precision(gpu, hardware, notes, exact=request.given("gpu.precision"))
    capacity = capacity_bytes(hardware, gpu.memory_gb)
    trial = absent and not has_length(request.config.train)
    situation = Situation(request, hardware, layouts[0].ranks, capacity, data, base, trial)
    config, shape, global_batch_size, preload_in_host = task.defaults(situation, notes)
    drop_last = notes.settle("data.drop_last", config.data.drop_last, True, "every step has a full batch")
    config = replace(config, data=replace(config.data, drop_last=drop_last))
    if config.optim._target_ and request.given("optim.name"):
        raise UserError("optim.name and optim._target_ each choose the optimizer. Drop one of them.")

    token_bytes = data.train_tokens * token_dtype(data.vocab_size).itemsize
    apart = preload_in_host and hardware.kind == "cuda"  # from the memory that the plan is for
    room = (hardware.host_bytes or capacity) if apart else capacity
    loader = settle_loader(config.data, hardware, room, token_bytes, notes)
    problem = Problem(
        request=replace(request, config=config),
        gpu=gpu,
        hardware=hardware,
        data=data,
        shape=shape,
        optimizer=config.optim.rule_name,
        precision=precision,
        default_global_batch_size=global_batch_size,
        capacity_bytes=capacity,
        token_bytes=token_bytes if loader.preload and not apart else 0,
        task_bytes=task.footprint(config, shape),
    )
    if kept and kept_layout in layouts and replace(problem, layout=kept_layout).fits(kept):
        layouts = [kept_layout]
    problem = replace(problem, layout=settle_layout(problem, layouts, notes))
    if (
        kept
        and problem.layout == kept_layout
        and config.train.batch_size != "auto"
        and kept.masked == config.data.mask_documents
        and problem.fits(kept)
    ):
        execution, global_batch_size = kept, config.train.batch_size
    else:
        execution, global_batch_size = settle_execution(problem, notes)
    length = settle_length(config, shape, data, global_batch_size, notes)

    step_seconds = problem.step_time(execution, global_batch_size).seconds
    step_tokens = round(global_batch_size * shape.sequence_tokens)
    throughput = step_tokens / step_seconds
    compile_seconds = COMPILE_SECONDS[hardware.kind] if execution.compile else 0
    by_steps = length.max_steps * step_seconds + compile_seconds if length.max_steps else float("inf")
    seconds = min(by_steps, length.max_seconds or float("inf"))
    steps = (seconds == by_steps and length.max_steps) or max(1, int(seconds / step_seconds))
    check_repeats(data, steps * step_tokens, notes)
    # These follow the step limit if there is one, so that they are the same on every device.
    optimizer = settle_optimizer(config, shape, length.max_steps or steps, notes)
    schedule = settle_schedule(config, length.max_steps or steps, notes)
    monitoring = settle_monitoring(problem, length, steps, step_tokens, notes, trial=trial)
    background = saves_in_background(problem, execution, monitoring, steps, seconds, notes)
    monitoring = replace(monitoring, background_saves=background)
    copy_bytes = problem.checkpoint_bytes() if background and hardware.kind != "cuda" else 0
    closing = estimate_closing(problem, monitoring, throughput, notes)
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
        monitoring=monitoring,
        trial=trial,
        capacity_bytes=capacity,
        memory=replace(problem.memory(execution), checkpoint=copy_bytes),
        tokens_per_second=throughput,
        warm_up_seconds=compile_seconds,
        closing=closing,
        decisions=tuple(notes.decisions.values()),
        warnings=tuple(notes.warnings),
        layout=problem.layout,
    )
    if execution is kept:  # which running out of memory may have taken below what was given
        asked = flatten(made.resolve(config))
        for key, value in made.execution_keys().items():
            if asked[key] not in ("auto", value):
                notes.decide(key, value, "as the run went before")
    return replace(made, decisions=tuple(notes.decisions.values()))
