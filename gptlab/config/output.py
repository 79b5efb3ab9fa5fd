"""Where a command's messages go."""

import errno
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO

from gptlab.urls import redact


def show_messages() -> None:
    """Send the package's notices to stdout and its warnings to stderr."""
    logger = logging.getLogger("gptlab")
    logger.handlers = [_Terminal()]
    logger.setLevel(logging.INFO)
    logger.propagate = False
    # transformers imports torchao, and peft bitsandbytes. Both warn of kernels that are never used here.
    for name in ("torchao", "torch.utils._pytree", "bitsandbytes.backends.cpu.ops"):
        logging.getLogger(name).setLevel(logging.ERROR)
    for stream in (sys.stdout, sys.stderr):
        # A model's text can hold any character, and a legacy console cannot show them all.
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")


class _Terminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # The streams are looked up each time, since json=true and the progress bar replace them.
        if record.levelno >= logging.WARNING:
            print(f"WARNING: {redact(record.getMessage())}", file=sys.stderr, flush=True)
        else:
            print(redact(record.getMessage()), flush=True)


@contextmanager
def forgiving_output(*, to_stderr: bool) -> Iterator[None]:
    """Ctrl-C also ends `| tee`, and a terminal can close. Neither may stop a run from saving."""
    stdout, stderr = forgiving(sys.stderr if to_stderr else sys.stdout), forgiving(sys.stderr)
    with redirect_stdout(stdout), redirect_stderr(stderr):
        yield
        stdout.flush()


def forgiving(stream: TextIO) -> Any:
    return _Forgiving(stream)


class _Forgiving:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._shrug():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._shrug():
            self._stream.flush()

    @contextmanager
    def _shrug(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno != errno.ENOSPC:  # the reader is gone for good, and Python's last flush would fail
                with suppress(OSError):
                    os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
