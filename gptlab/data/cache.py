"""Where downloads and prepared tokens are kept."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from gptlab.errors import UserError
from gptlab.places import cache_root

log = logging.getLogger(__name__)


def cache_folder(name: str) -> Path:
    folder = cache_root() / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise cache_error(error) from error
    return folder


def cache_error(error: OSError) -> UserError:
    return UserError(
        f"Cannot write to the cache {cache_root()}: {error.strerror}. Set GPTLAB_CACHE to a folder with room."
    )


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    lock = FileLock(folder.with_suffix(".lock"))
    try:
        lock.acquire(timeout=2)
    except Timeout:
        log.info("Waiting for another command that is preparing the same data.")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


@contextmanager
def workplace(folder: Path) -> Iterator[Path]:
    """A folder to fill and then rename to `folder`. It is removed if that does not happen."""
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    for other in folder.parent.glob("*.partial"):  # whose lock is free only if its command was killed
        if other.with_suffix(".lock").exists():
            with suppress(Timeout, OSError), FileLock(other.with_suffix(".lock"), timeout=0):
                shutil.rmtree(other)
    partial.mkdir()
    try:
        yield partial
    finally:
        shutil.rmtree(partial, ignore_errors=True)
