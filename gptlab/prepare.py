"""`python -m gptlab.prepare`: tokenize ahead of time, and describe the data."""

import sys
from collections.abc import Sequence
from dataclasses import asdict

from gptlab.config.command import Result, run_command
from gptlab.config.compose import PREPARE, Request
from gptlab.config.schema import TrainConfig
from gptlab.hardware.host import peak_resident_bytes
from gptlab.hf.initial import with_import
from gptlab.reporting.data import data_in_view, model_sizes, print_data
from gptlab.reporting.examples import example_lines, marked_example
from gptlab.runs.start import new_start


def prepare(request: Request[TrainConfig]) -> Result:
    data = data_in_view(new_start(with_import(request)), reread=True)
    from gptlab.data.tokens import PreparedData  # with numpy, which --help should not wait for

    facts = data.facts
    if not isinstance(data, PreparedData):
        print(
            *(f"  {label:<10}{line}" for label, line in example_lines(data).items()),
            marked_example(data),
            sep="\n",
        )
        return {**asdict(facts), **asdict(data.provenance), "cached": data.cached}
    print_data(data)
    return {
        **asdict(facts),
        **asdict(data.provenance),
        "bytes_per_token": facts.bytes_per_token,
        "models": model_sizes(facts),
        "cached": data.cached,
        "folder": str(data.folder),
        "peak_memory_bytes": peak_resident_bytes(),
    }


def main(words: Sequence[str] | None = None) -> int:
    return run_command(PREPARE, prepare, words)


if __name__ == "__main__":
    sys.exit(main())
