"""`python -m gptlab.prepare`: tokenize ahead of time, and describe the data."""

import sys
from dataclasses import replace
from functools import partial

from gptlab.config.command import Result, run_command
from gptlab.config.compose import PREPARE, Request
from gptlab.config.schema import TrainConfig
from gptlab.hardware.facts import peak_resident_bytes
from gptlab.tasks import task_for, with_import


def prepare(request: Request[TrainConfig]) -> Result:
    # With numpy, which --help should not wait for.
    from gptlab.data.tokens import FACTS, PROVENANCE
    from gptlab.reporting.advice import small_text_advice
    from gptlab.reporting.data import data_in_view, print_data
    from gptlab.runs.resume import new_start

    data = data_in_view(new_start(with_import(request)), reread=True)
    report = task_for(config := request.config).describe(data)
    # The table holds the data against new models' sizes, which says nothing of pretrained weights.
    print_data(replace(report, table=None) if config.init else report, cached=data.cached)
    if suggestion := small_text_advice(config, data.facts):
        print(f"\n{suggestion}")
    found = FACTS.dump(data.facts) | PROVENANCE.dump(data.provenance) | report.values
    return found | {
        "cached": data.cached,
        "suggestion": suggestion,
        "peak_memory_bytes": peak_resident_bytes(),
    }


main = partial(run_command, PREPARE, prepare)

if __name__ == "__main__":
    sys.exit(main())
