"""Train a launched run to its end, and write its summary whatever that end is."""

import logging
import math
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback
from lightning.pytorch.utilities.exceptions import SIGTERMException

from gptlab.data.tokens import PreparedData
from gptlab.errors import GptlabError
from gptlab.hardware.meters import is_out_of_memory
from gptlab.hf.prepared import PreparedExamples
from gptlab.hf.tuned import Which, write_result
from gptlab.model.gpt import GPT
from gptlab.parallel.saving import saver_for
from gptlab.planning.settings import Plan
from gptlab.runs.index import CheckpointIndex
from gptlab.runs.remote import Remote
from gptlab.runs.upload import Uploader
from gptlab.training.callbacks.answers import Answers
from gptlab.training.callbacks.checkpoints import Checkpoints
from gptlab.training.callbacks.divergence import Diverged, Divergence, advice
from gptlab.training.callbacks.patience import Patience
from gptlab.training.callbacks.profile import Profile
from gptlab.training.callbacks.record import Record
from gptlab.training.callbacks.restore import Restore
from gptlab.training.callbacks.samples import Samples
from gptlab.training.callbacks.signals import StopOnSignal
from gptlab.training.callbacks.throughput import Throughput
from gptlab.training.callbacks.validation import Validation
from gptlab.training.datamodule import TokenData
from gptlab.training.example_data import ExampleData
from gptlab.training.launch import Launch
from gptlab.training.loggers import Dashboard, MetricsFile
from gptlab.training.module import LanguageModel, build_module
from gptlab.training.plugins import EndProperly
from gptlab.training.progress import Progress
from gptlab.training.resuming import is_complete
from gptlab.training.summary import measurements
from gptlab.training.trainer import make_trainer, quiet_lightning

log = logging.getLogger(__name__)

CallbackFactory = Callable[[LanguageModel], Callback]


def fit(
    launch: Launch, watchers: Sequence[CallbackFactory] = (), started: float | None = None
) -> dict[str, Any]:
    """The run's summary. `started` is when the command began, on the monotonic clock."""
    run, complete = launch.run, is_complete(launch.plan, launch.checkpoint)
    progress = _progress(launch, started)
    index = CheckpointIndex(run.checkpoints)
    uploader = Uploader(run, Remote(launch.upload, "checkpoint.upload"), index) if launch.upload else None
    outcome: dict[str, Any] = {"status": "failed"}
    at_once = False
    try:
        if not complete:
            _train(launch, progress, watchers, index, uploader)
        if complete or progress.finished:
            _check_result(progress)
            outcome["status"] = "finished"
            if launch.base is not None and index.entries:
                which: Which = "best" if launch.plan.monitoring.patience and index.best else "latest"
                outcome |= {"result": str(_write_result(launch, which)), "result_weights": which}
        else:
            outcome = {
                "status": "interrupted",
                "signal": int(progress.stop_signal or progress.own_signal or signal.SIGINT),
            }
    except (KeyboardInterrupt, SystemExit) as error:  # before the first step, or a second Ctrl-C
        number = signal.SIGTERM if isinstance(error, SIGTERMException) else signal.SIGINT
        outcome, at_once = {"status": "interrupted", "signal": int(number)}, True
    except Exception as error:
        explained = _explain(launch.team.explain(error), launch, index)
        outcome["error"] = str(explained)
        if explained is error:
            raise
        raise explained from error
    finally:
        summary = (complete and run.finished_summary()) or {**outcome, **measurements(run, progress, index)}
        _write_down(launch, progress, summary)
        if uploader and at_once:
            uploader.abandon()
        elif uploader:
            summary["uploaded"] = uploader.finish()
    return summary


def assist(launch: Launch) -> None:
    """The part of a rank other than 0, which writes no rows and no summary."""
    if not is_complete(launch.plan, launch.checkpoint):
        try:
            _train(launch, _progress(launch, None), (), CheckpointIndex(launch.run.checkpoints), None)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise _out_of_memory(launch.plan) from error
            raise


def _progress(launch: Launch, started: float | None) -> Progress:
    progress = Progress(launch.plan, launch.data.facts, started or time.monotonic(), launch.team)
    if launch.checkpoint:
        progress.restore(launch.checkpoint["gptlab"]["progress"])
    return progress


