"""An estimate of the time that a step spends in exchanges between devices.

Every collective is taken as a ring: over n ranks, an all-gather or a reduce-scatter of B bytes sends
B × (n − 1) / n from each, and an all-reduce twice that. The rates are assumptions, not measurements.
"""

from gptlab.hardware.facts import Hardware
from gptlab.model.shape import GPTShape
from gptlab.planning.layout import Layout
from gptlab.planning.memory import weight_bytes
from gptlab.planning.settings import Execution

# In bytes a second: inside a machine, and between machines.
DATACENTRE_LINKS = (2e11, 4e10)  # NVLink; InfiniBand at 400 Gb/s
DESKTOP_LINKS = (1e10, 1e9)  # PCIe; Ethernet at 10 Gb/s
CPU_LINKS = (1e9, 1e9)
DATACENTRE_FLOPS = 3e14  # cards from the A100 up come with NVLink
HIDDEN_SHARE = 0.8  # the most of an exchange that the arithmetic beside it can hide


def exposed_seconds(
    shape: GPTShape,
    hardware: Hardware,
    run: Execution,
    layout: Layout,
    *,
    passes: int,
    pass_seconds: float,
    muon: bool,
) -> float:
    """`pass_seconds` is the arithmetic of one pass, forward and backward, on one rank."""
    links = DATACENTRE_LINKS if hardware.peak_flops >= DATACENTRE_FLOPS else DESKTOP_LINKS
    inside, between = CPU_LINKS if hardware.kind == "cpu" else links
    size = 4 if run.precision == "fp32" else 2

    def ring(payload_bytes: float, ranks: int, span: int) -> float:
        return payload_bytes * (ranks - 1) / ranks / (inside if span <= layout.devices else between)

    def beside(seconds: float, arithmetic_seconds: float) -> float:
        return seconds - (0 if hardware.kind == "cpu" else min(HIDDEN_SHARE * seconds, arithmetic_seconds))

    once = ring(weight_bytes(shape) / layout.model_ranks, layout.data_ranks, layout.ranks)  # in fp32
    if layout.weight_shards > 1:  # each pass gathers the weights twice, and scatters the gradients
        total = passes * beside(once * (1 + size / 2), pass_seconds)
    elif layout.state_shards > 1:  # each pass scatters the gradients, and the step gathers the weights
        total = passes * beside(once, pass_seconds * 2 / 3) + once
    else:  # one all-reduce, during the last backward pass
        total = 2 * once if layout.pipeline > 1 else beside(2 * once, pass_seconds * 2 / 3)

    stream_bytes = size * shape.pass_tokens(run.batch_size) * shape.d_model
    total += passes * shape.n_layer * 4 * 2 * ring(stream_bytes, layout.tensor, layout.tensor)
    if layout.pipeline > 1:  # the stages fill and drain, and the two ends add up the embedding's gradient
        total += (layout.pipeline - 1) * pass_seconds
        total += 2 * ring(4 * shape.tied * shape.padded_vocab_size * shape.d_model, 2, layout.pipeline)
    if muon:  # each rank orthogonalises some matrices, and all gather the results
        sharers = layout.ranks // layout.pipeline
        gathers = 1 + layout.uses_dtensors
        total += gathers * ring(size * shape.matrix_parameters / layout.pipeline, sharers, layout.ranks)
    return total
