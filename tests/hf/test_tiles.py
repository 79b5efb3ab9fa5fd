"""MLPs in tiles give the same loss and gradient, and keep none of their activations."""

from pathlib import Path

import pytest
import torch

from gptlab import api
from gptlab.config.schema import LoraConfig
from gptlab.hf import llama_layer
from gptlab.hf.tiles import Tiles, in_tiles
from tests.hf.support import accelerated, add_adapters, loss_and_gradient, make_model, stock_loss_and_gradient
from tests.hf.test_experts import BATCH, MIXTURES, assert_learns_as, randomised
from tests.support import read_json

MLP_WIDTH = 136  # which nothing else in the models has, nor twice that
DENSE = {"intermediate_size": MLP_WIDTH}
ROUTED = {"moe_intermediate_size": MLP_WIDTH}
FAMILIES = {
    "llama": DENSE,
    "gpt2": {"n_inner": MLP_WIDTH},
    "phi3": DENSE | {"pad_token_id": None},
    "qwen3_moe": MIXTURES["qwen3_moe"] | ROUTED,
    "gemma4_text": MIXTURES["gemma4_text"] | DENSE | ROUTED,
    "qwen3_5_moe_text": MIXTURES["qwen3_5_moe_text"]
    | ROUTED
    | {"shared_expert_intermediate_size": MLP_WIDTH},
}


def tuned(family, method="lora", device="cpu"):
    network = make_model(family, **FAMILIES[family]).to(device)
    if method == "lora":
        add_adapters(network, LoraConfig(rank=4))
    return randomised(network)


@pytest.mark.parametrize(("method", "checkpointing"), [("lora", True), ("full", False)])
@pytest.mark.parametrize("family", FAMILIES)
def test_tiles_change_neither_the_loss_nor_the_gradient(family, method, checkpointing, device):
    network = tuned(family, method, device)
    expected = stock_loss_and_gradient(network, BATCH)
    settings = {"gradient_checkpointing": checkpointing, "offload_activations": checkpointing}
    assert_learns_as(accelerated(network, mlp_tile_tokens=8, **settings), expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_only_a_whole_mlp_keeps_its_activations(family):
    model = accelerated(tuned(family))

    def keeps_activations():
        widths = set()

        def note(tensor):
            if tensor.ndim > 1 and 16 < tensor.size(-2) < 64:  # a row for each token, unlike any weight
                widths.add(tensor.size(-1))
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            loss_and_gradient(model, BATCH)
        return bool(widths & {MLP_WIDTH, 2 * MLP_WIDTH})

    found = []
    for tokens in (8, 0):
        model.use_tiles(tokens)
        found.append(keeps_activations())
    assert found == [False, True]


def test_a_tiles_second_pass_drops_what_its_first_did():
    x = torch.ones(64, 4, requires_grad=True)
    dropped = in_tiles(torch.nn.Dropout(0.5), Tiles(16, has_dropout=True), x)
    dropped.sum().backward()
    assert x.grad.equal(dropped)


@pytest.mark.slow
def test_compiled_layers_take_tiles(device):
    network = tuned("llama", device=device)
    expected = stock_loss_and_gradient(network, BATCH)
    model = accelerated(network, mlp_tile_tokens=8, gradient_checkpointing=True, compile="default")
    assert_learns_as(model, expected)


@pytest.mark.usefixtures("short_verdict")
def test_a_run_that_is_out_of_memory_at_one_sequence_goes_on_in_tiles(run_finetune, monkeypatch, capsys):
    words = ["gpu.batch_size=1", "gpu.recompute=true", "train.max_steps=1"]
    expected, whole = run_finetune(*words)["val_loss"], llama_layer._SwiGLU.backward

    def backward(ctx, gradient):
        if len(gradient) > 16:
            raise torch.OutOfMemoryError("out of memory")
        return whole(ctx, gradient)

    monkeypatch.setattr(llama_layer._SwiGLU, "backward", backward)
    monkeypatch.setattr("gptlab.engine.execution.TILE_TOKENS", (32, 16, 8))
    summary = run_finetune(*words)
    assert summary["memory_retries"] == 2 and summary["val_loss"] == pytest.approx(expected, rel=1e-5)
    assert "gpu.mlp_tile=16" in capsys.readouterr().err
    assert read_json(Path(summary["run"], "plan.json"))["mlp_tile"] == 16
    assert api.load(summary["run"], device="cpu").evaluate().loss == pytest.approx(expected, rel=1e-4)
