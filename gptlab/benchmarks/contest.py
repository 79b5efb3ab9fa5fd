"""Run contestants in turn, each time in a fresh process, and take medians."""

import json
import logging
import os
import statistics
import subprocess
import sys
import time
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from gptlab.errors import GptlabError, Interrupted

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
_RESOLUTION, _CANDIDATES = 1.04, 63  # six runs decide among these lengths, which span a factor of 11
# Keys that leave out all that a run does beside its steps.
SPEED_ONLY = ("train.val_every=0", "train.sample_tokens=0", "checkpoint.enabled=false", "report=false")


def plain_loop(**settings: object) -> Command:
    return ["gptlab.benchmarks.plain_loop", json.dumps(settings)]


def gptlab_train(*words: str) -> Command:
    return ["gptlab.train", *words, "json=true"]


def probe(name: str, **arguments: object) -> Command:
    return ["gptlab.benchmarks.run_probes", name, json.dumps(arguments)]


def run_contest(
    contestants: Mapping[str, Command],
    repeats: int,
    folder: Path,
    *,
    may_be_refused: bool = False,
    threads: int | None = None,
    begun: Mapping[str, dict[str, Any]] | None = None,
) -> Rows:
    """Each contestant's medians, with its single runs under `runs`. `begun` has first runs that exist."""
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in contestants}
    environment = os.environ | {"OMP_NUM_THREADS": str(threads)} if threads else None
    for repeat in range(repeats):
        for number, (name, command) in enumerate(contestants.items()):
            result = (begun or {}).get(name) if repeat == 0 else None
            trains = command[0] in ("gptlab.train", "gptlab.finetune")
            try:
                if result is None:
                    log.info("Running %s (%d of %d)", name, repeat + 1, repeats)
                    out = [f"out={run_folder(folder, number, repeat)}"] * trains
                    result = ask([*command, *out], environment)
                runs[name].append({key: result[key] for key in MEASURES if result.get(key) is not None})
            except GptlabError as error:
                if not (may_be_refused and "is available on" in str(error)):
                    raise
    return {
        name: {**{key: statistics.median(run[key] for run in own) for key in own[0]}, "runs": own}
        for name, own in runs.items()
        if own
    }


def run_folder(folder: Path, contestant: int, repeat: int = 0) -> Path:
    return folder / f"{contestant}-{repeat}"


def whole(summary: dict[str, Any]) -> dict[str, Any]:
    """A signal ends a run in good order, but what was measured of it is then only a part."""
    if summary["status"] == "interrupted":
        raise Interrupted("the benchmark was interrupted, and has no result.", summary["signal"])
    return summary


def ask(command: Command, environment: Mapping[str, str] | None = None) -> dict[str, Any]:
    """What a module prints as JSON, and how long its process took."""
    words, started = [sys.executable, "-m", *command], time.perf_counter()
    done = subprocess.run(words, capture_output=True, encoding="utf-8", errors="replace", env=environment)
    if done.returncode:
        raise GptlabError(f"{command[0]} failed with exit status {done.returncode}:\n{done.stderr[-2000:]}")
    return {**json.loads(done.stdout), "command_seconds": time.perf_counter() - started}


def against_first(rows: Mapping[str, dict[str, Any]], *keys: str) -> Rows:
    """Those keys of each row. If the first is a throughput or a time, `speed_ratio` compares them by it."""
    first, power = next(iter(rows.values())), {"tokens_per_second": 1, "train_seconds": -1}.get(keys[0])
    return {
        name: {key: row[key] for key in (*keys, "runs")}
        | ({"speed_ratio": (row[keys[0]] / first[keys[0]]) ** power} if power else {})
        for name, row in rows.items()
    }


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
