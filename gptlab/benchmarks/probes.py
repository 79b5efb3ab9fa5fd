"""Measurements that train in the calling process. Most suites call them in a new one, through `probe`."""

import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from gptlab.benchmarks.contest import shortest_run
from gptlab.benchmarks.texts import SPEED_ONLY
from gptlab.config.compose import TRAIN, compose
from gptlab.errors import Interrupted
from gptlab.optim.optimizer import GPTOptimizer
from gptlab.runs.resume import new_start
from gptlab.tasks.pretrain import Pretrain
from gptlab.training.module import LanguageModule
from gptlab.training.run import CallbackFactory, fit, launch


def train(words: Sequence[str], *watchers: CallbackFactory, disk: Path | None = None) -> dict[str, Any]:
    """The summary of a run whose folder is not kept."""
    with tempfile.TemporaryDirectory(dir=disk) as folder:
        start = new_start(compose(TRAIN, [*words, f"out={folder}"]))
        summary = fit(launch(start, Pretrain().data(start)), watchers)
    if summary["status"] == "interrupted":  # the run stopped cleanly, but only a part of it was measured
        raise Interrupted("the benchmark was interrupted, and has no result.", summary["signal"])
    return summary


def losses(runs: list[list[str]]) -> dict[str, Any]:
    return {"losses": [train([*words, *SPEED_ONLY])["val_loss"] for words in runs]}


def shortest(words: list[str], target: float, most_steps: int) -> dict[str, Any]:
    def loss_after(steps: int) -> float:
        return train([*words, *SPEED_ONLY, f"train.max_steps={steps}"])["val_loss"]

    return {"steps": shortest_run(loss_after, target, most_steps)}


def overhead(words: list[str]) -> dict[str, Any]:
    """On a CPU, the share of a run's steps that is outside the four calls that a bare loop would make."""
    seconds = []

    def time_calls(owner: type, name: str, is_counted: Callable[[], bool] = lambda: True) -> None:
        method = getattr(owner, name)

        def timed(*arguments: Any, **named: Any) -> Any:
            started = time.perf_counter()
            result = method(*arguments, **named)
            elapsed = time.perf_counter() - started
            if is_counted():
                seconds.append(elapsed)
            return result

        setattr(owner, name, timed)  # never undone, since the process ends with this run

    time_calls(LanguageModule, "forward", torch.is_grad_enabled)  # not in validation
    time_calls(torch.Tensor, "backward")
    time_calls(GPTOptimizer, "_update")
    time_calls(GPTOptimizer, "zero_grad")
    summary = train(words)
    return {"overhead": 1 - sum(seconds) / summary["train_seconds"], **summary}
