"""The prompts of `generate prompts=FILE`: the lines of a text, or the rows of a table."""

import io
import json
import logging
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from gptlab.config.schema import DataConfig
from gptlab.data.readers import Row, Stream, Tally
from gptlab.data.readers.decoding import Decoded
from gptlab.data.readers.fields import (
    MISSING,
    field_names,
    fields_sentence,
    fold,
    is_blank,
    lookup,
)
from gptlab.data.readers.formats import open_contents
from gptlab.data.readers.streams import open_streams
from gptlab.data.readers.table_layout import find_layout
from gptlab.data.readers.text_field import TextField
from gptlab.errors import UserError
from gptlab.files import user_path

log = logging.getLogger(__name__)

# In order of preference.
_PROMPT_FIELDS = (
    "instruction",
    "prompt",
    "question",
    "query",
    "input",
    "problem",
    "prompts",
    "questions",
    "text",
)
_JOINED_FIELDS = ("input", "context")  # which follow the prompt, as they do in training
_SYSTEM_FIELDS = ("system", "system_prompt")


def read_prompts(source: str, prompt_field: str | None = None) -> list[str]:
    """`prompt_field` is that of the run's training, which a table may have too."""
    try:
        content = sys.stdin.buffer.read() if source == "-" else user_path(source).read_bytes()
    except OSError as error:
        remedy = "Give a file, or - for stdin."
        raise UserError(f"Cannot read prompts={source}: {error.strerror}. {remedy}") from error
    trained_fields = [name.strip() for name in prompt_field.split(",")] if prompt_field else []
    header_names, tally = TextField(",".join([*trained_fields, *_PROMPT_FIELDS])), Tally()
    prompts: list[str] = []
    try:
        for stream in open_streams(Path("stdin" if source == "-" else source), io.BytesIO(content), tally):
            for name, rows in _tables(stream, header_names, tally):
                prompts += _prompts_in(name, list(rows), trained_fields)
        if tally.broken:
            raise UserError(f"{tally.broken[0].problem}. {tally.broken[0].remedy}.")
    except UserError as error:
        if "data." not in str(error):
            raise
        # A reader's remedy names keys that only training has.
        cause = str(error).partition(". ")[0].rstrip(".")
        raise UserError(
            f"{cause}. Save it as UTF-8, with one prompt on a line or in a column `prompt`."
        ) from error
    for warning in tally.warnings():
        log.warning("%s", warning)
    if not prompts:
        raise UserError(f"prompts={source} holds no prompt. Put one on each line.")
    return prompts


def _tables(stream: Stream, header_names: TextField, tally: Tally) -> Iterator[tuple[str, Iterable[Row]]]:
    """Each with its name. A text's lines are rows too."""
    if stream.file.seekable():
        stream.file.seek(0)
    content = stream.file.read()

    def opened(data: DataConfig) -> Iterator[Any]:
        return open_contents(Stream(stream.name, stream.head, io.BytesIO(content)), data, header_names, tally)

    for part in opened(DataConfig()):
        if not isinstance(part, Decoded) and part.kind == "JSON Lines":  # plain lines may stand among them
            part = next(opened(DataConfig(format="text")))
        elif isinstance(part, Decoded) and _is_a_table(part.head, header_names):
            part = next(opened(DataConfig(format="csv")))
        yield part.name, _lines(part, tally) if isinstance(part, Decoded) else part.rows


def _is_a_table(head: str, header_names: TextField) -> bool:
    """With no suffix to say so, as on stdin. In prose, a space follows a comma."""
    layout = find_layout(head, header_names.is_wanted)
    names = layout.header or []
    is_regular = len(names) > 1 and layout.regularity > 0.9 and not layout.has_title
    return is_regular and all(re.fullmatch(r"\w[\w -]{0,30}", name) for name in names)


def _lines(text: Decoded, tally: Tally) -> Iterator[Row]:
    """Each as it stands, or as the JSON string or object that it is."""
    for number, line in text.lines(tally):
        value: Any = text.checked(line, number, tally).removesuffix("\n")
        with suppress(ValueError, RecursionError):
            if isinstance(parsed := json.loads(line), str | dict):
                value = parsed
        if line.strip():
            yield Row(f"line {number}", value)


def _prompts_in(name: str, rows: list[Row], trained_fields: list[str]) -> list[str]:
    records = [row.value for row in rows if isinstance(row.value, dict)]
    fields = _prompt_fields(name, records, trained_fields) if records else []
    prompts = []
    for row in rows:
        parts = [lookup(row.value, field) for field in fields] if isinstance(row.value, dict) else [row.value]
        if not (parts := [part for part in parts if not is_blank(part)]):
            raise UserError(f"{name}, {row.place} has no prompt. Fill it in, or remove the row.")
        if any(isinstance(part, list | dict) for part in parts):
            raise UserError(f"{name}, {row.place}: its prompt is not text. Give each prompt as one string.")
        prompts.append("\n\n".join(getattr(part, "spelling", None) or str(part) for part in parts))
    return prompts


def _prompt_fields(name: str, records: list[dict[str, Any]], trained_fields: list[str]) -> list[str]:
    """The fields whose texts are joined into a prompt."""
    present, listing = field_names(records), fields_sentence(records)
    filled = [fold(field) for field in present if not all(_lacks(record, field) for record in records)]
    if system := next((field for field in filled if field in _SYSTEM_FIELDS), None):
        raise UserError(
            f"{name} has a field {system}, and prompts= takes none. Remove it, and give its text as system=."
        )
    if trained_fields and all(any(lookup(row, f) is not MISSING for row in records) for f in trained_fields):
        fields = trained_fields
    elif first := next((field for field in _PROMPT_FIELDS if field in filled), None):
        fields = [first, *(field for field in _JOINED_FIELDS if field in filled and field != first)]
    elif filled == ["1"]:  # one column, with no header
        return filled
    else:
        raise UserError(
            f"It is not clear which field of {name} holds the prompts. {listing} Name that one `prompt`; in "
            "a table, the names stand in the first row."
        )
    if unused := [field for field in filled if field not in map(fold, fields)]:
        log.warning("The prompts are in %s. Nothing reads %s.", " and ".join(fields), ", ".join(unused))
    return fields


def _lacks(record: Mapping[str, Any], field: str) -> bool:
    return is_blank(lookup(record, field))
