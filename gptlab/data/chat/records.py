"""A row's fields, found in any letter case, and their values as text."""

import ast
import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

from gptlab.data.readers import SURROGATE, Number, Tally, composed
from gptlab.data.readers.fields import MISSING, fold, is_blank, is_null, lookup, note_unused
from gptlab.data.readers.json_text import loads

_FLAGS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


class Record:
    """A row, or an object in one, that remembers which of its fields were read. Names are folded."""

    __slots__ = ("_fields", "_read", "_value")

    def __init__(self, value: dict[str, Any], dropped: Collection[str] = ()) -> None:
        self._value = value
        self._read: set[str] = set()
        self._fields: dict[str, Any] = {fold(str(key)): cell for key, cell in value.items()}
        for name in dropped:
            self._fields.pop(name, None)

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def find(self, *names: str) -> str | None:
        """The first of these folded names that has a value."""
        for name in filter(self._fields.__contains__, names):
            if not is_blank(self._fields[name]):
                return name
        return None

    def take(self, *names: str) -> Any:
        """The value of the first of these fields that has one, or None. That field counts as read."""
        if (name := self.find(*names)) is None:
            return None
        self._read.add(name)
        return self._fields[name]

    def get(self, path: str) -> Any:
        """Read a field by a name as a user gives it, or by a dotted path. MISSING if there is none."""
        name = fold(path)
        self._read.add(name)
        if name in self._fields:
            return self._fields[name]
        return lookup(self._fields, path) if "." in path else MISSING

    def peek(self, name: str) -> Any:
        """The field's value, or None. The field does not count as read."""
        return self._fields.get(name)

    def has(self, name: str) -> bool:
        return name in self._fields

    def was_read(self, name: str) -> bool:
        return name in self._read

    def unread(self) -> list[tuple[str, Any]]:
        """The name and value of each filled field that was neither read, even in part, nor dropped."""
        if self._read.issuperset(self._fields):
            return []
        read = self._read | {path.partition(".")[0] for path in self._read}
        return [(name, cell) for name, cell in self._fields.items() if not (name in read or is_blank(cell))]

    def note_unused(self, tally: Tally, prefix: str = "") -> None:
        if len(self._fields) != len(self._value) or not self._read.issuperset(self._fields):
            note_unused(self._value, self._read, tally, prefix)


def parsed(value: Any) -> Any:
    """The list or object that a cell spells out, as JSON or as pandas saves it. Others stay as they are."""
    if isinstance(value, str) and value[:20].lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return loads(value)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            # numpy puts no commas between an array's lines. A string's own line ends are escaped.
            source = re.sub(r"(?<=[}\])'\"])\n(?=\s*[\[{'\"a])", ",", value.strip())
            return ast.literal_eval(_Arrays().visit(ast.parse(source, mode="eval")))
    return value


class _Arrays(ast.NodeTransformer):
    """Turns numpy's `array([...], dtype=object)` into its list."""

    def visit_Call(self, node: ast.Call) -> Any:
        is_array = isinstance(node.func, ast.Name) and node.func.id == "array"
        return self.visit(node.args[0]) if is_array and node.args else node


def text_in(value: Any, field: str) -> str:
    """The field's value as normalised text. Raises ValueError with the reason if it is no text."""
    if isinstance(value, str):
        return composed(value if value.isascii() else SURROGATE.sub("\ufffd", value))
    if value is MISSING:
        raise ValueError(f"it has no field {field}")
    if is_null(value):
        return ""
    if isinstance(value, bool | int | float):  # as the answer to a sum may be
        return as_json(value)
    if isinstance(value, bytes):
        raise ValueError(f"its field {field} is bytes, not text")
    kind = "an object" if isinstance(value, dict) else "a list"
    raise ValueError(f"its field {field} is {kind}, not text")


def as_json(value: Any) -> str:
    """The value as JSON, with each number spelled as it was in its file."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{as_json(str(key))}: {as_json(cell)}" for key, cell in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(as_json, value)) + "]"
    return value.spelling if isinstance(value, Number) else json.dumps(value, ensure_ascii=False, default=str)


def as_flag(value: Any) -> bool | None:
    """True or false however a file spells them, or None for anything else."""
    if not isinstance(value, str | int | float):
        return None
    return _FLAGS.get(as_word(value))


def as_word(value: Any) -> str:
    """A short value in the form that is compared: `Thumbs Up` is `thumbs_up`, and 1.0 is `1`."""
    return fold(str(value)).removesuffix(".0")


def as_number(value: Any) -> float | None:
    """The number in a value such as 3, `true`, `0,5`, `80%` or `4/5`. None if there is none."""
    if (flag := as_flag(value)) is not None:
        return float(flag)
    if not isinstance(value, str | int | float):
        return None
    found = re.fullmatch(r"\s*([-+]?\d*[.,]?\d+(?:e[-+]?\d+)?)\s*(?:%|/\s*\d+|stars?)?\s*", str(value)[:50])
    return float(found[1].replace(",", ".")) if found else None
