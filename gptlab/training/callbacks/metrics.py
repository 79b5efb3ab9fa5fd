"""Measure the steps: their throughput, the row of each logged step, and a trace for `train.profile`."""

import logging
import os
import time
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Callback
from torch.profiler import DeviceType, ProfilerActivity, profile

from gptlab.hardware.detect import GpuSensors, memory_bytes, peak_memory_bytes, synchronize
from gptlab.runs.checkpoints import METRICS_KEY
from gptlab.training.callbacks.control import AfterStep, Control, check_gradients
from gptlab.training.clock import Phase
from gptlab.training.summary import measured_mfu

log = logging.getLogger(__name__)

# These steps compile and tune kernels, so the steady throughput leaves them out, as it does recording.
UNSTEADY_STEPS = 3
PROFILED_STEPS, TOP_OPERATORS = 3, 12
_SENSOR_SECONDS = 1.0  # NVML takes milliseconds, while the GPU stands idle


class _Mark(NamedTuple):
    """A point in the run, from which throughput can be measured."""

    tokens: int
    train_seconds: float  # without the time that recording CUDA graphs took


class Metrics(AfterStep):
    """Times the steps, and logs their rows. The training time covers waiting for data and logging too."""

    state_key = METRICS_KEY

    def __init__(self, control: Control) -> None:
        super().__init__(control)
        self.row: dict[str, float] | None = None  # of the step that has just ended, if it is logged
        self.train_loss: float | None = None  # of the latest row
        self.train_seconds, self.peak_bytes = 0.0, 0
        self.state_bytes: int | None = None  # of parameters and moments, on the rank with the most
        self._readings: dict[str, float] = {}
        self._read_at = 0.0
        self._resumed_at: float | None = None
        self._unsteady: dict[Phase, float] = defaultdict(float)

    def state_dict(self) -> dict[str, Any]:
        peak = max(self.peak_bytes, peak_memory_bytes(torch.device(self.module.plan.hardware.kind)))
        memory = {"peak_memory_bytes": peak, "state_bytes": self.state_bytes}
        return {"row": self.row, "train_loss": self.train_loss, "train_seconds": self.train_seconds, **memory}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.row, self.train_loss = state_dict["row"], state_dict["train_loss"]
        self.train_seconds, self.peak_bytes = state_dict["train_seconds"], state_dict["peak_memory_bytes"]

    def on_train_start(self, *_: object) -> None:
        counters, self._sensors = self.module.counters, GpuSensors(self.module.device)
        self._first_step, self._before = counters.step, self.module.clock.read()
        self.train_seconds += self.module.fast_paths.check_seconds  # that check compiles and records
        if not counters.step:
            self.train_seconds += self._before["teacher"]
        self._steady_from = self._row_from = self._mark()
        self._resumed_at = None if self.control.validating else time.perf_counter()

    def on_train_batch_start(self, *_: object, **__: object) -> None:
        self._resumed_at = self._resumed_at or time.perf_counter()

    def on_train_batch_end(self, *_: object, **__: object) -> None:
        module, control, step = self.module, self.control, self.module.counters.step
        unsteady = step - self._first_step <= UNSTEADY_STEPS
        logged = step % module.plan.monitoring.log_every == 0 or control.validating
        if logged or unsteady or control.stop_signal:
            self._read_time()
        if unsteady and not (module.position.at_end or control.stop_signal):
            self._steady_from = self._mark()
            self._unsteady = module.clock.read()
        elif logged or control.stop_signal:
            module.clock.tokens_per_second = self._throughput_since(self._steady_from)
        self.row = self._new_row() if logged else None
        if control.validating:  # the time of a validation is not training time
            self._resumed_at = None
        super().on_train_batch_end()

    def after_step(self) -> None:
        module, val_loss = self.module, self.module.counters.val_loss
        if self.row is None:
            return
        if module.validated and val_loss is not None:
            self.row |= {"val_loss": val_loss, **module.val_figures}
            if (bits := module.record.data.bits_per_byte(val_loss)) is not None:
                self.row["val_bits_per_byte"] = bits
        # For the user's callbacks to monitor. `self.log` would cost a step several times as much.
        module.trainer.callback_metrics["train_loss"] = torch.tensor(self.row["train_loss"])
        for logger in module.loggers:
            logger.log_metrics(self.row, module.counters.step)
        check_gradients(module)  # the host has just waited for the device, so this costs no wait

    def on_train_end(self, *_: object) -> None:
        peak_bytes, state_bytes = self.state_dict()["peak_memory_bytes"], self.module.optimizer.held_bytes()
        self.peak_bytes, self.state_bytes = map(int, self.module.group.max(peak_bytes, state_bytes))
        self._tell_compiling_apart()

    def _tell_compiling_apart(self) -> None:
        """Compiling happens inside the first steps, so its time is what they took beyond steady ones."""
        clock, run = self.module.clock, self.module.plan.execution
        if not run.compile:
            return
        steps, seconds = self.module.counters.step - self._first_step, clock.read()
        first = min(UNSTEADY_STEPS, steps - 1)
        for phase in ("forward_backward", "optimizer"):
            steady = (seconds[phase] - self._unsteady[phase]) / (steps - first) if first > 0 else 0
            excess = max(0.0, seconds[phase] - self._before[phase] - steps * steady)
            clock.add(phase, -excess)
            clock.add("compile", excess)

    @contextmanager
    def paused(self, phase: Phase) -> Iterator[None]:
        """Leave the time spent inside out of the training time, and give it to `phase`."""
        self._read_time()
        self.module.clock.mark("other")
        try:
            yield
        finally:
            self.module.clock.mark(phase)
            self._resumed_at = self._resumed_at and time.perf_counter()

    def _read_time(self) -> None:
        if self._resumed_at:
            synchronize(self.module.device)
            now = time.perf_counter()
            self.train_seconds, self._resumed_at = self.train_seconds + now - self._resumed_at, now

    def _mark(self) -> _Mark:
        return _Mark(self.module.counters.tokens, self.train_seconds - self.module.recording_seconds)

    def _throughput_since(self, mark: _Mark) -> float:
        now = self._mark()
        return (now.tokens - mark.tokens) / (now.train_seconds - mark.train_seconds)

    def _new_row(self) -> dict[str, float]:
        module, counters, plan = self.module, self.module.counters, self.module.plan
        steady = self._steady_from.tokens < counters.tokens
        rate = self._throughput_since(max(self._row_from, self._steady_from) if steady else self._row_from)
        self._row_from = self._mark()
        if time.monotonic() - self._read_at > _SENSOR_SECONDS:
            self._readings, self._read_at = self._sensors.read(), time.monotonic()
        self.train_loss, samples = module.train_loss.take(), rate / plan.model.workload.mean_tokens
        return {
            "step": counters.step,
            "tokens": counters.tokens,
            "epochs": module.epochs,
            "seconds": self.train_seconds,
            "train_loss": self.train_loss,
            **module.take_figures("train"),
            "lr": module.position.lr_share * plan.optimizer.lr,
            "grad_norm": float(module.optimizer.grad_norm),
            "tokens_per_second": rate,
            "samples_per_second": samples,
            "epoch_seconds": module.record.data.epoch_sequences(plan.seq_len) / samples,
            "mfu": measured_mfu(plan, module.record.data, rate, counters.saved_tokens / counters.tokens),
            "memory_bytes": memory_bytes(module.device),
            "peak_memory_bytes": peak_memory_bytes(module.device),
            "skipped_steps": int(module.optimizer.skipped_steps),
            "unix_time": time.time(),
            **self._readings,
        }


