"""From a file, a folder or a glob to a list of files, in an order that is the same on every machine."""

import glob
import os
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath

from gptlab.errors import UserError, did_you_mean
from gptlab.files import RUN_MARK, user_path
from gptlab.places import cache_root

_SYSTEM_NAMES = {"__macosx", "thumbs.db", "desktop.ini"}


class MissingData(UserError):
    """Nothing is at the path."""


@dataclass(frozen=True)
class Listing:
    files: tuple[Path, ...]
    hidden: tuple[Path, ...] = ()
    alone: bool = False  # one file was named, so it must be readable as text


def is_hidden(name: str) -> bool:
    return (name.startswith((".", "~$")) and name not in (".", "..")) or name.lower() in _SYSTEM_NAMES


def list_files(key: str, value: str) -> Listing:
    if not value:
        raise UserError(f"{key} is empty. Give a file, a folder or a glob.")
    path = user_path(value)
    try:
        # What exists is taken by its name, even if that has brackets or a star in it.
        if path.is_file():
            return Listing((path,), alone=True)
        if path.exists() and not path.is_dir():
            raise UserError(f"{key}={value} is a pipe or a device. Save the text to a file, and give that.")
        found = [path] if path.is_dir() else _matches(path)
        if not found and glob.has_magic(value):
            raise MissingData(
                f"{key}={value} matches no file. Check the pattern; ** reaches into subfolders."
            )
        if not found:
            hint = did_you_mean(path.name, (sibling.name for sibling in path.parent.glob("*")))
            raise MissingData(
                f"{key}={value} does not exist (looked for {path.absolute()}).{hint} Check the path."
            )
        hidden: list[Path] = []
        seen: set[Path] = set()
        files = {file for match in found for file in _walk(match, hidden, seen)}
    except OSError as error:
        where = error.filename or value
        raise UserError(f"Cannot read {where}: {error.strerror}. Check {key} and its rights.") from error
    if not files:
        raise UserError(
            f"{key}={value} holds no files{' but hidden ones' if hidden else ''}. Check the path."
        )
    return Listing(tuple(sorted(files, key=sort_key)), tuple(hidden))


def sort_key(path: PurePath) -> tuple[list[str], str]:
    return [unicodedata.normalize("NFC", part) for part in path.parts], str(path)


def _matches(pattern: Path) -> list[Path]:
    # The folders that exist are no part of the pattern: "Books [old]/*.txt" means that folder.
    root = next(folder for folder in pattern.parents if folder.is_dir())
    names = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    return sorted(root / name for name in names)


def _walk(path: Path, hidden: list[Path], seen: set[Path]) -> Iterator[Path]:
    if not path.is_dir():
        if path.is_file():
            yield path
        else:  # a pipe, or a link to nothing
            hidden.append(path)
        return
    if (real := path.resolve()) in seen:  # links can form a loop
        return
    seen.add(real)
    with os.scandir(path) as scan:
        children = sorted(Path(entry.path) for entry in scan)
    for child in children:
        if is_hidden(child.name) or (child.is_dir() and _is_ours(child)):
            hidden.append(child)
        else:
            yield from _walk(child, hidden, seen)


def _is_ours(folder: Path) -> bool:
    """Runs and the cache may lie among the texts, and must not become part of the next run's data."""
    return (folder / RUN_MARK).exists() or folder.resolve() == cache_root().resolve()
