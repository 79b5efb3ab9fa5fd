"""From a stream's bytes to its characters, with `\\n` for every line end."""

import codecs
import io
import math
from collections.abc import Iterator
from itertools import chain, islice, pairwise

import charset_normalizer

from gptlab.data import readers
from gptlab.data.readers import BAD_BYTES, ENCODING_REMEDY, MEND, NotText, Stream, Tally, as_file
from gptlab.errors import UserError

# Stands for bytes that cannot be decoded, so that each reader can name their line. No text holds it.
UNDECODABLE = "\udcff"
_BLOCK_BYTES, _HEAD_BLOCKS = 2**13, 32

codecs.register_error("gptlab", lambda error: (UNDECODABLE, getattr(error, "end", 0)))


def codec_named(encoding: str) -> str:
    """Python's name for the value of `data.encoding`."""
    try:
        b"a".decode(encoding := "utf-8" if encoding == "auto" else encoding, "gptlab")
    except (LookupError, UnicodeError) as error:
        raise UserError(
            f"data.encoding={encoding} is not a text encoding. Try utf-8, cp1252 or shift_jis."
        ) from error
    codec = codecs.lookup(encoding).name
    return f"{codec}-le" if codec in ("utf-16", "utf-32") else codec.removesuffix("-sig")


def _unicode_codec(sample: bytes) -> str | None:
    """The Unicode encoding that these bytes are in, if any, however odd the text looks."""
    # The library decodes strictly. But a full sample may end inside a character, and a byte order mark holds
    # even if damage follows it.
    whole = range(len(sample), len(sample) - (4 if len(sample) == 2 * _BLOCK_BYTES else 1), -1)
    for size in (*whole, 4, 3, 2):
        match = charset_normalizer.from_bytes(
            sample[:size], steps=1, threshold=math.inf, cp_isolation=["utf_8", "utf_16", "utf_32"]
        ).best()
        if match is not None and (match.bom or size in whole):
            return codecs.lookup(match.encoding).name
    return None


class Decoded:
    """A stream as text: in the Unicode encoding that it proves to be in, and else in `encoding`."""

    def __init__(self, stream: Stream, encoding: str, tally: Tally) -> None:
        self.name, self.codec = stream.name, codec_named(encoding)
        # For bytes that cannot be decoded. In a file that has proved to be Unicode they are damage.
        self.remedy = ENCODING_REMEDY
        blocks = self._blocks(stream, tally)
        head = "".join(islice(blocks, _HEAD_BLOCKS))
        start = head[:4096]
        # NUL marks a file as binary, as it does for git and grep. A stray one in sound Unicode does not.
        sound = start.isascii() or (self.codec.startswith("utf") and UNDECODABLE not in start)
        if start.count("\0") > sound * (1 + len(start) // 100):
            raise NotText(
                f"{self.name} is binary, or UTF-16 with no byte order mark. "
                "Give a text file; if it is UTF-16, data.encoding takes utf-16-le or utf-16-be."
            )
        # The first characters, which `file` has yet to give.
        self.head = head.replace("\r\n", "\n").replace("\r", "\n").lstrip("\ufeff")
        content = as_file(block.encode(errors="surrogatepass") for block in chain([head], blocks))
        self.file = io.TextIOWrapper(content, encoding="utf-8", errors="surrogatepass")

    @property
    def undecodable(self) -> str:
        return f"it is not {self.codec} text"

    def checked(self, chunk: str, first_line: int, tally: Tally) -> str:
        """A chunk of plain text, without the characters that could not be decoded if those are skipped."""
        if (at := chunk.find(UNDECODABLE)) < 0:
            return chunk
        line = first_line + chunk.count("\n", 0, at)
        why = f"{self.name}, line {line}: {self.undecodable}"
        if not tally.skip_bad_rows:
            skipping = f", or give data.skip_bad_rows=true to skip {BAD_BYTES}" * (self.remedy == MEND)
            raise UserError(f"{why}. {self.remedy}{skipping}.")
        tally.skip(BAD_BYTES, why, chunk.count(UNDECODABLE))
        return chunk.replace(UNDECODABLE, "")

    def lines(self, tally: Tally) -> Iterator[tuple[int, str]]:
        """Numbered from 1, with their ends, and none longer than a record may be."""
        number, limit = 0, readers.MAX_RECORD_CHARACTERS
        while line := self.file.readline(limit + 1):
            number += 1
            if len(line) <= limit or line.endswith("\n"):
                yield number, line.lstrip("\ufeff")  # files that were joined keep their marks
                continue
            tally.bad_row(self.name, f"line {number}", readers.too_long(), "Split it")
            while line and not line.endswith("\n"):
                line = self.file.readline(2**20)

    def _blocks(self, stream: Stream, tally: Tally) -> Iterator[str]:
        """ASCII tells nothing of the encoding, so the first other byte settles it, however late it comes."""
        named, settled = self.codec, False
        decoder = codecs.getincrementaldecoder(named)("gptlab")
        blocks = chain(iter(lambda: stream.file.read(_BLOCK_BYTES), b""), [b""])
        for number, (block, following) in enumerate(pairwise(blocks)):
            if not (settled or block.isascii()):
                proved, settled = _unicode_codec(block + following), True
                self.codec, self.remedy = (proved, MEND) if proved else (named, ENCODING_REMEDY)
                if self.codec != named:
                    decoder = codecs.getincrementaldecoder(self.codec)("gptlab")
                if self.codec == "utf-8" != named:
                    notice = f"Files that are valid UTF-8, such as {self.name}, are read as that"
                    tally.notices.setdefault("encoding", f"{notice} and not as {named}.")
                elif number and self.codec != "utf-8":
                    notice = f"{self.name} starts as plain ASCII, and is read as {self.codec}."
                    tally.notices.setdefault("late encoding", notice)
            yield decoder.decode(block, final=not following)
