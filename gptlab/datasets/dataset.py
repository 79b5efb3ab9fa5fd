"""`Dataset`: prepared data that knows its rows. Nothing outside asks whether they are text or examples."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from gptlab.data.examples.preferences import Rows
from gptlab.data.examples.store import Tokens
from gptlab.data.facts import NOTHING_HELD_OUT, DataFacts, Provenance
from gptlab.planning.settings import Plan

if TYPE_CHECKING:  # describing a text must not wait for torch
    from gptlab.data.batches import Steps, Validation
    from gptlab.engine.generation import Prompter


class Table(NamedTuple):
    title: str
    headings: list[str]
    rows: list[list[str]]


@dataclass(frozen=True)
class DataReport:
    """What a run's checklist and `prepare` say of the data."""

    checklist: dict[str, str]
    lines: dict[str, str]  # at more length
    values: dict[str, Any]  # for json=true
    example: str = ""
    table: Table | None = None


class Samples(NamedTuple):
    train: list[Tokens]
    val: list[Tokens]


class Dataset(ABC):
    folder: Path
    facts: DataFacts
    provenance: Provenance
    cached: bool
    rows = Rows.ANSWERS

    @property
    def holds_out(self) -> bool:
        return self.provenance.validation != NOTHING_HELD_OUT

    @property
    def has_answers(self) -> bool:
        """Whether its rows are questions with answers, and not running text."""
        return False

    @abstractmethod
    def describe(self) -> DataReport: ...

    @abstractmethod
    def dump(self) -> Iterable[dict[str, Any]]:
        """The rows of `prepare dump=FILE`: all that is trained and validated on."""

    @abstractmethod
    def steps(self, plan: Plan, first_sequence: int) -> Steps: ...

    @abstractmethod
    def validation(self, plan: Plan) -> Validation: ...

    @abstractmethod
    def prompter(self) -> Prompter: ...

    def questions(self) -> list[list[int]]:
        """Prompts to show a model's answers to, before and after training."""
        return []

    @abstractmethod
    def samples(self, tokens: int, seq_len: int) -> Samples:
        """About that many tokens, spread over each split."""


Data = TypeVar("Data", bound=Dataset)


def unused_line(provenance: Provenance) -> dict[str, str]:
    """The line of a `DataReport` on fields that were not read, if there are any."""
    if not provenance.unused_fields:
        return {}
    noun = "fields" if len(provenance.unused_fields) > 1 else "field"
    return {"unused": f"nothing reads the {noun} {', '.join(provenance.unused_fields)}"}


def spread(count: int, wanted: float) -> list[int]:
    """About `wanted` of the numbers below `count`, evenly apart."""
    return np.unique(np.linspace(0, count - 1, max(1, int(wanted))).astype(int)).tolist()
