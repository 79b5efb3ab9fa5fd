"""LibreOffice's texts (odt) and spreadsheets (ods), which store their text as it is shown."""

import datetime
import html
import posixpath
import zipfile
from collections.abc import Iterator
from contextlib import suppress

from gptlab.data import readers
from gptlab.data.readers import COMMENTS, DELETED_TEXT, HIDDEN_TEXT, OBJECTS, Stream, Tally
from gptlab.data.readers.equations import mathml_text
from gptlab.data.readers.libraries import (
    Element,
    check_elements,
    local_name,
    locked,
    open_package,
    parse_xml,
    too_large,
)
from gptlab.data.readers.pages import page_text
from gptlab.data.readers.sheets import MAX_CELLS, MAX_COLUMNS, MAX_ROWS, Merge, Sheet, typed_cell

_OFFICE, _TEXT, _TABLE, _STYLE = (
    f"{{urn:oasis:names:tc:opendocument:xmlns:{name}:1.0}}" for name in ("office", "text", "table", "style")
)
_CALC = "{urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0}"
_LINK = "{http://www.w3.org/1999/xlink}href"
_HTML_TAGS = {"p": "p", "h": "h1", "list-item": "li", "table": "table", "table-row": "tr", "table-cell": "td"}
_NOT_SHOWN = {
    *("title", "desc", "binary-data", "forms", "ruby-text", "number", "covered-table-cell", "script"),
    "annotation-end",
}


def _content(stream: Stream, package: zipfile.ZipFile, limit: int) -> Element:
    manifest = "META-INF/manifest.xml"
    if manifest in package.namelist() and b"encryption-data" in package.read(manifest):
        raise locked(stream)
    content = parse_xml(package.read("content.xml"))
    if sum(map(_spaces, content.iter(f"{_TEXT}s"))) > limit:
        raise too_large(stream, limit)
    return content


def _spaces(element: Element) -> int:
    return max(0, int(element.get(f"{_TEXT}c", 1)))


def _white_space(element: Element) -> str | None:
    """What the element stands for, if that is spaces, a tab or a line end."""
    if element.tag == f"{_TEXT}s":
        return " " * _spaces(element)
    return {f"{_TEXT}tab": "\t", f"{_TEXT}line-break": "\n"}.get(element.tag)


def ods_sheets(stream: Stream) -> Iterator[tuple[str, Sheet | None]]:
    """Each sheet with its title, or None in place of a hidden one."""
    limit = 4 * readers.MAX_RECORD_CHARACTERS
    content = _content(stream, open_package(stream, limit), limit)
    hiding = {
        properties.getparent().get(f"{_STYLE}name")
        for properties in content.iter(f"{_STYLE}table-properties")
        if properties.get(f"{_TABLE}display") == "false"
    }
    for table in content.iterfind(f"{_OFFICE}body/{_OFFICE}spreadsheet/{_TABLE}table"):
        title = table.get(f"{_TABLE}name", "")
        hidden = table.get(f"{_TABLE}style-name") in hiding
        yield title, None if hidden else _read_sheet(table, Sheet(f"{stream.name}, sheet {title}"), stream)


