"""The value of `finetune.reward`: built-in names and functions, with commas between them."""

from pathlib import Path
from typing import NamedTuple

from gptlab.errors import UserError, did_you_mean
from gptlab.files import user_path

BUILT_IN = ("match", "number", "json")


class Reward(NamedTuple):
    place: str  # a Python file or a module; empty for a built-in reward
    function: str

    @property
    def is_file(self) -> bool:
        return self.place.lower().endswith(".py")

    def __str__(self) -> str:
        return f"{self.place}:{self.function}" if self.place else self.function


def parse_rewards(text: str) -> list[Reward]:
    rewards = []
    for part in filter(None, map(str.strip, text.split(","))):
        place, _, function = part.rpartition(":")
        if not place and part.lower() in BUILT_IN:
            rewards.append(Reward("", part.lower()))
        elif place and function.isidentifier():
            rewards.append(Reward(place, function))
        else:
            raise UserError(
                f"finetune.reward={part} is no reward.{did_you_mean(part, BUILT_IN)} Give "
                f"{', '.join(BUILT_IN)}, or a file with a function, as in check.py:score."
            )
    if not rewards:
        raise UserError(f"finetune.reward is empty. Give {', '.join(BUILT_IN)}, or check.py:score.")
    return rewards


def code_rewards(text: str | None) -> list[Reward]:
    """The rewards that run someone's code."""
    return [reward for reward in parse_rewards(text) if reward.place] if text else []


def with_absolute_files(text: str) -> str:
    """So that a run finds its checkers from any working folder."""
    rewards = (
        reward._replace(place=str(Path.absolute(user_path(reward.place)))) if reward.is_file else reward
        for reward in parse_rewards(text)
    )
    return ",".join(map(str, rewards))
