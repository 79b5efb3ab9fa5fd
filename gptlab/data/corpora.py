"""The corpora that need no file from the user: a download with a known hash, and Python's own library."""

import hashlib
import logging
import os
import sysconfig
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from gptlab.data.cache import cache_folder, cache_key, writing_to_cache
from gptlab.errors import UserError
from gptlab.files import atomic_write, file_sha256, write_text

log = logging.getLogger(__name__)

# Tests hold deliberately broken text, `encodings` is tables, and installed packages differ by user.
_SKIPPED_FOLDERS = {
    *("test", "tests", "idle_test", "lib2to3", "encodings", "pydoc_data", "site-packages", "dist-packages")
}


class DownloadError(UserError):
    def __init__(self, url: str, cause: object) -> None:
        super().__init__(
            f"Cannot download {url}: {cause}. Try again, or fetch it yourself and give data.path."
        )


def download(url: str, sha256: str) -> Path:
    """Fetch a named corpus once, and keep it only if its hash is right."""
    sha256 = sha256.lower()
    path = cache_folder("downloads") / f"{cache_key(sha256)}.txt"
    if path.is_file() and file_sha256(path) == sha256:
        return path
    log.info("Downloading %s", url)
    try:
        with urlopen(url, timeout=30) as response:
            content = response.read()
    except (OSError, HTTPException, ValueError) as error:
        raise DownloadError(url, getattr(error, "reason", error)) from error
    if (found := hashlib.sha256(content).hexdigest()) != sha256:
        raise DownloadError(url, f"its SHA-256 is {found}, not the expected {sha256}")
    with writing_to_cache(), atomic_write(path) as file:
        file.write(content)
    return path


def python_library() -> tuple[Path, ...]:
    """The default corpus: the running interpreter's library and docs."""
    root = Path(sysconfig.get_path("stdlib"))
    files: list[Path] = []
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = [name for name in subfolders if name not in _SKIPPED_FOLDERS]
        modules = (name for name in names if name.endswith(".py") and not name.startswith("_sysconfigdata"))
        files += (Path(folder, name) for name in modules)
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
    path = cache_folder("python") / f"{cache_key(text)}.txt"
    with writing_to_cache():
        if not path.is_file():
            write_text(path, text)
    return [path]
