"""Tokenized preferences: which kind of rows a file has, and what each kind takes of it."""

from enum import Enum
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gptlab.data.examples.store import Examples, Tokens
from gptlab.errors import UserError
from gptlab.units import format_number

_LONGER_SHARE, _LONGER_BY, _FEWEST_PAIRS = 0.8, 1.25, 10


class Rows(Enum):
    """What a task learns from. Each value names the task that `finetune.task=auto` chooses for such rows."""

    ANSWERS = "sft"  # good answers, and plain texts
    PAIRS = "dpo"  # a chosen and a rejected answer to each prompt
    RATINGS = "kto"  # single answers, each good or bad
    PROMPTS = "grpo"  # with no answers to learn: the model writes them, and a checker rewards them


class Rated(NamedTuple):
    """Two answers to one prompt: the chosen and the rejected one, or a rated one and another row's."""

    answer: Tokens
    other: Tokens
    good: bool  # whether `answer` is


class Preferences(Examples):
    """As `Examples` it gives the chosen or the rated answers. `rated` gives each with its other answer."""

    donors: "Preferences"  # the split whose answers KTO puts behind this split's prompts

    def __init__(self, folder: Path, index: np.ndarray, seq_len: int) -> None:
        super().__init__(folder, index, seq_len)
        self.rejected_lengths = np.minimum(self.index["rejected_length"], seq_len).astype(np.int64)
        self.totals = self.lengths + self.rejected_lengths
        self.donors = self
        self.cut = int((np.maximum(self.index["length"], self.index["rejected_length"]) > seq_len).sum())

    def good(self) -> Examples:
        return Examples(self._path.parent, self.index[self.index["bad"] == 0], self.seq_len)

    def __getitem__(self, number: int) -> Tokens:
        row, example = self.index[number], super().__getitem__(number)
        if row["rejected_length"]:
            return _labelled_from(example, _shared_text(row))
        # A rating is about a chat's last answer.
        answer_starts = np.flatnonzero(np.diff(example.labelled, prepend=False) & example.labelled)
        return _labelled_from(example, answer_starts[-1])

    def rated(self, number: int) -> Rated:
        row, answer = self.index[number], self[number]
        if row["rejected_length"]:
            rejected = self._read(int(row["start"]) + int(row["length"]), int(self.rejected_lengths[number]))
            return Rated(answer, _labelled_from(rejected, _shared_text(row)), good=True)
        donor = self.donors[self.donors.partners[number % len(self.donors)]]
        prompt_length = _first_label(answer)
        ids = np.concatenate([answer.ids[:prompt_length], donor.ids[_first_label(donor) :]])[: self.seq_len]
        return Rated(answer, Tokens(ids, np.arange(len(ids)) >= prompt_length), good=not row["bad"])

    @cached_property
    def partners(self) -> np.ndarray:
        """Another row for each row. It never changes, so the reference scores a mismatched answer once."""
        order = np.random.default_rng(0).permutation(len(self))
        return np.roll(order, 1)[order.argsort()]


def _shared_text(rows: np.ndarray) -> np.ndarray:
    """The tokens that both sides of a pair of plain texts begin with, which stand for its prompt."""
    return np.where(rows["plain"], rows["parting"], 0)


def _labelled_from(example: Tokens, first: int | np.ndarray) -> Tokens:
    return Tokens(example.ids, example.labelled & (np.arange(len(example.ids)) >= first))


def _first_label(example: Tokens) -> int:
    return max(1, int(example.labelled.argmax()))


