"""How a step's work is done on the devices. This file has one device; the others build on it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from gptlab.data.examples import ExampleBatch
from gptlab.data.packing import Pack
from gptlab.hf.tunable import Tunable
from gptlab.model.gpt import GPT
from gptlab.optim.optimizer import GPTOptimizer
from gptlab.parallel.team import Team
from gptlab.planning.settings import Plan

Model = GPT | Tunable
Part = tuple[Any, ...]  # the arguments of one forward pass


class Engine:
    """The module calls these in the order in which they stand."""

    def __init__(self, plan: Plan, team: Team) -> None:
        self.plan, self.team = plan, team

    def trainer_options(self) -> dict[str, Any]:
        """In place of the Trainer's arguments for one device."""
        return {}

    def cut(self, model: Model) -> None:
        """Before it is compiled, leave the model in the form that this rank computes."""

    def shard(self, module: LightningModule) -> None:
        """After it is compiled, and before it moves to the device."""

    def make_optimizer(self, model: Model, dtype: torch.dtype) -> Any:
        offload = self.plan.execution.offload
        return GPTOptimizer(model.parameters(), model.matrices(), self.plan.optimizer, dtype, offload=offload)

    def for_lightning(self, optimizer: Any) -> torch.optim.Optimizer:
        return optimizer

    def token_passes(self, inputs: Tensor, targets: Tensor, size: int) -> Iterable[Part]:
        return zip(inputs.split(size), targets.split(size), strict=True)

    def example_passes(self, model: Tunable, batch: ExampleBatch, size: int) -> Iterable[Pack]:
        return model.passes(batch, size)

    def autocast(self) -> AbstractContextManager[object]:
        """Around a forward pass, where Lightning's precision plugin does not reach."""
        return nullcontext()

    def wrapped(self, module: LightningModule) -> Callable[..., Tensor]:
        """What to call for a forward pass that a backward pass follows."""
        return module

    def accumulate(self, run_pass: Callable[..., Tensor], parts: Iterable[Part], weight: Tensor) -> Tensor:
        """Leave the gradient of the whole step's loss times `weight`, and return that loss, summed."""
        return torch.stack([run_pass(weight, *part) for part in parts]).sum()

    def step(self, module: LightningModule) -> None:
        module.optimizers().step()  # type: ignore[union-attr]  # through Lightning, which owns the loss scale

    def score(self, forward: Callable[..., Tensor], parts: Iterable[Part]) -> Tensor:
        return torch.stack([forward(*part) for part in parts]).sum()

    @contextmanager
    def whole(self, model: Model) -> Iterator[Any]:
        """A model to generate with, or None on a rank that has no part in that. Every rank must enter."""
        yield model
