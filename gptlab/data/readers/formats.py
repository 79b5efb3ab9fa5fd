"""Tell a stream's format from its content, and read plain text, Parquet and WET."""

import datetime
import importlib
import io
import itertools
import pkgutil
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from gptlab.config.schema import DataConfig
from gptlab.data import readers
from gptlab.data.readers import READERS, NotText, Row, Stream, Tally, numbered, office, reader, split_named
from gptlab.data.readers.decoding import Decoded
from gptlab.data.readers.fields import TextField
from gptlab.data.readers.json_rows import read_json
from gptlab.data.readers.json_text import parses, read_json_lines
from gptlab.data.readers.streams import seekable, suffix_of
from gptlab.data.readers.tables import find_layout, read_cells, read_table, without_total
from gptlab.data.text.tokenizer import END_OF_TEXT
from gptlab.errors import UserError

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson", ".jsonlines")
_JSON_START = re.compile(r'(\[\s*)?\{\s*"(?:[^"\\\n]|\\.)*"\s*:|\[\s*"(?:[^"\\]|\\.)*"\s*,\s*"')
_LINE_OF_TURNS = re.compile(r'\[\s*\{\s*"(role|from)"')
_NOT_TEXT = {
    "a kind of document that is not read. Save it as docx, xlsx or plain text": (b"PK\x03\x04",),
    "an old Office file, or one with a password. Save it as docx or xlsx with none": (b"\xd0\xcf\x11\xe0",),
    "an image. If it shows text, get that with an OCR program": (b"\x89PNG", b"\xff\xd8\xff", b"GIF8"),
    "a 7z or RAR archive. Unpack it, and give the folder": (b"7z\xbc\xaf", b"Rar!\x1a"),
}
CHUNK_CHARACTERS = 2**16
_PARQUET_BATCH_BYTES = 2**22
_PARQUET_TYPES = re.compile(r"string|json|binary$|^(u?int|float|double|decimal|bool|date)")


class Table(NamedTuple):
    name: str  # the file's, and the sheet's if it is one of several
    kind: str  # the format
    rows: Iterator[Row]


def open_contents(
    stream: Stream, data: DataConfig, field: TextField, tally: Tally
) -> Iterator[Table | Decoded]:
    """The stream's tables of rows, or its text if it has no rows."""
    _import_readers()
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
def _import_readers() -> None:
    for module in pkgutil.iter_modules(readers.__path__, f"{readers.__name__}."):
        importlib.import_module(module.name)


def _sniff(head: str, suffix: str, field: TextField) -> str:
    """The content decides, and the suffix only settles doubts."""
    start = head.lstrip()
    lines = [line.strip().removesuffix(",") for line in start.split("\n", 50)[:50] if line.strip()]
    objects = [line.startswith("{") and parses(line) for line in lines]
    if len(lines) > 1 and all(_LINE_OF_TURNS.match(line) for line in lines[:2]):
        return "jsonl"
    one_value = start.startswith(("[", "{\n")) or (len(lines) == 1 and not start.startswith('"'))
    if not one_value and 2 * sum(objects) >= len(lines) > 1:
        return "jsonl"
    if suffix in _JSON_SUFFIXES and any(line.startswith(("{", "[", '"')) for line in lines):
        spread = one_value or "{" in lines or "[" in lines
        return "json" if spread or (suffix == ".json" and not any(objects)) else "jsonl"
    if _JSON_START.match(start) and (not objects[0] or len(lines) == 1):
        return "json"
    if suffix in (".csv", ".tsv", ".tab", ".psv"):
        return "csv"
    # Prose and code can look like a table, so without a table's suffix the header must name the text.
    top = head[:4096].split("\n", 20)[:20]
    if any(field.is_wanted(cell) for line in top if len(line) < 1000 for cell in re.split("[,\t;|]", line)):
        layout = find_layout(head, field.is_wanted)
        several = len(layout.names) > 1 and layout.regularity > 0.9 and suffix not in (".md", ".markdown")
        lone = len(layout.names) == 1 and layout.first_line == 2 and not suffix
        if layout.named and len(lines) > layout.first_line - 1 and (several or lone):
            return "csv"
    return "text"


def read_plain(text: Decoded, data: DataConfig, tally: Tally) -> Iterator[Iterable[str]]:
    """The file's documents, each in chunks."""
    chunks = _chunks(text, tally)
    if data.separator:
        parts = _split(chunks, data.separator.replace("\\n", "\n").replace("\\t", "\t"))
    elif data.format == "auto" and (mark := _end_of_text_mark(text.head)):
        parts = _split(_ending_a_line(chunks), mark)
    else:
        yield chunks
        return
    for _, group in itertools.groupby(parts, key=lambda pair: pair[0]):
        yield (chunk for _, chunk in group)


def _ending_a_line(chunks: Iterable[str]) -> Iterator[str]:
    """The file's last mark may have no line end after it."""
    tail = ""
    for chunk in chunks:
        tail = (tail + chunk)[-len(END_OF_TEXT) :]
        yield chunk
    if tail == END_OF_TEXT:
        yield "\n"


