from dataclasses import replace

import pytest
import torch

from gptlab import train
from gptlab.optim.rules import RULES, UpdateRule
from tests.optim.test_optimizer import ADAMW, give_gradients, set_up, weights
from tests.support import H100, TINY, make_plan, read_json, read_rows


class SignSGD(UpdateRule):
    def update(self, optimizer, parameters, step):
        for parameter in parameters:
            parameter.sub_(step.lr * parameter.grad.sign())


@pytest.fixture(autouse=True)
def toy(monkeypatch):
    monkeypatch.setitem(RULES, "toy", SignSGD())


def test_a_new_rule_trains_with_no_other_change(tmp_path, text_file):
    out = tmp_path / "run"
    words = [*TINY, f"data.path={text_file}", "optim.name=toy", "model.bigram_start=false"]
    assert train.main([*words, f"out={out}"]) == 0
    losses, plan = [row["train_loss"] for row in read_rows(out)], read_json(out / "plan.json")
    assert losses[-1] < losses[0] - 0.1
    assert (plan["optimizer"]["name"], plan["memory"]["optimizer"]) == ("toy", 0)


def test_a_plain_rule_never_sees_a_non_finite_gradient_and_gets_no_cuda_graph():
    model, optimizer = set_up(replace(ADAMW, name="toy"))
    before = weights(model)
    give_gradients(model, 0, torch.inf)
    optimizer.step()
    assert torch.equal(weights(model), before) and optimizer.skipped_steps == 1
    assert not make_plan("experiment=smoke", "optim.name=toy", on=H100).execution.cuda_graphs
