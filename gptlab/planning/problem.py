"""`Problem`: what is already settled when a run's execution is chosen, and whether an execution fits it."""

from dataclasses import dataclass

from gptlab.config.compose import Request
from gptlab.config.schema import GpuConfig, Precision, TrainConfig
from gptlab.data.facts import DataFacts
from gptlab.engine.execution import Execution
from gptlab.hardware.facts import Hardware
from gptlab.model.shape import ModelShape
from gptlab.optim.rules import UpdateRule, rule_for
from gptlab.planning.layout import ONE_DEVICE, Layout
from gptlab.planning.memory import HEADROOM, offloaded_input_bytes, peak_memory
from gptlab.planning.settings import Memory
from gptlab.planning.speed import StepTime, step_time


@dataclass(frozen=True, kw_only=True)
class Problem:
    request: Request[TrainConfig]
    gpu: GpuConfig
    hardware: Hardware
    data: DataFacts
    shape: ModelShape
    optimizer: str
    precision: Precision
    default_global_batch_size: int
    capacity_bytes: int
    token_bytes: int  # what the preloaded corpus takes of the device's memory
    task_bytes: int  # the task's footprint
    recordable: bool = True  # whether a CUDA graph can record the task's loss
    layout: Layout = ONE_DEVICE

    @property
    def rule(self) -> UpdateRule:
        return rule_for(self.optimizer)

    @property
    def cuda(self) -> bool:
        return self.hardware.kind == "cuda"

    @property
    def usable_bytes(self) -> int:
        return int(self.capacity_bytes * (1 - HEADROOM))

    def step_time(self, run: Execution, global_batch_size: int) -> StepTime:
        return step_time(self.shape, self.hardware, run, global_batch_size, self.optimizer, self.layout)

    def memory(self, run: Execution) -> Memory:
        held = {"task_bytes": self.task_bytes, "token_bytes": self.token_bytes}
        return peak_memory(self.shape, self.hardware, run, self.rule, self.layout, **held)

    def fits(self, run: Execution) -> bool:
        return self.memory(run).total <= self.usable_bytes and self.host_fits(run)

    def host_fits(self, run: Execution) -> bool:
        """Whether the host has room for what is offloaded."""
        if not self.cuda or self.hardware.host_bytes is None:
            return True
        needed: float = offloaded_input_bytes(self.shape, run)
        if run.offload:
            state = self.rule.state_bytes(self.shape.trained_bytes, self.shape.matrix_parameters)
            # Pinned memory is handed out in powers of two, which wastes about a third.
            needed += 1.5 * (state / self.layout.state_shards)
        return needed <= self.hardware.host_bytes
