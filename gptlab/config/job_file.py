"""A job file is a command's keys in YAML. It becomes overrides, which Hydra composes ahead of the typed ones.

A run's `config.yaml` is such a file. Since a run may come from anyone, a file that lies in a run's folder, or
is a copy of a run's config, runs no code that came with it and uploads nowhere without `trust=true`.
"""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import Field, dataclass, field, replace
from pathlib import Path
from typing import Any, get_args

from gptlab.config.imports import code_inside
from gptlab.config.job_yaml import NUMBER, Scalar, as_written, hydra_literal, load_yaml, plain
from gptlab.config.options import keys, rule_of, unknown_keys
from gptlab.config.overrides import hydra_key, key_name, quote
from gptlab.config.released import as_released
from gptlab.config.rewards import code_rewards
from gptlab.config.schema import COMMAND_KEYS, LENGTH_KEYS
from gptlab.config.teachers import KEY_VARIABLE, is_on_this_machine
from gptlab.errors import UserError
from gptlab.files import RUN_MARK, user_path
from gptlab.urls import redact

SUFFIXES = (".yaml", ".yml")
_KEY = re.compile(r"[\w-]+([./][\w-]+)*")
_CHOICE = re.compile(r"[\w-][\w.-]*")
_PLACE_KEYS = re.compile(r"base|init|run|prompts|finetune\.(template|teacher)|data\.(\w*path|tokenizer)")
_SWEPT = "hydra.sweeper.params."


@dataclass(frozen=True)
class Setting:
    override: str
    # False in a whole config, which spells out every key whether or not anyone chose it. Its values count
    # as those of an `experiment` file do: the plan may lower its `gpu.batch_size`, for one.
    chosen: bool = True


@dataclass
class Job:
    settings: dict[str, Setting] = field(default_factory=dict)  # by the key's name
    notices: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def give_way(self, names: Collection[str], groups: Collection[str]) -> None:
        """Drop the settings that later ones replace. A group's choice replaces its whole section."""
        replaced = [name for name in self.settings if name in names]
        for group in (name for name in names if name in groups):
            section = [name for name in self.settings if name.startswith(f"{group}.")]
            if chosen := [name for name in section if self.settings[name].chosen and name not in names]:
                self.warnings.append(f"The choice of {group} replaces the job file's {', '.join(chosen)}.")
            replaced += section
        if any(name in LENGTH_KEYS for name in names):  # or the earlier length could still end the run first
            replaced += [
                name for name in LENGTH_KEYS if name in self.settings and not self.settings[name].chosen
            ]
        for name in replaced:
            self.settings.pop(name, None)


def is_job_file(word: str) -> bool:
    is_path = "=" not in word or word.startswith((".", "/"))
    return is_path and word.lower().endswith(SUFFIXES)


def read_job(
    name: str, schema: type, groups: Collection[str], *, typed: Collection[str] = (), trusted: bool = False
) -> Job:
    """The file's settings, less those that the `typed` keys of the command line replace."""
    reader = _Reader(dict(keys(schema)), groups, typed, trusted)
    try:
        reader.read(user_path(name), ())
    except RecursionError:
        raise UserError(f"{name} is nested without end. Remove the alias that refers to itself.") from None
    job = reader.job
    if "experiment" in typed and not all(setting.chosen for setting in job.settings.values()):
        raise UserError(f"{name} sets every key, so experiment would change nothing. Drop one of them.")
    job.give_way(typed, groups)
    return job


