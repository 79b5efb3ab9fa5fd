"""One form for all text, and pieces of it that can be tokenized apart."""

import re
import unicodedata
from collections.abc import Iterable, Iterator

from gptlab.errors import UserError

PIECE_CHARACTERS = 2**13

# Tokenizers start a new word at these places anyway, so a cut there changes no token.
_LAST_WORD_START = re.compile(r".*\S(?= \S)", re.DOTALL)
_LAST_LINE_END = re.compile(r".*\w(?=\n)", re.DOTALL)
_MOST_MARKS = 64  # on one letter; Unicode's own stream-safe limit is 30


def normalise(prompt: str) -> str:
    """A typed text in the form that files are read in."""
    if any("\ud800" <= character <= "\udfff" for character in prompt):
        raise UserError("The prompt holds bytes that are not text. Set the terminal's encoding to UTF-8.")
    return _compose(prompt)


def pieces(chunks: Iterable[str]) -> Iterator[str]:
    """The text with `\\n` for every line end and accents composed (NFC).

    Where it is cut depends on that text alone, not on how it was saved or on the chunks it came in.
    """
    held = ""
    for chunk in _composed(chunks):
        held, start = held + chunk, 0
        while len(held) - start > PIECE_CHARACTERS:
            end = start + PIECE_CHARACTERS
            found = _LAST_WORD_START.match(held, start, end) or _LAST_LINE_END.match(held, start, end)
            end = found.end() if found else end
            yield held[start:end]
            start = end
        held = held[start:]
    if held:
        yield held


def _compose(text: str) -> str:
    return unicodedata.normalize("NFC", re.sub(r"\r\n?", "\n", text) if "\r" in text else text)


def _composed(chunks: Iterable[str]) -> Iterator[str]:
    held = ""
    for chunk in chunks:
        if held:
            # Keep a letter with its accents, a Hangul syllable with its parts, and \r with its \n.
            near_end = range(len(held) - 1, max(-1, len(held) - 1 - _MOST_MARKS), -1)
            cut = next((index for index in near_end if not _joins(held[index])), near_end[-1])
            yield _compose(held[:cut])
            held = held[cut:]
        held += chunk
    yield _compose(held)


def _joins(character: str) -> bool:
    return character == "\n" or unicodedata.category(character)[0] == "M" or "\u1160" <= character <= "\u11ff"
