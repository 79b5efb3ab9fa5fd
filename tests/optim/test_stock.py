import copy
import io
from dataclasses import asdict

import pytest
import torch

from gptlab.config.compose import TRAIN, compose
from gptlab.config.options import flatten, parse, unflatten
from gptlab.config.schema import TrainConfig
from gptlab.errors import UserError
from gptlab.optim.optimizer import build_optimizer
from gptlab.optim.rules import rule_for
from gptlab.planning.hyperparameters import settle_optimizer
from gptlab.planning.settings import Notes
from tests.optim.test_optimizer import give_gradients, weights
from tests.support import H100, make_plan, randomised, small_shape

SGD = ("+optim._target_=torch.optim.SGD", "+optim.momentum=0.9", "+optim.nesterov=true")
ADAM = ("optim._target_=torch.optim.AdamW", "optim.eps=1e-6", "+optim.betas=[0.9,0.95]", "+optim.fused=true")


class Derived(torch.optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


def set_up(words, device="cpu"):
    model, settings = randomised(small_shape()).to(device), make_plan(*words).optimizer
    return model, build_optimizer(model.parameters(), model.matrices(), settings, torch.float32)


def test_the_keys_survive_being_stored_and_a_plan_does_not_import_the_class():
    config = compose(TRAIN, ADAM).config
    flat = flatten(asdict(config))
    assert flat["optim._target_"] == "torch.optim.AdamW" and parse(TrainConfig, unflatten(flat)) == config
    made = make_plan("experiment=smoke", "+optim._target_=no.such.Class", on=H100)
    assert made.optimizer.name == "no.such.Class" and not made.execution.cuda_graphs


def test_a_users_file_can_name_the_class_and_its_arguments():
    assert parse(TrainConfig, {"optim": {"_target_": "a.B", "eps": 1}}).optim.arguments == {"eps": 1}


@pytest.mark.parametrize("words", [SGD, ADAM])
def test_settled_keys_give_the_same_optimizer_again(words):
    made = make_plan(*words)
    settled = parse(TrainConfig, made.resolve(compose(TRAIN, words).config))
    rule_for(settled.optim.rule_name).require(settled.optim)
    assert settle_optimizer(settled, made.model, 1, Notes()) == made.optimizer


def test_it_is_the_class_itself_under_the_schedule_and_clipping(device):
    model, optimizer = set_up(SGD, device)
    plain = copy.deepcopy(model)
    reference = torch.optim.SGD(plain.parameters(), lr=0.05, momentum=0.9, nesterov=True)
    optimizer.set_lr_share(0.5)
    for step, scale in enumerate([1.0, 1e-3]):
        give_gradients(plain, step, scale)
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
        reference.step()
        optimizer.inner.step(closure=lambda: give_gradients(model, step, scale))  # noqa: B023
        torch.testing.assert_close(optimizer.grad_norm, norm)
    torch.testing.assert_close(weights(model), weights(plain))
    assert type(optimizer.inner) is torch.optim.SGD and optimizer.held_bytes() == 2 * weights(model).nbytes


@pytest.mark.parametrize("words", [SGD, ADAM, [f"optim._target_={__name__}.Derived"]])
@pytest.mark.parametrize("scaled", [False, True])
def test_a_non_finite_step_is_skipped_and_counted_with_or_without_a_loss_scale(device, words, scaled):
    (plain, plain_optimizer), (model, optimizer) = set_up(words, device), set_up(words, device)
    scaler = torch.amp.GradScaler(device, init_scale=1024, enabled=scaled)
    scaler.scale(torch.ones((), device=device))
    for step, scale in enumerate([1.0, torch.inf, 1e-3]):
        give_gradients(model, step, scaler.get_scale() * scale)
        scaler.step(optimizer.inner)
        scaler.update()
        assert optimizer.skipped_in_a_row == (step == 1)
        if step != 1:
            give_gradients(plain, step, scale)
            plain_optimizer.inner.step()
    assert optimizer.skipped_steps == 1 and torch.equal(weights(model), weights(plain))


@pytest.mark.parametrize("words", [SGD, ADAM])
def test_a_restored_one_takes_the_same_next_step_with_its_own_settings(words):
    (model, optimizer), (other, restored), file = set_up(words), set_up(words), io.BytesIO()
    give_gradients(model, 0)
    optimizer.inner.step()
    torch.save(optimizer.state_dict(), file)
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    saved["param_groups"][0] |= {"peak": 9.0, "weight_decay": 0.5, "maximize": True}
    other.load_state_dict(model.state_dict())
    restored.inner.load_state_dict(saved)
    for twin, twin_optimizer in ((model, optimizer), (other, restored)):
        give_gradients(twin, 1)
        twin_optimizer.set_lr_share(0.5)
        twin_optimizer.inner.step()
    assert torch.equal(weights(model), weights(other))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("torch.optim.SDG", "cannot import"),
        ("builtins.print", "is not a torch.optim.Optimizer"),
        ("torch.nn.Linear", "is not a torch.optim.Optimizer"),
        ("torch.optim.SGD +optim.eps=1e-6", "unexpected keyword argument 'eps'"),
        ("torch.optim.SGD +optim.nesterov=true", "requires a momentum"),
        ("torch.optim.SGD optim.beta2=0.95", "'betas'"),
        ("torch.optim.Adam optim.beta2=0.95 +optim.betas=[0.5,0.5]", "one or the other"),
        ("torch.optim.Rprop optim.weight_decay=0.1", "'weight_decay'"),
        ("torch.optim.SparseAdam", "dense gradients"),
        ("torch.optim.LBFGS", "parameter groups"),
    ],
)
def test_a_wrong_class_or_argument_is_named(words, message):
    optim = compose(TRAIN, f"+optim._target_={words}".split()).config.optim
    with pytest.raises(UserError, match=message):
        rule_for(optim.rule_name).require(optim)
