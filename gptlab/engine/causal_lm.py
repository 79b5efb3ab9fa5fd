"""`CausalLM`: all that the program sees of a model, be it the native GPT or a transformers model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from gptlab.data.batches import Windows
from gptlab.data.examples.filling import Filling
from gptlab.data.examples.packing import Branches, Pack, padded, to_device
from gptlab.data.examples.store import Tokens
from gptlab.engine.decoder import Decoding
from gptlab.engine.documents import document_branches, document_positions
from gptlab.engine.loss import ChunkedLoss, TrainedRows

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
UNCHECKED = "it has not been checked on this card"  # as the reason why a fast path is off


class Dimensions(Protocol):
    """The part of a model's shape that the engine needs."""

    @property
    def vocab_size(self) -> int: ...
    @property
    def context(self) -> int: ...
    @property
    def flops_per_token(self) -> int: ...
    def micro_batch_tokens(self, micro_batch_size: int) -> int: ...


class ParallelPair(NamedTuple):
    """Two layers that tensor parallelism splits: the first by its outputs, the second by its inputs."""

    owner: nn.Module  # an attention or an MLP
    fused_name: str  # of the owner's first layer, whose output is several projections side by side
    widths: list[int]  # of those projections; the owner splits the output by this very list
    out: nn.Linear


