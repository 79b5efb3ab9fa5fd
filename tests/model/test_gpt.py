import math

import pytest
import torch

from gptlab.engine.documents import document_positions
from gptlab.model.gpt import GPT, rotate
from tests.support import corpus, make_plan, randomised, small_shape

SHAPES = [
    small_shape(),
    small_shape(n_kv_head=2),
    small_shape(qk_norm=False),
    small_shape("gpt2"),
    small_shape(d_head=12, tied=False),
]


@pytest.mark.parametrize("shape", SHAPES)
def test_attention_is_causal(shape):
    model = randomised(shape)
    ids = torch.randint(50, (2, 16))
    changed = ids.clone()
    changed[:, 9] = (ids[:, 9] + 1) % 50
    difference = (model(ids) - model(changed)).abs().amax(dim=(0, 2))
    assert difference[:9].max() == 0
    assert difference[9:].min() > 1e-4


@pytest.mark.parametrize("shape", SHAPES)
def test_the_parameter_count_is_the_models_own_less_the_padding(shape):
    model = GPT(shape)
    assert model.embedding.num_embeddings == 64
    assert (
        sum(p.numel() for p in model.parameters())
        == shape.parameters + (1 if shape.tied else 2) * (64 - 50) * shape.d_model
    )
    assert sum(p.numel() for p in model.matrices()) == shape.matrix_parameters
    assert all(sum(heights) == len(matrix) for matrix, heights in model.matrices().items())


def test_gpt2_is_the_classic_124m():
    assert make_plan("model=gpt2", data=corpus(vocab_size=50257)).model.parameters == 124_439_808


@pytest.mark.parametrize("arch", ["modern", "gpt2"])
def test_a_new_block_is_the_identity(arch):
    model, x = GPT(small_shape(arch)), torch.randn(2, 16, 32)
    assert torch.equal(model.blocks[0](x, model.rotary), x)


def test_rotary_positions_turn_each_pair_as_a_complex_number():
    model, x = GPT(small_shape()), torch.randn(1, 16, 4, 8)
    angles = torch.tensor([[t * 10_000 ** (-i / 4) for i in range(4)] for t in range(16)])
    turned = torch.complex(x[..., :4], x[..., 4:]) * torch.polar(torch.ones(()), angles)[:, None]
    torch.testing.assert_close(rotate(x, model.rotary), torch.cat([turned.real, turned.imag], dim=-1))


def test_dropout_acts_in_training_only():
    model, ids = randomised(small_shape(dropout=0.5)), torch.randint(50, (2, 16))
    assert not torch.equal(model(ids), model(ids))
    assert torch.equal(model.eval()(ids), model(ids))


@pytest.mark.parametrize("arch", ["modern", "gpt2"])
def test_a_new_wide_model_predicts_its_real_vocabulary_nearly_uniformly(arch):
    torch.manual_seed(0)
    model, ids = GPT(small_shape(arch, d_model=1024, n_layer=1)), torch.randint(50, (16, 17))
    logits = model.logits(model(ids[:, :-1]))
    assert logits.shape == (16, 16, 50)
    assert torch.nn.functional.cross_entropy(logits.mT, ids[:, 1:]) < math.log(50) + 0.5


def test_recompute_keeps_far_less_for_the_backward_pass():
    def kept_elements(recompute):
        model, sizes = randomised(small_shape()), []
        model.gradient_checkpointing = recompute
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
            model(torch.randint(50, (8, 16)))
        return sum(sizes)

    assert kept_elements(True) < kept_elements(False) / 4


@pytest.mark.parametrize("arch", ["modern", "gpt2"])
@pytest.mark.parametrize("recompute", [False, True])
def test_with_borders_each_document_is_computed_as_if_alone(arch, recompute, device):
    model = randomised(small_shape(arch, n_kv_head=2 if arch == "modern" else 4)).to(device)
    model.gradient_checkpointing = recompute
    ids, borders = (
        torch.randint(50, (2, 16), device=device),
        torch.zeros(2, 16, dtype=torch.bool, device=device),
    )
    borders[0, [5, 6]] = True
    packed = model(ids, document_positions(borders, True))
    alone = torch.cat([model(part) for part in ids[:1].tensor_split([5, 6], dim=1)], dim=1)
    assert torch.allclose(packed[:1], alone, atol=1e-4)
    assert torch.allclose(packed[1:], model(ids[1:]), atol=1e-4)
    assert not torch.allclose(packed[:1], model(ids[:1]), atol=1e-2)
