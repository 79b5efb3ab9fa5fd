"""The engine with the native GPT. tests/hf/test_decoding.py has transformers' models."""

import gc
import io
import sys
import weakref
from dataclasses import replace
from functools import cache
from itertools import count, islice

import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gptlab.engine import batching, decoder, generation
from gptlab.engine.batching import plan_cache
from gptlab.engine.decoder import CachedDecoder, onednn_linear
from gptlab.engine.generation import Prompt, Sampling
from gptlab.engine.kv_cache import Span, spans_of
from gptlab.errors import UserError
from tests.engine.support import (
    GREEDY,
    PROMPTS,
    text_model,
    tokens_of,
    uncached_logprobs,
    watch_caches,
    watch_passes,
)
from tests.support import randomised, small_shape

SAMPLED = Sampling(max_tokens=8, temperature=1, seed=3)
SHAPES = {
    "modern": small_shape(context=32),
    "grouped": small_shape(context=32, n_kv_head=2, qk_norm=False),
    "gpt2": small_shape("gpt2", context=32),
    "untied": small_shape(context=32, d_head=12, tied=False),
}


@cache
def tiny(context=16):
    return randomised(small_shape(context=context, n_layer=1))


@pytest.mark.parametrize("name", SHAPES)
def test_greedy_answers_and_their_log_probabilities_are_the_uncached_models(name, device):
    model = randomised(SHAPES[name]).to(device)
    for prompt, answer in zip(PROMPTS, text_model(model).stream(PROMPTS, GREEDY, rows=3), strict=True):
        logprobs, tokens = uncached_logprobs(model, prompt, answer.token_ids).max(-1)
        assert answer.token_ids == tokens.tolist() and len(tokens) == 8
        assert answer.logprobs == pytest.approx(logprobs.tolist(), abs=1e-4)


def test_log_probabilities_ignore_the_sampling_and_include_the_stop_tokens():
    sampling = Sampling(max_tokens=12, temperature=3, top_k=20, repetition_penalty=1.5, seed=2)
    written = text_model(tiny()).continue_all([[1, 2]], sampling)[0].token_ids
    (answer,) = text_model(tiny(), [written[4]]).continue_all([[1, 2]], sampling)
    expected = uncached_logprobs(tiny(), [1, 2], written[:5])[range(5), written[:5]]
    assert (answer.token_ids, answer.stop, answer.stop_token) == (written[:4], "eos", written[4])
    assert [*answer.logprobs, answer.stop_logprob] == pytest.approx(expected.tolist(), abs=1e-4)
    assert answer.logprob == pytest.approx(float(expected.sum()), abs=1e-4)


def test_log_probabilities_may_follow_the_temperature():
    (answer,) = text_model(tiny()).stream([[1, 2]], replace(SAMPLED, temperature=0.5, tempered_logprobs=True))
    expected = (uncached_logprobs(tiny(), [1, 2], answer.token_ids) * 2).log_softmax(-1)
    assert answer.logprobs == pytest.approx(expected[range(8), answer.token_ids].tolist(), abs=1e-4)


def test_a_kept_engine_of_a_planned_size_has_one_cache_and_repeats_bit_for_bit(monkeypatch):
    caches = watch_caches(monkeypatch)
    monkeypatch.setattr(batching, "free_bytes", lambda _: 0)
    with text_model(tiny(64)).keeping_engine(most_rows=3, length=24) as kept:
        first, _, again = (kept.continue_all(prompts, SAMPLED) for prompts in (PROMPTS, [[9, 8]], PROMPTS))
    assert [answer.logprobs for answer in first] == [answer.logprobs for answer in again]
    assert caches == [(3, 24)]


@pytest.mark.parametrize("arch", ["modern", "gpt2"])
def test_a_text_goes_on_past_the_context_from_its_last_three_quarters(arch):
    model = randomised(small_shape(arch))
    (answer,) = text_model(model).continue_all([[0, 1, 2]], replace(GREEDY, max_tokens=40))
    ids = [0, 1, 2, *answer.token_ids]
    assert len(ids) == 43
    assert model.logits(model(torch.tensor([ids[:16]])))[0, 2:].argmax(-1).tolist() == ids[3:17]
    assert model.logits(model(torch.tensor([ids[5:21]])))[0, 11:].argmax(-1).tolist() == ids[17:22]


