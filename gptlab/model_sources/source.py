"""`ModelSource`: all that differs between kinds of model. Nothing else asks which kind a run has."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, NamedTuple

from gptlab.config.schema import EvaluateConfig, TrainConfig, Which
from gptlab.data.examples.preferences import Rows
from gptlab.data.facts import DataFacts
from gptlab.datasets.dataset import Data
from gptlab.model.shape import BaseShape
from gptlab.model.workload import Workload
from gptlab.planning.settings import Plan
from gptlab.runs.folder import RunFolder
from gptlab.runs.record import BaseRecord, RunRecord

if TYPE_CHECKING:  # describing a text must not wait for torch
    from transformers import PreTrainedConfig

    from gptlab.data.batches import Batch
    from gptlab.data.chat.tokenizer import Chat
    from gptlab.engine.causal_lm import CausalLM
    from gptlab.engine.generation import TextModel
    from gptlab.hf.streaming import Stock
    from gptlab.runs.loading import StoredWeights


class OverflowsFp16(Exception):
    """The model's activations do not fit fp16."""


class ScoringSet(NamedTuple):
    batches: Iterable[Batch]
    bytes_per_token: float  # of the text that they predict


class StockInfo(NamedTuple):
    """What an export must know about a run's model, besides its weights."""

    chat: Chat
    plain: bool  # the model continues text, so a prompt gets no template
    config: PreTrainedConfig
    hub_base: str | None = None  # the model on the Hub that it was tuned from


class ModelSource(ABC, Generic[Data]):
    """Its methods stand in the order in which a run calls them."""

    # Whether `diagnose` can time it, tune it and tabulate its sizes, all of which need no stored weights.
    has_dry_run = False

    def __init__(self, config: TrainConfig) -> None:
        self.config = config

    # Planning

    def written_names(self) -> tuple[str, ...]:
        """What it writes in a run's folder, beyond the files that every run has."""
        return ()

    def base_shape(self, data: Data, workload: Workload | None) -> BaseShape | None:
        """The shape of the model that the run starts from. With None, the plan chooses a shape."""
        return None

    def stored_shape(self, shape: dict[str, Any]) -> BaseShape | None:
        """The same, from a checkpoint's `shape`."""
        return None

    def assumed_inputs(self) -> tuple[DataFacts, BaseShape] | None:
        """What `diagnose` plans with, if the config names no data and there is none by default."""
        return None

    # Training

    def base_record(self, data: Data) -> BaseRecord | None:
        return None

    def weights_identity(self, data: Data) -> str:
        """A text that changes whenever the weights that the run starts from do."""
        return ""

    @abstractmethod
    def keep(self, run: RunFolder, data: Data) -> None:
        """Store the tokenizer, and whatever else the run needs to be used without its data."""

    @abstractmethod
    def build(
        self, record: RunRecord, plan: Plan, run: RunFolder | None, data: Data | None, *, exact: bool = False
    ) -> CausalLM:
        """The model with its first weights, and with the plan's speed settings.

        An `exact` model computes in training just what its base does, so it has no dropout.
        """

    @abstractmethod
    def initialise(self, model: CausalLM, plan: Plan, data: Data, *, exact: bool = False) -> None:
        """Improve those first weights from the data. It is not called if a checkpoint replaces them."""

    def write_result(self, run: RunFolder, which: Which) -> Path | None:
        """Write a finished run's model for stock tools, if such a run ends with one."""
        return None

    # Using a run

    @property
    def has_adapter(self) -> bool:
        return False

    @abstractmethod
    def load(
        self, run: RunFolder, checkpoint: dict[str, Any], device: str, *, merged: bool | None = None
    ) -> TextModel:
        """Unless `merged` says otherwise, adapters are merged where that costs no accuracy."""

    @abstractmethod
    def held_out(self, run: RunFolder, model: TextModel, data: Data, size: int) -> ScoringSet:
        """The run's validation split, for a loaded model to score in micro-batches of `size`."""

    @abstractmethod
    def other_data(
        self, run: RunFolder, model: TextModel, other: EvaluateConfig, rows: Rows, size: int
    ) -> AbstractContextManager[ScoringSet]:
        """The same for all of the data that `other` names."""

    @abstractmethod
    def stock_info(self, run: RunFolder, weights: StoredWeights) -> StockInfo:
        """Describe the model that `as_stock` gives, without building it."""

    def sentencepiece_file(self, run: RunFolder) -> str | None:
        """The path of the tokenizer's `tokenizer.model`, if it has one."""
        return None

    @abstractmethod
    def as_stock(self, run: RunFolder, weights: StoredWeights) -> Stock:
        """A transformers model with any adapters merged, which holds few of its weights at a time."""
