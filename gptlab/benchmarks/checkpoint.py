"""`suite=checkpoint`: how long a save holds training up, beside an ordinary synced save."""

import os
import shutil
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from gptlab.benchmarks.contest import verdict, whole
from gptlab.benchmarks.texts import stand_in_text
from gptlab.config.compose import TRAIN, compose
from gptlab.files import write_text
from gptlab.hardware.detect import synchronize
from gptlab.reporting.data import data_in_view
from gptlab.runs.checkpoints import write_checkpoint
from gptlab.runs.resume import find_start
from gptlab.training.callbacks.checkpoints import Checkpoints
from gptlab.training.callbacks.metrics import Metrics
from gptlab.training.module import LanguageModule
from gptlab.training.run import fit, launch

TARGET_SHARE = 0.1
SAVES = 5
MODEL = ("model=gpt_small", "optim=adamw")


class _Compare(Callback):
    """Before each step, waits for the run's own save to end, then makes an ordinary one of the same state."""

    def __init__(self, module: LanguageModule, path: Path) -> None:
        self.module, self.path = module, path
        self.blocked: list[float] = []
        self.ordinary: list[float] = []
        self.sizes: dict[str, float] = {}

    def on_train_batch_start(self, trainer: Trainer, *_: object) -> None:
        progress = self.module.counters
        callbacks: Sequence[Callback] = trainer.callbacks  # type: ignore[attr-defined]
        next(callback for callback in callbacks if isinstance(callback, Checkpoints)).saver.wait()
        if progress.step:
            self.blocked.append(self.module.clock.read()["saving"] - sum(self.blocked))
            synchronize(self.module.device)
            started = time.perf_counter()
            trainer.save_checkpoint(self.path, weights_only=False, storage_options=self._save)
            self.ordinary.append(time.perf_counter() - started)
            self.sizes["bytes"] = self.path.stat().st_size
            self.path.unlink()
        if progress.step == SAVES:
            trainer.save_checkpoint(self.path, weights_only=False, storage_options=self._compress)

    def _save(self, checkpoint: dict[str, Any]) -> None:
        with self.path.open("wb") as file:
            torch.save(checkpoint, file)
            file.flush()
            os.fsync(file.fileno())

    def _compress(self, checkpoint: dict[str, Any]) -> None:
        path, started = self.path.with_suffix(".zst"), time.perf_counter()
        write_checkpoint(checkpoint, path)
        self.sizes |= {
            "compressed_seconds": time.perf_counter() - started,
            "compressed_bytes": path.stat().st_size,
        }
        path.unlink()


def run_checkpoint(folder: Path) -> dict[str, Any]:
    write_text(folder / "text.txt", stand_in_text(100_000, 32768))
    words = [
        *(*MODEL, f"data.path={folder / 'text.txt'}", "data.tokenizer=char", "data.val_fraction=0.002"),
        *("train.seq_len=128", "train.batch_size=2", f"train.max_steps={SAVES + 1}", "train.sample_tokens=0"),
        *("gpu.compile=false", "checkpoint.every_steps=1", f"out={folder / 'run'}"),
    ]
    probes: list[_Compare] = []

    def probe(metrics: Metrics) -> Callback:
        probes.append(_Compare(metrics.module, folder / "ordinary.ckpt"))
        return probes[0]

    with find_start(compose(TRAIN, words)) as start:
        summary = fit(launch(start, data_in_view(start)), [probe])
    shutil.rmtree(folder / "run")
    whole(summary)
    (measured,) = probes
    sizes = measured.sizes
    blocked, ordinary = statistics.median(measured.blocked), statistics.median(measured.ordinary)
    rows = {
        "torch.save, synced": {
            "blocked_seconds": ordinary,
            "file_bytes": sizes["bytes"],
            "runs": [{"blocked_seconds": own} for own in measured.ordinary],
        },
        "gptlab": {
            "blocked_seconds": blocked,
            "file_bytes": sizes["bytes"],
            "runs": [{"blocked_seconds": own} for own in measured.blocked],
        },
    }
    line = f"A save blocks for {blocked / ordinary:.1%} of an ordinary one (target: {TARGET_SHARE:.0%})"
    result = verdict({line: blocked <= TARGET_SHARE * ordinary})
    result["verdict"] += (
        f"\ncheckpoint.compress saves {1 - sizes['compressed_bytes'] / sizes['bytes']:.1%}, and takes "
        f"{sizes['compressed_seconds']:.1f}s to write."
    )
    return {"contestants": rows, "blocked_share": blocked / ordinary, **sizes, **result}
