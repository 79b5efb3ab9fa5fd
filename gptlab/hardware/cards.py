"""Published peaks, from the card files in `conf/gpu/`."""

import re
from typing import Any

import yaml

from gptlab.config.compose import CONF_DIR
from gptlab.config.schema import CardConfig
from gptlab.errors import UserError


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
