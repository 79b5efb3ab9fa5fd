"""`Route`: how a transformers model is called, and which attention kernel its layers then use."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from gptlab.data.examples.packing import Branches
from gptlab.engine import attention
from gptlab.engine.attention import Kernel
from gptlab.engine.changed_scores import ScoreChanges
from gptlab.engine.delta_rule import SequenceKernel
from gptlab.engine.mixing import PackedMixing
from gptlab.extras import library


@dataclass(frozen=True)
class Route:
    attention: str  # the attention function's name in transformers
    kernel: Kernel | None = None  # if that function is one of gptlab's
    packs: bool = False  # examples go into one row, and are otherwise padded
    shares: bool = False  # shared prefixes are computed once
    is_hybrid: bool = False  # its convolutions and recurrences are told of the examples in a pack too
    delta_kernel: SequenceKernel | None = None  # for those recurrences, in place of the plain code
    # Whether its logits are known to be one matrix product, scaled and capped as below. If not, it runs its
    # own output layer, and what it returns as hidden states are the logits already.
    plain_head: bool = False
    logit_scale: float = 1.0  # Granite's
    logit_cap: float | None = None  # Gemma's
    has_dropout: bool = False

    @property
    def is_variable_length(self) -> bool:
        """Whether the kernel takes a pack in one call, for which it gathers the keys of shared prefixes."""
        return self.kernel in (attention.variable_length, attention.variable_length_efficient)

    def inputs(self, ids: Tensor, positions: Tensor | None, branches: Branches | None) -> dict[str, Any]:
        """The keyword arguments of the network's forward pass."""
        inputs: dict[str, Any] = {"input_ids": ids, "use_cache": False}
        if self.packs:  # transformers' own kernels find the examples where the positions start again
            inputs["position_ids"] = positions
        if self.packs and self.kernel:
            inputs["branches"] = branches
        if self.is_hybrid and branches:
            inputs["mixing"] = PackedMixing(branches, ids.size(1), self.delta_kernel)
        return inputs


def soft_capped(logits: Tensor, cap: float | None) -> Tensor:
    return (logits / cap).tanh() * cap if cap else logits


def register(kernel: Kernel) -> str:
    """Make a kernel one of transformers' attention functions, and return its name there."""

    def attend(
        _layer: object,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None = None,
        dropout: float = 0.0,
        scaling: float | None = None,
        sliding_window: int | None = None,
        branches: Branches | None = None,
        softcap: float | None = None,
        s_aux: Tensor | None = None,  # the sinks
        **others: Any,
    ) -> tuple[Tensor, None]:
        if attention_mask is not None or others.get("position_bias") is not None:
            raise NotImplementedError("this model adds a bias to its attention scores")
        changes = None if softcap is None and s_aux is None else ScoreChanges(softcap, s_aux)
        query, key = query.to(value.dtype), key.to(value.dtype)  # rotary positions may have upcast them
        return kernel(query, key, value, branches, dropout, scaling, sliding_window, changes), None

    name = f"gptlab_{kernel.__name__}"
    library("transformers").AttentionInterface.register(name, attend)
    return name
