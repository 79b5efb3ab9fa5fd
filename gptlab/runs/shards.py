"""Sharded checkpoints, through `torch.distributed.checkpoint`. Read back, one looks like any other."""

import pickle
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path, PurePath
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor

from gptlab.files import file_sha256, read_versioned, remove_folder, sync_folder, write_json
from gptlab.runs.checkpoints import DamagedCheckpoint, read_checkpoint, write_checkpoint
from gptlab.runs.index import MANIFEST, MANIFEST_VERSION, listed_files

_REST = "rest.ckpt"
_METADATA_MODULES = ("torch.distributed.checkpoint.metadata", "torch.distributed.checkpoint.filesystem")
_METADATA_CLASSES = (
    *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
    *("TensorStorageMetadata", "ChunkStorageMetadata", "_StorageInfo"),
)
_PIECE = re.compile(r"(.*)\.parts\.(\d+)(\.\w+)")


def piece_of(name: str) -> tuple[str, int | None]:
    """Tensor parallelism stores the maps of a fused layer apart: `qkv.parts.1.weight` is of `qkv.weight`."""
    found = _PIECE.fullmatch(name)
    return (found[1] + found[3], int(found[2])) if found else (name, None)


class Lazy(Mapping[str, Tensor]):
    """Each tensor is made when it is asked for, so that no rank holds a whole checkpoint."""

    def __init__(self, makers: Mapping[str, Callable[[], Tensor]]) -> None:
        self._makers = makers

    def __getitem__(self, name: str) -> Tensor:
        return self._makers[name]()

    def __iter__(self) -> Iterator[str]:
        return iter(self._makers)

    def __len__(self) -> int:
        return len(self._makers)


def put_together(tensors: Mapping[str, Tensor]) -> Lazy:
    """The tensors under the names of one device, with the pieces of each fused layer joined."""
    pieces = defaultdict(list)
    for name in sorted(tensors):
        pieces[piece_of(name)[0]].append(name)

    def joined(names: list[str]) -> Tensor:
        parts = [tensors[name] for name in names]
        return torch.cat(parts) if len(parts) > 1 and parts[0].ndim else parts[0]

    return Lazy({whole: partial(joined, names) for whole, names in pieces.items()})


