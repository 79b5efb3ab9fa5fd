"""On Ctrl-C, SIGTERM or a closed terminal, finish the step and save."""

import os
import signal
import sys
import threading
from contextlib import suppress
from typing import Any

from lightning.pytorch import Callback

from gptlab.training.progress import Progress


class StopOnSignal(Callback):
    """Lightning's own handlers save nothing, and exit 0 on SIGTERM."""

    def __init__(self, progress: Progress) -> None:
        self.progress = progress
        self._previous: dict[int, Any] = {}
        self._interrupts = 0

    def on_train_start(self, *_: object) -> None:
        if threading.current_thread() is threading.main_thread():
            numbers = [signal.SIGINT, signal.SIGTERM]
            if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as by nohup
                numbers.append(signal.SIGHUP)
            self._previous = {number: signal.signal(number, self._on_signal) for number in numbers}

    def on_train_end(self, *_: object) -> None:
        while self._previous:
            signal.signal(*self._previous.popitem())

    def on_exception(self, *_: object) -> None:
        self.on_train_end()

    def _on_signal(self, number: int, _frame: object) -> None:
        if self.progress.own_signal is None and self.progress.team.leads:
            with suppress(OSError):  # not print, which this handler may have interrupted
                os.write(2, b"\nFinishing this step and saving. A second Ctrl-C leaves at once.\n")
        self.progress.own_signal = self.progress.own_signal or number
        self._interrupts += number == signal.SIGINT
        if self._interrupts > 1:
            raise SystemExit(128 + signal.SIGINT)
