"""Whether a sentence holds a short answer, by the words that carry their meaning."""

import re
import unicodedata
from functools import lru_cache

# Other languages have no such list here, so their small words count as content.
_SMALL_WORDS = """
    a about after all also am an and any are as at be been before being but by can could did do does
    each every for from get gets had has have he her his how i if in into is it its least long many may me
    most much must my need no not of often on or our s shall she should so some than that the their them then
    there these they this those to up us was we were what when where which who whom whose why will with
    within would yes you your
"""
SMALL_WORDS = frozenset(_SMALL_WORDS.split())
_NUMBER_WORDS = "zero one two three four five six seven eight nine ten eleven twelve"
_NUMBERS = {word: str(number) for number, word in enumerate(_NUMBER_WORDS.split())}
# A number with its separators, a character of a script with no spaces, or a word.
_WORD = re.compile(r"\d+(?:[.,:]\d+)*|[\u3040-\u30ff\u3400-\u9fff]|[^\W\d\u3040-\u30ff\u3400-\u9fff]+")
_ORDINAL = re.compile(r"(?<=\d)(st|nd|rd|th)\b")
_STEM_LETTERS = 6


@lru_cache(4096)
def keywords(text: str) -> frozenset[str]:
    """Its numbers, and the stems of its other words: "Five laptops" gives 5 and "laptop"."""
    words = _WORD.findall(_ORDINAL.sub("", unicodedata.normalize("NFKC", text).casefold()))
    return frozenset(_stem(word) for word in words if word not in SMALL_WORDS)


def _stem(word: str) -> str:
    if word[0].isdigit():
        return word.replace(",", "").lstrip("0") or "0"
    return _NUMBERS.get(word) or re.sub(r"(?<=...)(ing|ed|es|e|s)$", "", word)[:_STEM_LETTERS]


def telling_words(short_answer: str, question: str) -> frozenset[str]:
    """The keywords of an answer that the question does not give away."""
    return keywords(short_answer) - keywords(question)


def holds(text: str, short_answer: str, question: str) -> bool:
    """Whether the text has every number of the answer, and two thirds of its telling words."""
    wanted = telling_words(short_answer, question) or keywords(short_answer)
    if not wanted:  # as in "yes"
        return set(_WORD.findall(short_answer.casefold())) <= set(_WORD.findall(text.casefold()))
    lacking = wanted - keywords(text)
    return 3 * len(lacking) <= len(wanted) and not any(word[0].isdigit() for word in lacking)
