"""When an answer counts as the expected one, and what a list of answers adds up to."""

import json
import re
import statistics
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from gptlab.data.readers import FENCE

LONG_WORDS = 25  # an answer this long can be right in other words
_LABEL_WORDS, _PHRASE_WORDS = 3, 8
_THOUGHT = re.compile(r"(?s)\A.*(</think>|\[/THINK\]|<channel\|>|<\|channel\|>final<\|message\|>)")
_EDGES = ".,;:!?\"'`*“”‘’«»…。，！？、「」『』"
# The scripts that put no spaces between words: Thai, Lao, Burmese, Khmer, kana and Chinese characters.
_UNSPACED = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005-\u3007\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff"
    "\U00020000-\U0003ffff]"
)
_DECODER = json.JSONDecoder(strict=False)


def words(text: str) -> list[str]:
    """What is compared. In a script with no spaces, each character counts as a word."""
    return _spaced_words(_UNSPACED.sub(r" \g<0> ", unicodedata.normalize("NFKC", text)))


def _spaced_words(text: str) -> list[str]:
    """Without letter case, or the punctuation round each. Signs, units and what is inside a word stay."""
    found = unicodedata.normalize("NFKC", text).casefold().replace("’", "'").split()
    stripped = (word.rstrip(_EDGES).lstrip(_EDGES.replace(".", "")) for word in found)
    return list(filter(None, stripped)) or found


def _length(text: str) -> float:
    """In words, of which those with no spaces between them have about two characters."""
    return len(words(text)) - len(_UNSPACED.findall(text)) / 2


def structure(text: str) -> tuple[list[Any], str]:
    """The JSON objects and lists in a text, and what stands round them, such as a tool call's tags."""
    values, rest, at = [], [], 0
    for found in re.finditer(r"[{\[]", text := FENCE.sub(" ", text)):
        if found.start() >= at:
            try:
                value, end = _DECODER.raw_decode(text, found.start())
            except (ValueError, RecursionError):
                continue
            if isinstance(value, dict) or not (text[: found.start()] + text[end:]).strip():
                values.append(value)
                rest.append(text[at : found.start()])
                at = end
    return values, " ".join([*rest, text[at:]])


def final(text: str) -> str:
    """What follows any reasoning, which may take other ways to the same answer."""
    return _THOUGHT.sub("", text).strip()


def matches(answer: str, expected: str) -> bool:
    answer, expected = final(answer), final(expected)
    values, rest = structure(expected)
    if not values:
        return words(answer) == words(expected)
    given_values, given_rest = structure(answer)
    return given_values == values and "".join(words(given_rest)) == "".join(words(rest))


def overlap(answer: str, expected: str) -> float:
    """The F1 score of their words, from 0 to 1."""
    ours, theirs = (Counter(words(final(text))) for text in (answer, expected))
    return 2 * (ours & theirs).total() / max(1, ours.total() + theirs.total())


def kind_of(expected: Sequence[str]) -> str:
    """`json`, `labels`, `long` or `short`: what the expected answers are, and so how they are best judged."""
    texts = [final(text) for text in expected]
    if 2 * sum(bool(structure(text)[0]) for text in texts) > len(texts):
        return "json"
    repeats, lengths = len(texts) / len({tuple(words(text)) for text in texts}), list(map(_length, texts))
    if (repeats >= 2 and max(lengths) <= _LABEL_WORDS) or (repeats >= 5 and max(lengths) <= _PHRASE_WORDS):
        return "labels"
    return "long" if statistics.median(lengths) > LONG_WORDS else "short"


def has_exact_answers(kind: str) -> bool:
    """Whether answers of that kind are right or wrong, so that variety can only do them harm."""
    return kind in ("labels", "json")


def tally(rows: Sequence[Mapping[str, Any]], kind: str) -> dict[str, Any]:
    """Of rows with an `expected` answer, an `answer` and a `base_answer`. Shares run from 0 to 1."""
    figures: dict[str, Any] = {}
    for prefix in ("", "base_"):
        pairs = [(row[f"{prefix}answer"], row["expected"]) for row in rows]
        figures[f"{prefix}match"] = statistics.fmean(matches(*pair) for pair in pairs)
        figures[f"{prefix}overlap"] = statistics.fmean(overlap(*pair) for pair in pairs)
        if kind == "json":
            parsed = [
                bool(structure(final(given))[0]) for given, wanted in pairs if structure(final(wanted))[0]
            ]
            figures[f"{prefix}parses"] = statistics.fmean(parsed or [0])
    if kind == "labels":
        wrong = (row for row in rows if not matches(row["answer"], row["expected"]))
        pairs_seen = Counter(
            (
                " ".join(_spaced_words(final(row["expected"]))),
                " ".join(_spaced_words(final(row["answer"])))[:40],
            )
            for row in wrong
        )
        figures["confusions"] = [
            {"expected": wanted, "answer": given, "count": count}
            for (wanted, given), count in pairs_seen.most_common(3)
        ]
    return figures
