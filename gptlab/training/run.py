"""One run, from its start to its summary: plan it, load its model, claim its folder, and train."""

import logging
import signal
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, cast

import torch
from lightning.pytorch import Callback
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities.exceptions import SIGTERMException

from gptlab.config.overrides import key_name
from gptlab.config.schema import Precision, TrainConfig, Which
from gptlab.data.sources import absolute_places
from gptlab.datasets.dataset import Dataset
from gptlab.engine.generation import Prompter
from gptlab.errors import GptlabError, UserError
from gptlab.files import user_path
from gptlab.hardware.detect import detect, is_out_of_memory
from gptlab.judging.checker import CheckerFailed
from gptlab.model.accelerate import fp8_library
from gptlab.model.shape import ModelShape
from gptlab.model_sources import source_for
from gptlab.model_sources.source import OverflowsFp16
from gptlab.optim.rules import rule_for
from gptlab.parallel.group import ALONE, ProcessGroup
from gptlab.parallel.saving import saver_for
from gptlab.planning.experience import corrected, remember
from gptlab.planning.plan import plan
from gptlab.planning.settings import Decision, Plan
from gptlab.runs.checkpoints import CALLBACK_KEYS
from gptlab.runs.folder import RunFolder
from gptlab.runs.index import CheckpointIndex, Entry
from gptlab.runs.loading import load_checkpoint, load_for_use, read_entry
from gptlab.runs.record import RunRecord
from gptlab.runs.remote import Remote, Uploader
from gptlab.runs.resume import Start, is_complete, plan_again, rewind
from gptlab.staging import write_errors
from gptlab.tasks import task_for
from gptlab.training.callbacks.averaging import Averaging
from gptlab.training.callbacks.checkpoints import Checkpoints, VerifiedIO
from gptlab.training.callbacks.control import (
    Control,
    Diverged,
    EarlyStopping,
    EndProperly,
    UntilLearned,
    check_result,
)
from gptlab.training.callbacks.metrics import Metrics, Profile
from gptlab.training.callbacks.samples import Samples, answers_text
from gptlab.training.clock import Clock
from gptlab.training.datamodule import LanguageDataModule
from gptlab.training.loggers import Dashboard, MetricsFile
from gptlab.training.module import LanguageModule
from gptlab.training.result import judge, pick_result, task_figures
from gptlab.training.run_engine import RunEngine
from gptlab.training.summary import summarize
from gptlab.training.trainer import make_plugins, make_trainer, quiet_lightning
from gptlab.urls import redact

log = logging.getLogger(__name__)

_SHARED_DISK_SECONDS = 20  # a network disk can take a while to show another machine's files

CallbackFactory = Callable[[Metrics], Callback]


@dataclass
class Run:
    """All that is ready for `Trainer.fit`."""

    folder: RunFolder
    module: LanguageModule
    data: LanguageDataModule
    config: TrainConfig  # as it was planned, with its credentials
    callbacks: Sequence[Callback]  # that the user has configured
    loggers: Sequence[Logger] = ()
    entry: Entry | None = None  # to resume from
    checkpoint: dict[str, Any] = field(default_factory=dict)  # its content, until the Trainer takes it
    signals: Sequence[int] = ()  # that this process got while it trained

    @property
    def progress(self) -> dict[str, Any] | None:
        return _progress(self.checkpoint)


def build(
    start: Start,
    data: Dataset,
    checkpoint: dict[str, Any] | None = None,
    started: float | None = None,
    group: ProcessGroup = ALONE,
) -> tuple[LanguageModule, LanguageDataModule]:
    """Plan, and load the model. Nothing is written."""
    request, config, task = start.request, start.request.config, task_for(start.request.config, data)
    _check_prompt(data.prompter(), config.train.sample_prompt)
    hardware = detect(config.gpu).shared_by(group.local_size, threads_divided=True)
    shape = source_for(config).base_shape(data, task.workload(config, data))
    if start.record:
        made = plan_again(request, hardware, task, shape, start.record, _progress(checkpoint))
    else:
        made = plan(request, hardware, data.facts, task, shape)
    made = corrected(made)
    rule_for(made.optimizer.name).require(config.optim)
    if made.execution.fp8:
        fp8_library()
    record = _new_record(start, data).following(made, config)
    try:
        return assemble(record, made, data, start.run, checkpoint, started, group)
    except OverflowsFp16:
        wider: Precision = "bf16" if hardware.native_bf16 else "fp32"
    log.warning("This model's activations overflow fp16, so the run uses %s.", wider)
    config = replace(config, gpu=replace(config.gpu, precision=wider))
    start = replace(start, request=replace(request, config=config))
    module, datamodule = build(start, data, checkpoint, started, group)
    decision = Decision("gpu.precision", wider, "fp16 overflows")
    module.plan = replace(module.plan, decisions=(*module.plan.decisions, decision))
    return module, datamodule


