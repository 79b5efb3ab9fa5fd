"""Tables with one turn to a row, as logs and help desks export them, gathered into conversations."""

import json
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import chain, groupby
from typing import Any, NamedTuple

from gptlab.data.chat.conversations import Role
from gptlab.data.chat.ratings import LABEL_FIELDS
from gptlab.data.chat.records import Record, as_json
from gptlab.data.chat.turns import (
    ANSWER_FIELDS,
    CONTENT_FIELDS,
    CONTEXT_FIELDS,
    SPEAKER_FIELDS,
    SYSTEM_FIELDS,
    is_exchanges,
    role_of,
)
from gptlab.data.readers import Row, Tally
from gptlab.data.readers.fields import fold, is_blank
from gptlab.data.readers.json_text import loads

_CHAT_IDS = tuple(
    f"{name}{end}"
    for end in ("_id", "id", "")
    for name in ("conversation", "conv", "chat", "dialog", "dialogue", "thread", "session", "ticket")
)
_ORDER_FIELDS = ("turn", "turn_id", "turn_index", "turn_number", "message_index", "position", "order")
# These fields belong to the whole conversation, whichever of its rows they stand in.
_OF_THE_CONVERSATION = (*SYSTEM_FIELDS, *CONTEXT_FIELDS, "tools", "functions", *LABEL_FIELDS)
# A row with one of these fields is a whole example, and no part of a longer conversation.
_OF_AN_EXAMPLE = (*LABEL_FIELDS, *CONTEXT_FIELDS, "history", "rejected")
_LARGEST_POSITION = 2**62  # SQLite's integers have 64 bits


class _StoredTurn(NamedTuple):
    chat: str
    place: str
    content: bytes  # the row as JSON


def are_turns(values: Sequence[Any], *, surely: bool = False) -> bool:
    """Whether each row is one turn. Unless it must be `surely` so, any speaker beside a chat's id will do."""
    records = [Record(value) for value in values if isinstance(value, dict)]
    has_answers = any(row.find(*ANSWER_FIELDS) for row in records)
    if has_answers or not any(row.find(*CONTENT_FIELDS) for row in records):
        return False
    roles = [role for value in values if (role := role_of(value))]
    has_known_roles = "assistant" in roles and 2 * len(roles) > len(values)
    if surely:
        return has_known_roles and not any(row.find("parent_id") for row in records)
    return has_known_roles or any(
        row.find("role", "from", "speaker") and row.find(*_CHAT_IDS) for row in records
    )


def are_exchanges(values: Sequence[Any]) -> bool:
    """Whether each row is a prompt with its answer, numbered within a conversation that several share."""
    records = [Record(value) for value in values if isinstance(value, dict)]
    if not (records and is_exchanges(list(values))) or any(row.find(*_OF_AN_EXAMPLE) for row in records):
        return False
    chats = [
        str(row.take(*_CHAT_IDS)) for row in records if row.find(*_CHAT_IDS) and row.find(*_ORDER_FIELDS)
    ]
    return len(set(chats)) < len(chats)


def conversation_rows(
    name: str, sample: list[Row], rows: Iterator[Row], tally: Tally, *, keep_ids: bool
) -> Iterator[Row]:
    """A row for each conversation. Their turns may be mixed up in the file, so they are sorted on disk."""
    id_column = _id_column([row.value for row in sample if isinstance(row.value, dict)])
    with closing(sqlite3.connect("")) as table:  # with no name, the database is a temporary file
        table.execute("CREATE TABLE turns (number, chat, position, place, content)")
        chat, last_position, has_positions = "", -1, False
        for number, row in enumerate(chain(sample, rows)):
            chat_id, position = _pop_id_and_position(row.value, id_column)
            starts_again = position is not None and position < last_position
            if not is_blank(chat_id):  # a sheet may give the id only on a conversation's first row
                chat = str(chat_id).strip()
            elif not id_column and (role_of(row.value) == "system" or starts_again):
                chat = str(number)
            last_position, has_positions = position or 0, has_positions or position is not None
            content = as_json(row.value).encode(errors="surrogatepass")
            stored = (number, json.dumps(chat), last_position if id_column else 0, row.place, content)
            table.execute("INSERT INTO turns VALUES (?, ?, ?, ?, ?)", stored)
        if not (id_column or chat or has_positions):
            notice = f"{name} is read as one conversation. If it holds several, add a conversation_id."
            tally.notices.setdefault("no id", notice)
        query = (
            "SELECT chat, place, content FROM turns "
            "ORDER BY MIN(number) OVER (PARTITION BY chat), position, number"
        )
        for stored_id, group in groupby(map(_StoredTurn._make, table.execute(query)), lambda turn: turn.chat):
            place, fields, _ = _conversation_row(list(group))
            if id_column and keep_ids:
                fields = {id_column: json.loads(stored_id)} | fields
            yield Row(place, fields)


def _pop_id_and_position(value: Any, id_column: str | None) -> tuple[Any, int | None]:
    """Take the chat's id and the turn's number out of a row. Either is None if the row lacks it."""
    if not isinstance(value, dict):
        return None, None
    keys = {fold(str(key)): key for key in value}
    position = None
    for name in _ORDER_FIELDS:
        if name in keys and name != id_column and str(value[keys[name]]).isdecimal():
            position = min(int(value.pop(keys[name])), _LARGEST_POSITION)
            break
    return value.pop(keys[id_column]) if id_column in keys else None, position


def _conversation_row(stored: list[_StoredTurn]) -> Row:
    turns = [loads(turn.content.decode(errors="surrogatepass")) for turn in stored]
    # What belongs to the whole conversation stands on its first turn, or on each. The first value wins.
    shared = {key: turn.pop(key) for turn in reversed(turns) for key in _of_the_conversation(turn)}
    return Row(f"the conversation from {stored[0].place}", shared | {"turns": turns})


def _id_column(values: list[dict[str, Any]]) -> str | None:
    """The column with the chats' ids: one that is named so, or else the first that parts whole chats."""
    records, roles = list(map(Record, values)), list(map(role_of, values))
    ids = [str(row.peek("id")) for row in records if row.find("id")]
    ids_repeat = len(set(ids)) < len(ids)
    for name in (*_CHAT_IDS, "id") if ids_repeat else _CHAT_IDS:
        if any(row.find(name) for row in records):
            return name
    known = (*SPEAKER_FIELDS, *CONTENT_FIELDS, *_ORDER_FIELDS, *_OF_THE_CONVERSATION)
    for name in records[0]:
        if name not in known and _parts_whole_chats([str(row.peek(name)) for row in records], roles):
            return name
    return None


def _parts_whole_chats(cells: list[str], roles: list[Role | None]) -> bool:
    """Whether equal cells stand together, and each run of them has a question and then an answer."""
    runs = [[roles[index] for index in run] for _, run in groupby(range(len(cells)), cells.__getitem__)]
    finished = runs[:-1]  # the sample may end in the middle of the last chat
    are_chats = all(run[0] != "assistant" and "assistant" in run for run in finished)
    return are_chats and 1 < len(runs) == len(set(cells))


def _of_the_conversation(turn: Any) -> list[str]:
    if not isinstance(turn, dict):
        return []
    return [key for key, cell in turn.items() if fold(key) in _OF_THE_CONVERSATION and not is_blank(cell)]
