"""From rows, in any usual layout, to conversations and texts. No field is dropped without a word."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

from gptlab.config.schema import FinetuningConfig
from gptlab.data.branches import (
    best_chats,
    best_of,
    chatgpt_turns,
    is_tree,
    kept_messages,
    name_parents,
    tree_rows,
)
from gptlab.data.conversations import Conversation, Turn, Unsupported, merged, without
from gptlab.data.doubts import LABEL, TOPICS, Doubts, LeftOut
from gptlab.data.layout_detection import (
    INPUT_FIELDS,
    MESSAGE_FIELDS,
    Layout,
    check_named_fields,
    detect,
    flattened,
    is_conversation,
    names_in,
    prompt_of_pair,
)
from gptlab.data.parts import refuse_media
from gptlab.data.ratings import PAIR_FIELDS, SURELY_OF_A_PAIR, Labels, after_context, parted, transcript_turns
from gptlab.data.readers import NO_PROMPT, NoTextField, Row, Tally
from gptlab.data.readers.fields import USUAL_FIELDS, TextField, as_list, fields_of, first_rows, fold, is_blank
from gptlab.data.readers.prose import is_prose, strings_in
from gptlab.data.records import Record, as_flag, as_json, parsed, text_in
from gptlab.data.tool_calls import read_calls, read_tools
from gptlab.data.turn_rows import are_exchanges, are_turns, conversation_rows
from gptlab.data.turns import (
    ANSWER_FIELDS,
    CONTEXT_FIELDS,
    MEDIA_FIELDS,
    PROMPT_FIELDS,
    REASONING_FIELDS,
    SYSTEM_FIELDS,
    TurnReader,
    is_alternating,
    is_chat,
    is_exchanges,
)

_SAMPLE_ROWS = 50
_JUDGED_EVERY = 1000  # rows, so that a large file is refused long before its end
_ROW_WEIGHTS = ("weight", "sample_weight", "loss_weight")
# What `finetune.drop` covers with one word, besides the field of that name.
_DROPPED_WITH = {"images": MEDIA_FIELDS, "reasoning": REASONING_FIELDS, "tools": ("functions",)}
_DROP_ALIASES = {
    **dict.fromkeys(REASONING_FIELDS, "reasoning"),
    "function_call": "tool_calls",
    "functions": "tools",
}

Content = list[Turn] | str  # the turns of a conversation, or a text


class Example(NamedTuple):
    name: str
    place: str
    content: Conversation | str  # or a plain text to learn whole
    rejected: Conversation | str | None = None  # of a preference pair, whose chosen side is `content`
    bad: bool = False  # its label says so


class TextOrChat(TextField):
    """Tells the readers which names mark a header or a row, in pretraining."""

    def is_row(self, value: Mapping[str, Any]) -> bool:
        chats = (is_chat(cell) for cell in value.values() if isinstance(cell, list))
        return super().is_row(value) or "mapping" in value or any(chats)


class ExampleFields(TextOrChat):
    """The same in fine-tuning."""

    def __init__(self, keys: FinetuningConfig, text_field: str) -> None:
        named = (keys.messages_field, keys.prompt_field, keys.answer_field, text_field)
        chosen = (name for name, _ in PAIR_FIELDS if "_" in name or name == "chosen")
        usual = (*MESSAGE_FIELDS, *PROMPT_FIELDS, *ANSWER_FIELDS, *USUAL_FIELDS, "role", *chosen)
        super().__init__(",".join([*filter(None, named), *usual]))


def read_examples(
    name: str,
    kind: str,
    rows: Iterator[Row],
    keys: FinetuningConfig,
    text_field: str,
    tally: Tally,
    doubts: Doubts,
) -> Iterator[Example]:
    """A table's examples. `name` is its file's, and `kind` the format. Its first rows tell its layout."""
    sample = first_rows(rows, _SAMPLE_ROWS, 2**24)
    if not sample:
        return
    reader, values = _Reader(name, keys, text_field, tally), [row.value for row in sample]
    if (
        text_field != "auto"
        or reader.has_keys
        or not (are_turns(values) or are_exchanges(values))
        or any(map(is_tree, values))
    ):
        layout, rows = reader.layout_of(sample), chain(sample, rows)
    elif name_parents(values):
        layout, rows = Layout("trees of replies", "tree", ("",), known=True), tree_rows(chain(sample, rows))
    else:
        layout, rows = (
            Layout("a turn to a row", "turn rows", ()),
            conversation_rows(name, sample, rows, tally),
        )
    tally.read_as(f"{kind}, {layout}")
    for count, (place, value, _) in enumerate(rows, 1):
        try:
            examples = reader.examples(value, layout, place)
        except ValueError as error:
            tally.bad_row(name, place, str(error))
        except Unsupported as error:
            raise error.at(name, place) from None
        else:
            yield from examples
        if not count % _JUDGED_EVERY:
            reader.judge(layout, doubts)
    reader.judge(layout, doubts)


def read_texts(name: str, kind: str, rows: Iterator[Row], text_field: str, tally: Tally) -> Iterator[str]:
    """A table's documents for pretraining: its text field, or its conversations written out."""
    sample = first_rows(rows, _SAMPLE_ROWS, 2**22)
    values, rows = [row.value for row in sample], chain(sample, rows)
    if text_field != "auto" or not _are_conversations(values):
        return TextField(text_field).texts(name, kind, rows, tally)
    keys = FinetuningConfig(drop="images,label,weight")
    examples = read_examples(name, kind, rows, keys, text_field, tally, Doubts(accepted=TOPICS))
    contents = (example.content for example in examples)
    return (content if isinstance(content, str) else content.transcript() for content in contents)


