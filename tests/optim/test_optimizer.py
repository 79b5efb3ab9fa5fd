import copy
from dataclasses import replace

import pytest
import torch

from gptlab.optim import muon
from gptlab.optim.optimizer import GPTOptimizer
from gptlab.optim.settings import OptimizerSettings
from tests.support import randomised, relative_error, small_shape

MUON = OptimizerSettings(
    name="muon", lr=0.02, embedding_lr=0.003, weight_decay=0.1, momentum=0.9, betas=(0.9, 0.99), clip=1.0
)
ADAMW = replace(MUON, name="adamw")


def set_up(settings, device="cpu"):
    model = randomised(small_shape(n_kv_head=2)).to(device)
    return model, GPTOptimizer(model.parameters(), model.matrices(), settings)


def give_gradients(model, seed, scale=1.0):
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        parameter.grad = (torch.randn(parameter.shape, generator=generator) * scale).to(parameter.device)


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach().clone()


@pytest.mark.parametrize("size", [(48, 96), (96, 48)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_orthogonalising_keeps_the_directions_and_brings_singular_values_near_one(device, size, dtype):
    torch.manual_seed(0)
    matrices = torch.randn(3, *size) * torch.tensor([1e-7, 1, 1e6]).view(3, 1, 1)
    u, _, v = torch.linalg.svd(matrices, full_matrices=False)
    result = muon.orthogonalise(matrices.to(device), dtype).float().cpu()
    values = torch.diagonal(u.mT @ result @ v.mT, dim1=1, dim2=2)
    assert values.min() > 0.6 and values.max() < 1.25


def test_adamw_with_clipping_is_torchs_own(device):
    model, optimizer = set_up(ADAMW, device)
    plain = copy.deepcopy(model)
    matrices = plain.matrices()
    rest = [parameter for parameter in plain.parameters() if parameter not in matrices]
    groups = [{"params": list(matrices), "lr": 0.01}, {"params": rest, "lr": 0.0015, "weight_decay": 0}]
    reference = torch.optim.AdamW(groups, betas=(0.9, 0.99), weight_decay=0.1, eps=1e-10)
    optimizer.set_lr_share(0.5)
    for step, scale in enumerate([1.0, 1e-3, 0.1]):  # the second is under the limit
        give_gradients(model, step, scale)
        give_gradients(plain, step, scale)
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
        optimizer.step()
        reference.step()
        torch.testing.assert_close(optimizer.grad_norm, norm)
    torch.testing.assert_close(weights(model), weights(plain))


@pytest.mark.parametrize("stack_elements", [1, 2**24])
def test_batched_muon_is_torchs_own_on_each_separate_map(device, monkeypatch, stack_elements):
    monkeypatch.setattr(muon, "STACK_ELEMENTS", stack_elements)
    model, optimizer = set_up(replace(MUON, clip=0), device)

    def maps(of):
        return [part for matrix, heights in model.matrices().items() for part in of(matrix).split(heights)]

    before = [part.clone() for part in maps(torch.detach)]
    plain = [torch.nn.Parameter(part.clone()) for part in before]
    reference = torch.optim.Muon(plain, lr=0.02, weight_decay=0.1, momentum=0.9)
    for step in range(3):
        give_gradients(model, step)
        for parameter, gradient in zip(plain, maps(lambda matrix: matrix.grad), strict=True):
            parameter.grad = gradient.clone()
        optimizer.step()
        reference.step()
    for ours, theirs, start in zip(maps(torch.detach), plain, before, strict=True):
        assert relative_error(ours - start, theirs.detach() - start) < 0.05  # torch's works in bf16


@pytest.mark.parametrize("settings", [MUON, ADAMW])
@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_a_non_finite_gradient_changes_nothing_and_is_counted(device, settings, bad):
    model, optimizer = set_up(settings, device)
    give_gradients(model, 0)
    optimizer.step()
    before, state = weights(model), copy.deepcopy(optimizer.state_dict()["state"])
    model.blocks[0].mlp.up.weight.grad[0, 0] = bad
    optimizer.step()
    assert torch.equal(weights(model), before) and optimizer.skipped_steps == 1
    torch.testing.assert_close(optimizer.state_dict()["state"], state, rtol=0, atol=0)


@pytest.mark.parametrize("settings", [MUON, ADAMW])
def test_scaled_gradients_are_unscaled_before_they_are_clipped(device, settings):
    (plain, plain_optimizer), (model, optimizer) = set_up(settings, device), set_up(settings, device)
    scaler = torch.amp.GradScaler(device, init_scale=1024)
    scaler.scale(torch.ones((), device=device))
    for step, scale in enumerate([1.0, 1e-3]):
        give_gradients(plain, step, scale)
        give_gradients(model, step, 1024 * scale)
        plain_optimizer.step()
        scaler.step(optimizer)
        scaler.update()
    torch.testing.assert_close(optimizer.grad_norm, plain_optimizer.grad_norm)
    torch.testing.assert_close(weights(model), weights(plain))


def test_a_restored_optimizer_takes_the_same_next_step(device):
    model, optimizer = set_up(MUON, device)
    give_gradients(model, 0)
    optimizer.step()
    other, restored = set_up(MUON, device)
    other.load_state_dict(model.state_dict())
    restored.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    for twin, twin_optimizer in ((model, optimizer), (other, restored)):
        give_gradients(twin, 1)
        twin_optimizer.step()
    assert torch.equal(weights(model), weights(other))


def test_the_groups_show_the_current_learning_rate_and_loading_keeps_this_runs_peak():
    (_, optimizer), (_, earlier) = set_up(MUON), set_up(replace(MUON, lr=5.0))
    optimizer.load_state_dict(earlier.state_dict())
    optimizer.set_lr_share(0.5)
    shown = [(group["name"], group["lr"], group["weight_decay"]) for group in optimizer.inner.param_groups]
    assert shown == [("matrices", 0.01, 0.1), ("others", 0.0015, 0.0)]
