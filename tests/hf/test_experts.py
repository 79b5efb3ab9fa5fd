"""Grouped and 4-bit experts against transformers' and peft's own code."""

import json
import weakref

import bitsandbytes
import numpy as np
import peft
import pytest
import torch
import transformers
from torch._dynamo.testing import CompileCounter

from gptlab import api
from gptlab.benchmarks.stand_in import standing_in
from gptlab.config.compose import FINETUNE, compose
from gptlab.config.schema import LoraConfig
from gptlab.data.examples.batch import ExampleBatch
from gptlab.data.examples.store import Tokens
from gptlab.hf import grouping
from gptlab.hf.base import Base
from gptlab.hf.quantized_stack import QuantizedStack, quantized_stacks
from gptlab.hf.weights import dequantized, load_weights
from gptlab.inference.api import load_run
from gptlab.runs.folder import RunFolder
from gptlab.training.run import fit
from tests.hf.support import (
    QUICK,
    accelerated,
    add_adapters,
    loss_and_gradient,
    make_model,
    save_base,
    stock_loss_and_gradient,
)
from tests.support import launched, read_json, relative_error, signal_at

pytestmark = pytest.mark.usefixtures("short_verdict")

QWEN = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
LINEAR = {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2}
LINEAR |= {"linear_num_value_heads": 2, "layer_types": ["linear_attention", "full_attention"]}
GEMMA = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 24}
GEMMA |= {"global_head_dim": 32, "vocab_size_per_layer_input": 340, "hidden_size_per_layer_input": 8}
MIXTURES = {
    "qwen3_moe": QWEN,
    "gpt_oss": {"num_local_experts": 8, "num_experts_per_tok": 2},
    "qwen3_5_moe_text": QWEN | LINEAR | {"shared_expert_intermediate_size": 32},
    "lfm2_moe": QWEN | {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "gemma4_text": GEMMA | {"layer_types": ["sliding_attention", "full_attention"]},
}
RNG = np.random.default_rng(0)
BATCH = ExampleBatch([Tokens(RNG.integers(340, size=n), np.arange(n) > 1) for n in (9, 21)])
IDS = torch.arange(3, 23)[None]


def randomised(network):
    """New adapters and biases are zero, which would hide their faults."""
    torch.manual_seed(0)
    for name, weight in network.named_parameters():
        if "lora_" in name or name.endswith("proj_bias"):
            torch.nn.init.normal_(weight, std=0.1)
    return network


def with_adapters(network):
    add_adapters(network, LoraConfig(rank=6))
    return randomised(network)


def assert_learns_as(model, expected):
    loss, gradient = loss_and_gradient(model, BATCH)
    assert loss == pytest.approx(expected[0], rel=1e-4)
    assert relative_error(gradient, expected[1]) < (1e-4 if model.device.type == "cpu" else 1e-2)


@pytest.fixture(scope="module")
def mixtures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixtures")
    return {name: save_base(folder / name, name, **changes) for name, changes in MIXTURES.items()}


@pytest.mark.parametrize("prepare", [with_adapters, randomised], ids=["lora", "full"])
@pytest.mark.parametrize("family", MIXTURES)
def test_grouped_experts_and_their_twin_give_the_stock_gradient(family, prepare, device):
    network = prepare(make_model(family, **MIXTURES[family]).to(device))
    expected, model = stock_loss_and_gradient(network, BATCH), accelerated(network)
    assert model.fast_paths()["grouped_experts"] is None
    assert_learns_as(model, expected)
    model.switch("grouped_experts", "to try its twin")
    assert_learns_as(model, expected)


@pytest.mark.parametrize("family", MIXTURES)
def test_4_bit_experts_learn_as_stock_code_does_on_their_rounded_weights(mixtures, family):
    base = Base.open(str(mixtures[family]))
    network, rounded = (load_weights(base, "qlora", torch.float32, "cpu") for _ in range(2))
    stored = transformers.AutoModelForCausalLM.from_pretrained(mixtures[family]).state_dict()
    rounded = dequantized(rounded, base, torch.float32)
    stacks = {name: stack for name, stack in rounded.state_dict().items() if name.endswith("_proj")}
    assert len(stacks) == len(quantized_stacks(network)) > 0
    for name, stack in stacks.items():
        packed = bitsandbytes.functional.quantize_4bit(stored[name], quant_type="nf4")
        assert stack.equal(bitsandbytes.functional.dequantize_4bit(*packed))

    expected = stock_loss_and_gradient(with_adapters(rounded), BATCH)
    with_adapters(network)
    with torch.no_grad():  # so few tokens dequantize only their own experts
        torch.testing.assert_close(network(IDS[:, :3]).logits, rounded(IDS[:, :3]).logits, atol=1e-4, rtol=0)
    assert_learns_as(model := accelerated(network), expected)
    model.switch("grouped_experts", "to try its twin")
    assert_learns_as(model, expected)


@pytest.mark.parametrize("method", ["qlora", "full"])
def test_in_16_bits_grouped_experts_round_as_little_as_their_twin(mixtures, method):
    dtype = torch.bfloat16 if method == "qlora" else torch.float32
    network = load_weights(Base.open(str(mixtures["gpt_oss"])), method, dtype, "cpu")
    model = accelerated(with_adapters(network) if method == "qlora" else network, precision="bf16")
    (layer, _), results = model._expert_layers, []
    hidden, weights = torch.randn(40, 64, dtype=dtype, requires_grad=True), torch.rand(40, 2)
    chosen, experts = torch.rand(40, 8).topk(2).indices, model.blocks[0].mlp.experts
    for kernels in (grouping.TORCH_KERNELS, None):
        layer.use(kernels)
        with model.autocast():
            output = experts(hidden, chosen, weights)
        trained = [hidden, *(weight for weight in experts.parameters() if weight.requires_grad)]
        results.append([output, *torch.autograd.grad(output.square().sum(), trained)])
    for grouped, plain in zip(*results, strict=True):
        assert grouped.dtype == plain.dtype and relative_error(grouped.float(), plain.float()) < 0.03


def test_each_stack_is_let_go_before_the_next_is_loaded(mixtures, monkeypatch):
    loaded, quantize = [], QuantizedStack.__init__

    def noting(self, stack):
        assert not any(earlier() for earlier in loaded)
        loaded.append(weakref.ref(stack.untyped_storage()))
        quantize(self, stack)

    monkeypatch.setattr(QuantizedStack, "__init__", noting)
    load_weights(Base.open(str(mixtures["qwen3_moe"])), "qlora", torch.bfloat16, "cpu")
    assert len(loaded) == 4


@pytest.mark.parametrize("why_off", [None, "to try its twin"])
@pytest.mark.parametrize("method", ["lora", "qlora"])
def test_the_backward_pass_keeps_no_copy_of_an_experts_matrix(mixtures, method, why_off):
    network = load_weights(Base.open(str(mixtures["qwen3_moe"])), method, torch.float32, "cpu")
    model, kept = accelerated(with_adapters(network)), set()
    model.switch("grouped_experts", why_off)
    weights = {weight.untyped_storage().data_ptr() for weight in network.parameters()}

    def note(tensor):
        if tensor.untyped_storage().data_ptr() not in weights:
            kept.add(tuple(sorted(tensor.shape[-2:])))
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss_and_gradient(model, BATCH)
    assert kept and not kept & {(48, 64), (24, 64)}


@pytest.mark.slow
def test_layers_with_experts_share_their_compiled_graphs(monkeypatch):
    def graphs_for(layers):
        counter = CompileCounter()
        torch.compiler.reset()
        monkeypatch.setattr("gptlab.hf.model.compiler", lambda _: torch.compile(backend=counter))
        network = with_adapters(make_model("qwen3_moe", **QWEN, num_hidden_layers=layers))
        expected = stock_loss_and_gradient(network, BATCH)
        assert_learns_as(accelerated(network, compile="default", gradient_checkpointing=True), expected)
        return counter.frame_count

    assert 0 < graphs_for(2) == graphs_for(4)


def test_switched_off_adapters_leave_the_base(mixtures):
    network = load_weights(Base.open(str(mixtures["gpt_oss"])), "qlora", torch.float32, "cpu")
    expected = network(IDS).logits
    add_adapters(network, LoraConfig(rank=6))
    for name, weight in network.named_parameters():
        if "experts" in name and "lora_B" in name:
            torch.nn.init.normal_(weight)
    model = accelerated(network, packing=False)
    assert not network(IDS).logits.allclose(expected, atol=1e-2)
    with model.as_base():
        torch.testing.assert_close(network(IDS).logits, expected)


def test_a_step_with_4_bit_experts_is_checked_and_recorded(mixtures, run_finetune):
    words = [f"base={mixtures['qwen3_moe']}", "finetune.method=qlora", "train.max_steps=2"]
    with standing_in():
        paths = run_finetune(*words, "gpu.cuda_graphs=true", "gpu.mlp_tile=100")["fast_paths"]
    assert paths["cuda_graphs"]["used"] and 0 < paths["grouped_experts"]["gradient_difference"] < 1e-4


@pytest.mark.slow
def test_a_wrong_grouped_product_is_found_and_turned_off(mixtures, run_finetune, monkeypatch, capsys):
    doubled = grouping.TORCH_KERNELS._replace(
        outer_product=lambda *inputs: 2 * grouping.TORCH_KERNELS.outer_product(*inputs)
    )
    monkeypatch.setattr("gptlab.hf.model.TORCH_KERNELS", doubled)
    with standing_in():
        summary = run_finetune(f"base={mixtures['qwen3_moe']}", "train.max_steps=1", "gpu.cuda_graphs=true")
    assert "differs from the plain one" in summary["fast_paths"]["grouped_experts"]["why"]
    assert "wait for the host" in summary["fast_paths"]["cuda_graphs"]["why"]
    assert "goes on without grouped experts" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "as_released"), [("qwen3_moe", False), ("gpt_oss", False), ("qwen3_moe", True)]
)
def test_a_qlora_run_keeps_the_experts_that_it_began_with(
    mixtures, family, as_released, pairs, tmp_path, monkeypatch
):
    base, run = mixtures[family], tmp_path / "run"
    words = [*QUICK, f"base={base}", f"data.path={pairs}", "finetune.method=qlora", "optim.lr=0.005"]
    with monkeypatch.context() as earlier_release:
        if as_released:
            earlier_release.setattr(Base, "quantizes_experts", False)
        first = launched(compose(FINETUNE, [*words, f"out={run}"]))
        assert bool(quantized_stacks(first.module.model)) != as_released
        fit(first, [lambda _: signal_at(2)])
        unbroken = api.finetune(*words, out=tmp_path / "unbroken")
    if as_released:
        record = read_json(run / "run.json")
        del record["base"]["experts_in_4_bits"]
        (run / "run.json").write_text(json.dumps(record), encoding="utf-8")

    summary = api.finetune(resume=run, report=False)
    assert summary["val_loss"] == pytest.approx(unbroken["val_loss"], rel=1e-6)
    assert api.load(run, device="cpu").evaluate().loss == pytest.approx(summary["val_loss"], rel=1e-4)
    assert len(api.load(run, device="cpu").generate(["Who?", "And who else?"], max_tokens=3)) == 2
    api.export(run=run, to=tmp_path / "export")
    with torch.no_grad():
        expected = load_run(RunFolder(run)).logits(IDS)
        exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export")
        torch.testing.assert_close(exported(IDS).logits, expected, atol=2e-4, rtol=1e-4)
        # Stock transformers rounds all but the experts, so it agrees only with a run that did the same.
        rounding = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
        stock = transformers.AutoModelForCausalLM.from_pretrained(
            base, quantization_config=transformers.BitsAndBytesConfig(**rounding), device_map="cpu"
        )
        tuned = peft.PeftModel.from_pretrained(stock.dequantize(), summary["result"])
        assert tuned(IDS).logits.allclose(expected, atol=2e-4) == as_released


@pytest.mark.slow
@pytest.mark.usefixtures("forked_children")
@pytest.mark.parametrize(
    ("method", "words"),
    [("qlora", ["parallel=ddp", "gpu.mlp_tile=100"]), ("lora", ["parallel=fsdp"])],
    ids=str,
)
def test_two_processes_learn_what_one_does(mixtures, run_finetune, method, words):
    same = [
        f"base={mixtures['qwen3_moe']}",
        f"finetune.method={method}",
        "train.max_steps=2",
        "optim.lr=0.005",
    ]
    alone, together = run_finetune(*same), run_finetune(*same, "parallel.devices=2", *words)
    assert together["val_loss"] == pytest.approx(alone["val_loss"], rel=1e-4)
    assert together["fast_paths"]["grouped_experts"]["used"] == (method == "qlora")
