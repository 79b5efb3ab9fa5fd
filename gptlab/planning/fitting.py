"""Make a run fit: a smaller micro-batch, gradient checkpointing, offload, then tiles. Or say what would."""

from bisect import bisect_left
from dataclasses import replace
from math import ceil, floor
from typing import Any

from gptlab.config.schema import MOST_SEQUENCES
from gptlab.engine.execution import TILE_TOKENS, Execution, checkpointed_layers
from gptlab.errors import UserError
from gptlab.planning.memory import HEADROOM
from gptlab.planning.problem import Problem
from gptlab.planning.settings import Notes
from gptlab.planning.sizing import PRESETS, preset_shape
from gptlab.units import format_bytes, format_count

# Past these a micro-batch takes more memory and gains no speed.
_USEFUL_TOKENS = {"cuda": 2**16, "mps": 2**14, "cpu": 2**12}
_USEFUL_PACK_TOKENS = {"cuda": 2**13, "mps": 2**11, "cpu": 2**10}  # the same for packed examples
_PREFIXES = 10  # each micro-batch computes a shared prefix again, so it should be that many times as long
_STEP_MARGIN = 2  # few steps have more tokens than this many times the mean
_MICRO_BATCHES_PER_STAGE = 4
_CONTEXT_MULTIPLE = 64


class DoesNotFit(UserError):
    """The run needs more memory than there is. The message names settings that would fit."""

    def __init__(self, problem: Problem, run: Execution) -> None:
        self.problem, self.run, self.memory = problem, run, problem.memory(run)
        shape, hardware = problem.shape, problem.hardware
        need = f"to offload more than the host's {format_bytes(hardware.host_bytes or 0)} holds"
        model = f"A model of {format_count(shape.parameters)} parameters"
        if problem.host_fits(run):
            model += f" with {run.micro_batch_size} × {shape.context} tokens in a micro-batch"
            needed, usable = format_bytes(self.memory.total), format_bytes(problem.usable_bytes)
            roughly = "a little over" if needed == usable else "about"
            need = f"{roughly} {needed}, and {usable} is available on {hardware.name}"
            need += f" once {HEADROOM:.0%} is kept as headroom"
        self.cause, self.remedy = f"{model} needs {need}.", f"Try {' or '.join(_remedies(problem, run))}."
        super().__init__(f"{self.cause} {self.remedy}")


def settle_batching(problem: Problem, run: Execution, notes: Notes) -> tuple[Execution, int]:
    """`run` with its micro-batch size, which may not fit, and the global batch size."""
    request, gpu, layout = problem.request, problem.gpu, problem.layout
    step, accumulation = request.config.train.batch_size, gpu.accumulation  # `step` is the global batch size
    exact = gpu.batch_size if gpu.batch_size != "auto" and request.given("gpu.batch_size") else None
    ceiling = _micro_batch_ceiling(problem)
    ranks, default = layout.data_ranks, problem.default_global_batch_size
    if step == "auto":
        if accumulation != "auto":
            most = _largest_fitting(problem, run, min(ceiling, layout.share(default))) or 1
            batch = exact or notes.decide("gpu.batch_size", most, "the most that suits")
            step = _step_set_by(
                f"gpu.accumulation={accumulation}", batch * accumulation * ranks, default, notes
            )
            return replace(run, micro_batch_size=batch), step
        if exact and exact > layout.share(default):
            notes.decide("gpu.accumulation", 1, "the step is one micro-batch")
            step = _step_set_by(f"gpu.batch_size={exact}", exact * ranks, default, notes)
            return replace(run, micro_batch_size=exact), step
        step = notes.decide("train.batch_size", default, "suits this model and this much data")

    share = layout.share(step)
    whole = "global batch" if ranks == 1 else "global batch's share for one device"
    if step < ranks:
        notes.warn(f"A batch of {step} leaves some of {ranks} devices idle. Try train.batch_size={ranks}.")
    if exact and exact > share:
        if request.given("train.batch_size"):
            raise UserError(
                f"gpu.batch_size={exact} is more than the {whole}, train.batch_size={step}. "
                f"Give gpu.batch_size={share}, or train.batch_size={exact * ranks}."
            )
        notes.warn(
            f"gpu.batch_size={exact} is more than this recipe's {whole}, so a micro-batch takes {share}. "
            "Add train.batch_size=auto to let it set the global batch size."
        )
        exact = notes.decide("gpu.batch_size", share, f"the {whole}")
    if accumulation != "auto":
        batch = exact or notes.decide("gpu.batch_size", ceil(share / accumulation), "set by gpu.accumulation")
        if ceil(share / batch) != accumulation:
            values = f"gpu.accumulation={accumulation}" + (f" with gpu.batch_size={exact}" if exact else "")
            raise UserError(
                f"{values} cannot make a global batch of train.batch_size={step}. The nearest that work are "
                f"gpu.accumulation={ceil(share / batch)}, or train.batch_size={batch * accumulation * ranks}."
            )
        return replace(run, micro_batch_size=batch), step

    if layout.pipeline > 1:  # the stages stand idle while they fill, so there must be many micro-batches
        ceiling = min(ceiling, ceil(share / (_MICRO_BATCHES_PER_STAGE * layout.pipeline)))
    batch = exact or _largest_fitting(problem, run, min(ceiling, share)) or 1
    if not exact:
        limit = "fits in memory" if batch < min(ceiling, share) else "is useful on this device"
        if not (problem.shape.workload.varying_batches and problem.cuda):  # such packs differ in size anyway
            batch = _even_out(share, batch)
        reason = f"the {whole}" if batch == share else f"about the most that {limit}"
        notes.decide("gpu.batch_size", batch, reason)
    notes.decide("gpu.accumulation", ceil(share / batch), "the micro-batches that a step takes")
    return replace(run, micro_batch_size=batch), step


