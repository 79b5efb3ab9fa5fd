"""Real commands on several processes: faults, signals, sweeps, torchrun and SLURM."""

import json
import os
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from gptlab import train
from tests.forking import others_in_group
from tests.support import ROOT, TINY, read_json

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="signals and loopback"),
    pytest.mark.usefixtures("forked_children"),
]
TRAIN = (sys.executable, "-m", "gptlab.train")


@pytest.fixture
def words(tmp_path, text_file):
    return [*TINY, f"data.path={text_file}", f"out={tmp_path / 'run'}"]


def start(*command, **environment):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)} | environment
    return subprocess.Popen(command, cwd=ROOT, start_new_session=True, env=environment, **pipes)


def training(process):
    next(line for line in process.stdout if line.startswith("step"))
    return others_in_group(process)[:2]  # the ranks, which are older than their workers


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def assert_gone(processes):
    alive = psutil.wait_procs(processes, timeout=20)[1]
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


def slurm_tasks(*command):
    shared = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_NTASKS": "2", "SLURM_NNODES": "2", "SLURM_LOCALID": "0"}
    shared |= {"SLURM_NODELIST": "127.0.0.1", "MASTER_PORT": str(free_port())}
    return [start(*command, SLURM_PROCID=str(rank), **shared) for rank in range(2)]


def test_ctrl_c_saves_once_and_only_rank_0_speaks(words, tmp_path):
    with start(*TRAIN, *words, "parallel=fsdp", "train.max_steps=9000") as process:
        ranks = training(process)
        os.killpg(process.pid, signal.SIGINT)
        errors = process.communicate(timeout=120)[1]
    summary = read_json(tmp_path / "run/summary.json")
    assert process.returncode == 130 and summary["saved_step"] == summary["steps"]
    assert errors.count("Finishing this step") == errors.count("resume=") == 1 and "Traceback" not in errors
    assert_gone(ranks)


def test_a_schedulers_warning_to_the_command_saves_on_all_ranks(words, tmp_path):
    with start(*TRAIN, *words, "parallel=ddp", "train.max_steps=9000") as process:
        ranks = training(process)
        process.send_signal(signal.SIGUSR2)
        errors = process.communicate(timeout=120)[1]
    summary = read_json(tmp_path / "run/summary.json")
    assert process.returncode == 128 + signal.SIGUSR2 and summary["saved_step"] == summary["steps"], errors
    assert_gone(ranks)


@pytest.mark.parametrize("victim", [0, 1, "the command"])
def test_a_killed_process_ends_the_others_and_is_named(words, victim):
    with start(*TRAIN, *words, "parallel=ddp", "train.max_steps=9000", "data.workers=1") as process:
        ranks = training(process)
        everyone = others_in_group(process)
        (process if victim == "the command" else ranks[victim]).kill()
        errors = process.communicate(timeout=120)[1]
    if victim != "the command":
        assert process.returncode == 1 and f"Rank {victim} died of SIGKILL" in errors
        assert "Traceback" not in errors
    assert_gone(everyone)


RAISING = """
import os, sys
from gptlab import train
from gptlab.parallel import watch
from gptlab.training.module import LanguageModule
advance, watch.MISSED_BEATS, watch.GRACE_SECONDS = LanguageModule.advance, 3, 1
def failing(module, batch):
    if module.counters.step == 3 and module.group.rank == 1:
        {fault}
    advance(module, batch)
LanguageModule.advance = failing
sys.exit(train.main(sys.argv[1:]))
"""


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("raise ValueError('a loose cable')", "Rank 1 raised ValueError: a loose cable"),
        ("os.kill(os.getpid(), 19)", "Rank 1 has not answered"),  # SIGSTOP: as a machine that has vanished
    ],
)
def test_on_another_machine_a_rank_that_raises_or_vanishes_is_named(words, fault, cause):
    first, second = slurm_tasks(sys.executable, "-c", RAISING.format(fault=fault), *words, "parallel.nodes=2")
    try:
        errors = first.communicate(timeout=180)[1]
    finally:
        second.kill()
        second.communicate()
    assert first.returncode == 1 and cause in errors and "Traceback" not in errors


def test_two_torchrun_agents_train_the_run_of_one_process(words, tmp_path, run_train):
    agent = (sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1")
    meeting = ("--master-addr=127.0.0.1", f"--master-port={free_port()}")
    command = ("-m", "gptlab.train", *words, "parallel=fsdp", "parallel.nodes=2", "json=true")
    agents = [start(*agent, *meeting, f"--node-rank={node}", *command) for node in range(2)]
    outputs = [process.communicate(timeout=240) for process in agents]
    assert [process.returncode for process in agents] == [0, 0], outputs
    assert outputs[1][0] == "" and "2 machines of 1" in outputs[0][1]
    assert json.loads(outputs[0][0])["val_loss"] == pytest.approx(run_train()["val_loss"], abs=1e-4)


@pytest.mark.parametrize("launcher", ["basic", "submitit_local"])
def test_a_sweep_goes_over_device_counts(words, tmp_path, launcher):
    with start(
        *TRAIN, "-m", *words, "parallel.devices=2,1", f"hydra/launcher={launcher}", "json=true"
    ) as process:
        output, errors = process.communicate(timeout=400)
    assert process.returncode == 0, errors
    two, one = json.loads(output)["jobs"]
    assert two["val_loss"] == pytest.approx(one["val_loss"], abs=1e-4) and two["tokens"] == one["tokens"]
    assert read_json(tmp_path / "run/0/summary.json")["devices"] == 2


def test_a_time_limit_ends_all_ranks_at_the_same_step(words, tmp_path):
    clock = ("train.max_steps=null", "train.max_time=6s", "checkpoint.every_minutes=0.02")
    assert train.main([*words, "parallel.pipeline=2", *clock]) == 0
    summary = read_json(tmp_path / "run/summary.json")
    assert summary["saved_step"] == summary["steps"]
