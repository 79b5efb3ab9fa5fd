"""Tables with one turn to a row, as logs and help desks export them, gathered into conversations."""

import json
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import chain, groupby
from operator import itemgetter
from typing import Any

from gptlab.data.ratings import LABEL_FIELDS
from gptlab.data.readers import Row, Tally
from gptlab.data.readers.fields import fold, is_blank
from gptlab.data.readers.json_rows import loads
from gptlab.data.turns import (
    ANSWER_FIELDS,
    CONTENT_FIELDS,
    SPEAKER_FIELDS,
    SYSTEM_FIELDS,
    Record,
    as_json,
    role_of,
)
from gptlab.errors import UserError

_CHAT_IDS = tuple(
    f"{name}{end}"
    for end in ("_id", "id", "")
    for name in ("conversation", "conv", "chat", "dialog", "dialogue", "thread", "session", "ticket")
)
_ORDER_FIELDS = ("turn", "turn_id", "turn_index", "turn_number", "message_index", "position", "order")


def are_turns(values: Sequence[Any], *, surely: bool = False) -> bool:
    """Unless it must be `surely` so, a speaker beside a conversation's id is enough, whoever that is."""
    records = [Record(value) for value in values if isinstance(value, dict)]
    if any(own.find(*ANSWER_FIELDS) for own in records) or not any(
        own.find(*CONTENT_FIELDS) for own in records
    ):
        return False
    roles = [role_of(value) for value in values]
    named = any(own.find(*SPEAKER_FIELDS[:3]) and own.find(*_CHAT_IDS) for own in records)
    known = "assistant" in roles and 2 * sum(map(bool, roles)) > len(roles)
    return known and not any(own.find("parent_id") for own in records) if surely else known or named


def conversation_rows(name: str, sample: list[Row], rows: Iterator[Row], tally: Tally) -> Iterator[Row]:
    """A row for each conversation. Their turns may be mixed up in the file, so they are sorted on disk."""
    records = [Record(row.value) for row in sample if isinstance(row.value, dict)]
    if any(own.find("parent_id") for own in records):
        raise UserError(
            f"The field parent_id in {name} makes its turns a tree, which gptlab does not read. Give each "
            "conversation as one row, with a list of messages."
        )
    ids = [str(own.peek("id")) for own in records if own.find("id")]
    names = (*_CHAT_IDS, *["id"] * (len(set(ids)) < len(ids)))
    column = next((own for own in names if any(record.find(own) for record in records)), None)
    if not column:
        notice = f"{name} has no conversation_id, so a new conversation begins only at a system turn."
        tally.notices.setdefault("no id", notice)
    with closing(sqlite3.connect("")) as table:
        table.execute("CREATE TABLE turns (number, chat, position, place, turn)")
        chat = ""
        for number, (place, value, _) in enumerate(chain(sample, rows)):
            own = {fold(str(key)): key for key in value} if isinstance(value, dict) else {}
            if column in own and not is_blank(
                given := value.pop(own[column])
            ):  # a sheet may give it only once
                chat = str(given).strip()
            elif not column and role_of(value) == "system":
                chat = str(number)
            order = next(
                (own[key] for key in _ORDER_FIELDS if key in own and str(value[own[key]]).isdecimal()), None
            )
            position = min(int(value.pop(order)), 2**62) if order and column else 0
            stored = (
                number,
                json.dumps(chat),
                position,
                place,
                as_json(value).encode(errors="surrogatepass"),
            )
            table.execute("INSERT INTO turns VALUES (?, ?, ?, ?, ?)", stored)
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


def _of_the_conversation(turn: Any) -> list[str]:
    names = (*SYSTEM_FIELDS, "tools", "functions", *LABEL_FIELDS)
    return (
        [key for key, own in turn.items() if fold(key) in names and not is_blank(own)]
        if isinstance(turn, dict)
        else []
    )
