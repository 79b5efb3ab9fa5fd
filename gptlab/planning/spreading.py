"""Choose among the layouts that a config allows, and refuse what a layout cannot do."""

from dataclasses import replace

from gptlab.config.schema import ParallelConfig
from gptlab.errors import UserError
from gptlab.model.base_shape import BaseShape
from gptlab.planning.execution import settle_execution
from gptlab.planning.fitting import DoesNotFit
from gptlab.planning.layout import Layout
from gptlab.planning.notes import Notes
from gptlab.planning.problem import Problem


def settle_layout(problem: Problem, layouts: list[Layout], notes: Notes) -> Layout:
    config = problem.request.config
    allowed = [layout for layout in layouts if not _obstacle(problem, layout)]
    if not allowed:
        raise UserError(_obstacle(problem, layouts[0]) or "")
    fitting = (own for own in allowed[:-1] if _fits_unaided(replace(problem, layout=own)))
    layout = next(fitting, allowed[-1])
    _explain(config.parallel, problem, layout, layout == layouts[0], notes)
    if layout.saves_shards and config.checkpoint.compress:
        notes.warn("checkpoint.compress has no effect on sharded checkpoints.")
    return layout


def _explain(asked: ParallelConfig, problem: Problem, layout: Layout, first: bool, notes: Notes) -> None:
    gpus = problem.hardware.gpus or 0
    if layout.strategy == "single":
        if asked.name != "auto":
            notes.warn(f"There is one device, so parallel={asked.name} has no effect.")
        elif gpus > 1 and asked.devices == "auto":
            notes.warn(f"The run uses one of {gpus} GPUs. parallel.devices={gpus} would use them all.")
        return
    notes.settle("parallel.devices", asked.devices, layout.devices, "the GPUs here" if gpus else "the fewest")
    reason = "the model fits one device" if first else "the model does not fit one device"
    if layout.model_ranks == 1:
        notes.settle("parallel.name", asked.name, layout.strategy, reason)
    if layout.zero_stage:
        notes.settle("parallel.zero_stage", asked.zero_stage, layout.zero_stage, reason)


def _fits_unaided(problem: Problem) -> bool:
    """Without recompute or offload that was not asked for, since sharding costs less than either."""
    gpu = problem.gpu
    unaided = replace(gpu, recompute=gpu.recompute is True, offload=gpu.offload is True)
    try:
        settle_execution(replace(problem, gpu=unaided), Notes())
    except DoesNotFit:
        return False
    return True


def _obstacle(problem: Problem, layout: Layout) -> str | None:
    if layout.strategy == "single":
        return None
    shape, config, optimizer = problem.shape, problem.request.config, problem.optimizer
    key = f"parallel={layout.strategy}"
    if layout.model_ranks > 1:
        key = f"parallel.{'tensor' if layout.tensor > 1 else 'pipeline'}={layout.model_ranks}"
    if problem.hardware.kind == "mps":
        return f"{key} needs NVIDIA GPUs or a CPU. Drop it, or add gpu=cpu."
    if layout.strategy == "ddp" and layout.pipeline == 1:
        return None
    if isinstance(shape, BaseShape) and layout.model_ranks > 1:
        return f"{key} is for pretraining. Fine-tune with parallel=ddp, fsdp or deepspeed."
    if isinstance(shape, BaseShape) and shape.method == "qlora":
        return f"{key} cannot shard 4-bit weights. Use finetune.method=lora, or parallel=ddp."
    if problem.precision == "fp16":
        return f"{key} cannot scale an fp16 loss. Use gpu.precision=fp32, or parallel=ddp."
    if layout.strategy == "deepspeed" and optimizer != "adamw":
        return f"{key} cuts across matrices, which only optim=adamw allows. Use that, or parallel=fsdp."
    if layout.uses_dtensors and optimizer == "adamw8bit":
        return f"{key} does not support optim=adamw8bit. Use optim=adamw, or parallel=ddp."
    if layout.uses_dtensors and config.gpu.offload is True:
        return f"{key} does not support gpu.offload=true. Drop it, or use parallel=deepspeed."
    if layout.pipeline > shape.n_layer:
        return f"{key} is more stages than the model's {shape.n_layer} layers. Give fewer."
    widths = {"n_head": shape.n_head, "n_kv_head": shape.n_kv_head, "d_mlp": shape.d_mlp}
    if odd := [f"model.{name}={width}" for name, width in widths.items() if width % layout.tensor]:
        return f"{key} does not divide {' or '.join(odd)}. Change one of them, or use parallel=fsdp."
    return None
