"""What the readers of documents share: libraries and their faults, limits, and zipped XML."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gptlab.data import readers
from gptlab.data.readers import NotText, Stream, Tally
from gptlab.data.readers.decoding import Decoded
from gptlab.errors import UserError, one_line
from gptlab.extras import require

Element = Any  # an element of lxml, which is imported only when a file needs it

MAX_ELEMENTS = 2_000_000  # in a document's XML, which is some thousands of pages


def library(name: str) -> Any:
    return require(name, "Reading documents and spreadsheets", extra="documents")


@contextmanager
def faults(stream: Stream, kind: str, refusal: type[UserError] = NotText) -> Iterator[None]:
    """Turn a library's error about a file of this kind into one message."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:  # each library has its own kinds of error
        name = type(error).__name__
        if name == "FileNotDecryptedError":
            raise locked(stream) from error
        if name == "LimitReachedError":
            raise too_large(stream, readers.MAX_RECORD_CHARACTERS) from error
        raise refusal(
            f"{stream.name} is damaged or cut short ({kind}: {one_line(error)[:200]}). Save or copy it again."
        ) from error


def locked(stream: Stream) -> NotText:
    return NotText(f"{stream.name} needs a password. Save a copy that has none.")


def too_large(stream: Stream, limit: int, unit: str = "characters") -> UserError:
    return UserError(
        f"{stream.name} holds more than the limit of {limit:,} {unit}. Split it, or save it as plain text "
        "or CSV."
    )


def open_package(stream: Stream, limit: int) -> zipfile.ZipFile:
    """A zipped document, checked by its listed sizes. `zipfile` unpacks no more than a part's listed size."""
    package = zipfile.ZipFile(stream.file)
    parts = package.infolist()
    if any(part.flag_bits & 1 for part in parts):  # encrypted
        raise locked(stream)
    # Pictures and fonts hardly shrink, so they do not count against the text.
    if sum(part.file_size for part in parts if part.file_size > 1.5 * part.compress_size) > limit:
        raise too_large(stream, limit)
    return package


def check_elements(stream: Stream, xml: bytes) -> None:
    """A document takes time for each element, even for one that holds no text."""
    if xml.count(b"<") - xml.count(b"</") > MAX_ELEMENTS:
        raise too_large(stream, MAX_ELEMENTS, "paragraphs, styles and other elements")


def parse_xml(xml: bytes, *, recover: bool = False) -> Element:
    etree = library("lxml.etree")
    options = {"resolve_entities": False, "remove_comments": True, "remove_pis": True, "huge_tree": True}
    return etree.fromstring(xml, etree.XMLParser(recover=recover, **options))


def local_name(element: Element) -> str:
    return str(element.tag).rpartition("}")[2]


def whole_text(stream: Stream, encoding: str, tally: Tally) -> str:
    decoded = Decoded(stream, encoding)
    text = decoded.file.read(readers.MAX_RECORD_CHARACTERS + 1)
    if len(text) > readers.MAX_RECORD_CHARACTERS:
        raise too_large(stream, readers.MAX_RECORD_CHARACTERS)
    return decoded.checked(text, 1, tally)
