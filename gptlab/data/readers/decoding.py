"""From a stream's bytes to its characters, with `\\n` for every line end."""

import codecs
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TextIO

from gptlab.data.readers import reading
from gptlab.data.readers.reading import NotText, Tally
from gptlab.data.readers.streams import Stream
from gptlab.errors import UserError

# Stands for bytes that cannot be decoded, so that each reader can name their line. No text holds it.
UNDECODABLE = "\udcff"
ENCODING_REMEDY = "Name the file's encoding, as in data.encoding=cp1252, or save it as UTF-8"
HEAD_CHARACTERS = 2**18

codecs.register_error("gptlab", lambda error: (UNDECODABLE, getattr(error, "end", 0)))

_BYTE_ORDER_MARKS = (  # UTF-32's begins with UTF-16's, so it comes first
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_NOT_TEXT = {
    b"PK\x03\x04": "an office document or an e-book",
    b"\xd0\xcf\x11\xe0": "an office document",
    b"%PDF-": "a PDF",
    b"\x89PNG": "an image",
    b"\xff\xd8\xff": "an image",
    b"7z\xbc\xaf": "a 7z archive",
    b"Rar!\x1a": "a RAR archive",
}
_CONTROL_BYTES = re.compile(rb"[\x00-\x06\x10-\x19\x1c-\x1e]")  # those that neither logs nor encodings use


@dataclass(frozen=True)
class Decoded:
    name: str
    codec: str
    head: str  # the first characters, which `file` has yet to give
    file: TextIO

    @property
    def undecodable(self) -> str:
        return f"it is not {self.codec.removesuffix('-sig')} text"

    def lines(self, tally: Tally) -> Iterator[tuple[int, str]]:
        """Numbered from 1, with their ends, and none longer than a record may be."""
        number, limit = 0, reading.MAX_RECORD_CHARACTERS
        while line := self.file.readline(limit + 1):
            number += 1
            if len(line) <= limit or line.endswith("\n"):
                yield number, line.lstrip("\ufeff")  # files that were joined keep their marks
                continue
            tally.bad_row(self.name, f"line {number}", reading.too_long(), "Split it")
            while line and not line.endswith("\n"):
                line = self.file.readline(2**20)


def check_encoding(encoding: str) -> None:
    try:
        if encoding != "auto":
            b"a".decode(encoding, "gptlab")
    except (LookupError, UnicodeError) as error:
        raise UserError(
            f"data.encoding={encoding} is not a text encoding. Try utf-8, cp1252 or shift_jis."
        ) from error


def decode(stream: Stream, encoding: str, tally: Tally) -> Decoded:
    codec = _choose_codec(stream, encoding, tally)
    head = codecs.getincrementaldecoder(codec)("gptlab").decode(stream.head[:HEAD_CHARACTERS])
    file = io.TextIOWrapper(stream.file, encoding=codec, errors="gptlab")
    return Decoded(stream.name, codec, head.replace("\r\n", "\n").replace("\r", "\n").lstrip("\ufeff"), file)


def _choose_codec(stream: Stream, encoding: str, tally: Tally) -> str:
    head = stream.head
    for magic, kind in _NOT_TEXT.items():
        if head.startswith(magic):
            raise NotText(f"{stream.name} is {kind}. Save its text as plain text or CSV, and give that file.")
    for mark, codec in _BYTE_ORDER_MARKS:
        if head.startswith(mark):
            return codec
    given = "utf-8" if encoding == "auto" else codecs.lookup(encoding).name
    if given.startswith(("utf-16", "utf-32")):
        return given if given.endswith("e") else f"{given}-le"
    start = head[:4096]
    stray = 1 + len(start) // 100  # a few are no reason to refuse a text
    if len(_CONTROL_BYTES.findall(start)) > stray or (b"\0" in start and not _is_utf8(start)):
        raise NotText(
            f"{stream.name} is binary, or UTF-16 with no byte order mark. "
            "Give a text file, or data.encoding=utf-16-le."
        )
    # One legacy file among many must not make nonsense of the rest.
    if given != "utf-8" and not stream.alone and not head.isascii() and _is_utf8(head):
        notice = f"Files that are valid UTF-8, such as {stream.name}, are read as that and not as {encoding}."
        tally.notices.setdefault("encoding", notice)
        return "utf-8"
    return given


def _is_utf8(head: bytes) -> bool:
    return UNDECODABLE not in codecs.getincrementaldecoder("utf-8")("gptlab").decode(head)
