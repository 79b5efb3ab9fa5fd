"""Start a process for each device of this machine, pass signals on to them, and leave none behind."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from gptlab.errors import GptlabError, Interrupted, PeerFailed
from gptlab.parallel.membership import Member

GRACE_SECONDS = 15  # for the others to write down what happened, once one has failed


def supervise(job: Callable[[Member], dict[str, Any]], size: int, *, to_stderr: bool) -> dict[str, Any]:
    """Rank 0's result. `job` is pickled."""
    sys.stdout.flush()
    ranks: list[subprocess.Popen[bytes]] = []
    with tempfile.TemporaryDirectory(prefix="gptlab-") as name, _passing_signals_on(ranks) as received:
        folder = Path(name)
        try:
            for rank in range(size):
                member = Member(
                    rank=rank,
                    size=size,
                    local_rank=rank,
                    local_size=size,
                    launcher="gptlab",
                    store_file=str(folder / "store"),
                )
                (folder / f"{rank}.job").write_bytes(pickle.dumps((job, member)))
                ranks.append(
                    subprocess.Popen(
                        [sys.executable, "-m", "gptlab.parallel.rank", str(folder / f"{rank}.job")],
                        stdin=subprocess.PIPE,  # whose end tells a rank that this process is gone
                        stdout=2 if to_stderr else None,
                        env=_environment(size),
                    )
                )
            statuses = _wait(ranks, received)
        finally:
            _kill(ranks)
        results = [_read(folder / f"{rank}.result") for rank in range(size)]
    return _outcome(results, statuses, received)


def _environment(size: int) -> dict[str, str]:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    cores = min(cores, psutil.cpu_count(logical=False) or cores)
    own = {"OMP_NUM_THREADS": str(max(1, cores // size))}
    if sys.platform == "linux":  # or gloo would listen on the address that the host's name resolves to
        own["GLOO_SOCKET_IFNAME"] = "lo"
    return own | dict(os.environ)


@contextmanager
def _passing_signals_on(ranks: list[subprocess.Popen[bytes]]) -> Iterator[list[int]]:
    received: list[int] = []

    def on_signal(number: int, _frame: object) -> None:
        received.append(number)
        # As SIGTERM, since they may have had the terminal's Ctrl-C as well, and two would not save.
        # On Windows that would kill them, and Ctrl-C reaches them anyway.
        for process in ranks if sys.platform != "win32" else ():
            process.terminate()

    numbers = [signal.SIGINT, signal.SIGTERM] if threading.current_thread() is threading.main_thread() else []
    if numbers and sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    previous = {number: signal.signal(number, on_signal) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _wait(ranks: list[subprocess.Popen[bytes]], received: list[int]) -> list[int | None]:
    deadline = float("inf")
    while None in (statuses := [process.poll() for process in ranks]):
        if any(statuses):
            deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        if time.monotonic() > deadline or received.count(signal.SIGINT) > 1:
            break
        time.sleep(0.05)
    return statuses


def _kill(ranks: list[subprocess.Popen[bytes]]) -> None:
    for process in ranks:
        if process.poll() is None:
            with suppress(psutil.Error):
                for child in psutil.Process(process.pid).children(recursive=True):
                    child.kill()
            process.kill()
        process.communicate()


def _read(path: Path) -> Any:
    with suppress(OSError, EOFError, pickle.UnpicklingError):
        return pickle.loads(path.read_bytes())  # from this run's own process, in a private folder
    return None


def _outcome(results: list[Any], statuses: list[int | None], received: list[int]) -> dict[str, Any]:
    if isinstance(summary := results[0], dict):
        return summary | ({"signal": received[0]} if received and "signal" in summary else {})
    errors = [result for result in results if isinstance(result, GptlabError)]
    if cause := next((error for error in errors if not isinstance(error, PeerFailed | Interrupted)), None):
        raise cause
    if received:
        raise Interrupted("interrupted.", received[0])
    for rank, (result, status) in enumerate(zip(results, statuses, strict=True)):
        if isinstance(result, Interrupted):
            raise result
        if result is None and status:
            how = f"died of {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
            hint = ", which often means a lack of memory" if status == -9 else ""
            raise GptlabError(f"Rank {rank} {how}{hint}. The others are stopped. {PeerFailed.REMEDY}")
    raise errors[0] if errors else GptlabError(f"The ranks ended with no result. {PeerFailed.REMEDY}")
