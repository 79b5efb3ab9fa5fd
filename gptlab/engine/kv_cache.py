"""The KV cache, and attention over it.

Each layer has `rows` × `length` places for keys and values, and each text that is being continued has a row.
A forward pass takes its tokens in one flat sequence, with no padding. A `CacheView` says where each of them
is stored and what it attends to, and the model's layers call its `attend` in place of their own attention.
"""

import logging
import math
import mmap
import sys
from collections.abc import Sequence
from functools import cache, cached_property
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from gptlab.engine import attention
from gptlab.engine.mixing import Mixing
from gptlab.errors import one_line

log = logging.getLogger(__name__)

_PLACES_PER_CALL = 256  # a CPU attends to about this many places in the time that one more call costs
_FLASH_TOLERANCE = 0.03


class Scores(NamedTuple):
    """How a layer turns the products of queries and keys into weights."""

    scale: float | None = None
    window: int | None = None  # a query sees only this many keys, its own included
    softcap: float | None = None  # Gemma 2's
    sinks: Tensor | None = None  # gpt-oss's: (heads,) scores of a key whose value is zero


class Span(NamedTuple):
    """Neighbouring rows that attend in one call."""

    row: int  # the first of them
    rows: int
    tokens: int  # that each row adds in this pass
    reach: int  # no row is longer afterwards
    is_exact: bool = True  # whether the longest row is just that long


def takes_only_written_pages(device: torch.device) -> bool:
    """Whether the places of a cache that hold nothing cost no memory there."""
    return device.type == "cpu" and sys.platform == "linux"


class KVCache:
    def __init__(self, rows: int, length: int) -> None:
        self.rows, self.length = rows, length
        self._layers: list[tuple[Tensor, Tensor]] = []
        self._mappings: list[mmap.mmap] = []
        self.windows: list[int | None] = []  # of each layer
        self.takes_flash: list[bool] = []  # whether flash attention serves each layer

    @property
    def nbytes(self) -> int:
        return sum(keys.nbytes + values.nbytes for keys, values in self._layers)

    def layer(self, number: int, q: Tensor, k: Tensor, v: Tensor, scores: Scores) -> tuple[Tensor, Tensor]:
        """Keys and values (places, heads, head_dim). The first pass allocates them, to match its own."""
        if number == len(self._layers):
            self._layers.append((self._zeros_like(k), self._zeros_like(v)))
            self.windows.append(scores.window)
            self.takes_flash.append(
                (scores.softcap is None and scores.sinks is None and k.shape == v.shape)
                and attention.has_flash_attention(q.device, q.dtype, q.size(2))
                and _flash_agrees(q.device, q.dtype, q.size(1), *k.shape[1:])
            )
        return self._layers[number]

    def copy(self, copies: Tensor, layer: int | None = None) -> None:
        """`copies` (2, count) are places, and those that they are copied from, in one layer or in all."""
        for keys_and_values in self._layers if layer is None else [self._layers[layer]]:
            for stored in keys_and_values:
                stored.index_copy_(0, copies[0], stored.index_select(0, copies[1]))

    def _zeros_like(self, heads: Tensor) -> Tensor:
        """Zeros, since a NaN in an unused place would pass through a mask."""
        shape = (self.rows * self.length, *heads.shape[1:])
        if not heads.is_cpu:
            return heads.new_zeros(shape)
        # The system gives a mapping memory only for the pages that are written, and most rows stay short.
        mapping = mmap.mmap(-1, math.prod(shape) * heads.element_size(), access=mmap.ACCESS_COPY)
        self._mappings.append(mapping)
        return torch.frombuffer(mapping, dtype=heads.dtype).view(shape)

    def release(self, row: int, position: int) -> None:
        """Hand the host's pages of a row, from that position on, back to the system."""
        if sys.platform == "win32":
            return
        for mapping in self._mappings:
            place_bytes = len(mapping) // (self.rows * self.length)
            first_page = math.ceil((row * self.length + position) * place_bytes / mmap.PAGESIZE)
            pages = (row + 1) * self.length * place_bytes // mmap.PAGESIZE - first_page
            if pages > 0:
                mapping.madvise(mmap.MADV_DONTNEED, first_page * mmap.PAGESIZE, pages * mmap.PAGESIZE)


