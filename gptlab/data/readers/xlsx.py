"""Excel's workbooks: the values of their cells, and which of those are merged, hidden or not calculated."""

import datetime
import re
import warnings
from collections.abc import Iterator
from typing import Any

from gptlab.data import readers
from gptlab.data.readers import Stream
from gptlab.data.readers.libraries import Element, library, open_package, parse_xml
from gptlab.data.readers.number_formats import LOCAL_FORMATS, shown
from gptlab.data.readers.sheets import MAX_COLUMNS, Merge, Sheet, typed_cell

_TRUE = ("1", "true")


def xlsx_sheets(stream: Stream) -> Iterator[tuple[str, Sheet | None]]:
    """Each sheet with its title, or None in place of a hidden one."""
    package = open_package(stream, 4 * readers.MAX_RECORD_CHARACTERS)
    calculation = parse_xml(package.read("xl/workbook.xml")).find("{*}calcPr")
    calculates_on_load = calculation is not None and calculation.get("fullCalcOnLoad") in _TRUE
    warnings.filterwarnings("ignore", module="openpyxl")  # of styles and extensions, which hold no cell
    book = library("openpyxl").load_workbook(stream.file, read_only=True, data_only=True)
    for worksheet in book.worksheets:
        if worksheet.sheet_state == "visible":
            sheet = Sheet(f"{stream.name}, sheet {worksheet.title}")
            _read_sheet(worksheet, sheet, calculates_on_load=calculates_on_load)
            yield worksheet.title, sheet
        else:
            yield worksheet.title, None


def _read_sheet(worksheet: Any, sheet: Sheet, *, calculates_on_load: bool) -> None:
    """openpyxl's streaming sheet drops merges and hidden rows, so its parser is asked directly."""
    book = worksheet.parent
    formats = dict(enumerate(_format_of(book, style.numFmtId) for style in book._cell_styles))
    formula_values: dict[tuple[int, int], object] = {}
    with worksheet._get_source() as source:
        parser = library("openpyxl.worksheet._reader").WorkSheetParser(
            source, worksheet._shared_strings, data_only=True
        )
        parse_cell = parser.parse_cell

        def parse_noting_formulas(element: Element) -> dict[str, Any]:
            cell = parse_cell(element)
            if element.find("{*}f") is not None:
                if element.get("t") == "str" and element.findtext("{*}v") == "":
                    cell["value"] = ""  # the formula was calculated, and gave an empty text
                formula_values[cell["row"], cell["column"]] = cell["value"]
            return cell

        parser.parse_cell = parse_noting_formulas
        date1904 = book.epoch.year == 1904
        for row, cells in parser.parse():
            for cell in cells:
                _put_cell(sheet, row, cell, formats.get(cell["style_id"], "General"), date1904=date1904)
    # XlsxWriter, which pandas writes with, saves 0 for every formula and leaves the rest to Excel.
    are_placeholders = calculates_on_load and all(value in (0, None) for value in formula_values.values())
    sheet.uncalculated = [cell for cell, value in formula_values.items() if are_placeholders or value is None]
    _note_hidden_and_merged(parser, sheet)


def _put_cell(sheet: Sheet, row: int, cell: dict[str, Any], number_format: str, *, date1904: bool) -> None:
    value, column = cell["value"], cell["column"]
    if cell["data_type"] == "e":
        sheet.errors.append((row, column))
    elif value is not None:
        text = shown(_unescaped(value), number_format, date1904=date1904)
        if not isinstance(value, str):
            text = typed_cell(_date_or_number(value, number_format, date1904=date1904), text)
        sheet.put(row, column, text)
        if value and not text:
            sheet.masked.append((row, column))


def _note_hidden_and_merged(parser: Any, sheet: Sheet) -> None:
    for row, attributes in parser.row_dimensions.items():
        if _is_hidden(attributes, "ht"):
            sheet.hidden_rows.add(int(row))
    for attributes in parser.column_dimensions.values():
        if _is_hidden(attributes, "width"):
            first, last = int(attributes["min"]), min(int(attributes["max"]), MAX_COLUMNS)
            sheet.hidden_columns.update(range(first, last + 1))
    if parser.merged_cells:
        for cells in parser.merged_cells.mergeCell:
            rows, columns = range(cells.min_row, cells.max_row + 1), range(cells.min_col, cells.max_col + 1)
            sheet.merges.append(Merge(rows, columns))


def _date_or_number(value: Any, number_format: str, *, date1904: bool) -> object:
    """A workbook stores a date as a count of days, which only the cell's format tells from a number."""
    numbers, dates = library("openpyxl.styles.numbers"), library("openpyxl.utils.datetime")
    if type(value) not in (int, float) or not numbers.is_date_format(number_format):
        return value
    epoch = dates.MAC_EPOCH if date1904 else dates.WINDOWS_EPOCH
    try:
        moment = dates.from_excel(value, epoch, timedelta=numbers.is_timedelta_format(number_format))
    except (OverflowError, ValueError):
        return value
    is_day = (
        isinstance(moment, datetime.datetime) and value == int(value) and "h" not in number_format.lower()
    )
    return moment.date() if is_day else moment


def _unescaped(value: Any) -> Any:
    """Excel writes a control character, such as a carriage return, as _x000D_."""
    if not isinstance(value, str):
        return value
    return re.sub("_x(00[01][0-9A-F]|005F)_", lambda escape: chr(int(escape[1], 16)), value)


def _is_hidden(attributes: dict[str, str], size_key: str) -> bool:
    """Whether a row or a column is marked as hidden, or has a size of zero."""
    return attributes.get("hidden") in _TRUE or float(attributes.get(size_key, 1)) == 0


def _format_of(book: Any, number: int) -> str:
    numbers = library("openpyxl.styles.numbers")
    if number >= numbers.BUILTIN_FORMATS_MAX_SIZE:
        return book._number_formats[number - numbers.BUILTIN_FORMATS_MAX_SIZE]
    return LOCAL_FORMATS.get(number) or numbers.BUILTIN_FORMATS.get(number, "General")
