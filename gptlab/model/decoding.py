"""The native GPT as the generation engine runs it, attending over the engine's KV cache.

A decoding step is a few hundred tiny operations, and calling modules would double a small model's time. So
`_JoinedBlock` computes `gpt.Block` on that block's bare weights. Tests hold the two to the same logits.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from gptlab.engine.decoder import Decoding, onednn_linear
from gptlab.engine.kv_cache import CacheView, Scores
from gptlab.hardware.detect import onednn_has_avx512
from gptlab.model.shape import GPTShape

Layer = Callable[[Tensor], Tensor]
_PLAIN_SCORES = Scores()


class GPTDecoding(Decoding):
    def __init__(self, model: Any) -> None:
        """`model` is a `GPT`."""
        shape, self.device = model.spec, model.device
        linear = onednn_linear if self.device.type == "cpu" and onednn_has_avx512() else F.linear
        self._embedding, self._rotary = model.embedding.weight, model.rotary
        self._positions = None if model.positions is None else model.positions.weight
        self._blocks = [_JoinedBlock(block, shape, linear) for block in model.blocks]
        self._norm = _norm_of(model.norm)
        self._head = _linear_of(linear, model.output_weight.detach()[: shape.vocab_size], None)
        self.bytes_per_token = shape.kv_cache_bytes(1, self._embedding.element_size())

    def running(self) -> AbstractContextManager[object]:
        return torch.inference_mode()

    def refresh(self) -> None:
        for block in self._blocks:
            block.refresh()

    def forward(self, ids: Tensor, positions: Tensor, view: CacheView, *, logits: bool) -> Tensor:
        x = self._embedding.index_select(0, ids)  # (tokens, width)
        if self._positions is not None:
            x += self._positions.index_select(0, positions)
        rotary = None if self._rotary is None else self._rotary.index_select(1, positions).unbind()
        for block in self._blocks:
            x = block(x, rotary, view)
        return self._head(self._norm(x)) if logits else x


class _JoinedBlock:
    """Queries and keys are normalised and rotated as one tensor."""

    def __init__(self, block: Any, shape: GPTShape, linear: Callable[..., Tensor]) -> None:
        self._shape, self._attention = shape, block.attention
        self._attention_norm, self._mlp_norm = _norm_of(block.attention_norm), _norm_of(block.mlp_norm)
        self._qkv, self._attention_out, self._up, self._mlp_out = (
            _linear_of(linear, layer.weight, layer.bias)
            for layer in (block.attention.qkv, block.attention.out, block.mlp.up, block.mlp.out)
        )
        self._head_gains = None
        if shape.qk_norm:
            self._head_gains = block.attention.q_norm.weight.new_empty(
                shape.n_head + shape.n_kv_head, shape.head_dim
            )

    @torch.no_grad()
    def refresh(self) -> None:
        if self._head_gains is not None:
            self._head_gains[: self._shape.n_head] = self._attention.q_norm.weight
            self._head_gains[self._shape.n_head :] = self._attention.k_norm.weight

    def __call__(self, x: Tensor, rotary: tuple[Tensor, ...] | None, view: CacheView) -> Tensor:
        shape, tokens = self._shape, x.size(0)
        heads = self._qkv(self._attention_norm(x)).view(tokens, -1, shape.head_dim)
        qk, v = heads.split_with_sizes((shape.n_head + shape.n_kv_head, shape.n_kv_head), 1)
        if self._head_gains is not None:
            qk = torch.rms_norm(qk, (shape.head_dim,), None, shape.norm_eps).mul_(self._head_gains)
        if rotary is not None:
            cos, signed_sin = rotary  # (tokens, 1, head_dim)
            qk = (qk * cos).addcmul_(qk.roll(shape.head_dim // 2, -1), signed_sin)
        q, k = qk.split_with_sizes((shape.n_head, shape.n_kv_head), 1)
        x += self._attention_out(view.attend(q, k, v, _PLAIN_SCORES).reshape(tokens, -1))
        inner = self._up(self._mlp_norm(x))
        if shape.arch == "modern":
            gate, value = inner.chunk(2, -1)
            return x.add_(self._mlp_out(F.silu(gate).mul_(value)))
        return x.add_(self._mlp_out(F.gelu(inner, approximate="tanh")))


def _linear_of(linear: Callable[..., Tensor], weight: Tensor, bias: Tensor | None) -> Layer:
    """The arguments go by position, since torchao's int8 weights take no keywords."""
    return lambda x: linear(x, weight, bias)


def _norm_of(norm: Any) -> Layer:
    settings = {"normalized_shape": norm.weight.shape, "weight": norm.weight, "eps": norm.eps}
    if norm.bias is None:
        return partial(torch.rms_norm, **settings)
    return partial(F.layer_norm, bias=norm.bias, **settings)
