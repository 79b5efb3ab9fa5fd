"""Choose how a step is computed: micro-batches, fp8, compiling and CUDA graphs, and then on which layout."""

from dataclasses import replace
from math import inf
from typing import Literal

from gptlab.config.schema import CompileMode, GpuConfig
from gptlab.engine.execution import AttentionKernel, Execution
from gptlab.errors import UserError
from gptlab.planning.fitting import DoesNotFit, settle_batching, settle_savings
from gptlab.planning.hyperparameters import settle_length
from gptlab.planning.layout import Layout
from gptlab.planning.memory import loss_chunk_tokens
from gptlab.planning.problem import Problem
from gptlab.planning.settings import Notes
from gptlab.planning.speed import COMPILE_SECONDS
from gptlab.units import format_duration

_FP8_WIDTH = 1024


def settle_execution(problem: Problem, notes: Notes) -> tuple[Execution, int]:
    """The execution, and the global batch size."""
    gpu, masked = problem.gpu, problem.request.config.data.mask_documents
    if masked and problem.data.documents == 1:
        notes.warn("data.mask_documents=true has no effect on a single text. data.separator splits one.")
        masked = False
    shape, unsharded = problem.shape, problem.layout.strategy in ("single", "ddp")
    # Only flash attention takes grouped heads: in 16 bits, from compute capability 8, and not
    # on Windows. Elsewhere PyTorch would fall back to a kernel that holds the whole score matrix. The CPU
    # kernel's backward pass is several times slower in 16 bits.
    flash = problem.hardware.native_bf16 and not problem.hardware.windows
    grouped = flash and problem.precision != "fp32"
    attention: AttentionKernel = "fastest" if grouped else "ungrouped"
    run = Execution(
        precision=problem.precision,
        micro_batch_size=1,
        compile=False,
        gradient_checkpointing=gpu.recompute != "auto" and gpu.recompute,
        offload=gpu.offload is True,
        attention="fp32" if problem.hardware.kind == "cpu" else attention,
        masked=masked,
        loss_chunk_tokens=loss_chunk_tokens(problem.shape, problem.hardware, problem.capacity_bytes),
        onednn=problem.hardware.faster_onednn and (unsharded or shape.takes_onednn_when_sharded),
        fp8=gpu.precision == "fp8" and _settle_fp8(problem, notes),
        deterministic=gpu.deterministic,
    )
    run = replace(run, compile=_settle_compile(problem, run, notes))
    run = replace(run, cpu_forms=problem.hardware.kind == "cpu" and shape.has_cpu_forms and not run.compile)
    if run.fp8 and (not run.compile or problem.shape.d_model < _FP8_WIDTH):
        notes.warn(f"fp8 repays its conversions only compiled and from width {_FP8_WIDTH:,} up. Try bf16.")
    # Memory is set aside for CUDA graphs before the micro-batch size is chosen.
    if problem.hardware.has_cuda_graphs:
        run = replace(run, cuda_graphs=_graphs_wanted(gpu, run) or _graphs_repay_their_room(problem, run))
    run = settle_savings(problem, run, notes)
    run, global_batch_size = settle_batching(problem, run, notes)
    run = replace(run, cuda_graphs=False)
    if not problem.fits(run):
        raise DoesNotFit(problem, run)
    return replace(run, cuda_graphs=_settle_graphs(problem, run, global_batch_size, notes)), global_batch_size


