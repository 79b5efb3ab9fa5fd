"""Preparing data as a person sees it: a progress bar, then what the data holds."""

import time
from contextlib import closing

from rich import progress as bars

from gptlab.datasets.dataset import DataReport, Dataset
from gptlab.reporting.terminal import LINE_SECONDS, ProgressBar, print_table, quoted
from gptlab.runs.resume import Start
from gptlab.tasks import task_at


class _Stages:
    """A bar on a terminal, and a line now and then when output is piped."""

    def __init__(self) -> None:
        self._bar = ProgressBar(
            bars.BarColumn(bar_width=24), bars.TaskProgressColumn(), bars.TimeRemainingColumn()
        )
        self._stage: str | None = None
        self._printed_at = time.monotonic()

    def __call__(self, stage: str, share: float | None) -> None:
        if self._bar.console.is_interactive:
            if stage != self._stage:
                for task in self._bar.task_ids:
                    self._bar.remove_task(task)
                self._stage = stage
                self._bar.add_task(stage, total=None if share is None else 1.0)
                self._bar.start()
            self._bar.update(self._bar.task_ids[0], completed=share)
        elif time.monotonic() - self._printed_at >= LINE_SECONDS:
            self._printed_at = time.monotonic()
            print(stage + ("" if share is None else f": {min(1, share):.0%}"), flush=True)

    def close(self) -> None:
        if self._stage:
            self._bar.stop()


def data_in_view(start: Start, *, reread: bool = False) -> Dataset:
    with closing(_Stages()) as stages:
        return task_at(start).data(start, stages, reread=reread)


def print_data(report: DataReport, *, cached: bool) -> None:
    print("Found in the cache" if cached else "Prepared")
    for label, line in report.lines.items():
        print(f"  {label:<11}{line}")
    print_example(report)
    if report.table:
        print(f"\n{report.table.title}")
        print_table(report.table.headings, report.table.rows)


def print_example(report: DataReport) -> None:
    if report.example:
        print("An example; the loss falls on what is between « and »\n" + quoted(report.example))