def assemble(
    record: RunRecord,
    made: Plan,
    data: Dataset,
    folder: RunFolder | None = None,
    checkpoint: dict[str, Any] | None = None,
    started: float | None = None,
    group: ProcessGroup = ALONE,
) -> tuple[LanguageModule, LanguageDataModule]:
    task, source = task_for(record.config), source_for(record.config)
    clock = Clock(made, data.facts, started)
    torch.manual_seed(made.seed)
    model = source.build(record, made, folder, data, exact=task.has_reference)
    if model.spec != made.model:  # it cannot do all that its config promised
        slower = made.model.flops_per_token / model.spec.flops_per_token
        made = replace(made, model=cast(ModelShape, model.spec)).at_rate(made.tokens_per_second * slower)
    engine = RunEngine(task, model, data, record, made, group)
    task.setup(engine)
    record = replace(record, metrics=task.metrics)
    if not checkpoint and record.init:
        checkpoint = load_for_use(RunFolder.open(record.init, "init"), record.config.weights)[1]
    if checkpoint:  # now, since a parallel strategy cuts the model up before Lightning would load it
        model.load_weights(checkpoint["state_dict"])
    else:
        source.initialise(model, made, data, exact=task.has_reference)
    module = LanguageModule(task, model, made, record, clock, group, engine)
    return module, LanguageDataModule(data, made, clock, record.earlier_fingerprint)


def _new_record(start: Start, data: Dataset) -> RunRecord:
    config, earlier, places = start.request.config, start.record, absolute_places(start.request.config.data)
    if earlier:  # a path that was not given again is not relative to this command's working folder
        places |= earlier.unchanged_places(config.data)
    init = config.init and str(user_path(config.init).absolute())
    base, name = source_for(config).base_record(data), uuid.uuid4().hex[:12]
    # The base may have moved, and the first release kept no date for the chat template.
    if earlier and earlier.base and base:
        earlier = replace(earlier, base=replace(earlier.base, place=base.place, date=base.date))
    record = earlier or RunRecord(id=name, requested={}, settled={}, data=data.facts, init=init, base=base)
    record = replace(record, requested=redact(asdict(start.asked.config)), overrides=start.asked.overrides)
    return replace(record, data_places=places).with_data(data.facts, data.folder.name)


def _check_prompt(prompter: Prompter, prompt: str) -> None:
    try:
        prompter.prompt_ids(prompt)
    except UserError as error:
        raise UserError(f"train.sample_prompt cannot be used. {error}") from error


def _progress(checkpoint: dict[str, Any] | None) -> dict[str, Any] | None:
    return checkpoint["gptlab"]["progress"] if checkpoint else None


def launch(start: Start, data: Dataset, started: float | None = None, group: ProcessGroup = ALONE) -> Run:
    """Every mistake is found before the run's folder is made or touched. The other ranks call `follow`."""
    config = start.request.config
    callbacks = make_plugins("callbacks", config.callbacks, Callback)
    loggers = make_plugins("loggers", config.loggers, Logger)  # type: ignore[type-abstract]
    entry, checkpoint = None, dict[str, Any]()
    if start.run and (index := CheckpointIndex(start.run.checkpoints)).entries:
        entry, checkpoint = load_checkpoint(index)
    module, datamodule = build(start, data, checkpoint, started, group)
    source = source_for(config)
    with start.claimed(source.written_names()) as folder, write_errors(folder.path):
        record = module.record.following(module.plan, replace(module.record.config, out=str(folder.path)))
        module.record = record if start.record else replace(record, home=str(folder.path.resolve()))
        if start.record:
            rewind(folder, module.plan, entry, checkpoint)
        source.keep(folder, data)
        module.record.save(folder.path, module.plan)
    group.broadcast((RunFolder(folder.path.absolute()), module.plan, module.record, entry))
    return Run(folder, module, datamodule, config, callbacks, loggers, entry, checkpoint)


