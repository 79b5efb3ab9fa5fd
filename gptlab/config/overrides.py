"""Hydra's overrides: writing a key and a value so that Hydra reads them as they were meant."""

import re
from collections.abc import Collection, Mapping
from dataclasses import Field
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString

# Hydra's own names for the output folder, accepted for those who know them.
OUT_KEYS = ("out", "hydra.run.dir", "hydra.sweep.dir")


def key_name(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def hydra_key(
    key: str, fields: Mapping[str, Field[Any]], groups: Collection[str], *, stock_optimizer: bool
) -> str | None:
    """The key as Hydra must be given it, or None if the verb has no such key."""
    name = key_name(key)
    if name in OUT_KEYS and "out" in fields:
        return "out"
    if name == "optim._target_" and name in fields:  # Hydra's plus would refuse to replace a file's value
        return name
    if name.startswith("optim.") and (key.startswith("+") or stock_optimizer):
        # A stock optimizer's arguments are kept in a section of their own, unless gptlab has the key.
        if name in fields or name.startswith("optim.arguments."):
            return f"++{name}"
        return f"++optim.arguments.{name.removeprefix('optim.')}"
    section = fields.get(name.partition(".")[0])
    if "." in name and section and section.type is dict:
        return f"++{name}"  # the user names these keys, so none needs Hydra's plus
    if name in fields or name in groups or re.match(r"hydra[./]", name) or key.startswith("+"):
        return key
    return None


def quote(text: str | Path, *, interpolated: bool = False) -> str:
    """Protect a value from Hydra's grammar, and unless it is `interpolated`, from OmegaConf's `${…}`."""
    text = str(text)
    if not interpolated:
        text = re.sub(r"(\\*)\$\{", lambda found: found[1] * 2 + "\\${", text)
    return QuotedString(text, Quote.single).with_quotes()


def value_of(override: str) -> Any:
    return OverridesParser.create().parse_override(override).value()


def unquote(override: str) -> str:
    """An override as a person would read it."""
    value = value_of(override)
    return f"{override.partition('=')[0]}={value}" if isinstance(value, str) else override
