"""How much of a field is text that a model could learn from, as against ids, dates and copies."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from typing import Any

from gptlab.data.readers import composed

LARGE_SHARE = 1 / 3  # a reading that leaves out more of the rows' text than this is refused

_INCIDENTAL = re.compile(
    r"(.*[\W_])?(id|uuid|url|link|path|file|date|time|timestamp|at|author|user|by|annotator|model|licen[cs]e)s?"
    r"|created|updated"
)
_DESCRIPTIVE = re.compile(r"(.*[\W_])?(title|name|source|topic|subject|category|section|tag|keyword)s?")
_WORD = re.compile(r"[^\W\d_]+")
_UNSPACED = re.compile("[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]")  # Thai, Lao, Japanese and Chinese
_FEWEST_WORDS, _FEWEST_CHARACTERS, _LONGEST_DESCRIPTION = 4, 25, 200
_LONGEST_TEMPLATE = 400  # the characters that a template may add round a row's texts


@lru_cache(2**12)
def is_incidental(name: str) -> bool:
    """Whether a folded name says where a row comes from, and not what it says."""
    return bool(_INCIDENTAL.fullmatch(name))


def is_words(text: str) -> bool:
    """Whether the text is words, and not a number, a date, an id or an address."""
    start = text[:200].strip()
    if " " in start:
        return 2 * sum(map(str.isalpha, start)) > len(start) - start.count(" ")
    return bool(_UNSPACED.search(start)) or (start.rstrip(".?!").isalpha() and len(start) < 20)


def is_prose(name: str, text: str) -> bool:
    """Whether the text is a sentence or more. A title or a source is not, unless it is a paragraph long."""
    if len(text) < _LONGEST_DESCRIPTION and (is_incidental(name) or _DESCRIPTIVE.fullmatch(name)):
        return False
    start = text[:400]
    if not start.isascii() and len(_UNSPACED.findall(start)) >= 3 * _FEWEST_WORDS:
        return True
    if len(text) < _FEWEST_CHARACTERS:
        return False
    return sum(1 for word in start.split() if _WORD.search(word)) >= _FEWEST_WORDS


def strings_in(name: str, value: Any) -> Iterator[tuple[str, str]]:
    """Each string at any depth, with the key that it stands under."""
    if isinstance(value, str):
        yield name, value
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield from strings_in(str(key).casefold(), inner)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from strings_in(name, item)


class ReadTexts:
    """The texts that were read from one row."""

    def __init__(self, texts: Sequence[str], system: str = "") -> None:
        self._texts, self._system, self.last = texts, system, texts[-1]

    @cached_property
    def _whole(self) -> str:
        return "\n".join(self._texts)

    def has(self, text: str) -> bool:
        bare = composed(text).strip()
        return bare in self._whole or bare in self._system

    def repeats(self, text: str) -> bool:
        """Whether the text is a part of these, or writes them all out, as in some template."""
        if self.has(text):
            return True
        longest = 1.5 * len(self._whole) + len(self._system) + _LONGEST_TEMPLATE
        if len(self._texts) < 2 or not 0.9 * len(self._whole) <= len(text) <= longest:
            return False
        lines = [line.strip() for line in self._whole.split("\n", 200)[:200]]
        text = composed(text)
        return sum(len(line) for line in lines if line in text) >= 0.9 * sum(map(len, lines))

    def new_characters(self, name: str, text: str) -> int:
        """How many characters of prose the text would add."""
        return len(text) if is_prose(name, text) and not self.repeats(text) else 0
