"""Read a table for a model to fill in: every row as it stands, with the prompt that training would find."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from gptlab.config.schema import DataConfig, FinetuningConfig
from gptlab.data.chat.conversations import Conversation, Turn, Unsupported, merged
from gptlab.data.chat.layout_detection import (
    WHOLE_ROW,
    Layout,
    detect,
    field_finder,
    flattened,
    layout_of_bare_rows,
    nesting_of,
    prompt_extras,
)
from gptlab.data.chat.layouts import SAMPLE_CHARACTERS, SAMPLE_ROWS, ExampleFields, gather_turn_rows
from gptlab.data.chat.named_fields import NamedFields, dropped_fields
from gptlab.data.chat.records import Record
from gptlab.data.chat.row_contents import ContentReader, with_inner_prompt
from gptlab.data.chat.turns import ANSWER_FIELDS, PROMPT_FIELDS
from gptlab.data.documents import Documents
from gptlab.data.readers import NoTextField, Row, Tally, stored_value
from gptlab.data.readers.fields import USUAL_FIELDS, field_names, fields_sentence, first_rows, fold, is_blank
from gptlab.data.readers.office import SPREADSHEETS
from gptlab.data.readers.prose import is_words
from gptlab.data.sources import Source, whole_source
from gptlab.errors import UserError

NO_PROMPT = "no prompt"
_USUAL_PROMPTS = (*PROMPT_FIELDS, "prompts", "questions", *USUAL_FIELDS)
_BARE_COLUMN = "prompt"  # the name given to a row that is a bare text or a bare list of turns


@dataclass(frozen=True, slots=True)
class PromptRow:
    place: str  # as in "new.csv, line 3"
    cells: dict[str, Any]  # every column, with the type that the file gives its value
    prompt: Conversation | None  # it ends where the model is to answer; None if the row has a `problem`
    expected: str | None = None  # the row's answer, as training would learn it, if the row has one
    problem: str | None = None  # why the row cannot be asked: `NO_PROMPT`, or what is wrong with it
    answer: tuple[Turn, ...] = ()  # that same answer as turns, with any reasoning and tool calls


class PromptTable:
    """The rows of `data.path`, in order. Each iteration reads the files again, a row at a time.

    `keys` is the `finetune` config of the run. `prompt_fields` and `answer_fields` are those in its
    `DataFacts`; they matter where the run found its fields by their usual names.
    """

    def __init__(
        self,
        data: DataConfig | Source,
        keys: FinetuningConfig,
        prompt_fields: Sequence[str] = (),
        answer_fields: Sequence[str] = (),
    ) -> None:
        self._source, self._keys = data if isinstance(data, Source) else whole_source(data), keys
        self._prompt_fields, self._answer_fields = prompt_fields, answer_fields
        self._tally = Tally()
        self.plain_texts: list[str] = []  # the files that the last iteration read a line at a time

    @property
    def other_splits(self) -> dict[str, str]:
        """Those that the last iteration left out, if it read one split of a `Source`."""
        return self._tally.splits

    def warnings(self) -> list[str]:
        """What the last iteration left out or guessed, such as hidden rows or a title above the header."""
        return self._tally.warnings()

    def __iter__(self) -> Iterator[PromptRow]:
        self._tally, self.plain_texts = Tally(self._source.settings.skip_bad_rows), []
        documents = Documents(self._source, self._tally)
        more_names = [*self._prompt_fields, *_USUAL_PROMPTS]
        fields = _AllColumns(self._keys, self._source.settings.text_field, more_names)
        is_empty = True
        for rows in documents.read(fields, self._table_rows, self._text_rows):
            for row in rows:
                is_empty = False
                yield row
        if is_empty:
            raise documents.refusal or UserError(f"{self._source.name} has no rows. Check the file.")

    def _table_rows(self, name: str, kind: str, rows: Iterator[Row]) -> Iterator[Iterable[PromptRow]]:
        if kind in SPREADSHEETS:
            rows = map(_with_empty_cells_as_none, rows)
        sample = first_rows(rows, SAMPLE_ROWS, SAMPLE_CHARACTERS)
        if not sample:
            return
        reader = self._reader(name, sample)
        gathered = None
        if not (reader.trained_prompt_field or reader.named.messages):
            gathered = gather_turn_rows(name, sample, rows, self._tally, keep_ids=True)
        layout, rows = gathered or (reader.layout_of(sample), chain(sample, rows))
        for row in rows:
            yield reader.prompt_rows(row, layout)

    def _text_rows(self, name: str, _number: int, chunks: Iterable[str]) -> Iterator[PromptRow]:
        """A plain text has a prompt on each line."""
        self.plain_texts.append(name)
        reader, layout = self._reader(name, []), Layout("text", "text", (WHOLE_ROW,))
        for number, line in enumerate(_lines(chunks), 1):
            if line.strip():
                yield from reader.prompt_rows(Row(f"line {number}", line), layout)

    def _reader(self, name: str, sample: Sequence[Row]) -> "_PromptReader":
        objects = [row.value for row in sample if isinstance(row.value, dict)]
        exists = field_finder(objects)
        trained = set(map(fold, [*self._prompt_fields, *self._answer_fields]))
        named = NamedFields.of(
            self._keys,
            self._source.settings.text_field,
            lambda field: fold(field) in trained or exists(field),
        )
        expected = named.prompt or named.text or tuple(self._prompt_fields[:1])
        return _PromptReader(name, objects, named, expected, self._keys, self._tally)


class _AllColumns(ExampleFields):
    def needs_column(self, name: str) -> bool:
        return True


class _PromptReader(ContentReader):
    """`expected` are the fields that held the run's prompts."""

    def __init__(
        self,
        name: str,
        objects: list[dict[str, Any]],
        named: NamedFields,
        expected: tuple[str, ...],
        keys: FinetuningConfig,
        tally: Tally,
    ) -> None:
        self._objects, self._expected, self._exists = objects, expected, field_finder(objects)
        # A column with no name is named by its number. If it is empty too, it is only a margin.
        self._margins = {
            name
            for number, name in enumerate(field_names(objects), 1)
            if name == str(number) and all(is_blank(row.get(name)) for row in objects)
        }
        self.trained_prompt_field = expected[0] if any(map(self._exists, expected)) else None
        named = replace(
            named,
            prompt=(named.prompt or named.text) if self.trained_prompt_field else (),
            messages=named.messages if named.messages and self._exists(named.messages) else None,
            text=(),
        )
        super().__init__(name, objects, named, keys.system, dropped_fields(keys.drop), tally)

    def notice(self, topic: str, text: str) -> None:
        """The notices of training are about what is learned, so none applies."""

    def answer(self, row: Record, field: str) -> list[Turn]:
        """An answer that is absent or broken is empty, since the row can be asked all the same."""
        with suppress(ValueError):
            return super().answer(row, field)
        return [Turn("assistant", "")]

    def layout_of(self, sample: Sequence[Row]) -> Layout:
        if layout := layout_of_bare_rows([row.value for row in sample]):
            return layout
        if len(sample) < SAMPLE_ROWS or all(row.keys() == self._objects[0].keys() for row in self._objects):
            for field in self.named.prompt:
                if not self._exists(field):
                    raise self._no_prompt_column(field)
        if layout := self._chat_layout(self._objects):
            return layout
        prompt = self.trained_prompt_field or self._other_prompt_field()
        answers = self.named.answer or [next(filter(self._exists, ANSWER_FIELDS), "answer")]
        extras = prompt_extras(prompt, self.named)
        return Layout("pairs", "pairs", (prompt, *answers), extras, nesting_of(prompt, self._objects))

    def _chat_layout(self, objects: list[dict[str, Any]]) -> Layout | None:
        """The layout of rows that hold chats, trees or preference pairs. None for any others."""
        layout = detect(objects, self.named, self.dropped)
        if not layout or layout.kind in ("pairs", "text"):
            return None
        if layout.kind == "preferences" and not all(map(field_finder(objects), layout.fields)):
            return None
        return layout

    def _other_prompt_field(self) -> str:
        """Where the prompts are in a table that lacks the run's field: under a usual name, or alone."""
        answers = set(map(fold, self.named.answer))
        columns = [name for name in field_names(self._objects) if fold(name) not in answers]
        usual = [name for name in _USUAL_PROMPTS if self._exists(name) and name not in answers]
        if self._expected:  # `user` beside an unknown column is more likely an id than the prompt
            usual = [name for name in usual if name != "user"]
        only_column_is_text = len(columns) == 1 and any(
            is_words(str(row.get(columns[0]))) for row in self._objects
        )
        if not (usual or only_column_is_text):
            raise self._no_prompt_column(self._expected[0] if self._expected else None)
        field = (usual or columns)[0]
        if self._expected:
            notice = (
                f"{self.table_name} has no field {self._expected[0]}, so its prompts are read from {field}."
            )
            self.tally.notices.setdefault("prompt field", notice)
        return field

    def _no_prompt_column(self, field: str | None) -> NoTextField:
        if field:
            problem = f"{self.table_name} has no field {field}, which the run read its prompts from."
        else:
            problem = f"It is not clear which field of {self.table_name} holds the prompts."
        return NoTextField(
            f"{problem} {fields_sentence(self._objects)} Name that column {field or 'prompt'}; in a table, "
            "the names stand in the first row."
        )

    def prompt_rows(self, row: Row, layout: Layout) -> list[PromptRow]:
        """One for each row of the file, or one for each example if the row holds a list of examples."""
        place = f"{self.table_name}, {row.place}"
        if not isinstance(row.value, dict):
            layout = layout_of_bare_rows([row.value]) or layout
            return [self._prompt_row(place, {_BARE_COLUMN: row.value}, {WHOLE_ROW: row.value}, layout)]
        items = list(flattened(row.value, layout.nesting, strict=False)) or [row.value]
        return [self._prompt_row(place, item, item, layout) for item in items]

    def _prompt_row(
        self, place: str, cells: dict[str, Any], value: dict[str, Any], layout: Layout
    ) -> PromptRow:
        cells = {
            str(name): stored_value(cell)
            for name, cell in cells.items()
            if not (name in self._margins and is_blank(cell))
        }
        row = Record(with_inner_prompt(value, layout), self.dropped)
        if layout.fields and layout.kind != "tree" and not row.find(fold(layout.fields[0])):
            # Files that were joined mix layouts.
            layout = detect([value], self.named, self.dropped) or layout
        try:
            content = self.contents(row, layout)[0]
            turns = [Turn("user", content)] if isinstance(content, str) else content
            turns = merged(self.completed(turns, row))
        except (ValueError, Unsupported) as error:
            cause = str(error).partition(". ")[0]  # the remedy that follows is for training
            return PromptRow(place, cells, None, problem=NO_PROMPT if "has no field" in cause else cause)
        expected, answers = None, tuple[Turn, ...]()
        while turns and turns[-1].role == "assistant":
            answer = turns.pop()
            expected = expected or answer.text.strip() or None
            if not answer.is_empty:
                answers = (answer, *answers)
        if not turns or turns[-1].role == "system" or (turns[-1].role == "user" and turns[-1].is_empty):
            return PromptRow(place, cells, None, expected, NO_PROMPT)
        return PromptRow(place, cells, Conversation(turns, self.tools or None), expected, answer=answers)


def _with_empty_cells_as_none(row: Row) -> Row:
    """An empty cell of a sheet holds no string, so it leaves a column of numbers a column of numbers."""
    return row._replace(value={name: cell or None for name, cell in row.value.items()})


def _lines(chunks: Iterable[str]) -> Iterator[str]:
    unfinished = ""
    for chunk in chunks:
        *lines, unfinished = (unfinished + chunk).split("\n")
        yield from lines
    yield unfinished
