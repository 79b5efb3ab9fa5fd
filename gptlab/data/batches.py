"""The batches of a run: each step's global batch, and the validation split."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import Dataset

from gptlab.data.examples.batch import Cut, ExampleBatch, Figure, MicroBatch, Packer, batches_in_order
from gptlab.data.examples.packing import IGNORE, Branches
from gptlab.data.examples.store import Examples
from gptlab.data.order import MixedOrder, windows_in
from gptlab.data.text.tokens import PreparedData

ENDLESS = 2**50  # sequences in a run that only the clock ends


class Batch(Protocol):
    """What the LightningModule sees of a batch. Only the task looks further into it."""

    @property
    def sequences(self) -> int: ...
    @property
    def tokens(self) -> int: ...
    @property
    def loss_terms(self) -> Tensor | int:
        """What the summed loss is divided by: usually, the number of targets."""

    @property
    def in_part(self) -> bool:
        """Whether it belongs to the fixed part of the validation split, on which checkpoints compare."""

    @property
    def figures(self) -> Mapping[str, Figure]: ...
    @property
    def sample(self) -> str | None: ...

    def to(self, device: torch.device, *, non_blocking: bool = False) -> Self: ...

    def cut(self, model: Packer, size: int, rank: int = 0, ranks: int = 1) -> Cut:
        """Into that rank's micro-batches, each of `size` sequences at most."""


class Candidates(NamedTuple):
    """The part of the vocabulary that a sampled softmax scores."""

    ids: Tensor  # in rising order
    bias: Tensor  # the log of how many tokens each stands for


