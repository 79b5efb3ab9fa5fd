"""From a stream's bytes to its characters, with `\\n` for every line end."""

import codecs
import io
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import webencodings

from gptlab.data import readers
from gptlab.data.readers import BAD_BYTES, ENCODING_REMEDY, MEND, NotText, Stream, Tally, as_file
from gptlab.errors import UserError

# Stands for bytes that cannot be decoded, so that each reader can name their line. No text holds it.
UNDECODABLE = "\udcff"
_BLOCK_BYTES = 2**18

codecs.register_error("gptlab", lambda error: (UNDECODABLE, getattr(error, "end", 0)))


class Line(NamedTuple):
    number: int  # from 1
    text: str  # with its line end


def codec_named(encoding: str) -> str:
    """Python's name for the value of `data.encoding`."""
    if encoding == "auto":
        return "utf-8"
    try:
        b"a".decode(encoding, "gptlab")  # Python also knows codecs that give no text, such as hex
    except (LookupError, UnicodeError) as error:
        raise UserError(
            f"data.encoding={encoding} is not a text encoding. Try utf-8, cp1252 or shift_jis."
        ) from error
    codec = codecs.lookup(encoding).name
    return f"{codec}-le" if codec in ("utf-16", "utf-32") else codec.removesuffix("-sig")


class Decoded:
    """A stream as text: in the encoding of its byte order mark, or else in `encoding`. Nothing is guessed."""

    def __init__(self, stream: Stream, encoding: str) -> None:
        self.name, codec = stream.name, codec_named(encoding)
        named = webencodings.Encoding(codec, codecs.lookup(codec))
        blocks, used = webencodings.iter_decode(_blocks(stream, codec), named, errors="gptlab")
        self.codec: str = used.name
        head = next(blocks, "")
        if self._is_binary(head[:4096]):
            raise NotText(
                f"{self.name} is binary, UTF-32, or UTF-16 with no byte order mark. If it is text, save it "
                "as UTF-8; for such UTF-16, data.encoding also takes utf-16-le or utf-16-be."
            )
        # The remedy for bytes that cannot be decoded. Where the encoding is beyond doubt, they are damage.
        has_byte_order_mark = used is not named
        self.remedy = MEND if has_byte_order_mark or _is_utf8(stream.head) else ENCODING_REMEDY
        # A copy of the first characters. `file` still starts at the beginning.
        self.head = head.replace("\r\n", "\n").replace("\r", "\n").lstrip("\ufeff")
        content = as_file(block.encode(errors="surrogatepass") for block in chain([head], blocks))
        self.file = io.TextIOWrapper(content, encoding="utf-8", errors="surrogatepass")

    def _is_binary(self, start: str) -> bool:
        """NUL marks a file as binary, as it does for git and grep. A stray one in valid Unicode does not."""
        is_valid = start.isascii() or (self.codec.startswith("utf") and UNDECODABLE not in start)
        allowed = 1 + len(start) // 100 if is_valid else 0
        return start.startswith("\0") or start.count("\0") > allowed

    @property
    def undecodable(self) -> str:
        return f"it is not {self.codec} text"

    def checked(self, chunk: str, first_line: int, tally: Tally) -> str:
        """A chunk of plain text, without the characters that could not be decoded if those are skipped."""
        if UNDECODABLE not in chunk:
            return chunk
        line = first_line + chunk.count("\n", 0, chunk.index(UNDECODABLE))
        why = f"{self.name}, line {line}: {self.undecodable}"
        if not tally.skip_bad_rows:
            skipping = f", or give data.skip_bad_rows=true to skip {BAD_BYTES}"
            raise UserError(f"{why}. {self.remedy}{skipping if self.remedy == MEND else ''}.")
        tally.skip(BAD_BYTES, why, chunk.count(UNDECODABLE))
        return chunk.replace(UNDECODABLE, "")

    def lines(self, tally: Tally) -> Iterator[Line]:
        """The file's lines. One that is longer than a record may be is reported as a broken row."""
        number, limit = 0, readers.MAX_RECORD_CHARACTERS
        while line := self.file.readline(limit + 1):
            number += 1
            if len(line) <= limit or line.endswith("\n"):
                yield Line(number, line.lstrip("\ufeff"))  # files that were joined keep byte order marks
                continue
            tally.bad_row(self.name, f"line {number}", readers.too_long(), "Split it")
            while line and not line.endswith("\n"):
                line = self.file.readline(2**20)


def _blocks(stream: Stream, codec: str) -> Iterator[bytes]:
    """Most legacy encodings decode UTF-8 without an error, into garbage, so that is refused here."""
    checked = codec == "utf-8" or stream.head.startswith(codecs.BOM_UTF8)
    # In these encodings even ASCII would be garbled, and a real line end comes with a NUL.
    is_wide = codec.startswith(("utf-16", "utf-32"))
    while block := stream.file.read(_BLOCK_BYTES):
        if not checked and (is_wide or not block.isascii()):
            checked = True
            if _is_utf8(block) or (block.isascii() and b"\n" in block and b"\0" not in block):
                raise UserError(
                    f"{stream.name} is UTF-8, and would be garbled as {codec}. Save it as UTF-8 with a byte "
                    "order mark (BOM), or save all the files as UTF-8 and name no other encoding."
                )
        yield block


def _is_utf8(content: bytes) -> bool:
    """Whether most of the characters beyond ASCII are valid UTF-8."""
    text = content.decode("utf-8", "replace")
    beyond_ascii = len(text) - len(text.encode("ascii", "ignore"))
    return beyond_ascii > 2 * text.count("\ufffd")
