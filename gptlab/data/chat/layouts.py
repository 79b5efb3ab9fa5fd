"""From rows, in any usual layout, to conversations and texts. No field is dropped without a word."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

from gptlab.config.schema import FinetuningConfig
from gptlab.data.chat.branches import (
    is_tree,
    name_parents,
    tree_rows,
)
from gptlab.data.chat.conversations import Conversation, Turn, Unsupported, merged, without
from gptlab.data.chat.doubts import LABEL, TOPICS, Doubts
from gptlab.data.chat.layout_detection import (
    MESSAGE_FIELDS,
    Layout,
    check_named_fields,
    detect,
    flattened,
    is_conversation,
)
from gptlab.data.chat.parts import refuse_media
from gptlab.data.chat.ratings import PAIR_FIELDS, SURELY_OF_A_PAIR, Labels, after_context, parted
from gptlab.data.chat.records import Record, as_flag, text_in
from gptlab.data.chat.row_contents import ContentReader
from gptlab.data.chat.tool_calls import read_tools
from gptlab.data.chat.turn_rows import are_exchanges, are_turns, conversation_rows
from gptlab.data.chat.turns import (
    ANSWER_FIELDS,
    MEDIA_FIELDS,
    PROMPT_FIELDS,
    REASONING_FIELDS,
    SYSTEM_FIELDS,
    is_chat,
    is_exchanges,
)
from gptlab.data.readers import NO_PROMPT, NoTextField, Row, Tally
from gptlab.data.readers.fields import USUAL_FIELDS, TextField, fields_of, first_rows, fold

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


class _Reader(ContentReader):
    """Makes examples of a table's rows, and keeps account of what that leaves out."""

    dropped: frozenset[str]

    def __init__(self, name: str, keys: FinetuningConfig, text_field: str, tally: Tally) -> None:
        super().__init__(name, keys, text_field, tally, dropped_fields(keys.drop))
        self.has_keys = bool(keys.messages_field or keys.prompt_field or keys.answer_field)
        self._labels = Labels(keys.label_field)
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
        found = self.contents(row, layout)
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


def _begin_alike(chosen: str, rejected: str) -> bool:
    """With enough in common to be their prompt: two words, or four characters if there are no spaces."""
    if " " in chosen.strip():
        return chosen.split(maxsplit=2)[:2] == rejected.split(maxsplit=2)[:2]
    return chosen[:4] == rejected[:4]
