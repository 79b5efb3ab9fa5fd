"""Parse a JSON file that is too large to load, with ijson. Unlike `json`, ijson takes only strict JSON."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal
from typing import Any

import ijson

from gptlab.data import readers
from gptlab.data.readers import MAX_NESTING, Number, Row
from gptlab.data.readers.decoding import UNDECODABLE, Decoded
from gptlab.data.readers.json_text import CUT_SHORT, HUGE_NUMBER, TOO_DEEP, BrokenJson

_BLOCK_CHARACTERS = 2**16
_TOO_LARGE = 10**sys.int_info.default_max_str_digits
_STRICT_REMEDY = (
    "A JSON file this large must be strict, with no NaN, trailing comma or bare tab. Correct it, or save it "
    "as JSON Lines"
)

Event = tuple[str, Any]  # as ijson gives them, such as ("start_map", None) or ("string", "a")


class JsonStream:
    """`start` is the text that has been read from the file already."""

    def __init__(self, start: str, file: Decoded) -> None:
        self._file = file
        self._rows = 0
        self.offset = 0  # the characters that ijson has been given, which is up to a block ahead
        self._record_offset = 0
        self.events = self._events(self._blocks(start))

    def place(self) -> str:
        """Where the reading stands. ijson does not count lines."""
        return f"after row {self._rows}"

    def start_record(self) -> None:
        """The limit on a record's length counts from here."""
        self._record_offset = self.offset

    def until(self, end: str) -> Iterator[Event]:
        return iter(self.events.__next__, (end, None))

    def items(self, *, first_number: int = 1, are_records: bool = True) -> Iterator[Row]:
        """The rest of the open list. Unless they `are_records`, its items count as part of one record."""
        for number, (event, value) in enumerate(self.until("end_array"), first_number):
            if are_records:
                self.start_record()
            item = self.build(event, value)
            self._rows = number
            yield Row(f"row {number}", item)

    def build(self, event: str, value: Any, depth: int = 1) -> Any:
        """The whole value that starts with this event."""
        if isinstance(value, Decimal):  # a Decimal keeps the digits as they were written
            return Number(format(value, "f") if abs(value.adjusted()) < 20 else str(value))
        if isinstance(value, int) and abs(value) >= _TOO_LARGE:
            raise BrokenJson(self.place(), HUGE_NUMBER)
        if event not in ("start_array", "start_map"):
            return value
        if depth > MAX_NESTING:
            raise BrokenJson(self.place(), TOO_DEEP)
        if event == "start_array":
            return [self.build(kind, item, depth + 1) for kind, item in self.until("end_array")]
        return {key: self.build(*next(self.events), depth + 1) for _, key in self.until("end_map")}

    def _blocks(self, start: str) -> Iterator[str]:
        for offset in range(0, len(start), _BLOCK_CHARACTERS):
            yield start[offset : offset + _BLOCK_CHARACTERS]
        del start
        while block := self._file.file.read(_BLOCK_CHARACTERS):
            yield block

    def _events(self, blocks: Iterator[str]) -> Iterator[Event]:
        events = ijson.sendable_list()
        parser = ijson.basic_parse_coro(events, multiple_values=True)
        for block in blocks:
            if self.offset - self._record_offset > readers.MAX_RECORD_CHARACTERS:
                raise BrokenJson(self.place(), readers.too_long(), "Split it, or save it as JSON Lines")
            text, undecodable, _ = block.partition(UNDECODABLE)
            self.offset += len(text)
            try:
                if text:  # ijson takes an empty block for the end of the file
                    with _unlimited_digits():
                        parser.send(text.encode(errors="replace"))
            except (ijson.JSONError, ValueError, ArithmeticError) as error:
                yield from events
                raise self._fault(error) from None
            yield from events
            events.clear()
            if undecodable:
                raise BrokenJson(self.place(), self._file.undecodable, self._file.remedy)
        try:
            with _unlimited_digits():
                parser.close()
        except ijson.JSONError:
            raise BrokenJson(self.place(), CUT_SHORT) from None
        yield from events

    def _fault(self, error: Exception) -> BrokenJson:
        if isinstance(error, UnicodeError):
            return BrokenJson(self.place(), "it holds half a character", _STRICT_REMEDY)
        if not isinstance(error, ijson.JSONError):
            return BrokenJson(self.place(), HUGE_NUMBER)
        detail = str(error).splitlines()[0].rpartition("error: ")[2].rstrip(".")
        return BrokenJson(self.place(), f"it is not valid JSON ({detail})", _STRICT_REMEDY)


@contextmanager
def _unlimited_digits() -> Iterator[None]:
    """ijson's C parser crashes the process if Python refuses to convert a number for its many digits."""
    limit = sys.get_int_max_str_digits()
    sys.set_int_max_str_digits(0)
    try:
        yield
    finally:
        sys.set_int_max_str_digits(limit)
