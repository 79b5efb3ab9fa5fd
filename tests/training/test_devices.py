"""What a GPU would do differently, checked without one."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from gptlab.engine.execution import Execution
from gptlab.engine.loss import _add_product
from gptlab.model.accelerate import accelerate
from gptlab.training import trainer
from tests.support import CPU, ROOT, RTX4090, T4, make_plan, randomised, small_shape


@pytest.mark.slow
@pytest.mark.usefixtures("forked_children")
def test_no_feature_leaves_a_tensor_on_the_wrong_device():
    command = [sys.executable, "-m", "tests.training.toy_device"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    errors = json.loads(done.stdout)
    assert "mixes the host's tensors" in errors.pop("a tensor left on the host")
    assert not errors, "\n".join(errors.values())


@pytest.mark.parametrize(
    ("card", "kernel"),
    [(RTX4090, "fastest"), (replace(RTX4090, windows=True), "ungrouped"), (T4, "ungrouped")],
)
def test_grouped_heads_are_left_to_flash_attention_alone(card, kernel):
    assert make_plan("model=gpt_micro", "model.n_kv_head=1", on=card).execution.attention == kernel


def test_a_plan_for_an_apple_gpu_counts_the_math_kernels_scores():
    made = make_plan("model=gpt_small", on=replace(CPU, kind="mps"))
    on_mps, on_cuda = (made.model.block_bytes_per_token(made.execution, kind) for kind in ("mps", "cuda"))
    assert on_mps - on_cuda == 4 * made.model.n_head * made.seq_len


def test_emulated_bf16_is_not_asked_for_an_fp32_product(monkeypatch):
    class OnT4(torch.Tensor):
        is_cuda = True

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    total, ones = torch.zeros(2, 2), torch.ones(2, 2, dtype=torch.bfloat16)
    _add_product(total, ones.as_subclass(OnT4), ones)
    assert total.tolist() == [[2, 2], [2, 2]]


@pytest.mark.parametrize(
    ("release", "limits"), [("5.15-microsoft-standard-WSL2", [0.5]), ("6.8-generic", [])]
)
def test_a_driver_that_would_spill_to_the_host_is_held_to_the_free_memory(monkeypatch, release, limits):
    asked, made = [], make_plan("model=gpt_nano", on=RTX4090)
    monkeypatch.setattr(trainer.platform, "release", lambda: release)
    monkeypatch.setattr(trainer, "Trainer", dict)
    monkeypatch.setattr(trainer, "MixedPrecision", slice)
    monkeypatch.setattr(torch, "set_float32_matmul_precision", str)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (0, 2 * RTX4090.free_bytes))
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", asked.append)
    trainer.make_trainer(made)
    assert asked == limits


def test_the_end_of_a_run_copies_nothing_to_the_host(run_train, monkeypatch):
    moves = []
    monkeypatch.setattr("gptlab.training.module.LanguageModule.cpu", moves.append)
    monkeypatch.setattr(
        "lightning.pytorch.strategies.strategy._optimizers_to_device",
        lambda optimizers, _: moves.extend(optimizers),
    )
    assert run_train()["status"] == "finished" and not moves


def test_a_share_of_the_blocks_is_run_again_for_the_same_gradient():
    results = []
    for share in (False, 0.5, True):
        model, calls = randomised(small_shape(n_layer=4)), []
        accelerate(
            model,
            Execution(precision="fp32", micro_batch_size=1, compile=False, gradient_checkpointing=share),
        )
        for block in model.blocks:
            block.register_forward_pre_hook(lambda *_, calls=calls: calls.append(1))
        model(torch.arange(16)[None]).square().sum().backward()
        results.append((len(calls), model.embedding.weight.grad))
    assert [calls for calls, _ in results] == [4, 6, 8] and results[1][1].equal(results[0][1])
