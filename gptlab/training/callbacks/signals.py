"""On Ctrl-C or any other stop signal, finish the step and save."""

import os
import signal
from contextlib import ExitStack, suppress

from lightning.pytorch import Callback

from gptlab.processes import call_scheduler_handlers, catching_stop_signals
from gptlab.training.progress import Progress


class StopOnSignal(Callback):
    """Lightning's own handlers save nothing, and exit 0 on SIGTERM."""

    def __init__(self, progress: Progress) -> None:
        self.progress = progress
        self._handlers = ExitStack()

    def on_train_start(self, *_: object) -> None:
        self._received = self._handlers.enter_context(catching_stop_signals(self._on_signal))

    def on_train_end(self, *_: object) -> None:
        self._handlers.close()
        call_scheduler_handlers(self._received)

    def on_exception(self, *_: object) -> None:
        self._handlers.close()

    def _on_signal(self, received: list[int]) -> None:
        if self.progress.own_signal is None and self.progress.team.leads:
            with suppress(OSError):  # not print, which this handler may have interrupted
                os.write(2, b"\nFinishing this step and saving. A second Ctrl-C leaves at once.\n")
        self.progress.own_signal = self.progress.own_signal or received[0]
        if received[-1] == signal.SIGINT and received.count(signal.SIGINT) > 1:
            raise SystemExit(128 + signal.SIGINT)
