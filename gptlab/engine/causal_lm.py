"""What tasks, parallel strategies and generation see of a model, be it the native GPT or a Hub model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from gptlab.engine.loss import ChunkedLoss, TrainedRows
from gptlab.model.shape import GPTShape

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
UNCHECKED = "it has not been checked on this card"  # as the reason why a fast path is off


class Decoder(Protocol):
    """Next-token scores for several texts at once, from a KV cache. Both calls return (rows, vocabulary)."""

    context: int

    def prefill(self, rows: list[int], prompts: list[list[int]]) -> Tensor:
        """Forget those rows' texts, and take a prompt for each."""

    def decode(self, rows: list[int], tokens: list[int]) -> Tensor:
        """Add a token to each of those rows."""


class CausalLM(nn.Module, ABC):
    """The forward pass stops before the output layer, since whole logits are a step's largest tensor.

    hidden = model(ids)                            # (batch, time, width)
    loss = model.cross_entropy(hidden, targets)    # or token_logprobs, or logits
    """

    spec: GPTShape
    loss: ChunkedLoss
    blocks: Any
    gradient_checkpointing: float  # the share of the blocks that keep only their input, and are run again
    weights_prefix = ""  # of its parameters' names, which `state_dict` leaves out
    saves_every_weight = True  # so that the model can be put together again from its `state_dict` alone
    takes_narrow_gains = True  # a CPU's kernel refuses bf16 gains in a norm whose hidden states are fp32

    @abstractmethod
    def forward(
        self,
        ids: Tensor,
        positions: Tensor | None = None,
        *,
        branches: Any = None,
        keep: Tensor | None = None,
    ) -> Tensor:
        """Hidden states (batch, time, width), or (kept, width) at the flattened places in `keep`.

        Where `positions` (batch, time) start again from 0 a document begins, and it is computed as if it
        stood alone. The `branches` of a pack say the same, and also which beginnings are shared.
        """

    @property
    @abstractmethod
    def output_weight(self) -> Tensor: ...

    @abstractmethod
    def matrices(self) -> dict[nn.Parameter, list[int]]:
        """The trained matrices, each with the heights of the separate maps that are fused in it."""

    @abstractmethod
    def load_weights(self, state_dict: Mapping[str, Tensor]) -> None:
        """From a checkpoint, in which each name starts with `model.`."""

    @abstractmethod
    def decoding(self, rows: int, most_tokens: int) -> AbstractContextManager[Decoder]: ...

    def fast_paths(self) -> dict[str, str | None]:
        """Its own, in the order in which they build on each other. Each has why it is off, or None."""
        return {}

    def switch(self, fast_path: str, why_off: str | None) -> None:
        """Turn one of those off, or with no reason on."""
        raise KeyError(fast_path)

    def prepare_for_graphs(self, micro_batch_size: int | None, *, largest: bool = False) -> str | None:
        """Give micro-batches few shapes, or only the `largest`, or with None leave them as they come.

        Returns why the model cannot be recorded, if it cannot.
        """
        return None

    def mode(self) -> Hashable:
        """Whatever changes the kernels of a forward pass, apart from its inputs."""
        return self.training

    def logit_gains(self) -> list[str]:
        """The names of any trained weights that, scaled together, scale the logits."""
        return []

    def trained_rows(self) -> TrainedRows | None:
        """Those that replace some rows of a frozen `output_weight`."""
        return None

    def balanced(self, loss: Tensor, pack: Any, weights: Callable[[], Tensor] | None = None) -> Tensor:
        """The loss of the pack that was just computed, with the gradient of any load-balancing loss.

        That counts once for each target, or as `weights` gives for each.
        """
        return loss

    def logits(self, hidden: Tensor) -> Tensor:
        """Scores of the real vocabulary, without its padding."""
        return F.linear(hidden, self.output_weight[: self.loss.vocab_size])

    def cross_entropy(self, hidden: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
        """Summed over the targets, in fp32."""
        return self.loss(hidden, self.output_weight, targets, smoothing, self.trained_rows())

    def token_logprobs(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """Each target's log-probability, for a loss that is no plain sum. It holds one chunk's logits."""
        if self.output_weight.requires_grad and torch.is_grad_enabled():
            return self._recomputed_logprobs(hidden, targets)
        return -self.loss.each(hidden, self.output_weight, targets, self.trained_rows())

    def _recomputed_logprobs(self, hidden: Tensor, targets: Tensor) -> Tensor:
        def of_chunk(states: Tensor, wanted: Tensor) -> Tensor:
            return -F.cross_entropy(self.logits(states).float(), wanted, reduction="none")

        size = self.loss.chunk_tokens
        chunks = zip(hidden.flatten(0, -2).split(size), targets.flatten().split(size), strict=True)
        recomputed = partial(checkpoint, of_chunk, use_reentrant=False, preserve_rng_state=False)
        return torch.cat([recomputed(*chunk) for chunk in chunks]).view_as(targets)
