"""The form of a run's answers, as training had it: which fields they have, and which labels."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from gptlab.files import Serializer
from gptlab.judging.matching import MOST_FIELDS, fields_in, final, has_json, shown_value, words

ANSWER = "answer"  # the one column of answers that are not split into fields
MOST_LABELS = 1000
# The share of values that were seen only once estimates how often the next one will be new (Good-Turing).
# Above this share, a new value is no sign of a mistake.
_MOST_SEEN_ONCE = 0.1


class Reading(NamedTuple):
    cells: list[Any]  # one for each of `AnswerForm.columns`
    problems: dict[str, str]  # by kind, what is wrong with the answer


@dataclass(frozen=True)
class AnswerForm:
    """With its defaults, it takes any text as an answer."""

    is_json: bool = False  # whether every answer holds JSON
    fields: Sequence[str] = ()  # the keys, if every answer is one JSON object
    optional_fields: Sequence[str] = ()  # those that some answers leave out
    labels: Mapping[str, Sequence[Any]] = field(default_factory=dict)  # of each column that has a fixed set

    @classmethod
    def of(cls, answers: Iterable[str], kind: str) -> Self:
        """The form of all the training answers, which are of the `kind` that `matching.kind_of` names."""
        if kind == "labels":
            return cls._of_labels(answers)
        return cls._of_json(answers) if kind == "json" else cls()

    @classmethod
    def _of_labels(cls, answers: Iterable[str]) -> Self:
        labels: dict[str, None] = {}
        for answer in answers:
            labels[final(answer)] = None
            if len(labels) > MOST_LABELS:
                return cls()
        return cls(labels={ANSWER: list(labels)})

    @classmethod
    def _of_json(cls, answers: Iterable[str]) -> Self:
        count, are_rows = 0, True
        occurrences = Counter[str]()  # of each field
        values: dict[str, Counter[Any]] = {}  # of each field, until it proves to have no labels
        open_fields = set[str]()
        for answer in answers:
            fields = fields_in(answer)
            if fields is None and not has_json(answer):
                return cls()
            are_rows = are_rows and fields is not None and len(occurrences) <= MOST_FIELDS
            if not are_rows or fields is None:
                continue
            count += 1
            occurrences.update(fields.keys())
            for name, value in fields.items():
                if isinstance(value, list | dict) or len(values.setdefault(name, Counter())) > MOST_LABELS:
                    open_fields.add(name)
                else:
                    values[name][value] += 1
        if not are_rows or len(occurrences) > MOST_FIELDS:
            return cls(is_json=True)
        optional = [name for name, seen in occurrences.items() if seen < count]
        labels = {
            name: list(counts)
            for name, counts in values.items()
            if name not in open_fields and _are_labels(counts)
        }
        return cls(True, list(occurrences), optional, labels)

    @property
    def columns(self) -> list[str]:
        return list(self.fields) or [ANSWER]

    def read(self, answer: str) -> Reading:
        """An answer as the cells of a row. Text that has no cell to go to is quoted in its problem."""
        if self.fields:
            return self._read_fields(answer)
        problems = {}
        if self.is_json and not has_json(answer):
            problems["not_parsed"] = "not JSON"
        if ANSWER not in self.labels:
            return Reading([answer.strip()], problems)
        label = final(answer)
        if label not in self.labels[ANSWER] and words(label) not in map(words, self.labels[ANSWER]):
            problems["unknown_label"] = "a label that training never had"
        return Reading([label], problems)

    def _read_fields(self, answer: str) -> Reading:
        values = fields_in(answer)
        if values is None:
            return Reading([None for _ in self.fields], {"not_parsed": f"not JSON: {answer.strip()}"})
        problems = {}
        missing = [name for name in self.fields if name not in values and name not in self.optional_fields]
        if missing or values.keys() - set(self.fields):
            problems["other_fields"] = f"other fields than in training: {final(answer)}"
        unknown = [
            f"{name}={shown_value(values[name])}"
            for name, labels in self.labels.items()
            if name in values and values[name] not in labels
        ]
        if unknown:
            problems["unknown_label"] = f"a label that training never had: {', '.join(unknown)}"
        return Reading([values.get(name) for name in self.fields], problems)


def _are_labels(counts: Counter[Any]) -> bool:
    filled = [count for value, count in counts.items() if value is not None]
    return filled.count(1) <= _MOST_SEEN_ONCE * sum(filled)


ANSWER_FORM = Serializer(AnswerForm, "is_json fields optional_fields labels")
