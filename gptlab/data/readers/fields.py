"""Find the field of a row that holds its text, and take the text from each row."""

import re
import shlex
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain, islice
from typing import Any

from gptlab.data import readers
from gptlab.data.readers import SURROGATE, NoTextField, Row, Tally, batched
from gptlab.data.readers.prose import LARGE_SHARE, Said, strings_in
from gptlab.errors import UserError, did_you_mean

# In order of preference.
USUAL_FIELDS = (
    *("text", "content", "body", "story", "document", "article", "raw_content", "contents", "markdown"),
    *("passage", "paragraph", "sentence", "texts", "documents", "stories"),
)
_CLEAR_LEAD = 3  # how many times longer than any other a field must be to be taken for the text
MISSING = object()


class LeavesOutText(UserError):
    """The usual field holds only a part of the rows' text."""

    def __init__(self, message: str, usual_field: str = "") -> None:
        super().__init__(message)
        self.usual_field = usual_field


class TextField:
    """`asked` is `auto`, a name, a dotted path, or several of those with commas between."""

    def __init__(self, asked: str) -> None:
        self._asked = asked
        # Folded names: those that the user gave, and those that mark a line as a table's header.
        self.named = set() if asked == "auto" else {fold(asked), *map(fold, asked.split(","))}
        self.wanted = self.named or set(USUAL_FIELDS)

    def is_wanted(self, name: str) -> bool:
        return fold(name) in self.wanted

    def needs_column(self, name: str) -> bool:
        """Whether a column is read even if its type holds no text, as a timestamp's does not."""
        return fold(name) in self.named

    def is_row(self, value: Mapping[str, Any]) -> bool:
        return any(isinstance(lookup(value, name), str) for name in self.wanted)

    def texts(self, name: str, kind: str, rows: Iterator[Row], tally: Tally) -> Iterator[str]:
        """The text of each row. `name` is the file's, and `kind` its format."""
        sample = first_rows(rows, 100, 2**22)
        records = [row.value for row in sample if isinstance(row.value, dict)]
        bare = sum(isinstance(row.value, str | bytes | list) for row in sample) > len(records)
        fields = [] if bare or not sample else self._choose(name, records, tally)
        tally.read_as(f"{kind}, field {', '.join(fields)}" if fields else kind)
        read = set(map(fold, fields))
        for place, value, _ in chain(sample, rows):
            if isinstance(value, dict):
                note_unused(value, read, tally)
            try:
                parts = [_text(lookup(value, field), field) for field in fields] or [_text(value, None)]
            except ValueError as error:
                tally.bad_row(name, place, str(error))
                continue
            text = parts[0] if len(parts) == 1 else "\n\n".join(filter(str.strip, parts))
            if not text.isascii() and SURROGATE.search(text):
                tally.half_character(name, place)
                text = SURROGATE.sub("\ufffd", text)
            yield text

    def _choose(self, name: str, records: Sequence[dict[str, Any]], tally: Tally) -> list[str]:
        present, listed = field_names(records), fields_sentence(records)
        if self._asked != "auto":
            for fields in ([self._asked], [part.strip() for part in self._asked.split(",")]):
                if all(any(lookup(record, f) is not MISSING for record in records) for f in fields):
                    return fields
            hint = did_you_mean(self._asked, present)
            raise NoTextField(f"{name} has no field {self._asked}.{hint} {listed} Correct data.text_field.")
        lengths: Counter[str] = Counter()
        for record in records:
            lengths.update(dict(_lengths(record)))
        usual = sorted(
            (key for key in lengths if self.is_wanted(key)), key=lambda k: USUAL_FIELDS.index(fold(k))
        )
        if usual:
            _check_rest(name, usual[0], records)
            return usual[:1]
        (longest, most), (_, second), *_ = [*lengths.most_common(2), ("", 0), ("", 0)]
        if most > _CLEAR_LEAD * second and any(isinstance(lookup(r, longest), str) for r in records):
            notice = f"The text of {name} is its longest field, {longest}. data.text_field names another."
            tally.notices.setdefault("field", notice)
            return [longest]
        raise NoTextField(
            f"It is not clear which field of {name} is the text. {listed} Name one, or several with commas "
            "between, in data.text_field; data.format=text reads the file as it stands."
        )


def _check_rest(name: str, field: str, records: Sequence[dict[str, Any]]) -> None:
    """Refuse to take that field alone, if the others hold much of the text. Copies count once."""
    read, seen, rest = 0, set(), Counter[str]()
    for record in records:
        if not (texts := [text for _, text in strings_in(field, lookup(record, field))]):
            continue
        said, read = Said(texts), read + sum(map(len, texts))
        for key, value in record.items():
            for inner, text in strings_in(fold(str(key)), value) if isinstance(value, str | list) else ():
                # A field such as `html` holds the same text in another form.
                if text not in seen and not (len(said.last) > 200 and said.last[:40] in text):
                    rest[str(key)] += said.lacks(inner, text)
                seen.add(text)
    if (share := rest.total() / max(1, rest.total() + read)) <= LARGE_SHARE:
        return
    others = [key for key, size in rest.items() if 10 * len(rest) * size > rest.total()]
    ways = f"To train on {field} alone, give {setting('data.text_field', field)}."
    if all(
        isinstance(text, str) for row in records for key in others for text in as_list(row.get(key) or "")
    ):
        together = [key for key in field_names(records) if key == field or key in others]
        ways = f"To join them, give {setting('data.text_field', *together)}. {ways}"
    raise LeavesOutText(
        f"In {name}, {share:.0%} of the text is not in {field} but in {', '.join(others)}. {ways}", field
    )


