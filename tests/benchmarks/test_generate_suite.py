import pytest

from gptlab import bench
from gptlab.benchmarks import answering
from gptlab.benchmarks import generate as suite
from gptlab.exporting import programs
from tests.hf.support import save_base
from tests.support import read_json, sample_text


def test_the_usual_prompts_differ_and_are_of_mixed_lengths(monkeypatch):
    monkeypatch.setattr(answering, "PROMPTS", 48)
    prompts = answering.usual_prompts()
    assert len(set(prompts)) == 48 and max(map(len, prompts)) > 10 * min(map(len, prompts))


@pytest.mark.slow
@pytest.mark.usefixtures("forked_children")
def test_the_generate_suite_gives_every_contestant_the_same_work(tmp_path, monkeypatch):
    (tmp_path / "text.txt").write_text(sample_text(3000), encoding="utf-8")
    (tmp_path / "prompts.txt").write_text("The cat\nA dog saw the old sailor\nWho?\n", encoding="utf-8")
    monkeypatch.setattr(answering, "MAX_TOKENS", 4)
    monkeypatch.setattr(answering, "STOCK_BATCH_SIZES", {"cpu": (1, 2), "gpu": (1, 2)})
    monkeypatch.setattr(answering, "_LLAMA_CPP_SLOTS", 2)
    monkeypatch.setattr(suite, "MODELS", {"gpt_nano": (1.5, 4)})
    monkeypatch.setattr(suite, "INT8_RECIPE", ("model=gpt_nano", "train.max_steps=2"))
    words = [f"base={save_base(tmp_path / 'base')}", f"prompts={tmp_path / 'prompts.txt'}"]
    assert (
        bench.main(["suite=generate", *words, f"data.path={tmp_path / 'text.txt'}", f"out={tmp_path}"]) == 0
    )
    results = read_json(tmp_path / "bench.json")
    tables = results["tables"]
    assert {row["tokens"] for row in tables["Greedy"].values()} == {3 * 4}
    has_llama_cpp = any(name.startswith("llama.cpp") for name in tables["Sampled"])
    assert has_llama_cpp == bool(programs.find("llama-server")) != ("left out" in results["verdict"])
    assert len(tables["Decoding"]) == 2
    assert tables["int8"]["after"]["size_bytes"] < tables["int8"]["before"]["size_bytes"]
