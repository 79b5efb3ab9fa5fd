"""Hashes of files' contents, remembered so that a large corpus is not read again at every start."""

import hashlib
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from gptlab.data.cache import cache_folder
from gptlab.files import file_sha256, write_text

REMEMBER_FROM_BYTES = 2**23  # less is hashed in a few milliseconds


def content_digest(paths: Sequence[Path], *, reread: bool = False) -> str:
    """A hash is trusted for as long as the files keep their place, size, times and inode."""
    now_ns = time.time_ns()
    stats = [path.stat() for path in paths]
    memo = None
    if sum(stat.st_size for stat in stats) >= REMEMBER_FROM_BYTES or len(paths) > 100:
        stamps = [
            (str(path.absolute()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino)
            for path, stat in zip(paths, stats, strict=True)
        ]
        memo = cache_folder("digests") / hashlib.sha256(ascii(stamps).encode()).hexdigest()[:32]
        with suppress(OSError, ValueError):
            if not reread and len(known := memo.read_text(encoding="ascii")) == 64:
                return known
    digest = hashlib.sha256(" ".join(map(file_sha256, paths)).encode()).hexdigest()
    if memo and all(_settled(stat, now_ns) for stat in stats):
        with suppress(OSError):  # it only saves time
            write_text(memo, digest)
    return digest


def _settled(stat: os.stat_result, now_ns: int) -> bool:
    """A file written within one tick of the file system's clock could change again and keep its times."""
    tick_ns = 2 * 10**9 if stat.st_mtime_ns % 10**9 == 0 else 2 * 10**7
    return all(abs(now_ns - changed_ns) > tick_ns for changed_ns in (stat.st_mtime_ns, stat.st_ctime_ns))