def test_the_output_layers_padding_is_never_drawn():
    model = text_model(tiny())
    model.prompter.vocab_size = 7
    answers = model.continue_all(PROMPTS, Sampling(max_tokens=20, temperature=100, seed=0))
    assert {token for answer in answers for token in answer.token_ids} == set(range(7))


# Of few tokens, so that many prompts begin alike. Some are longer than the context.
ANY_PROMPT = st.builds(Prompt, st.lists(st.integers(0, 2), min_size=1, max_size=20), st.integers(0, 12))
ANY_SAMPLING = st.builds(
    Sampling,
    max_tokens=st.just(0),
    temperature=st.sampled_from([1.5, 0]),
    top_k=st.sampled_from([None, 5]),
    top_p=st.sampled_from([1.0, 0.8]),
    repetition_penalty=st.sampled_from([1.3, 1.0]),
    stop=st.sampled_from([(), ("D", "EF")]),
    seed=st.integers(0, 99),
)


@pytest.mark.slow
@settings(max_examples=20)
@given(st.lists(ANY_PROMPT, min_size=3, max_size=8), ANY_SAMPLING, st.integers(2, 6), st.integers(1, 3))
def test_batching_changes_no_answer(prompts, sampling, rows, answers):
    model = text_model(tiny(), stop_ids=[7, 8, 9])
    alone = [
        answer
        for number, prompt in enumerate(prompts)
        for answer in model.stream([prompt], sampling, answers=answers, first_number=number, rows=1)
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoder, "_PREFILL_TOKENS_ON_CPU", 7)  # so that prompts are cut between passes
        together = model.continue_all(prompts, sampling, answers=answers, rows=rows)
    for found, expected in zip(together, alone, strict=True):
        assert (found.text, found.token_ids, found.stop) == (expected.text, expected.token_ids, expected.stop)
        assert found.logprob == pytest.approx(expected.logprob, abs=1e-3)


def test_a_text_depends_on_the_seed_plus_the_prompts_number_and_answers_differ():
    model, state = text_model(tiny()), torch.get_rng_state()
    first, second, third, fourth = tokens_of(model.stream([[1], [1]], SAMPLED, answers=2))
    assert len({tuple(ids) for ids in (first, second, third, fourth)}) == 4
    assert tokens_of(model.stream([[1]], replace(SAMPLED, seed=4))) == [third]
    assert torch.get_rng_state().equal(state)


def test_a_prompt_may_have_its_own_limit_or_end_early():
    prompts = [Prompt([1], 3), Prompt([1], enough=lambda ids: len(ids) == 5), Prompt([1], 0), [1]]
    answers = text_model(tiny()).continue_all(prompts, GREEDY)
    assert tokens_of(answers) == [answers[3].token_ids[:length] for length in (3, 5, 0, 8)]


def test_a_caller_may_choose_the_tokens():
    answers = text_model(tiny()).stream([[1], [2]], GREEDY, first_number=4, choose=lambda number, _: number)
    assert tokens_of(answers) == [[4] * 8, [5] * 8]


def test_a_finished_answers_row_goes_to_the_next_prompt_in_the_same_cache(monkeypatch):
    passes, caches = watch_passes(monkeypatch), watch_caches(monkeypatch)
    text_model(tiny()).continue_all([Prompt([1], 12), *[Prompt([2], 2)] * 6], GREEDY, rows=2)
    assert passes == [2] * 12 and caches == [(2, 12)]


@pytest.mark.parametrize("rows", [1, 4, 24])
def test_a_common_beginning_and_the_answers_to_a_prompt_are_computed_once_with_no_padding(rows, monkeypatch):
    passes, beginning = watch_passes(monkeypatch), list(range(20, 50))
    prompts = [[*beginning, *[number] * (number + 2)] for number in range(6)]
    text_model(tiny(64)).continue_all(prompts, replace(SAMPLED, max_tokens=1), answers=4, rows=rows)
    last_tokens = 6 * 4  # each answer reads its prompt's last token in its first step
    assert sum(passes) == len(beginning) + sum(number + 1 for number in range(6)) + last_tokens


