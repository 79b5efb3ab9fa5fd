"""The problem that an execution has to solve, and an estimate of the peak memory that any would take."""

from dataclasses import dataclass, replace

from gptlab.config.compose import Request
from gptlab.config.schema import GpuConfig, Precision, TrainConfig
from gptlab.data.facts import DataFacts
from gptlab.engine.execution import Execution
from gptlab.hardware.facts import CUDA_CONTEXT_BYTES, Hardware
from gptlab.model.shape import ModelSpec
from gptlab.optim.rules import BUNDLE_ELEMENTS, UpdateRule, rule_for
from gptlab.planning.layout import ONE_DEVICE, Layout
from gptlab.planning.settings import Memory
from gptlab.planning.speed import StepTime, step_time
from gptlab.units import GIB, MIB

HEADROOM = 0.1  # of the capacity, for fragmentation and for this estimate's error
ZERO_BUCKET_ELEMENTS = 2**24
_COMMUNICATOR_BYTES = {True: 500 * MIB, False: 40 * MIB}  # NCCL's buffers; gloo and its Python modules


def capacity_bytes(hardware: Hardware, cap_gb: float | None) -> int:
    """What the run's peak may reach. Free memory is read once the process has started."""
    cuda = hardware.kind == "cuda"
    free = hardware.free_bytes + (0 if cuda else hardware.resident_bytes)
    return free if cap_gb is None else max(0, min(free, int(cap_gb * GIB) - CUDA_CONTEXT_BYTES * cuda))


def loss_chunk_tokens(shape: ModelSpec, hardware: Hardware, capacity: int) -> int:
    """Larger chunks re-read the output layer less often. A CPU gains more from chunks that stay in cache."""
    logits = 2**22 if hardware.kind == "cpu" else min(2**29, capacity // 160)
    return 2 ** (max(256, logits // shape.padded_vocab_size).bit_length() - 1)


def checkpoint_bytes(shape: ModelSpec, optimizer: str) -> int:
    return shape.trained_bytes + rule_for(optimizer).state_bytes(shape.trained_bytes, shape.matrix_parameters)


@dataclass(frozen=True, kw_only=True)
class Problem:
    """What is already settled when a run's execution is chosen."""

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
    recordable: bool = True  # the task's loss, as a CUDA graph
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

    def fits(self, run: Execution) -> bool:
        return self.memory(run).total <= self.usable_bytes and self.host_fits(run)

    def host_fits(self, run: Execution) -> bool:
        if not (run.offload and self.cuda) or self.hardware.host_bytes is None:
            return True
        state = self.rule.state_bytes(self.shape.trained_bytes, self.shape.matrix_parameters)
        # Pinned memory is handed out in powers of two, which wastes about a third.
        return 1.5 * (state / self.layout.state_shards) <= self.hardware.host_bytes

    def memory(self, run: Execution) -> Memory:
        """Of the rank that holds the most."""
        shape, rule = self.shape if self.layout.holds_whole_model else self.shape.sharded(), self.rule
        state = rule.state_bytes(shape.trained_bytes, shape.matrix_parameters)
        update = rule.workspace_bytes(shape.matrix_parameters)
        if run.offload or rule.eight_bit:
            largest = max(shape.padded_vocab_size, shape.up_width) * shape.d_model  # never cut into bundles
            update = max(update, 10 * max(largest, min(BUNDLE_ELEMENTS, shape.matrix_parameters)))
        activations, loss, peak = shape.working_bytes(run, self.hardware.kind, update)
        loss = min(loss, peak - activations)  # on a CPU, part of it lies in memory that was freed
        libraries = self.hardware.resident_bytes + (155 if run.compile else 45) * MIB
        whole = Memory(
            weights=shape.frozen_bytes(run) + shape.trained_bytes,
            gradients=shape.trained_bytes,
            optimizer=0 if run.offload and self.cuda else state,
            activations=activations,
            loss=loss,
            workspace=peak - activations - loss + self.task_bytes,
            tokens=self.token_bytes,
            runtime=64 * MIB if self.cuda else libraries,  # on a GPU, cuBLAS's workspaces
        )
        return whole if self.layout.strategy == "single" else self._on_one_rank(whole, run)

    def _on_one_rank(self, whole: Memory, run: Execution) -> Memory:
        shape, layout = self.shape, self.layout
        # Tensor and pipeline parallelism divide the blocks, and leave the embedding whole.
        embedding_bytes = 4 * shape.padded_vocab_size * shape.d_model
        in_blocks = min(1.0, 4 * shape.matrix_parameters / shape.trained_bytes)
        stage_share = -(-shape.n_layer // layout.pipeline) / shape.n_layer
        own = 1 - in_blocks + in_blocks * stage_share / layout.tensor

        extra, weights = 0.0, whole.weights
        if layout.weight_shards > 1:  # the embedding and two blocks are whole at a time, with their gradients
            extra = 3 * (embedding_bytes + 2 * weights * in_blocks / shape.n_layer / layout.tensor)
        if layout.strategy == "deepspeed":  # it keeps a master copy of its shard, and buckets in flight
            weights = max(weights, 4 * shape.parameters)  # and a frozen base in fp32
            extra += (not (run.offload and self.cuda)) * whole.gradients / layout.state_shards
            extra += 3 * min(4 * ZERO_BUCKET_ELEMENTS, whole.gradients)
        # Under 1F1B the first stage holds a micro-batch for each stage, so activations don't shrink.
        # Under tensor parallelism the residual stream and the norms, about a third, are on every rank.
        own_activations = 1 if run.gradient_checkpointing == 1 else 1 / 3 + 2 / 3 / layout.tensor
        return replace(
            whole,
            weights=int(weights * own / layout.weight_shards),
            gradients=int(whole.gradients * own / layout.state_shards),
            optimizer=int(whole.optimizer * own / layout.state_shards),
            activations=int(whole.activations * own_activations),
            workspace=whole.workspace + int(extra),
            runtime=whole.runtime + _COMMUNICATOR_BYTES[self.cuda],
        )
