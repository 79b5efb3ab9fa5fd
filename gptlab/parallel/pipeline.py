"""Pipeline parallelism: each rank holds some of the layers, and micro-batches flow through in 1F1B order."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

from gptlab.data.batches import Windows
from gptlab.data.examples.batch import MicroBatch
from gptlab.engine.causal_lm import CausalLM
from gptlab.engine.documents import document_positions
from gptlab.parallel.ddp import DDP
from gptlab.parallel.optimizers import ShardedOptimizer, trained_heights


class Stage(nn.Module):
    def __init__(
        self, model: CausalLM, boundary: int | None, autocast: Callable[[], AbstractContextManager[object]]
    ) -> None:
        super().__init__()
        self.model, self.boundary, self.autocast = model, boundary, autocast

    def forward(self, x: Tensor | None = None, *, ids: Tensor) -> Tensor:
        """`x` is the ids for the first stage, and hidden states for the rest. The ids show the documents."""
        hidden = x if x is not None and x.is_floating_point() else None
        with self.autocast():
            return self.model(ids, document_positions(ids, self.boundary), hidden=hidden)


class Pipeline(DDP):
    def configure_ddp(self) -> None:
        """The ranks hold different weights, so there is nothing for DDP to wrap."""

    def cut(self, model: CausalLM) -> None:
        stages, stage = self.layout.pipeline, self.model_rank
        self._first, self._last = stage == 0, stage == stages - 1
        self._whole = trained_heights(model)
        self._tied = model.keep_stage(stage, stages)
        self._stage = Stage(model, self.plan.boundary_token, self._mixed_precision)
        self._schedule: Schedule1F1B | None = None
        self._micro_batches = max(stages, self.plan.accumulation)

    def shard(self, module: LightningModule) -> None:
        stages = self.layout.pipeline
        mesh = init_device_mesh(self.group.device.type, (self.layout.data_ranks, stages))
        self._replicas, self._stages = mesh.get_group(0), mesh.get_group(1)
        # The first and the last stage of each pipeline, which both hold a tied embedding.
        ends = [[first, first + stages - 1] for first in range(0, self.group.size, stages)]
        self._ends, _ = dist.new_subgroups_by_enumeration(ends)

    def make_optimizer(self, model: CausalLM, dtype: torch.dtype) -> ShardedOptimizer:
        optimizer = ShardedOptimizer(model, self._whole, self.plan, dtype)
        if self._tied is not None:
            optimizer.copies[self._tied] *= 2
        optimizer.group = self._replicas
        return optimizer

    def accumulate(
        self, run: Callable[..., Tensor], micro_batches: list[MicroBatch], weight: Tensor
    ) -> Tensor:
        # The schedule splits the rows itself, always into the same number of micro-batches.
        inputs = torch.cat([windows.inputs for (windows,) in micro_batches])
        targets = torch.cat([windows.targets for (windows,) in micro_batches])
        rows = self._micro_batches * self.plan.execution.micro_batch_size
        filled = Windows(inputs, targets).rows(0, rows)
        self._weight, losses = weight, list[Tensor]()
        self._schedule = self._schedule or self._make_schedule(filled.inputs)
        stage_inputs = [filled.inputs] if self._first else []
        with self.lightning_module.full_precision():  # the backward passes happen inside it too
            self._schedule.step(
                *stage_inputs,
                ids=filled.inputs,
                target=filled.targets if self._last else None,
                losses=losses,
                return_outputs=False,
            )
        if self._tied is not None:  # its gradient as the embedding, plus that as the output layer
            dist.all_reduce(self._tied.grad, group=self._ends)
        if self.layout.data_ranks > 1:
            gradients = [parameter.grad for parameter in self._stage.parameters()]
            pending = [
                dist.all_reduce(gradient, group=self._replicas, async_op=True) for gradient in gradients
            ]
            for reduction in pending:
                reduction.wait()
        loss = torch.stack(losses).sum().detach() / weight if self._last else weight.new_zeros(())
        return self._total(loss)

    def _make_schedule(self, inputs: Tensor) -> Schedule1F1B:
        def loss(hidden: Tensor, targets: Tensor) -> Tensor:
            return self._loss(hidden, targets, self.plan.label_smoothing) * self._weight

        # Without example tensors the stage would find their shapes by a pass, which uses up random numbers.
        ids = inputs[: self.plan.execution.micro_batch_size]
        hidden = self._empty_hidden(ids).requires_grad_()
        stage = PipelineStage(
            self._stage,
            self.model_rank,
            self.layout.pipeline,
            self.group.device,
            input_args=ids if self._first else hidden,
            output_args=hidden,
            group=self._stages,
        )
        return Schedule1F1B(stage, self._micro_batches, loss, scale_grads=False)

    def score(self, forward: Callable[..., Tensor], micro_batches: list[MicroBatch]) -> Tensor:
        """The stages send and receive directly: a schedule takes one shape, but a last window is short."""
        total = torch.zeros((), device=self.group.device)
        for (windows,) in micro_batches:
            ids, targets, hidden = windows.inputs, windows.targets, None
            if not self._first:
                dist.recv(hidden := self._empty_hidden(ids), self.group.rank - 1)
            hidden = self._stage(hidden, ids=ids)
            if self._last:
                total += self._loss(hidden, targets, 0.0)
            else:
                dist.send(hidden.contiguous(), self.group.rank + 1)
        return self._total(total)

    def _loss(self, hidden: Tensor, targets: Tensor, smoothing: float) -> Tensor:
        with self._mixed_precision():
            return self._stage.model.cross_entropy(hidden, targets, smoothing)

    def _mixed_precision(self) -> AbstractContextManager[object]:
        return self.precision_plugin.forward_context()

    def _empty_hidden(self, ids: Tensor) -> Tensor:
        dtype = torch.bfloat16 if self.plan.execution.precision == "bf16" else torch.float32
        return ids.new_empty((*ids.shape, self.plan.model.d_model), dtype=dtype)

    @contextmanager
    def whole(self, model: CausalLM) -> Iterator[CausalLM | None]:
        stage_weights = {}
        if self.data_rank == 0:  # the other pipelines hold the same
            stage_weights = {name: weight.cpu() for name, weight in model.state_dict().items()}
        parts: list[Any] | None = [None] * self.group.size if self.group.is_rank_zero else None
        dist.gather_object(stage_weights, parts, 0, self.group.hosts)
        yield self._assembled(model, {name: weight for part in parts or () for name, weight in part.items()})
