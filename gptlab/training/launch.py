"""All that comes before a run's first step. A mistake is found here, and leaves nothing behind."""

import time
import uuid
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from lightning.pytorch import Callback
from lightning.pytorch.loggers import Logger

from gptlab.config.arguments import key_name
from gptlab.config.compose import Request
from gptlab.config.schema import DataConfig, TrainConfig
from gptlab.data.sources import absolute_places
from gptlab.data.text import normalise
from gptlab.data.tokens import PreparedData
from gptlab.errors import UserError
from gptlab.files import user_path
from gptlab.hardware.detect import detect
from gptlab.hf.prepared import PreparedExamples
from gptlab.hf.tunable import Tunable
from gptlab.hf.tuned import keep_base
from gptlab.model.base_shape import BaseShape
from gptlab.model.fp8 import fp8_library
from gptlab.optim.states import eight_bit_kernels
from gptlab.parallel.team import Team
from gptlab.planning.plan import plan
from gptlab.planning.settings import Plan
from gptlab.runs.checkpoints import load_checkpoint, read_entry
from gptlab.runs.folder import RunFolder
from gptlab.runs.index import CheckpointIndex, Entry
from gptlab.runs.start import Start
from gptlab.training.plugins import make_plugins
from gptlab.training.resuming import plan_again, rewind_run
from gptlab.training.tuning import plan_and_load
from gptlab.urls import redact

_SHARED_DISK_SECONDS = 20  # a network disk can take a while to show another machine's files


@dataclass(frozen=True)
class Launch:
    run: RunFolder
    plan: Plan
    data: PreparedData | PreparedExamples
    base: Tunable | None  # a fine-tune's model, loaded
    settings: dict[str, Any]  # the resolved config, without credentials
    given: tuple[str, ...]  # the keys that were set on the command line
    upload: str | None = field(repr=False)
    # Training empties these once it has taken what they hold, which frees their memory.
    checkpoint: dict[str, Any]  # to go on from
    first_weights: dict[str, Any]  # of `init`
    team: Team = field(default_factory=Team)
    callbacks: Sequence[Callback] = ()  # the user's own
    loggers: Sequence[Logger] = ()


@dataclass(frozen=True)
class _Orders:
    """What rank 0 has settled, for the others."""

    run: RunFolder
    plan: Plan
    entry: Entry | None
    source: RunFolder | None
    fingerprint: str


def launch(start: Start, data: PreparedData | PreparedExamples, team: Team | None = None) -> Launch:
    """Make the plan, and only then make or touch the run's folder. The other ranks call `follow`."""
    team, entry = team or Team(), None
    config, record, source = start.request.config, start.record, start.source
    _check_prompt(config.train.sample_prompt, data)
    callbacks = make_plugins("callbacks", config.callbacks, Callback)
    loggers = make_plugins("loggers", config.loggers, Logger)  # type: ignore[type-abstract]
    if config.optim.name == "adamw8bit":
        eight_bit_kernels()
    hardware = detect(config.gpu).shared_by(team.local_size, threads_divided=True)
    checkpoint: dict[str, Any] = {}
    if start.run and record:
        index = CheckpointIndex(start.run.checkpoints)
        entry, checkpoint = load_checkpoint(index) if index.entries else (None, {})
        if not checkpoint and record["init"]:
            source = RunFolder.open(record["init"], "init")

    def planner(request: Request[TrainConfig], shape: BaseShape | None = None) -> Plan:
        if record:
            return plan_again(request, hardware, data.facts, record, checkpoint, shape)
        return plan(request, hardware, data.facts, base=shape)

    settled, base = (
        plan_and_load(start.request, data, planner)
        if isinstance(data, PreparedExamples)
        else (planner(start.request), None)
    )
    if settled.execution.fp8:
        fp8_library()
    first_weights = _first_weights(source)

    run = start.claim()
    settings = redact({**settled.resolve(config), "out": str(run.path)})
    first = record or {
        "id": uuid.uuid4().hex[:12],
        "init": config.init and str(user_path(config.init).absolute()),
        "data": asdict(data.facts),
    }
    origin = {
        **first,
        "overrides": start.asked.overrides,
        "requested": asdict(start.asked.config),
        "settled": settings,
        "decisions": [asdict(decision) for decision in settled.decisions],
        "device": hardware.name,
        "execution": asdict(settled.execution),
        "layout": asdict(settled.layout),
        "trial": settled.trial,
        "data_places": _places(config.data, record),
        "data_cache": data.folder.name,
    }
    try:
        if record:
            rewind_run(run, settled, index, entry, checkpoint)
        if isinstance(data, PreparedExamples):
            origin = {"base": keep_base(run, data.base, data.chat, plain=data.plain)} | origin
        elif not record:
            data.tokenizer().save(run.vocabulary)
        run.describe(config=settings, plan=settled.to_dict(), origin=origin)
    except OSError as error:
        raise UserError(
            f"Cannot write to {run.path}: {error.strerror}. Free some space, or correct its rights."
        ) from error
    given = tuple(map(key_name, start.asked.overrides))
    team.leaders(_Orders(RunFolder(run.path.absolute()), settled, entry, source, data.facts.fingerprint))
    upload = config.checkpoint.upload
    return Launch(
        run, settled, data, base, settings, given, upload, checkpoint, first_weights, team, callbacks, loggers
    )


def follow(start: Start, data: PreparedData | PreparedExamples, team: Team) -> Launch:
    """Take rank 0's plan, and load what it has loaded."""
    orders: Any = team.leaders(None)
    if data.facts.fingerprint != orders.fingerprint:
        raise UserError(f"Rank {team.rank} has other data than rank 0. Give each machine the same files.")
    deadline = time.monotonic() + _SHARED_DISK_SECONDS
    while not orders.run.has_begun:
        if time.monotonic() > deadline:
            raise UserError(
                f"Rank {team.rank} cannot see {orders.run.path}. Put out on a disk that all machines share."
            )
        time.sleep(0.5)
    base = None
    if isinstance(data, PreparedExamples):
        base = plan_and_load(start.request, data, lambda *_: orders.plan)[1]
    checkpoint = read_entry(CheckpointIndex(orders.run.checkpoints), orders.entry) if orders.entry else {}
    weights = _first_weights(orders.source)
    callbacks = make_plugins("callbacks", start.request.config.callbacks, Callback)
    return Launch(orders.run, orders.plan, data, base, {}, (), None, checkpoint, weights, team, callbacks)


def _first_weights(source: RunFolder | None) -> dict[str, Any]:
    return dict(load_checkpoint(CheckpointIndex(source.checkpoints))[1]["state_dict"]) if source else {}


def _check_prompt(prompt: str, data: PreparedData | PreparedExamples) -> None:
    try:
        if isinstance(data, PreparedData):
            data.tokenizer().encode(normalise(prompt))
        else:
            data.chat.prompt_ids(normalise(prompt), raw=data.plain)
    except UserError as error:
        raise UserError(f"train.sample_prompt cannot be used. {error}") from error


def _places(data: DataConfig, record: dict[str, Any] | None) -> dict[str, str | None]:
    """A path that was not given again is not relative to this command's working folder."""
    places = absolute_places(data)
    kept = [key for key in places if record and getattr(data, key) == record["requested"]["data"][key]]
    return places | {key: record["data_places"][key] for key in kept if record}
