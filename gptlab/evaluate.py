"""`python -m gptlab.evaluate`: a model's loss and answers, on a run's validation split or on other data."""

import sys
from dataclasses import asdict
from functools import partial
from typing import Any

from gptlab.config.command import Result, run_command
from gptlab.config.compose import EVALUATE, Request
from gptlab.config.schema import EvaluateConfig
from gptlab.errors import UserError
from gptlab.runs.folder import RunFolder
from gptlab.tasks import confirm_base


def evaluate(request: Request[EvaluateConfig]) -> Result:
    config = request.config
    run = RunFolder.named(config.run, config.base)
    if run and config.run:
        confirm_base(run, config.base)
    other, tuned = config.data.path or config.data.hub, bool(run and run.record().base)
    if not (run or other):
        raise UserError("A base has no validation split. Give data.path, the examples to score it on.")
    if config.answers and run and not tuned:
        raise UserError(f"answers=true is for fine-tuned runs, and {run.path} only continues text. Drop it.")
    # Torch takes seconds to import, which --help and a wrong path should not wait for.
    from gptlab.inference import api
    from gptlab.reporting.talking import batch_size_given, device_for, open_base, open_model
    from gptlab.reporting.verdict import print_comparison

    hardware, size, found = device_for(request), batch_size_given(request), dict[str, Any]()

    def load() -> Any:
        assert run
        model, change = open_model(run, request, hardware)
        found.update(change)
        return model

    if run and not tuned:
        given = config.data.path is not None or config.data.hub
        scores = asdict(api.evaluate(run, load(), config if given else None, size))
    else:
        from gptlab.inference.comparing import compare_run, score_base

        scores = (
            compare_run(run, config, hardware.kind, load, size)
            if run
            else score_base(*open_base(request, hardware), config, size)
        )
    held = (
        "the validation split"
        if not run or run.stored_summary().get("held_out", True)
        else "the training data"
    )
    print(
        f"loss {scores['loss']:.4f}, perplexity {scores['perplexity']:.2f}, "
        f"{scores['bits_per_byte']:.3f} bits per byte, over {scores['tokens']:,} tokens of {other or held}"
    )
    print_comparison(scores, run.record().metrics if run else (), with_base=tuned)
    return scores | found


main = partial(run_command, EVALUATE, evaluate)

if __name__ == "__main__":
    sys.exit(main())
