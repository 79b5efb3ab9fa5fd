"""A plan: every setting of a run, settled. Nothing after it asks what device it is on."""

from dataclasses import asdict, astuple, dataclass, replace
from typing import Any, Literal, Self

from gptlab.config.schema import CompileMode, Precision, TrainConfig
from gptlab.hardware.facts import Hardware
from gptlab.model.shape import GPTShape
from gptlab.optim.optimizer import OptimizerSettings
from gptlab.optim.schedule import Schedule
from gptlab.planning.layout import ONE_DEVICE, Layout
from gptlab.planning.notes import Decision

FORMAT_VERSION = 1
VALIDATION_SPEEDUP = 3  # over training, which also has a backward pass

AttentionKernel = Literal["fastest", "ungrouped", "fp32"]


@dataclass(frozen=True, kw_only=True)
class Execution:
    """How a step is computed. None of it changes what is learned, beyond rounding."""

    precision: Precision
    batch_size: int  # sequences in one forward pass
    compile: CompileMode | Literal[False]
    cuda_graphs: bool = False
    recompute: bool = False
    offload: bool = False
    attention: AttentionKernel = "fastest"
    masked: bool = False  # whether attention takes a mask of the documents
    loss_chunk_tokens: int = 1024
    deterministic: bool = False
    onednn: bool = False  # for fp32 products
    cpu_forms: bool = False  # those of `model.cpu`
    fp8: bool = False  # for the blocks' products, with all else in `precision`

    @property
    def precision_name(self) -> str:
        return "fp8" if self.fp8 else self.precision

    def lighter(self) -> Self | None:
        """What to try after running out of memory, if anything is left."""
        if self.batch_size > 1:
            return replace(self, batch_size=self.batch_size // 2, cuda_graphs=False)
        if self.cuda_graphs or not self.recompute:
            return replace(self, recompute=self.recompute or not self.cuda_graphs, cuda_graphs=False)
        return None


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

    @property
    def total(self) -> int:
        return sum(astuple(self))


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
        return sum(astuple(self))


@dataclass(frozen=True, kw_only=True)
class Length:
    """The run ends at whichever limit comes first."""

    max_steps: int | None
    max_sequences: int | None  # less than the steps hold when the last step is short
    max_seconds: float | None


@dataclass(frozen=True, kw_only=True)
class Cadence:
    steps: int | None = None
    seconds: float | None = None
    epochs: float | None = None


@dataclass(frozen=True, kw_only=True)
class Monitoring:
    log_every: int
    validation: Cadence
    val_part_tokens: int  # in each validation before the last
    val_whole: bool  # whether the last covers the whole split; a trial's does not
    sample_tokens: int
    sample_prompt: str
    checkpoints: Cadence | None
    keep_checkpoints: int
    background_saves: bool = False  # from a copy in host memory
    compress: bool = False
    patience: int | None = None
    profile: bool = False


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
    model: GPTShape
    execution: Execution
    step_size: int  # sequences in one step
    length: Length
    optimizer: OptimizerSettings
    schedule: Schedule
    label_smoothing: float
    border_token: int | None  # attention stops at it; None lets attention cross documents
    seed: int
    loader: Loader
    monitoring: Monitoring
    trial: bool
    capacity_bytes: int
    # These four are estimates.
    memory: Memory
    tokens_per_second: float
    warm_up_seconds: float  # compiling
    closing: Closing
    decisions: tuple[Decision, ...]
    warnings: tuple[str, ...]
    first_sequence: int = 0  # where a resumed run goes on
    layout: Layout = ONE_DEVICE

    @property
    def seq_len(self) -> int:
        return self.model.context

    @property
    def accumulation(self) -> int:
        return -(-self.layout.share(self.step_size) // self.execution.batch_size)

    @property
    def memory_bytes(self) -> int:
        return self.memory.total

    @property
    def seconds(self) -> float:
        """From the first step to the end."""
        tokens = (
            (self.length.max_sequences or float("inf")) - self.first_sequence
        ) * self.model.sequence_tokens
        by_steps = self.warm_up_seconds + tokens / self.tokens_per_second + self.closing.seconds
        return min(by_steps, self.length.max_seconds or float("inf"))

    def at_rate(self, tokens_per_second: float, warm_up_seconds: float | None = None) -> Self:
        validation = self.closing.validation * self.tokens_per_second / tokens_per_second
        return replace(
            self,
            tokens_per_second=tokens_per_second,
            warm_up_seconds=self.warm_up_seconds if warm_up_seconds is None else warm_up_seconds,
            closing=replace(self.closing, validation=validation),
        )

    def mfu(self, tokens_per_second: float) -> float:
        return tokens_per_second * self.model.flops_per_token / (self.hardware.peak_flops * self.layout.ranks)

    def to_dict(self) -> dict[str, Any]:
        """The content of `plan.json`."""
        values = asdict(self)
        execution = values.pop("execution")
        del values["decisions"]
        return {
            "format_version": FORMAT_VERSION,
            "fits": True,  # what does not fit is refused, and has no plan
            **execution,
            "precision": self.execution.precision_name,
            "accumulation": self.accumulation,
            "seq_len": self.seq_len,
            "parameters": self.model.parameters,
            "memory_bytes": self.memory_bytes,
            "seconds": self.seconds,
            **values,
            "reasons": [str(decision) for decision in self.decisions],
        }

    def resolve(self, config: TrainConfig) -> dict[str, Any]:
        """The config with this plan's decisions written into it."""
        values = asdict(config)
        for decision in self.decisions:
            group, key = decision.key.split(".")
            values[group][key] = decision.value
        return values
