"""Whole fine-tunes of hybrid models as a GPU runs them, and what the plan knows of their memory."""

import re
import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

from gptlab.benchmarks.stand_in import provide_flash_attention, standing_in
from gptlab.engine import attention
from gptlab.engine.causal_lm import UNCHECKED
from gptlab.engine.execution import Execution
from gptlab.hf.families import hybrid_sizes
from gptlab.hf.model import HFModel
from tests.hf.support import (
    SHAPE,
    accelerated,
    adapted,
    loss_and_gradient,
    save_base,
    stock_loss_and_gradient,
    write_jsonl,
    write_preferences,
)
from tests.hf.test_families import FAMILIES, tiny_network
from tests.hf.test_gpu_paths import batch, kept_bytes
from tests.hf.test_grpo import CHECKERS
from tests.hf.test_recorded import losses
from tests.support import read_rows, relative_error

pytestmark = pytest.mark.usefixtures("short_verdict")


def base_word(folder, name):
    kind, text_kind, changes = FAMILIES[name]
    return f"base={save_base(folder / 'base', text_kind or kind, **changes)}"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "task"), [("Qwen 3.5", "sft"), ("Qwen 3.5", "dpo"), ("LFM2", "dpo"), ("gpt-oss", "sft")]
)
def test_a_recorded_run_learns_what_a_padded_one_does(run_finetune, tmp_path, name, task):
    words = [base_word(tmp_path, name), "optim.lr=0.003"]
    if task == "dpo":
        words += [f"data.path={write_preferences(tmp_path / 'rows.jsonl')}", "gpu.recompute=true"]
    padded = run_finetune(*words, "data.packing=false")
    with standing_in():
        recorded = run_finetune(*words, "gpu.cuda_graphs=true")
    assert recorded["fast_paths"]["cuda_graphs"]["used"]
    assert losses(recorded) == pytest.approx(losses(padded), rel=1e-4)
    assert task == "sft" or recorded["computed_tokens"] < 0.8 * recorded["tokens"]


@pytest.mark.slow
@pytest.mark.parametrize("refuses", [False, True])
def test_flas_kernel_is_used_if_it_passes_the_check(run_finetune, tmp_path, monkeypatch, capsys, refuses):
    """transformers' plain function stands in for it, since it takes the same arguments."""

    def refuse(_gradient):
        raise RuntimeError("this Triton is wrong on Hopper")

    def kernel(*inputs, **named):
        output, state = torch_chunk_gated_delta_rule(*inputs, **named)
        if refuses:  # as the real one does, in its backward pass
            output.register_hook(refuse)
        return output, state

    words = [base_word(tmp_path, "Qwen 3.5"), "optim.lr=0.003"]
    plain = run_finetune(*words)
    monkeypatch.setitem(
        sys.modules, "fla.ops.gated_delta_rule", SimpleNamespace(chunk_gated_delta_rule=kernel)
    )
    monkeypatch.setattr(HFModel, "_why_no_fla", lambda *_: UNCHECKED)
    with standing_in():
        summary = run_finetune(*words, "gpu.cuda_graphs=true")
    assert summary["fast_paths"]["fla_kernels"]["used"] != refuses
    assert ("without fla-core's kernels: it failed with: this Triton" in capsys.readouterr().err) == refuses
    assert summary["fast_paths"]["cuda_graphs"]["used"]
    assert losses(summary) == pytest.approx(losses(plain), rel=1e-4)