def split_off_shards(checkpoint: dict[str, Any]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """This rank's tensors by their stored names, and the rest of the checkpoint, which only rank 0 writes."""
    (optimizer,) = checkpoint["optimizer_states"]
    tensors = {f"weights/{name}": weight for name, weight in checkpoint["state_dict"].items()}
    for name, state in optimizer["state"].items():
        tensors |= {f"{key}/{name}": value for key, value in state.items()}
    return tensors, checkpoint | {"state_dict": {}, "optimizer_states": [{"order": optimizer["order"]}]}


def write_shards(
    tensors: dict[str, Tensor], rest: dict[str, Any], path: Path, group: dist.ProcessGroup | None
) -> str:
    """Called on every rank. Returns the manifest's SHA-256, or raises the same OSError on all."""
    unfinished, rank = path.with_name(f".{path.name}.partial"), dist.get_rank(group)

    def on_all(work: Callable[[], Any]) -> list[Any]:
        """Run `work` on every rank, and gather the results."""
        try:
            result = work()
        except OSError as error:
            result = error
        results: list[Any] = [None] * dist.get_world_size(group)
        dist.all_gather_object(results, result, group)
        if failure := next((outcome for outcome in results if isinstance(outcome, OSError)), None):
            raise failure
        return results

    def begin() -> None:
        if rank == 0:
            remove_folder(unfinished)
            unfinished.mkdir(parents=True)

    def write() -> dict[str, str]:
        try:
            # Copying ahead makes a CUDA stream, with which a new thread would open a context on GPU 0.
            writer = dcp.FileSystemWriter(unfinished, per_thread_copy_ahead=0)
            dcp.save(tensors, storage_writer=writer, process_group=group)
        except dcp.CheckpointException as error:
            cause = next(iter(error.failures.values()))[0]
            unknown = OSError(0, "a rank could not write its shard")
            raise (cause if isinstance(cause, OSError) else unknown) from None
        return {file.name: file_sha256(file) for file in unfinished.glob(f"__{rank}_*.distcp")}

    def finish(files: dict[str, str]) -> str | None:
        if rank != 0:
            return None
        files[".metadata"] = file_sha256(unfinished / ".metadata")
        files[_REST] = write_checkpoint(rest, unfinished / _REST)
        write_json(unfinished / MANIFEST, {"format_version": MANIFEST_VERSION, "files": files})
        remove_folder(path)  # an earlier attempt may have saved this step and failed to list it
        unfinished.rename(path)
        sync_folder(path.parent)
        return file_sha256(path / MANIFEST)

    on_all(begin)
    written = {name: digest for files in on_all(write) for name, digest in files.items()}
    return on_all(partial(finish, written))[0]


def read_shards(path: Path, sha256: str | None) -> dict[str, Any]:
    """Read a sharded checkpoint in one process, whatever the layout that wrote it."""
    try:
        if sha256 and file_sha256(path / MANIFEST) != sha256:
            raise DamagedCheckpoint(path, "damaged: its checksum is wrong")
        files = listed_files((path / MANIFEST).read_bytes())
        if any(file_sha256(path / name) != digest for name, digest in files.items()):
            raise DamagedCheckpoint(path, "damaged: a shard's checksum is wrong")
        read_versioned(path / MANIFEST, MANIFEST_VERSION)
        reader = _Reader(path)
        stored = reader.read_metadata().state_dict_metadata
    except FileNotFoundError as error:
        raise DamagedCheckpoint(path, "missing a file" if path.exists() else "missing") from error
    except (OSError, ValueError, KeyError, TypeError, EOFError, pickle.UnpicklingError) as error:
        raise DamagedCheckpoint(path, "damaged") from error

    def load(key: str) -> Tensor:
        about: Any = stored[key]
        tensors = {key: torch.empty(about.size, dtype=about.properties.dtype)}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*single process.*")
            dcp.load(tensors, storage_reader=reader, no_dist=True)
        return tensors[key]

    tensors = put_together(Lazy({key: partial(load, key) for key in stored}))
    weights: dict[str, Callable[[], Tensor]] = {}
    states: defaultdict[str, dict[str, Callable[[], Tensor]]] = defaultdict(dict)  # by their weights' names
    for key in tensors:
        kind, _, name = key.partition("/")
        if kind == "weights":
            weights[name] = partial(tensors.__getitem__, key)
        else:
            states[name][kind] = partial(tensors.__getitem__, key)
    checkpoint = read_checkpoint(path / _REST, files[_REST])
    state = dict(enumerate(Lazy(states[name]) for name in checkpoint["optimizer_states"][0]["order"]))
    return checkpoint | {"state_dict": Lazy(weights), "optimizer_states": [{"state": state}]}


class _Reader(dcp.FileSystemReader):
    """The stock reader unpickles whatever the metadata names, which could run code."""

    _metadata: dcp.Metadata | None = None

    def read_metadata(self, *_: Any, **__: Any) -> dcp.Metadata:
        if self._metadata is None:
            with (Path(self.path) / ".metadata").open("rb") as file:
                self._metadata = _MetadataUnpickler(file).load()
        return self._metadata


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("pathlib") and name.endswith("Path"):  # where it was written, which is not used
            return PurePath
        metadata = module in _METADATA_MODULES and name in _METADATA_CLASSES
        plain = module == "torch" and (name == "Size" or isinstance(vars(torch).get(name), torch.dtype))
        layout = (module, name) == ("torch.serialization", "_get_layout")
        if metadata or plain or layout:
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"{module}.{name} has no place in a checkpoint")
