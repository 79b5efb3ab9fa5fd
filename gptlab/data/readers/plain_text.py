"""Plain text, read in chunks: one document to a file, or one between each two separators."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

from gptlab.config.schema import DataConfig
from gptlab.data.readers import Tally
from gptlab.data.readers.decoding import Decoded

CHUNK_CHARACTERS = 2**16
_END_MARK = "<|endoftext|>"  # corpora such as TinyStories end each document with this, and then a line end


class _Chunk(NamedTuple):
    document: int
    text: str


def read_plain(text: Decoded, data: DataConfig, tally: Tally) -> Iterator[Iterable[str]]:
    """The file's documents, each in chunks."""
    chunks = _chunks(text, tally)
    if data.separator:
        parts = _split(chunks, data.separator.replace("\\n", "\n").replace("\\t", "\t"))
    elif data.format == "auto" and (separator := _end_mark_separator(text.head)):
        parts = _split(_with_last_line_end(chunks), separator)
    else:
        yield chunks
        return
    for _, document in groupby(parts, key=lambda chunk: chunk.document):
        yield (chunk.text for chunk in document)


def _end_mark_separator(head: str) -> str | None:
    """The end mark with its line ends, if the file's start has it at the end of two lines or more."""
    marks = head.count(f"{_END_MARK}\n")
    if marks < 2:
        return None
    is_alone_on_its_line = head.count(f"\n{_END_MARK}\n") == marks
    return f"\n{_END_MARK}\n" if is_alone_on_its_line else f"{_END_MARK}\n"


def _with_last_line_end(chunks: Iterable[str]) -> Iterator[str]:
    """The file's last end mark may have no line end after it."""
    tail = ""
    for chunk in chunks:
        tail = (tail + chunk)[-len(_END_MARK) :]
        yield chunk
    if tail == _END_MARK:
        yield "\n"


def _chunks(text: Decoded, tally: Tally) -> Iterator[str]:
    line = 1
    chunk = text.file.read(CHUNK_CHARACTERS).lstrip("\ufeff")
    while chunk:
        yield text.checked(chunk, line, tally)
        line += chunk.count("\n")
        chunk = text.file.read(CHUNK_CHARACTERS)


def _split(chunks: Iterable[str], separator: str) -> Iterator[_Chunk]:
    document, pending = 0, ""
    for chunk in chunks:
        *finished, pending = (pending + chunk).split(separator)
        for text in finished:
            yield _Chunk(document, text)
            document += 1
        safe = max(0, len(pending) - len(separator) + 1)  # the rest could be the start of a separator
        yield _Chunk(document, pending[:safe])
        pending = pending[safe:]
    yield _Chunk(document, pending)
