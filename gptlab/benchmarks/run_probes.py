"""Measurements that train in a process of their own. Each takes its arguments as JSON, and prints JSON."""

import json
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, redirect_stdout
from typing import Any
from unittest import mock

import torch

from gptlab.benchmarks.contest import SPEED_ONLY, shortest_run, whole
from gptlab.config.compose import TRAIN, compose
from gptlab.data.prepare import prepare
from gptlab.optim.optimizer import GPTOptimizer
from gptlab.runs.resume import new_start
from gptlab.training.module import LanguageModule
from gptlab.training.run import fit, launch


def _train(words: Sequence[str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        request = compose(TRAIN, [*words, f"out={folder}"])
        return whole(fit(launch(new_start(request), prepare(request.config.data))))


def losses(runs: list[list[str]]) -> dict[str, Any]:
    return {"losses": [_train([*words, *SPEED_ONLY])["val_loss"] for words in runs]}


def shortest(words: list[str], target: float, most_steps: int) -> dict[str, Any]:
    def loss_after(steps: int) -> float:
        return _train([*words, *SPEED_ONLY, f"train.max_steps={steps}"])["val_loss"]

    return {"steps": shortest_run(loss_after, target, most_steps)}


def overhead(words: list[str]) -> dict[str, Any]:
    """On a CPU, the share of a run's steps that is outside the four calls that a bare loop would make."""
    spent = [0.0]

    def timed(function: Callable[..., Any], counts: Callable[[], bool]) -> Callable[..., Any]:
        def call(*arguments: Any, **named: Any) -> Any:
            started = time.perf_counter()
            result = function(*arguments, **named)
            spent[0] += (time.perf_counter() - started) * counts()
            return result

        return call

    with ExitStack() as patches:
        for owner, name, counts in (
            (LanguageModule, "forward", torch.is_grad_enabled),  # not in validation
            (torch.Tensor, "backward", lambda: True),
            (GPTOptimizer, "_update", lambda: True),
            (GPTOptimizer, "zero_grad", lambda: True),
        ):
            patches.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name), counts)))
        summary = _train(words)
    return {"overhead": 1 - spent[0] / summary["train_seconds"], **summary}


if __name__ == "__main__":
    probes: dict[str, Callable[..., Any]] = {"losses": losses, "shortest": shortest, "overhead": overhead}
    with redirect_stdout(sys.stderr):
        result = probes[sys.argv[1]](**json.loads(sys.argv[2]))
    print(json.dumps(result))
