"""Load a run's latest or best checkpoint, or the one before if that is damaged."""

import logging
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import Any, Literal

from gptlab.errors import UserError
from gptlab.files import file_sha256, remove_folder
from gptlab.runs.checkpoint_file import DamagedCheckpoint, read_checkpoint
from gptlab.runs.index import CheckpointIndex, Entry, by_preference
from gptlab.runs.manifest import checksummed_file, is_sharded

log = logging.getLogger(__name__)


def load_checkpoint(
    index: CheckpointIndex, which: Literal["latest", "best"] = "latest"
) -> tuple[Entry, dict[str, Any]]:
    candidates = by_preference(index.entries)
    if not candidates:
        raise UserError(
            f"{index.folder.parent} has no checkpoint. Wait for its first validation, or use another run."
        )
    if which == "best":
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
            return entry, read_entry(index, entry)
        except DamagedCheckpoint as error:
            path = index.folder / entry.file
            log.warning("The checkpoint %s is %s. Falling back to step %d.", path, error.cause, fallback.step)
    return candidates[-1], read_entry(index, candidates[-1])


def read_entry(index: CheckpointIndex, entry: Entry) -> dict[str, Any]:
    path = index.folder / entry.file
    if not is_sharded(path):
        return read_checkpoint(path, entry.sha256)
    from gptlab.runs.shards import read_shards  # which takes a second to import

    return read_shards(path, entry.sha256)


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
