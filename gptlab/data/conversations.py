"""From rows of examples, in any usual layout, to conversations."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, groupby
from operator import itemgetter
from typing import Any

from gptlab.config.schema import FinetuningConfig
from gptlab.data.documents import Documents, normalise
from gptlab.data.readers import SURROGATE, NoTextField, Row, Tally
from gptlab.data.readers.fields import MISSING, USUAL_FIELDS, TextField, fields_of, first_rows, lookup
from gptlab.data.sources import Source

Message = dict[str, str]


_MESSAGE_FIELDS = ("messages", "conversations", "conversation", "chat", "dialog", "dialogue")
_PROMPT_FIELDS = ("instruction", "prompt", "question", "query", "user", "input")
_INPUT_FIELDS = ("input", "context")
_ANSWER_FIELDS = ("output", "completion", "answer", "response", "assistant")
_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "bot", "ai", "model", "chatgpt"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "observation"), "tool"),
}


@dataclass(frozen=True)
class Example:
    name: str
    place: str
    content: list[Message] | str  # a conversation, or a plain text to learn whole


@dataclass(frozen=True)
class Layout:
    title: str
    messages: str | None = None
    prompts: tuple[str, ...] = ()  # the first must be there; the others are joined to it
    answer: str = ""
    nested: bool = False
    text: str | None = None

    def __str__(self) -> str:
        fields = filter(None, (self.messages, *self.prompts, self.answer, self.text))
        return f"{self.title} ({', '.join(fields)})"


class _Fields(TextField):
    """Tells the readers which names mark a header or a row."""

    def __init__(self, keys: FinetuningConfig, text_field: str) -> None:
        named = (keys.messages_field, keys.prompt_field, keys.answer_field, text_field)
        usual = (*_MESSAGE_FIELDS, *_PROMPT_FIELDS, *_ANSWER_FIELDS, *USUAL_FIELDS)
        super().__init__(",".join([*filter(None, named), *usual]))

    def is_row(self, value: Mapping[str, Any]) -> bool:
        return super().is_row(value) or any(_is_chat(lookup(value, name)) for name in self._wanted)


def read_examples(source: Source, keys: FinetuningConfig, tally: Tally) -> Iterator[Example]:
    """The source's conversations and plain texts. Each file's layout is told from its first rows."""
    documents, text_field = Documents(source, tally), source.settings.text_field
    yield from documents.read(
        _Fields(keys, text_field),
        lambda name, kind, rows: _examples(name, kind, rows, keys, text_field, tally),
        lambda name, number, chunks: Example(name, f"document {number}", normalise("".join(chunks))),
    )
    if documents.refusal and not tally.formats:
        raise documents.refusal


def _examples(
    name: str, kind: str, rows: Iterator[Row], keys: FinetuningConfig, text_field: str, tally: Tally
) -> Iterator[Example]:
    sample = first_rows(rows, 50, 2**24)
    if not sample:
        return
    layout = _detect(name, [row.value for row in sample], keys, text_field)
    tally.read_as(f"{kind}, {layout}")
    for place, value in chain(sample, rows):
        try:
            contents = list(_contents(value, layout, tally, f"{name}, {place}"))
        except ValueError as error:
            tally.bad_row(name, place, str(error))
        else:
            yield from (Example(name, place, content) for content in contents)


def _detect(name: str, values: list[Any], keys: FinetuningConfig, text_field: str) -> Layout:
    records = [value for value in values if isinstance(value, dict)]
    if not records and any(map(_is_chat, values)):
        return Layout("conversations", messages="")
    _, listed = fields_of(records)
    lists = [_parsed(lookup(record, "instances")) for record in records]
    inner = [item for items in lists if isinstance(items, list) for item in items if isinstance(item, dict)]

    def first(names: tuple[str, ...], *, chat: bool = False) -> str | None:
        def has(record: Any, field: str) -> bool:
            value = lookup(record, field)
            return _is_chat(value) if chat else value is not MISSING and value is not None

        return next((field for field in names if any(has(record, field) for record in records + inner)), None)

    given = {
        "finetune.messages_field": keys.messages_field,
        "finetune.prompt_field": keys.prompt_field,
        "finetune.answer_field": keys.answer_field,
        "data.text_field": None if text_field == "auto" else text_field,
    }
    for key, fields in given.items():
        for field in fields.split(",") if fields else ():
            if not first((field.strip(),)):
                raise NoTextField(f"{name} has no field {field}. {listed} Correct {key}.")
    if text_field != "auto":
        return Layout("text", text=text_field)
    if messages := keys.messages_field or (not keys.answer_field and first(_MESSAGE_FIELDS, chat=True)):
        return Layout("ShareGPT" if messages == "conversations" else "chat", messages=messages)
    answer, prompt = keys.answer_field or first(_ANSWER_FIELDS), first(_PROMPT_FIELDS)
    prompts = tuple(field.strip() for field in keys.prompt_field.split(",")) if keys.prompt_field else ()
    if prompt and not prompts:
        prompts = tuple(dict.fromkeys([prompt, *filter(None, (first((field,)) for field in _INPUT_FIELDS))]))
    if prompts and answer:
        title = "nested instances" if inner else "Alpaca" if prompts[0] == "instruction" else "pairs"
        return Layout(title, prompts=prompts, answer=answer, nested=bool(inner))
    # With half of a pair there, the text field is more likely the other half than a text to learn whole.
    if not (prompts or answer) and (text := first(USUAL_FIELDS)):
        return Layout("text", text=text)
    raise NoTextField(
        f"It is not clear what in {name} is the prompt and what the answer. {listed} Give "
        "finetune.prompt_field and finetune.answer_field, or finetune.messages_field, or data.text_field."
    )


def _contents(value: Any, layout: Layout, tally: Tally, where: str) -> Iterator[list[Message] | str]:
    """Raises ValueError with the reason why the row is broken."""
    if layout.text:
        yield _text(lookup(value, layout.text), layout.text)
        return
    if layout.messages is not None:
        turns = _turns(lookup(value, layout.messages) if layout.messages else value, layout.messages)
        yield _merged([*_system(value, turns), *turns], tally, where)
        return
    instances = _parsed(lookup(value, "instances")) if layout.nested else [{}]
    if not isinstance(instances, list) or not all(isinstance(item, dict) for item in instances):
        raise ValueError("its field instances is not a list of objects")
    for instance in instances:
        row = value | instance if isinstance(value, dict) else value
        asked, answer = lookup(row, layout.prompts[0]), lookup(row, layout.answer)
        if _is_chat(asked):
            turns = _turns(asked, layout.prompts[0])
        else:
            extras = [field for field in layout.prompts[1:] if lookup(row, field) not in (MISSING, None)]
            parts = [_text(lookup(row, field), field) for field in (layout.prompts[0], *extras)]
            turns = [{"role": "user", "content": "\n\n".join(filter(str.strip, parts))}]
        if _is_chat(answer):
            turns += _turns(answer, layout.answer)
        else:
            turns.append({"role": "assistant", "content": _text(answer, layout.answer)})
        yield _merged([*_system(row, turns), *turns], tally, where)


def _system(row: Any, turns: list[Message]) -> list[Message]:
    system = lookup(row, "system")
    if not isinstance(system, str) or not system.strip() or any(turn["role"] == "system" for turn in turns):
        return []
    return [{"role": "system", "content": _text(system, "system")}]


def _parsed(value: Any) -> Any:
    """A table holds a list as JSON in one cell."""
    if isinstance(value, str) and value.lstrip().startswith("[{"):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _speaker(turn: Any) -> Any:
    found = (lookup(turn, key) for key in ("role", "from", "speaker"))
    return next((speaker for speaker in found if speaker not in (MISSING, None)), None)


def _is_chat(value: Any) -> bool:
    value = _parsed(value)
    return isinstance(value, list) and bool(value) and _speaker(value[0]) is not None


def _turns(value: Any, field: str) -> list[Message]:
    value = _parsed(value)
    if not isinstance(value, list):
        why = f"it has no field {field}" if value is MISSING else f"its field {field} is not a list of turns"
        raise ValueError(why)
    turns = []
    for index, turn in enumerate(value):
        speaker, path = _speaker(turn), f"{field}[{index}]"
        if (role := _ROLES.get(str(speaker).strip().lower())) is None:
            found = "has no role" if speaker is None else f"has the role {speaker!r}"
            raise ValueError(f"its field {path} {found}, where system, user, assistant or tool is expected")
        key = next((k for k in ("content", "value", "text") if lookup(turn, k) is not MISSING), "content")
        content = lookup(turn, key)
        if isinstance(content, list) and all(isinstance(lookup(part, "text"), str) for part in content):
            content = "".join(lookup(part, "text") for part in content)
        turns.append({"role": role, "content": _text(content, f"{path}.{key}")})
    return turns


def _merged(turns: list[Message], tally: Tally, where: str) -> list[Message]:
    """Most templates refuse two turns in a row by one speaker."""
    merged: list[Message] = []
    for role, group in groupby(turns, itemgetter("role")):
        texts = [turn["content"] for turn in group]
        if len(texts) > 1 and role != "tool":
            texts = ["\n\n".join(texts)]
            notice = f"Two turns in a row by one speaker are merged, as in {where}."
            tally.notices.setdefault("merged", notice)
        merged += ({"role": role, "content": text} for text in texts)
    return merged


def _text(value: Any, field: str) -> str:
    if value is MISSING:
        raise ValueError(f"it has no field {field}")
    if isinstance(value, bool | int | float):  # as the answer to a sum may be
        return json.dumps(value)
    if not isinstance(value, str):
        kind = {dict: "an object", list: "a list", type(None): "null"}.get(type(value), "bytes")
        raise ValueError(f"its field {field} is {kind}, not text")
    return normalise(SURROGATE.sub("\ufffd", value))
