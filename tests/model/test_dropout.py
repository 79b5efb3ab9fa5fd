import pytest
import torch

from gptlab.engine.attention import causal_attention
from gptlab.model.dropout import Dropout, dropped_attention, with_noise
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


def test_dropped_attention_is_causal_attention_on_average():
    torch.manual_seed(0)
    q, k, v = torch.randn(2, 4, 6, 8), torch.randn(2, 2, 6, 8), torch.randn(2, 2, 6, 8)
    draws = torch.stack([dropped_attention(q, k, v, 0.2) for _ in range(2000)])
    torch.testing.assert_close(draws.mean(0), causal_attention(q, k, v, 0.0), atol=0.1, rtol=0)
    assert not torch.equal(draws[0], draws[1])


def test_noise_replaces_its_share_by_tokens_of_the_same_batch():
    torch.manual_seed(0)
    ids = 2 * torch.arange(20_000).view(20, -1)
    noisy = with_noise(ids, 0.1)
    assert float((noisy != ids).float().mean()) == pytest.approx(0.1, rel=0.1) and not (noisy % 2).any()