def spans_of(rows: Sequence[int], lengths: Sequence[int], *, one_call: bool) -> list[Span]:
    """For ascending rows that add one token each, and then have those lengths.

    A call reads all its rows as far as the longest, and any idle rows between them too. So a row joins the
    span before it only if that wastes less than another call would cost.
    """
    spans = [Span(rows[0], 1, 1, lengths[0])]
    for row, length in zip(rows[1:], lengths[1:], strict=True):
        last = spans[-1]
        joined = Span(last.row, row + 1 - last.row, 1, max(last.reach, length))
        wasted = joined.rows * joined.reach - last.rows * last.reach - length
        if one_call or wasted <= _PLACES_PER_CALL:
            spans[-1] = joined
        else:
            spans.append(Span(row, 1, 1, length))
    return spans


class CacheView:
    """One forward pass's use of the cache. The layers must call `attend` in the same order in every pass."""

    def __init__(
        self,
        kv_cache: KVCache,
        spans: Sequence[Span],
        places: Tensor,
        positions: Tensor,
        *,
        copies: Tensor | None = None,
        gaps: tuple[Tensor, Tensor] | None = None,
        flash: bool = True,
        mixing: Mixing | None = None,
    ) -> None:
        """`places` (tokens,) is where each token is stored, and `positions` how far into its row it sees.

        `copies` are made, as by `KVCache.copy`, once the tokens are stored. If the spans take in idle rows,
        `gaps` has a token for each of their rows, and a row for each token. `flash` allows flash attention.
        `mixing` is for a hybrid model's other layers.
        """
        self.mixing = mixing
        self._cache, self._spans, self._places, self._copies = kv_cache, spans, places, copies
        self._gaps, self._flash, self._layers_done = gaps, flash, 0
        self._positions = positions if gaps is None else positions.index_select(0, gaps[0])
        self._sizes = [span.rows * span.tokens for span in spans]
        self._masks: dict[int | None, list[Tensor | None]] = {}  # by window

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scores: Scores) -> Tensor:
        """Store the keys and values, and attend. All tensors are (tokens, heads, head_dim)."""
        if q.dtype != v.dtype or k.dtype != v.dtype:  # rotary positions may have upcast them
            q, k = q.to(v.dtype), k.to(v.dtype)
        layer, self._layers_done = self._layers_done, self._layers_done + 1
        keys, values = self._cache.layer(layer, q, k, v, scores)
        keys.index_copy_(0, self._places, k)
        values.index_copy_(0, self._places, v)
        if self._copies is not None:
            self._cache.copy(self._copies, layer)
        read = self._by_flash if self._flash and self._cache.takes_flash[layer] else self._by_span
        if self._gaps is None:
            return read(q, keys, values, scores)
        token_of_row, row_of_token = self._gaps
        return read(q.index_select(0, token_of_row), keys, values, scores).index_select(0, row_of_token)

    def _by_span(self, q: Tensor, keys: Tensor, values: Tensor, scores: Scores) -> Tensor:
        if scores.window not in self._masks:
            self._masks[scores.window] = self._new_masks(scores.window, q.dtype)
        outputs, length = [], self._cache.length
        queries = [q] if len(self._spans) == 1 else q.split_with_sizes(self._sizes)
        for span, mask, span_q in zip(self._spans, self._masks[scores.window], queries, strict=True):
            attend = _one_token_each if span.tokens == 1 else _one_row
            outputs.append(
                attend(span_q, _rows(keys, span, length), _rows(values, span, length), mask, scores)
            )
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def _new_masks(self, window: int | None, dtype: torch.dtype) -> list[Tensor | None]:
        """For each span, what to add to its scores (rows, 1, tokens, reach), or None if it is just causal."""
        masks: list[Tensor | None] = []
        for span, end, size in zip(self._spans, accumulate(self._sizes), self._sizes, strict=True):
            if span.rows == 1 and span.tokens in (1, span.reach) and span.is_exact and not window:
                masks.append(None)
                continue
            positions = self._positions[end - size : end]
            keys = torch.arange(span.reach, device=positions.device)
            behind = positions.view(span.rows, 1, span.tokens, 1) - keys
            hidden = (behind < 0) | (behind >= window) if window else behind < 0
            masks.append(torch.zeros_like(behind, dtype=dtype).masked_fill_(hidden, -torch.inf))
        return masks

    def _by_flash(self, q: Tensor, keys: Tensor, values: Tensor, scores: Scores) -> Tensor:
        """One call for all spans, which reads each row only as far as it is filled."""
        query_starts, key_starts, lengths = self._flash_bounds
        most_tokens, reach = max(span.tokens for span in self._spans), max(s.reach for s in self._spans)
        return torch.ops.aten._flash_attention_forward(
            *(q, keys, values, query_starts, key_starts, most_tokens, reach),
            *(0.0, True, False),  # no dropout, causal, no debugging mask
            scale=scores.scale,
            window_size_left=scores.window - 1 if scores.window else -1,
            window_size_right=0,
            seqused_k=lengths,
        )[0]

    @cached_property
    def _flash_bounds(self) -> tuple[Tensor, Tensor, Tensor]:
        """Where each row begins among the tokens and in the cache, each with an end, and its length."""
        spans, device = self._spans, self._positions.device
        if len(spans) == 1:  # nothing comes from the host, so a CUDA graph can record this
            counted = torch.arange(spans[0].rows + 1, dtype=torch.int32, device=device)
            query_starts, rows = counted * spans[0].tokens, counted + spans[0].row
        else:
            tokens = [span.tokens for span in spans for _ in range(span.rows)]
            numbers = [row for span in spans for row in range(span.row, span.row + span.rows)]
            bounds = [[0, *accumulate(tokens)], [*numbers, numbers[-1] + 1]]
            query_starts, rows = torch.tensor(bounds, dtype=torch.int32).to(device)
        lengths = self._positions.index_select(0, query_starts[1:] - 1) + 1
        return query_starts, rows * self._cache.length, lengths.int()


