"""The fallback for models that the engine's KV cache cannot serve: transformers' own cache, and padding."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional as F

from gptlab.hf.base import most_positions

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def forward_arguments(network: "PreTrainedModel") -> Mapping[str, inspect.Parameter]:
    return inspect.signature(network.forward).parameters


@contextmanager
def attention_named(network: "PreTrainedModel", name: str) -> Iterator[None]:
    """Inside, the network's layers use the attention that transformers knows by that name."""
    earlier = network.config._attn_implementation
    network.config._attn_implementation = name
    try:
        yield
    finally:
        network.config._attn_implementation = earlier


@dataclass
class _Batch:
    rows: list[int]
    mask: Tensor  # (rows, tokens so far), with 0 for padding
    cache: Any = None


class StockDecoder:
    """Texts that begin together share one cache, padded on the left, until the last of them is done.

    A model that takes no positions may not honour padding, so each of its texts has a cache to itself.
    """

    refills = False

    def __init__(
        self, network: "PreTrainedModel", attention: str, device: torch.device, rows: int, length: int
    ) -> None:
        self.rows, self.length = rows, length
        self._network, self._attention, self._device = network, attention, device
        names = forward_arguments(network)
        self._cache_name = next(
            (name for name in ("cache", "cache_params") if name in names), "past_key_values"
        )
        self._pads = "position_ids" in names and self._cache_name != "cache_params"
        self._texts: dict[int, list[int]] = {}
        self._batches: list[_Batch] = []

    def prefill(self, texts: Mapping[int, list[int]]) -> None:
        """The first step computes them, together with its tokens."""
        self._texts, self._batches = dict(texts), []

    def step(self, rows: list[int], tokens: list[int], positions: list[int]) -> Tensor:
        new = {row: [token] for row, token in zip(rows, tokens, strict=True)}
        for row in rows:
            self._texts[row] += new[row]
        self._batches = [batch for batch in self._batches if any(row in new for row in batch.rows)]
        # The padding takes up room too, and some models have a mask that is only as large as their context.
        context = most_positions(self._network.config)
        if not self._batches or any(batch.mask.size(1) == context for batch in self._batches):
            groups = [rows] if self._pads else [[row] for row in rows]
            self._batches = [_Batch(group, torch.zeros(len(group), 0, dtype=torch.long)) for group in groups]
            new = self._texts
        logits: dict[int, Tensor] = {}
        for batch in self._batches:
            logits.update(
                zip(batch.rows, self._extend(batch, [new.get(row, []) for row in batch.rows]), strict=True)
            )
        return torch.stack([logits[row] for row in rows])

    def _extend(self, batch: _Batch, texts: list[list[int]]) -> Tensor:
        """Add those tokens to the batch's rows, and return each row's last logits."""
        width = max(map(len, texts))
        padding = torch.tensor([width - len(ids) for ids in texts])
        rows = [F.pad(torch.tensor(ids, dtype=torch.long), (width - len(ids), 0)) for ids in texts]
        batch.mask = torch.cat([batch.mask, torch.arange(width) >= padding[:, None]], dim=1)
        inputs = {"input_ids": torch.stack(rows)}
        if len(texts) > 1:
            inputs["attention_mask"] = batch.mask
            inputs["position_ids"] = (batch.mask.cumsum(1)[:, -width:] - 1).clamp(min=0)
        inputs = {name: tensor.to(self._device) for name, tensor in inputs.items()}
        # transformers hands the output layer a strided slice. Torch then multiplies row by row, and in
        # 16 bits a CPU copies the whole matrix for each row.
        head = self._network.get_output_embeddings()
        with (
            head.register_forward_pre_hook(lambda _, given: (given[0].contiguous(), *given[1:])),
            attention_named(self._network, self._attention),
        ):
            output = self._network(
                **inputs, **{self._cache_name: batch.cache}, use_cache=True, logits_to_keep=1
            )
        batch.cache = getattr(output, self._cache_name)
        return output.logits[:, -1]
