from collections import Counter

import pytest
import torch

from gptlab.data.text.tokenizer import ByteTokenizer
from gptlab.engine.sampling import NUMBERS_PER_TOKEN, Sampler, Sampling, first_counter
from gptlab.engine.text_stream import TextStream

DRAWS = 4000
COUNTERS = first_counter(0, 0) + NUMBERS_PER_TOKEN * torch.arange(DRAWS)


def draw(logits, counters=COUNTERS, *, waits=False, **settings):
    rows = torch.arange(len(counters), device=logits.device)
    sampler = Sampler(Sampling(max_tokens=1, **settings), logits.size(-1), len(rows), logits.device)
    return sampler(logits.expand(len(rows), -1), rows, rows * 0, counters.to(logits.device), waits=waits)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"temperature": 1}, {0: 0.05, 1: 0.5, 2: 0.3, 4: 0.15}),
        ({"temperature": 0.5}, {0: 0.007, 1: 0.685, 2: 0.247, 4: 0.062}),
        ({"temperature": 0}, {1: 1}),
        ({"temperature": 1e-300}, {1: 1}),
        ({"temperature": 1, "top_k": 2}, {1: 0.625, 2: 0.375}),
        ({"temperature": 1, "top_k": 99, "top_p": 0.85}, {1: 0.526, 2: 0.316, 4: 0.158}),
        ({"temperature": 1, "top_k": 2, "top_p": 0.6}, {1: 1}),
        ({"temperature": 1, "top_p": 0.6}, {1: 0.625, 2: 0.375}),
        ({"temperature": 1, "top_p": 0.01}, {1: 1}),
        ({"temperature": 1, "min_p": 0.5}, {1: 0.625, 2: 0.375}),
        ({"temperature": 1, "top_k": 3, "min_p": 0.5}, {1: 0.625, 2: 0.375}),
    ],
    ids=str,
)
def test_tokens_are_drawn_as_the_settings_say(settings, expected, device):
    tokens = draw(torch.tensor([0.05, 0.5, 0.3, 0.0, 0.15], device=device).log(), **settings)
    shares = {token: count / DRAWS for token, count in Counter(tokens.tolist()).items()}
    assert shares == pytest.approx(expected, abs=0.025)


@pytest.mark.parametrize("spacing", [1, 23], ids=["in one go", "by groups"])
def test_the_first_tokens_of_many_seeds_and_answers_pass_a_chi_squared_test(spacing):
    counters = torch.tensor([first_counter(seed, answer) for seed in range(500) for answer in range(8)])
    probabilities = torch.linspace(1, 4, 50) / 125
    logits = torch.full((50 * spacing,), -torch.inf)
    logits[::spacing] = probabilities.log()
    counts = draw(logits, counters, temperature=1).bincount(minlength=len(logits))[::spacing]
    expected = probabilities * len(counters)
    assert ((counts - expected) ** 2 / expected).sum() < 85  # the 99.9th percentile for 49 degrees of freedom


def test_a_cpus_search_for_top_p_keeps_what_a_whole_sort_keeps():
    spreads = torch.linspace(0.1, 8, 64)[:, None]  # from rows that keep thousands of tokens to a few
    logits = torch.randn(64, 5000, generator=torch.Generator().manual_seed(0)) * spreads
    by_search, by_sort = (draw(logits, COUNTERS[:64], waits=waits, top_p=0.5) for waits in (True, False))
    assert by_search.equal(by_sort) and not by_sort.equal(draw(logits, COUNTERS[:64]))


def test_rounding_seldom_changes_a_token_even_in_a_flat_distribution():
    generator = torch.Generator().manual_seed(0)
    logits, error = torch.randn(2, 2000, generator=generator)
    first, second = (draw(scores, COUNTERS[:500]) for scores in (logits, logits + error / 200))
    assert (first != second).sum() <= 5


@pytest.mark.parametrize("logits", [[3.0, 2.0, 2.5], [-2.0, -3.0, -2.5]])
def test_a_repetition_penalty_lowers_a_rows_seen_tokens_whatever_their_sign(logits):
    sampler = Sampler(Sampling(max_tokens=1, temperature=0, repetition_penalty=2), 3, 2, torch.device("cpu"))
    sampler.begin(1, [0])
    rows, last_tokens = torch.tensor([0, 1]), torch.tensor([2, 2])
    assert sampler(torch.tensor([logits] * 2), rows, last_tokens, COUNTERS[:2]).tolist() == [0, 1]


def test_a_stream_shows_whole_characters_and_nothing_of_a_stop_string():
    stream = TextStream(ByteTokenizer().decode, list("é".encode()), ["END", "\n\n"])
    shown = [stream.add(byte) for byte in "a😀 EN한END".encode()]
    assert list(filter(None, shown)) == ["a", "😀", " ", "EN한"]
    assert (stream.finish(), stream.text, stream.stopped_by) == ("", "a😀 EN한", "END")
