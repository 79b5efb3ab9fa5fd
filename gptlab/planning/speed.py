"""An estimate of a step's time, for choosing a model size and for cards that are not here to be timed."""

import math
from typing import NamedTuple

from gptlab.engine.execution import Execution
from gptlab.hardware.facts import Hardware
from gptlab.model.shape import NF4_BYTES, ModelShape
from gptlab.optim.rules import rule_for
from gptlab.planning.layout import Layout

# With an empty cache. One block is compiled, so the depth does not matter.
COMPILE_SECONDS = {"cuda": 20, "cpu": 40, "mps": 40}
RECORDING_SECONDS = 5  # an estimate for a fine-tune: the check at its start, and all its CUDA graphs
_BUS_BYTES_PER_SECOND = 1e10  # about what PCIe 3.0 carries on 16 lanes, or 4.0 on 8
# What a compiled pass moves through a GPU's memory for each token: for a channel of a block, and for a logit.
# They were fitted on an H100, as was how many times that an uncompiled pass moves.
_CHANNEL_BYTES, _LOGIT_BYTES, _EAGER_PASSES = 124, 9, 3.1
_SCORE_BYTES, _UPDATE_BYTES = 40, 80  # estimates: for a score of attention, and for a weight's update
# Estimates for `LlamaLayer`: its passes with Triton's kernels and without.
_TRITON_PASSES, _JOINED_PASSES = 1.15, 2.2
_ADAPTER_SECONDS = 1.5e-4  # an estimate for a layer: its adapters' products are too small to fill a card
_FILLER = 1.08  # a fine-tune's tokens under CUDA graphs, for each that is real
_FLOPS_PER_BYTE = {"cuda": 200, "mps": 35}  # usual, for a device whose bandwidth is not known
# In bytes a second: inside a machine, and between machines.
DATACENTRE_LINKS = (2e11, 4e10)  # NVLink; InfiniBand at 400 Gb/s
DESKTOP_LINKS = (1e10, 1e9)  # PCIe; Ethernet at 10 Gb/s
CPU_LINKS = (1e9, 1e9)
DATACENTRE_FLOPS = 3e14  # cards from the A100 up come with NVLink
HIDDEN_SHARE = 0.8  # the most of an exchange that the arithmetic beside it can hide


class StepTime(NamedTuple):
    """On a GPU the host queues kernels while the device runs them, so the slower mostly sets the pace."""

    micro_batch_seconds: float
    optimizer_seconds: float
    host_seconds: float
    exchange_seconds: float

    @property
    def device_seconds(self) -> float:
        return self.micro_batch_seconds + self.optimizer_seconds + self.exchange_seconds

    @property
    def seconds(self) -> float:
        return math.hypot(self.device_seconds, self.host_seconds)


def arithmetic_tokens_per_second(shape: ModelShape, hardware: Hardware, *, compiled: bool = True) -> float:
    """Forward and backward alone, in the fastest precision."""
    if hardware.kind != "cpu":
        return 1 / sum(_gpu_seconds(shape, hardware, compiled=compiled))
    # Work between the matrix products grows with the width, and the products with its square. So a
    # model reaches half its best share of the peak at some width, which compiling lowers.
    # The constants were fitted on two EPYC cores.
    if hardware.native_bf16:
        width = math.sqrt(shape.matrix_parameters / (12 * shape.n_layer))  # less, for a narrow MLP
        narrowness = (110 if compiled else 125) / width
        share = 0.7 / (1 + narrowness * min(narrowness, 2))
    else:
        share = 0.7 / (1 + (72 if compiled else 90) / shape.d_model)
    return share * hardware.peak_flops / shape.flops_per_token


def _gpu_seconds(shape: ModelShape, hardware: Hardware, *, compiled: bool) -> tuple[float, float]:
    """For one token: of the blocks, and of the output layer.

    Products run at the card's ceiling. All between them waits for its memory, so a narrow model, which has
    more of that for each product, reaches a lower share of the peak.
    """
    blocks, logits = (
        shape.n_layer * shape.d_model * _CHANNEL_BYTES,
        shape.workload.scored_share * shape.vocab_size * _LOGIT_BYTES,
    )
    passes = 1 if compiled else _EAGER_PASSES
    if shape.fused_layers and hardware.kind == "cuda" and not compiled:
        passes = _JOINED_PASSES if hardware.compiler_problem else _TRITON_PASSES
    if hardware.kind == "mps":  # its attention writes every score out, and all is in fp32
        blocks = 2 * blocks + int(
            shape.n_layer * shape.n_head * shape.workload.mean_tokens * _SCORE_BYTES / passes
        )
    flops, bandwidth = hardware.ceiling * hardware.peak_flops, _bandwidth(hardware)
    return (
        (shape.flops_per_token - shape.head_flops) / flops
        + passes * shape.workload.computed_share * blocks / bandwidth,
        shape.head_flops / flops + passes * logits / bandwidth,
    )


def _bandwidth(hardware: Hardware) -> float:
    return hardware.bandwidth or hardware.peak_flops / _FLOPS_PER_BYTE[hardware.kind]


def matrix_seconds(shape: ModelShape, hardware: Hardware, optimizer: str) -> float:
    """The optimizer's work on whole matrices, such as Muon's."""
    flops = rule_for(optimizer).matrix_flops(shape.matrix_parameters, shape.n_layer, shape.d_model)
    return flops / (0.5 * hardware.peak_flops)


