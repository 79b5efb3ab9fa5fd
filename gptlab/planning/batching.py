"""Cut the global batch into micro-batches that fit, for gradient accumulation."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace

from gptlab.config.schema import MOST_SEQUENCES
from gptlab.errors import UserError
from gptlab.model.spec import Execution
from gptlab.planning.problem import Problem
from gptlab.planning.settings import Notes

# Past these a micro-batch takes more memory and gains no speed.
_USEFUL_TOKENS = {"cuda": 2**16, "mps": 2**14, "cpu": 2**12}
# The same for packed examples, where a GPU's attention mask also costs more the longer the pack is.
_USEFUL_PACK_TOKENS = {"cuda": 2**11, "mps": 2**11, "cpu": 2**9}
_MICRO_BATCHES_PER_STAGE = 4
_SCANNED = 1024  # larger sizes are found by bisection


def settle_batching(problem: Problem, run: Execution, notes: Notes) -> tuple[Execution, int]:
    """`run` with its micro-batch size, which may not fit, and the global batch size."""
    request, gpu, layout, shape = problem.request, problem.gpu, problem.layout, problem.shape
    packed, kind = shape.varying_batches, problem.hardware.kind
    step, count = request.config.train.batch_size, gpu.accumulation
    exact = gpu.batch_size if gpu.batch_size != "auto" and request.given("gpu.batch_size") else None
    ceiling = max(1, (_USEFUL_PACK_TOKENS if packed else _USEFUL_TOKENS)[kind] // shape.context)
    if gpu.batch_size != "auto":
        ceiling = min(ceiling, gpu.batch_size) if packed else gpu.batch_size

    def fits(size: int) -> bool:
        return problem.fits(replace(run, micro_batch_size=size))

    ranks, default = layout.data_ranks, problem.default_global_batch_size
    if step == "auto":
        if count != "auto":
            most = largest(min(ceiling, layout.share(default)), fits) or 1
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
        batch = exact or notes.decide("gpu.batch_size", _ceil(share, count), "set by gpu.accumulation")
        if _ceil(share, batch) != count:
            values = f"gpu.accumulation={count}" + (f" with gpu.batch_size={exact}" if exact else "")
            raise UserError(
                f"{values} cannot make a global batch of train.batch_size={step}. The nearest that work are "
                f"gpu.accumulation={_ceil(share, batch)}, or train.batch_size={batch * count * ranks}."
            )
        return replace(run, micro_batch_size=batch), step

    if layout.pipeline > 1:  # the stages stand idle while they fill, so there must be many micro-batches
        ceiling = min(ceiling, _ceil(share, _MICRO_BATCHES_PER_STAGE * layout.pipeline))
    batch = exact or largest(min(ceiling, share), fits) or 1
    if not exact:
        limit = "fits in memory" if batch < min(ceiling, share) else "is useful on this device"
        batch = _even_out(share, batch)
        notes.decide(
            "gpu.batch_size", batch, f"the {whole}" if batch == share else f"about the most that {limit}"
        )
    notes.decide("gpu.accumulation", _ceil(share, batch), "the micro-batches that a step takes")
    return replace(run, micro_batch_size=batch), step


def largest(most: int, fits: Callable[[int], bool]) -> int | None:
    """Small sizes are tried one by one, since a CPU's memory does not always grow with the size."""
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
    return divisor if 2 * divisor > most else _ceil(step, _ceil(step, most))


def _ceil(a: int, b: int) -> int:
    return -(-a // b)
