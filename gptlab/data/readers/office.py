"""What people write in: spreadsheets as cells, and documents, e-books and web pages as their text."""

import datetime
import io
import logging
import posixpath
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import ROUND_HALF_UP, Context, Decimal
from functools import lru_cache
from html.entities import name2codepoint
from typing import IO, Any
from unicodedata import normalize
from urllib.parse import unquote

from charset_normalizer.utils import any_specified_encoding

from gptlab.data import readers
from gptlab.data.readers import NotText, Stream, Tally, listed
from gptlab.data.readers.decoding import Decoded
from gptlab.data.readers.streams import seekable, suffix_of
from gptlab.data.readers.tables import Cells
from gptlab.errors import UserError, one_line
from gptlab.extras import require

SPREADSHEETS = ("xlsx", "ods")
_MEDIA_TYPES = {
    b"application/epub+zip": "epub",
    b"application/vnd.oasis.opendocument.text": "odt",
    b"application/vnd.oasis.opendocument.spreadsheet": "ods",
}
_PAGE_START = re.compile(rb"(\xef\xbb\xbf)?\s*(<\?xml[^>]*>\s*)?<(!doctype html|html)\b", re.IGNORECASE)
_WAY_BACK = re.compile(r' <a href="#[^"]*">↑</a>')  # the link that mammoth ends a footnote with
_CELL_END = "\ufdd0"  # a noncharacter, which no text holds
_LIGATURES = re.compile("[\ufb00-\ufb06]")  # ﬁ and the like, which a typesetter put in
_MOST_ROWS, _MOST_COLUMNS = 2**20, 2**14  # those of a sheet in Excel and Calc
# A number format with one plain number in it: what comes before, its digits, its decimals, and what follows.
_LITERAL = r'(?:"[^"]*"|\\.|\[[^]]*\]|[_*].|[^0#?@/Ee"\\[])*'
_NUMBER_FORMAT = re.compile(rf"({_LITERAL}?)([#,]*0+|#[#,]*)(?:\.(0*#*))?({_LITERAL})")


def kind_of(stream: Stream, *, markup: bool) -> str | None:
    """None if it is none of these. Without `markup`, HTML and RTF are left as they are written."""
    head, suffix = stream.head, suffix_of(stream.name)
    if head.startswith(b"PK\x03\x04"):
        with _faults(stream, "zip"), zipfile.ZipFile(stream.file) as archive:
            names = archive.namelist()
            if "mimetype" in names:
                with archive.open("mimetype") as file:
                    return _MEDIA_TYPES.get(file.read(100).strip().partition(b"-")[0])
        folders = {name.partition("/")[0] for name in names}
        return "docx" if "word" in folders else "xlsx" if "xl/workbook.xml" in names else None
    if head[:1024].lstrip().startswith(b"%PDF-"):
        return "PDF"
    if markup and re.match(rb"(\xef\xbb\xbf)?\s*\{\\rtf1\\", head):
        return "RTF"
    # A page's start is no sign in a file of PHP or Markdown, which stay as they are.
    page = suffix in (".html", ".htm", ".xhtml") or (suffix in ("", ".txt") and _PAGE_START.match(head))
    return "HTML" if markup and page else None


def text_of(stream: Stream, kind: str, encoding: str, tally: Tally) -> str:
    with _faults(stream, kind):
        if kind == "PDF":
            return _pdf_text(stream, tally)
        if kind == "HTML":
            return _page_text(_whole(stream, any_specified_encoding(stream.head) or encoding, tally))
        if kind == "RTF":
            return _library("striprtf.striprtf").rtf_to_text(
                _whole(stream, encoding, tally), errors="replace"
            )
        _check_size(stream, readers.MAX_RECORD_CHARACTERS)
        if kind == "epub":
            return "\n".join(filter(None, map(_page_text, _chapters(stream.file))))
        if kind == "odt":
            return _odt_text(_library("odfdo").Document(io.BytesIO(stream.file.read())))
        mammoth = _library("mammoth")
        no_images = mammoth.images.img_element(lambda _: {})
        page = mammoth.convert_to_html(io.BytesIO(stream.file.read()), convert_image=no_images).value
        return _page_text(f'<div style="white-space: pre">{_WAY_BACK.sub("", page)}</div>')


