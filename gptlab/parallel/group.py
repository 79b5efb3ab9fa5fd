"""The process group of one run: what its ranks' hosts tell each other, and noticing one that fails."""

import logging
import os
import re
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from gptlab.config.schema import GpuConfig
from gptlab.errors import GptlabError, PeerFailed, UserError, one_line
from gptlab.parallel.launcher import Member
from gptlab.urls import redact

log = logging.getLogger(__name__)

T = TypeVar("T")

# The others wait while rank 0 prepares a corpus. It is the watch that notices a rank which is gone.
PATIENCE = timedelta(days=2)
_MEETING = timedelta(minutes=10)
BEAT_SECONDS = 1.0
MISSED_BEATS = 30  # counted, not timed, so that suspending the whole job does no harm
GRACE_SECONDS = 10.0  # for the main thread to notice by itself, and write the summary
_LINK_ERROR = re.compile(r"gloo|nccl|connection (closed|reset)|broken pipe", re.IGNORECASE)


class ProcessGroup:
    """One process alone."""

    rank, size, local_size = 0, 1, 1

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def max(self, *values: float) -> list[float]:
        """The largest of each over the ranks. The devices are not waited for."""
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
    def __init__(self, member: Member, device: torch.device, watch: "Watch") -> None:
        self.rank, self.size, self.local_size = member.rank, member.size, member.local_size
        self.device, self._watch = device, watch
        self.hosts = self.new_host_group()

    @staticmethod
    def new_host_group() -> Any:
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
    """Only rank 0 prints inside it."""
    device, store = _own_device(member, gpu), _meet(member)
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
    # Its own connection, since one that is waiting for a key serves nobody else.
    own = store.clone()  # type: ignore[attr-defined]
    watch = Watch(dist.PrefixStore("watch", own), member.rank, member.size)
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


def _own_device(member: Member, gpu: GpuConfig) -> torch.device:
    gpus = 0 if gpu.device == "cpu" else torch.cuda.device_count()
    if "OMP_NUM_THREADS" not in os.environ and (member.launcher == "gptlab" or not gpus):
        torch.set_num_threads(max(1, torch.get_num_threads() // member.local_size))
    if not gpus:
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


class Watch:
    """Each rank beats in the store, and watches the next one round a ring.

    NCCL would wait many minutes for a rank that has failed, and name no cause.
    """

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self._store, self._rank, self._next = store, rank, (rank + 1) % size
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="gptlab-watch", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(BEAT_SECONDS)
        with suppress(RuntimeError):
            self._store.set(f"done/{self._rank}", "")

    def explain(self, error: Exception) -> Exception:
        """Tell the others of this rank's own error, or find the cause of a link that broke."""
        if isinstance(error, PeerFailed):
            return error
        if isinstance(error, GptlabError) or not _LINK_ERROR.search(str(error)):
            kind = "failed" if isinstance(error, GptlabError) else f"raised {type(error).__name__}"
            self._report(f"Rank {self._rank} {kind}: {redact(one_line(error))}.")
            return error
        for _ in range(5):
            if cause := self._fault():
                return PeerFailed(cause)
            time.sleep(0.1)
        detail = re.sub(r"^\[[^]]*] ", "", one_line(error)).partition(". ")[0]
        return PeerFailed(f"Another rank has died or cannot be reached: {detail}. {PeerFailed.REMEDY}")

    def _report(self, cause: str) -> None:
        with suppress(RuntimeError):
            self._store.compare_set("fault", "", cause)  # the first cause stands

    def _fault(self) -> str | None:
        with suppress(RuntimeError):
            if self._store.check(["fault"]):
                return self._store.get("fault").decode()
        return None

    def _watch(self) -> None:
        seen, missed, cause = -1, 0, None
        while not cause and not self._stopped.wait(BEAT_SECONDS):
            try:
                self._store.add(f"beat/{self._rank}", 1)
                beat = self._store.add(f"beat/{self._next}", 0)
                done = self._store.check([f"done/{self._next}"])
            except RuntimeError:
                cause = "The machine that the ranks meet on has died or cannot be reached."
                break
            seen, missed = beat, 0 if beat != seen or done else missed + 1
            if missed == MISSED_BEATS:
                self._report(f"Rank {self._next} has not answered for {MISSED_BEATS * BEAT_SECONDS:.0f}s.")
            cause = self._fault()
        if cause and not self._stopped.wait(GRACE_SECONDS):
            with suppress(OSError):
                os.write(2, f"error: {cause} {PeerFailed.REMEDY}\n".encode())
            os._exit(1)
