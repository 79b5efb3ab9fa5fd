"""Save at the plan's interval, at each new best validation, and at the end; and load what was saved."""

import io
import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO
from torch import Tensor

from gptlab.judging.checker import CheckerFailed
from gptlab.planning.settings import Interval
from gptlab.runs.checkpoints import CALLBACK_KEYS, DATA_KEY, write_checkpoint
from gptlab.runs.index import ENTRY, CheckpointIndex, Entry
from gptlab.runs.loading import read_entry
from gptlab.runs.saver import Saver
from gptlab.training.callbacks.control import AfterStep, Trigger
from gptlab.training.callbacks.metrics import Metrics

log = logging.getLogger(__name__)

_RUINED = 3  # a loss this many times that of guessing


class VerifiedIO(TorchCheckpointIO):
    """Lightning's own saves through the temp folder, can hide a permission error, and verifies nothing."""

    def __init__(self, verified: dict[str, Any] | None = None) -> None:
        """`verified` is the checkpoint to resume from, if planning has had to read it already."""
        super().__init__()
        self._verified = verified

    def load_checkpoint(self, path: str | Path, *_: Any, **__: Any) -> dict[str, Any]:
        checkpoint, self._verified = self._verified or read_entry(Path(path)), None
        return checkpoint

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
    """It comes last, so that every other callback has seen the step that it saves."""

    def __init__(self, metrics: Metrics, index: CheckpointIndex, saver: Saver, interval: Interval) -> None:
        super().__init__(metrics.control)
        self.metrics, self.index, self.saver, self._interval = metrics, index, saver, interval
        self._best_loss = index.best.val_loss if index.best else None
        self._owed = False  # a save was due while the model was in doubt
        self._unsaved: set[str] = set()

    def on_train_start(self, *_: object) -> None:
        plan, self._trigger = self.module.plan, Trigger(self._interval, self.module)
        if plan.monitoring.background_saves and plan.layout.state_shards == 1:
            moments = (tensor for state in self.module.optimizer.state.values() for tensor in state.values())
            tensors = [*self.module.state_dict().values(), *moments]
            self.saver.reserve(tensor for tensor in tensors if isinstance(tensor, Tensor))

    def after_step(self) -> None:
        module = self.module
        loss = module.counters.val_part_loss if module.validated else None
        improved = loss is not None and (self._best_loss is None or loss < self._best_loss)
        ending = module.position.at_end or self.control.stop_signal is not None
        if not (self._trigger.due(self.control.now) or improved or ending or self._owed):
            return
        if self.saver.write_seconds is not None:
            module.clock.timed["save"] = self.saver.write_seconds
        with self.metrics.paused("saving"):
            # A broken model must not push a sound one out.
            suspect = self._in_doubt(loss, ending=ending)
            self._owed = suspect and loss is None
            if not suspect or (ending and math.isfinite(loss or 0)):
                self._save(loss, suspect=suspect, ending=ending)
                self._best_loss = loss if improved else self._best_loss

    def on_exception(self, _trainer: object, _module: object, error: BaseException) -> None:
        """A checker fails between two steps, so all that has been learned can be kept."""
        module, latest = self.module, self.index.latest
        has_average_in_place = module.plan.average and self.control.validating
        if isinstance(error, CheckerFailed) and module.clock.running and not has_average_in_place:
            self.saver.wait()
            if module.counters.step > (latest.step if latest else 0):
                self._save(None, suspect=False, ending=True)

    def _in_doubt(self, val_loss: float | None, *, ending: bool) -> bool:
        most = _RUINED * math.log(max(8, self.module.plan.model.vocab_size))
        if self.module.record.data.has_checker:  # whose rewards may be of any size
            most = math.inf
        if val_loss is not None:
            return not val_loss < most
        # One skipped step means little, but a save that can wait for the next step does.
        return int(self.module.optimizer.skipped_in_a_row) > ending or float(self.module.step_loss) > most

    def _save(self, val_loss: float | None, *, suspect: bool, ending: bool) -> None:
        plan, step = self.module.plan, self.module.counters.step
        path = self.index.path_for(
            step, compressed=plan.monitoring.compress, sharded=plan.layout.saves_shards
        )
        entry = Entry(step, path.name, val_loss, self.metrics.train_loss, suspect=suspect)

        def hand_over(checkpoint: dict[str, Any]) -> None:
            checkpoint["gptlab"]["entry"] = ENTRY.dump(entry)
            # A step that has failed has taken its batch already.
            checkpoint[DATA_KEY] |= {"steps": step, "sequences": self.module.counters.sequences}
            checkpoint["callbacks"] = dict(filter(self._loads_again, checkpoint["callbacks"].items()))
            if ending or not plan.monitoring.background_saves:
                self.saver.save(checkpoint, entry, last=ending)
            else:
                self.saver.save_in_background(checkpoint, entry)

        self.module.trainer.save_checkpoint(path, weights_only=False, storage_options=hand_over)

    def _loads_again(self, item: tuple[str, Any]) -> bool:
        """A user's callback that keeps an object in its state would make the whole checkpoint unreadable."""
        key, state = item
        try:
            if key not in CALLBACK_KEYS:
                torch.save(state, buffer := io.BytesIO())
                torch.load(io.BytesIO(buffer.getvalue()), map_location="meta", weights_only=True)
        except Exception:  # pickling runs the object's own code
            if key not in self._unsaved:
                log.warning(
                    "The state of %s is not saved. Keep only tensors and plain containers in it.", key
                )
            self._unsaved.add(key)
            return False
        return True
