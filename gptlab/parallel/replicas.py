"""Data parallelism: each rank takes a share of a step. DDP is the plain case, and the others extend it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor
from torch.nn import functional as F

from gptlab.data.examples import ExampleBatch
from gptlab.data.packing import Pack, dealt, empty_pack
from gptlab.hf.tunable import Tunable
from gptlab.model.gpt import GPT
from gptlab.model.loss import IGNORE
from gptlab.parallel.engine import Engine, Model, Part
from gptlab.parallel.optimizers import SharingOptimizer
from gptlab.parallel.strategies import Joined, WholeSteps
from gptlab.parallel.team import Ranks
from gptlab.planning.settings import Plan


class DDP(WholeSteps, DDPStrategy):
    pass


class Replicas(Engine):
    """Every rank sees the whole step and takes its own rows, so the batches are those of one process."""

    team: Ranks

    def __init__(self, plan: Plan, team: Ranks) -> None:
        super().__init__(plan, team)
        self.layout = plan.layout
        self.data_rank, self.model_rank = divmod(team.rank, plan.layout.model_ranks)
        self.strategy = self._make_strategy()
        self.strategy.weights = self._weights

    def _make_strategy(self) -> Any:
        return DDP(gradient_as_bucket_view=True, broadcast_buffers=False)

    def trainer_options(self) -> dict[str, Any]:
        device = self.team.device
        return {
            "strategy": self.strategy,
            "devices": [device.index] if device.type == "cuda" else 1,
            "num_nodes": self.team.size,
            "environment": Joined(self.team),
        }

    def make_optimizer(self, model: Model, dtype: torch.dtype) -> Any:
        offload = self.plan.execution.offload
        return SharingOptimizer(
            model.parameters(), model.matrices(), self.plan.optimizer, dtype, offload=offload
        )

    def token_passes(self, inputs: Tensor, targets: Tensor, size: int) -> Iterable[Part]:
        return super().token_passes(*self._own_rows(inputs, targets, self.layout.share(len(inputs))), size)

    def _own_rows(self, inputs: Tensor, targets: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Filled up to `count` with rows that carry no loss, since all ranks must make the same passes."""
        share = self.layout.share(len(inputs))
        rows = slice(self.data_rank * share, (self.data_rank + 1) * share)
        filling = (0, 0, 0, count - len(inputs[rows]))
        return F.pad(inputs[rows], filling), F.pad(targets[rows], filling, value=IGNORE)

    def example_passes(self, model: Tunable, batch: ExampleBatch, size: int) -> Iterable[Pack]:
        own = ExampleBatch(dealt(batch.examples, self.layout.data_ranks)[self.data_rank])
        packs = list(model.passes(own, size))
        (most,) = self.team.most(len(packs))
        return packs + [empty_pack().to(self.team.device)] * (int(most) - len(packs))

    def wrapped(self, module: LightningModule) -> Callable[..., Tensor]:
        return self.strategy.model

    def accumulate(self, run_pass: Callable[..., Tensor], parts: Iterable[Part], weight: Tensor) -> Tensor:
        parts, losses = list(parts), []
        for number, part in enumerate(parts, 1):
            with self._pass(last=number == len(parts)):
                # The engines average over the ranks, and `weight` is already that of the whole step.
                losses.append(run_pass(weight * self.layout.data_ranks, *part))
        return self._total(torch.stack(losses).sum())

    def _pass(self, *, last: bool) -> AbstractContextManager[object]:
        return nullcontext() if last else self.strategy.model.no_sync()

    def score(self, forward: Callable[..., Tensor], parts: Iterable[Part]) -> Tensor:
        return self._total(super().score(forward, parts))

    def _total(self, loss: Tensor) -> Tensor:
        """Of the ranks that work on the same rows, the last counts."""
        loss = loss if self.model_rank == self.layout.model_ranks - 1 else torch.zeros_like(loss)
        dist.all_reduce(loss)
        return loss

    def _weights(self) -> dict[str, Any]:
        return self.strategy.lightning_module.state_dict()

    @contextmanager
    def whole(self, model: Model) -> Iterator[Any]:
        yield model if self.team.leads else None

    def _assembled(self, weights: dict[str, Tensor]) -> GPT | None:
        """On rank 0's CPU, since the whole model may not fit its device."""
        if not self.team.leads:
            return None
        with torch.device("meta"):
            model = GPT(self.plan.model)
        model.load_state_dict({name.removeprefix("model."): w for name, w in weights.items()}, assign=True)
        return model.eval()
