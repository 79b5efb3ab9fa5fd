"""Compose `conf/` and overrides with Hydra, and check the result against a schema."""

import dataclasses
import functools
import logging
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from gptlab.config import schema
from gptlab.config.arguments import read_arguments
from gptlab.config.options import parse
from gptlab.config.overrides import key_name, quote
from gptlab.errors import UserError, did_you_mean
from gptlab.places import user_conf_dir

C = TypeVar("C")

_warn_once = functools.cache(logging.getLogger(__name__).warning)  # a command may compose several times

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds `conf/` inside the package; a checkout has it at the top level.
CONF_DIR = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


@dataclass(frozen=True)
class Verb(Generic[C]):
    name: str
    schema: type[C]
    groups: tuple[str, ...] = ()

    def register(self) -> None:
        """Hand Hydra the schema's defaults, which the verb's file in `conf/` lists first."""
        defaults = dataclasses.asdict(self.schema())  # type: ignore[call-overload]
        ConfigStore.instance().store(name=f"{self.name}_defaults", node=defaults)


TRAIN = Verb("train", schema.TrainConfig, ("gpu", "model", "data", "optim", "parallel", "experiment"))
PREPARE = Verb("prepare", schema.PrepareConfig, TRAIN.groups)  # with train's keys, so one line serves both
FINETUNE = Verb("finetune", schema.TrainConfig, ("gpu", "optim", "parallel", "experiment"))
EXPORT = Verb("export", schema.ExportConfig)
EVALUATE = Verb("evaluate", schema.EvaluateConfig, ("gpu",))
DIAGNOSE = Verb("diagnose", schema.DiagnoseConfig, TRAIN.groups)
GENERATE = Verb("generate", schema.GenerateConfig, ("gpu",))
REPORT = Verb("report", schema.ReportConfig)
RUNS = Verb("runs", schema.RunsConfig)
BENCH = Verb("bench", schema.BenchConfig)
VERBS: tuple[Verb, ...] = (
    TRAIN,
    FINETUNE,
    PREPARE,
    DIAGNOSE,
    GENERATE,
    EVALUATE,
    EXPORT,
    REPORT,
    RUNS,
    BENCH,
)


@dataclass(frozen=True)
class Request(Generic[C]):
    """A checked config, and the overrides that led to it."""

    config: C
    overrides: tuple[str, ...] = ()
    unchosen_keys: Collection[str] = ()  # set by a job file that spells out every key, and so not `given`

    def given(self, key: str) -> bool:
        """Whether the key was set on the command line or in a job file, and not by a group's file."""
        return any(key_name(override) == key for override in self.overrides)


def compose(verb: Verb[C], words: Sequence[str] = ()) -> Request[C]:
    """The request that the verb's command would make of these words."""
    arguments = read_arguments(words, verb.schema, verb.groups)
    overrides = arguments.overrides
    verb.register()
    running, GlobalHydra.instance().hydra = GlobalHydra.instance().hydra, None  # a command may be calling
    try:
        with config_errors(), hydra.initialize_config_dir(str(CONF_DIR), version_base="1.3"):
            composed = hydra.compose(verb.name, [*user_search_path(overrides), *overrides])
    finally:
        GlobalHydra.instance().hydra = running
    return to_request(verb, composed, overrides, arguments.unchosen_keys)


def user_search_path(overrides: Sequence[str]) -> list[str]:
    """The override that lets Hydra find the user's own files, such as tuned ones."""
    folder = user_conf_dir().absolute()
    if "hydra.searchpath" in map(key_name, overrides):
        return []
    try:
        os.scandir(folder).close()
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        _warn_once(f"Your config files in {folder} are not used: {error.strerror}. Correct its rights.")
        return []
    return [f"hydra.searchpath=[{quote(f'file://{folder}')}]"]


def to_request(
    verb: Verb[C], composed: DictConfig, overrides: Sequence[str], unchosen_keys: Collection[str]
) -> Request[C]:
    with config_errors():
        values = OmegaConf.to_container(composed, resolve=True)
    given = tuple(override for override in overrides if key_name(override) not in unchosen_keys)
    return Request(parse(verb.schema, values), given, unchosen_keys)


@contextmanager
def config_errors() -> Iterator[None]:
    """Turn the complaints of Hydra, OmegaConf and YAML into one message each."""
    try:
        yield
    except MissingConfigException as error:
        group, _, choice = (error.missing_cfg_file or "").rpartition("/")
        if not error.options:
            raise UserError(f"{str(error).splitlines()[0]}. Check the name and --config-dir.") from error
        hint, choices = did_you_mean(choice, error.options), ", ".join(error.options)
        raise UserError(f"There is no {group}={choice}.{hint} Choices: {choices}.") from error
    except OverrideParseException as error:
        raise UserError(f"Cannot read `{error.override}`. Give a number, a word, true or false.") from error
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        if "Ambiguous value" in str(error):
            raise UserError(f"{str(error).splitlines()[0]}. Give one value, or add -m to sweep.") from error
        cause = " ".join(str(error).split()).rstrip(".")
        raise UserError(f"The config cannot be put together: {cause}. Correct that key or file.") from error
