"""Whole fine-tunes through the recorded step: under the stand-in on a CPU, and for real on a GPU."""

import re
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.nn.attention import varlen

from gptlab import api
from gptlab.benchmarks.stand_in import standing_in
from gptlab.config.compose import FINETUNE, compose
from gptlab.engine.cuda_graphs import Replayed
from gptlab.hf import llama_layer
from gptlab.tasks import TASKS
from gptlab.tasks.sft import SFT
from gptlab.training import self_check
from gptlab.training.run import fit
from tests.hf.support import QUICK, save_base, write_preferences
from tests.support import At, launched, read_rows, signal_at


@pytest.fixture
def on_device(device):
    """The keys for it, with the stand-in in place on a CPU."""
    with standing_in() if device == "cpu" else nullcontext():
        yield ["optim.lr=0.003", *(["gpu=auto", "gpu.precision=auto"] if device == "cuda" else [])]


@pytest.fixture
def replays(monkeypatch):
    """The name of the function of each graph that is called."""
    names, call = [], Replayed.__call__

    def noting(replayed, *arguments):
        names.append(getattr(replayed._function, "func", replayed._function).__name__)
        return call(replayed, *arguments)

    monkeypatch.setattr(Replayed, "__call__", noting)
    return names


def losses(summary):
    return [
        summary["val_loss_before"],
        *(row["train_loss"] for row in read_rows(summary["run"])),
        summary["val_loss"],
    ]


def unused(summary):
    """Of the paths that any device has here. Timing may rule some out for so tiny a model."""
    paths = {name: path for name, path in summary["fast_paths"].items() if not path["used"]}
    usual = ("need an NVIDIA GPU", "as long that way", "too short a run", "faster attention here")
    return {name: path["why"] for name, path in paths.items() if not any(why in path["why"] for why in usual)}


CASES = {
    "lora": [],
    "dpo": ["dpo"],
    "new tokens": ["finetune.new_tokens=Zoë sees,neighbour"],
    "dpo with new tokens": ["dpo", "finetune.new_tokens=neighbour"],
    "kto": ["kto"],
    "memorize": ["finetune.memorize=true"],
    "qlora": ["finetune.method=qlora"],
    "full": ["finetune.method=full", "optim.lr=0.0005"],
    "checkpointing": ["gpu.recompute=true"],
    "accumulation": ["gpu.batch_size=2", "data.share_prefix=false", "train.label_smoothing=0.1"],
    "full dpo": ["dpo", "finetune.method=full", "optim.lr=0.0002", "gpu.batch_size=2", "gpu.recompute=0.5"],
    "fp16": ["gpu.precision=fp16"],
    "bf16": ["gpu.precision=bf16", "lora.targets=q_proj,v_proj,up_proj"],
}


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("case", CASES)
def test_a_recorded_fine_tune_learns_what_a_plain_one_does(
    run_finetune, bases, tmp_path, on_device, device, replays, case
):
    words = [*on_device, f"base={bases['qwen3']}", *CASES[case]]
    for task in {"dpo", "kto"} & set(words):
        path = write_preferences(tmp_path / "rows.jsonl", labelled=task == "kto")
        words[words.index(task)] = f"data.path={path}"
    plain = run_finetune(*words, "gpu.cuda_graphs=false")
    assert not replays and unused(plain) == {"cuda_graphs": "gpu.cuda_graphs=false"}
    recorded = run_finetune(*words, "gpu.cuda_graphs=true")
    assert not unused(recorded) and recorded["fast_paths"]["cuda_graphs"]["gradient_difference"] < 0.05
    assert min(map(replays.count, ("forward_and_backward", "_update"))) > 4 and "forward" in replays
    exact = device == "cpu" and case not in ("fp16", "bf16")
    assert losses(recorded) == pytest.approx(losses(plain), rel=1e-4 if exact else 0.03)
    assert recorded["val_loss"] != pytest.approx(recorded["val_loss_before"], rel=1e-3)
    assert (recorded["tokens"], recorded["computed_tokens"]) == (plain["tokens"], plain["computed_tokens"])


@pytest.mark.slow
@pytest.mark.parametrize("words", [["lora.dropout=0.1"], ["optim=adamw8bit"], ["gpt2"]], ids=str)
def test_graphs_serve_adapters_with_dropout_any_optimizer_and_other_families(
    run_finetune, bases, on_device, words
):
    words = [f"base={bases['gpt2']}" if word == "gpt2" else word for word in words]
    summary = run_finetune(*on_device, *words, "gpu.cuda_graphs=true")
    assert summary["fast_paths"]["cuda_graphs"]["used"] and summary["val_loss"] < summary["val_loss_before"]


