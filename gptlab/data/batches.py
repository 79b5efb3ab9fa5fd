"""Batches of windows over prepared tokens."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from gptlab.data.order import MixedOrder, windows_in
from gptlab.data.tokens import PreparedData


class TrainingSteps(Dataset[Tensor]):
    """Item N is the Nth step from sequence `first` on, (sequences, seq_len + 1), whichever process asks.

    With `starts_only` it is their offsets, for gathering from tokens that are already on the device.
    """

    def __init__(
        self,
        data: PreparedData,
        *,
        seq_len: int,
        step_size: int,
        sequences: int,
        seed: int,
        starts_only: bool,
        first: int = 0,
    ) -> None:
        self._data = data
        sources = [(source.train_tokens, source.weight) for source in data.facts.sources]
        self._order = MixedOrder(sources, seq_len, seed, data.facts.fingerprint)
        self._offsets = np.arange(seq_len + 1)
        self._step_size, self._sequences, self._starts_only = step_size, sequences, starts_only
        self._first = first
        self._tokens: np.ndarray | None = None

    def __len__(self) -> int:
        return -((self._first - self._sequences) // self._step_size)

    def __getitem__(self, step: int) -> Tensor:
        first = self._first + step * self._step_size
        if first >= self._sequences:
            raise IndexError(step)
        starts = self._order.starts(first, min(self._step_size, self._sequences - first))
        if self._starts_only:
            return torch.from_numpy(starts)
        if self._tokens is None:
            self._tokens = np.asarray(self._data.train())
        return torch.from_numpy(
            self._tokens.take(starts[:, None] + self._offsets, mode="wrap").astype(np.int32)
        )

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker maps the file itself; pickling the map would copy the whole corpus.
        return {**self.__dict__, "_tokens": None}


class ValidationBatch(NamedTuple):
    windows: Tensor  # (sequences, up to seq_len + 1)
    in_part: bool


class ValidationWindows:
    """Windows that don't overlap and predict every token but the first once.

    A fixed, evenly spread part comes first. The rest follows only while `whole` is set. Setting
    `cancelled` ends the rest early, and then `cut_short` says that it did.
    """

    def __init__(self, tokens: np.ndarray, *, seq_len: int, batch_size: int, part_tokens: int) -> None:
        self.whole = self.cancelled = self.cut_short = False
        self._tokens, self._seq_len, self._batch_size = tokens, seq_len, batch_size
        full = windows_in(len(tokens), seq_len)
        count = min(full, max(1, part_tokens // seq_len))
        self._part = np.arange(count) * full // max(1, count)
        self._rest = np.setdiff1d(np.arange(full), self._part)
        self._tail = tokens[full * seq_len :]
        self.part_tokens = count * seq_len if len(self._rest) else len(tokens)

    def __iter__(self) -> Iterator[ValidationBatch]:
        yield from self._batches(self._part, in_part=True)
        for batch in self._batches(self._rest, in_part=False) if self.whole else ():
            if self.cancelled:
                self.cut_short = True
                return
            yield batch
        tail_in_part = not len(self._rest)
        if len(self._tail) > 1 and (self.whole or tail_in_part):
            yield ValidationBatch(torch.from_numpy(np.array(self._tail, dtype=np.int64))[None], tail_in_part)

    def _batches(self, numbers: np.ndarray, *, in_part: bool) -> Iterator[ValidationBatch]:
        for first in range(0, len(numbers), self._batch_size):
            starts = numbers[first : first + self._batch_size] * self._seq_len
            windows = self._tokens[starts[:, None] + np.arange(self._seq_len + 1)]
            yield ValidationBatch(torch.from_numpy(np.array(windows, dtype=np.int64)), in_part)
