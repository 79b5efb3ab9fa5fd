"""Trace a few steady steps with `torch.profiler`."""

import logging
import os
import warnings
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback
from torch.profiler import DeviceType, ProfilerActivity, profile

from gptlab.training.callbacks.throughput import UNSTEADY_STEPS, Throughput
from gptlab.training.module import LanguageModel

log = logging.getLogger(__name__)

STEPS = 3
TOP_OPERATORS = 12


class Profile(Callback):
    def __init__(self, module: LanguageModel, path: Path, clock: Throughput) -> None:
        self.progress, self.path, self.clock = module.progress, path, clock
        self._cuda = module.plan.hardware.kind == "cuda"
        steps = (module.plan.length.max_steps or 2**62) - self.progress.step
        self._first = self.progress.step + max(0, min(UNSTEADY_STEPS, steps - 1))
        self._profiler: profile | None = None

    def on_train_batch_start(self, *_: object) -> None:
        if self.progress.step == self._first:
            with self.clock.paused("other"), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # its advice on schedules, which are not used
                os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it logs its own start and stop
                activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if self._cuda else [])]
                self._profiler = profile(activities=activities)
                self._profiler.start()

    def on_train_batch_end(self, *_: object) -> None:
        progress = self.progress
        done = progress.step - self._first
        if self._profiler and (done == STEPS or progress.last or progress.validating):
            with self.clock.paused("other"):
                self._profiler.stop()
                self._profiler.export_chrome_trace(str(self.path))
                progress.profile = {
                    "trace": str(self.path),
                    "steps": done,
                    "operators": self._top(self._profiler),
                }
            self._profiler = None
        elif progress.last and progress.profile is None:
            log.warning("The run ended before its steady steps, so nothing was profiled. Give it longer.")

    def on_exception(self, *_: object) -> None:
        if self._profiler:
            self._profiler.stop()

    def _top(self, profiler: profile) -> list[dict[str, Any]]:
        kind = DeviceType.CUDA if self._cuda else DeviceType.CPU
        events = [event for event in profiler.key_averages() if event.device_type == kind]
        own = [(e.self_device_time_total if self._cuda else e.self_cpu_time_total, e) for e in events]
        total = sum(microseconds for microseconds, _ in own) or 1
        return [
            {
                "name": event.key,
                "calls": event.count,
                "seconds": microseconds / 1e6,
                "share": microseconds / total,
            }
            for microseconds, event in sorted(own, key=lambda pair: -pair[0])[:TOP_OPERATORS]
        ]
