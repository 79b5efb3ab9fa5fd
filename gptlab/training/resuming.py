"""Get a run ready to go on: its plan on today's device, and its files as they stood at the checkpoint."""

import logging
from dataclasses import asdict, replace
from typing import Any

from gptlab.config.compose import Request
from gptlab.config.options import flatten
from gptlab.config.schema import TrainConfig
from gptlab.data.tokens import DataFacts
from gptlab.errors import UserError
from gptlab.files import remove_path
from gptlab.hardware.facts import Hardware
from gptlab.model.base_shape import BaseShape
from gptlab.planning.layout import Layout
from gptlab.planning.notes import Decision
from gptlab.planning.plan import plan
from gptlab.planning.settings import Execution, Plan
from gptlab.runs.checkpoints import rewind_checkpoints
from gptlab.runs.folder import RunFolder
from gptlab.runs.index import CheckpointIndex, Entry
from gptlab.runs.journal import rewind_rows
from gptlab.units import format_duration

log = logging.getLogger(__name__)


def plan_again(
    request: Request[TrainConfig],
    hardware: Hardware,
    data: DataFacts,
    record: dict[str, Any],
    checkpoint: dict[str, Any],
    base: BaseShape | None = None,
) -> Plan:
    config, state = request.config, checkpoint["gptlab"]["progress"] if checkpoint else None
    gpu = flatten(asdict(config.gpu))
    same_keys = all(gpu[key] == value for key, value in flatten(record["requested"]["gpu"]).items())
    kept = Execution(**record["execution"]) if same_keys and hardware.name == record["device"] else None
    made = plan(request, hardware, data, kept, base, Layout(**record.get("layout", {})))
    if hardware.name != record["device"]:
        log.info(
            "The run was on %s and is now on %s. It sees the same batches.", record["device"], hardware.name
        )

    resolved, decided = flatten(made.resolve(config)), {decision.key for decision in made.decisions}
    earlier = (Decision(**stored) for stored in record["decisions"])
    if made.layout != Layout(**record.get("layout", {})):
        earlier = (d for d in earlier if not d.key.startswith("parallel."))
    standing = [d for d in earlier if d.key not in decided and resolved.get(d.key) in ("auto", d.value)]
    made = replace(
        made, decisions=(*standing, *made.decisions), first_sequence=state["sequences"] if state else 0
    )
    if record["trial"] and config.train.max_steps == record["settled"]["train"]["max_steps"]:
        made = replace(made, trial=True, monitoring=replace(made.monitoring, val_whole=False))
    if state and state["length"] != asdict(made.length):
        _check_room(made, state)
    return made


def _check_room(made: Plan, state: dict[str, Any]) -> None:
    length = made.length
    if length.max_steps and length.max_steps <= state["step"]:
        raise UserError(
            f"The run has already taken {state['step']:,} steps, and this length gives it "
            f"{length.max_steps:,}. The length counts from the run's start, so give a larger one."
        )
    if length.max_seconds and length.max_seconds <= state["wall_seconds"]:
        raise UserError(
            f"The run has already taken {format_duration(state['wall_seconds'])}. train.max_time counts "
            "from the run's start, so give a longer one."
        )


def is_complete(made: Plan, checkpoint: dict[str, Any]) -> bool:
    state = checkpoint["gptlab"]["progress"] if checkpoint else None
    return state is not None and state["finished"] and state["length"] == asdict(made.length)


def rewind_run(
    run: RunFolder, made: Plan, index: CheckpointIndex, entry: Entry | None, checkpoint: dict[str, Any]
) -> None:
    for partial in (*run.path.glob(".*.partial"), *run.checkpoints.glob(".*.partial")):
        remove_path(partial)
    step = 0
    if entry:
        rewind_checkpoints(index, entry, checkpoint)
        if is_complete(made, checkpoint):
            return
        state = checkpoint["gptlab"]["progress"]
        # If the last validation was cut short, its row is written again when that is done.
        step = entry.step - (state["last"] and state["length"] == asdict(made.length))
    run.summary.unlink(missing_ok=True)
    rewind_rows(run.metrics, step)
    rewind_rows(run.samples, step)
