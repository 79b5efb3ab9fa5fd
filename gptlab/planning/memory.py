"""An estimate of a run's peak memory: the model's own account, the optimizer's, and one rank's share."""

from dataclasses import replace

from gptlab.hardware.facts import CUDA_CONTEXT_BYTES, Hardware
from gptlab.model.spec import Execution, ModelSpec
from gptlab.optim.rules import BUNDLE_ELEMENTS, rule_for
from gptlab.planning.layout import Layout
from gptlab.planning.settings import Memory
from gptlab.units import GIB, MIB

HEADROOM = 0.1  # of the capacity, for fragmentation and for this estimate's error
ZERO_BUCKET_ELEMENTS = 2**24
_COMMUNICATOR_BYTES = {True: 500 * MIB, False: 40 * MIB}  # NCCL's buffers; gloo and its Python modules


def capacity_bytes(hardware: Hardware, cap_gb: float | None) -> int:
    """What the run's peak may reach. Free memory is read once the process has started."""
    cuda = hardware.kind == "cuda"
    free = hardware.free_bytes + (0 if cuda else hardware.resident_bytes)
    return free if cap_gb is None else max(0, min(free, int(cap_gb * GIB) - CUDA_CONTEXT_BYTES * cuda))


def loss_chunk_tokens(shape: ModelSpec, hardware: Hardware, capacity: int) -> int:
    """Larger chunks re-read the output layer less often. A CPU gains more from chunks that stay in cache."""
    logits = 2**22 if hardware.kind == "cpu" else min(2**29, capacity // 160)
    return 2 ** (max(256, logits // shape.padded_vocab_size).bit_length() - 1)


def state_bytes(shape: ModelSpec, optimizer: str) -> int:
    return rule_for(optimizer).state_bytes(shape.trained_bytes, shape.matrix_parameters)


def checkpoint_bytes(shape: ModelSpec, optimizer: str) -> int:
    return shape.trained_bytes + state_bytes(shape, optimizer)


def estimate(shape: ModelSpec, hardware: Hardware, run: Execution, optimizer: str) -> Memory:
    """On one device."""
    rule, cuda = rule_for(optimizer), hardware.kind == "cuda"
    update = rule.workspace_bytes(shape.matrix_parameters)
    if run.offload or rule.eight_bit:
        largest = max(shape.padded_vocab_size, shape.up_width) * shape.d_model  # is never cut into bundles
        update = max(update, 10 * max(largest, min(BUNDLE_ELEMENTS, shape.matrix_parameters)))
    activations, loss, peak = shape.working_bytes(run, hardware.kind, update)
    return Memory(
        weights=shape.frozen_bytes(run) + shape.trained_bytes,
        gradients=shape.trained_bytes,
        optimizer=0 if run.offload and cuda else state_bytes(shape, optimizer),
        activations=activations,
        loss=loss,
        workspace=peak - activations - loss,
        # cuBLAS's workspaces on a GPU; Python and the libraries on a CPU.
        runtime=64 * MIB if cuda else hardware.resident_bytes + (155 if run.compile else 45) * MIB,
    )


def on_one_rank(whole: Memory, shape: ModelSpec, run: Execution, layout: Layout, *, cuda: bool) -> Memory:
    """Of the rank that holds the most."""
    if layout.strategy == "single":
        return whole
    # Tensor and pipeline parallelism divide the blocks, and leave the embedding whole.
    embedding_bytes = 4 * shape.padded_vocab_size * shape.d_model
    in_blocks = min(1.0, 4 * shape.matrix_parameters / shape.trained_bytes)
    stage_share = -(-shape.n_layer // layout.pipeline) / shape.n_layer
    own = 1 - in_blocks + in_blocks * stage_share / layout.tensor

    extra, weights = 0.0, whole.weights
    if layout.weight_shards > 1:  # the embedding and two blocks are whole at a time, with their gradients
        extra = 3 * (embedding_bytes + 2 * whole.weights * in_blocks / shape.n_layer / layout.tensor)
    if layout.strategy == "deepspeed":  # it keeps a master copy of its shard, and buckets in flight
        weights = max(weights, 4 * shape.parameters)  # and a frozen base in fp32
        extra += (not (run.offload and cuda)) * whole.gradients / layout.state_shards
        extra += 3 * min(4 * ZERO_BUCKET_ELEMENTS, whole.gradients)
    # Under 1F1B the first stage holds a micro-batch for each stage, so activations don't shrink.
    # Under tensor parallelism the residual stream and the norms, about a third, are on every rank.
    activations = whole.activations * (1 if run.gradient_checkpointing else 1 / 3 + 2 / 3 / layout.tensor)
    return replace(
        whole,
        weights=int(weights * own / layout.weight_shards),
        gradients=int(whole.gradients * own / layout.state_shards),
        optimizer=int(whole.optimizer * own / layout.state_shards),
        activations=int(activations),
        workspace=whole.workspace + int(extra),
        runtime=whole.runtime + _COMMUNICATOR_BYTES[cuda],
    )
