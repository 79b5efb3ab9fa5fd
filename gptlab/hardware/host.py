"""The host's memory. Nothing here imports torch."""

import ctypes
import re
import sys
from contextlib import suppress
from pathlib import Path

import psutil


def available_host_bytes() -> int:
    available = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # a container's limit, which psutil does not see; "max" if none
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text(encoding="ascii"))
        available = min(available, limit - resident_bytes())
    return available


def keep_freed_memory() -> None:
    """glibc hands a step's freed tensors back to the system, and the next step faults each page in again."""
    if sys.platform == "linux":
        with suppress(AttributeError, OSError):  # another C library
            mallopt, trim_threshold, mmap_threshold = ctypes.CDLL(None).mallopt, -1, -3
            mallopt(mmap_threshold, 2**25)  # the most that it takes, and where it would have risen by itself
            mallopt(trim_threshold, 2**29)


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
