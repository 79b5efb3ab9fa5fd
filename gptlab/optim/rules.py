"""Update rules: what the planner asks of an optimizer, and how it changes weights. No torch is imported.

class SignSGD(UpdateRule):
    def update(self, optimizer, parameters, step):
        for parameter in parameters:
            parameter.sub_(step.lr * parameter.grad.sign())

RULES["sign"] = SignSGD()  # for optim.name=sign
"""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from gptlab.config.schema import OPTIMIZERS, OptimConfig
from gptlab.extras import require

if TYPE_CHECKING:
    from torch import Tensor


ITERATIONS = 5  # of Newton-Schulz, in Muon
STACK_ELEMENTS = 2**24  # bounds Muon's temporary memory, at a size where the products still fill a large GPU
BUNDLE_ELEMENTS = 2**23  # offloaded or 8-bit moments are loaded for this many weights at a time
QUANTIZATION_BLOCK = 256


class Defaults(NamedTuple):
    """A rule's usual learning rates, for pretraining from random weights."""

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


class Optimizer(Protocol):
    """What the optimizer offers to the rule that it calls."""

    def moments(self, parameters: list["Tensor"], name: str) -> AbstractContextManager[list["Tensor"]]:
        """One moment of each parameter, in fp32 on its device. What is written to them is kept."""

    def adamw(self, parameters: list["Tensor"], step: Step, /) -> None: ...

    def muon(self, parameters: list["Tensor"], step: Step, /) -> None: ...


class UpdateRule:
    moments: tuple[str, ...] = ()  # the names of its state's tensors, each of the parameter's shape
    eight_bit = False  # whether the moments are quantized to 8 bits between steps
    counts_steps = False  # whether each parameter's state has a "step"
    # A sync-free rule applies `Step.grad_scale` and `Step.finite` itself, so the host never waits for the
    # device. Any other gets clipped gradients, and is not called when they are not finite.
    sync_free = False
    shardable = False  # whether it can update DTensors, for FSDP and tensor parallelism
    deepspeed = False  # whether DeepSpeed's AdamW does the same
    stock = False  # whether a class of the user's holds the state, which then stays whole on the device
    finetunes = True  # whether a fine-tune may use it
    warmup = (0.1, 500)  # the default warm-up's share of the run, and its most steps
    others: str | None = None  # the name of the rule for all but the blocks' matrices, if that is another

    def update(self, optimizer: Optimizer, parameters: list["Tensor"], step: Step) -> None:
        """Change the parameters in place. `optimizer.moments(parameters, name)` opens their state."""
        raise NotImplementedError

    def defaults(self, d_model: int) -> Defaults:
        lr = 0.002 * (128 / d_model) ** 0.85
        return Defaults(lr, "AdamW's learning rate, which falls with the width", adam_scale=True)

    def require(self, config: OptimConfig) -> None:
        """Raise a UserError if the rule cannot run here."""

    def state_bytes(self, trained_bytes: int, matrix_parameters: int) -> int:
        whole = len(self.moments) * trained_bytes
        return int(whole / 4 * (1 + 4 / QUANTIZATION_BLOCK)) if self.eight_bit else whole

    def workspace_bytes(self, matrix_parameters: int) -> int:
        """The temporary memory of a step."""
        return 0

    def matrix_flops(self, matrix_parameters: int, n_layer: int, d_model: int) -> int:
        """The FLOPs of a step's work on whole matrices, which is split across ranks and then gathered."""
        return 0


class AdamW(UpdateRule):
    moments = ("exp_avg", "exp_avg_sq")
    counts_steps = sync_free = shardable = deepspeed = True

    def update(self, optimizer: Optimizer, parameters: list["Tensor"], step: Step) -> None:
        optimizer.adamw(parameters, step)


class AdamW8bit(AdamW):
    eight_bit = True
    shardable = deepspeed = False

    def require(self, config: OptimConfig) -> None:
        eight_bit_kernels()


class Muon(UpdateRule):
    moments = ("momentum",)
    others = "adamw"
    sync_free = shardable = True
    finetunes = False
    warmup = (0.03, 50)  # short, since there is no second moment to estimate

    def update(self, optimizer: Optimizer, parameters: list["Tensor"], step: Step) -> None:
        optimizer.muon(parameters, step)

    def defaults(self, d_model: int) -> Defaults:
        gain = 2.3 if d_model <= 192 else 1.0  # wider models have not been swept
        return Defaults(0.015, "Muon's learning rate carries across widths", 0.008, short_run_gain=gain)

    def state_bytes(self, trained_bytes: int, matrix_parameters: int) -> int:
        return 2 * trained_bytes - 4 * matrix_parameters  # one moment for a matrix, and two for the rest

    def workspace_bytes(self, matrix_parameters: int) -> int:
        return 20 * min(STACK_ELEMENTS, matrix_parameters)

    def matrix_flops(self, matrix_parameters: int, n_layer: int, d_model: int) -> int:
        return ITERATIONS * d_model * (4 * matrix_parameters + 14 * n_layer * d_model**2)


@dataclass
class Stock(UpdateRule):
    """The class that `optim._target_` names. A plan is made without importing it."""

    target: str
    moments = AdamW.moments  # few classes hold more
    stock = True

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
