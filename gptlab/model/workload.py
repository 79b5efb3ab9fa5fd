"""`Workload`: what the planner needs to know of the sequences that a run trains on."""

from dataclasses import dataclass, replace
from typing import Self

from gptlab.files import Serializer


@dataclass(frozen=True, kw_only=True)
class Workload:
    """The sizes of a run's sequences and steps. No sequence is longer than the model's context.

    Workload(mean_tokens=240.0, label_share=0.5, most_step_tokens=6000)
    """

    mean_tokens: float  # in a sequence
    label_share: float  # the share of the tokens that carry a loss
    most_step_tokens: int  # in a step of the longest examples; it is read only if `varying_batches`
    step_examples: int = 0  # the number of examples in that step
    varying_batches: bool = True  # whether micro-batches differ in their number of tokens
    saved_share: float = 0.0  # the share of a step's tokens that is saved by computing shared prefixes once
    plain: bool = False  # whether every example is raw text
    least_tokens: int = 0  # a micro-batch needs this many, for examples that must stay together
    paired_tokens: float = 0.0  # the prefix that such examples share, which is computed only once
    other_work: float = 0.0  # further work in a step, as a share of the work on its examples
    unit: str = "examples"  # what its sequences are called

    @classmethod
    def of_windows(cls, context: int) -> Self:
        """Pretraining's workload: every sequence fills the context, and every token carries a loss."""
        return cls(mean_tokens=context, label_share=1.0, most_step_tokens=0, varying_batches=False)

    @property
    def saved_tokens(self) -> float:
        """The tokens of a mean sequence that are skipped, since another sequence begins with them."""
        return self.saved_share * self.mean_tokens

    @property
    def prefix_tokens(self) -> float:
        """The length of the shared prefix that each micro-batch computes again."""
        return max(0.0, self.saved_tokens - self.paired_tokens)

    @property
    def computed_share(self) -> float:
        """How many tokens pass the blocks for each token that is counted."""
        return (1 - self.saved_share) * (1 + self.other_work)

    @property
    def scored_share(self) -> float:
        """How many tokens pass the output layer for each token that is counted."""
        return self.label_share * (1 + self.other_work)

    def micro_batch_tokens(self, micro_batch_size: int, context: int) -> int:
        """The most tokens that one micro-batch holds."""
        if not self.varying_batches:
            return micro_batch_size * context
        if 0 < self.step_examples <= micro_batch_size:  # pairs and anchors can exceed that many contexts
            return self.most_step_tokens
        return min(max(micro_batch_size * context, self.least_tokens), self.most_step_tokens)

    def unshared(self) -> Self:
        """The same examples, with each computed whole."""
        most = self.most_step_tokens + round(self.saved_tokens * max(0, self.step_examples - 1))
        return replace(self, saved_share=0.0, most_step_tokens=most)


WORKLOAD = Serializer(
    Workload, "mean_tokens label_share most_step_tokens saved_share least_tokens paired_tokens other_work"
)
