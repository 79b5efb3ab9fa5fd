"""The GPT, in two architectures that stock tools load.

`modern` computes the same function as transformers' Qwen3 (or Llama, without QK-norm): RMSNorm,
rotary positions and SwiGLU. `gpt2` has LayerNorm, learned positions, GELU and biases.
"""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from gptlab.data.examples.packing import Branches
from gptlab.engine.attention import Kernel, RowKernel, by_length, causal_attention
from gptlab.engine.causal_lm import CausalLM, ParallelPair
from gptlab.engine.execution import checkpointed_layers
from gptlab.engine.loss import ChunkedLoss
from gptlab.model.decoding import GPTDecoding
from gptlab.model.dropout import Dropout, dropped_attention, with_noise
from gptlab.model.shape import GPTShape

INIT_STD = 0.02


def rotate(x: Tensor, rotary: Tensor) -> Tensor:
    """Turn each pair (i, i + head_dim / 2) of a head by its position's angle."""
    cos, signed_sin = rotary  # (time, 1, head_dim)
    return x * cos + x.roll(x.size(-1) // 2, dims=-1) * signed_sin


class Norm(nn.Module):
    """RMSNorm, or GPT-2's LayerNorm."""

    def __init__(self, shape: GPTShape, width: int) -> None:
        super().__init__()
        self.eps = shape.norm_eps
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width)) if shape.bias else None
        self.rms_norm: Callable[..., Tensor] = F.rms_norm

    def forward(self, x: Tensor) -> Tensor:
        # The kernels sum in fp32 by themselves. Autocast would also make, and keep, an fp32 copy of x.
        with torch.autocast(x.device.type, enabled=False):
            gain = self.weight.to(x.dtype)
            if self.bias is None:
                return self.rms_norm(x, gain.shape, gain, self.eps)
            return F.layer_norm(x, gain.shape, gain, self.bias.to(x.dtype), self.eps)


class Attention(nn.Module):
    def __init__(self, shape: GPTShape) -> None:
        super().__init__()
        self.head_dim = shape.head_dim
        self.dropout, self.quick_dropout = shape.dropped_attention, shape.quick_dropout
        self.widths = [heads * shape.head_dim for heads in (shape.n_head, shape.n_kv_head, shape.n_kv_head)]
        self.qkv = nn.Linear(shape.d_model, sum(self.widths), bias=shape.bias)
        self.q_norm = Norm(shape, shape.head_dim) if shape.qk_norm else nn.Identity()
        self.k_norm = Norm(shape, shape.head_dim) if shape.qk_norm else nn.Identity()
        self.out = nn.Linear(self.widths[0], shape.d_model, bias=shape.bias)
        self.attend: RowKernel = causal_attention
        self.variable_length: Kernel | None = None  # for documents, where the device has such a kernel

    def forward(self, x: Tensor, rotary: Tensor | None, documents: Branches | None) -> Tensor:
        parts = self.qkv(x).split(self.widths, dim=-1)
        # Each is (batch, time, heads, head_dim).
        q, k, v = (part.unflatten(-1, (-1, self.head_dim)) for part in parts)
        q, k = self.q_norm(q), self.k_norm(k)
        if rotary is not None:
            q, k = rotate(q, rotary).to(v.dtype), rotate(k, rotary).to(v.dtype)
        dropout = self.dropout if self.training else 0.0
        attend = dropped_attention if dropout and self.quick_dropout and x.is_cpu else self.attend
        if documents is None:
            y = attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), dropout).transpose(1, 2)
            return self.out(y.flatten(2))
        q, k, v = (heads.flatten(0, 1).transpose(0, 1)[None] for heads in (q, k, v))  # as one packed row
        if self.variable_length:
            y = self.variable_length(q, k, v, documents, dropout, None, None)
        else:
            y = by_length(q, k, v, documents, dropout, attend)
        return self.out(y.reshape(*x.shape[:2], -1))


