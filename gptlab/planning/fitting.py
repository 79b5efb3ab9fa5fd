"""Make a run fit: a smaller micro-batch, then gradient checkpointing, then offload. Or say what would."""

from bisect import bisect_left
from dataclasses import replace
from math import ceil, floor
from typing import Any

from gptlab.config.schema import MOST_SEQUENCES
from gptlab.engine.execution import Execution, checkpointed_layers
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
_SCANNED = 1024  # larger sizes are found by bisection


class DoesNotFit(UserError):
    def __init__(self, problem: Problem, run: Execution) -> None:
        self.problem, self.run, self.memory = problem, run, problem.memory(run)
        shape, hardware = problem.shape, problem.hardware
        need = f"to offload more than the host's {format_bytes(hardware.host_bytes or 0)} holds"
        model = f"A model of {format_count(shape.parameters)} parameters"
        if problem.host_fits(run):
            model += f" with {run.micro_batch_size} × {shape.context} tokens in a micro-batch"
            needed, usable = format_bytes(self.memory.total), format_bytes(problem.usable_bytes)
            need = (
                f"{'a little over' if needed == usable else 'about'} {needed}, and {usable} is available on "
            )
            need += f"{hardware.name} once {HEADROOM:.0%} is kept as headroom"
        self.cause, self.remedy = f"{model} needs {need}.", f"Try {' or '.join(_remedies(problem, run))}."
        super().__init__(f"{self.cause} {self.remedy}")


