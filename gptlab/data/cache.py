"""The cache: folders that are built once under a hash of their inputs, and the hashes of files."""

import hashlib
import logging
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from gptlab.errors import UserError
from gptlab.files import file_sha256, write_text
from gptlab.places import cache_root

log = logging.getLogger(__name__)

REMEMBER_FROM_BYTES = 2**23  # smaller files are hashed in a few milliseconds
# GPTLAB_CACHE may hold the user's own files too, so nothing is removed unless it is named by a key.
_KEY = re.compile("[0-9a-f]{24}")


def cache_key(identity: str) -> str:
    """The name in the cache of what is made from the inputs that `identity` spells out."""
    return hashlib.sha256(identity.encode()).hexdigest()[:24]


def build_once(
    kind: str,
    key: str,
    write: Callable[[Path], object],
    *,
    check: Callable[[Path], object] = Path.stat,
    inputs_changed: Callable[[], bool] = lambda: False,
) -> tuple[Path, bool]:
    """The folder `kind/key` in the cache, and whether it was there already.

        folder, cached = build_once("bases", cache_key(identity), model.save_pretrained)

    `write` fills an empty folder, which takes the name only when it is whole. Other commands wait meanwhile.
    A folder for which `check` raises is damaged, and is built again.
    """
    folder = cache_folder(kind) / key
    with writing_to_cache(), locked(folder):
        if folder.exists():
            with suppress(OSError, ValueError, KeyError, UserError):
                check(folder)
                return folder, True
            log.warning("The cached files in %s are damaged, and are made again.", folder)
            shutil.rmtree(folder)
        partial = folder.with_suffix(".partial")
        _clear_unfinished(partial)
        try:
            partial.mkdir()
            write(partial)
            if inputs_changed():
                log.warning("The data changed while it was read, so it will be read again next time.")
                folder = folder.with_name(f"{key}-{time.time_ns()}")  # no key leads to this name
            partial.rename(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    return folder, False


def cache_folder(name: str) -> Path:
    """A subfolder of the cache, which is made if need be."""
    folder = cache_root() / name
    with writing_to_cache():
        folder.mkdir(parents=True, exist_ok=True)
    return folder


@contextmanager
def writing_to_cache() -> Iterator[None]:
    """Turn a full or read-only disk into one message."""
    try:
        yield
    except OSError as error:
        cause = f"Cannot write to the cache {cache_root()}: {error.strerror}"
        raise UserError(f"{cause}. Set GPTLAB_CACHE to a folder with room.") from error


def locked(entry: Path) -> AbstractContextManager[object]:
    """Take the lock of a file or a folder in the cache. It is held until the returned context ends."""
    lock = FileLock(entry.with_suffix(".lock"))
    try:
        return lock.acquire(timeout=2)
    except Timeout:
        log.info("Waiting for another command that is preparing the same data.")
        return lock.acquire()


def _clear_unfinished(partial: Path) -> None:
    """Remove this unfinished folder, and those of commands that were killed, whose locks are free."""
    shutil.rmtree(partial, ignore_errors=True)
    for other in partial.parent.glob("*.partial"):
        if _KEY.fullmatch(other.stem) and other.with_suffix(".lock").exists():
            with suppress(Timeout, OSError), FileLock(other.with_suffix(".lock"), timeout=0):
                shutil.rmtree(other)


def content_digest(paths: Sequence[Path], *, reread: bool = False) -> str:
    """A hash of the files' contents. It is remembered while they keep their place, size, times and inode."""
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
        with suppress(OSError):  # the memo only saves time
            write_text(memo, digest)
    return digest


def _settled(stat: os.stat_result, now_ns: int) -> bool:
    """A file written within one tick of the file system's clock could change again and keep its times."""
    tick_ns = 2 * 10**9 if stat.st_mtime_ns % 10**9 == 0 else 2 * 10**7
    return all(abs(now_ns - changed_ns) > tick_ns for changed_ns in (stat.st_mtime_ns, stat.st_ctime_ns))
