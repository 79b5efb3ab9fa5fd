import errno
import os
import threading
import time
from pathlib import Path

import pytest
import torch

from gptlab import generate, train
from gptlab.errors import UserError
from gptlab.runs import checkpoints, saver
from gptlab.runs.checkpoints import read_checkpoint, write_checkpoint
from gptlab.runs.folder import claim_out
from gptlab.runs.index import CheckpointIndex, Entry
from gptlab.runs.journal import Journal
from gptlab.runs.loading import load_checkpoint
from tests.support import At, read_json, saved_steps


@pytest.fixture(autouse=True)
def _quick_retries(monkeypatch):
    monkeypatch.setattr(saver, "RETRY_SECONDS", (0.01, 0.01))


@pytest.fixture
def disk(monkeypatch):
    """While `disk.full` is set, a checkpoint's write fails half way."""
    write = checkpoints._Hashing.write

    def failing(self, content):
        if write.full and self._file.tell():
            self.error = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            write.failed.set()
            raise self.error
        return write(self, content)

    monkeypatch.setattr(write, "full", False, raising=False)
    monkeypatch.setattr(write, "failed", threading.Event(), raising=False)
    monkeypatch.setattr(checkpoints._Hashing, "write", failing)
    return write


@pytest.mark.parametrize(("keep", "steps"), [(0, [2, 5]), (1, [2, 5]), (2, [2, 4, 5]), (9, [1, 2, 3, 4, 5])])
def test_the_latest_the_best_and_the_newest_few_are_kept(tmp_path, keep, steps):
    index = CheckpointIndex(tmp_path)
    for step, loss in enumerate([3.0, 1.0, None, 2.0, 2.5], start=1):
        index.path_for(step).touch()
        index.add(Entry(step, index.path_for(step).name, loss), keep=keep)
    assert sorted(tmp_path.glob("*.ckpt")) == [index.path_for(step) for step in steps]
    reopened = CheckpointIndex(tmp_path)
    assert (reopened.best.step, reopened.latest.step) == (2, 5)


def test_a_checkpoint_holds_the_training_state_and_loads_without_pickled_code(trained_run):
    latest = CheckpointIndex(trained_run / "checkpoints").latest
    checkpoint = torch.load(trained_run / "checkpoints" / latest.file, weights_only=True)
    progress = checkpoint["gptlab"]["progress"]
    assert (checkpoint["global_step"], progress["step"], progress["sequences"]) == (60, 60, 480)
    assert progress["val_loss"] == read_json(trained_run / "summary.json")["val_loss"]
    assert len(checkpoint["optimizer_states"][0]["state"]) == len(checkpoint["state_dict"])
    assert len(latest.sha256) == 64


