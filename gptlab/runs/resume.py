"""Where a command starts from: nothing, another run's weights, or a run to resume with its data and plan."""

import logging
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self, TypeVar

from gptlab.config.compose import Request
from gptlab.config.options import flatten, parse
from gptlab.config.rewards import with_absolute_files
from gptlab.config.schema import DataConfig, GpuConfig, TrainConfig
from gptlab.data.facts import DataFacts, TaskData
from gptlab.data.readers import RULES_VERSION
from gptlab.data.readers.listing import MissingData
from gptlab.data.readers.text_field import LeavesOutText
from gptlab.data.text.tokenizer import UnknownCharacters
from gptlab.errors import UserError
from gptlab.files import remove_path, user_path
from gptlab.hardware.facts import Hardware
from gptlab.model.shape import BaseShape
from gptlab.planning.plan import Recipe, plan
from gptlab.planning.settings import LENGTH, Plan
from gptlab.runs.folder import FIRST_FILES, RunFolder, check_out, claim_out, is_abandoned, release_out
from gptlab.runs.index import CheckpointIndex, Entry
from gptlab.runs.inheriting import initialised_request, resumed_requests
from gptlab.runs.inputs import check_inputs
from gptlab.runs.journal import read_rows, rewind_rows
from gptlab.runs.loading import rewind_checkpoints
from gptlab.runs.record import RunRecord
from gptlab.runs.remote import Remote
from gptlab.runs.trust import check_checker, check_imports, may_upload
from gptlab.units import format_duration
from gptlab.urls import is_url

log = logging.getLogger(__name__)

D = TypeVar("D", bound=TaskData)
# What a killed write leaves of a file that a run writes.
_OUR_PARTIAL = re.compile(
    r"\.(step-\d+\.[\w.]+|(run|plan|summary|index|vocabulary|metrics|samples|config)\.\w+\.\d+)\.partial"
)
_LOADER_KEYS = {
    f"data.{key}"
    for key in (
        "mask_documents",
        "packing",
        "share_prefix",
        "preload",
        "workers",
        "persistent_workers",
        "prefetch",
        "pin_memory",
        "drop_last",
    )
}
_COMPARED = {
    "documents": "documents",
    "characters": "characters",
    "train_tokens": "training tokens",
    "val_tokens": "validation tokens",
}


@dataclass(frozen=True)
class Start:
    asked: Request[TrainConfig]  # what the run's record stores as requested
    request: Request[TrainConfig]  # what is planned: on a resume, with the first plan's choices filled in
    run: RunFolder | None = None  # already claimed and locked
    record: RunRecord | None = None  # of the run that is resumed
    source: RunFolder | None = None  # the run in `init`, which gives the first weights and the tokenizer
    locks: ExitStack = field(default_factory=ExitStack)
    only_plans: bool = False  # in a diagnosis, which neither downloads weights nor asks a teacher

    @classmethod
    def as_stored(cls, run: RunFolder) -> Self:
        """A start that serves only to find a run's data again. It changes nothing, and takes no lock."""
        record = run.record()
        request = Request(parse(TrainConfig, record.requested))
        return cls(request, request, run=run, record=record)

    @contextmanager
    def claimed(self, also_written: Collection[str]) -> Iterator[RunFolder]:
        """The run's folder, locked. If a new run's first files cannot be written, it is free again."""
        if self.run:
            yield self.run
            return
        check_out(self.request.config.out, also_written)
        run = self.locks.enter_context(RunFolder(claim_out(self.request.config.out)).locked())
        try:
            yield run
        except UserError:
            self.locks.close()
            release_out(run.path, [*FIRST_FILES, *also_written])  # `check_out` found none of these
            raise


@contextmanager
def find_start(request: Request[TrainConfig], also_written: Collection[str] = ()) -> Iterator[Start]:
    """The run's folder is locked from when it is known until the block ends. See `ModelSource`."""
    request = _with_checkers_anchored(request)
    config = request.config
    if config.checkpoint.upload:
        Remote(config.checkpoint.upload, "checkpoint.upload")
    with ExitStack() as locks:
        run = _find_run(config, locks)
        if run is None or not run.has_begun:
            if run is None:
                check_out(config.out, also_written)
                check_inputs(config, config.out)
            yield replace(new_start(request), run=run, locks=locks)
            return
        record = run.record()
        if config.resume and is_url(config.resume) and not request.given("checkpoint.upload"):
            checkpoint = replace(config.checkpoint, upload=config.resume)
            overrides = (*request.overrides, "checkpoint.upload=")
            request = Request(replace(config, checkpoint=checkpoint), overrides)
        if config.init and config.resume != "auto":
            raise UserError("resume goes on with a run's own weights, so init cannot be given too. Drop one.")
        if config.weights == "best" and config.resume != "auto":
            raise UserError(f"resume goes on from the latest weights. Drop weights, or use init={run.path}.")
        _check_checkpoints(run)
        asked, planned = resumed_requests(request, record, str(run.path))
        check_imports(planned.config, request, run)
        if record.data.has_checker and not config.finetune.reward:
            check_checker(planned.config.finetune.reward, run, record, trust=config.trust)
        if may_upload(planned.config, request, run, record):
            record = replace(record, home=str(run.path.resolve()))
        else:  # the record keeps the target, so that trust=true can turn it on later
            saves = replace(planned.config.checkpoint, upload=None)
            planned = replace(planned, config=replace(planned.config, checkpoint=saves))
        yield Start(asked, planned, run=run, record=record, locks=locks)


