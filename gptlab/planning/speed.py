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
# Memory traffic. The first three were fitted on an H100, and the others are estimates.
_CHANNEL_BYTES = 124  # what a compiled pass moves for one token and one channel of a block
_LOGIT_BYTES = 9  # and for one logit
_EAGER_TRAFFIC = 3.1  # an uncompiled pass moves this many times as much
_TRITON_TRAFFIC = 1.15  # the same for uncompiled fused layers with Triton's kernels
_FUSED_TRAFFIC = 2.2  # and without them
_SCORE_BYTES = 40  # for one score of attention, where scores are written out
_UPDATE_BYTES = 80  # for the update of one weight
_ADAPTER_SECONDS = 1.5e-4  # an estimate for a layer: its adapters' products are too small to fill a card
_GRAPH_PADDING = 1.08  # under CUDA graphs, a fine-tune computes this many tokens for each real one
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
    """The throughput of the forward and backward passes alone, in the fastest precision."""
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
    """The seconds that one token takes in the blocks, and in the output layer.

    Matrix products run at the card's ceiling. The work between them waits for memory, so a narrow model,
    which has more such work for each product, reaches a lower share of the peak.
    """
    workload = shape.workload
    block_bytes = shape.n_layer * shape.d_model * _CHANNEL_BYTES
    logit_bytes = workload.scored_share * shape.vocab_size * _LOGIT_BYTES
    traffic = 1 if compiled else _EAGER_TRAFFIC
    if shape.fused_layers and hardware.kind == "cuda" and not compiled:
        traffic = _FUSED_TRAFFIC if hardware.compiler_problem else _TRITON_TRAFFIC
    if hardware.kind == "mps":  # its attention writes every score out, and all is in fp32
        scores = shape.n_layer * shape.n_head * workload.mean_tokens
        block_bytes = 2 * block_bytes + int(scores * _SCORE_BYTES / traffic)
    flops, bandwidth = hardware.ceiling * hardware.peak_flops, memory_bandwidth(hardware)
    block_flops = shape.flops_per_token - shape.head_flops
    return (
        block_flops / flops + traffic * workload.computed_share * block_bytes / bandwidth,
        shape.head_flops / flops + traffic * logit_bytes / bandwidth,
    )


def memory_bandwidth(hardware: Hardware) -> float:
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
    micro_batches = _micro_batches(shape, share, run.micro_batch_size)
    recomputed = run.gradient_checkpointing * shape.forward_share  # as a share of the blocks' work
    tiles = math.ceil(shape.micro_batch_tokens(run.micro_batch_size) / (run.mlp_tile_tokens or math.inf))
    if tiles > 1:  # each MLP runs once more
        mlp_flops = 2 * shape.n_layer * shape.d_model * (shape.up_width + shape.d_mlp)
        recomputed += shape.workload.computed_share * mlp_flops / (shape.flops_per_token - shape.head_flops)
    pass_seconds = slowdown * share * shape.workload.mean_tokens / rate
    if on_cpu:
        pass_seconds *= 1 + recomputed
    else:
        blocks, head = _gpu_seconds(shape, hardware, compiled=bool(run.compile))
        pass_seconds *= 1 + recomputed * blocks / (blocks + head)
        if shape.workload.varying_batches:
            if run.cuda_graphs:
                pass_seconds *= _GRAPH_PADDING
            pass_seconds += micro_batches * shape.n_layer * _ADAPTER_SECONDS * (1 + recomputed)
        # However few its tokens, a micro-batch reads every weight in each pass.
        passes = micro_batches * (2 + run.gradient_checkpointing)
        if tiles > 1:  # and so does each tile, but for attention's few
            passes = tiles * (passes + micro_batches)
        pass_seconds += passes * _moved_bytes(shape, run) / layout.model_ranks / memory_bandwidth(hardware)

    seconds_per_weight = 2e-9 if on_cpu else _UPDATE_BYTES / memory_bandwidth(hardware)
    update = shape.trained_bytes / 4 * seconds_per_weight * (4 if rule.eight_bit else 1)
    if run.offload:
        update += 2 * rule.state_bytes(shape.trained_bytes, shape.matrix_parameters) / _BUS_BYTES_PER_SECOND
    update /= layout.state_shards * layout.model_ranks
    on_matrices = matrix_seconds(shape, hardware, optimizer)
    update += slowdown * on_matrices / min(layout.ranks, shape.n_layer)

    exchange = _exchange_seconds(
        shape, hardware, run, layout, micro_batches, pass_seconds / micro_batches, muon=on_matrices > 0
    )
    if on_cpu:
        return StepTime(pass_seconds + 0.002 * shape.n_layer, update, 0, exchange)
    # The host's time for launching kernels. The embedding and the loss count as two more layers.
    layer_seconds = (0.0012 if run.compile else 0.003) * shape.relative_launches(compiled=bool(run.compile))
    layers = micro_batches * (shape.n_layer / layout.pipeline + 2) * (1 + recomputed)
    host_seconds = 0.001 if run.cuda_graphs else layers * layer_seconds + 0.004
    return StepTime(pass_seconds, update + 0.001, host_seconds, exchange)


