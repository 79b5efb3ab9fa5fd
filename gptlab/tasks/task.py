"""`Task`: all that differs between kinds of training. Nothing else asks which kind a run is."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from gptlab.config.schema import EvaluateConfig, TrainConfig, Which
from gptlab.data.documents import Watcher, unwatched
from gptlab.data.examples.store import Tokens
from gptlab.data.facts import DataFacts, Provenance
from gptlab.model.shape import BaseShape, ModelShape
from gptlab.planning.plan import Situation, TaskDefaults
from gptlab.planning.settings import Notes, Plan
from gptlab.runs.folder import RunFolder
from gptlab.runs.metrics import Metric
from gptlab.runs.record import BaseRecord, RunRecord
from gptlab.runs.resume import Start

if TYPE_CHECKING:  # describing data must not wait for torch
    from torch import Tensor

    from gptlab.data.batches import Steps, Validation
    from gptlab.engine.causal_lm import CausalLM
    from gptlab.engine.generation import Prompter, TextModel
    from gptlab.hf.streaming import Stock
    from gptlab.runs.loading import StoredWeights

MicroBatch = tuple[Any, ...]  # what `Task.loss` takes: tensors, packs and plain values, in any tuples
Scorer = Callable[[Any], "Tensor"]  # `Task.loss` of a batch with no gradient, summed over all ranks


class NeedsWiderType(Exception):
    """The model's activations overflow fp16."""


@dataclass(frozen=True)
class DataReport:
    """What a run's checklist and `prepare` say of the data."""

    checklist: dict[str, str]
    lines: dict[str, str]  # at more length
    values: dict[str, Any]  # for json=true
    example: str = ""
    table: tuple[str, list[str], list[list[str]]] | None = None  # its title, headings and rows


