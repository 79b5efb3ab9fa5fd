"""A second round: a LoRA run or any adapter of peft's goes on as one adapter on the same base."""

import shutil
from pathlib import Path

import peft
import pytest
import torch

from gptlab import api, finetune
from gptlab.config.compose import FINETUNE, compose
from gptlab.inference.api import load_run
from gptlab.runs.folder import RunFolder
from gptlab.training.run import fit
from tests.hf.support import QUICK
from tests.support import launched, read_json, signal_at

pytestmark = pytest.mark.usefixtures("short_verdict")

IDS = torch.arange(3, 23)[None]
AS_IT_IS = [word for word in QUICK if not word.startswith("lora.")]


def stock_logits(adapter):
    return peft.AutoPeftModelForCausalLM.from_pretrained(adapter).eval()(input_ids=IDS).logits


@pytest.mark.slow
@pytest.mark.parametrize("named", ["run", "result"])
def test_a_lora_run_goes_on_as_one_adapter_on_its_base(run_finetune, bases, pairs, tmp_path, named):
    first = run_finetune("optim.lr=0.01")
    words = [*AS_IT_IS, f"base={first[named]}", f"data.path={pairs}", "optim.lr=0.01"]
    whole = api.finetune(*words, out=tmp_path / "whole")
    fit(launched(compose(FINETUNE, [*words, f"out={tmp_path / 'run'}"])), [lambda _: signal_at(2)])
    shutil.rmtree(first["run"])
    second = api.finetune(resume=tmp_path / "run", report=False)
    assert (
        second["val_loss"]
        == whole["val_loss"]
        < second["val_loss_before"]
        == pytest.approx(first["val_loss"], rel=1e-4)
    )
    config = read_json(Path(second["result"], "adapter_config.json"))
    assert (config["base_model_name_or_path"], config["r"]) == (str(bases["llama"]), 4)
    assert (
        not (tmp_path / "run/base").exists()
        and read_json(tmp_path / "run/run.json")["settled"]["lora"]["rank"] == 4
    )
    torch.testing.assert_close(
        stock_logits(second["result"]), load_run(RunFolder(tmp_path / "run")).logits(IDS), atol=1e-4, rtol=0
    )


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("word", ["lora.rank=8", "finetune.method=full"])
def test_keys_that_ask_for_another_kind_merge_the_adapter_first(run_finetune, word, capsys):
    first = run_finetune("optim.lr=0.01")
    second = run_finetune(f"base={first['run']}", word)
    assert "merged into a copy of its base" in capsys.readouterr().err
    assert (
        second["val_loss_before"] == pytest.approx(first["val_loss"], rel=1e-4)
        and Path(second["run"], "base").is_dir()
    )


def test_an_adapter_whose_base_is_gone_says_where_that_is_named(run_finetune, bases, pairs, tmp_path, capsys):
    result = run_finetune(f"base={shutil.copytree(bases['llama'], tmp_path / 'base')}")["result"]
    result = shutil.move(result, tmp_path / "adapter")  # away from its run
    shutil.rmtree(tmp_path / "base")
    assert finetune.main([*AS_IT_IS, f"base={result}", f"data.path={pairs}", f"out={tmp_path / 'run'}"]) == 2
    assert "base_model_name_or_path" in capsys.readouterr().err
