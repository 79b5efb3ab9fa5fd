"""Where a command starts from: nothing, another run's weights, or a run to go on with."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Self

from gptlab.config.compose import Request
from gptlab.config.options import parse
from gptlab.config.schema import TrainConfig
from gptlab.errors import UserError
from gptlab.files import user_path
from gptlab.runs.folder import RunFolder, check_out, claim_out, is_abandoned
from gptlab.runs.index import CheckpointIndex, Entry
from gptlab.runs.remote import Remote
from gptlab.runs.settings import initialised_request, resumed_requests
from gptlab.urls import is_url

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    asked: Request[TrainConfig]  # as it is stored
    request: Request[TrainConfig]  # as it is planned
    run: RunFolder | None = None  # already claimed and locked
    record: dict[str, Any] | None = None  # its `run.json`, if it is resumed
    source: RunFolder | None = None  # of the first weights and the tokenizer
    locks: ExitStack = field(default_factory=ExitStack)

    @classmethod
    def as_stored(cls, run: RunFolder) -> Self:
        """For finding a run's data again, with nothing changed and no lock."""
        record = run.record()
        request = Request(parse(TrainConfig, record["requested"]))
        return cls(request, request, run=run, record=record)

    def claim(self) -> RunFolder:
        run = self.run or RunFolder(claim_out(self.request.config.out))
        return run if self.run else self.locks.enter_context(run.locked())


@contextmanager
def find_start(request: Request[TrainConfig]) -> Iterator[Start]:
    """The run's folder is locked from when it is known until the block ends."""
    config = request.config
    if config.checkpoint.upload:
        Remote(config.checkpoint.upload, "checkpoint.upload")
    with ExitStack() as locks:
        run = _find_run(config, locks)
        if run is None or not run.has_begun:
            if run is None:
                check_out(config.out)
            yield replace(new_start(request), run=run, locks=locks)
            return
        record = run.record()
        if config.resume and is_url(config.resume) and not request.given("checkpoint.upload"):
            checkpoint = replace(config.checkpoint, upload=config.resume)
            request = Request(
                replace(config, checkpoint=checkpoint), (*request.overrides, "checkpoint.upload=")
            )
        if config.init and config.resume != "auto":
            raise UserError("resume goes on with a run's own weights, so init cannot be given too. Drop one.")
        yield Start(*resumed_requests(request, record, str(run.path)), run=run, record=record, locks=locks)


def new_start(request: Request[TrainConfig]) -> Start:
    if not (init := request.config.init):
        return Start(request, request)
    source = RunFolder.open(init, "init")
    if request.config.base or source.record().get("base"):
        raise UserError(
            f"init is for pretraining from a pretrained run. To fine-tune one, use finetune base={init}."
        )
    return Start(request, initialised_request(request, source.record(), init), source=source)


def _find_run(config: TrainConfig, locks: ExitStack) -> RunFolder | None:
    resume, out = config.resume, config.out
    if resume is None:
        return None
    if resume != "auto" and not is_url(resume):
        run = RunFolder.open(resume, "resume")
        if out and user_path(out).resolve() != run.path.resolve():
            raise UserError("resume goes on in the run's own folder. Drop out, or use init= for a new run.")
        return locks.enter_context(run.locked())
    if resume == "auto" and not out:
        raise UserError("resume=auto needs to know which run to start or go on with. Give out=FOLDER too.")
    here = None
    if out and (RunFolder(user_path(out)).has_begun or is_abandoned(user_path(out))):
        here = locks.enter_context(RunFolder(user_path(out)).locked())
    if resume != "auto":
        return _fetch(Remote(resume, "resume"), here, out, locks, required=True)
    if config.checkpoint.upload and not (here and here.has_begun):  # the job may be on a new machine
        return _fetch(Remote(config.checkpoint.upload, "checkpoint.upload"), here, out, locks, required=False)
    return here


def _fetch(
    remote: Remote, here: RunFolder | None, out: str | None, locks: ExitStack, *, required: bool
) -> RunFolder | None:
    try:
        record, entries = remote.record(), remote.entries()
    except UserError:
        raise
    except Exception as error:  # each store has its own
        if required:
            raise UserError(
                f"Cannot read {remote}: {remote.explain(error)}. Check the URL, credentials and network."
            ) from None
        log.warning(
            "Cannot look for an earlier run at %s: %s. A new one starts.", remote, remote.explain(error)
        )
        return here
    if record is None:
        if required:
            raise UserError(f"There is no run at {remote}. Give the URL that was checkpoint.upload.")
        return here
    if here and here.has_begun:
        if here.record()["id"] != record["id"]:
            raise UserError(f"out={out} holds another run than {remote}. Give another folder as out.")
        if _last_step(CheckpointIndex(here.checkpoints).entries) >= _last_step(entries):
            return here
    here = here or locks.enter_context(RunFolder(claim_out(out)).locked())
    try:
        remote.download(here, record, entries)
    except Exception as error:
        raise UserError(
            f"Cannot download {remote}: {remote.explain(error)}. Run the command again."
        ) from None
    return here


def _last_step(entries: list[Entry]) -> int:
    return entries[-1].step if entries else 0
