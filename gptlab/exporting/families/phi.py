"""Phi-2, and Phi-3 to Phi-4."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gptlab.exporting.families.family import (
    TANH_GELU,
    Family,
    NotCovered,
)

if TYPE_CHECKING:
    from gguf import GGUFWriter
    from transformers import PreTrainedConfig


def _describe_phi2(_: GGUFWriter, config: PreTrainedConfig) -> None:
    if config.qk_layernorm or config.tie_word_embeddings:
        raise NotCovered("llama.cpp's Phi-2 has neither norms on its queries nor tied embeddings")


PHI_2 = Family("phi2", _describe_phi2, TANH_GELU)
PHI_3 = Family("phi3", lambda writer, _: writer.add_sliding_window(0), scalings=("default", "longrope"))
