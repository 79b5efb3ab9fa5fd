"""Write checkpoints in the background, from a copy in host memory."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from gptlab.errors import GptlabError
from gptlab.runs.checkpoints import write_checkpoint
from gptlab.runs.index import CheckpointIndex, Entry

log = logging.getLogger(__name__)

_Kind = tuple[torch.Size, torch.dtype, bool]  # a tensor's shape and type, and whether it is on a GPU

RETRY_SECONDS = (0.5, 2, 5, 15, 60)  # the last is repeated
LAST_SAVE_ATTEMPTS = 3


class Saver:
    """It holds one copy of the state, so a save waits until the previous one has been written."""

    def __init__(
        self, index: CheckpointIndex, *, keep: int, before: Callable[[], None], after: Callable[[], None]
    ) -> None:
        self._index, self._keep, self._before, self._after = index, keep, before, after
        self._buffers: defaultdict[_Kind, list[Tensor]] = defaultdict(list)
        self._thread: threading.Thread | None = None
        self._superseded, self._cancelled = threading.Event(), threading.Event()
        self.write_seconds: float | None = None  # what the last write took

    def reserve(self, tensors: Iterable[Tensor]) -> None:
        """Get the copy's memory ready ahead of time: touching fresh pages takes longer than copying."""
        wanted = [(tensor.shape, tensor.dtype, tensor.is_cuda) for tensor in tensors]

        def allocate() -> None:
            can_pin = True
            for shape, dtype, on_gpu in wanted:
                try:
                    buffer = torch.zeros(shape, dtype=dtype, pin_memory=on_gpu and can_pin)
                except RuntimeError as error:  # WSL, for one, limits how much may be pinned
                    if not (on_gpu and can_pin):
                        raise
                    cause = str(error).partition("\n")[0]
                    log.warning("Cannot pin memory (%s). Saves use ordinary memory, which is slower.", cause)
                    buffer, can_pin = torch.zeros(shape, dtype=dtype), False
                self._buffers[shape, dtype, on_gpu].append(buffer)

        # Pinning memory in another thread could disturb the recording of a CUDA graph.
        if any(on_gpu for *_, on_gpu in wanted):
            allocate()
        else:
            self._start(allocate)

    def save_in_background(self, checkpoint: dict[str, Any], entry: Entry) -> None:
        self.wait()
        copy = self._copy(checkpoint)
        self._start(lambda: self._keep_trying(copy, entry))

    def save(self, checkpoint: dict[str, Any], entry: Entry, *, last: bool) -> None:
        self.wait()
        for attempt in range(LAST_SAVE_ATTEMPTS if last else 1):
            if attempt:
                time.sleep(RETRY_SECONDS[attempt - 1])
            if (problem := self._try(checkpoint, entry)) is None:
                return
            if not attempt:
                log.warning("%s %s", problem, "Trying again." if last else "The next save will try again.")
        if last:
            if earlier := self._index.latest:
                raise GptlabError(f"{problem} The latest checkpoint is of step {earlier.step:,}.")
            raise GptlabError(f"{problem} The run has no checkpoint.")

    def wait(self) -> None:
        """Wait for the write that is under way. A write that keeps failing is given up."""
        if self._thread:
            self._superseded.set()
            self._thread.join()
            self._thread = None
            self._superseded.clear()

    def cancel(self) -> None:
        self._cancelled.set()
        self.wait()

    def _start(self, work: Callable[[], None]) -> None:
        self._thread = threading.Thread(target=work, name="gptlab-saver", daemon=True)
        self._thread.start()

    def _copy(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        used: defaultdict[_Kind, int] = defaultdict(int)

        def copied(tensor: Tensor) -> Tensor:
            kind = (tensor.shape, tensor.dtype, tensor.is_cuda)
            if used[kind] == len(self._buffers[kind]):
                self._buffers[kind].append(torch.empty(tensor.shape, dtype=tensor.dtype))
            used[kind] += 1
            return self._buffers[kind][used[kind] - 1].copy_(tensor.detach())

        return tree_map_only(Tensor, copied, checkpoint)  # which also makes every container anew

    def _keep_trying(self, checkpoint: dict[str, Any], entry: Entry) -> None:
        failures = 0
        while (problem := self._try(checkpoint, entry)) and not self._cancelled.is_set():
            if not failures:
                log.warning("%s Training goes on, and the save is tried again meanwhile.", problem)
            if self._gives_up(RETRY_SECONDS[min(failures, len(RETRY_SECONDS) - 1)]):
                return
            failures += 1
        if failures and not problem:
            log.info("The checkpoint of step %d is saved after all.", entry.step)

    def _try(self, checkpoint: dict[str, Any], entry: Entry) -> str | None:
        """Write once, and return what went wrong, if anything did."""
        path, started = self._index.folder / entry.file, time.perf_counter()
        try:
            self._before()
            self._write(checkpoint, entry, path)
        except (OSError, RuntimeError, MemoryError) as error:
            cause = getattr(error, "strerror", None) or repr(error)
            return f"Cannot save {path}: {cause}. Check the disk's free space and the folder's rights."
        self.write_seconds = time.perf_counter() - started
        self._after()
        return None

    def _gives_up(self, seconds: float) -> bool:
        """Wait that long before trying again, unless a newer save comes."""
        return self._superseded.wait(seconds)

    def _write(self, checkpoint: dict[str, Any], entry: Entry, path: Path) -> None:
        self._list(entry, write_checkpoint(checkpoint, path, self._cancelled))

    def _list(self, entry: Entry, sha256: str) -> None:
        self._index.add(replace(entry, sha256=sha256), keep=self._keep)
