"""Checkpoints on disk: written whole or not at all, verified and migrated, and read without running code."""

import hashlib
import io
import logging
import threading
import zipfile
from contextlib import nullcontext, suppress
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO

import torch

from gptlab.config.schema import Which
from gptlab.errors import UserError
from gptlab.files import atomic_write, check_version, file_sha256, remove_folder, zstd_module
from gptlab.runs.folder import RunFolder
from gptlab.runs.index import CheckpointIndex, Entry, by_preference, checksummed_file, is_sharded

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
# Where Lightning keeps the state of the DataModule, and of gptlab's own callbacks.
DATA_KEY = "LanguageDataModule"
METRICS_KEY, EARLY_STOPPING_KEY, SAMPLES_KEY = CALLBACK_KEYS = (
    "gptlab.metrics",
    "gptlab.early_stopping",
    "gptlab.samples",
)
COMPRESSED_SUFFIX = ".zst"
_BLOCK_BYTES = 2**24


class DamagedCheckpoint(UserError):
    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"The checkpoint {path} is {cause}. Restore it from a copy, or use another run.")
        self.cause = cause


class _Hashing(io.RawIOBase):
    def __init__(self, file: BinaryIO, cancelled: threading.Event | None) -> None:
        self._file, self._cancelled, self.hash = file, cancelled, hashlib.sha256()
        self.error: OSError | None = None

    def writable(self) -> bool:
        return True

    def write(self, content: Any) -> int:
        view = memoryview(content).cast("B")
        try:
            for start in range(0, len(view), _BLOCK_BYTES):
                if self._cancelled and self._cancelled.is_set():
                    raise InterruptedError("the save was cancelled")
                self.hash.update(view[start : start + _BLOCK_BYTES])
                self._file.write(view[start : start + _BLOCK_BYTES])
        except OSError as error:
            self.error = self.error or error
            raise
        return len(view)


def write_checkpoint(checkpoint: dict[str, Any], path: Path, cancelled: threading.Event | None = None) -> str:
    """Returns the file's SHA-256. Any failure of the disk is an OSError."""
    path.parent.mkdir(exist_ok=True)
    with atomic_write(path) as file:
        sink: Any = _Hashing(file, cancelled)
        try:
            with _compressing(sink) if path.suffix == COMPRESSED_SUFFIX else nullcontext(sink) as stream:
                torch.save(checkpoint, stream)
        except RuntimeError as error:  # torch hides the disk's error behind one of its own
            raise sink.error or error from None
    return sink.hash.hexdigest()


def _compressing(sink: Any) -> Any:
    zstd = zstd_module()
    # Weights are close to noise, so a higher level takes far longer and saves no more.
    options = {zstd.CompressionParameter.compression_level: 1, zstd.CompressionParameter.checksum_flag: 1}
    return zstd.ZstdFile(sink, "wb", options=options)


def read_checkpoint(path: Path, sha256: str | None = None) -> dict[str, Any]:
    """With no `sha256`, the checksums inside the file are checked. An uncompressed file is mapped."""
    if not path.is_file():
        raise DamagedCheckpoint(path, "missing")
    try:
        if sha256 and file_sha256(path) != sha256:
            raise DamagedCheckpoint(path, "damaged: its checksum is wrong")
        source: Any = path
        if path.suffix == COMPRESSED_SUFFIX:
            with zstd_module().open(path) as file:
                source = io.BytesIO(file.read())
        elif not sha256:
            with zipfile.ZipFile(path) as archive:
                if archive.testzip():
                    raise DamagedCheckpoint(path, "damaged: its checksum is wrong")
        checkpoint = torch.load(source, map_location="cpu", weights_only=True, mmap=source is path)
    except (DamagedCheckpoint, MemoryError):
        raise
    except PermissionError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Correct its rights.") from error
    except Exception as error:  # broken bytes can make zip, zstd and the unpickler raise nearly anything
        raise DamagedCheckpoint(path, "damaged") from error
    return migrate(checkpoint, path)


def migrate(checkpoint: Any, path: Path) -> dict[str, Any]:
    """In place, to today's format."""
    check_version(checkpoint.get("gptlab") if isinstance(checkpoint, dict) else None, FORMAT_VERSION, path)
    own = checkpoint["gptlab"]
    if own["format_version"] == 1 and (progress := own.get("progress")):
        # It kept everyone's state in `progress`, from which each now takes its own keys. Its `loops` count
        # from the last resume, and the module sets those right as it loads any checkpoint.
        checkpoint[DATA_KEY] = {"steps": progress["step"], "sequences": progress["sequences"]}
        checkpoint["callbacks"] = checkpoint.get("callbacks", {}) | dict.fromkeys(CALLBACK_KEYS, progress)
    own["format_version"] = FORMAT_VERSION
    return checkpoint


