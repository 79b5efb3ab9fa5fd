"""HTML as a browser shows it: parsed by the rules of HTML5, and laid out as lines of text."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import count, repeat
from typing import Any, NamedTuple

import webencodings

from gptlab.data.readers import DELETED_TEXT, HIDDEN_TEXT, MENUS, Tally
from gptlab.data.readers.equations import mathml_text
from gptlab.data.readers.libraries import library

Node = Any  # a node of selectolax, which is imported only when a file needs it

_NOT_TEXT = {
    *("head", "title", "script", "style", "template", "noframes", "noembed", "datalist"),
    *("iframe", "svg", "canvas", "audio", "video"),
}
_PREFORMATTED = {"pre", "xmp", "listing", "plaintext", "textarea"}
# The line ends that set an element apart: two make a blank line.
_LINE_ENDS = {
    **dict.fromkeys(("p", "h1", "h2", "h3", "h4", "h5", "h6", "figure", "table", "hr"), 2),
    **dict.fromkeys(("address", "article", "aside", "blockquote", "caption", "center", "dd", "details"), 1),
    **dict.fromkeys(("dialog", "dir", "div", "dl", "dt", "fieldset", "figcaption", "footer", "form"), 1),
    **dict.fromkeys(("header", "hgroup", "legend", "li", "main", "menu", "nav", "ol", "option", "search"), 1),
    **dict.fromkeys(("section", "summary", "tr", "ul", *_PREFORMATTED), 1),
}
_SPACES = re.compile("[ \t\n\r\f\xa0]+")
_DECLARED_ENCODING = re.compile(
    rb"""<(?:meta\s[^>]*?charset|\?xml\s[^>]*?encoding)\s*=\s*["']?\s*([\w.:-]+)""", re.IGNORECASE
)
_RAISED = str.maketrans("0123456789+-−", "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻")


class _OpenElement(NamedTuple):
    node: Node
    children: Iterator[Node]  # those that are still to be read
    preformatted: bool


def declared_encoding(head: bytes) -> str | None:
    """The legacy encoding that a page declares, as a browser takes it: Latin-1 means cp1252."""
    declared = _DECLARED_ENCODING.search(head[:8192])
    encoding = declared and webencodings.lookup(declared[1].decode())
    if not encoding or encoding.name.startswith(("utf", "replacement", "x-user")):
        return None
    return encoding.codec_info.name


def raised(text: str) -> str:
    """A number in superscript, so that 10³ does not become 103. Words stay as they are."""
    return text.translate(_RAISED) if re.fullmatch(r"\s*[-+−]?\d+\s*", text) else text


def page_text(html: str, name: str, tally: Tally, style_sheets: Iterable[str] = ()) -> str:
    page = library("selectolax.lexbor").LexborHTMLParser(html)
    hidden = _hidden_by_rules(page, [*style_sheets, *(style.text() for style in page.css("style"))])
    layout = _Layout()
    # A stack in place of recursion, since tags that are never closed nest a page thousands deep.
    open_elements = [_OpenElement(page.root, page.root.iter(include_text=True), preformatted=False)]
    while open_elements:
        parent, children, preformatted = open_elements[-1]
        if (node := next(children, None)) is None:
            layout.close(parent)
            open_elements.pop()
        elif node.is_text_node:
            text = node.text_content
            layout.write(raised(text) if _is_raised(parent) else text, preformatted=preformatted)
        elif not node.is_element_node or node.tag in _NOT_TEXT:
            continue
        elif reason := _why_left_out(node, hidden):
            if node.text().strip():
                tally.skip(reason, name)
        elif node.tag == "math":
            layout.write(_equation(node))
        else:
            layout.open(node)
            spacing = _style(node).get("white-space", "pre" if node.tag in _PREFORMATTED else None)
            keeps_spaces = spacing.startswith(("pre", "break")) if spacing else preformatted
            open_elements.append(_OpenElement(node, node.iter(include_text=True), keeps_spaces))
    return layout.text()


def _why_left_out(node: Node, hidden: set[int]) -> str | None:
    if node.tag == "nav" and not node.css_first("main, article, h1"):  # an unclosed nav holds the page
        return MENUS
    if node.tag in ("del", "noscript"):
        return DELETED_TEXT if node.tag == "del" else HIDDEN_TEXT
    if node.tag == "body":  # a body is hidden only until a script has loaded
        return None
    attributes, style = node.attributes, _style(node)
    if style.get("visibility") in ("hidden", "collapse") or style.get("display") == "none":
        return HIDDEN_TEXT
    if "display" in style:  # the element's style shows it, whatever else would hide it
        return None
    is_closed_dialog = node.tag == "dialog" and "open" not in attributes
    has_hidden_attribute = attributes.get("hidden", "until-found") != "until-found"
    return HIDDEN_TEXT if is_closed_dialog or has_hidden_attribute or node.mem_id in hidden else None


def _is_raised(node: Node) -> bool:
    return node.tag == "sup" or (node.tag != "html" and node.parent.tag == "sup")


