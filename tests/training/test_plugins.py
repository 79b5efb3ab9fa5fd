import csv
from typing import ClassVar

import pytest
from lightning.pytorch import Callback

from gptlab import train
from tests.support import TINY, read_rows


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
        "train.max_steps=50", "train.val_every=2", *(f"+callbacks.stop.{own}" for own in stop)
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
