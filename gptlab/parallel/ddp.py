"""Data parallelism: each rank takes a share of a step. DDP is the plain case, and the others extend it."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins.environments import ClusterEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor

from gptlab.model.gpt import GPT
from gptlab.parallel.group import Ranks
from gptlab.parallel.optimizers import SharingOptimizer
from gptlab.parallel.strategy import ParallelStrategy
from gptlab.planning.settings import Plan
from gptlab.tasks.task import MicroBatch


class Joined(ClusterEnvironment):
    """The ranks have met already, and each has chosen its device. To Lightning, each is a node with one."""

    creates_processes_externally = True
    main_address, main_port = "", 0

    def __init__(self, group: Ranks) -> None:
        self._group = group

    @staticmethod
    def detect() -> bool:
        return False

    def world_size(self) -> int:
        return self._group.size

    def global_rank(self) -> int:
        return self._group.rank

    def local_rank(self) -> int:
        return 0

    def node_rank(self) -> int:
        return self._group.rank

    def set_world_size(self, size: int) -> None:
        """It is the launcher's."""

    def set_global_rank(self, rank: int) -> None:
        """It is the launcher's."""


class WholeSteps:
    """What gptlab changes in each of Lightning's strategies.

    Lightning runs a step inside the wrapper's forward pass. Here the step calls the wrapper, once for each
    micro-batch. And whatever the strategy, a checkpoint is read as that of one device.
    """

    lightning_module: Any
    precision_plugin: Any
    weights: Callable[[], dict[str, Any]]  # for a checkpoint
    restore_checkpoint_after_setup, lightning_restore_optimizer = False, True

    def training_step(self, *arguments: Any) -> Tensor:
        with self.precision_plugin.train_step_context():
            return self.lightning_module.training_step(*arguments)

    def validation_step(self, *arguments: Any) -> None:
        with self.precision_plugin.val_step_context():
            self.lightning_module.validation_step(*arguments)

    def pre_backward(self, _loss: object) -> None:
        """The wrapper's own forward pass has prepared for it."""

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return self.weights()

    def optimizer_state(self, _optimizer: object) -> dict[str, Any]:
        return self.lightning_module.optimizer.state_dict()

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: object, storage_options: Any = None
    ) -> None:
        """`storage_options` is a function that takes the checkpoint over, on every rank."""
        if storage_options is None:
            raise NotImplementedError("On several devices, checkpoints are saved through checkpoint.*.")
        storage_options(checkpoint)

    def load_checkpoint(self: Any, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        return self.checkpoint_io.load_checkpoint(checkpoint_path)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        """The weights were loaded before the model was cut up."""

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        self.lightning_module.optimizer.load_state_dict(checkpoint["optimizer_states"][0])


class DDP(WholeSteps, DDPStrategy):
    pass


class DataParallel(ParallelStrategy):
    """Every rank sees the whole step and takes its own rows, so the batches are those of one process."""

    group: Ranks
    optimizer_class = SharingOptimizer

    def __init__(self, plan: Plan, group: Ranks) -> None:
        super().__init__(plan, group)
        self.strategy = self._make_strategy()
        self.strategy.weights = self._weights

    def _make_strategy(self) -> Any:
        return DDP(gradient_as_bucket_view=True, broadcast_buffers=False)

    def trainer_options(self) -> dict[str, Any]:
        device = self.group.device
        return {
            "strategy": self.strategy,
            "devices": [device.index] if device.type == "cuda" else 1,
            "num_nodes": self.group.size,
            "environment": Joined(self.group),
        }

    def wrapped(self, module: LightningModule) -> Callable[..., Tensor]:
        return self.strategy.model

    def accumulate(
        self, run: Callable[..., Tensor], micro_batches: list[MicroBatch], weight: Tensor
    ) -> Tensor:
        losses = []
        for number, own in enumerate(micro_batches, 1):
            with self._synchronising(last=number == len(micro_batches)):
                # The wrappers average over the ranks, and `weight` is already that of the whole step.
                losses.append(run(weight * self.layout.data_ranks, *own))
        return self._total(torch.stack(losses).sum())

    def _synchronising(self, *, last: bool) -> AbstractContextManager[object]:
        return nullcontext() if last else self.strategy.model.no_sync()

    def score(self, forward: Callable[..., Tensor], micro_batches: list[MicroBatch]) -> Tensor:
        return self._total(super().score(forward, micro_batches))

    def _total(self, loss: Tensor) -> Tensor:
        """Of the ranks that work on the same rows, the last counts."""
        loss = loss if self.model_rank == self.layout.model_ranks - 1 else torch.zeros_like(loss)
        dist.all_reduce(loss)
        return loss

    def _weights(self) -> dict[str, Any]:
        return self.strategy.lightning_module.state_dict()

    def _assembled(self, weights: dict[str, Tensor]) -> GPT | None:
        """On rank 0's CPU, since the whole model may not fit its device."""
        if not self.group.is_rank_zero:
            return None
        with torch.device("meta"):
            model = GPT(self.plan.model)
        model.load_state_dict({name.removeprefix("model."): w for name, w in weights.items()}, assign=True)
        return model.eval()
