"""A run's time: where it goes, measured without waiting for the device, and how much of a limit is left."""

import math
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import torch

from gptlab.data.facts import DataFacts
from gptlab.planning.settings import VALIDATION_SPEEDUP, Closing, Plan

Phase = Literal[
    "startup",
    "teacher",
    "data",
    "reference",
    "generation",
    "checker",
    "forward_backward",
    "optimizer",
    "compile",
    "validation",
    "saving",
    "other",
]
TASK_PHASES = ("teacher", "reference", "generation", "checker")  # which only some tasks have

_MOST_PENDING = 4096
_MARGIN = 0.01  # of a time limit, held back for what the estimate of the closing work misses


class Clock:
    """Each `mark` gives the time since the mark before to a phase.

    On CUDA a mark is an event in the device's queue. So the host's work counts only when the device stands
    idle for it, and a loader that keeps ahead of the device costs nothing.
    """

    def __init__(self, plan: Plan, data: DataFacts, started: float | None = None) -> None:
        """`started` is when the whole command began, on the monotonic clock."""
        self._plan, self._data, self._cuda = plan, data, plan.hardware.kind == "cuda"
        self._started, self._earlier_seconds = started or time.monotonic(), 0.0
        self.tokens_per_second: float | None = None  # the steady throughput
        self.timed: dict[str, float] = {}  # fields of `Closing` that have been measured
        self.more_validations: dict[str, float] = {}  # at the end, each as a share of the last one
        self._seconds: defaultdict[Phase, float] = defaultdict(float)
        self.add("teacher", data.teacher_seconds)
        self._pending: list[tuple[Phase, Any]] = []
        self._last: Any = None

    @property
    def running(self) -> bool:
        return self._last is not None

    def start(self) -> None:
        """At the first step. All the time so far that no phase has taken is the start-up."""
        self.add("startup", self.wall_seconds() - sum(self.read().values()))
        self._last = self._now()

    def mark(self, phase: Phase) -> None:
        if self._last is not None:
            self._pending.append((phase, self._now()))
            if len(self._pending) > _MOST_PENDING:
                self.read()

    def add(self, phase: Phase, seconds: float) -> None:
        self._seconds[phase] += seconds

    def read(self) -> dict[Phase, float]:
        """The seconds in each phase so far. This waits for the device."""
        if self._cuda and self._pending:
            self._pending[-1][1].synchronize()
        for phase, moment in self._pending:
            last, self._last = self._last, moment
            self._seconds[phase] += last.elapsed_time(moment) / 1000 if self._cuda else moment - last
        self._pending.clear()
        return defaultdict(float, self._seconds)

    def wall_seconds(self) -> float:
        return self._earlier_seconds + time.monotonic() - self._started

    def closing(self) -> Closing:
        """The plan's estimate, corrected by all that has been measured since."""
        closing = self._plan.closing
        if self.tokens_per_second and self._plan.monitoring.val_whole:
            tokens = self._plan.monitoring.last_val_tokens or self._data.val_tokens
            closing = replace(closing, validation=tokens / VALIDATION_SPEEDUP / self.tokens_per_second)
        closing = replace(closing, **self.timed)
        return replace(closing, validation=(1 + sum(self.more_validations.values())) * closing.validation)

    def spare_seconds(self) -> float:
        """Until the last step must have ended."""
        limit = self._plan.length.max_seconds
        return (1 - _MARGIN) * limit - self.wall_seconds() - self.closing().seconds if limit else math.inf

    def state_dict(self) -> dict[str, Any]:
        return {
            "wall_seconds": self.wall_seconds(),
            "time_split": dict(self.read()),
            "tokens_per_second": self.tokens_per_second,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._earlier_seconds, self.tokens_per_second = state["wall_seconds"], state["tokens_per_second"]
        self._seconds = defaultdict(float, state["time_split"])

    def _now(self) -> Any:
        if not self._cuda:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event
