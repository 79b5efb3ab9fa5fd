"""What is already settled when a run's execution is chosen, and what any execution would cost."""

from dataclasses import dataclass, replace

from gptlab.config.compose import Request
from gptlab.config.schema import GpuConfig, Precision, TrainConfig
from gptlab.data.tokens import DataFacts
from gptlab.hardware.facts import Hardware
from gptlab.model.spec import Execution, ModelSpec
from gptlab.optim.rules import UpdateRule, rule_for
from gptlab.planning.layout import ONE_DEVICE, Layout
from gptlab.planning.memory import HEADROOM, checkpoint_bytes, estimate, on_one_rank, state_bytes
from gptlab.planning.settings import Memory
from gptlab.planning.speed import StepTime, step_time


@dataclass(frozen=True, kw_only=True)
class Problem:
    request: Request[TrainConfig]
    gpu: GpuConfig
    hardware: Hardware
    data: DataFacts
    shape: ModelSpec
    optimizer: str
    precision: Precision
    default_global_batch_size: int
    capacity_bytes: int
    token_bytes: int  # of the corpus, in the device's memory
    task_bytes: int  # the task's footprint
    layout: Layout = ONE_DEVICE

    @property
    def rule(self) -> UpdateRule:
        return rule_for(self.optimizer)

    def memory(self, run: Execution) -> Memory:
        whole = estimate(self.shape, self.hardware, run, self.optimizer)
        own = on_one_rank(whole, self.shape, run, self.layout, cuda=self.hardware.kind == "cuda")
        return replace(own, tokens=self.token_bytes, workspace=own.workspace + self.task_bytes)

    def fits(self, run: Execution) -> bool:
        return self.memory(run).total <= self.capacity_bytes * (1 - HEADROOM) and self.host_fits(run)

    def host_fits(self, run: Execution) -> bool:
        if not run.offload or self.hardware.kind != "cuda" or self.hardware.host_bytes is None:
            return True
        # Pinned memory is handed out in powers of two, which wastes about a third.
        own_bytes = state_bytes(self.shape, self.optimizer) / self.layout.state_shards
        return 1.5 * own_bytes <= self.hardware.host_bytes

    def checkpoint_bytes(self) -> int:
        """What one rank writes."""
        shards = self.layout.ranks if self.layout.saves_shards else 1
        return checkpoint_bytes(self.shape, self.optimizer) // shards

    def step_time(self, run: Execution, global_batch_size: int) -> StepTime:
        return step_time(self.shape, self.hardware, run, global_batch_size, self.optimizer, self.layout)