def _end_of_text_mark(head: str) -> str | None:
    """Corpora such as TinyStories end each document with the token spelled out, and then a line end."""
    if (marks := head.count(f"{END_OF_TEXT}\n")) < 2:
        return None
    has_its_own_line = head.count(f"\n{END_OF_TEXT}\n") == marks
    return f"\n{END_OF_TEXT}\n" if has_its_own_line else f"{END_OF_TEXT}\n"


def _chunks(text: Decoded, tally: Tally) -> Iterator[str]:
    line = 1
    chunk = text.file.read(CHUNK_CHARACTERS).lstrip("\ufeff")
    while chunk:
        yield text.checked(chunk, line, tally)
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


@reader("Parquet", lambda s: s.head.startswith(b"PAR1" if suffix_of(s.name) == ".parquet" else b"PAR1\x15"))
def read_parquet(stream: Stream, tally: Tally) -> Iterator[Row]:
    """Rows of the columns that can hold text or a number, a few at a time however large the row groups."""
    import pyarrow
    from pyarrow import parquet

    try:
        with seekable(stream) as file:
            table = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            schema, facts = table.schema_arrow, table.metadata
            columns = text_columns(schema, stream, tally)
            size = sum(facts.row_group(index).total_byte_size for index in range(facts.num_row_groups))
            rows = max(1, min(1024, _PARQUET_BATCH_BYTES * facts.num_rows // max(1, size)))
            batches = table.iter_batches(rows, columns=columns, use_threads=False)
            yield from numbered(value for batch in batches for value in python_rows(batch))
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        cause = str(error).splitlines()[0].rstrip(". ")
        raise UserError(
            f"{stream.name} is not a whole Parquet file ({cause}). Copy or download it again."
        ) from error


def text_columns(schema: Any, stream: Stream, tally: Tally) -> list[str]:
    """The columns that can hold text or a number, and those that are needed. If there are none, all."""
    columns = [
        field.name
        for field in schema
        if _PARQUET_TYPES.search(str(field.type)) or stream.needs_column(field.name)
    ]
    for field in schema:
        if columns and field.name not in columns and str(field.type) != "null":
            tally.not_read(field.name)
    return columns or schema.names


def python_rows(batch: Any) -> list[dict[str, Any]]:
    """Numbers keep the spelling that a viewer shows: as a Python float, a float32's 0.1 is 0.10000000149."""
    rows = batch.to_pylist()
    for field, column in zip(batch.schema, batch.columns, strict=True):
        type_name = str(field.type)
        if type_name.startswith(("float", "decimal")):
            number = readers.DecimalNumber if type_name.startswith("decimal") else readers.Number
            for row, text in zip(rows, column.cast("string").to_pylist(), strict=True):
                row[field.name] = None if text is None else number(text)
        elif type_name.startswith(("date", "time")):
            for row in rows:
                if (value := row[field.name]) is not None:
                    row[field.name] = readers.Shown.of(value, _time_text(value))
    return rows


def _time_text(value: datetime.date | datetime.time) -> str:
    """pandas saves a column of dates as timestamps at midnight, so those are shown as dates."""
    return str(value).removesuffix(" 00:00:00")


@reader("WET", lambda stream: stream.head.startswith((b"WARC/1.", b"WARC/0.")))
def read_wet(stream: Stream, tally: Tally) -> Iterator[Row]:
    """Common Crawl's WET files have the text of one web page in each record."""
    from warcio.archiveiterator import ArchiveIterator
    from warcio.exceptions import ArchiveLoadFailed

    number, records = 0, ArchiveIterator(stream.file, no_record_parse=True)
    try:
        for number, record in enumerate(records, 1):
            place = f"record {number}"
            if record.rec_type is None:
                raise _damaged(stream, number, "it is not a WARC record")
            if record.rec_type == "response":
                raise NotText(f"{stream.name} holds pages as they were crawled. Give the crawl's WET files.")
            if record.rec_type != "conversion":
                continue
            if (record.length or 0) > readers.MAX_RECORD_CHARACTERS:
                tally.bad_row(stream.name, place, readers.too_long(), "Remove it")
                continue
            content = record.raw_stream.read(record.length or 0)
            if record.length is None or len(content) < record.length:
                tally.bad_row(stream.name, place, "it is cut short", "Download the file again")
            elif records.reader.readline(2).strip(b"\r\n"):  # warcio would drop the rest with a warning
                raise _damaged(stream, number, "it is not as long as it says, as after saving in an editor")
            else:
                yield Row(place, content)
    except ArchiveLoadFailed as error:
        raise _damaged(stream, number + 1, "it is not a WARC record") from error


def _damaged(stream: Stream, number: int, cause: str) -> UserError:
    """No later record can be found, so this one cannot be skipped."""
    return UserError(f"{stream.name}, record {number}: {cause}. Download the file again.")
