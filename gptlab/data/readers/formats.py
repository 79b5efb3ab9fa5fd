"""Tell a stream's format from its content, and hand it to that format's reader."""

import importlib
import io
import pkgutil
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from gptlab.config.schema import DataConfig
from gptlab.data import readers
from gptlab.data.readers import READERS, NotText, Row, Stream, Tally, office, split_named
from gptlab.data.readers.decoding import Decoded
from gptlab.data.readers.file_names import suffix_of
from gptlab.data.readers.json_rows import read_json
from gptlab.data.readers.json_text import parses, read_json_lines
from gptlab.data.readers.table_layout import find_layout
from gptlab.data.readers.tables import read_cells, read_table, without_total
from gptlab.data.readers.text_field import TextField

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson", ".jsonlines")
_JSON_START = re.compile(r'(\[\s*)?\{\s*"(?:[^"\\\n]|\\.)*"\s*:|\[\s*"(?:[^"\\]|\\.)*"\s*,\s*"')
_LINE_OF_TURNS = re.compile(r'\[\s*\{\s*"(role|from)"')
# What a file is and what to do about it, by its first bytes.
_NOT_TEXT = {
    "a kind of document that is not read. Save it as docx, xlsx or plain text": (b"PK\x03\x04",),
    "an old Office file, or one with a password. Save it as docx or xlsx with none": (b"\xd0\xcf\x11\xe0",),
    "an image. If it shows text, get that with an OCR program": (b"\x89PNG", b"\xff\xd8\xff", b"GIF8"),
    "a 7z or RAR archive. Unpack it, and give the folder": (b"7z\xbc\xaf", b"Rar!\x1a"),
}


class Table(NamedTuple):
    name: str  # the file's, and the sheet's if it is one of several
    kind: str  # the format
    rows: Iterator[Row]


def open_contents(
    stream: Stream, data: DataConfig, field: TextField, tally: Tally
) -> Iterator[Table | Decoded]:
    """The stream's tables of rows, or its text if it has no rows."""
    import_readers()
    for name, (recognises, read) in READERS.items():
        # `data.format` names a kind of text, which a Parquet file can never be.
        if (data.format == "auto" or name == "Parquet") and recognises(stream):
            yield Table(stream.name, name, read(replace(stream, needs_column=field.needs_column), tally))
            return
    kind = office.kind_of(stream, markup=data.format == "auto")
    if kind in office.SPREADSHEETS:
        for title, cells in office.sheets(stream, kind, tally):
            name = f"{stream.name}, sheet {title}"
            rows = without_total(name, read_cells(name, cells, field.is_wanted, tally), tally)
            yield Table(name, kind, (row._replace(split=split_named(title)) for row in rows))
    elif kind:
        content = office.text_of(stream, kind, data.encoding, tally).encode(errors="replace")
        if not content.strip():
            raise NotText(f"{stream.name} shows no text. If it has pictures of text, use an OCR program.")
        tally.read_as(kind)
        yield Decoded(Stream(stream.name, content, io.BytesIO(content)), "utf-8")
    else:
        yield _open_text(stream, data, field, tally)


def _open_text(stream: Stream, data: DataConfig, field: TextField, tally: Tally) -> Table | Decoded:
    for refusal, magic in _NOT_TEXT.items():
        if stream.head.startswith(magic):
            raise NotText(f"{stream.name} is {refusal}.")
    text, suffix = Decoded(stream, data.encoding), suffix_of(stream.name)
    chosen = _sniff(text.head, suffix, field) if data.format == "auto" else data.format
    if chosen == "jsonl":
        return Table(stream.name, "JSON Lines", read_json_lines(text, tally))
    if chosen == "json":
        return Table(stream.name, "JSON", read_json(text, field.is_row, tally))
    if chosen == "csv":
        rows = read_table(text, find_layout(text.head, field.is_wanted), tally)
        return Table(stream.name, "CSV", without_total(stream.name, rows, tally))
    if suffix in _JSON_SUFFIXES and data.format == "auto" and text.head.strip():
        tally.notices.setdefault("misnamed", f"{stream.name} holds no JSON, and is read as plain text.")
    tally.read_as("plain text")
    return text


@cache
def import_readers() -> None:
    """Import every module of the folder, so that the readers in them are registered."""
    for module in pkgutil.iter_modules(readers.__path__, f"{readers.__name__}."):
        importlib.import_module(module.name)


def _sniff(head: str, suffix: str, field: TextField) -> str:
    """The value of `data.format` for a text. The content decides, and the suffix only settles doubts."""
    start = head.lstrip()
    lines = [line.strip().removesuffix(",") for line in start.split("\n", 50)[:50] if line.strip()]
    if json_format := _json_format(start, lines, suffix):
        return json_format
    if suffix in (".csv", ".tsv", ".tab", ".psv") or _is_table_by_header(head, len(lines), suffix, field):
        return "csv"
    return "text"


def _json_format(start: str, lines: list[str], suffix: str) -> str | None:
    if len(lines) > 1 and all(_LINE_OF_TURNS.match(line) for line in lines[:2]):
        return "jsonl"
    is_object = [line.startswith("{") and parses(line) for line in lines]
    is_one_value = start.startswith(("[", "{\n")) or (len(lines) == 1 and not start.startswith('"'))
    if not is_one_value and len(lines) > 1 and 2 * sum(is_object) >= len(lines):
        return "jsonl"
    if suffix in _JSON_SUFFIXES and any(line.startswith(("{", "[", '"')) for line in lines):
        spans_lines = is_one_value or "{" in lines or "[" in lines
        return "json" if spans_lines or (suffix == ".json" and not any(is_object)) else "jsonl"
    if _JSON_START.match(start) and (not is_object[0] or len(lines) == 1):
        return "json"
    return None


def _is_table_by_header(head: str, line_count: int, suffix: str, field: TextField) -> bool:
    """Prose and code can look like a table, so without a table's suffix the header must name the text."""
    top = [line for line in head[:4096].split("\n", 20)[:20] if len(line) < 1000]
    if not any(field.is_wanted(cell) for line in top for cell in re.split("[,\t;|]", line)):
        return False
    layout = find_layout(head, field.is_wanted)
    if not layout.has_wanted_name or line_count < layout.first_line:
        return False
    if len(layout.names) == 1:
        return layout.first_line == 2 and not suffix
    return layout.regularity > 0.9 and suffix not in (".md", ".markdown")
