"""Who writes a checkpoint when there are several ranks."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gptlab.parallel.group import ProcessGroup, Ranks
from gptlab.planning.settings import Plan
from gptlab.runs.index import CheckpointIndex, Entry
from gptlab.runs.saver import Saver


def saver_for(plan: Plan, group: ProcessGroup, index: CheckpointIndex, **hooks: Callable[[], None]) -> Saver:
    keep = plan.monitoring.keep_checkpoints
    if plan.layout.saves_shards:
        return ShardSaver(index, keep=keep, **hooks)
    if group.is_rank_zero:
        return Saver(index, keep=keep, **hooks)
    return Bystander(index, keep=keep, **hooks)


class Bystander(Saver):
    """The saver of a rank that writes nothing, since rank 0 has the whole state."""

    def reserve(self, tensors: Iterable[Tensor]) -> None:
        pass

    def save_in_background(self, checkpoint: dict[str, Any], entry: Entry) -> None:
        pass

    def save(self, checkpoint: dict[str, Any], entry: Entry, *, last: bool) -> None:
        pass


class ShardSaver(Saver):
    """Each rank writes its own shards. All succeed, fail, try again and give up together."""

    def __init__(self, index: CheckpointIndex, *, keep: int, **hooks: Callable[[], None]) -> None:
        super().__init__(index, keep=keep, **hooks)
        self._group = Ranks.new_host_group()  # a separate group, since steps go on during a save

    def reserve(self, tensors: Iterable[Tensor]) -> None:
        """The stager makes its own copy."""

    def cancel(self) -> None:
        """The other ranks may be gone, so the write is not waited for. Unfinished, it is never listed."""
        self._thread = None

    def _copy(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        from torch.distributed.checkpoint.staging import BlockingAsyncStager

        sharded = {key: checkpoint[key] for key in ("state_dict", "optimizer_states")}
        rest = {key: value for key, value in checkpoint.items() if key not in sharded}
        with torch.no_grad():
            return super()._copy(rest) | BlockingAsyncStager().stage(sharded)

    def _write(self, checkpoint: dict[str, Any], entry: Entry, path: Path) -> None:
        from gptlab.runs.shards import split_off_shards, write_shards

        sha256, failure = write_shards(*split_off_shards(checkpoint), path, self._group), [None]
        if dist.get_rank() == 0:
            try:
                self._list(entry, sha256)
            except OSError as error:
                failure = [error]  # type: ignore[list-item]
        dist.broadcast_object_list(failure, 0, self._group)
        if failure[0]:
            raise failure[0]

    def _gives_up(self, seconds: float) -> bool:
        votes = torch.tensor(int(super()._gives_up(seconds)))
        dist.all_reduce(votes, group=self._group)
        return bool(votes)
