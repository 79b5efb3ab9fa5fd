"""CSV and its kin, with any usual separator, and with or without a title above the header."""

import csv
import io
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice

from gptlab.data import readers
from gptlab.data.readers import FENCE, Row, Tally
from gptlab.data.readers.decoding import ENCODING_REMEDY, UNDECODABLE, Decoded

_ONE_COLUMN = "\x1f"  # a separator that is never met, since a lone column's commas are often left unquoted
_SEPARATORS = (",", "\t", ";", "|")
_TITLE_ROWS, _SAMPLE_ROWS = 20, 200


@dataclass(frozen=True)
class Layout:
    separator: str
    names: tuple[str, ...]
    header: list[str] | None  # as it stands in the file; files that were joined repeat it
    first_line: int  # of the rows
    named: bool  # whether the header has a name that was looked for
    regularity: float  # the share of the first rows that have a cell for each column


def find_layout(head: str, is_wanted: Callable[[str], bool]) -> Layout:
    """`csv.Sniffer` is misled by prose, so each separator is tried against the header."""
    layouts = [layout for separator in _SEPARATORS if (layout := _try(head, separator, is_wanted))]
    alone = _try(head, _ONE_COLUMN, is_wanted) or Layout(_ONE_COLUMN, ("1",), None, 1, False, 0)
    # A title may be the very word that is looked for, so a lone column comes second.
    best = max(layouts, key=lambda found: (found.named, found.regularity, len(found.names)), default=alone)
    if alone.named and not (best.named and best.regularity > 0.5):
        return alone
    return best if best.named or best.regularity > 0.8 else alone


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
    while True:
        taken.clear()
        cause = None
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            cause = readers.too_long() if "limit" in str(error) else "its quotation marks do not pair up"
        if not cause and any(cell.strip() for cell in cells[width:]):
            cause = f"it has {len(cells)} cells where the table has {width} columns"
        number, line = taken[0]
        if cause:
            again.extendleft(reversed(taken[1:]))
            reader = new_reader(feed())  # the old one may have met the file's end
            cells = line.rstrip("\n").split(layout.separator)
            # Tab-separated files are often written with no quoting at all.
            if layout.separator != "\t" or len(cells) != width:
                tally.bad_row(text.name, f"line {number}", cause)
                continue
        if any(UNDECODABLE in cell for cell in cells):
            tally.bad_row(text.name, f"line {number}", text.undecodable, ENCODING_REMEDY)
        elif _filled(cells) and cells != layout.header and not FENCE.fullmatch(line.strip()):
            yield Row(f"line {number}", dict(zip(layout.names, cells, strict=False)))


def _try(head: str, separator: str, is_wanted: Callable[[str], bool]) -> Layout | None:
    reader = csv.reader(io.StringIO(head), delimiter=separator)
    rows: list[tuple[int, list[str]]] = []  # each with its last line
    with suppress(csv.Error):
        rows += islice(((reader.line_num, row) for row in reader if "".join(row).strip()), _SAMPLE_ROWS)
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
    if not (named or _are_names(header)):
        numbers = tuple(str(number + 1) for number in range(len(header)))
        return Layout(separator, numbers, None, rows[index - 1][0] + 1 if index else 1, False, regularity)
    names: list[str] = []
    for number, cell in enumerate(header, 1):
        name = cell.strip().strip('"') or str(number)
        names.append(f"{name} {number}" if name in names else name)
    return Layout(separator, tuple(names), header, rows[index][0] + 1, bool(named), regularity)


def _filled(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _are_names(row: list[str]) -> bool:
    return all(len(cell) <= 60 and len(cell.split()) <= 6 for cell in row) and not any(
        len(cell.split()) > 2 and cell.rstrip().endswith((".", "!")) for cell in row
    )
