"""Continue texts, one token at a time."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from gptlab.inference.decoders import Decoder
from gptlab.inference.streaming import TextStream

# cuDNN builds a new plan for every length, and decoding meets each length once.
_DECODING_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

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


def continue_all(
    decoder: Decoder,
    prompts: Sequence[list[int]],
    sampling: Sampling,
    *,
    decode: Callable[[list[int]], str],
    end_token: int | None,
    on_text: OnText | None = None,
    first_number: int = 0,
) -> list[Completion]:
    """Prompt number N is seeded with `seed + N`, so its text does not depend on the batch that it is in."""
    texts, context, started = [list(ids) for ids in prompts], decoder.context, time.perf_counter()
    streams = [TextStream(decode, ids, sampling.stop) for ids in prompts]
    generators = [seeded(sampling, first_number + row) for row in range(len(prompts))]
    held, going, show = [0] * len(prompts), list(range(len(prompts))), on_text or len
    with sdpa_kernel(_DECODING_KERNELS):
        for _ in range(sampling.max_tokens):
            stepping = [row for row in going if 0 < held[row] < context]
            scores = (
                dict(zip(stepping, decoder.step(stepping, [texts[row][-1] for row in stepping]), strict=True))
                if stepping
                else {}
            )
            for row in list(going):
                held[row] += 1
                if row not in scores:
                    # Cached keys carry their positions, so a full cache cannot be cropped. Start a new one
                    # from the recent text, with room to grow.
                    recent = texts[row][-(max(1, context * 3 // 4) if held[row] > 1 else context) :]
                    scores[row], held[row] = decoder.restart(row, recent), len(recent)
                token = choose_token(scores[row], sampling, generators[row], texts[row][-context:])
                if token != end_token:
                    texts[row].append(token)
                    show(streams[row].add(token))
                if token == end_token or streams[row].stopped_by is not None:
                    going.remove(row)
            if not going:
                break
    new_ids = [text[len(prompt) :] for text, prompt in zip(texts, prompts, strict=True)]
    rate = sum(map(len, new_ids)) / max(time.perf_counter() - started, 1e-9)
    for stream in streams:
        show(stream.finish())
    return [
        Completion(stream.text, new_ids[row], "length" if row in going else "eos", rate, stream.stopped_by)
        for row, stream in enumerate(streams)
    ]
