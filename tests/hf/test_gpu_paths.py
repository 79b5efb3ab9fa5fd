"""Fine-tuning's GPU branches, on a CPU: kernels asked for, graphs compiled, and what backward keeps."""

import os
import subprocess
import sys
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn import functional as F
from torch.utils._pytree import tree_flatten

from gptlab import api, bench, generate
from gptlab.benchmarks import host
from gptlab.benchmarks.chat import QWEN3, SMALL, chat_rows, chat_tokenizer
from gptlab.benchmarks.stand_in import standing_in
from gptlab.config.schema import LoraConfig
from gptlab.data.examples.batch import ExampleBatch
from gptlab.data.examples.filling import Filling
from gptlab.data.examples.packing import packed
from gptlab.data.examples.store import Tokens
from gptlab.engine import attention
from gptlab.engine.changed_scores import ScoreChanges
from gptlab.engine.execution import Execution
from gptlab.engine.loss import score_chunk
from gptlab.errors import UserError
from gptlab.hf.base import Base, loading
from gptlab.hf.model import HFModel
from gptlab.hf.weights import load_weights
from gptlab.model_sources import pretrained
from gptlab.tasks.sft import SFT
from gptlab.units import GIB
from tests.hf.support import (
    SHAPE,
    accelerated,
    adapted,
    add_adapters,
    loss_and_gradient,
    stock_loss_and_gradient,
    write_jsonl,
)
from tests.support import ROOT, relative_error


def batch(*lengths, prefix=12):
    rng = np.random.default_rng(0)
    texts = [np.concatenate([np.arange(prefix), [n], rng.integers(340, size=n - 1)]) for n in lengths]
    return ExampleBatch([Tokens(ids.astype(np.int64), np.arange(len(ids)) > prefix) for ids in texts])


def kept_bytes(model, examples):
    """What the forward pass leaves for the backward pass, apart from the weights."""
    kept, weights = {}, {weight.untyped_storage().data_ptr() for weight in model.parameters()}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    (pack,) = model.packs(examples.examples, 100)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(pack.ids, pack.positions, branches=pack.branches)
    return sum(storage.nbytes() for place, storage in kept.items() if place not in weights)


def test_with_flash_attention_a_layer_makes_one_call_with_each_query_once(as_a_gpu):
    calls, model = as_a_gpu(flash=True), accelerated(adapted("llama"), share=True, device="cuda")
    calls.clear()
    with torch.no_grad():
        SFT().loss(model, *batch(5, 7, 9).cut(model, 4).micro_batches, 0.0)
    unshared = 4 + 6 + 8  # an example's last token is only a target
    assert calls == [{"queries": 12 + unshared, "keys": 3 * 12 + unshared, "key_heads": 2}] * 2


@pytest.mark.slow
@pytest.mark.parametrize("interpreted", ["1", "0"], ids=["they compute the same", "they build"])
def test_tritons_kernels_without_a_gpu(tmp_path, interpreted):
    apart = Path(sys.prefix) / "triton"  # where `make test-all` installs it
    if not (find_spec("triton") or apart.exists()):
        pytest.skip("needs Triton")
    variables = {"TRITON_INTERPRET": interpreted, "TRITON_CACHE_DIR": str(tmp_path)}
    variables["PYTHONPATH"] = os.pathsep.join(map(str, (ROOT, apart)))
    command = [sys.executable, "-m", "tests.hf.triton_twins"]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.parametrize("share", [True, False])
def test_filler_changes_neither_the_loss_nor_the_gradient(as_a_gpu, share):
    as_a_gpu(flash=True)
    stock, model = adapted("llama"), accelerated(adapted("llama"), share=share, device="cuda")
    assert model.prepare_for_graphs(100) is None
    for lengths in [(5, 7, 9), (2, 20), (3, 4, 5, 6, 7, 8, 9), range(2, 16), (2,)]:
        expected_loss, expected_gradient = stock_loss_and_gradient(stock, batch(*lengths))
        loss, gradient = loss_and_gradient(model, batch(*lengths), 100)
        assert loss == pytest.approx(expected_loss, rel=1e-5)
        assert relative_error(gradient, expected_gradient) < 1e-5


