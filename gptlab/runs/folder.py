"""A run's folder: making one without ever overwriting another, and the files in it."""

import itertools
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from gptlab.errors import UserError
from gptlab.files import RUN_MARK, read_versioned, remove_path, user_path, write_json
from gptlab.runs.record import RunRecord

FORMAT_VERSION = 1
LOCK_SECONDS = 1.0  # a process that was just killed may take a moment to go

_LOCK = ".lock"
_FIGURES = ("steps", "tokens", "val_loss", "tokens_per_second", "mfu", "wall_seconds")
FIRST_FILES = (_LOCK, "vocabulary.json", "config.yaml", "plan.json")
TEACHER_NAMES = ("teacher", "teacher_rows.jsonl")
# What a command writes once it is under way.
_LATER_FILES = ("run.json", "metrics.jsonl", "sweep.csv", "multirun.yaml", "bench.json")
OUR_NAMES = (
    *(RUN_MARK, *FIRST_FILES, *_LATER_FILES),
    *("samples.jsonl", "summary.json", "profile.trace.json", "checkpoints", "tensorboard", "report.html"),
)


def check_out(out: str | None, also_written: Collection[str] = ()) -> None:
    """Refuse a folder that cannot be claimed, before time is spent on anything else."""
    path = user_path(out or "outputs")
    try:
        nearest = next(folder for folder in (path, *path.absolute().parents) if folder.exists())
        if not nearest.is_dir():
            raise UserError(f"Cannot make {path}: {nearest} is a file. Give another folder as out.")
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise UserError(f"Cannot write to {nearest}: permission denied. Give another folder as out.")
        # Each name is looked up, since some file systems take `Model` for `model`. A broken link counts.
        found = [name for name in (*OUR_NAMES, *also_written) if os.path.lexists(path / name)]
    except OSError as error:
        raise _unwritable(path, error) from error
    if out and RUN_MARK in found:
        raise _holds_a_run(path)
    if out and found:
        raise UserError(
            f"out={path} already holds {max(found)}, which this run would write, and nothing is ever "
            f"overwritten. Give another folder as out, such as {path / 'run'}."
        )
    if out and _holds_a_model(path):
        raise UserError(
            f"out={path} holds a model, and base={path} would mean this run from then on. Give a new folder "
            "as out."
        )


def _holds_a_model(path: Path) -> bool:
    described = any((path / name).is_file() for name in ("config.json", "adapter_config.json"))
    return described and any(any(path.glob(pattern)) for pattern in ("*.safetensors", "*_model*.bin"))


def claim_out(out: str | None) -> Path:
    """Make `out`, or a new `outputs/DATE/TIME`, and mark it as taken by this command."""
    check_out(out)
    stamp = datetime.now().strftime("outputs/%Y-%m-%d/%H-%M-%S")
    for attempt in itertools.count(1):
        path = user_path(out or (stamp if attempt == 1 else f"{stamp}-{attempt}"))
        try:
            path.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):
                (path / RUN_MARK).touch(exist_ok=False)
                break
        except OSError as error:
            raise _unwritable(path, error) from error
        if out:
            raise _holds_a_run(path)
    return path


def is_abandoned(path: Path) -> bool:
    """Whether a command claimed the folder and got no further than its first files."""
    return (path / RUN_MARK).exists() and not any((path / name).exists() for name in _LATER_FILES)


def release_out(path: Path, written: Collection[str] = ()) -> None:
    """Remove the mark and the `written` files, so that the corrected command can use the same folder."""
    for name in (*written, RUN_MARK):
        with suppress(FileNotFoundError):
            remove_path(path / name)
    with suppress(OSError):
        path.rmdir()


@dataclass(unsafe_hash=True)
class RunFolder:
    path: Path

    def __post_init__(self) -> None:
        self.checkpoints = self.path / "checkpoints"
        self.tensorboard = self.path / "tensorboard"
        self.metrics = self.path / "metrics.jsonl"
        self.samples = self.path / "samples.jsonl"
        self.summary = self.path / "summary.json"
        self.trace = self.path / "profile.trace.json"
        self.vocabulary = self.path / "vocabulary.json"
        self.tokenizer = self.path / "tokenizer"  # a fine-tune's, in transformers' format, with its template
        self.base = self.path / "base"
        self.teacher, self.teacher_rows = (self.path / name for name in TEACHER_NAMES)

    @classmethod
    def open(cls, run: str | None, key: str = "run") -> Self:
        if not run:
            raise UserError(f"No run is named. Give {key}=FOLDER, the folder that `train` printed.")
        folder = cls(user_path(run))
        if not folder.has_begun:
            path = folder.path
            near = sorted([*path.glob("*/run.json"), *path.glob("*/*/run.json")])
            near += [parent / "run.json" for parent in path.parents[:2] if (parent / "run.json").is_file()]
            remedy = f"Try {key}={near[-1].parent}." if near else "Give the folder that `train` printed."
            raise UserError(f"{key}={run} {'holds no run' if path.exists() else 'does not exist'}. {remedy}")
        return folder

    @classmethod
    def named(cls, run: str | None, base: str | None) -> Self | None:
        """The run that `run`, or else `base`, names. None if only a base is given, and that is no run."""
        if not run and base and not cls(user_path(base)).has_begun:
            return None
        return cls.open(run or base)

    @property
    def has_begun(self) -> bool:
        return (self.path / "run.json").is_file()

    def record(self) -> RunRecord:
        return RunRecord.read(self.path)

    @contextmanager
    def locked(self) -> Iterator[Self]:
        """Hold the run's lock. The system releases it when this process ends, however that happens."""
        try:
            lock = FileLock(self.path / _LOCK).acquire(timeout=LOCK_SECONDS)
        except Timeout:
            raise UserError(
                f"Another process is training {self.path}. Wait for it, or stop it first."
            ) from None
        except OSError as error:
            raise UserError(f"Cannot write to {self.path}: {error.strerror}. Correct its rights.") from error
        with lock:
            yield self

    def is_locked(self) -> bool:
        """Whether a process is training it now."""
        if not (self.path / _LOCK).exists():  # asking for the lock would make the file
            return False
        try:
            with FileLock(self.path / _LOCK).acquire(timeout=0):
                return False
        except OSError as error:  # a Timeout, or a folder that cannot be written to
            return isinstance(error, Timeout)

    def stored_summary(self) -> dict[str, Any]:
        """The summary, which is empty if there is none or if it is damaged."""
        with suppress(UserError):
            return read_versioned(self.summary, FORMAT_VERSION)
        return {}

    def finished_summary(self) -> dict[str, Any] | None:
        summary = self.stored_summary()
        whole = all(isinstance(summary.get(key), int | float) for key in _FIGURES) and "time_split" in summary
        return summary | {"run": str(self.path)} if whole and summary.get("status") == "finished" else None

    def write_summary(self, summary: dict[str, Any]) -> None:
        write_json(self.summary, {"format_version": FORMAT_VERSION, **summary})


def _holds_a_run(path: Path) -> UserError:
    return UserError(
        f"out={path} already holds a run, and a run is never overwritten. "
        "Give another folder as out, or add resume=auto to go on with it."
    )


def _unwritable(path: Path, error: OSError) -> UserError:
    return UserError(f"Cannot write to {path}: {error.strerror}. Give another folder as out.")
