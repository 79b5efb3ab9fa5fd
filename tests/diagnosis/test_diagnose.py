import json
from collections import namedtuple
from dataclasses import replace

import pytest

from gptlab import diagnose
from gptlab.diagnosis import checks, dry_run
from gptlab.diagnosis.checks import check_config
from gptlab.reporting.fits import render
from tests.support import CPU, H100, ROOT, TINY, make_plan, read_json

PLAN_KEYS = (
    "fits precision batch_size accumulation compile recompute parameters memory_bytes capacity_bytes "
    "tokens_per_second seconds reasons warnings"
)


@pytest.fixture
def ask(text_file, tmp_path, monkeypatch, capsys):
    """The diagnosis as JSON, with what was printed under `text`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(dry_run, "STEADY_SECONDS", 0)

    def ask(*words):
        capsys.readouterr()
        assert diagnose.main([f"data.path={text_file}", *words, "json=true"]) == 0
        printed = capsys.readouterr()
        found = json.loads(printed.out)
        assert set(PLAN_KEYS.split()) <= set(found)
        return found | {"text": printed.err}

    return ask


def failed(found):
    assert all(
        check["remedy"] and check["remedy"] in found["text"] for check in found["checks"] if not check["ok"]
    )
    return {check["name"] for check in found["checks"] if not check["ok"]}


def test_the_device_present_is_timed_and_nothing_is_left_behind(ask, tmp_path, run_train):
    found = ask(*TINY)
    assert found["fits"] and not found["estimate"] and "3 real steps" in found["speed_basis"]
    assert found["tokens_per_second"] != ask(*TINY, "measure=false")["tokens_per_second"]
    assert sum(found["memory"].values()) == found["memory_bytes"] and not list(tmp_path.iterdir())
    names = {
        "versions",
        "driver",
        "device",
        "precisions",
        "attention",
        "compiler",
        "cores",
        "shared memory",
        "disk",
    }
    assert names | {"size", "supply"} <= {check["name"] for check in found["checks"]}
    plan = read_json(f"{run_train()['run']}/plan.json")
    assert all(found[key] == plan[key] for key in ("batch_size", "accumulation", "precision", "parameters"))


def test_a_step_that_is_too_long_to_time_is_cut_down_and_scaled_up(ask, monkeypatch):
    monkeypatch.setattr(dry_run, "LONGEST_STEP_SECONDS", 0)
    assert "scaled up" in ask(*TINY, "train.batch_size=512")["speed_basis"]
    small = dry_run._cut_down(make_plan("model=gpt_medium", "gpu.batch_size=4"), whole_micro_batches=False)
    assert (small.global_batch_size, small.model.n_layer, small.model.d_model) == (1, 1, 1024)


@pytest.mark.parametrize(("gpu", "precision"), [("rtx4060", "bf16"), ("t4", "fp16"), ("rtx2080ti", "fp16")])
def test_an_absent_card_is_planned_for_as_an_estimate_with_a_range(ask, gpu, precision):
    found = ask(f"gpu={gpu}", "model=gpt_medium", "train.seq_len=512")
    low, high = found["tokens_per_second_range"]
    assert found["fits"] and found["estimate"] and not found["trial"] and found["precision"] == precision
    assert low < found["tokens_per_second"] < high and "estimate" in found["text"]
    assert found["seconds_range"][0] < found["seconds"] < found["seconds_range"][1]
    assert found["memory_bytes"] < found["capacity_bytes"] < 16 * 2**30 and "supply" in failed(found)


def test_what_cannot_fit_and_a_context_longer_than_the_data_are_failed_lines(ask):
    large, long = ask("gpu=rtx4060", "model=gpt_xl"), ask("train.seq_len=1000000")
    assert not large["fits"] and large["memory_bytes"] > large["capacity_bytes"] and "memory" in failed(large)
    assert not long["fits"] and "context" in failed(long)


def test_a_small_disk_a_small_shm_and_a_missing_compiler_each_fail_with_a_remedy(ask, monkeypatch):
    words = [*TINY, "measure=false", "data.workers=1"]
    assert not failed(ask(*words)) & {"disk", "shared memory"}
    monkeypatch.setattr(checks.shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(1000))
    monkeypatch.setenv("CXX", "no-such-compiler")
    slow = ("model.dropout=0.1", "model.quick_dropout=false")
    assert failed(ask(*words, *slow)) >= {"disk", "shared memory", "compiler", "attention"}


def test_an_idle_device_is_pointed_out():
    def names(plan, idle_gpu=False):
        return [check.name for check in check_config(plan, idle_gpu=idle_gpu) if not check.ok]

    assert names(make_plan("model=gpt_small", on=H100)) == []
    assert names(make_plan("model=gpt_small", "gpu.batch_size=1", on=H100)) == ["idle device"]
    assert names(make_plan("model=gpt_nano", on=replace(CPU, name="x")), idle_gpu=True) == ["idle device"]


def test_the_table_has_every_preset_on_every_tier(ask):
    found = ask("table=true", "measure=false", "train.seq_len=512")
    fits = {(cell["model"], cell["gpu"]): cell["fits"] for cell in found["table"]}
    assert len(fits) == 40 and fits["gpt_xl", "h100"] and not fits["gpt_xl", "8gb"]
    assert "What fits where" in found["text"]


@pytest.mark.slow
def test_the_manuals_table_is_the_planners():
    assert (ROOT / "docs/fits.md").read_text(encoding="utf-8") == render(), "run: make docs"


def test_tuning_writes_a_gpu_file_that_later_runs_can_name(ask, run_train, tmp_path, monkeypatch):
    monkeypatch.setenv("GPTLAB_CONFIG", str(tmp_path / "my config, it's here"))
    tuning = ask(*TINY, "gpu.compile=false", "tune=true", "name=mine")["tuning"]
    assert [trial["batch_size"] for trial in tuning["trials"]] == [1, 2, 4, 8]
    assert tuning["best"]["tokens_per_second"] * 1.03 >= max(t["tokens_per_second"] for t in tuning["trials"])
    assert run_train("gpu=mine")["batch_size"] == tuning["best"]["batch_size"]


@pytest.mark.parametrize("words", [["name=rtx4090"], ["name=../up"], ["gpu=rtx2080ti"]])
def test_tuning_refuses_a_taken_name_and_an_absent_card(text_file, words):
    assert diagnose.main([f"data.path={text_file}", "tune=true", *words]) == 2
