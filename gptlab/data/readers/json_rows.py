"""JSON Lines, and JSON files of any size: a list of rows, alone or inside an object."""

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from decimal import Decimal
from itertools import chain
from typing import Any

import ijson

from gptlab.data import readers
from gptlab.data.readers import FENCE, MAX_NESTING, MEND, SURROGATE, Number, Row, Tally, numbered, split_named
from gptlab.data.readers.decoding import UNDECODABLE, Decoded
from gptlab.data.readers.fields import fold, names_speakers, note_unused
from gptlab.errors import UserError

# A list inside an object is streamed, not loaded, once it is longer than this.
WHOLE_CHARACTERS = 2**23

# Not strict, since a bare tab inside a string can mean only one thing.
_DECODER = json.JSONDecoder(strict=False, parse_float=Number)
_SPACE = re.compile(rf"[\s\ufeff\x00\x1a]*(?:{FENCE.pattern}\s*)?")
_TOO_DEEP = f"it is nested more than {MAX_NESTING} levels deep"
_CUT_SHORT = "the file is cut short"

# A string with no control character in it, and no half of a surrogate pair.
_PLAIN, _ESCAPE = r'[^"\\\0-\x1f]*+', r"\\(?:u[dD][89abAB]\w\w\\u[dD][c-fC-F]|(?!u[dD][89a-fA-F]).)"
_STRICT = rf'"{_PLAIN}(?:{_ESCAPE}{_PLAIN})*+"|[ :\[\]{{}}a-zE+.-]+|,(?!\s*[\]}}])|[0-9]{{1,4300}}+(?!\d)'
_STRING = r'"[^"\\]*+(?:\\.[^"\\]*+)*+"'
# Strict JSON up to a line's end, or else one token of what people and Python's `json` write besides.
_PIECE = re.compile(
    rf'(?P<strict>(?:{_STRICT}){{1,256}}+\n?|\n)|{_STRING}|NaN|Infinity|\d+|{FENCE.pattern}|[^"]', re.DOTALL
)
_IGNORED = re.compile(rf"[,\s\ufeff\0\x1a]|{FENCE.pattern}")
_EXPONENT = re.compile(r"-?\d{1,40}(?:\.\d{1,40})?[eE][+-]?\d{1,6}")
_NUMBERS = {"NaN": "0E+999999", "Infinity": "1E+999999"}

# Of the members of an object that wraps a list of rows.
_OF_EVERY_ROW = re.compile(r"system(_?(prompt|message|instruction))?|context|tools")
_ABOUT_THE_FILE = re.compile("description|licen[cs]e|copyright|citation|readme|info|about|note|comment")
_LONG_TEXT = 200  # characters

IsRow = Callable[[dict[str, Any]], bool]


def parses(text: str) -> bool:
    """Whether the text is one JSON value."""
    try:
        _DECODER.decode(text)
    except (ValueError, RecursionError):
        return False
    return True


def loads(text: str) -> Any:
    return _DECODER.decode(text)


def read_json_lines(text: Decoded, tally: Tally) -> Iterator[Row]:
    """A row for each line. A broken line spoils no other."""
    for number, line in text.lines(tally):
        place = f"line {number}"
        if _SPACE.fullmatch(line):
            continue
        if UNDECODABLE in line:
            tally.bad_row(text.name, place, text.undecodable, text.remedy)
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


def read_json(text: Decoded, is_row: IsRow, tally: Tally) -> Iterator[Row]:
    """`is_row` tells an object that is one row from one that wraps the rows."""
    parser = _Parser(text, tally)
    try:
        yield from _values(parser, is_row, tally)
    except _Broken as broken:
        # Past a syntax error there is no telling where the next row starts.
        place, (cause, remedy) = parser.place(), broken.args
        if not tally.skip_bad_rows:
            raise UserError(f"{text.name}, {place}: {cause}. {remedy}.") from None
        tally.bad_row(text.name, place, cause)
        notice = f"{text.name} was read only up to {place}, where {cause}."
        tally.notices.setdefault("broken JSON", notice)


def _values(parser: "_Parser", is_row: IsRow, tally: Tally) -> Iterator[Row]:
    """A file's only list is its rows. Where there are several, a list of turns or texts is one row."""
    held: list[Row] = []  # the items of the last list, until it is known which it is
    place, count = "", 0

    def released() -> list[Row]:
        return [Row(place, [row.value for row in held])] if held and count > 1 else held

    try:
        for count, (event, value) in enumerate(parser.events, 1):  # noqa: B007
            yield from released()
            held, place, start = [], parser.place(), parser.offset
            if event == "start_array":
                for row in parser.elements():
                    held.append(row)
                    too_long = parser.offset - start > WHOLE_CHARACTERS
                    if too_long or (len(held) == 1 and not _may_be_turn(row.value, is_row)):
                        rows, held = chain(held, parser.elements(len(held))), []
                        yield from rows
                        break
            elif event == "start_map":
                yield from _walk_object(parser, is_row, tally)
            else:
                yield Row(place, parser.build(event, value))
            parser.record_start = parser.offset
    except _Broken:
        yield from released() if count == 1 else ()
        raise
    yield from released()


