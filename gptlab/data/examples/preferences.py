"""Tokenized preferences: which task they are for, and what each task takes of them."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from gptlab.data.examples.store import Examples, Tokens
from gptlab.errors import UserError
from gptlab.units import format_number

_LONGER_SHARE, _LONGER_BY, _FEWEST_PAIRS = 0.8, 1.25, 10


class Rated(NamedTuple):
    """Two answers to one prompt: the chosen and the rejected, or in KTO the rated one and another row's."""

    number: int  # in its split
    answers: tuple[Tokens, Tokens]
    good: bool  # the first

    @property
    def ids(self) -> np.ndarray:
        return self.answers[0].ids


class PreferenceBatch(NamedTuple):
    source: str  # the split
    items: Sequence[Rated]
    tokens: int
    first: int | None = None  # as in `ExampleBatch`
    in_part: bool = True
    # Which answers of each item are only to be scored, in place of a loss.
    scored: tuple[int, ...] = ()
    kl: Any = 0.0  # KTO's estimate, over the whole batch

    @property
    def sequences(self) -> int:
        return len(self.items)

    @property
    def loss_tokens(self) -> int:
        """Losses are means over the pairs, or the rated answers."""
        return len(self.items)

    def to(self, *_: object, **__: object) -> Self:
        return self


class Preferences(Examples):
    """As `Examples` it gives the chosen or the rated answers. A batch has `Rated` items."""

    split = "val"
    others: "Preferences"  # whose answers KTO puts behind this split's prompts

    def __init__(self, folder: Path, index: np.ndarray, seq_len: int) -> None:
        super().__init__(folder, index, seq_len)
        self.rejected_lengths = np.minimum(self.index["rejected_length"], seq_len).astype(np.int64)
        self.totals, self.others = self.lengths + self.rejected_lengths, self
        self.cut = int((np.maximum(self.index["length"], self.index["rejected_length"]) > seq_len).sum())

    def good(self) -> Examples:
        return Examples(self._path.parent, self.index[self.index["bad"] == 0], self.seq_len)

    def __getitem__(self, number: int) -> Tokens:
        row, example = self.index[number], super().__getitem__(number)
        if row["rejected_length"]:
            return _from(example, row["parting"] * row["plain"])
        # A label is about a chat's last answer.
        return _from(example, np.flatnonzero(np.diff(example.labelled, prepend=False) & example.labelled)[-1])

    def item(self, number: int) -> Rated:
        row, answer = self.index[number], self[number]
        if row["rejected_length"]:
            other = self._read(int(row["start"]) + int(row["length"]), int(self.rejected_lengths[number]))
            return Rated(number, (answer, _from(other, row["parting"] * row["plain"])), True)
        other, asked = self.others[self.others.partners[number % len(self.others)]], _first_label(answer)
        ids = np.concatenate([answer.ids[:asked], other.ids[_first_label(other) :]])[: self.seq_len]
        return Rated(number, (answer, Tokens(ids, np.arange(len(ids)) >= asked)), not row["bad"])

    @cached_property
    def partners(self) -> np.ndarray:
        """One for each row, for good, so that the reference scores each mismatched answer only once."""
        order = np.random.default_rng(0).permutation(len(self))
        return np.roll(order, 1)[order.argsort()]

    def batch(self, numbers: Iterable[int]) -> PreferenceBatch:
        rows = list(map(int, numbers))
        return PreferenceBatch(
            self.split, [self.item(number) for number in rows], int(self.totals[rows].sum())
        )


def _from(example: Tokens, first: int) -> Tokens:
    return Tokens(example.ids, example.labelled & (np.arange(len(example.ids)) >= first))


def _first_label(example: Tokens) -> int:
    return max(1, int(example.labelled.argmax()))


def task_of(index: np.ndarray, asked: str, name: str) -> str:
    """What `finetune.task` comes to for these rows."""
    pairs, bad = np.count_nonzero(index["rejected_length"]), np.count_nonzero(index["bad"])
    if asked == "auto" and pairs and not bad and 2 * pairs < len(index):
        raise UserError(
            f"Only {pairs:,} of the {len(index):,} examples in {name} are preference pairs. Give finetune."
            "task=dpo for the pairs alone, sft for all the good answers, or kto for the good and the bad."
        )
    task = ("kto" if bad else "dpo" if pairs else "sft") if asked == "auto" else asked
    if task == "dpo" and not pairs:
        remedy = (
            "Its answers have labels, so use finetune.task=kto" if bad else "Give finetune.rejected_field"
        )
        raise UserError(
            f"finetune.task=dpo needs chosen and rejected answers, and {name} has none. {remedy}."
        )
    if task == "kto" and not (pairs or bad):
        raise UserError(
            f"finetune.task=kto needs bad answers too, and {name} has none. Give each row a label that is "
            "true or false, or name that field with finetune.label_field."
        )
    if bad == len(index):
        raise UserError(f"Every answer in {name} is labelled bad. Add good ones, or correct the labels.")
    return task


def rows_for(task: str, index: np.ndarray, seq_len: int) -> tuple[np.ndarray, dict[str, int]]:
    """What that task trains on, and counts of what it leaves out."""
    pair, bad = index["rejected_length"] > 0, index["bad"] > 0
    if not (pair.any() or bad.any() or task == "dpo"):
        return index, {}
    if task not in ("dpo", "kto"):
        (rows := index[~bad])["rejected_length"] = 0
        return rows, _counted({"bad answers": bad, "rejected answers": pair})
    equal = pair & (index["parting"] >= np.maximum(index["length"], index["rejected_length"]))
    # A pair whose prompt fills the limit is counted as any other example that has no room for its answer.
    first = np.maximum(index["first_label"], index["rejected_label"])
    alike = pair & ~equal & (first < seq_len) & (index["parting"] >= seq_len)
    left_out = {"equal pairs": equal, f"pairs that are equal in their first {seq_len:,} tokens": alike}
    kept = ~equal & ~alike
    if task == "dpo":
        (rows := index[kept & pair])["first_label"] = first[kept & pair]
        return rows, _counted(left_out | {"examples with no rejected answer": ~pair})
    rows = np.repeat(index[kept], 1 + pair[kept])
    worse = np.cumsum(1 + pair[kept])[pair[kept]] - 1
    rows["start"][worse] += rows["length"][worse]
    for column, source in (("length", "rejected_length"), ("first_label", "rejected_label")):
        rows[column][worse] = rows[source][worse]
    rows["bad"][worse], rows["rejected_length"] = 1, 0
    return rows, _counted(left_out)


def _counted(masks: dict[str, np.ndarray]) -> dict[str, int]:
    return {name: int(mask.sum()) for name, mask in masks.items() if mask.any()}


def length_warning(pairs: Examples) -> str | None:
    index = pairs.index[pairs.index["rejected_length"] > 0]
    shared = index["parting"] * index["plain"]
    chosen, rejected = (
        index[length] - np.maximum(index[first], shared)
        for length, first in (("length", "first_label"), ("rejected_length", "rejected_label"))
    )
    if len(index) < _FEWEST_PAIRS or (longer := (chosen > rejected).mean()) < _LONGER_SHARE:
        return None
    if chosen.mean() < _LONGER_BY * rejected.mean():
        return None
    return (
        f"The chosen answer is the longer one in {longer:.0%} of {format_number(len(index), 'pair')} "
        f"({chosen.mean():.0f} tokens against {rejected.mean():.0f}), so the model may learn only to write "
        "more. Unless you want that, add pairs in which the shorter one wins, or try dpo.loss=simpo."
    )
