"""The generation engine: sample several texts together, one token at a time, from any `CausalLM`."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Literal, Protocol

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from gptlab.engine.causal_lm import CausalLM, Decoder

# cuDNN builds a new plan for every length, and decoding meets each length once.
_DECODING_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_CONTEXT_TOKENS = 8  # some tokenizers drop the space before the first word that they decode
_LONGEST_CHARACTER = 4  # in tokens, as in bytes

_ROWS = 16

OnText = Callable[[str], object]
Choose = Callable[[int, Tensor], int]  # a prompt's number and its logits (vocabulary,) give the next token


@dataclass(frozen=True, kw_only=True)
class Sampling:
    max_tokens: int
    temperature: float = 0.8
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    stop: tuple[str, ...] = ()
    seed: int | None = None


@dataclass(frozen=True)
class Prompt:
    """A prompt with limits that the others do not share. Without any, a plain list of ids will do."""

    ids: Sequence[int]
    max_tokens: int | None = None  # in place of `Sampling.max_tokens`
    enough: Callable[[list[int]], bool] | None = None  # is given the answer so far, and may end it early


@dataclass(frozen=True)
class Completion:
    text: str  # the continuation alone, without a stop string
    token_ids: list[int]
    stop: Literal["eos", "length"]
    tokens_per_second: float  # of all the answers so far
    stop_string: str | None = None  # which counts as `eos`
    # Under the model itself, before the temperature, the penalty and the cuts. One for each of `token_ids`.
    logprobs: list[float] = field(default_factory=list)
    stop_token: int | None = None  # the token that ended the answer, which `token_ids` leaves out
    stop_logprob: float | None = None

    @property
    def logprob(self) -> float:
        """The log-probability of the whole answer, with its stop token."""
        return sum(self.logprobs) + (self.stop_logprob or 0.0)


class Prompter(Protocol):
    """Between text and tokens: a tokenizer, with a chat template if the model was trained on one."""

    @property
    def plain(self) -> bool:
        """Whether the model continues a text, so that a prompt is not wrapped."""

    @property
    def stop_ids(self) -> Sequence[int]: ...

    @property
    def vocab_size(self) -> int: ...

    def prompt_ids(self, prompt: str, *, raw: bool = False) -> list[int]: ...

    def conversation_ids(self, messages: Sequence[dict[str, str]]) -> list[int]: ...

    def decode(self, ids: list[int], *, special: bool = True) -> str:
        """Without `special`, a template's own tokens are left out."""


@dataclass(frozen=True)
class TextModel:
    """A model that is ready to continue text, as in `complete("Once", Sampling(max_tokens=20)).text`."""

    model: CausalLM
    prompter: Prompter

    def complete(self, prompt: str, sampling: Sampling, *, raw: bool = False) -> Completion:
        return self.continue_all([self.prompter.prompt_ids(prompt, raw=raw)], sampling)[0]

    def logits(self, ids: Tensor) -> Tensor:
        return self.model.logits(self.model(ids.to(self.model.output_weight.device)))

    def continue_all(
        self, prompts: Iterable[Prompt | Sequence[int]], sampling: Sampling, **options: Any
    ) -> list[Completion]:
        """All that `stream` yields, as a list."""
        return list(self.stream(prompts, sampling, **options))

    def stream(
        self,
        prompts: Iterable[Prompt | Sequence[int]],
        sampling: Sampling,
        *,
        answers: int = 1,
        first_number: int = 0,
        rows: int | None = None,
        on_text: OnText | None = None,
        progress: str | None = None,
        count: int | None = None,
        endless: bool = False,
        choose: Choose | None = None,
    ) -> Iterator[Completion]:
        """Yield `answers` completions for each prompt, in the prompts' order."""
        wrapped = (prompt if isinstance(prompt, Prompt) else Prompt(prompt) for prompt in prompts)
        numbered = (
            (number, answer, prompt)
            for number, prompt in enumerate(wrapped, first_number)
            for answer in range(answers)
        )
        while batch := list(islice(numbered, rows or _ROWS)):
            yield from self._batch(batch, sampling, on_text or len, endless, choose)

    def _batch(
        self,
        batch: list[tuple[int, int, Prompt]],
        sampling: Sampling,
        show: OnText,
        endless: bool,
        choose: Choose | None,
    ) -> list[Completion]:
        prompts = [prompt for _, _, prompt in batch]
        texts, started = [list(prompt.ids) for prompt in prompts], time.perf_counter()
        streams = [TextStream(self.prompter.decode, ids, sampling.stop) for ids in texts]
        generators = [seeded(sampling, number + (answer << 20)) for number, answer, _ in batch]
        limits = [sampling.max_tokens if p.max_tokens is None else p.max_tokens for p in prompts]
        cached, going, ended = [0] * len(texts), [row for row, most in enumerate(limits) if most], set()
        logprobs: list[list[float]] = [[] for _ in texts]
        stops: dict[int, tuple[int, float]] = {}
        ends = () if endless else self.prompter.stop_ids
        with (
            self.model.decoding(len(texts), max(map(len, texts)) + max(limits)) as decoder,
            sdpa_kernel(_DECODING_KERNELS),
        ):
            while going:
                for row, scores in _next_scores(decoder, texts, cached, going):
                    seen, scores = texts[row][-decoder.context :], scores[: self.prompter.vocab_size]
                    if choose:
                        token = choose(batch[row][0], scores)
                    else:
                        token = choose_token(scores, sampling, generators[row], seen)
                    logprob = float(scores.float().log_softmax(-1)[token])
                    if token in ends:
                        stops[row] = token, logprob
                    else:
                        texts[row].append(token)
                        logprobs[row].append(logprob)
                        show(streams[row].add(token))
                    new, enough = texts[row][len(prompts[row].ids) :], prompts[row].enough
                    if token in ends or streams[row].stopped_by is not None:
                        going.remove(row)
                        ended.add(row)
                    elif len(new) >= limits[row] or (enough and enough(new)):
                        going.remove(row)
        new_ids = [text[len(prompt.ids) :] for text, prompt in zip(texts, prompts, strict=True)]
        rate = sum(map(len, new_ids)) / max(time.perf_counter() - started, 1e-9)
        for stream in streams:
            show(stream.finish())
        return [
            Completion(
                stream.text,
                new_ids[row],
                "eos" if row in ended else "length",
                rate,
                stream.stopped_by,
                logprobs[row],
                *stops.get(row, (None, None)),
            )
            for row, stream in enumerate(streams)
        ]


