"""Run contestants in turn, each time in a fresh process, and take medians.

A contestant is a command. `probe` makes one from a function, which this module calls when it is run.
"""

import json
import logging
import os
import statistics
import subprocess
import sys
import time
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from gptlab.config.schema import BenchConfig, Precision
from gptlab.errors import GptlabError
from gptlab.hardware.facts import KERNEL_CACHE_VARIABLES, Hardware

log = logging.getLogger(__name__)

Command = Sequence[str]
PLAN_CHOICES = ("batch_size", "recompute", "offload")
Rows = dict[str, dict[str, Any]]  # each contestant's measures
MEASURES = (
    *PLAN_CHOICES,
    *("val_loss", "tokens", "train_seconds", "command_seconds", "tokens_per_second", "mfu"),
    *("peak_memory_bytes", "text_bytes", "tokenize_seconds", "text_bytes_per_second"),
    *("start_seconds", "open_seconds", "memory_bytes", "capacity_bytes", "memory_retries"),
    *("sequences", "steps", "state_bytes", "overhead"),
)
ONE_THREAD = {"OMP_NUM_THREADS": "1"}
_RESOLUTION, _CANDIDATES = 1.04, 63  # six runs decide among these lengths, which span a factor of 11


@dataclass(frozen=True)
class Bench:
    """What every suite is given."""

    config: BenchConfig
    hardware: Hardware
    folder: Path  # the suite's scratch folder, for texts and runs
    text_name: str = ""
    text: str = ""

    @property
    def precision(self) -> Precision:
        return self.hardware.best_precision if self.config.precision == "auto" else self.config.precision

    def contest(self, contestants: Mapping[str, Command], part: str = "", **options: Any) -> Rows:
        return run_contest(contestants, self.config.repeats, self.folder / part, **options)


def gptlab_train(*words: str) -> Command:
    return ["gptlab.train", *words, "json=true"]


def probe(function: Callable[..., dict[str, Any]], **arguments: object) -> Command:
    """A command that calls the function in a new process. The arguments and the result travel as JSON."""
    return [__name__, f"{function.__module__}:{function.__name__}", json.dumps(arguments)]


def run_contest(
    contestants: Mapping[str, Command],
    repeats: int,
    folder: Path,
    *,
    may_be_refused: bool = False,
    environment: Mapping[str, str] | None = None,
    begun: Mapping[str, dict[str, Any]] | None = None,
    measures: Sequence[str] = MEASURES,
) -> Rows:
    """Each contestant's medians, with its single runs under `runs`.

    `begun` has the results of first runs that were made already. With `may_be_refused`, a contestant that
    does not fit in memory is left out.
    """
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in contestants}
    for repeat in range(repeats):
        for number, (name, command) in enumerate(contestants.items()):
            result = (begun or {}).get(name) if repeat == 0 else None
            try:
                if result is None:
                    log.info("Running %s (%d of %d)", name, repeat + 1, repeats)
                    words = list(command)
                    if command[0] in ("gptlab.train", "gptlab.finetune"):
                        words.append(f"out={run_folder(folder, number, repeat)}")
                    result = ask(words, environment)
                runs[name].append({key: result[key] for key in measures if result.get(key) is not None})
            except GptlabError as error:
                if not (may_be_refused and "is available on" in str(error)):
                    raise
    return {name: medians(finished) for name, finished in runs.items() if finished}


def medians(runs: list[dict[str, float]]) -> dict[str, Any]:
    return {key: statistics.median(run[key] for run in runs) for key in runs[0]} | {"runs": runs}


def run_folder(folder: Path, contestant: int, repeat: int = 0) -> Path:
    return folder / f"{contestant}-{repeat}"


def peer_environment() -> dict[str, str]:
    """The environment without the variables that gptlab sets for itself, so that a peer has its defaults."""
    return {name: value for name, value in os.environ.items() if name not in KERNEL_CACHE_VARIABLES}


def ask(command: Command, environment: Mapping[str, str] | None = None) -> dict[str, Any]:
    """What a module prints as JSON, and how long its process took."""
    words, started = [sys.executable, "-m", *command], time.perf_counter()
    variables = peer_environment() | dict(environment or {})
    done = subprocess.run(words, capture_output=True, encoding="utf-8", errors="replace", env=variables)
    if done.returncode:
        raise GptlabError(f"{command[0]} failed with exit status {done.returncode}:\n{done.stderr[-2000:]}")
    return {**json.loads(done.stdout), "command_seconds": time.perf_counter() - started}


def against_first(rows: Mapping[str, dict[str, Any]], *keys: str) -> Rows:
    """Keep only `keys` in each row. If the first is a rate or a time, each row also gets a `speed_ratio`.

    That is its speed over the first row's, so a ratio above 1 is faster.
    """
    first, measure = next(iter(rows.values())), keys[0]
    table = {}
    for name, row in rows.items():
        table[name] = {key: row[key] for key in (*keys, "runs")}
        if measure == "tokens_per_second":
            table[name]["speed_ratio"] = row[measure] / first[measure]
        elif measure == "train_seconds":
            table[name]["speed_ratio"] = first[measure] / row[measure]
    return table


def verdict(checks: Mapping[str, bool], notes: Sequence[str] = ()) -> dict[str, Any]:
    """`checks` maps each target's line to whether it is met."""
    lines = (f"{line}: {'met' if met else 'MISSED'}." for line, met in checks.items())
    return {"target_met": all(checks.values()), "verdict": "\n".join([*notes, *lines])}


def shortest_run(loss_after: Callable[[int], float], target: float, most_steps: int) -> int:
    """The fewest steps that were seen to reach the target, or `most_steps` if none did.

    Only complete runs count, since the learning rate's decay brings much of the gain.
    """
    lengths = sorted({max(4, round(most_steps / _RESOLUTION**power)) for power in range(_CANDIDATES)})
    first = bisect_left(lengths, True, key=lambda steps: loss_after(steps) <= target)
    return lengths[min(first, len(lengths) - 1)]


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        answer = resolve_name(sys.argv[1])(**json.loads(sys.argv[2]))
    print(json.dumps(answer))
