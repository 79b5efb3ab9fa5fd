"""Estimates for a frozen model that only reads and writes, as a teacher does."""

from gptlab.config.schema import Precision
from gptlab.hardware.facts import Hardware
from gptlab.model.shape import NF4_BYTES, ModelShape
from gptlab.planning.speed import memory_bandwidth
from gptlab.units import MIB

_WORKSPACE_BYTES = 256 * MIB  # a prefill's activations, a chunk of logits, and the allocator's slack
_LEAST_CACHED_TOKENS = 4096
_SHARE_OF_PEAK = 0.35
_USUAL_ROWS = 48  # that are being written at a time, as a mean over a job
_CPU_BYTES_PER_SECOND = 1.5e10


def _weight_bytes(shape: ModelShape, precision: Precision) -> float:
    value_bytes = 4 if precision == "fp32" else 2
    return NF4_BYTES * shape.quantized_parameters + value_bytes * (
        shape.parameters - shape.quantized_parameters
    )


def answering_bytes(shape: ModelShape, hardware: Hardware, precision: Precision) -> int:
    """The least that it needs. The engine takes more for its KV cache if there is more."""
    kv_cache = shape.kv_cache_bytes(_LEAST_CACHED_TOKENS, 4 if precision == "fp32" else 2)
    resident = 0 if hardware.kind == "cuda" else hardware.resident_bytes
    return int(_weight_bytes(shape, precision)) + kv_cache + _WORKSPACE_BYTES + resident


def answering_seconds(
    shape: ModelShape,
    hardware: Hardware,
    precision: Precision,
    read_tokens: float,
    written_tokens: float,
    answers: int,
) -> float:
    """Every token passes the matrices, and every decoding step reads all the weights."""
    weights = shape.matrix_parameters + shape.active_expert_parameters + shape.vocab_size * shape.d_model
    arithmetic = 2 * weights * (read_tokens + written_tokens) / (_SHARE_OF_PEAK * hardware.peak_flops)
    steps = written_tokens / max(1, min(answers, _USUAL_ROWS))
    bandwidth = _CPU_BYTES_PER_SECOND if hardware.kind == "cpu" else memory_bandwidth(hardware)
    return arithmetic + steps * _weight_bytes(shape, precision) / bandwidth
