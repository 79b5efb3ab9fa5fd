"""Run a program for as long as this script's stdin stays open: `python tether.py PROGRAM WORD...`.

A process that is killed cannot end its children, but the system closes its pipes. So gptlab holds the other
end of stdin, and the program ends with gptlab however that ends. Only the standard library is imported.
"""

import ctypes
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

_PR_SET_PDEATHSIG = 1


def _die_with_parent() -> None:
    """Have Linux kill the program if this script is killed together with gptlab."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _kill_with_children(process: subprocess.Popen[bytes]) -> None:
    if sys.platform == "win32":
        subprocess.run(["taskkill", "/T", "/F", "/PID", str(process.pid)], capture_output=True)
    else:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)


def main(command: list[str]) -> int:
    process = subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        start_new_session=True,
        preexec_fn=_die_with_parent if sys.platform == "linux" else None,
    )

    def watch_stdin() -> None:
        os.read(0, 1)
        _kill_with_children(process)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: _kill_with_children(process))
    threading.Thread(target=watch_stdin, daemon=True).start()
    return process.wait()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
