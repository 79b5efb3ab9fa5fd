"""Tables, with or without a title above the header: CSV with any usual separator, and a sheet's cells."""

import csv
import io
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, pairwise
from statistics import median

from gptlab.data import readers
from gptlab.data.readers import FENCE, MEND, NoTextField, Row, Tally
from gptlab.data.readers.decoding import UNDECODABLE, Decoded

_ONE_COLUMN = "\x1f"  # a separator that is never met, since a lone column's commas are often left unquoted
_SEPARATORS = (",", "\t", ";", "|")
_TITLE_ROWS, _SAMPLE_ROWS = 20, 200
_THOUSANDS = re.compile(r"\d,\d{3}(?!\d)")
_NOT_A_TITLE = re.compile(r"sep=|```")
_TOTAL = re.compile(r"(grand )?(totals?|sum|summe|gesamt):?( [-\d.,%$€£ ]+)?", re.IGNORECASE)
_QUOTE_IT = "Put the cell in quotation marks"

Cells = tuple[int, list[str]]  # a row, with the number of its last line


@dataclass(frozen=True)
class Layout:
    separator: str
    names: tuple[str, ...]
    header: list[str] | None  # as it stands in the file; files that were joined repeat it
    first_line: int  # of the rows
    named: bool  # whether the header has a name that was looked for
    regularity: float  # the share of the first rows that have a cell for each column
    titled: bool = False  # whether there is text above the header
    row_characters: float = 0  # the median, of the first rows that take one line
    quotes_lines: bool = False  # whether one of the first rows has a cell that plainly runs over lines
    ragged: bool = False  # whether one of them leaves out its last cell


def find_layout(head: str, is_wanted: Callable[[str], bool]) -> Layout:
    """`csv.Sniffer` is misled by prose, so each separator is tried against the header."""
    layouts = [layout for separator in _SEPARATORS if (layout := _try(head, separator, is_wanted))]
    alone = _try(head, _ONE_COLUMN, is_wanted) or Layout(_ONE_COLUMN, ("1",), None, 1, False, 0)
    # A title may be the very word that is looked for, so a lone column comes second.
    best = max(layouts, key=_rank, default=alone)
    if alone.named and not (best.named and best.regularity > 0.5):
        return alone
    return best if best.named or best.regularity > 0.8 else alone


def _rank(layout: Layout) -> tuple[object, ...]:
    """Sentences that each hold a comma are regular too, but they have no header, or leave it as a title."""
    regular, headed = layout.regularity > 0.8, layout.header is not None
    fit = (headed, not layout.titled) if regular else ()
    return layout.named, regular, fit, layout.regularity, layout.separator != ",", len(layout.names)


def read_cells(
    name: str, rows: Iterator[Cells], is_wanted: Callable[[str], bool], tally: Tally
) -> Iterator[Row]:
    """A spreadsheet's rows that are not empty, each up to its last filled cell."""
    sample = _without_group_names(list(islice(rows, _SAMPLE_ROWS)), is_wanted)
    width = max((len(cells) for _, cells in sample), default=0)
    padded = [(number, cells + [""] * (width - len(cells))) for number, cells in sample]
    several = _layout(padded, ",", is_wanted)
    lone = not (several and several.named) and 2 * sum(_filled(cells) < 2 for _, cells in sample) > len(
        sample
    )
    if not (layout := _layout(padded, _ONE_COLUMN, is_wanted) if lone else several or None):
        layout = Layout(",", (), None, 1, False, 0)
    if sample and sample[-1][0] < layout.first_line:
        raise NoTextField(f"{name} has a header and no rows. Put the names of its columns above its rows.")
    _note_title(name, layout, "row", tally)
    for number, cells in chain(padded, rows):
        if number >= layout.first_line and cells + [""] * (width - len(cells)) != layout.header:
            names = [*layout.names, *map(str, range(len(layout.names) + 1, len(cells) + 1))]
            yield Row(f"row {number}", dict(zip(names, chain(cells, [""] * len(names)), strict=False)))


