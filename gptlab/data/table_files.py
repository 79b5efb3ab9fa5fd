"""Write a table as CSV, xlsx, JSON Lines or Parquet, a few rows at a time. Text stays text in all of them."""

import base64
import csv
import datetime
import json
import logging
import math
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any

from gptlab.data.readers import SURROGATE, Number, batched
from gptlab.data.readers.sheets import MAX_COLUMNS, MAX_ROWS
from gptlab.errors import UserError
from gptlab.extras import require
from gptlab.files import user_path
from gptlab.staging import staged
from gptlab.units import format_number

log = logging.getLogger(__name__)

XLSX_CELL_CHARACTERS = 32_767
_XLSX_DIGITS = 15  # Excel rounds a number that has more
_XLSX_FIRST_YEAR = 1900
_WIDTH_ROWS, _NARROWEST, _WIDEST = 50, 9, 60  # columns are as wide as their first rows, in characters
_PARQUET_BATCH_CHARACTERS = 2**22
_LONGEST_TYPE = 10_000  # characters; objects with data in their keys have a type that grows with every row
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
_NO_FORMULA = re.compile(r"\s*-(\d[\d.,]*([eE][-+]?\d+)?%?)?\s*")  # a negative number, or a lone dash
_JSON_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?")
# XML cannot hold these characters, so xlsx spells them as _x0007_. A text that looks so is escaped too.
_XLSX_ESCAPED = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")

Record = Mapping[str, Any]


@dataclass
class _Table:
    columns: Sequence[str]
    rows: Callable[[], Iterable[Record]]
    for_excel: bool
    counts: Counter[str] = field(default_factory=Counter)  # of cells that needed care


def destination(to: str) -> Path:
    """The path that `to=` names. It is refused now if it could not be written after the work is done."""
    path = user_path(to)
    if path.suffix.lower() not in _WRITERS:
        raise UserError(
            f"to={to} does not say which format to write. End it in one of {', '.join(_WRITERS)}."
        )
    if os.path.lexists(path):
        raise UserError(
            f"{path} already exists, and gptlab never overwrites it. Move it, or give another name."
        )
    folder = next(parent for parent in path.absolute().parents if os.path.exists(parent))  # noqa: PTH110
    if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
        raise UserError(f"Cannot write {path}: {folder} is not a folder that you may write to. Give another.")
    if _is_xlsx(path):
        _openpyxl()
    return path


def check_room(path: Path, *, rows: int, columns: int, longest_cell: int) -> None:
    """Refuse a table that a sheet cannot hold."""
    limits = {
        "rows": (rows, MAX_ROWS - 1),
        "columns": (columns, MAX_COLUMNS),
        "characters in one cell": (longest_cell, XLSX_CELL_CHARACTERS),
    }
    for what, (count, most) in limits.items():
        if _is_xlsx(path) and count > most:
            raise UserError(
                f"The table has {count:,} {what}, and xlsx holds {most:,}. Write it as .csv or .parquet."
            )


def write_table(
    path: Path, columns: Sequence[str], rows: Callable[[], Iterable[Record]], *, for_excel: bool = False
) -> int:
    """Write a new file, whole or not at all, and return how many cells start like a formula.

    `rows` may be called more than once. With `for_excel`, a CSV file starts with a byte order mark, without
    which Excel garbles accents.
    """
    table = _Table(columns, rows, for_excel)
    with staged(path) as partial:
        _WRITERS[path.suffix.lower()](partial, table)
    if formulas := table.counts["formulas"]:
        how = "as a text cell" if _is_xlsx(path) else "behind an apostrophe"
        log.warning(
            "Text that starts like a formula stays text, %s: %s.", how, format_number(formulas, "cell")
        )
    if cut := table.counts["cut"]:
        log.warning(
            "%s had more than the %s characters that xlsx holds, and lost the rest. Other formats keep it.",
            format_number(cut, "cell"),
            f"{XLSX_CELL_CHARACTERS:,}",
        )
    return formulas


def starts_like_a_formula(text: str) -> bool:
    return bool(_FORMULA.match(text)) and not _NO_FORMULA.fullmatch(text)


def cell_text(value: Any) -> str:
    """A value as one cell of text. A list or an object becomes JSON."""
    if value is None:
        return ""
    if isinstance(value, str):
        return value
    if isinstance(value, Number):
        return value.spelling
    if isinstance(value, bool | list | tuple | dict):
        return _json(value)
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return base64.b64encode(value).decode()
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)


