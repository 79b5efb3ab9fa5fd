"""The program of a process that `supervise` starts."""

import os
import pickle
import signal
import sys
import threading
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

from gptlab.config.output import forgiving_output, show_messages
from gptlab.errors import GptlabError, Interrupted, one_line


def main(job_file: Path) -> int:
    threading.Thread(target=_exit_with_the_supervisor, daemon=True).start()
    show_messages()
    result: Any
    try:
        job, member = pickle.loads(job_file.read_bytes())
        with forgiving_output(to_stderr=False):
            result = job(member)
    except GptlabError as error:
        result = error.plain()
    except KeyboardInterrupt:
        result = Interrupted("interrupted.", signal.SIGINT)
    except Exception as error:
        traceback.print_exc()
        result = GptlabError(f"Rank {job_file.stem} raised {type(error).__name__}: {one_line(error)}.")
    job_file.with_suffix(".result").write_bytes(pickle.dumps(result))
    return result.exit_status if isinstance(result, GptlabError) else 0


def _exit_with_the_supervisor() -> None:
    with suppress(OSError):
        os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    status = main(Path(sys.argv[1]))
    sys.stderr.flush()
    os._exit(status)  # tearing a broken process group down can hang