class Task(ABC):
    """Its methods stand in the order in which a run calls them. `data` is whatever `data()` returned.

    A task that `finetune.task` selects starts from a `base`. Most subclass `SFT`, and change the loss:

        class Focal(SFT):
            def loss(self, model, micro_batch, smoothing): ...
    """

    # Whether its model has learned already. It is then scored and asked before the first step too, and
    # asked again after the last, in place of a sample at each validation.
    starts_trained = False
    # Whether `diagnose` can time it, tune it and tabulate its sizes, all of which need no stored weights.
    has_dry_run = False
    # Whether the run ends as soon as `has_learned` says so.
    stops_when_learned = False
    # The tokens that `micro_batches` last spared the model, on all ranks, by sharing prefixes.
    saved_tokens = 0
    # What `loss` adds up besides the loss, for `figures`.
    sums: tuple[str, ...] = ()
    metrics: tuple[Metric, ...] = ()
    # Whether `loss` can be replayed as a CUDA graph: it reads no value back, depends on no Python value that
    # changes, and takes targets of IGNORE. A class with a `loss` of its own has to say so anew.
    recordable = False

    def __init_subclass__(cls) -> None:
        if "loss" in vars(cls) and "recordable" not in vars(cls):
            cls.recordable = False

    # Planning

    def written_names(self, config: TrainConfig) -> tuple[str, ...]:
        """What it writes in a run's folder, beyond the files that every run has."""
        return ()

    @abstractmethod
    def data(self, start: Start, watcher: Watcher = unwatched, *, reread: bool = False) -> Any:
        """The prepared `TaskData`. A resumed run's is checked to be the same as before."""

    @abstractmethod
    def describe(self, data: Any) -> DataReport: ...

    @abstractmethod
    def dump(self, data: Any) -> Iterable[dict[str, Any]]:
        """The rows of `prepare dump=FILE`: all that is trained and validated on."""

    def base_spec(self, config: TrainConfig, data: Any) -> BaseShape | None:
        """Of the model that it starts from, if the plan is not to choose one."""
        return None

    def assumed_inputs(self, config: TrainConfig) -> tuple[DataFacts, BaseShape] | None:
        """To plan with, if the config names no data and the task has none by default."""
        return None

    @abstractmethod
    def defaults(self, situation: Situation, notes: Notes) -> TaskDefaults: ...

    def footprint(self, config: TrainConfig, spec: ModelShape) -> int:
        """The bytes that it needs beyond the model's own."""
        return 0

    # Training

    def base_record(self, data: Any) -> BaseRecord | None:
        return None

    @abstractmethod
    def keep(self, run: RunFolder, data: Any) -> None:
        """Store the tokenizer, and whatever else the run needs to be used without its data."""

    @abstractmethod
    def model(self, record: RunRecord, plan: Plan, run: RunFolder | None, data: Any = None) -> CausalLM:
        """With its first weights, and the plan's speed settings."""

    def initialise(self, model: Any, config: TrainConfig, plan: Plan, data: Any) -> None:  # noqa: B027
        """Improve those first weights from the data. It is not called if a checkpoint replaces them."""

    def stored_spec(self, shape: dict[str, Any]) -> BaseShape | None:
        """As `base_spec`, from a checkpoint's `shape`."""
        return None

    @abstractmethod
    def steps(self, data: Any, plan: Plan, first_sequence: int) -> Steps: ...

    @abstractmethod
    def validation(self, data: Any, plan: Plan) -> Validation: ...

    def with_sampled_softmax(self, batch: Any, vocab_size: int, seed: int) -> Any:
        """The batch, for a step whose loss scores only a part of the vocabulary."""
        raise NotImplementedError

    def make_ready(self, model: Any, batch: Any, score: Scorer, group: Any) -> bool:
        """Do any work that is needed once, before this batch or later ones. Whether there was some."""
        return False

    def look_ahead(self, batch: Any, score: Scorer) -> Any:
        """The batch, with whatever its loss needs to know of the whole of it."""
        return batch

    @abstractmethod
    def micro_batches(
        self, model: Any, batch: Any, size: int, rank: int = 0, ranks: int = 1
    ) -> list[MicroBatch]:
        """This rank's share of a batch. All ranks must get as many, so some may carry no loss."""

    @abstractmethod
    def loss(self, model: CausalLM, micro_batch: MicroBatch, smoothing: float) -> Tensor:
        """Summed over the micro-batch; with `sums`, a vector in which they follow it.

        It is called again if the step runs out of memory.
        """

    def figures(self, sums: Mapping[str, float]) -> dict[str, float]:
        """For a logged row, from the `sums` since the row before, or over a validation."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        """For a checkpoint, in plain containers."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:  # noqa: B027
        pass

    @abstractmethod
    def prompter(self, data: Any) -> Prompter: ...

    def questions(self, data: Any) -> list[list[int]]:
        """The prompts of a model that starts trained, if the user gives none."""
        return []

    def has_learned(self, model: Any, data: Any, loss: float) -> bool:
        """Asked after each validation, which ended with that `loss`."""
        return False

    def write_result(self, run: RunFolder, which: Which) -> Path | None:
        """A finished run's model for stock tools, if the task ends with one."""
        return None

    # Using a run

    @abstractmethod
    def load(
        self, run: RunFolder, checkpoint: dict[str, Any], device: str, *, merged: bool | None = None
    ) -> TextModel:
        """Unless `merged` says, any adapters are merged where that costs no accuracy."""

    @abstractmethod
    def held_out(
        self, run: RunFolder, model: TextModel, other: EvaluateConfig | None, size: int
    ) -> AbstractContextManager[tuple[Iterable[Any], float]]:
        """Batches of the validation split or of `other` data, and the bytes of text to each token."""

    @abstractmethod
    def samples(self, run: RunFolder, tokens: int) -> tuple[list[Tokens], list[Tokens]]:
        """About that many tokens, spread over each of the training and the validation split."""

    @abstractmethod
    def as_stock(self, run: RunFolder, weights: StoredWeights) -> Stock:
        """As a transformers model, with any adapters merged, which holds few of its weights at a time."""

    def has_adapter(self, config: TrainConfig) -> bool:
        return False

    def origin(self, record: RunRecord) -> str:
        """For a model card: how it was made."""
        return "trained"


def unused_line(provenance: Provenance) -> dict[str, str]:
    """For a `DataReport`."""
    fields = ", ".join(provenance.unused_fields)
    return (
        {"unused": f"nothing reads the field{'s' * (len(provenance.unused_fields) > 1)} {fields}"}
        if fields
        else {}
    )


def spread(count: int, wanted: float) -> list[int]:
    """About `wanted` of the numbers below `count`, evenly apart."""
    return np.unique(np.linspace(0, count - 1, max(1, int(wanted))).astype(int)).tolist()
