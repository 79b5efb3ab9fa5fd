"""FSDP2 and tensor parallelism, alone or together, through Lightning's `ModelParallelStrategy`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import cast

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from gptlab.data.examples.batch import MicroBatch
from gptlab.engine.causal_lm import CausalLM
from gptlab.parallel.ddp import DataParallel
from gptlab.parallel.group import Ranks
from gptlab.parallel.optimizers import ShardedOptimizer, trained_heights
from gptlab.planning.settings import Plan
from gptlab.runs.shards import put_together


class Sharded(DataParallel, ModelParallelStrategy):
    def __init__(self, plan: Plan, group: Ranks) -> None:
        sizes = {"data_parallel_size": plan.layout.data_ranks, "tensor_parallel_size": plan.layout.tensor}
        super().__init__(plan, group, **sizes)

    def shard(self, module: LightningModule) -> None:
        model = cast(CausalLM, module.model)
        mesh, self._whole = self.device_mesh, trained_heights(model)  # before its parameters are replaced
        if self.layout.tensor > 1:
            cut_tensors(model, mesh["tensor_parallel"])
        if self.layout.data_ranks == 1:
            return
        # The blocks' weights travel in the type that they are used in. Gradients are summed in fp32.
        takes_bf16 = model.norms_in_bf16 or self.plan.hardware.kind == "cuda"
        dtype = torch.bfloat16 if self.plan.execution.precision == "bf16" and takes_bf16 else None
        policy = MixedPrecisionPolicy(
            param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False
        )
        for block in model.blocks:
            fully_shard(block, mesh=mesh["data_parallel"], mp_policy=policy)
        # The root is the LightningModule, whose forward pass includes the loss, which reads the embedding.
        fully_shard(module, mesh=mesh["data_parallel"], reshard_after_forward=True)

    def make_optimizer(self, model: CausalLM, dtype: torch.dtype) -> ShardedOptimizer:
        return ShardedOptimizer(model, self._whole, self.plan, dtype)

    def accumulate(
        self, run: Callable[..., Tensor], micro_batches: list[MicroBatch], weight: Tensor
    ) -> Tensor:
        loss = super().accumulate(run, micro_batches, weight)
        if self.layout.tensor > 1:
            reduce_whole_gradients(self.model, self.device_mesh["tensor_parallel"])
        return loss

    @contextmanager
    def whole(self, model: CausalLM) -> Iterator[CausalLM | None]:
        if model.saves_every_weight:
            weights = {}
            for name, weight in model.state_dict().items():
                weight = weight.full_tensor() if isinstance(weight, DTensor) else weight
                if self.group.is_rank_zero:
                    weights[name] = weight.cpu()
            yield self._assembled(model, put_together(weights))
            return
        # All ranks generate the same text in step, and each block is gathered as it is reached.
        self.model.unshard()
        yield model
        self.model.reshard()


class Unfused(nn.Module):
    """A fused layer's projections, split one by one. Otherwise a rank would get queries and no keys."""

    def __init__(self, fused: nn.Linear, widths: list[int], mesh: DeviceMesh) -> None:
        super().__init__()
        self.mesh, self.parts = mesh, nn.ModuleList()
        for number, width in enumerate(widths):
            part = nn.Linear(fused.in_features, width, bias=fused.bias is not None, device="meta")
            state = {name: whole.split(widths)[number].clone() for name, whole in fused.state_dict().items()}
            part.load_state_dict(state, assign=True)
            self.parts.append(parallelize_module(part, mesh, ColwiseParallel(), src_data_rank=None))

    def forward(self, x: Tensor) -> Tensor:
        x = DTensor.from_local(x, self.mesh, [Replicate()])  # once, so that its gradient is reduced once
        return torch.cat([part(x) for part in self.parts], dim=-1)


def cut_tensors(model: CausalLM, mesh: DeviceMesh) -> None:
    """Each rank computes some of a block's heads and MLP channels. Embedding, norms and loss stay whole."""
    for pair in model.parallel_pairs():
        fused = getattr(pair.owner, pair.fused_name)
        setattr(pair.owner, pair.fused_name, Unfused(fused, pair.widths, mesh))
        parallelize_module(pair.out, mesh, RowwiseParallel(), src_data_rank=None)
        pair.widths[:] = [width // mesh.size() for width in pair.widths]


@torch.no_grad()
def reduce_whole_gradients(model: nn.Module, mesh: DeviceMesh) -> None:
    """Reduce the gradients of the parameters that tensor parallelism leaves whole.

    The norms of queries and keys have seen only this rank's heads, so their gradients add up. The others
    should agree already. They are averaged, or a GPU's rounding would let the copies drift apart.
    """
    for name, parameter in model.named_parameters():
        gradient = parameter.grad
        if isinstance(gradient, DTensor):
            cut = mesh.mesh_dim_names[0] in gradient.device_mesh.mesh_dim_names  # type: ignore[index, operator]
            gradient = None if cut else gradient.to_local()
        if gradient is not None:
            dist.all_reduce(gradient, group=mesh.get_group())
            if ".q_norm." not in name and ".k_norm." not in name:
                gradient /= mesh.size()
