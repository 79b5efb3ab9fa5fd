"""From rows, in any usual layout, to conversations and texts. No field is dropped without a word."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

from gptlab.config.schema import FinetuningConfig
from gptlab.data.chat.branches import is_tree, rows_name_parents, tree_rows
from gptlab.data.chat.conversations import Conversation, Turn, Unsupported, merged
from gptlab.data.chat.doubts import LABEL, TOPICS, Doubts, LeftOut
from gptlab.data.chat.layout_detection import (
    MESSAGE_FIELDS,
    WHOLE_ROW,
    Layout,
    check_named_fields,
    detect,
    field_finder,
    flattened,
    layout_of_bare_rows,
    missing_field_message,
    unclear_table_message,
)
from gptlab.data.chat.named_fields import NamedFields, dropped_fields, possible_names
from gptlab.data.chat.parts import refuse_media
from gptlab.data.chat.ratings import PAIR_FIELDS, SURELY_OF_A_PAIR, Labels, after_context, split_after_prompt
from gptlab.data.chat.records import Record, as_flag
from gptlab.data.chat.row_contents import ContentReader, with_inner_prompt
from gptlab.data.chat.turn_rows import are_exchanges, are_turns, conversation_rows
from gptlab.data.chat.turns import ANSWER_FIELDS, MEDIA_FIELDS, PROMPT_FIELDS, is_chat, is_exchanges
from gptlab.data.readers import NO_PROMPT, NoTextField, Row, Tally
from gptlab.data.readers.fields import USUAL_FIELDS, first_rows, fold
from gptlab.data.readers.text_field import TextField
from gptlab.errors import UserError

SAMPLE_ROWS = 50  # a table's layout is told from this many rows
SAMPLE_CHARACTERS = 2**24
_JUDGED_EVERY = 1000  # rows, so that a large file is refused long before its end
_ROW_WEIGHTS = ("weight", "sample_weight", "loss_weight")


class Example(NamedTuple):
    name: str  # of its table
    place: str
    content: Conversation | str  # a string is a plain text to learn whole
    rejected: Conversation | str | None = None  # a preference pair's worse side; `content` is the better
    bad: bool = False  # whether the row's label calls the answer bad


class TextOrChat(TextField):
    """Tells the readers which names mark a header or a row, in pretraining."""

    def is_row(self, value: Mapping[str, Any]) -> bool:
        chats = (is_chat(cell) for cell in value.values() if isinstance(cell, list))
        return super().is_row(value) or "mapping" in value or any(chats)


class ExampleFields(TextOrChat):
    """Tells the readers which names mark a header or a row, in fine-tuning."""

    def __init__(self, keys: FinetuningConfig, text_field: str, more_names: Sequence[str] = ()) -> None:
        super().__init__(text_field)
        named = possible_names(keys.messages_field, keys.prompt_field, keys.answer_field)
        if text_field != "auto":
            named += possible_names(text_field)
        chosen = (name for name, _ in PAIR_FIELDS if "_" in name or name == "chosen")
        usual = (*MESSAGE_FIELDS, *PROMPT_FIELDS, *ANSWER_FIELDS, *USUAL_FIELDS, "role", *chosen)
        self.named = set(map(fold, named))
        self.wanted = self.named.union(usual, more_names)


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
    sample = first_rows(rows, SAMPLE_ROWS, SAMPLE_CHARACTERS)
    if not sample:
        return
    reader = _ExampleReader(name, sample, keys, text_field, tally)
    gathered = None
    if not (reader.named.text or reader.named.names_an_example):
        gathered = gather_turn_rows(name, sample, rows, tally)
    layout, rows = gathered or (reader.layout_of(sample), chain(sample, rows))
    tally.read_as(f"{kind}, {layout}")
    for count, row in enumerate(rows, 1):
        try:
            examples = reader.examples(row, layout)
        except ValueError as error:
            tally.bad_row(name, row.place, str(error))
        except Unsupported as error:
            raise error.at(name, row.place) from None
        else:
            yield from examples
        if count % _JUDGED_EVERY == 0:
            reader.judge(layout, doubts)
    reader.judge(layout, doubts)


def gather_turn_rows(
    name: str, sample: list[Row], rows: Iterator[Row], tally: Tally, *, keep_ids: bool = False
) -> tuple[Layout, Iterator[Row]] | None:
    """If each row is one turn or one exchange: the layout, and a row for each whole conversation."""
    values = [row.value for row in sample]
    if not (are_turns(values) or are_exchanges(values)) or any(map(is_tree, values)):
        return None
    if rows_name_parents(values):
        layout = Layout("trees of replies", "tree", (WHOLE_ROW,), is_export=True)
        return layout, tree_rows(chain(sample, rows))
    layout = Layout("a turn to a row", "turn rows", ())
    return layout, conversation_rows(name, sample, rows, tally, keep_ids=keep_ids)


def read_texts(name: str, kind: str, rows: Iterator[Row], text_field: str, tally: Tally) -> Iterator[str]:
    """A table's documents for pretraining: its text field, or its conversations written out."""
    sample = first_rows(rows, SAMPLE_ROWS, 2**22)
    rows = chain(sample, rows)
    if text_field != "auto" or not _are_conversations([row.value for row in sample]):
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
    if any(row.find(*USUAL_FIELDS) for row in records):
        return False
    cells = (row.peek(name) for row in records for name in MESSAGE_FIELDS)
    return any(row.has("mapping") for row in records) or any(
        is_chat(cell) or is_exchanges(cell) for cell in cells
    )


