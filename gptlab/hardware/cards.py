"""The card files in `conf/gpu/`: published peaks, and cards that are not in this machine."""

import re
import statistics
from typing import Any, NamedTuple

import yaml

from gptlab.config.compose import CONF_DIR
from gptlab.config.schema import CardConfig, GpuConfig
from gptlab.errors import UserError
from gptlab.hardware.facts import CUDA_CONTEXT_BYTES, Hardware
from gptlab.units import GIB


def is_card(card: CardConfig, device_name: str) -> bool:
    try:
        return re.search(card.match or re.escape(card.name or "\0"), device_name, re.IGNORECASE) is not None
    except re.error as error:
        raise UserError(f"gpu.card.match is not a regular expression ({error}). Correct it.") from error


def card_files() -> dict[str, dict[str, Any]]:
    paths = sorted(CONF_DIR.glob("gpu/*.yaml"))
    return {path.stem: yaml.safe_load(path.read_text(encoding="utf-8")) for path in paths}


def published_peak_flops(device_name: str, chosen: CardConfig) -> float | None:
    """The chosen file is asked first, so a user's own card file counts."""
    files = card_files().values()
    for card in [chosen, *(CardConfig(**file["card"]) for file in files if "card" in file)]:
        if card.tflops and is_card(card, device_name):
            return card.tflops * 1e12
    return None


class AbsentCard(NamedTuple):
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