class Windows(NamedTuple):
    """Rows of running text: a batch, or a micro-batch of one."""

    inputs: Tensor  # (sequences, time)
    targets: Tensor  # the same; IGNORE where there is no loss
    boundary_token: int | None = None  # attention stops at it; None lets attention cross documents
    in_part: bool = True
    candidates: Candidates | None = None
    # A batch notes on the host where `inputs` has the boundary token, so that `cut` can give each micro-batch
    # its documents as `branches` without waiting for the device.
    is_boundary: np.ndarray | None = None
    branches: Branches | None = None

    @property
    def sequences(self) -> int:
        return len(self.inputs)

    @property
    def tokens(self) -> int:
        return self.inputs.numel()

    @property
    def loss_terms(self) -> Tensor:
        return (self.targets != IGNORE).sum()

    @property
    def figures(self) -> Mapping[str, Figure]:
        return {}

    @property
    def sample(self) -> None:
        return None

    def rows(self, first: int, count: int) -> "Windows":
        """`count` rows, starting at `first`. Missing ones are filled with rows that carry no loss."""
        inputs, targets = self.inputs[first : first + count], self.targets[first : first + count]
        lacking, is_boundary = count - len(inputs), self.is_boundary
        if is_boundary is not None:
            is_boundary = np.pad(is_boundary[first : first + count], ((0, lacking), (0, 0)))
        return self._replace(
            inputs=F.pad(inputs, (0, 0, 0, lacking)),
            targets=F.pad(targets, (0, 0, 0, lacking), value=IGNORE),
            is_boundary=is_boundary,
        )

    def to(self, device: torch.device, *, non_blocking: bool = False) -> "Windows":
        return self._replace(
            inputs=self.inputs.to(device, non_blocking=non_blocking),
            targets=self.targets.to(device, non_blocking=non_blocking),
        )

    def cut(self, model: Packer, size: int, rank: int = 0, ranks: int = 1) -> Cut:
        rows_per_rank = -(-self.sequences // ranks)
        shard = self.rows(rank * rows_per_rank, rows_per_rank) if ranks > 1 else self
        micro_batches: list[MicroBatch] = []
        for first in range(0, shard.sequences, size):
            rows = slice(first, first + size)
            part = shard._replace(inputs=shard.inputs[rows], targets=shard.targets[rows], is_boundary=None)
            if shard.is_boundary is not None:
                part = part._replace(branches=model.document_branches(shard.is_boundary[rows]))
            micro_batches.append((part,))
        return Cut(micro_batches)


class Steps(Dataset[Any], ABC):
    """Item N is the Nth global batch from sequence `first` on, whichever process asks."""

    def __init__(self, *, global_batch_size: int, sequences: int | None, first: int = 0) -> None:
        self._step_size, self._end, self._first = global_batch_size, sequences or ENDLESS, first

    def __len__(self) -> int:
        return max(0, -((self._first - self._end) // self._step_size))

    def __getitem__(self, step: int) -> Any:
        first = self._first + step * self._step_size
        if first >= self._end:
            raise IndexError(step)
        return self.read(first, min(self._step_size, self._end - first))

    @abstractmethod
    def read(self, first: int, count: int) -> Any:
        """Read those sequences of the run. This may run in a worker."""

    def on_device(self, item: Any, device: torch.device) -> Batch:
        """The batch for what `read` gave, in the process that trains."""
        return item


class ExampleSteps(Steps):
    """Each epoch visits all examples once, in its own order. A `mix` has each source's count and weight."""

    def __init__(
        self,
        examples: Examples,
        *,
        seed: int,
        fingerprint: str,
        mix: Sequence[tuple[int, float]] = (),
        **span: Any,
    ) -> None:
        super().__init__(**span)
        # An order is of windows, and a text of n + 1 tokens has n windows of one.
        sources = [(count + 1, weight) for count, weight in mix or [(len(examples), 1.0)]]
        self._examples, self._order = examples, MixedOrder(sources, 1, seed, fingerprint)
        self._ends = np.cumsum([count for count, _ in sources])

    def numbers(self, first: int, count: int) -> np.ndarray:
        """The numbers of the examples at those places in the run."""
        starts = self._order.starts(first, count)
        return starts - np.searchsorted(self._ends, starts, side="right")

    def read(self, first: int, count: int) -> ExampleBatch:
        return ExampleBatch.of(self._examples, self.numbers(first, count), first)


class TrainingSteps(Steps):
    """Windows (sequences, seq_len + 1), or with `preload` their offsets into tokens on the device."""

    def __init__(
        self,
        data: PreparedData,
        *,
        seq_len: int,
        seed: int,
        preload: bool,
        boundary_token: int | None = None,
        **span: Any,
    ) -> None:
        super().__init__(**span)
        self._data, self._width, self._preload, self._boundary = data, seq_len + 1, preload, boundary_token
        sources = [(source.train_tokens, source.weight) for source in data.facts.sources]
        self._order = MixedOrder(sources, seq_len, seed, data.facts.fingerprint)
        self._preloaded: Tensor | None = None
        self._copies: torch.cuda.Stream | None = None

    @cached_property
    def _tokens(self) -> np.ndarray:
        return np.asarray(self._data.train())

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker maps the file itself; pickling the map would copy the whole corpus.
        return {name: value for name, value in vars(self).items() if name != "_tokens"}

    def read(self, first: int, count: int) -> Tensor:
        starts = self._order.starts(first, count)
        return torch.from_numpy(starts if self._preload else self._windows_at(starts).astype(np.int32))

    def _windows_at(self, starts: np.ndarray) -> np.ndarray:
        return self._tokens.take(starts[:, None] + np.arange(self._width), mode="wrap")

    def on_device(self, item: Tensor, device: torch.device) -> Windows:
        is_boundary = None
        if self._boundary is not None:
            on_host = self._windows_at(item.numpy()) if self._preload else item.numpy()
            is_boundary = on_host[:, :-1] == self._boundary
        item = self._copy_aside(item, device) if device.type == "cuda" else item.to(device)
        windows = self._gather(item) if self._preload else item.long()
        return Windows(windows[:, :-1], windows[:, 1:], self._boundary, is_boundary=is_boundary)

    def _copy_aside(self, batch: Tensor, device: torch.device) -> Tensor:
        """Copy on a second stream, to overlap with the step before, which the GPU is still working on."""
        self._copies = self._copies or torch.cuda.Stream(device)
        with torch.cuda.stream(self._copies):
            batch = batch.to(device, non_blocking=True)
        computing = torch.cuda.current_stream(device)
        computing.wait_stream(self._copies)
        batch.record_stream(computing)
        return batch

    def _gather(self, starts: Tensor) -> Tensor:
        if self._preloaded is None:
            # Torch cannot index unsigned types on every device, so the bits travel as signed ones.
            signed = np.array(self._tokens).view(f"<i{self._tokens.itemsize}")
            self._preloaded = torch.from_numpy(signed).to(starts.device)
        positions = starts[:, None] + torch.arange(self._width, device=starts.device)
        unsigned = 2 ** (8 * self._preloaded.itemsize) - 1
        return self._preloaded[positions % len(self._preloaded)].long() & unsigned


class Validation(ABC):
    """The held-out batches: always a fixed part of `part_tokens`, and the rest while `whole` is set.

    Setting `cancelled` ends a whole validation early, and then `cut_short` says that it did.
    """

    whole, cancelled, cut_short = True, False, False
    part_tokens: int
    tokens: int  # with the rest
    has_rest = False

    @abstractmethod
    def __iter__(self) -> Iterator[Batch]: ...

    def _unless_cancelled(self, batches: Iterator[Any]) -> Iterator[Any]:
        for batch in batches:
            if self.whole and self.cancelled:
                self.cut_short = True
                return
            yield batch


class ValidationExamples(Validation):
    def __init__(self, examples: Examples, batch_size: int = 16) -> None:
        self._examples, self._batch_size = examples, batch_size
        self.tokens = self.part_tokens = examples.tokens

    def __iter__(self) -> Iterator[ExampleBatch]:
        batches = batches_in_order(self._examples, self._batch_size)
        yield next(batches)
        yield from self._unless_cancelled(batches)


class ValidationWindows(Validation):
    """Windows that don't overlap and predict every token but the first once. The part is evenly spread.

    So is the rest, if `most_tokens` leaves some of it out.
    """

    def __init__(
        self,
        tokens: np.ndarray,
        *,
        seq_len: int,
        batch_size: int,
        part_tokens: int,
        boundary_token: int | None = None,
        most_tokens: int = 0,
    ) -> None:
        self._tokens = tokens
        self._seq_len = seq_len
        self._batch_size = batch_size
        self._boundary = boundary_token
        full = windows_in(len(tokens), seq_len)
        count = min(full, max(1, part_tokens // seq_len))
        self._part = np.arange(count) * full // max(1, count)
        self._rest = np.setdiff1d(np.arange(full), self._part)
        self._tail, self.has_rest, self.tokens = tokens[full * seq_len :], len(self._rest) > 0, len(tokens)
        self.part_tokens = count * seq_len if self.has_rest else len(tokens)
        if most_tokens and (more := max(0, most_tokens // seq_len - count)) < len(self._rest):
            self._rest, self._tail = self._rest[np.arange(more) * len(self._rest) // max(1, more)], tokens[:0]
            self.tokens = (count + more) * seq_len

    def __iter__(self) -> Iterator[Windows]:
        yield from self._batches(self._part, in_part=True)
        if self.whole:
            yield from self._unless_cancelled(self._batches(self._rest, in_part=False))
        if len(self._tail) > 1 and (self.whole or not self.has_rest) and not self.cut_short:
            yield self._windows(self._tail[None], in_part=not self.has_rest)

    def _batches(self, numbers: np.ndarray, *, in_part: bool) -> Iterator[Windows]:
        for first in range(0, len(numbers), self._batch_size):
            starts = numbers[first : first + self._batch_size] * self._seq_len
            yield self._windows(self._tokens[starts[:, None] + np.arange(self._seq_len + 1)], in_part=in_part)

    def _windows(self, tokens: np.ndarray, *, in_part: bool) -> Windows:
        windows = torch.from_numpy(np.array(tokens, dtype=np.int64))
        is_boundary = None if self._boundary is None else tokens[:, :-1] == self._boundary
        return Windows(windows[:, :-1], windows[:, 1:], self._boundary, in_part, is_boundary=is_boundary)
