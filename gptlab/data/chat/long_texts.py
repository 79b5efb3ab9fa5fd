"""Tokenize a very long text in overlapping windows, since a tokenizer takes over 100 bytes a character.

No place is safe to cut for every tokenizer: some add a space at the start, and some group digits in threes.
So the next window starts where it proves to give the same tokens as this one, over a stretch that is a margin
away from the edges of both.
"""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import tokenizers

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

WINDOW_CHARACTERS, MARGIN_CHARACTERS = 2**17, 2**11


class _Tokens(NamedTuple):
    offsets: np.ndarray  # where in the whole text each token starts
    ids: np.ndarray

    def between(self, start: int, end: int) -> "_Tokens":
        inside = (start <= self.offsets) & (self.offsets < end)
        return _Tokens(self.offsets[inside], self.ids[inside])

    def equals(self, other: "_Tokens") -> bool:
        return np.array_equal(self.offsets, other.offsets) and np.array_equal(self.ids, other.ids)


def needs_windows(tokenizer: "PreTrainedTokenizerBase", text: str) -> bool:
    """Only a fast tokenizer says where its tokens start, which the windows are joined by."""
    return len(text) > WINDOW_CHARACTERS and tokenizer.is_fast


def encode_in_windows(tokenizer: "PreTrainedTokenizerBase", text: str) -> np.ndarray:
    """The ids that the tokenizer would give the whole text."""
    margin = MARGIN_CHARACTERS
    # A Unigram model weighs each word as a whole, so only BPE can be cut inside one.
    is_bpe = isinstance(tokenizer.backend_tokenizer.model, tokenizers.models.BPE)

    def encode(start: int, end: int) -> _Tokens:
        found = tokenizer(
            text[start:end], add_special_tokens=False, verbose=False, return_offsets_mapping=True
        )
        offsets = [start + offset for offset, _ in found["offset_mapping"]]
        return _Tokens(np.array(offsets, "<u4"), np.array(found["input_ids"], "<u4"))

    def next_start(window: _Tokens, cut: int, end: int) -> int | None:
        """A start for the next window that gives the same tokens as this one from `cut` on."""
        stretch = window.between(cut, cut + margin)
        if not len(stretch.ids) or not (is_bpe or len(text[cut : cut + margin].split()) > 1):
            return None
        # In a run such as "-----", only one start in every token's length is in step.
        for start in range(cut - margin, cut - margin + margin // 8):
            if encode(start, end).between(cut, cut + margin).equals(stretch):
                return start
        return None

    parts = []
    start, done, size = 0, 0, WINDOW_CHARACTERS  # the text before `done` has its ids in `parts`
    while (end := start + size) < len(text):
        window, cut = encode(start, end), end - 2 * margin
        if (following := next_start(window, cut, end)) is None:
            size *= 2
        else:
            parts.append(window.between(done, cut).ids)
            start, done, size = following, cut, WINDOW_CHARACTERS
    return np.concatenate([*parts, encode(start, end).between(done, end).ids])