def follow(start: Start, data: Dataset, group: ProcessGroup) -> Run:
    """Take rank zero's plan, and load what it has loaded."""
    folder, made, record, entry = cast(Any, group.broadcast(None))
    if data.facts.fingerprint != record.data.fingerprint:
        raise UserError(f"Rank {group.rank} has other data than rank 0. Give each machine the same files.")
    deadline, config = time.monotonic() + _SHARED_DISK_SECONDS, start.request.config
    while not folder.has_begun:
        if time.monotonic() > deadline:
            raise UserError(
                f"Rank {group.rank} cannot see {folder.path}. Put out on a disk that all machines share."
            )
        time.sleep(0.5)
    checkpoint = read_entry(folder.checkpoints / entry.file, entry.sha256) if entry else {}
    parts = assemble(record, made, data, folder, checkpoint, None, group)
    callbacks = make_plugins("callbacks", config.callbacks, Callback)
    return Run(folder, *parts, config, callbacks, (), entry, checkpoint)


def fit(run: Run, watchers: Sequence[CallbackFactory] = ()) -> dict[str, Any]:
    """Train to the end, and write the summary whatever that end is. Only rank zero writes, and returns it."""
    folder, module, target = run.folder, run.module, run.config.checkpoint.upload
    complete = is_complete(module.plan, run.progress)
    index = CheckpointIndex(folder.checkpoints)
    planned = module.plan
    state = _stored_state(run)
    if not module.group.is_rank_zero:
        with _explained(run, None):
            if not complete:
                _train(run, (), index, None, state)
        return {}
    uploader = Uploader(folder, Remote(target, "checkpoint.upload"), index) if target else None
    earlier = folder.finished_summary() if complete else None
    outcome, at_once = dict[str, Any](status="failed"), False
    try:
        with _explained(run, index):
            if not complete:
                _train(run, watchers, index, uploader, state)
            if state["finished"]:
                check_result(module.plan, state, per_token=module.record.data.loss_is_per_token)
                outcome = dict(earlier or pick_result(folder, index, module, run.data.data, state))
                outcome |= task_figures(
                    folder, module, outcome.get("result_step", state["step"]), state.get("before")
                )
                outcome["status"] = "finished"
                # Under a checker, the speed follows the answers, and says nothing of other runs.
                if not (complete or module.record.data.has_checker) and module.clock.tokens_per_second:
                    remember(module.plan, module.clock.tokens_per_second)
                written = earlier and (folder.path / Path(earlier.get("result", "")).name).exists()
                if index.entries and not written:
                    outcome |= _write_result(run, outcome.get("result_weights", "latest"))
                if not earlier:
                    judged = judge(folder, module, run.data.data, state, outcome)
                    outcome |= judged
                    _log_answers(run, judged.get("answers", ()), state["step"])
            else:
                outcome = {"status": "interrupted", "signal": state["signal"]}
    except (KeyboardInterrupt, SystemExit) as error:  # before the first step, or a second Ctrl-C
        number = signal.SIGTERM if isinstance(error, SIGTERMException) else signal.SIGINT
        outcome, at_once = {"status": "interrupted", "signal": int(number)}, True
    except Exception as error:
        outcome["error"] = str(error)
        raise
    finally:
        facts, outcome["fast_paths"] = module.record.data, module.fast_paths.report()
        summary = earlier or summarize(folder, module.plan, facts, module.clock, state, index) | outcome
        try:
            if module.plan is not planned:  # it ran out of memory, and a resume should start with what worked
                module.record.save(folder.path, module.plan)
            folder.write_summary(summary)
        except OSError as error:
            log.warning("Cannot write %s: %s. Resuming the run writes it.", folder.summary, error.strerror)
        if uploader and at_once:
            uploader.abandon()
        elif uploader:
            summary["uploaded"] = uploader.finish()
    return summary


def _stored_state(run: Run) -> dict[str, Any]:
    """What the summary has to go by until a step is taken."""
    if not (progress := run.progress):
        return {}
    run.module.clock.load_state_dict(progress)
    stored = (run.checkpoint["callbacks"].get(key, {}) for key in CALLBACK_KEYS)
    return progress | {key: value for state in stored for key, value in state.items()}


