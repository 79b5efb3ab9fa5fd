"""The rows of a table: of CSV with any usual separator, and of a sheet's cells."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, islice, repeat
from statistics import median
from typing import NamedTuple

from gptlab.data import readers
from gptlab.data.readers import FENCE, MEND, NoTextField, Row, Tally
from gptlab.data.readers.decoding import UNDECODABLE, Decoded, Line
from gptlab.data.readers.table_layout import (
    SAMPLE_ROWS,
    IsWanted,
    TableLayout,
    TableRow,
    count_filled,
    looks_like_a_row,
    sheet_layout,
    without_group_names,
)

_THOUSANDS = re.compile(r"\d,\d{3}(?!\d)")
_TOTAL = re.compile(r"(grand )?(totals?|sum|summe|gesamt):?( [-\d.,%$€£ ]+)?", re.IGNORECASE)
_QUOTE_IT = "Put the cell in quotation marks"


class _Fault(NamedTuple):
    cause: str
    remedy: str = MEND


def read_cells(name: str, rows: Iterator[TableRow], is_wanted: IsWanted, tally: Tally) -> Iterator[Row]:
    """The rows below a sheet's header. Each of `rows` ends with its last filled cell, and none is empty."""
    sample = without_group_names(list(islice(rows, SAMPLE_ROWS)), is_wanted)
    width = max((len(row.cells) for row in sample), default=0)

    def padded(row: TableRow) -> TableRow:
        return TableRow(row.number, row.cells + [""] * (width - len(row.cells)))

    layout = sheet_layout(list(map(padded, sample)), is_wanted)
    if sample and sample[-1].number < layout.first_line:
        raise NoTextField(f"{name} has a header and no rows. Put the names of its columns above its rows.")
    _note_title(name, layout, "row", tally)
    for number, cells in map(padded, chain(sample, rows)):
        if number >= layout.first_line and cells != layout.header:
            unnamed = map(str, range(len(layout.names) + 1, len(cells) + 1))
            yield Row(
                f"row {number}", dict(zip([*layout.names, *unnamed], chain(cells, repeat("")), strict=False))
            )


def without_total(name: str, rows: Iterator[Row], tally: Tally) -> Iterator[Row]:
    """Leave out a last row that sums up the others."""
    last = next(rows, None)
    if last is None:
        return
    for row in rows:
        yield last
        last = row
    if _is_total(last.value.values()):
        tally.notices.setdefault("total", f"The last row of {name} is a total, and is not read.")
    else:
        yield last


def _is_total(cells: Iterable[str]) -> bool:
    distinct = dict.fromkeys(filter(None, map(str.strip, cells)))  # its label may be merged across columns
    return bool(_TOTAL.fullmatch(" ".join(distinct)))


def _note_title(name: str, layout: TableLayout, unit: str, tally: Tally) -> None:
    if layout.has_title:
        notice = f"The rows of {name} begin at {unit} {layout.first_line}. The title above them is not read."
        tally.notices.setdefault("title", notice)


def read_table(text: Decoded, layout: TableLayout, tally: Tally) -> Iterator[Row]:
    """A CSV file's rows. After a broken row, reading starts again at the line that follows its first."""
    csv.field_size_limit(readers.MAX_RECORD_CHARACTERS)
    lines = (line for line in text.lines(tally) if line.number >= layout.first_line)
    row_lines: list[Line] = []  # the lines of the row that is being read
    put_back: deque[Line] = deque()  # the lines that an open quotation mark swallowed

    def feed() -> Iterator[str]:
        while line := put_back.popleft() if put_back else next(lines, None):
            row_lines.append(line)
            yield line.text

    later_names = (layout.header or [])[1:]
    is_spaced = bool(later_names) and all(name.startswith(" ") for name in later_names)  # as in "id, text"
    new_reader = partial(csv.reader, delimiter=layout.separator, strict=True, skipinitialspace=is_spaced)
    reader = new_reader(feed())
    _note_title(text.name, layout, "line", tally)
    while True:
        row_lines.clear()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            cause = readers.too_long() if "limit" in str(error) else "its quotation marks do not pair up"
            fault: _Fault | None = _Fault(cause)
        else:
            fault = _shifted_cells(cells, row_lines, layout, is_spaced=is_spaced)
        first = row_lines[0]
        place = f"line {first.number}"
        if fault:
            put_back.extendleft(reversed(row_lines[1:]))
            reader = new_reader(feed())  # the old one may have met the file's end
            cells = first.text.rstrip("\n").split(layout.separator)
            # Tab-separated files are often written with no quoting at all.
            if layout.separator != "\t" or len(cells) != len(layout.names):
                tally.bad_row(text.name, place, fault.cause, fault.remedy)
                continue
        if any(UNDECODABLE in cell for cell in cells):
            tally.bad_row(text.name, place, text.undecodable, text.remedy)
        elif count_filled(cells) and cells != layout.header and not FENCE.fullmatch(first.text.strip()):
            yield Row(place, dict(zip(layout.names, cells, strict=False)))


def _shifted_cells(
    cells: list[str], lines: list[Line], layout: TableLayout, *, is_spaced: bool
) -> _Fault | None:
    """What is wrong with a row that is valid CSV, if a stray mark has moved its text to other columns."""
    width = len(layout.names)
    if count_filled(cells[width:]):
        return _Fault(f"it has {len(cells)} cells where the table has {width} columns", _QUOTE_IT)
    if len(lines) > 1 and _are_rows([line.text for line in lines[1:]], layout):
        return _Fault(
            f"a stray quotation mark joins it with the rows down to line {lines[-1].number}",
            'Put that cell in quotation marks, and write the mark inside it twice ("")',
        )
    if not is_spaced and _is_cut_at_a_comma(cells, lines[0].text, layout):
        return _Fault("a comma cuts one of its cells in two", _QUOTE_IT)
    return None


def _are_rows(lines: list[str], layout: TableLayout) -> bool:
    """Whether the lines that quotation marks join to a row's first are each like a whole row of the table.

    Two stray marks make valid CSV, so only that likeness tells them from a cell of several lines.
    """
    if layout.has_multiline_cells or median(map(len, lines)) < layout.row_characters / 2:
        return False
    return len(layout.names) > 1 and all(
        looks_like_a_row(line, layout.separator, layout.header) for line in lines
    )


def _is_cut_at_a_comma(cells: list[str], line: str, layout: TableLayout) -> bool:
    """A spare column can take the rest of a sentence: one with no name, or one that other rows omit."""
    last = len(cells) - 1
    while last > 0 and not cells[last].strip():
        last -= 1
    if layout.separator != "," or not layout.header or last < 2 or cells[1].startswith(" "):
        return False
    before, after = cells[last - 1], cells[last]
    if f"{before},{after}" not in line:  # one of the two is quoted
        return False
    is_unnamed = not layout.header[last].strip()
    if is_unnamed and _THOUSANDS.match(f"{before[-1:]},{after}"):
        return True
    return after.startswith(" ") and (is_unnamed or layout.is_ragged)
