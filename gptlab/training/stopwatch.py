"""Where a run's time goes, measured without making the host wait for the device."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, Generic, Literal, TypeVar

import torch

Phase = Literal[
    "startup", "data", "forward_backward", "optimizer", "compile", "validation", "saving", "other"
]
T = TypeVar("T")

_MOST_PENDING = 4096


class Stopwatch:
    """Each `mark` gives the time since the mark before to a phase.

    On CUDA a mark is an event in the device's queue. So the host's work counts only when the device stands
    idle for it, and a loader that keeps ahead of the device costs nothing.
    """

    def __init__(self, device: str) -> None:
        self._cuda = device == "cuda"
        self._seconds: defaultdict[Phase, float] = defaultdict(float)
        self._pending: list[tuple[Phase, Any]] = []
        self._last: Any = None

    def start(self) -> None:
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
            self._seconds[phase] += (
                self._last.elapsed_time(moment) / 1000 if self._cuda else moment - self._last
            )
            self._last = moment
        self._pending.clear()
        return defaultdict(float, self._seconds)

    def _now(self) -> Any:
        if not self._cuda:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event


class Timed(Generic[T]):
    """A loader whose waits are marked."""

    def __init__(self, loader: Iterable[T], length: int, stopwatch: Stopwatch) -> None:
        self._loader, self._length, self._stopwatch = loader, length, stopwatch

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[T]:
        return self._timed(iter(self._loader))  # which starts the workers now, as part of the start-up

    def _timed(self, batches: Iterator[T]) -> Iterator[T]:
        self._stopwatch.mark("other")
        for batch in batches:
            self._stopwatch.mark("data")
            yield batch
            self._stopwatch.mark("other")