def load_for_use(run: RunFolder, which: Which = "auto") -> tuple[Entry, dict[str, Any]]:
    """A checkpoint to use, and not to resume: its `state_dict` holds the weights that `which` names.

    `auto` is what the summary describes, so the latest until the run has finished. `best` is what
    scored best, which may be an average. `latest` never is.
    """
    index = CheckpointIndex(run.checkpoints)
    which = _result_of(run, index) if which == "auto" else which
    entry, checkpoint = load_checkpoint(index, best=which == "best")
    own = checkpoint["gptlab"]
    own["averaged"] = which == "best" and own.get("averaged", False)
    if own["averaged"]:
        checkpoint["state_dict"] = _averaged(checkpoint)
    return entry, checkpoint


def _averaged(checkpoint: dict[str, Any]) -> dict[str, torch.Tensor]:
    return checkpoint["gptlab"]["average"] | checkpoint["gptlab"]["calibrated"]


class StoredWeights:
    """What `load_for_use` gives, for a reader that goes through weights which may not fit in memory.

    The pages that are read from a mapped file stay resident, so it is mapped anew every so often.
    """

    _MAPPED_BYTES = 2**27

    def __init__(self, run: RunFolder, which: Which = "auto") -> None:
        self.entry, self.checkpoint = load_for_use(run, which)
        self._path, self._weights, self._read_bytes = run.checkpoints / self.entry.file, self.all(), 0
        self.names = self._weights.keys() | set()

    def all(self) -> dict[str, torch.Tensor]:
        return self.checkpoint["state_dict"]

    def read(self, name: str) -> torch.Tensor:
        if self._read_bytes > self._MAPPED_BYTES and self._path.suffix != COMPRESSED_SUFFIX:
            with suppress(OSError):  # it is in shards, or a run that goes on has removed it
                again = torch.load(self._path, map_location="cpu", weights_only=True, mmap=True)
                self._weights = (
                    _averaged(again) if self.checkpoint["gptlab"]["averaged"] else again["state_dict"]
                )
            self._read_bytes = 0
        self._read_bytes += self._weights[name].nbytes
        return self._weights[name]


def _result_of(run: RunFolder, index: CheckpointIndex) -> Which:
    summary = run.stored_summary()
    best = summary.get("result_weights") == "best"
    if best and not index.best:  # the index was lost, and its losses with it
        step = summary.get("result_step")
        index.entries = [replace(own, val_loss=0.0) if own.step == step else own for own in index.entries]
    if index.entries and ((best and not index.best) or (not summary and run.summary.exists())):
        log.warning("Which weights are the result of %s is not known, so the latest are used.", run.path)
    return "best" if best and index.best else "latest"


def load_checkpoint(index: CheckpointIndex, *, best: bool = False) -> tuple[Entry, dict[str, Any]]:
    candidates = by_preference(index.entries)
    if not candidates:
        raise UserError(
            f"{index.folder.parent} has no checkpoint. Wait for its first validation, or use another run."
        )
    if best:
        candidates = sorted((e for e in candidates if e.val_loss is not None), key=lambda e: e.val_loss or 0)
        if not candidates:
            raise UserError(
                f"No checkpoint in {index.folder} was validated, so none is best. Use weights=latest."
            )
    elif candidates[0] != index.entries[-1]:
        log.warning(
            "The run went wrong after step %d, so its later checkpoints are passed over.", candidates[0].step
        )
    for entry, fallback in pairwise(candidates):
        try:
            return entry, read_entry(index.folder / entry.file, entry.sha256)
        except DamagedCheckpoint as error:
            path = index.folder / entry.file
            log.warning("The checkpoint %s is %s. Falling back to step %d.", path, error.cause, fallback.step)
    return candidates[-1], read_entry(index.folder / candidates[-1].file, candidates[-1].sha256)


def read_entry(path: Path, sha256: str | None = None) -> dict[str, Any]:
    """A checkpoint of any kind: a file, or a folder of shards."""
    if not is_sharded(path):
        return read_checkpoint(path, sha256)
    from gptlab.runs.shards import read_shards  # which takes a second to import

    return read_shards(path, sha256)


def rewind_checkpoints(index: CheckpointIndex, entry: Entry, checkpoint: dict[str, Any]) -> None:
    """Make `entry` the latest, before the run goes on from it. Later files are set aside, not deleted."""
    for later in index.entries:
        if later.step > entry.step:
            unused = index.folder / f"{later.file}.unused"
            if unused.is_dir():
                remove_folder(unused)
            with suppress(FileNotFoundError):
                (index.folder / later.file).replace(unused)
    if entry.sha256 is None:  # it was found by its name
        losses = {key: checkpoint["gptlab"]["entry"][key] for key in ("val_loss", "train_loss")}
        entry = replace(entry, sha256=file_sha256(checksummed_file(index.folder / entry.file)), **losses)
    index.relist([*(earlier for earlier in index.entries if earlier.step < entry.step), entry])
