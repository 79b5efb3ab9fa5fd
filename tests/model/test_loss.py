import pytest
import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from gptlab.data.examples.packing import IGNORE
from gptlab.engine.loss import ChunkedLoss
from gptlab.model.sampled_softmax import draw_candidates, sampled_cross_entropy

VOCAB, PADDED = 50, 64


def inputs(tokens=60):
    torch.manual_seed(0)
    targets = torch.randint(VOCAB, (tokens,))
    targets[::7] = IGNORE
    return torch.randn(tokens, 8, requires_grad=True), torch.randn(PADDED, 8, requires_grad=True), targets


@pytest.mark.parametrize("chunk_tokens", [1, 17, 1000])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_it_is_cross_entropy_over_the_real_vocabulary(chunk_tokens, smoothing):
    hidden, weight, targets = inputs()
    loss = ChunkedLoss(VOCAB, chunk_tokens)(hidden, weight, targets, smoothing)
    plain = F.cross_entropy(hidden @ weight[:VOCAB].T, targets, reduction="sum", label_smoothing=smoothing)
    torch.testing.assert_close(loss, plain)
    torch.testing.assert_close(
        *(torch.autograd.grad(0.3 * value, (hidden, weight)) for value in (loss, plain))
    )


def test_no_tensor_is_larger_than_a_chunk_of_logits():
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            self.elements = max(self.elements, result.numel() if torch.is_tensor(result) else 0)
            return result

    hidden, weight, targets = inputs(400)
    with Largest() as largest:
        ChunkedLoss(VOCAB, 100)(hidden, weight, targets).backward()
    assert largest.elements == 100 * PADDED


def test_no_targets_give_zero_and_not_nan():
    hidden, weight, targets = inputs()
    loss = ChunkedLoss(VOCAB, 16)(hidden, weight, torch.full_like(targets, IGNORE), 0.1)
    loss.backward()
    assert loss == 0 and not hidden.grad.any() and not weight.grad.any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_in_half_precision_the_loss_is_fp32_and_long_sums_do_not_overflow(device, dtype):
    hidden = torch.full((4000, 8), 30.0, device=device, requires_grad=True)
    weight = torch.zeros(PADDED, 8, device=device, requires_grad=True)
    with torch.autocast(device, dtype):
        loss = ChunkedLoss(VOCAB, 4000)(hidden, weight, torch.zeros(4000, dtype=torch.long, device=device))
    loss.backward()
    assert loss.dtype == torch.float32
    assert weight.grad[0, 0].item() == pytest.approx(-4000 * 30 * 49 / 50, rel=0.01)


def test_a_sampled_softmax_over_the_whole_vocabulary_is_the_plain_loss_with_its_gradients():
    torch.manual_seed(0)
    hidden, weight = torch.randn(4, 16, 8, requires_grad=True), torch.randn(50, 8, requires_grad=True)
    targets = torch.randint(50, (4, 16)).index_fill(1, torch.tensor([3]), IGNORE)
    sampled = sampled_cross_entropy(hidden, weight, targets, draw_candidates(targets, 50, 0), 24)
    plain = ChunkedLoss(50)(hidden, weight, targets)
    results = [(loss, *torch.autograd.grad(loss, (hidden, weight))) for loss in (sampled, plain)]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-5)


def test_a_sample_holds_every_target_and_estimates_the_plain_loss():
    torch.manual_seed(0)
    hidden, weight = torch.randn(2, 64, 8), 0.3 * torch.randn(1000, 8)
    targets, losses = torch.randint(30, (2, 64)) * 31, []
    for seed in range(20):
        candidates = draw_candidates(targets, 1000, seed)
        assert len(candidates.ids) == 128 and torch.isin(targets, candidates.ids).all()
        halves = zip(hidden.split(1), targets.split(1), strict=True)
        losses.append(sum(float(sampled_cross_entropy(h, weight, t, candidates, 512)) for h, t in halves))
    assert len(set(losses)) == 20
    assert sum(losses) / 20 == pytest.approx(float(ChunkedLoss(1000)(hidden, weight, targets)), rel=0.005)
