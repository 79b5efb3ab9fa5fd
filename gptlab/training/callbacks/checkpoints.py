"""Save on the plan's cadence, at each new best validation, and at the end."""

import math
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lightning.pytorch.plugins.io import TorchCheckpointIO

from gptlab.planning.settings import Cadence
from gptlab.runs.checkpoint_file import write_checkpoint
from gptlab.runs.index import CheckpointIndex, Entry
from gptlab.runs.saver import Saver
from gptlab.training.callbacks.base import AfterStep
from gptlab.training.callbacks.throughput import Throughput
from gptlab.training.module import LanguageModel
from gptlab.training.progress import Alarm

_RUINED = 3  # a loss this many times that of guessing


class WholeFileIO(TorchCheckpointIO):
    """Lightning's own save goes through the temp folder, and can hide a permission error."""

    def save_checkpoint(
        self,
        checkpoint: dict[str, Any],
        path: str | Path,
        storage_options: Callable[[dict[str, Any]], None] | None = None,
    ) -> None:
        """`storage_options` is a function that takes the checkpoint over."""
        if storage_options:
            storage_options(checkpoint)
        else:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            write_checkpoint(checkpoint, Path(path))


class Checkpoints(AfterStep):
    def __init__(
        self, module: LanguageModel, index: CheckpointIndex, saver: Saver, cadence: Cadence, clock: Throughput
    ) -> None:
        super().__init__(module)
        self.index, self.saver, self.clock = index, saver, clock
        self.alarm = Alarm(cadence, self.progress)
        self._best_loss = index.best.val_loss if index.best else None
        self._owed = False  # a save was due while the model was in doubt

    def on_train_start(self, *_: object) -> None:
        plan = self.progress.plan
        if plan.monitoring.background_saves and plan.layout.state_shards == 1:
            moments = (tensor for state in self.module.optimizer.state.values() for tensor in state.values())
            self.saver.reserve([*self.module.state_dict().values(), *moments])

    def after_step(self) -> None:
        progress = self.progress
        loss = progress.val_part_loss if progress.validated else None
        improved = loss is not None and (self._best_loss is None or loss < self._best_loss)
        ending = progress.last or progress.stopping
        if not (self.alarm.due() or improved or ending or self._owed):
            return
        if self.saver.write_seconds is not None:
            progress.timed["save"] = self.saver.write_seconds
        with self.clock.paused("saving"):
            # A broken model must not push a sound one out.
            suspect = self._in_doubt(loss, ending=ending)
            self._owed = suspect and loss is None
            if not suspect or (ending and math.isfinite(loss or 0)):
                self._save(loss, suspect=suspect, ending=ending)
                self._best_loss = loss if improved else self._best_loss

    def _in_doubt(self, val_loss: float | None, *, ending: bool) -> bool:
        most = _RUINED * math.log(max(8, self.progress.plan.model.vocab_size))
        if val_loss is not None:
            return not val_loss < most
        # One skipped step means little, but a save that can wait for the next step does.
        return int(self.module.optimizer.skipped_in_a_row) > ending or float(self.module.step_loss) > most

    def _save(self, val_loss: float | None, *, suspect: bool, ending: bool) -> None:
        progress, monitoring = self.progress, self.progress.plan.monitoring
        sharded = progress.plan.layout.saves_shards
        path = self.index.path_for(progress.step, compressed=monitoring.compress, sharded=sharded)
        entry = Entry(progress.step, path.name, val_loss, progress.train_loss, suspect=suspect)

        def hand_over(checkpoint: dict[str, Any]) -> None:
            checkpoint["gptlab"]["entry"] = asdict(entry)
            if ending or not monitoring.background_saves:
                self.saver.save(checkpoint, entry, last=ending)
            else:
                self.saver.save_in_background(checkpoint, entry)

        self.module.trainer.save_checkpoint(path, weights_only=False, storage_options=hand_over)
