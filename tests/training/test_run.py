"""What a run leaves behind, and that its figures are true."""

import json
import math
import signal
import sys
from multiprocessing.connection import Client
from multiprocessing.resource_sharer import DupFd

import pytest
import torch
import yaml
from lightning.pytorch import Callback
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from gptlab import train
from gptlab.errors import GptlabError
from gptlab.inference.api import evaluate, load_run
from gptlab.runs.folder import RunFolder
from gptlab.training.module import TokenMean
from tests.support import TINY, read_json, read_rows, sample_text, write_rows


def test_a_run_learns_and_its_files_keep_the_contract(trained_run):
    summary, plan, rows = (
        read_json(trained_run / "summary.json"),
        read_json(trained_run / "plan.json"),
        read_rows(trained_run),
    )
    assert (summary["status"], summary["steps"], summary["tokens"]) == ("finished", 60, 60 * 8 * 32)
    assert summary["val_loss"] < 1 < rows[0]["train_loss"]
    positive = (
        "parameters train_loss val_bits_per_byte tokens_per_second samples_per_second mfu peak_memory_bytes"
    )
    assert all(summary[key] > 0 for key in positive.split())
    assert rows[-1]["seconds"] == summary["train_seconds"] < summary["wall_seconds"]
    planned = (
        "fits precision batch_size accumulation compile recompute parameters memory_bytes capacity_bytes"
    )
    assert {*planned.split(), "tokens_per_second", "seconds", "reasons", "warnings"} <= set(plan)
    assert [row["step"] for row in rows] == [10, 20, 30, 40, 50, 60]
    assert [row["step"] for row in rows if "val_loss" in row] == [20, 40, 60]
    assert {"tokens", "seconds", "train_loss", "lr", "grad_norm", "tokens_per_second"} <= set(rows[0])
    config = yaml.safe_load((trained_run / "config.yaml").read_text(encoding="utf-8"))
    assert (config["gpu"]["batch_size"], config["optim"]["lr"]) == (8, plan["optimizer"]["lr"])
    versions = {path.name: read_json(path)["format_version"] for path in trained_run.rglob("*.json")}
    assert versions.pop("run.json") == 2 and set(versions.values()) == {1}


def test_the_final_loss_is_the_whole_split_unsmoothed_and_without_dropout(run_train):
    summary = run_train(
        "train.label_smoothing=0.2", "model.dropout=0.2", "train.val_tokens=64", "train.val_every=2"
    )
    trained, held_out = (
        load_run(RunFolder.open(summary["run"])),
        sample_text()[int(0.9 * len(sample_text())) :],
    )
    ids = torch.tensor(trained.prompter.tokenizer.encode(held_out)).long()
    with torch.no_grad():
        logits = torch.cat(
            [trained.model.logits(trained.model(part[None]))[0] for part in ids[:-1].split(32)]
        )
    loss = F.cross_entropy(logits, ids[1:]).item()
    assert summary["val_loss"] == pytest.approx(loss, rel=1e-5)
    assert summary["val_bits_per_byte"] == pytest.approx(
        loss / math.log(2) * len(ids) / len(held_out.encode()), rel=1e-5
    )


def test_losses_are_weighted_by_their_targets():
    mean = TokenMean()
    mean.update(torch.tensor(4.0), 1)
    mean.update(torch.tensor(9.0), torch.tensor(9))
    mean.update(torch.tensor(0.0), 0)
    assert mean.take() == pytest.approx(1.3)


@pytest.mark.slow
def test_loading_validating_and_sampling_leave_the_result_unchanged_bit_for_bit(run_train):
    def loss(*words):
        return run_train("model.dropout=0.1", "data.max_tokens=600", *words)["val_loss"]  # three epochs

    expected = loss()
    assert loss("data.preload=false") == loss("data.preload=false", "data.workers=2") == expected
    assert loss("train.val_every=2", "train.sample_tokens=5", "train.log_every=4") == expected
    assert loss("train.seed=1") != expected


