"""JSON Lines, and JSON files of any size: a list of rows, alone or inside an object."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from gptlab.data.readers import reading
from gptlab.data.readers.decoding import ENCODING_REMEDY, UNDECODABLE, Decoded
from gptlab.data.readers.reading import FENCE, MAX_NESTING, Row, Tally
from gptlab.errors import UserError

# A list or an object that is longer than this is walked through, not loaded.
WHOLE_CHARACTERS = 2**22

_DECODER = json.JSONDecoder(strict=False)  # a bare tab inside a string can mean only one thing
_SPACE = re.compile(rf"[\s\ufeff\x00\x1a]*(?:{FENCE.pattern}\s*)?")
_TOO_DEEP = f"it is nested more than {MAX_NESTING} levels deep"
_TOO_LONG = object()


def parses(text: str) -> bool:
    try:
        _DECODER.decode(text)
    except (ValueError, RecursionError):
        return False
    return True


def read_json_lines(text: Decoded, tally: Tally) -> Iterator[Row]:
    for number, line in text.lines(tally):
        place = f"line {number}"
        if _SPACE.fullmatch(line):
            continue
        if UNDECODABLE in line:
            tally.bad_row(text.name, place, text.undecodable, ENCODING_REMEDY)
            continue
        try:
            value = _DECODER.decode(line.rstrip().removesuffix(","))
        except (ValueError, RecursionError) as error:
            tally.bad_row(text.name, place, _cause(error))
            continue
        if _too_deep(value, line):
            tally.bad_row(text.name, place, _TOO_DEEP)
        else:
            yield Row(place, value)


def read_json(text: Decoded, is_row: Callable[[dict[str, Any]], bool], tally: Tally) -> Iterator[Row]:
    """`is_row` tells an object that is one row from one that wraps the rows."""
    scanner = _Scanner(text)
    try:
        while first := scanner.peek():
            if first == "[":
                yield from scanner.elements()
            elif isinstance((row := scanner.row(WHOLE_CHARACTERS)).value, dict):
                yield from _unwrap(row, is_row)
            elif row.value is _TOO_LONG and first == "{":
                yield from _walk_object(scanner, is_row)
            else:
                yield scanner.row() if row.value is _TOO_LONG else row
    except _Broken as broken:
        # Past a syntax error there is no telling where the next row starts.
        place, cause, remedy = broken.args
        if not tally.skip_bad_rows:
            raise UserError(f"{text.name}, {place}: {cause}. {remedy}.") from None
        tally.bad_row(text.name, place, cause)
        notice = f"{text.name} was read only up to {place}, where {cause}."
        tally.notices.setdefault("broken JSON", notice)


def _unwrap(row: Row, is_row: Callable[[dict[str, Any]], bool]) -> Iterator[Row]:
    members = row.value
    lists = {key: value for key, value in members.items() if isinstance(value, list) and value}
    tables = {key: value for key, value in lists.items() if isinstance(value[0], dict)}
    rows: list[Any]
    if is_row(members):
        yield row
        return
    if tables:  # {"data": [...]}, or {"train": [...], "test": [...]}
        rows = _rows_in(members, is_row) or max(tables.values(), key=len)
    elif lists and len({len(column) for column in lists.values()}) == 1:  # {"text": [...], "id": [...]}
        rows = [dict(zip(lists, cells, strict=True)) for cells in zip(*lists.values(), strict=True)]
    elif members and all(isinstance(value, dict) for value in members.values()):
        rows = list(members.values())  # rows by their ids
        if not is_row(rows[0]) and is_row(dict.fromkeys(members, "")):  # pandas' columns by row labels
            rows = [{key: column.get(label) for key, column in members.items()} for label in rows[0]]
    else:
        yield row
        return
    yield from _numbered(rows)


def _walk_object(scanner: "_Scanner", is_row: Callable[[dict[str, Any]], bool]) -> Iterator[Row]:
    """A long object is either a wrapper round long lists of rows, or a row with a long text."""
    members: dict[str, Any] = {}
    place, size, streamed = scanner.place(), 0, False
    for _ in scanner.between("{", "}"):
        key = scanner.row().value
        scanner.expect(":")
        start = scanner.offset
        value = scanner.row(WHOLE_CHARACTERS).value
        if value is _TOO_LONG and scanner.peek() == "[":
            yield from _numbered(_rows_in(members, is_row))
            members, streamed = {}, True
            yield from scanner.elements()
            continue
        members[str(key)] = scanner.row().value if value is _TOO_LONG else value
        if (size := size + scanner.offset - start) > reading.MAX_RECORD_CHARACTERS:
            raise _Broken(place, reading.too_long(), "Save it as JSON Lines")
    if streamed:
        yield from _numbered(_rows_in(members, is_row))
    else:
        yield from _unwrap(Row(place, members), is_row)


def _rows_in(members: dict[str, Any], is_row: Callable[[dict[str, Any]], bool]) -> list[Any]:
    tables = (value for value in members.values() if isinstance(value, list) and value)
    return [row for table in tables if isinstance(table[0], dict) and is_row(table[0]) for row in table]


def _numbered(rows: list[Any]) -> Iterator[Row]:
    return (Row(f"row {number}", value) for number, value in enumerate(rows, 1))


class _Broken(Exception):
    """Its arguments are the place, the cause and the remedy."""


class _Scanner:
    """Takes one JSON value after another from a file, holding little more than the value."""

    def __init__(self, text: Decoded) -> None:
        self._text = text
        self._held, self._at, self._line = "", 0, 1
        self.offset = 0  # characters taken so far

    def place(self) -> str:
        return f"line {self._line}"

    def peek(self) -> str:
        """The next character that is not a space, or nothing at the end."""
        while True:
            self._advance(_SPACE.match(self._held, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._held) or not self._read_more():
                return self._held[self._at : self._at + 1]

    def expect(self, character: str) -> None:
        if (found := self.peek()) != character:
            cause = (
                f"it is not valid JSON ({character!r} should come next)" if found else "the file is cut short"
            )
            raise _Broken(self.place(), cause, "Correct it")
        self._advance(self._at + 1)

    def between(self, opening: str, closing: str) -> Iterator[None]:
        """Stops before each item of a list or an object."""
        self.expect(opening)
        while self.peek() != closing:
            yield
            if self.peek() != closing:
                self.expect(",")
        self.expect(closing)

    def elements(self) -> Iterator[Row]:
        for number, _ in enumerate(self.between("[", "]"), 1):
            place, value = self.row()
            yield Row(f"{place} (row {number})", value)

    def row(self, limit: int | None = None) -> Row:
        """The next value. One that is longer than `limit` is left in place, and `_TOO_LONG` returned."""
        self.peek()
        place = self.place()
        while True:
            fault: Exception | None = None
            try:
                value, end = _DECODER.raw_decode(self._held, self._at)
            except (ValueError, RecursionError) as error:
                fault, end = error, getattr(error, "pos", self._at)
            # Near the end of what is held, a value or a fault may only be the result of the cut.
            unfinished = end > len(self._held) - 16 or "Unterminated" in str(fault)
            if unfinished and len(self._held) - self._at > (limit or reading.MAX_RECORD_CHARACTERS):
                if limit:
                    return Row(place, _TOO_LONG)
                raise _Broken(place, reading.too_long(), "Split it")
            if not (unfinished and self._read_more()):
                break
        if fault:
            self._advance(end)
            raise _Broken(self.place(), _cause(fault), "Correct it")
        source = self._held[self._at : end]
        if _too_deep(value, source):
            raise _Broken(place, _TOO_DEEP, "Correct it")
        if (at := source.find(UNDECODABLE)) >= 0:
            self._advance(self._at + at)
            raise _Broken(self.place(), self._text.undecodable, ENCODING_REMEDY)
        self._advance(end)
        return Row(place, value)

    def _advance(self, to: int) -> None:
        self._line += self._held.count("\n", self._at, to)
        self.offset += to - self._at
        self._at = to

    def _read_more(self) -> bool:
        # Doubling keeps the cost of starting a long value again in proportion to its length.
        more = self._text.file.read(max(2**16, len(self._held) - self._at))
        if more:
            self._held, self._at = self._held[self._at :] + more, 0
        return bool(more)


def _cause(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return _TOO_DEEP
    if isinstance(error, json.JSONDecodeError):
        return f"it is not valid JSON ({error.msg.removesuffix(' at').removesuffix(' starting').lower()})"
    return "it holds a number with thousands of digits"


def _too_deep(value: Any, source: str) -> bool:
    if source.count("[") + source.count("{") <= MAX_NESTING:
        return False
    level = [value]
    for _ in range(MAX_NESTING + 1):
        level = [
            item.values() if isinstance(item, dict) else item
            for item in level
            if isinstance(item, dict | list)
        ]
        if not level:
            return False
        level = [child for container in level for child in container]
    return True
