"""Next-token scores for several texts at once, from a cache of keys and values."""

import inspect
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

from gptlab.model.gpt import GPT, Norm, rotate


class Decoder(Protocol):
    context: int

    def restart(self, row: int, ids: list[int]) -> Tensor:
        """Forget the row's text and take `ids`. Returns the scores of the token after them."""

    def step(self, rows: list[int], tokens: list[int]) -> Tensor:
        """Add a token to each of those rows. Returns (rows, vocabulary)."""


class NativeDecoder:
    """The GPT's function again, on its bare tensors: for one token, module calls cost much."""

    def __init__(self, model: GPT, rows: int, most_tokens: int) -> None:
        shape, self._model, self._device = model.shape, model, model.embedding.weight.device
        self.context, self._lengths = shape.context, [0] * rows
        size = (shape.n_layer, 2, rows, shape.n_kv_head, min(shape.context, most_tokens), shape.head_dim)
        self._cache = [tuple(layer) for layer in torch.zeros(size, device=self._device)]
        self._blocks = [self._tensors(block) for block in model.blocks]

    def restart(self, row: int, ids: list[int]) -> Tensor:
        self._lengths[row] = 0
        return self._forward([row], torch.tensor([ids], device=self._device))[0]

    def step(self, rows: list[int], tokens: list[int]) -> Tensor:
        return self._forward(rows, torch.tensor(tokens, device=self._device)[:, None])

    def _tensors(self, block: Any) -> tuple[Any, ...]:
        attention, shape, gains = block.attention, self._model.shape, None
        if shape.qk_norm:  # queries and keys are normalised and rotated as one tensor
            parts = ((attention.q_norm, shape.n_head), (attention.k_norm, shape.n_kv_head))
            gains = torch.cat([norm.weight.expand(heads, -1) for norm, heads in parts])
        layers = (attention.qkv, attention.out, block.mlp.up, block.mlp.out)
        return block.attention_norm, block.mlp_norm, gains, *((layer.weight, layer.bias) for layer in layers)

    def _forward(self, rows: list[int], ids: Tensor) -> Tensor:
        model, shape, time = self._model, self._model.shape, ids.size(1)
        starts = [self._lengths[row] for row in rows]
        end, alone = max(starts) + time, len(rows) == 1
        places = torch.tensor(starts, device=self._device)[:, None] + torch.arange(time, device=self._device)
        x = F.embedding(ids, model.embedding.weight)
        if model.positions is not None:
            x = x + model.positions(places)
        rotary = None if model.rotary is None else tuple(model.rotary[:, places])
        # Rows of different lengths each write at their own place, and see only up to it.
        which = slice(rows[0], rows[0] + 1) if alone else torch.tensor(rows, device=self._device)
        mask = None if alone else (torch.arange(end, device=self._device) <= places)[:, None, None]
        read = slice(None) if len(rows) == len(self._lengths) else which
        heads, turned = shape.n_head, shape.n_head + shape.n_kv_head
        for (keys, values), (first_norm, second_norm, gains, qkv, out, up, down) in zip(
            self._cache, self._blocks, strict=True
        ):
            fused = F.linear(_normed(x, first_norm), *qkv).unflatten(-1, (-1, shape.head_dim))
            qk, v = fused[:, :, :turned], fused[:, :, turned:]
            if gains is not None:
                qk = _by_rms(qk, shape.norm_eps).mul_(gains)
            if rotary is not None:
                qk = rotate(qk, rotary)
            if alone:
                keys[which, :, starts[0] : end] = qk[:, :, heads:].transpose(1, 2)
                values[which, :, starts[0] : end] = v.transpose(1, 2)
            else:
                keys[which, :, places[:, 0]], values[which, :, places[:, 0]] = qk[:, 0, heads:], v[:, 0]
            q, k, v = qk[:, :, :heads].transpose(1, 2), keys[read, :, :end], values[read, :, :end]
            y = F.scaled_dot_product_attention(
                q, k, v, mask, is_causal=time > 1, enable_gqa=heads != shape.n_kv_head
            )
            x = F.linear(y.transpose(1, 2).flatten(2), *out).add_(x)
            inner = F.linear(_normed(x, second_norm), *up)
            if shape.arch == "modern":
                inner = F.silu(inner[..., : shape.d_mlp]).mul_(inner[..., shape.d_mlp :])
            else:
                inner = F.gelu(inner, approximate="tanh")
            x = F.linear(inner, *down).add_(x)
        for row in rows:
            self._lengths[row] += time
        return model.logits(_normed(x[:, -1], model.norm))


def _by_rms(x: Tensor, eps: float) -> Tensor:
    return x * (x * x).mean(-1, keepdim=True).add_(eps).rsqrt_()


def _normed(x: Tensor, norm: Norm) -> Tensor:
    if norm.bias is None:
        return _by_rms(x, norm.eps).mul_(norm.weight)
    return F.layer_norm(x, x.shape[-1:], norm.weight, norm.bias, norm.eps)


class StockDecoder:
    """For a transformers model. Each row has the model's own kind of cache, and rows take turns."""

    def __init__(self, model: Any, vocab_size: int) -> None:
        self._model, self._vocab_size = model, vocab_size
        self.context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 2**62
        names = inspect.signature(model.forward).parameters
        self._key = next((key for key in ("cache", "cache_params") if key in names), "past_key_values")
        self._caches: dict[int, Any] = {}

    def restart(self, row: int, ids: list[int]) -> Tensor:
        self._caches[row] = None
        return self._forward(row, ids)

    def step(self, rows: list[int], tokens: list[int]) -> Tensor:
        return torch.stack([self._forward(row, [token]) for row, token in zip(rows, tokens, strict=True)])

    def _forward(self, row: int, ids: list[int]) -> Tensor:
        inputs = {"input_ids": torch.tensor([ids], device=self._model.device), self._key: self._caches[row]}
        output = self._model(**inputs, use_cache=True, logits_to_keep=1)
        self._caches[row] = getattr(output, self._key)
        return output.logits[0, -1, : self._vocab_size]
