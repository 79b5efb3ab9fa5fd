"""A model with a KV cache: put texts into its rows, then get each row's logits one token at a time."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gptlab.data.examples.store import common_length
from gptlab.engine.kv_cache import CacheView, KVCache, Span, spans_of
from gptlab.engine.state_cache import StateCache, StateView
from gptlab.hardware.detect import onednn_is_faster

_PREFILL_TOKENS_ON_CPU, _PREFILL_TOKENS = 1024, 4096  # in one forward pass, which bounds its activations
_KEPT_PLACES = 128  # beyond a row's new text keep their memory, since its answer will likely fill them
_WORTH_A_PASS = 32  # tokens that texts share, where sharing them takes one more forward pass
# The fewest multiplications for which a call of oneDNN pays, and the most rows. On Intel's processors it
# wins only on products of few rows, which MKL runs at half its speed.
_SMALLEST_FOR_ONEDNN, _MOST_ONEDNN_ROWS = (2**18, math.inf) if onednn_is_faster() else (2**22, 64)


class Decoder(Protocol):
    rows: int
    length: int  # the most tokens that a row holds
    refills: bool  # whether a row can take a new text while other rows go on

    def prefill(self, texts: Mapping[int, list[int]]) -> None:
        """Each of those rows now holds its text, which may be empty."""

    def step(self, rows: list[int], tokens: list[int], positions: list[int]) -> Tensor:
        """Add a token to each of the ascending rows, after its last. Returns logits (rows, vocabulary)."""


class Decoding(ABC):
    """What generation needs of a kind of model. `CausalLM.decoding` makes one."""

    device: torch.device
    bytes_per_token: int  # in the KV cache
    is_hybrid = False  # whether some of its layers keep a state in place of keys and values
    bytes_per_row = 0  # of those states
    is_sharded = False  # then the ranks exchange weights in each forward pass, which is never recorded

    @abstractmethod
    def running(self) -> AbstractContextManager[object]:
        """Inside, the model decodes and does nothing else."""

    @abstractmethod
    def forward(self, ids: Tensor, positions: Tensor, view: CacheView, *, logits: bool) -> Tensor:
        """For (tokens,) ids: their logits (tokens, vocabulary), or else whatever costs least."""

    def refresh(self) -> None:  # noqa: B027
        """Take note of the weights as they are now."""

    def fallback(self, rows: int, length: int) -> Decoder | None:
        """Another decoder, if the engine's cache would not be exact for texts of that length."""
        return None


class _Piece(NamedTuple):
    """Consecutive tokens of one text that a prefill computes."""

    row: int
    start: int
    ids: list[int]


class _Group(NamedTuple):
    """Rows whose texts are the same up to `end`. The first of them holds the tokens before `start`."""

    rows: list[int]
    start: int
    end: int


