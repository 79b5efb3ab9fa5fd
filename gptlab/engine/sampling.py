"""Choose the next token of all rows together, on the model's device."""

import hashlib
import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

NUMBERS_PER_TOKEN = 2**16  # of an answer's random sequence are set aside for each of its tokens
_FIRST_CANDIDATES = 256  # of the likeliest tokens, among which a CPU first looks for the end of `top_p`
_LARGEST_GROUP = 1024  # a vocabulary of up to this size is drawn from in one go
_LEAST_TEMPERATURE = 1e-30  # fp32 would round a lower one to zero

# SplitMix64's constants as int64s. `>>` fills those up with their sign, so each shift has a mask. They are
# tensors since an operation would first have to wrap a Python number, which doubles its time.
_INCREMENT, _LAST_SHIFT = torch.tensor(0x9E3779B97F4A7C15 - 2**64), torch.tensor(41)
_ROUNDS = [
    torch.tensor([shift, 2 ** (64 - shift) - 1, factor - 2**64]).unbind()
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
]
_MIDDLE = torch.tensor(0.5 + 2**-24)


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
    tempered_logprobs: bool = False  # whether the log-probabilities that are returned follow the temperature


def first_counter(seed: int, answer: int) -> int:
    """Where the random sequence of that answer to a prompt with that seed begins."""
    digest = hashlib.blake2b(f"{seed} {answer}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 2  # which leaves room to count on in an int64


class Sampler:
    """Its random numbers are a hash of each row's counter, so they depend on no other row and on no device.

    It leaves PyTorch's generators alone, and a CUDA graph can replay it.
    """

    def __init__(self, sampling: Sampling, vocab_size: int, rows: int, device: torch.device) -> None:
        """Tokens from `vocab_size` on are the output layer's padding, and are never chosen."""
        self._sampling, self._vocab_size = sampling, vocab_size
        self._seen = None  # (rows, vocabulary): the tokens that the repetition penalty applies to
        if sampling.repetition_penalty != 1:
            self._seen = torch.zeros(rows, vocab_size, dtype=torch.bool, device=device)

    def begin(self, row: int, ids: list[int]) -> None:
        """That row now continues this text."""
        if self._seen is not None:
            self._seen[row].zero_().index_fill_(0, torch.tensor(ids).to(self._seen.device), True)

    def __call__(
        self, logits: Tensor, rows: Tensor, last_tokens: Tensor, counters: Tensor, *, waits: bool = False
    ) -> Tensor:
        """The next token of each of the `rows`. If the host `waits` for the device anyway, it sorts less."""
        sampling, scores = self._sampling, logits[:, : self._vocab_size].float()
        if self._seen is not None:
            self._seen.view(-1).index_fill_(0, rows * self._vocab_size + last_tokens, True)
            penalty, seen = sampling.repetition_penalty, self._seen.index_select(0, rows)
            penalized = torch.where(scores > 0, scores / penalty, scores * penalty)
            scores = torch.where(seen[:, : scores.size(1)], penalized, scores)
        if sampling.temperature == 0:
            return scores.max(dim=-1).indices  # on a CPU, `argmax` is slower
        temperature = max(sampling.temperature, _LEAST_TEMPERATURE)
        weights = (scores - scores.amax(dim=-1, keepdim=True)).div_(temperature).exp_()  # the largest is 1
        if sampling.top_k or sampling.top_p < 1:
            least = _least_kept(weights, sampling.top_k, sampling.top_p, waits=waits)
            weights.mul_(weights >= least.clamp_(min=sampling.min_p))
        elif sampling.min_p:
            weights.mul_(weights >= sampling.min_p)
        return _draw(weights, counters)

    def logprobs(self, tokens: Tensor, logits: Tensor) -> Tensor:
        """Under the model's whole distribution, whatever the penalty and the cuts made of it."""
        if self._sampling.tempered_logprobs and self._sampling.temperature not in (0, 1):
            logits = logits.float() / self._sampling.temperature
        return logits.log_softmax(dim=-1, dtype=torch.float32).gather(1, tokens.view(-1, 1)).view(-1)


def _least_kept(weights: Tensor, top_k: int | None, top_p: float, *, waits: bool) -> Tensor:
    """(rows, 1): the weight of the last token that is within both `top_k` and, of those, `top_p`."""
    vocab_size = weights.size(1)
    if top_k:
        likeliest = weights.topk(min(top_k, vocab_size)).values
        if top_p >= 1:
            return likeliest[:, -1:]
        return _last_within(likeliest, top_p * likeliest.sum(dim=-1, keepdim=True))
    mass = top_p * weights.sum(dim=-1, keepdim=True)
    if not waits:
        return _last_within(weights.sort(descending=True).values, mass)
    return _last_within_by_search(weights, mass, _FIRST_CANDIDATES)


def _last_within(descending: Tensor, mass: Tensor) -> Tensor:
    """The weight with which each row's running sum reaches its `mass`."""
    before = (descending.cumsum(dim=-1)[:, :-1] < mass).sum(dim=-1, keepdim=True)
    return descending.gather(1, before)


def _last_within_by_search(weights: Tensor, mass: Tensor, candidates: int) -> Tensor:
    """On a CPU, sorting a row's whole vocabulary takes longer than a small model's forward pass for it."""
    likeliest = weights.topk(min(candidates, weights.size(1))).values
    least, is_short = _last_within(likeliest, mass), likeliest.sum(dim=-1) < mass[:, 0]
    if candidates < weights.size(1) and is_short.any():
        least[is_short] = _last_within_by_search(weights[is_short], mass[is_short], 8 * candidates)
    return least


def _draw(weights: Tensor, counters: Tensor) -> Tensor:
    """An index for each row, with a probability in proportion to its weight.

    The largest ratio of a weight to an exponential random number wins (the Gumbel-max trick). Rounding
    changes that only at a near tie, whereas it would shift all the bounds of a cumulative sum. A group of
    tokens is drawn first and then a token in it, which takes 2√V random numbers in place of V.
    """
    rows, vocab_size = weights.shape
    if vocab_size <= _LARGEST_GROUP:
        return (weights / _exponentials(counters, vocab_size)).argmax(dim=-1)
    side = math.isqrt(vocab_size - 1) + 1
    groups = F.pad(weights, (0, side * side - vocab_size)).view(rows, side, side)
    for_groups, for_tokens = _exponentials(counters, 2 * side).chunk(2, dim=-1)
    group = (groups.sum(dim=-1) / for_groups).argmax(dim=-1)
    members = groups.gather(1, group.view(rows, 1, 1).expand(rows, 1, side))[:, 0]
    return torch.add((members / for_tokens).argmax(dim=-1), group, alpha=side)


def _exponentials(counters: Tensor, count: int) -> Tensor:
    """(rows, count) exponential random numbers, by SplitMix64 (Steele et al., 2014) from each counter on."""
    bits = (counters.view(-1, 1) + torch.arange(count, device=counters.device)).mul_(_INCREMENT)
    for shift, low_bits, factor in _ROUNDS:
        bits = bits.bitwise_xor_((bits >> shift).bitwise_and_(low_bits)).mul_(factor)
    # The highest 23 bits, as a signed number. fp32 holds the result exactly, and it is never 0 or 1.
    uniform = torch.add(_MIDDLE, bits >> _LAST_SHIFT, alpha=2**-23)
    return uniform.log_().neg_()
