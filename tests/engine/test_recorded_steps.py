"""Decoding by CUDA graphs and flash attention: on a GPU the real ones, and on a CPU the stand-in."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from gptlab.benchmarks import host, stand_in
from gptlab.engine import attention, kv_cache, recorded_steps
from gptlab.engine.generation import Prompt, Sampling
from gptlab.model.decoding import GPTDecoding
from tests.engine.support import GREEDY, PROMPTS, text_model, tokens_of, watch_passes
from tests.support import randomised, small_shape

LONG = replace(GREEDY, max_tokens=16)


@pytest.fixture
def as_on_a_gpu(device, monkeypatch, caplog):
    for module in (recorded_steps, kv_cache):
        monkeypatch.setattr(module.log, "handlers", [caplog.handler])
    with stand_in.standing_in() if device == "cpu" else nullcontext():
        yield
        monkeypatch.undo()  # or it would later put back what the stand-in had patched in


@pytest.fixture
def model(device):
    return randomised(small_shape(context=24, n_layer=1, n_kv_head=2)).to(device)


@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize("flash", [True, False], ids=["flash", "mask"])
@pytest.mark.parametrize(
    "sampling",
    [LONG, replace(LONG, temperature=1.5, top_p=0.9, repetition_penalty=1.3, seed=0)],
    ids=["greedy", "sampled"],
)
def test_recorded_steps_give_the_plain_answers(model, sampling, flash, monkeypatch, caplog):
    prompts = [*PROMPTS, Prompt([9, 8, 7, 1], 3), Prompt([9, 8, 7, 2], 10)]  # the third passes the context
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "has_flash_attention", lambda *_: False)
        plain = text_model(model, [11, 12], cuda_graphs=False).continue_all(prompts, sampling, rows=1)
    if not flash:
        monkeypatch.setattr(attention, "has_flash_attention", lambda *_: False)
    with text_model(model, [11, 12]).keeping_engine() as kept:
        recorded = kept.continue_all(prompts, sampling, rows=3)
        assert kept.engine.recorded.graphs and not caplog.text
    assert tokens_of(recorded) == tokens_of(plain)
    assert [a.logprob for a in recorded] == pytest.approx([a.logprob for a in plain], abs=1e-3)


@pytest.mark.usefixtures("as_on_a_gpu")
def test_a_kept_engine_sees_new_weights_with_its_old_graphs(model, monkeypatch):
    with text_model(model).keeping_engine() as kept:
        before = kept.continue_all(PROMPTS[:2], GREEDY)
        model.load_state_dict(randomised(model.spec, seed=1).state_dict())
        passes = watch_passes(monkeypatch)
        after = kept.continue_all(PROMPTS[:2], GREEDY)
        assert passes == [5]  # the prefill, and no step that runs Python
    plain = text_model(model, cuda_graphs=False).stream(PROMPTS[:2], GREEDY)
    assert tokens_of(before) != tokens_of(after) == tokens_of(plain)


@pytest.mark.usefixtures("as_on_a_gpu")
def test_a_few_tokens_are_not_worth_recording(model, monkeypatch):
    monkeypatch.setattr(recorded_steps.Replayed, "record", None)
    assert len(text_model(model).continue_all([[1]], replace(GREEDY, max_tokens=3))[0].token_ids) == 3


@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize("fault", ["recording failed", "other logits"])
def test_a_step_that_cannot_be_recorded_or_replays_wrongly_goes_on_plainly(model, fault, caplog, monkeypatch):
    expected, record = text_model(model, cuda_graphs=False).continue_all(PROMPTS, LONG), []

    def spoil(*given, forward=GPTDecoding.forward, **named):
        output = forward(*given, **named)
        if fault == "recording failed":
            return output + 0 * output.sum().item()
        return -output if record else output

    def recording(self, *arguments, plain=recorded_steps.Replayed.record):
        record.append(True)
        try:
            return plain(self, *arguments)
        finally:
            record.clear()

    monkeypatch.setattr(recorded_steps.Replayed, "record", recording)
    monkeypatch.setattr(GPTDecoding, "forward", spoil)
    assert tokens_of(text_model(model).stream(PROMPTS, LONG)) == tokens_of(expected)
    assert "without CUDA graphs" in caplog.text and fault in caplog.text


@pytest.mark.usefixtures("as_on_a_gpu")
def test_flash_attention_that_differs_from_plain_attention_is_not_used(device, monkeypatch, caplog):
    check = kv_cache._flash_agrees.__wrapped__
    if not attention.has_flash_attention(torch.device(device), torch.float16, 64):
        pytest.skip("this card has no flash attention")
    assert check(torch.device(device), torch.float16, 4, 2, 64)
    by_flash = kv_cache.CacheView._by_flash
    monkeypatch.setattr(
        kv_cache.CacheView, "_by_flash", lambda *given: by_flash(*given[:-1], given[-1]._replace(window=None))
    )
    assert not check(torch.device(device), torch.float16, 4, 2, 64) and "differs" in caplog.text


@pytest.mark.usefixtures("as_on_a_gpu")
def test_a_recorded_step_takes_at_most_ten_operations_and_a_read_serves_eight(device):
    model = randomised(small_shape(context=64, n_layer=1)).to(device)
    plain, recorded = (host.measure_decoding(model, graphs=graphs, rows=2) for graphs in (False, True))
    assert recorded["operations"] <= host.TARGETS[host.RECORDED_DECODING] == 10 < plain["operations"] / 5


@pytest.mark.usefixtures("as_on_a_gpu")
def test_streamed_text_ends_at_a_stop_string_between_two_reads(model):
    whole, shown = text_model(model).continue_all([[1]], Sampling(max_tokens=16, seed=0))[0].text, []
    sampling = Sampling(max_tokens=16, seed=0, stop=(whole[3:5],))
    (answer,) = text_model(model).continue_all([[1]], sampling, on_text=shown.append)
    assert "".join(shown) == answer.text == whole[:3] and len(answer.token_ids) == 5
