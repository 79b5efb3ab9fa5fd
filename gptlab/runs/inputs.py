"""A run's folder must not change what the command's other paths and names mean."""

import glob
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

from gptlab.config.schema import TrainConfig
from gptlab.data.readers.listing import list_files, several_places
from gptlab.data.sources import parse_mix
from gptlab.data.text.tokenizer import BUILT_IN
from gptlab.errors import UserError
from gptlab.files import user_path
from gptlab.runs.folder import OUR_NAMES

INPUT_KEYS = (
    *("base", "init", "data.tokenizer", "data.hub", "finetune.teacher"),
    *("data.path", "data.val_path", "data.test_path", "data.mix"),
)
_REMEDY = "Give a new folder as out."


def check_inputs(config: TrainConfig, out: str | None) -> None:
    if not out:
        return
    folder, data = user_path(out).resolve(), config.data
    tokenizer = None if data.tokenizer in BUILT_IN else data.tokenizer
    names = {"base": config.base, "init": config.init, "data.tokenizer": tokenizer, "data.hub": data.hub}
    names["finetune.teacher"] = config.finetune.teacher
    for key, name in names.items():
        if name and _takes_the_name(folder, user_path(name)):
            raise UserError(f"With out={out}, {key}={name} would mean this run from then on. {_REMEDY}")
    for key, place in _data_places(config):
        if _takes_the_name(folder, user_path(place)) or _matches_a_runs_files(folder, user_path(place)):
            raise UserError(f"With out={out}, {key}={place} would take the run's files for data. {_REMEDY}")
        if hidden := _first_hidden_file(folder, key, place):
            raise UserError(
                f"With out={out}, {key}={place} would lose {hidden}, since a run's folder is never read as "
                f"data. {_REMEDY}"
            )


def _data_places(config: TrainConfig) -> Iterator[tuple[str, str]]:
    data = config.data
    paths = {"data.path": data.path, "data.val_path": data.val_path, "data.test_path": data.test_path}
    for key, value in paths.items():
        if value:
            yield from ((key, place) for place in several_places(value))
    if data.mix:
        yield from (("data.mix", name) for name, _ in parse_mix(data.mix))


def _takes_the_name(folder: Path, path: Path) -> bool:
    """A name on the Hub stops being one when a folder of that name appears."""
    return folder == path.resolve() or (not path.exists() and folder.is_relative_to(path.resolve()))


def _is_pattern(path: Path) -> bool:
    return glob.has_magic(str(path)) and not path.exists()


def _root(path: Path) -> Path:
    """The folder in which a pattern searches, or else the path itself."""
    if not _is_pattern(path):
        return path.resolve()
    return next(parent for parent in path.absolute().parents if parent.is_dir()).resolve()


def _matches_a_runs_files(folder: Path, path: Path) -> bool:
    return _is_pattern(path) and folder == _root(path) and any(fnmatch(name, path.name) for name in OUR_NAMES)


def _first_hidden_file(folder: Path, key: str, place: str) -> Path | None:
    if folder.is_dir() and _root(user_path(place)) in folder.parents:
        with suppress(UserError):  # reading the data will report that error
            files = list_files(key, place).files
            return next((file for file in files if file.parent.resolve().is_relative_to(folder)), None)
    return None
