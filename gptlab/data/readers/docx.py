"""Word's documents. mammoth reads them, once what it would wrongly show or lose has been dealt with."""

import io
import re
import zipfile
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
from gptlab.data.readers.pages import page_text

_TEXT_PART = re.compile(r"word/(document\d*|footnotes|endnotes)\.xml")
_NOTE_START = re.compile(r'<li id="(?:foot|end)note-[^"]*">(?:<p> ?)?')
_WAY_BACK = re.compile(r' <a href="#[^"]*">↑</a>')  # the link that mammoth ends a footnote with


def docx_text(stream: Stream, tally: Tally) -> str:
    package, etree = open_package(stream, readers.MAX_RECORD_CHARACTERS), library("lxml.etree")
    names = package.namelist()
    hiding = _hiding_styles(parse_xml(package.read("word/styles.xml"))) if "word/styles.xml" in names else {}
    with zipfile.ZipFile(shown := io.BytesIO(), "w") as copy:
        for name in names:
            content = package.read(name) if name.endswith((".xml", ".rels")) else b""
            if _TEXT_PART.fullmatch(name):
                check_elements(stream, content)
                part = parse_xml(content)
                _leave_out(part, hiding, stream.name, tally)
                _spell_out(part)
                content = etree.tostring(part)
            copy.writestr(name, content)
    mammoth = library("mammoth")
    no_images = mammoth.images.img_element(lambda _: {})
    page = mammoth.convert_to_html(shown, convert_image=no_images, include_embedded_style_map=False).value
    numbers = count(1)
    page = _NOTE_START.sub(lambda _: f"<p>[{next(numbers)}] ", _WAY_BACK.sub("", page))
    return page_text(f'<div style="white-space: pre">{page}</div>', stream.name, tally)


def _attribute(element: Element | None, name: str = "val") -> str | None:
    """Strict and transitional files have different namespaces."""
    return (
        None if element is None else element.get(element.tag.replace(f"}}{local_name(element)}", f"}}{name}"))
    )


def _vanishes(owner: Element) -> bool | None:
    """What a run or a style says of itself, if anything."""
    mark = owner.find("{*}rPr/{*}vanish")
    return None if mark is None else _attribute(mark) not in ("0", "false", "off")


def _hiding_styles(styles: Element) -> dict[str | None, bool]:
    """Whether each style hides its text, for those that say so or are based on one that does."""
    by_id = {_attribute(style, "styleId"): style for style in styles.iterfind("{*}style")}
    hiding = {}
    for style_id, style in by_id.items():
        for _ in by_id:  # styles can be based on each other in a circle
            if (vanishes := _vanishes(style)) is not None:
                hiding[style_id] = vanishes
            if vanishes is not None or (style := by_id.get(_attribute(style.find("{*}basedOn")))) is None:
                break
    return hiding


def _is_hidden(run: Element, hiding: dict[str | None, bool]) -> bool:
    if (vanishes := _vanishes(run)) is not None or not hiding:
        return bool(vanishes)
    paragraph = next(run.iterancestors("{*}p"), run)
    styles = (_attribute(run.find("{*}rPr/{*}rStyle")), _attribute(paragraph.find("{*}pPr/{*}pStyle")))
    return next((hiding[style] for style in styles if style and style in hiding), False)


def _leave_out(part: Element, hiding: dict[str | None, bool], name: str, tally: Tally) -> None:
    """Remove hidden text, and count it with all else that is not read."""
    for run in [run for run in part.iter("{*}r") if _is_hidden(run, hiding)]:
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


def _spell_out(part: Element) -> None:
    """Put what mammoth passes over into the elements that it knows."""
    etree, word = library("lxml.etree"), part.tag.removesuffix(local_name(part))
    for tag in ("oMathPara", "oMath"):
        for equation in list(part.iter(f"{{*}}{tag}")):
            run = etree.Element(f"{word}r")
            etree.SubElement(run, f"{word}t").text = omml_text(equation)
            equation.getparent().replace(equation, run)
    for line_end in part.iter(f"{word}cr", f"{word}br"):  # a page's or a column's too
        line_end.tag = f"{word}br"
        line_end.attrib.clear()
    for tab in part.iter(f"{word}ptab"):
        tab.tag = f"{word}tab"
    etree.strip_tags(part, *(f"{word}{tag}" for tag in ("fldSimple", "dir", "bdo", "ruby", "rubyBase")))
    for paragraph in [paragraph for paragraph in part.iter(f"{word}p") if len(paragraph) == 0]:
        paragraph.getparent().remove(paragraph)
