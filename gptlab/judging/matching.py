"""When an answer counts as the expected one, and what a list of answers adds up to."""

import json
import math
import re
import statistics
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from gptlab.data.readers import FENCE
from gptlab.judging.keywords import holds

VERDICT_VERSION = 2  # version 1 had no counts, intervals, fields or test split
SIDES = ("trained", "held_out", "test")
LONG_WORDS = 25  # an answer this long can be right in other words
MOST_FIELDS = 64  # objects with more keys than this hold data in their keys, and are no table's rows
_CONFUSIONS, _CONFUSION_CHARACTERS = 3, 40
_Z_95 = 1.959964  # 95% of a normal distribution lies within this many standard deviations
_MISSING = object()
_LABEL_WORDS, _PHRASE_WORDS = 3, 8
_THOUGHT = re.compile(r"(?s)\A.*(</think>|\[/THINK\]|<channel\|>|<\|channel\|>final<\|message\|>)")
_EDGES = ".,;:!?\"'`*“”‘’«»…。，！？、「」『』"
# The scripts that put no spaces between words: Thai, Lao, Burmese, Khmer, kana and Chinese characters.
_UNSPACED = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005-\u3007\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff"
    "\U00020000-\U0003ffff]"
)
_WHOLE_NUMBER = re.compile(r"\A(-?\d+)\.0\Z")
_DECODER = json.JSONDecoder(strict=False)


def words(text: str) -> list[str]:
    """The words by which two texts are compared. In a script with no spaces, each character is one."""
    return _spaced_words(_UNSPACED.sub(r" \g<0> ", unicodedata.normalize("NFKC", text)))


def _spaced_words(text: str) -> list[str]:
    """The words in lower case, without the punctuation round them. Signs and units stay."""
    found = unicodedata.normalize("NFKC", text).casefold().replace("’", "'").split()
    stripped = (word.rstrip(_EDGES).lstrip(_EDGES.replace(".", "")) for word in found)
    return list(filter(None, stripped)) or found


def _length(text: str) -> float:
    """The length in words. In a script with no spaces, a word has about two characters."""
    return len(words(text)) - len(_UNSPACED.findall(text)) / 2


def structure(text: str) -> tuple[list[Any], str]:
    """The JSON objects and lists in a text, and what stands round them, such as a tool call's tags."""
    text = FENCE.sub(" ", text)
    values, surroundings, position = [], [], 0
    for bracket in re.finditer(r"[{\[]", text):
        start = bracket.start()
        if start < position:
            continue
        try:
            value, end = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError):
            continue
        # A list counts only if it is the whole text, since "[1]" in prose is a footnote.
        if isinstance(value, dict) or not (text[:start] + text[end:]).strip():
            values.append(value)
            surroundings.append(text[position:start])
            position = end
    return values, " ".join([*surroundings, text[position:]])


def fields_in(answer: str) -> dict[str, Any] | None:
    """The answer's JSON object, if it has exactly one."""
    values, _ = structure(final(answer))
    return values[0] if len(values) == 1 and isinstance(values[0], dict) else None


def final(text: str) -> str:
    """The answer without its reasoning, which may take another way to the same result."""
    return _THOUGHT.sub("", text).strip()


