"""Start a run's ranks, and find this process's place among them. Torch is imported only to count GPUs."""

import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from gptlab.config.compose import Request
from gptlab.config.schema import ParallelConfig, TrainConfig
from gptlab.errors import GptlabError, UserError
from gptlab.planning.layout import candidates, count_devices, wants_several
from gptlab.processes import call_scheduler_handlers, supervise


@dataclass(frozen=True, kw_only=True)
class Member:
    """This process's place among the ranks."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    launcher: str  # torchrun, SLURM or gptlab
    store_file: str | None = None  # where gptlab's own processes meet


def external_member(config: ParallelConfig) -> Member | None:
    """This process's place, if torchrun or srun started it as one of several."""
    env = os.environ
    if "RANK" in env and "MASTER_ADDR" in env:
        size, rank = int(env.get("WORLD_SIZE", 1)), int(env["RANK"])
        local_rank, local_size = int(env.get("LOCAL_RANK", 0)), int(env.get("LOCAL_WORLD_SIZE", 1))
        launcher = "torchrun"
    elif "SLURM_PROCID" in env:
        # A batch script has SLURM_NTASKS too, though it is one process until it calls srun.
        spans_nodes = config.nodes != "auto" and config.nodes > 1
        size = int(env.get("SLURM_STEP_NUM_TASKS", env.get("SLURM_NTASKS", 1) if spans_nodes else 1))
        nodes = int(env.get("SLURM_STEP_NUM_NODES", env.get("SLURM_NNODES", 1)))
        rank, local_rank = int(env["SLURM_PROCID"]), int(env.get("SLURM_LOCALID", 0))
        local_size, launcher = max(1, size // nodes), "SLURM"
    else:
        return None
    if size == 1:
        return None
    if size % local_size or local_rank >= local_size:
        raise UserError(
            f"{launcher} spread {size} processes unevenly. Start the same number on each machine."
        )
    return Member(rank=rank, size=size, local_rank=local_rank, local_size=local_size, launcher=launcher)


def as_launched(request: Request[TrainConfig], member: Member, typed: ParallelConfig) -> Request[TrainConfig]:
    """The request with the launcher's counts. `typed` is what the user gave, which must agree."""
    if member.launcher == "gptlab":
        return request
    counts = {"devices": member.local_size, "nodes": member.size // member.local_size}
    torchrun = member.launcher == "torchrun"
    flags = ("--nproc-per-node", "--nnodes") if torchrun else ("--ntasks-per-node", "--nodes")
    for (key, count), flag in zip(counts.items(), flags, strict=True):
        if (asked := getattr(typed, key)) not in ("auto", count):
            raise UserError(
                f"parallel.{key}={asked}, but {member.launcher} started {count}. "
                f"Give it {flag}={asked}, or drop the key."
            )
    parallel = replace(request.config.parallel, devices=counts["devices"], nodes=counts["nodes"])
    return replace(request, config=replace(request.config, parallel=parallel))


def processes_to_start(config: TrainConfig) -> int:
    """How many ranks to start on this machine. A run that needs no process group gives 0."""
    parallel, gpus = config.parallel, 0
    if parallel.nodes != "auto" and parallel.nodes > 1:
        raise UserError(
            f"parallel.nodes={parallel.nodes} needs a launcher. Use srun, or on each machine: torchrun "
            f"--nnodes={parallel.nodes} --nproc-per-node=gpu --rdzv-backend=c10d --rdzv-endpoint=HOST:29400 "
            "-m gptlab.train ... For one machine, give parallel.nodes=1."
        )
    if parallel.devices == "auto" and wants_several(parallel) and config.gpu.device != "cpu":
        import torch

        gpus = torch.cuda.device_count()
    layout = candidates(parallel, count_devices(parallel, gpus))[0]
    return 0 if layout.strategy == "single" else layout.devices


def run_ranks(job: Callable[[Member], dict[str, Any]], size: int, *, to_stderr: bool) -> dict[str, Any]:
    """Run `job` in a process for each device of this machine, and return rank zero's summary."""
    with tempfile.TemporaryDirectory(prefix="gptlab-") as folder:
        store = str(Path(folder, "store"))
        member = partial(Member, size=size, local_size=size, launcher="gptlab", store_file=store)
        jobs = {f"Rank {rank}": partial(job, member(rank=rank, local_rank=rank)) for rank in range(size)}
        summary, signals = supervise(jobs, to_stderr=to_stderr, process_group=True)
    call_scheduler_handlers(signals)
    if isinstance(summary, GptlabError):
        raise summary
    # Whichever signal came, the ranks were sent SIGTERM.
    return summary | {"signal": signals[0]} if signals and "signal" in summary else summary
