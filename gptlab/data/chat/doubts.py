"""What a reading of a table would leave out or guess, weighed over its rows.

An id or a date that nothing reads is only named. Long text, turns and scores are refused, with keys that
settle the matter, and so are examples with no prompt.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from gptlab.data.chat.branches import REPLY_FIELDS
from gptlab.data.chat.conversations import Conversation, Refusal
from gptlab.data.chat.layout_detection import Layout
from gptlab.data.chat.named_fields import NamedFields
from gptlab.data.chat.ratings import LABEL_FIELDS, PAIR_FIELDS, rating
from gptlab.data.chat.records import Record, as_number, parsed
from gptlab.data.chat.turns import ANSWER_FIELDS, CONTENT_FIELDS, is_chat
from gptlab.data.readers.fields import fold, is_blank, setting
from gptlab.data.readers.prose import LARGE_SHARE, Said, is_incidental, is_words, strings_in

LABEL, SCORE, TEXT, PROMPT = TOPICS = ("label", "score", "text", "prompt")

_SCORE = re.compile(
    r"score|reward|(?<![a-z])(rating|rank|stars|like[sd]?$)|quality|correct|helpful|vote|thumb|feedback"
    r"|pass(ed)?$|success|accept|approv|verified|verdict|(^|is_?)(good|bad|valid|wrong)$"
)
# These rate the question, or say which of several choices is right.
_NO_SCORE = re.compile(
    r"difficult|complex|lang|question|prompt|input|instruction|option|choice|index|idx|_id$"
)
_ZERO_IS_BAD = re.compile("score|reward|correct|passed|success")
_BAD_WORDS = frozenset(("incorrect", "wrong", "rejected", "bad", "disliked", "dislike", "thumbs_down", "👎"))
_GRADES = re.compile("high|medium|low|excellent|great|fair|ok|okay|average|poor|[★☆⭐*]+")
_PART_OF_A_CHAT = re.compile(r"(prompt|question|query|instruction|input|follow_?up)(_?\d|_question)?")
_CHOICE = re.compile(r"(option|choice|op)?_?[a-e]|(option|choice)_?\d")
_TARGETS = (
    *LABEL_FIELDS,
    "labels",
    "label_text",
    "target",
    "class",
    "sentiment",
    "intent",
    "summary",
    "highlights",
)
_ANSWERS = frozenset((*ANSWER_FIELDS, *(name for names in PAIR_FIELDS for name in names)))
_MOST_FIELDS, _MOST_VALUES, _MOST_MARKS = 1000, 10_000, 20


class Doubts:
    """Refuses each, unless its topic is `accepted`."""

    def __init__(self, accepted: Collection[str] = ()) -> None:
        self._accepted = accepted
        self.found: dict[str, str] = {}

    def add(self, topic: str, message: str) -> None:
        if topic not in self._accepted:
            raise Refusal(message)
        self.found.setdefault(topic, message)


@dataclass
class _Unread:
    """One field, over the rows so far."""

    name: str
    of_turn: bool
    prose: int = 0  # the characters of its sentences that the examples lack
    has_turns: bool = False
    seen: set[int] = field(default_factory=set)  # the hashes of its texts
    worded: set[int] = field(default_factory=set)  # of the values that are words, and no id or number


@dataclass
class _Score:
    outer: str  # the field that it is, or lies in
    of_turn: bool
    marks: dict[str, Any] = field(default_factory=dict)
    in_answers: bool = True  # whether each answer states it, as where the task is to rate something

    def add(self, mark: Any, answer: str) -> None:
        word = str(mark).strip().casefold().removesuffix(".0")
        self.in_answers = self.in_answers and word in re.split(r"[^\w.]+|\.(?!\d)", answer[:200].casefold())
        if len(self.marks) < _MOST_MARKS or word in _BAD_WORDS:
            self.marks.setdefault(word, mark)


class LeftOut:
    """Of one table."""

    def __init__(self, name: str, named: NamedFields, prompt_fields: Collection[str]) -> None:
        self._name, self._named = name, named
        self._rows = self._read_characters = 0
        self._fields: dict[tuple[str, bool], _Unread] = {}
        self._scores: dict[str, _Score] = {}
        self._last_system = ""
        self._prompts: set[int] = set()
        self._examples: set[int] = set()
        self._prompt_fields = prompt_fields
        self._all_plain = True  # whether no example is a chat
        self.unprompted = 0  # rows whose answers follow no prompt

    def add(
        self,
        contents: Sequence[Conversation | str],
        of_row: Sequence[tuple[str, Any]],
        of_turns: Sequence[tuple[str, Any]],
    ) -> None:
        """A row's examples, and its fields and those of its turns that nothing read."""
        self._rows += 1
        if not contents:
            return
        self._all_plain = self._all_plain and isinstance(contents[0], str)
        texts = list(dict.fromkeys(text for content in contents for text in _texts(content)))
        system = "" if isinstance(contents[0], str) else contents[0].system or ""
        self._read_characters += sum(map(len, texts)) + (0 if system == self._last_system else len(system))
        self._last_system = system
        if not texts or not (of_row or of_turns):
            return
        if len(self._examples) < _MOST_VALUES:
            self._prompts.add(hash((system, *tuple(_texts(contents[0]))[:-1])))
            self._examples.add(hash(tuple(texts)))
        said = Said(texts, system)
        for of_turn, unread in ((False, of_row), (True, of_turns)):
            for name, value in unread:
                if (name, of_turn) in self._fields or len(self._fields) < _MOST_FIELDS:
                    self._weigh(name, parsed(value), said, of_turn=of_turn)

    def _weigh(self, name: str, value: Any, said: Said, *, of_turn: bool) -> None:
        unread = self._fields.get((name, of_turn)) or _Unread(name, of_turn)
        self._fields[name, of_turn] = unread
        if isinstance(value, list) and (is_chat(value) or name in REPLY_FIELDS):
            contents = (
                Record(turn).take(*CONTENT_FIELDS) if isinstance(turn, dict) else turn for turn in value
            )
            unread.has_turns |= any(not said.has(text) for _, text in strings_in(name, list(contents)))
        for key, text in strings_in(name, value):
            # A text that many rows share, such as a licence, counts once.
            if (digest := hash(text)) not in unread.seen:
                unread.prose += said.lacks(key, text)
                if len(unread.seen) < _MOST_VALUES:
                    unread.seen.add(digest)
        worded = (
            isinstance(value, str) and is_words(value) and not (is_incidental(name) or said.repeats(value))
        )
        if worded and len(unread.worded) < _MOST_VALUES:
            unread.worded.add(hash(value))
        for path, mark in _short_values(name, value):
            if path not in self._scores and len(self._scores) < _MOST_FIELDS:
                self._scores[path] = _Score(name, of_turn)
            if score := self._scores.get(path):
                score.add(mark, said.last)

    def judge(self, layout: Layout, doubts: Doubts, *, rated: bool, may_skip: bool) -> None:
        """`rated` says that the rows' good and bad answers are told apart already."""
        if layout.is_export:
            return
        prompt = self._no_prompt(layout, may_skip=may_skip)
        text = self._not_plain(layout) or self._text(layout)
        score = None if rated or layout.kind in ("text", "preferences") else self._score()
        for topic, message in ((PROMPT, prompt), (TEXT, text), (SCORE, score)):
            if message:
                doubts.add(topic, message)

    def _no_prompt(self, layout: Layout, *, may_skip: bool) -> str | None:
        if self.unprompted <= LARGE_SHARE * self._rows:
            return None
        count = f"{self.unprompted:,} of {self._rows:,} rows"
        worded = [unread for unread in self._fields.values() if unread.worded and not unread.of_turn]
        if worded and not self._named.prompt:
            name = max(worded, key=lambda unread: (unread.prose, len(unread.worded))).name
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

    def _not_plain(self, layout: Layout) -> str | None:
        """A text beside a speaker may be a turn, and one beside a label may be there to be classified."""
        if layout.kind != "text":
            return None
        text = layout.fields[0]
        if speaker := next((name for name in ("role", "speaker") if (name, False) in self._fields), None):
            return (
                f"The rows of {self._name} seem to be turns, but their {speaker} does not say which are "
                f"answers. Call the speakers user and assistant, or give data.text_field={text} to learn "
                "each as a plain text."
            )
        if not (label := next((name for name in _TARGETS if (name, False) in self._fields), None)):
            return None
        return (
            f"{self._name} has a {text} and a {label}, and it is not clear what is to be learned. To learn "
            f"the {label}, give finetune.prompt_field={text} finetune.answer_field={label}. To learn to "
            f"write such texts, give data.text_field={text}."
        )

    def _text(self, layout: Layout) -> str | None:
        undecided = [unread for unread in self._fields.values() if not self._was_passed_over(unread)]
        if lost := [unread for unread in undecided if unread.has_turns]:
            return self._refusal(lost, layout, "turns of the conversation")
        prose = sum(unread.prose for unread in undecided)
        if (share := prose / max(1, prose + self._read_characters)) > LARGE_SHARE:
            lost = [unread for unread in undecided if 10 * len(undecided) * unread.prose > prose]
            return self._refusal(lost, layout, f"{share:.0%} of the text")
        if layout.kind == "text":
            return None
        if lost := [
            unread for unread in undecided if unread.worded and _PART_OF_A_CHAT.fullmatch(unread.name)
        ]:
            return self._refusal(lost, layout, "what seems a prompt")
        if self._all_plain and (
            lost := [unread for unread in undecided if unread.prose]
        ):  # pairs of bare texts
            return self._refusal(lost, layout, "what seems a prompt")
        if len(lost := [unread for unread in undecided if _CHOICE.fullmatch(unread.name)]) > 2:
            return self._refusal(lost, layout, "the choices")
        # One prompt with many answers, beside a field that differs as they do: that is the real prompt.
        least = max(3, 2 * len(self._prompts), len(self._examples) / 2)
        lost = [unread for unread in undecided if len(unread.worded) >= least and not unread.of_turn]
        if lost and len(self._examples) > len(self._prompts):
            return self._refusal(lost, layout, "all that tells apart rows with the same prompt")
        return None

    def _was_passed_over(self, unread: _Unread) -> bool:
        """Whoever names the prompt or the answer has chosen it over the row's other fields."""
        named = self._named
        if unread.of_turn:
            return False
        return bool(named.messages or (named.answer if unread.name in _ANSWERS else named.prompt))

    def _refusal(self, lost: list[_Unread], layout: Layout, what: str) -> str:
        names = list(dict.fromkeys(unread.name for unread in lost))
        ways = []
        if any(unread.of_turn for unread in lost):
            ways.append("Move that into the turns' content.")
        elif layout.kind == "text":
            if not any(unread.has_turns for unread in lost):
                ways.append(f"To learn it too, give {setting('data.text_field', *layout.fields, *names)}.")
            if len(names) == 1:
                answer = setting("finetune.answer_field", *names)
                ways.append(f"If it is the answer, give finetune.prompt_field={layout.fields[0]} {answer}.")
        else:
            if not _ANSWERS.intersection(names):
                prompt = setting("finetune.prompt_field", *self._prompt_fields, *names)
                ways.append(f"If it is part of the prompt, give {prompt}.")
            if (
                layout.kind == "pairs"
                and len(names) == 1
                and not (self._named.answer or lost[0].has_turns or _PART_OF_A_CHAT.fullmatch(names[0]))
            ):
                ways.append(f"If it is the answer, give {setting('finetune.answer_field', *names)}.")
        ways.append(f"To leave it out, give {setting('finetune.drop', *names)}.")
        fields = f"field {names[0]}" if len(names) == 1 else f"fields {', '.join(names)}"
        return f"In {self._name}, nothing reads the {fields}, with {what}. {' '.join(ways)}"

    def _score(self) -> str | None:
        found = {path: score for path, score in self._scores.items() if _rates_answers(path, score)}
        if not found:
            return None
        path, score = next(iter(found.items()))
        ways = "Remove the rows that should not be learned."
        if not score.of_turn and all(rating(mark, named=True) is not None for mark in score.marks.values()):
            ways = (
                f"To learn from the good and the bad ones, give {setting('finetune.label_field', path)}, and "
                "add finetune.task=sft to learn only the good."
            )
        drop = setting("finetune.drop", *dict.fromkeys(score.outer for score in found.values()))
        return (
            f"In {self._name}, the field {path} ({', '.join(list(score.marks)[:4])}) seems to rate the "
            f"answers, so bad ones would be learned as good. {ways} To learn every answer alike, give {drop}."
        )


