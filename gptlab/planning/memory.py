"""An estimate of a run's peak memory, from the tensors that a step holds.

Tracing the real model would take seconds and cannot stand in for an absent card, so these are formulas.
Tests hold each against the tensors that the real model and optimizer keep.
"""

from gptlab.hardware.facts import CUDA_CONTEXT_BYTES, Hardware
from gptlab.model.base_shape import BaseShape
from gptlab.model.shape import GPTShape
from gptlab.optim.muon import STACK_ELEMENTS
from gptlab.optim.states import BUNDLE_ELEMENTS, QUANTISATION_BLOCK
from gptlab.planning import base_memory
from gptlab.planning.settings import Execution, Memory
from gptlab.units import GIB, MIB

HEADROOM = 0.1  # of the capacity, for fragmentation and for this estimate's error
_OWN_PAGES_BYTES = 32 * MIB
_TUNING_LIBRARIES_BYTES = 100 * MIB  # peft and bitsandbytes, which are imported after the plan is made


def capacity_bytes(hardware: Hardware, cap_gb: float | None) -> int:
    """What the run's peak may reach. Free memory is read once the process has started."""
    cuda = hardware.kind == "cuda"
    free = hardware.free_bytes + (0 if cuda else hardware.resident_bytes)
    return free if cap_gb is None else max(0, min(free, int(cap_gb * GIB) - CUDA_CONTEXT_BYTES * cuda))


