"""Speeds beside known figures, the catalog, refusals, and what finished runs teach."""

import re

import pytest
import transformers

from gptlab import api
from gptlab.config.compose import FINETUNE, compose
from gptlab.diagnosis import catalog
from gptlab.diagnosis.yardsticks import YARDSTICKS
from gptlab.hardware.cards import card_files
from gptlab.hf.base import Base
from gptlab.hf.base_shape import base_shape
from gptlab.planning.experience import corrected, remember
from gptlab.units import GIB, format_bytes
from tests.hf.support import LLAMA_8B, write_jsonl
from tests.support import H100, RTX4060, TINY, make_plan, read_json

QWEN_32B = {"vocab_size": 151936, "hidden_size": 5120, "intermediate_size": 25600, "num_hidden_layers": 64}
QWEN_32B |= {
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
}


@pytest.fixture
def small_catalog(monkeypatch):
    kept = {name: catalog.POPULAR[name] for name in ("Qwen2.5-0.5B", "Llama-3.1-8B", "Qwen3-32B")}
    monkeypatch.setattr(catalog, "POPULAR", kept)
    monkeypatch.setattr(catalog, "CONFIGS", {})


def fastest_unfitted():
    """For each model and card, the highest published throughput that had no part in fitting the formula."""
    unfitted = sorted(
        (known for known in YARDSTICKS if not known.tolerance), key=lambda known: known.tokens_per_second
    )
    return list({(known.model, known.gpu): known for known in unfitted}.values())


@pytest.mark.parametrize("known", fastest_unfitted(), ids=lambda known: f"{known.model} on {known.gpu}")
def test_an_estimate_is_within_a_factor_of_1_6_of_figures_that_it_was_not_fitted_to(known):
    assert 1 / 1.6 < known.estimate() / known.tokens_per_second < 1.6


def test_the_tolerances_that_the_manual_states_for_the_fit_still_hold():
    """This guards the fit against changes. It is no evidence that the formula is right."""
    for known in YARDSTICKS:
        if known.tolerance:
            assert known.estimate() == pytest.approx(known.tokens_per_second, rel=known.tolerance), known


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("Llama-3.1-8B", transformers.LlamaConfig(**LLAMA_8B)),
        ("Qwen3-32B", transformers.Qwen3Config(**QWEN_32B)),
    ],
    ids=["llama", "qwen"],
)
def test_a_popular_shape_has_the_sizes_of_the_real_model(name, config, method):
    keys = compose(FINETUNE, ["base=a", f"finetune.method={method}"]).config
    work = catalog.CatalogData.assumed(keys)
    ours, real = (
        catalog.shape_of(name, method, 16, work),
        base_shape(Base(name, name, config), keys, work.context, work.workload),
    )
    assert (ours.parameters, ours.trained_bytes, ours.flops_per_token) == (
        real.parameters,
        real.trained_bytes,
        real.flops_per_token,
    )


def test_a_popular_config_has_the_size_in_its_name_and_takes_the_users_examples():
    work = catalog.CatalogData.assumed(compose(FINETUNE, ["base=a", "train.seq_len=512"]).config)
    shapes = {(shape.name, shape.method): shape for shape, _ in catalog.popular_candidates(16, work)}
    with_embeddings = {"Gemma-4-E2B": 4.6e9, "Gemma-4-E4B": 7.5e9, "Granite-3.3-2B": 2.5e9}
    for name in catalog.CONFIGS:
        size, unit = re.search(r"([\d.]+)([BM])", name.upper()).groups()
        named = with_embeddings.get(name, float(size) * (1e9 if unit == "B" else 1e6))
        assert shapes[name, "lora"].parameters == pytest.approx(named, rel=0.07), name
        assert shapes[name, "lora"].context == 512
    assert ("gpt-oss-20b", "qlora") not in shapes  # it is stored in another form of 4 bits


def test_without_transformers_the_catalog_has_the_models_like_llama(monkeypatch, caplog):
    monkeypatch.setattr(catalog, "find_spec", lambda _: None)
    work = catalog.CatalogData.assumed(compose(FINETUNE, ["base=a"]).config)
    assert {shape.name for shape, _ in catalog.popular_candidates(16, work)} == catalog.POPULAR.keys()
    assert "pip install" in caplog.text


def test_the_catalog_times_an_epoch_of_the_users_rows_without_a_tokenizer(small_catalog, tmp_path):
    def cells(count, card):
        rows = ({"question": f"{n} " + "word " * 80, "answer": "text " * 80} for n in range(count))
        found = api.diagnose(
            "catalog=true", f"gpu={card}", f"data.path={write_jsonl(tmp_path / 'a.jsonl', rows)}"
        )
        assert found["catalog_for"]["mean_tokens"] == pytest.approx(200, rel=0.1)
        return {(cell["model"], cell["method"]): cell for cell in found["catalog"]}

    few, many, faster = cells(50, "rtx3060"), cells(200, "rtx3060"), cells(50, "rtx4090")
    assert [few["Llama-3.1-8B", method]["fits"] for method in ("lora", "qlora", "full")] == [
        False,
        True,
        False,
    ]
    key = "Llama-3.1-8B", "qlora"
    assert many[key]["epoch_seconds"] == pytest.approx(4 * few[key]["epoch_seconds"], rel=0.05)
    assert (
        faster[key]["epoch_seconds"] < few[key]["epoch_seconds"] / 3 and faster["Qwen3-32B", "qlora"]["fits"]
    )


