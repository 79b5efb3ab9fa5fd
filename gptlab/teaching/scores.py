"""A teacher's likeliest tokens at each place of the student's answers, for the student to imitate."""

import hashlib
import logging
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gptlab.data.cache import cache_folder, cache_key, locked, writing_to_cache
from gptlab.data.chat.tokenizer import Chat
from gptlab.data.examples.lengths import NO_LIMIT
from gptlab.data.examples.store import Examples, Tokens
from gptlab.engine.scoring import reduced_logits, with_the_rest
from gptlab.teaching.local import LocalTeacher
from gptlab.units import format_duration

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_SCORED_AT_ONCE = 32  # examples


def place_type(top_k: int) -> np.dtype:
    """A row of the file. The last of `logprobs` is that of all other tokens together."""
    return np.dtype([("tokens", "<i4", (top_k,)), ("logprobs", "<f4", (top_k + 1,)), ("scored", "?")])


class TeacherScores:
    """The file has a row for each target of each training example, and then of each validation example."""

    def __init__(self, path: Path, top_k: int, train: Examples, val: Examples) -> None:
        self.path, self.top_k, self._train_examples = path, top_k, len(train)
        self.starts = np.cumsum([0, *(len(example.targets) for split in (train, val) for example in split)])

    @property
    def is_whole(self) -> bool:
        return self.path.is_file() and self.path.stat().st_size == self.bytes_before(len(self.starts) - 1)

    def bytes_before(self, example: int) -> int:
        return int(self.starts[example]) * place_type(self.top_k).itemsize

    @cached_property
    def _places(self) -> np.ndarray:
        return np.memmap(self.path, place_type(self.top_k), mode="r")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_places"}

    def of(self, number: int, *, is_training: bool) -> np.ndarray:
        example = number if is_training else self._train_examples + number
        return np.array(self._places[self.starts[example] : self.starts[example + 1]])

    @property
    def unscored_examples(self) -> int:
        return int(np.count_nonzero(~self._places["scored"][self.starts[:-1]]))


def shares_vocabulary(teacher: Chat, student: Chat) -> bool:
    """Whether each of the teacher's tokens has the same id for the student, who may have more."""
    return teacher.tokenizer.get_vocab().items() <= student.tokenizer.get_vocab().items()


def teacher_scores(
    teacher: LocalTeacher,
    student: Chat,
    splits: tuple[Examples, Examples],
    twins: Sequence[Examples],
    name: str,
) -> TeacherScores:
    """`twins` are the same rows in the teacher's chat template, which is how it has to read them.

    `name` says which examples the `splits` are. Interrupted work goes on after its last whole example.
    """
    top_k = min(teacher.keys.top_k, len(teacher.chat.tokenizer))
    key = cache_key(f"{FORMAT_VERSION} {teacher.identity} {name} {top_k}")
    scores = TeacherScores(cache_folder("teachers") / f"{key}.scores", top_k, *splits)
    with writing_to_cache():
        lock = locked(scores.path)
    with lock:
        if not scores.is_whole:
            _write(scores, _Scorer(teacher, student, twins, top_k), teacher, splits)
    return scores


def _write(
    scores: TeacherScores, scorer: "_Scorer", teacher: LocalTeacher, splits: Sequence[Examples]
) -> None:
    uncut = [split.subset(slice(None)).cut_at(NO_LIMIT) for split in splits]  # of just the examples that stay
    places = [(split, number) for split in uncut for number in range(len(split))]
    seconds = format_duration(teacher.seconds_for(sum(split.tokens for split in uncut)))
    log.info("The teacher gives its likeliest tokens at each place, in roughly %s.", seconds)
    stored_rows = (
        scores.path.stat().st_size // place_type(scores.top_k).itemsize if scores.path.exists() else 0
    )
    done = int(np.searchsorted(scores.starts, stored_rows, side="right")) - 1
    with writing_to_cache(), scores.path.open("ab") as file:
        file.truncate(scores.bytes_before(done))
    with teacher.working():
        for first in range(done, len(places), _SCORED_AT_ONCE):
            teacher.report("The teacher scores the answers", first, len(places))
            scored = scorer(places[first : first + _SCORED_AT_ONCE])
            counts = np.diff(scores.starts[first : first + len(scored) + 1])  # the student's may be cut
            with writing_to_cache(), scores.path.open("ab") as file:
                file.writelines(rows[:count].tobytes() for rows, count in zip(scored, counts, strict=True))


class _Scorer:
    """The two may end an answer with different tokens. The student then learns its own for the teacher's."""

    def __init__(self, teacher: LocalTeacher, student: Chat, twins: Sequence[Examples], top_k: int) -> None:
        self._teacher, self._top_k = teacher, top_k
        self._stops = teacher.chat.stop_id, student.stop_id
        self._twins = {
            _identity(split, number, self._with_stops_swapped(split[number].targets)): (split, number)
            for split in twins
            for number in np.flatnonzero(split.index["length"] <= split.seq_len).tolist()
        }

    def _with_stops_swapped(self, ids: np.ndarray) -> np.ndarray:
        teachers, students = self._stops
        return np.select([ids == teachers, ids == students], [students, teachers], ids)

    def __call__(self, places: Sequence[tuple[Examples, int]]) -> list[np.ndarray]:
        """An example whose answer has other tokens in the teacher's template is marked as not scored."""
        scored, twins = [], dict[int, Tokens]()
        for at, (split, number) in enumerate(places):
            targets = split[number].targets
            scored.append(np.zeros(len(targets), place_type(self._top_k)))
            if twin := self._twins.get(_identity(split, number, targets)):
                twins[at] = twin[0][twin[1]]
        tops = reduced_logits(self._teacher.model.model, list(twins.values()), self._likeliest)
        for at, top in zip(twins, tops, strict=True):
            tokens, logprobs = np.split(top.numpy(), [self._top_k], axis=1)
            scored[at]["tokens"] = self._with_stops_swapped(tokens.astype(np.int64))
            scored[at]["logprobs"], scored[at]["scored"] = logprobs, np.isfinite(logprobs).all()
        return scored

    def _likeliest(self, logits: Tensor) -> Tensor:
        """Each place's tokens, which fp32 holds exactly, and then their log-probabilities and the rest's."""
        logprobs = logits[:, : len(self._teacher.chat.tokenizer)].log_softmax(-1)
        top = logprobs.topk(self._top_k)
        return torch.cat([top.indices.float(), with_the_rest(top.values)], dim=1)


def _identity(split: Examples, number: int, targets: np.ndarray) -> bytes:
    return hashlib.blake2b(split.index["hash"][number].tobytes() + targets.tobytes(), digest_size=16).digest()
