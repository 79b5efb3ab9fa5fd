import csv
import os
import signal
import sys
from types import SimpleNamespace

import pytest

from gptlab import processes, train
from gptlab.config.compose import TRAIN, compose
from gptlab.runs.sweep_table import gather_rows, record_job, write_csv
from gptlab.training.run import fit
from tests.runs.quick_job import quick_job
from tests.support import ROOT, TINY, launched, read_json, signal_at

pytestmark = pytest.mark.slow  # each job is a process


def read_csv(folder):
    with (folder / "sweep.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    monkeypatch.setattr(train, "train", quick_job)
    return lambda *words: train.main(["-m", *words, f"out={tmp_path / 'a, b=c'}"])


def test_a_job_that_fails_is_a_row_with_its_cause_and_the_rest_run(sweep, tmp_path, capsys):
    assert sweep("train.seed=0,1,2,3,-1,5") == 0
    rows = read_csv(tmp_path / "a, b=c")
    assert [row["status"] for row in rows] == ["finished", *["failed"] * 4, "finished"]
    for row, cause in zip(
        rows[1:], ["a mistake", "ValueError: a fault", "killed", "at least 0"], strict=False
    ):
        assert cause in row["error"]
    assert [(row["best"], row["fastest"]) for row in (rows[0], rows[5])] == [
        ("true", "false"),
        ("false", "true"),
    ]
    assert len({rows[0]["steps"], rows[5]["steps"], str(os.getpid())}) == 3  # each in its own process
    table = capsys.readouterr().out.rpartition("train.seed ")[2]
    assert "best loss" in table and "failed: a mistake" in table


def test_commas_sweep_over_paths_and_a_name_never_becomes_a_formula(sweep, tmp_path):
    assert sweep("data.path=it's é.txt,=SUM(A1)") == 0
    assert [row["data.path"] for row in read_csv(tmp_path / "a, b=c")] == ["it's é.txt", "'=SUM(A1)"]


def test_a_job_files_list_is_swept_into_its_out(sweep, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.yaml").write_text("train.seed: [0, 5]\nout: a=b\nreport: false", encoding="utf-8")
    assert train.main(["-m", "job.yaml"]) == 0 and not (tmp_path / "a=b/report.html").exists()
    assert [row["train.seed"] for row in read_csv(tmp_path / "a=b")] == ["0", "5"]


def test_an_interrupted_job_ends_the_sweep(sweep, tmp_path):
    assert sweep("train.seed=0,4,5") == 130
    assert [row["status"] for row in read_csv(tmp_path / "a, b=c")] == ["finished", "interrupted"]


@pytest.mark.skipif(sys.platform == "win32", reason="has no SIGUSR2")
def test_a_job_saves_and_is_recorded_before_the_scheduler_requeues_it(sweep, tmp_path):
    seen = []

    def requeue(*_):
        seen.append([read_json(tmp_path / "a, b=c/0" / name) for name in ("summary.json", "job.json")])

    earlier = signal.signal(signal.SIGUSR2, requeue)
    try:
        assert sweep(f"train.seed={100 + signal.SIGUSR2},5") == 128 + signal.SIGUSR2
    finally:
        signal.signal(signal.SIGUSR2, earlier)
    ((summary, job),) = seen
    assert (summary["steps"], job["exit_status"]) == (1, 128 + signal.SIGUSR2)


@pytest.mark.skipif(sys.platform == "win32", reason="cannot send Ctrl-C to one process")
def test_on_windows_ctrl_c_does_not_terminate_the_job(sweep, tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "sys", SimpleNamespace(**vars(sys) | {"platform": "win32"}))
    monkeypatch.setattr(processes.subprocess.Popen, "terminate", processes.subprocess.Popen.kill)  # as there
    assert sweep(f"train.seed={100 + signal.SIGINT},5") == 130
    assert read_json(tmp_path / "a, b=c/0/summary.json")["status"] == "interrupted"


@pytest.mark.parametrize("name", ["0/job.json", "1", "multirun.yaml"])
def test_a_sweep_leaves_the_users_files_alone(sweep, tmp_path, name):
    mine = tmp_path / "a, b=c" / name
    mine.parent.mkdir(parents=True)
    mine.write_bytes(b"mine")
    before = sorted(tmp_path.rglob("*"))
    assert sweep("train.seed=0,5", "resume=auto") == 2
    assert mine.read_bytes() == b"mine" and sorted(tmp_path.rglob("*")) == before


def test_a_sweep_in_which_every_job_is_a_mistake_is_a_mistake(sweep):
    assert sweep("train.seed=1,-1") == 2


def test_a_sweep_that_cannot_start_leaves_its_folder_free(sweep):
    assert sweep("gpu=cpu,nothing") == 2
    assert sweep("gpu=cpu") == 0


@pytest.mark.usefixtures("forked_children")
def test_a_batch_size_sweep_shares_no_memory_peak(tmp_path, text_file):
    words = [
        *TINY,
        f"data.path={text_file}",
        "train.batch_size=auto",
        "train.seq_len=128",
        "train.max_steps=4",
    ]
    assert train.main(["-m", *words, "gpu.batch_size=512,16", f"out={tmp_path}"]) == 0
    large, small = read_csv(tmp_path)
    assert (int(large["tokens"]), int(small["tokens"])) == (4 * 512 * 128, 4 * 16 * 128)
    assert int(small["peak_memory_bytes"]) < int(large["peak_memory_bytes"]) - 10**8


def test_a_job_that_is_resumed_by_itself_brings_the_table_up_to_date(tmp_path, text_file):
    words = [*TINY, f"data.path={text_file}", f"out={tmp_path / '0'}"]
    fit(launched(compose(TRAIN, words)), [lambda _: signal_at(2)])
    record_job(tmp_path / "0", ["train.seed=0"], 143, "interrupted")
    write_csv(tmp_path, gather_rows(tmp_path))
    assert train.main([f"resume={tmp_path / '0'}", "report=false"]) == 0
    (row,) = read_csv(tmp_path)
    assert [row[key] for key in ("status", "steps", "exit_status", "error")] == ["finished", "6", "0", ""]
