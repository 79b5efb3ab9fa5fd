"""LibreOffice's texts, which are written as HTML and then laid out as a page is."""

import html
import posixpath
import zipfile

from gptlab.data import readers
from gptlab.data.readers import COMMENTS, DELETED_TEXT, HIDDEN_TEXT, OBJECTS, Stream, Tally
from gptlab.data.readers.equations import mathml_text
from gptlab.data.readers.libraries import (
    Element,
    check_elements,
    local_name,
    open_package,
    parse_xml,
)
from gptlab.data.readers.opendocument import OFFICE, STYLE, TEXT, read_content, white_space
from gptlab.data.readers.pages import page_text

_LINK = "{http://www.w3.org/1999/xlink}href"
_HTML_TAGS = {"p": "p", "h": "h1", "list-item": "li", "table": "table", "table-row": "tr", "table-cell": "td"}
_NOT_SHOWN = {
    *("title", "desc", "binary-data", "forms", "ruby-text", "number", "covered-table-cell", "script"),
    "annotation-end",
}


def odt_text(stream: Stream, tally: Tally) -> str:
    package = open_package(stream, readers.MAX_RECORD_CHARACTERS)
    check_elements(stream, package.read("content.xml"))
    content = read_content(stream, package, readers.MAX_RECORD_CHARACTERS)
    writer = _HtmlWriter(package, content, stream.name, tally)
    body = writer.html(content.find(f"{OFFICE}body"))
    return page_text(f'<div style="white-space: pre">{body}{"".join(writer.notes)}</div>', stream.name, tally)


class _HtmlWriter:
    """A text's visible parts as HTML, so that lists and tables are laid out as those of a page are."""

    def __init__(self, package: zipfile.ZipFile, content: Element, name: str, tally: Tally) -> None:
        self._package, self._name, self._tally = package, name, tally
        self.notes: list[str] = []  # footnotes and endnotes, which follow the text
        self._next_numbers: dict[Element, int] = {}  # for each level of each style of list
        parts = [parse_xml(package.read("styles.xml"))] if "styles.xml" in package.namelist() else []
        self._styles = {
            style.get(f"{STYLE}name"): style
            for part in (*parts, content)
            for style in part.iter(f"{STYLE}style", f"{TEXT}list-style")
        }

    def html(self, element: Element) -> str:
        name = local_name(element)
        if name in _NOT_SHOWN or name.endswith("-source"):  # the template of an index
            return ""
        if (space := white_space(element)) is not None:
            return space
        if reason := self._why_left_out(element):
            self._tally.skip(reason, self._name)
            return ""
        if name == "changed-region":  # an insertion's text is in the body
            return ""
        if name == "note":
            mark = f"[{html.escape(element.findtext(f'{TEXT}note-citation', ''))}]"
            body = self.html(element.find(f"{TEXT}note-body"))
            self.notes.append(body.replace("<p>", f"<p>{mark} ", 1))
            return mark
        if name in ("object", "object-ole"):
            return self._equation(element)
        inner = self._inner_html(element)
        if name == "list":
            first = self._first_number(element)
            return f"<ul>{inner}</ul>" if first is None else f'<ol start="{first}">{inner}</ol>'
        if name == "span" and self._property(element, f"{STYLE}text-position").startswith(("super", "33%")):
            tag = "sup"
        else:
            tag = _HTML_TAGS.get(name, "")
        if tag == "li":  # its paragraph is its line
            inner = inner.replace("<p>", "<div>").replace("</p>", "</div>")
        return f"<{tag}>{inner}</{tag}>" if tag else inner

    def _inner_html(self, element: Element) -> str:
        in_paragraph = local_name(element) in ("p", "h") or element.tag.startswith(TEXT)

        def escaped(text: str | None) -> str:
            if not text or (text.isspace() and ("\n" in text or not in_paragraph)):  # the XML's indentation
                return ""
            return html.escape(text)

        return escaped(element.text) + "".join(self.html(child) + escaped(child.tail) for child in element)

    def _why_left_out(self, element: Element) -> str | None:
        if element.tag == f"{OFFICE}annotation":
            return COMMENTS
        if element.tag == f"{TEXT}changed-region" and element.find(f"{TEXT}deletion") is not None:
            return DELETED_TEXT
        fields = [element, *element.findall(f"{TEXT}hidden-paragraph")]
        displays = element.get(f"{TEXT}display"), self._property(element, f"{TEXT}display")
        if "none" in displays or any(field.get(f"{TEXT}is-hidden") == "true" for field in fields):
            return HIDDEN_TEXT
        return None

    def _property(self, element: Element, key: str) -> str:
        """A property of the element's text, from its style and those that the style is based on."""
        name = element.get(f"{TEXT}style-name")
        for _ in self._styles:  # styles can be based on each other in a circle
            if name is None or (style := self._styles.get(name)) is None:
                break
            properties = style.find(f"{STYLE}text-properties")
            if properties is not None and key in properties.attrib:
                return properties.get(key)
            name = style.get(f"{STYLE}parent-style-name")
        return ""

    def _first_number(self, element: Element) -> int | None:
        """The number of a list's first item. None if its items have bullets."""
        lists = [element, *element.iterancestors(f"{TEXT}list")]
        style = self._styles.get(next(filter(None, (outer.get(f"{TEXT}style-name") for outer in lists)), ""))
        path = f"{TEXT}list-level-style-number[@{TEXT}level='{len(lists)}']"
        if style is None or (level := style.find(path)) is None:
            return None
        first, items = int(level.get(f"{TEXT}start-value", 1)), element.findall(f"{TEXT}list-item")
        if element.get(f"{TEXT}continue-numbering") == "true" or element.get(f"{TEXT}continue-list"):
            first = self._next_numbers.get(level, first)
        if items:
            first = int(items[0].get(f"{TEXT}start-value", first))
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