def _json(value: Any) -> str:
    """Strict JSON, in which a number keeps its spelling, as `json.dumps` cannot let it."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_json(str(key))}: {_json(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_json, value)) + "]"
    if isinstance(value, Number | Decimal) and _JSON_NUMBER.fullmatch(cell_text(value)):
        return cell_text(value)
    if isinstance(value, float) and not math.isfinite(value):
        return "null"
    return json.dumps(value, ensure_ascii=False, default=cell_text)


def _write_json_lines(path: Path, table: _Table) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
        file.writelines(f"{_json(row)}\n" for row in table.rows())


def _write_csv(path: Path, table: _Table) -> None:
    def cell(value: Any) -> str:
        text = cell_text(value)
        if not starts_like_a_formula(text):
            return text
        table.counts["formulas"] += 1
        return f"'{text}"

    encoding = "utf-8-sig" if table.for_excel else "utf-8"
    with path.open("w", encoding=encoding, errors="replace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(cell, table.columns))
        writer.writerows([cell(row.get(column)) for column in table.columns] for row in table.rows())


def _is_xlsx(path: Path) -> bool:
    return path.suffix.lower() == ".xlsx"


def _openpyxl() -> Any:
    return require("openpyxl", "Writing xlsx", extra="documents")


def _write_xlsx(path: Path, table: _Table) -> None:
    openpyxl = _openpyxl()
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("Sheet1")
    first_rows = [row for _, row in zip(range(_WIDTH_ROWS), table.rows(), strict=False)]
    for number, column in enumerate(table.columns, 1):
        texts = [column, *(cell_text(row.get(column)) for row in first_rows)]
        longest_line = max(len(line) for text in texts for line in text.split("\n"))
        letter = openpyxl.utils.get_column_letter(number)
        sheet.column_dimensions[letter].width = min(_WIDEST, max(_NARROWEST, longest_line + 4))
    sheet.freeze_panes = "A2"

    def cell(value: Any) -> Any:
        if value is None or value == "":
            return None
        if _is_native_to_xlsx(value):
            return value
        text = cell_text(value)
        if len(text) > XLSX_CELL_CHARACTERS:
            table.counts["cut"] += 1
        made = openpyxl.cell.WriteOnlyCell(sheet, _XLSX_ESCAPED.sub(lambda at: f"_x{ord(at[0]):04X}_", text))
        made.data_type = "s"  # openpyxl would take "=1+1" for a formula, and "#N/A" for an error
        if starts_like_a_formula(text):
            table.counts["formulas"] += 1
            made.quotePrefix = True  # so it stays text when it is edited
        return made

    header = [cell(column) for column in table.columns]
    for heading in filter(None, header):
        heading.font = openpyxl.styles.Font(name="Calibri", size=11, bold=True)
    sheet.append(header)
    last_row = 1
    for row in table.rows():
        sheet.append([cell(row.get(column)) for column in table.columns])
        last_row += 1
    sheet.auto_filter.ref = f"A1:{openpyxl.utils.get_column_letter(len(table.columns))}{last_row}"
    book.save(path)


def _is_native_to_xlsx(value: Any) -> bool:
    """Whether a sheet holds that number, date or truth value exactly."""
    if isinstance(value, datetime.date | datetime.time):
        return not getattr(value, "tzinfo", None) and getattr(value, "year", math.inf) >= _XLSX_FIRST_YEAR
    if isinstance(value, int):
        return abs(value) < 10**_XLSX_DIGITS
    return isinstance(value, float | Decimal) and math.isfinite(value) and _fits_a_float(value)


def _fits_a_float(number: float | Decimal) -> bool:
    return not math.isfinite(number) or Decimal(cell_text(number)) == Decimal(repr(float(number)))


class _NeedsText(Exception):
    """The values of the column that it names have no Arrow type in common."""


def _write_parquet(path: Path, table: _Table) -> None:
    """A Parquet file states its types first, so the rows are read once to find them, and then written."""
    import pyarrow
    from pyarrow import parquet

    types: dict[str, Any] = dict.fromkeys(table.columns, pyarrow.null())  # None for a column of mixed values
    for batch in _column_batches(table):
        for column, values in batch.items():
            if types[column] is not None:
                types[column] = _common_type(types[column], values)
    while True:
        schema = pyarrow.schema(
            (column, pyarrow.string() if kind in (None, pyarrow.null()) else kind)
            for column, kind in types.items()
        )
        try:
            with parquet.ParquetWriter(path, schema) as writer:
                for batch in _column_batches(table):
                    arrays = [_arrow_array(column, batch[column], types[column]) for column in table.columns]
                    writer.write_batch(pyarrow.record_batch(arrays, schema=schema))
            return
        except _NeedsText as error:  # as when a whole number is too large for its column's floats
            types[error.args[0]] = None


def _column_batches(table: _Table) -> Iterator[dict[str, list[Any]]]:
    def size(row: Record) -> int:
        return sum(100 + len(cell_text(value)) for value in row.values())

    for rows in batched(table.rows(), size, _PARQUET_BATCH_CHARACTERS):
        yield {column: [row.get(column) for row in rows] for column in table.columns}


def _common_type(so_far: Any, values: list[Any]) -> Any:
    """The Arrow type that holds those values and all before them, or None if only text can."""
    import pyarrow

    if not all(_fits_a_float(value) for value in values if isinstance(value, Number)):
        return None
    try:
        schemas = [pyarrow.schema([("cell", kind)]) for kind in (so_far, pyarrow.array(values).type)]
        common = pyarrow.unify_schemas(schemas, promote_options="permissive").field("cell").type
    except (pyarrow.ArrowException, OverflowError, ValueError, TypeError):
        return None
    has_empty_object = "struct<>" in str(common)  # which Parquet cannot store
    return None if has_empty_object or len(str(common)) > _LONGEST_TYPE else common


def _arrow_array(column: str, values: list[Any], kind: Any) -> Any:
    import pyarrow

    if kind in (None, pyarrow.null()):
        texts = [None if value is None else SURROGATE.sub("\ufffd", cell_text(value)) for value in values]
        return pyarrow.array(texts, pyarrow.string())
    try:
        return pyarrow.array(values, kind)
    except (pyarrow.ArrowException, OverflowError, ValueError, TypeError) as error:
        raise _NeedsText(column) from error


_WRITERS: dict[str, Callable[[Path, _Table], None]] = {
    ".csv": _write_csv,
    ".xlsx": _write_xlsx,
    ".jsonl": _write_json_lines,
    ".parquet": _write_parquet,
}
