"""What is already settled when a run's execution is chosen, and what any execution would cost."""

from dataclasses import dataclass, replace

from gptlab.config.compose import Request
from gptlab.config.schema import GpuConfig, Precision, TrainConfig
from gptlab.data.tokens import DataFacts
from gptlab.hardware.facts import Hardware
from gptlab.model.base_shape import BaseShape
from gptlab.model.shape import GPTShape
from gptlab.planning import memory
from gptlab.planning.batching import Batching, settle_batching
from gptlab.planning.layout import ONE_DEVICE, Layout
from gptlab.planning.notes import Notes
from gptlab.planning.settings import Execution, Memory
from gptlab.planning.sharded_memory import on_one_rank
from gptlab.planning.speed import StepTime, step_time


@dataclass(frozen=True, kw_only=True)
class Problem:
    request: Request[TrainConfig]
    gpu: GpuConfig
    hardware: Hardware
    data: DataFacts
    shape: GPTShape
    optimizer: str
    precision: Precision
    default_step_size: int
    capacity_bytes: int
    token_bytes: int  # of the corpus, in the device's memory
    layout: Layout = ONE_DEVICE

    def memory(self, run: Execution) -> Memory:
        whole = memory.estimate(self.shape, self.hardware, run, self.optimizer)
        own = on_one_rank(whole, self.shape, run, self.layout, cuda=self.hardware.kind == "cuda")
        return replace(own, tokens=self.token_bytes)

    def fits(self, run: Execution) -> bool:
        return self.memory(run).total <= self.capacity_bytes * (1 - memory.HEADROOM) and self.host_fits(run)

    def host_fits(self, run: Execution) -> bool:
        if not run.offload or self.hardware.kind != "cuda" or self.hardware.host_bytes is None:
            return True
        # Pinned memory is handed out in powers of two, which wastes about a third.
        own_bytes = memory.moment_bytes(self.shape, self.optimizer) / self.layout.state_shards
        return 1.5 * own_bytes <= self.hardware.host_bytes

    def checkpoint_bytes(self) -> int:
        """What one rank writes."""
        shards = self.layout.ranks if self.layout.saves_shards else 1
        return memory.checkpoint_bytes(self.shape, self.optimizer) // shards

    def step_time(self, run: Execution, step_size: int) -> StepTime:
        return step_time(self.shape, self.hardware, run, step_size, self.optimizer, self.layout)

    def batching(self, run: Execution, notes: Notes) -> Batching:
        return settle_batching(
            self.request,
            self.gpu,
            self.hardware,
            seq_len=self.shape.context,
            default_step_size=self.default_step_size,
            fits=lambda size: self.fits(replace(run, batch_size=size)),
            notes=notes,
            layout=self.layout,
            packed=isinstance(self.shape, BaseShape),
        )
