"""Tell a stream's format from its content, and read it. The suffix only settles doubts."""

import re
from collections.abc import Iterable, Iterator

from gptlab.config.schema import DataConfig
from gptlab.data.readers import parquet, wet
from gptlab.data.readers.decoding import Decoded, decode
from gptlab.data.readers.fields import TextField
from gptlab.data.readers.json_rows import parses, read_json, read_json_lines
from gptlab.data.readers.plain import read_plain
from gptlab.data.readers.reading import Row, Tally
from gptlab.data.readers.streams import Stream, suffix_of
from gptlab.data.readers.tables import find_layout, read_table

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson", ".jsonlines")
_TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".psv")
_JSON_START = re.compile(r'(\[\s*)?\{\s*"(?:[^"\\\n]|\\.)*"\s*:|\[\s*"(?:[^"\\]|\\.)*"\s*,\s*"')


def read_stream(stream: Stream, data: DataConfig, tally: Tally) -> Iterator[Iterable[str]]:
    """Its documents, each in chunks that must be read before the next document is asked for."""
    field = TextField(data.text_field)
    opened = open_rows(stream, data, field, tally)
    if isinstance(opened, Decoded):
        tally.read_as("plain text")
        yield from read_plain(opened, data.separator, tally)
    else:
        yield from ([document] for document in field.texts(stream.name, *opened, tally))


def open_rows(
    stream: Stream, data: DataConfig, field: TextField, tally: Tally
) -> tuple[str, Iterator[Row]] | Decoded:
    """The format's name and its rows, or the text of a stream that has no rows."""
    suffix = suffix_of(stream.name)
    if stream.head.startswith(parquet.MAGIC) or (suffix == ".parquet" and stream.head[:4] == b"PAR1"):
        return "Parquet", parquet.read_parquet(stream)
    if stream.head.startswith(wet.MAGIC) and data.format == "auto":
        return "WET", wet.read_wet(stream, tally)
    text = decode(stream, data.encoding, tally)
    chosen = _sniff(text.head, suffix, field) if data.format == "auto" else data.format
    if chosen == "jsonl":
        return "JSON Lines", read_json_lines(text, tally)
    if chosen == "json":
        return "JSON", read_json(text, field.is_row, tally)
    if chosen == "csv":
        return "CSV", read_table(text, find_layout(text.head, field.is_wanted), tally)
    if suffix in _JSON_SUFFIXES and data.format == "auto" and text.head.strip():
        tally.notices.setdefault("misnamed", f"{stream.name} holds no JSON, and is read as plain text.")
    return text


def _sniff(head: str, suffix: str, field: TextField) -> str:
    start = head.lstrip()
    lines = [line.strip().removesuffix(",") for line in start.split("\n", 50)[:50] if line.strip()]
    objects = [line.startswith("{") and parses(line) for line in lines]
    one_value = start.startswith(("[", "{\n")) or (len(lines) == 1 and not start.startswith('"'))
    if not one_value and 2 * sum(objects) >= len(lines) > 1:
        return "jsonl"
    if suffix in _JSON_SUFFIXES and any(line.startswith(("{", "[", '"')) for line in lines):
        spread = one_value or "{" in lines or "[" in lines
        return "json" if spread or (suffix == ".json" and not any(objects)) else "jsonl"
    if _JSON_START.match(start) and (not objects[0] or len(lines) == 1):
        return "json"
    if suffix in _TABLE_SUFFIXES:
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
