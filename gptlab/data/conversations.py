"""From rows of examples, in any usual layout, to conversations."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from gptlab.config.schema import FinetuningConfig
from gptlab.data.hub import HubSet
from gptlab.data.readers.decoding import Decoded
from gptlab.data.readers.fields import MISSING, USUAL_FIELDS, TextField, lookup
from gptlab.data.readers.formats import open_rows
from gptlab.data.readers.plain import read_plain
from gptlab.data.readers.reading import HIDDEN, NO_TEXT_FIELD, NoTextField, NotText, Row, Tally
from gptlab.data.readers.streams import open_streams
from gptlab.data.sources import Source
from gptlab.data.text import normalise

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
_SAMPLE_ROWS = 50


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
    answer: str | None = None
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
    data = source.settings
    if isinstance(source.origin, HubSet):
        yield from _examples(source.name, "a stream", source.origin.rows(), keys, data.text_field, tally)
        return
    for path in source.origin.hidden:
        tally.skip(HIDDEN, str(path))
    refusals: list[NotText] = []
    for path in source.origin.files:
        with path.open("rb") as file:
            for stream in open_streams(path, file, tally, alone=source.origin.alone):
                try:
                    opened = open_rows(stream, data, _Fields(keys, data.text_field), tally)
                    if not isinstance(opened, Decoded):
                        yield from _examples(stream.name, *opened, keys, data.text_field, tally)
                        continue
                    tally.read_as("plain text")
                    for number, chunks in enumerate(read_plain(opened, data.separator, tally), 1):
                        yield Example(stream.name, f"document {number}", normalise("".join(chunks)))
                except NotText as refusal:
                    tally.skip(refusal.kind, str(refusal) if refusal.kind == NO_TEXT_FIELD else stream.name)
                    refusals.append(refusal)
    if refusals and not tally.formats:
        raise refusals[0]


def _examples(
    name: str, kind: str, rows: Iterator[Row], keys: FinetuningConfig, text_field: str, tally: Tally
) -> Iterator[Example]:
    sample = list(islice(rows, _SAMPLE_ROWS))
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
    present = list(dict.fromkeys(str(key) for record in records for key in record))
    listed = f"Its fields are {', '.join(present[:20])}." if present else "Its rows have no fields."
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
        "finetune.prompt_field "
        "and finetune.answer_field, or finetune.messages_field, or data.text_field."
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
        asked, answer = lookup(row, layout.prompts[0]), lookup(row, layout.answer or "")
        if _is_chat(asked):
            turns = _turns(asked, layout.prompts[0])
        else:
            extras = ((lookup(row, field), field) for field in layout.prompts[1:])
            parts = [
                _text(asked, layout.prompts[0]),
                *(_text(v, f) for v, f in extras if v is not MISSING and v is not None),
            ]
            turns = [{"role": "user", "content": "\n\n".join(filter(str.strip, parts))}]
        field = layout.answer or ""
        turns += (
            _turns(answer, field)
            if _is_chat(answer)
            else [{"role": "assistant", "content": _text(answer, field)}]
        )
        yield _merged([*_system(row, turns), *turns], tally, where)


def _system(row: Any, turns: list[Message]) -> list[Message]:
    system = lookup(row, "system")
    wanted = (
        isinstance(system, str) and system.strip() and not any(turn["role"] == "system" for turn in turns)
    )
    return [{"role": "system", "content": _text(system, "system")}] if wanted else []


def _parsed(value: Any) -> Any:
    """A table holds a list as JSON in one cell."""
    if isinstance(value, str) and value.lstrip().startswith("[{"):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _speaker(turn: Any) -> Any:
    return next(
        (found for key in ("role", "from", "speaker") if (found := lookup(turn, key)) not in (MISSING, None)),
        None,
    )


def _is_chat(value: Any) -> bool:
    value = _parsed(value)
    return isinstance(value, list) and bool(value) and _speaker(value[0]) is not None


def _turns(value: Any, field: str) -> list[Message]:
    value = _parsed(value)
    if not isinstance(value, list):
        raise ValueError(
            f"it has no field {field}" if value is MISSING else f"its field {field} is not a list of turns"
        )
    turns = []
    for index, turn in enumerate(value):
        speaker, path = _speaker(turn), f"{field}[{index}]"
        if (role := _ROLES.get(str(speaker).strip().lower())) is None:
            found = "has no role" if speaker is None else f"has the role {speaker!r}"
            raise ValueError(f"its field {path} {found}, where system, user, assistant or tool is expected")
        key = next(
            (key for key in ("content", "value", "text") if lookup(turn, key) is not MISSING), "content"
        )
        content = lookup(turn, key)
        if isinstance(content, list) and all(isinstance(lookup(part, "text"), str) for part in content):
            content = "".join(lookup(part, "text") for part in content)
        turns.append({"role": role, "content": _text(content, f"{path}.{key}")})
    return turns


def _merged(turns: list[Message], tally: Tally, where: str) -> list[Message]:
    """Most templates refuse two turns in a row by one speaker."""
    merged: list[Message] = []
    for turn in turns:
        if merged and merged[-1]["role"] == turn["role"] != "tool":
            merged[-1] = {"role": turn["role"], "content": f"{merged[-1]['content']}\n\n{turn['content']}"}
            tally.notices.setdefault(
                "merged", f"Two turns in a row by one speaker are merged, as in {where}."
            )
        else:
            merged.append(turn)
    return merged


def _text(value: Any, field: str) -> str:
    if value is MISSING:
        raise ValueError(f"it has no field {field}")
    if isinstance(value, bool | int | float):  # as the answer to a sum may be
        return json.dumps(value)
    if not isinstance(value, str):
        kind = {dict: "an object", list: "a list", type(None): "null"}.get(type(value), "bytes")
        raise ValueError(f"its field {field} is {kind}, not text")
    return normalise(re.sub("[\ud800-\udfff]", "\ufffd", value))
