"""The generation engine with transformers' models, against transformers' own `generate`."""

import copy
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from gptlab.benchmarks import stand_in
from gptlab.engine import batching, decoder
from gptlab.engine.generation import Prompt, Sampling
from gptlab.hf import decoding
from gptlab.hf.families import hybrid_sizes
from gptlab.hf.model import HFModel
from tests.engine.support import GREEDY, PROMPTS, text_model, tokens_of, watch_caches, watch_passes
from tests.hf.support import SHAPE, accelerated, adapted, make_model
from tests.hf.test_families import FAMILIES, tiny_network

PADDED = {"Falcon-H1", "Mamba", "GPT-Neo"}  # as docs/using.md lists them
JOINED = {"Llama", "Qwen 2.5", "Qwen 3", "Mistral", "Mistral 3", "SmolLM3", "Granite"}


@pytest.fixture
def warnings(monkeypatch, caplog):
    monkeypatch.setattr(decoding.log, "handlers", [caplog.handler])
    monkeypatch.setattr(decoding.log, "propagate", False)
    return caplog


def stock_answers(network, prompts, tokens=GREEDY.max_tokens):
    settings = {"do_sample": False, "max_new_tokens": tokens, "eos_token_id": None, "pad_token_id": 0}
    inputs = (torch.tensor([ids], device=network.device) for ids in prompts)
    return [network.generate(ids, **settings)[0, ids.size(1) :].tolist() for ids in inputs]


@pytest.mark.parametrize("name", [*FAMILIES, "GPT-2"])
def test_greedy_answers_are_transformers_in_every_family(name, warnings):
    kind, text_kind, changes = FAMILIES.get(name, ("gpt2", None, {}))
    network = make_model(text_kind or kind, **changes).eval()
    expected, model = stock_answers(network, PROMPTS), text_model(HFModel(network))
    assert tokens_of(model.stream(PROMPTS, GREEDY, rows=3)) == expected
    assert warnings.text.count("padded batches") == (name in PADDED)
    assert model.model.decoding().findings.joined == (name in JOINED)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gpt2", {"n_positions": 24}),
        ("gemma2", {"attn_logit_softcapping": 0.5, "sliding_window": 4}),
        ("gpt_neo", {"attention_types": [[["global", "local"], 1]], "max_position_embeddings": 24}),
        ("lfm2", {"layer_types": ["conv", "full_attention"], "max_position_embeddings": 24}),
        ("qwen3_5_text", FAMILIES["Qwen 3.5"][2] | {"max_position_embeddings": 24}),
    ],
    ids=["gpt2", "gemma2", "gpt_neo", "lfm2", "qwen3_5"],
)
def test_sampled_answers_are_the_same_alone_and_together_past_the_context_too(family, changes):
    model, sampling = text_model(HFModel(make_model(family, **changes))), Sampling(max_tokens=22, seed=0)
    prompts = [PROMPTS[0], Prompt(PROMPTS[1], 3), PROMPTS[2]]
    assert tokens_of(model.stream(prompts, sampling)) == tokens_of(model.stream(prompts, sampling, rows=1))


@pytest.mark.parametrize("recorded", [False, True], ids=["plain", "recorded"])
@pytest.mark.parametrize("name", ["Qwen 3.5", "LFM2"])
def test_a_hybrids_rows_are_refilled_while_others_go_on(name, recorded, monkeypatch):
    monkeypatch.setattr(decoder, "_PREFILL_TOKENS_ON_CPU", 7)
    network = tiny_network(name).eval()
    texts, lengths = [*PROMPTS, [3], PROMPTS[2]], [18, 2, 20, 9, 3, 4]
    expected = [stock_answers(network, [ids], tokens)[0] for ids, tokens in zip(texts, lengths, strict=True)]
    with (
        stand_in.standing_in() if recorded else nullcontext(),
        text_model(HFModel(network)).keeping_engine() as kept,
    ):
        assert tokens_of(kept.stream(map(Prompt, texts, lengths), GREEDY, rows=3)) == expected
        assert not recorded or (kept.engine.recorded.graphs and not kept.engine.recorded.why_off)