def _train(
    run: Run,
    watchers: Sequence[CallbackFactory],
    index: CheckpointIndex,
    uploader: Uploader | None,
    state: dict[str, Any],
) -> None:
    """However it ends, `state` is left with the module's and the callbacks'."""
    module, folder, settled = run.module, run.folder, run.module.plan
    module.standalone, gpu = False, settled.hardware.kind == "cuda"
    if gpu:
        torch.cuda.reset_peak_memory_stats()
    rows = MetricsFile(folder) if module.group.is_rank_zero else None
    loggers = [rows, _dashboard(run), *run.loggers] if rows else []
    for logger in run.loggers:
        logger.log_hyperparams(module.record.settled)

    def saved() -> None:
        if uploader:
            uploader.nudge()
            module.clock.timed["upload"] = uploader.upload_seconds or 0.0

    # Rows are synced first, so that no checkpoint is ever ahead of them.
    saver = saver_for(settled, module.group, index, before=rows.sync if rows else lambda: None, after=saved)
    control = Control(module, run.data.validation)
    metrics, stopping = Metrics(control), EarlyStopping(control)
    samples = Samples(control, run.data.data)
    interval = settled.monitoring.checkpoints
    profile = Profile(metrics, folder.trace)
    callbacks: list[Callback] = [control, stopping]  # their order matters, as each class says
    if module.task.stops_when_learned and settled.layout.holds_whole_model:
        callbacks.append(UntilLearned(control))
    callbacks.append(samples)
    if settled.average:
        callbacks.append(Averaging(control))
    callbacks.append(metrics)
    if settled.monitoring.profile and rows:
        callbacks.append(profile)
    callbacks += [watcher(metrics) for watcher in watchers]
    if run.callbacks:
        callbacks += [*run.callbacks, EndProperly(control)]
    if interval:
        callbacks.append(Checkpoints(metrics, index, saver, interval))
    io, run.checkpoint = VerifiedIO(run.checkpoint), {}  # so that its memory is freed once it is loaded
    try:
        with quiet_lightning():
            trainer = make_trainer(settled, callbacks, loggers, io, **module.parallel.trainer_options())
            path = folder.checkpoints / run.entry.file if run.entry else None
            trainer.fit(module, datamodule=run.data, ckpt_path=path)
    except BaseException as error:
        # After one rank's failure, the others may never finish their shards.
        if isinstance(error, KeyboardInterrupt | SystemExit) or settled.layout.saves_shards:
            saver.cancel()
        raise
    finally:
        saver.wait()
        if module.clock.running:
            state |= module.progress() | metrics.state_dict() | samples.state_dict() | stopping.state_dict()
            state["profile"] = profile.result
        run.signals = control.received
        state["signal"] = int(control.stop_signal or next(iter(control.received), signal.SIGINT))


def _log_answers(run: Run, answers: Sequence[dict[str, str]], step: int) -> None:
    """The Trainer has closed its loggers by now. A new Dashboard starts from the run's rows."""
    if answers:
        rows = MetricsFile(run.folder)
        rows.log_sample(answers_text(answers), step)
        rows.finalize("success")
        _dashboard(run).finalize("success")


def _dashboard(run: Run) -> Dashboard:
    record, gpu = run.module.record, run.module.plan.hardware.kind == "cuda"
    return Dashboard(
        run.folder, record.settled, tuple(map(key_name, record.overrides)), gpu=gpu, metrics=record.metrics
    )


def _write_result(run: Run, which: Which) -> dict[str, Any]:
    try:
        result = source_for(run.config).write_result(run.folder, which)
    except UserError as error:
        raise GptlabError(f"{error} The run is saved, and resuming it writes its result.") from error
    return {"result": str(result)} if result else {}


@contextmanager
def _explained(run: Run, index: CheckpointIndex | None) -> Iterator[None]:
    """Give a failure its cause and its remedy. `index` is for rank zero, which marks what is suspect."""
    try:
        yield
    except CheckerFailed as error:
        step = index.latest.step if index and index.latest else 0
        saved = f"The run is saved at step {step:,}, and goes on" if step else "The run then starts again"
        raise UserError(f"{error} {saved} with resume={run.folder.path}.") from error
    except Diverged as error:
        if index:
            with suppress(OSError):
                index.distrust(error.first_bad_step)
        if index and index.latest and not index.latest.suspect:
            remedy = f"With resume={run.folder.path}, it goes on from step {index.latest.step:,}."
            raise GptlabError(f"{error} {remedy}") from error
        raise
    except Exception as error:
        if is_out_of_memory(explained := run.module.group.explain(error)):
            raise _out_of_memory(run.module.plan) from error
        if explained is error:
            raise
        raise explained from error


def _out_of_memory(plan: Plan) -> GptlabError:
    if plan.layout.strategy != "single":
        size = plan.execution.micro_batch_size
        lighter = f"gpu.batch_size={size // 2}" if size > 1 else "gpu.recompute=true"
        return GptlabError(f"{plan.hardware.name} ran out of memory. Resume the run with {lighter}.")
    return GptlabError(
        f"{plan.hardware.name} ran out of memory, and no smaller micro-batch can help. Close "
        "other programs that use it, or try gpu.offload=true or a smaller model."
    )
