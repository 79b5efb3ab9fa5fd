"""Find a table's separator and its header, which may have a title above it, from the first rows."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, pairwise
from statistics import median
from typing import NamedTuple

SAMPLE_ROWS = 200
_ONE_COLUMN = "\x1f"  # a separator that is never met, since a lone column's commas are often left unquoted
_SEPARATORS = (",", "\t", ";", "|")
_MOST_TITLE_ROWS = 20
_NOT_A_TITLE = re.compile(r"sep=|```")  # Excel's hint at the separator, and a Markdown code fence

IsWanted = Callable[[str], bool]  # whether a name is one that the caller looks for, which marks the header


class TableRow(NamedTuple):
    number: int  # in a sheet, the row's; in a text, that of the row's last line
    cells: list[str]


@dataclass(frozen=True, kw_only=True)
class TableLayout:
    separator: str
    names: tuple[str, ...]  # a column with no name has its number
    header: list[str] | None = None  # as it stands in the file; files that were joined repeat it
    first_line: int = 1  # where the rows begin
    has_wanted_name: bool = False
    has_title: bool = False  # whether there is text above the header
    # The following describe the first rows.
    regularity: float = 0  # the share of them that have a cell for each column
    row_characters: float = 0  # the median length of those that take one line
    has_multiline_cells: bool = False  # whether one has a cell that plainly runs over several lines
    is_ragged: bool = False  # whether one leaves out its last cell


def find_layout(head: str, is_wanted: IsWanted) -> TableLayout:
    """The layout of a text. `csv.Sniffer` is misled by prose, so each separator is tried in turn."""
    layouts = [layout for separator in _SEPARATORS if (layout := _try_separator(head, separator, is_wanted))]
    one_column = _try_separator(head, _ONE_COLUMN, is_wanted) or TableLayout(
        separator=_ONE_COLUMN, names=("1",)
    )
    best = max(layouts, key=_rank, default=one_column)
    # A title may be the very word that is looked for, so a regular table with that name wins over one column.
    if one_column.has_wanted_name and not (best.has_wanted_name and best.regularity > 0.5):
        return one_column
    return best if best.has_wanted_name or best.regularity > 0.8 else one_column


def _rank(layout: TableLayout) -> tuple[object, ...]:
    """Sentences that each hold a comma are regular too, but they have no header, or leave it as a title."""
    is_regular = layout.regularity > 0.8
    return (
        layout.has_wanted_name,
        is_regular,
        is_regular and layout.header is not None,
        is_regular and not layout.has_title,
        layout.regularity,
        layout.separator != ",",
        len(layout.names),
    )


def sheet_layout(rows: list[TableRow], is_wanted: IsWanted) -> TableLayout:
    """The layout of a sheet, from its first rows, which are padded to one width."""
    layout = _layout(rows, ",", is_wanted)
    mostly_one_cell = 2 * sum(count_filled(row.cells) < 2 for row in rows) > len(rows)
    if mostly_one_cell and not (layout and layout.has_wanted_name):
        layout = _layout(rows, _ONE_COLUMN, is_wanted)
    return layout or TableLayout(separator=",", names=())


def without_group_names(rows: list[TableRow], is_wanted: IsWanted) -> list[TableRow]:
    """A header may have two levels: names that are merged across a group of columns, over each column's."""
    for index, (upper, lower) in enumerate(pairwise(row.cells for row in rows[:_MOST_TITLE_ROWS])):
        if count_filled(upper) < 2:  # a title
            continue
        has_groups = any(left == right != "" for left, right in pairwise(upper))
        spans_both = any(above == below != "" for above, below in zip(upper, lower, strict=False))
        if (
            _are_names(upper)
            and _are_names(lower)
            and has_groups
            and (spans_both or any(map(is_wanted, lower)))
        ):
            return rows[:index] + rows[index + 1 :]
        break
    return rows