class Profile(Callback):
    """Traces a few steady steps with `torch.profiler`."""

    def __init__(self, metrics: Metrics, path: Path) -> None:
        self.module, self.metrics, self.path = metrics.module, metrics, path
        self.result: dict[str, Any] | None = None
        self._cuda = self.module.plan.hardware.kind == "cuda"
        self._profiler: profile | None = None

    def on_train_start(self, *_: object) -> None:
        step, last = self.module.counters.step, self.module.plan.length.max_steps or 2**62
        self._first = step + max(0, min(UNSTEADY_STEPS, last - step - 1))

    def on_train_batch_start(self, *_: object) -> None:
        if self.module.counters.step == self._first:
            with self.metrics.paused("other"), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # the profiler warns about schedules, which are not used
                os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or Kineto logs its start and stop
                activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if self._cuda else [])]
                self._profiler = profile(activities=activities)
                self._profiler.start()

    def on_train_batch_end(self, *_: object) -> None:
        done = self.module.counters.step - self._first
        if self._profiler and (done == PROFILED_STEPS or self.metrics.control.validating):
            with self.metrics.paused("other"):
                self._profiler.stop()
                self._profiler.export_chrome_trace(str(self.path))
                self.result = {"trace": str(self.path), "steps": done, "operators": self._top(self._profiler)}
            self._profiler = None
        elif self.module.position.at_end and self.result is None:
            log.warning("The run ended before its steady steps, so nothing was profiled. Give it longer.")

    def on_exception(self, *_: object) -> None:
        if self._profiler:
            self._profiler.stop()

    def _top(self, profiler: profile) -> list[dict[str, Any]]:
        kind = DeviceType.CUDA if self._cuda else DeviceType.CPU
        events = [event for event in profiler.key_averages() if event.device_type == kind]
        operators = []
        for event in events:
            microseconds = event.self_device_time_total if self._cuda else event.self_cpu_time_total
            operators.append({"name": event.key, "calls": event.count, "seconds": microseconds / 1e6})
        total_seconds = sum(operator["seconds"] for operator in operators) or 1
        top = sorted(operators, key=lambda operator: -operator["seconds"])[:TOP_OPERATORS]
        return [operator | {"share": operator["seconds"] / total_seconds} for operator in top]
