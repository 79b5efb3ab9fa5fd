"""What is known of a model without building it: its sizes, its FLOPs and what it supports.

Code outside the model sources reads a `ModelShape`, and never asks which subclass it has.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, Self

from gptlab.config.schema import Arch, Method
from gptlab.engine.execution import KEPT_KEYS, Execution
from gptlab.files import Serializer
from gptlab.model.hybrid import HybridSizes
from gptlab.model.workload import WORKLOAD, Workload
from gptlab.units import format_count

Feature = Literal["fp8", "cuda_graphs", "model_parallel", "sharding", "offload_activations", "mlp_tiles"]

# Tensor cores work in tiles, and an odd size such as GPT-2's 50,257 takes a much slower kernel.
VOCAB_MULTIPLE = 64
FP8_TILE = 16  # fp8 kernels take only multiples of this, in every dimension
NF4_BYTES = 0.52  # for a quantized weight: four bits, and its share of its block's scale
NF4_BLOCK = 64  # the weights that share a scale


@dataclass(frozen=True, kw_only=True)
class ModelShape(ABC):
    """A model as the planner sees it, with the workload that it is to be trained on."""

    has_cpu_forms: ClassVar[bool]  # whether `model.cpu` has faster forms of its layers
    gains_from_compiling_anywhere: ClassVar[bool]  # and not only on an NVIDIA GPU
    takes_onednn_when_sharded: ClassVar[bool]
    last_resort: ClassVar[str | None] = None  # the remedy when no leaner variant fits

    arch: Arch
    vocab_size: int
    context: int
    n_layer: int
    d_model: int
    n_head: int
    n_kv_head: int
    d_mlp: int
    qk_norm: bool
    workload: Workload
    dropout: float = 0.0
    attention_dropout: float | None = None  # None means the same as `dropout`
    token_noise: float = 0.0
    quick_dropout: bool = False
    d_head: int | None = None  # None means the width over the number of heads
    tied: bool = True
    norm_eps: float = 1e-5
    rope_theta: float = 10_000.0
    fused_layers: bool = False  # whether `LlamaLayer` computes the blocks, with their matrices joined
    hybrid: HybridSizes | None = None  # its layers that do not attend, if it is of a family in `hf.families`
    active_expert_parameters: int = 0  # the weights of the experts that one token passes
    expert_parameters: int = 0  # the weights of all experts
    chosen_experts: int = 0  # how many a token passes in a layer
    largest_stack: int = 0  # the most weights in one tensor of a layer's experts
    expert_adapter_values: int = 0  # in the experts' adapters, once their ranks are padded for the kernels
    balanced_experts: int = 0  # the experts in each layer, if their routers have a load-balancing loss
    token_rows: int = 0  # the rows of a frozen embedding that are trained

    # Sizes

    @property
    def head_dim(self) -> int:
        return self.d_head or self.d_model // self.n_head

    @property
    def padded_vocab_size(self) -> int:
        return math.ceil(self.vocab_size / VOCAB_MULTIPLE) * VOCAB_MULTIPLE

    @property
    def qkv_width(self) -> int:
        return (self.n_head + 2 * self.n_kv_head) * self.head_dim

    @property
    def up_width(self) -> int:
        """The outputs of the MLP's first matrix, which include the gate if there is one."""
        return 2 * self.d_mlp if self.arch == "modern" else self.d_mlp

    @property
    def dropped_attention(self) -> float:
        return self.dropout if self.attention_dropout is None else self.attention_dropout

    @property
    def random_blocks(self) -> bool:
        return self.dropout > 0 or self.dropped_attention > 0

    @property
    @abstractmethod
    def parameters(self) -> int:
        """All the weights. A tied embedding counts once, and its padding not at all."""

    @property
    @abstractmethod
    def matrix_parameters(self) -> int:
        """The weights in the blocks' matrices."""

    @property
    @abstractmethod
    def logit_width(self) -> int:
        """How many logits the output layer computes for a token."""

    def kv_cache_bytes(self, tokens: int, value_bytes: int) -> int:
        """The keys and values of a text of that many tokens in all layers, with a hybrid model's states."""
        layer_bytes = 2 * self.n_kv_head * self.head_dim * tokens * value_bytes
        if not self.hybrid:
            return self.n_layer * layer_bytes
        return (self.n_layer - self.hybrid.layers) * layer_bytes + self.hybrid.state_bytes(value_bytes)

    def micro_batch_tokens(self, micro_batch_size: int) -> int:
        """The most tokens that one micro-batch holds."""
        return self.workload.micro_batch_tokens(micro_batch_size, self.context)

    def with_workload(self, **changes: Any) -> Self:
        return replace(self, workload=replace(self.workload, **changes))

    # What is trained

    @property
    @abstractmethod
    def trained_bytes(self) -> int:
        """The bytes of the trained weights, which are always in fp32."""

    @property
    @abstractmethod
    def training_label(self) -> str:
        """How the weights are trained, in one word: `pretrain`, `full`, `lora` or `qlora`."""

    @property
    def trains_all_weights(self) -> bool:
        return True

    @property
    def quantized_parameters(self) -> int:
        """The frozen weights that are held in 4 bits."""
        return 0

    @property
    def quantized_expert_parameters(self) -> int:
        """Those of them that belong to experts."""
        return 0

    @property
    def noise_rate(self) -> float:
        """The dropout or token noise that the `model` keys of the config have set."""
        return 0.0

    # Work

    @property
    def forward_share(self) -> float:
        """The forward pass's share of a block's work. A frozen matrix needs no gradient of its weights."""
        return 1 / 3 if self.trains_all_weights else 1 / 2

    @property
    def flops_per_token(self) -> int:
        """Forward and backward, as MFU is usually counted: attention unmasked, no gradient checkpointing."""
        matrices = 2 / self.forward_share * (self.matrix_parameters + self.active_expert_parameters)
        attention = 12 * self.n_layer * self.d_model * self.workload.mean_tokens
        return int(self.workload.computed_share * (matrices + attention)) + self.head_flops

    @property
    def head_flops(self) -> int:
        """The output layer's part of `flops_per_token`. Logits are taken only where there is a label."""
        return int(2 / self.forward_share * self.workload.scored_share * self.vocab_size * self.d_model)

    @abstractmethod
    def relative_launches(self, *, compiled: bool) -> float:
        """An estimate of the kernels that a block launches, where a block of the native GPT counts as 1."""

    # What the model's code holds in a pass. `planning.memory` builds a run's peak from these.

    @abstractmethod
    def block_bytes_per_token(self, run: Execution, device: str) -> int:
        """What one block keeps for its backward pass."""

    def mlp_bytes_per_token(self, run: Execution) -> int:
        """The part of that which is not kept if the MLP is computed in tiles."""
        return 0

    @abstractmethod
    def residual_bytes(self, run: Execution) -> int:
        """The bytes of one value of the residual stream."""

    def loss_bytes(self, run: Execution, plain_bytes: int) -> int:
        """What the loss holds in training, given what it holds in validation."""
        return plain_bytes

    # What it supports

    @abstractmethod
    def obstacle(self, feature: Feature) -> str | None:
        """Why the model cannot use that feature, or None if it can."""

    @abstractmethod
    def leaner(self, presets: Mapping[str, "GPTShape"]) -> Mapping[str, "ModelShape"]:
        """Variants that need less memory, the mildest first, by the setting that selects each."""

    def sharded(self) -> Self:
        """The shape as it is computed when no device holds all of its weights."""
        return replace(self, fused_layers=False) if self.fused_layers else self

    @abstractmethod
    def describe(self, global_batch_size: int, micro_batch_size: int, accumulation: int) -> dict[str, str]:
        """The checklist's rows on the model and on a step."""

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """The shape as plans and checkpoints store it."""


