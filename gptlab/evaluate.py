"""`python -m gptlab.evaluate`: a run's loss on its validation split, or on other data."""

import sys
from collections.abc import Sequence
from dataclasses import asdict

from gptlab.config.command import Result, run_command
from gptlab.config.compose import EVALUATE, Request
from gptlab.config.schema import EvaluateConfig
from gptlab.runs.folder import RunFolder


def evaluate(request: Request[EvaluateConfig]) -> Result:
    config = request.config
    run = RunFolder.open(config.run)
    # Torch takes seconds to import, which --help and a wrong path should not wait for.
    from gptlab.inference import api
    from gptlab.reporting.talking import open_model

    model, change = open_model(run, request)
    other = config.data if config.data.path is not None or config.data.hub else None
    size = (
        config.gpu.batch_size if request.given("gpu.batch_size") and config.gpu.batch_size != "auto" else None
    )
    score = api.evaluate(run, model, config if other else None, size)
    print(
        f"loss {score.loss:.4f}, perplexity {score.perplexity:.2f}, {score.bits_per_byte:.3f} bits per byte, "
        f"over {score.tokens:,} tokens of {other.path or other.hub if other else 'the validation split'}"
    )
    return asdict(score) | change


def main(words: Sequence[str] | None = None) -> int:
    return run_command(EVALUATE, evaluate, words)


if __name__ == "__main__":
    sys.exit(main())
