"""Time micro-batch sizes and compile modes on the device present, and keep the winner as a `gpu` file."""

import logging
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from gptlab.config.compose import CONF_DIR, Request
from gptlab.config.options import show
from gptlab.config.schema import CompileMode, TrainConfig
from gptlab.data.tokens import PreparedData
from gptlab.diagnosis.dry_run import dry_run
from gptlab.errors import UserError
from gptlab.hardware.facts import Hardware
from gptlab.places import user_conf_dir
from gptlab.planning.fitting import DoesNotFit
from gptlab.planning.plan import plan
from gptlab.planning.settings import Plan
from gptlab.staging import staged
from gptlab.tasks import task_for
from gptlab.units import format_count

log = logging.getLogger(__name__)

_MARK = "# Written by `gptlab diagnose tune=true` (format 1)"
_BATCH_SIZES = 4
_CLEAR_GAIN = 1.03  # less than this is noise, so the smaller or simpler setting wins


@dataclass(frozen=True)
class Trial:
    plan: Plan
    tokens_per_second: float

    def to_dict(self) -> dict[str, Any]:
        run = self.plan.execution
        return {
            "batch_size": run.micro_batch_size,
            "compile": run.compile,
            "tokens_per_second": self.tokens_per_second,
        }


def tuned_file(name: str) -> Path:
    """Refuses a name that would hide or overwrite a file that tuning did not write."""
    path = user_conf_dir() / "gpu" / f"{name}.yaml"
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]*", name) or name in ("null", "true", "false"):
        raise UserError(f"name={name} cannot name a gpu file. Use a letter, then letters, digits, - and _.")
    try:
        taken = (path.exists() or path.is_symlink()) and not _is_tuned(path)
    except OSError as error:
        raise UserError(
            f"Cannot read {path}: {error.strerror}. Set GPTLAB_CONFIG to another folder."
        ) from error
    if taken or (CONF_DIR / "gpu" / path.name).exists():
        raise UserError(f"There is already a gpu={name} that tuning did not write. Give another name.")
    return path


def _is_tuned(path: Path) -> bool:
    return path.is_file() and path.read_bytes().startswith(_MARK.encode())


def tune(request: Request[TrainConfig], first: Plan, data: PreparedData, path: Path) -> dict[str, Any]:
    """Keys that were given on the command line are not tuned."""
    hardware, gpu = first.hardware, request.config.gpu

    def attempt(batch_size: int, mode: Any) -> list[Trial]:
        settings = replace(
            gpu,
            batch_size=batch_size,
            accumulation="auto",
            compile=mode,
            recompute=first.execution.gradient_checkpointing,
            offload=first.execution.offload,
        )
        config = replace(
            request.config,
            gpu=settings,
            train=replace(request.config.train, batch_size=first.global_batch_size),
        )
        try:
            made = plan(
                Request(config, (*request.overrides, "gpu.batch_size=")),
                hardware,
                data.facts,
                task_for(config),
            )
        except DoesNotFit:
            return []
        timing = dry_run(config, replace(made, model=first.model), data, whole_micro_batches=True)
        rate = made.global_batch_size * made.seq_len / timing.step_seconds
        log.info("  micro-batch %d, compile=%s: %s tokens/s", batch_size, show(mode), format_count(rate))
        return [] if timing.ran_out_of_memory else [Trial(made, rate)]

    log.info("Tuning on %s", hardware.name)
    plain, *modes = [first.execution.compile] if request.given("gpu.compile") else [False, *_modes(hardware)]
    trials = [trial for size in _sizes(request, first) for trial in attempt(size, plain)]
    size = _winner(trials).plan.execution.micro_batch_size if trials else first.execution.micro_batch_size
    trials += [trial for mode in modes for trial in attempt(size, mode)]
    if not trials:
        raise UserError("Every setting ran out of memory. Close other programs, or try gpu.recompute=true.")
    _write(path, _winner(trials), request)
    return {
        "file": str(path),
        "gpu": path.stem,
        "best": _winner(trials).to_dict(),
        "trials": [t.to_dict() for t in trials],
    }


def _modes(hardware: Hardware) -> list[CompileMode]:
    if hardware.compiler_problem:
        return []
    return ["default", "reduce-overhead", "max-autotune"] if hardware.kind == "cuda" else ["default"]


def _sizes(request: Request[TrainConfig], first: Plan) -> list[int]:
    planned = first.execution.micro_batch_size
    if request.given("gpu.batch_size"):
        return [planned]
    around = {
        min(first.global_batch_size, max(1, 2 * planned >> halvings)) for halvings in range(_BATCH_SIZES + 1)
    }
    return sorted(around)[-_BATCH_SIZES:]


def _winner(trials: list[Trial]) -> Trial:
    fastest = max(trial.tokens_per_second for trial in trials)
    return next(trial for trial in trials if trial.tokens_per_second * _CLEAR_GAIN >= fastest)


def _write(path: Path, winner: Trial, request: Request[TrainConfig]) -> None:
    made, gpu = winner.plan, request.config.gpu
    run, model, hardware = made.execution, made.model, made.hardware
    values: dict[str, Any] = {
        "name": path.stem,
        "device": hardware.kind,
        "memory_gb": gpu.memory_gb,
        "precision": run.precision_name,
        "batch_size": run.micro_batch_size,
        "compile": run.compile,
    }
    if hardware.kind == "cuda":
        values["card"] = {"name": hardware.name, "tflops": gpu.card.tflops}
    heading = (
        f"{_MARK}\n# for {model.n_layer} layers x {model.d_model} at {made.seq_len} tokens, where it gave "
        f"{winner.tokens_per_second:,.0f} tokens/s.\n"
    )
    with staged(path.resolve(), ours=_is_tuned) as partial:
        partial.write_text(heading + yaml.safe_dump(values, sort_keys=False), encoding="utf-8")
