"""Find a row's fields by name, in any letter case, and name them in messages."""

import re
import shlex
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import islice
from typing import Any

from gptlab.data.readers import Row, Tally, batched

# The usual names of a field of text, in order of preference.
USUAL_FIELDS = (
    *("text", "content", "body", "story", "document", "article", "raw_content", "contents", "markdown"),
    *("passage", "paragraph", "sentence", "texts", "documents", "stories"),
)
MISSING = object()  # the value of a field that a row does not have


@lru_cache(2**12)
def fold(name: str) -> str:
    """A field's name in the form that is compared: `System Prompt` is `system_prompt`."""
    bare = unicodedata.normalize("NFKC", name).strip(' \t\n"\ufeff').casefold()
    return "_".join(re.sub("[,;] ", " ", bare).split())  # in a key, those marks stand between names


def lookup(record: Any, field: str) -> Any:
    """The value under a name in any case, or under a dotted path. MISSING if there is none."""
    if not isinstance(record, dict):
        return MISSING
    if field in record:
        return record[field]
    folded, name = {fold(str(key)): value for key, value in record.items()}, fold(field)
    if name in folded:
        return folded[name]
    outer, dot, inner = name.partition(".")
    return lookup(folded.get(outer), inner) if dot else MISSING


def is_null(value: Any) -> bool:
    """Whether the value is None, or the NaN that pandas writes for a missing value."""
    return value is None or value != value


def is_blank(value: Any) -> bool:
    """Whether the value is absent, null, only spaces, or an empty list or object."""
    if isinstance(value, str):
        return not value or value.isspace()
    return value is MISSING or is_null(value) or (isinstance(value, list | dict) and not value)


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def names_speakers(value: Any) -> bool:
    """Whether the value is one exchange of a conversation, such as {"human": ..., "assistant": ...}."""
    names = set(map(fold, map(str, value))) if isinstance(value, dict) else set()
    return bool(names & {"human", "user"} and names & {"assistant", "bot", "gpt", "ai"})


def first_rows(rows: Iterator[Row], most: int, most_characters: int) -> list[Row]:
    """Take a sample to tell the fields from, which stays small when the rows are huge."""
    return next(batched(islice(rows, most), lambda row: len(str(row.value)), most_characters + 1), [])


def field_names(records: Sequence[dict[str, Any]]) -> list[str]:
    return list(dict.fromkeys(str(key) for record in records for key in record))


def fields_sentence(records: Sequence[dict[str, Any]]) -> str:
    names = field_names(records)
    return f"Its fields are {', '.join(names[:20])}." if names else "Its rows have no fields."


def setting(key: str, *fields: str) -> str:
    """A key that names those fields, as it is typed in a shell."""
    return f"{key}={shlex.quote(','.join(map(fold, fields)))}"


def note_unused(record: Mapping[str, Any], read: Collection[str], tally: Tally, prefix: str = "") -> None:
    """Name the record's fields that have a value and are not among the folded names or paths in `read`."""
    for key, value in record.items():
        name = fold(str(key))
        if name in read or f"{prefix}{key}" in tally.unused or is_blank(value):
            continue
        read_inside = {path.removeprefix(f"{name}.") for path in read if path.startswith(f"{name}.")}
        if read_inside and isinstance(value, dict):
            note_unused(value, read_inside, tally, f"{prefix}{key}.")
        else:
            tally.not_read(f"{prefix}{key}")
