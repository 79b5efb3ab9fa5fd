"""`python -m gptlab.diagnose`: check the set-up, and say what fits and how long it takes."""

import sys
from collections.abc import Sequence

from gptlab.config.command import Result, run_command
from gptlab.config.compose import DIAGNOSE, Request, as_training
from gptlab.config.schema import DiagnoseConfig, ParallelConfig
from gptlab.errors import UserError
from gptlab.hf.initial import with_import
from gptlab.reporting.data import data_in_view
from gptlab.runs.start import new_start
from gptlab.startup import import_lightning


def diagnose(request: Request[DiagnoseConfig]) -> Result:
    config = request.config
    if config.resume not in (None, "auto"):
        raise UserError("diagnose plans a new run. Drop resume; the run's own plan is in its plan.json.")
    if config.base and (config.table or config.tune):
        raise UserError("table and tune are for pretraining. Drop them, or base.")
    if config.tune and config.parallel != ParallelConfig():
        raise UserError("tune times one device, and its file then serves for each. Drop the parallel keys.")
    start = new_start(with_import(as_training(request)))
    training, data = (
        start.request,
        None if config.base and not (config.data.path or config.data.hub) else data_in_view(start),
    )
    # Torch and Lightning take seconds to import, which --help and a mistyped key should not wait for.
    import_lightning(plugins=bool(config.callbacks or config.loggers))
    import gptlab.training.fit  # noqa: F401  for the memory that a run's imports take
    from gptlab.data.tokens import PreparedData
    from gptlab.diagnosis import diagnosis, table, tuning
    from gptlab.reporting.diagnosis import print_diagnosis, print_fits

    path = tuning.tuned_file(config.name) if config.tune else None
    found = diagnosis.diagnose(training, data, measure=config.measure and not config.tune)
    if path and not found.present:
        raise UserError(f"gpu={config.gpu.name} is not here, so it cannot be tuned. Use gpu=auto.")
    print_diagnosis(found)
    result = found.to_dict()
    if config.table and data:
        result["table"] = table.what_fits(config, data.facts, request.overrides)
        print_fits(result["table"])
    if path and isinstance(data, PreparedData):
        if found.plan is None:
            raise UserError(f"There is nothing to tune. {found.refusal}")
        result["tuning"] = tuning.tune(training, found.plan, data, path)
        print(f"The fastest is saved as {path}. Use it with gpu={config.name}.")
    return result


def main(words: Sequence[str] | None = None) -> int:
    return run_command(DIAGNOSE, diagnose, words)


if __name__ == "__main__":
    sys.exit(main())
