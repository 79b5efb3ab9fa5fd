"""Where a command's messages go. Data, names and stored files end up in them, so all is shown as text."""

import errno
import logging
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO

from gptlab.errors import printable
from gptlab.urls import redact

# How tqdm, which shows libraries' downloads on stderr, begins a write: back to the line's start, or up.
_REDRAW = re.compile(r"\r|(\x1b\[A)+\Z")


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
        message = printable(redact(record.getMessage()))
        if record.levelno >= logging.WARNING:
            print(f"WARNING: {message}", file=sys.stderr, flush=True)
        else:
            print(message, flush=True)


@contextmanager
def forgiving_output(*, to_stderr: bool) -> Iterator[None]:
    """Within the block, whatever is printed stays text, and a reader that has gone is no error."""
    stdout = forgiving(sys.stderr if to_stderr else sys.stdout)
    with redirect_stdout(stdout), redirect_stderr(forgiving(sys.stderr, redraws=True)):
        yield
        stdout.flush()


def forgiving(stream: TextIO, *, redraws: bool = False) -> Any:
    return _TextOnly(stream, redraws=redraws)


def verbatim(stream: TextIO) -> TextIO:
    """The stream beneath, which passes control characters on."""
    return getattr(stream, "rich_proxied_file", stream)


class _Forgiving:
    """Ctrl-C also ends `| tee`, and a terminal can close. Neither may stop a run from saving."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._ignoring_errors(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._ignoring_errors(self._stream.flush)

    def _ignoring_errors(self, act: Callable[..., object], *arguments: str) -> None:
        try:
            act(*arguments)
        except OSError as error:
            if error.errno != errno.ENOSPC:  # the reader is gone for good, and Python's last flush would fail
                with suppress(OSError):
                    os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())


class _TextOnly(_Forgiving):
    def __init__(self, stream: TextIO, *, redraws: bool) -> None:
        super().__init__(stream)
        self._redraws = redraws
        self.rich_proxied_file = _Forgiving(verbatim(stream))  # a rich Console draws on this attribute

    def write(self, text: str) -> int:
        kept = redraw.end() if self._redraws and (redraw := _REDRAW.match(text)) else 0
        super().write(text[:kept] + printable(text[kept:]))
        return len(text)
