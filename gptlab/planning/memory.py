"""An estimate of a run's peak memory.

Tracing the real model would take seconds and cannot stand in for an absent card, so memory comes from
formulas. Tests hold them against the tensors that the real model keeps.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from gptlab.engine.execution import GATHERED_KEYS, Execution, checkpointed_layers
from gptlab.hardware.facts import CUDA_CONTEXT_BYTES, Hardware
from gptlab.model.shape import NF4_BLOCK, NF4_BYTES, ModelShape
from gptlab.optim.rules import BUNDLE_ELEMENTS, UpdateRule, rule_for
from gptlab.planning.layout import Layout
from gptlab.planning.settings import Memory
from gptlab.units import GIB, MIB

HEADROOM = 0.1  # the share of the capacity that is kept for fragmentation and for this estimate's error
# A CPU's allocator cannot reuse all that a step frees, and the process keeps it. So a CPU's estimate adds
# this share of a step's temporary tensors. In measured runs it then erred high, by under 30%.
CPU_MARGIN = 0.45
ZERO_BUCKET_ELEMENTS = 2**24
_CUBLAS_BYTES = 64 * MIB
_CPU_KERNELS_BYTES = 20 * MIB
_LATE_IMPORTS_BYTES = 64 * MIB  # a fine-tune imports peft and bitsandbytes after its plan is made
_VARYING_KERNELS_BYTES = 164 * MIB  # oneDNN builds 16-bit kernels for each size of micro-batch
_NCCL_BYTES, _GLOO_BYTES = 500 * MIB, 40 * MIB
_POOL_GAPS = 0.1  # an estimate: the share of the activations that CUDA graphs of other sizes cannot reuse


class WorkingBytes(NamedTuple):
    """What a step holds beyond the weights, the gradients and the optimizer's state."""

    activations: int
    loss: int
    peak: int  # it includes the other two
    blocks: int  # what all the blocks allocate in the forward pass, whether or not they keep it


def capacity_bytes(hardware: Hardware, cap_gb: float | None) -> int:
    """What the run's peak may reach. Free memory is read once the process has started."""
    if hardware.kind == "cuda":
        free, context_bytes = hardware.free_bytes, CUDA_CONTEXT_BYTES
    else:
        free, context_bytes = hardware.free_bytes + hardware.resident_bytes, 0
    return free if cap_gb is None else max(0, min(free, int(cap_gb * GIB) - context_bytes))


