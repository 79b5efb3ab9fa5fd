"""Make a run fit: a smaller forward pass first, then recompute, then offload. Or say what would."""

from dataclasses import replace

from gptlab.config.schema import Method
from gptlab.errors import UserError
from gptlab.model.base_shape import BaseShape
from gptlab.planning import memory
from gptlab.planning.notes import Notes
from gptlab.planning.problem import Problem
from gptlab.planning.settings import Execution, Memory
from gptlab.planning.shapes import PRESETS, preset_shape
from gptlab.units import format_bytes, format_count


class DoesNotFit(UserError):
    def __init__(self, cause: str, remedy: str, problem: Problem, run: Execution) -> None:
        super().__init__(f"{cause} {remedy}")
        self.cause, self.remedy, self.problem, self.run = cause, remedy, problem, run

    @property
    def memory(self) -> Memory:
        return self.problem.memory(self.run)


def settle_savings(problem: Problem, run: Execution, notes: Notes) -> Execution:
    """Settle recompute and offload. The result may still not fit."""
    gpu, cuda = problem.gpu, problem.hardware.kind == "cuda"

    def needed(key: str, wanted: bool) -> bool:
        return notes.decide(key, wanted, "the run does not fit without it" if wanted else "not needed")

    if gpu.recompute == "auto":
        run = replace(run, recompute=needed("gpu.recompute", not _fits_somehow(problem, run)))
    if gpu.offload == "auto" and not cuda:
        notes.decide("gpu.offload", False, "this device shares the host's memory")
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
    return problem.fits(replace(run, batch_size=problem.batching(run, Notes()).batch_size))


def refusal(problem: Problem, run: Execution) -> DoesNotFit:
    shape, hardware = problem.shape, problem.hardware
    what = f"A model of {format_count(shape.parameters)} parameters"
    if problem.host_fits(run):
        needed_bytes = problem.memory(run).total / (1 - memory.HEADROOM)
        cause = (
            f"{what} with {run.batch_size} × {shape.context} tokens in a forward pass needs about "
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
    plain = replace(run, recompute=gpu.recompute is True, offload=gpu.offload is True)
    for allowed in (plain, run):
        smaller = range(min(run.batch_size, 4096), 0, -1)
        if size := next((size for size in smaller if problem.fits(replace(allowed, batch_size=size))), None):
            fixed = gpu.accumulation != "auto" and problem.request.config.train.batch_size != "auto"
            return ["gpu.accumulation=auto" if fixed else f"gpu.batch_size={size}"]
    least, also = replace(run, batch_size=1), " with gpu.batch_size=auto" * (run.batch_size > 1)
    if problem.fits(replace(least, recompute=True)):
        return [f"gpu.recompute=true{also}"]
    sharded = problem.layout.uses_dtensors or problem.layout.strategy == "deepspeed"
    if (
        cuda
        and not problem.layout.uses_dtensors
        and problem.fits(replace(least, recompute=True, offload=True))
    ):
        return [f"gpu.offload=true{' and gpu.recompute=true' * (not run.recompute)}{also}"]

    remedies = []
    layout = problem.layout
    as_fsdp = replace(problem, layout=replace(layout, strategy="fsdp"))
    if layout.strategy == "ddp" and layout.pipeline == 1 and as_fsdp.fits(least):
        remedies.append(f"parallel=fsdp{also}")
    if not sharded and replace(problem, optimizer="adamw8bit").fits(least):
        remedies.append(f"optim=adamw8bit{also}")
    if shape.context > 256 and replace(problem, shape=replace(shape, context=shape.context // 4)).fits(least):
        remedies.append(f"train.seq_len={shape.context // 4}{also}")
    if isinstance(shape, BaseShape):
        # With adapters of about the usual size.
        methods: tuple[Method, ...] = ("lora", "qlora")
        adapted = (
            replace(shape, method=m, trainable_parameters=shape.linear_parameters // 50)
            for m in methods
            if m != shape.method
        )
        if method := next((own.method for own in adapted if replace(problem, shape=own).fits(least)), None):
            remedies.insert(0, f"finetune.method={method}{also}")
        return remedies or ["a smaller base"]
    for name in reversed(PRESETS):
        preset = replace(preset_shape(name, shape.vocab_size), context=shape.context, dropout=shape.dropout)
        if preset.parameters < shape.parameters and replace(problem, shape=preset).fits(least):
            return [*remedies, f"model={name}{also}"]
    return remedies or ["a higher gpu.memory_gb" if gpu.memory_gb else "closing other programs"]