def loss_chunk_tokens(shape: GPTShape, hardware: Hardware, capacity: int) -> int:
    """Larger chunks re-read the output layer less often. A CPU gains more from chunks that stay in cache."""
    logits = 2**22 if hardware.kind == "cpu" else min(2**29, capacity // 160)
    return 2 ** (max(256, logits // shape.padded_vocab_size).bit_length() - 1)


def weight_bytes(shape: GPTShape) -> int:
    """Of the weights that are trained."""
    if isinstance(shape, BaseShape):
        return 4 * shape.trainable_parameters
    return 4 * (
        shape.parameters + (2 - shape.tied) * (shape.padded_vocab_size - shape.vocab_size) * shape.d_model
    )


def moment_bytes(shape: GPTShape, optimizer: str) -> int:
    if optimizer == "adamw8bit":
        return int(weight_bytes(shape) / 2 * (1 + 4 / QUANTISATION_BLOCK))
    return 2 * weight_bytes(shape) - (4 * shape.matrix_parameters if optimizer == "muon" else 0)


def checkpoint_bytes(shape: GPTShape, optimizer: str) -> int:
    return weight_bytes(shape) + moment_bytes(shape, optimizer)


def estimate(shape: GPTShape, hardware: Hardware, run: Execution, optimizer: str) -> Memory:
    if isinstance(shape, BaseShape):
        return _estimate_tuning(shape, hardware, run, optimizer)
    size = 4 if run.precision == "fp32" else 2
    tokens = run.batch_size * shape.context
    embedding = shape.padded_vocab_size * shape.d_model

    cast_weights = 2 * shape.matrix_parameters // shape.n_layer if size == 2 else 0
    layer = tokens * layer_bytes_per_token(shape, hardware, run) + cast_weights
    kept = shape.n_layer * (tokens * _stream_size(run) * shape.d_model if run.recompute else layer)
    chunk_logits = min(tokens, run.loss_chunk_tokens) * shape.padded_vocab_size
    plain_loss = 8 * (chunk_logits + embedding)  # each has two fp32 tensors, or one and two of 16 bits
    loss = plain_loss - (4 * chunk_logits if run.compile else 0) + tokens * shape.d_model * (8 + 2 * size)
    backward = int(layer * (1.5 if run.recompute else 0.5))
    training = kept + max(loss, backward)

    update, validation = _update_bytes(shape, run, optimizer), plain_loss + layer // 2
    # A CUDA graph keeps its memory between steps, so what runs outside it needs its own.
    working = max(training, update) + validation if run.cuda_graphs else max(training, update, validation)
    if hardware.kind == "cpu":
        working = _with_gaps(shape, run, kept=kept, layer=layer, loss=loss, update=update)
    return _with_state(shape, hardware, run, optimizer, kept=kept, loss=loss, working=working)


def _estimate_tuning(shape: BaseShape, hardware: Hardware, run: Execution, optimizer: str) -> Memory:
    layer, loss = base_memory.layer_bytes(shape, hardware, run), base_memory.loss_bytes(shape, run)
    kept = shape.n_layer * (4 * shape.pass_tokens(run.batch_size) * shape.d_model if run.recompute else layer)
    update = _update_bytes(shape, run, optimizer) if shape.method == "full" else 0
    working = max(update, kept + max(loss, int(layer * (1.5 if run.recompute else 0.5))))
    if hardware.kind == "cpu":
        working = (
            _with_gaps(shape, run, kept=kept, layer=layer, loss=loss, update=update) + _TUNING_LIBRARIES_BYTES
        )
    return _with_state(shape, hardware, run, optimizer, kept=kept, loss=loss, working=working)


def _with_state(
    shape: GPTShape,
    hardware: Hardware,
    run: Execution,
    optimizer: str,
    *,
    kept: int,
    loss: int,
    working: int,
) -> Memory:
    frozen = base_memory.frozen_bytes(shape, run) if isinstance(shape, BaseShape) else 0
    return Memory(
        weights=frozen + weight_bytes(shape),
        gradients=weight_bytes(shape),
        optimizer=0 if run.offload and hardware.kind == "cuda" else moment_bytes(shape, optimizer),
        activations=kept,
        loss=loss,
        workspace=working - kept - loss,
        runtime=_runtime_bytes(hardware, run),
    )


def layer_bytes_per_token(shape: GPTShape, hardware: Hardware, run: Execution) -> int:
    """What one block keeps for its backward pass."""
    size, cpu = 4 if run.precision == "fp32" else 2, hardware.kind == "cpu"
    attention_size = 4 if run.attention == "fp32" else size
    width, queries_and_keys = shape.d_model, (shape.n_head + shape.n_kv_head) * shape.head_dim
    kept = 2 * width * (_stream_size(run) + size)  # each norm's input and output
    kept += attention_size * (shape.qkv_width + width) + size * (shape.up_width + shape.d_mlp)
    kept += size * width * (attention_size > size)  # attention's output, narrowed again
    if shape.arch == "modern":
        # The unrotated ones share a tensor with the values, and stay unless attention copies those.
        copied = attention_size > size or (run.cpu_forms and shape.dropout > 0)
        kept += size * queries_and_keys * (not copied)
        kept += size * shape.d_mlp * (not run.compile)
        kept += size * queries_and_keys * shape.qk_norm * (not run.compile)
    if run.masked:
        kept += attention_size * shape.context
    if shape.dropout:
        kept += 2 * width * (size if cpu else 1)
        if hardware.kind != "cuda":  # only CUDA's kernels drop attention weights without storing them
            kept += 12 * shape.n_head * shape.context - 4 * width * (attention_size > size)
    return kept


def _with_gaps(shape: GPTShape, run: Execution, *, kept: int, layer: int, loss: int, update: int) -> int:
    """A process stays resident in the gaps that freed tensors leave in the C library's heap.

    The factors were fitted on glibc, which gives a tensor from 32 MiB up its own pages, and so no gaps.
    """
    tokens = shape.pass_tokens(run.batch_size)
    in_heap = sum(4 * tokens * width < _OWN_PAGES_BYTES for width in (shape.d_model, shape.d_mlp)) / 2
    scores = 12 * tokens * shape.n_head * shape.context * (shape.dropout > 0)
    if 3 * _OWN_PAGES_BYTES <= scores < layer:
        in_heap *= 1 - scores / layer
    passing = layer * (0.5 + in_heap * (1.9 if shape.arch == "modern" else 1.0))
    logits = 4 * min(tokens, run.loss_chunk_tokens) * shape.padded_vocab_size
    at_once = loss + passing if logits >= _OWN_PAGES_BYTES else max(loss, passing)  # they fill no gaps
    training = kept * (1 + 0.2 * in_heap) + layer * (1 + 0.7 * in_heap) * run.recompute + at_once
    return int(max(training, update) + 0.7 * min(training, update))


def _update_bytes(shape: GPTShape, run: Execution, optimizer: str) -> int:
    stacks = 20 * min(STACK_ELEMENTS, shape.matrix_parameters) if optimizer == "muon" else 0
    if not (run.offload or optimizer == "adamw8bit"):
        return stacks
    largest = max(shape.padded_vocab_size, shape.up_width) * shape.d_model  # is never cut into bundles
    return max(stacks, 10 * max(largest, min(BUNDLE_ELEMENTS, shape.matrix_parameters)))


def _stream_size(run: Execution) -> int:
    return 2 if run.precision == "bf16" else 4


def _runtime_bytes(hardware: Hardware, run: Execution) -> int:
    """cuBLAS's workspaces on a GPU; Python and the libraries on a CPU."""
    if hardware.kind == "cuda":
        return 64 * MIB
    return hardware.resident_bytes + (155 if run.compile else 45) * MIB
