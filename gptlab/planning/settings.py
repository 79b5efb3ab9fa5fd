"""A plan: every setting of a run, settled, and why. Nothing after it asks what device it is on."""

from dataclasses import asdict, dataclass, field, replace
from math import ceil, inf
from typing import Any, Self, TypeVar

from gptlab.config.options import Auto, show
from gptlab.config.schema import TrainConfig
from gptlab.engine.execution import EXECUTION, Execution
from gptlab.files import Serializer
from gptlab.hardware.facts import Hardware
from gptlab.model.shape import ModelShape
from gptlab.optim.settings import OptimizerSettings, Schedule
from gptlab.planning.layout import LAYOUT, ONE_DEVICE, Layout
from gptlab.planning.speed import StepTime, step_time

FORMAT_VERSION = 1
VALIDATION_SPEEDUP = 3  # validation is this much faster than training, which also has a backward pass

T = TypeVar("T")


@dataclass(frozen=True)
class Decision:
    key: str
    value: Any
    reason: str

    def __str__(self) -> str:
        exact = isinstance(self.value, float) and float(show(self.value)) != self.value
        return f"{self.key}={self.value if exact else show(self.value)}: {self.reason}"


@dataclass
class Notes:
    """The decisions and the warnings that are collected while a plan is made."""

    decisions: dict[str, Decision] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def decide(self, key: str, value: T, reason: str) -> T:
        self.decisions[key] = Decision(key, value, reason)
        return value

    def settle(self, key: str, given: T | Auto, value: T, reason: str) -> T:
        """Return `given`, or decide on `value` if `given` is `auto`."""
        return self.decide(key, value, reason) if given == "auto" else given

    def warn(self, message: str) -> None:
        self.warnings.append(message)