class _Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"gptlab": {"format_version": 99}}, "Upgrade gptlab"),
        ({"weights": 1}, "not written by gptlab"),
        ({"gptlab": {"format_version": 1}, "code": _Trap()}, "damaged"),
    ],
)
@pytest.mark.parametrize("name", ["x.ckpt", "x.ckpt.zst"])
def test_a_foreign_checkpoint_is_refused_and_its_code_never_runs(
    tmp_path, monkeypatch, content, message, name
):
    monkeypatch.chdir(tmp_path)
    write_checkpoint(content, tmp_path / name)
    with pytest.raises(UserError, match=message):
        read_checkpoint(tmp_path / name)
    assert not Path("sprung").exists()


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("compress", ["false", "true"])
@pytest.mark.parametrize("damage", ["truncated", "altered", "deleted", "altered, with the index lost"])
def test_a_damaged_latest_falls_back_to_the_one_before(run_train, capsys, damage, compress):
    summary = run_train("checkpoint.every_steps=2", f"checkpoint.compress={compress}", "model.dropout=0.1")
    index = CheckpointIndex(Path(summary["run"], "checkpoints"))
    path = index.folder / index.latest.file
    content = bytearray(path.read_bytes())
    for at in range(len(content) // 2, len(content) // 2 + 200):
        content[at] ^= 1
    path.write_bytes(content[:100] if damage == "truncated" else content)
    if damage == "deleted":
        path.unlink()
    if "index" in damage:
        (index.folder / "index.json").write_text("{", encoding="utf-8")
    assert generate.main([f"run={summary['run']}", "max_tokens=1"]) == 0
    assert "Falling back to step 4" in capsys.readouterr().err
    assert train.main([f"resume={summary['run']}"]) == 0
    assert "Falling back to step 4" in capsys.readouterr().err
    assert read_json(Path(summary["run"], "summary.json"))["val_loss"] == summary["val_loss"]
    assert load_checkpoint(CheckpointIndex(index.folder))[0].step == 6


def test_a_save_in_the_background_holds_the_weights_of_its_own_step(fit_with, tmp_path, monkeypatch):
    written, release, seen = saver.write_checkpoint, threading.Event(), {}

    def slow(*arguments):
        assert release.wait(30)
        return written(*arguments)

    def look(module):
        if module.counters.step == 3:
            seen["weights"] = module.model.embedding.weight.detach().clone()
        else:  # training has gone on for two steps while the save is held up
            seen["files"] = list(tmp_path.glob("run/checkpoints/*.ckpt"))
            release.set()

    monkeypatch.setattr(saver, "write_checkpoint", slow)
    fit_with(At([4, 6], look), "checkpoint.every_steps=3")
    saved = read_checkpoint(tmp_path / "run/checkpoints/step-00000003.ckpt")
    assert seen["files"] == [] and saved["state_dict"]["model.embedding.weight"].equal(seen["weights"])


def test_a_full_disk_is_reported_at_once_and_the_save_is_tried_again(fit_with, tmp_path, disk, caplog):
    def act(module):
        disk.full = module.counters.step == 0
        if not disk.full:
            deadline = time.monotonic() + 30
            while not (tmp_path / "run/checkpoints/index.json").exists() and time.monotonic() < deadline:
                time.sleep(0.01)

    class Acts(At):
        def on_train_batch_start(self, trainer, module, *_):
            assert module.counters.step != 3 or disk.failed.wait(30)

    summary = fit_with(Acts([1, 4], act), "checkpoint.every_steps=3")
    assert "No space left" in caplog.text and "saved after all" in caplog.text
    assert summary["status"] == "finished" and saved_steps(summary["run"]) == [3, 6]


@pytest.mark.slow
def test_a_failed_last_save_fails_the_run_and_harms_no_checkpoint(run_train, disk, capsys):
    run = Path(run_train("train.max_steps=2")["run"])
    disk.full = True
    assert train.main([f"resume={run}", "train.max_steps=6", "checkpoint.every_steps=2"]) == 1
    assert "The latest checkpoint is of step 2" in capsys.readouterr().err
    assert read_json(run / "summary.json")["status"] == "failed"
    assert {path.name for path in (run / "checkpoints").iterdir()} == {"index.json", "step-00000002.ckpt"}
    disk.full = False
    assert train.main([f"resume={run}"]) == 0 and saved_steps(run) == [4, 6]


def test_rows_that_met_a_full_disk_are_written_whole_when_there_is_room(tmp_path, caplog):
    class Cramped:
        room, content, closed = 5, b"", False

        def write(self, content):
            if not self.room:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            taken = bytes(content[: self.room])
            self.room, self.content = self.room - len(taken), self.content + taken
            return len(taken)

    journal = Journal(tmp_path / "rows")
    journal.close()
    journal._file = file = Cramped()
    for step in (1, 2, 3):
        if step == 3:
            file.room += 100
        journal.write_row({"step": step})
    assert file.content == b'{"step": 1}\n{"step": 2}\n{"step": 3}\n'
    assert caplog.text.count("No space left") == 1


def test_runs_started_in_the_same_second_get_their_own_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert len({claim_out(None) for _ in range(5)}) == 5
