"""The commands as Python functions, with the same keys. Each returns what `json=true` would print.

Keys are given as `"key=value"` words, in a job file, as dictionaries or as keywords, which may be mixed:

    api.train("model=gpt_nano", {"data.path": "books/"}, train={"max_time": "5m"}, out="outputs/a")

A mistake raises `gptlab.errors.UserError`, with the message that the command would print.
"""

import logging
import os
import sys
import types
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from gptlab import load
from gptlab.config import compose as verbs
from gptlab.config.arguments import read_arguments
from gptlab.config.command import Result
from gptlab.config.job_file import is_job_file, read_job
from gptlab.config.options import flatten, show
from gptlab.config.output import forgiving_output, show_messages
from gptlab.diagnose import diagnose as _diagnose
from gptlab.errors import UserError
from gptlab.evaluate import evaluate as _evaluate
from gptlab.export import export as _export
from gptlab.generate import generate as _generate
from gptlab.list_runs import list_runs as _list_runs
from gptlab.model_sources import verb_for, with_import
from gptlab.prepare import prepare as _prepare
from gptlab.report import report as _report
from gptlab.runs.folder import RunFolder
from gptlab.runs.journal import read_rows
from gptlab.train import sweep as _sweep
from gptlab.train import train as _train

if TYPE_CHECKING:
    from gptlab.training.datamodule import LanguageDataModule
    from gptlab.training.module import LanguageModule

__all__ = ["build", "load", "metrics", "sweep"]
__all__ += ["diagnose", "evaluate", "export", "finetune", "generate", "prepare", "report", "runs", "train"]

Keys = str | os.PathLike[str] | Mapping[str, Any]


@forgiving_output(to_stderr=False)
def train(*keys: Keys, **named: Any) -> Result:
    """Pretrain a GPT, and return its summary. The run's folder is under `"run"`."""
    return _train(_request(verbs.TRAIN, keys, named))


@forgiving_output(to_stderr=False)
def finetune(*keys: Keys, **named: Any) -> Result:
    return _train(_request(verbs.FINETUNE, keys, named), tuning=True)


@forgiving_output(to_stderr=False)
def build(*keys: Keys, **named: Any) -> tuple["LanguageModule", "LanguageDataModule"]:
    """A LightningModule and a LightningDataModule for a Trainer of your own. Nothing is written.

    module, data = gptlab.build("model=gpt_nano", "data.path=book.txt", "train.max_steps=30")
    Trainer(max_steps=30).fit(module, datamodule=data)
    """
    from gptlab.parallel.launcher import processes_to_start
    from gptlab.reporting.data import data_in_view
    from gptlab.runs.resume import new_start
    from gptlab.training import run

    request = _request(_verb_of(_words(keys, named)), keys, named)
    for key in ("out", "resume", "callbacks", "loggers"):
        if getattr(request.config, key):
            raise UserError(
                f"build makes no run, so it takes no {key}. Give that to your Trainer, or use api.train."
            )
    if request.config.train.average not in ("auto", 0):
        raise UserError("build averages no weights. Drop train.average, or use api.train.")
    if processes_to_start(request.config):
        raise UserError("build is for one device. Drop the parallel keys, or use api.train.")
    start = new_start(with_import(request))
    module, data = run.build(start, data_in_view(start))
    for warning in module.plan.warnings:
        logging.getLogger(__name__).warning(warning)
    return module, data


@forgiving_output(to_stderr=False)
def prepare(*keys: Keys, **named: Any) -> Result:
    return _prepare(_request(verbs.PREPARE, keys, named))


@forgiving_output(to_stderr=False)
def diagnose(*keys: Keys, **named: Any) -> Result:
    return _diagnose(_request(verbs.DIAGNOSE, keys, named))


@forgiving_output(to_stderr=False)
def generate(*keys: Keys, **named: Any) -> Result:
    """Write text, or with `data.path` and `to` fill a table. For many calls, `load` keeps the model."""
    return _generate(_request(verbs.GENERATE, keys, named))


@forgiving_output(to_stderr=False)
def evaluate(*keys: Keys, **named: Any) -> Result:
    return _evaluate(_request(verbs.EVALUATE, keys, named))


@forgiving_output(to_stderr=False)
def export(*keys: Keys, **named: Any) -> Result:
    return _export(_request(verbs.EXPORT, keys, named))


@forgiving_output(to_stderr=False)
def report(*keys: Keys, **named: Any) -> Result:
    return _report(_request(verbs.REPORT, keys, named))


@forgiving_output(to_stderr=False)
def runs(*keys: Keys, **named: Any) -> Result:
    """List the runs under `folder`. They are under `"runs"`."""
    return _list_runs(_request(verbs.RUNS, keys, named))


@forgiving_output(to_stderr=False)
def sweep(*keys: Keys, **named: Any) -> Result:
    """Train, or with `base` fine-tune, for each combination of the lists. The rows are under `"jobs"`."""
    words = _words(keys, named)
    verb = _verb_of(words)
    show_messages()
    # A job's process would import the caller's script again, and so start the sweep again.
    main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    try:
        return _sweep(read_arguments(["-m", *words], verb.schema, verb.groups), verb)
    finally:
        sys.modules["__main__"] = main


def metrics(run: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """The rows that a run has logged so far."""
    return read_rows(RunFolder.open(os.fspath(run)).metrics)


def _verb_of(words: list[str]) -> verbs.Verb[Any]:
    for file in filter(is_job_file, words):
        job = read_job(file, verbs.TRAIN.schema, verbs.TRAIN.groups, trusted=True)  # only `base` is looked at
        words = [*(setting.override for setting in job.settings.values()), *words]
    bases = [word for word in words if word.startswith("base=")]
    return verb_for(bases and bases[-1] != "base=null")


def _request(verb: verbs.Verb[Any], keys: tuple[Keys, ...], named: Mapping[str, Any]) -> verbs.Request[Any]:
    show_messages()
    return verbs.compose(verb, _words(keys, named))


def _words(keys: tuple[Keys, ...], named: Mapping[str, Any]) -> list[str]:
    words: list[str] = []
    for given in (*keys, named):
        if isinstance(given, Mapping):
            words += [f"{key}={_text(value)}" for key, value in flatten(given).items()]
        else:
            words.append(os.fspath(given))
    return words


def _text(value: object) -> str:
    if isinstance(value, list | tuple | range):
        return ",".join(map(_text, value))
    return str(value) if isinstance(value, float) else show(value)