def _without_group_names(rows: list[Cells], is_wanted: Callable[[str], bool]) -> list[Cells]:
    """A header may have two levels: names that are merged across a group of columns, over each column's."""
    for index, ((_, upper), (_, lower)) in enumerate(pairwise(rows[:_TITLE_ROWS])):
        if _filled(upper) < 2:  # a title
            continue
        grouped = any(left == right != "" for left, right in pairwise(upper))
        continued = any(above == below != "" for above, below in zip(upper, lower, strict=False))
        if _are_names(upper) and _are_names(lower) and grouped and (continued or any(map(is_wanted, lower))):
            return rows[:index] + rows[index + 1 :]
        break
    return rows


def without_total(name: str, rows: Iterator[Row], tally: Tally) -> Iterator[Row]:
    """A spreadsheet's last row may sum up the others."""
    for row, following in pairwise(chain(rows, [None])):
        assert row
        if following or not _is_total(row.value.values()):
            yield row
        else:
            tally.notices.setdefault("total", f"The last row of {name} is a total, and is not read.")


def _is_total(cells: Iterable[str]) -> bool:
    distinct = dict.fromkeys(filter(None, map(str.strip, cells)))  # its label may be merged across columns
    return bool(_TOTAL.fullmatch(" ".join(distinct)))


def _note_title(name: str, layout: Layout, unit: str, tally: Tally) -> None:
    if layout.titled:
        notice = f"The rows of {name} begin at {unit} {layout.first_line}. The title above them is not read."
        tally.notices.setdefault("title", notice)


def read_table(text: Decoded, layout: Layout, tally: Tally) -> Iterator[Row]:
    csv.field_size_limit(readers.MAX_RECORD_CHARACTERS)
    lines = ((number, line) for number, line in text.lines(tally) if number >= layout.first_line)
    taken: list[tuple[int, str]] = []  # the lines of the row that is being read
    again: deque[tuple[int, str]] = deque()  # those that an open quotation mark swallowed

    def feed() -> Iterator[str]:
        while numbered := again.popleft() if again else next(lines, None):
            taken.append(numbered)
            yield numbered[1]

    later_names = (layout.header or [])[1:]
    spaced = bool(later_names) and all(name.startswith(" ") for name in later_names)
    new_reader = partial(csv.reader, delimiter=layout.separator, strict=True, skipinitialspace=spaced)
    reader, width = new_reader(feed()), len(layout.names)
    _note_title(text.name, layout, "line", tally)
    while True:
        taken.clear()
        cause, remedy = None, MEND
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            cause = readers.too_long() if "limit" in str(error) else "its quotation marks do not pair up"
        number, line = taken[0]
        if not cause and any(cell.strip() for cell in cells[width:]):
            cause, remedy = f"it has {len(cells)} cells where the table has {width} columns", _QUOTE_IT
        elif not cause and len(taken) > 1 and _are_rows([joined for _, joined in taken], layout):
            cause = f"a stray quotation mark joins it with the rows down to line {taken[-1][0]}"
            remedy = 'Put that cell in quotation marks, and write the mark inside it twice ("")'
        elif not (cause or spaced) and _is_cut_at_a_comma(cells, line, layout):
            cause, remedy = "a comma cuts one of its cells in two", _QUOTE_IT
        if cause:
            again.extendleft(reversed(taken[1:]))
            reader = new_reader(feed())  # the old one may have met the file's end
            cells = line.rstrip("\n").split(layout.separator)
            # Tab-separated files are often written with no quoting at all.
            if layout.separator != "\t" or len(cells) != width:
                tally.bad_row(text.name, f"line {number}", cause, remedy)
                continue
        if any(UNDECODABLE in cell for cell in cells):
            tally.bad_row(text.name, f"line {number}", text.undecodable, text.remedy)
        elif _filled(cells) and cells != layout.header and not FENCE.fullmatch(line.strip()):
            yield Row(f"line {number}", dict(zip(layout.names, cells, strict=False)))


