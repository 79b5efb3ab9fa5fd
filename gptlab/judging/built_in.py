"""The built-in rewards. Each gives 1 or 0 for an answer, or None if the row has nothing to judge it by."""

import re
import unicodedata
from collections.abc import Callable
from fractions import Fraction

from gptlab.judging.matching import final, has_json, matches, structure

# A hyphen after a letter or a digit is no sign, as in 3-4 and B-52. A comma counts only between thousands.
_NUMBER = re.compile(
    r"((?<![\w)])-)?[$€£]?(\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d))(\.\d+)?(?:/(\d+))?", re.ASCII
)
_MOST_DIGITS = 1000  # Python refuses to read a few thousand


def last_number(text: str) -> Fraction | None:
    """The number that a text ends on, since any working comes before the result."""
    found = _NUMBER.findall(unicodedata.normalize("NFKC", final(text)).replace("−", "-"))
    if not found or sum(map(len, found[-1])) > _MOST_DIGITS:
        return None
    sign, whole, decimals, denominator = found[-1]
    value = Fraction(f"{sign}{whole.replace(',', '') or 0}{decimals}")
    return value / int(denominator) if denominator.strip("0") else value


def match(answer: str, expected: str | None) -> float | None:
    return None if expected is None else float(matches(answer, expected))


def number(answer: str, expected: str | None) -> float | None:
    wanted = None if expected is None else last_number(expected)
    return None if wanted is None else float(last_number(answer) == wanted)


def json(answer: str, expected: str | None) -> float | None:
    """In a row with no answer, any one JSON object or list with nothing round it is right."""
    if expected is not None:
        return float(matches(answer, expected)) if has_json(expected) else None
    values, surroundings = structure(final(answer))
    return float(len(values) == 1 and not surroundings.strip())


REWARDS: dict[str, Callable[[str, str | None], float | None]] = {
    "match": match,
    "number": number,
    "json": json,
}
NEEDS = {"match": "an answer", "number": "an answer with a number", "json": "an answer that is JSON"}
