"""Word's documents. mammoth reads them, once what it would wrongly show or lose has been dealt with."""

import io
import re
import zipfile
from collections.abc import Iterator
from itertools import count

from gptlab.data import readers
from gptlab.data.readers import COMMENTS, DELETED_TEXT, HIDDEN_TEXT, OBJECTS, Stream, Tally
from gptlab.data.readers.equations import omml_text
from gptlab.data.readers.libraries import (
    Element,
    check_elements,
    library,
    local_name,
    open_package,
    parse_xml,
)
from gptlab.data.readers.numbering import Numbering, attribute
from gptlab.data.readers.pages import page_text

Styles = dict[str | None, Element]  # by their ids

_TEXT_PART = re.compile(r"word/(document\d*|footnotes|endnotes)\.xml")
_NOTE_START = re.compile(r'<li id="(?:foot|end)note-[^"]*">(?:<p>\s*)?')
_WAY_BACK = re.compile(r' <a href="#[^"]*">↑</a>')  # the link that mammoth ends a footnote with


def docx_text(stream: Stream, tally: Tally) -> str:
    package = open_package(stream, readers.MAX_RECORD_CHARACTERS)
    names = package.namelist()
    style_part, numbering_part = (
        parse_xml(package.read(name) if name in names else b"<none/>")
        for name in ("word/styles.xml", "word/numbering.xml")
    )
    styles = {attribute(style, "styleId"): style for style in style_part.iterfind("{*}style")}
    shown = io.BytesIO()  # a copy of the document, with only what Word shows and without its pictures
    with zipfile.ZipFile(shown, "w") as copy:
        for name in names:
            content = package.read(name) if name.endswith((".xml", ".rels")) else b""
            if _TEXT_PART.fullmatch(name):
                check_elements(stream, content)
                part = parse_xml(content)
                _leave_out(part, styles, stream.name, tally)
                _spell_out(part)
                _number_paragraphs(part, styles, Numbering(numbering_part))
                content = library("lxml.etree").tostring(part)
            copy.writestr(name, content)
    mammoth = library("mammoth")
    no_images = mammoth.images.img_element(lambda _: {})
    page = mammoth.convert_to_html(shown, convert_image=no_images, include_embedded_style_map=False).value
    numbers = count(1)
    page = _NOTE_START.sub(lambda _: f"<p>[{next(numbers)}] ", _WAY_BACK.sub("", page))
    return page_text(f'<div style="white-space: pre">{page}</div>', stream.name, tally)


def _with_styles(element: Element, path: str, styles: Styles) -> Iterator[Element]:
    """The style that `path` names in a run or a paragraph, and then those that it is based on."""
    style_id = attribute(element.find(path))
    for _ in styles:  # styles can be based on each other in a circle
        if style_id is None or (style := styles.get(style_id)) is None:
            return
        yield style
        style_id = attribute(style.find("{*}basedOn"))


def _first(elements: list[Element], path: str) -> Element | None:
    """The first match of `path` in these elements. A run or a paragraph overrides its styles this way."""
    return next((found for element in elements if (found := element.find(path)) is not None), None)


def _is_hidden(run: Element, styles: Styles) -> bool:
    paragraph = next(run.iterancestors("{*}p"), run)
    run_styles = _with_styles(run, "{*}rPr/{*}rStyle", styles)
    paragraph_styles = _with_styles(paragraph, "{*}pPr/{*}pStyle", styles)
    mark = _first([run, *run_styles, *paragraph_styles], "{*}rPr/{*}vanish")
    return mark is not None and attribute(mark) not in ("0", "false", "off")


def _leave_out(part: Element, styles: Styles, name: str, tally: Tally) -> None:
    """Remove hidden text, and count it with all else that is not read."""
    for run in list(part.iter("{*}r")):
        is_empty = all(local_name(child) == "rPr" for child in run)
        if is_empty or _is_hidden(run, styles):
            if any(text.text for text in run.iter("{*}t")):
                tally.skip(HIDDEN_TEXT, name)
            run.getparent().remove(run)
    for kind, tags in (
        (DELETED_TEXT, ("delText",)),
        (COMMENTS, ("commentReference",)),
        (OBJECTS, ("OLEObject", "altChunk", "chart", "relIds")),  # the last is SmartArt
    ):
        if found := sum(1 for _ in part.iter(*(f"{{*}}{tag}" for tag in tags))):
            tally.skip(kind, name, found)


def _run(text: str, namespace: str) -> Element:
    """A run with this text. `namespace` is the document's, in braces."""
    etree = library("lxml.etree")
    run = etree.Element(f"{namespace}r")
    etree.SubElement(run, f"{namespace}t").text = text
    return run


def _spell_out(part: Element) -> None:
    """Put what mammoth passes over into the elements that it knows."""
    namespace = part.tag.removesuffix(local_name(part))
    for tag in ("oMathPara", "oMath"):
        for equation in list(part.iter(f"{{*}}{tag}")):
            equation.getparent().replace(equation, _run(omml_text(equation), namespace))
    for line_end in part.iter(f"{namespace}cr", f"{namespace}br"):  # a page's or a column's too
        line_end.tag = f"{namespace}br"
        line_end.attrib.clear()
    for tab in part.iter(f"{namespace}ptab"):
        tab.tag = f"{namespace}tab"
    wrappers = (f"{namespace}{tag}" for tag in ("fldSimple", "dir", "bdo", "ruby", "rubyBase"))
    library("lxml.etree").strip_tags(part, *wrappers)


def _number_paragraphs(part: Element, styles: Styles, numbering: Numbering) -> None:
    """mammoth numbers no heading, and starts a list again after each paragraph that interrupts it."""
    namespace, etree = part.tag.removesuffix(local_name(part)), library("lxml.etree")
    for paragraph in list(part.iter(f"{namespace}p")):
        if len(paragraph) == 0:  # mammoth would take long to find that it is empty
            paragraph.getparent().remove(paragraph)
            continue
        if (properties := paragraph.find("{*}pPr")) is None or properties.find("{*}rPr/{*}del") is not None:
            continue
        with_styles = [paragraph, *_with_styles(paragraph, "{*}pPr/{*}pStyle", styles)]
        list_id, depth = (
            attribute(_first(with_styles, f"{{*}}pPr/{{*}}numPr/{{*}}{key}")) for key in ("numId", "ilvl")
        )
        if (label := numbering.next_label(list_id, int(depth or 0))) is None:
            continue
        etree.strip_elements(properties, f"{namespace}numPr", f"{namespace}pStyle")
        if label and paragraph.find(f".//{namespace}t") is not None:
            properties.addnext(_run(f"{label} ", namespace))
