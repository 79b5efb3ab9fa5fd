"""`Teacher`: a model that is asked many things at once, and never the same thing twice."""

import math
import signal
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from gptlab.config.schema import TrainConfig
from gptlab.data.chat.conversations import END_THINK, THINK
from gptlab.data.documents import Watcher
from gptlab.errors import Interrupted, UserError
from gptlab.judging.matching import final
from gptlab.teaching.replies import Ask, Reply, replies_of
from gptlab.units import format_duration, parse_duration

_SHARE_OF_TIME_LIMIT = 0.75  # the rest is the student's


class Teacher(ABC):
    may_reason = False  # before it answers, which takes many tokens

    def __init__(self, name: str, config: TrainConfig, watcher: Watcher) -> None:
        self.name, self.keys, self._watcher = name, config.distill, watcher
        self.seconds = 0.0  # that it has worked for this command, or in a diagnosis would work
        self._max_time = config.train.max_time

    @property
    @abstractmethod
    def identity(self) -> str:
        """A text that changes whenever the same ask may get another reply."""

    @abstractmethod
    def _announce(self, asks: Sequence[Ask]) -> None:
        """Say what is about to happen, or refuse it."""

    @abstractmethod
    def _replies(self, asks: Sequence[Ask]) -> Iterator[tuple[Ask, Reply]]:
        """Each reply as soon as it is finished."""

    def estimate_seconds(self, asks: Sequence[Ask]) -> float:
        """It is 0 where nothing is known of the teacher's speed."""
        return 0.0

    def release(self) -> None:  # noqa: B027
        """Give back whatever it holds."""

    def ask(self, asks: Sequence[Ask], stage: str) -> list[Reply]:
        """A reply for each ask. `stage` is the title of the progress bar."""
        with replies_of(self.identity) as cache:
            distinct = {ask.key: ask for ask in asks}
            replies = {key: reply for key, ask in distinct.items() if (reply := cache.get(ask))}
            if lacking := [ask for key, ask in distinct.items() if key not in replies]:
                self._announce(lacking)
                with self.working():
                    self.report(stage, len(replies), len(distinct))
                    for ask, reply in self._replies(lacking):
                        cache.put(ask, reply)
                        replies[ask.key] = reply
                        self.report(stage, len(replies), len(distinct))
        return [self._with_reasoning_as_asked(replies[ask.key]) for ask in asks]

    def _with_reasoning_as_asked(self, reply: Reply) -> Reply:
        text = reply.text.strip()
        if not (self.keys.reasoning and final(text)):
            return reply._replace(text=final(text))
        if END_THINK in text and not text.startswith(THINK):  # the template had opened it, in the prompt
            text = f"{THINK}\n{text}"
        return reply._replace(text=text)

    @contextmanager
    def working(self) -> Iterator[None]:
        self._began = time.monotonic()
        try:
            yield
        except KeyboardInterrupt:
            message = "The teacher's work so far is cached. The same command goes on from there."
            raise Interrupted(message, signal.SIGINT) from None
        finally:
            self.seconds += time.monotonic() - self._began

    def report(self, stage: str, done: int, total: int) -> None:
        """Show the progress, and stop work that would leave the student no time."""
        self._watcher(stage, done / total)
        spent = self.seconds + time.monotonic() - self._began
        limit = parse_duration(self._max_time) if self._max_time else math.inf
        if spent > _SHARE_OF_TIME_LIMIT * limit:
            raise UserError(
                f"The teacher has taken {format_duration(spent)} of train.max_time={self._max_time}, which "
                "leaves too little to train. Its work so far is cached, so run the command again, with more "
                "time if you can."
            )