class MLP(nn.Module):
    def __init__(self, shape: GPTShape) -> None:
        super().__init__()
        self.gated = shape.arch == "modern"
        self.widths = [shape.d_mlp] * (2 if self.gated else 1)  # SwiGLU's gate and value in one product
        self.up = nn.Linear(shape.d_model, sum(self.widths), bias=shape.bias)
        self.out = nn.Linear(shape.d_mlp, shape.d_model, bias=shape.bias)
        self.gelu: Callable[[Tensor], Tensor] = partial(F.gelu, approximate="tanh")

    def forward(self, x: Tensor) -> Tensor:
        if self.gated:
            gate, value = self.up(x).chunk(2, dim=-1)
            return self.out(F.silu(gate) * value)
        return self.out(self.gelu(self.up(x)))


class Block(nn.Module):
    def __init__(self, shape: GPTShape) -> None:
        super().__init__()
        self.attention_norm = Norm(shape, shape.d_model)
        self.attention = Attention(shape)
        self.mlp_norm = Norm(shape, shape.d_model)
        self.mlp = MLP(shape)
        self.dropout = Dropout(shape)

    def forward(self, x: Tensor, rotary: Tensor | None, documents: Branches | None = None) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x), rotary, documents))
        return x + self.dropout(self.mlp(self.mlp_norm(x)))


class Elsewhere(nn.Module):
    """Replaces a layer that another stage of a pipeline holds, so that the rest keep their names."""

    def forward(self, x: Tensor, *_: object) -> Tensor:
        return x


