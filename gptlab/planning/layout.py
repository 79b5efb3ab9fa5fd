"""How a run is spread over devices."""

import math
from dataclasses import dataclass
from typing import Literal

from gptlab.config.schema import ParallelConfig, StrategyName
from gptlab.errors import UserError
from gptlab.files import Serializer


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Ranks that share a model's parts are neighbours, so that their traffic stays inside a machine."""

    strategy: StrategyName | Literal["single"] = "single"  # for the ranks that split a batch
    devices: int = 1  # on each machine
    nodes: int = 1
    tensor: int = 1
    pipeline: int = 1
    zero_stage: int | None = None

    @property
    def ranks(self) -> int:
        return self.devices * self.nodes

    @property
    def model_ranks(self) -> int:
        """The number of ranks that work on the same sequences."""
        return self.tensor * self.pipeline

    @property
    def data_ranks(self) -> int:
        return self.ranks // self.model_ranks

    @property
    def state_shards(self) -> int:
        """Among how many data ranks the gradients and the optimizer's state are divided."""
        return self.data_ranks if self.strategy in ("fsdp", "deepspeed") else 1

    @property
    def weight_shards(self) -> int:
        return self.data_ranks if self.strategy == "fsdp" or self.zero_stage == 3 else 1

    @property
    def uses_dtensors(self) -> bool:
        return self.strategy == "fsdp" or self.tensor > 1

    @property
    def saves_shards(self) -> bool:
        return self.uses_dtensors or self.pipeline > 1

    @property
    def holds_whole_model(self) -> bool:
        """Whether each rank has all the weights, as plain tensors."""
        return self.strategy in ("single", "ddp") and self.model_ranks == 1

    def share(self, sequences: int) -> int:
        """The most sequences that one rank takes of a global batch."""
        return math.ceil(sequences / self.data_ranks)

    def __str__(self) -> str:
        name = f"deepspeed, ZeRO stage {self.zero_stage}" if self.zero_stage else self.strategy
        parts = [name] if self.data_ranks > 1 or self.model_ranks == 1 else []
        if self.tensor > 1:
            parts.append(f"tensor {self.tensor}")
        if self.pipeline > 1:
            parts.append(f"pipeline {self.pipeline}")
        where = f"{self.nodes} machines of {self.devices}" if self.nodes > 1 else f"{self.devices} devices"
        return f"{' × '.join(parts)} on {where}"


ONE_DEVICE = Layout()
LAYOUT = Serializer(Layout, "strategy devices nodes tensor pipeline zero_stage")


def wants_several(config: ParallelConfig) -> bool:
    """Whether `parallel.devices=auto` stands for all the devices there are."""
    several_nodes = config.nodes != "auto" and config.nodes > 1
    return config.name != "auto" or config.tensor * config.pipeline > 1 or several_nodes


def count_devices(config: ParallelConfig, gpus: int | None) -> int:
    """The devices to use on each machine. A CPU, where `gpus` is 0, gets the fewest that the keys need."""
    if config.devices != "auto":
        return config.devices
    if not wants_several(config):
        return 1
    group = config.tensor * config.pipeline
    if gpus != 0:  # an imagined machine has as few as will do
        return max(group, (gpus or 1) // group * group)
    return group * (1 if config.name == "auto" else 2)


def candidates(config: ParallelConfig, devices: int) -> list[Layout]:
    """The layouts that the config allows, the fastest first."""
    nodes = 1 if config.nodes == "auto" else config.nodes
    tensor, pipeline, name, ranks = config.tensor, config.pipeline, config.name, devices * nodes
    if config.zero_stage != "auto" and name != "deepspeed":
        raise UserError("parallel.zero_stage is DeepSpeed's. Add parallel=deepspeed, or drop it.")
    if pipeline > 1 and (tensor > 1 or name in ("fsdp", "deepspeed")):
        other = "parallel.tensor" if tensor > 1 else f"parallel={name}"
        raise UserError(f"parallel.pipeline goes with ddp only, not with {other}. Drop one of them.")
    if tensor > 1 and (name == "deepspeed" or (name == "ddp" and ranks > tensor)):
        raise UserError(f"parallel.tensor goes with fsdp only, not with parallel={name}. Use parallel=fsdp.")
    if ranks % (group := tensor * pipeline):
        key = "tensor" if tensor > 1 else "pipeline"
        raise UserError(
            f"parallel.{key}={group} does not divide the {ranks} device{'s' if ranks > 1 else ''}. "
            f"Give parallel.devices={group * max(1, devices // group)}."
        )
    sizes = {"devices": devices, "nodes": nodes, "tensor": tensor, "pipeline": pipeline}
    if name == "deepspeed":  # its offload is of use on one device too
        stages = (2, 3) if config.zero_stage == "auto" else (config.zero_stage,)
        return [Layout(strategy="deepspeed", zero_stage=stage, **sizes) for stage in stages]
    if ranks == 1:
        return [ONE_DEVICE]
    if group > 1:
        return [Layout(strategy="fsdp" if tensor > 1 else "ddp", **sizes)]
    names: tuple[StrategyName, ...] = ("ddp", "fsdp") if name == "auto" else (name,)
    return [Layout(strategy=strategy, **sizes) for strategy in names]