class CachedDecoder:
    refills = True

    def __init__(self, model: Decoding, rows: int, length: int) -> None:
        self.rows, self.length, self.device = rows, length, model.device
        self._model, self.kv_cache = model, KVCache(rows, length)
        self.states = StateCache(rows, self.device) if model.is_hybrid else None
        self._held: dict[int, np.ndarray] = {}  # each row's last prefilled text, which outlasts its answer
        self._filled = [0] * rows  # how far each row has been written

    @property
    def nbytes(self) -> int:
        return self.kv_cache.nbytes + (self.states.nbytes if self.states else 0)

    def rehearsing(self) -> AbstractContextManager[None]:
        """Inside, a step may be taken more than once."""
        return self.states.held() if self.states else nullcontext()

    def forget(self) -> None:
        """No text in the cache may serve again, since the weights may have changed."""
        self._held.clear()

    def prefill(self, texts: Mapping[int, list[int]]) -> None:
        """A beginning is not computed if the row still holds it, or if another of the texts has it too.

        In dictionary order, each text has most in common with the one before it.
        """
        if self.states:
            self._prefill_in_rounds(texts, self.states)
            return
        budget = self._prefill_tokens
        pieces, copies, room = list[_Piece](), list[np.ndarray](), budget
        before = origins = np.arange(0)  # the text before, and the places where its tokens are computed
        for row, ids in sorted(texts.items(), key=lambda item: item[1]):
            text, places = np.array(ids), row * self.length + np.arange(len(ids))
            kept = common_length(text, self._held[row]) if row in self._held else 0
            done = max(kept, common_length(text, before))
            origins = np.concatenate([places[:kept], origins[kept:done], places[done:]])
            if kept < done:
                copies.append(np.stack([places[kept:done], origins[kept:done]]))
            self._hold(row, before := text)
            while done < len(ids):
                pieces.append(piece := _Piece(row, done, ids[done : done + room]))
                done, room = done + len(piece.ids), room - len(piece.ids)
                if not room:
                    self._compute(pieces, copies)
                    pieces, copies, room = [], [], budget
        self._compute(pieces, copies)

    @property
    def _prefill_tokens(self) -> int:
        return _PREFILL_TOKENS_ON_CPU if self.device.type == "cpu" else _PREFILL_TOKENS

    def _prefill_in_rounds(self, texts: Mapping[int, list[int]], states: StateCache) -> None:
        """A state can be copied only where a pass ends, so each round ends where its texts part.

        A group of texts has their common beginning computed in its first row, which hands it to the groups
        that they form in the next round.
        """
        arrays = {row: np.array(ids) for row, ids in sorted(texts.items(), key=lambda item: item[1])}
        for row, text in arrays.items():
            self._hold(row, text)
        states.clear(list(arrays))
        groups = _groups(list(arrays), arrays, 0)
        while groups:
            self._compute_all(
                [_Piece(rows[0], start, texts[rows[0]][start:end]) for rows, start, end in groups]
            )
            later, copied_rows, copied_places = list[_Group](), [], []
            for rows, _, end in groups:
                parts = _groups(rows, arrays, end) if len(rows) > 1 else []
                later += parts
                for part in parts[1:]:
                    copied_rows.append(pair := np.array([[part.rows[0]], [rows[0]]]))
                    copied_places.append(pair * self.length + np.arange(end))
            if copied_rows:
                states.copy(torch.from_numpy(np.concatenate(copied_rows, axis=1)).to(self.device))
                self._compute([], copied_places)
            groups = later

    def _compute_all(self, pieces: list[_Piece]) -> None:
        """In as many passes as their tokens need."""
        taken, room = list[_Piece](), self._prefill_tokens
        for row, start, ids in pieces:
            while ids:
                taken.append(_Piece(row, start, ids[:room]))
                start, ids, room = start + room, ids[room:], max(0, room - len(ids))
                if not room:
                    self._compute(taken, [])
                    taken, room = [], self._prefill_tokens
        self._compute(taken, [])

    def _mixing(self, rows: Sequence[int], lengths: Sequence[int] | None = None) -> StateView | None:
        return StateView(self.states, rows, lengths) if self.states else None

    def _hold(self, row: int, text: np.ndarray) -> None:
        """Without the release, every row would in time take the memory of the longest text."""
        self._held[row], kept = text, len(text) + _KEPT_PLACES
        if self._filled[row] > kept:
            self.kv_cache.release(row, kept)
        self._filled[row] = max(len(text), min(self._filled[row], kept))

    def _compute(self, pieces: list[_Piece], copies: list[np.ndarray]) -> None:
        device = self.device
        copied = torch.from_numpy(np.concatenate(copies, axis=1)).to(device) if copies else None
        if not pieces:
            if copied is not None:
                self.kv_cache.copy(copied)
            return
        pieces = sorted(pieces)
        spans = [Span(piece.row, 1, len(piece.ids), piece.start + len(piece.ids)) for piece in pieces]
        columns = [
            (token, position, piece.row * self.length + position)
            for piece in pieces
            for position, token in enumerate(piece.ids, piece.start)
        ]
        ids, positions, places = torch.from_numpy(np.array(columns).T.copy()).to(device)
        mixing = self._mixing([span.row for span in spans], [span.tokens for span in spans])
        view = CacheView(self.kv_cache, spans, places, positions, copies=copied, mixing=mixing)
        self._model.forward(ids, positions, view, logits=False)

    def step(self, rows: list[int], tokens: list[int], positions: list[int]) -> Tensor:
        device, lengths = self.device, [position + 1 for position in positions]
        for row, length in zip(rows, lengths, strict=True):
            self._filled[row] = max(self._filled[row], length)
        spans = spans_of(rows, lengths, one_call=device.type != "cpu")
        places = [row * self.length + position for row, position in zip(rows, positions, strict=True)]
        ids, seen, stored = torch.tensor([tokens, positions, places]).to(device)
        view = CacheView(
            self.kv_cache, spans, stored, seen, gaps=_gaps(spans, rows, device), mixing=self._mixing(rows)
        )
        return self._model.forward(ids, seen, view, logits=True)

    def fixed_step(self, inputs: Tensor, reach: int, flash: bool) -> Tensor:
        """`step` in a fixed shape, with nothing from the host: for the first rows, none longer than `reach`.

        `inputs` (3, rows) holds each row's token, its position, and the position from which on it is idle.
        An idle row writes to its last place, where no prefilled text lies, and sees only its first.
        """
        ids, positions, ends = inputs
        is_busy, rows = positions < ends, len(ids)
        row_starts = torch.arange(rows, device=ids.device) * self.length
        places = row_starts + torch.where(is_busy, positions, self.length - 1)
        positions = positions * is_busy
        span = Span(0, rows, 1, reach, is_exact=False)
        view = CacheView(
            self.kv_cache, [span], places, positions, flash=flash, mixing=self._mixing(range(rows))
        )
        return self._model.forward(ids, positions, view, logits=True)


def _groups(rows: list[int], texts: Mapping[int, np.ndarray], start: int) -> list[_Group]:
    """Of rows in their texts' dictionary order, those that have enough in common after `start`."""
    groups: list[_Group] = []
    for row in rows:
        text = texts[row]
        common = common_length(texts[groups[-1].rows[-1]], text) if groups else 0
        if common > start and (common >= start + _WORTH_A_PASS or common == len(text)):
            groups[-1] = _Group([*groups[-1].rows, row], start, min(groups[-1].end, common))
        else:
            groups.append(_Group([row], start, len(text)))
    return groups


def _gaps(spans: Sequence[Span], rows: list[int], device: torch.device) -> tuple[Tensor, Tensor] | None:
    """As `CacheView` takes them. An idle row borrows the query of the row before it."""
    if sum(span.rows for span in spans) == len(rows):
        return None
    spanned = np.concatenate([np.arange(span.row, span.row + span.rows) for span in spans])
    token_of_row = np.searchsorted(rows, spanned, side="right") - 1
    row_of_token = np.searchsorted(spanned, rows)
    return torch.from_numpy(token_of_row).to(device), torch.from_numpy(row_of_token).to(device)


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` on a CPU, without gradients, by oneDNN where that takes the product."""
    if (
        x.numel() * weight.size(0) >= _SMALLEST_FOR_ONEDNN
        and x.numel() <= _MOST_ONEDNN_ROWS * x.size(-1)
        and x.dtype == weight.dtype == torch.float32
        and type(weight) in (Tensor, nn.Parameter)  # and so neither quantized nor sharded
        and not torch.is_autocast_enabled("cpu")
    ):
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)
