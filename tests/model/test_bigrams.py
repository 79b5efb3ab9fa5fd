import math

import numpy as np
import pytest
import torch

from gptlab.model.bigrams import start_from_bigrams
from gptlab.model.gpt import GPT
from tests.support import small_shape


def started(windows, **changes):
    torch.manual_seed(0)
    model = GPT(small_shape(tied=False, **changes))
    start_from_bigrams(model, windows)
    return model


def loss_of(model, windows):
    ids = torch.from_numpy(windows)
    with torch.no_grad():
        return float(model.cross_entropy(model(ids[:, :-1]), ids[:, 1:])) / ids[:, 1:].numel()


def chains(rows, seed):
    """Each of 50 tokens is followed by one of two others, so the best loss is log 2."""
    rng = np.random.default_rng(seed)
    ids = [rng.integers(50, size=rows)]
    for _ in range(16):
        ids.append((7 * ids[-1] + 3 + 11 * rng.integers(2, size=rows)) % 50)
    return np.stack(ids, axis=1)


@pytest.mark.parametrize(("width", "most"), [(64, math.log(2) + 0.05), (32, 1.5), (8, math.log(50) - 0.3)])
def test_the_untrained_model_predicts_unseen_text_as_a_bigram_model_of_its_rank(width, most):
    assert math.log(2) - 0.01 < loss_of(started(chains(2000, 0), d_model=width), chains(100, 1)) < most


@pytest.mark.parametrize("windows", [np.zeros((2, 17), int), np.arange(34).reshape(2, 17) % 2])
@pytest.mark.parametrize(("width", "most"), [(2, math.log(50)), (32, 1)])
def test_a_text_of_one_or_two_tokens_leaves_every_token_possible(windows, width, most):
    model = started(windows, d_model=width, n_head=1, n_kv_head=1)
    assert loss_of(model, windows) < most and math.isfinite(loss_of(model, chains(10, 0)))
