"""`Checker`: the rewards of `finetune.reward`, for answers to rows. It never runs an answer."""

import os
import pickle
import queue
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import psutil

from gptlab.config.rewards import Reward, parse_rewards
from gptlab.data.prompt_table import PromptRow
from gptlab.errors import UserError
from gptlab.files import user_path
from gptlab.judging.built_in import NEEDS, REWARDS

_RESERVED = ("prompt", "prompts", "completion", "completions", "completion_ids")
_TRIAL_ANSWERS = ("This answer only tries the checker.", "42")
_SHOWN_CHARACTERS = 200


class CheckerFailed(UserError):
    """Nothing of the step has been learned, so a run can be saved as it was before that step."""


class CheckedRow(NamedTuple):
    """A row, as a reward function sees it."""

    place: str  # as in "sums.csv, line 3"
    prompt: str | list[dict[str, Any]]  # turns, if the file has turns
    columns: Mapping[str, Any]
    expected: str | None

    @classmethod
    def of(cls, row: PromptRow) -> "CheckedRow":
        assert row.prompt
        turns = row.prompt.turns
        prompt: str | list[dict[str, Any]] = turns[-1].text
        if _is_turns(row.cells.get("prompt")):
            prompt = row.cells["prompt"]
        elif any(map(_is_turns, row.cells.values())) or sum(turn.role != "system" for turn in turns) > 1:
            prompt = [{"role": turn.role, "content": turn.text} for turn in turns]
        return cls(row.place, prompt, row.cells, row.expected)

    @property
    def question(self) -> str:
        return self.prompt if isinstance(self.prompt, str) else str(self.prompt[-1].get("content", ""))


def _is_turns(cell: Any) -> bool:
    return (
        isinstance(cell, list)
        and bool(cell)
        and isinstance(cell[0], dict)
        and not cell[0].keys().isdisjoint(("role", "from"))
    )


class Answer(NamedTuple):
    row: CheckedRow
    text: str
    token_ids: Sequence[int] = ()


class Progress(NamedTuple):
    """The fields of transformers' `TrainerState` that a function may shape its rewards by."""

    global_step: int = 0
    max_steps: int = 0
    epoch: float = 0.0


class Checker:
    """`columns` are those of the whole table, so that a function gets the same keywords in every call."""

    def __init__(self, rewards: str, seconds: float, columns: Sequence[str]) -> None:
        self.rewards, self._seconds = parse_rewards(rewards), seconds
        self._columns = [name for name in columns if name not in _RESERVED]
        self._worker: _Worker | None = None

    @property
    def names(self) -> list[str]:
        """Each reward's function. One whose name has come before gets a number."""
        functions = [reward.function for reward in self.rewards]
        return [
            f"{name}_{repeats + 1}" if (repeats := functions[:number].count(name)) else name
            for number, name in enumerate(functions)
        ]

    def try_on(self, rows: Sequence[CheckedRow]) -> None:
        """Find what can be found without a model: a missing file, a wrong signature, rows with no answers."""
        for reward in self.rewards:
            if reward.is_file and not user_path(reward.place).is_file():
                raise UserError(f"finetune.reward names {reward.place}, which is no file. Check the path.")
            if not reward.place and all(REWARDS[reward.function]("", row.expected) is None for row in rows):
                raise UserError(
                    f"finetune.reward={reward} needs {NEEDS[reward.function]} in each row, and no row has "
                    "one. Name that column with finetune.answer_field."
                )
        self([Answer(row, text) for row in rows[:2] for text in _TRIAL_ANSWERS])

    def __call__(self, answers: Sequence[Answer], progress: Progress | None = None) -> np.ndarray:
        """(answers, rewards), with NaN where a reward was None."""
        columns = [self._rewards(reward, answers, progress or Progress()) for reward in self.rewards]
        return np.array(columns, dtype=np.float64).T

    def _rewards(self, reward: Reward, answers: Sequence[Answer], progress: Progress) -> list[float | None]:
        if not reward.place:
            return [REWARDS[reward.function](answer.text, answer.row.expected) for answer in answers]
        reply = self._call(reward, answers, progress)
        if not isinstance(reply, str):
            return reply
        for answer in answers:  # one at a time, to find the answer that it fails on
            if isinstance(alone := self._call(reward, [answer], progress), str):
                raise _failure(reward, alone, answer)
        raise _failure(reward, f"{reply}, on {len(answers)} answers together", answers[0], "The first")

    def _call(
        self, reward: Reward, answers: Sequence[Answer], progress: Progress
    ) -> list[float | None] | str:
        """The rewards, or what went wrong."""
        arguments = {name: [answer.row.columns.get(name) for answer in answers] for name in self._columns}
        arguments["prompts"] = [answer.row.prompt for answer in answers]
        arguments["completions"] = [
            answer.text
            if isinstance(answer.row.prompt, str)
            else [{"role": "assistant", "content": answer.text}]
            for answer in answers
        ]
        arguments["completion_ids"] = [list(answer.token_ids) for answer in answers]
        place = str(user_path(reward.place).absolute()) if reward.is_file else reward.place
        request = {
            "place": place,
            "function": reward.function,
            "arguments": arguments,
            "progress": progress._asdict(),
        }
        if not (self._worker and self._worker.is_running):
            self._worker = _Worker()
        return self._worker.ask(request, self._seconds)