def _are_rows(lines: list[str], layout: Layout) -> bool:
    """Whether the lines that quotation marks join are each like a whole row of the table.

    Two stray marks make valid CSV, so only that likeness tells them from a cell of several lines.
    """
    if layout.quotes_lines or median(map(len, lines[1:])) < layout.row_characters / 2:
        return False
    return len(layout.names) > 1 and all(_is_row(line, layout.separator, layout.header) for line in lines[1:])


def _is_row(line: str, separator: str, header: list[str] | None) -> bool:
    """In prose, a space follows a separator. In code, tabs come first."""
    first, *later = line.split(separator)
    starts = [cell for cell in later if not cell.startswith(" ")]
    return bool(first.strip() and header and len(starts) == len(header) - 1 and "".join(starts).strip())


def _is_cut_at_a_comma(cells: list[str], line: str, layout: Layout) -> bool:
    """A spare column can take the rest of a sentence: one with no name, or one that other rows omit."""
    last = len(cells) - 1
    while last > 0 and not cells[last].strip():
        last -= 1
    if layout.separator != "," or not layout.header or last < 2 or cells[1].startswith(" "):
        return False
    unnamed, unquoted = not layout.header[last].strip(), f"{cells[last - 1]},{cells[last]}" in line
    if unnamed and _THOUSANDS.match(f"{cells[last - 1][-1:]},{cells[last]}"):
        return unquoted
    return unquoted and cells[last].startswith(" ") and (unnamed or layout.ragged)


def _try(head: str, separator: str, is_wanted: Callable[[str], bool]) -> Layout | None:
    reader = csv.reader(io.StringIO(head), delimiter=separator)
    rows: list[Cells] = []
    with suppress(csv.Error):
        rows += islice(((reader.line_num, row) for row in reader if "".join(row).strip()), _SAMPLE_ROWS)
    return _layout(rows, separator, is_wanted)


def _layout(rows: list[Cells], separator: str, is_wanted: Callable[[str], bool]) -> Layout | None:
    if not rows:
        return None
    least = 1 if separator == _ONE_COLUMN else 2
    usual = Counter(len(row) for _, row in rows[len(rows) // 2 :]).most_common(1)[0][0]
    top = [(index, row) for index, (_, row) in enumerate(rows[:_TITLE_ROWS]) if len(row) >= least]
    # A title has the table's width too when a spreadsheet pads it, but only one cell is filled.
    full = [(index, row) for index, row in top if len(row) == usual and _filled(row) >= least]
    named = [(index, row) for index, row in [*full, *top] if _are_names(row) and any(map(is_wanted, row))]
    if not (named or full):
        return None
    index, header = (named or full)[0]
    body = [row for _, row in rows[index + 1 :]]
    regularity = sum(len(row) == len(header) for row in body) / len(body) if body else float(bool(named))
    titled = any(not _NOT_A_TITLE.match(row[0]) for _, row in rows[:index])
    if not (named or _are_names(header)):
        numbers = tuple(str(number + 1) for number in range(len(header)))
        first_line = rows[index - 1][0] + 1 if index else 1
        return Layout(separator, numbers, None, first_line, False, regularity, titled)
    names: list[str] = []
    for number, cell in enumerate(header, 1):
        name = cell.strip().strip('"') or str(number)
        names.append(f"{name} {number}" if name in names else name)
    texts = [separator.join(row) for row in body]
    size = median([len(text) for text in texts if "\n" not in text] or [0])
    inner = (line for row in body for cell in row for line in cell.split("\n")[1:-1] or cell.split("\n")[1:])
    ragged = any(len(row) == len(header) - 1 for row in body)
    quotes = any(not _is_row(line, separator, header) for line in inner)
    return Layout(
        separator,
        tuple(names),
        header,
        rows[index][0] + 1,
        bool(named),
        regularity,
        titled,
        size,
        quotes,
        ragged,
    )


def _filled(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _are_names(row: list[str]) -> bool:
    return all(len(cell) <= 60 and len(cell.split()) <= 6 for cell in row) and not any(
        len(cell.split()) > 2 and cell.rstrip().endswith((".", "!")) for cell in row
    )