class _ExampleReader(ContentReader):
    """Makes examples of a table's rows, and keeps account of what that leaves out."""

    def __init__(
        self, name: str, sample: Sequence[Row], keys: FinetuningConfig, text_field: str, tally: Tally
    ) -> None:
        self._sample = [row.value for row in sample if isinstance(row.value, dict)]
        named = NamedFields.of(keys, text_field, field_finder(self._sample))
        super().__init__(name, self._sample, named, keys.system, dropped_fields(keys.drop), tally)
        self._labels = Labels(named.label)
        self._left_out = LeftOut(name, named, self.prompt_fields)
        # Rows nearly always have the keys of the row before, so `_special_fields` keeps its last result.
        self._last_keys: tuple[str, ...] = ()
        self._last_special_fields: list[str] = []

    def layout_of(self, sample: Sequence[Row]) -> Layout:
        if layout := layout_of_bare_rows([row.value for row in sample]):
            return layout
        check_named_fields(self.table_name, self._sample, self.named, all_rows=len(sample) < SAMPLE_ROWS)
        if layout := detect(self._sample, self.named, self.dropped):
            return layout
        for row in sample:
            try:
                if isinstance(row.value, dict):
                    self._refuse_special_fields(row.value, Record(row.value, self.dropped))
            except Unsupported as error:
                raise error.at(self.table_name, row.place) from None
        raise NoTextField(unclear_table_message(self.table_name, self._sample, self.named))

    def judge(self, layout: Layout, doubts: Doubts) -> None:
        """Report on the rows so far, unless a broken one is about to stop the command."""
        if self.tally.broken:
            return
        self._note_fields(layout)
        if doubt := self._labels.doubt():
            doubts.add(LABEL, f"In {self.table_name}, {doubt}.")
        elif self._labels.has_bad and (place := self._labels.first_blank):
            notice = f"An answer with no label counts as good, as in {place}."
            self.tally.notices.setdefault("unrated", notice)
        if not self.named.text:
            rated, may_skip = self._labels.has_bad, self.tally.skip_bad_rows
            self._left_out.judge(layout, doubts, rated=rated, may_skip=may_skip)

    def _note_fields(self, layout: Layout) -> None:
        """Tell the tally where the prompts and the answers were found, which the run stores."""
        if layout.kind in ("pairs", "preferences"):
            self.tally.prompt_fields = self.tally.prompt_fields or list(self.prompt_fields)
        if layout.kind == "pairs":
            self.tally.answer_fields = self.tally.answer_fields or list(layout.fields[1:])
        if not (answers := self.json_answers) or not answers.rows:
            return
        self.tally.answer_fields = list(self.named.answer)
        if answers.never_seen:
            key = "finetune.answer_field"
            raise UserError(missing_field_message(self.table_name, answers.never_seen[0], key, self._sample))
        if names := ", ".join(answers.whole_number_fields):
            notice = f"In {self.table_name}, the whole numbers of {names} are learned without their .0."
            self.tally.notices.setdefault("whole numbers", notice)

    def examples(self, row: Row, layout: Layout) -> list[Example]:
        self.place, value = row.place, row.value
        if not isinstance(value, dict):
            if layout.fields != (WHOLE_ROW,):
                raise ValueError(f"it has no field {layout.fields[0]}")
            value = {WHOLE_ROW: value}
        items = flattened(value, layout.nesting)
        return [example for item in items for example in self._examples_of(item, layout)]

    def _examples_of(self, value: dict[str, Any], layout: Layout) -> list[Example]:
        value = with_inner_prompt(value, layout)
        row = Record(value, self.dropped)
        layout = self._layout_of_row(value, row, layout)
        found = self.contents(row, layout)
        self._refuse_special_fields(value, row, is_text=layout.kind == "text")
        contents = [item if isinstance(item, str) else self._conversation(item, row) for item in found]
        kept = [content for content in contents if content is not None]
        if len(kept) < len(contents):
            self._left_out.unprompted += 1
        chats = [content for content in kept if isinstance(content, Conversation) and content.turns]
        if layout.kind == "preferences":
            examples = self._paired(*contents)
        elif chats and self._labels.is_bad(row, self.place, chats[0].turns[-1].text):
            # The label rates the last answer, so the earlier ones are only its context.
            rated = (after_context(chat, max(chat.answers(), default=0)) for chat in chats)
            examples = [Example(self.table_name, self.place, chat, bad=True) for chat in rated]
        else:
            examples = [Example(self.table_name, self.place, content) for content in kept]
        if layout.kind != "tree" or layout.fields[0] != WHOLE_ROW:  # `best_chats` has noted a root's fields
            row.note_unused(self.tally)
        if not layout.is_export:
            self._left_out.add(kept, row.unread(), self.unread)
        return examples

    def _layout_of_row(self, value: dict[str, Any], row: Record, layout: Layout) -> Layout:
        """Files that were joined mix layouts, so a row that does not fit the table's may have another."""
        is_unexpected_pair = (
            layout.kind != "preferences"
            and self._special_fields(value)
            and row.find("chosen", "rejected_response")
        )
        if not is_unexpected_pair and (self.named.names_an_example or all(map(row.find, layout.fields))):
            return layout
        other = detect([value], self.named, self.dropped)
        if not other or other.kind == "text" or other.fields[0] == "user":  # `user` may hold an id
            return layout
        return other if all(map(row.find, other.fields)) else layout

    def _paired(
        self, chosen: Conversation | str | None, rejected: Conversation | str | None
    ) -> list[Example]:
        if chosen is None or rejected is None:
            return []
        if isinstance(chosen, Conversation) and isinstance(rejected, Conversation):
            chosen, rejected = split_after_prompt(chosen, rejected)
        elif not (isinstance(chosen, str) and isinstance(rejected, str)):
            raise ValueError("one of its two answers is a whole chat, and the other has no prompt")
        elif not _begin_alike(chosen, rejected):
            self._left_out.unprompted += 1
        return [Example(self.table_name, self.place, chosen, rejected or None)]

    def _special_fields(self, value: dict[str, Any]) -> list[str]:
        """The row's fields that change what it means: media, weights, and the sides of a pair."""
        if (keys := tuple(value)) != self._last_keys:
            self._last_keys = keys
            self._last_special_fields = [
                name
                for name in map(fold, map(str, keys))
                if name in MEDIA_FIELDS or name in _ROW_WEIGHTS or SURELY_OF_A_PAIR.fullmatch(name)
            ]
        return self._last_special_fields

    def _refuse_special_fields(self, value: dict[str, Any], row: Record, *, is_text: bool = False) -> None:
        """A special field passes only if it is empty, was read, or was dropped on purpose."""
        for name in self._special_fields(value):
            if not row.find(name) or row.was_read(name):
                continue
            if name in MEDIA_FIELDS:
                raise refuse_media(f"field {name}", name)
            if name in _ROW_WEIGHTS:
                weight = row.peek(name)
                if not is_text and not as_flag(weight) and re.fullmatch(r"[\d.]+", str(weight)):
                    raise Unsupported(
                        f"its field {name} is {weight}, and gptlab weighs all rows alike. To accept that, "
                        f"give finetune.drop={name}",
                        name,
                    )
            elif not (self.named.answer or self.named.messages or self.named.text):
                raise Unsupported(
                    f"its field {name} is half of a preference pair. Name both halves with finetune."
                    f"answer_field and finetune.rejected_field; if it means something else, give finetune."
                    f"drop={name}",
                    name,
                )

    def _conversation(self, turns: list[Turn], row: Record) -> Conversation | None:
        """The row's conversation, or None if one of its prompts is empty."""
        turns = self.completed(turns, row)
        joined = merged(turns)
        if any(turn.role == "user" and turn.is_empty for turn in joined[:-1]):
            self.tally.skip(NO_PROMPT, f"{self.table_name}, {self.place}")
            return None
        if len(joined) < len(turns):
            self.notice("merged", "Two turns in a row by one speaker are merged")
        if len(joined) > 2 and joined[-1].role != "assistant":
            self.notice("unanswered", "What follows a conversation's last answer is left out")
        if len(joined) > 1 and joined[0].role == "assistant":
            self.notice("unasked", "An answer that opens a conversation is context, and is not learned")
        if self.json_answers and joined and joined[-1].is_empty:
            advice = "To teach an answer that is all null, write null in one of its cells."
            self.tally.notices.setdefault(
                "all null", f"A row whose answer fields are all empty is skipped. {advice}"
            )
        return Conversation(joined, self.tools or None)


def _begin_alike(chosen: str, rejected: str) -> bool:
    """Whether two texts share a start that can be their prompt: two words, or four unspaced characters."""
    if " " in chosen.strip():
        return chosen.split(maxsplit=2)[:2] == rejected.split(maxsplit=2)[:2]
    return chosen[:4] == rejected[:4]
