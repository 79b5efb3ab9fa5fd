"""Reconcile the `gpu` file with the device that is present."""

from dataclasses import replace

from gptlab.config.compose import Request
from gptlab.config.schema import GpuConfig, Precision, TrainConfig
from gptlab.errors import UserError
from gptlab.hardware.cards import is_card
from gptlab.hardware.facts import Hardware
from gptlab.planning.settings import Notes

# A gpu file sets these for its card. On another device they go back to their defaults.
_CARD_KEYS = ("precision", "batch_size", "compile", "cuda_graphs", "recompute", "offload", "memory_gb")


def absence(gpu: GpuConfig, hardware: Hardware) -> str | None:
    """What to say when the device asked for is not the one present. With no fallback, that is an error."""
    kind, name, gpu_problem = hardware.kind, hardware.name, hardware.gpu_problem
    wanted = gpu.card.name or {"mps": "Apple GPU", "cuda": "NVIDIA GPU"}.get(gpu.device, "GPU")
    if gpu.device == "auto":
        absent = kind == "cpu" and not gpu.fallback
    else:
        absent = kind != gpu.device or (gpu.card.name is not None and not is_card(gpu.card, name))
    if not absent:
        return None
    cause = f"gpu={gpu.name} finds no {wanted} here" + (f": {gpu_problem}." if gpu_problem else ".")
    if not gpu.fallback:
        raise UserError(f"{cause} Drop gpu.fallback=false to run on the {kind} device that is present.")
    return cause


def settle_device(request: Request[TrainConfig], hardware: Hardware, notes: Notes) -> tuple[GpuConfig, bool]:
    """The `gpu` config that applies to this machine, and whether the named device is absent."""
    gpu = request.config.gpu
    cause = absence(gpu, hardware)
    if cause:
        notes.warn(f"{cause} The plan is for the device present, {hardware.name} ({hardware.kind}).")
        unset = {key: getattr(GpuConfig(), key) for key in _CARD_KEYS if not request.given(f"gpu.{key}")}
        gpu = replace(gpu, **unset)
    elif hardware.gpu_problem:
        notes.warn(f"This machine's GPU is not used: {hardware.gpu_problem}.")
    if gpu.device != hardware.kind:
        notes.decide("gpu.device", hardware.kind, "the best device present")
    return gpu, cause is not None


def settle_precision(gpu: GpuConfig, hardware: Hardware, notes: Notes, *, exact: bool) -> Precision:
    """`exact` says that the user gave `gpu.precision`, which is then kept even if it is emulated."""
    best = hardware.best_precision
    reasons = {"bf16": "native here", "fp16": "no native bf16 here; the loss is scaled"}
    reason = reasons.get(best, "no native 16-bit arithmetic here")
    if gpu.precision == "fp8":  # that is for the blocks' products alone, and `settle_execution` settles it
        return best
    native = {"bf16": hardware.native_bf16, "fp16": hardware.native_fp16}
    if hardware.kind != "mps" and not native.get(gpu.precision, True):
        if not exact:
            notes.warn(f"{gpu.precision} is not native on {hardware.name}, so the run uses {best}.")
            return notes.decide("gpu.precision", best, reason)
        notes.warn(f"{gpu.precision} is emulated on {hardware.name}, and slower. Try gpu.precision={best}.")
    return notes.settle("gpu.precision", gpu.precision, best, reason)