@pytest.mark.slow
def test_a_load_balancing_loss_is_recorded_with_the_step(run_finetune, tmp_path, on_device, device):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    base = save_base(tmp_path / "base", "qwen3_moe", **experts, router_aux_loss_coef=0.5)
    words = [*on_device, f"base={base}", "finetune.method=full", "optim.lr=0.0005"]
    plain, recorded = (run_finetune(*words, f"gpu.cuda_graphs={graphs}") for graphs in ("false", "true"))
    assert losses(recorded) == pytest.approx(losses(plain), rel=1e-4 if device == "cpu" else 0.03)
    assert device == "cuda" or not unused(recorded).get("cuda_graphs")


@pytest.mark.slow
def test_a_recorded_run_that_is_stopped_resumes_to_the_same_losses(bases, pairs, tmp_path, on_device):
    words = [*QUICK, f"base={bases['llama']}", f"data.path={pairs}", *on_device, "train.max_steps=6"]
    words += ["gpu.cuda_graphs=true", "gpu.deterministic=true"]
    try:
        whole = api.finetune(*words, out=tmp_path / "whole")
        fit(launched(compose(FINETUNE, [*words, f"out={tmp_path / 'run'}"])), [lambda _: signal_at(3)])
        resumed = api.finetune(resume=tmp_path / "run", report=False)
    finally:
        torch.use_deterministic_algorithms(False)
    assert not unused(resumed) and losses(resumed) == losses(whole)


class ReadsBack(SFT):
    recordable = True

    def loss(self, model, micro_batch, smoothing):
        loss = super().loss(model, micro_batch, smoothing)
        return loss + 0 * loss.item()


class KeepsANumber(SFT):
    recordable = True

    def prepare_batch(self, batch, engine):
        self.gain = 1 + batch.examples[0].ids.sum() % 97 / 100
        return batch

    def loss(self, model, micro_batch, smoothing):
        return float(self.gain) * super().loss(model, micro_batch, smoothing)


class KeepsANumberInItsGradient(KeepsANumber):
    recordable = True

    def loss(self, model, micro_batch, smoothing):
        loss = SFT.loss(self, model, micro_batch, smoothing)
        return loss + 100 * float(self.gain - 1) * (loss - loss.detach())


class ReplacesAGradient(SFT):
    recordable = True

    def prepare_batch(self, batch, engine):
        for weight in engine.model.trained_weights().values():
            weight.grad = torch.zeros_like(weight)
        return batch


class SaysNothing(SFT):
    def loss(self, model, micro_batch, smoothing):
        (pack,) = micro_batch
        return (
            -model.logits(model.at_targets(pack))
            .float()
            .log_softmax(-1)
            .gather(1, pack.targets[:, None])
            .sum()
        )


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize(
    ("task", "why"),
    [
        (ReadsBack, "it failed with"),
        (KeepsANumber, "the loss differs from the plain one"),
        (KeepsANumberInItsGradient, "the gradient differs from the plain one"),
        (SaysNothing, "does not say that it can be recorded"),
    ],
)
def test_a_step_that_a_graph_would_get_wrong_runs_plainly_with_a_notice(
    run_finetune, on_device, device, monkeypatch, capsys, task, why
):
    monkeypatch.setitem(TASKS, "planted", task)
    words = [*on_device, "finetune.task=planted", "train.max_steps=2"]
    summary = run_finetune(*words, "gpu.cuda_graphs=true")
    assert why in unused(summary)["cuda_graphs"] and why in " ".join(capsys.readouterr().err.split())
    expected = losses(run_finetune(*words, "gpu.cuda_graphs=false"))
    assert losses(summary) == pytest.approx(expected, rel=1e-6 if device == "cpu" else 0.01)


@pytest.mark.slow
def test_graphs_get_their_gradient_buffers_back_from_a_task_that_replaces_them(run_finetune, monkeypatch):
    monkeypatch.setitem(TASKS, "planted", ReplacesAGradient)
    words = ["optim.lr=0.003", "finetune.task=planted", "train.max_steps=2"]
    with standing_in():
        recorded = run_finetune(*words, "gpu.cuda_graphs=true")
    assert not unused(recorded) and losses(recorded) == pytest.approx(losses(run_finetune(*words)), rel=1e-4)


