"""Find the rows in a JSON file of any size: a list of rows, alone or inside an object that wraps it."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

from gptlab.data.readers import Row, Tally, numbered, split_named
from gptlab.data.readers.decoding import Decoded
from gptlab.data.readers.fields import fold, names_speakers, note_unused
from gptlab.data.readers.json_stream import JsonStream
from gptlab.data.readers.json_text import BrokenJson, JsonDocument, JsonList
from gptlab.errors import UserError

LARGEST_LOADED_CHARACTERS = 2**25  # a larger file is streamed
LONGEST_HELD_CHARACTERS = 2**23  # a longer list is taken for a list of rows, and never for a part of one row

# Members of a wrapping object that belong to each of its rows, and those that only describe the file.
_OF_EVERY_ROW = re.compile(r"system(_?(prompt|message|instruction))?|context|tools")
_ABOUT_THE_FILE = re.compile("description|licen[cs]e|copyright|citation|readme|info|about|note|comment")
_LONG_TEXT_CHARACTERS = 200

IsRow = Callable[[dict[str, Any]], bool]  # tells an object that is one row from one that wraps the rows


def read_json(text: Decoded, is_row: IsRow, tally: Tally) -> Iterator[Row]:
    try:
        yield from _rows(_top_level(text, is_row, tally), is_row)
    except BrokenJson as broken:
        if not tally.skip_bad_rows:
            raise UserError(f"{text.name}, {broken.place}: {broken.cause}. {broken.remedy}.") from None
        tally.bad_row(text.name, broken.place, broken.cause)
        notice = f"{text.name} was read only up to its first fault ({broken.place}: {broken.cause})."
        tally.notices.setdefault("broken JSON", notice)


def _top_level(text: Decoded, is_row: IsRow, tally: Tally) -> Iterator[Row | JsonList]:
    """The file's top-level lists, and the rows of its other top-level values."""
    start = text.file.read(LARGEST_LOADED_CHARACTERS + 1)
    if len(start) > LARGEST_LOADED_CHARACTERS:
        return _streamed(JsonStream(start, text), is_row, tally)
    return _loaded(JsonDocument(start, text), is_row, tally)


def _loaded(document: JsonDocument, is_row: IsRow, tally: Tally) -> Iterator[Row | JsonList]:
    for found in document.values():
        if isinstance(found, Row) and isinstance(found.value, dict):
            yield from _unwrap(found, is_row, tally)
        else:
            yield found


def _streamed(stream: JsonStream, is_row: IsRow, tally: Tally) -> Iterator[Row | JsonList]:
    for number, (event, value) in enumerate(stream.events, 1):
        place = f"value {number}"
        stream.start_record()
        if event == "start_array":
            yield JsonList(place, stream.items())
        elif event == "start_map":
            yield from _stream_object(stream, place, is_row, tally)
        else:
            yield Row(place, stream.build(event, value))


def _stream_object(stream: JsonStream, place: str, is_row: IsRow, tally: Tally) -> Iterator[Row]:
    """An object is either one row, however long, or a wrapper whose long lists are given row by row."""
    members: dict[str, Any] = {}
    is_wrapper = False
    for _, key in stream.until("end_map"):
        event, value = next(stream.events)
        if event != "start_array":
            members[key] = stream.build(event, value, depth=2)
            continue
        start, held = stream.offset, []
        for row in stream.items(are_records=False):
            held.append(row)
            if stream.offset - start > LONGEST_HELD_CHARACTERS and not is_row({key: [held[0].value]}):
                yield from _rows_in(members, is_row, tally)
                for item in chain(held, stream.items(first_number=len(held) + 1)):
                    yield item._replace(split=split_named(key))
                members, is_wrapper = {}, True
                break
        else:
            members[key] = [row.value for row in held]
    if is_wrapper:
        yield from _rows_in(members, is_row, tally)
    else:
        yield from _unwrap(Row(place, members), is_row, tally)


