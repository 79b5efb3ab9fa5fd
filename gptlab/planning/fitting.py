"""Make a run fit: a smaller micro-batch, then gradient checkpointing, then offload. Or say what would."""

from dataclasses import replace
from typing import Any

from gptlab.errors import UserError
from gptlab.model.spec import Execution
from gptlab.planning.batching import largest, settle_batching
from gptlab.planning.memory import HEADROOM
from gptlab.planning.problem import Problem
from gptlab.planning.settings import Memory, Notes
from gptlab.planning.sizing import PRESETS, preset_shape
from gptlab.units import format_bytes, format_count


class DoesNotFit(UserError):
    def __init__(self, cause: str, remedy: str, problem: Problem, run: Execution) -> None:
        super().__init__(f"{cause} {remedy}")
        self.cause, self.remedy, self.problem, self.run = cause, remedy, problem, run

    @property
    def memory(self) -> Memory:
        return self.problem.memory(self.run)


def settle_savings(problem: Problem, run: Execution, notes: Notes) -> Execution:
    """Settle gradient checkpointing and offload. The result may still not fit."""
    gpu, cuda = problem.gpu, problem.hardware.kind == "cuda"

    def needed(key: str, wanted: bool) -> bool:
        return notes.decide(key, wanted, "the run does not fit without it" if wanted else "not needed")

    if gpu.recompute == "auto":
        run = replace(run, gradient_checkpointing=needed("gpu.recompute", not _fits_somehow(problem, run)))
    if gpu.offload == "auto" and not cuda:
        notes.decide("gpu.offload", False, "this device shares the host's memory")
    elif problem.rule.stock:
        if run.offload:
            raise UserError("gpu.offload=true cannot move the state of optim._target_. Drop one of them.")
        notes.settle("gpu.offload", gpu.offload, False, "a stock optimizer holds its own state")
    elif gpu.offload == "auto" and problem.layout.uses_dtensors:
        notes.decide("gpu.offload", False, "the optimizer's state is sharded")
    elif gpu.offload == "auto" and needed("gpu.offload", not _fits_somehow(problem, run)):
        if problem.layout.state_shards == 1 and _fits_somehow(replace(problem, optimizer="adamw8bit"), run):
            notes.warn(
                "The optimizer's state is offloaded, which slows each step. optim=adamw8bit would fit "
                "without that, but changes what is learned."
            )
        run = replace(run, offload=True)
    elif run.offload and not cuda:
        notes.warn("gpu.offload=true saves nothing on a device that shares the host's memory.")
    return run


def _fits_somehow(problem: Problem, run: Execution) -> bool:
    return problem.fits(settle_batching(problem, run, Notes())[0])


def refusal(problem: Problem, run: Execution) -> DoesNotFit:
    shape, hardware = problem.shape, problem.hardware
    what = f"A model of {format_count(shape.parameters)} parameters"
    if problem.host_fits(run):
        needed_bytes = problem.memory(run).total / (1 - HEADROOM)
        cause = (
            f"{what} with {run.micro_batch_size} × {shape.context} tokens in a micro-batch needs about "
            f"{format_bytes(needed_bytes)}, and {format_bytes(problem.capacity_bytes)} is available on "
            f"{hardware.name}."
        )
    else:
        cause = (
            f"{what} needs to offload more than the host's {format_bytes(hardware.host_bytes or 0)} holds."
        )
    return DoesNotFit(cause, f"Try {' or '.join(_remedies(problem, run))}.", problem, run)


def _remedies(problem: Problem, run: Execution) -> list[str]:
    """Each of them has been checked to fit."""
    gpu, shape, cuda = problem.gpu, problem.shape, problem.hardware.kind == "cuda"
    layout, rule = problem.layout, problem.rule
    plain = replace(run, gradient_checkpointing=gpu.recompute is True, offload=gpu.offload is True)
    for allowed in (plain, run):
        if size := _largest_fitting(problem, allowed):
            fixed = gpu.accumulation != "auto" and problem.request.config.train.batch_size != "auto"
            return ["gpu.accumulation=auto" if fixed else f"gpu.batch_size={size}"]
    least, also = replace(run, micro_batch_size=1), " with gpu.batch_size=auto" * (run.micro_batch_size > 1)
    if problem.fits(replace(least, gradient_checkpointing=True)):
        return [f"gpu.recompute=true{also}"]
    can_offload = cuda and not (layout.uses_dtensors or rule.stock)
    if can_offload and problem.fits(replace(least, gradient_checkpointing=True, offload=True)):
        return [f"gpu.offload=true{' and gpu.recompute=true' * (not run.gradient_checkpointing)}{also}"]

    def helps(**changes: Any) -> bool:
        return replace(problem, **changes).fits(least)

    remedies, sharded = [], layout.uses_dtensors or layout.strategy == "deepspeed"
    can_shard = layout.strategy == "ddp" and layout.pipeline == 1 and rule.shardable
    if can_shard and not shape.obstacle("sharding") and helps(layout=replace(layout, strategy="fsdp")):
        remedies.append("parallel=fsdp")
    if not (sharded or rule.stock) and helps(optimizer="adamw8bit"):
        remedies.append("optim=adamw8bit")
    if shape.context > 256 and helps(shape=replace(shape, context=shape.context // 4)):
        remedies.append(f"train.seq_len={shape.context // 4}")
    for key, variant in shape.leaner(
        {name: preset_shape(name, shape.vocab_size) for name in PRESETS}
    ).items():
        if helps(shape=variant):  # one that keeps the whole model comes first, and a smaller model last
            remedies.insert(0 if variant.parameters == shape.parameters else len(remedies), key)
            break
    more_memory = "a higher gpu.memory_gb" if gpu.memory_gb else "closing other programs"
    return [remedy + also for remedy in remedies] or [shape.last_resort or more_memory]


def _largest_fitting(problem: Problem, run: Execution) -> int | None:
    return largest(run.micro_batch_size, lambda size: problem.fits(replace(run, micro_batch_size=size)))
