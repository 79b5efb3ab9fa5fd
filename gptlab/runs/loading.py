"""Choose one of a run's checkpoints and load it, whether it is a file or a folder of shards."""

import logging
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

from gptlab.config.schema import Which
from gptlab.errors import UserError
from gptlab.files import file_sha256, remove_folder
from gptlab.runs.checkpoints import COMPRESSED_SUFFIX, DamagedCheckpoint, read_checkpoint
from gptlab.runs.folder import RunFolder
from gptlab.runs.index import CheckpointIndex, Entry, by_preference, checksummed_file, is_sharded

log = logging.getLogger(__name__)


def load_for_use(run: RunFolder, which: Which = "auto") -> tuple[Entry, dict[str, Any]]:
    """A checkpoint to use, and not to resume: its `state_dict` holds the weights that `which` names.

    `auto` means the weights that the summary describes, or the latest until the run has finished. `best`
    means those that scored best, which may be averaged weights. `latest` weights are never averaged.
    """
    index = CheckpointIndex(run.checkpoints)
    which = _result_of(run, index) if which == "auto" else which
    entry, checkpoint = load_checkpoint(index, best=which == "best")
    metadata = checkpoint["gptlab"]
    metadata["averaged"] = which == "best" and metadata.get("averaged", False)
    if metadata["averaged"]:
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
        self._path = run.checkpoints / self.entry.file
        self._weights = self.all()
        self._read_bytes = 0  # since the file was last mapped
        self.names = set(self._weights)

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
        index.entries = [
            replace(entry, val_loss=0.0) if entry.step == step else entry for entry in index.entries
        ]
    if index.entries and ((best and not index.best) or (not summary and run.summary.exists())):
        log.warning("Which weights are the result of %s is not known, so the latest are used.", run.path)
    return "best" if best and index.best else "latest"


def load_checkpoint(index: CheckpointIndex, *, best: bool = False) -> tuple[Entry, dict[str, Any]]:
    """The latest or the best checkpoint. A damaged one is passed over for the next, with a warning."""
    candidates = by_preference(index.entries)
    if not candidates:
        raise UserError(
            f"{index.folder.parent} has no checkpoint. Wait for its first validation, or use another run."
        )
    if best:
        validated = [entry for entry in candidates if entry.val_loss is not None]
        candidates = sorted(validated, key=lambda entry: entry.val_loss or 0)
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
