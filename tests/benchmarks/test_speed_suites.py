"""Each suite in a tiny form. What they time is never asserted."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from gptlab import bench
from gptlab.benchmarks import ablation, ablation_loop, baseline, budget, chat, chat_peers, recipe, throughput
from gptlab.benchmarks.contest import against_first
from gptlab.hardware.detect import detect
from tests.support import CPU, H100, read_json

SIZES = {"layers": 1, "width": 32, "heads": 2, "context": 16, "batch_size": 4, "vocab_size": 300}


def tables_of(folder, *words):
    assert bench.main([*words, f"out={folder}"]) == 0
    assert (folder / "bench.png").read_bytes().startswith(b"\x89PNG")
    results = read_json(folder / "bench.json")
    assert results["hardware"]["name"]
    return list(results.get("tables", {"": results.get("contestants")}).values())


def test_a_ratio_above_one_is_faster_for_a_rate_and_for_a_time():
    rows = {
        name: {"tokens_per_second": rate, "train_seconds": 6 / rate, "runs": []}
        for name, rate in (("a", 2), ("b", 6))
    }
    for key in ("tokens_per_second", "train_seconds"):
        assert against_first(rows, key)["b"]["speed_ratio"] == pytest.approx(3)


def test_each_rung_of_the_ablation_changes_one_thing():
    rungs = list(ablation.ladder(SIZES | {"steps": 8}, H100).values())
    changed = [{key for key in b if a.get(key) != b[key]} - {"steps"} for a, b in pairwise(rungs)]
    assert len(rungs) == 17 and all(len(keys) == 1 for keys in changed)


@pytest.mark.parametrize(("peaks", "met"), [((32, 29), True), ((29,), True), ((32, 31), False)])
def test_the_ablations_memory_target_is_judged_on_the_leanest_plan(peaks, met):
    rates = {"gptlab": {"speed_ratio": 2}}
    memory = {str(peak): {"peak_memory_bytes": peak} for peak in (100, *peaks)}
    tables = {ablation.SPEED: rates, ablation.LEARNING: rates, ablation.MEMORY: memory}
    assert ablation.judge(tables, cuda=False)["target_met"] == met


def test_the_ablations_switches_that_only_change_speed_leave_the_loss_unchanged(text_file):
    data = {"path": str(text_file), "tokenizer": "bpe", "vocab_size": 300}
    plain = {"data": data, "steps": 20, "validate": True, "source": "tokens", **SIZES}
    quick = plain | {"source": "preloaded", "sdpa": True, "fused_optimizer": True, "chunked_loss": True}
    first, second, muon = (
        ablation_loop.run(**keys)["val_loss"]
        for keys in (plain, quick, quick | {"modern": True, "muon": True})
    )
    assert second == pytest.approx(first, abs=1e-4) and muon < first < 5.5


@pytest.mark.parametrize(("speed", "state", "missed"), [(1.7, 55, 0), (1.69, 50, 1), (2, 56, 1)])
def test_the_scaling_suite_fails_on_each_target_alone(speed, state, missed):
    rows = {"two, ddp": {"speed_ratio": speed, "state_bytes": 100}, "two, fsdp": {"state_bytes": state}}
    assert throughput.judge_scaling(rows)["verdict"].count("MISSED") == missed


@pytest.mark.slow
def test_the_ablation_suite_measures_speed_and_the_time_to_a_loss(tmp_path, text_file, monkeypatch):
    ladder, kept = ablation.ladder, ("naive loop", "+ fused optimizer", "+ Muon")
    no_compiler = replace(CPU, compiler_problem="none")
    monkeypatch.setattr(
        ablation,
        "ladder",
        lambda start, _: {name: rung for name, rung in ladder(start, no_compiler).items() if name in kept},
    )
    small = {"SMALL": SIZES, "VOCAB_SIZE": 300, "SPEED_STEPS": 20, "LEARNING_STEPS": 30}
    for name, value in (small | {"_LEARNING_ROWS": kept[2:], "_NAIVE_LARGE_BYTES": 2**60}).items():
        monkeypatch.setattr(ablation, name, value)
    monkeypatch.setattr("gptlab.hardware.detect.detect", lambda gpu: detect(replace(gpu, device="cpu")))
    speed, learning = tables_of(tmp_path, "suite=ablation", f"data.path={text_file}")
    assert list(speed) == [*kept, "gptlab"]
    naive_rate, _, muon_rate, our_rate = (row["tokens_per_second"] for row in speed.values())
    assert speed["gptlab"]["speed_ratio"] == pytest.approx(our_rate / naive_rate)
    assert speed["gptlab"]["speed_change"] == pytest.approx(our_rate / muon_rate - 1)
    naive, *_, muon, ours = learning.values()
    assert max(muon["val_loss"], ours["val_loss"]) <= naive["val_loss"]
    # The searches found shorter runs, and did not fall back to the naive loop's number of steps.
    assert muon["tokens"] / ablation.BATCH_GROWTH < naive["tokens"] > ours["tokens"]


@pytest.mark.slow
def test_the_batch_and_peers_suites_fill_their_tables(tmp_path, monkeypatch):
    monkeypatch.setattr("gptlab.hardware.detect.detect", lambda _: CPU)
    monkeypatch.setattr(throughput, "CPU_BATCHES", throughput.BatchCase("gpt_nano", 66, (1, 2), 10))
    assert [list(rows) for rows in tables_of(tmp_path / "a", "suite=batch")] == [
        ["1", "2"],
        ["1 × 2", "2 × 1"],
        ["fp32"],
    ]
    monkeypatch.setattr(baseline, "CPU_CASES", [baseline.PeerCase(1, 32, 2, 16, 4, 8, 66)])
    (rows,) = tables_of(tmp_path / "b", "suite=peers")
    assert {"plain loop, fp32", "transformers' Trainer, fp32", "gptlab, fp32"} <= set(rows)
    assert all(0 < row["share_of_peak"] < 1 for row in rows.values())


@pytest.mark.slow
def test_the_overhead_and_scaling_suites_fill_their_tables(tmp_path, monkeypatch):
    monkeypatch.setattr(throughput, "OVERHEAD_STEPS", 6)
    steps, answers = tables_of(tmp_path / "a", "suite=overhead")
    assert 0 < steps["gpt_nano"]["overhead"] < 1 and len(answers) == 2
    monkeypatch.setattr(throughput, "CPU_SCALING", throughput.ScalingCase("gpt_nano", 2, 5))
    (rows,) = tables_of(tmp_path / "b", "suite=scaling")
    assert rows["two, fsdp"]["state_bytes"] < 0.55 * rows["two, ddp"]["state_bytes"]


def test_a_rise_counts_against_any_shorter_run():
    assert budget.worst_rise({30: 2.0, 90: 2.008, 300: 2.016}) == pytest.approx(0.008)
    assert budget.worst_rise({30: 2.0, 90: 1.9, 300: 1.8}) == pytest.approx(-0.05)


@pytest.mark.slow
def test_the_budget_suite_gives_each_run_its_limit_and_an_empty_cache(tmp_path, text_file, monkeypatch):
    for name, value in {"SMALL": 3000, "BUDGETS": (1, 2), "MOST_RISE": -1}.items():  # which no run can meet
        monkeypatch.setattr(budget, name, value)
    monkeypatch.setattr("gptlab.benchmarks.texts.read_beginning", lambda *_: "too little code")
    (rows,) = tables_of(tmp_path, "suite=budget", f"data.path={text_file}")
    assert list(rows) == ["1 s", "2 s"]
    for limit, row in zip(("1s", "2s"), rows.values(), strict=True):
        (run,) = tmp_path.glob(f"runs-*/*/{limit}/0-0")
        record = read_json(run / "run.json")
        assert record["requested"]["train"]["max_time"] == limit and any((run.parent / "cache").iterdir())
        assert record["data"]["val_bytes"] == len(text_file.read_text("utf-8")[2700:3000].encode())
        assert row["val_bits_per_byte"] == read_json(run / "summary.json")["val_bits_per_byte"]
    results = read_json(tmp_path / "bench.json")
    rise = rows["2 s"]["val_bits_per_byte"] / rows["1 s"]["val_bits_per_byte"] - 1
    assert f"by {rise:+.1%} at worst" in results["verdict"] and not results["target_met"]
    assert "4 MB of prose is left out. Give a data.large_path" in results["verdict"]


@pytest.mark.slow
def test_the_recipe_suite_sweeps_around_each_default(tmp_path, text_file, monkeypatch):
    monkeypatch.setattr(recipe, "CPU_CASE", recipe.Case([(1, 16)], context=16, tokens=2000))
    monkeypatch.setattr("gptlab.benchmarks.texts.read_beginning", lambda: "x = [n for n in range(9)]\n" * 900)
    tables = tables_of(tmp_path, "suite=recipe", f"data.path={text_file}")
    for row in (row for rows in tables for row in rows.values()):
        losses = row["losses"].values()
        assert len(set(losses)) == len(losses) >= 3
        assert row["above_best"] == pytest.approx(row["val_loss"] / min(losses) - 1)
    assert [len(rows) for rows in tables] == [2] * 5


def test_chat_rows_begin_differently_and_have_the_lengths_of_real_ones():
    tokenizer, rows = chat.chat_tokenizer(), chat.chat_rows()
    texts = ([row["messages"][turn]["content"] for row in rows] for turn in (0, 1))
    prompts, answers = (tokenizer(turns)["input_ids"] for turns in texts)
    assert len({ids[0] for ids in prompts}) == len(rows) == 2222
    for turns, median, mean in ((prompts, 30, 49), (answers, 32, 62)):
        lengths = [len(ids) for ids in turns]
        assert [np.median(lengths), np.mean(lengths)] == pytest.approx([median, mean], rel=0.1)
    assert chat.chat_rows(tokenizer, 20) == chat.chat_rows(count=20) != chat.chat_rows(count=20, seed=1)


@pytest.mark.parametrize(
    ("shape", "device_name", "rate", "met"),
    [
        (chat.SMALL, "NVIDIA H100", 100_000, [True, True]),
        (chat.SMALL, "NVIDIA H100", 90_000, [True, False]),
        (chat.SMALL, "RTX 4090", 89_000, [False]),
        (chat.LARGE, "NVIDIA H100", 30_000, [True]),
        (chat.LARGE, "NVIDIA H100", 29_000, [False]),
        (chat.HYBRID, "NVIDIA H100", 39_000, [True, False]),
    ],
)
def test_the_chat_suite_is_judged_against_the_faster_peer(shape, device_name, rate, met):
    rates = {"gptlab": rate, "TRL": 20_000, "Unsloth": 30_000}
    rows = {name: {"tokens_per_second": value} for name, value in rates.items()}
    assert list(chat.judge(rows, shape, device_name).values()) == met


def test_a_peers_steady_rate_leaves_out_the_first_steps_and_those_that_compile():
    assert chat_peers.steady_rate([10] * 8, [9, 2, 2, 1, 1, 30, 1, 1]) == 10
    assert chat_peers.steady_rate([10, 10], [9, 2]) == 5


@pytest.mark.slow
@pytest.mark.parametrize("base", [chat.SMALL, chat.HYBRID])
def test_the_chat_suite_gives_trl_the_same_tokens_and_outlasts_a_peer_that_fails(tmp_path, monkeypatch, base):
    tiny = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 12000}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    if base == chat.HYBRID:
        tiny |= {"num_hidden_layers": 4, "linear_num_key_heads": 1, "linear_num_value_heads": 1}
        tiny |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
    monkeypatch.setitem(chat.QWEN3, base, tiny | heads)
    monkeypatch.setattr(chat, "ROWS", 60)
    words = ("suite=chat", f"base={base}", "steps=2", f"unsloth_python={tmp_path / 'missing'}")
    (rows,) = tables_of(tmp_path, *words)
    assert list(rows) == ["gptlab", "TRL"] and rows["TRL"]["tokens"] == rows["gptlab"]["tokens"]
    assert rows["TRL"]["val_loss"] == pytest.approx(rows["gptlab"]["val_loss"], rel=0.002)
    assert "Unsloth failed to start" in read_json(tmp_path / "bench.json")["verdict"]
