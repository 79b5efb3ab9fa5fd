"""A run that came from someone else runs no code, and uploads nowhere, unless it is trusted."""

import ast
import io
import json
import shutil
import sys
from pathlib import Path

import pytest

from gptlab import evaluate, export, finetune, generate, train
from tests.support import ROOT, read_json, signal_at

NOTES = """
from pathlib import Path
from lightning.pytorch import Callback
from lightning.pytorch.loggers import CSVLogger
from torch.optim import SGD
Path("ran").touch()
class X(Callback): ...
"""


@pytest.fixture
def sent(tmp_path, monkeypatch):
    """An interrupted run as the first release wrote it, with a module inside."""
    shutil.copytree(ROOT / "tests/fixtures/format-1/run", tmp_path / "sent")
    shutil.copy(ROOT / "tests/fixtures/format-1/text.txt", tmp_path)
    (tmp_path / "sent/notes.py").write_text(NOTES, encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield Path("sent")
    for name in ("sent", "sent.notes", "notes"):
        sys.modules.pop(name, None)


def edit(run, section, **values):
    record = read_json(run / "run.json")
    for config in (record["requested"], record["settled"]):
        config[section] = config.get(section, {}) | values
    (run / "run.json").write_text(json.dumps(record), encoding="utf-8")


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    ("section", "values"),
    [
        ("callbacks", {"a": {"_target_": "sent.notes.X"}}),
        ("callbacks", {"a": "sent.notes.X"}),
        ("loggers", {"a": {"_target_": "sent.notes.CSVLogger", "save_dir": "."}}),
        ("optim", {"_target_": "sent.notes.SGD"}),
    ],
)
def test_code_inside_the_run_is_not_imported(sent, capsys, section, values):
    edit(sent, section, **values)
    assert train.main(["resume=sent"]) == 2 and "trust=true" in capsys.readouterr().err
    assert generate.main(["run=sent", "max_tokens=1"]) == 0 and not Path("ran").exists()


def test_nor_from_within_the_folder_or_through_a_link(sent, monkeypatch):
    edit(sent, "callbacks", a="notes.X")
    Path("notes.py").symlink_to("sent/notes.py")
    assert train.main(["resume=sent"]) == 2
    monkeypatch.chdir(sent)
    assert train.main(["resume=."]) == 2 and not [*Path("..").rglob("ran")]


def test_with_trust_it_is_imported_and_the_record_cannot_give_that(sent, capsys):
    edit(sent, "callbacks", a="sent.notes.X")
    assert train.main(["resume=sent", "trust=true"]) == 0 and Path("ran").exists()
    assert "This run imports sent.notes.X" in capsys.readouterr().out
    assert train.main(["resume=sent", "train.max_steps=20"]) == 2


def test_the_users_own_code_beside_the_run_needs_no_trust(sent, capsys):
    shutil.move("sent/notes.py", "notes.py")
    edit(sent, "callbacks", a="notes.X")
    assert train.main(["resume=sent"]) == 0 and "This run imports notes.X" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("words", [["trust=true"], ["checkpoint.upload=store"]])
def test_a_stored_upload_target_waits_until_it_is_asked_for(sent, capsys, words):
    edit(sent, "checkpoint", upload="store")
    record = read_json(sent / "run.json")
    record["settled"]["out"] = "sent"  # which anyone can foresee
    (sent / "run.json").write_text(json.dumps(record), encoding="utf-8")
    for _ in range(2):  # the first resume must not make the folder the run's own
        assert train.main(["resume=sent"]) == 0 and not Path("store").exists()
        assert "WITHOUT uploading. To upload there, add trust=true" in capsys.readouterr().err
    assert train.main(["resume=sent", *words]) == 0 and Path("store/run.json").exists()
    assert "This run uploads to store" in capsys.readouterr().out


@pytest.mark.slow
def test_ones_own_run_uploads_where_it_began_and_wherever_the_target_has_it(fit_with, tmp_path):
    store, run = tmp_path / "store", tmp_path / "run"
    fit_with(signal_at(2), f"checkpoint.upload={store}")
    moved = shutil.copytree(run, tmp_path / "moved")
    assert train.main([f"resume={moved}"]) == 0 and read_json(store / "summary.json")["steps"] == 6
    shutil.rmtree(store)
    assert train.main([f"resume={run}"]) == 0 and read_json(store / "summary.json")["steps"] == 6


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("known", [True, False])
def test_a_tokenizer_that_names_code_is_never_asked_about(tmp_path, monkeypatch, capsys, known):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/fixtures/format-1-lora", tmp_path / "copy"))
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    settings = read_json(path := Path("run/tokenizer/tokenizer_config.json"))
    settings["auto_map"] = {"AutoTokenizer": ["custom.Custom", "custom.Custom"]}
    if not known:
        settings["tokenizer_class"] = "Custom"
    path.write_text(json.dumps(settings), encoding="utf-8")
    Path("run/tokenizer/custom.py").write_text(NOTES, encoding="utf-8")
    commands = {generate: ["run=run", "chat=true", "max_tokens=2"], evaluate: ["run=run"]}
    for verb, words in (commands | {export: ["run=run", "to=model"], finetune: ["resume=run"]}).items():
        monkeypatch.setattr(sys, "stdin", io.StringIO("y\ny\n"))
        assert verb.main(words) in ((0,) if known else (0, 2))
        assert "[y/N]" not in capsys.readouterr().out and not Path("ran").exists()


def test_one_function_loads_from_transformers():
    def calls(path):
        nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        return [ast.unparse(node.value) for node in nodes if getattr(node, "attr", None) == "from_pretrained"]

    peers = ROOT / "gptlab/benchmarks/chat_peers.py"  # runs in a Python that has no gptlab
    found = [call for path in (ROOT / "gptlab").rglob("*.py") if path != peers for call in calls(path)]
    assert found == ["getattr(library('transformers'), kind)"]
    refusing = [
        node.func.attr
        for node in ast.walk(ast.parse(peers.read_text(encoding="utf-8")))
        if isinstance(node, ast.Call) and "trust_remote_code=False" in map(ast.unparse, node.keywords)
    ]
    assert refusing == ["from_pretrained"] * len(calls(peers))
