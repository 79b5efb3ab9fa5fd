"""A fine-tune's test split, which is scored once, on the result, and chooses nothing."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gptlab.data.examples.store import Examples, Tokens
from gptlab.errors import UserError
from gptlab.units import format_number


@dataclass(frozen=True)
class TestSplit:
    __test__ = False  # pytest would take it for a class of tests

    examples: Examples  # cut only where the base has no more positions
    requested: bool  # by `data.test_path`, and not just named among the data's files or sheets
    other_splits: tuple[Examples, ...]  # those that the run trains and validates on

    @cached_property
    def seen_in_training(self) -> int:
        """How many of its rows have a prompt that the run also trains or validates on."""
        prompts = list(_prompts(self.examples))
        wanted = set(prompts)
        seen = {prompt for split in self.other_splits for prompt in _prompts(split) if prompt in wanted}
        return sum(prompt in seen for prompt in prompts)

    def warnings(self) -> Iterator[str]:
        if self.examples.dropped:
            rows = format_number(self.examples.dropped, "test row")
            yield f"The base has too few positions for the prompts of {rows}, which will not be scored."
        if self.seen_in_training:
            yield (
                f"The training data has the prompts of {self.seen_in_training:,} of the "
                f"{format_number(len(self.examples), 'test row')}, so those say little about new ones."
            )


def scorable_split(
    examples: Examples, train: Examples, val: Examples, *, path: str | None, preferences: bool
) -> TestSplit | None:
    """None if a test split that the data only names cannot be scored. One given as `path` is refused."""
    remedy = f"Drop data.test_path, and score the finished run with `evaluate data.path={path}`."
    if preferences:
        problem = f"data.test_path counts right answers, and a preference has none. {remedy}"
    elif not len(examples):
        problem = f"data.test_path={path} has no answer within the base's positions. Give shorter rows."
    elif examples.index["plain"].all():
        problem = (
            f"data.test_path={path} is read as plain text, so it has no answers to check. Give rows with "
            f"the fields of the training data, or else score its loss: {remedy[0].lower()}{remedy[1:]}"
        )
    else:
        return TestSplit(examples, path is not None, (train, val))
    if path is not None:
        raise UserError(problem)
    return None


def _prompts(examples: Iterable[Tokens]) -> Iterator[bytes]:
    """The tokens before each example's last answer. Chats that only open alike have different prompts."""
    for example in examples:
        labelled = example.labelled
        answer_starts = np.flatnonzero(labelled[1:] & ~labelled[:-1]) + 1
        if len(answer_starts):
            yield example.ids[: answer_starts[-1]].tobytes()
