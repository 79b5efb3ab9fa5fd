"""E-books: their pages, in the reading order that the package lists."""

import html
import io
import posixpath
import re
from urllib.parse import unquote

from gptlab.data import readers
from gptlab.data.readers import NotText, Stream, Tally
from gptlab.data.readers.libraries import open_package, parse_xml, whole_text
from gptlab.data.readers.pages import declared_encoding, page_text

# XHTML may write <title/>, which a parser of HTML would never close.
_SELF_CLOSED = re.compile(r"<(?!br\b)([A-Za-z][\w:-]*)((?:\s[^<>]*)?)/>")
_CDATA = re.compile(r"<!\[CDATA\[(.*?)\]\]>", re.DOTALL)


def epub_text(stream: Stream, tally: Tally) -> str:
    book = open_package(stream, readers.MAX_RECORD_CHARACTERS)
    if "META-INF/rights.xml" in book.namelist():
        raise NotText(f"{stream.name} is locked by DRM. Give a copy that is not.")
    container = parse_xml(book.read("META-INF/container.xml"), recover=True)
    package_path = container.find(".//{*}rootfile").get("full-path")
    package = parse_xml(book.read(package_path), recover=True)
    paths = {
        item.get("id"): posixpath.normpath(
            posixpath.join(posixpath.dirname(package_path), unquote(item.get("href", "")))
        )
        for item in package.iterfind(".//{*}item")
        if not item.get("media-type", "").startswith("image/")
    }
    styles = {
        posixpath.basename(path): book.read(path).decode(errors="replace")
        for path in book.namelist()
        if path.endswith(".css")
    }
    order = (reference.get("idref") for reference in package.iterfind(".//{*}itemref"))
    texts = []
    for path in dict.fromkeys(paths[item] for item in order if item in paths):
        name, content = f"{stream.name}/{path}", book.read(path)
        encoding = declared_encoding(content) or "utf-8"
        page = whole_text(Stream(name, content, io.BytesIO(content)), encoding, tally)
        page = _SELF_CLOSED.sub(r"<\1\2></\1>", _CDATA.sub(lambda data: html.escape(data[1]), page))
        linked = [sheet for file_name, sheet in styles.items() if file_name in page]
        texts.append(page_text(page, name, tally, linked))
    return "\n".join(filter(None, texts))