def test_the_check_changes_nothing_that_is_learned(run_finetune, monkeypatch):
    words = ["lora.dropout=0.1", "optim.lr=0.01", "gpu.cuda_graphs=false"]
    with standing_in():
        checked = run_finetune(*words)
        monkeypatch.setattr("gptlab.training.module.check_fast_paths", lambda *_: None)
        assert losses(run_finetune(*words)) == losses(checked)
    assert checked["fast_paths"]["joined_matrices"]["gradient_difference"] < 1e-4


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("fault", ["wrong gradient", "failure"])
def test_a_kernel_that_is_wrong_on_this_card_is_turned_off(run_finetune, monkeypatch, capsys, fault):
    def refuse(*_):
        raise RuntimeError("no kernel image")

    expected = losses(run_finetune("optim.lr=0.01"))
    if fault == "failure":
        monkeypatch.setattr(varlen._varlen_attn, "_backward_fn", refuse)
        wanted = {"variable_length_attention": "no kernel image", "cuda_graphs": "variable-length attention"}
    else:
        monkeypatch.setattr(llama_layer._Rotated, "backward", lambda _, gradient: (-gradient, None, None))
        wanted = {"joined_matrices": "the gradient differs"}
    with standing_in():
        summary = run_finetune("optim.lr=0.01", "gpu.cuda_graphs=true", "report=true")
    page, said = (Path(summary["run"]) / "report.html").read_text(encoding="utf-8"), capsys.readouterr()
    assert '<td>fused norms</td><td>yes</td><td class="long">checked at the start' in page
    assert all(why in page for why in wanted.values()) and re.search("fast paths .*fused norms", said.out)
    assert unused(summary).keys() == wanted.keys()
    assert all(why in unused(summary)[name] for name, why in wanted.items())
    assert said.err.count("The run goes on without") == len(wanted)
    assert losses(summary) == pytest.approx(expected, rel=1e-4)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("words", "slower"),
    [
        ([], ["fused_norms", "joined_matrices", "cuda_graphs"]),
        (["gpu.cuda_graphs=true"], ["fused_norms", "joined_matrices"]),
        (["gpu.deterministic=true"], []),
    ],
    ids=str,
)
def test_timing_settles_only_what_was_left_open(run_finetune, monkeypatch, words, slower):
    ever_longer = (2.0**count for count in range(99))
    monkeypatch.setattr("gptlab.planning.execution._host_holds_up", lambda *_: True)
    try:
        with standing_in(), monkeypatch.context() as patch:
            patch.setattr(self_check, "seconds_of", lambda *_: next(ever_longer))
            paths = run_finetune("train.max_steps=1", *words)["fast_paths"]
    finally:
        torch.use_deterministic_algorithms(False)
    assert [name for name, path in paths.items() if "as long" in path.get("why", "")] == slower
    assert paths["cuda_graphs"]["used"] == ("cuda_graphs" not in slower)


@pytest.mark.slow
@pytest.mark.parametrize(
    "error", [RuntimeError("not permitted"), torch.OutOfMemoryError("out of memory")], ids=str
)
def test_a_shape_that_cannot_be_recorded_in_mid_run_costs_no_step(
    run_finetune, bases, pairs, tmp_path, error
):
    def break_recording(module):
        def record(_):
            raise error

        module.fast_paths.graphs.micro_batch._recorder.record = record
        module.model.filling = replace(module.model.filling, budget=999, largest=True)

    words = [*QUICK, f"base={bases['llama']}", f"data.path={pairs}", "optim.lr=0.01", "gpu.cuda_graphs=true"]
    with standing_in():
        run = launched(compose(FINETUNE, [*words, f"out={tmp_path / 'run'}"]))
        summary = fit(run, [lambda _: At([2], break_recording)])
    assert unused(summary).keys() == {"cuda_graphs"}
    assert losses(summary) == pytest.approx(losses(run_finetune("optim.lr=0.01")), rel=1e-4)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("words", [["gpu.batch_size=3"], ["optim=adamw", "model.dropout=0.1"]], ids=str)
def test_pretraining_gets_the_same_check(run_train, on_device, device, replays, words):
    words = [*on_device[1:], *words]
    plain, recorded = (run_train(*words, f"gpu.cuda_graphs={graphs}") for graphs in ("false", "true"))
    assert (
        recorded["fast_paths"]["cuda_graphs"]["gradient_difference"] < 0.01 and replays.count("_update") > 6
    )
    assert recorded["val_loss"] == pytest.approx(plain["val_loss"], rel=1e-6 if device == "cpu" else 0.01)
