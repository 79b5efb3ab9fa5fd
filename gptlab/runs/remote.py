"""A copy of a run in a bucket or another folder, reached through fsspec, and the thread that updates it.

The copy has the run's own layout. Whatever names a file is written after that file: first a fine-tune's
`base/`, `tokenizer/` and `teacher/`, then a checkpoint, then `run.json` and the index.
"""

import json
import logging
import re
import shutil
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from gptlab.errors import UserError, one_line
from gptlab.files import (
    RUN_MARK,
    atomic_write,
    check_version,
    file_sha256,
    remove_folder,
    to_json,
    user_path,
    write_json,
)
from gptlab.runs import index
from gptlab.runs.folder import RunFolder
from gptlab.runs.index import INDEX_FILE, MANIFEST, CheckpointIndex, Entry, files_of, is_sharded, listed_files
from gptlab.runs.record import FORMAT_VERSION as RECORD_VERSION
from gptlab.urls import is_url, join_url, redact, scrub, split_url

log = logging.getLogger(__name__)

# With the checkpoints, all that resuming needs. TensorBoard's files are made again from the rows.
_RESULTS = ("metrics.jsonl", "samples.jsonl", "summary.json")
SMALL_FILES = ("vocabulary.json", "config.yaml", "plan.json", *_RESULTS)
# An upload's first file. It marks the place as taken, and lists the files of `base/` and `tokenizer/`, since
# not every store lets a folder be listed.
UPLOAD_FILE, FORMAT_VERSION = "upload.json", 1
_BASE_FILE = re.compile(r"(base|tokenizer|teacher)(/[\w-][\w.+ -]*)+")  # no `..`, no backslash and no drive
_INDEX = f"checkpoints/{INDEX_FILE}"

HOLDS_SECONDS = 5.0
FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS = 1.0, 120.0
# After the run: how often to try, and how long to wait for a store that neither fails nor answers.
LAST_ATTEMPTS = 3
PATIENCE_SECONDS, PATIENCE_BYTES_PER_SECOND = 30, 5e5


