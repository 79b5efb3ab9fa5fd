"""The checkers of `suite=grpo`. TRL and gptlab call the very same functions."""

import json
import random
import re
from contextlib import suppress
from typing import Any

Turns = list[dict[str, str]]

_RANDOM = random.Random(0)


def random_reward(completions: list[Turns], **_: Any) -> list[float]:
    return [_RANDOM.random() for _ in completions]


def format_reward(completions: list[Turns], **_: Any) -> list[float]:
    """1 for nothing but a JSON object with a name and an age; 0.5 if there is other text round it."""
    return [_format_score(turns[-1]["content"]) for turns in completions]


def _format_score(text: str) -> float:
    for found in re.finditer(r"\{[^{}]*\}", text):
        with suppress(ValueError):
            if {key.lower() for key in json.loads(found[0])} >= {"name", "age"}:
                return 1.0 if found[0] == text.strip() else 0.5
    return 0.0
