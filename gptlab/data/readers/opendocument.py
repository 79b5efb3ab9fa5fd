"""What LibreOffice's texts (odt) and spreadsheets (ods) have in common."""

import zipfile

from gptlab.data.readers import Stream
from gptlab.data.readers.libraries import (
    Element,
    locked,
    parse_xml,
    too_large,
)

# XML namespaces, as lxml puts them before a tag's name.
OFFICE, TEXT, TABLE, STYLE = (
    f"{{urn:oasis:names:tc:opendocument:xmlns:{name}:1.0}}" for name in ("office", "text", "table", "style")
)


def read_content(stream: Stream, package: zipfile.ZipFile, limit: int) -> Element:
    manifest = "META-INF/manifest.xml"
    if manifest in package.namelist() and b"encryption-data" in package.read(manifest):
        raise locked(stream)
    content = parse_xml(package.read("content.xml"))
    if sum(map(_spaces, content.iter(f"{TEXT}s"))) > limit:
        raise too_large(stream, limit)
    return content


def _spaces(element: Element) -> int:
    return max(0, int(element.get(f"{TEXT}c", 1)))


def white_space(element: Element) -> str | None:
    """What the element stands for, if that is spaces, a tab or a line end."""
    if element.tag == f"{TEXT}s":
        return " " * _spaces(element)
    return {f"{TEXT}tab": "\t", f"{TEXT}line-break": "\n"}.get(element.tag)
