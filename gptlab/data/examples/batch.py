"""A batch of examples, with any columns that its loss needs, and how it is cut into micro-batches."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from gptlab.data.examples.filling import Filling
from gptlab.data.examples.packing import Branches, Pack, empty_pack, split_across_ranks, to_device
from gptlab.data.examples.store import Examples, Tokens

MicroBatch = tuple[Any, ...]  # what `Task.loss` takes: packs, windows, tensors and plain values


class Cut(NamedTuple):
    """One rank's part of a batch."""

    micro_batches: list[MicroBatch]  # every rank has as many, so some may carry no loss
    saved_tokens: int = 0  # of the batch's tokens, on all ranks, that are shared and so not computed


class Figure(NamedTuple):
    """A batch's part of a metric that is measured on the host."""

    total: float
    terms: int  # how many values the total is the sum of


class Packer(Protocol):
    """What a batch needs to know of a model."""

    filling: Filling | None

    @property
    def device(self) -> torch.device: ...
    @property
    def shares_prefixes(self) -> bool: ...

    def packs(
        self, examples: Sequence[Tokens], micro_batch_size: int, together: int = 1
    ) -> Iterator[Pack]: ...

    def placed(self, pack: Pack) -> Pack: ...

    def document_branches(self, is_boundary: np.ndarray) -> Branches: ...


class _Group(NamedTuple):
    ids: np.ndarray  # of its first example
    first: int  # that example's number in the batch


@dataclass(frozen=True)
class ExampleBatch:
    """`Task.prepare_batch` may change the examples, and add columns, which the packs then carry:

    batch.with_columns(weight=[np.ones(len(example.targets)) for example in batch.examples])
    """

    examples: Sequence[Tokens]
    numbers: Sequence[int] = ()  # of the rows that it was read from, in their split
    first: int | None = None  # how many rows the run has taken before this step; None in a validation
    # For each example, an array with a value (or a row of values) for each of its targets.
    columns: Mapping[str, Sequence[np.ndarray]] = field(default_factory=dict)
    # A value for each example. Packs then have the column `example`: the number of each target's example.
    example_columns: Mapping[str, np.ndarray | Tensor] = field(default_factory=dict)
    together: int = 1  # each run of this many examples stays in one pack
    mean_over: int | None = None  # what the loss is a mean over, if not the targets
    skipped_tokens: int = 0  # that count as the batch's, but that no pass has to compute
    figures: Mapping[str, Figure] = field(default_factory=dict)  # metrics, by their names
    sample: str | None = None  # a text to log with the step

    in_part = True  # the split is small, so every validation covers all of it

    @classmethod
    def of(cls, examples: Examples, numbers: Iterable[int], first: int | None = None) -> Self:
        rows = [int(number) for number in numbers]
        return cls([examples[number] for number in rows], rows, first)

    @property
    def is_training(self) -> bool:
        return self.first is not None

    @property
    def sequences(self) -> int:
        return len(self.numbers) or len(self.examples)

    @property
    def tokens(self) -> int:
        return self.skipped_tokens + sum(len(example.ids) for example in self.examples)

    @property
    def loss_terms(self) -> int:
        if self.mean_over is not None:
            return self.mean_over
        return sum(int(example.labelled[1:].sum()) for example in self.examples)

    def with_columns(self, **columns: Sequence[np.ndarray]) -> Self:
        for name, arrays in columns.items():
            if [len(array) for array in arrays] != [len(example.targets) for example in self.examples]:
                raise ValueError(
                    f"The column {name} needs an array for each example, as long as its targets."
                )
        return replace(self, columns={**self.columns, **columns})

    def with_example_columns(self, **columns: np.ndarray | Tensor) -> Self:
        for name, values in columns.items():
            if len(values) != len(self.examples):
                raise ValueError(f"The column {name} needs one value for each example.")
        return replace(self, example_columns={**self.example_columns, **columns})

    def to(self, *_: object, **__: object) -> Self:
        """Examples stay on the host until they are packed."""
        return self

    def cut(self, model: Packer, size: int, rank: int = 0, ranks: int = 1) -> Cut:
        packs, saved_tokens = self.packs(model, size, rank, ranks)
        return Cut([(model.placed(pack),) for pack in packs], saved_tokens + self.skipped_tokens)

    def packs(self, model: Packer, size: int, rank: int, ranks: int) -> tuple[list[Pack], int]:
        """That rank's packs, still on the host, and the tokens that sharing saves on all ranks."""
        groups = [
            _Group(self.examples[first].ids, first) for first in range(0, len(self.examples), self.together)
        ]
        numbers_by_rank = [
            [group.first + offset for group in shard for offset in range(self.together)]
            for shard in split_across_ranks(groups, ranks, share=model.shares_prefixes)
        ]
        packs_by_rank = [
            list(model.packs([self.examples[number] for number in numbers], size, self.together))
            for numbers in numbers_by_rank
        ]
        saved_tokens = sum(pack.saved_tokens for packs in packs_by_rank for pack in packs)
        lacking = max(1, *map(len, packs_by_rank)) - len(packs_by_rank[rank])
        packs = packs_by_rank[rank] + [empty_pack() for _ in range(lacking)]
        numbers = np.array(numbers_by_rank[rank], dtype=np.int64)
        packs = [replace(pack, owners=numbers[pack.owners]) for pack in packs]
        if self.columns or self.example_columns:
            packs = list(self._with_columns(packs, model.device))
        return packs, saved_tokens

    def _with_columns(self, packs: Iterable[Pack], device: torch.device) -> Iterator[Pack]:
        flat_columns = {
            name: np.concatenate(arrays or [np.zeros(0)]) for name, arrays in self.columns.items()
        }
        starts = np.cumsum([0, *(len(example.targets) for example in self.examples)])
        example_columns = {name: _as_tensor(values) for name, values in self.example_columns.items()}
        example_columns = to_device(example_columns, device)  # once, for all packs
        for pack in packs:
            # In a pack, an example's targets stand together and in their order.
            _, first_places, runs = np.unique(pack.owners, return_index=True, return_inverse=True)
            places = starts[pack.owners] + np.arange(len(pack.owners)) - first_places[runs]
            columns = {name: _as_tensor(values[places]) for name, values in flat_columns.items()}
            if example_columns:
                columns["example"] = torch.from_numpy(pack.owners)
            yield replace(pack, columns=columns, example_columns=example_columns)


def batches_in_order(examples: Examples, size: int) -> Iterator[ExampleBatch]:
    for first in range(0, len(examples), size):
        yield ExampleBatch.of(examples, range(first, min(len(examples), first + size)))


def _as_tensor(values: np.ndarray | Tensor) -> Tensor:
    """numpy's usual fp64 becomes fp32, since some devices lack it and most are slow in it."""
    if isinstance(values, Tensor):
        return values
    return torch.from_numpy(values.astype(np.float32) if values.dtype == np.float64 else values)
