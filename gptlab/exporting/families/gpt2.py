"""GPT-2, whose blocks' matrices transformers holds as (in, out)."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor

from gptlab.exporting.families.family import (
    TANH_GELU,
    Family,
)

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def _transposed(_: PreTrainedConfig, name: str, tensor: Tensor) -> Tensor:
    return tensor.t() if name.startswith("h.") else tensor


GPT_2 = Family("gpt2", activations=TANH_GELU, values=_transposed)
