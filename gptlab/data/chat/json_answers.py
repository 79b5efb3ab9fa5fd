"""Several answer columns, learned as one JSON object.

A table gives the same answers in every format. CSV has no types, so a cell counts by its text: 00123, 1.50
and 7 are all strings, spelled as they were typed. The exceptions are empty cells, true and false, and cells
that hold a list or an object.
"""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from gptlab.data.chat.records import Record, as_json, parsed, text_in
from gptlab.data.readers.fields import MISSING, is_blank, lookup

_CONSTANTS = {
    **dict.fromkeys(("", "null", "NULL")),
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
}
_WHOLE_NUMBER_AS_FLOAT = re.compile(r"-?(0|[1-9]\d*)\.0")


class JsonAnswers:
    """Makes the answer of each row of one table."""

    def __init__(self, fields: Sequence[str], sample: Sequence[dict[str, Any]]) -> None:
        self._fields = fields
        self.rows = 0
        self.never_seen = list(fields)  # the fields that no row has had so far
        # pandas saves a column of whole numbers that has gaps as floats: 48213 becomes 48213.0.
        self.whole_number_fields = [
            field for field in fields if _are_whole_floats(lookup(row, field) for row in sample)
        ]

    def of_row(self, row: Record) -> str:
        """The object as text, or "" if all its cells are empty, as in a row that nobody has labelled."""
        cells = {field: row.get(field) for field in self._fields}
        self.rows += 1
        self.never_seen = [field for field in self.never_seen if cells[field] is MISSING]
        if all(is_blank(cell) and cell != [] for cell in cells.values()):
            return ""
        answer = {field: self._value(field, cell) for field, cell in cells.items()}
        return text_in(as_json(answer), "finetune.answer_field")

    def _value(self, field: str, cell: Any) -> Any:
        if isinstance(nested := parsed(cell), list | dict):
            return nested
        text = "" if cell is MISSING else text_in(cell, field).strip()
        if field in self.whole_number_fields and _WHOLE_NUMBER_AS_FLOAT.fullmatch(text):
            return text.removesuffix(".0")
        return _CONSTANTS.get(text, text)


def _are_whole_floats(cells: Iterable[Any]) -> bool:
    texts = [cell.strip() if isinstance(cell, str) else as_json(cell) for cell in cells if not is_blank(cell)]
    return bool(texts) and all(map(_WHOLE_NUMBER_AS_FLOAT.fullmatch, texts))
