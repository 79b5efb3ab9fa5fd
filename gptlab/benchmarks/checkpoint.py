"""`suite=checkpoint`: how long a save holds training up, beside an ordinary synced save."""

import os
import time
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback

from gptlab.benchmarks import probes
from gptlab.benchmarks.contest import Bench, medians, verdict
from gptlab.benchmarks.texts import save_text, size_words, stand_in_text
from gptlab.hardware.detect import synchronize
from gptlab.runs.checkpoints import write_checkpoint
from gptlab.training.callbacks.checkpoints import Checkpoints

TARGET_SHARE = 0.1
SAVES = 5
MODEL = ("model=gpt_small", "optim=adamw")


class _Compare(Callback):
    """Before each step, waits for the run's save to end, then times an ordinary save of the same state."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.blocked: list[float] = []
        self.ordinary: list[float] = []
        self.sizes: dict[str, float] = {}

    def on_train_batch_start(self, trainer: Any, module: Any, *_: object) -> None:
        next(callback for callback in trainer.callbacks if isinstance(callback, Checkpoints)).saver.wait()
        if module.counters.step:
            self.blocked.append(module.clock.read()["saving"] - sum(self.blocked))
            synchronize(module.device)
            started = time.perf_counter()
            trainer.save_checkpoint(self.path, weights_only=False, storage_options=self._save)
            self.ordinary.append(time.perf_counter() - started)
            self.sizes["bytes"] = self.path.stat().st_size
            self.path.unlink()
        if module.counters.step == SAVES:
            trainer.save_checkpoint(self.path, weights_only=False, storage_options=self._compress)

    def _save(self, checkpoint: dict[str, Any]) -> None:
        with self.path.open("wb") as file:
            torch.save(checkpoint, file)
            file.flush()
            os.fsync(file.fileno())

    def _compress(self, checkpoint: dict[str, Any]) -> None:
        path, started = self.path.with_suffix(".zst"), time.perf_counter()
        write_checkpoint(checkpoint, path)
        self.sizes["compressed_seconds"] = time.perf_counter() - started
        self.sizes["compressed_bytes"] = path.stat().st_size
        path.unlink()


def run_checkpoint(bench: Bench) -> dict[str, Any]:
    path = save_text(bench.folder, stand_in_text(100_000, 32768))
    words = [
        *(*MODEL, f"data.path={path}", "data.tokenizer=char", "data.val_fraction=0.002"),
        *size_words(context=128, batch_size=2, steps=SAVES + 1),
        *("train.sample_tokens=0", "gpu.compile=false", "checkpoint.every_steps=1"),
    ]
    measured = _Compare(bench.folder / "ordinary.ckpt")
    probes.train(words, lambda _: measured, disk=bench.folder)
    sizes = measured.sizes
    rows = {
        name: medians([{"blocked_seconds": seconds} for seconds in times]) | {"file_bytes": sizes["bytes"]}
        for name, times in (("torch.save, synced", measured.ordinary), ("gptlab", measured.blocked))
    }
    ordinary, blocked = (row["blocked_seconds"] for row in rows.values())
    line = f"A save blocks for {blocked / ordinary:.1%} of an ordinary one (target: {TARGET_SHARE:.0%})"
    result = verdict({line: blocked <= TARGET_SHARE * ordinary})
    result["verdict"] += (
        f"\ncheckpoint.compress saves {1 - sizes['compressed_bytes'] / sizes['bytes']:.1%}, and takes "
        f"{sizes['compressed_seconds']:.1f}s to write."
    )
    return {"contestants": rows, "blocked_share": blocked / ordinary, **sizes, **result}