def test_rows_of_like_lengths_attend_in_one_call_and_a_long_one_apart():
    rows, lengths = [0, 1, 2, 4], [2000, 40, 50, 30]
    assert spans_of(rows, lengths, one_call=False) == [Span(0, 1, 1, 2000), Span(1, 4, 1, 50)]
    assert spans_of(rows, lengths, one_call=True) == [Span(0, 5, 1, 2000)]
    model, prompts = text_model(tiny(512)), [[1] * 400, [2], [3, 4], [5] * 20]
    assert tokens_of(model.stream(prompts, GREEDY)) == tokens_of(model.stream(prompts, GREEDY, rows=1))


@pytest.mark.parametrize(
    ("needs", "expected"),
    [
        ([10] * 3, (3, 10)),
        ([10] * 500, (64, 10)),
        ([100] * 500, (10, 100)),
        ([100] * 20 + [125], (8, 125)),
        ([100] * 20 + [900], (10, 100)),
        ([5000, 10], (1, 5000)),
    ],
)
def test_the_memory_decides_the_rows(needs, expected):
    assert plan_cache(needs, budget=2000, token_bytes=2, row_bytes=0, most_rows=64) == expected


@pytest.mark.parametrize("by_page", [True, False])
def test_a_small_memory_limits_the_rows_unless_they_are_given(by_page, monkeypatch):
    model, prompts = text_model(tiny()), [[number] for number in range(12)]
    expected, passes = tokens_of(model.stream(prompts, GREEDY)), watch_passes(monkeypatch)
    monkeypatch.setattr(batching, "takes_only_written_pages", lambda _: by_page)
    monkeypatch.setattr(batching, "_SAMPLING_BYTES", 0)
    monkeypatch.setattr(batching.Engine, "budget_bytes", lambda _: tiny().spec.kv_cache_bytes(3 * 8, 4))
    assert tokens_of(model.stream(prompts, GREEDY)) == expected and max(passes) == 3
    assert tokens_of(model.stream(prompts, GREEDY, rows=6)) == expected and max(passes) == 6


def test_an_answer_that_outgrows_what_the_memory_was_thought_to_hold_goes_on(monkeypatch):
    model, sampling = text_model(tiny(64)), replace(SAMPLED, max_tokens=20)
    expected, caches = tokens_of(model.stream([[1]], sampling)), watch_caches(monkeypatch)
    monkeypatch.setattr(batching, "_LEAST_ROOM", 8)
    monkeypatch.setattr(batching.Engine, "budget_bytes", lambda _: 0)
    assert tokens_of(model.stream([[1]], sampling)) == expected and caches == [(1, 8), (1, 16), (1, 20)]


def test_running_out_of_memory_halves_the_rows_or_names_the_key(monkeypatch, caplog):
    model, step = text_model(tiny()), CachedDecoder.step
    expected = tokens_of(model.stream(PROMPTS, SAMPLED))

    def failing(self, rows, tokens, positions):
        if len(rows) > 2 and min(positions) == 3:
            raise torch.OutOfMemoryError
        return step(self, rows, tokens, positions)

    monkeypatch.setattr(CachedDecoder, "step", failing)
    monkeypatch.setattr(batching.log, "handlers", [caplog.handler])
    assert tokens_of(model.stream(PROMPTS, SAMPLED)) == expected and "Going on with 2" in caplog.text
    with pytest.raises(UserError, match=r"gpu\.batch_size=4 does not fit"):
        model.continue_all(PROMPTS, SAMPLED, rows=4)


def test_the_stream_is_lazy_and_a_longer_prompt_far_ahead_gets_a_new_cache(monkeypatch):
    monkeypatch.setattr(batching, "_READ_AHEAD", 4)
    model, numbers, caches = text_model(tiny(64)), count(), watch_caches(monkeypatch)
    prompts = ([1] * (30 if number == 20 else 1) for number in numbers)
    answers = list(islice(model.stream(prompts, replace(GREEDY, max_tokens=2), rows=2), 22))
    assert next(numbers) < 32 and caches == [(2, 4), (2, 62)]
    assert answers[20].token_ids == model.continue_all([[1] * 30], GREEDY)[0].token_ids[:2]


