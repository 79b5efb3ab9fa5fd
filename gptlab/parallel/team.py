"""The ranks of one run, and the little that their hosts tell each other."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from gptlab.config.schema import GpuConfig
from gptlab.errors import UserError
from gptlab.parallel.membership import Member
from gptlab.parallel.watch import Watch

T = TypeVar("T")

# The others wait while rank 0 prepares a corpus. It is the watch that notices a rank which is gone.
PATIENCE = timedelta(days=2)
_MEETING = timedelta(minutes=10)


class Team:
    """One process alone."""

    rank, size, local_size = 0, 1, 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def most(self, *values: float) -> list[float]:
        """The largest of each over the ranks. The devices are not waited for."""
        return list(values)

    def leaders(self, value: T) -> T:
        """Rank 0's value."""
        return value

    def gather(self, value: T) -> list[T]:
        return [value]

    def explain(self, error: Exception) -> Exception:
        return error


class Ranks(Team):
    def __init__(self, member: Member, device: torch.device, watch: Watch) -> None:
        self.rank, self.size, self.local_size = member.rank, member.size, member.local_size
        self.device, self._watch = device, watch
        self.hosts = self.new_host_group()

    @staticmethod
    def new_host_group() -> Any:
        return dist.new_group(backend="gloo", timeout=PATIENCE)

    def most(self, *values: float) -> list[float]:
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self.hosts)
        return tensor.tolist()

    def leaders(self, value: T) -> T:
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
    """Only rank 0 prints inside it."""
    device, store = _own_device(member, gpu), _meet(member)
    cuda = device.type == "cuda"
    dist.init_process_group(
        "nccl" if cuda else "gloo",
        store=dist.PrefixStore("group", store),
        rank=member.rank,
        world_size=member.size,
        timeout=PATIENCE,
        device_id=device if cuda else None,
    )
    # Its own connection, since one that is waiting for a key serves nobody else.
    own = store.clone()  # type: ignore[attr-defined]
    watch = Watch(dist.PrefixStore("watch", own), member.rank, member.size)
    try:
        with _silent(member.rank > 0):
            yield Ranks(member, device, watch)
    except Exception as error:
        if (explained := watch.explain(error)) is error:
            raise
        raise explained from None
    finally:
        watch.stop()
    dist.destroy_process_group()


def _own_device(member: Member, gpu: GpuConfig) -> torch.device:
    gpus = 0 if gpu.device == "cpu" else torch.cuda.device_count()
    if not gpus:
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(1, torch.get_num_threads() // member.local_size))
        return torch.device("cpu")
    bound = gpus == 1 and member.launcher == "SLURM"  # it can show each task its own card alone
    if gpus < member.local_size and not bound:
        raise UserError(
            f"The run has {member.local_size} processes on a machine with {gpus} GPU{'s' * (gpus > 1)}. "
            f"Give parallel.devices={gpus}, or gpu=cpu."
        )
    device = torch.device("cuda", member.local_rank % gpus)
    torch.cuda.set_device(device)
    return device


def _meet(member: Member) -> dist.Store:
    if member.store_file:
        return dist.FileStore(member.store_file)
    if member.launcher == "SLURM":
        from lightning.fabric.plugins.environments import SLURMEnvironment

        # Made in the usual way, it would refuse `srun --ntasks`, which is fine here.
        slurm = object.__new__(SLURMEnvironment)
        os.environ.update(MASTER_ADDR=slurm.main_address, MASTER_PORT=str(slurm.main_port))
    store = next(dist.rendezvous("env://", member.rank, member.size, timeout=_MEETING))[0]
    # torchrun keeps its store when it restarts the ranks, with the last attempt's fault in it.
    return dist.PrefixStore(f"gptlab/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


@contextmanager
def _silent(silent: bool) -> Iterator[None]:
    if not silent:
        yield
        return
    logging.getLogger("gptlab").setLevel(logging.ERROR)
    with Path(os.devnull).open("w", encoding="utf-8") as nowhere, redirect_stdout(nowhere):
        os.dup2(nowhere.fileno(), 1)
        yield