def test_a_bases_longest_context_is_the_longest_that_a_plan_accepts(small_catalog, tmp_path):
    transformers.LlamaConfig(**LLAMA_8B | {"max_position_embeddings": 2**15}).save_pretrained(tmp_path)
    words = [f"base={tmp_path}", "gpu=rtx4060", "finetune.method=qlora"]
    by_method = {
        cell["method"]: cell
        for cell in api.diagnose(*words, "table=true")["table"]
        if cell["model"] == str(tmp_path)
    }
    longest = by_method["qlora"]["longest_context"]
    assert not by_method["lora"]["fits"] and 8192 < longest < 2**15
    assert [api.diagnose(*words, f"train.seq_len={longest + more}")["fits"] for more in (0, 64)] == [
        True,
        False,
    ]


@pytest.mark.parametrize("method", ["qlora", "lora"])
def test_a_refusal_has_one_figure_and_the_largest_setting_that_fits(tmp_path, capsys, method):
    transformers.Qwen3Config(**QWEN_32B).save_pretrained(tmp_path)
    words = [f"base={tmp_path}", "gpu=rtx4090", f"finetune.method={method}", "train.seq_len=16384"]
    refused, printed = api.diagnose(*words), "".join(capsys.readouterr())
    figures = re.search(r"needs about (.* GiB), and (.* GiB) is available", printed).groups()
    assert " of ".join(figures) in printed and figures[0] == format_bytes(refused["memory_bytes"])
    *others, length = re.findall(r"\S+=\w+", refused["reasons"][0].rpartition("Try")[2])
    longer = f"train.seq_len={int(length.partition('=')[2]) + 128}"
    assert [api.diagnose(*words, *others, word)["fits"] for word in (length, longer)] == [True, False]


def test_a_larger_card_is_planned_with_less_checkpointing_and_offload(tmp_path):
    """tests/planning/test_traced.py holds the plan for 8 GB against real allocations."""
    transformers.LlamaConfig(**LLAMA_8B).save_pretrained(tmp_path)
    words = [f"base={tmp_path}", "finetune.method=qlora", "train.seq_len=2048", "measure=false"]
    plans = {tier: api.diagnose(*words, f"gpu={tier}") for tier in ("8gb", "16gb", "h100")}
    small, middle, large = plans.values()
    assert small["recompute"] is True and small["offload_activations"]
    assert 0 < middle["recompute"] < 1 and not middle["offload_activations"] and large["recompute"] is False
    fewer = f"gpu.recompute={middle['recompute'] - 1 / 32}"
    no_savings = ["gpu.offload=false", "gpu.offload_activations=false", "gpu.mlp_tile=0"]
    short = api.diagnose(*words, "gpu=16gb", *no_savings, fewer)
    assert middle["fits"] and not short["fits"] and "Try gpu.recompute=true" in short["reasons"][0]


def test_short_examples_are_counted_by_their_tokens_so_a_faster_card_is_faster(tmp_path):
    transformers.LlamaConfig(**LLAMA_8B | {"num_hidden_layers": 16, "hidden_size": 2048}).save_pretrained(
        tmp_path
    )
    words = [f"base={tmp_path}", "train.seq_len=320", "train.batch_size=32"]
    desktop, server = (
        api.diagnose(*words, f"gpu={card}")["tokens_per_second"] for card in ("rtx4090", "h100")
    )
    assert 9000 < desktop < server / 1.5


@pytest.mark.quick_cases(10)
@pytest.mark.parametrize("card", sorted(set(card_files()) - {"auto", "cpu"}))
def test_any_card_is_planned_from_another_machine(card, text_file):
    found = api.diagnose(f"gpu={card}", "model=gpt_mini", f"data.path={text_file}", "measure=false")
    assert found["fits"] and found["estimate"] and found["tokens_per_second"] > 2000


def test_a_mac_has_its_usual_memory_unless_it_is_given_and_keeps_attentions_scores(text_file):
    words = [
        "model=gpt_mini",
        f"data.path={text_file}",
        "gpu.batch_size=1",
        "gpu.recompute=false",
        "measure=false",
    ]
    usual, larger = (api.diagnose(*words, "gpu=m2", *more) for more in ([], ["gpu.memory_gb=24"]))
    assert [round(found["capacity_bytes"] / GIB) for found in (usual, larger)] == [5, 16]
    short, long = (
        api.diagnose(*words, "gpu=m2", f"train.seq_len={n}")["memory"]["activations"] for n in (512, 2048)
    )
    assert long > 6 * short


def test_a_finished_run_corrects_the_next_estimate(run_train, text_file, tmp_path, monkeypatch):
    monkeypatch.setenv("GPTLAB_CACHE", str(tmp_path / "cache"))
    first = run_train()
    again = api.diagnose(*TINY, f"data.path={text_file}", "measure=false")
    assert again["tokens_per_second"] == pytest.approx(first["tokens_per_second"], rel=0.15)
    assert "corrected by 1 earlier run" in again["speed_basis"] and again["estimate"]
    assert [read_json(f"{summary['run']}/plan.json")["earlier_runs"] for summary in (first, run_train())] == [
        0,
        1,
    ]


def test_a_correction_stays_with_its_device_and_fades_with_the_models_size(tmp_path, monkeypatch):
    monkeypatch.setenv("GPTLAB_CACHE", str(tmp_path))
    (tmp_path / "speeds.json").write_text("damaged")
    ran = make_plan("model=gpt_small", on=RTX4060)
    remember(ran, ran.tokens_per_second / 2)
    plans = [make_plan(f"model={name}", on=RTX4060) for name in ("gpt_medium", "gpt_nano")]
    near, far, elsewhere = (
        corrected(made).tokens_per_second / made.tokens_per_second
        for made in (*plans, make_plan("model=gpt_small", on=H100))
    )
    assert near == pytest.approx(0.5, rel=0.05) and far > 0.7 and elsewhere == 1
