"""Shared prefixes change no loss and no gradient, on any attention path, and are off where they would."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gptlab import api
from gptlab.config.schema import LoraConfig
from gptlab.data.examples.batch import ExampleBatch
from gptlab.data.examples.packing import packed, split_across_ranks, tree_tokens
from gptlab.data.examples.store import Tokens
from gptlab.engine import attention, block_attention, chunks
from tests.hf.support import (
    CHATML,
    QUICK,
    TURN_END,
    accelerated,
    adapted,
    add_adapters,
    loss_and_gradient,
    make_model,
    make_tokenizer,
    save_base,
    stock_loss_and_gradient,
    write_jsonl,
)
from tests.hf.test_families import FAMILIES, manual_row, route_cells, tiny_network
from tests.support import read_json, read_rows, relative_error, sample_text

pytestmark = pytest.mark.usefixtures("short_verdict")


@st.composite
def trees(draw):
    """Each example goes on from any point of an earlier one: some are copies, and some end inside another."""
    rng, examples = np.random.default_rng(draw(st.integers(0, 999))), [Tokens(np.arange(0), np.arange(0))]
    for _ in range(draw(st.integers(2, 8))):
        stem = draw(st.sampled_from(examples)).ids[: draw(st.integers(0, 22))]
        ids = np.concatenate([stem, rng.integers(340, size=draw(st.integers(max(0, 2 - len(stem)), 10)))])
        examples.append(Tokens(ids, rng.random(len(ids)) < 0.5))
    examples[1].labelled[-1] = True
    return ExampleBatch(examples[1:])


def example(*ids):
    return Tokens(np.array(ids), np.ones(len(ids), dtype=bool))


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("kernel", ["by_block", "by_branch", "variable_length"])
@pytest.mark.parametrize(("family", "changes"), [("qwen3", {}), ("mistral", {"sliding_window": 6})])
def test_random_trees_give_the_loss_and_gradient_of_each_example_alone(
    as_a_gpu, monkeypatch, kernel, family, changes
):
    monkeypatch.setattr(block_attention, "_SMALLEST_HALVED", 5)  # so that these few tokens take many tiles
    monkeypatch.setattr("gptlab.engine.loss._SLICE_ROWS", 100)
    if kernel != "by_block":
        as_a_gpu(flash=kernel == "variable_length")
    stock, where = adapted(family, **changes), "cpu" if kernel == "by_block" else "cuda"
    models = [accelerated(adapted(family, **changes), share=share, device=where) for share in (True, False)]
    assert models[0].route.shares and models[0].route.kernel is getattr(attention, kernel)

    @settings(max_examples=15)
    @given(trees(), st.sampled_from([1, 2, 8]))
    def check(batch, micro_batch_size):
        expected = stock_loss_and_gradient(stock, batch)
        for model in models:
            loss, gradient = loss_and_gradient(model, batch, micro_batch_size)
            assert loss == pytest.approx(expected[0], rel=1e-5)
            assert relative_error(gradient, expected[1]) < 1e-5

    check()


@pytest.fixture
def small_pieces(monkeypatch):
    """So that a few tokens take many blocks, tiles and chunks."""
    monkeypatch.setattr(block_attention, "_SMALLEST_HALVED", 9)
    monkeypatch.setattr(attention, "_TILE_QUERIES_ON_CPU", 7)
    monkeypatch.setattr(chunks, "CHUNK_TOKENS", 6)


def check_on_random_trees(stock, models, count):
    @settings(max_examples=count)
    @given(trees(), st.sampled_from([8, 2, 1]))
    def check(batch, micro_batch_size):
        expected = stock_loss_and_gradient(stock, batch)
        for model in models:
            loss, gradient = loss_and_gradient(model, batch, micro_batch_size)
            assert loss == pytest.approx(expected[0], rel=1e-5)
            assert relative_error(gradient, expected[1]) < 1e-4

    check()


UNLIKE_LLAMA = ["Qwen 3.5", "LFM2", "Gemma 2", "gpt-oss", "Qwen 3.5 MoE", "LFM2 MoE"]


@pytest.mark.quick_cases(4)
@pytest.mark.usefixtures("small_pieces")
@pytest.mark.parametrize("name", dict.fromkeys([*UNLIKE_LLAMA, *FAMILIES]))
def test_a_family_is_packed_and_shared_as_the_manual_says_with_the_same_loss_and_gradient(name):
    ways = ({"share": True}, {"share": False}, {"packing": False})
    models = [accelerated(tiny_network(name, adapted), **way) for way in ways]
    assert manual_row(name)[1:3] == route_cells(models[0].route)
    check_on_random_trees(tiny_network(name, adapted), models, 8)


@pytest.mark.quick_cases(1)
@pytest.mark.usefixtures("small_pieces")
@pytest.mark.parametrize(
    ("name", "kernel", "changes"),
    [
        ("Qwen 3.5", "variable_length", {}),
        ("Qwen 3.5", "by_block", {"linear_num_value_heads": 4, "linear_value_head_dim": 8}),
        ("LFM2", "variable_length", {"conv_bias": True}),
        ("Gemma 2", "by_branch", {}),
        *(("gpt-oss", kernel, {}) for kernel in ("variable_length", "by_branch", "by_block")),
    ],
)
def test_all_weights_get_the_same_gradient_on_each_route_and_in_filled_packs(as_a_gpu, name, kernel, changes):
    """Among them are the sinks, the convolutions and the decays."""
    where = "cpu" if kernel == "by_block" else "cuda"
    as_a_gpu(flash=kernel == "variable_length" or name == "Gemma 2")
    models = [
        accelerated(tiny_network(name, **changes), share=share, device=where) for share in (True, False)
    ]
    assert models[0].route.shares and models[0].route.kernel is getattr(attention, kernel)
    for model in models:
        assert (model.prepare_for_graphs(8) is None) == (kernel == "variable_length")
    check_on_random_trees(tiny_network(name, **changes), models, 6)


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("name", ["Qwen 3", *UNLIKE_LLAMA[:4]])
def test_random_trees_give_the_same_on_a_real_gpu(name, precision):
    stock = tiny_network(name, adapted, device="cuda")
    model = accelerated(tiny_network(name, adapted, device="cuda"), share=True, precision=precision)
    assert model.route.shares

    @given(trees())
    def check(batch):
        expected, dtype = stock_loss_and_gradient(stock, batch), {"bf16": torch.bfloat16}.get(precision)
        with torch.autocast("cuda", dtype, precision != "fp32"):
            loss, gradient = loss_and_gradient(model, batch, 8)
        assert loss == pytest.approx(expected[0], rel=0.03) and relative_error(gradient, expected[1]) < 0.1

    check()


@given(trees(), st.sampled_from([32, 50, 400]), st.integers(1, 3))
def test_every_label_is_in_one_micro_batch_of_one_rank_within_the_budget(batch, budget, ranks):
    shards = split_across_ranks(batch.examples, ranks, share=True)
    packs = [pack for shard in shards for pack in packed(shard, budget, share=True)]
    assert sum(len(pack.targets) for pack in packs) == batch.loss_terms
    assert all(pack.ids.numel() <= budget for pack in packs)
    # An example's inputs end before its last target.
    inputs = [ids[: max(np.flatnonzero(labelled), default=0) or None] for ids, labelled in batch.examples]
    assert sum(pack.ids.numel() + pack.saved_tokens for pack in packs) == sum(map(len, inputs))
    if (budget, ranks) == (400, 1):
        prefixes = {tuple(ids[: n + 1]) for ids in inputs for n in range(len(ids))}
        assert packs[0].ids.numel() == len(prefixes) == tree_tokens([example(*ids) for ids in inputs])


def test_examples_that_share_most_go_into_one_micro_batch():
    mixed = [example(7, *[document] * 10, question, 9) for question in range(4) for document in (1, 2)]
    packs = list(packed(mixed, 16, share=True))
    assert sorted(pack.ids[0].tolist() for pack in packs) == [
        [7, *[token] * 10, 0, 1, 2, 3] for token in (1, 2)
    ]


@pytest.mark.parametrize(
    ("family", "changes", "dropout"),
    [
        ("llama", {}, 0.1),
        ("llama", {"attention_dropout": 0.001}, 0),
        ("mamba", {}, None),
        ("falcon_h1", FAMILIES["Falcon-H1"][2], None),
    ],
)
def test_sharing_is_off_with_a_notice_where_it_would_not_be_exact(caplog, family, changes, dropout):
    network = make_model(family, **changes)
    if dropout is not None:
        add_adapters(network, LoraConfig(rank=4, dropout=dropout))
    model = accelerated(network, share=True)
    assert (
        not model.route.shares
        and model.spec.workload.saved_share == 0
        and "Shared prefixes are off" in caplog.text
    )


@pytest.fixture(scope="module")
def prompted(tmp_path_factory):
    folder, system = tmp_path_factory.mktemp("prompted"), sample_text(8, seed=99)
    base = save_base(folder / "base", tokenizer=make_tokenizer(CHATML), end=TURN_END)
    turns = ({"system": system, "user": f"{n}?", "assistant": sample_text(1, seed=n)} for n in range(40))
    rows = ({"messages": [{"role": role, "content": text} for role, text in turn.items()]} for turn in turns)
    return [*QUICK, f"base={base}", f"data.path={write_jsonl(folder / 'chats.jsonl', rows)}", "optim.lr=0.01"]


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("method", ["lora", "qlora", "full"])
def test_a_run_learns_the_same_from_fewer_tokens_and_says_how_many(prompted, tmp_path, capsys, method):
    words = [*prompted, f"finetune.method={method}"]
    plain = api.finetune(*words, "data.share_prefix=false", out=tmp_path / "plain")
    assert "shared prefixes" not in capsys.readouterr().out and plain["computed_tokens"] == plain["tokens"]
    shared = api.finetune(*words, out=tmp_path / "shared")
    saved, said = 1 - shared["computed_tokens"] / shared["tokens"], capsys.readouterr().out
    planned = read_json(tmp_path / "shared/plan.json")["model"]["saved_share"]
    assert saved > 0.5 and planned == pytest.approx(saved, abs=0.03) and shared["tokens"] == plain["tokens"]
    assert f"prefixes save about {planned:.0%}" in said and f"prefixes saved {saved:.0%}" in said
    for key in ("val_loss_before", "val_loss"):
        assert shared[key] == pytest.approx(plain[key], rel=1e-4)
    ours, theirs = ([row["train_loss"] for row in read_rows(summary["run"])] for summary in (shared, plain))
    assert ours == pytest.approx(theirs, rel=1e-4)


def test_the_plan_promises_no_saving_that_the_probe_has_ruled_out(prompted, tmp_path):
    changes = FAMILIES["GPT-Neo"][2] | {"max_position_embeddings": 512}  # it has attention of its own
    base = save_base(tmp_path / "neo", "gpt_neo", make_tokenizer(CHATML), TURN_END, **changes)
    summary = api.finetune(*prompted, f"base={base}", out=tmp_path / "run")
    assert read_json(tmp_path / "run/plan.json")["model"]["saved_share"] == 0
    assert summary["computed_tokens"] == summary["tokens"]
