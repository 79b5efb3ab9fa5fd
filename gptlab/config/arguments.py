"""From the shell's words, and a job file among them, to what Hydra is given."""

import logging
import re
from collections.abc import Sequence
from dataclasses import Field, dataclass
from typing import Any, get_args

from hydra._internal.utils import get_args_parser

from gptlab.config.job_file import Job, is_job_file, read_job
from gptlab.config.options import keys, rule_of, unknown_keys
from gptlab.config.overrides import OUT_KEYS, hydra_key, key_name, quote
from gptlab.errors import UserError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Arguments:
    flags: tuple[str, ...]
    overrides: tuple[str, ...]  # the job file's, then the typed ones
    unchosen_keys: frozenset[str]  # those of a job file that spells out every key; see `Setting.chosen`
    multirun: bool
    runs: bool  # false when something is only printed, as for --cfg
    help: bool
    json: bool


def read_arguments(words: Sequence[str], schema: type, groups: Sequence[str]) -> Arguments:
    parsed = get_args_parser().parse_intermixed_args(words)
    typed: list[str] = parsed.overrides
    flags = tuple(word for word in words if word not in typed)
    job = Job()
    if files := [word for word in typed if is_job_file(word)]:
        if len(files) > 1:
            raise UserError(f"A command takes one job file. List {files[0]} under `defaults` in {files[1]}.")
        typed = [word for word in typed if word not in files]
        job, typed = _with_job_file(files[0], typed, schema, groups)

    from_file = [setting.override for setting in job.settings.values()]
    multirun = parsed.multirun or "hydra.mode=MULTIRUN" in typed or "hydra.mode='MULTIRUN'" in from_file
    if not parsed.shell_completion:
        targets = [word for word in (*from_file, *typed) if key_name(word) == "optim._target_"]
        is_stock = bool(targets) and targets[-1] != "optim._target_=null"
        typed = [
            _override(word, schema, groups, multirun=multirun, stock_optimizer=is_stock) for word in typed
        ]
    typed_keys = set(map(key_name, typed))
    overrides = (*(word for word in from_file if key_name(word) not in typed_keys), *typed)
    prints = parsed.help or parsed.hydra_help or parsed.cfg or parsed.info or parsed.shell_completion
    return Arguments(
        flags=flags,
        overrides=overrides,
        unchosen_keys=frozenset(key for key, setting in job.settings.items() if not setting.chosen)
        - typed_keys,
        multirun=multirun,
        runs=not prints,
        help=bool(parsed.help),
        json=any(word.lower() == "json=true" for word in overrides),
    )


def _with_job_file(name: str, typed: list[str], schema: type, groups: Sequence[str]) -> tuple[Job, list[str]]:
    """The file's job, and the typed words that are left for Hydra."""
    trusted = any(word.lower() == "trust=true" for word in typed)
    if "trust" not in dict(keys(schema)):  # such a verb takes the word for its job file alone
        typed = [word for word in typed if key_name(word) != "trust"]
    typed_keys = {"out" if key in OUT_KEYS else key for key in map(key_name, typed)}
    job = read_job(name, schema, groups, typed=typed_keys, trusted=trusted)
    for notice in job.notices:
        log.info("%s", notice)
    for warning in job.warnings:
        log.warning("%s", warning)
    return job, typed


def _override(
    word: str, schema: type, groups: Sequence[str], *, multirun: bool, stock_optimizer: bool
) -> str:
    if word.startswith("~"):  # Hydra's way to delete a key
        return word
    typed_key, equals, value = word.partition("=")
    if not equals:
        raise UserError(
            f"Cannot read `{word}`. Write key=value, in quotes if the value has spaces, or name a job file "
            "that ends in .yaml."
        )
    fields = dict(keys(schema))
    key = hydra_key(typed_key, fields, groups, stock_optimizer=stock_optimizer)
    if key is None:
        raise UserError(unknown_keys([key_name(word)], [*fields, *groups]))
    if key == "out":
        return "out=null" if value in ("", "null") else f"out={quote(value)}"
    field = fields.get(key_name(key))
    if field and rule_of(field).verbatim:
        is_one_list = rule_of(field).takes_several and re.fullmatch(r"\[[^]]*\]", value)
        choices = value.split(",") if multirun and rule_of(field).can_sweep and not is_one_list else [value]
        value = ",".join(_verbatim(choice, field) for choice in choices)
    return f"{key}={value}"


def _verbatim(text: str, field: Field[Any]) -> str:
    is_nullable = type(None) in get_args(field.type)
    return text if text == "null" and is_nullable else quote(text)
