"""Fork Python's child processes from a server that has done the imports, which take longer than a tiny run.

Each is still a process of its own, with its own state, streams, process group, signals and exit status. Three
kinds of test need a fresh interpreter instead: of what is imported, of a process's whole memory, and of a
variable that a library reads as it is imported.
"""

import atexit
import gc
import importlib
import importlib.util
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import contextmanager, suppress
from functools import cache
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import psutil

import gptlab

_IMPORTS = (
    *("gptlab.job", "gptlab.training.run", "gptlab.reporting.live", "gptlab.parallel.group"),
    *("torch.distributed.fsdp", "torch.distributed.pipelining", "torch.distributed.checkpoint"),
    *("torch.distributed.tensor.parallel", "torch._inductor.compile_fx", "matplotlib.figure"),
    *("transformers.trainer", "transformers.models.llama.modeling_llama", "peft", "datasets"),
    *("bitsandbytes", "trl.trainer.sft_trainer", "trl.trainer.dpo_trainer"),
)
FRESH_POPEN = subprocess.Popen
_FLAGS = ("-P", "-u")  # the interpreter's flags that a forked process can do without


class _Request(NamedTuple):
    words: list[str]  # after the interpreter and its flags
    safe_path: bool
    folder: Path
    environment: dict[str, str]
    process_group: int  # 0 for a new one


class Forked(subprocess.Popen):
    """Forks `python -m module`, `python -c code` and `python file.py`, and starts other commands as usual."""

    address = ""  # of the server
    _status_line = None

    def _execute_child(self, args, executable, preexec_fn, close_fds, pass_fds, cwd, env, *more):
        _, _, shell, *pipes, _, _, _, _, _, new_session, process_group = more
        words = [] if shell or isinstance(args, str | os.PathLike) else [os.fspath(word) for word in args]
        flags = [word for word in words[1:3] if word in _FLAGS]
        program = words[1 + len(flags) :]
        is_python = words[:1] == [sys.executable] and program and not (pass_fds or preexec_fn)
        if not (is_python and (program[0] in ("-m", "-c") or program[0].endswith(".py"))):
            return super()._execute_child(args, executable, preexec_fn, close_fds, pass_fds, cwd, env, *more)

        # A new group stands in for a new session, since the server's later children could not join that.
        group = 0 if new_session or process_group == 0 else os.getpgrp()
        environment = {name: os.fspath(value) for name, value in (os.environ if env is None else env).items()}
        stdin, _, _, stdout, _, stderr = pipes
        streams = [number if given == -1 else given for number, given in enumerate((stdin, stdout, stderr))]
        with socket.socket(socket.AF_UNIX) as line:
            line.connect(self.address)
            socket.send_fds(line, [b"."], streams)
            self._status_line = Connection(line.detach())
        self._status_line.send(
            _Request(program, "-P" in flags, Path(cwd or ".").resolve(), environment, group)
        )
        self.pid = self._status_line.recv()
        self._close_pipe_fds(*pipes)

    def poll(self):
        if self._status_line is None:
            return super().poll()
        with suppress(subprocess.TimeoutExpired):
            return self.wait(0)

    def wait(self, timeout=None):
        if self._status_line is None:
            return super().wait(timeout)
        if self.returncode is None:
            if not self._status_line.poll(timeout):
                raise subprocess.TimeoutExpired(self.args, timeout)
            self.returncode = self._status_line.recv()
        return self.returncode


@contextmanager
def forking():
    """Inside it, `subprocess` forks Python's processes, and so it does in those processes."""
    import torch

    if sys.platform != "linux" or torch.cuda.is_available():  # CUDA does not survive a fork
        yield
        return
    Forked.address = _start_server()
    with mock.patch.object(subprocess, "Popen", Forked):
        yield


def others_in_group(process):
    """All that a command with `start_new_session=True` has started, forked or not, the oldest first."""
    members = []
    for other in psutil.process_iter():
        with suppress(ProcessLookupError, psutil.NoSuchProcess):
            if other.pid != process.pid and os.getpgid(other.pid) == process.pid:
                members.append((other.create_time(), other.pid, other))
    return [member for _, _, member in sorted(members)]


@cache
def _start_server():
    """Its address. It has done its imports by now, so that they count against no run's time limit."""
    folder = tempfile.TemporaryDirectory(prefix="forking-")
    address = str(Path(folder.name, "socket"))
    command = [sys.executable, "-c", f"import {__name__}; {__name__}.serve({address!r})"]
    # Its children inherit Python's objects for these streams, which must not count on seeking.
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    server = subprocess.Popen(command, cwd=Path(__file__).parents[1], text=True, **pipes)
    atexit.register(folder.cleanup)
    atexit.register(server.communicate)  # which closes its input
    output = "".join(iter(lambda: server.stdout.readline().removesuffix("ready\n"), ""))
    assert Path(address).exists(), output
    return address


def serve(address):
    """Fork a process for each request, until the input is closed."""
    statuses = []
    atexit.register(_exit_at_once, statuses)  # before any other handler, so that it is the last to run
    gc.disable()
    for name in _IMPORTS:
        if importlib.util.find_spec(name.partition(".")[0]):
            importlib.import_module(name)
    gc.freeze()
    gc.enable()
    Forked.address, subprocess.Popen = address, Forked
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(address)
    listener.listen()
    print("ready", flush=True)
    while sys.stdin not in (readable := select.select([listener, sys.stdin], [], [], 0.2)[0]):
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG) != (0, 0):
                pass
        if readable:
            with listener.accept()[0] as line:
                if os.fork() == 0:
                    listener.close()
                    statuses.append(_run(_fork_and_report(line)))
                    return
    os._exit(0)


def _exit_at_once(statuses):
    """Taking all those modules apart would take most of a second. As in Python, an exception gives 1."""
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    except OSError:
        os._exit(120)  # Python's own status for that
    os._exit(statuses[0] if statuses else 1)


def _fork_and_report(line):
    """Returns only in the new process. Its parent stays, to send the id and then the exit status."""
    _, streams, _, _ = socket.recv_fds(line, 1, 3)
    with Connection(line.detach()) as connection:
        request = connection.recv()
        pid = os.fork()
        for number, stream in enumerate(streams):
            if pid == 0:
                os.dup2(stream, number)
            os.close(stream)
        with suppress(OSError):  # both set it, so that it holds before either goes on
            os.setpgid(pid, request.process_group)
        if pid == 0:
            return request
        with suppress(BrokenPipeError):  # the process that asked may have been killed
            connection.send(pid)
            connection.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    os._exit(0)


def _run(request):
    """Its exit status."""
    os.chdir(request.folder)
    os.environ.clear()
    os.environ.update(request.environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    paths = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    sys.path[:1] = paths if request.safe_path else [request.folder, *paths]
    gptlab.IMPORTED_AT = time.monotonic()
    warnings.filterwarnings("ignore", ".* found in sys.modules after import", RuntimeWarning)
    try:
        _interpret(request.words)
    except SystemExit as end:
        if not isinstance(end.code, int | None):
            raise
        return end.code or 0
    return 0


def _interpret(command):
    match command:
        case ["-m", module, *words]:
            sys.argv = ["-m", *words]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case ["-c", code, *words]:
            sys.argv = ["-c", *words]
            exec(code, vars(sys.modules["__main__"]))
        case [path, *_]:
            sys.argv = command
            runpy.run_path(path, run_name="__main__")