def sheets(stream: Stream, kind: str, tally: Tally) -> Iterator[tuple[str, Iterator[Cells]]]:
    """Each visible sheet's title, and its rows as the spreadsheet shows them."""

    def filled(rows: Iterator[Cells]) -> Iterator[Cells]:
        with _faults(stream, kind, UserError):  # it is too late to skip it: some rows have been used
            for number, cells in rows:
                while cells and not cells[-1].strip():
                    cells.pop()
                yield from [(number, cells)] * bool(cells)

    with _faults(stream, kind):
        _check_size(stream, 4 * readers.MAX_RECORD_CHARACTERS)
        found = _xlsx_sheets(stream, tally) if kind == "xlsx" else _ods_sheets(stream, tally)
    for title, visible, rows in found:
        if visible:
            yield title, filled(rows)
        else:
            name = f"{stream.name}, sheet {title}"
            tally.skip_file("hidden sheets", name, f"{name} is hidden. To train on it, show it.")


def _library(name: str) -> Any:
    logging.getLogger(name).setLevel(logging.CRITICAL)  # pypdf tells of each flaw that it works round
    return require(name, "Reading documents and spreadsheets", extra="documents")


@contextmanager
def _faults(stream: Stream, kind: str, refusal: type[UserError] = NotText) -> Iterator[None]:
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:  # each library has its own
        name = type(error).__name__
        if name == "FileNotDecryptedError":
            raise NotText(f"{stream.name} needs a password. Save a copy that has none.") from error
        if name == "LimitReachedError":
            raise _too_large(stream, readers.MAX_RECORD_CHARACTERS) from error
        raise refusal(
            f"{stream.name} is damaged or cut short ({kind}: {one_line(error)[:200]}). Save or copy it again."
        ) from error


def _too_large(stream: Stream, limit: int) -> UserError:
    return UserError(
        f"{stream.name} holds more than the limit of {limit:,} characters. Split it, or save it as plain "
        "text or CSV."
    )


def _check_size(stream: Stream, limit: int) -> None:
    """The libraries unpack parts whole. `zipfile` gives no more of one than the size that is listed."""
    with zipfile.ZipFile(stream.file) as archive:
        parts = archive.infolist()
    if any(part.flag_bits & 1 for part in parts):
        raise NotText(f"{stream.name} needs a password. Save a copy that has none.")
    # Pictures and fonts hardly shrink, so they do not count against the text.
    if sum(part.file_size for part in parts if part.file_size > 1.5 * part.compress_size) > limit:
        raise _too_large(stream, limit)
    stream.file.seek(0)


def _whole(stream: Stream, encoding: str, tally: Tally) -> str:
    # Browsers read a page that says Latin-1 or ASCII as cp1252, and so its author saw it.
    decoded = Decoded(stream, "cp1252" if encoding in ("latin_1", "ascii") else encoding, tally)
    text = decoded.file.read(readers.MAX_RECORD_CHARACTERS + 1)
    if len(text) > readers.MAX_RECORD_CHARACTERS:
        raise _too_large(stream, readers.MAX_RECORD_CHARACTERS)
    return decoded.checked(text, 1, tally)


def _page_text(html: str) -> str:
    text = _library("inscriptis").get_text(html, _page_style())
    lines = (line.rstrip(f" {_CELL_END}").split(_CELL_END) for line in text.split("\n"))
    text = "\n".join(" | ".join(map(str.strip, cells)) if cells[1:] else cells[0] for cells in lines)
    return (text := re.sub(r"\n{3,}", "\n\n", text).strip("\n")) and text + "\n"


