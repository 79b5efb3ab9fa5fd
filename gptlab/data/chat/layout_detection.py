"""Tell from a table's first rows which fields hold its examples."""

import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from gptlab.data.chat.branches import is_tree
from gptlab.data.chat.named_fields import NamedFields
from gptlab.data.chat.ratings import PAIR_FIELDS, SURELY_OF_A_PAIR, pair_fields
from gptlab.data.chat.records import Record, as_flag, parsed
from gptlab.data.chat.turns import (
    ANSWER_FIELDS,
    CLEAR_ANSWER_FIELDS,
    CLEAR_PROMPT_FIELDS,
    CONTEXT_FIELDS,
    PROMPT_FIELDS,
    SPEAKER_PROMPT_FIELDS,
    is_alternating,
    is_chat,
    is_exchanges,
)
from gptlab.data.readers import NoTextField
from gptlab.data.readers.fields import (
    MISSING,
    USUAL_FIELDS,
    field_names,
    fields_sentence,
    fold,
    is_blank,
    lookup,
    names_speakers,
)
from gptlab.errors import did_you_mean

# In these fields, a bare list of texts is what two speakers said in turn.
_DIALOGUE_FIELDS = ("messages", "conversations", "conversation", "chat", "dialog", "dialogue")
MESSAGE_FIELDS = (*_DIALOGUE_FIELDS, "contents", "chat_messages", "turns", "exchanges")  # by preference
INPUT_FIELDS = ("input", *CONTEXT_FIELDS, "choices", "options")  # their text is appended to the prompt
# These names can hardly mean anything but one half of an example.
_HALVES = (*CLEAR_PROMPT_FIELDS, "input", *CLEAR_ANSWER_FIELDS, "questions", "answers")
_NAMES_A_PROMPT = re.compile(r"(.*[\W_])?(prompt|question|query|instruction)(_text)?")
_DEEPEST_NESTING = 3
_MOST_SUGGESTED_FIELDS = 12

WHOLE_ROW = ""  # in place of a field's name, where the row itself is the text, the chat or the tree


@dataclass(frozen=True)
class Layout:
    """`fields` are those that every row has: for pairs, the prompt and then the answer's fields."""

    title: str
    kind: Literal["text", "chat", "turn rows", "ChatGPT", "tree", "pairs", "preferences"]
    fields: tuple[str, ...]
    extras: tuple[str, ...] = ()  # fields that are joined to the prompt, in the rows that have them
    nesting: tuple[str, ...] = ()  # the lists, one within the other, whose items are the examples
    is_export: bool = False  # of a known program, whose other fields are no part of an example

    def __str__(self) -> str:
        return f"{self.title} ({', '.join(self.fields)})" if any(self.fields) else self.title


def is_conversation(name: str, value: Any) -> bool:
    """Whether a field with a name such as `messages` holds a conversation."""
    if is_chat(value, any_speaker=True) or is_exchanges(value):
        return True
    return name in _DIALOGUE_FIELDS and is_alternating(value)


def layout_of_bare_rows(values: Sequence[Any]) -> Layout | None:
    """The layout of rows that are lists of turns or strings. None if they are objects with fields."""
    if not any(isinstance(value, dict) for value in values):
        lists = (value for value in values if isinstance(value, list))
        if any(map(is_chat, values)) or any(is_conversation("chat", turns) for turns in lists):
            return Layout("conversations", "chat", (WHOLE_ROW,))
    if 2 * sum(isinstance(value, str) for value in values) > len(values):
        return Layout("text", "text", (WHOLE_ROW,))
    return None


def field_finder(values: list[dict[str, Any]]) -> Callable[[str], bool]:
    """A test of whether any of these rows, or any object in their lists, has a given field."""
    objects = [item for _, items in _levels(values) for item in items]
    return lambda field: any(lookup(item, field) is not MISSING for item in objects)