def _read_sheet(table: Element, sheet: Sheet, stream: Stream) -> Sheet:
    for columns, column in _runs(table.iter(f"{_TABLE}table-column"), "columns", MAX_COLUMNS):
        if column.get(f"{_TABLE}visibility", "visible") != "visible":
            sheet.hidden_columns.update(columns)
    cells = characters = 0
    for rows, row in _runs(table.iter(f"{_TABLE}table-row"), "rows", MAX_ROWS):
        if row.get(f"{_TABLE}visibility", "visible") != "visible":
            sheet.hidden_rows.update(rows)
        for columns, cell in _runs(iter(row), "columns", MAX_COLUMNS):
            first = rows.start, columns.start
            height, width = (
                int(cell.get(f"{_TABLE}number-{axis}-spanned", 1)) for axis in ("rows", "columns")
            )
            if height > 1 or width > 1:
                merged_columns = range(columns.start, columns.start + min(width, MAX_COLUMNS))
                sheet.merges.append(Merge(range(rows.start, rows.start + height), merged_columns))
            if cell.get(f"{_CALC}value-type") == "error":
                sheet.errors.append(first)
            elif (text := _cell_text(cell)) is None and cell.get(f"{_TABLE}formula"):
                sheet.uncalculated.append(first)
            elif text == "" and _cell_value(cell) not in (None, "", "0"):
                sheet.masked.append(first)
            elif text and cell.tag == f"{_TABLE}table-cell":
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
    """Equal rows, columns or cells in a run are stored once. Each comes with all of its numbers."""
    start = 1
    for element in elements:
        stop = min(start + int(element.get(f"{_TABLE}number-{axis}-repeated", 1)), most + 1)
        yield range(start, stop), element
        start = stop


def _cell_text(cell: Element) -> str | None:
    """None if it has neither text nor a value."""
    if paragraphs := cell.findall(f"{_TEXT}p"):
        text = "\n".join(map(_plain_text, paragraphs))
        is_text = cell.get(f"{_OFFICE}value-type", "string") == "string"
        return text if is_text else " ".join(filter(None, text.split(" ")))  # a number's format may pad it
    return _cell_value(cell)


def _cell_value(cell: Element) -> str | None:
    values = (cell.get(f"{_OFFICE}{kind}value") for kind in ("string-", "date-", "time-", "boolean-", ""))
    return next((value for value in values if value is not None), None)


def _typed_value(cell: Element) -> object:
    """The number, date or boolean that a cell stores. None if it stores text."""
    with suppress(ValueError):
        if date := cell.get(f"{_OFFICE}date-value"):
            return (datetime.datetime if "T" in date else datetime.date).fromisoformat(date)
        if flag := cell.get(f"{_OFFICE}boolean-value"):
            return flag == "true"
        if cell.get(f"{_OFFICE}value-type") in ("float", "percentage", "currency"):
            number = cell.get(f"{_OFFICE}value", "")
            return int(number) if number.lstrip("-").isdecimal() else float(number)
    return None


def _plain_text(element: Element) -> str:
    if element.tag == f"{_OFFICE}annotation":
        return ""
    inner = "".join(_plain_text(child) + (child.tail or "") for child in element)
    return _white_space(element) or (element.text or "") + inner


def odt_text(stream: Stream, tally: Tally) -> str:
    package = open_package(stream, readers.MAX_RECORD_CHARACTERS)
    check_elements(stream, package.read("content.xml"))
    content = _content(stream, package, readers.MAX_RECORD_CHARACTERS)
    writer = _HtmlWriter(package, content, stream.name, tally)
    body = writer.html(content.find(f"{_OFFICE}body"))
    return page_text(f'<div style="white-space: pre">{body}{"".join(writer.notes)}</div>', stream.name, tally)


