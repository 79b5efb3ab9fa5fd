"""Decoding several prompts at once with a transformers model and its own KV cache."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gptlab.data.examples.store import common_length
from gptlab.hf.base import most_positions

_WORTH_SHARING = 8  # tokens
_ALL_FULL_ATTENTION = ("llama", "granite", "gpt2")  # of the families that have no `layer_types`


def forward_arguments(network: Any) -> Mapping[str, Any]:
    return inspect.signature(network.forward).parameters


class CachedDecoder:
    """Prompts that are prefilled together share one KV cache, padded on the left, and are decoded together.

    A model that takes no positions may not honour padding, so each of its prompts has a cache of its own.
    """

    def __init__(self, network: Any, device: torch.device) -> None:
        self._network, self._device, names = network, device, forward_arguments(network)
        self.context = most_positions(network.config) or 2**62
        self._key = next((key for key in ("cache", "cache_params") if key in names), "past_key_values")
        self._pads = "position_ids" in names and self._key != "cache_params"
        # A window, a convolution or a recurrence would count padding that stands between two tokens.
        config = network.config.get_text_config()
        kinds = getattr(config, "layer_types", None) or [
            config.model_type in _ALL_FULL_ATTENTION and "full_attention"
        ]
        self._sees_all = set(kinds) == {"full_attention"}
        self._batches: dict[int, dict[str, Any]] = {}  # that each row is in

    def prefill(self, rows: list[int], prompts: list[list[int]]) -> Tensor:
        if len(rows) > 1 and not self._pads:
            return torch.cat([self.prefill([row], [ids]) for row, ids in zip(rows, prompts, strict=True)])
        batch: dict[str, Any] = {
            "rows": rows,
            "kv_cache": None,
            "mask": torch.zeros(len(rows), 0, dtype=torch.long),
        }
        self._batches |= dict.fromkeys(rows, batch)
        # What all prompts begin with is computed once. The padding then comes after it.
        ordered = sorted(prompts)
        shared = min(common_length(np.array(ordered[0]), np.array(ordered[-1])), min(map(len, prompts)) - 1)
        if len(rows) > 1 and self._sees_all and shared >= _WORTH_SHARING:
            self._forward(batch, [prompts[0][:shared]])
            batch["kv_cache"].batch_repeat_interleave(len(rows))
            batch["mask"], prompts = torch.ones(len(rows), shared).long(), [ids[shared:] for ids in prompts]
        return self._forward(batch, prompts)

    def decode(self, rows: list[int], tokens: list[int]) -> Tensor:
        new, scores = dict(zip(rows, tokens, strict=True)), dict[int, Tensor]()
        for row in rows:
            if row not in scores:  # a row that has ended, or has left for another batch, is dropped or padded
                batch = self._batches[row]
                kept = [at for at, r in enumerate(batch["rows"]) if r in new and self._batches[r] is batch]
                if self._sees_all and len(kept) < len(batch["rows"]):
                    batch["kv_cache"].batch_select_indices(torch.tensor(kept, device=self._device))
                    batch["rows"], batch["mask"] = [batch["rows"][at] for at in kept], batch["mask"][kept]
                texts = [[new[r]] if r in new and self._batches[r] is batch else [] for r in batch["rows"]]
                results = zip(batch["rows"], texts, self._forward(batch, texts), strict=True)
                scores |= {r: result for r, ids, result in results if ids}
        return torch.stack([scores[row] for row in rows])

    def _forward(self, batch: dict[str, Any], texts: list[list[int]]) -> Tensor:
        width = max(map(len, texts))
        inputs = {"input_ids": torch.tensor([[0] * (width - len(ids)) + ids for ids in texts])}
        if len(texts) > 1 or batch["mask"].numel():
            real = torch.tensor([[0] * (width - len(ids)) + [1] * len(ids) for ids in texts])
            mask = batch["mask"] = torch.cat([batch["mask"], real], dim=1)
            inputs |= {"attention_mask": mask, "position_ids": (mask.cumsum(1)[:, -width:] - 1).clamp(min=0)}
        inputs = {name: tensor.to(self._device) for name, tensor in inputs.items()}
        output = self._network(**inputs, **{self._key: batch["kv_cache"]}, use_cache=True, logits_to_keep=1)
        batch["kv_cache"] = getattr(output, self._key)
        return output.logits[:, -1]
