"""`python -m gptlab.diagnose`: check the set-up, and say what fits and how long it takes."""

import sys
from collections.abc import Sequence
from dataclasses import fields

from gptlab.config.command import Result, run_command
from gptlab.config.compose import DIAGNOSE, Request
from gptlab.config.schema import DiagnoseConfig, ParallelConfig, TrainConfig
from gptlab.errors import UserError
from gptlab.startup import import_lightning
from gptlab.tasks import task_for, with_import


def diagnose(request: Request[DiagnoseConfig]) -> Result:
    config = request.config
    if config.resume not in (None, "auto"):
        raise UserError("diagnose plans a new run. Drop resume; the run's own plan is in its plan.json.")
    task = task_for(config)
    if not task.has_dry_run and (config.table or config.tune):
        raise UserError("table and tune are for pretraining. Drop them, or base.")
    if config.tune and config.parallel != ParallelConfig():
        raise UserError("tune times one device, and its file then serves for each. Drop the parallel keys.")
    # These take seconds to import, which --help and a mistyped key should not wait for.
    from gptlab.reporting.data import data_in_view
    from gptlab.runs.resume import new_start

    keys = {field.name: getattr(config, field.name) for field in fields(TrainConfig)}
    start = new_start(with_import(Request(TrainConfig(**keys), request.overrides)))
    training, assumed = start.request, task.assumed_inputs(config)
    data = None if assumed else data_in_view(start)
    import_lightning()
    import gptlab.training.run  # noqa: F401  for the memory that a run's imports take
    from gptlab.diagnosis import diagnosis, dry_run, table
    from gptlab.reporting.advice import small_text_advice
    from gptlab.reporting.diagnosis import print_diagnosis, print_fits

    path = dry_run.tuned_file(config.name) if config.tune else None
    found = diagnosis.diagnose(training, data, assumed, measure=config.measure and not config.tune)
    if path and not found.present:
        raise UserError(f"gpu={config.gpu.name} is not here, so it cannot be tuned. Use gpu=auto.")
    print_diagnosis(found)
    result: Result = found.to_dict() | {"suggestion": data and small_text_advice(config, data.facts)}
    if result["suggestion"]:
        print(f"\n{result['suggestion']}")
    if config.table and data:
        result["table"] = table.what_fits(config, data.facts, request.overrides)
        print_fits(result["table"])
    if path and data:
        if found.plan is None:
            raise UserError(f"There is nothing to tune. {found.refusal}")
        result["tuning"] = dry_run.tune(training, found.plan, data, path)
        print(f"The fastest is saved as {path}. Use it with gpu={config.name}.")
    return result


def main(words: Sequence[str] | None = None) -> int:
    return run_command(DIAGNOSE, diagnose, words)


if __name__ == "__main__":
    sys.exit(main())
