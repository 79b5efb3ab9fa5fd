"""`lora.dora` and `lora.rslora` compute what peft's keys do, from the first step to an export."""

import copy
from pathlib import Path

import peft
import pytest
import torch
import transformers

from gptlab import api, finetune
from gptlab.config.compose import FINETUNE, compose
from gptlab.config.schema import LoraConfig
from gptlab.errors import UserError
from gptlab.hf.kernels import fuse_adapters
from gptlab.inference.api import load_run
from gptlab.runs.folder import RunFolder
from gptlab.training.run import fit
from tests.hf.support import QUICK, add_adapters, gradient_of, make_model, save_base
from tests.hf.test_continuing import AS_IT_IS, IDS, stock_logits
from tests.hf.test_families import EXPERTS
from tests.support import launched, read_json, signal_at

pytestmark = pytest.mark.usefixtures("short_verdict")


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.05)])
def test_the_fast_form_of_dora_has_the_loss_and_gradients_of_pefts(dtype, tolerance):
    ours = make_model("qwen2").to(dtype)
    stock = copy.deepcopy(ours)
    add_adapters(ours, LoraConfig(rank=4, alpha=3, dora=True, rslora=True))
    settings = {"r": 4, "lora_alpha": 3, "use_dora": True, "use_rslora": True}
    peft.get_peft_model(stock, peft.LoraConfig(target_modules="all-linear", **settings))
    for name, weight in ours.named_parameters():
        if weight.requires_grad or name.endswith("bias"):
            weight.data += 0.1 * torch.randn_like(weight)
    stock.load_state_dict(ours.state_dict())
    fuse_adapters(ours, onednn=False)
    assert all("forward" in vars(layer) for layer in ours.modules() if hasattr(layer, "lora_A"))
    losses = [network(input_ids=IDS, labels=IDS).loss for network in (ours, stock)]
    sum(losses).backward()
    assert losses[0].item() == pytest.approx(losses[1].item(), rel=tolerance / 10)
    assert (gradient_of(ours) - gradient_of(stock)).norm() < tolerance * gradient_of(stock).norm()


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("family", "words"),
    [
        ("llama", ["lora.dora=true", "lora.rslora=true"]),
        ("gpt2", ["lora.dora=true", "lora.dropout=0.1"]),
        ("llama", ["lora.dora=true", "finetune.method=qlora"]),
        ("qwen3_moe", ["lora.rslora=true"]),
    ],
    ids=str,
)
def test_a_run_is_planned_resumed_and_exported_as_peft_computes_it(tmp_path, pairs, family, words):
    base = save_base(tmp_path / "base", family, **EXPERTS if family == "qwen3_moe" else {})
    keys, run = [*QUICK, f"base={base}", f"data.path={pairs}", "optim.lr=0.01", *words], tmp_path / "run"
    first = launched(compose(FINETUNE, [*keys, f"out={run}"]))
    model = first.module.model
    fit(first, [lambda _: signal_at(2)])
    assert sum(map(torch.numel, model.trained_weights().values())) == model.spec.trainable_parameters
    with pytest.raises(UserError, match="cannot be resumed with"):
        api.finetune(words[0].replace("true", "false"), resume=run)
    resumed = api.finetune(resume=run, report=False)
    assert resumed["val_loss"] == api.finetune(*keys, out=tmp_path / "whole")["val_loss"]

    config = read_json(Path(resumed["result"], "adapter_config.json"))
    assert (config["use_dora"], config["use_rslora"]) == (
        "lora.dora=true" in words,
        "lora.rslora=true" in words,
    )
    expected = load_run(RunFolder(run)).logits(IDS)
    merged = transformers.AutoModelForCausalLM.from_pretrained(api.export(run=run, to=tmp_path / "hf")["to"])
    torch.testing.assert_close(merged(IDS).logits, expected, atol=1e-3, rtol=0)
    if "finetune.method=qlora" not in words:
        torch.testing.assert_close(stock_logits(resumed["result"]), expected, atol=1e-4, rtol=0)


def test_dora_is_continued_and_is_not_offered_to_programs_that_lack_it(run_finetune, pairs, tmp_path):
    first = run_finetune("lora.dora=true", "optim.lr=0.01")
    keys = [*AS_IT_IS, f"base={first['run']}", f"data.path={pairs}", "lora.dora=true"]
    second = api.finetune(*keys, out=tmp_path / "second")
    assert second["val_loss_before"] == pytest.approx(first["val_loss"], rel=1e-4)
    assert not (tmp_path / "second/base").exists()  # where a merged copy would be
    (command,) = api.export(run=second["run"], to=tmp_path / "adapter", format="adapter")["commands"]
    assert "PeftModel" in command
    with pytest.raises(UserError, match="Use format=gguf"):
        api.export(run=second["run"], to=tmp_path / "adapter.gguf", format="gguf_adapter")


def test_the_experts_take_the_scale_of_rslora_and_are_left_out_of_dora():
    def scales(**settings):
        add_adapters(network := make_model("qwen3_moe", **EXPERTS), LoraConfig(rank=16, alpha=8, **settings))
        layers = {name: layer for name, layer in network.named_modules() if hasattr(layer, "lora_A")}
        return {(".experts" in name, round(layer.scaling["default"], 6)) for name, layer in layers.items()}

    assert scales(rslora=True) == {(False, 2.0), (True, 2.0)} and scales(dora=True) == {(False, 0.5)}
    with pytest.raises(UserError, match="no DoRA for experts"):
        scales(dora=True, targets="q_proj,experts")


@pytest.mark.parametrize(("theirs", "ours"), [("use_dora", "lora.dora"), ("lora.use_rslora", "lora.rslora")])
def test_pefts_name_for_a_key_is_answered_with_gptlabs(theirs, ours, capsys):
    assert finetune.main([f"{theirs}=true"]) == 2 and f"that is {ours}" in capsys.readouterr().err
