"""`python -m gptlab.prepare`: tokenize ahead of time, and describe the data."""

import sys
from functools import partial

from gptlab.config.command import Result, run_command
from gptlab.config.compose import PREPARE, Request
from gptlab.config.schema import TrainConfig
from gptlab.hardware.facts import peak_resident_bytes
from gptlab.tasks import task_for, with_import


def prepare(request: Request[TrainConfig]) -> Result:
    # With numpy, which --help should not wait for.
    from gptlab.data.tokens import FACTS, PROVENANCE
    from gptlab.reporting.data import data_in_view, print_data
    from gptlab.runs.resume import new_start

    data = data_in_view(new_start(with_import(request)), reread=True)
    print_data(report := task_for(request.config).describe(data), cached=data.cached)
    found = FACTS.dump(data.facts) | PROVENANCE.dump(data.provenance) | report.values
    return found | {"cached": data.cached, "peak_memory_bytes": peak_resident_bytes()}


main = partial(run_command, PREPARE, prepare)

if __name__ == "__main__":
    sys.exit(main())
