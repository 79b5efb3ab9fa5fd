"""The card files in `conf/gpu/`: published peaks, and cards that are not in this machine."""

import re
from functools import cache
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


@cache
def card_files() -> dict[str, dict[str, Any]]:
    paths = sorted(CONF_DIR.glob("gpu/*.yaml"))
    return {path.stem: yaml.safe_load(path.read_text(encoding="utf-8")) for path in paths}


def published(device_name: str, chosen: CardConfig) -> CardConfig | None:
    """The card file that has this device's peak. The chosen file comes first, since it may be the user's."""
    listed = [CardConfig(**file["card"]) for file in card_files().values() if "card" in file]
    return next((card for card in [chosen, *listed] if card.tflops and is_card(card, device_name)), None)


class AbsentCard(NamedTuple):
    hardware: Hardware
    # The slowest and the fastest card that the file may stand for, as shares of `hardware`'s speed.
    spread: tuple[float, float]
    like: str | None  # the card whose speed it has


def imagine(gpu: GpuConfig) -> AbsentCard | None:
    """The card that a gpu file describes, or None if the file does not give its memory."""
    memory_gb, mac = gpu.memory_gb or gpu.card.memory_gb, gpu.device == "mps"
    if gpu.device not in ("cuda", "mps") or memory_gb is None:
        return None
    cards = sorted([gpu.card] if gpu.card.tflops else _cards_in_tier(gpu), key=_reached)
    # A tier has the speed of its median RTX card, since those are what most people own.
    common = [card for card in cards if "RTX" in (card.name or "")] or cards
    card, memory = common[len(common) // 2], int(memory_gb * GIB)
    # macOS lets the GPU have two thirds of the memory, or three quarters of over 32 GB.
    usable = memory * (2 / 3 if memory_gb <= 32 else 3 / 4) - Hardware.resident_bytes
    hardware = Hardware(
        kind="mps" if mac else "cuda",
        name=gpu.card.name or ("a Mac of the M1 to M4" if mac else f"a card of the {gpu.name} tier"),
        free_bytes=int(usable) if mac else memory - CUDA_CONTEXT_BYTES,
        native_bf16=not mac and gpu.precision != "fp16",
        native_fp16=not mac,
        native_fp8=gpu.card.fp8,
        peak_flops=(card.tflops or 0) * 1e12,
        peak_measured=False,
        bandwidth=card.bandwidth and card.bandwidth * 1e9,
        ceiling=card.ceiling,
        cores=8,
        gpus=0 if mac else None,
    )
    return AbsentCard(
        hardware, (_reached(cards[0]) / _reached(card), _reached(cards[-1]) / _reached(card)), card.name
    )


def _reached(card: CardConfig) -> float:
    """The TFLOP/s that the card's products reach in training."""
    return (card.tflops or 0) * card.ceiling


def _cards_in_tier(gpu: GpuConfig) -> list[CardConfig]:
    """The cards whose files extend this tier's. A file that is no tier gets the tier of the nearest size."""
    files = card_files()
    cards = [file for file in files.values() if file.get("card", {}).get("tflops") and "defaults" in file]
    tiers = {card["defaults"][0] for card in cards} - {"mps"}
    nearest = min(sorted(tiers), key=lambda name: abs(files[name]["memory_gb"] - (gpu.memory_gb or 0)))
    tier = gpu.name if gpu.name in tiers else nearest
    if gpu.device == "mps":
        tier = "mps"
    return [CardConfig(**card["card"]) for card in cards if card["defaults"][0] == tier]
