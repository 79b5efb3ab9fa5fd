"""Continuous batching: answers take the rows of one KV cache, and a finished one's row goes to the next."""

import errno
import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import accumulate, islice
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from gptlab.engine import recorded_steps
from gptlab.engine.answers import Answer
from gptlab.engine.causal_lm import CausalLM
from gptlab.engine.decoder import CachedDecoder, Decoder
from gptlab.engine.kv_cache import takes_only_written_pages
from gptlab.engine.recorded_steps import Chosen, RecordedSteps
from gptlab.engine.sampling import Sampler, Sampling
from gptlab.errors import UserError
from gptlab.hardware.detect import free_bytes, is_out_of_memory

log = logging.getLogger(__name__)

Choose = Callable[[int, Tensor], int]  # a prompt's number and its logits (vocabulary,) give the next token

# With more rows than these, the matrix products gain next to nothing.
MOST_ROWS_ON_CPU, MOST_ROWS = 128, 256
_PADDED_ROWS = 16  # of a fallback, in which all rows wait for the longest
_MEMORY_SHARE_ON_CPU, _MEMORY_SHARE = 0.25, 0.5  # of what is free
_SAMPLING_BYTES = 24  # for each row and token of the vocabulary
_READ_AHEAD = 512  # answers, whose lengths decide the cache's size
_LEAST_ROOM = 256  # tokens for an answer, if the memory does not hold as many as it may take
# A prefill holds all rows up, so it waits until this share of them is free.
_FREE_SHARE_ON_CPU, _FREE_SHARE = 1 / 8, 1 / 4
# cuDNN builds a new plan for every length, and decoding meets each length once.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class CacheSize(NamedTuple):
    rows: int
    length: int


