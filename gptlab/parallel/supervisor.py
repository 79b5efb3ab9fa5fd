"""Start a rank for each device of this machine."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from gptlab import processes
from gptlab.errors import GptlabError
from gptlab.parallel.membership import Member


def run_ranks(job: Callable[[Member], dict[str, Any]], size: int, *, to_stderr: bool) -> dict[str, Any]:
    """Run `job` in a process for each device of this machine, and return rank zero's summary."""
    with tempfile.TemporaryDirectory(prefix="gptlab-") as folder:
        member = partial(
            Member, size=size, local_size=size, launcher="gptlab", store_file=str(Path(folder, "store"))
        )
        jobs = {f"Rank {rank}": partial(job, member(rank=rank, local_rank=rank)) for rank in range(size)}
        summary, signals = processes.supervise(jobs, to_stderr=to_stderr, process_group=True)
    processes.call_scheduler_handlers(signals)
    if isinstance(summary, GptlabError):
        raise summary
    # Whichever signal came, the ranks were sent SIGTERM.
    return summary | {"signal": signals[0]} if signals and "signal" in summary else summary


supervise = run_ranks  # shim
