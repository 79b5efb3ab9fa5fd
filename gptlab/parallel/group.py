"""The process group of one run: how its ranks meet, and what their hosts tell each other."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from gptlab.config.schema import GpuConfig
from gptlab.errors import UserError
from gptlab.parallel.launcher import Member
from gptlab.parallel.watch import Watch

log = logging.getLogger(__name__)

T = TypeVar("T")

# The others wait while rank 0 prepares a corpus. A rank that is gone is noticed by `Watch`, not by this.
PATIENCE = timedelta(days=2)
_MEETING = timedelta(minutes=10)


class ProcessGroup:
    """One process alone."""

    rank, size, local_size = 0, 1, 1

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def max(self, *values: float) -> list[float]:
        """Each value's maximum over the ranks. It does not wait for the devices."""
        return list(values)

    def broadcast(self, value: T) -> T:
        """Rank 0's value."""
        return value

    def gather(self, value: T) -> list[T]:
        return [value]

    def explain(self, error: Exception) -> Exception:
        return error


ALONE = ProcessGroup()


class Ranks(ProcessGroup):
    def __init__(self, member: Member, device: torch.device, watch: Watch) -> None:
        self.rank, self.size, self.local_size = member.rank, member.size, member.local_size
        self.device, self._watch = device, watch
        self.hosts = self.new_host_group()

    @staticmethod
    def new_host_group() -> dist.ProcessGroup:
        return dist.new_group(backend="gloo", timeout=PATIENCE)

    def max(self, *values: float) -> list[float]:
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self.hosts)
        return tensor.tolist()

    def broadcast(self, value: T) -> T:
        box = [value]
        dist.broadcast_object_list(box, 0, self.hosts)
        return box[0]

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self.hosts)
        return values

    def explain(self, error: Exception) -> Exception:
        return self._watch.explain(error)


@contextmanager
def joined(member: Member, gpu: GpuConfig) -> Iterator[Ranks]:
    """Join the process group. Inside, only rank 0 prints."""
    device, store = _choose_device(member, gpu), _meet(member)
    if member.rank:
        logging.getLogger("gptlab").setLevel(logging.ERROR)
    dist.init_process_group(
        backend := backend_for(device),
        store=dist.PrefixStore("group", store),
        rank=member.rank,
        world_size=member.size,
        timeout=PATIENCE,
        device_id=device if backend == "nccl" else None,
    )
    # A separate connection, since one that is waiting for a key serves nobody else.
    connection = store.clone()  # type: ignore[attr-defined]
    watch = Watch(dist.PrefixStore("watch", connection), member.rank, member.size)
    try:
        with ExitStack() as stack:
            if member.rank:
                nowhere = stack.enter_context(Path(os.devnull).open("w", encoding="utf-8"))
                os.dup2(stack.enter_context(redirect_stdout(nowhere)).fileno(), 1)
            yield Ranks(member, device, watch)
    except Exception as error:
        if (explained := watch.explain(error)) is error:
            raise
        raise explained from None
    finally:
        watch.stop()
    dist.destroy_process_group()


def backend_for(device: torch.device) -> str:
    if device.type == "cuda" and dist.is_nccl_available():
        return "nccl"
    if device.type == "cuda":
        log.warning(
            "This PyTorch has no NCCL, so the GPUs use gloo, which is slower. Linux and WSL have NCCL."
        )
    return "gloo"


def _choose_device(member: Member, gpu: GpuConfig) -> torch.device:
    gpus = 0 if gpu.device == "cpu" else torch.cuda.device_count()
    if "OMP_NUM_THREADS" not in os.environ and (member.launcher == "gptlab" or not gpus):
        torch.set_num_threads(max(1, torch.get_num_threads() // member.local_size))
    if not gpus:
        return torch.device("cpu")
    one_each = gpus == 1 and member.launcher == "SLURM"  # which can show each task only its card
    if gpus < member.local_size and not one_each:
        found = "1 GPU" if gpus == 1 else f"{gpus} GPUs"
        raise UserError(
            f"The run has {member.local_size} processes on a machine with {found}. "
            f"Give parallel.devices={gpus}, or gpu=cpu."
        )
    device = torch.device("cuda", member.local_rank % gpus)
    torch.cuda.set_device(device)
    return device


def _meet(member: Member) -> dist.Store:
    if member.store_file:
        if sys.platform == "linux":  # or gloo would listen on the address that the host's name resolves to
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        return dist.FileStore(member.store_file)
    if member.launcher == "SLURM":
        from lightning.fabric.plugins.environments import SLURMEnvironment

        # Made in the usual way, it would refuse `srun --ntasks`, which is fine here.
        slurm = object.__new__(SLURMEnvironment)
        os.environ.update(MASTER_ADDR=slurm.main_address, MASTER_PORT=str(slurm.main_port))
    store = next(dist.rendezvous("env://", member.rank, member.size, timeout=_MEETING))[0]
    # torchrun keeps its store when it restarts the ranks, with the last attempt's fault in it.
    return dist.PrefixStore(f"gptlab/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