def names_speakers(value: Any) -> bool:
    """Whether it is one exchange of a conversation, such as {"human": ..., "assistant": ...}."""
    names = set(map(fold, map(str, value))) if isinstance(value, dict) else set()
    return bool(names & {"human", "user"} and names & {"assistant", "bot", "gpt", "ai"})


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def setting(key: str, *fields: str) -> str:
    """A key that names those fields, as it is typed in a shell."""
    return f"{key}={shlex.quote(','.join(map(fold, fields)))}"


def first_rows(rows: Iterator[Row], most: int, most_characters: int) -> list[Row]:
    """Take a sample to tell the fields from, which stays small when the rows are huge."""
    return next(batched(islice(rows, most), lambda row: len(str(row.value)), most_characters + 1), [])


def field_names(records: Sequence[dict[str, Any]]) -> list[str]:
    return list(dict.fromkeys(str(key) for record in records for key in record))


def fields_sentence(records: Sequence[dict[str, Any]]) -> str:
    names = field_names(records)
    return f"Its fields are {', '.join(names[:20])}." if names else "Its rows have no fields."


def _lengths(record: Mapping[str, Any], prefix: str = "") -> Iterable[tuple[str, int]]:
    """The length of each string, where numbers, dates, addresses and ids count for nothing."""
    for key, value in record.items():
        if isinstance(value, dict) and prefix.count(".") < 3:
            yield from _lengths(value, f"{prefix}{key}.")
        elif isinstance(value, dict):
            yield f"{prefix}{key}", len(str(value))
        elif isinstance(value, bytes | None):
            yield f"{prefix}{key}", 0
        elif isinstance(value, list):  # such as a conversation, beside which a title is not the text
            yield f"{prefix}{key}", sum(len(str(item)) for item in value if isinstance(item, dict | str))
        elif isinstance(value, str):
            token = value.isascii() and len(value) < 200 and " " not in value.strip()
            yield f"{prefix}{key}", 0 if token or not any(map(str.isalpha, value)) else len(value)


@lru_cache(2**12)
def fold(name: str) -> str:
    """A field's name in the form that is compared: `System Prompt` is `system_prompt`."""
    bare = unicodedata.normalize("NFKC", name).strip(' \t\n"\ufeff').casefold()
    return "_".join(re.sub("[,;] ", " ", bare).split())  # since those marks part the names in a key


def is_blank(value: Any) -> bool:
    """What stands in for a missing value. pandas writes NaN."""
    if isinstance(value, str):
        return not value or value.isspace()
    return (
        value is None or value is MISSING or value != value or (isinstance(value, list | dict) and not value)
    )


def note_unused(record: Mapping[str, Any], read: Collection[str], tally: Tally, prefix: str = "") -> None:
    """Name the record's fields that have a value and are not among the folded names or paths in `read`."""
    for key, value in record.items():
        if (folded := fold(str(key))) in read or f"{prefix}{key}" in tally.unused or is_blank(value):
            continue
        inner = {path[len(folded) + 1 :] for path in read if path.startswith(f"{folded}.")}
        if inner and isinstance(value, dict):
            note_unused(value, inner, tally, f"{prefix}{key}.")
        else:
            tally.not_read(f"{prefix}{key}")


def lookup(record: Any, field: str) -> Any:
    """By a name in any case, or a dotted path."""
    if not isinstance(record, dict):
        return MISSING
    if field in record:
        return record[field]
    folded = {fold(str(key)): value for key, value in record.items()}
    first, dot, rest = fold(field).partition(".")
    return folded.get(fold(field), lookup(folded.get(first), rest) if dot else MISSING)


def _text(value: Any, field: str | None) -> str:
    """Raises ValueError with the reason why the row is broken."""
    if isinstance(value, bytes):
        try:
            value = value.decode("utf-8")
        except UnicodeError:
            raise ValueError("it is not utf-8 text") from None
    if isinstance(value, list) and value and all(isinstance(item, str) for item in value):
        value = "\n".join(value)
    if isinstance(value, str):
        if len(value) > readers.MAX_RECORD_CHARACTERS:
            raise ValueError(readers.too_long())
        return value.removeprefix("\ufeff")
    if value is None or value != value:
        return ""
    if value is MISSING:
        raise ValueError(f"it has no field {field}")
    kind = {dict: "an object", list: "a list", bool: "true or false"}.get(type(value), "a number")
    raise ValueError(f"{f'its field {field}' if field else 'it'} is {kind}, not text")
