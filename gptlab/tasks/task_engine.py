"""`TaskEngine`: what a task may ask for outside its loss, in `setup`, `prepare_batch` and `has_learned`."""

from collections.abc import Callable
from typing import Generic, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gptlab.config.schema import TrainConfig
from gptlab.data.batches import Batch
from gptlab.data.examples.batch import Cut, ExampleBatch, Packer
from gptlab.data.examples.packing import Pack
from gptlab.datasets.dataset import Data
from gptlab.engine.causal_lm import CausalLM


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

    def example_logprobs(self, batch: ExampleBatch) -> Tensor:
        """log π(answer | prompt) for each example, on the device, with no gradient."""
        lengths = np.array([len(example.targets) for example in batch.examples])
        scoring = _ScoringBatch(batch.examples, example_columns={"length": lengths}, together=batch.together)
        return self.score(scoring)

    def reference_scores(self, name: str, score: Callable[[], Tensor]) -> Tensor:
        """What `score` gives while the model is the reference. `name` says which rows it scores, and how."""
        return score()

    def upcoming_rows(self, batch: ExampleBatch) -> np.ndarray:
        """The numbers of the training rows that are worth scoring ahead, from that batch's on."""
        return np.array(batch.numbers)