def _may_be_turn(value: Any, is_row: IsRow) -> bool:
    if not isinstance(value, dict):
        return isinstance(value, str)
    has_speaker = not {"role", "from", "speaker", "parts"}.isdisjoint(map(fold, value))
    return has_speaker or names_speakers(value) or is_row({"": [value]})


def _unwrap(row: Row, is_row: IsRow, tally: Tally) -> Iterable[Row]:
    members = row.value
    lists = {key: value for key, value in members.items() if isinstance(value, list) and value}
    if is_row(members):
        return [row]
    if splits := {
        key: value for key, value in members.items() if split_named(key) and isinstance(value, list | dict)
    }:
        # {"train": [...], "test": [...]}, where each may have any of the forms below
        found = [
            inner._replace(place=f"{key}, {inner.place}", split=split_named(key))
            for key, value in splits.items()
            for inner in (
                numbered(value) if isinstance(value, list) else _unwrap(Row("row 1", value), is_row, tally)
            )
        ]
        others = {key: value for key, value in members.items() if key not in splits}
        return [*found, *_rows_in(others, is_row, tally)]
    if tables := [key for key, value in lists.items() if isinstance(value[0], dict)]:  # {"data": [...]}
        tables = [key for key in tables if fold(key) != "tools"] or tables
        return _rows_in(members, is_row, tally, max(tables, key=lambda key: len(lists[key])))
    if len({len(column) for column in lists.values()}) == 1:  # {"text": [...], "id": [...]}
        note_unused(members, set(map(fold, lists)), tally)
        return numbered(dict(zip(lists, cells, strict=True)) for cells in zip(*lists.values(), strict=True))
    if not (members and all(isinstance(value, dict) for value in members.values())):
        return [row]
    rows = list(members.values())  # rows by their ids
    if not is_row(rows[0]) and is_row(dict.fromkeys(members, "")):  # pandas' columns by row labels
        rows = [{key: column.get(label) for key, column in members.items()} for label in rows[0]]
    return numbered(rows)


def _walk_object(parser: "_Parser", is_row: IsRow, tally: Tally) -> Iterator[Row]:
    """An object is either a row, however long, or a wrapper round lists of rows."""
    members: dict[str, Any] = {}
    place, streamed = parser.place(), False
    for _, key in parser.until("end_map"):
        event, value = next(parser.events)
        if event != "start_array":
            members[key] = parser.build(event, value, 2)
            continue
        start, rows, held = parser.offset, parser.elements(in_record=True), []
        for row in rows:
            held.append(row)
            if parser.offset - start > WHOLE_CHARACTERS and not is_row({key: [held[0].value]}):
                yield from _rows_in(members, is_row, tally)
                for item in chain(held, parser.elements(len(held))):
                    yield item._replace(split=split_named(key))
                members, streamed = {}, True
                break
        else:
            members[key] = [row.value for row in held]
    yield from _rows_in(members, is_row, tally) if streamed else _unwrap(Row(place, members), is_row, tally)


def _rows_in(members: dict[str, Any], is_row: IsRow, tally: Tally, fallback: str | None = None) -> list[Row]:
    """Those of each list of rows in a wrapper, or failing that of the lists like `fallback`."""
    lists = {key: value for key, value in members.items() if isinstance(value, list) and value}
    keys = [
        k for k, items in lists.items() if split_named(k) or (isinstance(items[0], dict) and is_row(items[0]))
    ]
    if not keys and fallback is not None:
        fields = lists[fallback][0].keys()
        keys = [key for key, rows in lists.items() if isinstance(rows[0], dict) and rows[0].keys() == fields]
    shared = {key: value for key, value in members.items() if _is_of_every_row(fold(key), value)}
    keys = [key for key in keys if key not in shared] or keys
    shared = {key: value for key, value in shared.items() if keys and key not in keys}
    note_unused(members, set(map(fold, [*keys, *shared])), tally)
    return [
        row._replace(value=shared | row.value) if isinstance(row.value, dict) else row
        for key in keys
        for row in numbered(lists[key], split_named(key))
    ]


def _is_of_every_row(name: str, value: Any) -> bool:
    long = isinstance(value, str) and len(value) > _LONG_TEXT and not _ABOUT_THE_FILE.search(name)
    return long or bool(_OF_EVERY_ROW.fullmatch(name))


class _Broken(Exception):
    """Its arguments are the cause and the remedy."""