def _train(
    launch: Launch,
    progress: Progress,
    watchers: Sequence[CallbackFactory],
    index: CheckpointIndex,
    uploader: Uploader | None,
) -> None:
    plan, run = launch.plan, launch.run
    if plan.hardware.kind == "cuda":
        torch.cuda.reset_peak_memory_stats()
    module = build_module(progress, launch.checkpoint.pop("state_dict", launch.first_weights), launch.base)
    launch.first_weights.clear()
    data: TokenData | ExampleData
    # A fine-tune's first answers are given before the clock starts.
    if isinstance(launch.data, PreparedData) and isinstance(module.model, GPT):
        data, answers, samples = (
            TokenData(launch.data, progress),
            [],
            [Samples(module, module.model, launch.data.tokenizer())],
        )
    else:
        assert isinstance(launch.data, PreparedExamples) and launch.base is not None
        data, answers, samples = (
            ExampleData(launch.data, progress),
            [Answers(module, launch.base, launch.data)],
            [],
        )
    throughput = Throughput(module)
    leads = launch.team.leads
    metrics = MetricsFile(run) if leads else None
    gpu = plan.hardware.kind == "cuda"
    loggers = (
        [metrics, Dashboard(run, launch.settings, launch.given, gpu=gpu), *launch.loggers] if metrics else []
    )
    for logger in launch.loggers:
        logger.log_hyperparams(launch.settings)

    def saved() -> None:
        if uploader:
            uploader.nudge()
            progress.timed["upload"] = uploader.upload_seconds or 0.0

    # Rows are synced first, so that no checkpoint is ever ahead of them.
    saver = saver_for(plan, launch.team, index, before=metrics.sync if metrics else lambda: None, after=saved)
    cadence = plan.monitoring.checkpoints
    # In this order, each reads what those before it have put in `progress`.
    callbacks = [
        *([Restore(module, launch.checkpoint)] if launch.checkpoint else []),
        StopOnSignal(progress),
        Validation(progress, data.validation),
        Patience(module),
        *answers,
        throughput,
        *([Profile(module, run.trace, throughput)] if plan.monitoring.profile and leads else []),
        *samples,
        Record(module, launch.data.facts),
        *(watcher(module) for watcher in watchers),
        Divergence(module),
        *([Checkpoints(module, index, saver, cadence, throughput)] if cadence else []),
        *([*launch.callbacks, EndProperly(progress)] if launch.callbacks else []),
    ]
    try:
        with quiet_lightning():
            make_trainer(plan, callbacks, loggers, **module.engine.trainer_options()).fit(
                module, datamodule=data
            )
    except BaseException as error:
        # After one rank's failure, the others may never finish their shards.
        if isinstance(error, KeyboardInterrupt | SystemExit) or plan.layout.saves_shards:
            saver.cancel()
        raise
    finally:
        saver.wait()


def _write_result(launch: Launch, which: Which) -> Path:
    try:
        return write_result(launch.run, which)
    except OSError as error:
        raise GptlabError(
            f"Cannot write the result to {launch.run.path}: {error.strerror}. Free some space, and resume "
            "the run."
        ) from error


def _explain(error: Exception, launch: Launch, index: CheckpointIndex) -> Exception:
    if is_out_of_memory(error):
        return _out_of_memory(launch.plan)
    if not isinstance(error, Diverged):
        return error
    with suppress(OSError):
        index.distrust(error.first_bad_step)
    if index.latest is None or index.latest.suspect:
        return error
    return GptlabError(f"{error} With resume={launch.run.path}, it goes on from step {index.latest.step:,}.")


def _out_of_memory(plan: Plan) -> GptlabError:
    if plan.layout.strategy != "single":
        size = plan.execution.batch_size
        lighter = f"gpu.batch_size={size // 2}" if size > 1 else "gpu.recompute=true"
        return GptlabError(f"{plan.hardware.name} ran out of memory. Resume the run with {lighter}.")
    return GptlabError(
        f"{plan.hardware.name} ran out of memory, and no smaller forward pass can help. Close "
        "other programs that use it, or try gpu.offload=true or a smaller model."
    )


def _check_result(progress: Progress) -> None:
    plan, skipped = progress.plan, progress.skipped_steps
    if not math.isfinite(progress.val_loss or 0):
        raise Diverged(f"its validation loss is {progress.val_loss}", plan, progress.step - skipped)
    if skipped == progress.step and plan.execution.precision != "fp16":
        raise Diverged("no step had a finite gradient", plan, 0)
    if (progress.val_loss or 0) > math.log(plan.model.vocab_size) + 0.5:
        log.warning(
            "The validation loss is worse than guessing. %s If the text is small, train less.", advice(plan)
        )
    # fp16 finds its loss scale by overflowing now and then.
    if skipped > (10 + progress.step / 1000 if plan.execution.precision == "fp16" else 0):
        log.warning(
            "%d of %d steps had a non-finite gradient and were skipped. %s",
            skipped,
            progress.step,
            advice(plan),
        )
    if plan.length.max_seconds and progress.step == 1 and plan.length.max_steps != 1:
        log.warning("Start-up left time for one step only. Give a longer train.max_time.")


def _write_down(launch: Launch, progress: Progress, summary: dict[str, Any]) -> None:
    run = launch.run
    try:
        if progress.plan.execution != launch.plan.execution:  # so that a resume starts with what worked
            origin = run.record() | {"execution": asdict(progress.plan.execution)}
            run.describe(config=launch.settings, plan=progress.plan.to_dict(), origin=origin)
        run.write_summary(summary)
    except OSError as error:
        log.warning("Cannot write %s: %s. Resuming the run writes it.", run.summary, error.strerror)
