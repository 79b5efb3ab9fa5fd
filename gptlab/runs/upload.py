"""Copy a run's checkpoints to a remote store, without ever making training wait."""

import logging
import threading
import time
from typing import Any

from gptlab.files import to_json
from gptlab.runs import index
from gptlab.runs.folder import RunFolder
from gptlab.runs.index import INDEX_FILE, CheckpointIndex, Entry
from gptlab.runs.manifest import files_of
from gptlab.runs.remote import SMALL_FILES, Remote

log = logging.getLogger(__name__)

FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS = 1.0, 120.0
# After the run: how often to try, and how long to wait for a store that neither fails nor answers.
LAST_ATTEMPTS = 3
PATIENCE_SECONDS, PATIENCE_BYTES_PER_SECOND = 30, 5e5


class Uploader:
    """It always works towards the run's newest state, so an outage leaves no queue behind."""

    def __init__(self, run: RunFolder, remote: Remote, local: CheckpointIndex) -> None:
        self._run, self.remote, self._local = run, remote, local
        self._there: list[Entry] | None = None
        self._wanted, self._ending = threading.Event(), threading.Event()
        self._problem: str | None = "the store did not answer"
        self._abandoned = False
        self.upload_seconds: float | None = None  # of the last checkpoint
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
        self._wanted.set()
        missing = [self._local.folder / e.file for e in self._local.entries if e not in (self._there or ())]
        size_bytes = sum(f.stat().st_size for path in missing for f in (path, *path.glob("*")) if f.exists())
        self._thread.join(PATIENCE_SECONDS + size_bytes / PATIENCE_BYTES_PER_SECOND)
        if self._thread.is_alive() or self._problem:
            self.abandon()
            log.warning(
                "The copy at %s is not up to date: %s. The run is whole in %s; resuming uploads it.",
                *(self.remote, self._problem or "the store did not answer", self._run.path),
            )
            return False
        return True

    def _work(self) -> None:
        failures, last_attempts = 0, 0
        while self._wanted.wait() and not self._abandoned:
            self._wanted.clear()
            ending = self._ending.is_set()
            try:
                self._bring_up_to_date()
            except Exception as error:  # each store has its own
                self._problem = self.remote.explain(error)
                if not failures:
                    log.warning(
                        "Cannot upload to %s: %s. Training goes on, and it is tried again.",
                        self.remote,
                        self._problem,
                    )
                failures, last_attempts = failures + 1, last_attempts + ending
                if last_attempts == LAST_ATTEMPTS:
                    return
                if ending:
                    time.sleep(FIRST_RETRY_SECONDS)
                self._ending.wait(
                    min(LONGEST_RETRY_SECONDS, FIRST_RETRY_SECONDS * 2 ** min(failures - 1, 20))
                )
                self._wanted.set()
                continue
            if failures:
                log.info("Uploading to %s works again.", self.remote)
            failures, self._problem = 0, None
            if ending:
                return

    def _bring_up_to_date(self) -> None:
        if self._there is None:
            self._there = self._first_contact()
        entries = self._local.entries
        if not index.by_preference(entries) or entries == self._there:
            self._put_small_files()
        for entry in index.by_preference(entries):
            if entry in self._there:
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
            self._relist([*(e for e in self._there if e.file != entry.file), entry])
            self.upload_seconds = time.perf_counter() - started
        if entries and all(entry in self._there for entry in entries):
            self._relist(entries)

    def _first_contact(self) -> list[Entry]:
        own: Any = self._run.record()["id"]
        theirs = self.remote.record()
        if theirs and theirs.get("id") != own:
            taken, self.remote = self.remote, self.remote.below(own)
            log.warning("%s holds another run, which is left alone. This one goes to %s.", taken, self.remote)
        return self.remote.entries()

    def _put_small_files(self) -> None:
        for name in (*SMALL_FILES, "run.json"):
            if (self._run.path / name).exists():
                self.remote.put(name, (self._run.path / name).read_bytes())
            elif name == "summary.json":  # of an earlier end
                self.remote.remove(name)

    def _relist(self, entries: list[Entry]) -> None:
        """As on disk: a file is listed once it is whole, and deleted once it is unlisted."""
        entries = sorted(entries, key=lambda entry: entry.step)
        if entries == self._there:
            return
        self.remote.put(f"checkpoints/{INDEX_FILE}", to_json(index.describe(entries), indent=2).encode())
        before, self._there = self._there or [], entries
        for entry in before:
            # A later one is from a machine that got further, and is not this one's to delete.
            if entry.step < entries[-1].step and entry.file not in {kept.file for kept in entries}:
                self.remote.remove(f"checkpoints/{entry.file}")
