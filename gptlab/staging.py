"""Build a file or a folder out of sight, and give it its name only when it is whole."""

import errno
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from gptlab.errors import GptlabError, UserError, one_line
from gptlab.files import sync_folder

# A scratch folder holds a mark, which repeats the folder's random name, and a lock, which the system lets
# go of when the process ends. Together they prove that a folder is gptlab's and that its writer is dead.
_MARK, _LOCK = "gptlab-scratch", "lock"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# safetensors, tokenizers, numpy and torch tell of a full disk only in words.
_NO_ROOM_WORDS = re.compile(
    r"no space left|quota exceeded|file too large|not enough (free )?space|requested and \d+ written"
    r"|file write failed",
    re.IGNORECASE,
)


@contextmanager
def staged(
    target: Path, *, folder: bool = False, ours: Callable[[Path], bool] | None = None, label: str = "partial"
) -> Iterator[Path]:
    """A path to write a file to, or an empty folder to fill, that becomes `target` if the block ends well.

        with staged(Path("my-model"), folder=True) as partial:
            model.save_pretrained(partial)

    `target` must be new, or an empty folder. To write over an earlier result, give `ours`, which says of an
    existing file whether gptlab wrote it. Only those are replaced, and the folder's other files stay.
    """
    with write_errors(target):
        # An existing folder is filled, not replaced: it may be a link, a mount or the working folder.
        inside = folder and target.is_dir()
        place = target if inside else target.parent
        place.mkdir(parents=True, exist_ok=True)
        for earlier in {place, target.resolve().parent}:
            _clear_dead_scratch(earlier)
        if not inside:
            _check_free(target, None if folder else ours)
        elif not ours and any(target.iterdir()):
            raise _taken(target)
        with _scratch(place, label) as (partial, file_mode):
            if folder:
                partial.mkdir()
            yield partial
            _settle(partial, file_mode)
            moves = (
                {child: target / child.name for child in partial.iterdir()} if inside else {partial: target}
            )
            for path in moves.values():  # again, since the work may have taken minutes
                _check_free(path, ours)
            for source, path in moves.items():
                source.replace(path)
            sync_folder(place)


@contextmanager
def write_errors(target: Path) -> Iterator[None]:
    """Turn a failure to write `target` into one message, whichever library raised it."""
    try:
        yield
    except GptlabError:
        raise
    except Exception as error:
        no_room = _is_lack_of_room(error)
        if not (no_room or isinstance(error, OSError)):
            raise
        cause = getattr(error, "strerror", None) or one_line(error)
        remedy = "Free some space, or give another place" if no_room else "Give another place"
        raise UserError(f"Cannot write {target}: {cause}. {remedy}.") from error


def _is_lack_of_room(error: BaseException | None) -> bool:
    """A library that trips while cleaning up hides the first error behind a second."""
    return error is not None and (
        getattr(error, "errno", None) in _NO_ROOM
        or bool(_NO_ROOM_WORDS.search(str(error)))
        or _is_lack_of_room(error.__context__)
    )


def _check_free(path: Path, ours: Callable[[Path], bool] | None) -> None:
    if path.is_symlink() or (path.exists() and not (ours and path.is_file() and ours(path))):
        raise _taken(path)


def _taken(path: Path) -> UserError:
    return UserError(f"{path} already exists, and gptlab never overwrites it. Move it, or give another name.")


@contextmanager
def _scratch(place: Path, label: str) -> Iterator[tuple[Path, int]]:
    """A free path in a private folder, and the mode that the umask gives a new file."""
    scratch = Path(tempfile.mkdtemp(prefix=f".{label}-", dir=place))
    try:
        with FileLock(scratch / _LOCK):
            (mark := scratch / f"{_MARK}{scratch.name}").touch()
            yield scratch / "content", stat.S_IMODE(mark.stat().st_mode)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _clear_dead_scratch(place: Path) -> None:
    with suppress(OSError):
        for scratch in place.glob(".*-*"):
            with suppress(OSError):  # the lock's Timeout is one: its writer is alive
                if not scratch.is_symlink() and (scratch / f"{_MARK}{scratch.name}").is_file():
                    with FileLock(scratch / _LOCK, timeout=0):
                        pass
                    shutil.rmtree(scratch)


def _settle(partial: Path, file_mode: int) -> None:
    """Sync all that was written. safetensors makes its files private, whatever the umask."""
    for path in (*partial.rglob("*"), partial):
        if path.is_dir():
            sync_folder(path)
        elif not path.is_symlink():
            with path.open("r+b") as file:
                os.fsync(file.fileno())
            with suppress(OSError):  # FAT and some network disks have no modes
                path.chmod(file_mode)
