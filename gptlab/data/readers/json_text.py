"""Parse JSON with the standard library: one value, JSON Lines, or a file that fits in memory."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from gptlab.data.readers import FENCE, MAX_NESTING, MEND, Number, Row, Tally
from gptlab.data.readers.decoding import UNDECODABLE, Decoded

TOO_DEEP = f"it is nested more than {MAX_NESTING} levels deep"
CUT_SHORT = "the file is cut short"
HUGE_NUMBER = "it holds a number with thousands of digits"

# Not strict, since a bare tab or line end inside a string can mean only one thing.
_DECODER = json.JSONDecoder(strict=False, parse_float=Number)
# What may stand between values: spaces, the marks of files that were joined, and a Markdown code fence.
_GAP = re.compile(rf"(?:[\s\ufeff\x00\x1a]+|{FENCE.pattern})*+")
_STRING_OR_TRAILING_COMMA = re.compile(r'("[^"\\]*+(?:\\.[^"\\]*+)*+"?)|,(?=\s*[\]}])', re.DOTALL)


class BrokenJson(Exception):
    """A fault past which there is no telling where the next row starts."""

    def __init__(self, place: str, cause: str, remedy: str = MEND) -> None:
        super().__init__(place, cause, remedy)
        self.place, self.cause, self.remedy = place, cause, remedy


class JsonList(NamedTuple):
    """A list at the top level of a file. Its items must be read before the file's next value."""

    place: str
    items: Iterator[Row]


def loads(text: str) -> Any:
    return _DECODER.decode(text)


def parses(text: str) -> bool:
    """Whether the text is one JSON value."""
    try:
        loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def read_json_lines(text: Decoded, tally: Tally) -> Iterator[Row]:
    """A row for each line. A broken line spoils no other."""
    for number, line in text.lines(tally):
        place = f"line {number}"
        if _GAP.fullmatch(line):
            continue
        if UNDECODABLE in line:
            tally.bad_row(text.name, place, text.undecodable, text.remedy)
            continue
        try:
            value = loads(line.rstrip().removesuffix(","))
        except (ValueError, RecursionError) as error:
            tally.bad_row(text.name, place, _cause(error))
            continue
        if _is_too_deep(value, line):
            tally.bad_row(text.name, place, TOO_DEEP)
        else:
            yield Row(place, value)


class JsonDocument:
    """The whole text of a file. A top-level list is parsed item by item, so that each row knows its line."""

    def __init__(self, content: str, file: Decoded) -> None:
        self._file = file
        self._text, self._undecodable, _ = content.partition(UNDECODABLE)
        self._position, self._line = 0, 1
        self._removed_commas = False

    def values(self) -> Iterator[Row | JsonList]:
        """The values at the top level. Files that were joined have several."""
        while character := self._next_character():
            place = f"line {self._line}"
            if character == "[":
                self._advance(self._position + 1)
                yield JsonList(place, self._items())
            else:
                yield Row(place, self._parse())
        if self._undecodable:
            raise self._ended_early()

    def _items(self) -> Iterator[Row]:
        number = 0
        while self._next_character() != "]":
            number += 1
            yield Row(f"line {self._line} (row {number})", self._parse())
            following = self._next_character()
            if following == ",":
                self._advance(self._position + 1)
            elif not following:
                raise self._ended_early()
            elif following != "]":
                raise BrokenJson(f"line {self._line}", "it is not valid JSON (expecting ',' or ']')")
        self._advance(self._position + 1)

    def _parse(self) -> Any:
        """The value that starts at the current position."""
        try:
            value, end = _DECODER.raw_decode(self._text, self._position)
        except json.JSONDecodeError as error:
            if not self._removed_commas:  # people leave a comma before a closing bracket
                self._removed_commas = True
                self._text = _STRING_OR_TRAILING_COMMA.sub(lambda found: found[1] or " ", self._text)
                return self._parse()
            if error.msg.startswith("Unterminated") or not self._text[error.pos :].strip():
                raise self._ended_early() from None
            raise BrokenJson(f"line {error.lineno}", _cause(error)) from None
        except (ValueError, RecursionError) as error:
            raise BrokenJson(f"line {self._line}", _cause(error)) from None
        if _is_too_deep(value, self._text[self._position : end]):
            raise BrokenJson(f"line {self._line}", TOO_DEEP)
        self._advance(end)
        return value

    def _next_character(self) -> str:
        """Skip any gap, and return the character after it, or "" at the end."""
        if gap := _GAP.match(self._text, self._position):
            self._advance(gap.end())
        return self._text[self._position : self._position + 1]

    def _advance(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _ended_early(self) -> BrokenJson:
        last_line = self._text.count("\n") + 1
        if self._undecodable:
            return BrokenJson(f"line {last_line}", self._file.undecodable, self._file.remedy)
        return BrokenJson(f"line {last_line}", CUT_SHORT)


def _cause(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return TOO_DEEP
    if isinstance(error, json.JSONDecodeError):
        return f"it is not valid JSON ({error.msg.removesuffix(' at').removesuffix(' starting').lower()})"
    return HUGE_NUMBER  # the only other ValueError: Python converts at most 4,300 digits


def _is_too_deep(value: Any, source: str) -> bool:
    """`source` is the text of the value. With few brackets in it, the value need not be walked."""
    if isinstance(value, str) or source.count("[") + source.count("{") <= MAX_NESTING:
        return False
    level = [value]
    for _ in range(MAX_NESTING):
        containers = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for items in containers for child in items if isinstance(child, dict | list)]
    return bool(level)