def _settle_fp8(problem: Problem, notes: Notes) -> bool:
    obstacle = problem.shape.obstacle("fp8")
    if not problem.hardware.native_fp8:
        obstacle = f"{problem.hardware.name} has no fp8 arithmetic"
    elif problem.layout.strategy == "deepspeed" or problem.layout.model_ranks > 1:
        obstacle = "it goes with ddp and fsdp only"
    if obstacle:
        notes.warn(f"The run uses {problem.precision} in place of fp8: {obstacle}.")
        notes.decide("gpu.precision", problem.precision, "fp8 cannot be used")
    return not obstacle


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
        if not problem.cuda and not problem.shape.gains_from_compiling_anywhere:
            return notes.decide("gpu.compile", False, "the uncompiled path has faster attention here")
        # Compiling takes twice as long when micro-batches vary in size.
        cost = COMPILE_SECONDS[hardware.kind] * (2 if problem.shape.workload.varying_batches else 1)
        run = replace(run, cuda_graphs=_graphs_repay_their_room(problem, run))
        run, sequences = settle_batching(problem, run, Notes())
        run = replace(run, cuda_graphs=_settle_graphs(problem, run, sequences, Notes()))
        eager = problem.step_time(run, sequences).seconds
        compiled = problem.step_time(replace(run, compile=mode), sequences).seconds
        length = settle_length(problem.request.config, problem.shape, problem.data, sequences, Notes())
        saving = min((length.max_steps or inf) * eager, length.max_seconds or inf) * (1 - compiled / eager)
        if saving < 1.5 * cost:  # on a CPU, compiling may even slow a small model down
            return notes.decide("gpu.compile", False, f"too short a run to repay about {cost}s of compiling")
        reason = f"should save about {format_duration(saving)} for {cost}s of compiling"
        notes.decide("gpu.compile", mode, reason)
    if hardware.compiler_problem:
        notes.warn(f"The model is not compiled, so it trains more slowly: {hardware.compiler_problem}.")
        return notes.decide("gpu.compile", False, "no compiler")
    return mode


def _graphs_wanted(gpu: GpuConfig, run: Execution) -> bool:
    by_mode = run.compile in ("reduce-overhead", "max-autotune")
    return by_mode if gpu.cuda_graphs == "auto" else gpu.cuda_graphs


def _settle_graphs(problem: Problem, run: Execution, global_batch_size: int, notes: Notes) -> bool:
    asked = problem.gpu.cuda_graphs
    if asked is False:
        return False
    wanted = _graphs_wanted(problem.gpu, run)
    obstacle = _graphs_obstacle(problem, run)
    if not obstacle and not problem.fits(replace(run, cuda_graphs=True)):
        obstacle = "their memory does not fit"
    if not obstacle:
        if wanted:
            return notes.settle("gpu.cuda_graphs", asked, True, f"part of gpu.compile={run.compile}")
        useful = _host_holds_up(problem, run, global_batch_size)
        reason = "launching kernels would hold the GPU up" if useful else "the GPU stays busy without them"
        return notes.decide("gpu.cuda_graphs", useful, reason)
    if wanted:
        notes.warn(f"The run uses no CUDA graphs: {obstacle}.")
    return notes.decide("gpu.cuda_graphs", False, obstacle)


def _graphs_repay_their_room(problem: Problem, run: Execution) -> bool:
    """Whether a fine-tune is faster with them, though they may leave room only for a smaller micro-batch."""
    if (
        problem.gpu.cuda_graphs != "auto"
        or not problem.shape.workload.varying_batches
        or _graphs_obstacle(problem, run)
    ):
        return False

    def settled(*, graphs: bool) -> tuple[Execution, int]:
        saving = settle_savings(problem, replace(run, cuda_graphs=graphs), Notes())
        return settle_batching(problem, saving, Notes())

    plain, size = settled(graphs=False)
    recorded, recorded_size = settled(graphs=True)
    return (
        recorded_size == size  # with gpu.accumulation, a smaller micro-batch would change the global batch
        and problem.fits(recorded)
        and not _graphs_obstacle(problem, recorded)
        and _host_holds_up(problem, recorded, size)
        and problem.step_time(recorded, size).seconds < problem.step_time(plain, size).seconds
    )


def _host_holds_up(problem: Problem, run: Execution, global_batch_size: int) -> bool:
    """Whether launching kernels would take a large part of a step that has no CUDA graphs."""
    time = problem.step_time(replace(run, cuda_graphs=False), global_batch_size)
    return time.host_seconds > time.device_seconds / 2


def _graphs_obstacle(problem: Problem, run: Execution) -> str | None:
    shape, config = problem.shape, problem.request.config
    if not problem.hardware.has_cuda_graphs:
        return "they need an NVIDIA GPU"
    if problem.layout.strategy != "single":
        return "a graph cannot hold the exchanges between devices"
    if not problem.recordable:
        return "this task's loss does not say that it can be recorded"
    if (run.gradient_checkpointing or run.mlp_tile_tokens) and shape.random_blocks:
        return "a graph cannot replay dropout for gradient checkpointing"
    if config.train.sampled_softmax not in ("auto", 0):
        return "a sampled softmax changes the step in mid-run"
    # Varying batches record their passes alone, so the optimizer's step is no obstacle for them.
    if shape.workload.varying_batches:
        if not config.data.packing:
            return "a fine-tune needs data.packing for them"
        if run.offload_activations:
            return "activations are offloaded"
    elif not problem.rule.sync_free:
        return "this optimizer's step waits for the device"
    elif run.offload or problem.rule.eight_bit:
        return "the optimizer's state is offloaded or quantised"
    return shape.obstacle("cuda_graphs")


