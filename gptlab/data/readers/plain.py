"""Plain text, of any length and with lines of any length."""

import itertools
from collections.abc import Iterable, Iterator

from gptlab.data.readers.decoding import ENCODING_REMEDY, UNDECODABLE, Decoded
from gptlab.data.readers.reading import BAD_BYTES, Tally
from gptlab.data.tokenizer import END_OF_TEXT

CHUNK_CHARACTERS = 2**16


def read_plain(text: Decoded, separator: str | None, tally: Tally) -> Iterator[Iterable[str]]:
    """The file's documents, each in chunks."""
    if separator:
        numbered = _split(_chunks(text, tally), separator.replace("\\n", "\n").replace("\\t", "\t"))
        for _, group in itertools.groupby(numbered, key=lambda pair: pair[0]):
            yield (chunk for _, chunk in group)
        return
    if text.head.count(END_OF_TEXT + "\n") > 1:
        tally.notices.setdefault(
            "separator",
            f"{text.name} holds {END_OF_TEXT}, which is read as text like any other. If it ends documents, "
            f"give data.separator='{END_OF_TEXT}'.",
        )
    yield _chunks(text, tally)


def _chunks(text: Decoded, tally: Tally) -> Iterator[str]:
    line = 1
    chunk = text.file.read(CHUNK_CHARACTERS).removeprefix("\ufeff")
    while chunk:
        if (at := chunk.find(UNDECODABLE)) >= 0:
            place = "line " + str(line + chunk.count("\n", 0, at))
            tally.bad_row(
                text.name, place, text.undecodable, ENCODING_REMEDY, BAD_BYTES, chunk.count(UNDECODABLE)
            )
            chunk = chunk.replace(UNDECODABLE, "")
        yield chunk
        line += chunk.count("\n")
        chunk = text.file.read(CHUNK_CHARACTERS)


def _split(chunks: Iterable[str], separator: str) -> Iterator[tuple[int, str]]:
    """Chunks, each with its document's number."""
    number, held = 0, ""
    for chunk in chunks:
        *ended, held = (held + chunk).split(separator)
        for part in ended:
            yield number, part
            number += 1
        safe = max(0, len(held) - len(separator) + 1)  # the rest could be the start of a separator
        yield number, held[:safe]
        held = held[safe:]
    yield number, held
