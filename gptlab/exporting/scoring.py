"""Whether a file's greedy answers are the run's.

The run's model does not decode, which would read all its weights for each token. It scores the answers in one
pass instead: the run would give the same answer if each token is the run's first choice.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gptlab.engine.scoring import answer_example, reduced_logits
from gptlab.exporting.probes import Probe
from gptlab.hf.model import HFModel
from gptlab.hf.streaming import Streamed

_MOST_LOGITS, _MOST_PASS_TOKENS = 2**25, 2048


class Answer(NamedTuple):
    probe: Probe
    tokens: list[int]
    likeliest: list[dict[int, float]]  # for each token, the log-probabilities of the best few, if known


class Score(NamedTuple):
    is_first_choice: Tensor  # for each token
    divergences: list[float]


def score_answers(model: Streamed, answers: Sequence[Answer]) -> list[Score]:
    vocab_size = model.network.config.get_text_config().vocab_size
    most_tokens = max(len(answer.probe.ids) + len(answer.tokens) for answer in answers)
    most_logits = max(len(answer.tokens) for answer in answers) * vocab_size
    batch_size = max(1, min(_MOST_PASS_TOKENS // most_tokens, _MOST_LOGITS // most_logits))
    scores = []
    for start in range(0, len(answers), batch_size):
        batch = answers[start : start + batch_size]
        for answer, logits in zip(batch, _answer_logits(model, batch), strict=True):
            divergences = list(map(_kl_divergence, logits, answer.likeliest))
            scores.append(Score(logits.argmax(-1) == torch.tensor(answer.tokens), divergences))
    return scores


def _answer_logits(streamed: Streamed, answers: Sequence[Answer]) -> Sequence[Tensor]:
    """For each answer, the logits that predict its tokens: (tokens, vocabulary)."""
    with streamed.running() as network:
        model = HFModel(network)
        examples = [answer_example(model, answer.probe.ids, answer.tokens) for answer in answers]
        return reduced_logits(model, examples, lambda logits: logits, pack_tokens=_MOST_PASS_TOKENS)


def _kl_divergence(run_logits: Tensor, file_logprobs: dict[int, float]) -> float:
    """KL(run || file) in nats. The tokens that `file_logprobs` does not list count as one outcome."""
    run = _with_remainder(run_logits.double().softmax(0)[list(file_logprobs)])
    file = _with_remainder(torch.tensor(list(file_logprobs.values())).double().exp())
    return max(0.0, float((run * (run / file).log()).sum()))


def _with_remainder(probabilities: Tensor) -> Tensor:
    return torch.cat([probabilities, 1 - probabilities.sum(0, keepdim=True)]).clamp(min=1e-6)
