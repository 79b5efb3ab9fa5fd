"""`python -m gptlab.evaluate`: a run's loss on its validation split, or on other data."""

import sys
from dataclasses import asdict
from functools import partial

from gptlab.config.command import Result, run_command
from gptlab.config.compose import EVALUATE, Request
from gptlab.config.schema import EvaluateConfig
from gptlab.runs.folder import RunFolder


def evaluate(request: Request[EvaluateConfig]) -> Result:
    config = request.config
    run = RunFolder.open(config.run)
    # Torch takes seconds to import, which --help and a wrong path should not wait for.
    from gptlab.inference import api
    from gptlab.reporting.talking import batch_size_given, open_model

    model, change = open_model(run, request)
    other = config.data if config.data.path is not None or config.data.hub else None
    score = api.evaluate(run, model, config if other else None, batch_size_given(request))
    print(
        f"loss {score.loss:.4f}, perplexity {score.perplexity:.2f}, {score.bits_per_byte:.3f} bits per byte, "
        f"over {score.tokens:,} tokens of {other.path or other.hub if other else 'the validation split'}"
    )
    return asdict(score) | change


main = partial(run_command, EVALUATE, evaluate)

if __name__ == "__main__":
    sys.exit(main())