def test_a_hybrid_computes_a_common_beginning_once_and_hands_its_state_on(monkeypatch):
    network, system, document = tiny_network("Qwen 3.5").eval(), list(range(40)), list(range(100, 135))
    texts = [
        [*system, 7, 8, 9],
        [*system, *document, 1, 2],
        *[[*system, *document, 3, 4, 5]] * 2,
        [*system, 6],
    ]
    model, expected = text_model(HFModel(network)), stock_answers(network, texts, 3)
    model.model.decoding()
    passes = watch_passes(monkeypatch)
    assert tokens_of(model.stream(texts, replace(GREEDY, max_tokens=3))) == expected
    assert passes == [40, 2 + 35, 1 + 2, 5, 5, 5]  # a prompt's last token is read by the first step


def test_a_hybrids_states_are_counted_by_the_plan_and_limit_the_rows(monkeypatch):
    model = text_model(HFModel(network := tiny_network("Qwen 3.5")))
    found, shape = model.model.decoding(), replace(SHAPE, hybrid=hybrid_sizes(network.config))
    assert found.bytes_per_row + 10 * found.bytes_per_token == shape.kv_cache_bytes(10, 4)
    monkeypatch.setattr(batching.Engine, "budget_bytes", lambda _: 5 * found.bytes_per_row)
    sizes = watch_caches(monkeypatch)
    model.continue_all(PROMPTS, GREEDY)
    assert [rows for rows, _ in sizes] == [2]


def test_a_text_that_changes_the_rotary_positions_is_decoded_alone(warnings):
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 10, "rope_theta": 1e4}
    rope |= {"short_factor": [1.0] * 8, "long_factor": [9.0] * 8}
    network = make_model("phi3", pad_token_id=None, rope_parameters=rope, original_max_position_embeddings=10)
    model, expected = text_model(HFModel(network)), stock_answers(network.eval(), PROMPTS[:3], 4)
    assert tokens_of(model.stream(PROMPTS[:2], replace(GREEDY, max_tokens=4))) == expected[:2]
    assert not warnings.text
    assert tokens_of(model.stream(PROMPTS[:3], replace(GREEDY, max_tokens=4))) == expected
    assert "10 tokens" in warnings.text


def test_the_trial_runs_once_and_finds_the_bytes_that_the_plan_counts(monkeypatch):
    model = text_model(HFModel(make_model("llama")))
    assert model.model.decoding().bytes_per_token == SHAPE.kv_cache_bytes(1, 4)
    passes = watch_passes(monkeypatch)
    model.continue_all([[1]], GREEDY)
    assert passes == [1] * 8


@pytest.mark.parametrize("trains", [True, False], ids=["in training", "loaded"])
@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
def test_an_adapter_is_used_as_it_is_now_and_not_as_the_base(family, trains):
    network = adapted(family).eval()
    stock, base_answers = copy.deepcopy(network), stock_answers(make_model(family).eval(), PROMPTS[:2])
    model = accelerated(network) if trains else HFModel(network)
    with text_model(model).keeping_engine() as kept:
        addresses = [weight.data_ptr() for weight in network.parameters()]
        for _ in range(2):
            assert tokens_of(kept.stream(PROMPTS[:2], GREEDY)) == stock_answers(stock, PROMPTS[:2])
            for weight in (*network.parameters(), *stock.parameters()):
                if weight.requires_grad:
                    weight.data.mul_(1.5)
        with model.as_base():
            assert tokens_of(kept.stream(PROMPTS[:2], GREEDY)) == base_answers
    assert model.decoding().findings.joined == (family == "qwen3")
    assert [weight.data_ptr() for weight in network.parameters()] == addresses


@pytest.mark.parametrize("name", ["Qwen 3", "Gemma 3", "Qwen 3.5", "LFM2"])
def test_recorded_steps_follow_an_adapters_update(name, device, monkeypatch):
    network = tiny_network(name, adapted, device=device).eval()
    stock = copy.deepcopy(network)
    with (
        stand_in.standing_in() if device == "cpu" else nullcontext(),
        text_model(HFModel(network)).keeping_engine() as kept,
    ):
        assert tokens_of(kept.stream(PROMPTS[1:3], GREEDY)) == stock_answers(stock, PROMPTS[1:3])
        for weight in (*network.parameters(), *stock.parameters()):
            if weight.requires_grad:
                weight.data.mul_(-1.5)
        passes = watch_passes(monkeypatch)
        assert tokens_of(kept.stream(PROMPTS[1:3], GREEDY)) == stock_answers(stock, PROMPTS[1:3])
    assert passes == [5 + 11]  # the prefill, and no step that runs Python
