"""`prepare dump=FILE`: all that is trained on, decoded from the stored tokens, for a person to check."""

import json
from collections.abc import Iterable, Iterator
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from gptlab.config.schema import DataConfig
from gptlab.data.examples.preferences import Preferences
from gptlab.data.examples.splits import PreparedExamples
from gptlab.data.examples.store import Tokens
from gptlab.data.facts import NOTHING_HELD_OUT, TaskData
from gptlab.data.readers.streams import Listing
from gptlab.data.seal import is_unchanged, write_sealed
from gptlab.data.sources import find_corpus
from gptlab.data.text.tokenizer import END_OF_TEXT, Tokenizer
from gptlab.data.text.tokens import PreparedData
from gptlab.files import user_path
from gptlab.staging import staged

ROW_TOKENS = 2**20  # a longer document takes several rows
# Python's `splitlines` and some editors would break a row at these.
_ESCAPES = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def write_dump(name: str, rows: Iterable[dict[str, Any]], data: DataConfig) -> int:
    """It replaces a dump that no one has edited, and no other file. Returns the number of rows."""

    def is_replaceable(path: Path) -> bool:
        corpus = find_corpus(data)
        origins = (source.origin for source in (*corpus.sources, corpus.validation) if source)
        files = (file for origin in origins if isinstance(origin, Listing) for file in origin.files)
        return not any(map(path.samefile, files)) and (not path.stat().st_size or is_unchanged(path))

    with staged(user_path(name), ours=is_replaceable) as partial:
        return write_sealed(
            partial, (json.dumps(row, ensure_ascii=False).translate(_ESCAPES) for row in rows)
        )


def text_rows(data: PreparedData) -> Iterator[dict[str, Any]]:
    """A row for each document."""
    tokenizer = data.tokenizer()
    end = getattr(tokenizer, "eos_token", END_OF_TEXT)
    for split, tokens in (("train", data.train()), ("val", data.val()))[: _sides(data)]:
        for ids in _documents(tokens, tokenizer):
            ending = end if ids[-1] == tokenizer.eos_id else ""
            yield {"split": split, "text": tokenizer.decode(ids) + ending}


def _sides(data: TaskData) -> int:
    return 1 if data.provenance.validation == NOTHING_HELD_OUT else 2


def _documents(tokens: np.ndarray, tokenizer: Tokenizer) -> Iterator[list[int]]:
    first = 0
    while first < len(tokens):
        block = tokens[first : first + ROW_TOKENS]
        ends = (np.flatnonzero(block == tokenizer.eos_id) + 1).tolist()
        if not ends:  # a character may take several tokens, and the cut must not fall inside one
            last = range(len(block), max(0, len(block) - 8), -1)
            whole = (
                end
                for end in last
                if not tokenizer.decode(block[max(0, end - 8) : end].tolist()).endswith("\ufffd")
            )
            ends = [next(whole, len(block))]
        yield from (block[start:end].tolist() for start, end in pairwise([0, *ends]))
        first += ends[-1]


def example_rows(data: PreparedExamples) -> Iterator[dict[str, Any]]:
    """A row for each sequence or pair, as the length limit leaves it. A bad answer is only `rejected`."""

    def decoded(example: Tokens) -> tuple[str, list[str]]:
        spans = labelled_spans(data.chat.tokenizer, *example)
        return "".join(text for text, _ in spans), [text for text, carries_loss in spans if carries_loss]

    for split, examples in (("train", data.train), ("val", data.val))[: _sides(data)]:
        for number, example in enumerate(examples):
            text, learned = decoded(example)
            row = {"split": split, "text": text, "learned": learned}
            if isinstance(examples, Preferences) and examples.rejected_lengths[number]:
                row["rejected"] = decoded(examples.item(number).answers[1])[1]
            elif examples.index["bad"][number]:
                row |= {"learned": [], "rejected": learned}
            yield row


def labelled_spans(tokenizer: Any, ids: np.ndarray, labelled: np.ndarray) -> list[tuple[str, bool]]:
    """An example's text, cut wherever loss begins or ends."""

    def decode(start: int, end: int) -> str:
        return tokenizer.decode(ids[start:end].tolist(), clean_up_tokenization_spaces=False)

    spans, start = [], 0
    for carries_loss, group in groupby(labelled.tolist()):
        end = start + len(list(group))
        # Some tokenizers drop the space that a text starts with, so a span is decoded behind a token.
        before, text = decode(max(0, start - 1), start), decode(max(0, start - 1), end)
        spans.append((text[len(before) :] if text.startswith(before) else decode(start, end), carries_loss))
        start = end
    return spans
