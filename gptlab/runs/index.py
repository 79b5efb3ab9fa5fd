"""Which checkpoints a run has, their files, and which to keep. Nothing here imports torch."""

import json
import logging
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gptlab.errors import UserError
from gptlab.files import NewerFormat, Serializer, read_versioned, remove_path, write_json

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
INDEX_FILE = "index.json"
FILE_NAME = re.compile(r"step-(\d+)\.(?:ckpt|ckpt\.zst|shards)")
# A sharded checkpoint is a folder, whose manifest has each file's checksum.
SUFFIX, MANIFEST, MANIFEST_VERSION = ".shards", "manifest.json", 1
_SHARD_NAME = re.compile(r"__\d+_\d+\.distcp|\.metadata|rest\.ckpt")


@dataclass(frozen=True)
class Entry:
    step: int
    file: str
    val_loss: float | None = None  # on the fixed part of the split, so that all entries compare
    train_loss: float | None = None
    sha256: str | None = None
    suspect: bool = False  # training went wrong at or just after it


ENTRY = Serializer(Entry, "step file val_loss train_loss sha256 suspect")


def entries_in(stored: Any) -> list[Entry]:
    entries = [ENTRY.load(entry) for entry in stored["checkpoints"]]
    if not all(FILE_NAME.fullmatch(entry.file) for entry in entries):  # an index can come from elsewhere
        raise ValueError("it names a file that is no checkpoint")
    return entries


def describe(entries: Sequence[Entry]) -> dict[str, Any]:
    """The content of an index."""
    latest, best = next(iter(by_preference(entries)), None), best_of(entries)
    return {
        "format_version": FORMAT_VERSION,
        "latest": latest and latest.file,
        "best": best and best.file,
        "checkpoints": [ENTRY.dump(entry) for entry in entries],
    }


def by_preference(entries: Iterable[Entry]) -> list[Entry]:
    """In the order in which a resume tries them: the newest first, and suspect ones last."""
    return sorted(entries, key=lambda entry: (entry.suspect, -entry.step))


def best_of(entries: Iterable[Entry]) -> Entry | None:
    """The entry with the lowest validation loss, and the later one of two that tie."""
    scored = [entry for entry in entries if entry.val_loss is not None]
    return min(scored, key=lambda entry: (entry.val_loss, -entry.step), default=None)


class CheckpointIndex:
    """`index.json` lists the whole checkpoints. A file is listed once written, and deleted once unlisted."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        listed: list[Entry] = []
        if (path := folder / INDEX_FILE).exists():
            try:
                listed = entries_in(read_versioned(path, FORMAT_VERSION))
            except NewerFormat:
                raise
            except (UserError, KeyError, TypeError, ValueError):
                log.warning("%s is damaged, so the checkpoints are found by their names.", path)
        # A file under its final name is whole, even if the run was killed before it could be listed.
        names = (FILE_NAME.fullmatch(file.name) for file in folder.glob("step-*"))
        on_disk = sorted((int(name[1]), name[0]) for name in names if name)
        newest = listed[-1].step if listed else -1
        self.entries = listed + [Entry(step, file) for step, file in on_disk if step > newest]

    @property
    def latest(self) -> Entry | None:
        return next(iter(by_preference(self.entries)), None)

    @property
    def best(self) -> Entry | None:
        return best_of(self.entries)

    def path_for(self, step: int, *, compressed: bool = False, sharded: bool = False) -> Path:
        file_suffix = ".ckpt.zst" if compressed else ".ckpt"
        return self.folder / f"step-{step:08d}{SUFFIX if sharded else file_suffix}"

    def add(self, entry: Entry, *, keep: int) -> None:
        """List a file that was just written, then delete all but the best and the newest `keep`."""
        entries = [*(earlier for earlier in self.entries if earlier.step < entry.step), entry]
        # Until it is validated, the newest may be the one that the run went wrong at.
        count = max(keep, 2 if entry.val_loss is None else 1)
        newest_sound = [listed for listed in entries if not listed.suspect][-count:]
        kept = (*newest_sound, best_of(entries), entry)
        self.relist([listed for listed in entries if listed in kept])

    def distrust(self, first_step: int) -> None:
        """Mark what was saved from that step on, and never validated, as suspect."""
        doubted = [entry for entry in self.entries if entry.step >= first_step and entry.val_loss is None]
        self.relist([replace(entry, suspect=True) if entry in doubted else entry for entry in self.entries])

    def relist(self, entries: list[Entry]) -> None:
        dropped = {entry.file for entry in self.entries} - {entry.file for entry in entries}
        if self.folder.is_dir():
            write_json(self.folder / INDEX_FILE, describe(entries))
        self.entries = entries
        for name in dropped:
            with suppress(OSError):  # Windows cannot delete a file that is being read
                remove_path(self.folder / name)


def is_sharded(name: str | Path) -> bool:
    return str(name).endswith(SUFFIX)


def checksummed_file(path: Path) -> Path:
    """The file whose SHA-256 the index keeps for a checkpoint."""
    return path / MANIFEST if is_sharded(path) else path


def listed_files(manifest: bytes) -> dict[str, str]:
    """Each file's name with its SHA-256."""
    files = json.loads(manifest)["files"]
    if not all(map(_SHARD_NAME.fullmatch, files)):  # a manifest can come from elsewhere
        raise ValueError("the manifest names a file that is no part of a checkpoint")
    return files


def files_of(path: Path) -> list[Path]:
    """The files of a checkpoint. A sharded one's manifest comes last."""
    if not is_sharded(path):
        return [path]
    return [path / name for name in (*listed_files((path / MANIFEST).read_bytes()), MANIFEST)]