def _micro_batch_ceiling(problem: Problem) -> int:
    """The largest micro-batch size that is worth trying."""
    workload, context, kind = problem.shape.workload, problem.shape.context, problem.hardware.kind
    packed = workload.varying_batches
    ceiling = max(1, (_USEFUL_PACK_TOKENS if packed else _USEFUL_TOKENS)[kind] // context)
    if packed and kind == "cuda":  # a usual step that fits is one micro-batch, which a graph replays at once
        step = problem.request.config.train.batch_size
        usual_step = problem.layout.share(problem.default_global_batch_size if step == "auto" else step)
        usual_tokens = _STEP_MARGIN * usual_step * (workload.mean_tokens - workload.saved_tokens)
        ceiling = max(ceiling, ceil(min(usual_tokens, _USEFUL_TOKENS[kind]) / context))
    ceiling = max(ceiling, ceil(_PREFIXES * workload.prefix_tokens / context))
    if problem.gpu.batch_size == "auto":
        return ceiling
    return min(ceiling, problem.gpu.batch_size) if packed else problem.gpu.batch_size


def _largest_fitting(problem: Problem, run: Execution, most: int) -> int | None:
    """The largest micro-batch size up to `most` that fits. Memory never falls as the size grows."""

    def too_large(size: int) -> bool:
        return not problem.fits(replace(run, micro_batch_size=size))

    return bisect_left(range(1, most + 1), True, key=too_large) or None


def _step_set_by(cause: str, step: int, default: int, notes: Notes) -> int:
    if step > MOST_SEQUENCES:
        raise UserError(f"{cause} makes a global batch of over {MOST_SEQUENCES:,} sequences. Give less.")
    notes.warn(
        f"{cause} sets the global batch size to {step} (the default is {default}), and so affects what is "
        "learned. Give train.batch_size to hold it fixed."
    )
    return notes.decide("train.batch_size", step, f"set by {cause}")


def _even_out(step: int, most: int) -> int:
    """Prefer micro-batches of one size: a second size is compiled a second time."""
    divisor = next(size for size in range(most, 0, -1) if step % size == 0)
    return divisor if 2 * divisor > most else ceil(step / ceil(step / most))


def settle_savings(problem: Problem, run: Execution, notes: Notes) -> Execution:
    """Settle gradient checkpointing, offload and tiles. The result may still not fit."""
    run = replace(run, mlp_tile_tokens=_settle_tiles(problem, run, notes))
    return _settle_checkpointing_and_offload(problem, run, notes)


def _settle_tiles(problem: Problem, run: Execution, notes: Notes) -> int:
    """Tiles cost one more pass of each MLP, so they are for a run that nothing else makes fit."""
    asked = problem.gpu.mlp_tile
    if obstacle := _tiles_obstacle(problem):
        if asked not in ("auto", 0):
            raise UserError(f"gpu.mlp_tile={asked} cannot be used: {obstacle}. Drop it.")
        return notes.settle("gpu.mlp_tile", asked, 0, obstacle)
    if asked != "auto":
        return asked
    for tokens in (0, *TILE_TOKENS):
        tiled = replace(run, mlp_tile_tokens=tokens, cuda_graphs=False)  # graphs are given up first
        saving = _settle_checkpointing_and_offload(problem, tiled, Notes())
        if problem.fits(settle_batching(problem, saving, Notes())[0]):
            break
    return notes.decide(
        "gpu.mlp_tile", tokens, "the run does not fit without tiles" if tokens else "not needed"
    )


def _tiles_obstacle(problem: Problem) -> str | None:
    if problem.layout.strategy not in ("single", "ddp"):
        return "the weights are sharded"
    return problem.shape.obstacle("mlp_tiles")


def _settle_checkpointing_and_offload(problem: Problem, run: Execution, notes: Notes) -> Execution:
    gpu, cuda = problem.gpu, problem.cuda

    def fits(problem: Problem, **changes: Any) -> bool:
        return problem.fits(settle_batching(problem, replace(run, **changes), Notes())[0])

    def needed(key: str) -> bool:
        wanted = not fits(problem)
        return notes.decide(key, wanted, "the run does not fit without it" if wanted else "not needed")

    if gpu.recompute == "auto":
        run = replace(run, gradient_checkpointing=needed("gpu.recompute"))
    if obstacle := _offload_activations_obstacle(problem):
        if gpu.offload_activations is True:
            notes.warn(f"gpu.offload_activations=true has no effect: {obstacle}.")
        notes.settle("gpu.offload_activations", gpu.offload_activations, False, obstacle)
    elif gpu.offload_activations is True:
        run = replace(
            run, gradient_checkpointing=run.gradient_checkpointing or True, offload_activations=True
        )
    elif gpu.offload_activations == "auto":
        # It slows a step less than offloading the optimizer does, so it comes first if it is enough.
        enough = fits(problem, offload_activations=True)
        if enough or gpu.offload is False or not fits(problem, offload=True):
            run = replace(run, offload_activations=needed("gpu.offload_activations"))
        else:
            notes.decide("gpu.offload_activations", False, "it would not be enough")
    if gpu.offload == "auto" and not cuda:
        notes.decide("gpu.offload", False, "this device shares the host's memory")
    elif problem.rule.stock:
        if run.offload:
            raise UserError("gpu.offload=true cannot move the state of optim._target_. Drop one of them.")
        notes.settle("gpu.offload", gpu.offload, False, "a stock optimizer holds its own state")
    elif gpu.offload == "auto" and problem.layout.uses_dtensors:
        notes.decide("gpu.offload", False, "the optimizer's state is sharded")
    elif gpu.offload == "auto" and needed("gpu.offload"):
        if problem.layout.state_shards == 1 and fits(replace(problem, optimizer="adamw8bit")):
            notes.warn(
                "The optimizer's state is offloaded, which slows each step. optim=adamw8bit would fit "
                "without that, but changes what is learned."
            )
        run = replace(run, offload=True)
    elif run.offload and not cuda:
        notes.warn("gpu.offload=true saves nothing on a device that shares the host's memory.")
    if gpu.recompute == "auto" and run.gradient_checkpointing:
        layers = problem.shape.n_layer
        shares: list[float] = [floor(1e4 * count / layers) / 1e4 for count in range(1, layers)]
        least = bisect_left(shares, True, key=lambda share: fits(problem, gradient_checkpointing=share))
        share = True if run.offload_activations or least == len(shares) else shares[least]
        reason = f"memory demands it of {checkpointed_layers(share, layers)} of {layers} layers"
        run = replace(run, gradient_checkpointing=notes.decide("gpu.recompute", share, reason))
    return run


def _offload_activations_obstacle(problem: Problem) -> str | None:
    if obstacle := problem.shape.obstacle("offload_activations"):
        return obstacle
    if not problem.cuda or problem.layout.strategy != "single":
        return "it needs one NVIDIA GPU"
    if problem.gpu.recompute != "auto" and not problem.gpu.recompute:
        return "it needs gradient checkpointing"
    return None


def longest_context(problem: Problem, run: Execution) -> int | None:
    """The longest context that fits and is shorter than the problem's."""
    runs = [run]
    if run.offload_activations and problem.gpu.offload_activations == "auto":  # the host may hold too little
        runs.append(replace(run, offload_activations=False))

    def too_long(context: int) -> bool:
        return not any(map(replace(problem, shape=replace(problem.shape, context=context)).fits, runs))

    contexts = range(2 * _CONTEXT_MULTIPLE, problem.shape.context, _CONTEXT_MULTIPLE)
    count = bisect_left(contexts, True, key=too_long)
    return contexts[count - 1] if count else None


def _remedies(problem: Problem, run: Execution) -> list[str]:
    """Settings with which the run would fit. Each is checked against the estimate of memory."""
    gpu, shape, layout, rule = problem.gpu, problem.shape, problem.layout, problem.rule
    asked = gpu.recompute != "auto" and gpu.recompute
    plain = replace(run, gradient_checkpointing=asked, offload=gpu.offload is True, offload_activations=False)
    if gpu.mlp_tile == "auto":
        plain = replace(plain, mlp_tile_tokens=0)
    for allowed in (plain, run):
        if size := _largest_fitting(problem, allowed, run.micro_batch_size):
            fixed = gpu.accumulation != "auto" and problem.request.config.train.batch_size != "auto"
            return ["gpu.accumulation=auto" if fixed else f"gpu.batch_size={size}"]
    least = replace(run, micro_batch_size=1)
    also = " with gpu.batch_size=auto" if run.micro_batch_size > 1 else ""
    if problem.fits(replace(least, gradient_checkpointing=True)):
        return [f"gpu.recompute=true{also}"]
    can_offload = problem.cuda and not (layout.uses_dtensors or rule.stock)
    if can_offload and problem.fits(replace(least, gradient_checkpointing=True, offload=True)):
        keys = "gpu.offload=true" if run.gradient_checkpointing else "gpu.offload=true and gpu.recompute=true"
        return [keys + also]
    if not _tiles_obstacle(problem) and problem.fits(replace(least, mlp_tile_tokens=TILE_TOKENS[-1])):
        return [f"gpu.mlp_tile=auto{also}"]
    remedies = []
    sharded = layout.uses_dtensors or layout.strategy == "deepspeed"
    ddp = layout.strategy == "ddp" and layout.pipeline == 1
    can_shard = ddp and rule.shardable and not shape.obstacle("sharding")
    if can_shard and replace(problem, layout=replace(layout, strategy="fsdp")).fits(least):
        remedies.append("parallel=fsdp")
    if not (sharded or rule.stock) and replace(problem, optimizer="adamw8bit").fits(least):
        remedies.append("optim=adamw8bit")
    if context := longest_context(problem, least):
        remedies.append(f"train.seq_len={context}")
    presets = {name: preset_shape(name, shape.vocab_size) for name in PRESETS}
    variants = shape.leaner(presets)
    for key, variant in variants.items():
        if replace(problem, shape=variant).fits(least):  # a smaller model is the last thing to try
            remedies.insert(0 if variant.parameters == shape.parameters else len(remedies), key)
            break
    if shape.workload.varying_batches and not remedies:
        for key, variant in variants.items():  # the last is the leanest, and so allows the longest examples
            if context := longest_context(replace(problem, shape=variant), least):
                remedies = [f"{key} with train.seq_len={context}"]
    more_memory = "a higher gpu.memory_gb" if gpu.memory_gb else "closing other programs"
    return [remedy + also for remedy in remedies] or [shape.last_resort or more_memory]
