"""A copy of a run in another place, reached through fsspec."""

import json
import logging
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from gptlab.errors import UserError, one_line
from gptlab.files import atomic_write, check_version, user_path, write_json
from gptlab.runs import folder, index
from gptlab.runs.folder import RunFolder
from gptlab.runs.index import INDEX_FILE, Entry
from gptlab.runs.manifest import MANIFEST, is_sharded, listed_files
from gptlab.urls import is_url, join_url, redact, scrub, split_url

log = logging.getLogger(__name__)

# With the checkpoints, all that resuming needs. TensorBoard's files are made again from the rows.
SMALL_FILES = (
    "vocabulary.json",
    "config.yaml",
    "plan.json",
    "metrics.jsonl",
    "samples.jsonl",
    "summary.json",
)
_BLOCK_BYTES = 2**24


class Remote:
    def __init__(self, url: str, key: str) -> None:
        """Checks what can be checked without the network."""
        import fsspec

        self.url, self._key = url, key
        self._address, self._options = _address_and_options(url)
        self._protocol = self._address.partition("://")[0]
        try:
            fsspec.get_filesystem_class(self._protocol)
        except ValueError as error:
            raise UserError(
                f"{key}={self} has an unknown protocol. Use s3://, gs://, sftp:// or a folder."
            ) from error
        except ImportError as error:
            remedy = (
                'In gptlab\'s folder, run: pip install ".[cloud]"' if self._protocol == "s3" else str(error)
            )
            raise UserError(f"{key}={self} needs a package that is not installed. {remedy}") from error

    def __str__(self) -> str:
        return redact(self.url)

    def below(self, name: str) -> "Remote":
        return Remote(join_url(self.url, name), self._key)

    def explain(self, error: Exception) -> str:
        return scrub(one_line(error), self.url)[:300]

    def _locate(self, name: str) -> tuple[Any, str]:
        import fsspec

        store, root = fsspec.url_to_fs(self._address, **self._options)
        store.invalidate_cache()
        return store, f"{root.rstrip('/')}/{name}"

    def read_json(self, name: str, newest_version: int) -> dict[str, Any] | None:
        store, path = self._locate(name)
        try:
            content = json.loads(store.cat_file(path))
        except FileNotFoundError:
            return None
        check_version(content, newest_version, Path(name))
        return content

    def record(self) -> dict[str, Any] | None:
        return self.read_json("run.json", folder.FORMAT_VERSION)

    def entries(self) -> list[Entry]:
        stored = self.read_json(f"checkpoints/{INDEX_FILE}", index.FORMAT_VERSION)
        return index.entries_in(stored) if stored else []

    def put(self, name: str, content: Path | bytes) -> None:
        store, path = self._locate(name)
        # An object store shows a file only once it is whole. Anywhere else that takes a rename.
        target = path if store.async_impl else f"{path}.partial"
        if target != path:
            store.makedirs(path.rpartition("/")[0], exist_ok=True)
        if isinstance(content, bytes):
            store.pipe_file(target, content)
        else:
            store.put_file(str(content), target)
        if target != path:
            store.mv(target, path)

    def remove(self, name: str) -> None:
        store, path = self._locate(name)
        if store.exists(path):
            store.rm(path, recursive=True) if is_sharded(name) else store.rm_file(path)

    def download(self, run: RunFolder, record: dict[str, Any], entries: list[Entry]) -> None:
        log.info("Downloading %s to %s", self, run.path)
        run.checkpoints.mkdir(exist_ok=True)
        for name in [*(name for entry in entries for name in self._files_of(entry)), *SMALL_FILES]:
            store, path = self._locate(name)
            if store.exists(path):
                (run.path / name).parent.mkdir(exist_ok=True)
                with store.open(path, "rb") as source, atomic_write(run.path / name) as target:
                    while block := source.read(_BLOCK_BYTES):
                        target.write(block)
        write_json(run.checkpoints / INDEX_FILE, index.describe(entries))
        write_json(run.path / "run.json", record)  # last, since it is what makes the folder a run

    def _files_of(self, entry: Entry) -> list[str]:
        name = f"checkpoints/{entry.file}"
        store, manifest = self._locate(f"{name}/{MANIFEST}")
        if not (is_sharded(name) and store.exists(manifest)):
            return [name] * (not is_sharded(name))
        return [f"{name}/{file}" for file in (*listed_files(store.cat_file(manifest)), MANIFEST)]


def _address_and_options(url: str) -> tuple[str, dict[str, Any]]:
    if not is_url(url):
        return f"file://{user_path(url).absolute().as_posix()}", {}
    bare, login, query = split_url(url)
    options: dict[str, Any] = {
        key: {"true": True, "false": False}.get(v.lower(), v) for key, v in query.items()
    }
    if not bare.startswith(("s3://", "s3a://")):
        return url.partition("?")[0], options  # fsspec reads the login itself where a protocol has one
    if login:
        options["key"], _, options["secret"] = (unquote(part) for part in login.partition(":"))
    if "region_name" in options:
        options["client_kwargs"] = {"region_name": options.pop("region_name")}
    return bare, options