@dataclass(frozen=True, kw_only=True)
class Memory:
    """An estimate of the bytes that each part takes at the peak."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    loss: int
    workspace: int  # what the backward pass, the optimizer's step or validation needs beyond those
    tokens: int = 0
    checkpoint: int = 0  # the copy that is being written
    runtime: int
    margin: int = 0  # on a CPU, for memory that is freed and not reused

    @property
    def total(self) -> int:
        return sum(vars(self).values())


@dataclass(frozen=True, kw_only=True)
class Closing:
    """The seconds that follow the last step, which must fit inside `train.max_time`."""

    validation: float
    sample: float
    save: float
    upload: float = 0.0
    report: float = 0.0
    exit: float = 1.0  # Python takes that long to unload torch

    @property
    def seconds(self) -> float:
        return sum(vars(self).values())


@dataclass(frozen=True, kw_only=True)
class Length:
    """The run ends at whichever limit comes first."""

    max_steps: int | None
    max_sequences: int | None  # less than the steps hold when the last step is short
    max_seconds: float | None


@dataclass(frozen=True, kw_only=True)
class Interval:
    steps: int | None = None
    seconds: float | None = None
    epochs: float | None = None


@dataclass(frozen=True, kw_only=True)
class Monitoring:
    log_every: int
    validation: Interval
    val_part_tokens: int  # in each validation before the last
    val_whole: bool  # whether the last validation covers the whole split; a trial's does not
    sample_tokens: int
    sample_prompt: str
    checkpoints: Interval | None
    keep_checkpoints: int
    background_saves: bool = False  # whether saves are written from a copy in host memory
    compress: bool = False
    patience: int | None = None
    profile: bool = False
    last_val_tokens: int = 0  # in the last validation, if the time limit cuts it short; else 0


@dataclass(frozen=True, kw_only=True)
class Loader:
    preload: bool
    workers: int
    persistent_workers: bool
    prefetch: int
    pin_memory: bool


@dataclass(frozen=True, kw_only=True)
class Plan:
    hardware: Hardware
    model: ModelShape
    execution: Execution
    global_batch_size: int  # in sequences
    length: Length
    optimizer: OptimizerSettings
    schedule: Schedule
    label_smoothing: float
    boundary_token: int | None  # attention stops at it; None lets attention cross documents
    seed: int
    loader: Loader
    monitoring: Monitoring
    trial: bool
    capacity_bytes: int
    # These four are estimates.
    memory: Memory
    tokens_per_second: float
    warm_up_seconds: float  # compiling, and other work that is done once
    closing: Closing
    decisions: tuple[Decision, ...]
    warnings: tuple[str, ...]
    first_sequence: int = 0  # where a resumed run goes on
    layout: Layout = ONE_DEVICE
    average: float = 0.0  # the share of the run that the weights are averaged over
    sampled_softmax: float = 0.0  # the share of the run, from its start, that uses a sampled softmax
    earlier_runs: int = 0  # how many runs on this machine have corrected the estimate of its speed
    teacher_seconds: float = 0.0  # before the first step, and so not part of `seconds`

    @property
    def seq_len(self) -> int:
        return self.model.context

    @property
    def accumulation(self) -> int:
        return ceil(self.layout.share(self.global_batch_size) / self.execution.micro_batch_size)

    @property
    def may_end_early(self) -> bool:
        """Whether the plan has put a limit in epochs beside the user's time limit."""
        return bool(self.length.max_seconds) and any(
            decision.key == "train.epochs" for decision in self.decisions
        )

    @property
    def memory_bytes(self) -> int:
        return self.memory.total

    @property
    def seconds(self) -> float:
        """An estimate of the time from the first step to the end."""
        sequences = (self.length.max_sequences or inf) - self.first_sequence
        stepping = sequences * self.model.workload.mean_tokens / self.tokens_per_second
        return min(self.warm_up_seconds + stepping + self.closing.seconds, self.length.max_seconds or inf)

    def step_time(self) -> StepTime:
        """The formula's estimate, whatever has been measured since."""
        size, optimizer = self.global_batch_size, self.optimizer.name
        return step_time(self.model, self.hardware, self.execution, size, optimizer, self.layout)

    def at_rate(self, tokens_per_second: float) -> Self:
        validation = self.closing.validation * self.tokens_per_second / tokens_per_second
        closing = replace(self.closing, validation=validation)
        return replace(self, tokens_per_second=tokens_per_second, closing=closing)

    def mfu(self, tokens_per_second: float) -> float:
        return tokens_per_second * self.model.flops_per_token / (self.hardware.peak_flops * self.layout.ranks)

    def lighter_execution(self) -> Execution | None:
        """What to try next after running out of memory."""
        can_tile = not self.model.obstacle("mlp_tiles")
        return self.execution.lighter(self.model.micro_batch_tokens(1) if can_tile else 0)

    def with_execution(self, execution: Execution, reason: str) -> Self:
        """The plan after running out of memory. `resolve` gives the new values even for given keys."""
        made, before = replace(self, execution=execution), self.execution_keys()
        decisions = {decision.key: decision for decision in self.decisions}
        for key, value in made.execution_keys().items():
            if key not in decisions or value != before[key]:
                decisions[key] = Decision(key, value, reason)
        return replace(made, decisions=tuple(decisions.values()))

    def execution_keys(self) -> dict[str, Any]:
        """The config keys that running out of memory can change, with their values."""
        run = self.execution
        sizes = {"gpu.batch_size": run.micro_batch_size, "gpu.accumulation": self.accumulation}
        savings = {"gpu.recompute": run.gradient_checkpointing, "gpu.mlp_tile": run.mlp_tile_tokens}
        return sizes | savings | {"gpu.cuda_graphs": run.cuda_graphs}

    def to_dict(self) -> dict[str, Any]:
        """The content of `plan.json`, in plain containers."""
        values = _PLAN.dump(self)
        if self.optimizer.arguments:
            values["optimizer"]["arguments"] = self.optimizer.arguments
        return {
            "format_version": FORMAT_VERSION,
            "fits": True,  # what does not fit is refused, and has no plan
            **EXECUTION.dump(self.execution),
            "precision": self.execution.precision_name,
            "parameters": self.model.parameters,
            **values,
            "model": self.model.to_dict(),
            "reasons": [str(decision) for decision in self.decisions],
        }

    def resolve(self, config: TrainConfig) -> dict[str, Any]:
        """The config with this plan's decisions written into it."""
        values = asdict(config)
        for decision in self.decisions:
            group, key = decision.key.split(".")
            values[group][key] = decision.value
        return values


DECISION = Serializer(Decision, "key value reason")
LENGTH = Serializer(Length, "max_steps max_sequences max_seconds")
MEMORY = Serializer(
    Memory, "weights gradients optimizer activations loss workspace tokens checkpoint runtime margin"
)
_INTERVAL = Serializer(Interval, "steps seconds epochs")
_PLAN = Serializer(
    Plan,
    "accumulation seq_len memory_bytes seconds step_size:global_batch_size label_smoothing seed trial "
    "border_token:boundary_token capacity_bytes tokens_per_second warm_up_seconds warnings first_sequence "
    "average sampled_softmax earlier_runs teacher_seconds",
    hardware=Serializer(
        Hardware,
        "kind name free_bytes native_bf16 native_fp16 peak_flops peak_measured cores native_fp8 gpus "
        "host_bytes resident_bytes faster_onednn windows compiler_problem gpu_problem bandwidth ceiling",
    ),
    length=LENGTH,
    optimizer=Serializer(
        OptimizerSettings, "name lr embedding_lr weight_decay momentum betas clip quick_muon"
    ),
    schedule=Serializer(Schedule, "name warmup_steps decay_fraction"),
    loader=Serializer(Loader, "preload workers persistent_workers prefetch pin_memory"),
    monitoring=Serializer(
        Monitoring,
        "log_every val_part_tokens val_whole sample_tokens sample_prompt keep_checkpoints background_saves "
        "compress patience profile last_val_tokens",
        validation=_INTERVAL,
        checkpoints=_INTERVAL,
    ),
    memory=MEMORY,
    closing=Serializer(Closing, "validation sample save upload report exit"),
    layout=LAYOUT,
)
