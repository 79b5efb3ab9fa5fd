"""Cross-entropy through the output layer, a chunk of tokens at a time.

Full logits are the largest tensor in training: 12 GiB in fp32 for 64 × 1,024 tokens of GPT-2's
vocabulary. Here each chunk's gradients are taken while its logits exist, so nothing is kept for the
backward pass and nothing is computed twice.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from gptlab.data.examples.packing import IGNORE

Product = Callable[[Tensor, Tensor], Tensor]

_SLICE_ROWS = 1024


class TrainedRows(NamedTuple):
    """Trained rows that replace the rows `ids` of a frozen output layer."""

    ids: Tensor  # (rows,)
    weight: Tensor  # (rows, width)


def score_chunk(
    logits: Tensor, targets: Tensor, vocab_size: int, smoothing: float, with_gradient: bool
) -> tuple[Tensor, Tensor | None]:
    """Each token's loss from logits (tokens, padded vocabulary), and the logits' gradient in their type."""
    compiling = torch.compiler.is_compiling()
    columns = torch.arange(logits.size(1), dtype=torch.int32, device=logits.device)
    real = columns < vocab_size
    counted = targets != IGNORE
    targets = targets.clamp(min=0).unsqueeze(1)

    # 16-bit sums lose the small probabilities, and fp16 overflows, so the loss is taken in fp32.
    # Each pair of branches computes the same: one fuses into a single kernel, the other works in place.
    if compiling:
        scores = torch.where(real, logits.float(), -torch.inf)
        log_total = scores.logsumexp(dim=1, keepdim=True)
        log_probs, losses = scores - log_total, log_total - logits.gather(1, targets).float()
    else:
        logits[:, vocab_size:] = -torch.inf
        log_probs = logits.log_softmax(dim=1, dtype=torch.float32)
        losses = -log_probs.gather(1, targets)
    if smoothing:
        losses = (1 - smoothing) * losses - smoothing * log_probs[:, :vocab_size].mean(dim=1, keepdim=True)
    loss = torch.where(counted, losses.squeeze(1), 0)
    if not with_gradient:
        return loss, None

    if compiling:
        gradient = log_probs.exp() - (1 - smoothing) * (columns == targets.int())
    else:
        gradient = log_probs.exp_().scatter_add_(1, targets, torch.full_like(losses, smoothing - 1))
    if smoothing:
        gradient -= real * (smoothing / vocab_size)
    return loss, gradient.mul_(counted.unsqueeze(1)).to(logits.dtype)


class ChunkedLoss:
    """The loss summed over all targets, in fp32, from hidden states and the output layer's weight."""

    def __init__(self, vocab_size: int, chunk_tokens: int = 512) -> None:
        self.vocab_size = vocab_size
        self.chunk_tokens = chunk_tokens
        self.score_chunk = score_chunk  # replaced by its compiled form where that pays
        # Computes x @ weight.T. It is set for fp32 on a CPU, where a frozen layer is then read in slices.
        self.cpu_product: Product | None = None

    def __call__(
        self,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        smoothing: float = 0.0,
        trained_rows: TrainedRows | None = None,
    ) -> Tensor:
        return self._apply(hidden, weight, targets, smoothing, trained_rows).sum()

    def per_token(
        self, hidden: Tensor, weight: Tensor, targets: Tensor, trained_rows: TrainedRows | None = None
    ) -> Tensor:
        """Each target's loss. `weight` must need no gradient, since that is summed in the forward pass."""
        assert not (weight.requires_grad and torch.is_grad_enabled())
        return self._apply(hidden, weight, targets, 0.0, trained_rows).view_as(targets)

    def _apply(
        self, hidden: Tensor, weight: Tensor, targets: Tensor, smoothing: float, rows: TrainedRows | None
    ) -> Tensor:
        with_gradient = torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad)
        hidden, targets = hidden.flatten(0, -2), targets.flatten()
        if rows:
            row_logits = F.linear(hidden, rows.weight.to(weight.dtype))
            with_gradient = row_logits.requires_grad
            return _Chunks.apply(
                hidden, weight, targets, self, smoothing, with_gradient, rows.ids, row_logits
            )
        if self.cpu_product and not (smoothing or weight.requires_grad or torch.is_autocast_enabled("cpu")):
            return _VocabularySlices.apply(hidden, weight, targets, self.cpu_product, with_gradient)
        return _Chunks.apply(hidden, weight, targets, self, smoothing, with_gradient, None, None)


