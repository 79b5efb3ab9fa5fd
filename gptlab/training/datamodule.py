"""The LightningDataModule of every task: workers, pinned memory, and the position in the data."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from types import TracebackType
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader

from gptlab.data.batches import Batch, Validation
from gptlab.datasets.dataset import Dataset
from gptlab.errors import UserError
from gptlab.planning.settings import Plan
from gptlab.processes import STOP_SIGNALS
from gptlab.training.clock import Clock


class LanguageDataModule(LightningDataModule):
    """A batch is a step's global batch, and the whole run is one Lightning epoch, so workers never restart.

    The batch of step N is a function of the seed, the data and N, so its state is only a position.
    """

    def __init__(self, data: Dataset, plan: Plan, clock: Clock, earlier: str | None = None) -> None:
        """`earlier` is the fingerprint that the same files had under earlier reading rules."""
        super().__init__()
        self._earlier = earlier
        self.data, self.plan, self.clock = data, plan, clock
        self.validation = data.validation(plan)
        self.steps_taken = self.sequences_taken = 0

    def state_dict(self) -> dict[str, Any]:
        fingerprint = self.data.facts.fingerprint
        return {"steps": self.steps_taken, "sequences": self.sequences_taken, "fingerprint": fingerprint}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict.get("fingerprint") not in (None, self._earlier, self.data.facts.fingerprint):
            raise UserError("That checkpoint was trained on other data. To resume it, build with its data.")
        self.steps_taken, self.sequences_taken = state_dict["steps"], state_dict["sequences"]

    def train_dataloader(self) -> "_StepLoader":
        return _StepLoader(self)

    def val_dataloader(self) -> Validation:
        return self.validation

    def transfer_batch_to_device(self, batch: Batch, device: torch.device, dataloader_idx: int) -> Batch:
        return batch.to(device, non_blocking=device.type == "cuda")


class _StepLoader:
    """The steps from the DataModule's position on, each already on the device."""

    def __init__(self, owner: LanguageDataModule) -> None:
        self._owner, self.state_dict, self.load_state_dict = owner, owner.state_dict, owner.load_state_dict
        self._steps = owner.data.steps(owner.plan, owner.sequences_taken)
        self._first_step = owner.steps_taken

    def __len__(self) -> int:
        """The steps of the whole run. Lightning counts those before a resume too, and would end early."""
        return self._first_step + len(self._steps)

    def __iter__(self) -> Iterator[Batch]:
        settings = self._owner.plan.loader
        loader = DataLoader(
            self._steps,
            batch_size=None,
            sampler=range(self._owner.steps_taken - self._first_step, len(self._steps)),
            collate_fn=_unchanged,
            num_workers=settings.workers,
            persistent_workers=settings.persistent_workers and settings.workers > 0,
            prefetch_factor=settings.prefetch if settings.workers else None,
            pin_memory=settings.pin_memory,
            # Python 3.14's default, a fork server, takes seconds, and its workers outlive a killed run.
            multiprocessing_context="fork" if settings.workers and sys.platform == "linux" else None,
            worker_init_fn=_start_worker,
            generator=torch.Generator(),  # or the loader would draw from the generator that dropout uses
        )
        return self._counted(iter(loader))  # which starts the workers now, as part of the start-up

    def _counted(self, items: Iterator[Any]) -> Iterator[Batch]:
        owner, trainer = self._owner, self._owner.trainer
        device = trainer.strategy.root_device if trainer else torch.device(owner.plan.hardware.kind)
        owner.clock.mark("other")
        for item in items:
            batch = self._steps.on_device(item, device)
            owner.steps_taken += 1
            owner.sequences_taken += batch.sequences
            owner.clock.mark("data")
            yield batch
            owner.clock.mark("other")


def _unchanged(item: Any) -> Any:
    return item


def _start_worker(_worker: int) -> None:
    _shield_from_signals()
    sys.excepthook = _unless_hung_up


def _unless_hung_up(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    """A run that is killed while it takes a batch breaks the worker's connection. That is not the cause."""
    if not isinstance(error, ConnectionError | EOFError):
        sys.__excepthook__(kind, error, trace)


def _shield_from_signals() -> None:
    """A signal often goes to every process of a job, and a worker's death would end the run unsaved."""
    for number in set(STOP_SIGNALS) - {signal.SIGTERM}:
        signal.signal(number, signal.SIG_IGN)
    if sys.platform == "linux":
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_exit_when_the_parent_asks, args=(os.getppid(),), daemon=True).start()
    elif sys.platform != "win32":
        os.setpgid(0, 0)  # a worker still exits by itself when the main process is gone


def _exit_when_the_parent_asks(parent: int) -> None:
    if sys.platform == "linux":
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent:
            pass
    os._exit(0)
