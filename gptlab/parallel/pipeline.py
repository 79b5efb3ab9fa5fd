"""Pipeline parallelism: each rank holds some of the layers, and passes flow through them in 1F1B order."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

from gptlab.model.gpt import GPT
from gptlab.parallel.engine import Model, Part
from gptlab.parallel.optimizers import Origin, ShardedOptimizer, trained_order
from gptlab.parallel.replicas import DDP, Replicas


class Unwrapped(DDP):
    def configure_ddp(self) -> None:
        """The ranks hold different weights, so there is nothing for DDP to wrap."""


class Elsewhere(nn.Module):
    """In place of a layer that another stage holds, so that the others keep their names."""

    def forward(self, x: Tensor, *_: object) -> Tensor:
        return x


class Stage(nn.Module):
    def __init__(
        self, model: GPT, border: int | None, autocast: Callable[[], AbstractContextManager[object]]
    ) -> None:
        super().__init__()
        self.model, self.border, self.autocast = model, border, autocast

    def forward(self, x: Tensor | None = None, *, ids: Tensor) -> Tensor:
        """Every stage is given the ids, which say where documents start."""
        stream = x if x is not None and x.is_floating_point() else None
        with self.autocast():
            return self.model(ids, None if self.border is None else ids == self.border, stream)


class Pipeline(Replicas):
    def _make_strategy(self) -> Any:
        return Unwrapped()

    def cut(self, model: Model) -> None:
        assert isinstance(model, GPT)
        stages, stage, shape = self.layout.pipeline, self.model_rank, model.shape
        self._first, self._last = stage == 0, stage == stages - 1
        names = {parameter: name for name, parameter in model.named_parameters()}
        self._order = [names[parameter] for parameter in trained_order(names, model.matrices())]
        for number in range(
            shape.n_layer
        ):  # any layers left over go first, since the last stage has the loss
            if number * stages // shape.n_layer != stage:
                model.blocks[number] = Elsewhere()
        absent = ["positions"] * (not self._first) + ["head"] * (not self._last)
        for name in absent + ["embedding"] * (not (self._first or (self._last and shape.tied))):
            setattr(model, name, None)
        if not self._last:
            model.norm = Elsewhere()  # type: ignore[assignment]

        mesh = init_device_mesh(self.team.device.type, (self.layout.data_ranks, stages))
        self._replicas, self._stages = mesh.get_group(0), mesh.get_group(1)
        ends = [[first, first + stages - 1] for first in range(0, self.team.size, stages)]
        self._ends = dist.new_subgroups_by_enumeration(ends)[0]
        self._tied = model.embedding.weight if shape.tied and (self._first or self._last) else None
        self._stage = Stage(model, self.plan.border_token, self._mixed_precision)
        self._schedule: Schedule1F1B | None = None
        self._passes = max(stages, self.plan.accumulation)

    def make_optimizer(self, model: Model, dtype: torch.dtype) -> Any:
        origins = {
            p: Origin(name, self._order.index(name), slice(None)) for name, p in model.named_parameters()
        }
        optimizer = ShardedOptimizer(
            origins,
            model.matrices(),
            self.plan.optimizer,
            dtype,
            order=self._order,
            copies={p: self.layout.data_ranks * (2 if p is self._tied else 1) for p in origins},
            offload=self.plan.execution.offload,
        )
        optimizer.group = self._replicas
        return optimizer

    def token_passes(self, inputs: Tensor, targets: Tensor, size: int) -> Iterable[Part]:
        if not torch.is_grad_enabled():
            return super().token_passes(inputs, targets, size)
        return [self._own_rows(inputs, targets, self._passes * size)]  # the schedule cuts them up

    def accumulate(self, run_pass: Callable[..., Tensor], parts: Iterable[Part], weight: Tensor) -> Tensor:
        ((inputs, targets),), device = parts, self.team.device
        self._weight, losses = weight, []  # type: ignore[var-annotated]
        self._schedule = self._schedule or self._make_schedule(inputs)
        with torch.autocast(device.type, enabled=False):  # the backward passes happen inside it too
            self._schedule.step(
                *[inputs] * self._first,
                ids=inputs,
                target=targets if self._last else None,
                losses=losses,
                return_outputs=False,
            )
        if self._tied is not None:  # the first stage has its gradient as input, the last as output layer
            dist.all_reduce(self._tied.grad, group=self._ends)
        if self.layout.data_ranks > 1:
            for work in [
                dist.all_reduce(p.grad, group=self._replicas, async_op=True) for p in self._stage.parameters()
            ]:
                work.wait()
        total = torch.stack(losses).sum().detach() / weight if self._last else torch.zeros((), device=device)
        return self._total(total)

    def _make_schedule(self, inputs: Tensor) -> Schedule1F1B:
        def loss(hidden: Tensor, targets: Tensor) -> Tensor:
            return self._loss(hidden, targets, self.plan.label_smoothing) * self._weight

        # Given examples, the stage makes no pass of its own to find the shapes, which would draw on dropout.
        ids = inputs[: self.plan.execution.batch_size]
        stream = self._empty_stream(ids).requires_grad_()
        stage = PipelineStage(
            self._stage,
            self.model_rank,
            self.layout.pipeline,
            self.team.device,
            input_args=ids if self._first else stream,
            output_args=stream,
            group=self._stages,
        )
        return Schedule1F1B(stage, self._passes, loss, scale_grads=False)

    def score(self, forward: Callable[..., Tensor], parts: Iterable[Part]) -> Tensor:
        """By plain sends, since a schedule takes one shape and the split's last window is shorter."""
        total = torch.zeros((), device=self.team.device)
        for ids, targets in parts:
            stream = None
            if not self._first:
                dist.recv(stream := self._empty_stream(ids), self.team.rank - 1)
            stream = self._stage(stream, ids=ids)
            if self._last:
                total += self._loss(stream, targets, 0.0)
            else:
                dist.send(stream.contiguous(), self.team.rank + 1)
        return self._total(total)

    def _loss(self, hidden: Tensor, targets: Tensor, smoothing: float) -> Tensor:
        with self._mixed_precision():
            return self.strategy.model.loss(hidden, self._stage.model.output_weight, targets, smoothing)

    def _mixed_precision(self) -> AbstractContextManager[object]:
        return self.strategy.precision_plugin.forward_context()

    def _empty_stream(self, ids: Tensor) -> Tensor:
        dtype = torch.bfloat16 if self.plan.execution.precision == "bf16" else torch.float32
        return ids.new_empty((*ids.shape, self.plan.model.d_model), dtype=dtype)

    @contextmanager
    def whole(self, model: Model) -> Iterator[Any]:
        own = {name: w.cpu() for name, w in model.state_dict().items()} if self.data_rank == 0 else {}
        parts: list[Any] | None = [None] * self.team.size if self.team.leads else None
        dist.gather_object(own, parts, 0, self.team.hosts)
        yield self._assembled({name: weight for part in parts or () for name, weight in part.items()})