@pytest.mark.parametrize(("rows", "prefix"), [(8, 0), (16, 0), (32, 0), (16, 30)])
def test_chat_rows_take_few_shapes_and_little_filler(rows, prefix):
    examples, shapes, real, filled = [], set(), 0, 0
    for number, row in enumerate(chat_rows(count=2000)):
        prompt, answer = (len(turn["content"].split()) + 5 for turn in row["messages"])
        ids = np.concatenate([np.zeros(prefix, dtype=np.int64), np.full(prompt + answer, 1 + number)])
        examples.append(Tokens(ids, np.arange(len(ids)) >= prefix + prompt))
    filling = Filling(budget=8192, context=1024, label_share=0.55, shares=bool(prefix))
    for first in range(0, len(examples), rows):
        (pack,) = packed(examples[first : first + rows], 8192, share=bool(prefix))
        leaves, structure = tree_flatten(full := filling(pack))
        shapes.add((structure, *(leaf.shape for leaf in leaves)))
        real, filled = real + pack.ids.numel(), filled + full.ids.numel()
    assert 1 - real / filled < 0.1 and len(shapes) <= 16


def test_the_default_plans_for_a_small_model_choose_graphs_and_count_their_memory(tmp_path):
    tokenizer = chat_tokenizer()
    sizes = {"vocab_size": 151936, "head_dim": 128, "num_key_value_heads": 8, **QWEN3[SMALL]}
    transformers.Qwen3Config(**sizes, eos_token_id=tokenizer.eos_token_id).save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    words = [f"base={tmp_path / 'base'}", f"data.path={write_jsonl(tmp_path / 'a.jsonl', chat_rows())}"]
    plan = partial(api.diagnose, *words, "measure=false")
    for keys in (["gpu=h100", "finetune.method=qlora"], ["gpu=h100", "gpu.recompute=true"], ["gpu=rtx4090"]):
        assert plan(*keys)["cuda_graphs"]
    recorded, plain = plan("gpu=h100"), plan("gpu=h100", "gpu.cuda_graphs=false")
    assert recorded["cuda_graphs"] and recorded["batch_size"] == plain["batch_size"]
    assert recorded["memory_bytes"] > plain["memory_bytes"] + GIB
    # They get their room before the micro-batch does.
    capped, capped_plain = (
        plan("gpu=h100", "gpu.memory_gb=8", *keys) for keys in ([], ["gpu.cuda_graphs=false"])
    )
    assert capped["cuda_graphs"] and capped["batch_size"] < capped_plain["batch_size"]


@pytest.mark.slow
def test_a_step_of_28_layers_asks_little_of_the_host(tmp_path, ask):
    results = ask(bench, "suite=host", f"out={tmp_path}")["contestants"]
    assert 28 * 32 < results[host.PLAIN]["operations"] <= 3000
    assert 0 < results[host.RECORDED]["operations"] <= 50 and results[host.DECODED]["operations"] > 28


def test_the_real_variable_length_kernel_takes_those_arguments():
    (pack,) = accelerated(adapted("llama"), share=True).packs(batch(5, 7, 9).examples, 4)
    make = partial(torch.zeros, device="meta", dtype=torch.bfloat16, requires_grad=True)
    q, k, v = make(1, 4, 33, 16), make(1, 2, 33, 16), make(1, 2, 33, 16)
    output = attention.variable_length(q, k, v, pack.to(torch.device("meta")).branches, 0.0, 0.25, 8)
    output.sum().backward()
    assert output.shape == (1, 33, 4, 16) and k.grad.shape == k.shape