class Remote:
    """The place that holds the copy. `key` is the config key that named it, for messages."""

    def __init__(self, url: str, key: str) -> None:
        """Checks what can be checked without the network."""
        import fsspec

        self.url, self._key = url, key
        self._address, self._options = _address_and_options(url)
        self._protocol = self._address.partition("://")[0]
        # S3 tells a role without ListBucket "403 Forbidden" both for a missing key and for one that it may
        # not read. Once that has happened, a file that seems to be missing may be there.
        self._blind = False
        try:
            fsspec.get_filesystem_class(self._protocol)
        except ValueError as error:
            raise UserError(
                f"{key}={self} has an unknown protocol. Use s3://, gs://, sftp:// or a folder."
            ) from error
        except ImportError as error:
            ours = 'In gptlab\'s folder, run: pip install ".[cloud]"'
            remedy = ours if self._protocol == "s3" else error
            raise UserError(f"{key}={self} needs a package that is not installed. {remedy}") from error

    def __str__(self) -> str:
        return redact(self.url)

    def below(self, run_id: str) -> "Remote":
        if not re.fullmatch(r"[\w-]+", run_id):  # a run can come from elsewhere
            raise ValueError("the id in run.json cannot be the name of a folder")
        return Remote(join_url(self.url, run_id), self._key)

    def explain(self, error: Exception) -> str:
        return scrub(one_line(error), self.url)[:300]

    def _locate(self, name: str) -> tuple[Any, str]:
        import fsspec

        store, root = fsspec.url_to_fs(self._address, **self._options)
        store.invalidate_cache()
        return store, f"{root.rstrip('/')}/{name}"

    def is_folder(self, path: Path) -> bool:
        return self._protocol in ("file", "local") and self.has("") and path.samefile(self._locate("")[1])

    def has(self, name: str) -> bool:
        store, path = self._locate(name)
        try:
            return bool(store.info(path))
        except FileNotFoundError:
            return False
        except PermissionError:
            if self._protocol == "file":
                raise
        if not self._blind:
            parent, _, last_part = path.rpartition("/")
            try:
                return any(
                    found.rstrip("/").endswith(f"/{last_part}") for found in store.ls(parent, detail=False)
                )
            except PermissionError as error:
                # Unlike the answer to a HEAD request, this one says whether the credentials are wrong.
                answer = getattr(error.__cause__, "response", {}).get("Error", {})
                if answer.get("Code", "AccessDenied") != "AccessDenied":
                    raise
                self._blind = True
            except FileNotFoundError:
                pass
        return False

    def read_json(self, name: str, newest_version: int) -> dict[str, Any] | None:
        if not self.has(name):
            return None
        store, path = self._locate(name)
        content = json.loads(store.cat_file(path))
        check_version(content, newest_version, Path(name))
        return content

    def record(self) -> dict[str, Any] | None:
        record = self.read_json("run.json", RECORD_VERSION)
        if record is None and self._blind and self._key == "resume":
            raise PermissionError("either there is no run, or these credentials may not read it")
        return record

    def entries(self) -> list[Entry]:
        stored = self.read_json(_INDEX, index.FORMAT_VERSION)
        return index.entries_in(stored) if stored else []

    def base_files(self, run_id: str) -> dict[str, str] | None:
        """Each file of the run's `base/` and `tokenizer/` with its SHA-256, once all of them are there."""
        upload = self.read_json(UPLOAD_FILE, FORMAT_VERSION)
        if not (upload and upload["complete"] and upload["id"] == run_id):
            return None
        if not all(map(_BASE_FILE.fullmatch, upload["files"])):
            raise ValueError(f"{UPLOAD_FILE} names a file outside base/, tokenizer/ and teacher/")
        return upload["files"]

    def holds(self, run_id: str) -> bool:
        """Whether the run is here, or in its subfolder. False on any failure, or after a few seconds."""
        found = threading.Event()

        def look() -> None:
            for place in (lambda: self, lambda: self.below(run_id)):
                with suppress(Exception):  # each store raises different errors
                    if (record := place().record()) and record["id"] == run_id:
                        return found.set()

        thread = threading.Thread(target=look, daemon=True)
        thread.start()
        thread.join(HOLDS_SECONDS)
        return found.is_set()

    def is_free_for(self, run_id: str, base_files: dict[str, str]) -> bool:
        """Whether uploading the run here would replace nothing but its own files."""
        try:
            if record := self.record():
                return record.get("id") == run_id
            if upload := self.read_json(UPLOAD_FILE, FORMAT_VERSION):
                # It was cut off before it was a run. A job script that starts again takes its place.
                return upload.get("files") == base_files
        except (UserError, ValueError):  # another program's file of that name
            return False
        folders = {"checkpoints", *(name.partition("/")[0] for name in base_files)}
        return not any(map(self.has, (*SMALL_FILES, *folders, _INDEX, *base_files)))

    def check_readable(self) -> None:
        """Refuse credentials that may only write, since to them every place looks empty."""
        if self._blind and not self.has(RUN_MARK):
            self.put(RUN_MARK, b"")
            if not self.has(RUN_MARK):
                raise _unreadable("its files")

    def put(self, name: str, content: Path | bytes) -> None:
        store, path = self._locate(name)
        # An object store shows a file only once it is whole. Anywhere else that takes a rename.
        target = path if store.async_impl else f"{path}.gptlab-partial"
        if target != path:
            store.makedirs(path.rpartition("/")[0], exist_ok=True)
        only_new = {"mode": "create"} if self._blind and target == path and not self.has(name) else {}
        try:
            if isinstance(content, bytes):
                store.pipe_file(target, content, **only_new)
            else:
                store.put_file(str(content), target, **only_new)
        except FileExistsError:
            raise _unreadable(f"its {name}") from None
        if target != path:
            store.mv(target, path)

    def put_json(self, name: str, content: dict[str, Any]) -> None:
        self.put(name, to_json(content, indent=2).encode())

    def remove(self, name: str) -> None:
        """A file or a sharded checkpoint. Credentials that may not delete leave it there, unlisted."""
        with suppress(PermissionError):
            for store, path in map(self._locate, self._files_of(name)):
                store.rm_file(path)
        store, path = self._locate(name)
        if is_sharded(name) and not store.async_impl:
            with suppress(OSError):
                store.rmdir(path)

    def download(self, run: RunFolder, record: dict[str, Any], entries: list[Entry]) -> None:
        """All goes to a hidden folder first, so that a download that is cut off leaves nothing half there."""
        log.info("Downloading %s to %s", self, run.path)
        base_files = self._lacking(run, self.base_files(record["id"]) or {})
        wholes = [*(f"checkpoints/{entry.file}" for entry in entries), *SMALL_FILES]
        staging = run.path / ".download.partial"
        remove_folder(staging)
        try:
            for name in [*base_files, *(file for whole in wholes for file in self._files_of(whole))]:
                store, path = self._locate(name)
                (staging / name).parent.mkdir(parents=True, exist_ok=True)
                with store.open(path, "rb") as source, atomic_write(staging / name) as target:
                    shutil.copyfileobj(source, target, 2**24)
                if name in base_files and file_sha256(staging / name) != base_files[name]:
                    raise ValueError(f"its {name} is damaged")
            run.checkpoints.mkdir(exist_ok=True)
            for name in ("base", "tokenizer", "teacher", *wholes):
                if (staging / name).exists():
                    if is_sharded(name):
                        remove_folder(run.path / name)
                    shutil.move(staging / name, run.path / name)
        finally:
            remove_folder(staging)
        write_json(run.path / _INDEX, index.describe(entries))
        write_json(run.path / "run.json", record)  # last, since it is what makes the folder a run

    def _lacking(self, run: RunFolder, base_files: dict[str, str]) -> dict[str, str]:
        """The base files whose folder has yet to be downloaded. It refuses to replace the user's files."""
        there = [name for name in base_files if (run.path / name.split("/")[0]).exists()]
        at_risk = []
        if not run.has_begun:
            at_risk = ["samples.jsonl", *there] if run.samples.exists() else there
        for name in at_risk:
            if not (run.path / name).is_file() or file_sha256(run.path / name) != base_files.get(name):
                raise UserError(
                    f"out={run.path} holds its own {name.split('/')[0]}, which the download would replace. "
                    "Give another folder as out."
                )
        return {name: sha256 for name, sha256 in base_files.items() if name not in there}

    def _files_of(self, name: str) -> list[str]:
        """The files in the store that make up `name`, which is a plain file or a sharded checkpoint."""
        names = [name]
        if is_sharded(name):
            store, path = self._locate(f"{name}/{MANIFEST}")
            listed = listed_files(store.cat_file(path)) if self.has(f"{name}/{MANIFEST}") else {}
            names = [f"{name}/{file}" for file in (*listed, MANIFEST)]
        return list(filter(self.has, names))


