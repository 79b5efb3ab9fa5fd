"""A dry run times a few real steps of a plan, through the same module, loader and Trainer as a run.

Tuning makes one for each micro-batch size and compile mode, and keeps the winner as a `gpu` file.
"""

import gc
import logging
import re
import time
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import torch
import yaml
from lightning.pytorch import Callback, Trainer

from gptlab.config.compose import CONF_DIR, Request
from gptlab.config.options import show
from gptlab.config.schema import CompileMode, GpuConfig, TrainConfig
from gptlab.datasets.dataset import Dataset
from gptlab.errors import UserError
from gptlab.places import user_conf_dir
from gptlab.planning.fitting import DoesNotFit
from gptlab.planning.plan import plan
from gptlab.planning.settings import Length, Plan
from gptlab.runs.record import RunRecord
from gptlab.staging import staged
from gptlab.tasks import task_for
from gptlab.training.callbacks.metrics import UNSTEADY_STEPS
from gptlab.training.clock import Phase
from gptlab.training.run import assemble
from gptlab.training.trainer import make_trainer, quiet_lightning
from gptlab.units import format_count

log = logging.getLogger(__name__)

STEADY_SECONDS = 3.0
FEWEST_STEADY_STEPS = 3
LONGEST_STEP_SECONDS = 1.5
_FEWEST_TOKENS = 1024  # in a micro-batch that was cut down, so that its matrix products stay efficient
_MARK = "# Written by `gptlab diagnose tune=true` (format 1)"
_SIZES = 4  # how many micro-batch sizes are tried, from twice the planned one down
_CLEAR_GAIN = 1.03  # less than this is noise, so the smaller or simpler setting wins


class Timing(NamedTuple):
    tokens_per_second: float
    warm_up_seconds: float  # what the first steps took beyond the others: compiling, mostly
    steps: int
    scaled: bool  # whether a part of the step was timed, and the rest worked out from it
    ran_out_of_memory: bool


def dry_run(config: TrainConfig, plan: Plan, data: Dataset, *, whole_micro_batches: bool = False) -> Timing:
    # A GPU's speed depends too much on the micro-batch's size, and its memory is worth trying.
    small = _cut_down(plan, whole_micro_batches=whole_micro_batches or plan.hardware.kind == "cuda")
    record = RunRecord(id="", requested={}, settled={}, data=data.facts).following(small, config)
    module, datamodule = assemble(record, small, data)
    module.standalone = False
    timer, counters = _Timer(), module.counters
    with quiet_lightning():
        trainer = make_trainer(small, [timer], limit_val_batches=0)
        trainer.fit(module, datamodule=datamodule)
    del module, datamodule, trainer
    gc.collect()
    torch.cuda.empty_cache()

    whole, part = plan.step_time(), small.step_time()
    scales: dict[Phase, float] = {
        "forward_backward": whole.micro_batch_seconds / part.micro_batch_seconds,
        "optimizer": whole.optimizer_seconds / part.optimizer_seconds,
    }
    steps = counters.step - UNSTEADY_STEPS
    per_step = {phase: (seconds - timer.unsteady[phase]) / steps for phase, seconds in timer.ended.items()}
    step_seconds = sum(seconds * scales.get(phase, 1) for phase, seconds in per_step.items())
    return Timing(
        tokens_per_second=plan.global_batch_size * plan.seq_len / step_seconds,
        warm_up_seconds=max(0.0, sum(timer.unsteady.values()) - UNSTEADY_STEPS * sum(per_step.values())),
        steps=steps,
        scaled=whole != part,
        ran_out_of_memory=counters.memory_retries > 0,
    )


