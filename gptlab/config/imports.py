"""Find the code that importing a class would run, without running any of it."""

import sys
import sysconfig
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path


def code_inside(folder: Path, class_name: str) -> Path | None:
    """The first module in that folder which importing `a.b.C` would run, if there is one."""
    return next((file for file in _modules_behind(class_name) if lies_in(folder, file)), None)


def _modules_behind(class_name: str) -> Iterator[Path]:
    search_path = [*sys.path, str(Path.cwd())]
    for part in class_name.split("."):
        if not part or (spec := PathFinder.find_spec(part, search_path)) is None:
            return
        if spec.origin:
            yield Path(spec.origin)
        search_path = list(spec.submodule_search_locations or ())


def lies_in(folder: Path, file: Path) -> bool:
    """By its name or through a link. This Python's installed packages do not count, wherever they lie."""
    file, folder = file.absolute(), folder.resolve()
    if file.resolve().is_relative_to(Path(sysconfig.get_path("purelib")).resolve()):
        return False
    return file.resolve().is_relative_to(folder) or any(parent.resolve() == folder for parent in file.parents)
