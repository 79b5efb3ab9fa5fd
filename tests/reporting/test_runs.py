"""`gptlab runs`"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from gptlab import api
from gptlab.__main__ import main
from gptlab.runs.folder import RunFolder
from tests.reporting.support import FIXTURES, edit_json, finished_fine_tune, mail_side
from tests.support import ROOT


@pytest.fixture
def outputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    finished_fine_tune(Path("outputs/mail"), held_out=mail_side(9, 1), test=mail_side(29, 1))
    for name, fixture in (("sweep/10", "format-2-dpo"), ("sweep/2", "format-1")):
        shutil.copytree(FIXTURES / fixture / "run", f"outputs/{name}")
    return Path("outputs")


def listed(capsys, *words):
    assert main(["runs", *words, "json=true"]) == 0
    printed = capsys.readouterr()
    return {Path(run["run"]).name: run for run in json.loads(printed.out)["runs"]}, printed.err


def test_each_run_has_its_kind_base_data_status_progress_and_result(outputs, capsys):
    before = sorted(outputs.rglob("*"))
    assert main(["runs"]) == 0 and sorted(outputs.rglob("*")) == before
    lines = [" ".join(line.split()[1:]) for line in capsys.readouterr().out.splitlines()]
    assert lines == [
        "kind base data status progress result",
        "finetune (sft, lora) ../format-1-lora/base sheet.jsonl finished 4 steps "
        "held-out match 90%, test match 97%",
        "pretrain text.txt interrupted 42%, step 5 validation loss 3.3069",
        "finetune (dpo, lora) ../format-1-lora/base preferences.jsonl interrupted 33%, step 4 "
        "preference accuracy 100%",
    ]


def test_a_running_one_is_told_from_one_that_crashed(outputs, capsys):
    (outputs / "sweep/2/summary.json").unlink()
    with (outputs / "sweep/2/metrics.jsonl").open("a", encoding="utf-8") as file:
        file.write('{"step": 9, "val_loss": 2.5}\n{"step": 10, "tra')
    with RunFolder(outputs / "sweep/2").locked():
        runs, _ = listed(capsys, "outputs/sweep")
    assert list(runs) == ["2", "10"]
    assert [runs["2"][key] for key in ("status", "steps", "progress", "val_loss")] == [
        "in progress",
        9,
        0.75,
        2.5,
    ]
    assert api.runs(folder="outputs/sweep")["runs"][0]["status"] == "crashed"


def test_damaged_and_newer_runs_do_not_spoil_the_list(outputs, capsys):
    (outputs / "sweep/2/run.json").write_text("{", encoding="utf-8")
    edit_json(outputs / "sweep/10/run.json", format_version=99)
    (outputs / "again").symlink_to(".")
    runs, warning = listed(capsys)
    assert len(runs) == 3 and runs["mail"]["val_match"] == 0.9
    assert (runs["2"]["kind"], runs["2"]["status"]) == (
        None,
        "interrupted",
    ) and "run.json is damaged" in warning
    assert runs["10"]["status"] == "unknown" and "Upgrade gptlab" in runs["10"]["error"]


def test_an_empty_folder_is_no_mistake_but_a_missing_one_is(tmp_path, capsys):
    assert main(["runs", str(tmp_path)]) == 0 and "There is no run" in capsys.readouterr().out
    assert main(["runs", str(tmp_path / "a")]) == 2 and "is not a folder" in capsys.readouterr().err
    assert main(["runs", "a", "b"]) == 2 and "one folder" in capsys.readouterr().err


@pytest.mark.slow
def test_listing_imports_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "gptlab.runs", str(FIXTURES)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "format-2-dpo" in done.stdout and "hydra" in imported and not imported & {"torch", "matplotlib"}
