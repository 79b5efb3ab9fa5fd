"""Tensor parallelism: each rank computes some of a block's heads, and some of its MLP's channels."""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from gptlab.model.gpt import GPT, MLP, Attention


class Unfused(nn.Module):
    """The maps of a fused layer, each cut by itself. Cut as one, a rank would get queries and no keys."""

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


def cut_tensors(model: GPT, mesh: DeviceMesh) -> None:
    """The embedding, the norms and the loss stay whole on every rank."""
    for layer in list(model.modules()):
        if isinstance(layer, Attention | MLP):
            name = "qkv" if isinstance(layer, Attention) else "up"
            setattr(layer, name, Unfused(getattr(layer, name), layer.widths, mesh))
            parallelize_module(layer.out, mesh, RowwiseParallel(), src_data_rank=None)
            layer.widths = [width // mesh.size() for width in layer.widths]


@torch.no_grad()
def reduce_whole_gradients(model: nn.Module, mesh: DeviceMesh) -> None:
    """A query's or a key's gain has seen this rank's heads only, so its gradients add up.

    The others should agree already. They are averaged, or a GPU's rounding would let the copies drift apart.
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