def _texts(content: Conversation | str) -> Iterable[str]:
    if isinstance(content, str):
        return [content]
    turns = (turn for turn in content.turns if turn.role != "system")
    return (text for turn in turns for text in (turn.reasoning, turn.text) if text)


def _short_values(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Those in a field that could rate an answer, each with its path."""
    if isinstance(value, dict):
        for key, inner in value.items() if name.count(".") < 2 else ():
            yield from _short_values(f"{name}.{fold(str(key))}", inner)
    elif isinstance(value, list) and _SCORE.search(name):
        yield from ((name, mark) for mark in value[:_MOST_MARKS] if isinstance(mark, int | float))
    elif isinstance(value, int | float | str) and len(str(value)) < 25 and not is_blank(value):
        yield name, value


def _rates_answers(path: str, score: _Score) -> bool:
    if score.in_answers:
        return False
    if _BAD_WORDS.intersection(score.marks):
        return True
    is_label = (score.of_turn or "." in path) and path.rpartition(".")[2] in LABEL_FIELDS
    if not (is_label or _SCORE.search(path)) or _NO_SCORE.search(path):
        return False
    marks = [
        mark
        for word, mark in score.marks.items()
        if as_number(mark) is not None or rating(mark, named=True) is not None or _GRADES.fullmatch(word)
    ]
    all_bad = len(marks) == 1 and rating(marks[0], named=True) is False
    return len(marks) > 1 or (all_bad and bool(_ZERO_IS_BAD.search(path)))
