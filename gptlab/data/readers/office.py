"""What people write in: spreadsheets as cells, and documents, e-books and web pages as their text."""

import logging
import re
import zipfile
from collections.abc import Iterator
from unicodedata import normalize

from gptlab.data import readers
from gptlab.data.readers import NotText, Stream, Tally, listed
from gptlab.data.readers.docx import docx_text
from gptlab.data.readers.epub import epub_text
from gptlab.data.readers.file_names import suffix_of
from gptlab.data.readers.libraries import faults, library, too_large, whole_text
from gptlab.data.readers.ods import ods_sheets
from gptlab.data.readers.odt import odt_text
from gptlab.data.readers.pages import declared_encoding, page_text
from gptlab.data.readers.rtf import rtf_text
from gptlab.data.readers.streams import seekable
from gptlab.data.readers.table_layout import TableRow
from gptlab.data.readers.xlsx import xlsx_sheets
from gptlab.errors import UserError

SPREADSHEETS = ("xlsx", "ods")
_MEDIA_TYPES = {
    b"application/epub+zip": "epub",
    b"application/vnd.oasis.opendocument.text": "odt",
    b"application/vnd.oasis.opendocument.spreadsheet": "ods",
}
_PAGE_START = re.compile(rb"(\xef\xbb\xbf)?\s*(<\?xml[^>]*>\s*)?<(!doctype html|html)\b", re.IGNORECASE)
_LIGATURES = re.compile("[\ufb00-\ufb06]")  # ﬁ and the like, which a typesetter put in


def kind_of(stream: Stream, *, markup: bool) -> str | None:
    """The kind of document or spreadsheet, or None. HTML and RTF count as one only with `markup`."""
    head, suffix = stream.head, suffix_of(stream.name)
    if head.startswith(b"PK\x03\x04"):
        with faults(stream, "zip"), zipfile.ZipFile(stream.file) as archive:
            names = archive.namelist()
            if "mimetype" in names:
                with archive.open("mimetype") as file:
                    return _MEDIA_TYPES.get(file.read(100).strip().partition(b"-")[0])
        folders = {name.partition("/")[0] for name in names}
        if "word" in folders:
            return "docx"
        return "xlsx" if "xl/workbook.xml" in names else None
    if head[:1024].lstrip().startswith(b"%PDF-"):
        return "PDF"
    if markup and re.match(rb"(\xef\xbb\xbf)?\s*\{\\rtf1\\", head):
        return "RTF"
    # A page's start is no sign in a file of PHP or Markdown, which stay as they are.
    is_page = suffix in (".html", ".htm", ".xhtml") or (suffix in ("", ".txt") and _PAGE_START.match(head))
    return "HTML" if markup and is_page else None


def text_of(stream: Stream, kind: str, encoding: str, tally: Tally) -> str:
    with faults(stream, kind):
        if kind == "HTML":
            page = whole_text(stream, declared_encoding(stream.head) or encoding, tally)
            return page_text(page, stream.name, tally)
        if kind == "RTF":
            return rtf_text(whole_text(stream, encoding, tally), stream.name, tally)
        return {"PDF": _pdf_text, "docx": docx_text, "odt": odt_text, "epub": epub_text}[kind](stream, tally)


def sheets(stream: Stream, kind: str, tally: Tally) -> Iterator[tuple[str, Iterator[TableRow]]]:
    """Each visible sheet's title, and its rows as the spreadsheet shows them."""
    found = xlsx_sheets(stream) if kind == "xlsx" else ods_sheets(stream)
    refusal: type[UserError] = NotText
    while True:
        with faults(stream, kind, refusal):
            title, sheet = next(found, (None, None))
        if title is None:
            return
        if sheet:
            yield title, sheet.shown_rows(tally)
            refusal = UserError  # it is too late to skip the file: some rows have been used
        else:
            name = f"{stream.name}, sheet {title}"
            tally.skip_file("hidden sheets", name, f"{name} is hidden. To train on it, show it.")


def _pdf_text(stream: Stream, tally: Tally) -> str:
    logging.getLogger("pypdf").setLevel(logging.CRITICAL)  # pypdf logs each flaw that it works round
    pages, size = list[str](), 0
    with seekable(stream) as file:
        for page in library("pypdf").PdfReader(file).pages:
            pages.append(page.extract_text().replace("\0", "").strip())
            size += len(pages[-1])
            if size > readers.MAX_RECORD_CHARACTERS:
                raise too_large(stream, readers.MAX_RECORD_CHARACTERS)
    if not size:
        raise NotText(f"{stream.name} is a PDF with no text, as a scan is. Add that with an OCR program.")
    if blank := [str(number) for number, text in enumerate(pages, 1) if not text]:
        message = (
            f"{stream.name} has no text on page {listed(blank)}. If those are scans, use an OCR program."
        )
        tally.skip_file("pages with no text", stream.name, message)
    return _LIGATURES.sub(lambda found: normalize("NFKC", found[0]), "\n".join(filter(None, pages))) + "\n"
