"""What a plan needs to know about a pretrained model that is being adapted."""

from dataclasses import dataclass

from gptlab.config.schema import Method
from gptlab.model.shape import GPTShape


@dataclass(frozen=True, kw_only=True)
class BaseShape(GPTShape):
    """`arch` is the native architecture that it is most like. The counts are of the real model."""

    name: str
    method: Method
    all_parameters: int
    linear_parameters: int  # in the blocks
    trainable_parameters: int
    # Of the examples, which vary in length up to the context.
    mean_tokens: float
    label_share: float
    most_step_tokens: int  # in a step of the longest examples

    @property
    def parameters(self) -> int:
        return self.all_parameters

    @property
    def matrix_parameters(self) -> int:
        return self.linear_parameters

    @property
    def sequence_tokens(self) -> float:
        return self.mean_tokens

    @property
    def flops_per_token(self) -> int:
        """A frozen matrix needs no gradient of its own, and logits are taken only where there is a label."""
        weights = self.linear_parameters + self.label_share * self.vocab_size * self.d_model
        attention = 12 * self.n_layer * self.d_model * self.mean_tokens
        return int((6 if self.method == "full" else 4) * weights + attention)

    def pass_tokens(self, batch_size: int) -> int:
        return min(batch_size * self.context, self.most_step_tokens)