@pytest.mark.skipif(sys.platform != "linux", reason="only there do workers hand batches over as descriptors")
def test_a_worker_is_silent_when_the_run_breaks_off_taking_a_batch(run_train, monkeypatch, capfd):
    detach, taken = DupFd.detach, []

    def hang_up_first(shared):  # as a run does that is killed at this moment
        Client(shared._id[0]).close()
        taken.append(shared)
        return detach(shared)

    monkeypatch.setattr(DupFd, "detach", hang_up_first)
    run_train("data.preload=false", "data.workers=1")
    assert taken and "Traceback" not in capfd.readouterr().err


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    "words", [["optim=adamw", "optim.schedule=cosine"], ["model.arch=gpt2"], ["gpu.precision=fp16"]]
)
def test_other_recipes_learn_too(run_train, words):
    rows = read_rows(run_train("train.max_steps=30", *words)["run"])
    assert rows[-1]["val_loss"] < rows[0]["train_loss"] - 0.5


def test_a_short_last_step_counts_its_own_tokens(run_train):
    summary = run_train("train.epochs=1", "data.drop_last=false", "data.max_tokens=1000")
    assert (summary["steps"], summary["tokens"]) == (4, 899 // 32 * 32)


def test_no_value_is_read_back_between_logged_steps(fit_with):
    class Watch(TorchDispatchMode, Callback):
        def __init__(self):
            super().__init__()
            self.reads = {}

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default):
                self.reads[self.step] = self.reads.get(self.step, 0) + 1
            return function(*args, **(kwargs or {}))

        def on_train_batch_start(self, trainer, module, *_):
            self.step = module.counters.step + 1
            self.__enter__()

        def on_train_batch_end(self, *_):
            self.__exit__(None, None, None)

    watch = Watch()
    fit_with(watch, "train.log_every=3", "gpu.batch_size=3")
    assert set(watch.reads) == {3, 6}


class Clock(Callback):
    """Stands in for the clock, and gives each step ten seconds."""

    now = 1000.0

    def monotonic(self):
        return self.now

    perf_counter = monotonic

    def on_train_batch_start(self, *_):
        self.now += 10


def test_by_the_clock_a_run_validates_saves_decays_and_stops(fit_with, monkeypatch):
    clock = Clock()
    monkeypatch.setattr("gptlab.training.clock.time", clock)
    intervals = [
        "train.val_every_minutes=1",
        "checkpoint.every_minutes=1.5",
        "checkpoint.keep=9",
        "train.log_every=1",
    ]
    summary = fit_with(clock, "train.max_steps=null", "train.max_time=205s", "optim.warmup=1", *intervals)
    rows, saved = (
        read_rows(summary["run"]),
        read_json(f"{summary['run']}/checkpoints/index.json")["checkpoints"],
    )
    assert (summary["steps"], summary["wall_seconds"]) == (20, 200)
    assert [row["step"] for row in rows if "val_loss" in row] == [7, 13, 19, 20]
    assert [entry["step"] for entry in saved if entry["val_loss"] is None] == [10]
    assert rows[-1]["lr"] < 0.1 * rows[2]["lr"]


def test_cadences_in_epochs_and_steps_count_steps_and_not_passes(run_train):
    words = [
        "data.max_tokens=1150",
        "train.max_steps=10",
        "gpu.batch_size=3",
        "checkpoint.keep=9",
    ]  # 4 steps an epoch
    run = run_train(
        *words, "train.val_every_epochs=1", "checkpoint.every_steps=3", "checkpoint.every_epochs=1.25"
    )["run"]
    assert [row["step"] for row in read_rows(run) if "val_loss" in row] == [4, 8, 10]
    assert [e["step"] for e in read_json(f"{run}/checkpoints/index.json")["checkpoints"]] == [
        3,
        4,
        5,
        6,
        8,
        9,
        10,
    ]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_finishes_the_step_and_saves_it(fit_with, number):
    class Send(Callback):
        def on_before_backward(self, trainer, module, loss):
            if module.counters.step == 2 and not trainer.callbacks[0].received:
                signal.raise_signal(number)

    before = signal.getsignal(number)
    summary = fit_with(Send(), "gpu.batch_size=3")
    assert (summary["status"], summary["signal"], summary["steps"], summary["saved_step"]) == (
        "interrupted",
        number,
        3,
        3,
    )
    assert signal.getsignal(number) == before


