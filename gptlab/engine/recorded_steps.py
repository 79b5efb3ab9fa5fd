"""Decoding steps as CUDA graphs: one for the forward pass and one for sampling.

A step's output is the next step's input, so the host launches several before it reads any token.
"""

import logging
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from gptlab.engine import cuda_graphs
from gptlab.engine.answers import Answer
from gptlab.engine.cuda_graphs import RecordingFailed, Replayed
from gptlab.engine.decoder import CachedDecoder
from gptlab.engine.sampling import NUMBERS_PER_TOKEN, Sampler
from gptlab.errors import one_line

log = logging.getLogger(__name__)

STEPS_PER_READ = 8
_WORTH_RECORDING = 16  # steps; recording and checking a shape costs about as much as four plain ones
_LEAST_REACH = 256
_FP32_TOLERANCE, _TOLERANCE = 1e-3, 0.08  # of the logits' relative error

# The lines of the state that goes from step to step, which has a column for each row. The first three are
# the inputs of `CachedDecoder.fixed_step`. A log-probability is stored as the bits of a float.
_TOKEN, _POSITION, _END, _COUNTER, _LOGPROB = range(5)


def can_record(device: torch.device) -> bool:
    return device.type == "cuda"


class Chosen(NamedTuple):
    """What some steps gave one row. Whatever follows the end of its answer is to be ignored."""

    tokens: list[int]
    logprobs: list[float]


class _Shape(NamedTuple):
    rows: int
    reach: int


class RecordedSteps:
    def __init__(self, decoder: CachedDecoder, mode: Callable[[], Hashable]) -> None:
        """`mode` is as `CausalLM.mode`."""
        self._decoder, self._recorder = decoder, cuda_graphs.Recorder()
        self._mode = partial(_with_autocast, mode)
        self._forward = Replayed(decoder.fixed_step, self._recorder, self._mode, _without_cached_casts)
        self._shapes: set[tuple[Hashable, _Shape]] = set()  # that have been recorded and checked, by mode
        self.why_off: str | None = None

    @property
    def graphs(self) -> int:
        """How many shapes of the forward pass have been recorded."""
        return self._forward.count

    def use(self, sampler: Sampler) -> None:
        """The forward pass keeps its graphs."""
        self._sample, self._checked_rows = Replayed(partial(_next_state, sampler), self._recorder), set[int]()

    def advance(self, answers: Mapping[int, Answer], *, more_wait: bool) -> dict[int, Chosen] | None:
        """Take a few steps with the answers in those rows. None says to take a plain step in their place."""
        if self.why_off:
            return None
        ends = {row: min(answer.most_places, self._decoder.length) for row, answer in answers.items()}
        steps_left = max(ends[row] - answer.position for row, answer in answers.items())
        steps = min(STEPS_PER_READ, steps_left)
        reach = max(min(answer.position + steps, ends[row]) for row, answer in answers.items())
        shape = self._shape(max(answers) + 1, reach, may_record=more_wait or steps_left >= _WORTH_RECORDING)
        if shape is None:
            return None
        columns = [(0, 0, 0, 0, 0)] * shape.rows
        for row, answer in answers.items():
            columns[row] = (answer.ids[-1], answer.position, ends[row], answer.counter, 0)
        state = torch.tensor(list(zip(*columns, strict=True))).to(self._decoder.device)
        if not self._is_ready(shape, state):
            return None
        states = []
        for _ in range(steps):
            states.append(state := self._sample(state, self._forward(state[:_COUNTER], shape.reach, True)))
        read = torch.stack(states, dim=-1).cpu()
        tokens, logprobs = read[_TOKEN].tolist(), read[_LOGPROB].view(torch.float64).tolist()
        return {
            row: Chosen(tokens[row][: ends[row] - answer.position], logprobs[row])
            for row, answer in answers.items()
        }

    def _shape(self, rows: int, reach: int, *, may_record: bool) -> _Shape | None:
        """One of few shapes, that holds at least those rows up to that reach."""
        if may_record:
            return _Shape(
                rows=min(self._decoder.rows, _rounded_up(rows, 1, factor=4)),
                reach=min(self._decoder.length, _rounded_up(reach, _LEAST_REACH, factor=2)),
            )
        recorded = (shape for mode, shape in self._shapes if mode == self._mode())
        return min((shape for shape in recorded if shape.rows >= rows and shape.reach >= reach), default=None)

    def _is_ready(self, shape: _Shape, state: Tensor) -> bool:
        """Record what is new, and check it on the step at hand."""
        try:
            with self._decoder.rehearsing():
                self.why_off = self._check_forward(shape, state) or self._check_sampling(shape, state)
        except RecordingFailed as error:
            self.why_off = f"recording failed ({one_line(error)})"
        if self.why_off:
            log.warning("Decoding goes on without CUDA graphs, which is slower: %s.", self.why_off)
        return not self.why_off

    def _check_forward(self, shape: _Shape, state: Tensor) -> str | None:
        if (key := (self._mode(), shape)) in self._shapes:
            return None
        inputs, is_busy = state[:_COUNTER], (state[_POSITION] < state[_END])[:, None]
        plain = self._decoder.fixed_step(inputs, shape.reach, False)
        self._forward.warm_up(inputs, shape.reach, True)
        replayed = self._forward(inputs, shape.reach, True)
        tolerance = _FP32_TOLERANCE if plain.dtype == torch.float32 else _TOLERANCE
        expected, found = (torch.where(is_busy, logits.float(), 0) for logits in (plain, replayed))
        if not (found - expected).norm() <= tolerance * expected.norm():
            return "a recorded step gave other logits than a plain one"
        self._shapes.add(key)
        return None

    def _check_sampling(self, shape: _Shape, state: Tensor) -> str | None:
        if shape.rows in self._checked_rows:
            return None
        logits = self._forward(state[:_COUNTER], shape.reach, True)
        plain = self._sample.warm_up(state, logits)
        if not self._sample(state, logits)[_TOKEN].equal(plain[_TOKEN]):
            return "recorded sampling chose other tokens than plain sampling"
        self._checked_rows.add(shape.rows)
        return None


def _next_state(sampler: Sampler, state: Tensor, logits: Tensor) -> Tensor:
    rows = torch.arange(state.size(1), device=state.device)
    tokens = sampler(logits, rows, state[_TOKEN], state[_COUNTER])
    logprobs = sampler.logprobs(tokens, logits).double().view(torch.int64)
    counters = state[_COUNTER] + NUMBERS_PER_TOKEN
    return torch.stack([tokens, state[_POSITION] + 1, state[_END], counters, logprobs])


def _with_autocast(mode: Callable[[], Hashable]) -> Hashable:
    return mode(), torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")


def _rounded_up(number: int, least: int, *, factor: int) -> int:
    while least < number:
        least *= factor
    return least


@contextmanager
def _without_cached_casts() -> Iterator[None]:
    """A graph that read autocast's copy of a weight would miss the weight's updates, and outlive the copy."""
    enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(enabled)
