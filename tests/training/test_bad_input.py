import os

import pytest

from gptlab import train
from tests.support import TINY


@pytest.mark.quick_cases(6)
@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["train.steps=3"], "Unknown key"),
        (["gpu.compile=fast"], "reduce-overhead"),
        (["data.path=tiny.text"], "Did you mean tiny.txt?"),
        (["data.path="], "is empty"),
        (["data.path=*.csv"], "matches no file"),
        (["data.mix=tiny.txt:1"], "cannot both be given"),
        (["data.path=null", "data.mix=tiny.txt"], "books/:3,code/:1"),
        (["data.path=null", "data.mix=tiny.txt:0"], "above 0"),
        (["data.path=empty.txt"], "too small"),
        (["data.path=empty.txt", "data.tokenizer=bpe"], "too small"),
        (["data.path=tiny.txt"], "Give a longer text"),
        (["data.max_tokens=10"], "Raise data.max_tokens"),
        (["data.val_path=empty.txt"], "data.val_path"),
        (["data.tokenizer=chars"], "Did you mean char?"),
        (["data.tokenizer=byte", "data.vocab_size=500"], "Drop data.vocab_size"),
        (["data.vocab_size=1e12"], "is too large"),
        (["model.n_head=3"], "does not divide"),
        (["train.sample_prompt=¿"], "train.sample_prompt"),
        (["gpu.memory_gb=0.1"], "is available"),
        (["out=tiny.txt"], "is a file"),
        (["out=tiny.txt/run"], "is a file"),
        (["out=" + "x" * 300], "Give another folder"),
    ],
)
def test_a_mistake_is_one_message_and_leaves_nothing_behind(
    tmp_path, text_file, monkeypatch, capsys, words, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tiny.txt").write_text("Too short.", encoding="utf-8")
    (tmp_path / "empty.txt").touch()
    assert train.main([*TINY, f"data.path={text_file}", *words]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert {path.name for path in tmp_path.iterdir()} == {"tiny.txt", "empty.txt"}


def test_a_folder_without_write_permission_is_refused(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may write anywhere
    assert train.main([*TINY, f"out={tmp_path / 'run'}"]) == 2
    assert "permission denied" in capsys.readouterr().err


@pytest.mark.parametrize("flags", [[], ["-m"]])
def test_a_run_is_never_overwritten(trained_run, capsys, flags):
    def contents():
        return {path: path.read_bytes() for path in trained_run.rglob("*") if path.is_file()}

    before = contents()
    assert train.main([*flags, *TINY, f"out={trained_run}"]) == 2
    assert "already holds a run" in capsys.readouterr().err
    assert contents() == before