@dataclass(frozen=True, kw_only=True)
class GPTShape(ModelShape):
    """The native GPT."""

    has_cpu_forms = True
    gains_from_compiling_anywhere = True
    takes_onednn_when_sharded = False

    workload: Workload = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "workload", Workload.of_windows(self.context))  # the class is frozen

    @property
    def bias(self) -> bool:
        return self.arch == "gpt2"

    @property
    def _embeddings(self) -> int:
        return 1 if self.tied else 2

    @property
    def parameters(self) -> int:
        count = self.matrix_parameters + self._embeddings * self.vocab_size * self.d_model
        gains = (2 * self.n_layer + 1) * self.d_model
        if self.qk_norm:
            gains += 2 * self.n_layer * self.head_dim
        if self.arch == "modern":
            return count + gains
        biases = gains + self.n_layer * (self.qkv_width + self.up_width + 2 * self.d_model)
        positions = self.context * self.d_model
        return count + gains + biases + positions

    @property
    def matrix_parameters(self) -> int:
        widths = self.qkv_width + self.n_head * self.head_dim + self.up_width + self.d_mlp
        return self.n_layer * self.d_model * widths

    @property
    def logit_width(self) -> int:
        return self.padded_vocab_size

    @property
    def trained_bytes(self) -> int:
        padding = self._embeddings * (self.padded_vocab_size - self.vocab_size) * self.d_model
        return 4 * (self.parameters + padding)

    @property
    def training_label(self) -> str:
        return "pretrain"

    @property
    def noise_rate(self) -> float:
        return self.dropout or self.dropped_attention or self.token_noise

    def relative_launches(self, *, compiled: bool) -> float:
        return 1.0

    def block_bytes_per_token(self, run: Execution, device: str) -> int:
        size, width = run.value_bytes, self.d_model
        attention_size = 4 if run.attention == "fp32" else size
        upcast = attention_size > size  # whether attention computes in fp32 in a 16-bit model
        grouped_by_length = run.masked and (device != "cuda" or self.dropped_attention > 0)  # the documents
        kept = 2 * width * (run.hidden_bytes + size)  # each norm's input and output
        kept += attention_size * (self.qkv_width + width) + size * (self.up_width + self.d_mlp)
        if upcast or grouped_by_length:
            kept += size * width  # attention's output, cast back to 16 bits or put back in order
        if self.arch == "modern":
            queries_and_keys = size * (self.n_head + self.n_kv_head) * self.head_dim
            # Before rotation they share a tensor with the values, so they stay unless the values are copied.
            if not (upcast or grouped_by_length or (run.cpu_forms and self.dropped_attention > 0)):
                kept += queries_and_keys
            if not run.compile:  # a compiled block computes these again in its backward pass
                kept += size * self.d_mlp
                if self.qk_norm:
                    kept += queries_and_keys
        if grouped_by_length:  # with about 15% of padding
            kept += int(0.15 * attention_size * (self.qkv_width + width))
        if self.dropout:  # two masks
            kept += 2 * width * (size if device == "cpu" else 1)
        scores = self.n_head * self.context
        if self.dropped_attention and device != "cuda":  # only CUDA's kernels need not store the scores
            # The scores before and after dropout, and the mask unless the heads share one.
            kept += scores * (8 if self.quick_dropout and device == "cpu" else 12)
            kept += 8 * (self.n_head - self.n_kv_head) * self.head_dim  # keys and values, for each head
            if upcast:
                kept -= 4 * width  # this kernel does not keep its fp32 output
        elif device == "mps":  # it trains with the math kernel, which stores the scores
            kept += 4 * scores
        return kept

    def residual_bytes(self, run: Execution) -> int:
        return run.hidden_bytes

    def loss_bytes(self, run: Execution, plain_bytes: int) -> int:
        tokens = self.micro_batch_tokens(run.micro_batch_size)
        held = plain_bytes + tokens * self.d_model * (8 + 2 * run.value_bytes)  # its input, and the gradient
        if run.compile:  # which saves one fp32 copy of the logits
            held -= 4 * min(tokens, run.loss_chunk_tokens) * self.logit_width
        return held

    def obstacle(self, feature: Feature) -> str | None:
        sizes = (self.d_model, self.head_dim, self.d_mlp, self.context)
        if feature == "fp8" and any(size % FP8_TILE for size in sizes):
            return f"the model's widths and context must be multiples of {FP8_TILE}"
        return "it is for fine-tuning" if feature in ("offload_activations", "mlp_tiles") else None

    def leaner(self, presets: Mapping[str, "GPTShape"]) -> dict[str, "GPTShape"]:
        variants = {}
        for name in reversed(list(presets)):
            variant = replace(
                presets[name],
                context=self.context,
                dropout=self.dropout,
                attention_dropout=self.attention_dropout,
                quick_dropout=self.quick_dropout,
            )
            if variant.parameters < self.parameters:
                variants[f"model={name}"] = variant
        return variants

    def describe(self, global_batch_size: int, micro_batch_size: int, accumulation: int) -> dict[str, str]:
        cut = f"{accumulation} micro-batches of {micro_batch_size}" if accumulation > 1 else "one micro-batch"
        size = f"{self.n_layer} layers × {self.d_model}, {format_count(self.parameters)} parameters"
        step = f"{global_batch_size} × {self.context} tokens in {cut}"
        return {"model": f"{self.arch}, {size}", "step": step}

    def to_dict(self) -> dict[str, Any]:
        return _GPT_SHAPE.dump(self)

    @staticmethod
    def from_dict(stored: Mapping[str, Any]) -> "GPTShape":
        return _GPT_SHAPE.load(stored)


