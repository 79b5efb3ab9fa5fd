"""A checkpoint's file: written whole or not at all, verified and migrated, and read without running code."""

import hashlib
import io
import threading
import zipfile
from contextlib import nullcontext
from pathlib import Path
from typing import Any, BinaryIO

import torch

from gptlab.errors import UserError
from gptlab.files import atomic_write, check_version, file_sha256, zstd_module

FORMAT_VERSION = 3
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
    """Writes to a file and hashes what it writes. A save can be cancelled between two blocks."""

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
        except RuntimeError as error:  # torch wraps the disk's error in a RuntimeError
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
    """Bring a checkpoint to today's format, in place."""
    check_version(checkpoint.get("gptlab") if isinstance(checkpoint, dict) else None, FORMAT_VERSION, path)
    metadata = checkpoint["gptlab"]
    if metadata["format_version"] == 1 and (progress := metadata.get("progress")):
        # Format 1 kept the state of the data and of every callback in `progress`. Its `loops` count from the
        # last resume, which the module corrects as it loads any checkpoint.
        checkpoint[DATA_KEY] = {"steps": progress["step"], "sequences": progress["sequences"]}
        checkpoint["callbacks"] = checkpoint.get("callbacks", {}) | dict.fromkeys(CALLBACK_KEYS, progress)
    if metadata["format_version"] == 2 and "reference_scores" in metadata.get("task", {}):
        _name_preference_state(metadata)
    metadata["format_version"] = FORMAT_VERSION
    return checkpoint


def _name_preference_state(metadata: dict[str, Any]) -> None:
    """Format 2 kept a preference run's first weights in its task's state, and its sums in one vector."""
    metadata["first_weights"] = metadata["task"].pop("first_weights")
    if (sums := metadata.pop("unlogged_sums", {}).get("train")) is not None:
        right, rows, chosen, chosen_reward, rejected, rejected_reward, gain, tokens = sums.tolist()
        metadata["unlogged_metrics"] = {
            "preference_accuracy": [right, rows],
            "chosen_reward": [chosen_reward, chosen],
            "rejected_reward": [rejected_reward, rejected],
            "chosen_gain": [gain, tokens],
        }
