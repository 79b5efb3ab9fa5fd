"""Cut a step into forward passes that fit."""

from collections.abc import Callable
from dataclasses import dataclass

from gptlab.config.compose import Request
from gptlab.config.schema import GpuConfig, TrainConfig
from gptlab.errors import UserError
from gptlab.hardware.facts import Hardware
from gptlab.planning.notes import Notes

# Past these a forward pass takes more memory and gains no speed.
_USEFUL_PASS_TOKENS = {"cuda": 2**16, "mps": 2**14, "cpu": 2**12}
# The same for packed examples, where a GPU's attention mask also costs more the longer the pack is.
_USEFUL_PACK_TOKENS = {"cuda": 2**11, "mps": 2**11, "cpu": 2**9}


@dataclass(frozen=True)
class Batching:
    step_size: int
    batch_size: int
    exact: bool  # whether given values fix the batch size, so that it cannot be lowered to fit


def settle_batching(
    request: Request[TrainConfig],
    gpu: GpuConfig,
    hardware: Hardware,
    *,
    seq_len: int,
    default_step_size: int,
    fits: Callable[[int], bool],
    notes: Notes,
    packed: bool = False,
) -> Batching:
    """The result may not fit, when the given values or a single sequence don't."""
    step, passes = request.config.train.batch_size, gpu.accumulation
    exact = gpu.batch_size if gpu.batch_size != "auto" and request.given("gpu.batch_size") else None
    ceiling = max(1, (_USEFUL_PACK_TOKENS if packed else _USEFUL_PASS_TOKENS)[hardware.kind] // seq_len)
    if gpu.batch_size != "auto":
        ceiling = min(ceiling, gpu.batch_size) if packed else gpu.batch_size

    def largest(limit: int) -> int:
        return next((size for size in range(min(ceiling, limit), 0, -1) if fits(size)), 1)

    if step == "auto":
        if passes != "auto":
            batch = exact or notes.decide("gpu.batch_size", largest(default_step_size), "the most that suits")
            return _step_set_by(
                f"gpu.accumulation={passes}", batch, passes, default_step_size, bool(exact), notes
            )
        if exact and exact > default_step_size:
            notes.decide("gpu.accumulation", 1, "the step is one forward pass")
            return _step_set_by(f"gpu.batch_size={exact}", exact, 1, default_step_size, True, notes)
        step = notes.decide("train.batch_size", default_step_size, "suits this model and this much data")

    if exact and exact > step:
        if request.given("train.batch_size"):
            raise UserError(
                f"gpu.batch_size={exact} is more than the whole step, train.batch_size={step}. "
                f"Give gpu.batch_size={step}, or train.batch_size={exact}."
            )
        notes.warn(
            f"gpu.batch_size={exact} is more than this recipe's whole step, so a forward pass takes {step}. "
            "Add train.batch_size=auto to let it set the step."
        )
        exact = notes.decide("gpu.batch_size", step, "the whole step")
    if passes != "auto":
        batch = exact or notes.decide("gpu.batch_size", _ceil(step, passes), "the step over gpu.accumulation")
        if _ceil(step, batch) != passes:
            values = f"gpu.accumulation={passes}" + (f" with gpu.batch_size={exact}" if exact else "")
            raise UserError(
                f"{values} cannot make a step of train.batch_size={step}. The nearest that work are "
                f"gpu.accumulation={_ceil(step, batch)}, or train.batch_size={batch * passes}."
            )
        return Batching(step, batch, True)

    batch = exact or largest(step)
    if not exact:
        limit = "fits in memory" if batch < min(ceiling, step) else "is useful on this device"
        batch = _even_out(step, batch)
        notes.decide(
            "gpu.batch_size", batch, "the whole step" if batch == step else f"about the most that {limit}"
        )
    notes.decide("gpu.accumulation", _ceil(step, batch), "the passes that a step takes")
    return Batching(step, batch, bool(exact))


def _step_set_by(cause: str, batch: int, passes: int, default: int, exact: bool, notes: Notes) -> Batching:
    step = notes.decide("train.batch_size", batch * passes, f"set by {cause}")
    notes.warn(
        f"{cause} sets the step to {step} sequences (the default is {default}), and so affects what is "
        "learned. Give train.batch_size to hold the step fixed."
    )
    return Batching(step, batch, exact)


def _even_out(step: int, most: int) -> int:
    """Prefer passes of one size: a second size is compiled a second time."""
    divisor = next(size for size in range(most, 0, -1) if step % size == 0)
    return divisor if 2 * divisor > most else _ceil(step, _ceil(step, most))


def _ceil(a: int, b: int) -> int:
    return -(-a // b)