class _Parser:
    """ijson's events. It is fed a line at a time, since it cannot say where in the file it is."""

    def __init__(self, text: Decoded, tally: Tally) -> None:
        self._text, self._tally, self._line = text, tally, 1
        self.offset = self.record_start = 0  # in characters
        self._before = self._piece = ""
        self._exponents: dict[Any, str] | None = None  # the numbers in those two pieces that have one
        self.events = self._events()

    def place(self) -> str:
        return f"line {self._line}"

    def until(self, end: str) -> Iterator[tuple[str, Any]]:
        return iter(self.events.__next__, (end, None))

    def elements(self, taken: int = 0, *, in_record: bool = False) -> Iterator[Row]:
        """The rest of the open list. Unless it is part of a record, each element is one."""
        for number, (event, value) in enumerate(self.until("end_array"), taken + 1):
            self.record_start = self.record_start if in_record else self.offset
            yield Row(f"{self.place()} (row {number})", self.build(event, value))

    def build(self, event: str, value: Any, depth: int = 1) -> Any:
        """The whole value that starts with this event."""
        if isinstance(value, Decimal):
            return math.nan if str(value) == _NUMBERS["NaN"] else self._number(value)
        if not event.startswith("start"):
            return value
        if depth > MAX_NESTING:
            raise _Broken(_TOO_DEEP, MEND)
        if event == "start_array":
            return [self.build(kind, item, depth + 1) for kind, item in self.until("end_array")]
        return {key: self.build(*next(self.events), depth + 1) for _, key in self.until("end_map")}

    def _number(self, value: Decimal) -> Number:
        """A Decimal keeps the digits, but not whether they were written with an exponent."""
        if self._exponents is None:
            written = _EXPONENT.findall(self._before[-100:] + self._piece)
            self._exponents = {Decimal(spelling).as_tuple(): spelling for spelling in written}
        plain = format(value, "f") if abs(value.adjusted()) < 5000 else str(value)
        return Number(self._exponents.get(value.as_tuple(), plain))

    def _events(self) -> Iterator[tuple[str, Any]]:
        events = ijson.sendable_list()
        parser = ijson.basic_parse_coro(events, multiple_values=True)
        parser.send(b"0 ")  # or a file with no value in it would count as cut short
        events.clear()
        for piece, strict in self._pieces():
            self._before, self._piece, self._exponents = self._piece, piece, None
            try:
                parser.send((piece if strict else self._mended(piece)).encode(errors="surrogateescape"))
            except (ijson.JSONError, ValueError, ArithmeticError) as error:
                yield from events
                if UNDECODABLE in piece:
                    raise _Broken(self._text.undecodable, self._text.remedy) from None
                raise _Broken(_cause(error), MEND) from None
            yield from events
            events.clear()
            self._line += piece.count("\n")
        try:
            parser.close()
        except ijson.JSONError:
            raise _Broken(_CUT_SHORT, MEND) from None
        yield from events

    def _pieces(self) -> Iterator[tuple[str, bool]]:
        held, at = "", 0
        while True:
            found = _PIECE.match(held, at)
            end, open_string = (found.end(), 0) if found else (at, len(held) - at)
            if self.offset - self.record_start + open_string > readers.MAX_RECORD_CHARACTERS:
                raise _Broken(readers.too_long(), "Split it, or save it as JSON Lines")
            # Doubling keeps the cost of starting a long string again in proportion to its length.
            if (end == at or end > len(held) - 1024) and (more := self._text.file.read(2**16 + open_string)):
                held, at = held[at:] + more, 0
            elif found:
                self.offset += end - at
                yield found[0], found.lastgroup == "strict"
                at = end
            elif open_string:
                raise _Broken(_CUT_SHORT, MEND)
            else:
                return

    def _mended(self, token: str) -> str:
        if token.isdigit() and len(token) > 4300:  # more than Python converts, which ijson does not check
            raise ValueError(token)
        if token.startswith('"') and UNDECODABLE not in token:
            with suppress(ValueError):  # which ijson will then report
                text, halves = SURROGATE.subn("\ufffd", _DECODER.decode(token))
                if halves:
                    self._tally.half_character(self._text.name, self.place())
                return json.dumps(text, ensure_ascii=False)
        return " " if _IGNORED.fullmatch(token) else _NUMBERS.get(token, token)


def _cause(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return _TOO_DEEP
    if isinstance(error, json.JSONDecodeError):
        return f"it is not valid JSON ({error.msg.removesuffix(' at').removesuffix(' starting').lower()})"
    if isinstance(error, ijson.JSONError):
        return f"it is not valid JSON ({str(error).splitlines()[0].rpartition('error: ')[2].rstrip('.')})"
    return "it holds a number with thousands of digits"


def _too_deep(value: Any, source: str) -> bool:
    if isinstance(value, str) or source.count("[") + source.count("{") <= MAX_NESTING:
        return False
    level = [value]
    for _ in range(MAX_NESTING):
        containers = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for items in containers for child in items if isinstance(child, dict | list)]
    return bool(level)
