"""Packing and the fast paths against transformers' own loss on one example at a time."""

import copy

import numpy as np
import pytest
import torch

from gptlab.config.schema import LoraConfig
from gptlab.data.examples.batch import ExampleBatch
from gptlab.data.examples.packing import packed
from gptlab.data.examples.store import Tokens
from gptlab.engine.attention import by_block
from tests.hf.support import (
    accelerated,
    adapted,
    add_adapters,
    gradient_of,
    loss_and_gradient,
    make_model,
    stock_loss_and_gradient,
)
from tests.support import relative_error

RNG = np.random.default_rng(0)
# From one target to many, and one example with none.
BATCH = ExampleBatch(
    [
        Tokens(RNG.integers(340, size=n), np.arange(n) >= first)
        for n, first in ((9, 8), (30, 3), (17, 17), (12, 5), (24, 20))
    ]
)


def check(network, micro_batch_size=4, **settings):
    expected_loss, expected_gradient = stock_loss_and_gradient(network, BATCH)
    loss, gradient = loss_and_gradient(model := accelerated(network, **settings), BATCH, micro_batch_size)
    assert loss == pytest.approx(expected_loss, rel=1e-4)
    assert relative_error(gradient, expected_gradient) < (1e-4 if network.device.type == "cpu" else 1e-2)
    return model


@pytest.mark.quick_cases(9)
@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"micro_batch_size": 1},
        {"gradient_checkpointing": 0.5},
        {"gradient_checkpointing": True, "offload_activations": True},
        {"packing": False},
        {"onednn": True},
    ],
    ids=str,
)
def test_packing_changes_neither_the_loss_nor_the_gradient(family, settings, device):
    if settings.get("onednn") and (device != "cpu" or not torch.backends.mkldnn.is_available()):
        pytest.skip("oneDNN is for CPUs")
    model = check(adapted(family, device), **settings)
    assert model.route.kernel and model.route.packs == settings.get("packing", True)


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}),
        ("smollm3", {"no_rope_layers": [1, 0], "pad_token_id": 0}),
        ("granite", {"residual_multiplier": 0.3, "attention_multiplier": 0.1}),
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("mistral", {"sliding_window": 8}),
    ],
)
@pytest.mark.parametrize("targets", ["all", "k_proj,v_proj,up_proj", None])
def test_joined_matrices_give_each_familys_own_gradient(family, changes, targets, device):
    network = make_model(family, **changes).to(device)
    if targets:
        add_adapters(network, LoraConfig(rank=4, targets=targets))
    for name, weight in network.named_parameters():
        if "lora_B" in name or name.endswith(("bias", "norm.weight")):
            torch.nn.init.normal_(weight, std=0.3)
    model = check(network, micro_batch_size=1)
    assert model.fast_paths()["joined_matrices"] is None


def test_joined_weights_are_held_once_also_after_a_move():
    model = accelerated(adapted("llama"))
    attention = model.blocks[0].self_attn
    for moved in (model, model.double()):
        layers = (attention.q_proj, attention.k_proj, attention.v_proj)
        assert len({layer.base_layer.weight.untyped_storage().data_ptr() for layer in layers}) == 1
        assert moved._llama_layers[0].products[0].frozen.weight().dtype == attention.q_proj.weight.dtype


def test_a_sliding_window_is_kept_by_packing():
    assert check(adapted("mistral", sliding_window=8)).route.kernel is by_block


def test_a_model_with_attention_of_its_own_is_packed_with_a_mask():
    route = check(adapted("gpt_neo", attention_types=[[["global", "local"], 1]])).route
    assert route.packs and not route.kernel


@pytest.mark.parametrize(
    ("family", "changes"),
    [("granite", {"logits_scaling": 4.0}), ("gemma2", {"final_logit_softcapping": 0.5}), ("phi", {})],
    ids=["scaled", "capped", "biased"],
)
def test_logits_are_taken_in_chunks_wherever_that_is_exact(family, changes, caplog):
    stock = adapted(family, **changes)
    model = check(copy.deepcopy(stock))
    assert model.route.plain_head == (family != "phi") == ("adjusts its logits" not in caplog.text)
    ids = torch.arange(3, 12)
    (pack,) = model.packs([Tokens(ids.numpy(), np.ones(9, dtype=bool))], 1)
    expected = (stock(input_ids=ids[None]).logits[0] / 0.7).log_softmax(-1)[range(8), ids[1:]]
    torch.testing.assert_close(model.token_logprobs(model.at_targets(pack), pack.targets, 0.7), expected)


def test_a_model_that_cannot_be_packed_is_grouped_by_length_with_a_notice(caplog):
    assert not check(adapted("mamba")).route.packs and "grouped by length" in caplog.text


@pytest.mark.slow
def test_compiled_passes_give_the_same_gradient(device):
    check(adapted("llama", device), micro_batch_size=1, compile="default")


def test_changing_one_packed_example_leaves_the_next_unchanged():
    model, (first, second) = accelerated(adapted("llama")), BATCH.examples[1:3]
    other = Tokens(first.ids[::-1].copy(), first.labelled)
    one, two = (
        model(p.ids, p.positions, branches=p.branches)[0]
        for before in (first, other)
        for p in packed([before, second], 64)
    )
    assert one[30:].equal(two[30:]) and not one[:30].allclose(two[:30])


@pytest.mark.parametrize("budget", [30, 50, 200])
def test_passes_hold_every_token_once_within_their_budget(budget):
    packs = list(packed(BATCH.examples, budget))
    assert all(pack.ids.numel() <= budget for pack in packs)
    assert sum(len(pack.targets) for pack in packs) == BATCH.loss_terms
    assert sum(pack.ids.numel() for pack in packs) == BATCH.tokens


def test_each_tokens_log_probability_adds_up_to_the_loss_with_its_gradient():
    model, (pack,) = accelerated(adapted("llama")), packed(BATCH.examples, 200)
    results = []
    for loss in (model.cross_entropy, lambda *given: -model.token_logprobs(*given).sum()):
        model.zero_grad()
        (
            total := loss(
                model(pack.ids, pack.positions, branches=pack.branches, keep=pack.labelled), pack.targets
            )
        ).backward()
        results.append((total.item(), gradient_of(model.network)))
    assert (
        results[1][0] == pytest.approx(results[0][0]) and relative_error(results[1][1], results[0][1]) < 1e-5
    )