def _check_checkpoints(run: RunFolder) -> None:
    """Refuse a run that has lost its checkpoints: it would start from step 0, and wipe its results."""
    if CheckpointIndex(run.checkpoints).entries:
        return
    summary = run.stored_summary()
    validated = any("val_loss" in row for row in read_rows(run.metrics)[:-1])  # a validation saves
    deleted = validated and not run.checkpoints.exists() and run.record().config.checkpoint.enabled
    if deleted or summary.get("saved_step") or summary.get("status") == "finished":
        raise UserError(
            f"{run.path} has {'finished' if summary.get('status') == 'finished' else 'trained'}, but has no "
            "checkpoint to go on from, and starting again would wipe its results. Restore its checkpoints "
            "folder, or start a new run with another out."
        )


def _with_checkers_anchored(request: Request[TrainConfig]) -> Request[TrainConfig]:
    config = request.config
    if config.finetune.reward is None:
        return request
    finetune = replace(config.finetune, reward=with_absolute_files(config.finetune.reward))
    return replace(request, config=replace(config, finetune=finetune))


def new_start(request: Request[TrainConfig]) -> Start:
    if not (init := request.config.init):
        if (which := request.config.weights) != "auto" and not request.config.base:
            raise UserError(f"weights={which} picks among the weights of init=RUN. Give that, or drop it.")
        return Start(request, request)
    source = RunFolder.open(init, "init")
    if request.config.base or source.record().base:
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
    except Exception as error:  # every kind of store raises other classes
        cause = f"{remote}: {remote.explain(error)}"
        if required:
            raise UserError(f"Cannot read {cause}. Check the URL, credentials and network.") from None
        log.warning("Cannot look for an earlier run at %s. A new one starts.", cause)
        return here
    if record is None:
        if required:
            raise UserError(f"There is no run at {remote}. Give the URL that was checkpoint.upload.")
        return here
    if here and here.has_begun:
        if here.record().id != record["id"]:
            raise UserError(f"out={out} holds another run than {remote}. Give another folder as out.")
        if _last_step(CheckpointIndex(here.checkpoints).entries) >= _last_step(entries):
            return here
    here = here or locks.enter_context(RunFolder(claim_out(out)).locked())
    try:
        remote.download(here, record, entries)
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"Cannot download {remote}: {remote.explain(error)}. Try again.") from None
    return here


def _last_step(entries: list[Entry]) -> int:
    return entries[-1].step if entries else 0


def same_data(
    start: Start, prepare: Callable[[DataConfig], D], cached: Callable[[], D | None], restart_key: str
) -> D:
    """A resumed run's data: first where the files were, whatever the working folder is now; then as typed.

    `cached` gives the tokens that the run last used, if the cache still has them.
    """
    assert start.run and start.record
    config, record = start.request.config.data, start.record
    older = record.reading_rules < RULES_VERSION
    if older and reads_as_before(start) and (data := cached()):
        log.info("The run began under earlier reading rules, so it keeps its tokens from the cache.")
        return data
    with_absolute_paths = replace(config, **record.unchanged_places(config))
    missing, changes, corrected = [], "", None
    for attempt in dict.fromkeys([with_absolute_paths, config]):
        try:
            data = _as_it_began(prepare, attempt)
            changes = _differences(record.data, data.facts)
            if not changes:
                return data
            corrected = corrected or data
        except MissingData as error:
            missing.append(error)
        except UnknownCharacters as error:
            changes = f"it now has {error.listed}"
    if not changes:
        raise missing[0]
    if older and corrected and _rules_may_differ(corrected):
        log.warning(
            "%s began under earlier reading rules, and its tokens are not in the cache. It goes on with "
            "its data as that is read now: %s. Earlier validation losses do not compare with later ones.",
            start.run.path,
            _differences(record.data, corrected.facts),
        )
        return corrected
    raise UserError(
        f"The data has changed since {start.run.path} began: {changes}. Restore it, or start a new run from "
        f"this one's weights with {restart_key}={start.run.path}."
    )


