"""Stored files: written whole or not at all, and read only in a format that this version knows."""

import hashlib
import importlib
import json
import math
import os
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Generic, TypeVar

from gptlab.errors import UserError

# An empty file that marks a folder as a run's. It is made first and exclusively, so that two commands
# cannot take the same folder.
RUN_MARK = ".gptlab"

T = TypeVar("T")


class Serializer(Generic[T]):
    """The stored keys of a dataclass, spelled out, so that renaming a field changes no file.

        Serializer(Entry, "step file size:size_bytes")  # the field `size_bytes` is stored as "size"

    `parts` has the serializers of the fields that hold dataclasses, by their stored keys. A key that a file
    lacks leaves its field at the default, which must therefore be what older releases did.
    """

    def __init__(self, kind: type[T], keys: str, **parts: "Serializer[Any]") -> None:
        self._kind, self._parts = kind, parts
        self._fields = {}  # the name of the field, by its stored key
        for entry in (*parts, *keys.split()):
            key, _, name = entry.partition(":")
            self._fields[key] = name or key

    def dump(self, value: T) -> dict[str, Any]:
        return {key: self._convert(key, getattr(value, name), "dump") for key, name in self._fields.items()}

    def load(self, stored: Mapping[str, Any], **other_fields: Any) -> T:
        found = ((key, name) for key, name in self._fields.items() if key in stored)
        fields = {name: self._convert(key, stored[key], "load") for key, name in found}
        return self._kind(**fields, **other_fields)

    def _convert(self, key: str, value: Any, direction: str) -> Any:
        if key not in self._parts or value is None:
            return value
        convert = getattr(self._parts[key], direction)
        return tuple(map(convert, value)) if isinstance(value, list | tuple) else convert(value)


class NewerFormat(UserError):
    """A file from a later gptlab, which is not damaged and must be left alone."""


def user_path(text: str) -> Path:
    """Shells leave the `~` in `key=~/file` alone. Unlike Path.expanduser, this accepts `~draft.txt`."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Write beside `path`, sync, then rename: a rename is atomic only within one file system."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync_folder(path.parent)


def sync_folder(path: Path) -> None:
    """Flush a folder to the disk, so that a power cut cannot undo a rename in it."""
    with suppress(OSError):  # Windows and some network disks cannot sync a folder
        folder = os.open(path, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def remove_folder(path: Path) -> None:
    if path.exists():
        shutil.rmtree(path)


def remove_path(path: Path) -> None:
    """Remove a file, or a folder with all in it."""
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink()


def zstd_module() -> Any:
    return importlib.import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode("utf-8"))


def to_json(value: Any, *, indent: int | None = None) -> str:
    """Strict JSON: NaN and infinity, which most parsers refuse, become null."""
    return json.dumps(_finite(value), indent=indent)


def write_json(path: Path, value: Any) -> None:
    write_text(path, to_json(value, indent=2) + "\n")


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_versioned(path: Path, newest_version: int) -> dict[str, Any]:
    """Read one of gptlab's own JSON files."""
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Restore it, or use another run.") from error
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error}). Restore it, or use another run.") from error
    check_version(content, newest_version, path)
    return content


def check_version(content: object, newest_version: int, path: Path) -> None:
    version = content.get("format_version") if isinstance(content, Mapping) else None
    if not isinstance(version, int):
        raise UserError(f"{path} was not written by gptlab: it has no format version. Use another run.")
    if version > newest_version:
        raise NewerFormat(
            f"{path} has format {version}, and this gptlab reads up to {newest_version}. Upgrade gptlab."
        )


def _finite(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return value