class GPT(CausalLM):
    spec: GPTShape
    rotary: Tensor | None
    masks_documents = False  # whether the run stops attention at documents' boundaries

    def __init__(self, shape: GPTShape) -> None:
        super().__init__()
        self.spec, self.loss, self.gradient_checkpointing = shape, ChunkedLoss(shape.vocab_size), False
        modern = shape.arch == "modern"
        self.embedding = nn.Embedding(shape.padded_vocab_size, shape.d_model)
        self.head = None if shape.tied else nn.Linear(shape.d_model, shape.padded_vocab_size, bias=False)
        self.positions = None if modern else nn.Embedding(shape.context, shape.d_model)
        self.register_buffer("rotary", _rotary_table(shape) if modern else None, persistent=False)
        self.dropout = Dropout(shape)
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.n_layer))
        self.norm = Norm(shape, shape.d_model)
        self._initialise()

    @torch.no_grad()
    def _initialise(self) -> None:
        for name, parameter in self.named_parameters():
            # With its output projections at zero, each block starts as the identity, at any depth.
            if name.endswith(("out.weight", "bias")):
                parameter.zero_()
            elif parameter.ndim == 2:
                parameter.normal_(std=INIT_STD)
        self.embedding.weight[self.spec.vocab_size :] = self.output_weight[self.spec.vocab_size :] = 0
        # With tied embeddings, a stack of identities would predict each token to repeat itself: a first
        # loss of 20 at width 1,024. Alternating signs in the last gain cancel that.
        self.norm.weight[1::2] = -1

    def forward(
        self,
        ids: Tensor,
        positions: Tensor | None = None,
        *,
        branches: Branches | None = None,
        keep: Tensor | None = None,
        hidden: Tensor | None = None,
    ) -> Tensor:
        """`positions` without `branches` are read back, which waits for the device.

        A pipeline's later stages give the `hidden` states that the stage before made of the same ids.
        """
        end = ids.size(1)
        if end > self.spec.context:
            raise ValueError(f"{end} tokens exceed the model's context of {self.spec.context}")
        if positions is None:
            places = torch.arange(end, device=ids.device)
        else:
            places = positions  # rotary positions are relative, so only learned ones need this
            branches = branches or self.document_branches((positions == 0).cpu().numpy())
        if branches and self.documents_in_one_call:  # or each number of documents would be compiled apart
            torch._dynamo.maybe_mark_dynamic(branches.bounds, 1)
        x = self._embed(ids, places) if hidden is None else hidden
        rotary = None if self.rotary is None else self.rotary[:, :end].to(x.dtype)
        checkpointed = checkpointed_layers(self.gradient_checkpointing, len(self.blocks))
        for number, block in enumerate(self.blocks):
            if number < checkpointed and torch.is_grad_enabled():
                random = self.spec.random_blocks
                x = checkpoint(block, x, rotary, branches, use_reentrant=False, preserve_rng_state=random)
            else:
                x = block(x, rotary, branches)
        return self.norm(x) if keep is None else self.norm(x).flatten(0, 1)[keep]

    def prepare_for_graphs(self, micro_batch_size: int | None, *, largest: bool = False) -> str | None:
        if not self.masks_documents or self.documents_in_one_call:
            return None
        if self.spec.dropped_attention:
            return "with data.mask_documents=true they need model.attention_dropout=0"
        return "with data.mask_documents=true they need variable-length attention"

    def _embed(self, ids: Tensor, places: Tensor) -> Tensor:
        x = self.embedding(with_noise(ids, self.spec.token_noise if self.training else 0.0))
        if self.positions is not None:
            x = x + self.positions(places)
        return self.dropout(x.to(_residual_dtype(x)))

    @property
    def output_weight(self) -> Tensor:
        return (self.head or self.embedding).weight

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device  # a pipeline's stage may have no output layer

    @property
    def max_positions(self) -> int:
        return self.spec.context

    @property
    def has_dropout(self) -> bool:
        return self.spec.random_blocks or self.spec.token_noise > 0

    def logit_gains(self) -> list[str]:
        return [name for name, _ in self.norm.named_parameters("norm")]

    def load_weights(self, state_dict: Mapping[str, Tensor]) -> None:
        weights = {name.removeprefix("model."): tensor for name, tensor in state_dict.items()}
        if self.positions is not None:  # a new run may have a shorter context
            weights["positions.weight"] = weights["positions.weight"][: self.spec.context]
        self.load_state_dict(weights)

    def decoding(self) -> GPTDecoding:
        return GPTDecoding(self)

    def matrices(self) -> dict[nn.Parameter, list[int]]:
        heights = {}
        for pair in self.parallel_pairs():
            heights[getattr(pair.owner, pair.fused_name).weight] = list(pair.widths)  # which may be cut
            heights[pair.out.weight] = [self.spec.d_model]
        return heights

    def rebuilt(self, state_dict: Mapping[str, Tensor]) -> "GPT":
        with torch.device("meta"):
            model = GPT(self.spec)
        weights = {name.removeprefix("model."): weight for name, weight in state_dict.items()}
        model.load_state_dict(weights, assign=True)
        return model.eval()

    def parallel_pairs(self) -> list[ParallelPair]:
        pairs = []
        for module in self.modules():
            if isinstance(module, Attention):
                pairs.append(ParallelPair(module, "qkv", module.widths, module.out))
            elif isinstance(module, MLP):
                pairs.append(ParallelPair(module, "up", module.widths, module.out))
        return pairs

    def keep_stage(self, stage: int, stages: int) -> nn.Parameter | None:
        is_first, is_last, layers = stage == 0, stage == stages - 1, self.spec.n_layer
        for number in range(layers):  # earlier stages get any extra layers, since the last has the loss
            if number * stages // layers != stage:
                self.blocks[number] = Elsewhere()
        holds_tied = self.spec.tied and (is_first or is_last)
        if not is_first:
            self.positions = None
        if not (is_first or holds_tied):
            self.register_module("embedding", None)
        if not is_last:
            self.head = None
            self.register_module("norm", Elsewhere())
        return self.get_parameter("embedding.weight") if holds_tied else None


def _residual_dtype(x: Tensor) -> torch.dtype:
    """Under bf16 autocast the residual stream is bf16 too, for half the traffic. fp16 could overflow."""
    kind = x.device.type
    bf16 = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) == torch.bfloat16
    return torch.bfloat16 if bf16 else x.dtype


def _rotary_table(shape: GPTShape) -> Tensor:
    """Cosines and signed sines for `rotate`: (2, context, 1, head_dim)."""
    exponents = torch.arange(0, shape.head_dim, 2, device="cpu") / shape.head_dim
    angles = torch.outer(torch.arange(shape.context, device="cpu"), shape.rope_theta**-exponents)
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)]).unsqueeze(2)
