"""Compute an MLP in tiles along the sequence, so that only one tile's activations exist at a time.

An MLP treats each token alone, so the result is the same. The price is one more forward pass of the MLP.
"""

import inspect
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


class Tiles(NamedTuple):
    tokens: int  # in a tile
    has_dropout: bool = False


@torch._disable_dynamo  # the loop would be compiled anew for each number of tiles
def in_tiles(compute: Callable[..., Tensor], tiles: Tiles, *inputs: Tensor) -> Tensor:
    """`compute(*inputs)`, where the inputs and the result have a row for each token."""
    if len(inputs[0]) <= tiles.tokens:
        return compute(*inputs)
    results = []
    for tile in zip(*(rows.split(tiles.tokens) for rows in inputs), strict=True):
        if torch.is_grad_enabled():
            results.append(
                checkpoint(compute, *tile, use_reentrant=False, preserve_rng_state=tiles.has_dropout)
            )
        else:
            results.append(compute(*tile))
    return torch.cat(results)


def plain_mlps(model: nn.Module) -> list[nn.Module]:
    """transformers' MLPs that take only hidden states, and in which tokens meet no router or convolution."""
    return [
        module
        for module in model.modules()
        if type(module).__name__.endswith("MLP")
        and len(inspect.signature(type(module).forward).parameters) == 2
        and not any(weight.ndim > 2 for weight in module.parameters())
        and not any("expert" in name for name, _ in module.named_modules())
    ]


def tile_mlps(mlps: Sequence[Any], tiles: Tiles | None) -> None:
    for mlp in mlps:
        if tiles:
            mlp.tiles, mlp.forward = tiles, MethodType(_tiled_forward, mlp)
        elif vars(mlp).pop("tiles", None):
            del mlp.forward


def _tiled_forward(mlp: Any, hidden: Tensor) -> Tensor:
    def compute(rows: Tensor) -> Tensor:
        return type(mlp).forward(mlp, rows[None]).squeeze(0)

    return in_tiles(compute, mlp.tiles, hidden.flatten(0, -2)).unflatten(0, hidden.shape[:-1])