def _rows(stored: Tensor, span: Span, length: int) -> Tensor:
    """A view (rows, heads, reach, head_dim) of a span's keys or values, made in one call and not in four."""
    _, heads, head_dim = stored.shape
    place = heads * head_dim
    strides = (length * place, head_dim, place, 1)
    return stored.as_strided((span.rows, heads, span.reach, head_dim), strides, span.row * length * place)


def _one_token_each(q: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scores: Scores) -> Tensor:
    """The query heads that share a key head are taken as its queries, so that the keys are read once."""
    rows, heads, head_dim = q.shape
    grouped = q.reshape(rows, keys.size(1), -1, head_dim)
    return _attention(grouped, keys, values, mask, scores).reshape(rows, heads, -1)


def _one_row(q: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scores: Scores) -> Tensor:
    if (group := q.size(1) // keys.size(1)) > 1:  # the kernels that take a mask take no grouped heads
        keys, values = keys.repeat_interleave(group, dim=1), values.repeat_interleave(group, dim=1)
    heads_first = q.transpose(0, 1)[None]
    return _attention(heads_first, keys, values, mask, scores, causal=mask is None)[0].transpose(0, 1)


def _attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scores: Scores, causal: bool = False
) -> Tensor:
    """On (rows, heads, queries or keys, head_dim)."""
    if scores.softcap is None and scores.sinks is None:
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scores.scale)
    products = (q @ k.mT).float() * (scores.scale or q.size(-1) ** -0.5)
    if scores.softcap is not None:
        products = torch.tanh(products / scores.softcap) * scores.softcap
    if causal:
        mask = torch.full_like(products[0, 0], -torch.inf).triu_(1)
    if mask is not None:
        products = products + mask
    log_total = products.logsumexp(dim=-1, keepdim=True)
    if scores.sinks is not None:
        log_total = torch.logaddexp(log_total, scores.sinks.view(1, q.size(1), -1, 1).float())
    return (products - log_total).exp().to(v.dtype) @ v


@cache
def _flash_agrees(device: torch.device, dtype: torch.dtype, heads: int, kv_heads: int, head_dim: int) -> bool:
    """Whether flash attention gives what the plain kernel does, for such heads on this device."""
    kv_cache, generator = KVCache(rows=4, length=16), torch.Generator().manual_seed(0)

    def random(count: int, width: int) -> Tensor:
        return torch.randn(count, width, head_dim, generator=generator).to(device, dtype)

    q, keys, values = random(4, heads), random(64, kv_heads), random(64, kv_heads)
    prefill = [Span(1, 1, 3, 7), Span(3, 1, 1, 2)], [4, 5, 6, 1]
    step = [Span(0, 4, 1, 16)], [0, 9, 3, 15]
    for spans, listed in (prefill, step):
        positions = torch.tensor(listed).to(device)
        view = CacheView(kv_cache, spans, positions, positions)
        for scores in (Scores(), Scores(scale=0.1, window=3)):
            expected = view._by_span(q, keys, values, scores).float()
            try:
                found = view._by_flash(q, keys, values, scores).float()
            except RuntimeError as error:
                log.warning("Generating without flash attention, which failed: %s", one_line(error))
                return False
            if not (found - expected).norm() <= _FLASH_TOLERANCE * expected.norm():
                log.warning("Generating without flash attention, which differs from plain attention here.")
                return False
    return True
