"""Data parallelism: each rank takes a share of a step. Every strategy for several devices builds on it."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor

from gptlab.data.examples.batch import MicroBatch
from gptlab.engine.causal_lm import CausalLM
from gptlab.parallel.group import Ranks
from gptlab.parallel.optimizers import SharingOptimizer
from gptlab.parallel.strategy import InPlace, ParallelStrategy
from gptlab.planning.settings import Plan


class JoinedEnvironment(LightningEnvironment):
    """The ranks have met already, and each has chosen its device. To Lightning, each is a node with one."""

    creates_processes_externally = True

    def local_rank(self) -> int:
        return 0

    def node_rank(self) -> int:
        return dist.get_rank()


class DataParallel(ParallelStrategy, InPlace):
    """Every rank sees the whole step and takes its own rows, so the batches are those of one process."""

    group: Ranks
    model: Any  # the LightningModule inside the strategy's wrapper, such as DistributedDataParallel
    lightning_module: Any
    parallel_devices: Any
    cluster_environment: Any
    optimizer_class = SharingOptimizer
    restore_checkpoint_after_setup, lightning_restore_optimizer = False, True

    def __init__(self, plan: Plan, group: Ranks, **options: Any) -> None:
        super().__init__(plan, group, **options)
        self.parallel_devices, self.cluster_environment = [group.device], JoinedEnvironment()

    def trainer_options(self) -> dict[str, Any]:
        return {"strategy": self, "num_nodes": self.group.size}

    # Lightning runs a step inside the wrapper's forward pass. Here a step calls it for each micro-batch.

    def training_step(self, *arguments: Any, **_: Any) -> Tensor:
        with self.precision_plugin.train_step_context():
            return self.lightning_module.training_step(*arguments)

    def validation_step(self, *arguments: Any, **_: Any) -> None:
        with self.precision_plugin.val_step_context():
            self.lightning_module.validation_step(*arguments)

    def pre_backward(self, _loss: object) -> None:
        """The wrapper's forward pass has already prepared for the backward pass."""

    def wrapped(self, module: LightningModule) -> Callable[..., Tensor]:
        return self.model

    def accumulate(
        self, run: Callable[..., Tensor], micro_batches: list[MicroBatch], weight: Tensor
    ) -> Tensor:
        losses = []
        for number, micro_batch in enumerate(micro_batches, 1):
            with self._synchronising(last=number == len(micro_batches)):
                # The wrappers average over the ranks, and `weight` is already that of the whole step.
                losses.append(run(weight * self.layout.data_ranks, *micro_batch))
        return self._total(torch.stack(losses).sum(0))

    def _synchronising(self, *, last: bool) -> AbstractContextManager[object]:
        """Each micro-batch scatters its gradients. Holding them back would keep them whole on every rank."""
        return nullcontext()

    def score(self, forward: Callable[..., Tensor], micro_batches: list[MicroBatch]) -> Tensor:
        return self._total(super().score(forward, micro_batches))

    def _total(self, loss: Tensor) -> Tensor:
        """The loss summed over the ranks. Of those that work on the same rows, only the last is counted."""
        loss = loss if self.model_rank == self.layout.model_ranks - 1 else torch.zeros_like(loss)
        dist.all_reduce(loss)
        return loss

    def _assembled(self, model: CausalLM, weights: Mapping[str, Tensor]) -> CausalLM | None:
        """The whole model on rank 0's CPU, since it may not fit that rank's device."""
        return model.rebuilt(weights) if self.group.is_rank_zero else None

    # Whatever the strategy, a checkpoint is read as that of one device.

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return self.lightning_module.state_dict()

    def optimizer_state(self, _optimizer: object) -> dict[str, Any]:
        return self.lightning_module.optimizer.state_dict()

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        """`storage_options` is a function that takes the checkpoint over, on every rank."""
        if storage_options is None:
            raise NotImplementedError("On several devices, checkpoints are saved through checkpoint.*.")
        storage_options(checkpoint)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        return self.checkpoint_io.load_checkpoint(checkpoint_path)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        """The weights were loaded before the model was cut up."""

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        self.lightning_module.optimizer.load_state_dict(checkpoint["optimizer_states"][0])


class DDP(DataParallel, DDPStrategy):
    def __init__(self, plan: Plan, group: Ranks) -> None:
        super().__init__(plan, group, gradient_as_bucket_view=True, broadcast_buffers=False)

    def _synchronising(self, *, last: bool) -> AbstractContextManager[object]:
        return nullcontext() if last else self.model.no_sync()
