import csv
from pathlib import Path
from typing import ClassVar

import pytest
from lightning.pytorch import Callback

from gptlab import train
from tests.support import TINY, read_rows, signal_at


class Counter(Callback):
    seen: ClassVar[list] = []

    def __init__(self, every):
        self.every = every

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step % self.every == 0:
            self.seen.append(trainer.global_step)


def test_a_users_callback_and_logger_come_from_an_experiment_file(run_train, tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text(
        f"# @package _global_\ncallbacks:\n  counter: {{_target_: {__name__}.Counter, every: 2}}\n"
        f"loggers:\n  table: {{_target_: lightning.pytorch.loggers.CSVLogger, save_dir: '{tmp_path}'}}\n",
        encoding="utf-8",
    )
    summary = run_train("--config-dir", str(tmp_path), "experiment=mine")
    assert Counter.seen == [2, 4, 6] and summary["val_loss"] == run_train()["val_loss"]
    with next(tmp_path.glob("lightning_logs/*/metrics.csv")).open(encoding="utf-8") as file:
        assert float([*csv.DictReader(file)][-1]["val_loss"]) == summary["val_loss"]


def test_a_run_that_lightnings_early_stopping_ends_is_validated_and_saved(run_train):
    stop = [
        "_target_=lightning.pytorch.callbacks.EarlyStopping",
        "monitor=val_loss",
        "min_delta=9",
        "patience=1",
    ]
    summary = run_train(
        "train.max_steps=50", "train.val_every=2", *(f"+callbacks.stop.{setting}" for setting in stop)
    )
    assert summary["status"] == "finished" and summary["saved_step"] == summary["steps"] < 10
    assert read_rows(summary["run"])[-1]["val_loss"] == summary["val_loss"]


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("+callbacks.a._target_=nowhere.Class", "cannot import nowhere.Class"),
        ("+callbacks.a._target_=pathlib.Path", "is not a lightning.pytorch Callback"),
        ("+loggers.a._target_=lightning.pytorch.loggers.CSVLogger", "save_dir"),
        ("+callbacks.a.every=2", "names no class"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_run(tmp_path, text_file, capsys, word, message):
    assert train.main([*TINY, f"data.path={text_file}", f"out={tmp_path / 'run'}", word]) == 2
    errors = capsys.readouterr().err
    assert message in errors and "Traceback" not in errors and not (tmp_path / "run").exists()


class Keeper(Callback):
    """Logs each step's number, and remembers the steps that it has seen."""

    last: ClassVar["Keeper"]

    def __init__(self, extra=None):
        self.steps, self.extra, Keeper.last = [], extra, self

    def on_train_batch_end(self, trainer, module, *_):
        self.steps.append(trainer.global_step)
        module.log("number", float(trainer.global_step))

    def state_dict(self):
        return {"steps": self.steps, "extra": self.extra and Path(self.extra)}

    def load_state_dict(self, state_dict):
        self.steps = state_dict["steps"]


@pytest.mark.slow
def test_after_a_resume_the_step_goes_on_and_a_callback_has_its_state(fit_with, tmp_path):
    fit_with(
        signal_at(4), f"+callbacks.own._target_={__name__}.Keeper", "train.max_steps=9", "train.val_every=2"
    )
    assert train.main([f"resume={tmp_path / 'run'}"]) == 0
    assert Keeper.last.steps == list(range(1, 10))


@pytest.mark.slow
def test_a_state_that_could_not_be_read_back_is_left_out_with_a_warning(fit_with, tmp_path, caplog):
    fit_with(signal_at(4), f"+callbacks.own._target_={__name__}.Keeper", "+callbacks.own.extra=a")
    assert "The state of Keeper is not saved" in caplog.text
    assert train.main([f"resume={tmp_path / 'run'}"]) == 0 and Keeper.last.steps == [5, 6]


def test_what_callbacks_log_lines_up_with_the_runs_own_rows(run_train, tmp_path):
    summary = run_train(
        *("train.max_steps=10", "train.log_every=3", f"+callbacks.own._target_={__name__}.Keeper"),
        "+callbacks.rate._target_=lightning.pytorch.callbacks.LearningRateMonitor",
        "+callbacks.rate.logging_interval=step",
        *(
            "+loggers.table._target_=lightning.pytorch.loggers.CSVLogger",
            f"+loggers.table.save_dir='{tmp_path}'",
        ),
    )
    with next(tmp_path.glob("lightning_logs/*/metrics.csv")).open(encoding="utf-8") as file:
        logged = list(csv.DictReader(file))

    def column(ending):
        (key,) = (key for key in logged[0] if key.endswith(ending))
        return {int(row["step"]): float(row[key]) for row in logged if row[key]}

    assert column("number") == {3: 3, 6: 6, 9: 9, 10: 10}
    assert column("/matrices") == pytest.approx({row["step"]: row["lr"] for row in read_rows(summary["run"])})
