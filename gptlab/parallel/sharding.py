"""FSDP2 and tensor parallelism, alone or together, through Lightning's `ModelParallelStrategy`."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import accumulate
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import Tensor
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from gptlab.model.gpt import GPT
from gptlab.parallel.engine import Model, Part
from gptlab.parallel.optimizers import Origin, ShardedOptimizer, trained_order
from gptlab.parallel.replicas import Replicas
from gptlab.parallel.strategies import WholeSteps
from gptlab.parallel.tensor import cut_tensors, reduce_whole_gradients
from gptlab.runs.shards import piece_of, put_together


class ModelParallel(WholeSteps, ModelParallelStrategy):
    pass


class Sharded(Replicas):
    def _make_strategy(self) -> Any:
        return ModelParallel(
            data_parallel_size=self.layout.data_ranks, tensor_parallel_size=self.layout.tensor
        )

    def cut(self, model: Model) -> None:
        """Sharding replaces the parameters, so their roles are noted by name."""
        names = {parameter: name for name, parameter in model.named_parameters()}
        matrices = model.matrices()
        self._heights = {names[matrix]: heights for matrix, heights in matrices.items()}
        self._order = [names[parameter] for parameter in trained_order(names, matrices)]

    def shard(self, module: LightningModule) -> None:
        model: Any = module.model
        mesh = self.strategy.device_mesh
        if self.layout.tensor > 1:
            cut_tensors(model, mesh["tensor_parallel"])
        if self.layout.data_ranks == 1:
            return
        # The blocks' weights travel in the type that they are used in. Gradients are summed in fp32.
        # A base model's norms keep an fp32 stream, which a CPU's kernel refuses with bf16 gains.
        both_types = isinstance(model, GPT) or self.plan.hardware.kind == "cuda"
        narrow = torch.bfloat16 if self.plan.execution.precision == "bf16" and both_types else None
        policy = MixedPrecisionPolicy(
            param_dtype=narrow, reduce_dtype=torch.float32, cast_forward_inputs=False
        )
        for block in model.blocks:
            fully_shard(block, mesh=mesh["data_parallel"], mp_policy=policy)
        # The root takes in the loss, which uses the embedding.
        fully_shard(module, mesh=mesh["data_parallel"], reshard_after_forward=True)

    def make_optimizer(self, model: Model, dtype: torch.dtype) -> Any:
        origins, matrices = {}, {}
        for name, parameter in model.named_parameters():
            if not parameter.requires_grad:
                continue
            whole, piece = piece_of(name)
            rows, heights = slice(None), self._heights.get(whole)
            if piece is not None:
                starts = [0, *accumulate(self._heights[whole.rpartition(".")[0] + ".weight"])]
                rows, heights = slice(starts[piece], starts[piece + 1]), heights and [len(parameter)]
            origins[parameter] = Origin(name, self._order.index(whole), rows)
            if heights:
                matrices[parameter] = heights
        return ShardedOptimizer(origins, matrices, self.plan.optimizer, dtype, order=self._order)

    def accumulate(self, run_pass: Callable[..., Tensor], parts: Iterable[Part], weight: Tensor) -> Tensor:
        loss = super().accumulate(run_pass, parts, weight)
        if self.layout.tensor > 1:
            reduce_whole_gradients(self.strategy.model, self.strategy.device_mesh["tensor_parallel"])
        return loss

    def _pass(self, *, last: bool) -> AbstractContextManager[object]:
        """Each pass scatters its gradients. Holding them back would keep them whole on every rank."""
        return nullcontext()

    @contextmanager
    def whole(self, model: Model) -> Iterator[Any]:
        if isinstance(model, GPT):
            weights = {}
            for name, weight in model.state_dict().items():
                weight = weight.full_tensor() if isinstance(weight, DTensor) else weight
                if self.team.leads:
                    weights[name] = weight.cpu()
            yield self._assembled(dict(put_together(weights)))
            return
        # All ranks generate the same text in step, and each block is gathered as it is reached.
        self.strategy.model.unshard()
        yield model
        self.strategy.model.reshard()
