"""`plan()`: a pure function from the config, the hardware and the data to every setting of a run."""

from dataclasses import replace

from gptlab.config.compose import Request
from gptlab.config.schema import TrainConfig
from gptlab.data.tokens import DataFacts
from gptlab.hardware.facts import Hardware
from gptlab.model.base_shape import BaseShape
from gptlab.model.shape import GPTShape
from gptlab.planning import memory, tuning_recipe
from gptlab.planning.device import settle_device, settle_precision
from gptlab.planning.execution import settle_execution
from gptlab.planning.layout import ONE_DEVICE, Layout, candidates, count_devices
from gptlab.planning.length import check_repeats, default_step_size, has_length, settle_length
from gptlab.planning.notes import Notes
from gptlab.planning.problem import Problem
from gptlab.planning.recipe import settle_optimizer, settle_schedule
from gptlab.planning.settings import Execution, Plan
from gptlab.planning.sizing import settle_shape
from gptlab.planning.speed import COMPILE_SECONDS
from gptlab.planning.spreading import settle_layout
from gptlab.planning.trial import shrink_to_trial
from gptlab.planning.upkeep import (
    estimate_closing,
    saves_in_background,
    settle_loader,
    settle_monitoring,
    train_bytes,
)


def plan(
    request: Request[TrainConfig],
    hardware: Hardware,
    data: DataFacts,
    kept: Execution | None = None,
    base: BaseShape | None = None,
    kept_layout: Layout = ONE_DEVICE,
) -> Plan:
    """`kept` is how the run went before, which stays if it still fits. `base` makes it a fine-tune.

    `hardware` is what one process has to itself.
    """
    notes, parallel = Notes(), request.config.parallel
    layouts = candidates(parallel, count_devices(parallel, 1 if hardware.gpus is None else hardware.gpus))
    if data.tokenizer_reason:
        notes.decide("data.tokenizer", data.tokenizer, data.tokenizer_reason)
    gpu, absent = settle_device(request, hardware, notes)
    precision = settle_precision(gpu, hardware, notes, exact=request.given("gpu.precision"))
    capacity = memory.capacity_bytes(hardware, gpu.memory_gb)
    trial = absent and not has_length(request.config.train)
    shape: GPTShape
    if base and data.examples:
        shape, step_size = base, tuning_recipe.default_step_size(data.examples)
        notes.settle(
            "train.seq_len", request.config.train.seq_len, base.context, "the longest example, within a limit"
        )
        request = tuning_recipe.settle_tuning(request, base, data.examples, notes, trial=trial)
    else:
        shape = settle_shape(request.config, _together(hardware, layouts[0]), capacity, data, notes)
        step_size = default_step_size(shape, data, request.config.train.epochs)
        if trial:
            request, shape, step_size = shrink_to_trial(request, hardware, shape, step_size, notes)
    config = request.config

    loader = settle_loader(config.data, hardware, capacity, data, notes)
    problem = Problem(
        request=request,
        gpu=gpu,
        hardware=hardware,
        data=data,
        shape=shape,
        optimizer=config.optim.name,
        precision=precision,
        default_step_size=step_size,
        capacity_bytes=capacity,
        token_bytes=train_bytes(data) if loader.preload else 0,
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
        execution, step_size = kept, config.train.batch_size
    else:
        execution, step_size = settle_execution(problem, notes)
    length = settle_length(config, shape, data, step_size, notes)

    step_seconds, step_tokens = (
        problem.step_time(execution, step_size).seconds,
        round(step_size * shape.sequence_tokens),
    )
    rate = step_tokens / step_seconds
    compile_seconds = COMPILE_SECONDS[hardware.kind] if execution.compile else 0
    by_steps = length.max_steps * step_seconds + compile_seconds if length.max_steps else float("inf")
    seconds = min(by_steps, length.max_seconds or float("inf"))
    steps = (
        length.max_steps if length.max_steps and seconds == by_steps else max(1, int(seconds / step_seconds))
    )
    check_repeats(data, steps * step_tokens, notes)
    # The recipe follows the step limit if there is one, so that it is the same on every device.
    optimizer = settle_optimizer(config, shape, length.max_steps or steps, notes)
    schedule = settle_schedule(config, length.max_steps or steps, notes)
    monitoring = settle_monitoring(config, length, steps, step_tokens, data, notes, trial=trial)
    background = saves_in_background(problem, execution, monitoring, steps, seconds, notes)
    monitoring = replace(monitoring, background_saves=background)
    copy_bytes = problem.checkpoint_bytes() if background and hardware.kind != "cuda" else 0
    closing = estimate_closing(config, shape, monitoring, data, rate, notes)
    return Plan(
        hardware=hardware,
        model=shape,
        execution=execution,
        step_size=step_size,
        length=length,
        optimizer=optimizer,
        schedule=schedule,
        label_smoothing=config.train.label_smoothing,
        border_token=data.end_token if execution.masked else None,
        seed=config.train.seed,
        loader=loader,
        monitoring=monitoring,
        trial=trial,
        capacity_bytes=capacity,
        memory=replace(problem.memory(execution), checkpoint=copy_bytes),
        tokens_per_second=rate,
        warm_up_seconds=compile_seconds,
        closing=closing,
        decisions=tuple(notes.decisions.values()),
        warnings=tuple(notes.warnings),
        layout=problem.layout,
    )


def _together(hardware: Hardware, layout: Layout) -> Hardware:
    """All the ranks as one faster device, for sizing a model to the time there is."""
    return replace(hardware, peak_flops=hardware.peak_flops * layout.ranks)