def step_time(
    shape: ModelShape, hardware: Hardware, run: Execution, sequences: int, optimizer: str, layout: Layout
) -> StepTime:
    """`sequences` is the global batch size."""
    on_cpu, share, rule = hardware.kind == "cpu", layout.share(sequences), rule_for(optimizer)
    rate = arithmetic_tokens_per_second(shape, hardware, compiled=bool(run.compile)) * layout.model_ranks
    slowdown = 1.0
    if run.precision == "fp32" and (hardware.native_bf16 or hardware.native_fp16):
        slowdown = 1.5 if run.onednn else 2
    count, again = (
        _micro_batches(shape, share, run.micro_batch_size),
        run.gradient_checkpointing * shape.forward_share,
    )
    passes = slowdown * share * shape.workload.mean_tokens / rate
    if on_cpu:
        passes *= 1 + again
    else:
        blocks, head = _gpu_seconds(shape, hardware, compiled=bool(run.compile))
        passes *= 1 + again * blocks / (blocks + head)
        # However few its tokens, a micro-batch reads every weight in each pass.
        moved = count * _moved_bytes(shape, run) * (2 + run.gradient_checkpointing) / layout.model_ranks
        if shape.workload.varying_batches:
            passes *= _FILLER if run.cuda_graphs else 1
            passes += count * shape.n_layer * _ADAPTER_SECONDS * (1 + again)
        passes += moved / _bandwidth(hardware)
    each = 2e-9 if on_cpu else _UPDATE_BYTES / _bandwidth(hardware)
    update = shape.trained_bytes / 4 * each * (4 if rule.eight_bit else 1)
    if run.offload:
        update += 2 * rule.state_bytes(shape.trained_bytes, shape.matrix_parameters) / _BUS_BYTES_PER_SECOND
    update /= layout.state_shards * layout.model_ranks
    on_matrices = matrix_seconds(shape, hardware, optimizer)
    update += slowdown * on_matrices / min(layout.ranks, shape.n_layer)
    exchange = _exchange_seconds(shape, hardware, run, layout, count, passes / count, on_matrices > 0)
    if on_cpu:
        return StepTime(passes + 0.002 * shape.n_layer, update, 0, exchange)
    layer = (
        (0.0012 if run.compile else 0.003) * (1 + again) * shape.relative_launches(compiled=bool(run.compile))
    )
    launches = count * (shape.n_layer / layout.pipeline + 2) * layer + 0.004
    return StepTime(passes, update + 0.001, 0.001 if run.cuda_graphs else launches, exchange)


def _micro_batches(shape: ModelShape, sequences: int, micro_batch_size: int) -> int:
    """How many micro-batches a usual step of that many sequences takes."""
    tokens = sequences * (shape.workload.mean_tokens - shape.workload.saved_tokens)
    return max(1, math.ceil(tokens / shape.micro_batch_tokens(micro_batch_size)))


def _moved_bytes(shape: ModelShape, run: Execution) -> float:
    """The traffic of the blocks' weights in one pass."""
    if shape.quantized_parameters:  # a 4-bit matrix is read, written out dequantized, and read again
        return (NF4_BYTES + 2 * run.value_bytes) * shape.matrix_parameters
    return run.value_bytes * shape.matrix_parameters


def _exchange_seconds(
    shape: ModelShape, hardware: Hardware, run: Execution, layout: Layout, count: int, each: float, muon: bool
) -> float:
    """What the exchanges between devices add to a step of `count` micro-batches of `each` seconds.

    Every collective is taken as a ring: over n ranks, an all-gather or a reduce-scatter of B bytes sends
    B × (n − 1) / n from each, and an all-reduce twice that. The links' speeds are assumed, not measured.
    """
    links = DATACENTRE_LINKS if hardware.peak_flops >= DATACENTRE_FLOPS else DESKTOP_LINKS
    inside, between = CPU_LINKS if hardware.kind == "cpu" else links
    size = run.value_bytes

    def ring(payload_bytes: float, ranks: int, span: int) -> float:
        return payload_bytes * (ranks - 1) / ranks / (inside if span <= layout.devices else between)

    def beside(seconds: float, arithmetic_seconds: float) -> float:
        return seconds - (0 if hardware.kind == "cpu" else min(HIDDEN_SHARE * seconds, arithmetic_seconds))

    once = ring(shape.trained_bytes / layout.model_ranks, layout.data_ranks, layout.ranks)  # in fp32
    if layout.weight_shards > 1:  # each micro-batch gathers the weights twice, and scatters the gradients
        total = count * beside(once * (1 + size / 2), each)
    elif layout.state_shards > 1:  # each micro-batch scatters the gradients, and the step gathers the weights
        total = count * beside(once, each * 2 / 3) + once
    else:  # one all-reduce, during the last backward pass
        total = 2 * once if layout.pipeline > 1 else beside(2 * once, each * 2 / 3)

    hidden_bytes = size * shape.micro_batch_tokens(run.micro_batch_size) * shape.d_model
    total += count * shape.n_layer * 4 * 2 * ring(hidden_bytes, layout.tensor, layout.tensor)
    if layout.pipeline > 1:  # the stages fill and drain, and the two ends add up the embedding's gradient
        total += (layout.pipeline - 1) * each
        total += 2 * ring(4 * shape.tied * shape.padded_vocab_size * shape.d_model, 2, layout.pipeline)
    if muon:  # each rank updates some matrices, and all gather the results
        sharers = layout.ranks // layout.pipeline
        gathers = 1 + layout.uses_dtensors
        total += gathers * ring(size * shape.matrix_parameters / layout.pipeline, sharers, layout.ranks)
    return total
