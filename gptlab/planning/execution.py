"""Choose how a step is computed: the forward pass's size, recompute, compiling and CUDA graphs."""

from dataclasses import replace
from typing import Literal

from gptlab.config.schema import CompileMode, GpuConfig
from gptlab.model.base_shape import BaseShape
from gptlab.model.fp8 import TILE
from gptlab.planning import memory
from gptlab.planning.device import attention_kernel
from gptlab.planning.fitting import refusal, settle_savings
from gptlab.planning.length import settle_length
from gptlab.planning.notes import Notes
from gptlab.planning.problem import Problem
from gptlab.planning.settings import Execution
from gptlab.planning.speed import COMPILE_SECONDS
from gptlab.units import format_duration

_FP8_WIDTH = 1024


def settle_execution(problem: Problem, notes: Notes) -> tuple[Execution, int]:
    """The execution, and the step's size."""
    gpu, masked = problem.gpu, problem.request.config.data.mask_documents
    if masked and problem.data.documents == 1:
        notes.warn("data.mask_documents=true has no effect on a single text. data.separator splits one.")
        masked = False
    tuning = isinstance(problem.shape, BaseShape)
    run = Execution(
        precision=problem.precision,
        batch_size=1,
        compile=False,
        recompute=gpu.recompute is True,
        offload=gpu.offload is True,
        attention=attention_kernel(problem.hardware, problem.precision, masked=masked),
        masked=masked,
        loss_chunk_tokens=memory.loss_chunk_tokens(problem.shape, problem.hardware, problem.capacity_bytes),
        onednn=problem.hardware.faster_onednn and (tuning or problem.layout.strategy in ("single", "ddp")),
        fp8=_settle_fp8(problem, notes),
        deterministic=gpu.deterministic,
    )
    run = replace(run, compile=_settle_compile(problem, run, notes))
    run = replace(run, cpu_forms=problem.hardware.kind == "cpu" and not (run.compile or tuning))
    if run.fp8 and (not run.compile or problem.shape.d_model < _FP8_WIDTH):
        notes.warn(f"fp8 repays its conversions only compiled and from width {_FP8_WIDTH:,} up. Try bf16.")
    # Graphs that were asked for get their room before the batch does.
    run = replace(run, cuda_graphs=_graphs_wanted(gpu, run) and problem.hardware.kind == "cuda")
    run = settle_savings(problem, run, notes)
    batching = problem.batching(run, notes)
    run = replace(run, batch_size=batching.batch_size, cuda_graphs=False)
    if not problem.fits(run):
        raise refusal(problem, run)
    return replace(
        run, cuda_graphs=_settle_graphs(problem, run, batching.step_size, notes)
    ), batching.step_size


def _settle_fp8(problem: Problem, notes: Notes) -> bool:
    shape = problem.shape
    if problem.gpu.precision != "fp8":
        return False
    if not problem.hardware.native_fp8:
        obstacle = f"{problem.hardware.name} has no fp8 arithmetic"
    elif isinstance(shape, BaseShape):
        obstacle = "the passes of a fine-tune vary in size"
    elif problem.layout.strategy == "deepspeed" or problem.layout.model_ranks > 1:
        obstacle = "it goes with ddp and fsdp only"
    elif any(size % TILE for size in (shape.d_model, shape.head_dim, shape.d_mlp, shape.context)):
        obstacle = f"the model's widths and context must be multiples of {TILE}"
    else:
        return True
    notes.warn(f"The run uses {problem.precision} in place of fp8: {obstacle}.")
    notes.decide("gpu.precision", problem.precision, "fp8 cannot be used")
    return False


def _settle_compile(problem: Problem, run: Execution, notes: Notes) -> CompileMode | Literal[False]:
    asked, hardware = problem.gpu.compile, problem.hardware
    if asked is False:
        return False
    if problem.layout.zero_stage == 3:
        if asked != "auto":
            notes.warn("The model is not compiled, since ZeRO stage 3 swaps its weights in each layer.")
        return notes.decide("gpu.compile", False, "ZeRO stage 3 swaps the weights in each layer")
    mode: CompileMode = "default" if asked is True or asked == "auto" else asked
    if asked == "auto":
        batching = problem.batching(run, Notes())
        run = replace(run, batch_size=batching.batch_size)
        run = replace(run, cuda_graphs=_settle_graphs(problem, run, batching.step_size, Notes()))
        eager = problem.step_time(run, batching.step_size).seconds
        compiled = problem.step_time(replace(run, compile=mode), batching.step_size).seconds
        length = settle_length(
            problem.request.config, problem.shape, problem.data, batching.step_size, Notes()
        )
        seconds = min((length.max_steps or float("inf")) * eager, length.max_seconds or float("inf"))
        saving, cost = seconds * (1 - compiled / eager), COMPILE_SECONDS[hardware.kind]
        if isinstance(problem.shape, BaseShape):
            if hardware.kind != "cuda":
                return notes.decide("gpu.compile", False, "the uncompiled path has faster attention here")
            cost *= 3  # its passes vary in size, so it is compiled again for any size
        if saving < 1.5 * cost:
            return notes.decide("gpu.compile", False, f"too short a run to repay about {cost}s of compiling")
        notes.decide(
            "gpu.compile", mode, f"should save about {format_duration(saving)} for {cost}s of compiling"
        )
    if hardware.compiler_problem:
        notes.warn(f"The model is not compiled, so it trains more slowly: {hardware.compiler_problem}.")
        return notes.decide("gpu.compile", False, "no compiler")
    return mode


def _graphs_wanted(gpu: GpuConfig, run: Execution) -> bool:
    if gpu.cuda_graphs == "auto":
        return run.compile in ("reduce-overhead", "max-autotune")
    return gpu.cuda_graphs


def _settle_graphs(problem: Problem, run: Execution, step_size: int, notes: Notes) -> bool:
    asked = problem.gpu.cuda_graphs
    if asked is False:
        return False
    wanted = _graphs_wanted(problem.gpu, run)
    with_graphs = replace(run, cuda_graphs=True)
    if problem.hardware.kind != "cuda":
        obstacle = "they need an NVIDIA GPU"
    elif problem.layout.strategy != "single":
        obstacle = "a graph cannot hold the exchanges between devices"
    elif isinstance(problem.shape, BaseShape):
        obstacle = "the passes of a fine-tune vary in size"
    elif run.recompute and problem.shape.dropout:
        obstacle = "a graph cannot replay dropout for recompute"
    elif run.offload or problem.optimizer == "adamw8bit":
        obstacle = "the optimizer's state is offloaded or quantised"
    elif not problem.fits(with_graphs):
        obstacle = "their memory does not fit"
    elif wanted:
        return notes.settle("gpu.cuda_graphs", asked, True, f"part of gpu.compile={run.compile}")
    else:
        time = problem.step_time(run, step_size)
        useful = time.host_seconds > time.device_seconds / 2
        reason = "launching kernels would hold the GPU up" if useful else "the GPU stays busy without them"
        return notes.decide("gpu.cuda_graphs", useful, reason)
    if wanted:
        notes.warn(f"The run uses no CUDA graphs: {obstacle}.")
    return notes.decide("gpu.cuda_graphs", False, obstacle)