def _style(node: Node) -> dict[str, str]:
    return _inline_style(node.attributes.get("style") or "")


@lru_cache(1024)
def _inline_style(written: str) -> dict[str, str]:
    return _declarations(written)


def _declarations(css: Any) -> dict[str, str]:
    """The properties in a `style` attribute, or in the tokens between a rule's braces."""
    tinycss2 = library("tinycss2")
    return {
        declaration.lower_name: tinycss2.serialize(declaration.value).strip().lower()
        for declaration in tinycss2.parse_blocks_contents(css)
        if declaration.type == "declaration"
    }


def _hidden_by_rules(page: Node, style_sheets: list[str]) -> set[int]:
    """The elements that a rule hides and that no rule shows, at any size of the window."""
    tinycss2, hidden, shown = library("tinycss2"), set[int](), set[int]()
    rules = [(rule, False) for sheet in style_sheets for rule in tinycss2.parse_stylesheet(sheet)]
    while rules:
        rule, conditional = rules.pop()
        if rule.type == "at-rule" and rule.content:
            rules += [(inner, True) for inner in tinycss2.parse_rule_list(rule.content)]
        elif rule.type == "qualified-rule" and (display := _declarations(rule.content).get("display")):
            with suppress(library("selectolax.lexbor").SelectolaxError):  # a selector that it does not know
                matched = {node.mem_id for node in page.css(tinycss2.serialize(rule.prelude))}
                if display != "none":
                    shown |= matched
                elif not conditional:
                    hidden |= matched
    return hidden - shown


def _equation(node: Node) -> str:
    if node.is_text_node:
        return node.text_content.strip()
    parts = [_equation(child) for child in node.iter(include_text=True) if not child.is_comment_node]
    return mathml_text(node.tag, list(filter(None, parts)))


class _Layout:
    """Spaces and line ends are written only when text follows, so that those of several elements collapse."""

    def __init__(self) -> None:
        self._parts: list[str] = []
        # What goes before the next text: line ends, or else a space, and then a list's or a cell's marker.
        self._line_ends, self._gap, self._marker = 0, "", ""
        self._lists: list[Iterator[str]] = []  # the markers to come, for each open list
        self._cells: list[int] = []  # the count of cells so far, for each open row
        self._cell_is_empty = False

    def open(self, node: Node) -> None:
        tag = node.tag
        if tag == "br" and not self._cell_is_empty:
            self._line_ends = min(2, self._line_ends + 1)
        elif tag in ("ul", "ol"):
            start = node.attributes.get("start") or ""
            numbers = count(int(start) if re.fullmatch("[0-9]{1,9}", start) else 1)
            self._lists.append(map("{}. ".format, numbers) if tag == "ol" else repeat("* "))
        elif tag == "li" and self._lists:
            self._marker = "  " * min(len(self._lists) - 1, 8) + next(self._lists[-1])
        elif tag == "input" and node.attributes.get("type") == "checkbox":
            self.write("☒" if "checked" in node.attributes else "☐")
        elif tag == "q":
            self.write('"')
        if not self._cell_is_empty:
            self._line_ends = max(self._line_ends, _line_ends(node))
        if tag == "tr":
            self._cells.append(0)
        elif tag in ("td", "th") and self._cells:
            if self._cells[-1]:
                self._marker += "| "
                self._gap = " "
            self._cells[-1] += 1
            self._cell_is_empty = True

    def close(self, node: Node) -> None:
        tag = node.tag
        if tag in ("ul", "ol"):
            self._lists.pop()
        elif tag == "q":
            self.write('"')
        elif tag in ("li", "tr"):
            self._marker = ""
        if tag == "tr":
            self._cells.pop()
        if tag in ("td", "th"):  # the cell's row goes on, even after a paragraph
            if not self._cell_is_empty:
                self._line_ends = 0
            self._cell_is_empty = False
        elif not self._cell_is_empty:
            self._line_ends = max(self._line_ends, _line_ends(node))

    def write(self, text: str, *, preformatted: bool = False) -> None:
        spaced = text if preformatted else _SPACES.sub(" ", text)
        words = spaced if preformatted else spaced.strip(" ")
        if not preformatted and spaced.startswith(" "):
            self._gap = " "
        if not words:
            return
        if self._parts:
            last = self._parts[-1]
            written = len(last) - len(last.rstrip("\n"))
            self._parts.append("\n" * (self._line_ends - written) if self._line_ends else self._gap)
        self._parts += [self._marker, words]
        self._line_ends, self._marker, self._cell_is_empty = 0, "", False
        self._gap = " " if not preformatted and spaced.endswith(" ") else ""

    def text(self) -> str:
        text = "".join(self._parts).strip("\n")
        return f"{text}\n" if text else ""


def _line_ends(node: Node) -> int:
    display = _style(node).get("display", "")
    if display.startswith("inline"):
        return 0
    return _LINE_ENDS.get(node.tag, 1 if display in ("block", "flex", "grid") else 0)
