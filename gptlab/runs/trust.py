"""A run's folder may come from anyone, so what its record asks for is not done blindly on resuming."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from gptlab.config.compose import Request
from gptlab.config.imports import code_inside, lies_in
from gptlab.config.rewards import code_rewards
from gptlab.config.schema import TrainConfig
from gptlab.errors import UserError
from gptlab.runs.folder import RunFolder
from gptlab.runs.record import RunRecord
from gptlab.runs.remote import Remote

log = logging.getLogger(__name__)


def check_imports(config: TrainConfig, typed: Request[TrainConfig], run: RunFolder) -> None:
    """Announce the classes that the record asks to import, and refuse those whose code came with the run."""
    named_now = set(_class_names(typed.config))
    stored = [name for name in _class_names(config) if name not in named_now]
    for name in stored:
        if not typed.config.trust and (file := code_inside(run.path, name)):
            raise UserError(
                f"{run.path} asks to import {name}, whose code lies inside the run's folder, at {file}. "
                "Importing it runs it. Read it, and add trust=true if you trust it."
            )
    if stored:
        log.info("This run imports %s.", ", ".join(stored))


def check_checker(reward: str | None, run: RunFolder, record: RunRecord, *, trust: bool) -> None:
    """Refuse to run the code that a record names as its reward, unless the run was started in this folder."""
    for checker in code_rewards(reward):
        is_inside = (
            lies_in(run.path, Path(checker.place))
            if checker.is_file
            else code_inside(run.path, checker.place)
        )
        if not trust and (is_inside or not _is_at_home(run, record)):
            cause = (
                "whose code lies inside the run's folder"
                if is_inside
                else "but it was not started in this folder"
            )
            raise UserError(
                f"{run.path} asks to run the checker {checker}, {cause}. Read that code, and add "
                "trust=true if you trust it; or name a checker yourself with finetune.reward."
            )
        log.info("This run's checker is %s.", checker)


def _is_at_home(run: RunFolder, record: RunRecord) -> bool:
    """The record's path is not resolved, since one such as /proc/self/cwd/run is at home everywhere."""
    return record.home is not None and Path(record.home) == run.path.resolve()


def may_upload(config: TrainConfig, typed: Request[TrainConfig], run: RunFolder, record: RunRecord) -> bool:
    """Whether the upload target is the user's own choice, and not just something that the record says."""
    if not (target := config.checkpoint.upload):
        return typed.given("checkpoint.upload")
    at_home = _is_at_home(run, record)
    if typed.config.trust or typed.config.checkpoint.upload or at_home or _holds(target, record.id):
        log.info("This run uploads to %s.", target)
        return True
    log.warning(
        "The run names %s to upload to, but it was not started in this folder, so it goes on WITHOUT "
        "uploading. To upload there, add trust=true, or give checkpoint.upload yourself.",
        target,
    )
    return False


def _holds(target: str, run_id: str) -> bool:
    # A chain of protocols, as in `simplecache::s3://…`, can write to this machine as it reads.
    with suppress(UserError):
        return "::" not in target and Remote(target, "checkpoint.upload").holds(run_id)
    return False


def _class_names(config: TrainConfig) -> list[str]:
    entries = [*config.callbacks.values(), *config.loggers.values(), asdict(config.optim)]
    names = (entry.get("_target_") if isinstance(entry, Mapping) else entry for entry in entries)
    return [name for name in names if isinstance(name, str)]
