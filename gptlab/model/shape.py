"""What is known of a model without building it: its size, its FLOPs, its memory and what it supports.

Tracing the real model would take seconds and cannot stand in for an absent card, so memory comes from
formulas. Tests hold them against the tensors that the real model keeps.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, NamedTuple, Self

from gptlab.config.schema import Arch, Method
from gptlab.engine.execution import GATHERED_KEYS, KEPT_KEYS, Execution, checkpointed_layers
from gptlab.files import Serializer
from gptlab.units import MIB, format_count

Feature = Literal["fp8", "cuda_graphs", "model_parallel", "sharding", "offload_activations"]

# Tensor cores work in tiles, and an odd size such as GPT-2's 50,257 takes a much slower kernel.
VOCAB_MULTIPLE = 64
FP8_TILE = 16  # its kernels take only multiples of this, in every dimension
_NF4_BYTES = 0.52  # four bits, and the blocks' scales
_POOL_GAPS = 0.1  # an estimate, as a share of the activations: what graphs of other sizes cannot use again
_OWN_PAGES_BYTES = 32 * MIB
_LIBRARIES_BYTES = 80 * MIB  # peft and bitsandbytes, which are imported after the plan is made
_NARROW_KERNELS_BYTES = 100 * MIB  # that oneDNN builds for 16-bit micro-batches of many sizes
_LOGIT_GAPS = 16  # in chunks of 16-bit logits: what training the output layer leaves in a CPU's heap


@dataclass(frozen=True, kw_only=True)
class GPTShape:
    """gptlab's own GPT."""

    own_layers: ClassVar[bool] = True  # which have CPU forms, and gain from compiling on any device
    varying_batches: ClassVar[bool] = False  # whether micro-batches differ in their number of tokens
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
    dropout: float = 0.0
    attention_dropout: float | None = None  # if it differs
    token_noise: float = 0.0
    quick_dropout: bool = False
    d_head: int | None = None  # if the heads do not just share the width out
    tied: bool = True
    norm_eps: float = 1e-5
    rope_theta: float = 10_000.0
    llama_layers: bool = False  # whether it is a pretrained model that `LlamaLayer` computes

    @property
    def head_dim(self) -> int:
        return self.d_head or self.d_model // self.n_head

    @property
    def dropped_attention(self) -> float:
        return self.dropout if self.attention_dropout is None else self.attention_dropout

    @property
    def random_blocks(self) -> bool:
        return self.dropout > 0 or self.dropped_attention > 0

    @property
    def sequence_tokens(self) -> float:
        """In an average sequence."""
        return self.context

    @property
    def saved_tokens(self) -> float:
        """Those of them that are not computed, since another sequence of the step begins with them."""
        return 0

    @property
    def prefix_tokens(self) -> float:
        """Those of them that each micro-batch computes anew."""
        return 0

    @property
    def bias(self) -> bool:
        return self.arch == "gpt2"

    @property
    def padded_vocab_size(self) -> int:
        return -(-self.vocab_size // VOCAB_MULTIPLE) * VOCAB_MULTIPLE

    @property
    def qkv_width(self) -> int:
        return (self.n_head + 2 * self.n_kv_head) * self.head_dim

    @property
    def up_width(self) -> int:
        return self.d_mlp * (2 if self.arch == "modern" else 1)

    @property
    def matrix_parameters(self) -> int:
        """Weights in the blocks' matrices."""
        widths = self.qkv_width + self.n_head * self.head_dim + self.up_width + self.d_mlp
        return self.n_layer * self.d_model * widths

    @property
    def parameters(self) -> int:
        """All that is learned: a tied embedding counts once, and its padding not at all."""
        count = self.matrix_parameters + (2 - self.tied) * self.vocab_size * self.d_model
        gains = (2 * self.n_layer + 1) * self.d_model + 2 * self.n_layer * self.head_dim * self.qk_norm
        if self.arch == "modern":
            return count + gains
        biases = self.n_layer * (self.qkv_width + self.up_width + 2 * self.d_model)
        return count + 2 * gains + biases + self.context * self.d_model

    @property
    def flops_per_token(self) -> int:
        """Forward and backward, as MFU is usually counted: attention unmasked, no gradient checkpointing."""
        return 6 * self.matrix_parameters + self.head_flops + 12 * self.n_layer * self.d_model * self.context

    @property
    def head_flops(self) -> int:
        """The output layer's part of those."""
        return 6 * self.vocab_size * self.d_model

    @property
    def computed_share(self) -> float:
        """The tokens that pass the blocks, for each that is counted."""
        return 1.0

    @property
    def scored_share(self) -> float:
        """The same for the output layer."""
        return 1.0

    @property
    def forward_share(self) -> float:
        """Of a block's work. Gradient checkpointing does it twice."""
        return 1 / 3

    def moved_bytes(self, run: Execution) -> float:
        """Of the blocks' weights, in one pass."""
        return run.value_bytes * self.matrix_parameters

    def micro_batch_tokens(self, micro_batch_size: int) -> int:
        """The most in one micro-batch."""
        return micro_batch_size * self.context

    def micro_batches(self, sequences: int, micro_batch_size: int) -> int:
        """How many a usual step of that many sequences takes."""
        tokens = sequences * (self.sequence_tokens - self.saved_tokens)
        return max(1, math.ceil(tokens / self.micro_batch_tokens(micro_batch_size)))

    def sharded(self) -> Self:
        """As it is computed when no device holds all of its weights."""
        return self

    def obstacle(self, feature: Feature) -> str | None:
        """Why the model cannot use it, if it cannot."""
        sizes = (self.d_model, self.head_dim, self.d_mlp, self.context)
        if feature == "fp8" and any(size % FP8_TILE for size in sizes):
            return f"the model's widths and context must be multiples of {FP8_TILE}"
        return "it is for fine-tuning" if feature == "offload_activations" else None

    def leaner(self, presets: Mapping[str, "GPTShape"]) -> dict[str, "GPTShape"]:
        """Variants that need less memory, the mildest first, by the setting that selects each."""
        own: Any = {
            key: getattr(self, key) for key in ("context", "dropout", "attention_dropout", "quick_dropout")
        }
        alike = {name: replace(preset, **own) for name, preset in presets.items()}
        return {f"model={name}": p for name, p in reversed(alike.items()) if p.parameters < self.parameters}

    def describe(self, global_batch_size: int, micro_batch_size: int, accumulation: int) -> dict[str, str]:
        """The checklist's rows, for that global batch size, micro-batch and gradient accumulation."""
        cut = f"{accumulation} micro-batches of {micro_batch_size}" if accumulation > 1 else "one micro-batch"
        size = f"{self.n_layer} layers × {self.d_model}, {format_count(self.parameters)} parameters"
        step = f"{global_batch_size} × {self.context} tokens in {cut}"
        return {"model": f"{self.arch}, {size}", "step": step}

    def to_dict(self) -> dict[str, Any]:
        return SHAPE.dump(self)

    @property
    def trained_bytes(self) -> int:
        padding = (2 - self.tied) * (self.padded_vocab_size - self.vocab_size) * self.d_model
        return 4 * (self.parameters + padding)

    def frozen_bytes(self, run: Execution) -> int:
        return 0

    def working_bytes(self, run: Execution, device: str, update: int) -> tuple[int, int, int]:
        """The activations, the loss, and the peak with both in it. The optimizer's step takes `update`."""
        size, tokens = run.value_bytes, run.micro_batch_size * self.context
        cast_weights = 2 * self.matrix_parameters // self.n_layer if size == 2 else 0
        layer = tokens * self.layer_bytes_per_token(run, device) + cast_weights
        kept = self._kept(run, layer, tokens * run.hidden_bytes * self.d_model)
        logits = min(tokens, run.loss_chunk_tokens) * self.padded_vocab_size
        # The logits and the embedding each have two fp32 tensors, or one and two of 16 bits.
        plain_loss = 8 * (logits + self.padded_vocab_size * self.d_model)
        loss = plain_loss - (4 * logits if run.compile else 0) + tokens * self.d_model * (8 + 2 * size)
        peak, validation = self._peak(run, device, kept, layer, loss, update), plain_loss + layer // 2
        if device == "cpu":
            return kept, loss, peak
        # A CUDA graph keeps its memory between steps, so what runs outside it needs its own.
        return kept, loss, peak + validation if run.cuda_graphs else max(peak, validation)

    def layer_bytes_per_token(self, run: Execution, device: str) -> int:
        """What one block keeps for its backward pass."""
        size = run.value_bytes
        attention_size = 4 if run.attention == "fp32" else size
        width, queries_and_keys = self.d_model, (self.n_head + self.n_kv_head) * self.head_dim
        kept = 2 * width * (run.hidden_bytes + size)  # each norm's input and output
        kept += attention_size * (self.qkv_width + width) + size * (self.up_width + self.d_mlp)
        kept += size * width * (attention_size > size)  # attention's output, narrowed again
        if self.arch == "modern":
            # The unrotated ones share a tensor with the values, and stay unless attention copies those.
            copied = attention_size > size or (run.cpu_forms and self.dropped_attention > 0)
            kept += size * queries_and_keys * (not copied)
            kept += size * self.d_mlp * (not run.compile)
            kept += size * queries_and_keys * self.qk_norm * (not run.compile)
        if run.masked:
            kept += attention_size * self.context
        if self.dropout:
            kept += 2 * width * (size if device == "cpu" else 1)
        if self.dropped_attention and device != "cuda":  # only CUDA's kernels do that without storing them
            kept += self._score_bytes(device) - 4 * width * (attention_size > size)
            kept += 8 * (self.n_head - self.n_kv_head) * self.head_dim  # keys and values, for each head
        elif device == "mps":  # which trains with the math kernel
            kept += 4 * self.n_head * self.context
        return kept

    def _score_bytes(self, device: str) -> int:
        """For each token: attention's weights before and after dropout, and a mask unless that is shared."""
        return (8 if self.quick_dropout and device == "cpu" else 12) * self.n_head * self.context

    def _kept(self, run: Execution, layer: int, inputs: int) -> int:
        """Of all layers, given what one keeps without gradient checkpointing and with it."""
        checkpointed = checkpointed_layers(run.gradient_checkpointing, self.n_layer)
        return checkpointed * inputs + (self.n_layer - checkpointed) * layer

    def _peak(self, run: Execution, device: str, kept: int, layer: int, loss: int, update: int) -> int:
        # A layer that is run again takes the room of a later one that was kept, if there is one.
        checkpointed = checkpointed_layers(run.gradient_checkpointing, self.n_layer)
        again = checkpointed == self.n_layer
        if device != "cpu":
            return max(update, kept + max(loss, int(layer * (0.5 + again))))
        # Every layer's passing tensors leave gaps in the C library's heap, between those that are kept, and
        # the gaps stay resident. glibc gives a tensor from 32 MiB up its own pages, which leave none.
        tokens, heap = self.micro_batch_tokens(run.micro_batch_size), self._heap_shares(run)
        in_heap = float(4 * tokens * self.d_model < _OWN_PAGES_BYTES)
        scores = tokens * self._score_bytes(device) * (self.dropped_attention > 0)
        if 3 * _OWN_PAGES_BYTES <= scores < layer:
            in_heap *= 1 - scores / layer
        gaps = (
            in_heap * layer * (heap.kept * (self.n_layer - checkpointed) + heap.checkpointed * checkpointed)
        )
        training = kept + gaps + layer * (heap.again if again else heap.passing) + heap.loss * loss
        # The optimizer's step finds room in the gaps, until its stacks of matrices outgrow the heap.
        outside = min(0.85, max(0.0, 1.5 * (4 * self.matrix_parameters / _OWN_PAGES_BYTES - 2.3)))
        return int(max(training + outside * update, update))

    def _heap_shares(self, run: Execution) -> "_HeapShares":
        again = 1.8 if run.precision == "fp32" else 0.5
        return _HeapShares(0.48 if self.arch == "modern" else 0.23, 0.45, 0.55, again, 1.0)


class _HeapShares(NamedTuple):
    """What a CPU holds beyond what the backward pass keeps. They were fitted on random shapes, with glibc."""

    kept: float  # the gaps that a layer leaves, as a share of what it keeps
    checkpointed: float  # the same for a layer with gradient checkpointing
    passing: float  # in layers: what the backward pass works with
    again: float  # the same when it runs each layer again
    loss: float  # the share of the loss's tensors that finds no gap


@dataclass(frozen=True, kw_only=True)
class BaseShape(GPTShape):
    """A pretrained model that is being adapted. `arch` is the native architecture that it is most like."""

    own_layers = False
    varying_batches = True
    last_resort = "a smaller base"

    name: str
    method: Method
    all_parameters: int
    linear_parameters: int  # in the blocks
    trainable_parameters: int
    # Of the examples, which vary in length up to the context.
    mean_tokens: float
    label_share: float
    most_step_tokens: int  # in a step of the longest examples
    saved_share: float = 0.0  # of a step's tokens, by computing shared prefixes once
    plain: bool = False  # whether they are all raw text
    least_tokens: int = 0  # of a micro-batch, if examples that must stay together can exceed the context
    paired_tokens: float = 0.0  # what such examples share, which no other micro-batch has to compute again
    step_examples: int = 0  # that `most_step_tokens` is for
    attends_only: bool = True  # it has no convolutional or recurrent layer
    other_work: float = 0.0  # in a step, as a share of the work on its examples
    active_expert_parameters: int = 0  # of a mixture of experts: those that one token passes
    balanced_experts: int = 0  # in each layer, if their routers have a load-balancing loss
    token_rows: int = 0  # of the embedding, that are trained beside adapters
    trained_parts: str = ""  # in words, where that is not simply every layer
    adapter_keys: tuple[tuple[str, Any], ...] = ()  # the `lora` keys of an adapter that is continued

    @property
    def parameters(self) -> int:
        return self.all_parameters

    @property
    def matrix_parameters(self) -> int:
        return self.linear_parameters

    @property
    def sequence_tokens(self) -> float:
        return self.mean_tokens

    @property
    def saved_tokens(self) -> float:
        return self.saved_share * self.mean_tokens

    @property
    def prefix_tokens(self) -> float:
        return max(0.0, self.saved_tokens - self.paired_tokens)

    @property
    def flops_per_token(self) -> int:
        """A frozen matrix needs no gradient of its own, and logits are taken only where there is a label."""
        matrices = 2 / self.forward_share * (self.linear_parameters + self.active_expert_parameters)
        attention = 12 * self.n_layer * self.d_model * self.mean_tokens
        return int(self.computed_share * (matrices + attention)) + self.head_flops

    @property
    def head_flops(self) -> int:
        return int(2 / self.forward_share * self.scored_share * self.vocab_size * self.d_model)

    @property
    def computed_share(self) -> float:
        return (1 - self.saved_share) * (1 + self.other_work)

    @property
    def scored_share(self) -> float:
        return self.label_share * (1 + self.other_work)

    @property
    def forward_share(self) -> float:
        return 1 / 3 if self.method == "full" else 1 / 2

    def moved_bytes(self, run: Execution) -> float:
        """A 4-bit matrix is read, written out wide, and read again."""
        size = _NF4_BYTES + 2 * run.value_bytes if self.method == "qlora" else run.value_bytes
        return size * self.linear_parameters

    def micro_batch_tokens(self, micro_batch_size: int) -> int:
        if 0 < self.step_examples <= micro_batch_size:  # pairs and anchors can exceed that many contexts
            return self.most_step_tokens
        return min(max(micro_batch_size * self.context, self.least_tokens), self.most_step_tokens)

    def sharded(self) -> Self:
        return replace(self, llama_layers=False)

    def unshared(self) -> Self:
        """With every example computed whole."""
        most = self.most_step_tokens + round(self.saved_tokens * max(0, self.step_examples - 1))
        return replace(self, saved_share=0.0, most_step_tokens=most)

    def obstacle(self, feature: Feature) -> str | None:
        if feature == "model_parallel":
            return "is for pretraining. Fine-tune with parallel=ddp, fsdp or deepspeed"
        if feature == "cuda_graphs" and self.attention_dropout:
            return "this model drops attention's scores, which is computed example by example"
        if feature == "cuda_graphs" and not self.attends_only:
            return "this model's convolutional or recurrent layers take no packed examples"
        if feature == "fp8":
            return "the micro-batches of a fine-tune vary in size"
        if feature == "sharding" and self.method == "qlora":
            return "cannot shard 4-bit weights. Use finetune.method=lora, or parallel=ddp"
        return None

    def leaner(self, presets: Mapping[str, GPTShape]) -> dict[str, GPTShape]:
        usual = 9 * 2 * 16 * self.n_layer * self.d_model  # of rank 16
        adapted = replace(self, trainable_parameters=usual) if self.method == "full" else self
        methods: tuple[Method, ...] = ("lora", "qlora")
        return {f"finetune.method={m}": replace(adapted, method=m) for m in methods if m != self.method}

    def describe(self, global_batch_size: int, micro_batch_size: int, accumulation: int) -> dict[str, str]:
        trained = f"{self.method} trains {format_count(self.trainable_parameters)}"
        tokens = self.micro_batch_tokens(micro_batch_size)
        saving = f"; shared prefixes save about {self.saved_share:.0%}" * (self.saved_share >= 0.005)
        return {
            "model": f"{self.name}, {format_count(self.parameters)} parameters; {trained}",
            **({"trained": self.trained_parts} if self.trained_parts else {}),
            "step": f"{global_batch_size} examples, in micro-batches of up to {tokens:,} tokens{saving}",
        }

    def to_dict(self) -> dict[str, Any]:
        return BASE_SHAPE.dump(self)

    @property
    def trained_bytes(self) -> int:
        return 4 * self.trainable_parameters

    def frozen_bytes(self, run: Execution) -> int:
        quantised = self.linear_parameters if self.method == "qlora" else 0
        plain = 0 if self.method == "full" else self.all_parameters - quantised
        if plain and run.offload_activations and not self.tied:
            plain -= self.vocab_size * self.d_model
        return int(_NF4_BYTES * quantised) + run.value_bytes * plain

    def working_bytes(self, run: Execution, device: str, update: int) -> tuple[int, int, int]:
        full, tokens = self.method == "full", self.micro_batch_tokens(run.micro_batch_size)
        cast_weights = 2 * self.linear_parameters // self.n_layer if full and run.value_bytes == 2 else 0
        layer = tokens * self.layer_bytes_per_token(run, device) + cast_weights
        inputs = tokens * self.d_model * (4 if full else run.value_bytes) * (not run.offload_activations)
        kept = self._kept(run, layer, inputs)
        loss = 8 * self.vocab_size * (min(tokens, run.loss_chunk_tokens) + full * self.d_model)
        loss += 8 * tokens * self.token_rows  # their logits and its gradient, for every target at once
        kept += 8 * tokens * self.n_layer * self.balanced_experts  # the routers' logits and chances
        peak = self._peak(run, device, kept, layer, loss, update * full)
        # One matrix at a time is widened from 4 bits, and one layer's keys and values are gathered.
        if self.method == "qlora":
            peak += run.value_bytes * self.d_model * (self.up_width if self.llama_layers else self.d_mlp)
        if self.llama_layers and not full:  # the joined adapters, whose B matrices are partly zeros
            peak += int(1.5 * run.value_bytes * self.trainable_parameters)
        if self.saved_share and device == "cuda":
            peak += 4 * run.value_bytes * GATHERED_KEYS * tokens * self.n_kv_head * self.head_dim
        if run.cuda_graphs:  # which keep their memory, so the first validation and any sample need their own
            peak += loss + layer // 2 + int(_POOL_GAPS * kept)
        if device == "cpu" and run.value_bytes == 2:
            logits = 2 * self.vocab_size * min(tokens, run.loss_chunk_tokens)
            # Logits that are too large for the heap leave no gaps, but the loss then finds none to use.
            head = _LOGIT_GAPS * logits if logits < _OWN_PAGES_BYTES else loss // 3
            peak += _NARROW_KERNELS_BYTES + head * full
        return kept, loss, peak + _LIBRARIES_BYTES * (device == "cpu")

    def _heap_shares(self, run: Execution) -> _HeapShares:
        """Micro-batches of many sizes fill each other's gaps. In fp32 a frozen head is read in slices."""
        if self.method == "full":
            return _HeapShares(0.0, 0.4, 1.3, 1.3, 0.65)
        return _HeapShares(0.2, 0.5, 1.3, 1.3, 0.3 if run.precision == "fp32" else 1.0)

    def layer_bytes_per_token(self, run: Execution, device: str) -> int:
        size, width, heads_width = run.value_bytes, self.d_model, self.n_head * self.head_dim
        # transformers' own norms keep their inputs in fp32, and its MLP one more tensor.
        norm_size = size if self.llama_layers and self.method != "full" else 4
        mlp_tensors = 3 if self.llama_layers else 4 if self.arch == "modern" else 5
        kept = 2 * width * (norm_size + size) + size * heads_width
        if run.attention == "ungrouped":  # keys and values are repeated for each head
            kept += size * 4 * heads_width + 4 * self.n_head * self.context * (device == "mps")
        else:
            kept += (4 if device == "cpu" else size) * (self.qkv_width + heads_width)
        kept += size * self.d_mlp * mlp_tensors
        if self.qk_norm:
            kept += norm_size * (self.n_head + self.n_kv_head) * self.head_dim
        if self.saved_share and device == "cuda":  # the keys and values that were gathered
            kept += size * KEPT_KEYS * 2 * self.n_kv_head * self.head_dim
        if self.method == "full":
            return kept + 2 * size * width
        if self.dropout:  # peft copies each adapter's input
            kept += (size + 4) * (5 * width + heads_width + self.d_mlp)
        return kept


ModelSpec = GPTShape  # any model, as the planner sees it; a subclass overrides what differs

_SHAPE_KEYS = (
    "arch vocab_size context n_layer d_model n_head n_kv_head d_mlp qk_norm dropout d_head tied norm_eps "
    "rope_theta attention_dropout token_noise quick_dropout"
)
SHAPE = Serializer(GPTShape, _SHAPE_KEYS)
BASE_SHAPE = Serializer(
    BaseShape,
    f"{_SHAPE_KEYS} name method all_parameters linear_parameters trainable_parameters mean_tokens "
    "label_share most_step_tokens saved_share least_tokens paired_tokens other_work balanced_experts "
    "token_rows",
)
