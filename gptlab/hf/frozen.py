"""A base that is loaded to be asked, and not to be trained."""

from pathlib import Path

from gptlab.config.schema import LoraConfig, Method, Precision
from gptlab.data.cache import content_digest
from gptlab.engine.causal_lm import DTYPES, CausalLM
from gptlab.hf.adapters import add_adapters
from gptlab.hf.base import Base
from gptlab.hf.layers import text_part
from gptlab.hf.weights import load_weights


def load_base(base: Base, device: str, precision: Precision, method: Method = "lora") -> CausalLM:
    """A base that is ready to generate, with any adapter that it comes with."""
    from gptlab.hf.model import HFModel  # it brings torch's compiler

    network = text_part(load_weights(base, method, DTYPES["fp32" if method == "full" else precision], device))
    if base.adapter:
        add_adapters(network, base, LoraConfig())
    return HFModel(network).eval()


def base_identity(base: Base) -> str:
    """A text that changes whenever `load_base` may give other weights."""
    adapter_files = sorted(Path(base.adapter_place).glob("adapter_*")) if base.adapter_place else []
    return f"{base.identity()} {content_digest(adapter_files)}"