def kind_of_rows(index: np.ndarray, asked: Rows | None, name: str) -> Rows:
    """The kind that was `asked` for, checked against the data; or else the kind that the data has."""
    pairs, bad = np.count_nonzero(index["rejected_length"]), np.count_nonzero(index["bad"])
    if not asked and pairs and not bad and 2 * pairs < len(index):
        raise UserError(
            f"Only {pairs:,} of the {len(index):,} examples in {name} are preference pairs. Give finetune."
            "task=dpo for the pairs alone, sft for all the good answers, or kto for the good and the bad."
        )
    if asked is Rows.PAIRS and not pairs:
        remedy = (
            "Its answers have labels, so use finetune.task=kto" if bad else "Give finetune.rejected_field"
        )
        raise UserError(
            f"finetune.task=dpo needs chosen and rejected answers, and {name} has none. {remedy}."
        )
    if asked is Rows.RATINGS and not (pairs or bad):
        raise UserError(
            f"finetune.task=kto needs bad answers too, and {name} has none. Give each row a label that is "
            "true or false, or name that field with finetune.label_field."
        )
    if bad == len(index):
        raise UserError(f"Every answer in {name} is labelled bad. Add good ones, or correct the labels.")
    if asked:
        return asked
    if bad:
        return Rows.RATINGS
    return Rows.PAIRS if pairs else Rows.ANSWERS


def index_for(kind: Rows, index: np.ndarray, seq_len: int) -> tuple[np.ndarray, dict[str, int]]:
    """The index of that kind of rows, and counts of what it leaves out."""
    is_pair, is_bad = index["rejected_length"] > 0, index["bad"] > 0
    if not (is_pair.any() or is_bad.any() or kind is Rows.PAIRS):
        return index, {}
    if kind is Rows.ANSWERS:
        rows = index[~is_bad]
        rows["rejected_length"] = 0
        return rows, _counted({"bad answers": is_bad, "rejected answers": is_pair})

    equal = is_pair & (index["parting"] >= np.maximum(index["length"], index["rejected_length"]))
    # A pair whose prompt fills the limit is counted as any other example that has no room for its answer.
    first_label = np.maximum(index["first_label"], index["rejected_label"])
    alike = is_pair & ~equal & (first_label < seq_len) & (index["parting"] >= seq_len)
    left_out = {"equal pairs": equal, f"pairs that are equal in their first {seq_len:,} tokens": alike}
    kept = ~equal & ~alike
    if kind is Rows.PAIRS:
        rows = index[kept & is_pair]
        rows["first_label"] = first_label[kept & is_pair]
        return rows, _counted(left_out | {"examples with no rejected answer": ~is_pair})

    # Each pair becomes two rows: a good answer, and then a bad one.
    repeats = np.where(is_pair[kept], 2, 1)
    rows = np.repeat(index[kept], repeats)
    rejected = np.cumsum(repeats)[is_pair[kept]] - 1
    rows["start"][rejected] += rows["length"][rejected]
    rows["length"][rejected] = rows["rejected_length"][rejected]
    rows["first_label"][rejected] = rows["rejected_label"][rejected]
    rows["bad"][rejected] = 1
    rows["rejected_length"] = 0
    return rows, _counted(left_out)


def _counted(masks: dict[str, np.ndarray]) -> dict[str, int]:
    return {name: int(mask.sum()) for name, mask in masks.items() if mask.any()}


def length_warning(pairs: Examples) -> str | None:
    index = pairs.index[pairs.index["rejected_length"] > 0]
    if len(index) < _FEWEST_PAIRS:
        return None
    chosen = index["length"] - np.maximum(index["first_label"], _shared_text(index))
    rejected = index["rejected_length"] - np.maximum(index["rejected_label"], _shared_text(index))
    longer_share = (chosen > rejected).mean()
    if longer_share < _LONGER_SHARE or chosen.mean() < _LONGER_BY * rejected.mean():
        return None
    return (
        f"The chosen answer is the longer one in {longer_share:.0%} of {format_number(len(index), 'pair')} "
        f"({chosen.mean():.0f} tokens against {rejected.mean():.0f}), so the model may learn only to write "
        "more. Unless you want that, add pairs in which the shorter one wins, or try dpo.loss=simpo."
    )
