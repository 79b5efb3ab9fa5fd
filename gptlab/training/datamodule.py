"""The LightningDataModule: workers, pinned memory, copies and preloading."""

import os
import signal
import sys
import threading

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader

from gptlab.data.batches import TrainingSteps, ValidationBatch, ValidationWindows
from gptlab.data.tokens import PreparedData
from gptlab.training.module import Batch
from gptlab.training.progress import Progress
from gptlab.training.stopwatch import Timed

ENDLESS = 2**50  # sequences in a run that only the clock ends


class TokenData(LightningDataModule):
    """The whole run is one pass over its loader, so workers never restart between epochs."""

    def __init__(self, data: PreparedData, progress: Progress) -> None:
        super().__init__()
        plan = progress.plan
        self.data, self.plan, self.progress = data, plan, progress
        self.validation = ValidationWindows(
            data.val(),
            seq_len=plan.seq_len,
            batch_size=plan.execution.batch_size * plan.layout.ranks // plan.layout.tensor,
            part_tokens=plan.monitoring.val_part_tokens,
        )
        self._preloaded: Tensor | None = None
        self._copies: torch.cuda.Stream | None = None

    def train_dataloader(self) -> Timed[Tensor]:
        plan, loader = self.plan, self.plan.loader
        steps = TrainingSteps(
            self.data,
            seq_len=plan.seq_len,
            step_size=plan.step_size,
            # Lightning validates only after a batch, so a run with no step left still gets one.
            sequences=max(plan.length.max_sequences or ENDLESS, self.progress.sequences + 1),
            first=self.progress.sequences,
            seed=plan.seed,
            starts_only=loader.preload,
        )
        batches = DataLoader(
            steps,
            batch_size=None,
            num_workers=loader.workers,
            persistent_workers=loader.persistent_workers and loader.workers > 0,
            prefetch_factor=loader.prefetch if loader.workers else None,
            pin_memory=loader.pin_memory,
            # Python 3.14's default, a fork server, takes seconds, and its workers outlive a killed run.
            multiprocessing_context="fork" if loader.workers and sys.platform == "linux" else None,
            worker_init_fn=_shield_from_signals,
            generator=torch.Generator(),  # or the loader would draw from the generator that dropout uses
        )
        return Timed(batches, len(steps), self.progress.stopwatch)

    def val_dataloader(self) -> ValidationWindows:
        return self.validation

    def transfer_batch_to_device(
        self, batch: Tensor | ValidationBatch, device: torch.device, dataloader_idx: int
    ) -> Batch | ValidationBatch:
        non_blocking = device.type == "cuda"
        if isinstance(batch, ValidationBatch):
            return batch._replace(windows=batch.windows.to(device, non_blocking=non_blocking))
        batch = self._copy_aside(batch, device) if non_blocking else batch.to(device)
        windows = self._gather(batch) if self.plan.loader.preload else batch.long()
        return Batch(windows[:, :-1], windows[:, 1:])

    def _copy_aside(self, batch: Tensor, device: torch.device) -> Tensor:
        """On a stream of its own, so that it overlaps the step before, which the GPU is still working on."""
        self._copies = self._copies or torch.cuda.Stream(device)
        with torch.cuda.stream(self._copies):
            batch = batch.to(device, non_blocking=True)
        (computing := torch.cuda.current_stream(device)).wait_stream(self._copies)
        batch.record_stream(computing)
        return batch

    def _gather(self, starts: Tensor) -> Tensor:
        if self._preloaded is None:
            # Torch cannot index unsigned types on every device, so the bits travel as signed ones.
            tokens = self.data.train()
            self._preloaded = torch.from_numpy(np.array(tokens).view(f"<i{tokens.itemsize}")).to(
                starts.device
            )
        positions = starts[:, None] + torch.arange(self.plan.seq_len + 1, device=starts.device)
        unsigned = 2 ** (8 * self._preloaded.itemsize) - 1
        return self._preloaded[positions % len(self._preloaded)].long() & unsigned


def _shield_from_signals(_worker: int) -> None:
    """A signal often goes to every process of a job, and a worker's death would end the run unsaved."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "linux":
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_exit_when_the_parent_asks, args=(os.getppid(),), daemon=True).start()
    elif sys.platform != "win32":
        os.setpgid(0, 0)  # a worker still exits by itself when the main process is gone


def _exit_when_the_parent_asks(parent: int) -> None:
    if sys.platform == "linux":
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent:
            pass
    os._exit(0)
