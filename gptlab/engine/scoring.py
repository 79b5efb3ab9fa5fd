"""Score given sequences without a gradient. Each function returns a host tensor for each example."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from gptlab.data.examples.packing import Pack
from gptlab.data.examples.store import Tokens
from gptlab.engine.causal_lm import CausalLM

_PACK_TOKENS = 1024  # unless an example is longer
_LOGIT_ROWS = 256  # the most tokens whose logits exist at once


def answer_example(model: CausalLM, prompt: Sequence[int], answer: Sequence[int]) -> Tokens:
    """An example whose labels are the answer. Its start is cut off if the model has too few positions."""
    ids = np.array([*prompt, *answer], dtype=np.int64)
    if model.max_positions:
        ids = ids[-model.max_positions :]
    return Tokens(ids, np.arange(len(ids)) >= max(1, len(ids) - len(answer)))


def label_logprobs(model: CausalLM, examples: Sequence[Tokens], temperature: float = 1.0) -> list[Tensor]:
    """The log-probability of each labelled token: (labels,)."""

    def score_pack(hidden: Tensor, pack: Pack) -> Tensor:
        return model.token_logprobs(hidden, pack.targets, temperature).cpu()

    return _score(model, examples, score_pack)


def label_distributions(model: CausalLM, examples: Sequence[Tokens]) -> list[Tensor]:
    """The log-probability of every token in the place of each labelled one: (labels, vocabulary)."""
    return reduced_logits(model, examples, lambda logits: logits.log_softmax(-1))


def reduced_logits(
    model: CausalLM,
    examples: Sequence[Tokens],
    reduce: Callable[[Tensor], Tensor],
    *,
    pack_tokens: int = _PACK_TOKENS,
) -> list[Tensor]:
    """What `reduce` makes of the fp32 logits that predict the labelled tokens. It must keep their rows."""

    def score_pack(hidden: Tensor, _: Pack) -> Tensor:
        return torch.cat([reduce(model.logits(rows).float()).cpu() for rows in hidden.split(_LOGIT_ROWS)])

    return _score(model, examples, score_pack, pack_tokens)


def with_the_rest(logprobs: Tensor) -> Tensor:
    """Append to some tokens' log-probabilities that of all other tokens together."""
    rest = (1 - logprobs.exp().sum(-1, keepdim=True)).clamp(min=1e-6).log()
    return torch.cat([logprobs, rest], dim=-1)


def kl_on_likeliest(target_logprobs: Tensor, logprobs: Tensor) -> Tensor:
    """KL(target ‖ model) at each place, over the target's likeliest tokens and all others counted as one.

    The target's log-probabilities come `with_the_rest`, and the model's are those of the same tokens.
    """
    return (target_logprobs.exp() * (target_logprobs - with_the_rest(logprobs))).sum(-1)


@torch.no_grad()
def _score(
    model: CausalLM,
    examples: Sequence[Tokens],
    score_pack: Callable[[Tensor, Pack], Tensor],
    pack_tokens: int = _PACK_TOKENS,
) -> list[Tensor]:
    if not examples:
        return []
    budget = max(pack_tokens, *(len(example.ids) for example in examples))
    scores, owners = [], []
    for pack in model.packs_within(examples, budget):
        owners.append(torch.from_numpy(pack.owners))
        pack = pack.to(model.device)
        with model.autocast():
            scores.append(score_pack(model.at_targets(pack), pack))
    given_order = torch.cat(owners).argsort(stable=True)  # packing has changed the examples' order
    label_counts = [int(example.labelled[1:].sum()) for example in examples]
    return list(torch.cat(scores)[given_order].split(label_counts))