def _are_conversations(values: list[Any]) -> bool:
    if are_turns(values, surely=True) or any(isinstance(value, list) and is_chat(value) for value in values):
        return True
    records = [Record(value) for value in values if isinstance(value, dict)]
    if any(map(is_tree, values)) or any(is_tree(row.peek("prompt")) for row in records):
        return True
    cells = (row.peek(name) for row in records for name in MESSAGE_FIELDS)
    chats = any(row.has("mapping") for row in records) or any(is_chat(c) or is_exchanges(c) for c in cells)
    return chats and not any(row.find(*USUAL_FIELDS) for row in records)


def dropped_fields(drop: str | None) -> frozenset[str]:
    """The folded names that `finetune.drop` stands for."""
    given = re.split("[,;]", drop or "")
    names = {fold(spelling) for name in given for spelling in (name, name.strip("[]'"))} - {""}
    names |= {_DROP_ALIASES[name] for name in names & _DROP_ALIASES.keys()}
    return frozenset(names.union(*(_DROPPED_WITH.get(name, ()) for name in names)))


class _Reader(TurnReader):
    dropped: frozenset[str]

    def __init__(self, name: str, keys: FinetuningConfig, text_field: str, tally: Tally) -> None:
        super().__init__(tally, dropped_fields(keys.drop))
        self._name, self._keys, self._text_field, self._place = name, keys, text_field, ""
        self.has_keys = bool(keys.messages_field or keys.prompt_field or keys.answer_field)
        self._labels, self._left_out = Labels(keys.label_field), LeftOut(name, keys)
        self._named = set(map(fold, (*names_in(keys.prompt_field), *names_in(keys.answer_field))))
        self._marked: dict[tuple[str, ...], list[str]] = {}  # by a row's keys: those that `_check` must see

    def layout_of(self, sample: Sequence[Row]) -> Layout:
        values = [row.value for row in sample]
        records = [value for value in values if isinstance(value, dict)]
        lists = (value for value in values if isinstance(value, list))
        if not records and (any(map(is_chat, values)) or any(is_conversation("chat", row) for row in lists)):
            return Layout("conversations", "chat", ("",))
        if 2 * sum(isinstance(value, str) for value in values) > len(values):
            return Layout("text", "text", ("",))
        all_rows = len(sample) < _SAMPLE_ROWS
        check_named_fields(self._name, records, self._keys, self._text_field, all_rows=all_rows)
        if layout := detect(records, self._keys, self._text_field, self.dropped):
            return layout
        for place, value, _ in (row for row in sample if isinstance(row.value, dict)):
            try:
                self._check(value, Record(value, self.dropped))
            except Unsupported as error:
                raise error.at(self._name, place) from None
        raise NoTextField(
            f"It is not clear what in {self._name} is the prompt and what the answer. "
            f"{fields_of(records)[1]} Give finetune.prompt_field and finetune.answer_field, or "
            "finetune.messages_field, or data.text_field."
        )

    def judge(self, layout: Layout, doubts: Doubts) -> None:
        """The rows so far, unless a broken one is about to stop the command."""
        if self.tally.broken:
            return
        if doubt := self._labels.doubt():
            doubts.add(LABEL, f"In {self._name}, {doubt}.")
        elif self._labels.has_bad and (blank := self._labels.first_blank):
            self.tally.notices.setdefault(
                "unrated", f"An answer with no label counts as good, as in {blank}."
            )
        if self._text_field == "auto":
            self._left_out.judge(
                layout, doubts, rated=self._labels.has_bad, may_skip=self.tally.skip_bad_rows
            )

    def examples(self, value: Any, layout: Layout, place: str) -> list[Example]:
        self._place = place
        if not isinstance(value, dict):
            if layout.fields != ("",):
                raise ValueError(f"it has no field {layout.fields[0]}")
            value = {"": value}
        return [
            example for item in flattened(value, layout.nesting) for example in self._of_row(item, layout)
        ]

    def _of_row(self, value: dict[str, Any], layout: Layout) -> list[Example]:
        if layout.kind == "preferences" and isinstance(asked := value.get("input"), dict):  # as OpenAI's is
            value = {key: cell for key, cell in value.items() if key != "input"} | asked
        row = Record(value, self.dropped)
        # Files that were joined mix layouts.
        late_pair = (
            layout.kind != "preferences" and self._marks(value) and row.find("chosen", "rejected_response")
        )
        if late_pair or not (self.has_keys or all(map(row.find, layout.fields))):
            other = detect([value], self._keys, self._text_field, self.dropped)
            if other and other.kind != "text" and other.fields[0] != "user":  # which may be an id
                layout = other if all(map(row.find, other.fields)) else layout
        self.unread, self.tools = [], []
        if layout.kind != "text" and (name := row.find("tools", "functions")):
            self.tools = read_tools(row.take(name), name, self.tally)
        found = self._contents(row, layout)
        self._check(value, row, text=layout.kind == "text")
        contents = [item if isinstance(item, str) else self._conversation(item, row) for item in found]
        kept = [content for content in contents if content is not None]
        self._left_out.unprompted += len(kept) < len(contents)
        chats = [content for content in kept if isinstance(content, Conversation) and content.turns]
        if layout.kind == "preferences":
            examples = self._paired(*contents)
        elif chats and self._labels.is_bad(row, self._place, chats[0].turns[-1].text):
            last = (after_context(chat, max(chat.answers(), default=0)) for chat in chats)
            examples = [Example(self._name, self._place, chat, bad=True) for chat in last]
        else:
            examples = [Example(self._name, self._place, content) for content in kept]
        if layout.kind != "tree" or layout.fields[0]:
            row.note_unused(self.tally)
        if not layout.known:
            self._left_out.add(kept, row.unread(), self.unread)
        return examples

    def _paired(
        self, chosen: Conversation | str | None, rejected: Conversation | str | None
    ) -> list[Example]:
        if isinstance(chosen, Conversation) and isinstance(rejected, Conversation):
            chosen, rejected = parted(chosen, rejected)
        elif chosen is None or rejected is None:
            return []
        elif not (isinstance(chosen, str) and isinstance(rejected, str)):
            raise ValueError("one of its two answers is a whole chat, and the other has no prompt")
        elif not _begin_alike(chosen, rejected):
            self._left_out.unprompted += 1
        return [Example(self._name, self._place, chosen, rejected or None)]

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
            cell = row.peek(name)
            if name in MEDIA_FIELDS:
                raise refuse_media(f"field {name}", name)
            chose = self._keys.answer_field or self._keys.messages_field or self._text_field != "auto"
            if name not in _ROW_WEIGHTS and not chose:
                raise Unsupported(
                    f"its field {name} is half of a preference pair. Name both halves with finetune."
                    f"answer_field and finetune.rejected_field; if it means something else, give finetune."
                    f"drop={name}",
                    name,
                )
            if name in _ROW_WEIGHTS and not text and not as_flag(cell) and re.fullmatch(r"[\d.]+", str(cell)):
                raise Unsupported(
                    f"its field {name} is {cell}, and gptlab weighs all rows alike. To accept that, give "
                    f"finetune.drop={name}",
                    name,
                )

    def _conversation(self, turns: list[Turn], row: Record) -> Conversation | None:
        """None if a prompt is empty."""
        if not any(turn.role == "system" and turn.text for turn in turns):
            if (name := row.find(*SYSTEM_FIELDS)) and name not in self._named:
                system = row.take(name)
                system = system if isinstance(system, dict) else {"content": system}  # Gemini's has parts
                turns = self.turn(Record(system | {"role": "system"}), name) + turns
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
        return Conversation(joined, self.tools or None)

    def _notice(self, topic: str, text: str) -> None:
        self.tally.notices.setdefault(topic, f"{text}, as in {self._name}, {self._place}.")

    # The layouts

    def _contents(self, row: Record, layout: Layout) -> Sequence[Content]:
        match layout.kind:
            case "text":
                as_text = text_in if self._text_field == "auto" else _as_text
                parts = [as_text(row.get(field), field) for field in layout.fields]
                return [parts[0] if len(parts) == 1 else "\n\n".join(filter(str.strip, parts))]
            case "chat":
                return [self._chat(row, layout)]
            case "turn rows":
                return [self._after(row, CONTEXT_FIELDS, self.turns(row.get("turns"), "turns", nested=False))]
            case "ChatGPT":
                return [chatgpt_turns(row, self)]
            case "tree":
                if not (field := layout.fields[0]):
                    return best_chats(row, self)
                if not isinstance(root := parsed(row.get(field)), dict):
                    raise ValueError(f"its field {field} is not a turn with replies")
                return best_chats(Record(root, self.dropped), self)
            case "pairs":
                prompt = self._prompt(row, layout.fields[0], layout.extras)
                return [self._history(row) + _followed(prompt, self._answer(row, layout.fields[1]))]
            case "preferences":
                return self._preferred(row, layout)

    def _chat(self, row: Record, layout: Layout) -> list[Turn]:
        field, keys = layout.fields[0], self._keys
        turns = self.turns(kept_messages(row.get(field), row, self.tally), field)
        if keys.answer_field and not (keys.messages_field and turns and turns[-1].role == "assistant"):
            turns = _followed(turns, self._answer(row, keys.answer_field))
        elif turns and turns[-1].role != "assistant" and (name := row.find(*ANSWER_FIELDS)):
            turns += self._answer(row, name)
        elif asked := row.find(*PROMPT_FIELDS[:4]):
            question, answer = row.peek(asked), row.find(*ANSWER_FIELDS)
            if all(turn.role != "user" for turn in turns):
                turns = self._after(row, [asked], turns)
            elif answer and isinstance(question, str) and not _are_among(turns, question, row.peek(answer)):
                turns = _followed([*turns, *self._prompt(row, asked, ())], self._answer(row, answer))
        return self._after(row, layout.extras, turns)

    def _after(self, row: Record, fields: Sequence[str], turns: list[Turn]) -> list[Turn]:
        """A chat with what these fields hold before its first question, unless it has that already."""
        earlier, texts = self._extras(row, fields)
        if not (earlier or texts):
            return turns
        said = "\n".join(turn.text for turn in turns)
        if texts := [text for text in texts if text.strip() not in said]:
            at = next((at for at, turn in enumerate(turns) if turn.role != "system"), len(turns))
            if turns[at:] and turns[at].role == "user":
                texts.append(turns.pop(at).text)
            turns.insert(at, Turn("user", "\n\n".join(texts)))
        return turns if all(turn.text in said for turn in earlier) else earlier + turns

    def _prompt(self, row: Record, field: str, extras: Sequence[str]) -> list[Turn]:
        self._left_out.prompt_fields[fold(field)] = None
        if is_chat(asked := row.get(field)):
            return self._after(row, extras, self.turns(asked, field))
        first = (
            _as_text(asked, field)
            if fold(field) in (*self._named, *CONTEXT_FIELDS)
            else text_in(asked, field)
        )
        earlier, texts = self._extras(row, extras)
        question = Turn("user", "\n\n".join(filter(str.strip, [first, *texts])))
        if earlier and earlier[-1].role == "user" and earlier[-1].text.strip() == question.text.strip():
            earlier.pop()
        return [*earlier, question]

    def _extras(self, row: Record, fields: Sequence[str]) -> tuple[list[Turn], list[str]]:
        """What they add to a prompt: earlier turns, which are not learned, and texts."""
        turns: list[Turn] = []
        texts: list[str] = []
        for field in fields:
            if fold(field) not in self._named and not _adds_to_prompt(field, row.peek(field)):
                continue
            if is_blank(value := row.get(field)):
                continue
            self._left_out.prompt_fields[fold(field)] = None
            if is_chat(value):
                turns += (
                    turn._replace(learned=turn.role != "assistant") for turn in self.turns(value, field)
                )
            else:
                listed = field in INPUT_FIELDS[1:] and is_alternating(value)  # as a table's cell holds a list
                texts.append(_as_text(parsed(value) if listed else value, field))
        return turns, texts

    def _preferred(self, row: Record, layout: Layout) -> list[Content]:
        """The chosen chat and the rejected one. With one field only, the chosen answer ends the messages."""
        sides, prompt = [self._answer(row, field) for field in layout.fields], list[Turn]()
        sides = [(len(side) == 1 and transcript_turns(side[0].text)) or side for side in sides]
        named = names_in(self._keys.prompt_field)
        names_the_prompt = self._named.intersection((*PROMPT_FIELDS, *MESSAGE_FIELDS))
        if chat := self._keys.messages_field or (not names_the_prompt and row.find(*MESSAGE_FIELDS)):
            prompt = self._after(row, named or CONTEXT_FIELDS, self.turns(row.get(chat), chat))
            if prompt and prompt[-1].role == "assistant" and (len(sides) == 1 or prompt[-1:] in sides):
                prompt, sides = prompt[:-1], [prompt[-1:], *sides][-2:]
        if len(sides) == 1:
            raise ValueError(f"it has no chosen answer beside its field {layout.fields[0]}")
        if all(
            side and side[0].role != "assistant" for side in sides
        ):  # whole chats, which repeat any prompt
            if not prompt and is_chat(asked := row.take(*PROMPT_FIELDS)):
                prompt = self.turns(asked, "prompt")
            row.take(*PROMPT_FIELDS)
            system = [turn for turn in prompt[:1] if turn.role == "system"]
            chats = (side if side[0].role == "system" else system + side for side in sides)
            return [self._after(row, named or CONTEXT_FIELDS, turns) for turns in chats]
        if not prompt and (field := next(iter(named), None) or prompt_of_pair(row)):
            prompt = self._prompt(row, field, named[1:] if named else [f for f in INPUT_FIELDS if f != field])
            if len(prompt) == 1 and (told := transcript_turns(prompt[0].text)) and told[-1].is_empty:
                prompt = told[:-1]
            prompt = self._history(row) + prompt
        if not prompt:  # two texts that begin alike
            return [side[0].text if len(side) == 1 else side for side in sides]
        return [_followed(prompt, side) for side in sides]

    def _history(self, row: Record) -> list[Turn]:
        """Alpaca's earlier exchanges."""
        if not row.has("history") or row.was_read("history"):
            return []
        history = parsed(row.peek("history"))
        if not (is_blank(history) or is_chat(history) or is_exchanges(history)):
            return []
        row.take("history")
        return [] if is_blank(history) else self.turns(history, "history")

    def _answer(self, row: Record, field: str) -> list[Turn]:
        if is_chat(value := row.get(field)):
            return self.turns(value, field)
        if fold(field) == "answers":
            value = self._best_answer(parsed(value))
        elif isinstance(value, list) and len(value) == 1 and isinstance(value[0], str):
            value = value[0]
        if isinstance(value, dict) or (isinstance(value, list) and value and isinstance(value[0], dict)):
            self._notice("JSON", "An answer that is an object is learned as JSON")
            value = as_json(value)
        turn = Turn("assistant", text_in(value, field))
        if (name := row.find(*REASONING_FIELDS)) and name not in self._named:
            turn = turn._replace(reasoning=text_in(row.take(name), name))
        if name := row.find("tool_calls"):
            turn = turn._replace(calls=read_calls(row.take(name), name, self.tools))
        return [turn]

    def _best_answer(self, answers: Any) -> Any:
        """Of several that would each do, as SQuAD lists them."""
        listed = answers["text"] if isinstance(answers, dict) and "text" in answers else answers
        if not isinstance(listed, list):
            return listed
        records = [Record(item if isinstance(item, dict) else {"text": item}) for item in listed]
        fields = ("text", "answer", "body", "content")
        if not all(any(map(record.has, fields)) for record in records):
            return answers
        if len({str(record.take(*fields)) for record in records}) > 1:
            self._notice("answers", "Of several answers to a question, the best or else the first is learned")
        return best_of(records)[0].take(*fields) if records else ""


