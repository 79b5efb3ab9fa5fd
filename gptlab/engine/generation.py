"""The generation engine: sample several texts together, one token at a time, from any `CausalLM`."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from gptlab.engine.causal_lm import CausalLM, Decoder

# cuDNN builds a new plan for every length, and decoding meets each length once.
_DECODING_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_CONTEXT_TOKENS = 8  # some tokenizers drop the space before the first word that they decode
_LONGEST_CHARACTER = 4  # in tokens, as in bytes

OnText = Callable[[str], object]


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
class Completion:
    text: str  # the continuation alone, without a stop string
    token_ids: list[int]
    stop: Literal["eos", "length"]
    tokens_per_second: float  # of the whole batch
    stop_string: str | None = None  # which counts as `eos`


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
        self,
        prompts: Sequence[list[int]],
        sampling: Sampling,
        on_text: OnText | None = None,
        first_number: int = 0,
        *,
        endless: bool = False,
        enough: Callable[[int, list[int]], bool] = lambda *_: False,
    ) -> list[Completion]:
        """Prompt number N is seeded with `seed + N`, so its text does not depend on its batch.

        `enough(row, new_ids)` can end a text before `max_tokens`.
        """
        texts, started, show = [list(ids) for ids in prompts], time.perf_counter(), on_text or len
        streams = [TextStream(self.prompter.decode, ids, sampling.stop) for ids in prompts]
        generators = [seeded(sampling, first_number + row) for row in range(len(prompts))]
        cached, going, ended = [0] * len(prompts), list(range(len(prompts))), set()
        ends, most_tokens = () if endless else self.prompter.stop_ids, max(map(len, prompts))
        with (
            self.model.decoding(len(prompts), most_tokens + sampling.max_tokens) as decoder,
            sdpa_kernel(_DECODING_KERNELS),
        ):
            for _ in range(sampling.max_tokens):
                for row, scores in _next_scores(decoder, texts, cached, going):
                    seen = texts[row][-decoder.context :]
                    token = choose_token(scores[: self.prompter.vocab_size], sampling, generators[row], seen)
                    if token not in ends:
                        texts[row].append(token)
                        show(streams[row].add(token))
                    if token in ends or streams[row].stopped_by is not None:
                        going.remove(row)
                        ended.add(row)
                    elif enough(row, texts[row][len(prompts[row]) :]):
                        going.remove(row)
                if not going:
                    break
        new_ids = [text[len(prompt) :] for text, prompt in zip(texts, prompts, strict=True)]
        rate = sum(map(len, new_ids)) / max(time.perf_counter() - started, 1e-9)
        for stream in streams:
            show(stream.finish())
        return [
            Completion(own.text, new_ids[row], "eos" if row in ended else "length", rate, own.stopped_by)
            for row, own in enumerate(streams)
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