@pytest.mark.slow
def test_flash_attention_with_sinks_compiles_whole(as_a_gpu):
    as_a_gpu(flash=True)
    (pack,) = packed(batch(5, 7, 9).examples, 64, share=True)
    shapes = [(1, 4, 30, 16), (1, 2, 30, 16), (1, 2, 30, 16), (4,)]
    q, k, v, sinks = tensors = [torch.randn(shape, requires_grad=True) for shape in shapes]
    compiled = torch.compile(attention.variable_length, backend="aot_eager", fullgraph=True)
    outputs = [
        kernel(q, k, v, pack.branches, 0.0, 0.3, 8, ScoreChanges(sinks=sinks))
        for kernel in (compiled, attention.by_branch)
    ]
    gradients = (torch.autograd.grad(output.square().sum(), tensors) for output in outputs)
    assert all(relative_error(found, expected) < 1e-5 for found, expected in zip(*gradients, strict=True))


@pytest.mark.parametrize("packing", [True, False])
def test_without_it_attention_has_no_dense_mask_and_no_grouped_heads(as_a_gpu, monkeypatch, packing):
    """Either would send a T4, or any card on Windows, to the math kernel."""
    as_a_gpu(flash=False)
    model, calls = accelerated(adapted("llama"), packing=packing, share=packing, device="cuda"), []
    stock = F.scaled_dot_product_attention

    def noting(q, k, v, mask, *others, **named):
        calls.append(
            (q.size(1) == k.size(1), type(mask) is torch.Tensor, torch.backends.cuda.cudnn_sdp_enabled())
        )
        return stock(q, k, v, mask, *others, **named)

    monkeypatch.setattr(attention, "F", type("Noting", (), {"scaled_dot_product_attention": noting}))
    loss_and_gradient(model, batch(5, 7, 9))
    assert set(calls) == {(True, False, False)}


@pytest.mark.slow
def test_without_flash_attention_all_else_compiles_and_new_sizes_add_no_graph(monkeypatch):
    """Half of the layers are checkpointed. Attention splits each into pieces, which the layers share."""
    counter, stock = CompileCounterWithBackend("aot_eager"), torch.compile
    monkeypatch.setattr(torch, "compile", lambda **_: partial(stock, backend=counter))
    network = adapted("llama", num_hidden_layers=4)
    expected = stock_loss_and_gradient(network, batch(5, 7, 9))
    settings = {"compile": "default", "gradient_checkpointing": 0.5, "loss_chunk_tokens": 512}
    model = accelerated(network, share=True, **settings)
    loss, gradient = loss_and_gradient(model, batch(5, 7, 9))
    assert loss == pytest.approx(expected[0], rel=1e-5) and relative_error(gradient, expected[1]) < 1e-5
    code = "".join(graph.code for graph in counter.graphs)
    assert "logsumexp" in code and "autograd_function_apply" in code and "silu" in code
    loss_and_gradient(model, batch(15, 17, 19, 20), 8)
    graphs = counter.frame_count
    loss_and_gradient(model, batch(*range(10, 20)), 8)
    assert counter.frame_count == graphs < 40


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3", "gemma"])
def test_with_flash_attention_one_graph_serves_every_layer_and_size(monkeypatch, family):
    counter, stock = CompileCounterWithBackend("aot_eager"), torch.compile
    monkeypatch.setattr(torch, "compile", lambda **_: partial(stock, backend=counter, fullgraph=True))
    sizes = [(5, 7, 9), (6, 8, 10, 12), (4, 9, 13, 14, 20), range(3, 14)]
    expected = [stock_loss_and_gradient(adapted(family), batch(*lengths, prefix=4)) for lengths in sizes]
    with standing_in():
        settings = {"compile": "default", "gradient_checkpointing": 0.5, "loss_chunk_tokens": 512}
        model = accelerated(adapted(family), share=True, device="cuda", **settings)
        model.loss.score_chunk = score_chunk
        for lengths, (expected_loss, expected_gradient) in zip(sizes, expected, strict=True):
            loss, gradient = loss_and_gradient(model, batch(*lengths, prefix=4), 8)
            assert loss == pytest.approx(expected_loss, rel=1e-5)
            assert relative_error(gradient, expected_gradient) < 1e-5
    assert counter.frame_count == 1


