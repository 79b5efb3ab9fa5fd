"""A GPT's dimensions, and what can be counted from them without building it."""

from dataclasses import dataclass

from gptlab.config.schema import Arch

# Tensor cores work in tiles, and an odd size such as GPT-2's 50,257 takes a much slower kernel.
VOCAB_MULTIPLE = 64


@dataclass(frozen=True, kw_only=True)
class GPTShape:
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
    d_head: int | None = None  # if the heads do not just share the width out
    tied: bool = True
    norm_eps: float = 1e-5
    rope_theta: float = 10_000.0

    @property
    def head_dim(self) -> int:
        return self.d_head or self.d_model // self.n_head

    @property
    def sequence_tokens(self) -> float:
        """In an average sequence."""
        return self.context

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
        return (
            self.n_layer
            * self.d_model
            * (self.qkv_width + self.n_head * self.head_dim + self.up_width + self.d_mlp)
        )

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
        """Forward and backward, as MFU is usually counted: attention unmasked, recomputation left out."""
        weights = self.matrix_parameters + self.vocab_size * self.d_model
        return 6 * weights + 12 * self.n_layer * self.d_model * self.context

    def pass_tokens(self, batch_size: int) -> int:
        """The most in one forward pass."""
        return batch_size * self.context
