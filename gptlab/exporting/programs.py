"""Other programs that an export runs. None outlives gptlab, and a server listens only on loopback."""

import json
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any
from urllib.error import HTTPError

HOST = "127.0.0.1"
_START_SECONDS, _REQUEST_SECONDS = 600, 1800
_TETHER = Path(__file__).with_name("tether.py")


class ProgramFailed(Exception):
    """Its message is the cause that the program gave, as a clause."""


def find(program: str) -> str | None:
    """Look on PATH, then beside this Python, since a conda environment need not be active."""
    return shutil.which(program) or shutil.which(program, path=Path(sys.executable).parent)


def try_newer(program: str, needed_release: str | None) -> str:
    """The remedy when a program fails on a file. Its own release is not asked: conda's llama.cpp gives 1."""
    if needed_release:
        return f"Try a newer {program} (this family needs {needed_release} or later)"
    return f"Try a newer {program}"


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return probe.getsockname()[1]


class Client:
    """A client for a JSON server on this machine. It bypasses any proxy."""

    def __init__(self, port: int, key: str = "none") -> None:
        self._address, self._key = f"http://{HOST}:{port}", key
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(self, path: str, **body: Any) -> Any:
        headers = {"Authorization": f"Bearer {self._key}", "Content-Type": "application/json"}
        request = urllib.request.Request(
            self._address + path, json.dumps(body).encode() if body else None, headers
        )
        try:
            with self._opener.open(request, timeout=_REQUEST_SECONDS) as response:
                return json.loads(response.read().decode("utf-8", errors="replace"))
        except HTTPError as error:
            with error:
                raise ProgramFailed(_cause(error.read())) from error


def run(command: Sequence[object], environment: Mapping[str, str] | None = None) -> None:
    with _tethered(command, environment) as (process, output):
        if process.wait():
            output.seek(0)
            raise ProgramFailed(_cause(output.read()))


@contextmanager
def started(
    command: Sequence[object], environment: Mapping[str, str], client: Client, health_path: str
) -> Iterator[None]:
    """Start a server, wait until it answers at `health_path`, and stop it when the block ends."""
    with _tethered(command, environment) as (process, output):
        if not _has_started(process, client, health_path):
            output.seek(0)
            raise ProgramFailed(_cause(output.read()))
        yield


@contextmanager
def _tethered(
    command: Sequence[object], environment: Mapping[str, str] | None
) -> Iterator[tuple[subprocess.Popen[bytes], IO[bytes]]]:
    """Leaving Popen's block closes the tether's stdin, and waits until it has ended the program."""
    with (
        tempfile.TemporaryFile() as output,
        subprocess.Popen(
            [sys.executable, "-I", "-S", str(_TETHER), *map(str, command)],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=environment,
            start_new_session=True,  # so that a signal to gptlab's whole group spares the tether
        ) as process,
    ):
        yield process, output


def _has_started(process: subprocess.Popen[bytes], client: Client, health_path: str) -> bool:
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError, ProgramFailed):
            client.ask(health_path)
            return True
        time.sleep(0.02)
    return False


def _cause(output: bytes) -> str:
    lines = output.decode("utf-8", errors="replace").strip().splitlines() or ["it gave no reason"]
    errors = [line for line in lines if any(word in line.lower() for word in ("error", "failed", "assert"))]
    return (errors[0] if errors else lines[-1]).strip().rstrip(".")[:300]
