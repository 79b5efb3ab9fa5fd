"""Whether a file's greedy answers are the run's.

The run's model does not decode, which would read all its weights for each token. It scores the answers in one
pass instead: an answer is the run's own if each of its tokens is the run's first choice.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from gptlab.exporting.probes import Probe
from gptlab.hf.streaming import Streamed

_MOST_LOGITS, _MOST_PASS_TOKENS = 2**25, 2048


class Answer(NamedTuple):
    probe: Probe
    tokens: list[int]
    likeliest: list[dict[int, float]]  # for each token, the log-probabilities of the best few, if known


class Score(NamedTuple):
    is_first_choice: Tensor  # for each token
    divergences: list[float]


def scored(model: Streamed, answers: Sequence[Answer]) -> list[Score]:
    longest = max(len(answer.probe.ids) + len(answer.tokens) for answer in answers)
    logits = max(len(answer.tokens) for answer in answers) * model.network.config.get_text_config().vocab_size
    size, scores = max(1, min(_MOST_PASS_TOKENS // longest, _MOST_LOGITS // logits)), []
    for at in range(0, len(answers), size):
        batch = answers[at : at + size]
        ids = pad_sequence(
            [torch.tensor(answer.probe.ids + answer.tokens[:-1]) for answer in batch], batch_first=True
        )
        places = [
            row * ids.size(1) + len(answer.probe.ids) - 1 + torch.arange(len(answer.tokens))
            for row, answer in enumerate(batch)
        ]
        rows = model.logits(ids, torch.cat(places))[0].split([len(answer.tokens) for answer in batch])
        for answer, row in zip(batch, rows, strict=True):
            divergences = list(map(_divergence, row, answer.likeliest))
            scores.append(Score(row.argmax(-1) == torch.tensor(answer.tokens), divergences))
    return scores


def _divergence(logits: Tensor, theirs: dict[int, float]) -> float:
    """Of the file from the run, over the file's likeliest tokens and all the rest as one."""
    listed = logits.double().softmax(0)[list(theirs)], torch.tensor(list(theirs.values())).double().exp()
    run, file = (torch.cat([chances, 1 - chances.sum(0, keepdim=True)]).clamp(min=1e-6) for chances in listed)
    return max(0.0, float((run * (run / file).log()).sum()))
