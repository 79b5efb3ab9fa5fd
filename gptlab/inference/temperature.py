"""`temperature=auto`: a model whose answers are right or wrong gives them as they were judged, greedily."""

import json
import logging
from contextlib import suppress

from gptlab.errors import UserError
from gptlab.files import user_path
from gptlab.hf.results import run_behind
from gptlab.judging.matching import has_exact_answers
from gptlab.runs.folder import RunFolder
from gptlab.runs.reading import Damage
from gptlab.runs.resume import Start
from gptlab.tasks import task_for

log = logging.getLogger(__name__)

USUAL_TEMPERATURE = 0.8


def run_temperature(run: RunFolder) -> float:
    record = run.record()
    if not record.data.examples:  # running text has no answers
        return USUAL_TEMPERATURE
    if task_for(record.config).answers_greedily or has_exact_answers(_kind(run)):
        return 0.0
    return USUAL_TEMPERATURE


def base_temperature(name: str) -> float:
    """The temperature for what `base=` names: a run, its result, an export or any other model."""
    if run := run_behind(name):
        return run_temperature(run)
    with suppress(OSError, ValueError, KeyError, TypeError):
        settings = json.loads((user_path(name) / "generation_config.json").read_bytes())
        if settings["do_sample"] is False:
            return 0.0
    return USUAL_TEMPERATURE


def _kind(run: RunFolder) -> str:
    """The kind of a run's answers. An unfinished run has no verdict to say so, and its examples are read."""
    verdict = Damage().summary(run).get("verdict", {})
    for judged in (verdict, verdict.get("trained", {})):
        if isinstance(kind := judged.get("kind"), str):
            return kind
    from gptlab.inference.verdict import kind_of_answers  # it brings transformers

    try:
        return kind_of_answers(task_for(run.record().config).data(Start.as_stored(run)))
    except UserError as error:
        log.warning(
            "The run has no verdict, and its examples cannot be read, so temperature=auto is %g. If its "
            "answers are labels or JSON, give temperature=0. %s",
            USUAL_TEMPERATURE,
            error,
        )
        return ""
