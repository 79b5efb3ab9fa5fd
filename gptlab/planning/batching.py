"""Cut a step into forward passes that fit."""

from collections.abc import Callable
from dataclasses import dataclass

from gptlab.config.compose import Request
from gptlab.config.schema import GpuConfig, TrainConfig
from gptlab.errors import UserError
from gptlab.hardware.facts import Hardware
from gptlab.planning.layout import ONE_DEVICE, Layout
from gptlab.planning.notes import Notes

# Past these a forward pass takes more memory and gains no speed.
_USEFUL_PASS_TOKENS = {"cuda": 2**16, "mps": 2**14, "cpu": 2**12}
# The same for packed examples, where a GPU's attention mask also costs more the longer the pack is.
_USEFUL_PACK_TOKENS = {"cuda": 2**11, "mps": 2**11, "cpu": 2**9}
_PASSES_PER_STAGE = 4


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
    layout: Layout = ONE_DEVICE,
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

    ranks, default = layout.data_ranks, default_step_size
    if step == "auto":
        if passes != "auto":
            most = largest(layout.share(default))
            batch = exact or notes.decide("gpu.batch_size", most, "the most that suits")
            step = _step_set_by(f"gpu.accumulation={passes}", batch * passes * ranks, default, notes)
            return Batching(step, batch, bool(exact))
        if exact and exact > layout.share(default):
            notes.decide("gpu.accumulation", 1, "the step is one forward pass")
            return Batching(
                _step_set_by(f"gpu.batch_size={exact}", exact * ranks, default, notes), exact, True
            )
        step = notes.decide("train.batch_size", default, "suits this model and this much data")

    share = layout.share(step)
    whole = "whole step" if ranks == 1 else "step's share for one device"
    if step < ranks:
        notes.warn(f"A step of {step} leaves some of the {ranks} devices idle. Try train.batch_size={ranks}.")
    if exact and exact > share:
        if request.given("train.batch_size"):
            raise UserError(
                f"gpu.batch_size={exact} is more than the {whole}, train.batch_size={step}. "
                f"Give gpu.batch_size={share}, or train.batch_size={exact * ranks}."
            )
        notes.warn(
            f"gpu.batch_size={exact} is more than this recipe's {whole}, so a forward pass takes {share}. "
            "Add train.batch_size=auto to let it set the step."
        )
        exact = notes.decide("gpu.batch_size", share, f"the {whole}")
    if passes != "auto":
        batch = exact or notes.decide(
            "gpu.batch_size", _ceil(share, passes), "the step over gpu.accumulation"
        )
        if _ceil(share, batch) != passes:
            values = f"gpu.accumulation={passes}" + (f" with gpu.batch_size={exact}" if exact else "")
            raise UserError(
                f"{values} cannot make a step of train.batch_size={step}. The nearest that work are "
                f"gpu.accumulation={_ceil(share, batch)}, or train.batch_size={batch * passes * ranks}."
            )
        return Batching(step, batch, True)

    if layout.pipeline > 1:  # the stages stand idle while they fill, so there must be many passes
        ceiling = min(ceiling, _ceil(share, _PASSES_PER_STAGE * layout.pipeline))
    batch = exact or largest(share)
    if not exact:
        limit = "fits in memory" if batch < min(ceiling, share) else "is useful on this device"
        batch = _even_out(share, batch)
        notes.decide(
            "gpu.batch_size", batch, f"the {whole}" if batch == share else f"about the most that {limit}"
        )
    notes.decide("gpu.accumulation", _ceil(share, batch), "the passes that a step takes")
    return Batching(step, batch, bool(exact))


def _step_set_by(cause: str, step: int, default: int, notes: Notes) -> int:
    notes.warn(
        f"{cause} sets the step to {step} sequences (the default is {default}), and so affects what is "
        "learned. Give train.batch_size to hold the step fixed."
    )
    return notes.decide("train.batch_size", step, f"set by {cause}")


def _even_out(step: int, most: int) -> int:
    """Prefer passes of one size: a second size is compiled a second time."""
    divisor = next(size for size in range(most, 0, -1) if step % size == 0)
    return divisor if 2 * divisor > most else _ceil(step, _ceil(step, most))


def _ceil(a: int, b: int) -> int:
    return -(-a // b)