def _micro_batches(shape: ModelShape, sequences: int, micro_batch_size: int) -> int:
    """How many micro-batches a usual step of that many sequences takes."""
    tokens = sequences * (shape.workload.mean_tokens - shape.workload.saved_tokens)
    return max(1, math.ceil(tokens / shape.micro_batch_tokens(micro_batch_size)))


def _moved_bytes(shape: ModelShape, run: Execution) -> float:
    """The traffic of the blocks' weights in one pass."""
    # A 4-bit matrix is read, written out dequantized, and read again.
    more_if_quantized = (NF4_BYTES + run.value_bytes) * shape.quantized_parameters
    return run.value_bytes * (shape.matrix_parameters + shape.expert_parameters) + more_if_quantized


def _exchange_seconds(
    shape: ModelShape,
    hardware: Hardware,
    run: Execution,
    layout: Layout,
    count: int,
    micro_batch_seconds: float,
    *,
    muon: bool,
) -> float:
    """What the exchanges between devices add to a step of `count` micro-batches.

    Every collective is taken as a ring: over n ranks, an all-gather or a reduce-scatter of B bytes sends
    B × (n − 1) / n from each, and an all-reduce twice that. The links' speeds are assumed, not measured.
    """
    links = DATACENTRE_LINKS if hardware.peak_flops >= DATACENTRE_FLOPS else DESKTOP_LINKS
    inside, between = CPU_LINKS if hardware.kind == "cpu" else links
    size, backward_seconds = run.value_bytes, micro_batch_seconds * 2 / 3

    def ring(payload_bytes: float, ranks: int, span: int) -> float:
        return payload_bytes * (ranks - 1) / ranks / (inside if span <= layout.devices else between)

    def exposed(seconds: float, arithmetic_seconds: float) -> float:
        """The part of an exchange that the arithmetic beside it does not hide."""
        return seconds - (0 if hardware.kind == "cpu" else min(HIDDEN_SHARE * seconds, arithmetic_seconds))

    once = ring(shape.trained_bytes / layout.model_ranks, layout.data_ranks, layout.ranks)  # in fp32
    if layout.weight_shards > 1:  # each micro-batch gathers the weights twice, and scatters the gradients
        total = count * exposed(once * (1 + size / 2), micro_batch_seconds)
    elif layout.state_shards > 1:  # each micro-batch scatters the gradients, and the step gathers the weights
        total = count * exposed(once, backward_seconds) + once
    else:  # one all-reduce, during the last backward pass
        total = 2 * once if layout.pipeline > 1 else exposed(2 * once, backward_seconds)

    hidden_bytes = size * shape.micro_batch_tokens(run.micro_batch_size) * shape.d_model
    total += count * shape.n_layer * 4 * 2 * ring(hidden_bytes, layout.tensor, layout.tensor)
    if layout.pipeline > 1:  # the stages fill and drain, and the two ends add up a tied embedding's gradient
        total += (layout.pipeline - 1) * micro_batch_seconds
        if shape.tied:
            total += 2 * ring(4 * shape.padded_vocab_size * shape.d_model, 2, layout.pipeline)
    if muon:  # each rank updates some matrices, and all gather the results
        sharers = layout.ranks // layout.pipeline
        gathers = 2 if layout.uses_dtensors else 1
        total += gathers * ring(size * shape.matrix_parameters / layout.pipeline, sharers, layout.ranks)
    return total
