"""From rows, in any usual layout, to conversations and texts. No field is dropped without a word."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

from gptlab.config.schema import FinetuningConfig
from gptlab.data.conversations import Conversation, Turn, Unsupported, merged, without
from gptlab.data.ratings import (
    LABEL_FIELDS,
    PAIR_FIELDS,
    SURELY_OF_A_PAIR,
    after_context,
    pair_fields,
    parted,
    rating,
    transcript_turns,
)
from gptlab.data.readers import NO_PROMPT, NoTextField, Row, Tally
from gptlab.data.readers.fields import (
    MISSING,
    USUAL_FIELDS,
    TextField,
    fields_of,
    first_rows,
    fold,
    is_blank,
    lookup,
)
from gptlab.data.turn_rows import are_turns, conversation_rows
from gptlab.data.turns import (
    ANSWER_FIELDS,
    MEDIA_FIELDS,
    REASONING_FIELDS,
    SYSTEM_FIELDS,
    Record,
    TurnReader,
    as_flag,
    as_json,
    is_chat,
    parsed,
    refuse_media,
    text_in,
)

# Each in order of preference.
_MESSAGE_FIELDS = (
    "messages",
    "conversations",
    "conversation",
    "chat",
    "dialog",
    "dialogue",
    "contents",
    "chat_messages",
)
_PROMPT_FIELDS = ("instruction", "prompt", "question", "query", "input", "problem", "inputs", "user", "human")
_INPUT_FIELDS = ("input", "context")
_HALVES = (*_PROMPT_FIELDS[:5], *ANSWER_FIELDS[:5])  # the names that can hardly mean anything else
_ROW_WEIGHTS = ("weight", "sample_weight", "loss_weight")
_PAIRS = "preference pairs"
# What `finetune.drop` covers with one word, besides the field of that name.
_DROPPED_WITH = {"images": MEDIA_FIELDS, "reasoning": REASONING_FIELDS, "tools": ("functions",)}
_DROP_ALIASES = {
    **dict.fromkeys(REASONING_FIELDS, "reasoning"),
    "function_call": "tool_calls",
    "functions": "tools",
}


class Example(NamedTuple):
    name: str
    place: str
    content: Conversation | str  # or a plain text to learn whole
    rejected: Conversation | str | None = None  # of a preference pair, whose chosen side is `content`
    bad: bool = False  # its label says so


@dataclass(frozen=True)
class Layout:
    """How a file's rows are read. `read` gives the turns of each conversation in a row, or its text."""

    title: str
    read: Callable[["_Reader", Record, "Layout"], Sequence[list[Turn] | str]]
    fields: tuple[str, ...]  # that every row has
    extras: tuple[str, ...] = ()  # that are joined to the prompt, in the rows that have them

    def __str__(self) -> str:
        return self.title + f" ({', '.join(self.fields)})" * any(self.fields)


class TextOrChat(TextField):
    """Tells the readers which names mark a header or a row, in pretraining."""

    def is_row(self, value: Mapping[str, Any]) -> bool:
        chats = (is_chat(own) for own in value.values() if isinstance(own, list))
        return super().is_row(value) or "mapping" in value or any(chats)


class ExampleFields(TextOrChat):
    """The same in fine-tuning."""

    def __init__(self, keys: FinetuningConfig, text_field: str) -> None:
        named = (keys.messages_field, keys.prompt_field, keys.answer_field, text_field)
        chosen = (name for name, _ in PAIR_FIELDS if "_" in name or name == "chosen")
        usual = (*_MESSAGE_FIELDS, *_PROMPT_FIELDS, *ANSWER_FIELDS, *USUAL_FIELDS, "role", *chosen)
        super().__init__(",".join([*filter(None, named), *usual]))


