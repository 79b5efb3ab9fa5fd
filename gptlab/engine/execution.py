"""`Execution`: the plan's choices of how a step is computed."""

import math
from dataclasses import dataclass, replace
from typing import Literal, Self

from gptlab.config.schema import CompileMode, Precision
from gptlab.files import Serializer

AttentionKernel = Literal["fastest", "ungrouped", "fp32"]

GATHERED_KEYS = 8  # the most keys that attention may gather for each token of a micro-batch
KEPT_KEYS = 2  # up to this many are kept for the backward pass, and more are gathered again
CHUNK_TOKENS = 64  # that the gated delta rule takes at a time
TILE_TOKENS = (8192, 4096, 2048, 1024)  # the sizes that are tried; smaller tiles would leave a GPU idle


@dataclass(frozen=True, kw_only=True)
class Execution:
    """How a step is computed. None of it changes what is learned, beyond rounding."""

    precision: Precision
    micro_batch_size: int  # in sequences
    compile: CompileMode | Literal[False]
    cuda_graphs: bool = False
    gradient_checkpointing: float = False  # the share of the layers; True is all
    offload: bool = False  # of the optimizer's state
    offload_activations: bool = False  # of the checkpointed layers' inputs, and of a frozen embedding
    mlp_tile_tokens: int = 0  # an MLP takes this many tokens at a time; 0 is all
    attention: AttentionKernel = "fastest"
    masked: bool = False  # whether attention stops at the boundaries of documents
    loss_chunk_tokens: int = 1024
    deterministic: bool = False
    onednn: bool = False  # for fp32 products
    cpu_forms: bool = False  # whether the GPT uses the forms in `model/cpu.py`
    fp8: bool = False  # for the blocks' products, with all else in `precision`

    @property
    def precision_name(self) -> str:
        return "fp8" if self.fp8 else self.precision

    @property
    def value_bytes(self) -> int:
        return 4 if self.precision == "fp32" else 2

    @property
    def hidden_bytes(self) -> int:
        return 2 if self.precision == "bf16" else 4

    def lighter(self, tileable_tokens: int = 0) -> Self | None:
        """The settings to try next after running out of memory, or None if there are none left.

        `tileable_tokens` are those of one sequence, if the model can compute its MLPs in tiles.
        """
        if self.micro_batch_size > 1:
            return replace(self, micro_batch_size=self.micro_batch_size // 2, cuda_graphs=False)
        if self.cuda_graphs:
            return replace(self, cuda_graphs=False)
        if self.gradient_checkpointing < 1:
            return replace(self, gradient_checkpointing=True)
        at_once = min(tileable_tokens, self.mlp_tile_tokens or tileable_tokens)
        tile = next((tokens for tokens in TILE_TOKENS if tokens < at_once), None)
        return replace(self, mlp_tile_tokens=tile) if tile else None


def checkpointed_layers(share: float, layers: int) -> int:
    """How many of the first layers gradient checkpointing covers."""
    return math.ceil(share * layers - 1e-6)


EXECUTION = Serializer(
    Execution,
    "precision batch_size:micro_batch_size compile cuda_graphs recompute:gradient_checkpointing offload "
    "offload_activations mlp_tile:mlp_tile_tokens attention masked loss_chunk_tokens deterministic onednn "
    "cpu_forms fp8",
)
