"""An estimate of a step's time, for choosing a model size and for cards that are not here to be timed."""

import math
from dataclasses import dataclass

from gptlab.hardware.facts import Hardware
from gptlab.model.shape import GPTShape
from gptlab.optim.muon import ITERATIONS
from gptlab.planning.layout import ONE_DEVICE, Layout
from gptlab.planning.memory import moment_bytes, weight_bytes
from gptlab.planning.settings import Execution
from gptlab.planning.traffic import exposed_seconds

# With an empty cache. One block is compiled, so the depth does not matter.
COMPILE_SECONDS = {"cuda": 20, "cpu": 40, "mps": 40}
_BUS_BYTES_PER_SECOND = 1e10  # about what PCIe 3.0 carries on 16 lanes, or 4.0 on 8


@dataclass(frozen=True)
class StepTime:
    """On a GPU the host queues kernels while the device runs them, so the slower of the two sets the pace."""

    pass_seconds: float
    optimizer_seconds: float
    host_seconds: float
    exchange_seconds: float = 0.0

    @property
    def device_seconds(self) -> float:
        return self.pass_seconds + self.optimizer_seconds + self.exchange_seconds

    @property
    def seconds(self) -> float:
        return max(self.device_seconds, self.host_seconds)


def arithmetic_tokens_per_second(shape: GPTShape, hardware: Hardware, *, compiled: bool = True) -> float:
    """Forward and backward alone, in the fastest precision."""
    # Work between the matrix products grows with the width, and the products with its square. So a
    # model reaches half its best share of the peak at some width, which compiling lowers.
    # The constants were fitted on two EPYC cores and on an H100; other devices are extrapolated.
    if hardware.kind == "cpu" and hardware.native_bf16:
        width = math.sqrt(shape.matrix_parameters / (12 * shape.n_layer))  # less, for a narrow MLP
        narrowness = (110 if compiled else 125) / width
        share = 0.7 / (1 + narrowness * min(narrowness, 2))
    elif hardware.kind == "cpu":
        share = 0.7 / (1 + (72 if compiled else 90) / shape.d_model)
    else:
        half_width = (430 if compiled else 900) * (hardware.peak_flops / 1e15) ** 0.35
        narrowness = half_width / shape.d_model
        share = 0.55 / (1 + narrowness * min(narrowness, 2))
    return share * hardware.peak_flops / shape.flops_per_token


def muon_seconds(shape: GPTShape, hardware: Hardware) -> float:
    flops = ITERATIONS * shape.d_model * (4 * shape.matrix_parameters + 14 * shape.n_layer * shape.d_model**2)
    return flops / (0.5 * hardware.peak_flops)


def step_time(
    shape: GPTShape,
    hardware: Hardware,
    run: Execution,
    step_size: int,
    optimizer: str,
    layout: Layout = ONE_DEVICE,
) -> StepTime:
    on_cpu, share = hardware.kind == "cpu", layout.share(step_size)
    rate = arithmetic_tokens_per_second(shape, hardware, compiled=bool(run.compile)) * layout.model_ranks
    slowdown = 1.0
    if run.precision == "fp32" and (hardware.native_bf16 or hardware.native_fp16):
        slowdown = 1.5 if run.onednn else 2
    passes = slowdown * share * shape.sequence_tokens / rate * (4 / 3 if run.recompute else 1)
    update = weight_bytes(shape) / 4 * (2e-9 if on_cpu else 5e-11) * (4 if optimizer == "adamw8bit" else 1)
    if run.offload:
        update += 2 * moment_bytes(shape, optimizer) / _BUS_BYTES_PER_SECOND
    update /= layout.state_shards * layout.model_ranks
    if optimizer == "muon":
        update += slowdown * muon_seconds(shape, hardware) / min(layout.ranks, shape.n_layer)
    count = -(-share // run.batch_size)
    exchange = exposed_seconds(
        shape, hardware, run, layout, passes=count, pass_seconds=passes / count, muon=optimizer == "muon"
    )
    if on_cpu:
        return StepTime(passes + 0.002 * shape.n_layer, update, 0, exchange)
    launches = count * (shape.n_layer / layout.pipeline + 2) * (0.0012 if run.compile else 0.003) + 0.004
    return StepTime(passes, update + 0.001, 0.001 if run.cuda_graphs else launches, exchange)