def read_examples(
    name: str, kind: str, rows: Iterator[Row], keys: FinetuningConfig, text_field: str, tally: Tally
) -> Iterator[Example]:
    """A table's examples. `name` is its file's, and `kind` the format. Its first rows tell its layout."""
    sample = first_rows(rows, 50, 2**24)
    if not sample:
        return
    reader = _Reader(name, keys, text_field, tally, columnar=kind in ("Parquet", "a stream"))
    values = [row.value for row in sample]
    if text_field == "auto" and not reader.has_keys and are_turns(values):
        layout = Layout("a turn to a row", _Reader.grouped, ("turns",))
        rows, title = conversation_rows(name, sample, rows, tally), layout.title
    else:
        layout, rows = reader.layout_of(sample), chain(sample, rows)
        title = str(layout)
    tally.read_as(f"{kind}, {title}")
    for place, value, _ in rows:
        try:
            examples = reader.examples(value, layout, place)
        except ValueError as error:
            tally.bad_row(name, place, str(error))
        except Unsupported as error:
            raise error.at(name, place) from None
        else:
            yield from examples


def read_texts(name: str, kind: str, rows: Iterator[Row], text_field: str, tally: Tally) -> Iterator[str]:
    """A table's documents for pretraining: its text field, or its conversations written out."""
    sample = first_rows(rows, 50, 2**22)
    values, rows = [row.value for row in sample], chain(sample, rows)
    records = [Record(value) for value in values if isinstance(value, dict)]
    chats = any(own.has("mapping") or any(is_chat(own.peek(f)) for f in _MESSAGE_FIELDS) for own in records)
    if text_field != "auto" or not (
        are_turns(values, surely=True) or (chats and not any(r.find(*USUAL_FIELDS) for r in records))
    ):
        return TextField(text_field).texts(name, kind, rows, tally)
    examples = read_examples(
        name, kind, rows, FinetuningConfig(drop="images,label,weight"), text_field, tally
    )
    return (own if isinstance(own := example.content, str) else own.transcript() for example in examples)


def dropped_fields(drop: str | None) -> frozenset[str]:
    """The folded names that `finetune.drop` stands for."""
    names = {fold(name.strip("[]'")) for name in re.split("[,;]", drop or "")} - {""}
    names |= {_DROP_ALIASES[name] for name in names & _DROP_ALIASES.keys()}
    return frozenset(names.union(*(_DROPPED_WITH.get(name, ()) for name in names)))


