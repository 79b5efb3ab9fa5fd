import signal
import subprocess

import pytest

from gptlab import bench
from gptlab.benchmarks import baseline, checkpoint, data, memory, texts
from gptlab.benchmarks.contest import probe, shortest_run
from gptlab.benchmarks.plain_loop import PlainGPT, Settings, learning_rate, run
from gptlab.benchmarks.texts import stand_in_text
from gptlab.data.corpora import DownloadError
from gptlab.data.documents import normalise
from gptlab.data.text.tokenizer import CharTokenizer
from gptlab.diagnosis.table import TIERS
from tests.forking import FRESH_POPEN
from tests.support import CPU, H100, corpus, make_plan, read_json


def test_the_plain_loop_has_nanogpts_size_and_schedule():
    settings = Settings(text_path="")
    assert sum(p.numel() for p in PlainGPT(settings, 65).parameters()) == 804_096
    assert [learning_rate(step, settings) for step in (100, 1050, 2000)] == pytest.approx(
        [1e-3, 5.5e-4, 1e-4]
    )


def test_the_plain_loop_learns(text_file):
    measured = run(text_path=str(text_file), layers=1, width=32, steps=60, warmup_steps=5, lr=0.01)
    assert measured["val_loss"] < 2


def test_the_cpu_recipe_keeps_within_its_budget():
    made = make_plan("experiment=shakespeare_cpu", data=corpus(1_003_854, 66))
    assert made.model.parameters <= 850_000
    assert made.length.max_steps * made.global_batch_size * made.seq_len <= 256_000


@pytest.mark.parametrize(
    ("loss", "training", "command", "bf16", "missed"),
    [(1.9, 10, 20, False, 0), (1.9, 10, 20, True, 2), (1.9, 11, 20, False, 1), (1.91, 1, 1, True, 1)],
)
def test_the_target_needs_the_loss_and_both_times(loss, training, command, bf16, missed):
    plain = {"val_loss": 1.9, "train_seconds": 100, "command_seconds": 100}
    ours = {"val_loss": loss, "train_seconds": training, "command_seconds": command}
    verdict = baseline.compare(plain, ours, native_bf16=bf16)
    assert verdict["verdict"].count("MISSED") == missed and verdict["target_met"] == (not missed)


@pytest.mark.parametrize("needed", [60, 137, 590, 9000])
def test_the_search_finds_the_shortest_run_in_six_tries(needed):
    tried = []
    steps = shortest_run(lambda steps: tried.append(steps) or needed / steps, 1.0, 600)
    assert min(needed, 600) <= steps <= min(1.05 * needed, 600) and len(tried) <= 6


def test_with_no_network_another_text_stands_in_with_a_notice(monkeypatch, caplog):
    def offline(url, _):
        raise DownloadError(url, "no network")

    monkeypatch.setattr("gptlab.data.sources.download", offline)
    name, text = texts.read_text(None)
    assert "Python" in name and len(text) == texts.MOST_CHARACTERS and "stands in" in caplog.text


def test_the_gpu_suites_text_has_gpt2s_vocabulary():
    assert CharTokenizer(normalise(stand_in_text(60_000))).vocab_size == 50257


@pytest.mark.slow
def test_the_baseline_suite_runs_both_contestants_and_saves_the_result(
    text_file, tmp_path, monkeypatch, capsys
):
    def brief(function, **keys):
        return probe(function, **keys, **({"steps": 10} if function is run else {}))

    monkeypatch.setattr(baseline, "probe", brief)
    monkeypatch.setattr(baseline, "RECIPE", (*baseline.RECIPE, "train.max_steps=16"))
    monkeypatch.setattr(baseline, "_LONGEST", 0.75)
    assert bench.main([f"data.path={text_file}", f"out={tmp_path}"]) == 0
    results = read_json(tmp_path / "bench.json")["contestants"]
    assert results["plain loop"]["tokens"] == 7680
    assert results["gptlab"]["val_loss"] < results["plain loop"]["val_loss"]
    assert results["gptlab"]["tokens"] < results["gptlab, default length"]["tokens"]
    assert "less time (target" in capsys.readouterr().out and (tmp_path / "bench.png").is_file()


@pytest.mark.parametrize("worse", [None, "peak", "share", "rate", "start"])
def test_the_data_suite_fails_on_each_target_alone(worse):
    def value(name, good, bad):
        return bad if worse == name else good

    small = {"peak_memory_bytes": 2**29, "share_of_tokenizers": 0.9, "start_seconds": 5}
    large = {
        "peak_memory_bytes": value("peak", 2**29, 2**30),
        "share_of_tokenizers": value("share", 0.9, 0.7),
        "start_seconds": value("start", 5, 6),
    }
    sizes = {"small": small, "large": large}
    verdict = data.judge(sizes, {"loader": {"tokens_per_second": value("rate", 6e6, 4e6)}}, sizes)
    assert verdict["target_met"] == (worse is None)
    assert verdict["verdict"].count("MISSED") == (worse is not None)


