"""The commands as a user types them."""

import os
import signal
import subprocess
import sys
import zipfile

import psutil
import pytest

from gptlab.benchmarks.contest import ask, gptlab_train
from tests.support import ROOT, TINY, read_json, read_rows

pytestmark = pytest.mark.slow


def python(*words, cwd, **environment):
    done = subprocess.run(
        [sys.executable, *words], cwd=cwd, capture_output=True, encoding="utf-8", env=os.environ | environment
    )
    assert done.returncode == 0, done.stderr
    return done


def test_the_wheel_carries_its_configs_and_trains_quietly_in_an_empty_folder(tmp_path):
    python("-m", "hatchling", "build", "-t", "wheel", "-d", str(tmp_path), cwd=ROOT)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    (work := tmp_path / "work").mkdir()
    site = {"cwd": work, "PYTHONPATH": str(tmp_path / "site")}
    found = python("-c", "from gptlab.config.compose import CONF_DIR; print(CONF_DIR)", **site).stdout
    assert found.strip() == str(tmp_path / "site/gptlab/conf")
    trained = python("-m", "gptlab.train", "experiment=smoke", **site)
    assert "Sample" in trained.stdout and trained.stderr == ""
    (run,) = work.glob("outputs/*/*")
    assert (run / "report.html").is_file()
    assert [path.name for path in work.iterdir()] == ["outputs"]
    assert python(
        "-m", "gptlab", "generate", f"run={run}", "prompt=def f(a, b=1):", **site
    ).stdout.startswith("def f(")


def test_the_signature_command_is_a_short_trial_without_its_card(tmp_path):
    done = python(
        "-m",
        "gptlab.train",
        "gpu=rtx4090",
        "model=gpt_medium",
        f"out={tmp_path}",
        cwd=ROOT,
        CUDA_VISIBLE_DEVICES="",
    )
    summary = read_json(tmp_path / "summary.json")
    for path in tmp_path.glob("checkpoints/*.ckpt"):  # gigabytes
        path.unlink()
    assert "WARNING: gpu=rtx4090 finds no RTX 4090" in done.stderr
    assert summary["trial"] and summary["status"] == "finished"
    assert summary["parameters"] > 300e6 and summary["peak_memory_bytes"] < 12 * 2**30


@pytest.mark.skipif(sys.platform == "win32", reason="signals a process group")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("sweep", [False, True])
@pytest.mark.usefixtures("forked_children")
def test_a_signal_to_the_whole_process_group_saves_and_sets_the_exit_status(
    tmp_path, text_file, number, sweep
):
    words = [*TINY, f"data.path={text_file}", f"out={tmp_path}", "train.max_steps=5000", "data.workers=1"]
    command = [sys.executable, "-m", "gptlab.train", *words, *(["-m", "train.seed=0,1"] if sweep else [])]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    with subprocess.Popen(command, cwd=ROOT, start_new_session=True, **pipes) as process:
        next(line for line in process.stdout if line.startswith("step"))
        os.killpg(process.pid, number)
        errors = process.communicate(timeout=120)[1]
    assert process.returncode == 128 + number and "Traceback" not in errors
    summary = read_json(tmp_path / ("0" if sweep else "") / "summary.json")
    assert summary["status"] == "interrupted" and summary["saved_step"] == summary["steps"]
    assert not (tmp_path / "1/run.json").exists()


def _started(*words):
    command = [sys.executable, "-m", "gptlab.train", *words]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    process = subprocess.Popen(command, cwd=ROOT, start_new_session=True, **pipes)
    next(line for line in process.stdout if line.startswith("step"))
    return process


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a worker who sent a signal")
@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP", "SIGUSR2"])
@pytest.mark.usefixtures("forked_children")
def test_a_signal_to_every_process_saves_even_if_nobody_reads_the_output(request, tmp_path, text_file, name):
    inherited = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under nohup, the run would rightly ignore it
    request.addfinalizer(lambda: signal.signal(signal.SIGHUP, inherited))
    words = [*TINY, f"data.path={text_file}", f"out={tmp_path}", "train.max_steps=5000", "train.val_every=1"]
    with _started(*words, "data.workers=2") as process:
        process.stdout.close()
        for member in (*psutil.Process(process.pid).children(), process):
            member.send_signal(getattr(signal, name))
        errors = process.stderr.read()
    summary = read_json(tmp_path / "summary.json")
    assert process.returncode == 128 + getattr(signal, name) and summary["saved_step"] == summary["steps"]
    assert f"gptlab.train resume={tmp_path}" in errors and "Traceback" not in errors


@pytest.mark.usefixtures("forked_children")
def test_a_time_limit_in_a_real_process_ends_with_the_rate_decayed(tmp_path, text_file):
    words = [*TINY, f"data.path={text_file}", f"out={tmp_path}", "train.max_steps=null", "train.max_time=10s"]
    ask(gptlab_train(*words))
    rows = read_rows(tmp_path)
    assert "val_loss" in rows[-1] and rows[-1]["lr"] < 0.5 * max(row["lr"] for row in rows)
    assert read_json(tmp_path / "summary.json")["saved_step"] == rows[-1]["step"]


def test_memory_is_flat_over_thousands_of_steps(tmp_path, text_file):
    small = ["model.n_layer=1", "model.d_model=16", "train.seq_len=8", "train.batch_size=2", "optim=adamw"]
    busy = ["train.max_steps=8000", "train.log_every=5", "train.val_every=500", "checkpoint.every_steps=100"]
    words = [*TINY, *small, *busy, "train.val_tokens=64", "train.sample_tokens=4", f"data.path={text_file}"]
    python("-m", "gptlab.train", *words, f"out={tmp_path}", cwd=ROOT)
    held = {row["step"]: row["memory_bytes"] for row in read_rows(tmp_path)}
    assert (held[8000] - held[2000]) / 6000 < 290  # bytes a step
