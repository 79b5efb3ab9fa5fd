"""Tell from a table's first rows which fields hold its examples."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from gptlab.config.schema import FinetuningConfig
from gptlab.data.chat.branches import is_tree
from gptlab.data.chat.ratings import PAIR_FIELDS, SURELY_OF_A_PAIR, pair_fields
from gptlab.data.chat.records import Record, as_flag, parsed
from gptlab.data.chat.turns import (
    ANSWER_FIELDS,
    CONTEXT_FIELDS,
    PROMPT_FIELDS,
    is_alternating,
    is_chat,
    is_exchanges,
)
from gptlab.data.readers import NoTextField
from gptlab.data.readers.fields import (
    MISSING,
    USUAL_FIELDS,
    fields_of,
    fold,
    is_blank,
    lookup,
    names_speakers,
)

# In order of preference.
MESSAGE_FIELDS = (
    *("messages", "conversations", "conversation", "chat", "dialog", "dialogue"),
    *("contents", "chat_messages", "turns", "exchanges"),
)
_DIALOGUE_FIELDS = MESSAGE_FIELDS[:6]  # in which a list of texts is said by two speakers
INPUT_FIELDS = ("input", *CONTEXT_FIELDS, "choices", "options")  # that follow a prompt
# The names that can hardly mean anything but half of an example.
_HALVES = (*PROMPT_FIELDS[:5], *ANSWER_FIELDS[:5], "questions", "answers")
_NAMES_A_PROMPT = re.compile(r"(.*[\W_])?(prompt|question|query|instruction)(_text)?")
_DEEPEST_NESTING = 3


@dataclass(frozen=True)
class Layout:
    title: str
    kind: Literal["text", "chat", "turn rows", "ChatGPT", "tree", "pairs", "preferences"]
    fields: tuple[str, ...]  # that every row has; "" is the row itself
    extras: tuple[str, ...] = ()  # that are joined to the prompt, in the rows that have them
    nesting: tuple[str, ...] = ()  # the lists, one within the other, whose items are the examples
    known: bool = False  # one program's export, whose other fields are known to be no part of an example

    def __str__(self) -> str:
        return f"{self.title} ({', '.join(self.fields)})" if any(self.fields) else self.title


def names_in(fields: str | None) -> tuple[str, ...]:
    return tuple(field.strip() for field in fields.split(",")) if fields else ()


def is_conversation(name: str, value: Any) -> bool:
    """Of a field that is named for one."""
    if is_chat(value, any_speaker=True) or is_exchanges(value):
        return True
    return name in _DIALOGUE_FIELDS and is_alternating(value)


def check_named_fields(
    name: str, values: list[dict[str, Any]], keys: FinetuningConfig, text_field: str, *, all_rows: bool
) -> None:
    """Unless the `values` are `all_rows`, the second of two fields may yet come."""
    given = {
        "finetune.messages_field": keys.messages_field,
        "finetune.prompt_field": keys.prompt_field,
        "finetune.answer_field": keys.answer_field,
        "finetune.rejected_field": keys.rejected_field,
        "finetune.label_field": keys.label_field,
        "data.text_field": None if text_field == "auto" else text_field,
    }
    everything = [item for _, items in _levels(values) for item in items]
    for key, fields in given.items():
        for field in names_in(fields)[: None if all_rows else 1]:
            if all(lookup(item, field) is MISSING for item in everything):
                raise NoTextField(f"{name} has no field {field}. {fields_of(values)[1]} Correct {key}.")


def detect(
    values: list[dict[str, Any]], keys: FinetuningConfig, text_field: str, dropped: frozenset[str]
) -> Layout | None:
    if text_field != "auto":
        return Layout("text", "text", names_in(text_field))
    nesting = _nesting(values, keys, dropped)
    if nesting:
        values = [item for value in values for item in flattened(value, nesting, strict=False)]
    records = [Record(value, dropped) for value in values]
    present = list(dict.fromkeys(name for record in records for name in record))
    named = bool(keys.messages_field or keys.prompt_field or keys.answer_field)

    def first(
        names: Sequence[str], fits: Callable[[Any], bool] = lambda cell: cell is not None
    ) -> str | None:
        return next((name for name in names if any(fits(record.peek(name)) for record in records)), None)

    if not named and first(["mapping"], lambda cell: isinstance(cell, dict)):
        return Layout("ChatGPT's export", "ChatGPT", ("mapping",), known=True)
    if not named and (root := "" if any(map(is_tree, values)) else first(present, is_tree)) is not None:
        return Layout("trees of replies", "tree", (root,), known=True)

    answer = keys.answer_field or first(ANSWER_FIELDS)
    sides: tuple[str | None, ...] | None = None
    if keys.rejected_field:
        sides = keys.answer_field or first([name for name, _ in PAIR_FIELDS]) or answer, keys.rejected_field
    # Whoever names one side of a pair as the answer wants only that.
    elif not (keys.answer_field or SURELY_OF_A_PAIR.fullmatch(fold(keys.messages_field or ""))):
        sides = pair_fields(lambda name: name in present and _may_answer(name, records))
        lone = [
            name for name in sorted(present) if name.startswith("rej") and SURELY_OF_A_PAIR.fullmatch(name)
        ]
        if not sides and (worse := first(lone, _is_worded)) and (answer or first(MESSAGE_FIELDS, is_chat)):
            sides = answer, worse
    if sides:
        return Layout("preference pairs", "preferences", tuple(filter(None, sides)), nesting=nesting)

    # Where `user` is not the other half of `assistant`, it is likely the id of whoever asked.
    prompt = first(("user", *PROMPT_FIELDS) if answer == "assistant" else PROMPT_FIELDS)
    text = first(USUAL_FIELDS, lambda cell: not isinstance(cell, dict | None))
    messages = keys.messages_field
    if not (messages or keys.answer_field):
        usual = (name for name in MESSAGE_FIELDS if any(is_conversation(name, r.peek(name)) for r in records))
        messages = next(usual, None)
    if not (messages or (prompt and answer) or (keys.prompt_field and answer) or (text and not named)):
        messages = first([name for name in present if not SURELY_OF_A_PAIR.fullmatch(name)], _has_speakers)
    if messages == "chat_messages" and "uuid" in present:
        return Layout("Claude's export", "chat", (messages,), known=True)
    if messages:
        title = "ShareGPT" if messages == "conversations" else "chat"
        return Layout(title, "chat", (messages,), names_in(keys.prompt_field) or CONTEXT_FIELDS, nesting)

    prompt, *extras = names_in(keys.prompt_field) or [
        prompt,
        *(name for name in INPUT_FIELDS if name != prompt),
    ]
    if prompt and answer:
        title = "nested instances" if nesting else "Alpaca" if prompt == "instruction" else "pairs"
        return Layout(title, "pairs", (prompt, answer), tuple(filter(None, extras)), nesting)
    # With half of a pair there, the text field is more likely the other half than a text to learn whole.
    if text and not (named or nesting or first(_HALVES)):
        return Layout("text", "text", (text,))
    return None


def prompt_of_pair(row: Record) -> str | None:
    """The field with what both answers of a preference pair answer."""
    if usual := next(filter(row.has, PROMPT_FIELDS[:-2]), None):
        return usual
    worded = [name for name, cell in row.unread() if _is_worded(cell)]
    named = [name for name in worded if _NAMES_A_PROMPT.fullmatch(name) and "system" not in name]
    chats = [name for name in worded if is_chat(row.peek(name))]
    for candidates in (named, chats):
        if len(candidates) == 1:
            return candidates[0]
    speakers = (name for name in PROMPT_FIELDS[-2:] if row.has(name) and not _is_id(row.peek(name)))
    return next(speakers, None) or next(filter(row.has, CONTEXT_FIELDS), None)


def flattened(
    value: dict[str, Any], nesting: Sequence[str], *, strict: bool = True
) -> Iterator[dict[str, Any]]:
    """The innermost items, each with the fields of those that it lies in."""
    if not nesting or (cell := lookup(value, nesting[0])) is MISSING:
        yield value
        return
    outer = {key: part for key, part in value.items() if fold(str(key)) != nesting[0]}
    if strict and not (is_blank(parsed(cell)) or _objects_in(cell)):
        raise ValueError(f"its field {nesting[0]} is not a list of objects")
    for item in _objects_in(cell):
        yield from flattened(outer | item, nesting[1:], strict=strict)


def _objects_in(cell: Any) -> list[dict[str, Any]]:
    items = parsed(cell)
    return items if isinstance(items, list) and all(isinstance(item, dict) for item in items) else []


def _levels(values: list[dict[str, Any]]) -> Iterator[tuple[tuple[str, ...], list[dict[str, Any]]]]:
    """The rows, and then the objects in their lists, the outer first, each level with its path."""
    levels: list[tuple[tuple[str, ...], list[dict[str, Any]]]] = [((), values)]
    for path, items in levels:
        yield path, items
        inner: dict[str, list[dict[str, Any]]] = {}
        for item in items if len(path) < _DEEPEST_NESTING else ():
            for key, cell in item.items():
                if objects := _objects_in(cell):
                    inner.setdefault(fold(str(key)), []).extend(objects)
        levels += (((*path, name), objects) for name, objects in inner.items())


def _nesting(
    values: list[dict[str, Any]], keys: FinetuningConfig, dropped: frozenset[str]
) -> tuple[str, ...]:
    """The path to the outermost objects that have an answer or a conversation."""
    usual = (*ANSWER_FIELDS, "chosen")
    for path, items in _levels(values):
        if dropped.intersection(path):
            continue
        if named := keys.messages_field or keys.answer_field:
            if any(lookup(item, named) is not MISSING for item in items):
                return path
            continue
        for record in (Record(item, dropped) for item in items):
            chats = (is_conversation(name, record.peek(name)) for name in MESSAGE_FIELDS)
            if record.find(*usual) or any(chats) or any(_has_speakers(record.peek(name)) for name in record):
                return path
    return ()


def _has_speakers(value: Any) -> bool:
    """Whatever its field is called. A list of `question` and `answer` may as well be of separate examples."""
    if not is_exchanges(value):
        return is_chat(value)
    return names_speakers(parsed(value)[0])


def _is_id(value: Any) -> bool:
    return bool(re.fullmatch(r"[\w@.-]*[\d_@][\w@.-]*", str(value)[:100], re.ASCII))


def _is_worded(value: Any) -> bool:
    return isinstance(value, str | list | dict) and not is_blank(value) and as_flag(value) is None


def _may_answer(name: str, records: list[Record]) -> bool:
    """A field such as `good` or `accepted` may as well hold a flag or a count."""
    return bool(SURELY_OF_A_PAIR.fullmatch(name)) or any(_is_worded(record.peek(name)) for record in records)