class _Chunks(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        loss: ChunkedLoss,
        smoothing: float,
        with_gradient: bool,
        row_ids: Tensor | None,
        row_logits: Tensor | None,  # (tokens, ids): they replace those that `weight` gives for these ids
    ) -> Tensor:
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        losses = hidden.new_empty(len(hidden), dtype=torch.float32)
        hidden_grad = torch.empty_like(hidden, dtype=dtype) if with_gradient else None
        trained = with_gradient and weight.requires_grad
        weight_grad = torch.zeros_like(weight, dtype=torch.float32) if trained else None
        row_grad = None if row_logits is None else torch.empty_like(row_logits, dtype=dtype)
        with torch.autocast(device, enabled=False):
            hidden, weight = hidden.to(dtype), weight.to(dtype)
            for start in range(0, len(hidden), loss.chunk_tokens):
                rows = slice(start, start + loss.chunk_tokens)
                logits = hidden[rows] @ weight.T
                if row_ids is not None and row_logits is not None:
                    logits.index_copy_(1, row_ids, row_logits[rows].to(dtype))
                losses[rows], gradient = loss.score_chunk(
                    logits, targets[rows], loss.vocab_size, smoothing, with_gradient
                )
                del logits
                if gradient is not None and row_ids is not None and row_grad is not None:
                    row_grad[rows] = gradient.index_select(1, row_ids)
                    gradient.index_fill_(1, row_ids, 0)
                if gradient is not None and hidden_grad is not None:
                    torch.mm(gradient, weight, out=hidden_grad[rows])
                if gradient is not None and weight_grad is not None:
                    _add_product(weight_grad, gradient.T, hidden[rows])
                del gradient  # or it would outlive the next chunk's logits
        ctx.save_for_backward(hidden_grad, weight_grad, row_grad)
        return losses.sum() if trained else losses

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        hidden_grad, weight_grad, row_grad = ctx.saved_tensors
        # As a vector the scale promotes the product to fp32, where 1/tokens cannot underflow.
        return (
            hidden_grad * scale.reshape(-1, 1),
            None if weight_grad is None else weight_grad * scale,
            *(None,) * 5,  # targets, loss, smoothing, with_gradient, row_ids
            None if row_grad is None else row_grad * scale.reshape(-1, 1),
        )


class _VocabularySlices(torch.autograd.Function):
    """For a frozen output layer, which is read once, in slices whose logits stay in a CPU's cache.

    The gradient is the softmax-weighted mean of its rows, less the target's row. As in flash attention, the
    means over disjoint slices merge exactly.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, product: Product, with_gradient: bool
    ) -> Tensor:
        mean, log_total = torch.zeros_like(hidden), hidden.new_full((len(hidden), 1), -torch.inf)
        for rows in weight.split(_SLICE_ROWS):
            logits = product(hidden, rows)
            largest = logits.amax(dim=1, keepdim=True)
            total = logits.sub_(largest).exp_().sum(dim=1, keepdim=True)
            log_part = largest + total.log()
            if with_gradient:
                mean.lerp_(product(logits, rows.T).div_(total), (log_part - log_total).sigmoid_())
            log_total = torch.logaddexp(log_total, log_part)
        target_rows, counted = weight[targets.clamp(min=0)], targets != IGNORE
        ctx.save_for_backward(mean.sub_(target_rows).mul_(counted[:, None]))
        return (log_total.squeeze(1) - (hidden * target_rows).sum(dim=1)) * counted

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.saved_tensors[0] * scale[:, None], None, None, None, None


def _add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """Add `a @ b` to an fp32 total. In fp16, a sum over thousands of unscaled gradients could overflow."""
    emulated = a.is_cuda and a.dtype == torch.bfloat16 and torch.cuda.get_device_capability(a.device) < (8, 0)
    if a.is_cuda and a.dtype != torch.float32 and not emulated:
        torch.addmm(total, a, b, out_dtype=torch.float32, out=total)
    elif a.dtype == torch.bfloat16:
        total += a @ b
    else:
        total.addmm_(a.float(), b.float())
