"""List the files that a path, a folder or a glob stands for."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from gptlab.data.readers.file_names import (
    ROW_SUFFIXES,
    is_about_the_data,
    is_hidden,
    sort_key,
    splits_by_name,
    suffix_of,
)
from gptlab.data.seal import has_seal
from gptlab.errors import UserError, did_you_mean
from gptlab.files import RUN_MARK, user_path
from gptlab.places import cache_root


class MissingData(UserError):
    """Nothing is at the path."""


@dataclass(frozen=True)
class Listing:
    files: tuple[Path, ...]
    hidden: tuple[Path, ...] = ()  # hidden files, runs and dumps, which are not read
    alone: bool = False  # whether one file was named, which is part of the key in the cache
    about: tuple[Path, ...] = ()  # READMEs and licences, which are not read
    splits: dict[Path, str] = field(default_factory=dict)  # for the files whose names give them one


def list_files(key: str, value: str) -> Listing:
    """The files of a file, a folder or a glob, in an order that is the same on every machine."""
    if not value:
        raise UserError(f"{key} is empty. Give a file, a folder or a glob.")
    if len(places := several_places(value)) > 1:
        return _joined([list_files(key, place) for place in places])
    path = user_path(value)
    hidden: list[Path] = []
    try:
        if path.is_file():  # what exists is taken by its name, even if that has brackets or a star in it
            return Listing((path,), alone=True)
        seen: set[Path] = set()
        files = {file for root in _roots(key, value) for file in _walk(root, hidden, seen)}
    except OSError as error:
        where = error.filename or value
        raise UserError(f"Cannot read {where}: {error.strerror}. Check {key} and its rights.") from error
    if not files:
        others = " but hidden ones, runs and dumps" if hidden else ""
        raise UserError(f"{key}={value} holds no files{others}. Check the path.")
    ordered = sorted(files, key=sort_key)
    about = _about_files(path, ordered)
    kept = tuple(file for file in ordered if file not in about)
    return Listing(kept, tuple(hidden), about=about, splits=splits_by_name(kept))


def several_places(value: str) -> list[str]:
    """The places in `a.jsonl,b.jsonl`, if it is no name itself and the first of them exists."""
    places = [part.strip(" '\"") for part in re.split("[,;]", value.removeprefix("[").removesuffix("]"))]
    places = list(filter(None, places))
    if len(places) < 2 or os.path.lexists(user_path(value)):
        return [value]
    first = user_path(places[0])
    return places if os.path.lexists(first) or (glob.has_magic(places[0]) and _matches(first)) else [value]


def _joined(listings: Sequence[Listing]) -> Listing:
    files = tuple(dict.fromkeys(path for listing in listings for path in listing.files))
    hidden = tuple(dict.fromkeys(path for listing in listings for path in listing.hidden))
    about = tuple(dict.fromkeys(path for listing in listings for path in listing.about))
    splits = splits_by_name(files)
    for listing in listings:
        splits |= listing.splits
    return Listing(files, hidden, about=about, splits=splits)


def _roots(key: str, value: str) -> list[Path]:
    """The folder that the value names, or what its pattern matches."""
    path = user_path(value)
    if path.is_dir():
        return [path]
    if path.exists():
        raise UserError(f"{key}={value} is a pipe or a device. Save the text to a file, and give that.")
    if matches := _matches(path):
        return matches
    if glob.has_magic(value):
        raise MissingData(f"{key}={value} matches no file. Check the pattern; ** reaches into subfolders.")
    hint = did_you_mean(path.name, (sibling.name for sibling in path.parent.glob("*")))
    raise MissingData(f"{key}={value} does not exist (looked for {path.absolute()}).{hint} Check the path.")


def _about_files(path: Path, files: Sequence[Path]) -> tuple[Path, ...]:
    """The READMEs and licences at the top or beside tables. Deeper in a tree of code, they are texts."""
    top = path if path.is_dir() else min(files, key=lambda file: len(file.parts)).parent
    folders = {top, *(file.parent for file in files if suffix_of(file.name) in ROW_SUFFIXES)}
    about = tuple(file for file in files if is_about_the_data(file.name) and file.parent in folders)
    return about if len(about) < len(files) else ()  # if there is nothing else, they are the data


def _matches(pattern: Path) -> list[Path]:
    """What a glob matches, outside of runs and the cache."""
    # The folders that exist are no part of the pattern: "Books [old]/*.txt" means that folder.
    root = next(folder for folder in pattern.parents if folder.is_dir())
    names = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207

    @cache
    def is_in_a_run(path: Path) -> bool:
        return path != root and (_is_run_or_cache(path) or is_in_a_run(path.parent))

    return sorted(root / name for name in names if not is_in_a_run(root / name))


def _walk(path: Path, hidden: list[Path], seen: set[Path]) -> Iterator[Path]:
    """The files at or under `path`. What is passed over is added to `hidden`."""
    if path.is_file() and not has_seal(path):
        yield path
    elif not path.is_dir():  # a dump, a pipe, or a link to nothing
        hidden.append(path)
    elif (real := path.resolve()) not in seen:  # links can form a loop
        seen.add(real)
        for child in sorted(path.iterdir()):
            if is_hidden(child.name) or (child.is_dir() and _is_run_or_cache(child)):
                hidden.append(child)
            else:
                yield from _walk(child, hidden, seen)


def _is_run_or_cache(folder: Path) -> bool:
    """Runs and the cache may lie among the texts, and must not become part of the next run's data."""
    return (folder / RUN_MARK).exists() or folder.resolve() == cache_root().resolve()