class _HtmlWriter:
    """A text's visible parts as HTML, so that lists and tables are laid out as those of a page are."""

    def __init__(self, package: zipfile.ZipFile, content: Element, name: str, tally: Tally) -> None:
        self._package, self._name, self._tally = package, name, tally
        self.notes: list[str] = []  # footnotes and endnotes, which follow the text
        self._next_numbers: dict[Element, int] = {}  # for each level of each style of list
        parts = [parse_xml(package.read("styles.xml"))] if "styles.xml" in package.namelist() else []
        self._styles = {
            style.get(f"{_STYLE}name"): style
            for part in (*parts, content)
            for style in part.iter(f"{_STYLE}style", f"{_TEXT}list-style")
        }

    def html(self, element: Element) -> str:
        name = local_name(element)
        if name in _NOT_SHOWN or name.endswith("-source"):  # the template of an index
            return ""
        if (space := _white_space(element)) is not None:
            return space
        if reason := self._why_left_out(element):
            self._tally.skip(reason, self._name)
            return ""
        if name == "changed-region":  # an insertion's text is in the body
            return ""
        if name == "note":
            mark = f"[{html.escape(element.findtext(f'{_TEXT}note-citation', ''))}]"
            body = self.html(element.find(f"{_TEXT}note-body"))
            self.notes.append(body.replace("<p>", f"<p>{mark} ", 1))
            return mark
        if name in ("object", "object-ole"):
            return self._equation(element)
        inner = self._inner_html(element)
        if name == "list":
            first = self._first_number(element)
            return f"<ul>{inner}</ul>" if first is None else f'<ol start="{first}">{inner}</ol>'
        if name == "span" and self._property(element, f"{_STYLE}text-position").startswith(("super", "33%")):
            tag = "sup"
        else:
            tag = _HTML_TAGS.get(name, "")
        if tag == "li":  # its paragraph is its line
            inner = inner.replace("<p>", "<div>").replace("</p>", "</div>")
        return f"<{tag}>{inner}</{tag}>" if tag else inner

    def _inner_html(self, element: Element) -> str:
        in_paragraph = local_name(element) in ("p", "h") or element.tag.startswith(_TEXT)

        def escaped(text: str | None) -> str:
            if not text or (text.isspace() and ("\n" in text or not in_paragraph)):  # the XML's indentation
                return ""
            return html.escape(text)

        return escaped(element.text) + "".join(self.html(child) + escaped(child.tail) for child in element)

    def _why_left_out(self, element: Element) -> str | None:
        if element.tag == f"{_OFFICE}annotation":
            return COMMENTS
        if element.tag == f"{_TEXT}changed-region" and element.find(f"{_TEXT}deletion") is not None:
            return DELETED_TEXT
        fields = [element, *element.findall(f"{_TEXT}hidden-paragraph")]
        displays = element.get(f"{_TEXT}display"), self._property(element, f"{_TEXT}display")
        if "none" in displays or any(field.get(f"{_TEXT}is-hidden") == "true" for field in fields):
            return HIDDEN_TEXT
        return None

    def _property(self, element: Element, key: str) -> str:
        """Of the element's text, by its style and those that the style is based on."""
        name = element.get(f"{_TEXT}style-name")
        for _ in self._styles:  # styles can be based on each other in a circle
            if name is None or (style := self._styles.get(name)) is None:
                break
            properties = style.find(f"{_STYLE}text-properties")
            if properties is not None and key in properties.attrib:
                return properties.get(key)
            name = style.get(f"{_STYLE}parent-style-name")
        return ""

    def _first_number(self, element: Element) -> int | None:
        """Of a list's items. None if they have bullets."""
        lists = [element, *element.iterancestors(f"{_TEXT}list")]
        style = self._styles.get(next(filter(None, (outer.get(f"{_TEXT}style-name") for outer in lists)), ""))
        path = f"{_TEXT}list-level-style-number[@{_TEXT}level='{len(lists)}']"
        if style is None or (level := style.find(path)) is None:
            return None
        first, items = int(level.get(f"{_TEXT}start-value", 1)), element.findall(f"{_TEXT}list-item")
        if element.get(f"{_TEXT}continue-numbering") == "true" or element.get(f"{_TEXT}continue-list"):
            first = self._next_numbers.get(level, first)
        if items:
            first = int(items[0].get(f"{_TEXT}start-value", first))
        self._next_numbers[level] = first + len(items)
        return first

    def _equation(self, element: Element) -> str:
        """An embedded object's text, if it is an equation."""
        path = posixpath.normpath(f"{element.get(_LINK, '')}/content.xml")
        embedded = (
            parse_xml(self._package.read(path)) if "/" in path and path in self._package.namelist() else None
        )
        math = element.find("{*}math") if embedded is None else embedded
        if math is not None and local_name(math) == "math":
            return html.escape(_mathml(math))
        self._tally.skip(OBJECTS, self._name)
        return ""


def _mathml(element: Element) -> str:
    parts = [_mathml(child) for child in element] or [(element.text or "").strip()]
    return mathml_text(local_name(element), parts)
