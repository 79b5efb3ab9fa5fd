"""Child processes, and the signals that stop a run. Nothing here imports torch.

One supervisor runs both the ranks of a process group and the jobs of a sweep. It starts each in a fresh
interpreter, passes stop signals on, collects the results, and leaves no process behind.

torch's elastic launcher (`torch.distributed.elastic.multiprocessing`) does not fit. It ends every rank as
soon as one fails, before rank zero can write down why. On a signal it gives them a fixed time and then kills
them, however long the save takes, and it never restores the handlers that it replaces. It would also make a
sweep import torch merely to start its jobs.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import psutil

from gptlab.config.output import forgiving, forgiving_output, show_messages
from gptlab.errors import GptlabError, Interrupted, PeerFailed, one_line

T = TypeVar("T")

# Schedulers warn of a time limit with these: submitit sends SIGUSR2, and `sbatch --signal` often SIGUSR1.
_WARNINGS = () if sys.platform == "win32" else (signal.SIGUSR1, signal.SIGUSR2)
_HANG_UP = () if sys.platform == "win32" else (signal.SIGHUP,)
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, *_HANG_UP, *_WARNINGS)

# The time that the children get to write down what happened.
SECONDS_AFTER_FAILURE, SECONDS_AFTER_SECOND_CTRL_C = 15, 2


@contextmanager
def catching_stop_signals(on_signal: Callable[[list[int]], None]) -> Iterator[list[int]]:
    """Collect stop signals in a list, and call `on_signal` with that list after each.

    For example:

        with catching_stop_signals(announce) as received:
            while not received:
                step()
        save()
        call_scheduler_handlers(received)
    """
    received: list[int] = []

    def handler(number: int, _frame: object) -> None:
        received.append(number)
        on_signal(received)

    previous = {}
    if threading.current_thread() is threading.main_thread():  # no other may set a handler
        for number in STOP_SIGNALS:
            if not (number in _HANG_UP and signal.getsignal(number) == signal.SIG_IGN):  # as under nohup
                previous[number] = signal.signal(number, handler)
    try:
        yield received
    finally:
        for number, earlier in previous.items():
            signal.signal(number, signal.SIG_DFL if earlier is None else earlier)


def call_scheduler_handlers(received: list[int]) -> None:
    """Give the program's own handler its turn. submitit's requeues the job and exits, so save first."""
    for number in _WARNINGS:
        if number in received and callable(handler := signal.getsignal(number)):
            handler(number, None)


def supervise(
    jobs: Mapping[str, Callable[[], T]], *, to_stderr: bool, process_group: bool = False
) -> tuple[T | GptlabError, list[int]]:
    """Run each job in its own process. Return the first one's result or what went wrong, and any signals.

    The jobs are pickled, and messages use their names.

        result, signals = supervise({"The job": partial(train, request)}, to_stderr=False)
    """
    children: list[subprocess.Popen[bytes]] = []

    def ask_to_stop(_received: list[int]) -> None:
        # Send SIGTERM: a child may have had the terminal's Ctrl-C already, and after two it would not save.
        # On Windows `terminate` kills at once, and the console's Ctrl-C reaches them anyway.
        if sys.platform != "win32":
            for child in children:
                child.terminate()

    sys.stdout.flush()
    # With -P, a child can import exactly what this process can.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    with (
        tempfile.TemporaryDirectory(prefix="gptlab-") as folder,
        catching_stop_signals(ask_to_stop) as received,
    ):
        files = [Path(folder, f"{number}.job") for number in range(len(jobs))]
        try:
            for file, (name, job) in zip(files, jobs.items(), strict=True):
                file.write_bytes(pickle.dumps((name, job)))
                command = [sys.executable, "-P", "-m", __name__, str(file), str(os.getpid())]
                if process_group:
                    command.append("rank")
                output = 2 if to_stderr else None
                child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, env=environment)
                children.append(child)
            if received:  # while they were being started
                ask_to_stop(received)
            statuses = _wait(children, received)
        finally:
            _kill(children)
        results = [_result_of(file) for file in files]
    if not isinstance(results[0], GptlabError | _NoResult):
        return results[0], received
    ends = [_End(*end) for end in zip(jobs, results, statuses, strict=True)]
    return _failure(ends, received), received


def _wait(children: list[subprocess.Popen[bytes]], received: list[int]) -> list[int | None]:
    deadline = float("inf")
    while None in (statuses := [child.poll() for child in children]) and time.monotonic() < deadline:
        if any(statuses):
            deadline = min(deadline, time.monotonic() + SECONDS_AFTER_FAILURE)
        if received.count(signal.SIGINT) > 1:
            deadline = min(deadline, time.monotonic() + SECONDS_AFTER_SECOND_CTRL_C)
        time.sleep(0.05)
    return statuses


def _kill(children: list[subprocess.Popen[bytes]]) -> None:
    for child in children:
        if child.poll() is None:
            with suppress(psutil.Error):
                for descendant in psutil.Process(child.pid).children(recursive=True):
                    descendant.kill()
            child.kill()
        child.wait()


class _NoResult:
    """Stands for the result of a child that died. None would not do, since a job may return that."""


class _End(NamedTuple):
    """How a child ended."""

    name: str
    result: object
    status: int | None  # None if it had to be killed


def _result_of(job_file: Path) -> Any:
    with suppress(OSError, EOFError, pickle.UnpicklingError):
        return pickle.loads(job_file.with_suffix(".result").read_bytes())  # the folder is private
    return _NoResult()


def _failure(ends: list[_End], received: list[int]) -> GptlabError:
    """The first cause. When one rank fails the others do too, but they can only say that a peer did."""
    errors = [end.result for end in ends if isinstance(end.result, GptlabError)]
    if cause := next((error for error in errors if not isinstance(error, PeerFailed | Interrupted)), None):
        return cause
    if received:  # an interrupted job's own message says how to resume it
        told = (str(error) for error in errors if isinstance(error, Interrupted))
        return Interrupted(next(told, "interrupted."), received[0])
    for name, result, status in ends:
        if isinstance(result, Interrupted):
            return result
        if isinstance(result, _NoResult) and status:
            how = f"died of {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
            hint = ": it was killed, most likely for lack of memory" if status == -9 else ""
            others = " The others are stopped." if len(ends) > 1 else ""
            return GptlabError(f"{name} {how}{hint}.{others} {PeerFailed.REMEDY}")
    return errors[0] if errors else GptlabError(f"{ends[0].name} ended with no result. {PeerFailed.REMEDY}")


def _run_child(job_file: Path, supervisor_pid: int) -> int:
    threading.Thread(target=_exit_with, args=(supervisor_pid,), daemon=True).start()
    show_messages()
    name = "A child process"
    try:
        name, job = pickle.loads(job_file.read_bytes())
        with forgiving_output(to_stderr=False):
            result = job()
    except GptlabError as error:
        result = error.plain()
    except KeyboardInterrupt:
        result = Interrupted("interrupted.", signal.SIGINT)
    except Exception as error:
        traceback.print_exc(file=forgiving(sys.stderr))
        result = GptlabError(f"{name} raised {type(error).__name__}: {one_line(error)}.")
    job_file.with_suffix(".result").write_bytes(pickle.dumps(result))
    return result.exit_status if isinstance(result, GptlabError) else 0


def _exit_with(supervisor_pid: int) -> None:
    """A supervisor that is killed cannot end its children, so each watches it."""
    with suppress(psutil.NoSuchProcess):
        supervisor = psutil.Process(supervisor_pid)
        while supervisor.is_running() and supervisor.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    os._exit(1)


if __name__ == "__main__":
    exit_status = _run_child(Path(sys.argv[1]), int(sys.argv[2]))
    if sys.argv[3:] == ["rank"]:  # tearing a broken process group down can hang
        sys.stderr.flush()
        os._exit(exit_status)
    sys.exit(exit_status)
