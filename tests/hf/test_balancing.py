"""Full fine-tuning of a mixture of experts adds the family's own load-balancing loss."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from gptlab.data.examples.batch import ExampleBatch
from gptlab.data.examples.filling import Filling
from gptlab.data.examples.store import Tokens
from tests.hf.support import (
    SHAPE,
    accelerated,
    loss_and_gradient,
    make_model,
    save_base,
    stock_loss_and_gradient,
    write_preferences,
)
from tests.support import relative_error

pytestmark = pytest.mark.usefixtures("short_verdict")

EXPERTS = {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.5}
QWEN = EXPERTS | {"num_experts": 4, "moe_intermediate_size": 32}
FAMILIES = {"qwen3_moe": QWEN, "gpt_oss": EXPERTS | {"num_local_experts": 4}}


@pytest.mark.parametrize(
    ("family", "way"),
    [
        *(("qwen3_moe", way) for way in ("packed", "alone", "padded", "checkpointed", "filled")),
        ("gpt_oss", "packed"),
    ],
)
def test_the_gradient_is_that_of_transformers_for_each_example_alone(as_a_gpu, family, way):
    network, rng = make_model(family, **FAMILIES[family]), np.random.default_rng(0)
    texts = [np.array([1, 2, 3, *rng.integers(340, size=size)]) for size in (17, 20, 25)]
    batch = ExampleBatch([Tokens(ids, np.arange(len(ids)) > 9) for ids in texts])
    plain_loss, plain_gradient = stock_loss_and_gradient(network, batch)
    (balancing := copy.deepcopy(network)).config.output_router_logits = True
    expected = stock_loss_and_gradient(balancing, batch)[1]
    assert relative_error(plain_gradient, expected) > 0.01

    as_a_gpu(flash=way == "filled")
    spec = replace(SHAPE, method="full", balanced_experts=4)
    model = accelerated(
        network, spec=spec, share=True, packing=way != "padded", gradient_checkpointing=way == "checkpointed"
    )
    if way == "filled":
        model.filling = Filling(budget=128, context=32, label_share=0.5, shares=False)
    loss, gradient = loss_and_gradient(model, batch, 1 if way == "alone" else 4)
    assert relative_error(gradient, expected) < 1e-4 and loss == pytest.approx(plain_loss, rel=1e-5)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("task", ["sft", "dpo", "memorize"])
def test_every_kind_of_full_fine_tune_has_it(run_finetune, tmp_path, task):
    words = {
        "sft": [],
        "dpo": [f"data.path={write_preferences(tmp_path / 'rows.jsonl')}"],
        "memorize": ["finetune.memorize=true"],
    }[task]
    routers = []
    for coefficient in (0.0, 0.5):
        base = save_base(
            tmp_path / str(coefficient), "qwen3_moe", **QWEN | {"router_aux_loss_coef": coefficient}
        )
        summary = run_finetune(
            f"base={base}", "finetune.method=full", "train.max_steps=1", "optim.lr=0.001", *words
        )
        routers.append(load_file(f"{summary['result']}/model.safetensors")["model.layers.0.mlp.gate.weight"])
    assert not torch.allclose(*routers, atol=1e-4)
