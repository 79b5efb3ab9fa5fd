"""Notice a rank that has failed, and tell the other ranks the cause."""

import os
import re
import threading
import time
from contextlib import suppress

import torch.distributed as dist

from gptlab.errors import GptlabError, PeerFailed, one_line
from gptlab.urls import redact

BEAT_SECONDS = 1.0
MISSED_BEATS = 30  # counted, not timed, so that suspending the whole job does no harm
GRACE_SECONDS = 10.0  # for the main thread to notice by itself, and write the summary
_LINK_ERROR = re.compile(r"gloo|nccl|connection (closed|reset)|broken pipe", re.IGNORECASE)


class Watch:
    """Each rank counts a heartbeat up in the store, and watches that of the next rank in a ring.

    NCCL would wait many minutes for a rank that has failed, and name no cause.
    """

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self._store, self._rank, self._next = store, rank, (rank + 1) % size
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="gptlab-watch", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(BEAT_SECONDS)
        with suppress(RuntimeError):
            self._store.set(f"done/{self._rank}", "")

    def explain(self, error: Exception) -> Exception:
        """Tell the others of this rank's own error, or find the cause of a link that broke."""
        if isinstance(error, PeerFailed):
            return error
        if isinstance(error, GptlabError) or not _LINK_ERROR.search(str(error)):
            kind = "failed" if isinstance(error, GptlabError) else f"raised {type(error).__name__}"
            self._report(f"Rank {self._rank} {kind}: {redact(one_line(error))}.")
            return error
        for _ in range(5):
            if cause := self._fault():
                return PeerFailed(cause)
            time.sleep(0.1)
        detail = re.sub(r"^\[[^]]*] ", "", one_line(error)).partition(". ")[0]
        return PeerFailed(f"Another rank has died or cannot be reached: {detail}. {PeerFailed.REMEDY}")

    def _report(self, cause: str) -> None:
        with suppress(RuntimeError):
            self._store.compare_set("fault", "", cause)  # the first cause stands

    def _fault(self) -> str | None:
        with suppress(RuntimeError):
            if self._store.check(["fault"]):
                return self._store.get("fault").decode()
        return None

    def _watch(self) -> None:
        seen, missed, cause = -1, 0, None
        while not cause and not self._stopped.wait(BEAT_SECONDS):
            try:
                self._store.add(f"beat/{self._rank}", 1)
                beat = self._store.add(f"beat/{self._next}", 0)
                done = self._store.check([f"done/{self._next}"])
            except RuntimeError:
                cause = "The machine that the ranks meet on has died or cannot be reached."
                break
            seen, missed = beat, 0 if beat != seen or done else missed + 1
            if missed == MISSED_BEATS:
                self._report(f"Rank {self._next} has not answered for {MISSED_BEATS * BEAT_SECONDS:.0f}s.")
            cause = self._fault()
        if cause and not self._stopped.wait(GRACE_SECONDS):
            with suppress(OSError):
                os.write(2, f"error: {cause} {PeerFailed.REMEDY}\n".encode())
            os._exit(1)
