"""What a plan settles for the optimizer: its hyperparameters, and the schedule of its learning rate."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from gptlab.config.schema import OptimConfig, ScheduleName
from gptlab.errors import UserError

COSINE_FLOOR = 0.1  # the share of the peak that a cosine schedule ends at


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings:
    name: str  # of a rule, or the dotted name of a stock class
    lr: float
    embedding_lr: float
    weight_decay: float
    momentum: float
    betas: tuple[float, float]
    clip: float
    quick_muon: bool = False
    arguments: Mapping[str, Any] = field(default_factory=dict, hash=False)  # for a stock class

    @classmethod
    def of(cls, config: OptimConfig, **settled: Any) -> Self:
        """A stock class is also handed `optim.momentum` and the betas, if they were set."""
        betas, arguments = (config.beta1, config.beta2), dict(config.arguments)
        if config._target_ and config.momentum != "auto":
            arguments["momentum"] = config.momentum
        changed = config._target_ and betas != (OptimConfig.beta1, OptimConfig.beta2)
        if changed and arguments.setdefault("betas", [*betas]) != [*betas]:
            raise UserError("optim.betas differs from optim.beta1 and optim.beta2. Give one or the other.")
        return cls(name=config.rule_name, betas=betas, arguments=arguments, **settled)


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """The learning rate as a share of its peak: a warm-up counted in steps, then a decay over the run."""

    name: ScheduleName
    warmup_steps: int
    decay_fraction: float

    def rate(self, steps_done: int, share_done: float, start_rate: float = 0.0) -> float:
        """The next step's share of the peak. `share_done` may come from steps or from the clock."""
        warmup = min(1.0, start_rate + (1 - start_rate) * (steps_done + 1) / max(1, self.warmup_steps))
        share_done = min(1.0, share_done)
        if self.name == "linear":
            return min(warmup, (1 - share_done) / self.decay_fraction)
        if self.name == "cosine":
            return min(warmup, COSINE_FLOOR + (1 - COSINE_FLOOR) * (1 + math.cos(math.pi * share_done)) / 2)
        return warmup
