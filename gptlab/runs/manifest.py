"""A sharded checkpoint is a folder, whose manifest has each file's checksum. Nothing here imports torch."""

import json
import re
from pathlib import Path

SUFFIX = ".shards"
MANIFEST = "manifest.json"
FORMAT_VERSION = 1
_FILE_NAME = re.compile(r"__\d+_\d+\.distcp|\.metadata|rest\.ckpt")


def is_sharded(name: str | Path) -> bool:
    return str(name).endswith(SUFFIX)


def checksummed_file(path: Path) -> Path:
    """The file whose SHA-256 the index keeps for a checkpoint."""
    return path / MANIFEST if is_sharded(path) else path


def listed_files(manifest: bytes) -> dict[str, str]:
    """Each file's name with its SHA-256."""
    files = json.loads(manifest)["files"]
    if not all(map(_FILE_NAME.fullmatch, files)):  # a manifest can come from elsewhere
        raise ValueError("the manifest names a file that is no part of a checkpoint")
    return files


def files_of(path: Path) -> list[Path]:
    """Of any checkpoint, with a manifest last."""
    if not is_sharded(path):
        return [path]
    return [path / name for name in (*listed_files((path / MANIFEST).read_bytes()), MANIFEST)]
