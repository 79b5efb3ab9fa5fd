"""`python -m gptlab.prepare`: tokenize ahead of time, and describe the data."""

import sys
from dataclasses import asdict, replace
from functools import partial

from gptlab.config.command import Result, run_command
from gptlab.config.compose import PREPARE, Request
from gptlab.config.options import parse
from gptlab.config.schema import PrepareConfig, TrainConfig
from gptlab.hardware.builds import warn_of_unusable_gpu
from gptlab.hardware.facts import peak_resident_bytes
from gptlab.model_sources import with_import
from gptlab.startup import uncollected
from gptlab.tasks import task_for
from gptlab.units import format_number


def prepare(request: Request[PrepareConfig]) -> Result:
    warn_of_unusable_gpu()
    with uncollected():  # with numpy, which --help should not wait for
        from gptlab.data.dump import write_dump
        from gptlab.data.facts import FACTS, PROVENANCE
        from gptlab.reporting.advice import small_text_advice
        from gptlab.reporting.data import data_in_view, print_data
        from gptlab.runs.resume import new_start

        task_for(request.config)  # a fine-tune's brings torch

    keys = asdict(request.config)
    dump, as_a_run = keys.pop("dump"), Request(parse(TrainConfig, keys), request.overrides)
    data = data_in_view(new_start(with_import(as_a_run)), reread=True)
    config, report = request.config, data.describe()
    # The table holds the data against new models' sizes, which says nothing of pretrained weights.
    print_data(replace(report, table=None) if config.init else report, cached=data.cached)
    if dump:
        rows = write_dump(dump, data.dump(), config.data)
        print(f"\nWrote {format_number(rows, 'row')} to {dump}")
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
