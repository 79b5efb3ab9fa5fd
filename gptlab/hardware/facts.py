"""What can be known of a machine without torch: the facts that a plan needs, and the host's memory."""

import ctypes
import os
import re
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self

import psutil

from gptlab.config.schema import CardConfig, Precision
from gptlab.units import MIB

DeviceKind = Literal["cuda", "mps", "cpu"]
# The share of a timed peak that training's products reach. A timed peak is already below the published one.
MEASURED_CEILING = 0.8
CUDA_CONTEXT_BYTES = 600 * MIB  # the driver's own share, which the allocator does not count
KERNEL_CACHE_VARIABLES = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY")  # oneDNN's, and torch's
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # parameters of glibc's mallopt


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """A plain value, so that any card's plan can be made on any machine."""

    kind: DeviceKind
    name: str
    free_bytes: int
    native_bf16: bool
    native_fp16: bool
    peak_flops: float  # in the fastest native precision
    peak_measured: bool  # whether the peak was timed here, since none is published
    cores: int
    bandwidth: float | None = None  # of its memory, in bytes a second, if that is published
    ceiling: float = CardConfig.ceiling  # the share of the peak that a GPU's products reach in training
    native_fp8: bool = False
    gpus: int | None = 0  # NVIDIA cards in the machine; None for a machine that is only imagined
    host_bytes: int | None = None  # free in the host, if that is known
    resident_bytes: int = 400 * MIB  # what Python and the libraries already hold in the host
    faster_onednn: bool = False  # whether oneDNN's fp32 products beat the default library's on this CPU
    windows: bool = False
    compiler_problem: str | None = None  # why torch.compile cannot work, and the remedy
    gpu_problem: str | None = None  # why a GPU that is there cannot be used, and the remedy

    @property
    def has_cuda_graphs(self) -> bool:
        return self.kind == "cuda"

    @property
    def best_precision(self) -> Precision:
        return "bf16" if self.native_bf16 else "fp16" if self.native_fp16 else "fp32"

    def shared_by(self, processes: int, *, threads_divided: bool) -> Self:
        """Each process's share of this machine. `threads_divided` says that `cores` is already a share."""
        share = replace(self, host_bytes=self.host_bytes and self.host_bytes // processes)
        if self.kind == "cpu":
            share = replace(share, free_bytes=self.free_bytes // processes)
        if self.kind == "cpu" and not threads_divided:
            share = replace(
                share, cores=max(1, self.cores // processes), peak_flops=self.peak_flops / processes
            )
        return share


def available_host_bytes() -> int:
    available = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # a container's limit, which psutil does not see; "max" if none
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text(encoding="ascii"))
        available = min(available, limit - resident_bytes())
    return available


def keep_freed_memory(*, all_of_it: bool = False) -> None:
    """Keep glibc from returning a step's freed tensors to the system, which takes 17% off a CPU's step.

    Otherwise the next step faults each page in again.
    """
    if sys.platform == "linux":
        with suppress(AttributeError, OSError):  # another C library
            libc = ctypes.CDLL(None)
            libc.mallopt(_M_MMAP_THRESHOLD, 2**25)  # the largest value that glibc accepts
            libc.mallopt(_M_TRIM_THRESHOLD, -1 if all_of_it else 2**29)
            if not all_of_it:
                libc.malloc_trim(0)


def return_freed_memory() -> None:
    """Have glibc return large tensors at once, for work whose many sizes would fragment the heap."""
    if sys.platform == "linux":
        with suppress(AttributeError, OSError):
            ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**20)


def keep_few_kernels() -> None:
    """oneDNN builds a CPU kernel for each shape of product, and keeps 1,024 of up to a megabyte each.

    A fine-tune's micro-batches all differ in size, so it would fill that with kernels that never run again.
    The limits are read at the first product. A step needs a few dozen kernels.
    """
    for name in KERNEL_CACHE_VARIABLES:
        os.environ.setdefault(name, "96")


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def peak_resident_bytes() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    if sys.platform == "linux":
        # ru_maxrss would include the peak of the process that started this one.
        status = Path("/proc/self/status").read_text(encoding="utf-8", errors="replace")
        if found := re.search(r"VmHWM:\s*(\d+) kB", status):
            return int(found[1]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
