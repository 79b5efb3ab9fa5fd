"""One run of `train` or `finetune`: in this process, in one for each device, or as one of torchrun's."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from gptlab.config.compose import Request, Verb
from gptlab.config.schema import GpuConfig, TrainConfig
from gptlab.model_sources import check_verb, confirm_base, source_for, with_import
from gptlab.parallel.launcher import Member, as_launched, external_member, processes_to_start, run_ranks
from gptlab.processes import call_scheduler_handlers
from gptlab.reporting.advice import small_text_advice
from gptlab.reporting.data import data_in_view
from gptlab.reporting.reports import try_report
from gptlab.runs.resume import Start, find_start
from gptlab.runs.sweep_table import update_sweep
from gptlab.startup import import_lightning
from gptlab.tasks import task_for

if TYPE_CHECKING:
    from gptlab.parallel.group import ProcessGroup

Summary = dict[str, Any]


def run_job(request: Request[TrainConfig], verb: Verb[TrainConfig], started: float) -> Summary:
    """The run's summary, which is empty on a rank other than 0."""
    typed = request.config
    if member := external_member(typed.parallel):
        return _on_rank(member, partial(begin, request, verb), typed, typed.gpu, started)
    with begin(request, verb) as start:
        if not (size := processes_to_start(start.request.config)):
            return _lead(start, started)
        # This process keeps the lock of a run that exists already.
        found: Any = partial(nullcontext, replace(start, locks=ExitStack()))
        job = partial(_on_rank, begin=found, typed=typed, gpu=start.request.config.gpu, started=started)
        return run_ranks(job, size, to_stderr=typed.json)


@contextmanager
def begin(request: Request[TrainConfig], verb: Verb[TrainConfig]) -> Iterator[Start]:
    task_for(request.config)  # a task that does not exist is refused before anything is read
    with find_start(with_import(request), source_for(request.config).written_names()) as start:
        check_verb(start.request.config, verb)
        if start.run and start.record and request.config.base != start.request.config.base:
            confirm_base(start.run, request.config.base)
        yield start


def _lead(start: Start, started: float, group: "ProcessGroup | None" = None) -> Summary:
    data = data_in_view(start)

    # These take seconds to import, which a mistake in the command or the data should not wait for.
    import_lightning()
    from gptlab.parallel.group import ALONE
    from gptlab.reporting.live import LiveProgress, print_checklist
    from gptlab.training.run import fit, launch

    if group:  # the others now find the data in the cache, or prepare it once on their own machine
        group.broadcast(replace(start, locks=ExitStack()))
    run = launch(start, data, started, group or ALONE)
    print_checklist(run)
    try:
        summary = fit(run, [LiveProgress])
    finally:  # the page of a run that failed is the one most wanted
        page = try_report(run.folder.path) if start.request.config.report else None
        if start.record and (sweep := update_sweep(run.folder)) and start.request.config.report:
            try_report(sweep)
    call_scheduler_handlers(list(run.signals))
    return summary | {"report": page, "suggestion": small_text_advice(start.request.config, data.facts)}


def _on_rank(
    member: Member,
    begin: Callable[[], AbstractContextManager[Start]],
    typed: TrainConfig,
    gpu: GpuConfig,
    started: float,
) -> Summary:
    import_lightning()
    from gptlab.parallel.group import joined
    from gptlab.training.run import fit, follow

    with joined(member, gpu) as group:
        if group.is_rank_zero:
            with begin() as start, start.locks:
                request = as_launched(start.request, member, typed.parallel)
                return _lead(replace(start, request=request), started, group)
        found: Any = group.broadcast(None)
        run = follow(found, data_in_view(found), group)
        summary = fit(run)
    call_scheduler_handlers(list(run.signals))
    return summary
