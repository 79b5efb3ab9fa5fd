"""Conversations that are trees: an app's export with its edits, and threads of replies."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from gptlab.data.chat.conversations import Call, Turn, as_context
from gptlab.data.chat.records import Record, as_flag, as_number, parsed, text_in
from gptlab.data.chat.turns import TurnReader, is_chat, role_of
from gptlab.data.readers import Row, Tally
from gptlab.data.readers.fields import fold, lookup

PARENT_FIELDS = (
    "parent_message_uuid",
    "parent_id",
    "parentid",
    "parent_message_id",
    "parentmessageid",
    "parent",
)
_ID_FIELDS = ("uuid", "message_id", "messageid", "id")
_LEAF_FIELDS = ("current_leaf_message_uuid", "current_node", "currentid", "current_id")
REPLY_FIELDS = ("replies", "children")
_MERIT = re.compile(r"(\w+_)?(score|reward|rating|(up)?votes|likes)|(is_?)?(accepted|correct|best|selected)")
_LINKS = frozenset((*PARENT_FIELDS, *_ID_FIELDS))


def _id_of(message: Record, names: tuple[str, ...] = _ID_FIELDS) -> str | None:
    """The id as text. pandas writes 7 as 7.0 in a column with gaps, so that ending is dropped."""
    found = message.take(*names)
    return None if found is None else str(found).strip().removesuffix(".0")


def _path_to(leaf: str | None, parents: Mapping[Any, Any], tally: Tally) -> list[str]:
    """The ids from the root down to `leaf`. `parents` has each message's parent, by their ids."""
    branch: dict[str, None] = {}
    node = leaf
    while isinstance(node, str) and node in parents and node not in branch:
        branch[node] = None
        node = parents[node]
    if len(branch) < len(parents):
        notice = "Of a conversation with edits or regenerated answers, only the branch that was kept is read."
        tally.notices.setdefault("branches", notice)
    return list(reversed(branch))


def kept_messages(messages: Any, row: Record, tally: Tally) -> Any:
    """If the messages name their parents: the branch that the row names, or else the newest. Else all."""
    listed = parsed(messages)
    if not (isinstance(listed, list) and listed and all(isinstance(message, dict) for message in listed)):
        return listed
    if not any(map(Record(listed[-1]).has, PARENT_FIELDS)):
        return listed
    records = list(map(Record, listed))
    by_id = dict(zip(map(_id_of, records), listed, strict=True))
    parents = {_id_of(record): _id_of(record, PARENT_FIELDS) for record in records}
    if None in by_id or len(by_id) < len(listed) or not by_id.keys() & parents.values():
        return listed
    if (leaf := _id_of(row, _LEAF_FIELDS)) not in by_id:
        answered = set(parents.values())
        leaves = [record for record in records if _id_of(record) not in answered] or records
        leaf = _id_of(max(reversed(leaves), key=lambda record: str(record.peek("created_at") or "")))
    branch = (by_id[message_id] for message_id in _path_to(leaf, parents, tally))
    return [{key: cell for key, cell in message.items() if fold(key) not in _LINKS} for message in branch]


def chatgpt_turns(row: Record, reader: TurnReader) -> list[Turn]:
    """ChatGPT's export has a branch for each edit and each regenerated answer."""
    nodes = row.get("mapping")
    if not (isinstance(nodes, dict) and all(isinstance(node, dict) for node in nodes.values())):
        raise ValueError("its field mapping is not a tree of messages")
    parents = {node_id: node.get("parent") for node_id, node in nodes.items()}
    branch = _path_to(row.take("current_node") or next(reversed(nodes), None), parents, reader.tally)
    messages = (nodes[node_id].get("message") for node_id in branch)
    return [
        turn
        for message in messages
        if isinstance(message, dict)
        for turn in _chatgpt_message(message, reader)
    ]


