"""What the planner needs to know of a hybrid model's layers that do not attend."""

from dataclasses import dataclass

from gptlab.engine.execution import CHUNK_TOKENS


@dataclass(frozen=True, kw_only=True)
class HybridSizes:
    layers: int
    channels: int  # of each one's convolution
    taps: int
    heads: int = 0  # of its gated delta rule, if it has one
    key_dim: int = 0
    value_dim: int = 0

    def state_bytes(self, value_bytes: int) -> int:
        """What generation keeps for a text of any length, in all of these layers."""
        recurrent = 4 * self.heads * self.key_dim * self.value_dim
        return self.layers * (value_bytes * self.channels * (self.taps - 1) + recurrent)

    def delta_rule_bytes(self, value_bytes: int) -> int:
        """What the plain delta rule keeps of a token for the backward pass. `fla-core` keeps less."""
        state = self.key_dim * self.value_dim // CHUNK_TOKENS
        in_fp32 = state + 7 * CHUNK_TOKENS
        for_products = 5 * self.key_dim + 2 * self.value_dim + 3 * CHUNK_TOKENS
        if value_bytes < 4:  # rounded copies of the state, and of the system's solution
            for_products += state + CHUNK_TOKENS
        return self.heads * (4 * in_fp32 + value_bytes * for_products)

    def kept_bytes(self, value_bytes: int, *, trains_all_weights: bool) -> int:
        """What one such layer keeps of a token, in place of attention's queries, keys and values."""
        convolved = value_bytes * self.channels * self.taps if trains_all_weights else 0
        if not self.heads:
            return convolved + 4 * value_bytes * self.channels
        gated_norm = (4 * 4 + value_bytes) * self.heads * self.value_dim
        return convolved + value_bytes * self.channels + self.delta_rule_bytes(value_bytes) + gated_norm
