"""Single rows of the embedding and of the output layer, trained beside LoRA as peft's trainable tokens.

peft copies the whole table in each forward pass, takes its whole gradient, and sends the rows' ids from the
host, which a CUDA graph cannot replay. These forms give the same results, and touch only the rows.
"""

from __future__ import annotations

from types import MethodType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gptlab.engine.loss import TrainedRows

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def token_adapter(table: nn.Module) -> Any:
    """peft's layer that holds the trained rows of an embedding or an output layer, or None."""
    return getattr(table, "token_adapter", None)


def without_rows(table: nn.Module) -> Any:
    """The frozen embedding or output layer beneath any trained rows."""
    return adapter.base_layer if (adapter := token_adapter(table)) else table


def is_token_rows(parameter_name: str) -> bool:
    return ".trainable_tokens_delta." in parameter_name


def trained_rows(table: nn.Module) -> TrainedRows | None:
    """The trained rows, unless adapters are switched off. `fuse_token_rows` must have been called."""
    adapter = token_adapter(table)
    if not adapter or adapter.disable_adapters:
        return None
    return TrainedRows(adapter.token_ids, adapter.trainable_tokens_delta["default"])


def fuse_token_rows(network: PreTrainedModel) -> None:
    for table, forward in (
        (network.get_input_embeddings(), _embed),
        (network.get_output_embeddings(), _score),
    ):
        if adapter := token_adapter(table):
            ids = torch.tensor(adapter.token_indices["default"], device=adapter.base_layer.weight.device)
            adapter.register_buffer("token_ids", ids, persistent=False)
            adapter.forward = MethodType(forward, adapter)


def _embed(adapter: Any, ids: Tensor) -> Tensor:
    frozen = adapter.base_layer(ids)
    if adapter.disable_adapters:
        return frozen
    is_trained, slots = (ids[..., None] == adapter.token_ids).max(dim=-1)
    rows = F.embedding(slots, adapter.trainable_tokens_delta["default"]).to(frozen.dtype)
    if (scale := adapter._get_embed_scale()) is not None:  # Gemma's
        rows = rows * scale.to(rows)
    return torch.where(is_trained[..., None], rows, frozen)


def _score(adapter: Any, hidden: Tensor) -> Tensor:
    layer, ids = adapter.base_layer, adapter.token_ids
    if adapter.disable_adapters:
        return layer(hidden)
    rows = adapter.trainable_tokens_delta["default"].to(layer.weight.dtype)
    bias = None if layer.bias is None else layer.bias.index_select(0, ids)
    return layer(hidden).index_copy(-1, ids, F.linear(hidden, rows, bias))
