"""The optimizer on several ranks: Muon's work is shared out, and a shard is updated where it lies."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from gptlab.optim.muon import aspect_gain, muon_step, stacks_by
from gptlab.optim.optimizer import GPTOptimizer
from gptlab.optim.rules import OptimizerSettings, Step


@dataclass(frozen=True)
class Origin:
    """Where one of a rank's parameters lies in the whole model."""

    name: str  # this rank's name for it
    index: int  # among the parameters of the optimizer of one device
    rows: slice


class SharingOptimizer(GPTOptimizer):
    """For ranks with the same gradients. Each orthogonalises some matrices, and gathers the rest."""

    group: Any = None  # of those ranks; None for all

    def _orthogonalise(self, matrices: Tensor) -> Tensor:
        rank, size = dist.get_rank(self.group), dist.get_world_size(self.group)
        if size == 1:
            return super()._orthogonalise(matrices)
        each = -(-len(matrices) // size)
        own = matrices.new_zeros(each, *matrices.shape[1:], dtype=self.muon_dtype)
        if len(share := matrices[rank * each : (rank + 1) * each]):
            own[: len(share)] = super()._orthogonalise(share)
        gathered = own.new_empty(size * each, *own.shape[1:])
        dist.all_gather(list(gathered.split(each)), own, self.group)
        return gathered[: len(matrices)]


class ShardedOptimizer(SharingOptimizer):
    """For a rank with a part of the model: shards as DTensors, or some whole parameters, or both.

    It works on the local tensors alone, since fused kernels and `clip_grad_norm_` refuse a mixture.
    `copies` is how many ranks hold each plain parameter. `order` names the whole model's parameters.
    """

    def __init__(
        self,
        origins: Mapping[nn.Parameter, Origin],
        matrices: Mapping[nn.Parameter, list[int]],
        settings: OptimizerSettings,
        muon_dtype: torch.dtype,
        *,
        order: list[str],
        copies: Mapping[nn.Parameter, int] | None = None,
        offload: bool = False,
    ) -> None:
        super().__init__(origins, matrices, settings, muon_dtype, offload=offload)
        self._origins, self._order = origins, order
        self._copies = {p: (copies or {}).get(p) or dist.get_world_size() // _shards(p) for p in origins}

    def _local(self, tensor: Any) -> Tensor:
        return tensor._local_tensor if isinstance(tensor, DTensor) else tensor

    def _gradient_norm(self) -> Tensor:
        by_copies = defaultdict(list)
        for parameter, copies in self._copies.items():
            if parameter.grad is not None:
                by_copies[copies].append(self._local(parameter.grad))
        squares = [torch.nn.utils.get_total_norm(own) ** 2 / copies for copies, own in by_copies.items()]
        total = torch.stack(squares).sum()
        dist.all_reduce(total)
        return total.sqrt()

    def muon(self, used: list[Any], step: Step) -> None:
        if not isinstance(used[0], DTensor):
            return super().muon(used, step)

        def direct(shards: Tensor, first: int) -> tuple[Tensor, float]:
            like = used[first]
            whole = torch.stack([_as_shard(own, like).full_tensor() for own in shards.to(self.muon_dtype)])
            maps = [self._orthogonalise(m) * aspect_gain(m) for m in whole.split(self._heights[like], dim=1)]
            return torch.stack([_own_part(matrix, like) for matrix in torch.cat(maps, dim=1)]), 1.0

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
        """By name, in the form that `runs.shards` stores."""
        state = {
            origin.name: {
                key: _as_shard(value, p) if value.ndim else value for key, value in self.state[p].items()
            }
            for p, origin in self._origins.items()
        }
        return {"state": state, "order": self._order}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """From that of one device."""
        for parameter, origin in self._origins.items():
            for key, tensor in self.state[parameter].items():
                whole = state_dict["state"][origin.index][key]
                tensor.copy_(_own_part(whole[origin.rows], parameter) if whole.ndim else whole)


def trained_order(parameters: Iterable[nn.Parameter], matrices: Iterable[nn.Parameter]) -> list[nn.Parameter]:
    """As `GPTOptimizer` numbers them in a checkpoint."""
    return list(dict.fromkeys([*matrices, *(p for p in parameters if p.requires_grad)]))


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


def _own_part(whole: Tensor, like: Tensor) -> Tensor:
    if not isinstance(like, DTensor):
        return whole
    return distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None).to_local()