def check_named_fields(
    table_name: str, values: list[dict[str, Any]], named: NamedFields, *, all_rows: bool
) -> None:
    """Refuse a key that names no field. Unless `values` are `all_rows`, only its first name is checked."""
    given = {
        "finetune.messages_field": (named.messages,),
        "finetune.prompt_field": named.prompt,
        "finetune.answer_field": named.answer,
        "finetune.rejected_field": (named.rejected,),
        "finetune.label_field": (named.label,),
        "data.text_field": named.text,
    }
    exists = field_finder(values)
    for key, fields in given.items():
        for field in fields if all_rows else fields[:1]:
            if field and not exists(field):
                raise NoTextField(missing_field_message(table_name, field, key, values))


def missing_field_message(table_name: str, field: str, key: str, values: list[dict[str, Any]]) -> str:
    hint = did_you_mean(field, field_names(values))
    return f"{table_name} has no field {field}.{hint} {fields_sentence(values)} Correct {key}."


def unclear_table_message(table_name: str, values: list[dict[str, Any]], named: NamedFields) -> str:
    """The refusal of a table whose layout was not found, with keys that would read its columns."""
    problem = f"It is not clear what in {table_name} is the prompt and what the answer."
    advice = "Give finetune.prompt_field and finetune.answer_field"
    prompt, answers = _likely_columns(values, named)
    if prompt and answers:
        advice = (
            f"Name them, as in finetune.prompt_field={shlex.quote(','.join(prompt))} "
            f"finetune.answer_field={shlex.quote(','.join(answers))}"
        )
    if len(answers) > 1:
        advice += " (several answer fields are learned as one JSON object)"
    others = "For chats, give finetune.messages_field, and for plain texts data.text_field."
    return f"{problem} {fields_sentence(values)} {advice}. {others}"


def _likely_columns(values: list[dict[str, Any]], named: NamedFields) -> tuple[list[str], list[str]]:
    """A guess for a message: the prompt is a column of long texts, and the others but ids are answers."""
    columns = {
        name: [str(row[name]) for row in values if not is_blank(row.get(name))]
        for name in field_names(values)
    }
    given = set(map(fold, (*named.prompt, *named.answer)))
    sizes = {name: sum(map(len, cells)) for name, cells in columns.items() if fold(name) not in given}
    # The first long column is taken, since a long answer usually stands to the right of its prompt.
    long_columns = [name for name, size in sizes.items() if 3 * size > max(sizes.values())]
    prompt = list(named.prompt) or long_columns[:1]
    prompt_text = " ".join(str(lookup(row, name)) for row in values for name in prompt)
    prompt_words = set(re.findall(r"\w+(?:[-@.]\w+)*", prompt_text))

    def is_row_id(cells: list[str]) -> bool:
        unique = len(set(cells)) == len(values) > 1
        return unique and all(map(_is_id, cells)) and not prompt_words.issuperset(cells)

    others = [name for name, size in sizes.items() if size and name not in prompt]
    answers = list(named.answer) or [name for name in others if not is_row_id(columns[name])] or others
    return prompt, answers[:_MOST_SUGGESTED_FIELDS]


