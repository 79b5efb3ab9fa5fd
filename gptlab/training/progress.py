"""How far a run has come. The module and the callbacks share one `Progress`."""

import math
import time
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch

from gptlab.data.tokens import DataFacts
from gptlab.hardware.meters import peak_memory_bytes
from gptlab.parallel.team import Team
from gptlab.planning.settings import VALIDATION_SPEEDUP, Cadence, Closing, Plan
from gptlab.training.stopwatch import Stopwatch

_MARGIN = 0.01  # of a time limit, held back for what the estimate of the closing work misses
_REWARM_STEPS = 20
_SAVED = (
    *("best_loss", "stale_validations", "before", "answers"),
    *(
        "step",
        "sequences",
        "tokens",
        "train_seconds",
        "tokens_per_second",
        "rate",
        "clock_share",
        "start_step",
    ),
    *(
        "start_rate",
        "memory_retries",
        "skipped_steps",
        "train_loss",
        "val_loss",
        "val_part_loss",
        "last_sample",
    ),
)


@dataclass
class Progress:
    plan: Plan  # running out of memory replaces it with a lighter one
    data: DataFacts
    started: float = field(default_factory=time.monotonic)  # of the whole command
    team: Team = field(default_factory=Team)
    step: int = 0
    sequences: int = 0
    tokens: int = 0
    train_seconds: float = 0.0
    tokens_per_second: float | None = None  # the steady rate
    rate: float = 0.0  # the last step's learning rate, as a share of the peak
    clock_share: float = 0.0  # how much of the schedule the clock has used up
    memory_retries: int = 0
    skipped_steps: int = 0  # as of the last logged row or save
    own_signal: int | None = None  # that this process has received
    stop_signal: int | None = None  # that all ranks know of
    clock: float = 0.0  # rank 0's monotonic time after the last step
    held_bytes: int | None = None  # of parameters and moments, on the rank with the most
    # Where the schedule starts from: the run's start, or the last change of its length.
    start_step: int = 0
    start_rate: float = 0.0
    earlier_peak_bytes: int = 0
    unfinished_row: dict[str, float] | None = None  # of a last step whose validation was cut short

    # About the step that has just ended.
    last: bool = False
    stopping: bool = False  # for a signal
    validating: bool = False
    validated: bool = False
    row: dict[str, float] | None = None  # its metrics, if it is logged
    sample: str | None = None

    # The most recent of each.
    train_loss: float | None = None
    val_loss: float | None = None
    val_part_loss: float | None = None
    last_sample: str | None = None
    best_loss: float | None = None
    stale_validations: int = 0  # since the best
    before: dict[str, Any] | None = None  # a fine-tune's loss and answers before its first step
    answers: list[dict[str, Any]] | None = None
    profile: dict[str, Any] | None = None
    timed: dict[str, float] = field(default_factory=dict)  # fields of `Closing` that have been measured

    _step_ended: float | None = None
    _passed_before: float = 0.0

    def __post_init__(self) -> None:
        self.stopwatch = Stopwatch(self.plan.hardware.kind)
        self.epoch_sequences = self.data.epoch_sequences(self.plan.seq_len)

    @property
    def epochs(self) -> float:
        return self.sequences / self.epoch_sequences

    def wall_seconds(self) -> float:
        return time.monotonic() - self.started

    def advance(self, sequences: int, tokens: int) -> None:
        self.step += 1
        self.sequences += sequences
        self.tokens += tokens
        if self.plan.length.max_seconds:
            self._follow_clock(tokens)
        self.last = self.share_done() >= 1
        self.validating, self.validated, self.row, self.sample = False, False, None, None

    def agree(self) -> None:
        """After a step, so that all ranks do the same next: any one's signal counts, and rank 0's clock."""
        timed = (time.monotonic(), self.clock_share, self.last) if self.team.leads else (-math.inf,) * 3
        number, self.clock, self.clock_share, last = self.team.most(self.own_signal or 0, *timed)
        self.stop_signal, self.last = int(number) or None, bool(last)

    def signalled(self) -> bool:
        """Whether any rank has been, by now. All must ask."""
        self.stop_signal = int(self.team.most(self.own_signal or 0)[0]) or None
        return self.stop_signal is not None

    @property
    def finished(self) -> bool:
        return self.last and self.validated

    def share_done(self) -> float:
        """Of the schedule."""
        steps = self.plan.length.max_steps
        return max(
            self.clock_share, (self.step - self.start_step) / (steps - self.start_step) if steps else 0.0
        )

    def next_rate(self) -> float:
        schedule = self.plan.schedule
        if self.start_step:  # a short run's warm-up is too abrupt for weights that have settled
            room = (self.plan.length.max_steps or 2**62) - self.start_step
            schedule = replace(
                schedule, warmup_steps=max(schedule.warmup_steps, min(_REWARM_STEPS, room // 5))
            )
        return schedule.rate(self.step - self.start_step, self.share_done(), self.start_rate)

    def peak_memory_bytes(self) -> int:
        return max(self.earlier_peak_bytes, peak_memory_bytes(torch.device(self.plan.hardware.kind)))

    def state(self) -> dict[str, Any]:
        return {
            **{name: getattr(self, name) for name in _SAVED},
            "last": self.last,
            "finished": self.finished,
            "row": self.row,
            "length": asdict(self.plan.length),
            "wall_seconds": self.wall_seconds(),
            "time_split": dict(self.stopwatch.read()),
            "peak_memory_bytes": self.peak_memory_bytes(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        for name in _SAVED:
            setattr(self, name, state.get(name, getattr(self, name)))
        self.started -= state["wall_seconds"]
        self.earlier_peak_bytes = state["peak_memory_bytes"]
        for phase, seconds in state["time_split"].items():
            self.stopwatch.add(phase, seconds)
        if state["length"] != asdict(self.plan.length):
            self.start_step, self.start_rate, self.clock_share = self.step, self.rate, 0.0
            self.stale_validations = 0
        elif state["last"]:
            self.unfinished_row = state["row"]

    def closing(self) -> Closing:
        """The plan's estimate, corrected by all that has been measured since."""
        closing = self.plan.closing
        if self.tokens_per_second and self.plan.monitoring.val_whole:
            closing = replace(
                closing, validation=self.data.val_tokens / VALIDATION_SPEEDUP / self.tokens_per_second
            )
        return replace(closing, **self.timed)

    def spare_seconds(self) -> float:
        """Until the last step must have ended."""
        limit = self.plan.length.max_seconds
        return (1 - _MARGIN) * limit - self.wall_seconds() - self.closing().seconds if limit else float("inf")

    def seconds_left(self) -> float | None:
        length, left = self.plan.length, []
        if length.max_steps and self.tokens_per_second:
            left.append((length.max_steps - self.step) * self.tokens / self.step / self.tokens_per_second)
        if length.max_seconds:
            left.append(max(0.0, length.max_seconds - self.wall_seconds()))
        return min(left, default=None)

    def _follow_clock(self, step_tokens: int) -> None:
        """Spread what is left of the schedule over the time that is left, so that it never runs backwards."""
        now, spare = time.monotonic(), self.spare_seconds()
        passed = 0.0 if self._step_ended is None else now - self._step_ended
        # The shorter of the last two, since one may have held a validation or a save.
        next_step = max(min(passed, self._passed_before), step_tokens / (self.tokens_per_second or math.inf))
        if spare <= next_step:
            self.clock_share = 1.0
        else:  # start-up and compiling use up time, but none of the schedule
            self.clock_share += (1 - self.clock_share) * passed / (passed + spare)
        self._step_ended, self._passed_before = now, passed


class Alarm:
    """Says when a cadence is due. Ask it once after every step."""

    def __init__(self, cadence: Cadence, progress: Progress) -> None:
        self._cadence, self._progress = cadence, progress
        self._rang_at: float | None = None
        self._periods = self._whole_periods()

    def due(self) -> bool:
        cadence, now, periods = self._cadence, self._progress.clock, self._whole_periods()
        self._rang_at = self._rang_at or now
        due = (
            (cadence.steps is not None and self._progress.step % cadence.steps == 0)
            or (cadence.seconds is not None and now - self._rang_at >= cadence.seconds)
            or periods > self._periods
        )
        self._periods = periods
        if due:
            self._rang_at = now
        return due

    def _whole_periods(self) -> int:
        return int(self._progress.epochs / self._cadence.epochs + 1e-9) if self._cadence.epochs else 0
