"""Update rules: what the planner asks of an optimizer, and how it changes weights. No torch is imported.

class SignSGD(UpdateRule):
    def update(self, optimizer, parameters, step):
        for parameter in parameters:
            parameter.sub_(step.lr * parameter.grad.sign())

RULES["sign"] = SignSGD()  # for optim.name=sign
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from gptlab.config.schema import OPTIMIZERS, OptimConfig, ScheduleName
from gptlab.errors import UserError
from gptlab.extras import require

if TYPE_CHECKING:
    from torch import Tensor

    from gptlab.optim.optimizer import GPTOptimizer

ITERATIONS = 5  # of Newton-Schulz, in Muon
STACK_ELEMENTS = 2**24  # bounds Muon's temporary memory, at a size where the products still fill a large GPU
BUNDLE_ELEMENTS = 2**23  # moments that rest elsewhere are brought out for this many weights at a time
QUANTISATION_BLOCK = 256
COSINE_FLOOR = 0.1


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
        """The learning rate of the next step. `share_done` may come from steps or from the clock."""
        warmup = min(1.0, start_rate + (1 - start_rate) * (steps_done + 1) / max(1, self.warmup_steps))
        share_done = min(1.0, share_done)
        if self.name == "linear":
            return min(warmup, (1 - share_done) / self.decay_fraction)
        if self.name == "cosine":
            return min(warmup, COSINE_FLOOR + (1 - COSINE_FLOOR) * (1 + math.cos(math.pi * share_done)) / 2)
        return warmup


class Defaults(NamedTuple):
    """For pretraining from random weights."""

    lr: float
    reason: str
    embedding_lr: float | None = None  # None follows `lr`
    adam_scale: bool = False  # whether the learning rates that are usual for AdamW suit it
    short_run_gain: float = 1.0  # how much higher the learning rates may be in a run of few steps


class Step(NamedTuple):
    """One parameter group's step. Only a `sync_free` rule needs the last two."""

    lr: "Tensor"
    weight_decay: float
    grad_scale: "Tensor"  # what the gradients are still to be divided by, to unscale and clip them
    finite: "Tensor"


class UpdateRule:
    moments: tuple[str, ...] = ()  # the names of its state's tensors, each of the parameter's shape
    eight_bit = False  # whether they rest in 8 bits
    counts_steps = False  # in the state's "step"
    # A sync-free rule applies `Step.grad_scale` and `Step.finite` itself, so the host never waits for the
    # device. Any other gets clipped gradients, and is not called when they are not finite.
    sync_free = False
    shardable = False  # whether it can update DTensors, for FSDP and tensor parallelism
    deepspeed = False  # whether DeepSpeed's AdamW does the same
    stock = False  # whether a class of the user's holds the state, which then stays whole on the device
    finetunes = True
    warmup = (0.1, 500)  # a share of the run, and the most steps
    others: str | None = None  # another rule, for all but the blocks' matrices

    def update(self, optimizer: "GPTOptimizer", parameters: list[Any], step: Step) -> None:
        """Change the parameters in place. `optimizer.moments(parameters, name)` opens their state."""
        raise NotImplementedError

    def defaults(self, d_model: int) -> Defaults:
        lr = 0.002 * (128 / d_model) ** 0.85
        return Defaults(lr, "AdamW's learning rate, which falls with the width", adam_scale=True)

    def require(self, config: OptimConfig) -> None:
        """Raise a UserError if it cannot run here."""

    def state_bytes(self, trained_bytes: int, matrix_parameters: int) -> int:
        whole = len(self.moments) * trained_bytes
        return int(whole / 4 * (1 + 4 / QUANTISATION_BLOCK)) if self.eight_bit else whole

    def workspace_bytes(self, matrix_parameters: int) -> int:
        return 0

    def matrix_flops(self, matrix_parameters: int, n_layer: int, d_model: int) -> int:
        """Of a step's work on whole matrices, which ranks share out and then gather."""
        return 0


class AdamW(UpdateRule):
    moments = ("exp_avg", "exp_avg_sq")
    counts_steps = sync_free = shardable = deepspeed = True

    def update(self, optimizer: "GPTOptimizer", parameters: list[Any], step: Step) -> None:
        optimizer.adamw(parameters, step)


class AdamW8bit(AdamW):
    eight_bit, shardable, deepspeed = True, False, False

    def require(self, config: OptimConfig) -> None:
        eight_bit_kernels()


class Muon(UpdateRule):
    moments, others = ("momentum",), "adamw"
    sync_free, shardable, finetunes = True, True, False
    warmup = (0.03, 50)  # short, since there is no second moment to estimate

    def update(self, optimizer: "GPTOptimizer", parameters: list[Any], step: Step) -> None:
        optimizer.muon(parameters, step)

    def defaults(self, d_model: int) -> Defaults:
        gain = 2.3 if d_model <= 192 else 1.0  # wider models have not been swept
        return Defaults(0.015, "Muon's learning rate carries across widths", 0.008, short_run_gain=gain)

    def state_bytes(self, trained_bytes: int, matrix_parameters: int) -> int:
        return 2 * trained_bytes - 4 * matrix_parameters

    def workspace_bytes(self, matrix_parameters: int) -> int:
        return 20 * min(STACK_ELEMENTS, matrix_parameters)

    def matrix_flops(self, matrix_parameters: int, n_layer: int, d_model: int) -> int:
        return ITERATIONS * d_model * (4 * matrix_parameters + 14 * n_layer * d_model**2)


@dataclass
class Stock(UpdateRule):
    """The class that `optim._target_` names. A plan is made without importing it."""

    target: str
    moments, stock = AdamW.moments, True  # few classes hold more

    def defaults(self, d_model: int) -> Defaults:
        name = self.target.rpartition(".")[2]
        usual = {"SGD": 0.1, "ASGD": 0.1, "Adadelta": 1.0, "Adafactor": 0.01, "Adagrad": 0.01}.get(name)
        return Defaults(usual, f"usual for {name}") if usual else super().defaults(d_model)

    def require(self, config: OptimConfig) -> None:
        from gptlab.optim.stock import try_out

        try_out(config)


RULES: dict[str, UpdateRule] = OPTIMIZERS  # one dict, so that optim.name takes whatever is added
RULES.update(muon=Muon(), adamw=AdamW(), adamw8bit=AdamW8bit())


def rule_for(name: str) -> UpdateRule:
    """`name` is `OptimConfig.rule_name` or `OptimizerSettings.name`."""
    return RULES.get(name) or Stock(name)


def eight_bit_kernels() -> Any:
    return require("bitsandbytes.functional", "optim=adamw8bit", extra="8bit")
