"""The optimizer on several ranks: Muon's work is shared out, and a shard is updated where it lies."""

import math
from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from gptlab.engine.causal_lm import CausalLM
from gptlab.optim.muon import aspect_gain, muon_step, stacks_by
from gptlab.optim.optimizer import GPTOptimizer
from gptlab.optim.rules import Step
from gptlab.planning.settings import Plan
from gptlab.runs.shards import piece_of

Heights = dict[str, list[int]]


def trained_heights(model: CausalLM) -> Heights:
    """The trained parameters by name, as a checkpoint numbers them, with their projections' heights."""
    names, matrices = {p: name for name, p in model.named_parameters() if p.requires_grad}, model.matrices()
    return {names[p]: matrices.get(p, []) for p in (*matrices, *names)}


class SharingOptimizer(GPTOptimizer):
    """For ranks with the same gradients. Each orthogonalises some matrices, and gathers the rest."""

    group: dist.ProcessGroup | None = None  # those ranks, or None for all

    def _orthogonalise(self, matrices: Tensor) -> Tensor:
        rank, size = dist.get_rank(self.group), dist.get_world_size(self.group)
        if size == 1:
            return super()._orthogonalise(matrices)
        per_rank = math.ceil(len(matrices) / size)
        local = matrices.new_zeros(per_rank, *matrices.shape[1:], dtype=self.muon_dtype)
        if len(share := matrices[rank * per_rank : (rank + 1) * per_rank]):
            local[: len(share)] = super()._orthogonalise(share)
        gathered = local.new_empty(size * per_rank, *local.shape[1:])
        dist.all_gather(list(gathered.split(per_rank)), local, self.group)
        return gathered[: len(matrices)]


class ShardedOptimizer(SharingOptimizer):
    """For a rank with a part of the model: shards as DTensors, or some whole parameters, or both.

    It works on the local tensors alone, since fused kernels and `clip_grad_norm_` refuse a mixture.
    `whole` is `trained_heights` of the model before it was cut.
    """

    def __init__(self, model: CausalLM, whole: Heights, plan: Plan, muon_dtype: torch.dtype) -> None:
        self._names = {p: name for name, p in model.named_parameters() if p.requires_grad}
        self._whole, matrices = whole, {}
        for parameter, name in self._names.items():
            origin, piece = piece_of(name)
            if whole[origin]:
                matrices[parameter] = whole[origin] if piece is None else [len(parameter)]
        super().__init__(self._names, matrices, plan.optimizer, muon_dtype, offload=plan.execution.offload)
        # How many ranks hold a copy of each parameter's local values.
        self.copies = {p: plan.layout.ranks // plan.layout.pipeline // _shards(p) for p in self._names}

    def _local(self, tensor: Any) -> Tensor:
        return tensor._local_tensor if isinstance(tensor, DTensor) else tensor

    def _gradient_norm(self) -> Tensor:
        by_copies = defaultdict(list)
        for parameter, copies in self.copies.items():
            if parameter.grad is not None:
                by_copies[copies].append(self._local(parameter.grad))
        squares = [
            torch.nn.utils.get_total_norm(gradients) ** 2 / copies for copies, gradients in by_copies.items()
        ]
        total = torch.stack(squares).sum()
        dist.all_reduce(total)
        return total.sqrt()

    def muon(self, used: list[Any], step: Step) -> None:
        if not isinstance(used[0], DTensor):
            return super().muon(used, step)

        def direct(shards: Tensor, first: int) -> tuple[Tensor, float]:
            like = used[first]
            whole = torch.stack(
                [_as_shard(shard, like).full_tensor() for shard in shards.to(self.muon_dtype)]
            )
            maps = [self._orthogonalise(m) * aspect_gain(m) for m in whole.split(self._heights[like], dim=1)]
            return torch.stack([_local_part(matrix, like) for matrix in torch.cat(maps, dim=1)]), 1.0

        kinds = [(p.shape, p.placements, tuple(self._heights[p])) for p in used]
        with self.moments(used, "momentum") as momenta:
            muon_step(
                [self._local(parameter) for parameter in used],
                [self._local(parameter.grad) for parameter in used],
                momenta,
                step,
                momentum=self.settings.momentum,
                stacks=stacks_by(kinds, [parameter.numel() for parameter in used]),
                direct=direct,
                look_ahead=self.look_ahead,
            )

    def state_dict(self) -> dict[str, Any]:
        """The state by parameter name, in the form that `runs.shards` stores."""
        state = {
            name: {key: _as_shard(value, p) if value.ndim else value for key, value in self.state[p].items()}
            for p, name in self._names.items()
        }
        return {"state": state, "order": list(self._whole)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take this rank's part of a state that is in the form of one device's."""
        stored = {name: state_dict["state"][index] for index, name in enumerate(self._whole)}
        for parameter, name in self._names.items():
            origin, piece = piece_of(name)
            for key, tensor in self.state[parameter].items():
                whole = stored[origin][key]
                if whole.ndim and piece is not None:  # a bias is cut as its layer's weight is
                    whole = whole.split(self._whole[origin.rpartition(".")[0] + ".weight"])[piece]
                tensor.copy_(_local_part(whole, parameter) if whole.ndim else whole)


def _shards(parameter: Tensor) -> int:
    if not isinstance(parameter, DTensor):
        return 1
    sizes = zip(parameter.device_mesh.shape, parameter.placements, strict=True)
    return math.prod(size for size, placement in sizes if not placement.is_replicate())


def _as_shard(local: Tensor, like: Tensor) -> Any:
    if not isinstance(like, DTensor):
        return local
    return DTensor.from_local(
        local, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
    )


def _local_part(whole: Tensor, like: Tensor) -> Tensor:
    if not isinstance(like, DTensor):
        return whole
    return distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None).to_local()
