"""A GPT as a first tutorial writes it, with a switch for each of two improvements."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class _Layer(nn.Module):
    def __init__(self, width: int, heads: int, *, sdpa: bool, fused_qkv: bool) -> None:
        super().__init__()
        self.heads, self.sdpa = heads, sdpa
        self.before_attention, self.after_attention = nn.LayerNorm(width), nn.Linear(width, width)
        widths = [3 * width] if fused_qkv else [width] * 3
        self.projections = nn.ModuleList(nn.Linear(width, own) for own in widths)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        normed = self.before_attention(x)
        parts = [part for project in self.projections for part in project(normed).split(x.size(2), dim=2)]
        q, k, v = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in parts)
        if self.sdpa:
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            future = torch.ones(x.size(1), x.size(1), dtype=torch.bool, device=x.device).triu(1)
            y = (q @ k.mT / math.sqrt(q.size(3))).masked_fill(future, -math.inf).softmax(dim=3) @ v
        x = x + self.after_attention(y.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class NaiveGPT(nn.Module):
    def __init__(
        self, vocab_size: int, context: int, layers: int, width: int, heads: int, **switches: bool
    ) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocab_size, width), nn.Embedding(context, width)
        self.layers = nn.Sequential(*(_Layer(width, heads, **switches) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                nn.init.normal_(module.weight, std=0.02)
            if isinstance(module, nn.Linear):
                nn.init.zeros_(module.bias)

    def forward(self, ids: Tensor) -> Tensor:
        return self.norm(self.layers(self.tokens(ids) + self.positions.weight))

    @property
    def output_weight(self) -> Tensor:
        return self.tokens.weight
