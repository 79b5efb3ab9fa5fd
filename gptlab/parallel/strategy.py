"""How a step's work is done on the devices. This file has one device; the other strategies build on it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pkgutil import resolve_name
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import Strategy
from torch import Tensor

from gptlab.data.examples.batch import MicroBatch
from gptlab.engine.causal_lm import CausalLM
from gptlab.optim.optimizer import GPTOptimizer, build_optimizer
from gptlab.parallel.group import ProcessGroup
from gptlab.planning.settings import Plan


class InPlace(Strategy):
    """Leaves the model and the optimizer's state where they are.

    Lightning would move that state to the device, which undoes `gpu.offload`, and at the end copy both to
    the host, which may not have the room.
    """

    def setup_optimizers(self, trainer: Trainer) -> None:
        """`setup` does this later, so that Lightning finds no optimizer to move."""

    def setup(self, trainer: Trainer) -> None:
        super().setup(trainer)
        if trainer.training and not self.optimizers:  # DeepSpeed makes them with its engine
            super().setup_optimizers(trainer)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        self.optimizers[0].load_state_dict(checkpoint["optimizer_states"][0])

    def teardown(self) -> None:
        parts: Any = (self.precision_plugin, self.accelerator, self.checkpoint_io)
        for part in parts:
            part.teardown()


class ParallelStrategy:
    """The LightningModule calls these methods in the order in which they stand."""

    optimizer_class: type[GPTOptimizer] = GPTOptimizer

    def __init__(self, plan: Plan, group: ProcessGroup, **options: Any) -> None:
        super().__init__(**options)  # on several devices it is one of Lightning's strategies too
        self.plan, self.layout, self.group = plan, plan.layout, group
        self.data_rank, self.model_rank = divmod(group.rank, plan.layout.model_ranks)

    def trainer_options(self) -> dict[str, Any]:
        """The Trainer's arguments that differ from those for one device."""
        return {}

    def cut(self, model: CausalLM) -> None:
        """Drop what this rank does not compute. The ranks do this in turn, so it must not wait for others."""

    def shard(self, module: LightningModule) -> None:
        """Shard the module's weights, just before it moves to the device."""

    def make_optimizer(self, model: CausalLM, dtype: torch.dtype) -> Any:
        options: dict[str, Any] = {"offload": self.plan.execution.offload, "kind": self.optimizer_class}
        return build_optimizer(model.parameters(), model.matrices(), self.plan.optimizer, dtype, **options)

    def wrapped(self, module: LightningModule) -> Callable[..., Tensor]:
        """What to call for a forward pass that a backward pass follows."""
        return module

    def accumulate(
        self, run: Callable[..., Tensor], micro_batches: list[MicroBatch], weight: Tensor
    ) -> Tensor:
        """Leave the gradient of the whole step's loss times `weight`, and return that loss, summed."""
        return torch.stack([run(weight, *micro_batch) for micro_batch in micro_batches]).sum(0)

    def score(self, forward: Callable[..., Tensor], micro_batches: list[MicroBatch]) -> Tensor:
        return torch.stack([forward(*micro_batch) for micro_batch in micro_batches]).sum(0)

    @contextmanager
    def whole(self, model: CausalLM) -> Iterator[CausalLM | None]:
        """A model to generate with, or None on a rank that has no part in that. Every rank must enter."""
        yield model if self.group.is_rank_zero else None


def strategy_for(plan: Plan, group: ProcessGroup) -> ParallelStrategy:
    """A strategy is imported only when it is used, since some take seconds."""
    layout = plan.layout
    if layout.strategy == "single":
        return ParallelStrategy(plan, group)
    if layout.pipeline > 1:
        name = "pipeline:Pipeline"
    elif layout.uses_dtensors:
        name = "sharding:Sharded"
    elif layout.zero_stage:
        name = "zero:Zero"
    else:
        name = "ddp:DDP"
    return resolve_name(f"gptlab.parallel.{name}")(plan, group)