def _next_scores(
    decoder: Decoder, texts: list[list[int]], cached: list[int], rows: list[int]
) -> list[tuple[int, Tensor]]:
    """Each row with its scores. `cached` counts the tokens that each row has in the KV cache."""
    context, scores = decoder.context, list[tuple[int, Tensor]]()
    fresh = [row for row in rows if not 0 < cached[row] < context]
    if stepping := [row for row in rows if 0 < cached[row] < context]:
        scores += zip(stepping, decoder.decode(stepping, [texts[row][-1] for row in stepping]), strict=True)
        for row in stepping:
            cached[row] += 1
    if fresh:
        # Cached keys carry their positions, so a full cache cannot be cropped. Prefill a new one from the
        # recent text, with room to grow.
        for row in fresh:
            cached[row] = min(len(texts[row]), max(1, context * 3 // 4) if cached[row] else context)
        recent = [texts[row][-cached[row] :] for row in fresh]
        scores += zip(fresh, decoder.prefill(fresh, recent), strict=True)
    return scores


def seeded(sampling: Sampling, number: int = 0) -> torch.Generator:
    generator = torch.Generator()  # its own, so that sampling does not disturb a run's dropout
    if sampling.seed is None:
        generator.seed()
    else:
        generator.manual_seed(sampling.seed + number)
    return generator


def choose_token(
    logits: Tensor, sampling: Sampling, generator: torch.Generator, seen: Sequence[int] = ()
) -> int:
    if sampling.repetition_penalty != 1 and seen:
        repeated, penalty, logits = list(set(seen)), sampling.repetition_penalty, logits.float().clone()
        own = logits[repeated]
        logits[repeated] = torch.where(own > 0, own / penalty, own * penalty)
    if sampling.temperature == 0:
        return int(logits.argmax())
    # On the host, so that a seed means the same on every device; in fp64, for tiny temperatures.
    scores = logits.float().cpu().double()
    scores, ids = (scores - scores.max()) / sampling.temperature, torch.arange(len(scores))
    if sampling.top_k or sampling.top_p < 1:
        scores, ids = scores.topk(min(sampling.top_k or len(scores), len(scores)))
    probabilities = scores.softmax(dim=0)
    if sampling.top_p < 1:
        probabilities[probabilities.cumsum(dim=0) - probabilities >= sampling.top_p] = 0
    if sampling.min_p:
        probabilities[probabilities < sampling.min_p * probabilities.max()] = 0
    return int(ids[torch.multinomial(probabilities, 1, generator=generator)])


class TextStream:
    """Turns tokens into text as they come: whole characters only, and nothing of a stop string."""

    def __init__(
        self, decode: Callable[[list[int]], str], prompt_ids: list[int], stops: Sequence[str]
    ) -> None:
        self._decode, self._stops = decode, stops
        self._settled, self._pending = prompt_ids[-_CONTEXT_TOKENS:], list[int]()
        self._shown = 0
        self.text = ""
        self.stopped_by: str | None = None

    def add(self, token: int) -> str:
        """The text that can now be shown."""
        self._pending.append(token)
        new = self._pending_text()
        if new.endswith("\ufffd") and len(self._pending) < 4 * _LONGEST_CHARACTER:
            return ""
        self._take(new)
        if self.stopped_by is not None:
            return self._show(len(self.text))
        started = (n for stop in self._stops for n in range(1, len(stop)) if self.text.endswith(stop[:n]))
        return self._show(len(self.text) - max(started, default=0))

    def finish(self) -> str:
        if self._pending:
            self._take(self._pending_text())
        return self._show(len(self.text))

    def _pending_text(self) -> str:
        before, whole = self._decode(self._settled), self._decode(self._settled + self._pending)
        return whole[len(before) :] if whole.startswith(before) else self._decode(self._pending)

    def _take(self, new: str) -> None:
        self._settled, self._pending = (self._settled + self._pending)[-_CONTEXT_TOKENS:], []
        self.text += new
        found = [(at, stop) for stop in self._stops if (at := self.text.find(stop, self._shown)) >= 0]
        if found:
            at, self.stopped_by = min(found)
            self.text = self.text[:at]

    def _show(self, end: int) -> str:
        start, self._shown = self._shown, max(self._shown, end)
        return self.text[start : self._shown]