@lru_cache(1)
def _page_style() -> Any:
    """Tables are read row by row. Drawn side by side, the columns of a page's layout would be mixed up."""
    element = _library("inscriptis.model.html_element").HtmlElement
    display = _library("inscriptis.html_properties").Display
    css = _library("inscriptis.css_profiles").CSS_PROFILES["strict"] | {
        **dict.fromkeys(("section", "dt", "dd", "tr", "caption", "summary"), element(display=display.block)),
        **dict.fromkeys(("nav", "noscript", "template", "svg"), element(display=display.none)),
        **dict.fromkeys(("td", "th"), element(display=display.inline, suffix=_CELL_END)),
        "table": element(display=display.block, margin_before=1, margin_after=1),
    }
    undrawn = dict.fromkeys(("table", "tr", "td", "th"), lambda *_: None)
    handlers = _library("inscriptis.model.tag").CustomHtmlTagHandlerMapping(undrawn, undrawn)
    return _library("inscriptis.model.config").ParserConfig(css, custom_html_tag_handler_mapping=handlers)


def _chapters(file: IO[bytes]) -> Iterator[str]:
    """An e-book's pages, in the reading order that its package lists."""
    etree = _library("lxml.etree")
    parser = etree.XMLParser(resolve_entities=False, recover=True)
    with zipfile.ZipFile(file) as book:
        if "META-INF/rights.xml" in book.namelist():
            raise ValueError("it is locked by DRM")
        container = etree.fromstring(book.read("META-INF/container.xml"), parser)
        path = container.find(".//{*}rootfile").get("full-path")
        package = etree.fromstring(book.read(path), parser)
        items = {item.get("id"): item.get("href") for item in package.iterfind(".//{*}item")}
        for href in dict.fromkeys(items[own.get("idref")] for own in package.iterfind(".//{*}itemref")):
            page = book.read(posixpath.normpath(posixpath.join(posixpath.dirname(path), unquote(href))))
            # XHTML may write <title/>, which a parser of HTML would never close.
            yield etree.tostring(etree.fromstring(_named_entities(page), parser), method="c14n2").decode()


def _named_entities(page: bytes) -> bytes:
    """XML knows five of HTML's names for characters."""
    return re.sub(
        rb"&(\w+);", lambda m: b"&#%d;" % n if (n := name2codepoint.get(m[1].decode())) else m[0], page
    )


def _odt_text(document: Any) -> str:
    body = document.body
    for aside in body.get_elements(".//office:annotation | .//text:tracked-changes"):
        aside.delete()
    for link in body.get_elements(".//text:a"):  # which would be written as Markdown
        link.tag = "text:span"
    blocks = body.get_elements(".//text:p | .//text:h")
    for inner in body.get_elements(
        ".//text:p//text:p | .//text:h//text:p"
    ):  # footnotes, which follow their text
        inner.delete()
    return "\n\n".join(filter(str.strip, (block.inner_text for block in blocks))) + "\n"


def _pdf_text(stream: Stream, tally: Tally) -> str:
    pages, size = list[str](), 0
    with seekable(stream) as file:
        for page in _library("pypdf").PdfReader(file).pages:
            pages.append(page.extract_text().replace("\0", "").strip())
            if (size := size + len(pages[-1])) > readers.MAX_RECORD_CHARACTERS:
                raise _too_large(stream, readers.MAX_RECORD_CHARACTERS)
    if not size:
        raise NotText(f"{stream.name} is a PDF with no text, as a scan is. Add that with an OCR program.")
    if blank := [str(number) for number, text in enumerate(pages, 1) if not text]:
        message = (
            f"{stream.name} has no text on page {listed(blank)}. If those are scans, use an OCR program."
        )
        tally.skip_file("pages with no text", stream.name, message)
    return _LIGATURES.sub(lambda own: normalize("NFKC", own[0]), "\n".join(filter(None, pages))) + "\n"


def _xlsx_sheets(stream: Stream, tally: Tally) -> list[tuple[str, bool, Iterator[Cells]]]:
    def shown(cell: Any) -> str:
        if cell.data_type == "e":
            return _error_cell(cell.value, stream, tally)
        if isinstance(cell.value, datetime.date):
            tally.notices.setdefault("dates", f"The dates in {stream.name} are written as in 2025-12-31.")
        elif (
            cell.data_type == "n"
            and not _NUMBER_FORMAT.fullmatch(shape := cell.number_format.partition(";")[0])
            and shape not in ("General", "@")
        ):
            tally.notices.setdefault(
                "numbers", f"Numbers in {stream.name} with the format {shape} are written as plain numbers."
            )
        return _cell_text(cell.value, cell.number_format)

    def rows(sheet: Any) -> Iterator[Cells]:
        sheet.reset_dimensions()  # some programs write them wrong, and the rest would be lost
        for number, cells in enumerate(sheet.iter_rows(), 1):
            yield number, ["" if cell.value is None else shown(cell) for cell in cells]

    warnings.filterwarnings("ignore", module="openpyxl")  # of styles and extensions, which hold no cell
    book = _library("openpyxl").load_workbook(stream.file, read_only=True, data_only=True)
    return [(sheet.title, sheet.sheet_state == "visible", rows(sheet)) for sheet in book.worksheets]