class CausalLM(nn.Module, ABC):
    """The forward pass stops before the output layer, since whole logits are a step's largest tensor.

    hidden = model(ids)                            # (batch, time, width)
    loss = model.cross_entropy(hidden, targets)    # or token_logprobs, or logits

    Examples of different lengths go through packs:

    for pack in map(model.placed, model.packs(examples, micro_batch_size)):
        loss = model.cross_entropy(model.at_targets(pack), pack.targets)
    """

    spec: Dimensions
    loss: ChunkedLoss
    blocks: Any  # a list of modules, or an `nn.ModuleList`
    gradient_checkpointing: float  # the share of the blocks that keep only their input, and are run again
    filling: Filling | None = None  # set while packs are filled up to the shapes of CUDA graphs
    autocast_dtype = torch.float32  # the precision in which it is scored outside a training step
    documents_in_one_call = False  # whether a variable-length kernel takes its `document_branches`
    norms_in_bf16 = True  # whether its norms take bf16 weights with fp32 hidden states, on a CPU too
    saves_every_weight = True  # whether `rebuilt` can make the whole model from its `state_dict`

    # The forward pass

    @abstractmethod
    def forward(
        self,
        ids: Tensor,
        positions: Tensor | None = None,
        *,
        branches: Branches | None = None,
        keep: Tensor | None = None,
    ) -> Tensor:
        """Hidden states (batch, time, width), or (kept, width) at the flattened places in `keep`.

        Where `positions` (batch, time) start again from 0 a document begins, and it is computed as if it
        stood alone. The `branches` of a pack say the same, and also which prefixes are shared.
        """

    def at_targets(self, part: Pack | Windows) -> Tensor:
        """The hidden states that predict a micro-batch's `targets`: one for each, in the same shape."""
        if isinstance(part, Windows):
            positions = document_positions(part.inputs, part.boundary_token)
            return self(part.inputs, positions, branches=part.branches)
        return self(part.ids, part.positions, branches=part.branches, keep=part.labelled)

    @property
    def device(self) -> torch.device:
        return self.output_weight.device

    @property
    @abstractmethod
    def max_positions(self) -> int | None:
        """The longest sequence that the model takes, or None if it states no limit."""

    @property
    @abstractmethod
    def has_dropout(self) -> bool:
        """Whether a forward pass in training mode draws random numbers."""

    def autocast(self) -> AbstractContextManager[object]:
        if self.autocast_dtype == torch.float32:
            return nullcontext()
        return torch.autocast(self.device.type, self.autocast_dtype)

    @abstractmethod
    def decoding(self) -> Decoding:
        """The model as the generation engine runs it."""

    # Packs

    @property
    def shares_prefixes(self) -> bool:
        """Whether a prefix that several examples of a pack have in common is computed once."""
        return False

    def packs(self, examples: Sequence[Tokens], micro_batch_size: int, together: int = 1) -> Iterator[Pack]:
        """Micro-batches, on the host. Each run of `together` consecutive examples stays in one pack."""
        return self.packs_within(examples, self.spec.micro_batch_tokens(micro_batch_size), together)

    def packs_within(self, examples: Sequence[Tokens], budget: int, together: int = 1) -> Iterator[Pack]:
        """The same for a budget in tokens. Padded rows are exact in any causal model."""
        return padded(examples, budget, together)

    def placed(self, pack: Pack) -> Pack:
        """The pack on the model's device, and in one of few shapes if CUDA graphs are in use."""
        if self.filling:
            pack = self.filling(pack)
        return pack.to(self.device)

    def document_branches(self, is_boundary: np.ndarray) -> Branches:
        """`forward`'s `branches`, on the device, for rows of text whose documents begin at those places."""
        return to_device(document_branches(is_boundary, few_shapes=self.documents_in_one_call), self.device)

    # The output layer

    @property
    @abstractmethod
    def output_weight(self) -> Tensor: ...

    def trained_rows(self) -> TrainedRows | None:
        """The trained rows that replace some rows of a frozen `output_weight`."""
        return None

    def logits(self, hidden: Tensor) -> Tensor:
        """Scores of the real vocabulary, without its padding."""
        return F.linear(hidden, self.output_weight[: self.loss.vocab_size])

    @property
    def has_linear_head(self) -> bool:
        """Whether `logits` is just one product, so that the chunked loss can stand in for it."""
        return True

    def cross_entropy(self, hidden: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
        """The loss summed over the targets, in fp32."""
        if self.has_linear_head:
            return self.loss(hidden, self.output_weight, targets, smoothing, self.trained_rows())
        losses = partial(F.cross_entropy, reduction="none", label_smoothing=smoothing)
        return self._from_recomputed_logits(losses, hidden.flatten(0, -2), targets.flatten()).sum()

    def token_logprobs(self, hidden: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
        """Each target's log-probability, for a loss that is no plain sum. It holds one chunk's logits."""
        if self.has_linear_head and not (self.output_weight.requires_grad and torch.is_grad_enabled()):
            scaled = hidden if temperature == 1 else hidden / temperature  # which divides the logits
            return -self.loss.per_token(scaled, self.output_weight, targets, self.trained_rows())

        def logprobs(logits: Tensor, chunk_targets: Tensor) -> Tensor:
            return -F.cross_entropy(logits / temperature, chunk_targets, reduction="none")

        return self._from_recomputed_logits(logprobs, hidden.flatten(0, -2), targets.flatten()).view_as(
            targets
        )

    def logprobs_of_several(self, hidden: Tensor, tokens: Tensor) -> Tensor:
        """The log-probabilities of `tokens` (places, several)."""

        def logprobs(logits: Tensor, chunk_tokens: Tensor) -> Tensor:
            return logits.gather(1, chunk_tokens) - logits.logsumexp(dim=1, keepdim=True)

        return self._from_recomputed_logits(logprobs, hidden, tokens)

    def _from_recomputed_logits(
        self, reduce: Callable[[Tensor, Tensor], Tensor], hidden: Tensor, tokens: Tensor
    ) -> Tensor:
        """`reduce(logits, tokens)` for a chunk of places at a time. The backward pass computes them again."""

        def of_chunk(chunk_hidden: Tensor, chunk_tokens: Tensor) -> Tensor:
            return reduce(self.logits(chunk_hidden).float(), chunk_tokens)

        size = max(1, self.loss.chunk_tokens // 2)  # autograd holds about twice the tensors that `loss` does
        recomputed = partial(checkpoint, of_chunk, use_reentrant=False, preserve_rng_state=False)
        return torch.cat(
            [recomputed(*chunk) for chunk in zip(hidden.split(size), tokens.split(size), strict=True)]
        )

    def balanced(self, loss: Tensor, pack: Pack, weights: Callable[[], Tensor] | None = None) -> Tensor:
        """The loss of the pack that was just computed, with the gradient of any load-balancing loss.

        The load-balancing loss counts once for each target, or as often as `weights` gives for each.
        """
        return loss

    # Weights

    @abstractmethod
    def matrices(self) -> dict[nn.Parameter, list[int]]:
        """The trained matrices, each with the heights of the separate projections that are fused in it."""

    def logit_gains(self) -> list[str]:
        """The names of any trained weights that, scaled together, scale the logits."""
        return []

    def saved_name(self, parameter_name: str) -> str:
        """The key in `state_dict` for a name that `named_parameters` gives."""
        return parameter_name

    @abstractmethod
    def load_weights(self, state_dict: Mapping[str, Tensor]) -> None:
        """Load a checkpoint's weights, whose names start with `model.`."""

    def copied_weights(self) -> dict[str, Tensor]:
        """A copy of the trained weights on the host, as `load_weights` takes them."""
        weights = self.state_dict(prefix="model.")
        return {name: weight.to("cpu", copy=True) for name, weight in weights.items()}

    @contextmanager
    def with_weights(self, state_dict: Mapping[str, Tensor]) -> Iterator[None]:
        """Inside, the model has these weights. It gets its present ones back afterwards."""
        present = self.copied_weights()
        try:
            self.load_weights(state_dict)
            yield
        finally:
            self.load_weights(present)

    def as_base(self, *, untrained: bool = False) -> AbstractContextManager[object]:
        """Inside, the model is the one that it was fine-tuned from.

        Adapters are switched off. A model without any reads its base's weights again, unless the caller
        knows it to be still `untrained`.
        """
        if not untrained:
            raise NotImplementedError("This model was not fine-tuned from a base.")
        return nullcontext()

    # Fast paths and CUDA graphs

    def fast_paths(self) -> dict[str, str | None]:
        """For each of the model's fast paths, why it is off, or None. Later ones build on earlier ones."""
        return {}

    def switch(self, fast_path: str, why_off: str | None) -> None:
        """Turn a fast path off for that reason, or on if there is none."""
        raise KeyError(fast_path)

    def prepare_for_graphs(self, micro_batch_size: int | None, *, largest: bool = False) -> str | None:
        """Give micro-batches few shapes, or only the `largest`, or with None leave them as they come.

        Returns why the model cannot be recorded, if it cannot.
        """
        return None

    def use_tiles(self, tokens: int) -> None:
        """Compute the MLPs on that many tokens at a time, or with 0 on all at once."""
        if tokens:
            raise NotImplementedError("This model computes its MLPs whole.")

    def mode(self) -> Hashable:
        """Whatever changes the kernels of a forward pass, apart from its inputs."""
        return self.training

    # Several devices. The planner chooses no strategy for a model that lacks what the strategy calls.

    def read_weights_in_their_modules(self) -> None:
        """Give up any kernel that reads another module's weights, which ZeRO 3 would not have gathered."""

    def rebuilt(self, state_dict: Mapping[str, Tensor]) -> "CausalLM":
        """A new, whole model in eval mode, from the weights that were gathered from this one's shards."""
        raise NotImplementedError("This model saves only the weights that it trains.")

    def parallel_pairs(self) -> list[ParallelPair]:
        raise NotImplementedError("This model has no tensor parallelism.")

    def keep_stage(self, stage: int, stages: int) -> nn.Parameter | None:
        """Drop all but one stage of a pipeline. `forward` then takes the stage before's output as `hidden`.

        Returns the tied embedding, if this stage holds one of its two copies.
        """
        raise NotImplementedError("This model has no pipeline parallelism.")