@pytest.mark.slow
def test_the_data_suite_measures_all_its_tables_and_leaves_no_corpus(tmp_path, monkeypatch):
    monkeypatch.setattr(data, "LOADERS", {"workers": ("data.preload=false", "data.workers=1")})
    monkeypatch.setattr(data, "_START_REPEATS", 1)
    write = data.write_corpus
    monkeypatch.setattr(data, "write_corpus", lambda path, lines, size: write(path, lines, size // 10))
    assert bench.main(["suite=data", "data.megabytes=10", f"out={tmp_path}"]) == 0
    preparing, loading, starting = read_json(tmp_path / "bench.json")["tables"].values()
    assert preparing["10 MB, one line"]["text_bytes"] == pytest.approx(1e7 / 10, rel=0.01)
    assert loading["workers"]["tokens_per_second"] > 0 and len(starting) == 2
    assert {path.name for path in tmp_path.iterdir()} == {".gptlab", "bench.json", "bench.png"}


def test_a_command_can_compose_another_config(monkeypatch, tmp_path):
    def offline(url, _):
        raise DownloadError(url, "no network")

    monkeypatch.setattr("gptlab.data.sources.download", offline)
    monkeypatch.setattr(
        baseline,
        "run_baseline",
        lambda given: {"contestants": {"a": {"count": 1}}, "verdict": given.text_name},
    )
    assert bench.main([f"out={tmp_path}"]) == 0
    assert "Python" in read_json(tmp_path / "bench.json")["verdict"]


@pytest.mark.parametrize("worse", [None, "memory_error", "speed_error", "memory_retries"])
def test_the_memory_suite_fails_on_each_target_alone(worse):
    good = {
        "same_plan": True,
        "memory_error": -0.09,
        "speed_error": 0.19,
        "memory_retries": 0,
        "peak_memory_bytes": 1,
        "capacity_bytes": 2,
    }
    bad = good | ({worse: 2 * good[worse] or 1} if worse else {})
    assert memory.judge({"good": good, "bad": bad})["verdict"].count("MISSED") == (worse is not None)


@pytest.mark.parametrize(("size", "error"), [(2, -0.2), (4, -0.05)])
def test_the_memory_suite_holds_a_peak_against_the_estimate_of_the_plan_that_ran(size, error):
    shared = {"recompute": False, "offload": False, "tokens_per_second": 1, "capacity_bytes": 200}
    measured = {"peak_memory_bytes": 100, "tokens_per_second": 1, "memory_retries": 0}
    diagnosed = shared | {"batch_size": 2, "memory_bytes": 80}
    planned = shared | {"batch_size": size, "memory_bytes": 95}
    row = memory.compare(diagnosed, measured, planned)
    assert row["memory_error"] == pytest.approx(error)
    assert ("another plan" in memory.judge({"case": row})["verdict"]) == (size != 2)


def test_the_memory_suite_has_twenty_cases_on_any_device_and_each_tier_that_the_card_holds():
    assert len(memory.cases_for(CPU)) >= 20 and len(memory.cases_for(H100)) >= 20
    assert {f"gpu={tier}" for tier in TIERS} <= {case.keys for case in memory.cases_for(H100)}


@pytest.mark.slow
def test_the_memory_suite_finds_the_predictions_near_the_real_peaks(tmp_path, monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", FRESH_POPEN)  # a forked process has its server's imports
    monkeypatch.setattr(memory, "cases_for", lambda _: [memory.CPU_CASES[0], memory.CPU_CASES[11]])
    monkeypatch.setattr(memory, "_RANDOM_SHAPES", 1)
    monkeypatch.setattr(memory, "_MOST_WORK", 1e10)
    assert bench.main(["suite=memory", f"out={tmp_path}"]) == 0
    assert read_json(tmp_path / "bench.json")["worst_memory_error"] < memory.CPU_MEMORY_TARGET


@pytest.mark.slow
def test_a_run_killed_at_random_moments_always_ends_as_the_unbroken_one(tmp_path):
    assert bench.main(["suite=faults", "kills=6", f"out={tmp_path}"]) == 0
    results = read_json(tmp_path / "bench.json")
    assert results["faults"]["killed"] + results["faults"]["killed during a save"] == 6
    assert results["differing"] == [] and results["target_met"]


@pytest.mark.slow
def test_the_checkpoint_suite_times_both_kinds_of_save(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "MODEL", ("model.n_layer=1", "model.d_model=16"))
    assert bench.main(["suite=checkpoint", f"out={tmp_path}"]) == 0
    results = read_json(tmp_path / "bench.json")
    assert [len(row["runs"]) for row in results["contestants"].values()] == [5, 5]
    assert 0 < results["compressed_bytes"] < results["bytes"]


def test_a_signal_ends_a_suite_with_one_line_and_no_result(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(checkpoint, "MODEL", ("model.n_layer=1", "model.d_model=16"))
    monkeypatch.setattr(
        checkpoint._Compare, "_save", lambda self, _: self.path.touch() or signal.raise_signal(signal.SIGTERM)
    )
    assert bench.main(["suite=checkpoint", f"out={tmp_path}"]) == 128 + signal.SIGTERM
    assert "has no result" in capsys.readouterr().err and not (tmp_path / "bench.json").exists()


@pytest.mark.slow
def test_a_suite_leaves_the_users_files_in_out_alone(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(checkpoint, "MODEL", ("model.n_layer=1", "model.d_model=16"))
    (tmp_path / "run").mkdir()
    mine = [tmp_path / name for name in ("text.txt", "ordinary.ckpt", "run/notes", "bench.png")]
    for path in mine:
        path.write_bytes(b"mine")
    assert bench.main(["suite=checkpoint", f"out={tmp_path}"]) == 2
    assert "bench.png" in capsys.readouterr().err
    mine[-1] = mine[-1].rename(tmp_path / "other.png")
    assert bench.main(["suite=checkpoint", f"out={tmp_path}"]) == 0
    assert all(path.read_bytes() == b"mine" for path in mine)
