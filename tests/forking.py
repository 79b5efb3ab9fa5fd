"""Fork gptlab's child processes from a server that has done the imports, which take longer than a tiny run.

Each is still a process of its own, with its own state, signals and exit status. A test of start-up, of a
process's memory, or of what a parent and its children are to each other needs a fresh interpreter instead.
"""

import gc
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from multiprocessing.connection import Connection
from types import SimpleNamespace
from unittest import mock

import torch

import gptlab
from gptlab import processes
from gptlab.benchmarks import contest

# A process has one such server, so the suite of faults forks from this one too.
_IMPORTS = ["gptlab.benchmarks.faults", "gptlab.job", "gptlab.reporting.live", "transformers.trainer", "peft"]


class Forked:
    """As much of `subprocess.Popen` as gptlab uses, for a command of the form `python -m module ...`."""

    def __init__(self, command, *, env, stdout=None, stderr=None, stdin=subprocess.DEVNULL):
        assert command[0] == sys.executable and stdin == subprocess.DEVNULL
        # A connection can carry any descriptor to the new process.
        with Connection(os.dup(stdout or 1)) as output, Connection(os.dup(stderr or 2)) as errors:
            arguments = (command[command.index("-m") + 1 :], dict(env), output, errors)
            self._process = multiprocessing.get_context("forkserver").Process(target=_main, args=arguments)
            self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self):
        self._process.join()
        return self.poll()

    def terminate(self):
        self._process.terminate()

    def kill(self):
        self._process.kill()


def _main(words, environment, output, errors):
    gc.freeze()
    os.dup2(output.fileno(), 1)
    os.dup2(errors.fileno(), 2)
    os.environ.clear()
    os.environ.update(environment)
    gptlab.IMPORTED_AT, sys.argv = time.monotonic(), words
    runpy.run_module(words[0], run_name="__main__", alter_sys=True)


def _run(command, *, env, capture_output, encoding, errors):
    assert capture_output
    with (
        tempfile.TemporaryFile("w+", encoding=encoding, errors=errors) as stdout,
        tempfile.TemporaryFile("w+", encoding=encoding, errors=errors) as stderr,
    ):
        child = Forked(command, env=env, stdout=stdout.fileno(), stderr=stderr.fileno())
        try:
            status = child.wait()
        finally:
            child.kill()
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(command, status, stdout.read(), stderr.read())


@contextmanager
def forking():
    """Inside it, ranks, the jobs of a sweep and the contestants of a benchmark are forked."""
    if sys.platform != "linux" or torch.cuda.is_available():  # CUDA does not survive a fork
        yield
        return
    multiprocessing.set_forkserver_preload(_IMPORTS)
    first = multiprocessing.get_context("forkserver").Process()  # so that no run's time includes the imports
    first.start()
    first.join()
    stand_in = SimpleNamespace(Popen=Forked, run=_run, DEVNULL=subprocess.DEVNULL)
    with (
        mock.patch.object(processes, "subprocess", stand_in),
        mock.patch.object(contest, "subprocess", stand_in),
    ):
        yield
