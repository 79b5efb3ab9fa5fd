"""Run many commands in one set of processes, since starting them takes longer than a tiny run."""

import os
import signal
from dataclasses import dataclass, replace
from functools import partial
from unittest import mock

from gptlab import job
from gptlab.config.compose import FINETUNE, TRAIN, compose
from gptlab.parallel.supervisor import supervise
from gptlab.training.progress import Progress
from tests.support import ROOT


@dataclass(frozen=True)
class Command:
    words: tuple
    signal_step: int | None = None  # at which the last rank alone gets SIGTERM
    tuning: bool = False


def run_together(commands, size=2):
    """Each command's summary, by its name."""
    with mock.patch.dict(os.environ, PYTHONPATH=str(ROOT), OMP_NUM_THREADS="1"):
        return supervise(partial(_on_rank, commands), size, to_stderr=False)


def _on_rank(commands, member):
    summaries, advance = {}, Progress.advance
    for number, (name, command) in enumerate(commands.items()):

        def signalling(progress, *counts, step=command.signal_step):
            advance(progress, *counts)
            if progress.step == step and member.rank == member.size - 1:
                signal.raise_signal(signal.SIGTERM)

        own = replace(member, store_file=f"{member.store_file}-{number}")
        request = compose(FINETUNE if command.tuning else TRAIN, command.words)
        with (
            mock.patch.object(job, "external_member", lambda _, own=own: own),
            mock.patch.object(Progress, "advance", signalling),
        ):
            summaries[name] = job.run_job(request, 0, tuning=command.tuning)
    return summaries
