"""A sheet's cells as its program shows them: merged values fill their range, and hidden ones are gone."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from gptlab.data.readers import ERROR_CELLS, HIDDEN_CELLS, HIDDEN_COLUMNS, HIDDEN_ROWS, Shown, Tally
from gptlab.data.readers.table_layout import TableRow
from gptlab.errors import UserError

MAX_ROWS, MAX_COLUMNS = 2**20, 2**14  # those of a sheet in Excel and Calc
MAX_CELLS = 20_000_000


class Merge(NamedTuple):
    rows: range
    columns: range


@dataclass
class Sheet:
    """Rows and columns count from 1. A cell is given as its row and its column."""

    name: str  # for messages: the file's and the sheet's
    texts: dict[int, dict[int, str]] = field(default_factory=dict)  # of filled cells, by row and column
    merges: list[Merge] = field(default_factory=list)
    hidden_rows: set[int] = field(default_factory=set)
    hidden_columns: set[int] = field(default_factory=set)
    errors: list[tuple[int, int]] = field(default_factory=list)  # cells with #N/A and the like
    masked: list[tuple[int, int]] = field(default_factory=list)  # cells whose format hides their value
    uncalculated: list[tuple[int, int]] = field(default_factory=list)  # cells with a formula and no value

    def put(self, row: int, column: int, text: str) -> None:
        if text.strip():
            self.texts.setdefault(row, {})[column] = text

    def shown_rows(self, tally: Tally) -> Iterator[TableRow]:
        """Each visible row that has text, up to its last filled cell."""
        if cells := self._visible(self.uncalculated):
            raise UserError(
                f"{self.name} has formulas that were never calculated, as in {cells[0]}. Open it in Excel or "
                "LibreOffice, recalculate it (Ctrl+Shift+F9 in LibreOffice), and save it."
            )
        for kind, places in ((ERROR_CELLS, self.errors), (HIDDEN_CELLS, self.masked)):
            if cells := self._visible(places):
                tally.skip(kind, f"{self.name}, {cells[0]}", len(cells))
        # These are listed before merges are filled: a row or a column with nothing but copies is left out.
        rows = sorted(self.texts)
        columns = sorted({column for texts in self.texts.values() for column in texts})
        self._fill_merges(rows, columns)
        if hidden := [row for row in rows if row in self.hidden_rows]:
            tally.skip(HIDDEN_ROWS, f"{self.name}, row {hidden[0]}", len(hidden))
        if hidden := [column for column in columns if column in self.hidden_columns]:
            tally.skip(HIDDEN_COLUMNS, f"{self.name}, column {_letters(hidden[0])}", len(hidden))
        spanned = {column for merge in self.merges for column in merge.columns[1:]}.difference(columns)
        left_out = self.hidden_columns | spanned
        shown = [column for column in range(1, max(columns, default=0) + 1) if column not in left_out]
        for row in rows:
            texts = self.texts.pop(row)
            if row not in self.hidden_rows and (filled := texts.keys() - left_out):
                up_to_last_filled = shown[: bisect_right(shown, max(filled))]
                yield TableRow(row, [texts.get(column, "") for column in up_to_last_filled])

    def _visible(self, cells: list[tuple[int, int]]) -> list[str]:
        """The names of the cells that are not hidden, as in "cell B3"."""
        return [
            f"cell {_letters(column)}{row}"
            for row, column in cells
            if row not in self.hidden_rows and column not in self.hidden_columns
        ]

    def _fill_merges(self, rows: list[int], columns: list[int]) -> None:
        continued = {row for merge in self.merges for row in _within(rows, merge.rows[1:])}
        for merge in self.merges:
            first_row = self.texts.get(merge.rows[0], {})
            text = first_row.get(merge.columns[0], "")
            # Alone in its row, it is a title or a section's heading, and no value of each column.
            is_heading = len(first_row) == 1 and merge.rows[0] not in continued
            for row in _within(rows, merge.rows):
                for column in _within(columns, merge.columns[:1] if is_heading else merge.columns):
                    if text:
                        self.texts[row][column] = text
                    else:  # Calc keeps what a merge has covered
                        self.texts[row].pop(column, None)


def typed_cell(value: object, text: str) -> str:
    """A cell's text with its value attached. A number that is shown as 00123 is an id, and stays text."""
    if isinstance(value, int | float) and re.match(r"0\d", text):
        return text
    return Shown.of(value, text)


def _within(numbers: list[int], span: range) -> list[int]:
    """The sorted `numbers` that lie in the span. A merge may span a million empty rows."""
    return numbers[bisect_left(numbers, span.start) : bisect_left(numbers, span.stop)]


def _letters(column: int) -> str:
    """A column's name: 1 is A, and 27 is AA."""
    before, last = divmod(column - 1, 26)
    return (_letters(before) if before else "") + chr(ord("A") + last)
