"""The parts of a report, as `page.html` lays them out. Every text in them is escaped there."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple


class Tile(NamedTuple):
    label: str
    value: str
    detail: str = ""


class Span(NamedTuple):
    text: str
    marked: bool = False


class Block(NamedTuple):
    """Text that keeps its layout."""

    caption: str
    text: str


@dataclass(frozen=True)
class Answer:
    caption: str
    prompt: str
    texts: Mapping[str, Sequence[Span]]  # the expected answer and the models', by their headings
    is_wrong: bool


@dataclass(frozen=True)
class Section:
    """A section that has nothing but its title is left out."""

    title: str
    notes: Sequence[str] = ()
    plots: Mapping[str, bytes] = field(default_factory=dict)  # PNG, by a name that suits a file
    headings: Sequence[str] = ()
    rows: Sequence[Sequence[object]] = ()
    blocks: Sequence[Block] = ()
    facts: Mapping[str, str] = field(default_factory=dict)
    tiles: Sequence[Tile] = ()
    answers: Sequence[Answer] = ()
    folded: bool = False  # shown only after a click on its title

    @property
    def has_content(self) -> bool:
        return any((self.notes, self.plots, self.rows, self.blocks, self.facts, self.tiles, self.answers))


@dataclass(frozen=True)
class Page:
    title: str
    status: str
    facts: Mapping[str, str]
    tiles: Sequence[Tile]
    sections: Sequence[Section]
