"""`Task`: what is learned. Nothing outside this package asks which kind of training a run is."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from gptlab.config.schema import TrainConfig
from gptlab.data.documents import Watcher, unwatched
from gptlab.data.examples.preferences import Rows
from gptlab.datasets.dataset import Data
from gptlab.model.shape import ModelShape
from gptlab.model.workload import Workload
from gptlab.planning.plan import Situation, TaskDefaults
from gptlab.planning.settings import Notes
from gptlab.runs.metrics import Metric
from gptlab.runs.resume import Start

if TYPE_CHECKING:  # describing a text must not wait for torch
    from torch import Tensor

    from gptlab.data.batches import Batch
    from gptlab.data.examples.batch import MicroBatch
    from gptlab.engine.causal_lm import CausalLM
    from gptlab.tasks.metric_sums import Mean
    from gptlab.tasks.task_engine import TaskEngine

AnyBatch = TypeVar("AnyBatch", bound="Batch")


class Task(ABC, Generic[Data, AnyBatch]):
    """Its methods stand in the order in which a run calls them.

    A task that `finetune.task` selects starts from a `base`. Most subclass `SFT`, and change the loss:

        class Focal(SFT):
            def loss(self, model, micro_batch, smoothing): ...
    """

    metrics: tuple[Metric, ...] = ()  # what it measures beside the loss
    loss_key = "task_loss"  # under which `evaluate` gives its loss, if it has metrics
    rows = Rows.ANSWERS  # the kind that a fine-tune reads
    # Whether its model has learned already. It is then scored and asked before the first step too, and
    # asked again after the last, in place of a sample at each validation.
    starts_trained = False
    stops_when_learned = False  # whether the run ends as soon as `has_learned` says so
    answers_greedily = False  # whether `temperature=auto` is 0 for its runs, whatever their answers are like
    # Whether the model is compared with itself as the run began. Dropout is then off, so the two start equal.
    has_reference = False
    # Whether `loss` can be replayed as a CUDA graph: it reads no value back, depends on no Python value that
    # changes, and gives no loss to targets of IGNORE. A subclass that overrides `loss` has to say so anew.
    recordable = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "loss" in vars(cls) and "recordable" not in vars(cls):
            cls.recordable = False

    @abstractmethod
    def data(self, start: Start, watcher: Watcher = unwatched, *, reread: bool = False) -> Data:
        """Read and tokenize the rows. A resumed run's are checked to be the same as before."""

    def workload(self, config: TrainConfig, data: Data) -> Workload | None:
        """The sizes of its steps, for the plan. None if they are whole windows of text."""
        return None

    @abstractmethod
    def defaults(self, situation: Situation, notes: Notes) -> TaskDefaults:
        """Settle the keys that are `auto`. `notes` takes the reason for each choice."""

    def footprint(self, config: TrainConfig, spec: ModelShape) -> int:
        """The bytes that it holds on each device, beyond what training the model takes."""
        return 0

    def setup(self, engine: TaskEngine[Data]) -> None:
        """Called once the model is built, before any checkpoint is loaded into it or into the task."""

    def prepare_batch(self, batch: AnyBatch, engine: TaskEngine[Data]) -> AnyBatch:
        """The batch as `loss` needs it: with other examples, or with columns such as a reference's scores.

        It is called once for each batch of training and of validation, with all of the batch on every rank.
        """
        return batch

    @abstractmethod
    def loss(
        self, model: CausalLM, micro_batch: MicroBatch, smoothing: float
    ) -> Tensor | tuple[Tensor, Mapping[str, Tensor | Mean]]:
        """The loss summed over the micro-batch, and with it any of `metrics` by their names.

        A metric that is a plain tensor is summed, and shown as a mean over the targets. The method must have
        no side effects, since it is called again if the step runs out of memory.
        """

    def has_learned(self, engine: TaskEngine[Data], val_loss: float) -> bool:
        """Asked after each validation, if the task `stops_when_learned`."""
        return False

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain containers, which every checkpoint saves."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        pass

    def origin(self, config: TrainConfig) -> str:
        """How the model was made, for its model card."""
        return "trained"
