"""`suite=overhead`: what the framework costs, in a step and before one."""

import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from gptlab.benchmarks.contest import probe, run_contest, verdict
from gptlab.benchmarks.texts import character_words
from gptlab.errors import GptlabError, UserError

STEP_TARGET, ANSWER_TARGET_SECONDS = 0.03, 1.0
STEPS = 200
_ANSWER_REPEATS = 5


def run_overhead(repeats: int, folder: Path) -> dict[str, Any]:
    words = [*character_words(folder), "gpu=cpu", "model=gpt_nano", f"train.max_steps={STEPS}"]
    steps = run_contest({"gpt_nano": probe("overhead", words=words)}, repeats, folder)
    steps = {name: {key: row[key] for key in ("overhead", "runs")} for name, row in steps.items()}
    answers = {
        "--help": _time_answer("--help", 0),
        "a mistyped key": _time_answer("train.max_step=1", UserError.exit_status),
    }
    share = steps["gpt_nano"]["overhead"]
    checks = {
        f"Lightning, the callbacks and the data take {share:.1%} of a step (target: {STEP_TARGET:.0%})": (
            share < STEP_TARGET
        )
    }
    for name, row in answers.items():
        seconds = row["command_seconds"]
        line = f"The answer to {name} takes {seconds:.2f}s (target: {ANSWER_TARGET_SECONDS:g}s)"
        checks[line] = seconds < ANSWER_TARGET_SECONDS
    return {"tables": {"In a step": steps, "Before a run": answers}, **verdict(checks)}


def _time_answer(word: str, status: int) -> dict[str, Any]:
    times = []
    for _ in range(_ANSWER_REPEATS):
        started = time.perf_counter()
        done = subprocess.run([sys.executable, "-m", "gptlab.train", word], capture_output=True)
        times.append(time.perf_counter() - started)
        if done.returncode != status:
            raise GptlabError(f"train {word} ended with exit status {done.returncode}, not {status}.")
    return {"command_seconds": statistics.median(times), "runs": [{"command_seconds": own} for own in times]}