def test_a_crash_leaves_a_summary_that_says_so(fit_with, tmp_path):
    class Crash(Callback):
        def on_train_batch_end(self, *_):
            raise ValueError("a fault")

    with pytest.raises(ValueError, match="a fault"):
        fit_with(Crash())
    summary = read_json(tmp_path / "run/summary.json")
    assert (summary["status"], summary["error"]) == ("failed", "a fault")


def test_a_rate_that_ruins_the_model_is_pointed_out(run_train, capsys):
    run_train("optim.lr=10", "optim.embedding_lr=10")
    assert "worse than guessing. Try an optim.lr below 10" in capsys.readouterr().err


def test_a_run_that_turns_nan_fails_with_advice_and_keeps_its_sound_checkpoint(fit_with, tmp_path):
    class Poison(Callback):
        def on_train_batch_start(self, trainer, module, *_):
            if module.counters.step == 4:
                module.model.norm.weight.data[0] = math.nan

    with pytest.raises(GptlabError, match=r"diverged.*optim\.lr"):
        fit_with(Poison(), "train.val_every=3", "train.sample_tokens=5")
    summary = read_json(tmp_path / "run/summary.json")
    assert (summary["status"], summary["saved_step"], summary["skipped_steps"]) == ("failed", 3, 2)
    assert read_rows(tmp_path / "run")[-1]["val_loss"] is None  # NaN is not JSON


def test_with_json_stdout_is_one_object_and_the_rest_is_plain_lines(text_file, tmp_path, capsys):
    assert train.main([*TINY, f"data.path={text_file}", f"out={tmp_path}", "json=true"]) == 0
    captured = capsys.readouterr()
    assert json.loads(captured.out)["steps"] == 6
    assert "Plan" in captured.err and "step 6/6  loss" in captured.err
    assert "\x1b" not in captured.err and "\r" not in captured.err


@pytest.mark.slow
def test_masking_documents_changes_the_loss_of_many_documents_and_not_of_one(run_train, tmp_path, capsys):
    rows = "data.path=" + write_rows(tmp_path / "rows.jsonl", sample_text().splitlines())
    assert run_train(rows, "data.mask_documents=true")["val_loss"] != run_train(rows)["val_loss"]
    assert run_train("data.mask_documents=true")["val_loss"] == run_train()["val_loss"]
    assert "no effect on a single text" in capsys.readouterr().err


def test_a_mix_that_repeats_a_small_source_is_warned_of(run_train, tmp_path, text_file, capsys):
    (tmp_path / "small.txt").write_text(sample_text(12), encoding="utf-8")
    run_train("data.path=null", f"data.mix={tmp_path}/small.txt:9,{text_file}:1", "train.max_steps=20")
    assert "small.txt will be read about" in capsys.readouterr().err


def test_a_run_that_stops_early_still_ends_with_the_whole_validation(run_train):
    words = ["train.max_steps=50", "train.val_every=1", "train.val_tokens=32", "train.patience=1"]
    summary = run_train(*words, "optim.lr=10", "optim.embedding_lr=1")
    run = RunFolder.open(summary["run"])
    assert summary["status"] == "finished" and summary["steps"] < 50
    assert summary["val_loss"] == pytest.approx(evaluate(run, load_run(run)).loss, rel=1e-4)
