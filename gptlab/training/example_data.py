"""The LightningDataModule of a fine-tune. Examples stay on the host until they are packed into passes."""

from collections.abc import Iterator
from typing import Any

from lightning.pytorch import LightningDataModule

from gptlab.data.examples import ExampleBatch, Examples
from gptlab.hf.prepared import PreparedExamples
from gptlab.training.datamodule import ENDLESS
from gptlab.training.progress import Progress
from gptlab.training.stopwatch import Timed

_VALIDATION_EXAMPLES = 16  # at a time; a signal is heeded between them


class ValidationExamples:
    """As `ValidationWindows`, but the split is small, so every validation covers all of it."""

    def __init__(self, examples: Examples) -> None:
        self._examples, self.part_tokens = examples, int(examples.lengths.sum())
        self.whole = self.cancelled = self.cut_short = False

    def __iter__(self) -> Iterator[ExampleBatch]:
        for number, batch in enumerate(self._examples.in_order(_VALIDATION_EXAMPLES)):
            if number and self.whole and self.cancelled:
                self.cut_short = True
                return
            yield batch


class ExampleData(LightningDataModule):
    def __init__(self, data: PreparedExamples, progress: Progress) -> None:
        super().__init__()
        self.data, self.progress, self.validation = data, progress, ValidationExamples(data.val)

    def train_dataloader(self) -> Timed[ExampleBatch]:
        plan, first = self.progress.plan, self.progress.sequences
        end = max(plan.length.max_sequences or ENDLESS, first + 1)
        steps = self.data.train.steps(first, end, plan.step_size, plan.seed, self.data.facts.fingerprint)
        return Timed(steps, -((first - end) // plan.step_size), self.progress.stopwatch)

    def val_dataloader(self) -> ValidationExamples:
        return self.validation

    def transfer_batch_to_device(self, batch: Any, device: Any, dataloader_idx: int) -> Any:
        return batch
