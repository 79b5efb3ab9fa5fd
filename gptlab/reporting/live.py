"""A run's progress: a bar on a terminal, and plain lines when output is piped."""

import sys
import time

from rich import progress as bars
from rich.console import Console

from gptlab.reporting.terminal import LINE_SECONDS
from gptlab.training.callbacks.base import AfterStep
from gptlab.training.module import LanguageModel
from gptlab.units import format_count, format_duration


class LiveProgress(AfterStep):
    def __init__(self, module: LanguageModel) -> None:
        super().__init__(module)
        self._bar: bars.Progress | None = None
        self._printed_at = 0.0

    def on_train_start(self, *_: object) -> None:
        opening = "Compiling, then training" if self.progress.plan.execution.compile else "Training"
        console = Console(file=sys.stdout)
        if not (sys.stdout.isatty() and console.is_interactive):
            print(opening, flush=True)
            return
        columns = bars.BarColumn(bar_width=16), bars.TextColumn("{task.description}", markup=False)
        self._bar = bars.Progress(*columns, console=console, transient=True, refresh_per_second=4)
        self._task = self._bar.add_task(opening, total=1.0)
        self._bar.start()

    def after_step(self) -> None:
        progress = self.progress
        if self._bar:
            self._bar.update(self._task, completed=progress.share_done(), description=self._status())
        line_due = not self._bar and progress.row and time.monotonic() - self._printed_at >= LINE_SECONDS
        if progress.validating or line_due:
            self._printed_at = time.monotonic()
            print(self._status(with_validation=progress.validated), flush=True)

    def on_train_end(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    def on_exception(self, *_: object) -> None:
        self.on_train_end()

    def _status(self, *, with_validation: bool = False) -> str:
        progress = self.progress
        total, left = progress.plan.length.max_steps, progress.seconds_left()
        parts = [f"step {progress.step:,}" + (f"/{total:,}" if total else "")]
        if progress.train_loss is not None:
            parts.append(f"loss {progress.train_loss:.3f}")
        if with_validation:
            parts.append(f"val {progress.val_loss:.3f}")
        parts.append(f"lr {progress.rate * progress.plan.optimizer.lr:.2g}")
        if progress.tokens_per_second:
            parts.append(f"{format_count(progress.tokens_per_second)} tokens/s")
        if left is not None and not progress.last:
            parts.append(f"{format_duration(left)} left")
        return "  ".join(parts)
