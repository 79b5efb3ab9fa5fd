"""For tests of generation with any kind of model."""

from types import SimpleNamespace

import torch
from torch.nn import functional as F

from gptlab.engine.generation import Sampling, TextModel
from gptlab.engine.kv_cache import CacheView, KVCache

GREEDY = Sampling(max_tokens=8, temperature=0)
PROMPTS = [[5], [9, 8, 7, 6, 5, 4], list(range(1, 13)), [9, 8, 7, 3]]


def text_model(model, stop_ids=(), **options):
    """Its text has a letter for each token."""

    def decode(ids):
        return "".join(chr(65 + token) for token in ids)

    prompter = SimpleNamespace(decode=decode, stop_ids=stop_ids, vocab_size=model.loss.vocab_size)
    return TextModel(model.eval(), prompter, **options)


def tokens_of(completions):
    return [completion.token_ids for completion in completions]


@torch.no_grad()
def uncached_logprobs(model, prompt, answer):
    """(tokens of the answer, vocabulary), by one plain forward pass."""
    ids = torch.tensor([[*prompt, *answer]], device=model.device)
    return model.logits(model(ids))[0, len(prompt) - 1 : -1].float().log_softmax(-1)


def by_definition(q, k, v, g, beta):
    """The gated delta rule for one text, on (tokens, heads, ...)."""
    q, k = F.normalize(q, dim=-1) * q.size(-1) ** -0.5, F.normalize(k, dim=-1)
    state, outputs = torch.zeros(*k.shape[1:], v.size(-1)), []
    for query, key, value, log_decay, strength in zip(q, k, v, g, beta, strict=True):
        state = state * log_decay.exp()[:, None, None]
        update = strength[:, None] * (value - torch.einsum("hk,hkv->hv", key, state))
        state = state + torch.einsum("hk,hv->hkv", key, update)
        outputs.append(torch.einsum("hk,hkv->hv", query, state))
    return torch.stack(outputs)


def watch_passes(monkeypatch):
    """A list that gets the number of tokens of each forward pass over a cache."""
    passes, made = [], CacheView.__init__

    def noting(view, kv_cache, spans, places, *others, **named):
        passes.append(len(places))
        made(view, kv_cache, spans, places, *others, **named)

    monkeypatch.setattr(CacheView, "__init__", noting)
    return passes


def watch_caches(monkeypatch):
    """A list that gets the rows and the length of each cache that is made."""
    sizes, made = [], KVCache.__init__

    def noting(kv_cache, rows, length):
        sizes.append((rows, length))
        made(kv_cache, rows, length)

    monkeypatch.setattr(KVCache, "__init__", noting)
    return sizes