@dataclass(frozen=True, kw_only=True)
class BaseShape(ModelShape):
    """A pretrained model from transformers. `arch` is the native architecture that it is most like."""

    has_cpu_forms = False
    gains_from_compiling_anywhere = False
    takes_onednn_when_sharded = True
    last_resort = "a smaller base"

    name: str
    method: Method
    all_parameters: int
    linear_parameters: int  # in the blocks
    trainable_parameters: int
    takes_packs: bool = True  # whether each of its layers can keep packed examples apart
    dora: bool = False
    quantizable_experts: bool = False  # whether QLoRA holds its experts in 4 bits
    tileable: bool = True  # whether its MLPs and experts can be computed in tiles
    extra_norms: int = 0  # in a block, beyond the usual two; Gemma also has one after attention and the MLP
    most_positions: int | None = None  # the longest context that it takes, if it states one
    trained_parts: str = ""  # what is trained, in words, where that is not simply every layer
    adapter_keys: tuple[tuple[str, Any], ...] = ()  # the `lora` keys of an adapter that is continued

    @property
    def parameters(self) -> int:
        return self.all_parameters

    @property
    def matrix_parameters(self) -> int:
        return self.linear_parameters

    @property
    def logit_width(self) -> int:
        return self.vocab_size

    @property
    def trained_bytes(self) -> int:
        return 4 * self.trainable_parameters

    @property
    def training_label(self) -> str:
        return self.method

    @property
    def trains_all_weights(self) -> bool:
        return self.method == "full"

    @property
    def quantized_parameters(self) -> int:
        return self.linear_parameters + self.quantized_expert_parameters if self.method == "qlora" else 0

    @property
    def quantized_expert_parameters(self) -> int:
        return self.expert_parameters if self.method == "qlora" and self.quantizable_experts else 0

    def relative_launches(self, *, compiled: bool) -> float:
        return 0.6 if self.fused_layers and not compiled else 1.5

    def block_bytes_per_token(self, run: Execution, device: str) -> int:
        size, width, heads_width = run.value_bytes, self.d_model, self.n_head * self.head_dim
        # The norms of transformers keep their inputs in fp32.
        norm_size = size if self.fused_layers and not self.trains_all_weights else 4
        kept = 2 * width * (norm_size + size) + size * heads_width + self.mlp_bytes_per_token(run)
        kept += self.extra_norms * width * (5 + size)  # in fp32; fitted to traced allocations
        without_attention = kept
        if run.attention == "ungrouped":  # keys and values are repeated for each head
            kept += size * 4 * heads_width
            if device == "mps":  # it trains with the math kernel, which stores the scores
                kept += 4 * self.n_head * self.context
        else:
            kept += (4 if device == "cpu" else size) * (self.qkv_width + heads_width)
        if self.qk_norm:
            kept += norm_size * (self.n_head + self.n_kv_head) * self.head_dim
        if self.workload.saved_share and device == "cuda":  # the keys and values that were gathered
            kept += size * KEPT_KEYS * 2 * self.n_kv_head * self.head_dim
        if self.hybrid:  # all blocks count as the larger kind
            mixing = self.hybrid.kept_bytes(size, trains_all_weights=self.trains_all_weights)
            kept = max(kept, without_attention + mixing)
        if self.trains_all_weights:
            kept += 2 * size * width
        elif self.dropout:  # peft copies each adapter's input
            kept += (size + 4) * (5 * width + heads_width)
        if self.dora:  # each layer's output before it is scaled, and with dropout peft's two parts of it
            kept += size * (2 if self.dropout else 1) * (self.qkv_width + self.up_width + 2 * width)
        return kept

    def mlp_bytes_per_token(self, run: Execution) -> int:
        tensors = 3 if self.fused_layers else 4 if self.arch == "modern" else 5  # transformers keeps more
        # Each expert has a copy of its tokens, and keeps its activations both with and without their weights.
        experts_width = self.active_expert_parameters // (3 * self.d_model * self.n_layer)
        for_experts = self.chosen_experts * self.d_model + experts_width
        kept = run.value_bytes * (tensors * self.d_mlp + for_experts)
        if self.dropout and not self.trains_all_weights:
            kept += (run.value_bytes + 4) * self.d_mlp
        return kept

    def residual_bytes(self, run: Execution) -> int:
        return 4 if self.trains_all_weights else run.value_bytes

    def obstacle(self, feature: Feature) -> str | None:
        if feature == "model_parallel":
            return "is for pretraining. Fine-tune with parallel=ddp, fsdp or deepspeed"
        if feature == "cuda_graphs" and self.attention_dropout:
            return "this model drops attention's scores, which is computed example by example"
        if feature == "cuda_graphs" and not self.takes_packs:
            return "this model's convolutional or recurrent layers take no packed examples"
        if feature == "mlp_tiles" and not self.tileable:
            return "this model has no MLPs that are known to treat each token alone"
        if feature == "fp8":
            return "the micro-batches of a fine-tune vary in size"
        if feature == "sharding" and self.method == "qlora":
            return "cannot shard 4-bit weights. Use finetune.method=lora, or parallel=ddp"
        return None

    def leaner(self, presets: Mapping[str, GPTShape]) -> dict[str, "BaseShape"]:
        adapted = self
        if self.method == "full":  # adapters of rank 16 have about this many weights
            adapted = replace(self, trainable_parameters=16 * 18 * self.n_layer * self.d_model)
        methods: tuple[Method, ...] = ("lora", "qlora")
        others = (method for method in methods if method != self.method)
        return {f"finetune.method={method}": replace(adapted, method=method) for method in others}

    def describe(self, global_batch_size: int, micro_batch_size: int, accumulation: int) -> dict[str, str]:
        trained = f"{self.method} trains {format_count(self.trainable_parameters)}"
        rows = {"model": f"{self.name}, {format_count(self.parameters)} parameters; {trained}"}
        if self.trained_parts:
            rows["trained"] = self.trained_parts
        tokens = self.micro_batch_tokens(micro_batch_size)
        rows["step"] = (
            f"{global_batch_size} {self.workload.unit}, in micro-batches of up to {tokens:,} tokens"
        )
        if self.workload.saved_share >= 0.005:
            rows["step"] += f"; shared prefixes save about {self.workload.saved_share:.0%}"
        return rows

    def to_dict(self) -> dict[str, Any]:
        return _BASE_SHAPE.dump(self) | WORKLOAD.dump(self.workload)

    @staticmethod
    def from_dict(stored: Mapping[str, Any]) -> "BaseShape":
        return _BASE_SHAPE.load(stored, workload=WORKLOAD.load(stored))


_SIZE_KEYS = (
    "arch vocab_size context n_layer d_model n_head n_kv_head d_mlp qk_norm dropout d_head tied norm_eps "
    "rope_theta attention_dropout token_noise quick_dropout"
)
_GPT_SHAPE = Serializer(GPTShape, _SIZE_KEYS)
_BASE_SHAPE = Serializer(
    BaseShape,
    f"{_SIZE_KEYS} name method all_parameters linear_parameters trainable_parameters balanced_experts "
    "token_rows",
)
