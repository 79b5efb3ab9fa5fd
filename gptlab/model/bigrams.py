"""Start an untied GPT as a bigram model of its corpus.

A new GPT's blocks are the identity, so its logits for a token are that token's embedding times the output
layer. Counting pairs of neighbours and factoring their table takes under a second, and gives what gradient
descent spends its first few hundred thousand tokens on. The architecture does not change.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from gptlab.model.gpt import GPT

EMBEDDING_RMS = 0.25
_DISCOUNT = 0.5  # taken off each pair's count, as in Kneser and Ney's smoothing
_WEIGHT_POWER = 0.35  # a token's error in the factors counts by this power of its frequency
_LONGEST = 1.2  # the greatest length of an embedding, as a multiple of their root mean square
_POWER_ITERATIONS = 2


@torch.no_grad()
def start_from_bigrams(model: GPT, windows: np.ndarray) -> None:
    """`windows` is (count, time) of training tokens. Draws on torch's generator."""
    size, width = model.spec.vocab_size, model.spec.d_model
    ids = windows.astype(np.int64)
    pairs, counts = map(torch.from_numpy, np.unique(ids[:, :-1] * size + ids[:, 1:], return_counts=True))
    first, second = pairs // size, pairs % size
    frequency = _shares(torch.from_numpy(np.bincount(ids.ravel(), minlength=size)))
    # A pair that was never seen falls back on how many different tokens its second one follows. So
    # log P(second | first) is log(fallback), plus a table that is zero for such pairs, plus a row's constant.
    fallback, followers = _shares(second.bincount(minlength=size)), first.bincount(minlength=size)
    table = torch.log1p((counts - _DISCOUNT) / (followers[first] * fallback[second]))

    weight = frequency**_WEIGHT_POWER
    table *= weight[first] * weight[second]
    factors = _factor(first, second, table, size, rank=max(0, min(width - 2, size)))
    inputs, outputs = (factor / weight[:, None] for factor in factors)

    # The last norm would rescale each token's logits by its own length. So long embeddings are shortened,
    # and short ones filled up with noise in channels that the output layer does not read.
    lengths = inputs.norm(dim=1, keepdim=True)
    length = _LONGEST * math.sqrt(frequency @ lengths.squeeze(1) ** 2) or 1.0
    noise = F.normalize(torch.randn(size, width - 1 - inputs.size(1)), dim=1)
    noise *= (length**2 - lengths**2).clamp(min=0).sqrt()
    constant, prior = torch.full((size, 1), length / 2), fallback.log()[:, None]
    inputs = torch.cat([inputs * length / lengths.clamp(min=length), noise, constant], dim=1)
    outputs = torch.cat([outputs, torch.zeros_like(noise), (prior - prior.mean()) / constant], dim=1)

    rms = inputs.square().mean().sqrt()
    rotation = _orthonormal(torch.randn(width, width))  # so that no channel is special to AdamW
    model.embedding.weight[:size] = inputs @ rotation * (EMBEDDING_RMS / rms)
    model.output_weight[:size] = outputs @ rotation * rms
    model.norm.weight.fill_(1)


def _shares(counts: Tensor) -> Tensor:
    return F.normalize(counts + 0.5, p=1, dim=0)


def _factor(rows: Tensor, columns: Tensor, values: Tensor, size: int, rank: int) -> tuple[Tensor, Tensor]:
    """Two (size, rank) factors of like scale, with `left @ right.T` near that sparse square table.

    This is a randomised SVD without its last rotation, whose signs would differ between machines.
    """

    def product(sources: Tensor, targets: Tensor) -> Callable[[Tensor], Tensor]:
        order = targets.argsort(stable=True)
        offsets = torch.searchsorted(targets[order], torch.arange(size))
        picked, weights = sources[order], values[order]
        return lambda x: F.embedding_bag(picked, x, offsets, mode="sum", per_sample_weights=weights)

    if not rank:
        return torch.zeros(size, 0), torch.zeros(size, 0)
    times, transposed_times = product(columns, rows), product(rows, columns)
    right = torch.randn(size, rank)
    for _ in range(1 + _POWER_ITERATIONS):
        left = _orthonormal(times(_orthonormal(right)))
        right = transposed_times(left)
    return left @ _gram_power(right, 0.25), right @ _gram_power(right, -0.25)


def _orthonormal(columns: Tensor) -> Tensor:
    return columns @ _gram_power(columns, -0.5)


def _gram_power(columns: Tensor, power: float) -> Tensor:
    """A power of `columns.T @ columns`, which leaves out the directions that are only rounding."""
    values, vectors = torch.linalg.eigh(columns.double().T @ columns.double())
    powers = torch.where(values > 1e-10 * values.max(), values**power, 0)
    return ((vectors * powers) @ vectors.T).float()
