"""A run as it goes: its plan as a checklist, then a bar on a terminal, or plain lines in a pipe."""

import logging
import time

from rich import progress as bars

from gptlab.reporting.checklist import plan_lines
from gptlab.reporting.data import print_example
from gptlab.reporting.figures import metric_figures
from gptlab.reporting.terminal import LINE_SECONDS, ProgressBar
from gptlab.runs.resume import is_complete
from gptlab.training.callbacks.control import AfterStep
from gptlab.training.callbacks.metrics import Metrics
from gptlab.training.run import Run
from gptlab.units import format_bytes, format_count, format_duration

log = logging.getLogger(__name__)


def print_checklist(run: Run) -> None:
    plan, step = run.module.plan, run.progress["step"] if run.progress else 0
    if is_complete(plan, run.progress):
        print(f"{run.folder.path} has already finished. A train.max_steps above {step:,} would extend it.")
        return
    print_example(report := run.data.data.describe())
    lines = {
        **report.checklist,
        **plan_lines(plan),
        "estimate": f"{format_bytes(plan.memory_bytes)} of {format_bytes(plan.capacity_bytes)}, "
        f"{format_count(plan.tokens_per_second)} tokens/s, {format_duration(plan.seconds)}",
        "folder": f"{run.folder.path} (plan.json has every reason)",
    }
    if plan.trial:
        print("Plan for a SHORT TRIAL")
    else:
        print(f"Plan, resuming after step {step:,}" if step else "Plan")
    for label, line in lines.items():
        print(f"  - {label:<10}{line}", flush=True)
    for warning in plan.warnings:
        log.warning(warning)


class LiveProgress(AfterStep):
    def __init__(self, metrics: Metrics) -> None:
        super().__init__(metrics.control)
        self.metrics = metrics
        self._bar: bars.Progress | None = None
        self._printed_at = 0.0

    def on_train_start(self, *_: object) -> None:
        opening = "Compiling, then training" if self.module.plan.execution.compile else "Training"
        if not (bar := ProgressBar(bars.BarColumn(bar_width=16))).console.is_interactive:
            print(opening, flush=True)
            return
        self._bar = bar
        self._task = self._bar.add_task(opening, total=1.0)
        self._bar.start()

    def after_step(self) -> None:
        if self._bar:
            self._bar.update(self._task, completed=self.module.share_done(), description=self._status())
        line_due = not self._bar and self.metrics.row and time.monotonic() - self._printed_at >= LINE_SECONDS
        if self.control.validating or line_due:
            self._printed_at = time.monotonic()
            print(self._status(with_validation=self.module.validated), flush=True)

    def on_train_end(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    def on_exception(self, *_: object) -> None:
        self.on_train_end()

    def _status(self, *, with_validation: bool = False) -> str:
        module, counters, length = self.module, self.module.counters, self.module.plan.length
        throughput, seconds_left = module.clock.tokens_per_second, []
        by_steps = length.max_steps and not module.plan.may_end_early
        parts = [f"step {counters.step:,}" + (f"/{length.max_steps:,}" if by_steps else "")]
        objective = next((metric for metric in module.record.metrics if metric.is_objective), None)
        if (loss := self.metrics.train_loss) is not None:
            parts.append(f"{objective.label} {0 - loss:.3f}" if objective else f"loss {loss:.3f}")
        if with_validation:
            parts.append("val" if objective else f"val {counters.val_loss:.3f}")
            for figure in metric_figures(module.record.metrics):
                if shown := figure.shown(module.val_figures):
                    parts.append(f"{figure.label} {shown}")
        parts.append(f"lr {module.position.lr_share * module.plan.optimizer.lr:.2g}")
        if throughput:
            parts.append(f"{format_count(throughput)} tokens/s")
        if throughput and length.max_steps:
            seconds_left.append(
                (length.max_steps - counters.step) * counters.tokens / counters.step / throughput
            )
        if length.max_seconds:
            seconds_left.append(max(0.0, length.max_seconds - module.clock.wall_seconds()))
        if seconds_left and not module.position.at_end:
            parts.append(f"{format_duration(min(seconds_left))} left")
        return "  ".join(parts)
