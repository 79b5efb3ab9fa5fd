"""Notice an unread field that rates a table's answers, so that bad ones are not learned as good."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from gptlab.data.chat.ratings import LABEL_FIELDS, rating
from gptlab.data.chat.records import as_number
from gptlab.data.readers.fields import fold, is_blank, setting

# The names of fields that may rate an answer.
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
_MOST_FIELDS, _MOST_VALUES, _LONGEST_VALUE = 1000, 20, 24


@dataclass
class _Candidate:
    """A field of short values, over the rows so far."""

    path: str  # as in "meta.rating"
    outer_field: str  # the first part of that path
    in_turn: bool  # whether it is a field of the turns, and not of the rows
    values: dict[str, Any] = field(default_factory=dict)  # the first few, by their text in lower case
    stated_by_answers: bool = True  # whether each answer holds its value, as where the task is to rate

    def add(self, value: Any, answer: str) -> None:
        word = str(value).strip().casefold().removesuffix(".0")
        if self.stated_by_answers:
            self.stated_by_answers = word in re.split(r"[^\w.]+|\.(?!\d)", answer[:200].casefold())
        if len(self.values) < _MOST_VALUES or word in _BAD_WORDS:
            self.values.setdefault(word, value)

    def rates_answers(self) -> bool:
        if self.stated_by_answers:
            return False
        if _BAD_WORDS.intersection(self.values):
            return True
        # A row's own `label` is judged by `ratings.Labels`.
        is_inner_label = (self.in_turn or "." in self.path) and self.path.rpartition(".")[2] in LABEL_FIELDS
        if not (is_inner_label or _SCORE.search(self.path)) or _NO_SCORE.search(self.path):
            return False
        grades = [
            value
            for word, value in self.values.items()
            if as_number(value) is not None
            or rating(value, named=True) is not None
            or _GRADES.fullmatch(word)
        ]
        all_bad = len(grades) == 1 and rating(grades[0], named=True) is False
        return len(grades) > 1 or (all_bad and bool(_ZERO_IS_BAD.search(self.path)))


class Scores:
    """Watches the unread fields of one table."""

    def __init__(self) -> None:
        self._candidates: dict[str, _Candidate] = {}

    def add(self, name: str, value: Any, answer: str, *, in_turn: bool) -> None:
        for path, short_value in _short_values(name, value):
            if path not in self._candidates and len(self._candidates) < _MOST_FIELDS:
                self._candidates[path] = _Candidate(path, name, in_turn)
            if candidate := self._candidates.get(path):
                candidate.add(short_value, answer)

    def doubt(self, table_name: str) -> str | None:
        """The refusal, with the ways to go on, if a field seems to rate the answers."""
        scores = [candidate for candidate in self._candidates.values() if candidate.rates_answers()]
        if not scores:
            return None
        first = scores[0]
        advice = "Remove the rows that should not be learned."
        if not first.in_turn and all(
            rating(value, named=True) is not None for value in first.values.values()
        ):
            advice = (
                "To learn from the good and the bad ones, give "
                f"{setting('finetune.label_field', first.path)}, "
                "and add finetune.task=sft to learn only the good."
            )
        drop = setting("finetune.drop", *dict.fromkeys(score.outer_field for score in scores))
        return (
            f"In {table_name}, the field {first.path} ({', '.join(list(first.values)[:4])}) seems to rate "
            f"the answers, so bad ones would be learned as good. {advice} To learn every answer alike, give "
            f"{drop}."
        )


def _short_values(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The values in a field that could rate an answer, each with its path."""
    if isinstance(value, dict):
        if path.count(".") < 2:
            for key, inner in value.items():
                yield from _short_values(f"{path}.{fold(str(key))}", inner)
    elif isinstance(value, list) and _SCORE.search(path):
        yield from ((path, number) for number in value[:_MOST_VALUES] if isinstance(number, int | float))
    elif isinstance(value, int | float | str) and len(str(value)) <= _LONGEST_VALUE and not is_blank(value):
        yield path, value
