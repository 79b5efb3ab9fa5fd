"""Where a run says that its time went."""

import time
from collections import defaultdict
from pathlib import Path

import pytest
from lightning.pytorch import Callback

from gptlab.data.batches import TrainingSteps
from gptlab.training.summary import find_bottleneck
from tests.support import make_plan, read_json, read_rows


def test_a_slowed_loader_gets_the_verdict_that_data_is_the_bottleneck(run_train, monkeypatch, capsys):
    read = TrainingSteps.__getitem__
    monkeypatch.setattr(TrainingSteps, "__getitem__", lambda *arguments: time.sleep(0.2) or read(*arguments))
    summary = run_train("data.preload=false")
    assert summary["bottleneck"] == "data" and summary["time_split"]["data"] >= 6 * 0.2
    assert "Data is the bottleneck" in capsys.readouterr().out and "data.workers=2" in summary["advice"]


def test_each_second_of_a_run_is_given_to_the_phase_that_spent_it(fit_with, monkeypatch):
    class Clock(Callback):
        """Only these calls take any time, and each a different amount."""

        now = 1000.0

        def monotonic(self):
            return self.now

        perf_counter = time = monotonic

        def taking(self, seconds, function=lambda *_: None):
            def call(*arguments, **named):
                self.now += seconds
                return function(*arguments, **named)

            return call

    clock = Clock()
    for module in ("clock", "callbacks.control", "callbacks.metrics"):
        monkeypatch.setattr(f"gptlab.training.{module}.time", clock)
    clock.on_fit_start, clock.on_train_batch_start = clock.taking(1), clock.taking(2)
    clock.on_before_backward, clock.on_before_optimizer_step = clock.taking(3), clock.taking(5)
    clock.on_validation_epoch_end, clock.on_save_checkpoint = clock.taking(7), clock.taking(11)
    monkeypatch.setattr(TrainingSteps, "read", clock.taking(13, TrainingSteps.read))
    summary = fit_with(clock, "train.max_steps=6", "train.val_every=0")
    steps = {"other": 6 * 2, "forward_backward": 6 * 3, "optimizer": 6 * 5, "data": 6 * 13}
    assert summary["time_split"] == {"startup": 1, "compile": 0, "validation": 7, "saving": 11, **steps}
    assert summary["wall_seconds"] == 1 + 7 + 11 + sum(steps.values())
    assert summary["train_seconds"] == sum(steps.values())


@pytest.mark.parametrize("phase", [None, "data", "optimizer", "compile", "validation", "saving"])
def test_the_advice_is_about_the_phase_that_took_too_much(phase):
    seconds = defaultdict(float, startup=500, forward_backward=100, optimizer=10, validation=10, data=1)
    seconds[phase or "forward_backward"] += 100
    found, advice = find_bottleneck(seconds, make_plan())
    assert found == phase and (advice is None) == (phase is None)


@pytest.mark.parametrize("compiles", [True, False])
def test_only_a_run_that_compiled_is_told_not_to(compiles):
    seconds = defaultdict(float, forward_backward=10, compile=10)
    _, advice = find_bottleneck(seconds, make_plan(f"gpu.compile={compiles}"))
    assert ("gpu.compile=false" in advice) == compiles


def test_profiling_writes_a_trace_and_names_the_top_operators(run_train, capsys):
    summary = run_train("train.profile=true", "train.max_steps=10")
    profile = summary["profile"]
    assert profile["steps"] == 3 and (top := profile["operators"][0]["name"]) in capsys.readouterr().out
    assert any(event.get("name") == top for event in read_json(Path(profile["trace"]))["traceEvents"])
    assert summary["val_loss"] == run_train("train.max_steps=10")["val_loss"]


def test_a_time_limit_leaves_room_for_a_last_validation_far_slower_than_planned(fit_with, monkeypatch):
    class Clock(Callback):
        now = 1000.0

        def monotonic(self):
            return self.now

        perf_counter = time = monotonic

        def on_train_batch_start(self, *_):
            self.now += 5

        def on_validation_batch_end(self, trainer, module, outputs, batch, *_):
            self.now += batch.sequences

    clock = Clock()
    for module in ("clock", "callbacks.control", "callbacks.metrics"):
        monkeypatch.setattr(f"gptlab.training.{module}.time", clock)
    words = ("train.max_steps=null", "train.max_time=400s", "train.val_tokens=256", "train.log_every=1")
    summary = fit_with(clock, *words, "train.average=0")  # whose trials this clock would not see
    assert 0.95 * 400 <= summary["wall_seconds"] <= 400
    assert read_rows(summary["run"])[-1]["lr"] < 0.05 * 0.015