@pytest.mark.parametrize("where", ["cpu", "cuda"])
def test_backward_keeps_no_copy_of_a_prefix_and_no_square_of_the_tokens(as_a_gpu, where):
    as_a_gpu(flash=False)
    model = accelerated(adapted("llama"), share=True, device=where)
    shared, alone = kept_bytes(model, batch(*[8] * 8, prefix=192)), kept_bytes(model, batch(200, prefix=0))
    assert shared < 1.05 * alone * (192 + 64) / 200
    assert kept_bytes(model, batch(100, prefix=0)) == pytest.approx(alone / 2, rel=0.05)


@pytest.mark.parametrize(("family", "kernel"), [("llama", "fp32"), ("qwen3", "fp32"), ("llama", "ungrouped")])
def test_a_layers_formula_covers_what_the_real_layer_keeps(as_a_gpu, family, kernel):
    as_a_gpu(flash=False)
    where, kept = "cpu" if kernel == "fp32" else "cuda", []
    for layers in (2, 3):
        model = accelerated(adapted(family, num_hidden_layers=layers), device=where)
        kept.append(kept_bytes(model, batch(200, 210, 102, prefix=0)) / 512)
    run = Execution(precision="fp32", micro_batch_size=1, compile=False, attention=kernel)
    formula = (
        replace(SHAPE, qk_norm=family == "qwen3", fused_layers=True)
        .with_workload(saved_share=0)
        .block_bytes_per_token(run, where)
    )
    assert kept[1] - kept[0] == pytest.approx(formula, rel=0.1)


def test_gradient_checkpointing_covers_only_its_share_of_the_layers():
    def kept(share):
        model = accelerated(adapted("llama", num_hidden_layers=4), gradient_checkpointing=share)
        return kept_bytes(model, batch(20, 30, prefix=0))

    none, quarter, half, most, whole = map(kept, (False, 0.25, 0.5, 0.75, True))
    assert quarter - most == pytest.approx(2 * (quarter - half), rel=0.05) and whole < none / 8


def test_adapters_on_4_bit_layers_are_fused_and_keep_no_dequantized_weight(bases):
    def loaded():
        add_adapters(
            network := load_weights(Base.open(str(bases["llama"])), "qlora", torch.float32, "cpu"),
            LoraConfig(rank=4),
        )
        torch.manual_seed(0)
        for weight in HFModel(network).trained_weights().values():
            torch.nn.init.normal_(weight, std=0.1)
        return network

    expected, model = stock_loss_and_gradient(loaded(), batch(5, 7)), accelerated(loaded(), share=True)
    loss, gradient = loss_and_gradient(model, batch(5, 7))
    assert loss == pytest.approx(expected[0], rel=1e-5) and relative_error(gradient, expected[1]) < 1e-4
    assert kept_bytes(model, batch(5, 7)) == kept_bytes(
        accelerated(adapted("llama"), share=True), batch(5, 7)
    )


def test_running_out_of_memory_while_loading_is_not_blamed_on_the_network():
    with pytest.raises(UserError, match=r"ran out of memory while loading it\. .*qlora"), loading("it"):
        raise torch.OutOfMemoryError("CUDA out of memory")


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("merge", [False, True])
def test_generating_merges_adapters_into_a_4_bit_base_only_when_asked(run_finetune, monkeypatch, merge):
    run, loaded, stock = run_finetune("finetune.method=qlora")["run"], [], pretrained.load_tuned
    monkeypatch.setattr(
        pretrained, "load_tuned", lambda *given, **named: loaded.append(stock(*given, **named)) or loaded[0]
    )
    assert generate.main([f"run={run}", "prompt=Hello", "max_tokens=3", f"merge={merge}"]) == 0
    assert any("lora" in name for name, _ in loaded[0][0].named_parameters()) != merge


def test_no_kernel_from_the_hub_replaces_a_layer_when_the_mode_changes(bases):
    network = load_weights(Base.open(str(bases["llama"])), "lora", torch.float32, "cpu")
    add_adapters(network, LoraConfig(rank=4))
    model = accelerated(network).eval().train()
    (pack,) = model.packs(batch(5).examples, 1)
    hidden = model(pack.ids, pack.positions, branches=pack.branches)
    assert not network.use_kernels and type(hidden.grad_fn).__name__ == "RmsNormBackward"
