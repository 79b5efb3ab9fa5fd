"""One line of the checklist."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Check:
    name: str
    finding: str
    remedy: str | None = None  # a check that has one has failed

    @property
    def ok(self) -> bool:
        return self.remedy is None

    @classmethod
    def from_message(cls, name: str, message: str) -> "Check":
        """A warning or an error gives its cause first and its remedy in its last sentence."""
        cause, stop, remedy = message.rpartition(". ")
        return cls(name, cause + ".", remedy) if stop else cls(name, message, "")