def same_value(first: Any, second: Any) -> bool:
    """Whether two JSON values are equal. "2.0" equals "2", since pandas saves 2 as 2.0 beside gaps."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(same_value(first[key], second[key]) for key in first)
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(same_value, first, second))
    if isinstance(first, str) and isinstance(second, str):
        return _WHOLE_NUMBER.sub(r"\1", first) == _WHOLE_NUMBER.sub(r"\1", second)
    return first == second


def matches(answer: str, expected: str) -> bool:
    answer, expected = final(answer), final(expected)
    values, rest = structure(expected)
    if not values:
        return words(answer) == words(expected)
    given_values, given_rest = structure(answer)
    return same_value(given_values, values) and "".join(words(given_rest)) == "".join(words(rest))


def wrong_fields(answer: str, expected: str) -> list[str]:
    """The fields of the expected JSON object that the answer lacks, or gives another value."""
    answered, wanted = fields_in(answer) or {}, fields_in(expected) or {}
    return [name for name, value in wanted.items() if not same_value(answered.get(name, _MISSING), value)]


def overlap(answer: str, expected: str) -> float:
    """The F1 score of their words, from 0 to 1."""
    answered, wanted = Counter(words(final(answer))), Counter(words(final(expected)))
    return 2 * (answered & wanted).total() / max(1, answered.total() + wanted.total())


def kind_of(expected: Sequence[str]) -> str:
    """`json`, `labels`, `long` or `short`: what the expected answers are, and so how they are best judged."""
    texts = [final(text) for text in expected]
    if 2 * sum(map(has_json, texts)) > len(texts):
        return "json"
    repeats = len(texts) / len({tuple(words(text)) for text in texts})
    lengths = [_length(text) for text in texts]
    if (repeats >= 2 and max(lengths) <= _LABEL_WORDS) or (repeats >= 5 and max(lengths) <= _PHRASE_WORDS):
        return "labels"
    return "long" if statistics.median(lengths) > LONG_WORDS else "short"


def has_exact_answers(kind: str) -> bool:
    """Whether answers of that kind are right or wrong, so that variety can only do them harm."""
    return kind in ("labels", "json")


def wilson_interval(right: int, count: int) -> list[float]:
    """The 95% interval of a share (Wilson, 1927). Unlike the normal one, it has a width at 0% and 100%."""
    if not count:
        return [0.0, 1.0]
    centre = (right + _Z_95**2 / 2) / (count + _Z_95**2)
    radius = _Z_95 * math.sqrt(right * (count - right) / count + _Z_95**2 / 4) / (count + _Z_95**2)
    return [0.0 if right == 0 else centre - radius, 1.0 if right == count else centre + radius]


def share_text(right: int, count: int) -> str:
    """As in "29 of 30 (97%; 95% interval 83–99%)"."""
    low, high = wilson_interval(right, count)
    share = right / max(1, count)
    return f"{right:,} of {count:,} ({_percent(share)}%; 95% interval {_percent(low)}–{_percent(high)}%)"


def _percent(share: float) -> int:
    """Only a share of exactly 0 or 1 reads as 0% or 100%."""
    return round(100 * share) if share in (0, 1) else min(99, max(1, round(100 * share)))


def _share(right: int, count: int) -> dict[str, Any]:
    return {"count": count, "right": right, "match": right / count, "interval": wilson_interval(right, count)}


def judged(rows: Sequence[Mapping[str, Any]], kind: str | None = None) -> dict[str, Any]:
    """One side of a verdict: the rows, with their wrong fields named, and the figures of `tally`."""
    kind = kind or kind_of([row["expected"] for row in rows])
    figures = tally(rows, kind)
    answers = [dict(row) for row in rows]
    if kind == "facts":
        answers = [row | {"match": _is_right(row, "answer", kind)} for row in answers]
    if "fields" in figures:
        for row in answers:
            row["wrong_fields"] = wrong_fields(row["answer"], row["expected"])
    cut = sum(row["cut"] for row in rows)
    return {"answers": answers, "kind": kind, "total": len(rows), "cut": cut, **figures}


def tally(rows: Sequence[Mapping[str, Any]], kind: str) -> dict[str, Any]:
    """The figures for rows that have `expected`, `answer` and `base_answer`. Shares run from 0 to 1."""
    wrong_rows = [row for row in rows if not _is_right(row, "answer", kind)]
    figures = _share(len(rows) - len(wrong_rows), len(rows))
    figures["base_match"] = statistics.fmean(_is_right(row, "base_answer", kind) for row in rows)
    for prefix in ("", "base_"):
        pairs = [(row[f"{prefix}answer"], row["expected"]) for row in rows]
        figures[f"{prefix}overlap"] = statistics.fmean(overlap(*pair) for pair in pairs)
        if kind == "json":
            parsed = [has_json(answer) for answer, expected in pairs if has_json(expected)]
            figures[f"{prefix}parses"] = statistics.fmean(parsed or [0])
    if kind == "labels":
        figures["confusions"] = _commonest(
            (_label(row["expected"]), _label(row["answer"])) for row in wrong_rows
        )
    if kind == "json" and (fields := _field_scores(rows)):
        figures["fields"] = fields
    return figures


def _is_right(row: Mapping[str, Any], key: str, kind: str) -> bool:
    if kind == "facts":  # the kind of a run on documents, which answers in sentences
        return holds(final(row[key]), row["expected"], row["prompt"])
    return matches(row[key], row["expected"])


def has_json(answer: str) -> bool:
    values, _ = structure(final(answer))
    return bool(values)


def _label(answer: str) -> str:
    return " ".join(_spaced_words(final(answer)))


def _field_scores(rows: Sequence[Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    """Each field is scored on the rows whose expected answer has it."""
    values_by_field: dict[str, list[tuple[Any, Any, Any]]] = {}
    for row in rows:
        answered, by_base = fields_in(row["answer"]) or {}, fields_in(row["base_answer"]) or {}
        for name, expected in (fields_in(row["expected"]) or {}).items():
            values = expected, answered.get(name, _MISSING), by_base.get(name, _MISSING)
            values_by_field.setdefault(name, []).append(values)
    if len(values_by_field) > MOST_FIELDS:
        return {}
    scores = {}
    for name, triples in values_by_field.items():
        mistakes = [(expected, answer) for expected, answer, _ in triples if not same_value(answer, expected)]
        scores[name] = _share(len(triples) - len(mistakes), len(triples)) | {
            "base_match": statistics.fmean(same_value(by_base, expected) for expected, _, by_base in triples),
            "confusions": _commonest(_shown_apart(*mistake) for mistake in mistakes),
        }
    return scores


def _shown_apart(expected: Any, answer: Any) -> tuple[str, str]:
    """Two different values as texts. They are spelled as JSON if that alone tells them apart: "1" and 1."""
    if shown_value(expected) == shown_value(answer) and answer is not _MISSING:
        return json.dumps(expected, ensure_ascii=False), json.dumps(answer, ensure_ascii=False)
    return shown_value(expected), shown_value(answer)


def shown_value(value: Any) -> str:
    if value is _MISSING:
        return "(missing)"
    if value is None:
        return "(empty)"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _commonest(mistakes: Iterable[tuple[str, str]]) -> list[dict[str, Any]]:
    counts = Counter((expected, answer[:_CONFUSION_CHARACTERS]) for expected, answer in mistakes)
    return [
        {"expected": expected, "answer": answer, "count": count}
        for (expected, answer), count in counts.most_common(_CONFUSIONS)
    ]


def verdict_of(summary: Mapping[str, Any]) -> dict[str, Any]:
    """A summary's verdict in today's format. It is empty if the run has none."""
    verdict = dict(summary.get("verdict") or {})
    if not verdict or "format_version" in verdict:
        return verdict
    for name in SIDES:
        if stored := verdict.get(name):  # version 1 kept every row that it asked, so the rest follows
            side = judged(stored["answers"], stored["kind"])
            del side["base_overlap"]  # version 1 left it out on purpose where the base's answers were cut
            verdict[name] = side | stored | {"answers": side["answers"]}
            verdict.setdefault("kind", stored["kind"])
    return verdict | {"format_version": VERDICT_VERSION}
