"""What a reading of a table would leave out or guess, weighed over its rows.

An id or a date that nothing reads is only named. Long text, turns and scores are refused, with keys that
settle the matter, and so are examples with no prompt.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from gptlab.data.chat.branches import REPLY_FIELDS
from gptlab.data.chat.conversations import Conversation, Refusal
from gptlab.data.chat.layout_detection import Layout
from gptlab.data.chat.named_fields import NamedFields
from gptlab.data.chat.ratings import LABEL_FIELDS, PAIR_FIELDS
from gptlab.data.chat.records import Record, parsed
from gptlab.data.chat.scores import Scores
from gptlab.data.chat.turns import ANSWER_FIELDS, CONTENT_FIELDS, is_chat
from gptlab.data.readers.fields import setting
from gptlab.data.readers.prose import LARGE_SHARE, ReadTexts, is_incidental, is_words, strings_in

LABEL, SCORE, TEXT, PROMPT = TOPICS = ("label", "score", "text", "prompt")

_PART_OF_A_CHAT = re.compile(r"(prompt|question|query|instruction|input|follow_?up)(_?\d|_question)?")
_CHOICE = re.compile(r"(option|choice|op)?_?[a-e]|(option|choice)_?\d")
# Beside a text, one of these fields is likely what the user wants predicted.
_TARGETS = (
    *(*LABEL_FIELDS, "labels", "label_text", "target", "class"),
    *("sentiment", "intent", "summary", "highlights"),
)
_ANSWERS = frozenset((*ANSWER_FIELDS, *(name for names in PAIR_FIELDS for name in names)))
_MOST_FIELDS, _MOST_HASHES = 1000, 10_000  # these keep the memory flat


class Doubts:
    """Refuses the data for a doubt, unless its topic is `accepted`. Then the doubt is only recorded."""

    def __init__(self, accepted: Collection[str] = ()) -> None:
        self._accepted = accepted
        self.found: dict[str, str] = {}

    def add(self, topic: str, message: str) -> None:
        if topic not in self._accepted:
            raise Refusal(message)
        self.found.setdefault(topic, message)


@dataclass
class _UnreadField:
    """What a field that nothing reads has held, over the rows so far."""

    name: str
    in_turn: bool  # whether it is a field of the turns, and not of the rows
    prose_characters: int = 0  # of sentences that the examples lack
    has_turns: bool = False  # whether it holds turns that the examples lack
    text_hashes: set[int] = field(default_factory=set)
    worded_hashes: set[int] = field(default_factory=set)  # of the values that are words, and no id or number

    def add(self, value: Any, read: ReadTexts) -> None:
        if isinstance(value, list) and (is_chat(value) or self.name in REPLY_FIELDS):
            contents = [
                Record(turn).take(*CONTENT_FIELDS) if isinstance(turn, dict) else turn for turn in value
            ]
            self.has_turns |= any(not read.has(text) for _, text in strings_in(self.name, contents))
        for key, text in strings_in(self.name, value):
            if hash(text) not in self.text_hashes:  # a text that rows share, such as a licence, counts once
                self.prose_characters += read.new_characters(key, text)
                if len(self.text_hashes) < _MOST_HASHES:
                    self.text_hashes.add(hash(text))
        is_worded = isinstance(value, str) and is_words(value) and not is_incidental(self.name)
        if is_worded and len(self.worded_hashes) < _MOST_HASHES and not read.repeats(value):
            self.worded_hashes.add(hash(value))


class LeftOut:
    """Keeps account of what the examples of one table leave out of its rows."""

    def __init__(self, name: str, named: NamedFields, prompt_fields: Collection[str]) -> None:
        """`prompt_fields` are those that prompts are read from. The reader adds to them as it goes."""
        self._name, self._named, self._prompt_fields = name, named, prompt_fields
        self._rows = self._read_characters = 0
        self._unread: dict[tuple[str, bool], _UnreadField] = {}  # by name, and by whether turns have it
        self._scores = Scores()
        self._last_system = ""
        self._prompt_hashes: set[int] = set()
        self._example_hashes: set[int] = set()
        self._all_plain = True  # whether no example is a chat
        self.unprompted = 0  # the rows whose answers follow no prompt

    def add(
        self,
        contents: Sequence[Conversation | str],
        row_fields: Sequence[tuple[str, Any]],
        turn_fields: Sequence[tuple[str, Any]],
    ) -> None:
        """Count a row: its examples, and the names and values of its and its turns' unread fields."""
        self._rows += 1
        if not contents:
            return
        first = contents[0]
        self._all_plain = self._all_plain and isinstance(first, str)
        texts = list(dict.fromkeys(text for content in contents for text in _texts(content)))
        self._read_characters += sum(map(len, texts))
        system = "" if isinstance(first, str) else first.system or ""
        if system != self._last_system:  # a system prompt that rows share counts once
            self._read_characters += len(system)
            self._last_system = system
        if not texts or not (row_fields or turn_fields):
            return
        if len(self._example_hashes) < _MOST_HASHES:
            self._prompt_hashes.add(hash((system, *_texts(first)[:-1])))
            self._example_hashes.add(hash(tuple(texts)))
        read = ReadTexts(texts, system)
        for name, value in row_fields:
            self._add_field(name, value, read, in_turn=False)
        for name, value in turn_fields:
            self._add_field(name, value, read, in_turn=True)

    def _add_field(self, name: str, value: Any, read: ReadTexts, *, in_turn: bool) -> None:
        if (name, in_turn) not in self._unread:
            if len(self._unread) >= _MOST_FIELDS:
                return
            self._unread[name, in_turn] = _UnreadField(name, in_turn)
        value = parsed(value)
        self._unread[name, in_turn].add(value, read)
        self._scores.add(name, value, read.last, in_turn=in_turn)

    def judge(self, layout: Layout, doubts: Doubts, *, rated: bool, may_skip: bool) -> None:
        """`rated` says that the rows' good and bad answers are told apart already."""
        if layout.is_export:
            return
        if message := self._missing_prompts(layout, may_skip=may_skip):
            doubts.add(PROMPT, message)
        if message := self._more_than_plain_text(layout) or self._unread_text(layout):
            doubts.add(TEXT, message)
        has_unrated_answers = not rated and layout.kind not in ("text", "preferences")
        if has_unrated_answers and (message := self._scores.doubt(self._name)):
            doubts.add(SCORE, message)

    def _missing_prompts(self, layout: Layout, *, may_skip: bool) -> str | None:
        if self.unprompted <= LARGE_SHARE * self._rows:
            return None
        count = f"{self.unprompted:,} of {self._rows:,} rows"
        worded = [unread for unread in self._unread.values() if unread.worded_hashes and not unread.in_turn]
        if worded and not self._named.prompt:
            name = max(worded, key=lambda unread: (unread.prose_characters, len(unread.worded_hashes))).name
            return (
                f"{count} of {self._name} have no prompt, and nothing reads its field {name}. Name the "
                f"prompt, as in {setting('finetune.prompt_field', name)}."
            )
        if may_skip:
            return None
        if layout.kind == "preferences" and self._read_characters:
            return (
                f"{count} of {self._name} are two answers with no prompt. Add a field `prompt`, or give "
                f"{setting('data.text_field', layout.fields[0])} to learn the better ones as plain texts."
            )
        skip = ", or give data.skip_bad_rows=true to train on the others" if self._read_characters else ""
        return f"{count} of {self._name} have no prompt. Fill it in on every row{skip}."

    def _more_than_plain_text(self, layout: Layout) -> str | None:
        """A text beside a speaker may be a turn, and one beside a label may be there to be classified."""
        if layout.kind != "text":
            return None
        text = layout.fields[0]
        row_fields = [unread for unread in self._unread.values() if not unread.in_turn]
        names = [unread.name for unread in row_fields]
        if speaker := next((name for name in ("role", "speaker") if name in names), None):
            return (
                f"The rows of {self._name} seem to be turns, but their {speaker} does not say which are "
                f"answers. Call the speakers user and assistant, or give data.text_field={text} to learn "
                "each as a plain text."
            )
        if not (label := next((name for name in _TARGETS if name in names), None)):
            return None
        several = ""
        if others := [unread.name for unread in row_fields if unread.worded_hashes and unread.name != label]:
            answers = setting("finetune.answer_field", label, *others)
            several = f" For several, as one JSON object, give finetune.prompt_field={text} {answers}."
        return (
            f"{self._name} has a {text} and a {label}, and it is not clear what is to be learned. To learn "
            f"the {label}, give finetune.prompt_field={text} finetune.answer_field={label}.{several} To "
            f"learn to write such texts, give data.text_field={text}."
        )

    def _unread_text(self, layout: Layout) -> str | None:
        fields = [unread for unread in self._unread.values() if not self._was_passed_over(unread)]
        if lost := [unread for unread in fields if unread.has_turns]:
            return self._refusal(lost, layout, "turns of the conversation")
        prose = sum(unread.prose_characters for unread in fields)
        if (share := prose / max(1, prose + self._read_characters)) > LARGE_SHARE:
            lost = [unread for unread in fields if unread.prose_characters > prose / len(fields) / 10]
            return self._refusal(lost, layout, f"{share:.0%} of the text")
        if layout.kind == "text":
            return None
        lost = [
            unread for unread in fields if unread.worded_hashes and _PART_OF_A_CHAT.fullmatch(unread.name)
        ]
        if not lost and self._all_plain:  # the rows are pairs of bare texts, so any prose may be their prompt
            lost = [unread for unread in fields if unread.prose_characters]
        if lost:
            return self._refusal(lost, layout, "what seems a prompt")
        if len(choices := [unread for unread in fields if _CHOICE.fullmatch(unread.name)]) > 2:
            return self._refusal(choices, layout, "the choices")
        # One prompt with many answers, beside a field that differs as they do: that is the real prompt.
        prompts, examples = len(self._prompt_hashes), len(self._example_hashes)
        fewest_values = max(3, 2 * prompts, examples / 2)
        lost = [
            unread for unread in fields if len(unread.worded_hashes) >= fewest_values and not unread.in_turn
        ]
        if lost and examples > prompts:
            return self._refusal(lost, layout, "all that tells apart rows with the same prompt")
        return None

    def _was_passed_over(self, unread: _UnreadField) -> bool:
        """Whoever names the prompt or the answer has chosen it over the row's other fields."""
        if unread.in_turn:
            return False
        if self._named.messages:
            return True
        return bool(self._named.answer if unread.name in _ANSWERS else self._named.prompt)

    def _refusal(self, lost: list[_UnreadField], layout: Layout, what: str) -> str:
        names = list(dict.fromkeys(unread.name for unread in lost))
        has_turns = any(unread.has_turns for unread in lost)
        as_answer = setting("finetune.answer_field", *names)
        ways = []
        if any(unread.in_turn for unread in lost):
            ways.append("Move that into the turns' content.")
        elif layout.kind == "text":
            if not has_turns:
                ways.append(f"To learn it too, give {setting('data.text_field', *layout.fields, *names)}.")
            if len(names) == 1 or not has_turns:
                ways.append(
                    f"If it is the answer, give finetune.prompt_field={layout.fields[0]} {as_answer}."
                )
        else:
            if not _ANSWERS.intersection(names):
                as_prompt = setting("finetune.prompt_field", *self._prompt_fields, *names)
                ways.append(f"If it is part of the prompt, give {as_prompt}.")
            may_be_answer = len(names) == 1 and not (has_turns or _PART_OF_A_CHAT.fullmatch(names[0]))
            if may_be_answer and layout.kind == "pairs" and not self._named.answer:
                ways.append(f"If it is the answer, give {as_answer}.")
        ways.append(f"To leave it out, give {setting('finetune.drop', *names)}.")
        fields = f"field {names[0]}" if len(names) == 1 else f"fields {', '.join(names)}"
        return f"In {self._name}, nothing reads the {fields}, with {what}. {' '.join(ways)}"


def _texts(content: Conversation | str) -> list[str]:
    if isinstance(content, str):
        return [content]
    turns = (turn for turn in content.turns if turn.role != "system")
    return [text for turn in turns for text in (turn.reasoning, turn.text) if text]