def _cut_down(plan: Plan, *, whole_micro_batches: bool) -> Plan:
    """A plan with a step short enough to time: fewer micro-batches, then a smaller one, then fewer layers."""
    plan = replace(plan, length=Length(max_steps=None, max_sequences=None, max_seconds=None))
    while plan.step_time().seconds > LONGEST_STEP_SECONDS:
        size = plan.execution.micro_batch_size
        if plan.accumulation > 1:
            plan = replace(plan, global_batch_size=plan.accumulation // 2 * size)
        elif not whole_micro_batches and size // 2 * plan.seq_len >= _FEWEST_TOKENS:
            halved = replace(plan.execution, micro_batch_size=size // 2)
            plan = replace(plan, global_batch_size=size // 2, execution=halved)
        elif plan.model.n_layer > 1 and plan.hardware.kind != "cuda":
            plan = replace(plan, model=replace(plan.model, n_layer=plan.model.n_layer // 2))
        else:
            break
    return plan


class _Timer(Callback):
    """Reads the clock after the first, unsteady steps, and again when it stops the run."""

    def __init__(self) -> None:
        self.unsteady: dict[Phase, float] = {}
        self.ended: dict[Phase, float] = {}
        self._steady_from = 0.0

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: object) -> None:
        if module.counters.step == UNSTEADY_STEPS:
            self.unsteady, self._steady_from = module.clock.read(), time.monotonic()
        enough = module.counters.step >= UNSTEADY_STEPS + FEWEST_STEADY_STEPS
        if enough and time.monotonic() - self._steady_from > STEADY_SECONDS:
            self.ended, trainer.should_stop = module.clock.read(), True


def tuned_file(name: str) -> Path:
    """Where to save the result. A name is refused if it would hide or replace a file from elsewhere."""
    path = user_conf_dir() / "gpu" / f"{name}.yaml"
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]*", name) or name in ("null", "true", "false"):
        raise UserError(f"name={name} cannot name a gpu file. Use a letter, then letters, digits, - and _.")
    try:
        taken = (path.exists() or path.is_symlink()) and not _is_tuned(path)
    except OSError as error:
        remedy = "Set GPTLAB_CONFIG to another folder."
        raise UserError(f"Cannot read {path}: {error.strerror}. {remedy}") from error
    if taken or (CONF_DIR / "gpu" / path.name).exists():
        raise UserError(f"There is already a gpu={name} that tuning did not write. Give another name.")
    return path


def _is_tuned(path: Path) -> bool:
    return path.is_file() and path.read_bytes().startswith(_MARK.encode())


def tune(request: Request[TrainConfig], first: Plan, data: Dataset, path: Path) -> dict[str, Any]:
    """Try micro-batch sizes, then compile modes at the best size. Keys that the user gave are not tuned."""
    hardware, run, config = first.hardware, first.execution, request.config
    gpu = replace(config.gpu, accumulation="auto", recompute=run.gradient_checkpointing, offload=run.offload)
    config = replace(config, train=replace(config.train, batch_size=first.global_batch_size))
    trials: list[dict[str, Any]] = []

    def attempt(size: int, mode: CompileMode | Literal[False]) -> None:
        tried = replace(config, gpu=replace(gpu, batch_size=size, compile=mode))
        exact = Request(tried, (*request.overrides, "gpu.batch_size="))
        try:
            made = plan(exact, hardware, data.facts, task_for(config))
        except DoesNotFit:
            return
        timing = dry_run(tried, replace(made, model=first.model), data, whole_micro_batches=True)
        rate = timing.tokens_per_second
        log.info("  micro-batch %d, compile=%s: %s tokens/s", size, show(mode), format_count(rate))
        if not timing.ran_out_of_memory:
            trials.append({"batch_size": size, "compile": made.execution.compile, "tokens_per_second": rate})

    log.info("Tuning on %s", hardware.name)
    halved = (2 * run.micro_batch_size // 2**times for times in range(_SIZES + 1))
    sizes = sorted({min(first.global_batch_size, max(1, size)) for size in halved})[-_SIZES:]
    for size in [run.micro_batch_size] if request.given("gpu.batch_size") else sizes:
        attempt(size, run.compile if request.given("gpu.compile") else False)
    if not request.given("gpu.compile") and not hardware.compiler_problem:
        size = _winner(trials)["batch_size"] if trials else run.micro_batch_size
        modes: tuple[CompileMode, ...] = get_args(CompileMode) if hardware.kind == "cuda" else ("default",)
        for mode in modes:
            attempt(size, mode)
    if not trials:
        raise UserError("Every setting ran out of memory. Close other programs, or try gpu.recompute=true.")
    _write(path, _winner(trials), first, gpu)
    return {"file": str(path), "gpu": path.stem, "best": _winner(trials), "trials": trials}


def _winner(trials: list[dict[str, Any]]) -> dict[str, Any]:
    fastest = max(trial["tokens_per_second"] for trial in trials)
    return next(trial for trial in trials if trial["tokens_per_second"] * _CLEAR_GAIN >= fastest)


def _write(path: Path, best: dict[str, Any], first: Plan, gpu: GpuConfig) -> None:
    model, hardware = first.model, first.hardware
    values: dict[str, Any] = {
        "name": path.stem,
        "device": hardware.kind,
        "memory_gb": gpu.memory_gb,
        "precision": first.execution.precision_name,
        "batch_size": best["batch_size"],
        "compile": best["compile"],
    }
    if hardware.kind == "cuda":
        values["card"] = {"name": hardware.name, "tflops": gpu.card.tflops}
    heading = (
        f"{_MARK}\n# for {model.n_layer} layers x {model.d_model} at {first.seq_len} tokens, where it gave "
        f"{best['tokens_per_second']:,.0f} tokens/s.\n"
    )
    with staged(path.resolve(), ours=_is_tuned) as partial:
        partial.write_text(heading + yaml.safe_dump(values, sort_keys=False), encoding="utf-8")