def loss_chunk_tokens(shape: ModelShape, hardware: Hardware, capacity: int) -> int:
    """Larger chunks re-read the output layer less often. A CPU gains more from chunks that stay in cache.

    On an H100, chunks of 8,192 tokens are much faster than those of 2,048, and as fast as those of 16,384.
    """
    logits = 2**22 if hardware.kind == "cpu" else min(2**29, capacity // 160)
    return 2 ** (max(256, logits // shape.padded_vocab_size).bit_length() - 1)


def checkpoint_bytes(shape: ModelShape, optimizer: str) -> int:
    return shape.trained_bytes + rule_for(optimizer).state_bytes(shape.trained_bytes, shape.matrix_parameters)


def frozen_bytes(shape: ModelShape, run: Execution) -> int:
    """The bytes on the device of the weights that are not trained."""
    if shape.trains_all_weights:
        return 0
    unquantized = shape.parameters - shape.quantized_parameters
    if unquantized and run.offload_activations and not shape.tied:  # the embedding then stays in the host
        unquantized -= shape.vocab_size * shape.d_model
    experts = shape.quantized_expert_parameters  # whose scales are not quantized in turn
    quantized = NF4_BYTES * (shape.quantized_parameters - experts) + experts * (
        0.5 + run.value_bytes / NF4_BLOCK
    )
    return int(quantized) + run.value_bytes * unquantized


def offloaded_input_bytes(shape: ModelShape, run: Execution) -> int:
    """What the checkpointed layers' inputs take in the host, which pins memory in powers of two."""
    if not run.offload_activations:
        return 0
    one_input = shape.micro_batch_tokens(run.micro_batch_size) * shape.d_model * shape.residual_bytes(run)
    return checkpointed_layers(run.gradient_checkpointing, shape.n_layer) * 2 ** (one_input - 1).bit_length()


def peak_memory(
    shape: ModelShape,
    hardware: Hardware,
    run: Execution,
    rule: UpdateRule,
    layout: Layout,
    *,
    task_bytes: int = 0,
    token_bytes: int = 0,
) -> Memory:
    """The peak of the rank that holds the most."""
    cuda = hardware.kind == "cuda"
    if not layout.holds_whole_model:
        shape = shape.sharded()
    state = rule.state_bytes(shape.trained_bytes, shape.matrix_parameters)
    working = working_bytes(shape, run, hardware.kind, _update_bytes(shape, run, rule))
    memory = Memory(
        weights=frozen_bytes(shape, run) + shape.trained_bytes,
        gradients=shape.trained_bytes,
        optimizer=0 if run.offload and cuda else state,
        activations=working.activations,
        loss=working.loss,
        workspace=working.peak - working.activations - working.loss + task_bytes,
        tokens=token_bytes,
        runtime=_runtime_bytes(shape, hardware, run),
        margin=int(CPU_MARGIN * (working.blocks + working.peak)) if hardware.kind == "cpu" else 0,
    )
    return memory if layout.strategy == "single" else _on_one_rank(memory, shape, run, layout, cuda=cuda)


def _runtime_bytes(shape: ModelShape, hardware: Hardware, run: Execution) -> int:
    """What Python and the libraries hold in the memory that the plan is for."""
    if hardware.kind == "cuda":
        return _CUBLAS_BYTES
    held = hardware.resident_bytes + (155 if run.compile else 45) * MIB
    if hardware.kind == "cpu":
        held += _CPU_KERNELS_BYTES
        if shape.workload.varying_batches:
            held += _LATE_IMPORTS_BYTES
            if run.value_bytes == 2:
                held += _VARYING_KERNELS_BYTES
    return held


def working_bytes(shape: ModelShape, run: Execution, device: str, update_bytes: int) -> WorkingBytes:
    """`update_bytes` is what the optimizer's step works with, once the activations are freed."""
    tokens = shape.micro_batch_tokens(run.micro_batch_size)
    block = tokens * shape.block_bytes_per_token(run, device)
    if shape.trains_all_weights and run.value_bytes == 2:  # autocast's 16-bit copy of the block's weights
        block += 2 * shape.matrix_parameters // shape.n_layer
    block += run.value_bytes * shape.expert_adapter_values // shape.n_layer
    all_blocks, tile = shape.n_layer * block, 0
    if 0 < run.mlp_tile_tokens < tokens:
        block -= tokens * shape.mlp_bytes_per_token(run)
        tile = run.mlp_tile_tokens * shape.mlp_bytes_per_token(run)
    block_input = 0 if run.offload_activations else tokens * shape.d_model * shape.residual_bytes(run)
    checkpointed = checkpointed_layers(run.gradient_checkpointing, shape.n_layer)
    activations = checkpointed * block_input + (shape.n_layer - checkpointed) * block
    activations += 8 * tokens * shape.n_layer * shape.balanced_experts  # the routers' logits and softmax

    # A chunk of logits has two fp32 tensors, or one and two of 16 bits. So has a trained output layer.
    plain_loss = 8 * shape.logit_width * min(tokens, run.loss_chunk_tokens)
    if shape.trains_all_weights:
        plain_loss += 8 * shape.logit_width * shape.d_model
    plain_loss += 8 * tokens * shape.token_rows  # their logits and the gradient, for every target at once
    loss = shape.loss_bytes(run, plain_loss)

    # The backward pass works with about half of what a block keeps. A block that is run again takes the room
    # of a later block that was kept, so it needs more only if every block is checkpointed.
    backward = int(block * (1.5 if checkpointed == shape.n_layer else 0.5))
    if tile:  # a block then keeps so little that attention's backward pass can need more than a tile's
        working = max(2 * tile + block // 2, tokens * _attention_backward_bytes(shape, run))
        backward = working + (block if checkpointed == shape.n_layer else 0)
    peak = activations + max(loss, backward)
    if shape.trains_all_weights:  # the update of adapters is too small to count
        peak = max(peak, update_bytes)
    peak += _scratch_bytes(shape, run, device)

    validation = plain_loss + (block + tile) // 2
    if run.cuda_graphs:  # a graph keeps its memory between steps, so validation needs more beside it
        peak += validation
        if shape.workload.varying_batches:
            peak += int(_POOL_GAPS * activations)
    elif not shape.workload.varying_batches:  # a compiled step on windows can hold less than their validation
        peak = max(peak, validation)
    return WorkingBytes(activations, loss, peak, all_blocks)


def _attention_backward_bytes(shape: ModelShape, run: Execution) -> int:
    """For a token. FlashAttention sums the queries' gradient in fp32, and the others' by query head."""
    heads_width = shape.n_head * shape.head_dim
    gradients = run.value_bytes * (shape.d_model + heads_width + shape.qkv_width)
    freed = 2 * run.value_bytes * shape.d_model  # what the MLP's norm kept
    return gradients + (4 + 2 * run.value_bytes) * heads_width - freed


def _scratch_bytes(shape: ModelShape, run: Execution, device: str) -> int:
    """Tensors that a pass holds once, however many blocks it has."""
    size, scratch = run.value_bytes, 0
    if shape.quantized_parameters:  # one matrix at a time is dequantized
        scratch += size * shape.d_model * (shape.up_width if shape.fused_layers else shape.d_mlp)
    if shape.quantized_expert_parameters or (shape.trains_all_weights and size == 2):
        scratch += int(1.1 * size * shape.largest_stack)  # it is dequantized, beside its scales, or cast
    if shape.fused_layers and not shape.trains_all_weights:
        scratch += int(1.5 * size * (shape.trained_bytes // 4))  # joined adapters: B is padded with zeros
    if shape.workload.saved_share and device == "cuda":  # one block's keys and values are gathered
        tokens = shape.micro_batch_tokens(run.micro_batch_size)
        scratch += 4 * size * GATHERED_KEYS * tokens * shape.n_kv_head * shape.head_dim
        if shape.hybrid:  # so are the inputs of its delta rule
            scratch += GATHERED_KEYS * tokens * shape.hybrid.delta_rule_bytes(size)
    return scratch


def _update_bytes(shape: ModelShape, run: Execution, rule: UpdateRule) -> int:
    workspace = rule.workspace_bytes(shape.matrix_parameters)
    if not (run.offload or rule.eight_bit):
        return workspace
    largest = max(shape.padded_vocab_size, shape.up_width) * shape.d_model  # no bundle cuts a matrix
    return max(workspace, 10 * max(largest, min(BUNDLE_ELEMENTS, shape.matrix_parameters)))


def _on_one_rank(whole: Memory, shape: ModelShape, run: Execution, layout: Layout, *, cuda: bool) -> Memory:
    """`whole` is what one device would need alone."""
    # Tensor and pipeline parallelism divide the blocks, and leave the embedding whole.
    embedding_bytes = 4 * shape.padded_vocab_size * shape.d_model
    in_blocks = min(1.0, 4 * shape.matrix_parameters / shape.trained_bytes)
    stage_share = math.ceil(shape.n_layer / layout.pipeline) / shape.n_layer
    weight_share = 1 - in_blocks + in_blocks * stage_share / layout.tensor

    extra, weights = 0.0, whole.weights
    if layout.weight_shards > 1:  # the embedding and two blocks are whole at a time, with their gradients
        extra = 3 * (embedding_bytes + 2 * weights * in_blocks / shape.n_layer / layout.tensor)
    if layout.strategy == "deepspeed":
        weights = max(weights, 4 * shape.parameters)  # it holds frozen weights in fp32 too
        if not (run.offload and cuda):  # the master copy of its shard
            extra += whole.gradients / layout.state_shards
        extra += 3 * min(4 * ZERO_BUCKET_ELEMENTS, whole.gradients)  # the buckets in flight
    # Under 1F1B the first stage holds a micro-batch for each stage, so activations don't shrink.
    # Under tensor parallelism the residual stream and the norms, about a third, are on every rank.
    activation_share = 1 if run.gradient_checkpointing == 1 else 1 / 3 + 2 / 3 / layout.tensor
    return replace(
        whole,
        weights=int(weights * weight_share / layout.weight_shards),
        gradients=int(whole.gradients * weight_share / layout.state_shards),
        optimizer=int(whole.optimizer * weight_share / layout.state_shards),
        activations=int(whole.activations * activation_share),
        workspace=whole.workspace + int(extra),
        runtime=whole.runtime + (_NCCL_BYTES if cuda else _GLOO_BYTES),
    )
