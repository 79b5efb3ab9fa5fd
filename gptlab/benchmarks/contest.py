"""Run contestants in turn, each time in a fresh process, and take medians."""

import json
import logging
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gptlab.errors import GptlabError

log = logging.getLogger(__name__)

Command = Sequence[str]
MEASURES = (
    "val_loss",
    "tokens",
    "train_seconds",
    "command_seconds",
    "tokens_per_second",
    "mfu",
    "peak_memory_bytes",
    *("text_bytes", "tokenize_seconds", "text_bytes_per_second", "start_seconds", "open_seconds"),
    *("memory_bytes", "capacity_bytes", "memory_retries", "sequences"),
)


def plain_loop(**settings: object) -> Command:
    return ["gptlab.benchmarks.plain_loop", json.dumps(settings)]


def gptlab_train(*words: str) -> Command:
    return ["gptlab.train", *words, "json=true"]


def run_contest(
    contestants: Mapping[str, Command], repeats: int, folder: Path, *, may_be_refused: bool = False
) -> dict[str, dict[str, Any]]:
    """Each contestant's medians, with its single runs under `runs`."""
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in contestants}
    for repeat in range(repeats):
        for number, (name, command) in enumerate(contestants.items()):
            log.info("Running %s (%d of %d)", name, repeat + 1, repeats)
            out = (
                [f"out={folder / f'{number}-{repeat}'}"]
                if command[0] in ("gptlab.train", "gptlab.finetune")
                else []
            )
            try:
                runs[name].append(_measure(name, [*command, *out]))
            except GptlabError as error:
                if not (may_be_refused and "is available on" in str(error)):
                    raise
    return {
        name: {**{key: statistics.median(run[key] for run in own) for key in own[0]}, "runs": own}
        for name, own in runs.items()
        if own
    }


def _measure(name: str, command: Command) -> dict[str, float]:
    started = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-m", *command], capture_output=True, encoding="utf-8", errors="replace"
    )
    if done.returncode:
        raise GptlabError(f"{name} failed with exit status {done.returncode}:\n{done.stderr[-2000:]}")
    result = {**json.loads(done.stdout), "command_seconds": time.perf_counter() - started}
    return {key: result[key] for key in MEASURES if key in result}


def verdict(checks: Mapping[str, bool]) -> dict[str, Any]:
    """`checks` maps each target's line to whether it is met."""
    lines = (f"{line}: {'met' if met else 'MISSED'}." for line, met in checks.items())
    return {"target_met": all(checks.values()), "verdict": "\n".join(lines)}
