"""The numbers that Word puts before paragraphs, such as `2.1` and `(b)`, which its files do not store."""

import re
from collections import defaultdict
from typing import NamedTuple

from gptlab.data.readers.libraries import Element, local_name

_ROMAN = (
    *((1000, "m"), (900, "cm"), (500, "d"), (400, "cd"), (100, "c"), (90, "xc"), (50, "l"), (40, "xl")),
    *((10, "x"), (9, "ix"), (5, "v"), (4, "iv"), (1, "i")),
)
_MOST_SPELLED = 4000  # larger numbers are written in digits, not in letters or Roman numerals


class _Level(NamedTuple):
    start: int
    format: str  # such as decimal, lowerLetter or bullet
    label: str  # as in "%1.%2", where %1 is the count of the first level


def attribute(element: Element | None, name: str = "val") -> str | None:
    """An attribute in the element's namespace, which differs between strict and transitional files."""
    return None if element is None else element.get(element.tag.removesuffix(local_name(element)) + name)


class Numbering:
    """Counts a document's numbered paragraphs, which it must be given in their order."""

    def __init__(self, numbering: Element) -> None:
        self._lists = {attribute(entry, "numId"): entry for entry in numbering.iterfind("{*}num")}
        self._definitions = {
            attribute(entry, "abstractNumId"): entry for entry in numbering.iterfind("{*}abstractNum")
        }
        # By definition and then by level: lists that share a definition count on from each other.
        self._counts: dict[str | None, dict[int, int]] = defaultdict(dict)
        self._begun: set[tuple[str | None, int]] = set()

    def next_label(self, list_id: str | None, depth: int) -> str | None:
        """The next paragraph's label. None for a bullet, and for a paragraph in no list."""
        entry = self._lists.get(list_id)
        level = None if entry is None else self._level(entry, depth)
        if entry is None or level is None:
            return None
        counts = self._counts[attribute(entry.find("{*}abstractNumId"))]
        restart = attribute(_at_depth(entry, "lvlOverride", depth, "{*}startOverride"))
        if restart is not None and (list_id, depth) not in self._begun:
            counts[depth] = int(restart)
        else:
            counts[depth] = counts.get(depth, level.start - 1) + 1
        self._begun.add((list_id, depth))
        for deeper in [other for other in counts if other > depth]:
            del counts[deeper]

        def spelled(placeholder: re.Match[str]) -> str:
            outer_depth = int(placeholder[1]) - 1
            outer = self._level(entry, outer_depth) or level
            return _spelled(counts.get(outer_depth, outer.start), outer.format)

        return None if level.format == "bullet" else re.sub("%([1-9])", spelled, level.label)

    def _level(self, entry: Element, depth: int) -> _Level | None:
        level = _at_depth(entry, "lvlOverride", depth, "{*}lvl")
        definition = self._definitions.get(attribute(entry.find("{*}abstractNumId")))
        if level is None and definition is not None:
            level = _at_depth(definition, "lvl", depth, ".")
        if level is None:
            return None
        start, number_format, label = (
            attribute(level.find(f"{{*}}{name}")) for name in ("start", "numFmt", "lvlText")
        )
        return _Level(int(start or 0), number_format or "decimal", label or "")


def _at_depth(parent: Element, name: str, depth: int, path: str) -> Element | None:
    children = parent.iterfind(f"{{*}}{name}")
    return next((child.find(path) for child in children if attribute(child, "ilvl") == str(depth)), None)


def _spelled(number: int, number_format: str) -> str:
    if number_format == "none":
        return ""
    if not (number_format.endswith(("Letter", "Roman")) and 0 < number < _MOST_SPELLED):
        return f"{number:02}" if number_format == "decimalZero" else str(number)
    if number_format.endswith("Letter"):  # z is followed by aa, bb
        repeats, letter = divmod(number - 1, 26)
        text = chr(ord("a") + letter) * (repeats + 1)
    else:
        text = ""
        for value, numeral in _ROMAN:
            times, number = divmod(number, value)
            text += numeral * times
    return text.upper() if number_format.startswith("upper") else text
