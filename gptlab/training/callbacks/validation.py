"""Decide after each step whether to validate, and whether to stop."""

import statistics
import sys
import time

from lightning.pytorch import Callback, Trainer

from gptlab.data.batches import ValidationWindows
from gptlab.training.example_data import ValidationExamples
from gptlab.training.progress import Alarm, Progress


class Validation(Callback):
    def __init__(self, progress: Progress, windows: ValidationWindows | ValidationExamples) -> None:
        self.progress, self.windows = progress, windows
        self.alarm = Alarm(progress.plan.monitoring.validation, progress)
        self._began = 0.0
        self._part_seconds: list[float] = []

    def on_train_batch_end(self, trainer: Trainer, *_: object, **__: object) -> None:
        progress = self.progress
        progress.agree()
        progress.stopping = progress.stop_signal is not None
        # One just before a time limit would be repeated at once, and might overrun it.
        due = self.alarm.due() and progress.team.leaders(
            progress.spare_seconds() > 2 * self._expected_seconds()
        )
        progress.validating = due or progress.last
        self.windows.whole = progress.last and progress.plan.monitoring.val_whole
        # Lightning offers one fixed interval, so it is set anew for each step.
        trainer.val_check_batch = 1 if progress.validating else sys.maxsize
        if progress.stopping and not progress.validating:
            trainer.limit_val_batches = 0  # Lightning validates whenever it is told to stop
        if progress.last or progress.stopping:
            trainer.should_stop = True

    def _expected_seconds(self) -> float:
        """Of a validation before the last, with its sample."""
        closing = self.progress.closing()
        return closing.sample + closing.validation * self.windows.part_tokens / self.progress.data.val_tokens

    def on_validation_batch_end(self, *_: object, **__: object) -> None:
        # The whole split can take longer than a machine waits after SIGTERM.
        self.windows.cancelled = self.progress.signalled()

    def on_validation_epoch_end(self, trainer: Trainer, *_: object) -> None:
        self.progress.validated = not self.windows.cut_short
        if self.progress.signalled():
            self.progress.stopping = trainer.should_stop = True

    def on_validation_start(self, *_: object) -> None:
        self.progress.stopwatch.mark("other")
        self._began = time.perf_counter()
        self.on_validation_batch_end()

    def on_validation_end(self, *_: object) -> None:
        progress, monitoring = self.progress, self.progress.plan.monitoring
        progress.stopwatch.mark("validation")
        self._part_seconds = [*self._part_seconds[-2:], time.perf_counter() - self._began]
        parts = progress.data.val_tokens / self.windows.part_tokens if monitoring.val_whole else 1
        progress.timed["validation"] = parts * statistics.median_low(self._part_seconds)
