"""The `TaskEngine` of a run: it scores on all ranks, and turns the model back into the reference."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from gptlab.data.batches import Batch, ExampleSteps
from gptlab.data.examples.batch import ExampleBatch
from gptlab.datasets.dataset import Data
from gptlab.engine.causal_lm import CausalLM
from gptlab.engine.generation import TextModel
from gptlab.errors import UserError
from gptlab.model_sources import source_for
from gptlab.parallel.group import ALONE, ProcessGroup
from gptlab.planning.settings import Plan
from gptlab.runs.record import RunRecord
from gptlab.tasks.forward import score_on_one_device
from gptlab.tasks.frozen_scores import cached_scores
from gptlab.tasks.task import Task
from gptlab.tasks.task_engine import TaskEngine

_TIMED_PARTS = 8  # a run that the clock ends is scored ahead in this many parts


class RunEngine(TaskEngine[Data]):
    """It is made before a checkpoint is loaded. The module then connects it, and keeps `step` up to date."""

    def __init__(
        self,
        task: Task[Data, Any],
        model: CausalLM,
        data: Data,
        record: RunRecord,
        plan: Plan,
        group: ProcessGroup = ALONE,
    ) -> None:
        score = partial(score_on_one_device, task, model, plan.execution.micro_batch_size)
        super().__init__(model, data, record.config, score)
        self.plan, self.group = plan, group
        # Adapters that begin at zero can be switched off, and a whole model can be read again. Only an
        # adapter that is continued needs a copy to go back to, which checkpoints then save.
        self.first_weights: dict[str, Tensor] | None = None
        if task.has_reference and record.base and record.base.adapter:
            self.first_weights = model.copied_weights()
        self._generation = ExitStack()
        self._cache_size: tuple[int, int] | None = None
        self._kept_model: TextModel | None = None

    def connect(
        self, score: Callable[[Batch], Tensor], timed: Callable[[str], AbstractContextManager[object]]
    ) -> None:
        """The time spent inside `timed(phase)` goes to that phase of the run's clock."""
        self.score, self._timed = score, timed

    @contextmanager
    def _outside_the_step(self, phase: str) -> Iterator[None]:
        """With no autocast, and uncompiled, since such work has shapes that the step's graphs do not."""
        uncompiled = (
            torch.compiler.set_stance("force_eager") if self.plan.execution.compile else nullcontext()
        )
        with self._timed(phase), uncompiled, torch.autocast(self.model.device.type, enabled=False):
            yield

    def reserve_generation(self, rows: int, length: int) -> None:
        if not self.plan.layout.holds_whole_model:
            raise UserError(
                "This task writes answers in every step, which takes the whole model on each device. Use "
                "parallel=ddp, with finetune.method=qlora if the model does not fit."
            )
        self._cache_size = rows, length

    def _text_model(self) -> TextModel:
        if not self._cache_size:
            return super()._text_model()
        if not self._kept_model:
            rows, length = self._cache_size
            model = TextModel(
                self.model, self.data.prompter(), cuda_graphs=bool(self.plan.execution.cuda_graphs)
            )
            self._kept_model = self._generation.enter_context(
                model.keeping_engine(most_rows=rows, length=length)
            )
        return self._kept_model

    def release(self) -> None:
        """Give the KV cache's memory back."""
        self._generation.close()
        self._kept_model = None

    def reference_scores(self, name: str, score: Callable[[], Tensor]) -> Tensor:
        def compute() -> dict[str, Tensor]:
            with self.as_reference():
                return {"scores": score()}

        identity = f"{self._reference_identity()} {self.data.facts.fingerprint} {name}"
        with self._timed("reference"):
            return cached_scores("references", "scores.pt", identity, compute, self.group)["scores"]

    def _reference_identity(self) -> str:
        """Its weights, and all that changes how its results are rounded."""
        first_sums = [weight.double().sum().item() for weight in (self.first_weights or {}).values()]
        kernels = [name for name, why_off in self.model.fast_paths().items() if not why_off]
        rounding = (self.plan.execution.precision, self.plan.hardware.kind, self.model.output_weight.dtype)
        return f"{source_for(self.config).weights_identity(self.data)} {first_sums} {rounding} {kernels}"

    @contextmanager
    def as_reference(self) -> Iterator[None]:
        model, was_training, untrained = self.model, self.model.training, self.step == 0
        weights: AbstractContextManager[object]
        if self.first_weights:
            weights = nullcontext() if untrained else model.with_weights(self.first_weights)
        else:
            weights = model.as_base(untrained=untrained)
        try:
            model.eval()
            with weights:
                yield
        finally:
            model.train(was_training)

    def upcoming_rows(self, batch: ExampleBatch) -> np.ndarray:
        """A run of under an epoch does not wait for the rows that it will never see."""
        plan, first, all_rows = self.plan, batch.first or 0, self.data.facts.examples or 0
        count = (plan.length.max_sequences or 2**62) - first
        if seconds := plan.length.max_seconds:
            count = min(
                count, int(seconds * plan.tokens_per_second / plan.model.workload.mean_tokens / _TIMED_PARTS)
            )
        if count >= all_rows or not plan.layout.holds_whole_model:
            return np.arange(all_rows)
        steps = cast(ExampleSteps, self.data.steps(plan, first))
        return np.unique(steps.numbers(first, max(count, batch.sequences)))
