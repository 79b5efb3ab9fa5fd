"""`TaskEngine`: what a task may ask for outside its loss, in `setup`, `prepare_batch` and `has_learned`."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Generic, NamedTuple, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from gptlab.config.schema import TrainConfig
from gptlab.data.batches import Batch
from gptlab.data.examples.batch import Cut, ExampleBatch, Packer
from gptlab.data.examples.packing import Pack
from gptlab.data.examples.store import Tokens
from gptlab.datasets.dataset import Data
from gptlab.engine.causal_lm import CausalLM
from gptlab.engine.generation import Completion, Prompt, Sampling, TextModel
from gptlab.engine.scoring import label_logprobs
from gptlab.errors import GptlabError
from gptlab.parallel.group import ALONE

T = TypeVar("T")


class Scoring(NamedTuple):
    """In place of a pack: its examples' log-probabilities are wanted, and no loss."""

    pack: Pack


class _ScoringBatch(ExampleBatch):
    def cut(self, model: Packer, size: int, rank: int = 0, ranks: int = 1) -> Cut:
        return Cut([(Scoring(pack),) for (pack,) in super().cut(model, size, rank, ranks).micro_batches])


def example_logprobs(model: CausalLM, pack: Pack) -> Tensor:
    """log π(answer | prompt) for each example of the pack's batch; 0 for those that are in other packs."""
    logprobs = model.token_logprobs(model.at_targets(pack), pack.targets)
    # In fp32, a sum of a thousand terms would round away the small differences that a loss is about.
    dtype = torch.float32 if logprobs.is_mps else torch.float64
    return pack.sum_by_example(logprobs.to(dtype)).float()


class TaskEngine(Generic[Data]):
    """This one serves `evaluate`: it has one device, and takes its model for the reference.

    A run has a subclass, which scores on all ranks through its fast paths, and caches a reference's scores.
    """

    step = 0  # the number of steps that have been taken
    share_done = 0.0  # of the learning rate's schedule
    # Whether the batch only serves to check the fast paths. It then needs the shapes of a real one but not
    # its values, and whatever `prepare_batch` changes in the task's state is undone.
    rehearsing = False

    def __init__(
        self, model: CausalLM, data: Data, config: TrainConfig, score: Callable[[Batch], Tensor]
    ) -> None:
        """`score` sums the task's forward pass over a prepared batch, with no gradient."""
        self.model, self.data, self.config, self.score = model, data, config, score
        self.group = ALONE

    def example_logprobs(self, batch: ExampleBatch) -> Tensor:
        """log π(answer | prompt) for each example, on the device, with no gradient."""
        lengths = np.array([len(example.targets) for example in batch.examples])
        scoring = _ScoringBatch(batch.examples, example_columns={"length": lengths}, together=batch.together)
        return self.score(scoring)

    def reference_scores(self, name: str, score: Callable[[], Tensor]) -> Tensor:
        """What `score` gives while the model is the reference. `name` says which rows it scores, and how."""
        return score()

    def reference_logprobs(self, examples: Sequence[Tokens], temperature: float = 1.0) -> list[np.ndarray]:
        """log π_ref of each example's targets, for examples that no cache could hold: they are new."""

        def score(part: slice) -> list[np.ndarray]:
            return [values.numpy() for values in label_logprobs(self.model, examples[part], temperature)]

        with self.as_reference(), self._outside_the_step("reference"):
            return self._split_across_ranks(len(examples), score)

    def as_reference(self) -> AbstractContextManager[object]:
        """Inside, the model is as the run began."""
        return nullcontext()

    def reserve_generation(self, rows: int, length: int) -> None:
        """Call it in `setup` to `generate` in every step. One KV cache of that size then serves them all."""

    def generate(
        self, prompts: Sequence[Prompt], sampling: Sampling, *, answers: int = 1, first_number: int = 0
    ) -> list[Completion]:
        """As `TextModel.continue_all`, by the model as it is now. Ranks share the work and its results."""

        def write(part: slice) -> list[Completion]:
            number = first_number + part.start
            return self._text_model().continue_all(
                prompts[part], sampling, answers=answers, first_number=number
            )

        with self._outside_the_step("generation"):
            return self._split_across_ranks(len(prompts), write)

    def on_first_rank(self, work: Callable[[], T], phase: str = "other") -> T:
        """What `work` returns there, on every rank. If it raises a `GptlabError`, they all do."""
        outcome: T | GptlabError | None = None
        with self._outside_the_step(phase):
            if self.group.is_rank_zero:
                try:
                    outcome = work()
                except GptlabError as error:
                    outcome = error
            outcome = self.group.broadcast(outcome)
        if isinstance(outcome, GptlabError):
            raise outcome
        return cast(T, outcome)

    def _split_across_ranks(self, count: int, work: Callable[[slice], list[T]]) -> list[T]:
        rank, ranks = self.group.rank, self.group.size
        part = slice(rank * count // ranks, (rank + 1) * count // ranks)
        return [result for results in self.group.gather(work(part)) for result in results]

    def _text_model(self) -> TextModel:
        return TextModel(self.model, self.data.prompter())

    def _outside_the_step(self, phase: str) -> AbstractContextManager[object]:
        return nullcontext()

    def upcoming_rows(self, batch: ExampleBatch) -> np.ndarray:
        """The numbers of the training rows that are worth scoring ahead, from that batch's on."""
        return np.array(batch.numbers)