@pytest.mark.slow
def test_groups_of_answers_to_a_checker_are_written_and_learned_as_without_packing(run_finetune, tmp_path):
    (tmp_path / "check.py").write_text(CHECKERS, encoding="utf-8")
    rows = ({"prompt": f"The old sailor sees {n}.", "letter": "a"} for n in range(20))
    words = [base_word(tmp_path, "Qwen 3.5"), f"data.path={write_jsonl(tmp_path / 'prompts.jsonl', rows)}"]
    words += [f"finetune.reward={tmp_path / 'check.py'}:vowels", "train.max_steps=3", "optim.lr=0.01"]
    words += ["train.batch_size=2", "grpo.group_size=4", "grpo.max_tokens=8"]
    padded = run_finetune(*words, "data.packing=false")
    with standing_in():
        recorded = run_finetune(*words, "gpu.cuda_graphs=true")
    assert recorded["fast_paths"]["cuda_graphs"]["used"] and recorded["computed_tokens"] < recorded["tokens"]
    for figure in ("reward", "grad_norm"):
        ours, theirs = ([row[figure] for row in read_rows(summary["run"])] for summary in (recorded, padded))
        assert ours == pytest.approx(theirs, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Qwen 3.5", "Gemma 2", "gpt-oss"])
def test_compiled_and_checkpointed_layers_give_the_same_and_new_sizes_add_no_graph(monkeypatch, name):
    counter, stock = CompileCounterWithBackend("aot_eager"), torch.compile
    monkeypatch.setattr(torch, "compile", lambda **_: partial(stock, backend=counter))
    provide_flash_attention()
    monkeypatch.setattr(attention, "has_flash_attention", lambda *_: True)
    settings = {"compile": "default", "gradient_checkpointing": 0.5, "loss_chunk_tokens": 512}
    model = accelerated(tiny_network(name, adapted), share=True, device="cuda", **settings)
    graphs = []
    for examples in (batch(5, 7, 9), batch(15, 17, 19, 20), batch(*range(10, 20))):
        expected_loss, expected_gradient = stock_loss_and_gradient(tiny_network(name, adapted), examples)
        loss, gradient = loss_and_gradient(model, examples, 16)
        assert (
            loss == pytest.approx(expected_loss, rel=1e-5)
            and relative_error(gradient, expected_gradient) < 1e-4
        )
        graphs.append(counter.frame_count)
    assert 0 < graphs[1] == graphs[2]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "method"), [("Qwen 3.5", "qlora"), ("Qwen 3.5", "full"), ("LFM2", "full")])
def test_in_16_bits_a_hybrid_is_still_packed_and_decoded_by_the_engine(
    run_finetune, tmp_path, capsys, name, method
):
    words = [
        base_word(tmp_path, name),
        f"finetune.method={method}",
        "gpu.precision=bf16",
        "train.sample_tokens=3",
    ]
    padded = run_finetune(*words, "data.packing=false")
    capsys.readouterr()
    assert losses(run_finetune(*words)) == pytest.approx(losses(padded), rel=0.01)
    assert not re.search("grouped by length|prefixes are off|padded batches", capsys.readouterr().err)


def test_a_gpu_without_fla_is_told_how_to_get_it(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "fla", None)
    model = accelerated(tiny_network("Qwen 3.5"), device="cuda")
    assert model.fast_paths()["fla_kernels"] and "pip install fla-core" in caplog.text


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("name", ["Qwen 3.5", "LFM2"])
def test_the_plan_covers_what_a_hybrid_layer_keeps(name, precision):
    kept, (other, attending) = [], FAMILIES[name][2]["layer_types"]
    for kinds in ([attending, other], [attending, other, other]):
        network = tiny_network(name, adapted, layer_types=kinds, num_hidden_layers=len(kinds))
        if precision == "bf16":
            network.bfloat16()
        kept.append(
            kept_bytes(accelerated(network, precision=precision), batch(192, 192, 128, prefix=0)) / 512
        )
    d_mlp = next(
        layer.in_features for key, layer in network.named_modules() if key.endswith(("down_proj", "w2"))
    )
    shape = replace(SHAPE, d_mlp=d_mlp, hybrid=hybrid_sizes(network.config)).with_workload(saved_share=0)
    formula = shape.block_bytes_per_token(
        Execution(precision=precision, micro_batch_size=1, compile=False), "cpu"
    )
    assert 0.75 * formula < kept[1] - kept[0] < 1.1 * formula
