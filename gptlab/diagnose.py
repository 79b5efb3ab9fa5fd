"""`python -m gptlab.diagnose`: check the set-up, and say what fits and how long it takes."""

import logging
import sys
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

from gptlab.config.command import Result, run_command
from gptlab.config.compose import DIAGNOSE, Request
from gptlab.config.schema import DiagnoseConfig, ParallelConfig, TrainConfig
from gptlab.errors import UserError
from gptlab.model_sources import source_for, with_import
from gptlab.startup import import_lightning
from gptlab.tasks import task_for

log = logging.getLogger(__name__)


def diagnose(request: Request[DiagnoseConfig]) -> Result:
    config = request.config
    if config.resume not in (None, "auto"):
        raise UserError("diagnose plans a new run. Drop resume; the run's own plan is in its plan.json.")
    task_for(config)  # a task that does not exist is refused before anything is read
    source = source_for(config)
    if config.tune and (config.catalog or not source.has_dry_run):
        raise UserError("tune is for pretraining. Drop it, or base and catalog.")
    if config.tune and config.parallel != ParallelConfig():
        raise UserError("tune times one device, and its file then serves for each. Drop the parallel keys.")
    # These take seconds to import, which --help and a mistyped key should not wait for.
    from gptlab.reporting.data import data_in_view
    from gptlab.runs.resume import new_start

    keys = {field.name: getattr(config, field.name) for field in fields(TrainConfig)}
    if config.catalog and not config.base:
        return _catalog(Request(TrainConfig(**keys), request.overrides))
    start = replace(new_start(with_import(Request(TrainConfig(**keys), request.overrides))), only_plans=True)
    training, assumed = start.request, source.assumed_inputs()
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
    if config.base and (config.table or config.catalog):
        result |= _catalog(training, data)
        result["table"] = result["catalog"]
    elif config.table and data:
        result["table"] = table.what_fits(config, data.facts, request.overrides)
        print_fits(result["table"])
    if path and data:
        if found.plan is None:
            raise UserError(f"There is nothing to tune. {found.refusal}")
        result["tuning"] = dry_run.tune(training, found.plan, data, path)
        print(f"The fastest is saved as {path}. Use it with gpu={config.name}.")
    return result


def _catalog(request: Request[TrainConfig], data: Any = None) -> Result:
    """If the config has a base, that is the first row, and its tokenizer counts the examples."""
    from gptlab.diagnosis.catalog import catalog, with_base
    from gptlab.diagnosis.diagnosis import target_of
    from gptlab.reporting.diagnosis import print_catalog

    request, hardware, _, card = target_of(request)
    if hardware.gpu_problem and not request.config.base:
        log.warning("This machine's GPU is not used: %s.", hardware.gpu_problem)
    work, of_base = with_base(request.config, data)
    cells = catalog(request, hardware, work, of_base, here=not card)
    print_catalog(cells, work, hardware)
    return {
        "catalog": cells,
        "catalog_for": {"device": hardware.name, **work.to_dict()},
    }


def main(words: Sequence[str] | None = None) -> int:
    return run_command(DIAGNOSE, diagnose, words)


if __name__ == "__main__":
    sys.exit(main())
