"""Run the jobs of a Hydra sweep, each in a fresh process."""

import logging
import os
import re
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import QuotedString
from omegaconf import DictConfig, OmegaConf

from gptlab.config.arguments import Arguments
from gptlab.config.command import run_hydra
from gptlab.config.compose import TRAIN, Request, Verb, to_request
from gptlab.config.options import parse, unflatten
from gptlab.config.overrides import key_name, quote, unquote, value_of
from gptlab.config.schema import TrainConfig
from gptlab.errors import GptlabError, Interrupted, UserError
from gptlab.files import RUN_MARK, user_path, write_text
from gptlab.processes import call_scheduler_handlers, supervise
from gptlab.runs.folder import claim_out, release_out
from gptlab.runs.inputs import INPUT_KEYS, check_inputs
from gptlab.runs.sweep_table import gather_rows, record_job, write_csv
from gptlab.urls import join_url, redact

log = logging.getLogger(__name__)

Job = Callable[[Request[TrainConfig]], object]


def run_sweep(
    arguments: Arguments, job: Job, verb: Verb[TrainConfig] = TRAIN
) -> tuple[Path, list[dict[str, Any]]]:
    """The sweep's folder and its rows. A signal ends the sweep, and the rows so far are returned."""
    out = _out_of(arguments)
    _check_inputs(arguments, out)
    folder = _claim_folder(arguments, out)

    def task(composed: DictConfig, overrides: list[str]) -> None:
        record = folder / "multirun.yaml"  # Hydra writes the overrides there as they were typed
        write_text(record, redact(record.read_text(encoding="utf-8")))
        _launch(job, composed, overrides, arguments.unchosen_keys, folder / str(HydraConfig.get().job.num))

    try:
        run_hydra(verb, task, arguments, f"hydra.sweep.dir={quote(folder)}")
    except Interrupted:
        pass  # the last job's row records the interruption
    finally:
        rows = gather_rows(folder)
        if rows:
            write_csv(folder, rows)
        else:
            (folder / "multirun.yaml").unlink(missing_ok=True)
            release_out(folder)
    return folder, rows


def check_outcome(rows: list[dict[str, Any]]) -> None:
    """Some failed jobs are a sweep's normal result. An interruption or no finished job is not."""
    if rows and (status := rows[-1]["exit_status"]) > 128:
        raise Interrupted("the sweep was interrupted, and its other jobs did not run.", status - 128)
    if all(row["status"] != "finished" for row in rows):
        error = GptlabError("No job of the sweep finished. The table gives each one's cause.")
        error.exit_status = min((row["exit_status"] for row in rows), default=1)
        raise error


def _out_of(arguments: Arguments) -> str | None:
    """The sweep's folder is claimed before Hydra composes any job's config."""
    named = [override for override in arguments.overrides if key_name(override) == "out"]
    if not named or (out := value_of(named[-1])) is None:
        return None
    if not isinstance(out, str) or re.search(r"(?<!\\)\$\{", out):
        raise UserError("A sweep has one folder, in which its jobs are numbered. Give out a plain name.")
    return OmegaConf.create({"out": out}).out  # which undoes the escaping of `${`


def _check_inputs(arguments: Arguments, out: str | None) -> None:
    """Check every job's inputs, before the sweep's folder is marked as a run's."""
    for word in arguments.overrides:
        if (key := key_name(word)) in INPUT_KEYS:
            override = OverridesParser.create().parse_override(word)
            values = override.sweep_iterator() if override.is_sweep_override() else [override.value()]
            for value in values:
                text = value.text if isinstance(value, QuotedString) else value
                if isinstance(text, str):
                    check_inputs(parse(TrainConfig, unflatten({key: text})), out)


def _claim_folder(arguments: Arguments, out: str | None) -> Path:
    folder = user_path(out or "")
    # With resume=auto, a sweep that was cut off goes on in its folder, and each job in its own.
    again = out and f"resume={quote('auto')}" in arguments.overrides
    if again and (folder / RUN_MARK).exists() and (folder / "multirun.yaml").exists():
        return folder
    folder = claim_out(out)
    for path in folder.glob("[0-9]*"):
        if path.name.isdecimal() and (not path.is_dir() or any(path.glob("*"))):
            release_out(folder)
            raise UserError(
                f"out={folder} already holds {path.name}, and a sweep keeps its jobs in numbered folders. "
                "Give another folder as out."
            )
    return folder


def _launch(
    job: Job, composed: DictConfig, overrides: list[str], unchosen_keys: Collection[str], folder: Path
) -> None:
    overrides = [override for override in overrides if key_name(override) not in unchosen_keys]
    shown = (unquote(override) for override in overrides if key_name(override) != "out")
    log.info("\nJob %s: %s", folder.name, " ".join(shown))
    try:
        request = to_request(TRAIN, composed, overrides, unchosen_keys)
        saves = request.config.checkpoint
        saves = replace(saves, upload=saves.upload and join_url(saves.upload, folder.name))
        request = replace(request, config=replace(request.config, out=str(folder), checkpoint=saves))
        # In a fresh process, so that jobs share no memory peak, no compiled code, and no broken CUDA context.
        result, signals = supervise({"The job": partial(job, request)}, to_stderr=request.config.json)
    except GptlabError as error:
        result, signals = error, []
    status, cause = 0, ""
    if isinstance(result, GptlabError):
        status, cause = result.exit_status, " ".join(redact(str(result)).split())[:500]
    if signals:
        status = 128 + signals[0]
    elif status:
        log.warning("Job %s failed: %s", folder.name, cause)
    if os.environ.get("SLURM_PROCID", "0") == "0":  # submitit runs this in each task of a job
        record_job(folder, redact(overrides), status, cause)
    call_scheduler_handlers(signals)
    if status > 128:
        raise Interrupted(cause, status - 128)
