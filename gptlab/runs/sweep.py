"""Run the jobs of a Hydra sweep, each in a fresh process."""

import logging
import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from gptlab.config.arguments import Arguments, key_name, quote, unquote
from gptlab.config.command import run_hydra
from gptlab.config.compose import TRAIN, Request, Verb, to_request
from gptlab.config.output import forgiving_output, show_messages
from gptlab.config.schema import TrainConfig
from gptlab.errors import GptlabError, Interrupted
from gptlab.files import user_path, write_text
from gptlab.runs.folder import claim_out, release_out
from gptlab.runs.sweep_table import gather_rows, record_job, write_csv
from gptlab.urls import join_url, redact

log = logging.getLogger(__name__)

Job = Callable[[Request[TrainConfig]], object]


def run_sweep(
    arguments: Arguments, job: Job, verb: Verb[TrainConfig] = TRAIN
) -> tuple[Path, list[dict[str, Any]]]:
    """The sweep's folder and its rows. A signal ends the sweep, and the rows so far are returned."""
    # With resume=auto, a sweep that was cut off goes on in its folder, and each job in its own.
    again = f"resume={quote('auto')}" in arguments.overrides and arguments.out
    earlier = user_path(arguments.out or "") / "multirun.yaml"
    folder = earlier.parent if again and earlier.exists() else claim_out(arguments.out)

    def task(composed: DictConfig, overrides: list[str]) -> None:
        record = folder / "multirun.yaml"  # Hydra writes the overrides there as they were typed
        write_text(record, redact(record.read_text(encoding="utf-8")))
        _launch(job, composed, overrides, folder / str(HydraConfig.get().job.num))

    try:
        run_hydra(verb, task, arguments, f"hydra.sweep.dir={quote(folder)}")
    except Interrupted:
        pass  # the last row says so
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


def _launch(job: Job, composed: DictConfig, overrides: list[str], folder: Path) -> None:
    log.info("\nJob %s: %s", folder.name, " ".join(unquote(o) for o in overrides if key_name(o) != "out"))
    received: list[int] = []
    try:
        request = to_request(TRAIN, composed, overrides)
        saves = request.config.checkpoint
        saves = replace(saves, upload=saves.upload and join_url(saves.upload, folder.name))
        request = replace(request, config=replace(request.config, out=str(folder), checkpoint=saves))
        status, cause = _in_fresh_process(job, request, received)
    except GptlabError as error:
        status, cause = error.exit_status, str(error)
    if received:
        status = 128 + received[0]
    elif status:
        log.warning("Job %s failed: %s", folder.name, cause)
    if os.environ.get("SLURM_PROCID", "0") == "0":  # submitit runs this in each task of a job
        record_job(folder, redact(overrides), status, redact(cause))
    if status > 128:
        raise Interrupted(cause, status - 128)


def _in_fresh_process(job: Job, request: Request[TrainConfig], received: list[int]) -> tuple[int, str]:
    """So that jobs share no memory peak, no compiled code, and no broken CUDA context."""
    context = multiprocessing.get_context("spawn")
    reader, writer = context.Pipe(duplex=False)
    process = context.Process(target=_child, args=(job, request, writer))

    def on_signal(number: int, _frame: object) -> None:
        received.append(number)
        process.terminate()  # the job saves and stops; it may have had the terminal's Ctrl-C as well

    process.start()
    writer.close()
    previous = {number: signal.signal(number, on_signal) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        process.join()
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    try:
        if reader.poll():
            return reader.recv()
    except (EOFError, OSError):
        pass
    killed = process.exitcode == -9
    return (
        1,
        "it was killed, most likely for lack of memory" if killed else f"it died (exit {process.exitcode})",
    )


def _child(job: Job, request: Request[TrainConfig], writer: Any) -> None:
    show_messages()
    status, cause = 0, ""
    try:
        with forgiving_output(to_stderr=request.config.json):
            job(request)
    except GptlabError as error:
        status, cause = error.exit_status, str(error)
    except KeyboardInterrupt:
        status, cause = 128 + signal.SIGINT, "interrupted"
    except Exception as error:
        traceback.print_exc()
        status, cause = 1, f"{type(error).__name__}: {error}"
    writer.send((status, " ".join(cause.split())[:500]))  # short enough never to fill the pipe
