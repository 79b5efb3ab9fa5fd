"""`python -m gptlab.train`: pretrain a GPT."""

import importlib
import sys
import time
from collections.abc import Sequence
from functools import partial

from gptlab import IMPORTED_AT
from gptlab.config.arguments import Arguments
from gptlab.config.command import Result, run_command
from gptlab.config.compose import FINETUNE, TRAIN, Request, Verb
from gptlab.config.schema import ParallelConfig, TrainConfig
from gptlab.errors import Interrupted, UserError
from gptlab.startup import uncollected


def train(request: Request[TrainConfig], started: float | None = None, *, tuning: bool = False) -> Result:
    """One run. `tuning` says that the command was `finetune`; queued sweep jobs name both."""
    with uncollected():  # these import torch, which --help should not wait for
        from gptlab.job import run_job
        from gptlab.reporting.results import describe_interruption, print_summary

    verb = FINETUNE if tuning else TRAIN
    summary = run_job(request, verb, started or time.monotonic())
    if not summary:  # only rank 0 has one
        return summary
    if summary["status"] == "interrupted":
        raise Interrupted(describe_interruption(summary, verb.name), summary["signal"])
    print_summary(summary)
    return summary


def sweep(arguments: Arguments, verb: Verb[TrainConfig]) -> Result:
    from gptlab.parallel.launcher import external_member
    from gptlab.reporting.reports import try_report
    from gptlab.reporting.results import print_sweep
    from gptlab.runs.sweep import check_outcome, run_sweep

    if member := external_member(ParallelConfig()):
        raise UserError(
            f"Under {member.launcher}, every process would run the whole sweep. Start it by itself, with "
            "parallel.devices, or with hydra/launcher=submitit_slurm."
        )
    folder, rows = run_sweep(arguments, partial(train, tuning=verb is FINETUNE), verb)
    page = try_report(folder) if rows and "report=false" not in arguments.overrides else None
    print_sweep(folder, rows, page)
    check_outcome(rows)
    return {"out": str(folder), "jobs": rows, "report": page}


def run_verb(verb: Verb[TrainConfig], words: Sequence[str] | None) -> int:
    started = IMPORTED_AT if words is None else time.monotonic()
    job = partial(train, started=started, tuning=verb is FINETUNE)
    return run_command(verb, job, words, sweep=partial(sweep, verb=verb))


def main(words: Sequence[str] | None = None) -> int:
    return run_verb(TRAIN, words)


if __name__ == "__main__":
    # The module is imported by name, since a sweep's launcher pickles `train` for another program to load.
    sys.exit(importlib.import_module("gptlab.train").main())
