"""Whole runs on a real GPU."""

import gc
import shutil

import pytest
import torch
from lightning.pytorch import Callback

from gptlab import generate, train
from gptlab.benchmarks.texts import stand_in_text
from gptlab.config.compose import TRAIN, compose
from gptlab.training.run import fit
from tests.support import TINY, launched, read_json, read_rows, signal_at

pytestmark = pytest.mark.cuda

ON_GPU = ("gpu=auto", "gpu.fallback=false", "train.max_steps=30", "train.val_every=10")


def test_a_gpu_learns_what_a_cpu_does_with_and_without_graphs(run_train, capsys):
    on_cpu = run_train(*ON_GPU[2:])
    for words in (["gpu.cuda_graphs=false"], ["gpu.cuda_graphs=true", "gpu.batch_size=3"]):
        on_gpu = run_train(*ON_GPU, *words)
        assert on_gpu["val_loss"] == pytest.approx(on_cpu["val_loss"], rel=0.01)
    assert "without CUDA graphs" not in capsys.readouterr().err


@pytest.mark.parametrize("precision", ["auto", "fp16"])
@pytest.mark.parametrize("optim", ["muon", "adamw"])
def test_half_precision_learns_what_fp32_does(run_train, precision, optim):
    exact, half = (run_train(*ON_GPU, f"optim={optim}", f"gpu.precision={p}") for p in ("fp32", precision))
    assert half["val_loss"] == pytest.approx(exact["val_loss"], rel=0.1 if half["skipped_steps"] else 0.03)
    assert half["skipped_steps"] <= 2


def test_workers_and_pinned_copies_give_the_preloaded_batches(run_train):
    exact = (*ON_GPU, "gpu.deterministic=true", "gpu.precision=auto", "model.dropout=0.1")
    preloaded, streamed = run_train(*exact), run_train(*exact, "data.preload=false", "data.workers=2")
    assert read_json(f"{streamed['run']}/plan.json")["loader"]["pin_memory"]
    assert streamed["val_loss"] == preloaded["val_loss"]


@pytest.mark.parametrize("words", [["gpu.precision=fp16"], ["gpu.cuda_graphs=false"], ["data.preload=false"]])
def test_nothing_waits_for_the_device_between_logged_steps(tmp_path, text_file, words):
    class Forbid(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            torch.cuda.set_sync_debug_mode("error" if 4 <= module.counters.step < 9 else "default")

    quiet = ["train.max_steps=10", "train.log_every=10", "gpu.batch_size=3", "gpu.precision=auto"]
    request = compose(TRAIN, [*TINY, *ON_GPU, *quiet, *words, f"data.path={text_file}", f"out={tmp_path}"])
    try:
        assert fit(launched(request), [lambda _: Forbid()])["status"] == "finished"
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_gpu_run_logs_its_sensors_and_samples_on_either_device(run_train, capsys):
    run = run_train(*ON_GPU, "train.sample_tokens=40")["run"]
    row = read_rows(run)[-1]
    assert 0 <= row["gpu_utilization"] <= 1 and 10 < row["gpu_celsius"] < 110 and row["gpu_watts"] > 5
    texts = []
    for gpu in ("auto", "cpu"):
        capsys.readouterr()
        assert generate.main([f"run={run}", f"gpu={gpu}", "prompt=The", "temperature=0", "max_tokens=8"]) == 0
        texts.append(capsys.readouterr().out)
    assert texts[0] == texts[1]


@pytest.fixture
def limit_memory():
    """Make the allocator refuse to take more than this many further bytes."""

    def limit(room_bytes):
        gc.collect()
        torch.cuda.empty_cache()
        share = (torch.cuda.memory_reserved() + room_bytes) / torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction(min(1.0, share))

    yield limit
    torch.cuda.set_per_process_memory_fraction(1.0)


def test_a_run_recovers_from_really_running_out_of_memory(run_train, limit_memory, capsys):
    limit_memory(2**28)
    large = ["model.d_model=256", "train.seq_len=256", "train.batch_size=256", "gpu.batch_size=256"]
    summary = run_train(*ON_GPU, *large)
    assert summary["memory_retries"] > 0 and summary["steps"] == 6
    assert "gpu.batch_size=128" in capsys.readouterr().err


def test_offload_saves_the_moments_memory_and_learns_the_same(run_train):
    words = [*ON_GPU, "model.d_model=1024", "model.n_layer=8", "optim=adamw", "gpu.cuda_graphs=false"]
    offloaded, plain = run_train(*words, "gpu.offload=true"), run_train(*words)
    assert offloaded["peak_memory_bytes"] < plain["peak_memory_bytes"] - 4 * plain["parameters"]
    assert offloaded["val_loss"] == pytest.approx(plain["val_loss"], rel=1e-2)


@pytest.mark.parametrize("graphs", ["true", "false"])
def test_a_gpu_run_resumes_to_the_same_loss_there_and_on_a_cpu(run_train, fit_with, tmp_path, graphs):
    words = [*ON_GPU, "train.max_steps=20", "checkpoint.every_steps=4", f"gpu.cuda_graphs={graphs}"]
    expected = run_train(*words)["val_loss"]
    fit_with(signal_at(9), *words)
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    for name, more in (("run", []), ("copy", ["gpu=cpu"])):
        assert train.main([f"resume={tmp_path / name}", *more]) == 0
        assert read_json(tmp_path / name / "summary.json")["val_loss"] == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize(("tier", "model"), [("8gb", "gpt2"), ("8gb", "gpt_small"), ("24gb", "gpt_medium")])
def test_a_tiers_plan_runs_in_that_much_memory(tmp_path, limit_memory, tier, model):
    (tmp_path / "text.txt").write_text(stand_in_text(200_000), encoding="utf-8")
    words = [f"data.path={tmp_path / 'text.txt'}", "data.tokenizer=char", f"gpu={tier}", f"model={model}"]
    short = ["train.batch_size=60", "train.max_steps=4", "train.val_every=3", "checkpoint.enabled=false"]
    begun = launched(compose(TRAIN, [*words, *short, "train.sample_tokens=4", f"out={tmp_path}"]))
    limit_memory(begun.module.plan.capacity_bytes)
    held_before = torch.cuda.memory_allocated()
    used = fit(begun)["peak_memory_bytes"] - held_before
    assert 0.7 < used / begun.module.plan.memory_bytes < 1.1