def looks_like_a_row(line: str, separator: str, header: list[str] | None) -> bool:
    """Whether a line has a cell for each column. In prose a space follows a comma, and code is indented."""
    first, *later = line.split(separator)
    cells = [cell for cell in later if not cell.startswith(" ")]
    return bool(first.strip() and header and len(cells) == len(header) - 1 and "".join(cells).strip())


def count_filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _try_separator(head: str, separator: str, is_wanted: IsWanted) -> TableLayout | None:
    reader = csv.reader(io.StringIO(head), delimiter=separator)
    rows: list[TableRow] = []
    with suppress(csv.Error):  # the rows before a fault are kept
        rows += islice(
            (TableRow(reader.line_num, cells) for cells in reader if count_filled(cells)), SAMPLE_ROWS
        )
    return _layout(rows, separator, is_wanted)


def _layout(rows: list[TableRow], separator: str, is_wanted: IsWanted) -> TableLayout | None:
    index = _table_start(rows, 1 if separator == _ONE_COLUMN else 2, is_wanted)
    if index is None:
        return None
    header, body = rows[index].cells, [row.cells for row in rows[index + 1 :]]
    has_wanted_name = _is_wanted_header(header, is_wanted)
    has_title = any(not _NOT_A_TITLE.match(row.cells[0]) for row in rows[:index])
    if body:
        regularity = sum(len(cells) == len(header) for cells in body) / len(body)
    else:
        regularity = 1.0 if has_wanted_name else 0.0
    if not _are_names(header):  # the table has no header, and this is its first row
        return TableLayout(
            separator=separator,
            names=_column_names([""] * len(header)),
            first_line=rows[index - 1].number + 1 if index else 1,
            has_title=has_title,
            regularity=regularity,
        )
    texts = [separator.join(cells) for cells in body]
    later_lines = (line for cells in body for cell in cells for line in _later_lines(cell))
    return TableLayout(
        separator=separator,
        names=_column_names(header),
        header=header,
        first_line=rows[index].number + 1,
        has_wanted_name=has_wanted_name,
        has_title=has_title,
        regularity=regularity,
        row_characters=median([len(text) for text in texts if "\n" not in text] or [0]),
        has_multiline_cells=any(not looks_like_a_row(line, separator, header) for line in later_lines),
        is_ragged=any(len(cells) == len(header) - 1 for cells in body),
    )


def _table_start(rows: list[TableRow], fewest_cells: int, is_wanted: IsWanted) -> int | None:
    """The index of the header, or of the first row if there is no header."""
    if not rows:
        return None
    ((usual_width, _),) = Counter(len(row.cells) for row in rows[len(rows) // 2 :]).most_common(1)
    top = {
        index: row.cells
        for index, row in enumerate(rows[:_MOST_TITLE_ROWS])
        if len(row.cells) >= fewest_cells
    }
    # A title has the table's width too when a spreadsheet pads it, but only one cell is filled.
    full = [
        index
        for index, cells in top.items()
        if len(cells) == usual_width and count_filled(cells) >= fewest_cells
    ]
    wanted = [index for index in [*full, *top] if _is_wanted_header(top[index], is_wanted)]
    return next(iter(wanted or full), None)


def _is_wanted_header(cells: list[str], is_wanted: IsWanted) -> bool:
    return _are_names(cells) and any(map(is_wanted, cells))


def _are_names(cells: list[str]) -> bool:
    """Whether each cell is a few words, and no sentence."""
    if any(len(cell) > 60 or len(cell.split()) > 6 for cell in cells):
        return False
    return not any(len(cell.split()) > 2 and cell.rstrip().endswith((".", "!")) for cell in cells)


def _column_names(header: list[str]) -> tuple[str, ...]:
    """An empty name becomes the column's number, and a repeated one gets that number after it."""
    names: list[str] = []
    for number, cell in enumerate(header, 1):
        name = cell.strip().strip('"') or str(number)
        names.append(f"{name} {number}" if name in names else name)
    return tuple(names)


def _later_lines(cell: str) -> list[str]:
    """The lines after a cell's first. The last may be half a row, so it counts only if it is alone."""
    lines = cell.split("\n")
    return lines[1:-1] or lines[1:]