def _error_cell(text: str, stream: Stream, tally: Tally) -> str:
    tally.notices.setdefault(
        "errors", f"Cells with errors, such as {text} in {stream.name}, are read as empty."
    )
    return ""


def _cell_text(value: Any, number_format: str) -> str:
    """xlsx stores a number apart from how it is shown: 0.5 may be 50%, and 7 may be 007."""
    if isinstance(value, str):
        return re.sub("_x(00[01][0-9A-F]|005F)_", lambda escape: chr(int(escape[1], 16)), value)
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime | datetime.time):
        text = str(value.replace(microsecond=0)).removesuffix(" 00:00:00")
        return text.removesuffix(":00") if "s" not in number_format.lower() else text
    if not isinstance(value, int | float):
        return str(value)
    plain = str(value) if isinstance(value, int) else f"{value:.15g}"  # the digits that a spreadsheet keeps
    if not (found := _NUMBER_FORMAT.fullmatch(number_format.partition(";")[0])):
        return plain
    before, digits, decimals, after = found.groups("")
    percent = "%" in re.sub(r'"[^"]*"|\\.', "", before + after)
    number = abs(Decimal(plain)) * (100 if percent else 1)
    number = number.quantize(Decimal(10) ** -len(decimals), ROUND_HALF_UP, Context(prec=400))
    whole, _, fraction = f"{number:f}".partition(".")
    whole = f"{int(whole):,}" if "," in digits else whole.zfill(digits.count("0"))
    fraction = fraction.rstrip("0").ljust(decimals.count("0"), "0")
    before, after = (
        re.sub(r'"([^"]*)"|\\(.)|\[\$([^]-]*)[^]]*\]|\[[^]]*\]|[_*].', r"\1\2\3", own)
        for own in (before, after)
    )
    return f"{'-' * (value < 0)}{before}{whole}{'.' * bool(fraction)}{fraction}{after}".strip()


def _ods_sheets(stream: Stream, tally: Tally) -> list[tuple[str, bool, Iterator[Cells]]]:
    """A cell holds the text that it shows. A run of equal cells or rows is stored once, with a count."""

    def rows(table: Any) -> Iterator[Cells]:
        number, size = 1, 0
        for row in table.get_elements(".//table:table-row"):
            cells, empty = list[str](), 0
            for cell in row.get_elements("table:table-cell | table:covered-table-cell"):
                count = min(cell.repeated or 1, _MOST_COLUMNS)
                text = "\n".join(own.inner_text for own in cell.get_elements("text:p"))
                if cell.get_attribute("calcext:value-type") == "error":
                    text = _error_cell(text, stream, tally)
                elif cell.type not in (None, "string"):  # a number's format may pad it
                    text = text.strip()
                cells, empty = (
                    ([*cells, *[""] * empty, *[text] * count], 0) if text else (cells, empty + count)
                )
            count = min(row.repeated or 1, _MOST_ROWS)
            if (size := size + count * sum(map(len, cells))) > 4 * readers.MAX_RECORD_CHARACTERS:
                raise _too_large(stream, 4 * readers.MAX_RECORD_CHARACTERS)
            yield from ((number + copy, list(cells)) for copy in range(count if cells else 0))
            number += count

    document = _library("odfdo").Document(io.BytesIO(stream.file.read()))
    hidden = document.content.xpath(
        "//style:style[style:table-properties/@table:display='false']/@style:name"
    )
    return [(table.name, table.style not in hidden, rows(table)) for table in document.body.tables]