def _as_text(value: Any, field: str) -> str:
    """A list of texts has one on each line, and anything else that is nested is JSON."""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return text_in("\n".join(value), field)
    return text_in(as_json(value) if isinstance(value, list | dict) else value, field)


def _are_among(turns: list[Turn], *values: Any) -> bool:
    """Whether any of them is in a turn's text."""
    return any(text_in(str(value), "").strip() in turn.text for value in values for turn in turns)


def _adds_to_prompt(field: str, value: Any) -> bool:
    """An API's `options` and `context` hold settings and ids."""
    if (
        not isinstance(structure := parsed(value), list | dict)
        or field in ("input", "choices")
        or is_chat(value)
    ):
        return True
    items = structure.values() if isinstance(structure, dict) and field == "options" else as_list(structure)
    return all(isinstance(item, str) for item in items) or any(
        is_prose(key, text) for key, text in strings_in(field, structure)
    )


def _begin_alike(chosen: str, rejected: str) -> bool:
    """With enough in common to be their prompt: two words, or four characters if there are no spaces."""
    if " " in chosen.strip():
        return chosen.split(maxsplit=2)[:2] == rejected.split(maxsplit=2)[:2]
    return chosen[:4] == rejected[:4]


def _followed(prompt: list[Turn], answer: list[Turn]) -> list[Turn]:
    """The answers inside a prompt are its context. Some sets repeat the prompt at the start of the answer."""
    if len(prompt) == len(answer) == 1:
        return prompt + answer
    asked = {turn.text for turn in prompt}
    if any(turn.role == "user" and turn.text in asked for turn in answer[:2]):
        return answer
    return [turn._replace(learned=turn.role != "assistant") for turn in prompt] + answer