@dataclass
class _Reader:
    fields: Mapping[str, Field[Any]]
    groups: Collection[str]
    typed: Collection[str]
    trusted: bool
    job: Job = field(default_factory=Job)

    def read(self, path: Path, including: tuple[Path, ...]) -> None:
        """Follow the file's `defaults` list, as Hydra does. The file's own keys are last, unless listed."""
        if path.resolve() in including:
            raise UserError(f"{path} includes itself through `defaults`. Remove that entry.")
        values = load_yaml(path)
        defaults = values.pop("defaults", None) or []
        if not isinstance(defaults, list) or not all(isinstance(entry, str | dict) for entry in defaults):
            raise UserError(
                f"{path}: defaults is a list of other job files and of choices such as `gpu: t4`."
            )
        for entry in defaults if "_self_" in defaults else [*defaults, "_self_"]:
            if entry == "_self_":
                self._add(path, values)
            elif isinstance(entry, dict):
                choices = {re.sub(r"^(override +)?/?", "", group): choice for group, choice in entry.items()}
                self._add(path, choices)
            else:
                other = path.parent / (entry if entry.endswith(SUFFIXES) else f"{entry}.yaml")
                if not self.trusted and _run_around(path) and not _run_around(other):
                    raise _needs_trust(path, f"includes {other}")
                self.read(other, (*including, path.resolve()))

    def _add(self, path: Path, values: dict[str, Any]) -> None:
        flat = self._flatten(path, values)
        is_whole = flat.keys() >= {"resume", "checkpoint.keep", "gpu.card.match"}
        is_settled = is_whole and "auto" not in (flat.get("train.log_every"), flat.get("data.workers"))
        run = _run_around(path)
        if is_whole and "resume" not in self.fields:
            raise UserError(f"{path} is a config for training. To use a run, give run=FOLDER in its place.")
        if is_settled:
            flat = self._for_a_new_run(path, flat, in_its_run=bool(run))
        trust = flat.pop("trust", None)
        if isinstance(trust, Scalar) and trust.value is True and not is_settled:
            raise UserError(
                f"{path} sets trust, which a file cannot give itself. Move it to the command line."
            )
        flat = {name: value for name, value in flat.items() if name in self.groups or name not in self.typed}
        if (run or is_settled) and not self.trusted:
            self._check_trust(path, flat, run or path.parent, interpolated=not is_settled)
        if not self.trusted:
            _check_teacher(path, flat, came_with_a_run=bool(run or is_settled))
        settings = self._settings(path, flat, interpolated=not is_settled)
        self._warn_of_places(path, flat)
        self.job.give_way(settings, self.groups)
        self.job.settings |= {
            name: replace(setting, chosen=not is_whole) for name, setting in settings.items()
        }

    def _flatten(self, path: Path, values: dict[str, Any]) -> dict[str, Any]:
        flat = {}
        for name, value in self._leaves(values, ""):
            if not _KEY.fullmatch(name):
                raise UserError(f"{path}: `{name}` is not a key. Write each as in `lora.rank: 8`.")
            if name in flat:
                raise UserError(f"{path} sets {name} twice. Remove one.")
            flat[name] = value
        return flat

    def _leaves(self, values: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for key, value in values.items():
            name = f"{prefix}{key}"
            is_section = any(known.startswith(f"{name}.") for known in self.fields)
            # A class's argument stays whole, since a mapping's keys may hold any character.
            is_argument = name.count(".") >= 2 and name.startswith(("callbacks.", "loggers.", "optim."))
            if isinstance(value, dict) and not is_argument:
                yield from self._leaves(value, f"{name}.")
            elif value is not None or not (is_section or name in self.groups):
                yield name, value

    def _for_a_new_run(self, path: Path, flat: dict[str, Any], *, in_its_run: bool) -> dict[str, Any]:
        """A run's settled config starts another run, and never goes on with that one."""
        released = {
            f"{section}.{key}": Scalar(str(value), value)
            for section, values in as_released({}).items()
            for key, value in values.items()
        }
        dropped = {"resume", *COMMAND_KEYS} if in_its_run else {"resume"}
        if flat["resume"] and not in_its_run and "resume" not in self.typed:
            self.job.warnings.append(
                f"The resume in {path} is ignored. To resume, give it on the command line."
            )
        if isinstance(flat.get("train.batch_size"), Scalar):  # so that a step can be split anew to fit
            dropped.add("gpu.accumulation")
        return {name: value for name, value in (released | flat).items() if name not in dropped}

    def _check_trust(self, path: Path, flat: dict[str, Any], folder: Path, *, interpolated: bool) -> None:
        if target := flat.pop("checkpoint.upload", None):
            self.job.warnings.append(
                f"{path} came with a run and names {plain(target)} to upload to, so this run goes on "
                "WITHOUT uploading. To upload there, add trust=true, or give checkpoint.upload yourself."
            )
        for name, value in flat.items():
            is_guarded = name in self.fields and rule_of(self.fields[name]).needs_trust
            if name.endswith("finetune.reward") and value is not None:
                names = plain(value) if isinstance(value, list) else [plain(value)]
                if checkers := code_rewards(",".join(map(str, names))):
                    raise _needs_trust(path, f"asks to run the checker {checkers[0]}")
            if name.startswith("hydra") or (is_guarded and value is not None):
                raise _needs_trust(path, f"sets {name}")
            if interpolated and "${" in json.dumps(plain(value)):
                raise _needs_trust(path, f"has ${{…}} in {name}, which can read your environment")
        class_names = list(dict.fromkeys(_class_names(flat)))
        for class_name in class_names:
            if file := code_inside(folder, class_name):
                raise _needs_trust(path, f"asks to import {class_name}, whose code came with it, at {file}")
        if class_names:
            self.job.notices.append(f"{path} imports {', '.join(class_names)}.")

    def _settings(self, path: Path, flat: dict[str, Any], *, interpolated: bool) -> dict[str, Setting]:
        is_stock = bool(flat.get("optim._target_")) or "optim._target_" in (*self.typed, *self.job.settings)
        settings, unknown = {}, []
        for name, value in flat.items():
            if name.startswith(_SWEPT):  # Hydra's own way to write a sweep in a file
                name = name.removeprefix(_SWEPT)
                text = self._swept_text(name, value)
            else:
                text = self._text(path, name, value, interpolated)
            key = hydra_key(name, self.fields, self.groups, stock_optimizer=is_stock)
            if key is None:
                unknown.append(name)
            else:
                settings[key_name(key)] = Setting(f"{key}={text}")
        if unknown:
            raise UserError(f"{path}: {unknown_keys(unknown, [*self.fields, *self.groups])}")
        return settings

    def _swept_text(self, name: str, values: Any) -> str:
        if not isinstance(values, list):
            values = str(plain(values))
            if not (name in self.fields and rule_of(self.fields[name]).verbatim):
                return values  # in Hydra's grammar, as in `8,16` or `range(1,4)`
            values = values.split(",")
        return ",".join(self._single_text(name, value, interpolated=True) for value in values)

    def _text(self, path: Path, name: str, value: Any, interpolated: bool) -> str:
        """In Hydra's grammar. A list is a sweep, except for a key that takes several values."""
        values = value if isinstance(value, list) else [value]
        if name in self.groups:
            choices = list(map(as_written, values))
            if not (choices and all(map(_CHOICE.fullmatch, choices))):
                hint = " For a file or a folder, give data.path." if name == "data" else ""
                raise UserError(
                    f"{path}: there is no {name}={','.join(choices)}. `--help` has the choices.{hint}"
                )
            return ",".join(choices)
        if name not in self.fields:
            return hydra_literal(value, interpolated)
        if not values or any(isinstance(item, list | dict) for item in values):
            raise UserError(f"{path}: {name} takes a value, or a list of values. Correct it.")
        if isinstance(value, list) and name == "stop":
            values = [json.dumps(list(map(as_written, values)))]
        elif isinstance(value, list) and rule_of(self.fields[name]).takes_several:
            values = [",".join(map(as_written, values))]
        return ",".join(self._single_text(name, item, interpolated) for item in values)

    def _single_text(self, name: str, value: Any, interpolated: bool) -> str:
        if value is None or name not in self.fields:
            return hydra_literal(value, interpolated)
        kind = self.fields[name].type
        if str in (kind, *get_args(kind)):
            return quote(as_written(value), interpolated=interpolated)
        if isinstance(value, str) and NUMBER.fullmatch(value):
            return value
        return hydra_literal(value, interpolated)

    def _warn_of_places(self, path: Path, flat: dict[str, Any]) -> None:
        for name, value in flat.items():
            if _PLACE_KEYS.fullmatch(name) and isinstance(value, str):
                try:
                    is_misplaced = not user_path(value).exists() and (path.parent / value).exists()
                except (OSError, ValueError):  # it is no file's name
                    continue
                if is_misplaced:
                    self.job.warnings.append(
                        f"Paths in a job file are relative to the working folder, where {value} is not. For "
                        f"the one beside {path.name}, give {name}={path.parent / value}."
                    )


def _run_around(path: Path) -> Path | None:
    """The outermost folder of a run or a sweep that the file lies in, by its name or through a link."""
    for folder in (*reversed(path.resolve().parents), *reversed(path.absolute().parents)):
        if ".." in path.absolute().parts[len(folder.parts) :]:  # the path leaves that folder again
            continue
        if (folder / RUN_MARK).is_file() or (
            (folder / "run.json").is_file() and (folder / "config.yaml").is_file()
        ):
            return folder
    return None


def _needs_trust(path: Path, deed: str) -> UserError:
    return UserError(f"{path} came with a run, and {deed}. Read it, and add trust=true if you trust it.")


def _check_teacher(path: Path, flat: Mapping[str, Any], *, came_with_a_run: bool) -> None:
    """Any file may be someone else's, so none sends the data and the key off this machine unasked."""
    for name, value in flat.items():
        teachers = plain(value) if isinstance(value, list) else [plain(value)]
        for teacher in map(str, teachers if name.endswith("finetune.teacher") else ()):
            may_be_a_url = "://" in teacher or "${" in teacher
            if may_be_a_url and (came_with_a_run or not is_on_this_machine(teacher)):
                raise UserError(
                    f"{path} would send your data and any {KEY_VARIABLE} to {redact(teacher)}. If you trust "
                    "that address, add trust=true, or give finetune.teacher yourself."
                )


def _class_names(flat: Mapping[str, Any]) -> Iterable[str]:
    for name, value in flat.items():
        if name == "optim._target_" or re.fullmatch(r"(callbacks|loggers)\.[^.]+(\._target_)?", name):
            values = value if isinstance(value, list) else [value]
            yield from (as_written(item) for item in values if item is not None)
