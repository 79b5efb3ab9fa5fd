"""`python -m gptlab.train`: pretrain a GPT."""

import sys
import time
from collections.abc import Sequence
from functools import partial

from gptlab import IMPORTED_AT
from gptlab.config.arguments import Arguments
from gptlab.config.command import Result, run_command
from gptlab.config.compose import FINETUNE, TRAIN, Request, Verb
from gptlab.config.schema import TrainConfig
from gptlab.errors import Interrupted, UserError
from gptlab.hf.initial import with_import
from gptlab.reporting.data import data_in_view
from gptlab.reporting.results import describe_interruption, print_summary, print_sweep
from gptlab.runs.start import find_start
from gptlab.runs.sweep import check_outcome, run_sweep


def train(request: Request[TrainConfig], started: float | None = None, *, tuning: bool = False) -> Result:
    started = started or time.monotonic()
    with find_start(with_import(request)) as start:
        if tuning and not start.request.config.base:
            raise UserError(
                "finetune needs a model to start from. Give base=, as in base=HuggingFaceTB/SmolLM2-135M."
            )
        if request.config.base and not tuning:
            raise UserError("base is for fine-tuning. Use `finetune`, or init= to go on pretraining a run.")
        data = data_in_view(start)

        # These take seconds to import, which --help and a mistake in the command should not wait for.
        from gptlab.reporting.checklist import print_checklist
        from gptlab.reporting.live import LiveProgress
        from gptlab.training.fit import fit
        from gptlab.training.launch import launch

        launched = launch(start, data)
        print_checklist(launched)
        summary = fit(launched, [LiveProgress], started)
    if summary["status"] == "interrupted":
        raise Interrupted(describe_interruption(summary), summary["signal"])
    print_summary(summary)
    return summary


def run_verb(verb: Verb[TrainConfig], words: Sequence[str] | None) -> int:
    job = partial(train, tuning=verb is FINETUNE)

    def sweep(arguments: Arguments) -> Result:
        folder, rows = run_sweep(arguments, job, verb)
        print_sweep(folder, rows)
        check_outcome(rows)
        return {"out": str(folder), "jobs": rows}

    started = IMPORTED_AT if words is None else time.monotonic()
    return run_command(verb, partial(job, started=started), words, sweep=sweep)


def main(words: Sequence[str] | None = None) -> int:
    return run_verb(TRAIN, words)


if __name__ == "__main__":
    sys.exit(main())
