"""A card that is not here, as its `gpu` file describes it."""

import statistics
from dataclasses import dataclass

from gptlab.config.schema import GpuConfig
from gptlab.hardware.cards import card_files
from gptlab.hardware.facts import CUDA_CONTEXT_BYTES, Hardware
from gptlab.units import GIB


@dataclass(frozen=True)
class AbsentCard:
    hardware: Hardware
    # The slowest and the fastest card that the file may stand for, as shares of `hardware`'s peak.
    spread: tuple[float, float]


def imagine(gpu: GpuConfig) -> AbsentCard | None:
    """None if the file does not describe an NVIDIA card's memory."""
    if gpu.device != "cuda" or gpu.memory_gb is None:
        return None
    peaks = [gpu.card.tflops] if gpu.card.tflops else _peaks_in_tier(gpu)
    peak = statistics.median(peaks)
    hardware = Hardware(
        kind="cuda",
        name=gpu.card.name or f"a card of the {gpu.name} tier",
        free_bytes=int(gpu.memory_gb * GIB) - CUDA_CONTEXT_BYTES,
        native_bf16=gpu.precision != "fp16",
        native_fp16=True,
        native_fp8=gpu.card.fp8,
        peak_flops=peak * 1e12,
        peak_measured=False,
        cores=8,
        gpus=None,
    )
    return AbsentCard(hardware, (min(peaks) / peak, max(peaks) / peak))


def _peaks_in_tier(gpu: GpuConfig) -> list[float]:
    """Of the cards that extend this tier; for any other file, of those in the tier of the nearest size."""
    files = card_files()
    cards = [file for file in files.values() if file.get("card", {}).get("tflops") and "defaults" in file]
    tiers = {card["defaults"][0] for card in cards}
    nearest = min(sorted(tiers), key=lambda name: abs(files[name]["memory_gb"] - (gpu.memory_gb or 0)))
    tier = gpu.name if gpu.name in tiers else nearest
    return [card["card"]["tflops"] for card in cards if card["defaults"][0] == tier]