def settle_batching(problem: Problem, run: Execution, notes: Notes) -> tuple[Execution, int]:
    """`run` with its micro-batch size, which may not fit, and the global batch size."""
    request, gpu, layout, shape = problem.request, problem.gpu, problem.layout, problem.shape
    packed, kind = shape.workload.varying_batches, problem.hardware.kind
    step, count = request.config.train.batch_size, gpu.accumulation
    exact = gpu.batch_size if gpu.batch_size != "auto" and request.given("gpu.batch_size") else None
    ceiling = max(1, (_USEFUL_PACK_TOKENS if packed else _USEFUL_TOKENS)[kind] // shape.context)
    if packed and kind == "cuda":  # a usual step that fits is one micro-batch, which a graph replays at once
        usual_step = layout.share(problem.default_global_batch_size if step == "auto" else step)
        usual_tokens = _STEP_MARGIN * usual_step * (shape.workload.mean_tokens - shape.workload.saved_tokens)
        ceiling = max(ceiling, ceil(min(usual_tokens, _USEFUL_TOKENS[kind]) / shape.context))
    ceiling = max(ceiling, ceil(_PREFIXES * shape.workload.prefix_tokens / shape.context))
    if gpu.batch_size != "auto":
        ceiling = min(ceiling, gpu.batch_size) if packed else gpu.batch_size
    ranks, default = layout.data_ranks, problem.default_global_batch_size
    if step == "auto":
        if count != "auto":
            most = _largest_fitting(problem, run, min(ceiling, layout.share(default))) or 1
            batch = exact or notes.decide("gpu.batch_size", most, "the most that suits")
            step = _step_set_by(f"gpu.accumulation={count}", batch * count * ranks, default, notes)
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
    if count != "auto":
        batch = exact or notes.decide("gpu.batch_size", ceil(share / count), "set by gpu.accumulation")
        if ceil(share / batch) != count:
            values = f"gpu.accumulation={count}" + (f" with gpu.batch_size={exact}" if exact else "")
            raise UserError(
                f"{values} cannot make a global batch of train.batch_size={step}. The nearest that work are "
                f"gpu.accumulation={ceil(share / batch)}, or train.batch_size={batch * count * ranks}."
            )
        return replace(run, micro_batch_size=batch), step

    if layout.pipeline > 1:  # the stages stand idle while they fill, so there must be many micro-batches
        ceiling = min(ceiling, ceil(share / (_MICRO_BATCHES_PER_STAGE * layout.pipeline)))
    batch = exact or _largest_fitting(problem, run, min(ceiling, share)) or 1
    if not exact:
        limit = "fits in memory" if batch < min(ceiling, share) else "is useful on this device"
        if not (packed and kind == "cuda"):  # where packs differ in size anyway
            batch = _even_out(share, batch)
        reason = f"the {whole}" if batch == share else f"about the most that {limit}"
        notes.decide("gpu.batch_size", batch, reason)
    notes.decide("gpu.accumulation", ceil(share / batch), "the micro-batches that a step takes")
    return replace(run, micro_batch_size=batch), step


def _largest_fitting(problem: Problem, run: Execution, most: int) -> int | None:
    """Small sizes are tried one by one, since a CPU's memory does not always grow with the size."""

    def fits(size: int) -> bool:
        return problem.fits(replace(run, micro_batch_size=size))

    if most > _SCANNED and fits(_SCANNED):
        return bisect_left(range(most + 1), True, _SCANNED, key=lambda size: not fits(size)) - 1
    return next((size for size in range(min(most, _SCANNED), 0, -1) if fits(size)), None)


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
    """Settle gradient checkpointing and offload. The result may still not fit."""
    gpu, cuda = problem.gpu, problem.cuda

    def fits(problem: Problem, **changes: Any) -> bool:
        return problem.fits(settle_batching(problem, replace(run, **changes), Notes())[0])

    def needed(key: str) -> bool:
        wanted = not fits(problem)
        return notes.decide(key, wanted, "the run does not fit without it" if wanted else "not needed")

    if gpu.recompute == "auto":
        run = replace(run, gradient_checkpointing=needed("gpu.recompute"))
    obstacle = problem.shape.obstacle("offload_activations") or (
        "it needs one NVIDIA GPU" * (not cuda or problem.layout.strategy != "single")
        or "it needs gradient checkpointing" * (gpu.recompute != "auto" and not gpu.recompute)
    )
    if obstacle:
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
        share = True if run.offload_activations else [*shares, True][least]
        reason = f"memory demands it of {checkpointed_layers(share, layers)} of {layers} layers"
        run = replace(run, gradient_checkpointing=notes.decide("gpu.recompute", share, reason))
    return run


def longest_context(problem: Problem, run: Execution) -> int | None:
    """Of those shorter than the problem's own."""

    def too_long(context: int) -> bool:
        return not replace(problem, shape=replace(problem.shape, context=context)).fits(run)

    contexts = range(2 * _CONTEXT_MULTIPLE, problem.shape.context, _CONTEXT_MULTIPLE)
    count = bisect_left(contexts, True, key=too_long)
    return contexts[count - 1] if count else None


def _remedies(problem: Problem, run: Execution) -> list[str]:
    """Each of them has been checked to fit."""
    gpu, shape, layout, rule = problem.gpu, problem.shape, problem.layout, problem.rule
    asked = gpu.recompute != "auto" and gpu.recompute
    plain = replace(run, gradient_checkpointing=asked, offload=gpu.offload is True, offload_activations=False)
    for allowed in (plain, run):
        if size := _largest_fitting(problem, allowed, run.micro_batch_size):
            fixed = gpu.accumulation != "auto" and problem.request.config.train.batch_size != "auto"
            return ["gpu.accumulation=auto" if fixed else f"gpu.batch_size={size}"]
    least, also = replace(run, micro_batch_size=1), " with gpu.batch_size=auto" * (run.micro_batch_size > 1)
    if problem.fits(replace(least, gradient_checkpointing=True)):
        return [f"gpu.recompute=true{also}"]
    can_offload = problem.cuda and not (layout.uses_dtensors or rule.stock)
    if can_offload and problem.fits(replace(least, gradient_checkpointing=True, offload=True)):
        return [f"gpu.offload=true{' and gpu.recompute=true' * (not run.gradient_checkpointing)}{also}"]
    remedies, sharded = [], layout.uses_dtensors or layout.strategy == "deepspeed"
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
    for key, variant in variants.items() if shape.workload.varying_batches and not remedies else ():
        if context := longest_context(replace(problem, shape=variant), least):
            remedies = [f"{key} with train.seq_len={context}"]
    more_memory = "a higher gpu.memory_gb" if gpu.memory_gb else "closing other programs"
    return [remedy + also for remedy in remedies] or [shape.last_resort or more_memory]