def _unreadable(what: str) -> PermissionError:
    return PermissionError(
        f"these credentials may not read {what}, so another run could be overwritten. "
        "Allow reading (s3:GetObject), or upload to another place"
    )


def _address_and_options(url: str) -> tuple[str, dict[str, Any]]:
    if not is_url(url):
        return f"file://{user_path(url).absolute().as_posix()}", {}
    bare, login, query = split_url(url)
    flags = {"true": True, "false": False}
    options: dict[str, Any] = {key: flags.get(value.lower(), value) for key, value in query.items()}
    if not bare.startswith(("s3://", "s3a://")):
        return url.partition("?")[0], options  # fsspec reads the login itself where a protocol has one
    if login:
        options["key"], _, options["secret"] = (unquote(part) for part in login.partition(":"))
    if "region_name" in options:
        options["client_kwargs"] = {"region_name": options.pop("region_name")}
    return bare, options


class Uploader:
    """Never makes training wait. It works towards the run's newest state, so an outage leaves no queue."""

    def __init__(self, run: RunFolder, remote: Remote, local: CheckpointIndex) -> None:
        self._run, self.remote, self._local = run, remote, local
        self._uploaded: list[Entry] | None = None  # the store's checkpoints; None until it has been reached
        self._wanted, self._ending = threading.Event(), threading.Event()
        self._problem: str | None = "the store did not answer"
        self._abandoned = False
        self.upload_seconds: float | None = None  # what the last checkpoint took
        self._thread = threading.Thread(target=self._work, name="gptlab-uploader", daemon=True)
        self._wanted.set()  # at once, so that wrong credentials are reported while someone is watching
        self._thread.start()

    def nudge(self) -> None:
        self._wanted.set()

    def abandon(self) -> None:
        self._abandoned = True
        self._ending.set()
        self._wanted.set()

    def finish(self) -> bool:
        """Wait for the last upload, and say whether the store is up to date."""
        self._ending.set()
        self.nudge()
        uploaded = self._uploaded or []
        missing = [self._local.folder / entry.file for entry in self._local.entries if entry not in uploaded]
        if self._uploaded is None:
            missing += self._base_files().values()
        files = (file for path in missing for file in (path, *path.glob("*")))
        size_bytes = sum(file.stat().st_size for file in files if file.exists())
        self._thread.join(PATIENCE_SECONDS + size_bytes / PATIENCE_BYTES_PER_SECOND)
        problem = self._problem or ("the store did not answer" if self._thread.is_alive() else None)
        if problem:
            self.abandon()
            remedy = f"The run is whole in {self._run.path}; resuming uploads it."
            log.warning("The copy at %s is not up to date: %s. %s", self.remote, problem, remedy)
        return not problem

    def _work(self) -> None:
        failing, pause, last_attempts = False, FIRST_RETRY_SECONDS, 0
        while self._wanted.wait() and not self._abandoned:
            self._wanted.clear()
            ending = self._ending.is_set()
            try:
                self._bring_up_to_date()
            except Exception as error:  # each store raises different errors
                self._problem = self.remote.explain(error)
                if not failing:
                    problem = f"Cannot upload to {self.remote}: {self._problem}."
                    log.warning("%s Training goes on, and it is tried again.", problem)
                failing = True
                if ending:
                    last_attempts += 1
                if last_attempts == LAST_ATTEMPTS:
                    return
                if ending:
                    time.sleep(FIRST_RETRY_SECONDS)
                self._ending.wait(pause)
                pause = min(LONGEST_RETRY_SECONDS, 2 * pause)
                self._wanted.set()
                continue
            if failing:
                log.info("Uploading to %s works again.", self.remote)
            failing, pause, self._problem = False, FIRST_RETRY_SECONDS, None
            if ending:
                return

    def _bring_up_to_date(self) -> None:
        if self._uploaded is None:
            self._uploaded = self._first_contact()
        if self._abandoned:
            return
        entries = self._local.entries
        if not entries or entries == self._uploaded:
            self._put_small_files()
        for entry in index.by_preference(entries):
            if entry in self._uploaded:
                continue
            started = time.perf_counter()
            try:
                for path in files_of(self._local.folder / entry.file):
                    self.remote.put(f"checkpoints/{path.relative_to(self._local.folder).as_posix()}", path)
            except FileNotFoundError:
                if entry in self._local.entries:
                    raise
                continue  # a newer one has replaced it, and has asked for its own upload
            self._put_small_files()
            self._relist([*(other for other in self._uploaded if other.file != entry.file), entry])
            self.upload_seconds = time.perf_counter() - started
        if entries and all(entry in self._uploaded for entry in entries):
            self._relist(entries)

    def _first_contact(self) -> list[Entry]:
        """Find a place that is this run's own, put its base there, and return the checkpoints that it has."""
        run_id = self._run.record().id
        files = {name: file_sha256(path) for name, path in self._base_files().items()}
        while True:
            if not self.remote.is_free_for(run_id, files):
                taken = f"{self.remote} holds another run or other files, which are left alone."
                self.remote = self.remote.below(run_id)
                log.warning("%s This run goes to %s.", taken, self.remote)
            elif self.remote.is_folder(self._run.path):
                log.warning("checkpoint.upload is the run's own folder, so nothing is copied.")
                self.abandon()
                return []
            elif self.remote.base_files(run_id) == files:
                return self.remote.entries()
            else:
                self.remote.check_readable()
                upload = {"format_version": FORMAT_VERSION, "id": run_id, "files": files}
                self.remote.put_json(UPLOAD_FILE, upload | {"complete": False})
                for name in files:
                    self.remote.put(name, self._run.path / name)
                if self.remote.is_free_for(run_id, files):  # another run may have come meanwhile
                    self.remote.put_json(UPLOAD_FILE, upload | {"complete": True})
                    return self.remote.entries()

    def _base_files(self) -> dict[str, Path]:
        """A fine-tune's `tokenizer/`, `base/` and `teacher/`. In other runs, such folders are the user's."""
        record = self._run.record()
        if not record.base:
            return {}
        folders = [self._run.tokenizer]
        if record.base.copied:
            folders.append(self._run.base)
        if record.data.teacher:
            folders.append(self._run.teacher)
        paths = (path for top in folders for path in top.rglob("*") if path.is_file())
        named = {path.relative_to(self._run.path).as_posix(): path for path in paths}
        return {name: path for name, path in named.items() if _BASE_FILE.fullmatch(name)}

    def _put_small_files(self) -> None:
        for name in (*SMALL_FILES, "run.json"):
            if (self._run.path / name).exists():
                self.remote.put(name, (self._run.path / name).read_bytes())
            elif name == "summary.json":  # the store may have one from before the run was resumed
                self.remote.remove(name)

    def _relist(self, entries: list[Entry]) -> None:
        """As on disk: a file is listed once it is whole, and deleted once it is unlisted."""
        entries = sorted(entries, key=lambda entry: entry.step)
        if entries == self._uploaded:
            return
        self.remote.put_json(_INDEX, index.describe(entries))
        before, self._uploaded = self._uploaded or [], entries
        for entry in before:
            # A later one is from a machine that got further, so this machine must not delete it.
            if entry.step < entries[-1].step and entry.file not in {kept.file for kept in entries}:
                self.remote.remove(f"checkpoints/{entry.file}")
