"""One run of `train` or `finetune`: in this process, in one for each device, or as one of torchrun's."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from gptlab.config.compose import Request
from gptlab.config.schema import GpuConfig, TrainConfig
from gptlab.errors import UserError
from gptlab.hf.initial import with_import
from gptlab.parallel.membership import Member, as_launched, external_member, processes_to_start
from gptlab.parallel.supervisor import supervise
from gptlab.reporting.data import data_in_view
from gptlab.reporting.reports import try_report
from gptlab.runs.start import Start, find_start
from gptlab.startup import import_lightning

if TYPE_CHECKING:
    from gptlab.parallel.team import Team

Summary = dict[str, Any]


def run_job(request: Request[TrainConfig], started: float, *, tuning: bool) -> Summary:
    """The run's summary, which is empty on a rank other than 0."""

    def begin() -> AbstractContextManager[Start]:
        return find_start(with_import(request))

    if member := external_member(request.config.parallel):
        return _on_rank(member, begin, request.config, request.config.gpu, started, tuning=tuning)
    with begin() as start:
        _check_verb(start, tuning=tuning)
        if not (size := processes_to_start(start.request.config)):
            return _lead(start, started)
        # This process keeps the lock of a run that exists already.
        found: Any = partial(nullcontext, replace(start, locks=ExitStack()))
        job = partial(
            _on_rank,
            begin=found,
            typed=request.config,
            gpu=start.request.config.gpu,
            started=started,
            tuning=tuning,
        )
        return supervise(job, size, to_stderr=request.config.json)


def _check_verb(start: Start, *, tuning: bool) -> None:
    if tuning and not start.request.config.base:
        raise UserError(
            "finetune needs a model to start from. Give base=, as in base=HuggingFaceTB/SmolLM2-135M."
        )
    if start.request.config.base and not tuning:
        raise UserError("base is for fine-tuning. Use `finetune`, or init= to go on pretraining a run.")


def _import_lightning(config: TrainConfig) -> None:
    import_lightning(plugins=bool(config.callbacks or config.loggers))


def _lead(start: Start, started: float, team: "Team | None" = None) -> Summary:
    data = data_in_view(start)

    # These take seconds to import, which --help and a mistake in the command should not wait for.
    _import_lightning(start.request.config)
    from gptlab.reporting.checklist import print_checklist
    from gptlab.reporting.live import LiveProgress
    from gptlab.training.fit import fit
    from gptlab.training.launch import launch

    if team:  # the others now find the data in the cache, or prepare it once on their own machine
        team.leaders(replace(start, locks=ExitStack()))
    launched = launch(start, data, team)
    print_checklist(launched)
    try:
        summary = fit(launched, [LiveProgress], started)
    finally:  # the page of a run that failed is the one most wanted
        page = try_report(launched.run.path) if start.request.config.report else None
    return summary | {"report": page}


def _on_rank(
    member: Member,
    begin: Callable[[], AbstractContextManager[Start]],
    typed: TrainConfig,
    gpu: GpuConfig,
    started: float,
    *,
    tuning: bool,
) -> Summary:
    _import_lightning(typed)
    from gptlab.parallel.team import joined
    from gptlab.training.fit import assist
    from gptlab.training.launch import follow

    with joined(member, gpu) as team:
        if team.leads:
            with begin() as start, start.locks:
                _check_verb(start, tuning=tuning)
                return _lead(
                    replace(start, request=as_launched(start.request, member, typed.parallel)), started, team
                )
        found: Any = team.leaders(None)
        assist(follow(found, data_in_view(found), team))
        return {}