def settle_layout(problem: Problem, layouts: list[Layout], notes: Notes) -> Layout:
    """The first of `layouts` that the run allows and fits, or else the last that it allows."""
    asked, gpus = problem.request.config.parallel, problem.hardware.gpus or 0
    allowed = [layout for layout in layouts if not _obstacle(problem, layout)]
    if not allowed:
        raise UserError(_obstacle(problem, layouts[0]) or "")
    fitting = (layout for layout in allowed[:-1] if _fits_unaided(replace(problem, layout=layout)))
    layout = next(fitting, allowed[-1])
    if layout.strategy == "single":
        if asked.name != "auto":
            notes.warn(f"There is one device, so parallel={asked.name} has no effect.")
        elif gpus > 1 and asked.devices == "auto":
            notes.warn(f"The run uses one of {gpus} GPUs. parallel.devices={gpus} would use them all.")
        return layout
    notes.settle("parallel.devices", asked.devices, layout.devices, "the GPUs here" if gpus else "the fewest")
    reason = "the model fits one device" if layout == layouts[0] else "the model does not fit one device"
    if layout.model_ranks == 1:
        notes.settle("parallel.name", asked.name, layout.strategy, reason)
    if layout.zero_stage:
        notes.settle("parallel.zero_stage", asked.zero_stage, layout.zero_stage, reason)
    if layout.saves_shards and problem.request.config.checkpoint.compress:
        notes.warn("checkpoint.compress has no effect on sharded checkpoints.")
    return layout


def _fits_unaided(problem: Problem) -> bool:
    """Whether it fits with only the checkpointing and offload that were asked for. Sharding costs less."""
    gpu = problem.gpu
    unaided = replace(gpu, recompute=gpu.recompute != "auto" and gpu.recompute, offload=gpu.offload is True)
    unaided = replace(unaided, mlp_tile=0 if gpu.mlp_tile == "auto" else gpu.mlp_tile)
    try:
        settle_execution(replace(problem, gpu=unaided), Notes())
    except DoesNotFit:
        return False
    return True


def _obstacle(problem: Problem, layout: Layout) -> str | None:
    """Why the run cannot use that layout, with the remedy."""
    if layout.strategy == "single":
        return None
    shape, config, rule = problem.shape, problem.request.config, problem.rule
    key = f"parallel={layout.strategy}"
    if layout.model_ranks > 1:
        key = f"parallel.{'tensor' if layout.tensor > 1 else 'pipeline'}={layout.model_ranks}"
    if problem.hardware.kind == "mps":
        return f"{key} needs NVIDIA GPUs or a CPU. Drop it, or add gpu=cpu."
    if layout.strategy == "ddp" and layout.pipeline == 1:
        return None
    divided = layout.model_ranks > 1 and shape.obstacle("model_parallel")
    if unsupported := divided or shape.obstacle("sharding"):
        return f"{key} {unsupported}."
    if rule.stock:
        return f"{key} divides the optimizer's state, which optim._target_ holds whole. Use parallel=ddp."
    if problem.precision == "fp16":
        return f"{key} cannot scale an fp16 loss. Use gpu.precision=fp32, or parallel=ddp."
    if layout.strategy == "deepspeed" and not rule.deepspeed:
        return f"{key} cuts across matrices, which only optim=adamw allows. Use that, or parallel=fsdp."
    if layout.uses_dtensors and not rule.shardable:
        return f"{key} does not support optim={problem.optimizer}. Use optim=adamw, or parallel=ddp."
    if layout.uses_dtensors and config.gpu.offload is True:
        return f"{key} does not support gpu.offload=true. Drop it, or use parallel=deepspeed."
    if layout.pipeline > shape.n_layer:
        return f"{key} is more stages than the model's {shape.n_layer} layers. Give fewer."
    widths = {"n_head": shape.n_head, "n_kv_head": shape.n_kv_head, "d_mlp": shape.d_mlp}
    if odd := [f"model.{name}={width}" for name, width in widths.items() if width % layout.tensor]:
        return f"{key} does not divide {' or '.join(odd)}. Change one of them, or use parallel=fsdp."
    return None