def plan_cache(
    needs: Sequence[int], budget: int, token_bytes: int, row_bytes: int, most_rows: int
) -> CacheSize:
    """The size that fits in `budget` bytes, for a queue of answers that need so many places each.

    It holds at least the first answer. All rows are of one length, so a long answer further back in the
    queue is left to a later cache if it would halve the rows.
    """

    def rows_of(length: int) -> int:
        return min(most_rows, len(needs), budget // (length * token_bytes + row_bytes))

    size = CacheSize(1, needs[0])
    for rows, length in enumerate(accumulate(needs[:most_rows], max), 1):
        if rows_of(length) >= rows:
            size = CacheSize(rows, length)
    longest = max(needs)
    return CacheSize(rows_of(longest), longest) if 2 * rows_of(longest) > size.rows else size


class Engine:
    """The KV cache and the CUDA graphs for one model. It reads the model's own weights, and copies none."""

    def __init__(
        self, model: CausalLM, *, cuda_graphs: bool, lasting: bool = False, planned: CacheSize | None = None
    ) -> None:
        """A `lasting` one will serve more than one job. A `planned` size holds whatever the free memory."""
        self.planned = planned
        self.model, self.decoding, self.lasting = model, model.decoding(), lasting
        self._records = cuda_graphs and recorded_steps.can_record(model.device)
        self.decoder: Decoder | None = None
        self.recorded: RecordedSteps | None = None
        self.size = CacheSize(0, 0)  # that was asked for; a fallback may have fewer rows

    def begin_job(self) -> None:
        self.decoding.refresh()
        if isinstance(self.decoder, CachedDecoder):
            self.decoder.forget()

    def allocate(self, size: CacheSize, most_padded_rows: int) -> None:
        self.release()
        self.size, self.decoder = size, self.decoding.fallback(min(size.rows, most_padded_rows), size.length)
        if self.decoder is None:
            self.decoder = CachedDecoder(self.decoding, *size)
            if self._records and not self.decoding.is_sharded:
                self.recorded = RecordedSteps(self.decoder, self.model.mode)

    def release(self) -> None:
        had_cache, self.size = self.decoder is not None, CacheSize(0, 0)
        if self.recorded:
            self._records = not self.recorded.why_off  # another cache would fail in the same way
        self.decoder = self.recorded = None
        if had_cache and self.model.device.type == "cuda":
            torch.cuda.empty_cache()  # or a training step's graphs could not have the memory

    def budget_bytes(self) -> int:
        """For a cache, in place of any that it has now."""
        if self.planned:
            rows, length = self.planned
            return rows * (length * self.decoding.bytes_per_token + self.decoding.bytes_per_row)
        device = self.model.device
        if device.type == "cpu":
            return int(_MEMORY_SHARE_ON_CPU * free_bytes(device))
        held = self.decoder.nbytes if isinstance(self.decoder, CachedDecoder) else 0
        return int(_MEMORY_SHARE * (free_bytes(device) + held))

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self.model.training:
                stack.callback(self.model.train)
                self.model.eval()
            stack.enter_context(self.decoding.running())
            stack.enter_context(sdpa_kernel(_KERNELS))
            yield


class Job:
    """Writes a stream of answers, of any length, with one way of sampling."""

    def __init__(
        self,
        engine: Engine,
        answers: Iterator[Answer],
        sampling: Sampling,
        *,
        vocab_size: int,
        rows: int | None,
        choose: Choose | None,
    ) -> None:
        self._engine, self._unread, self._sampling = engine, answers, sampling
        self._vocab_size, self._given_rows, self._choose = vocab_size, rows, choose
        self._on_cpu = engine.model.device.type == "cpu"
        self._most_rows = rows or (MOST_ROWS_ON_CPU if self._on_cpu else MOST_ROWS)
        if engine.planned:
            self._most_rows, self._given_rows = engine.planned.rows, None
        self._in_order: deque[Answer] = deque()  # all that have been read and not handed out
        self._waiting: deque[Answer] = deque()
        self._in_rows: dict[int, Answer] = {}
        self._all_read = False
        self._sampler: Sampler | None = None  # for the engine's present cache
        self._budget_bytes = engine.budget_bytes()
        state_bytes = engine.decoding.bytes_per_row
        if state_bytes and not (rows or engine.planned):  # a hybrid model's states get up to half
            self._most_rows = max(1, min(self._most_rows, self._budget_bytes // (2 * state_bytes)))
        place_bytes = max(0, self._budget_bytes - self._most_rows * state_bytes)
        self._affordable_places = place_bytes // engine.decoding.bytes_per_token
        # Then the budget limits the texts that are in the rows at a time, and not the cache's size.
        self._pays_by_place = takes_only_written_pages(engine.model.device) and not (rows or engine.planned)
        self.tokens = self.finished = 0  # so far
        engine.begin_job()

    def next_answers(self, after_step: Callable[[], object]) -> list[Answer]:
        """Work until the oldest answer is done. Returns it with those that follow it and are done too."""
        self._read_ahead()
        if self._in_order and not self._in_order[0].is_done:
            with self._engine.running():
                while not self._in_order[0].is_done:
                    self._work()
                    after_step()
        done = []
        while self._in_order and self._in_order[0].is_done:
            done.append(self._in_order.popleft())
        return done

    def any_answers(self, after_step: Callable[[], object]) -> list[Answer]:
        """Work until any answer is done. Returns all that are."""
        self._read_ahead()
        if self._in_order and not any(answer.is_done for answer in self._in_order):
            finished_before = self.finished
            with self._engine.running():
                while self.finished == finished_before:
                    self._work()
                    after_step()
        done = [answer for answer in self._in_order if answer.is_done]
        self._in_order = deque(answer for answer in self._in_order if not answer.is_done)
        return done

    def _read_ahead(self) -> None:
        wanted = max(_READ_AHEAD, self._most_rows) - len(self._waiting)
        if self._all_read or wanted <= 0:
            return
        read = list(islice(self._unread, wanted))
        self._all_read = len(read) < wanted
        self._in_order += read
        self._waiting += (answer for answer in read if not answer.is_done)
        self.finished += sum(answer.is_done for answer in read)

    def _work(self) -> None:
        try:
            self._admit()
            self._advance()
            return
        except (RuntimeError, MemoryError, OSError) as error:
            if not (is_out_of_memory(error) or getattr(error, "errno", None) == errno.ENOMEM):
                raise
            if self._engine.decoding.is_sharded:  # the other ranks would not follow
                raise
        self._make_do_with_fewer_rows()  # out here, where the error no longer holds the failed step's tensors

    def _make_do_with_fewer_rows(self) -> None:
        rows = self._engine.size.rows
        if rows <= 1:
            raise UserError("One text does not fit in the memory. Shorten the prompt, or lower max_tokens.")
        if self._given_rows:
            raise UserError(
                f"gpu.batch_size={self._given_rows} does not fit in the memory. Lower it, or drop it."
            )
        self._most_rows = rows // 2
        if planned := self._engine.planned:
            self._engine.planned = planned._replace(rows=self._most_rows)
        log.warning("The memory ran out with %d answers at a time. Going on with %d.", rows, self._most_rows)
        self._waiting.extendleft(reversed(self._in_rows.values()))
        self._in_rows, self._sampler = {}, None
        self._engine.release()

    # Rows

    def _admit(self) -> None:
        """Give free rows to waiting answers, and prefill them."""
        if not self._in_rows:
            self._read_ahead()
            self._provide_cache()
        elif self._waiting and self._has_free_rows():
            self._read_ahead()
            if self._planned_size().rows >= 2 * self._engine.size.rows:
                return  # the long texts are over, so the rows run dry and a better cache follows
        else:
            return
        decoder, sampler, admitted = self._engine.decoder, self._sampler, list[Answer]()
        assert decoder and sampler
        free = [row for row in range(decoder.rows) if row not in self._in_rows]
        room = self._affordable_places - sum(map(self._need, self._in_rows.values()))
        while self._waiting and len(admitted) < len(free) and self._fits(self._waiting[0]):
            room -= self._need(self._waiting[0])
            if room < 0 and self._pays_by_place and (admitted or self._in_rows):
                break
            admitted.append(self._waiting.popleft())
        if len(admitted) == len(free):
            admitted = self._without_split_prompt(admitted)
        # Rows of like lengths attend in one call if they are neighbours.
        placed = dict(zip(free, sorted(admitted, key=lambda answer: -answer.position), strict=False))
        self._in_rows |= placed
        for row, answer in placed.items():
            sampler.begin(row, answer.ids[answer.start :])
        decoder.prefill({row: answer.ids[answer.start : -1] for row, answer in placed.items()})

    def _has_free_rows(self) -> bool:
        decoder = self._engine.decoder
        assert decoder
        enough = min(len(self._waiting), decoder.rows * (_FREE_SHARE_ON_CPU if self._on_cpu else _FREE_SHARE))
        return decoder.refills and decoder.rows - len(self._in_rows) >= enough

    def _without_split_prompt(self, admitted: list[Answer]) -> list[Answer]:
        """The answers to one prompt wait to begin together if they can, so that it is computed once."""
        if not (self._waiting and admitted and self._engine.decoder):
            return admitted
        number, rows = self._waiting[0].number, self._engine.decoder.rows
        split = [answer for answer in admitted if answer.number == number]
        others = sum(answer.number == number for answer in islice(self._waiting, rows))
        if not split or len(split) + others > rows:
            return admitted
        self._waiting.extendleft(reversed(split))
        return [answer for answer in admitted if answer.number != number]

    def _fits(self, answer: Answer) -> bool:
        return self._need(answer) <= self._engine.size.length

    def _need(self, answer: Answer) -> int:
        """The places to set aside. A high `max_tokens` must not refuse an answer that may well be short."""
        return min(answer.most_places, max(self._affordable_places, answer.position + _LEAST_ROOM))

    def _planned_size(self) -> CacheSize:
        needs = [self._need(answer) for answer in self._waiting]
        if planned := self._engine.planned:
            return planned._replace(length=max(planned.length, *needs))
        if self._given_rows or self._pays_by_place:
            return CacheSize(min(self._most_rows, len(needs)), max(needs))
        decoding = self._engine.decoding
        row_bytes = _SAMPLING_BYTES * self._vocab_size + decoding.bytes_per_row
        return plan_cache(needs, self._budget_bytes, decoding.bytes_per_token, row_bytes, self._most_rows)

    def _provide_cache(self) -> None:
        """While no row is in use: keep the engine's cache if it will do, or else allocate another."""
        engine, size = self._engine, self._planned_size()
        if not (size.rows <= engine.size.rows <= self._most_rows and size.length <= engine.size.length):
            if (engine.lasting or not self._all_read) and not engine.planned:  # longer texts may follow
                affordable = self._affordable_places // (1 if self._pays_by_place else size.rows)
                roomy = min(2 * size.length, affordable, self._waiting[0].context)
                size = size._replace(length=max(size.length, roomy))
            self._sampler = None
            engine.allocate(size, self._given_rows or _PADDED_ROWS)
        if self._sampler is None:
            self._sampler = Sampler(self._sampling, self._vocab_size, engine.size.rows, engine.model.device)
            if engine.recorded:
                engine.recorded.use(self._sampler)

    # Steps

    def _advance(self) -> None:
        recorded, chosen = self._engine.recorded, None
        if recorded and not self._choose:
            chosen = recorded.advance(self._in_rows, more_wait=bool(self._waiting) or self._engine.lasting)
        for row, (tokens, logprobs) in (chosen or self._plain_step()).items():
            answer = self._in_rows[row]
            known = len(answer.logprobs)
            for token, logprob in zip(tokens, logprobs, strict=False):
                answer.add(token, logprob)
                if answer.is_done:
                    break
            self.tokens += len(answer.logprobs) - known
            if answer.is_done:
                self.finished += 1
                del self._in_rows[row]
            elif answer.position >= min(answer.context, self._engine.size.length):
                answer.make_room()
                self._waiting.appendleft(self._in_rows.pop(row))

    def _plain_step(self) -> dict[int, Chosen]:
        decoder, sampler, rows = self._engine.decoder, self._sampler, sorted(self._in_rows)
        assert decoder and sampler
        answers = [self._in_rows[row] for row in rows]
        last_tokens = [answer.ids[-1] for answer in answers]
        logits = decoder.step(rows, last_tokens, [answer.position for answer in answers])
        if self._choose:
            scores = zip(answers, logits[:, : self._vocab_size], strict=True)
            picked = [self._choose(answer.number, row_logits) for answer, row_logits in scores]
            tokens = torch.tensor(picked).to(logits.device)
        else:
            inputs = torch.tensor([rows, last_tokens, [answer.counter for answer in answers]])
            tokens = sampler(logits, *inputs.to(logits.device), waits=self._on_cpu)
        results = zip(rows, tokens.tolist(), sampler.logprobs(tokens, logits).tolist(), strict=True)
        return {row: Chosen([token], [logprob]) for row, token, logprob in results}