def _as_it_began(prepare: Callable[[DataConfig], D], config: DataConfig) -> D:
    """Earlier releases took the usual text field, even where today's refuse to leave the others out."""
    try:
        return prepare(config)
    except LeavesOutText as refusal:
        return prepare(replace(config, text_field=refusal.usual_field))


def reads_as_before(start: Start) -> bool:
    """Whether no key that chooses or reads the data has changed."""
    assert start.record
    now = flatten(asdict(start.request.config))
    before = flatten(asdict(parse(TrainConfig, start.record.requested)))
    keys = (key for key in now if key.startswith(("data.", "finetune.")) and key not in _LOADER_KEYS)
    return all(now[key] == before[key] for key in keys)


def _rules_may_differ(data: TaskData) -> bool:
    """False for pretraining on plain text, which every release reads alike: the text itself has changed."""
    read = data.provenance
    return bool(
        data.facts.examples
        or read.warnings
        or read.formats.keys() != {"plain text"}
        or read.validation == "data.val_path"
    )


def _differences(before: DataFacts, now: DataFacts) -> str:
    if before.fingerprint == now.fingerprint:
        old, new = ([round(source.weight, 9) for source in facts.sources] for facts in (before, now))
        return "" if old == new else f"the weights of data.mix were {old} and are {new}"
    changed = [
        f"{getattr(now, key):,} {words} where there were {getattr(before, key):,}"
        for key, words in _COMPARED.items()
        if getattr(now, key) != getattr(before, key)
    ]
    if changed:
        return "it has " + ", ".join(changed)
    return "it is as long as it was, but its text or its split differs"


def plan_again(
    request: Request[TrainConfig],
    hardware: Hardware,
    task: Recipe,
    base: BaseShape | None,
    record: RunRecord,
    progress: dict[str, Any] | None,
) -> Plan:
    """The run's plan on today's device. `progress` is that of the checkpoint that it goes on from."""
    config = request.config
    same = config.gpu == parse(GpuConfig, record.requested.get("gpu", {})) and hardware.name == record.device
    made = plan(request, hardware, record.data, task, base, record.execution if same else None, record.layout)
    if hardware.name != record.device:
        log.info("The run was on %s and is now on %s, with the same batches.", record.device, hardware.name)

    resolved, decided = flatten(made.resolve(config)), {decision.key for decision in made.decisions}
    if made.layout != record.layout:
        decided |= {key for key in resolved if key.startswith("parallel.")}
    # Running out of memory overrules even a given micro-batch size, for as long as that execution is kept.
    keeps_execution, standing = made.execution is record.execution, []
    for decision in record.decisions:
        overrules = keeps_execution and decision.key.startswith("gpu.")
        if decision.key not in decided and (
            overrules or resolved.get(decision.key) in ("auto", decision.value)
        ):
            standing.append(decision)
    first = progress["sequences"] if progress else 0
    made = replace(made, decisions=(*standing, *made.decisions), first_sequence=first)
    if record.trial and config.train.max_steps == record.config.train.max_steps:
        made = replace(made, trial=True, monitoring=replace(made.monitoring, val_whole=False))
    if progress and is_extended(made, progress):
        check_room(made, progress)
    return made


def is_extended(made: Plan, progress: dict[str, Any]) -> bool:
    return progress["length"] != LENGTH.dump(made.length)


def check_room(made: Plan, progress: dict[str, Any]) -> None:
    length = made.length
    if length.max_steps and length.max_steps <= progress["step"]:
        raise UserError(
            f"The run has already taken {progress['step']:,} steps, and this length gives it "
            f"{length.max_steps:,}. The length counts from the run's start, so give a larger one."
        )
    if length.max_seconds and length.max_seconds <= progress["wall_seconds"]:
        raise UserError(
            f"The run has already taken {format_duration(progress['wall_seconds'])}. train.max_time counts "
            "from the run's start, so give a longer one."
        )


def is_complete(made: Plan, progress: dict[str, Any] | None) -> bool:
    return progress is not None and progress["finished"] and not is_extended(made, progress)


def rewind(run: RunFolder, made: Plan, entry: Entry | None, checkpoint: dict[str, Any]) -> None:
    """Put the run's files back as they stood at the checkpoint."""
    for folder in (run.path, run.checkpoints):
        for partial in folder.glob(".*.partial"):
            if _OUR_PARTIAL.fullmatch(partial.name):
                remove_path(partial)
    step = 0
    if entry:
        rewind_checkpoints(CheckpointIndex(run.checkpoints), entry, checkpoint)
        progress = checkpoint["gptlab"]["progress"]
        if is_complete(made, progress):
            return
        # If the last validation was cut short, its row is written again when that is done.
        step = entry.step - 1 if progress["last"] and not is_extended(made, progress) else entry.step
    run.summary.unlink(missing_ok=True)
    rewind_rows(run.metrics, step)
    rewind_rows(run.samples, step)
