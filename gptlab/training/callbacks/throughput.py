"""Time the steps, and start the row of each step that is logged."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from lightning.pytorch import Callback

from gptlab.hardware.meters import GpuSensors, memory_bytes, peak_memory_bytes, synchronize
from gptlab.training.module import LanguageModel
from gptlab.training.replay import PLAIN_CALLS
from gptlab.training.stopwatch import Phase

# These steps compile, tune kernels and record graphs, so the steady rate leaves them out.
UNSTEADY_STEPS = PLAIN_CALLS + 1
_SENSOR_SECONDS = 1.0  # NVML takes milliseconds, while the GPU stands idle


class Throughput(Callback):
    """The clock runs on between steps, so it covers waiting for data and logging too."""

    def __init__(self, module: LanguageModel) -> None:
        self.module, self.progress = module, module.progress
        self._resumed_at = 0.0
        self._first_step = self.progress.step
        self._steady_from = self._row_from = (self.progress.tokens, self.progress.train_seconds)
        self._readings: dict[str, float] = {}
        self._read_at = 0.0
        self._before: dict[Phase, float] = {}
        self._unsteady: dict[Phase, float] = {}

    def on_train_start(self, *_: object) -> None:
        stopwatch = self.progress.stopwatch
        self._sensors = GpuSensors(self.module.device)
        self._resumed_at, self._before = time.perf_counter(), stopwatch.read()
        stopwatch.add("startup", self.progress.wall_seconds() - sum(self._before.values()))
        stopwatch.start()

    def on_train_batch_end(self, *_: object, **__: object) -> None:
        progress = self.progress
        if progress.unfinished_row:
            progress.row = progress.unfinished_row
            return
        unsteady = progress.step - self._first_step <= UNSTEADY_STEPS
        logged = (
            progress.step % progress.plan.monitoring.log_every == 0 or progress.validating or progress.last
        )
        if logged or unsteady or progress.stopping:
            self._read_clock()
        if unsteady and not (progress.last or progress.stopping):
            self._steady_from, self._unsteady = (
                (progress.tokens, progress.train_seconds),
                progress.stopwatch.read(),
            )
        elif logged or progress.stopping:
            progress.tokens_per_second = self._rate_since(self._steady_from)
        if logged:
            progress.row = self._new_row()

    def on_train_batch_start(self, *_: object, **__: object) -> None:
        if self.progress.validating:  # the step before was followed by a validation, which is not training
            self._resumed_at = time.perf_counter()
            self.progress.validating = False

    def on_train_end(self, *_: object) -> None:
        progress = self.progress
        most = progress.team.most(progress.peak_memory_bytes(), self.module.optimizer.held_bytes())
        progress.earlier_peak_bytes, progress.held_bytes = map(int, most)
        self._tell_compiling_apart()

    def _tell_compiling_apart(self) -> None:
        """It happens inside the first steps, and is what they took beyond the others."""
        progress, run = self.progress, self.progress.plan.execution
        if not (run.compile or run.cuda_graphs):
            return
        steps, seconds = progress.step - self._first_step, progress.stopwatch.read()
        first = min(UNSTEADY_STEPS, steps - 1)
        for phase in ("forward_backward", "optimizer"):
            steady = (seconds[phase] - self._unsteady[phase]) / (steps - first) if first > 0 else 0
            excess = max(0.0, seconds[phase] - self._before[phase] - steps * steady)
            progress.stopwatch.add(phase, -excess)
            progress.stopwatch.add("compile", excess)

    @contextmanager
    def paused(self, phase: Phase) -> Iterator[None]:
        """Leave the time spent inside out of the training time, and give it to `phase`."""
        if not self.progress.validating:
            self._read_clock()
        self.progress.stopwatch.mark("other")
        try:
            yield
        finally:
            self.progress.stopwatch.mark(phase)
            self._resumed_at = time.perf_counter()

    def _read_clock(self) -> None:
        synchronize(self.module.device)
        now = time.perf_counter()
        self.progress.train_seconds += now - self._resumed_at
        self._resumed_at = now

    def _rate_since(self, mark: tuple[int, float]) -> float:
        return (self.progress.tokens - mark[0]) / (self.progress.train_seconds - mark[1])

    def _new_row(self) -> dict[str, float]:
        module, progress, plan = self.module, self.progress, self.progress.plan
        steady = self._steady_from[0] < progress.tokens
        rate = self._rate_since(max(self._row_from, self._steady_from) if steady else self._row_from)
        self._row_from = (progress.tokens, progress.train_seconds)
        if time.monotonic() - self._read_at > _SENSOR_SECONDS:
            self._readings, self._read_at = self._sensors.read(), time.monotonic()
        progress.train_loss = module.train_loss.take()
        progress.skipped_steps = int(module.optimizer.skipped_steps)
        return {
            "step": progress.step,
            "tokens": progress.tokens,
            "epochs": progress.epochs,
            "seconds": progress.train_seconds,
            "train_loss": progress.train_loss,
            "lr": progress.rate * plan.optimizer.lr,
            "grad_norm": float(module.optimizer.grad_norm),
            "tokens_per_second": rate,
            "samples_per_second": rate / plan.model.sequence_tokens,
            "epoch_seconds": progress.epoch_sequences * plan.model.sequence_tokens / rate,
            "mfu": plan.mfu(rate),
            "memory_bytes": memory_bytes(module.device),
            "peak_memory_bytes": peak_memory_bytes(module.device),
            "skipped_steps": progress.skipped_steps,
            "unix_time": time.time(),
            **self._readings,
        }
