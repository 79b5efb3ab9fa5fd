"""The GPT's forward pass with a KV cache, for generating.

It repeats the function of `gpt.py` on that model's bare tensors. A decoding step is a few hundred tiny
operations, so calling modules, and normalising queries and keys apart, would be a large share of it.
Tests hold the two to the same logits.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


def rotate(x: Tensor, rotary: Tensor | tuple[Tensor, ...]) -> Tensor:
    """Turn each pair (i, i + head_dim / 2) of a head by its position's angle."""
    cos, signed_sin = rotary  # (time, 1, head_dim)
    return x * cos + x.roll(x.size(-1) // 2, dims=-1) * signed_sin


class CachedGPT:
    def __init__(self, model: Any, rows: int, most_tokens: int) -> None:
        shape, self._model, self._device = model.spec, model, model.embedding.weight.device
        self.context, self._lengths = shape.context, [0] * rows
        size = (shape.n_layer, 2, rows, shape.n_kv_head, min(shape.context, most_tokens), shape.head_dim)
        self._kv_cache = [tuple(layer) for layer in torch.zeros(size, device=self._device)]
        self._blocks = [self._tensors(block) for block in model.blocks]

    def prefill(self, rows: list[int], prompts: list[list[int]]) -> Tensor:
        scores = []
        for row, ids in zip(rows, prompts, strict=True):
            self._lengths[row] = 0
            scores.append(self._forward([row], torch.tensor([ids], device=self._device)))
        return torch.cat(scores)

    def decode(self, rows: list[int], tokens: list[int]) -> Tensor:
        return self._forward(rows, torch.tensor(tokens, device=self._device)[:, None])

    def _tensors(self, block: Any) -> tuple[Any, ...]:
        attention, shape, gains = block.attention, self._model.spec, None
        if shape.qk_norm:  # queries and keys are normalised and rotated as one tensor
            parts = ((attention.q_norm, shape.n_head), (attention.k_norm, shape.n_kv_head))
            gains = torch.cat([norm.weight.expand(heads, -1) for norm, heads in parts])
        layers = (attention.qkv, attention.out, block.mlp.up, block.mlp.out)
        return block.attention_norm, block.mlp_norm, gains, *((layer.weight, layer.bias) for layer in layers)

    def _forward(self, rows: list[int], ids: Tensor) -> Tensor:
        model, shape, time = self._model, self._model.spec, ids.size(1)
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
        heads, turned, grouped = shape.n_head, shape.n_head + shape.n_kv_head, shape.n_head != shape.n_kv_head
        layers = zip(self._kv_cache, self._blocks, strict=True)
        for (keys, values), (first_norm, second_norm, gains, qkv, out, up, down) in layers:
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
            y = F.scaled_dot_product_attention(q, k, v, mask, is_causal=time > 1, enable_gqa=grouped)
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


def _normed(x: Tensor, norm: Any) -> Tensor:
    if norm.bias is None:
        return _by_rms(x, norm.eps).mul_(norm.weight)
    return F.layer_norm(x, x.shape[-1:], norm.weight, norm.bias, norm.eps)