def _chatgpt_message(message: dict[str, Any], reader: TurnReader) -> Iterator[Turn]:
    role, content = lookup(message, "author.role"), message.get("content")
    content = content if isinstance(content, dict) else {}
    kind = content.get("content_type")
    body = content.get("parts") or content.get("text") or content.get("result")
    if kind == "thoughts":
        thoughts = (text_in(lookup(step, "content"), "thoughts") for step in content.get("thoughts") or ())
        yield Turn("assistant", "", "\n\n".join(thoughts))
    elif not body or lookup(message, "metadata.is_visually_hidden_from_conversation") is True:
        if body != [""] and kind not in ("text", None):
            reader.tally.not_read(f"mapping.{kind}")
    else:
        record = Record({"role": role, "content": body, "name": lookup(message, "author").get("name")})
        for turn in reader.turn(record, "mapping.message"):
            if role == "assistant" and (tool := message.get("recipient")) not in ("all", None):
                if not isinstance(arguments := parsed(turn.text), dict):
                    arguments = {"input": turn.text}
                yield Turn("assistant", "", calls=(Call(str(tool), arguments),))
            elif not turn.is_empty:
                yield turn


def is_tree(value: Any) -> bool:
    """Whether the value is a turn with its replies, as OpenAssistant's are."""
    if not isinstance(value := parsed(value), dict) or role_of(value) is None:
        return False
    return any(is_chat(lookup(value, name)) for name in REPLY_FIELDS)


def best_chats(root: Record, reader: TurnReader) -> list[list[Turn]]:
    """A chat for each way down a tree along its best replies. A shared answer is learned once."""
    chats: list[list[Turn]] = []
    path: list[Turn] = []
    waiting = [(root, 0)]  # messages to visit, each with the number of turns before it
    while waiting:
        message, depth = waiting.pop()
        del path[depth:]
        turns = reader.turn(message, "replies")
        path += turns
        replies = _best_replies(message, reader)
        waiting += ((reply, len(path)) for reply in reversed(replies))
        message.take("rank")
        message.note_unused(reader.tally)
        if not replies and (not chats or any(turn.role == "assistant" and turn.learned for turn in path)):
            chats.append(path)
            path = as_context(path)
    return chats


def _best_replies(message: Record, reader: TurnReader) -> list[Record]:
    listed = parsed(message.take(*REPLY_FIELDS)) or []
    if not (isinstance(listed, list) and all(isinstance(reply, dict) for reply in listed)):
        raise ValueError("its field replies is not a list of turns")
    replies = [Record(reply, reader.dropped) for reply in listed if not _is_withdrawn(reply)]
    best = best_of(replies)
    if len(best) < len(listed):
        reader.tally.notices.setdefault("replies", "Of the replies to a turn, only the best are read.")
    return best


def _is_withdrawn(reply: dict[str, Any]) -> bool:
    return bool(as_flag(lookup(reply, "deleted"))) or as_flag(lookup(reply, "review_result")) is False


def best_of(answers: list[Record]) -> list[Record]:
    """The answers with the first rank or the highest score, or all if nothing tells them apart."""
    present = dict.fromkeys(name for answer in answers for name in answer)
    for name in ("rank", *filter(_MERIT.fullmatch, present)):
        marks = [as_number(answer.take(name)) for answer in answers]
        if given := [mark for mark in marks if mark is not None]:
            best = min(given) if name == "rank" else max(given)
            answers = [answer for answer, mark in zip(answers, marks, strict=True) if mark == best]
    return answers


def tree_rows(rows: Iterable[Row]) -> Iterator[Row]:
    """From a row for each turn, which names its parent, to a row for each tree."""
    listed = list(rows)
    by_id: dict[str | None, dict[str, Any]] = {}
    for row in listed:
        if isinstance(row.value, dict):
            by_id[_id_of(Record(row.value))] = row.value
            row.value["replies"] = []
    by_id.pop(None, None)
    roots = []
    for row in listed:
        parent_id = _id_of(Record(row.value), PARENT_FIELDS) if isinstance(row.value, dict) else None
        if (parent := by_id.get(parent_id)) is None or parent is row.value:
            roots.append(row)
        else:
            parent["replies"].append(row.value)
    return iter(roots)


def rows_name_parents(values: Iterable[Any]) -> bool:
    """Whether some of these rows are replies to others."""
    records = [Record(value) for value in values if isinstance(value, dict)]
    ids = {_id_of(record) for record in records} - {None}
    return any(_id_of(record, PARENT_FIELDS) in ids for record in records)