def _rows(values: Iterator[Row | JsonList], is_row: IsRow) -> Iterator[Row]:
    """A file's only list is its rows. In a file of several values, a list of turns or texts is one row."""
    held: list[Row] = []  # the items of the last list, until it is known which of the two it is
    held_place, count = "", 0
    try:
        for value in values:
            count += 1
            if held:
                yield Row(held_place, [row.value for row in held])
                held = []
            if isinstance(value, Row):
                yield value
                continue
            held_place, characters = value.place, 0
            for row in value.items:
                held.append(row)
                characters += len(str(row.value))
                if characters > LONGEST_HELD_CHARACTERS or not _may_be_turn(held[0].value, is_row):
                    rows, held = chain(held, value.items), []
                    yield from rows
    except BrokenJson:
        if count == 1:
            yield from held
        raise
    if count == 1:
        yield from held
    elif held:
        yield Row(held_place, [row.value for row in held])


def _may_be_turn(value: Any, is_row: IsRow) -> bool:
    if not isinstance(value, dict):
        return isinstance(value, str)
    has_speaker = not {"role", "from", "speaker", "parts"}.isdisjoint(map(fold, value))
    return has_speaker or names_speakers(value) or is_row({"": [value]})


def _unwrap(row: Row, is_row: IsRow, tally: Tally) -> Iterable[Row]:
    """The rows that an object holds, or the object itself if it is one row."""
    members = row.value
    if is_row(members):
        return [row]

    # {"train": [...], "test": [...]}, where each split may have any of the forms below
    splits = [key for key, value in members.items() if split_named(key) and isinstance(value, list | dict)]
    if splits:
        rows = [inner for key in splits for inner in _rows_of_split(key, members[key], is_row, tally)]
        others = {key: value for key, value in members.items() if key not in splits}
        return rows + _rows_in(others, is_row, tally)

    # {"data": [{...}, {...}]}
    lists = _filled_lists(members)
    if tables := [key for key, items in lists.items() if isinstance(items[0], dict)]:
        tables = [key for key in tables if fold(key) != "tools"] or tables
        return _rows_in(members, is_row, tally, longest=max(tables, key=lambda key: len(lists[key])))

    # {"text": [...], "id": [...]}
    if len({len(column) for column in lists.values()}) == 1:
        note_unused(members, set(map(fold, lists)), tally)
        return numbered(dict(zip(lists, cells, strict=True)) for cells in zip(*lists.values(), strict=True))

    if not (members and all(isinstance(value, dict) for value in members.values())):
        return [row]
    first = next(iter(members.values()))
    # {"text": {"0": ..., "1": ...}, "id": {"0": ..., "1": ...}}, as pandas saves a table
    if not is_row(first) and is_row(dict.fromkeys(members, "")):
        return numbered({key: column.get(label) for key, column in members.items()} for label in first)
    # {"id1": {...}, "id2": {...}}
    return numbered(members.values())


def _rows_of_split(key: str, value: Any, is_row: IsRow, tally: Tally) -> list[Row]:
    rows = numbered(value) if isinstance(value, list) else _unwrap(Row("row 1", value), is_row, tally)
    return [Row(f"{key}, {row.place}", row.value, split_named(key)) for row in rows]


def _rows_in(members: dict[str, Any], is_row: IsRow, tally: Tally, longest: str | None = None) -> list[Row]:
    """The rows of a wrapper's lists. If none is known to hold rows, those shaped like the `longest` do."""
    lists = _filled_lists(members)
    first_objects = {key: items[0] for key, items in lists.items() if isinstance(items[0], dict)}
    keys = [key for key in lists if split_named(key) or (key in first_objects and is_row(first_objects[key]))]
    if not keys and longest is not None:
        keys = [key for key, first in first_objects.items() if first.keys() == first_objects[longest].keys()]
    shared = {key: value for key, value in members.items() if _is_of_every_row(fold(key), value)}
    keys = [key for key in keys if key not in shared] or keys
    shared = {key: value for key, value in shared.items() if keys and key not in keys}
    note_unused(members, set(map(fold, [*keys, *shared])), tally)
    return [
        row._replace(value=shared | row.value) if isinstance(row.value, dict) else row
        for key in keys
        for row in numbered(lists[key], split_named(key))
    ]


def _filled_lists(members: dict[str, Any]) -> dict[str, list[Any]]:
    return {key: value for key, value in members.items() if isinstance(value, list) and value}


def _is_of_every_row(name: str, value: Any) -> bool:
    is_long_text = isinstance(value, str) and len(value) > _LONG_TEXT_CHARACTERS
    return (is_long_text and not _ABOUT_THE_FILE.search(name)) or bool(_OF_EVERY_ROW.fullmatch(name))
