"""Tables with one turn to a row, as logs and help desks export them, gathered into conversations."""

import json
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import chain, groupby
from operator import itemgetter
from typing import Any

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
_OF_THE_CONVERSATION = (*SYSTEM_FIELDS, *CONTEXT_FIELDS, "tools", "functions", *LABEL_FIELDS)
_OF_AN_EXCHANGE = (*LABEL_FIELDS, *CONTEXT_FIELDS, "history", "rejected")  # which then stands by itself


def are_turns(values: Sequence[Any], *, surely: bool = False) -> bool:
    """Unless it must be `surely` so, a speaker beside a conversation's id is enough, whoever that is."""
    records = [Record(value) for value in values if isinstance(value, dict)]
    if any(row.find(*ANSWER_FIELDS) for row in records) or not any(
        row.find(*CONTENT_FIELDS) for row in records
    ):
        return False
    roles = [role_of(value) for value in values]
    known = "assistant" in roles and 2 * sum(map(bool, roles)) > len(roles)
    if surely:
        return known and not any(row.find("parent_id") for row in records)
    return known or any(row.find(*SPEAKER_FIELDS[:3]) and row.find(*_CHAT_IDS) for row in records)


def are_exchanges(values: Sequence[Any]) -> bool:
    """Whether each row is a prompt with its answer, numbered within a conversation that several share."""
    records = [Record(value) for value in values if isinstance(value, dict)]
    if not (records and is_exchanges(list(values))) or any(row.find(*_OF_AN_EXCHANGE) for row in records):
        return False
    chats = [
        str(row.take(*_CHAT_IDS)) for row in records if row.find(*_CHAT_IDS) and row.find(*_ORDER_FIELDS)
    ]
    return len(set(chats)) < len(chats)


def conversation_rows(name: str, sample: list[Row], rows: Iterator[Row], tally: Tally) -> Iterator[Row]:
    """A row for each conversation. Their turns may be mixed up in the file, so they are sorted on disk."""
    column = _id_column([row.value for row in sample if isinstance(row.value, dict)])
    with closing(sqlite3.connect("")) as table:
        table.execute("CREATE TABLE turns (number, chat, position, place, turn)")
        chat, last_position, numbered = "", -1, False
        for number, (place, value, _) in enumerate(chain(sample, rows)):
            keys = {fold(str(key)): key for key in value} if isinstance(value, dict) else {}
            orders = (keys[key] for key in _ORDER_FIELDS if key in keys and key != column)
            order = next((key for key in orders if str(value[key]).isdecimal()), None)
            position = min(int(value.pop(order)), 2**62) if order else 0
            # A sheet may give the id only on a conversation's first row.
            if column in keys and not is_blank(given := value.pop(keys[column])):
                chat = str(given).strip()
            elif not column and (role_of(value) == "system" or (order and position < last_position)):
                chat = str(number)
            last_position, numbered = position, numbered or bool(order)
            turn = as_json(value).encode(errors="surrogatepass")
            stored = (number, json.dumps(chat), position if column else 0, place, turn)
            table.execute("INSERT INTO turns VALUES (?, ?, ?, ?, ?)", stored)
        if not (column or chat or numbered):
            notice = f"{name} is read as one conversation. If it holds several, add a conversation_id."
            tally.notices.setdefault("no id", notice)
        query = (
            "SELECT chat, place, turn FROM turns "
            "ORDER BY MIN(number) OVER (PARTITION BY chat), position, number"
        )
        for _, group in groupby(table.execute(query), itemgetter(0)):
            found = [(place, loads(turn.decode(errors="surrogatepass"))) for _, place, turn in group]
            turns = [turn for _, turn in found]
            # What belongs to the whole conversation stands on its first turn, or on each.
            shared = {key: turn.pop(key) for turn in reversed(turns) for key in _of_the_conversation(turn)}
            yield Row(f"the conversation from {found[0][0]}", shared | {"turns": turns})


def _id_column(values: list[dict[str, Any]]) -> str | None:
    """By its name, or else the first whose values part the rows into whole conversations."""
    records, roles = list(map(Record, values)), list(map(role_of, values))
    ids = [str(row.peek("id")) for row in records if row.find("id")]
    names = (*_CHAT_IDS, "id") if len(set(ids)) < len(ids) else _CHAT_IDS
    if named := next((name for name in names if any(row.find(name) for row in records)), None):
        return named
    taken = (*SPEAKER_FIELDS, *CONTENT_FIELDS, *_ORDER_FIELDS, *_OF_THE_CONVERSATION)
    for name in (name for name in records[0] if name not in taken):
        cells = ((str(row.peek(name)), role) for row, role in zip(records, roles, strict=True))
        runs = [(cell, [role for _, role in run]) for cell, run in groupby(cells, itemgetter(0))]
        whole = all(run[0] != "assistant" and "assistant" in run for _, run in runs[:-1])
        if whole and 1 < len(runs) == len(dict(runs)):
            return name
    return None


def _of_the_conversation(turn: Any) -> list[str]:
    if not isinstance(turn, dict):
        return []
    return [key for key, cell in turn.items() if fold(key) in _OF_THE_CONVERSATION and not is_blank(cell)]
