"""The record that a plan keeps of what it settled and why."""

from dataclasses import dataclass, field
from typing import Any, TypeVar

from gptlab.config.options import Auto, show

T = TypeVar("T")


@dataclass(frozen=True)
class Decision:
    key: str
    value: Any
    reason: str

    def __str__(self) -> str:
        return f"{self.key}={show(self.value)}: {self.reason}"


@dataclass
class Notes:
    decisions: dict[str, Decision] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def decide(self, key: str, value: T, reason: str) -> T:
        self.decisions[key] = Decision(key, value, reason)
        return value

    def settle(self, key: str, given: T | Auto, value: T, reason: str) -> T:
        """`given`, unless that is `auto`."""
        return self.decide(key, value, reason) if given == "auto" else given

    def warn(self, message: str) -> None:
        self.warnings.append(message)
