"""An estimate of the peak memory of fine-tuning, from the tensors that transformers' layers keep."""

from gptlab.hardware.facts import Hardware
from gptlab.model.base_shape import BaseShape
from gptlab.planning.settings import Execution

_NF4_BYTES = 0.52  # four bits, and the blocks' scales


def frozen_bytes(shape: BaseShape, run: Execution) -> int:
    size = 4 if run.precision == "fp32" else 2
    if shape.method == "full":
        return 0
    if shape.method == "lora":
        return size * shape.all_parameters
    return int(_NF4_BYTES * shape.linear_parameters) + size * (shape.all_parameters - shape.linear_parameters)


def layer_bytes(shape: BaseShape, hardware: Hardware, run: Execution) -> int:
    """What one block keeps of a full pass for its backward pass."""
    size, tokens = 4 if run.precision == "fp32" else 2, shape.pass_tokens(run.batch_size)
    width, heads_width = shape.d_model, shape.n_head * shape.head_dim
    kept = (
        2 * width * (4 + size) + size * heads_width
    )  # each norm's input in fp32, and the linear layers' inputs
    if hardware.kind == "cpu" and not run.compile:
        kept += 4 * (shape.qkv_width + heads_width)
    else:  # keys and values are repeated for each head, and each layer makes its own mask
        kept += size * (4 * heads_width + tokens)
    kept += size * shape.d_mlp * (4 if shape.arch == "modern" else 5)
    kept += 4 * shape.qk_norm * (shape.n_head + shape.n_kv_head) * shape.head_dim
    if shape.method == "full":
        return tokens * (kept + 2 * size * width) + 2 * (size == 2) * shape.linear_parameters // shape.n_layer
    if shape.dropout or shape.method == "qlora" or run.compile:  # peft copies each adapter's input
        kept += (size + (4 if shape.dropout else 0)) * (5 * width + heads_width + shape.d_mlp)
    return tokens * kept


def loss_bytes(shape: BaseShape, run: Execution) -> int:
    logits = min(shape.pass_tokens(run.batch_size), run.loss_chunk_tokens) * shape.vocab_size
    return 8 * (logits + (shape.method == "full") * shape.vocab_size * shape.d_model)
