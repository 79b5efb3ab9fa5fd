import pytest
import torch

from gptlab.model.dropout import Dropout, dropped_attention, with_noise
from gptlab.model.gpt import causal_attention
from tests.support import small_shape


@pytest.mark.parametrize("share", [0.01, 0.1, 0.5])
def test_quick_dropout_drops_its_share_and_keeps_the_mean(share):
    torch.manual_seed(0)
    dropped = Dropout(small_shape(dropout=share, quick_dropout=True))(torch.ones(999, 1001))
    assert float((dropped == 0).float().mean()) == pytest.approx(share, rel=0.03)
    assert float(dropped.mean()) == pytest.approx(1, abs=0.005)


def test_without_it_the_masks_are_torchs_own():
    torch.manual_seed(0)
    ours = Dropout(small_shape(dropout=0.3))(torch.ones(100))
    torch.manual_seed(0)
    assert torch.equal(ours, torch.nn.functional.dropout(torch.ones(100), 0.3))


@pytest.mark.parametrize("masked", [False, True])
def test_dropped_attention_is_causal_attention_on_average(masked):
    torch.manual_seed(0)
    q, k, v = torch.randn(2, 4, 6, 8), torch.randn(2, 2, 6, 8), torch.randn(2, 2, 6, 8)
    mask = torch.ones(2, 1, 6, 6, dtype=torch.bool).tril() if masked else None
    if masked:
        mask[1, :, 3:, :3] = False
    draws = torch.stack([dropped_attention(q, k, v, 0.2, mask) for _ in range(2000)])
    torch.testing.assert_close(draws.mean(0), causal_attention(q, k, v, 0.0, mask), atol=0.1, rtol=0)
    assert not torch.equal(draws[0], draws[1])


def test_noise_replaces_its_share_by_tokens_of_the_same_batch():
    torch.manual_seed(0)
    ids = 2 * torch.arange(20_000).view(20, -1)
    noisy = with_noise(ids, 0.1)
    assert float((noisy != ids).float().mean()) == pytest.approx(0.1, rel=0.1) and not (noisy % 2).any()
