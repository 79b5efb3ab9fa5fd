"""The default corpus: the running interpreter's library and docs."""

import hashlib
import os
import sysconfig
from pathlib import Path

from gptlab.data.cache import cache_error, cache_folder
from gptlab.errors import UserError
from gptlab.files import write_text

# Tests hold deliberately broken text, `encodings` is tables, and installed packages differ by user.
_SKIPPED_FOLDERS = {
    "site-packages",
    "dist-packages",
    "test",
    "tests",
    "idle_test",
    "encodings",
    "lib2to3",
    "pydoc_data",
}


def python_library() -> tuple[Path, ...]:
    root = Path(sysconfig.get_path("stdlib"))
    files: list[Path] = []
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = [name for name in subfolders if name not in _SKIPPED_FOLDERS]
        files += [Path(folder, n) for n in names if n.endswith(".py") and not n.startswith("_sysconfigdata")]
    files = [path for path in files if path.is_file() and path.stat().st_size]
    if not files:
        raise UserError(f"This Python has no library sources in {root} to train on. Give data.path.")
    # In a fixed shuffled order, so that the part within data.max_tokens is like the rest.
    files.sort(key=lambda path: hashlib.sha256(os.fsencode(path.relative_to(root))).digest())
    return (*_python_docs(), *files)


def _python_docs() -> list[Path]:
    """The pages of `help()` as prose. Their module holds them as quoted strings."""
    try:
        from pydoc_data.topics import topics
    except ImportError:  # some distributions package them apart
        return []
    text = "\n\n".join(topics.values())
    path = cache_folder("python") / f"{hashlib.sha256(text.encode()).hexdigest()[:24]}.txt"
    try:
        if not path.is_file():
            write_text(path, text)
    except OSError as error:
        raise cache_error(error) from error
    return [path]
