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
_MOST_LABELS, _LABEL_WORDS = 30, 3
_THOUGHT = re.compile(r"(?s)\A.*(</think>|\[/THINK\]|<channel\|>|<\|channel\|>final<\|message\|>)")
_EDGES = ".,;:!?\"'`*“”‘’«»…。，！？"
_DECODER = json.JSONDecoder(strict=False)


def words(text: str) -> list[str]:
    """Without letter case, or the punctuation round each. Signs, units and what is inside a word stay."""
    found = unicodedata.normalize("NFKC", text).casefold().replace("’", "'").split()
    stripped = (own.rstrip(_EDGES).lstrip(_EDGES.replace(".", "")) for own in found)
    return list(filter(None, stripped)) or found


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
    own_values, own_rest = structure(answer)
    return own_values == values and "".join(words(own_rest)) == "".join(words(rest))


def overlap(answer: str, expected: str) -> float:
    """The F1 score of their words, from 0 to 1."""
    ours, theirs = (Counter(words(final(text))) for text in (answer, expected))
    return 2 * (ours & theirs).total() / max(1, ours.total() + theirs.total())


def kind_of(expected: Sequence[str]) -> str:
    """`json`, `labels`, `long` or `short`: what the expected answers are, and so how they are best judged."""
    texts = [final(own) for own in expected]
    if 2 * sum(bool(structure(own)[0]) for own in texts) > len(texts):
        return "json"
    found = [tuple(words(own)) for own in texts]
    if len(set(found)) <= min(_MOST_LABELS, len(found) / 2) and max(map(len, found)) <= _LABEL_WORDS:
        return "labels"
    return "long" if statistics.median(map(len, found)) > LONG_WORDS else "short"


def tally(rows: Sequence[Mapping[str, Any]], kind: str) -> dict[str, Any]:
    """Of rows with an `expected` answer, an `answer` and a `base_answer`. Shares run from 0 to 1."""
    figures: dict[str, Any] = {}
    for prefix in ("", "base_"):
        pairs = [(row[f"{prefix}answer"], row["expected"]) for row in rows]
        figures[f"{prefix}match"] = statistics.fmean(matches(*pair) for pair in pairs)
        figures[f"{prefix}overlap"] = statistics.fmean(overlap(*pair) for pair in pairs)
        if kind == "json":
            parsed = [bool(structure(final(own))[0]) for own, wanted in pairs if structure(final(wanted))[0]]
            figures[f"{prefix}parses"] = statistics.fmean(parsed or [0])
    if kind == "labels":
        wrong = (row for row in rows if not matches(row["answer"], row["expected"]))
        pairs_seen = Counter(
            (" ".join(words(final(row["expected"]))), " ".join(words(final(row["answer"])))[:40])
            for row in wrong
        )
        figures["confusions"] = [
            {"expected": wanted, "answer": given, "count": count}
            for (wanted, given), count in pairs_seen.most_common(3)
        ]
    return figures
