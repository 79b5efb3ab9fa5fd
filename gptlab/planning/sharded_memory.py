"""What one rank holds of a run's memory, when the model is spread over several."""

from dataclasses import replace

from gptlab.model.shape import GPTShape
from gptlab.planning.layout import Layout
from gptlab.planning.memory import weight_bytes
from gptlab.planning.settings import Execution, Memory
from gptlab.units import MIB

_COMMUNICATOR_BYTES = {True: 500 * MIB, False: 40 * MIB}  # NCCL's buffers; gloo and its Python modules
ZERO_BUCKET_ELEMENTS = 2**24


def on_one_rank(whole: Memory, shape: GPTShape, run: Execution, layout: Layout, *, cuda: bool) -> Memory:
    """Of the rank that holds the most."""
    if layout.strategy == "single":
        return whole
    # Tensor and pipeline parallelism divide the blocks, and leave the embedding whole.
    embedding_bytes = 4 * shape.padded_vocab_size * shape.d_model
    in_blocks = min(1.0, 4 * shape.matrix_parameters / weight_bytes(shape))
    stage_share = -(-shape.n_layer // layout.pipeline) / shape.n_layer
    own = 1 - in_blocks + in_blocks * stage_share / layout.tensor

    extra, weights = 0.0, whole.weights
    if layout.weight_shards > 1:  # the embedding and two blocks are whole at a time, with their gradients
        extra = 3 * (embedding_bytes + 2 * whole.weights * in_blocks / shape.n_layer / layout.tensor)
    if layout.strategy == "deepspeed":  # it keeps a master copy of its shard, and buckets in flight
        weights = max(weights, 4 * shape.parameters)  # and a frozen base in fp32
        extra += (not (run.offload and cuda)) * whole.gradients / layout.state_shards
        extra += 3 * min(4 * ZERO_BUCKET_ELEMENTS, whole.gradients)
    # Under 1F1B the first stage holds a pass for each stage, so activations don't shrink with the stages.
    # Under tensor parallelism the residual stream and the norms, about a third, are on every rank.
    activations = whole.activations * (1 if run.recompute else 1 / 3 + 2 / 3 / layout.tensor)
    return replace(
        whole,
        weights=int(weights * own / layout.weight_shards),
        gradients=int(whole.gradients * own / layout.state_shards),
        optimizer=int(whole.optimizer * own / layout.state_shards),
        activations=int(activations),
        workspace=whole.workspace + int(extra),
        runtime=whole.runtime + _COMMUNICATOR_BYTES[cuda],
    )