def detect(values: list[dict[str, Any]], named: NamedFields, dropped: frozenset[str]) -> Layout | None:
    """The layout of these rows, or None if it is unclear. Named fields win over the usual names."""
    if named.text:
        return Layout("text", "text", named.text)
    nesting = _nesting(values, named, dropped)
    if nesting:
        values = [item for value in values for item in flattened(value, nesting, strict=False)]
    sample = _Sample(values, dropped)
    if not named.names_an_example and (tree := _tree_layout(values, sample)):
        return tree

    answer = named.answer[0] if named.answer else sample.first(ANSWER_FIELDS)
    if sides := _preference_fields(sample, named, answer):
        return Layout("preference pairs", "preferences", sides, nesting=nesting)

    # Where `user` is not the other half of `assistant`, it is likely the id of whoever asked.
    usual_prompts = ("user", *PROMPT_FIELDS) if answer == "assistant" else PROMPT_FIELDS
    prompt = sample.first([name for name in usual_prompts if not named.in_json_answer(name)])
    text = sample.first(USUAL_FIELDS, lambda cell: not isinstance(cell, dict | None))
    is_pair = bool(answer and (prompt or named.prompt))
    is_text = bool(text and not named.names_an_example)

    messages = named.messages
    if not (messages or named.answer):
        messages = sample.usual_chat_field()
    if not (messages or is_pair or is_text):
        candidates = [name for name in sample.names if not SURELY_OF_A_PAIR.fullmatch(name)]
        messages = sample.first(candidates, _has_speakers)
    if messages == "chat_messages" and "uuid" in sample.names:
        return Layout("Claude's export", "chat", (messages,), is_export=True)
    if messages:
        title = "ShareGPT" if messages == "conversations" else "chat"
        return Layout(title, "chat", (messages,), named.prompt or CONTEXT_FIELDS, nesting)

    if named.prompt:
        prompt = named.prompt[0]
    if prompt and answer:
        title = "Alpaca" if prompt == "instruction" else "pairs"
        if nesting:
            title = "nested instances"
        fields = (prompt, *(named.answer or [answer]))
        return Layout(title, "pairs", fields, prompt_extras(prompt, named), nesting)
    # Beside one half of a pair, the text field is more likely the other half than a text to learn whole.
    if text and is_text and not (nesting or sample.first(_HALVES)):
        return Layout("text", "text", (text,))
    return None


def prompt_extras(prompt: str, named: NamedFields) -> tuple[str, ...]:
    """The fields whose text is appended to that of the field `prompt`."""
    if named.prompt:
        return named.prompt[1:]
    return tuple(name for name in INPUT_FIELDS if name != prompt and not named.in_json_answer(name))


class _Sample:
    """A table's first rows."""

    def __init__(self, values: list[dict[str, Any]], dropped: frozenset[str]) -> None:
        self._records = [Record(value, dropped) for value in values]
        self.names = list(dict.fromkeys(name for record in self._records for name in record))

    def first(
        self, names: Sequence[str], fits: Callable[[Any], bool] = lambda cell: cell is not None
    ) -> str | None:
        """The first of these fields that has a fitting value in some row."""
        for name in names:
            if any(fits(record.peek(name)) for record in self._records):
                return name
        return None

    def usual_chat_field(self) -> str | None:
        for name in MESSAGE_FIELDS:
            if any(is_conversation(name, record.peek(name)) for record in self._records):
                return name
        return None

    def may_hold_answers(self, name: str) -> bool:
        """A field such as `good` or `accepted` may as well hold a flag or a count."""
        if name not in self.names:
            return False
        return bool(SURELY_OF_A_PAIR.fullmatch(name) or self.first([name], _is_worded))


def _tree_layout(values: list[dict[str, Any]], sample: _Sample) -> Layout | None:
    if sample.first(["mapping"], lambda cell: isinstance(cell, dict)):
        return Layout("ChatGPT's export", "ChatGPT", ("mapping",), is_export=True)
    root = WHOLE_ROW if any(map(is_tree, values)) else sample.first(sample.names, is_tree)
    if root is None:
        return None
    return Layout("trees of replies", "tree", (root,), is_export=True)


def _preference_fields(sample: _Sample, named: NamedFields, answer: str | None) -> tuple[str, ...]:
    """The chosen and the rejected answer's fields. The first is absent if that answer ends the chat."""
    if named.rejected:
        chosen = None if named.answer else sample.first([better for better, _ in PAIR_FIELDS])
        return tuple(filter(None, [chosen or answer, named.rejected]))
    # Whoever names one side of a pair as the answer wants only that.
    if named.answer or SURELY_OF_A_PAIR.fullmatch(fold(named.messages or "")):
        return ()
    if both := pair_fields(sample.may_hold_answers):
        return both
    candidates = [
        name for name in sample.names if name.startswith("rej") and SURELY_OF_A_PAIR.fullmatch(name)
    ]
    rejected = sample.first(sorted(candidates), _is_worded)
    if rejected and (answer or sample.first(MESSAGE_FIELDS, is_chat)):
        return tuple(filter(None, [answer, rejected]))
    return ()


