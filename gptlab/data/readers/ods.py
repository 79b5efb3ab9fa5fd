"""LibreOffice's spreadsheets, which store each cell's text as it is shown."""

import datetime
from collections.abc import Iterator
from contextlib import suppress

from gptlab.data import readers
from gptlab.data.readers import Stream
from gptlab.data.readers.libraries import (
    Element,
    open_package,
    too_large,
)
from gptlab.data.readers.opendocument import OFFICE, STYLE, TABLE, TEXT, read_content, white_space
from gptlab.data.readers.sheets import MAX_CELLS, MAX_COLUMNS, MAX_ROWS, Merge, Sheet, typed_cell

_CALC = "{urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0}"


def ods_sheets(stream: Stream) -> Iterator[tuple[str, Sheet | None]]:
    """Each sheet with its title, or None in place of a hidden one."""
    limit = 4 * readers.MAX_RECORD_CHARACTERS
    content = read_content(stream, open_package(stream, limit), limit)
    hiding = {
        properties.getparent().get(f"{STYLE}name")
        for properties in content.iter(f"{STYLE}table-properties")
        if properties.get(f"{TABLE}display") == "false"
    }
    for table in content.iterfind(f"{OFFICE}body/{OFFICE}spreadsheet/{TABLE}table"):
        title = table.get(f"{TABLE}name", "")
        hidden = table.get(f"{TABLE}style-name") in hiding
        yield title, None if hidden else _read_sheet(table, Sheet(f"{stream.name}, sheet {title}"), stream)


def _read_sheet(table: Element, sheet: Sheet, stream: Stream) -> Sheet:
    for columns, column in _runs(table.iter(f"{TABLE}table-column"), "columns", MAX_COLUMNS):
        if column.get(f"{TABLE}visibility", "visible") != "visible":
            sheet.hidden_columns.update(columns)
    cells = characters = 0
    for rows, row in _runs(table.iter(f"{TABLE}table-row"), "rows", MAX_ROWS):
        if row.get(f"{TABLE}visibility", "visible") != "visible":
            sheet.hidden_rows.update(rows)
        for columns, cell in _runs(iter(row), "columns", MAX_COLUMNS):
            first = rows.start, columns.start
            height, width = (
                int(cell.get(f"{TABLE}number-{axis}-spanned", 1)) for axis in ("rows", "columns")
            )
            if height > 1 or width > 1:
                merged_columns = range(columns.start, columns.start + min(width, MAX_COLUMNS))
                sheet.merges.append(Merge(range(rows.start, rows.start + height), merged_columns))
            if cell.get(f"{_CALC}value-type") == "error":
                sheet.errors.append(first)
            elif (text := _cell_text(cell)) is None and cell.get(f"{TABLE}formula"):
                sheet.uncalculated.append(first)
            elif text == "" and _cell_value(cell) not in (None, "", "0"):
                sheet.masked.append(first)
            elif text and cell.tag == f"{TABLE}table-cell":
                cells += len(rows) * len(columns)
                characters += len(rows) * len(columns) * len(text)
                if cells > MAX_CELLS:
                    raise too_large(stream, MAX_CELLS, "cells")
                if characters > 4 * readers.MAX_RECORD_CHARACTERS:
                    raise too_large(stream, 4 * readers.MAX_RECORD_CHARACTERS)
                if (value := _typed_value(cell)) is not None:
                    text = typed_cell(value, text)
                for row_number in rows:
                    for column_number in columns:
                        sheet.put(row_number, column_number, text)
    return sheet


def _runs(elements: Iterator[Element], axis: str, most: int) -> Iterator[tuple[range, Element]]:
    """A run of equal rows, columns or cells is stored as one element. Gives each with the run's numbers."""
    start = 1
    for element in elements:
        stop = min(start + int(element.get(f"{TABLE}number-{axis}-repeated", 1)), most + 1)
        yield range(start, stop), element
        start = stop


def _cell_text(cell: Element) -> str | None:
    """The cell as it is shown. None if it has neither text nor a value."""
    if paragraphs := cell.findall(f"{TEXT}p"):
        text = "\n".join(map(_plain_text, paragraphs))
        is_text = cell.get(f"{OFFICE}value-type", "string") == "string"
        return text if is_text else " ".join(filter(None, text.split(" ")))  # a number's format may pad it
    return _cell_value(cell)


def _cell_value(cell: Element) -> str | None:
    values = (cell.get(f"{OFFICE}{kind}value") for kind in ("string-", "date-", "time-", "boolean-", ""))
    return next((value for value in values if value is not None), None)


def _typed_value(cell: Element) -> object:
    """The number, date or boolean that a cell stores. None if it stores text."""
    with suppress(ValueError):
        if date := cell.get(f"{OFFICE}date-value"):
            return (datetime.datetime if "T" in date else datetime.date).fromisoformat(date)
        if flag := cell.get(f"{OFFICE}boolean-value"):
            return flag == "true"
        if cell.get(f"{OFFICE}value-type") in ("float", "percentage", "currency"):
            number = cell.get(f"{OFFICE}value", "")
            return int(number) if number.lstrip("-").isdecimal() else float(number)
    return None


def _plain_text(element: Element) -> str:
    if element.tag == f"{OFFICE}annotation":
        return ""
    inner = "".join(_plain_text(child) + (child.tail or "") for child in element)
    return white_space(element) or (element.text or "") + inner