class _Reader(TurnReader):
    def __init__(
        self, name: str, keys: FinetuningConfig, text_field: str, tally: Tally, *, columnar: bool
    ) -> None:
        super().__init__(tally, dropped_fields(keys.drop), columnar=columnar)
        self._name, self._keys, self._text_field, self._place = name, keys, text_field, ""
        self.has_keys = bool(keys.messages_field or keys.prompt_field or keys.answer_field)
        self._labels = (fold(keys.label_field),) if keys.label_field else LABEL_FIELDS
        self._rated: dict[str, str] = {}  # where the first label stands that is bad, blank, or something else
        self._named = set(map(fold, (*_names(keys.prompt_field), *_names(keys.answer_field))))
        self._marked: dict[tuple[str, ...], list[str]] = {}  # by a row's keys: those that `_check` must see

    def layout_of(self, sample: Sequence[Row]) -> Layout:
        values, keys = [row.value for row in sample], self._keys
        records = [value for value in values if isinstance(value, dict)]
        if not records and any(is_chat(value) for value in values):
            return Layout("conversations", _Reader.chat, ("",))
        if 2 * sum(isinstance(value, str) for value in values) > len(values):
            return Layout("text", _Reader.text, ("",))
        _, listed = fields_of(records)
        given = {
            "finetune.messages_field": keys.messages_field,
            "finetune.prompt_field": keys.prompt_field,
            "finetune.answer_field": keys.answer_field,
            "finetune.rejected_field": keys.rejected_field,
            "finetune.label_field": keys.label_field,
            "data.text_field": None if self._text_field == "auto" else self._text_field,
        }
        for key, fields in given.items():
            if fields and not any(
                lookup(own, _names(fields)[0]) is not MISSING for own in _with_inner(records)
            ):
                raise NoTextField(f"{self._name} has no field {_names(fields)[0]}. {listed} Correct {key}.")
            for field in _names(fields)[1:] if len(sample) < 50 else ():  # or it may come later
                if all(lookup(own, field) is MISSING for own in _with_inner(records)):
                    raise NoTextField(f"{self._name} has no field {field}. {listed} Correct {key}.")
        if layout := self._detect(records):
            return layout
        for place, value, _ in (row for row in sample if isinstance(row.value, dict)):
            try:
                self._check(value, Record(value, self.dropped))
            except Unsupported as error:
                raise error.at(self._name, place) from None
        raise NoTextField(
            f"It is not clear what in {self._name} is the prompt and what the answer. {listed} Give "
            "finetune.prompt_field and finetune.answer_field, or finetune.messages_field, or data.text_field."
        )

    def _detect(self, values: list[dict[str, Any]]) -> Layout | None:
        keys, everything = self._keys, _with_inner(values)
        records = [Record(value, self.dropped) for value in everything]

        def first(
            names: Sequence[str], fits: Callable[[Any], bool] = lambda own: own is not None
        ) -> str | None:
            return next((name for name in names if any(fits(own.peek(name)) for own in records)), None)

        if self._text_field != "auto":
            return Layout("text", _Reader.text, _names(self._text_field))
        if not self.has_keys and first(["mapping"], lambda own: isinstance(own, dict)):
            return Layout("ChatGPT's export", lambda reader, row, _: [reader.kept_branch(row)], ("mapping",))
        answer = keys.answer_field or first(ANSWER_FIELDS)
        if keys.rejected_field:
            chosen = keys.answer_field or first([name for name, _ in PAIR_FIELDS]) or answer
            return Layout(_PAIRS, _Reader.preferred, (*filter(None, [chosen]), keys.rejected_field))
        # Whoever names one side of a pair as the answer wants only that.
        if not (keys.answer_field or SURELY_OF_A_PAIR.fullmatch(fold(keys.messages_field or ""))):
            present = {name for value in values for name in map(fold, map(str, value))} - set(self.dropped)
            if pair := pair_fields(lambda name: name in present and _may_answer(name, records)):
                return Layout(_PAIRS, _Reader.preferred, pair)
            lone = [
                own for own in sorted(present) if own.startswith("rej") and SURELY_OF_A_PAIR.fullmatch(own)
            ]
            if (worse := first(lone, _is_worded)) and (answer or first(_MESSAGE_FIELDS, is_chat)):
                return Layout(_PAIRS, _Reader.preferred, (*filter(None, [answer]), worse))
        usual = not keys.answer_field and first(_MESSAGE_FIELDS, lambda own: is_chat(own, any_speaker=True))
        # Where `user` is not the other half of `assistant`, it is likely the id of whoever asked.
        prompt = first(["user"] * (answer == "assistant") + list(_PROMPT_FIELDS))
        text = first(USUAL_FIELDS)
        others = [
            name for value in values for name in map(fold, value) if not SURELY_OF_A_PAIR.fullmatch(name)
        ]
        unclear = not ((prompt and answer) or keys.prompt_field or (text and not keys.answer_field))
        unusual = unclear and first(list(dict.fromkeys(others)), is_chat)
        if messages := keys.messages_field or usual or unusual:
            return Layout("ShareGPT" if messages == "conversations" else "chat", _Reader.chat, (messages,))
        prompt, *extras = _names(keys.prompt_field) or [prompt, *(f for f in _INPUT_FIELDS if f != prompt)]
        if prompt and answer:
            nested = len(everything) > len(values)
            title = "nested instances" if nested else "Alpaca" if prompt == "instruction" else "pairs"
            return Layout(title, _Reader.pairs, (prompt, answer), tuple(filter(None, extras)))
        # With half of a pair there, the text field is more likely the other half than a text to learn whole.
        if text and not (self.has_keys or first(_HALVES)):
            return Layout("text", _Reader.text, (text,))
        return None

    def examples(self, value: Any, layout: Layout, place: str) -> list[Example]:
        self._place = place
        if not isinstance(value, dict):
            if layout.fields != ("",):
                raise ValueError(f"it has no field {layout.fields[0]}")
            value = {"": value}
        if layout.title == _PAIRS and isinstance(
            asked := value.get("input"), dict
        ):  # OpenAI's has its prompt so
            value = {key: own for key, own in value.items() if key != "input"} | asked
        row = Record(value, self.dropped)
        # Files that were joined mix layouts.
        late_pair = layout.title != _PAIRS and self._marks(value) and row.find("chosen", "rejected_response")
        if late_pair or not (self.has_keys or all(map(row.find, layout.fields))):
            other = self._detect([value])
            if other and other.title != "text" and other.fields[0] != "user":  # which may be an id
                layout = other if all(map(row.find, other.fields)) else layout
        found = layout.read(self, row, layout)
        self._check(value, row, text=layout.title == "text")
        contents = [own if isinstance(own, str) else self._conversation(own, row) for own in found]
        if layout.title == _PAIRS:
            examples = self._paired(*contents)
        elif layout.title != "text" and self._is_bad(row):
            chats = (own for own in contents if isinstance(own, Conversation))
            last = (after_context(own, max(own.answers(), default=0)) for own in chats)
            examples = [Example(self._name, place, own, bad=True) for own in last]
        else:
            examples = [Example(self._name, place, own) for own in contents if own is not None]
        row.note_unused(self.tally)
        return examples

    def _paired(
        self, chosen: Conversation | str | None, rejected: Conversation | str | None
    ) -> list[Example]:
        if isinstance(chosen, Conversation) and isinstance(rejected, Conversation):
            chosen, rejected = parted(chosen, rejected)
        elif chosen is None or rejected is None:
            return []
        elif isinstance(chosen, str) != isinstance(rejected, str):
            raise ValueError("one of its two answers is a whole chat, and the other has no prompt")
        return [Example(self._name, self._place, chosen, rejected or None)]

    def _is_bad(self, row: Record) -> bool:
        """A label counts only in a table that has a bad one. Then all of them must be good or bad."""
        name = next((own for own in self._labels if row.has(own) and not row.was_read(own)), None)
        if name is None:
            return False
        own, named = row.peek(name), bool(self._keys.label_field)
        if (good := rating(own, named=named)) is not None:
            row.take(name)
        if not good:
            kind = "bad" if good is False else "blank" if is_blank(own) else "other"
            self._rated.setdefault(kind, f"{as_json(own)} in {self._place}")
        if "other" in self._rated and (named or "bad" in self._rated):
            beside = f", though {self._rated['bad']} would mark a bad answer" if "bad" in self._rated else ""
            raise Unsupported(
                f"the {name} {self._rated['other']} is neither good nor bad{beside}. Write true or false; if "
                f"{name} is no rating, give finetune.drop={name}",
                name,
            )
        if "blank" in self._rated and "bad" in self._rated:
            self._notice("unrated", f"An answer with no {name} counts as a good one")
        return good is False

    def _marks(self, value: dict[str, Any]) -> list[str]:
        """Those of its fields that change what a row means."""
        if (marked := self._marked.get(keys := tuple(value))) is None:
            special = (*MEDIA_FIELDS, *_ROW_WEIGHTS)
            marked = [n for n in map(fold, map(str, keys)) if n in special or SURELY_OF_A_PAIR.fullmatch(n)]
            self._marked = {keys: marked}
        return marked

    def _check(self, value: dict[str, Any], row: Record, *, text: bool = False) -> None:
        """Refuse them, unless they were read or dropped on purpose."""
        for name in self._marks(value):
            if not row.find(name) or row.was_read(name):
                continue
            own, flag = row.peek(name), as_flag(row.peek(name))
            if name in MEDIA_FIELDS:
                raise refuse_media(f"field {name}", name)
            if name not in _ROW_WEIGHTS and not (self._keys.answer_field or self._keys.messages_field):
                raise Unsupported(
                    f"its field {name} is half of a preference pair. Name both halves with finetune."
                    f"answer_field and finetune.rejected_field; if it means something else, give finetune."
                    f"drop={name}",
                    name,
                )
            if name in _ROW_WEIGHTS and not text and not flag and re.fullmatch(r"[\d.]+", str(own)):
                raise Unsupported(
                    f"its field {name} is {own}, and gptlab weighs all rows alike. To accept that, give "
                    f"finetune.drop={name}",
                    name,
                )

    def _conversation(self, turns: list[Turn], row: Record) -> Conversation | None:
        if not any(turn.role == "system" and turn.text for turn in turns):
            if (name := row.find(*SYSTEM_FIELDS)) and name not in self._named:
                own = row.take(name)
                own = own if isinstance(own, dict) else {"content": own}  # Gemini's has parts
                turns = self.turn(Record(own | {"role": "system"}), name) + turns
            elif self._keys.system is not None:
                turns = [Turn("system", text_in(self._keys.system, "finetune.system")), *turns]
        turns = without(turns, self.dropped) if self.dropped else turns
        joined = merged(turns)
        if any(turn.role == "user" and turn.is_empty for turn in joined[:-1]):
            self.tally.skip(NO_PROMPT, f"{self._name}, {self._place}")
            return None
        if len(joined) < len(turns):
            self._notice("merged", "Two turns in a row by one speaker are merged")
        if len(joined) > 2 and joined[-1].role != "assistant":
            self._notice("unanswered", "What follows a conversation's last answer is left out")
        if len(joined) > 1 and joined[0].role == "assistant":
            self._notice("unasked", "An answer that opens a conversation is context, and is not learned")
        name = row.find("tools", "functions")
        return Conversation(joined, self.tools(row.take(name), name) if name else None)

    def _notice(self, topic: str, text: str) -> None:
        self.tally.notices.setdefault(topic, f"{text}, as in {self._name}, {self._place}.")

    # The layouts

    def text(self, row: Record, layout: Layout) -> list[str]:
        parts = [text_in(row.get(field), field) for field in layout.fields]
        return [parts[0] if len(parts) == 1 else "\n\n".join(filter(str.strip, parts))]

    def chat(self, row: Record, layout: Layout) -> list[list[Turn]]:
        turns = self.turns(row.get(layout.fields[0]), layout.fields[0])
        if self._keys.answer_field and not (
            self._keys.messages_field and turns and turns[-1].role == "assistant"
        ):
            return [_followed(turns, self._answer(row, self._keys.answer_field))]
        if turns and turns[-1].role != "assistant" and (name := row.find(*ANSWER_FIELDS)):
            turns += self._answer(row, name)
        return [turns]

    def grouped(self, row: Record, _: Layout) -> list[list[Turn]]:
        return [self.turns(row.get("turns"), "turns", nested=False)]

    def pairs(self, row: Record, layout: Layout) -> list[list[Turn]]:
        if layout.title != "nested instances":
            return [self._pair(row, layout)]
        instances = parsed(row.get("instances"))
        if not isinstance(instances, list) or not all(isinstance(item, dict) for item in instances):
            raise ValueError("its field instances is not a list of objects")
        found = []
        for instance in instances:
            found.append(self._pair(inner := Record(instance, self.dropped, outer=row), layout))
            inner.note_unused(self.tally, "instances.")
        return found

    def _pair(self, row: Record, layout: Layout) -> list[Turn]:
        prompt, answer = layout.fields
        return self._history(row) + _followed(
            self._prompt(row, prompt, layout.extras), self._answer(row, answer)
        )

    def _prompt(self, row: Record, field: str, extras: Sequence[str]) -> list[Turn]:
        if is_chat(asked := row.get(field)):
            return self.turns(asked, field)
        parts = [text_in(asked, field)]
        parts += (text_in(own, name) for name in extras if not is_blank(own := row.get(name)))
        return [Turn("user", "\n\n".join(filter(str.strip, parts)))]

    def preferred(self, row: Record, layout: Layout) -> list[list[Turn] | str]:
        """The chosen chat and the rejected one. With one field only, the chosen answer ends the messages."""
        sides, prompt = [self._answer(row, field) for field in layout.fields], list[Turn]()
        sides = [(len(own) == 1 and transcript_turns(own[0].text)) or own for own in sides]
        named = _names(self._keys.prompt_field)
        if chat := self._keys.messages_field or (not named and row.find(*_MESSAGE_FIELDS)):
            prompt = self.turns(row.get(chat), chat)
            if prompt and prompt[-1].role == "assistant" and (len(sides) == 1 or prompt[-1:] in sides):
                prompt, sides = prompt[:-1], [prompt[-1:], *sides][-2:]
        elif field := next(iter(named), None) or next(filter(row.has, _PROMPT_FIELDS), None):
            prompt = self._prompt(
                row, field, named[1:] if named else [f for f in _INPUT_FIELDS if f != field]
            )
            if len(prompt) == 1 and (told := transcript_turns(prompt[0].text)) and told[-1].is_empty:
                prompt = told[:-1]
            prompt = self._history(row) + prompt
        if len(sides) == 1:
            raise ValueError(f"it has no chosen answer beside its field {layout.fields[0]}")
        if all(own and own[0].role != "assistant" for own in sides):  # whole chats, which repeat any prompt
            row.take(*_PROMPT_FIELDS)
            system = [turn for turn in prompt[:1] if turn.role == "system"]
            return [own if own[0].role == "system" else system + own for own in sides]
        if not prompt:  # two texts that begin alike
            return [own[0].text if len(own) == 1 else own for own in sides]
        return [_followed(prompt, own) for own in sides]

    def _history(self, row: Record) -> list[Turn]:
        """Alpaca's earlier exchanges."""
        if not row.find("history") or is_blank(history := parsed(row.peek("history"))):
            row.take("history")
            return []
        if is_chat(history):
            return self.turns(row.take("history"), "history")
        if not (
            isinstance(history, list)
            and all(isinstance(own, list | tuple) and len(own) == 2 for own in history)
        ):
            return []
        row.take("history")
        roles: Any = ("user", "assistant")
        return [
            Turn(role, text_in(own, "history"))
            for pair in history
            for role, own in zip(roles, pair, strict=True)
        ]

    def _answer(self, row: Record, field: str) -> list[Turn]:
        if is_chat(value := row.get(field)):
            return self.turns(value, field)
        if isinstance(value, dict) or (isinstance(value, list) and value and isinstance(value[0], dict)):
            self._notice("JSON", "An answer that is an object is learned as JSON")
            value = as_json(value)
        turn = Turn("assistant", text_in(value, field))
        if (name := row.find(*REASONING_FIELDS)) and name not in self._named:
            turn = turn._replace(reasoning=text_in(row.take(name), name))
        if name := row.find("tool_calls"):
            turn = turn._replace(calls=self.calls(row.take(name), name))
        return [turn]


def _followed(prompt: list[Turn], answer: list[Turn]) -> list[Turn]:
    """The answers inside a prompt are its context. Some sets repeat the prompt at the start of the answer."""
    if len(prompt) == len(answer) == 1:
        return prompt + answer
    asked = {turn.text for turn in prompt}
    if any(turn.role == "user" and turn.text in asked for turn in answer[:2]):
        return answer
    return [turn._replace(learned=turn.role != "assistant") for turn in prompt] + answer


def _is_worded(value: Any) -> bool:
    return isinstance(value, str | list | dict) and not is_blank(value) and as_flag(value) is None


def _may_answer(name: str, records: list[Record]) -> bool:
    """A field such as `good` or `accepted` may as well hold a flag or a count."""
    return bool(SURELY_OF_A_PAIR.fullmatch(name)) or any(_is_worded(own.peek(name)) for own in records)


def _names(fields: str | None) -> tuple[str, ...]:
    return tuple(field.strip() for field in fields.split(",")) if fields else ()


def _with_inner(records: list[dict[str, Any]]) -> list[dict[str, Any]]:
    lists = (parsed(lookup(record, "instances")) for record in records)
    return records + [
        item for items in lists if isinstance(items, list) for item in items if isinstance(item, dict)
    ]