def prompt_of_pair(row: Record) -> str | None:
    """The field that holds the prompt of a preference pair."""
    for name in PROMPT_FIELDS:
        if row.has(name) and name not in SPEAKER_PROMPT_FIELDS:
            return name
    worded = [name for name, cell in row.unread() if _is_worded(cell)]
    named_as_prompts = [name for name in worded if _NAMES_A_PROMPT.fullmatch(name) and "system" not in name]
    chats = [name for name in worded if is_chat(row.peek(name))]
    for candidates in (named_as_prompts, chats):
        if len(candidates) == 1:
            return candidates[0]
    speakers = (name for name in SPEAKER_PROMPT_FIELDS if row.has(name) and not _is_id(row.peek(name)))
    return next(speakers, None) or next(filter(row.has, CONTEXT_FIELDS), None)


def flattened(
    value: dict[str, Any], nesting: Sequence[str], *, strict: bool = True
) -> Iterator[dict[str, Any]]:
    """A row's innermost items, each with the fields of the objects that it lies in."""
    if not nesting or (cell := lookup(value, nesting[0])) is MISSING:
        yield value
        return
    outer = {key: part for key, part in value.items() if fold(str(key)) != nesting[0]}
    if strict and not (is_blank(parsed(cell)) or _objects_in(cell)):
        raise ValueError(f"its field {nesting[0]} is not a list of objects")
    for item in _objects_in(cell):
        yield from flattened(outer | item, nesting[1:], strict=strict)


def nesting_of(field: str, values: list[dict[str, Any]]) -> tuple[str, ...]:
    """The path to the outermost objects that have this field."""
    for path, items in _levels(values):
        if any(lookup(item, field) is not MISSING for item in items):
            return path
    return ()


def _objects_in(cell: Any) -> list[dict[str, Any]]:
    items = parsed(cell)
    return items if isinstance(items, list) and all(isinstance(item, dict) for item in items) else []


def _levels(values: list[dict[str, Any]]) -> Iterator[tuple[tuple[str, ...], list[dict[str, Any]]]]:
    """The rows, and then the objects in their lists, from the outside in, each level with its path."""
    levels: list[tuple[tuple[str, ...], list[dict[str, Any]]]] = [((), values)]
    for path, items in levels:
        yield path, items
        if len(path) >= _DEEPEST_NESTING:
            continue
        inner: dict[str, list[dict[str, Any]]] = {}
        for item in items:
            for key, cell in item.items():
                if objects := _objects_in(cell):
                    inner.setdefault(fold(str(key)), []).extend(objects)
        levels += (((*path, name), objects) for name, objects in inner.items())


def _nesting(values: list[dict[str, Any]], named: NamedFields, dropped: frozenset[str]) -> tuple[str, ...]:
    """The path to the outermost objects that have an answer or a conversation."""
    fields = (named.messages,) if named.messages else named.answer
    for path, items in _levels(values):
        if dropped.intersection(path):
            continue
        if fields:
            found = all(any(lookup(item, field) is not MISSING for item in items) for field in fields)
        else:
            found = any(_has_answer_or_chat(Record(item, dropped)) for item in items)
        if found:
            return path
    return ()


def _has_answer_or_chat(record: Record) -> bool:
    return (
        bool(record.find(*ANSWER_FIELDS, "chosen"))
        or any(is_conversation(name, record.peek(name)) for name in MESSAGE_FIELDS)
        or any(_has_speakers(record.peek(name)) for name in record)
    )


def _has_speakers(value: Any) -> bool:
    """Whether any field holds a chat. A list of `question` and `answer` may be separate examples."""
    if not is_exchanges(value):
        return is_chat(value)
    return names_speakers(parsed(value)[0])


def _is_id(value: Any) -> bool:
    return bool(re.fullmatch(r"[\w@.-]*[\d_@][\w@.-]*", str(value)[:100], re.ASCII))


def _is_worded(value: Any) -> bool:
    return isinstance(value, str | list | dict) and not is_blank(value) and as_flag(value) is None
