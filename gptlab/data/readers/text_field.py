"""Find the field of a table that holds its text, and take the text from each row."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from gptlab.data import readers
from gptlab.data.readers import SURROGATE, NoTextField, Row, Tally
from gptlab.data.readers.fields import (
    MISSING,
    USUAL_FIELDS,
    as_list,
    field_names,
    fields_sentence,
    first_rows,
    fold,
    is_null,
    lookup,
    note_unused,
    setting,
)
from gptlab.data.readers.prose import LARGE_SHARE, ReadTexts, strings_in
from gptlab.errors import UserError, did_you_mean

_CLEAR_LEAD = 3  # how many times longer than any other a field must be to be taken for the text
_SAMPLE_ROWS, _SAMPLE_CHARACTERS = 100, 2**22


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
        """Whether a JSON object is one row, and does not wrap a list of rows."""
        return any(isinstance(lookup(value, name), str) for name in self.wanted)

    def texts(self, name: str, kind: str, rows: Iterator[Row], tally: Tally) -> Iterator[str]:
        """The text of each row. `name` is the file's, and `kind` its format."""
        sample = first_rows(rows, _SAMPLE_ROWS, _SAMPLE_CHARACTERS)
        records = [row.value for row in sample if isinstance(row.value, dict)]
        are_bare = sum(isinstance(row.value, str | bytes | list) for row in sample) > len(records)
        fields = [] if are_bare or not sample else self._choose(name, records, tally)
        tally.read_as(f"{kind}, field {', '.join(fields)}" if fields else kind)
        folded = set(map(fold, fields))
        for row in chain(sample, rows):
            if isinstance(row.value, dict):
                note_unused(row.value, folded, tally)
            try:
                parts = [_text(lookup(row.value, field), field) for field in fields] or [_text(row.value)]
            except ValueError as error:
                tally.bad_row(name, row.place, str(error))
                continue
            text = parts[0] if len(parts) == 1 else "\n\n".join(filter(str.strip, parts))
            if not text.isascii() and SURROGATE.search(text):
                tally.half_character(name, row.place)
                text = SURROGATE.sub("\ufffd", text)
            yield text

    def _choose(self, name: str, records: Sequence[dict[str, Any]], tally: Tally) -> list[str]:
        if self._asked != "auto":
            return self._asked_fields(name, records)
        lengths: Counter[str] = Counter()
        for record in records:
            lengths.update(dict(_lengths(record)))
        if usual := [field for field in lengths if fold(field) in USUAL_FIELDS]:
            field = min(usual, key=lambda field: USUAL_FIELDS.index(fold(field)))
            _check_other_fields(name, field, records)
            return [field]
        longest = _clearly_longest(lengths)
        if longest is not None and any(isinstance(lookup(record, longest), str) for record in records):
            notice = f"The text of {name} is its longest field, {longest}. data.text_field names another."
            tally.notices.setdefault("field", notice)
            return [longest]
        raise NoTextField(
            f"It is not clear which field of {name} is the text. {fields_sentence(records)} Name one, or "
            "several with commas between, in data.text_field; data.format=text reads the file as it stands."
        )

    def _asked_fields(self, name: str, records: Sequence[dict[str, Any]]) -> list[str]:
        """A value with commas is one name if a field has that name, and else several."""
        for fields in ([self._asked], [part.strip() for part in self._asked.split(",")]):
            if all(any(lookup(record, field) is not MISSING for record in records) for field in fields):
                return fields
        hint = did_you_mean(self._asked, field_names(records))
        raise NoTextField(
            f"{name} has no field {self._asked}.{hint} {fields_sentence(records)} Correct data.text_field."
        )


def _clearly_longest(lengths: Counter[str]) -> str | None:
    if not lengths:
        return None
    longest = max(lengths, key=lengths.__getitem__)
    runner_up = max((length for field, length in lengths.items() if field != longest), default=0)
    return longest if lengths[longest] > _CLEAR_LEAD * runner_up else None


def _check_other_fields(name: str, field: str, records: Sequence[dict[str, Any]]) -> None:
    """Refuse to take that field alone, if the others hold much of the text. Copies count once."""
    read_characters, seen = 0, set[str]()
    unread_characters: Counter[str] = Counter()
    for record in records:
        texts = [text for _, text in strings_in(field, lookup(record, field))]
        if not texts:
            continue
        read = ReadTexts(texts)
        read_characters += sum(map(len, texts))
        for key, value in record.items():
            if not isinstance(value, str | list):
                continue
            for inner_key, text in strings_in(fold(str(key)), value):
                # A field such as `html` holds the same text in another form.
                is_same_text = len(read.last) > 200 and read.last[:40] in text
                if text not in seen and not is_same_text:
                    unread_characters[str(key)] += read.new_characters(inner_key, text)
                seen.add(text)
    unread = unread_characters.total()
    if (share := unread / max(1, unread + read_characters)) <= LARGE_SHARE:
        return
    others = [key for key, size in unread_characters.items() if size > unread / len(unread_characters) / 10]
    advice = f"To train on {field} alone, give {setting('data.text_field', field)}."
    other_values = (item for record in records for key in others for item in as_list(record.get(key) or ""))
    if all(isinstance(value, str) for value in other_values):
        together = [key for key in field_names(records) if key == field or key in others]
        advice = f"To join them, give {setting('data.text_field', *together)}. {advice}"
    raise LeavesOutText(
        f"In {name}, {share:.0%} of the text is not in {field} but in {', '.join(others)}. {advice}", field
    )


def _lengths(record: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, int]]:
    """Each field's path and the length of its text. Numbers, dates, addresses and ids count for nothing."""
    for key, value in record.items():
        path = f"{prefix}{key}"
        if isinstance(value, dict) and prefix.count(".") < 3:
            yield from _lengths(value, f"{path}.")
        elif isinstance(value, dict):
            yield path, len(str(value))
        elif isinstance(value, bytes | None):
            yield path, 0
        elif isinstance(value, list):  # such as a conversation, beside which a title is not the text
            yield path, sum(len(str(item)) for item in value if isinstance(item, dict | str))
        elif isinstance(value, str):
            is_one_word = value.isascii() and len(value) < 200 and " " not in value.strip()
            yield path, 0 if is_one_word or not any(map(str.isalpha, value)) else len(value)


def _text(value: Any, field: str | None = None) -> str:
    """The text of a field, or of a bare row. Raises ValueError with the reason why the row is broken."""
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
    if is_null(value):
        return ""
    if value is MISSING:
        raise ValueError(f"it has no field {field}")
    subject = f"its field {field}" if field else "it"
    kind = {dict: "an object", list: "a list", bool: "true or false"}.get(type(value), "a number")
    raise ValueError(f"{subject} is {kind}, not text")