@pytest.mark.slow
def test_memory_is_flat_from_1000_prompts_to_10000(monkeypatch):
    model, caches, peaks = text_model(tiny()), watch_caches(monkeypatch), []
    model.continue_all(PROMPTS, GREEDY)  # which fills Python's and torch's caches
    for total in (1000, 10_000):
        prompts, before = ([1 + number % 40] for number in range(total)), sys.getallocatedblocks()
        answers = islice(model.stream(prompts, replace(GREEDY, max_tokens=1)), 0, None, 50)
        peaks.append(max(sys.getallocatedblocks() for _ in answers) - before)
    assert peaks[1] < 1.25 * peaks[0] and caches[1:] == [caches[1]] * 2


@pytest.mark.skipif(sys.platform != "linux", reason="other systems may keep the pages")
def test_a_row_takes_memory_only_for_its_present_text():
    model, process = (
        randomised(small_shape(context=4096, n_layer=1, d_head=512, qk_norm=False)),
        psutil.Process(),
    )
    cached = CachedDecoder(model.decoding(), rows=64, length=4096)  # of 4 GiB
    with torch.no_grad():
        cached.prefill({0: [1] * 8})
        for stored in cached.kv_cache.layer(0, None, None, None, None):
            stored[:4096] = 1
        cached.step([0], [1], [4095])
        full = process.memory_info().rss
        cached.prefill({0: [2] * 8})
    assert full - process.memory_info().rss > 0.8 * model.spec.kv_cache_bytes(4096, 4)


def test_the_cache_is_freed_at_the_end_and_when_the_caller_stops_early(monkeypatch):
    made, allocate = [], batching.Engine.allocate

    def noting(engine, *sizes):
        allocate(engine, *sizes)
        made.append(weakref.ref(engine.decoder.kv_cache))

    monkeypatch.setattr(batching.Engine, "allocate", noting)
    gc.disable()
    try:
        text_model(tiny()).continue_all(PROMPTS, GREEDY)
        next(stream := text_model(tiny()).stream(PROMPTS, GREEDY, rows=1))
        assert made[0]() is None and made[1]() is not None
        stream.close()
        assert made[1]() is None
    finally:
        gc.enable()


def test_between_answers_and_after_ctrl_c_the_model_is_as_it_was():
    def interrupt(_):
        raise KeyboardInterrupt

    model, kept = randomised(small_shape(dropout=0.5)), []
    expected = tokens_of(text_model(model).stream(PROMPTS[:2], GREEDY))
    stream = text_model(model).stream([*PROMPTS[:2], Prompt([1], enough=interrupt)], GREEDY, rows=1)
    model.train()
    with pytest.raises(KeyboardInterrupt):
        for answer in stream:
            kept.append(answer)
            assert model.training and model(torch.tensor([[1]])).requires_grad
    assert tokens_of(kept) == expected
    assert model.training and not any("forward" in vars(module) for module in model.modules())


def test_a_terminal_gets_a_progress_bar_and_a_pipe_does_not(monkeypatch):
    monkeypatch.setattr(generation, "_QUIET_SECONDS", 0)
    for is_terminal in (True, False):
        monkeypatch.setattr(sys, "stderr", stderr := io.StringIO())
        stderr.isatty = lambda answer=is_terminal: answer
        text_model(tiny()).continue_all(iter(PROMPTS), GREEDY, answers=2, progress="Answering", count=4)
        assert ("Answering" in stderr.getvalue() and "/8" in stderr.getvalue()) == is_terminal


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("rows", [1, 24, 100])
def test_the_decoders_linear_layer_is_torchs_at_any_number_of_rows(rows):
    generator = torch.Generator().manual_seed(rows)
    x, weight, bias = (
        torch.randn(size, generator=generator) for size in ((1, rows, 256), (1024, 256), (1024,))
    )
    assert torch.allclose(onednn_linear(x, weight, bias), x @ weight.T + bias, atol=1e-3)