def total_rewards(rewards: np.ndarray) -> np.ndarray:
    """Each answer's sum. It is NaN only if every reward was None."""
    return np.where(np.isnan(rewards).all(axis=1), np.nan, np.nansum(rewards, axis=1))


def _failure(reward: Reward, cause: str, answer: Answer, which: str = "The") -> CheckerFailed:
    text = answer.text if len(answer.text) <= _SHOWN_CHARACTERS else f"{answer.text[:_SHOWN_CHARACTERS]}…"
    remedy = "Mend it, or raise finetune.reward_seconds." if cause.startswith("took over") else "Mend it."
    return CheckerFailed(
        f"The checker {reward} {cause}. {which} row is {answer.row.place}, and the answer is {text!r}. "
        + remedy
    )


class _Worker:
    def __init__(self) -> None:
        search_path = os.pathsep.join([*map(str, sys.path), str(Path.cwd())])
        self._process = subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("worker.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": search_path, "TOKENIZERS_PARALLELISM": "false"},
            start_new_session=True,
        )
        self._replies = queue.SimpleQueue[Any]()
        threading.Thread(
            target=_read_replies, args=(self._process.stdout, self._replies), daemon=True
        ).start()
        self._end = weakref.finalize(self, _end, self._process)

    @property
    def is_running(self) -> bool:
        return self._end.alive and self._process.poll() is None

    def ask(self, request: Mapping[str, Any], seconds: float) -> list[float | None] | str:
        assert self._process.stdin
        with suppress(OSError):  # if the process has died, that is its reply
            # Pickled twice, so that the worker's reading thread never imports anything.
            pickle.dump(pickle.dumps(request), self._process.stdin)
            self._process.stdin.flush()
        try:
            reply = self._replies.get(timeout=seconds)
        except queue.Empty:
            self._end()
            return f"took over {seconds:g} s"
        if reply is None:
            self._end()
            return "ended its process"
        return reply


def _read_replies(pipe: IO[bytes], replies: queue.SimpleQueue[Any]) -> None:
    with pipe, suppress(EOFError, OSError, pickle.UnpicklingError):
        while True:
            replies.put(pickle.load(pipe))
    replies.put(None)


def _end(process: subprocess.Popen[bytes]) -> None:
    """End the worker, and any program that a function has started."""
    with suppress(psutil.Error):
        for child in psutil.Process(process.pid).children(recursive=True):
            child.kill()
    process.kill()
    process.wait()
    with suppress(OSError):
        assert process.stdin
        process.stdin.close()
