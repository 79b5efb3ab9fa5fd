"""The learning rate as a share of its peak: a warm-up counted in steps, then a decay over the run."""

import math
from dataclasses import dataclass

from gptlab.config.schema import ScheduleName

COSINE_FLOOR = 0.1


@dataclass(frozen=True, kw_only=True)
class Schedule:
    name: ScheduleName
    warmup_steps: int
    decay_fraction: float

    def rate(self, steps_done: int, share_done: float, start_rate: float = 0.0) -> float:
        """The learning rate of the next step. `share_done` may come from steps or from the clock."""
        warmup = min(1.0, start_rate + (1 - start_rate) * (steps_done + 1) / max(1, self.warmup_steps))
        share_done = min(1.0, share_done)
        if self.name == "linear":
            return min(warmup, (1 - share_done) / self.decay_fraction)
        if self.name == "cosine":
            return min(warmup, COSINE_FLOOR + (1 - COSINE_FLOOR) * (1 + math.cos(math.pi * share_done)) / 2)
        return warmup
