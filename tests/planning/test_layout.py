import json
from dataclasses import replace

import pytest

from gptlab import diagnose, train
from gptlab.config.compose import TRAIN, compose
from gptlab.config.schema import ParallelConfig
from gptlab.errors import UserError
from gptlab.parallel.launcher import as_launched, external_member
from tests.support import CPU, H100, RTX4090, T4, TINY, make_plan

EIGHT = replace(H100, gpus=8)


def test_one_device_is_the_default_and_the_others_are_pointed_out():
    made = make_plan("model=gpt_small", on=EIGHT)
    assert made.layout.ranks == 1 and any("parallel.devices=8" in warning for warning in made.warnings)
    assert make_plan("model=gpt_small", "parallel=ddp", on=EIGHT).layout.ranks == 8


@pytest.mark.parametrize(("model", "strategy"), [("gpt_small", "ddp"), ("gpt_xl", "fsdp")])
def test_auto_shards_only_what_does_not_fit_one_device(model, strategy):
    made = make_plan(
        f"model={model}", "parallel.devices=4", on=replace(RTX4090, gpus=4, free_bytes=15 * 2**30)
    )
    assert made.layout.strategy == strategy and not made.execution.offload


def test_the_step_and_the_recipe_do_not_depend_on_the_devices():
    one, eight = (make_plan("model=gpt_medium", f"parallel.devices={n}", on=EIGHT) for n in (1, 8))
    assert (one.global_batch_size, one.optimizer, one.length) == (
        eight.global_batch_size,
        eight.optimizer,
        eight.length,
    )
    assert eight.execution.micro_batch_size * eight.accumulation == one.global_batch_size / 8
    assert 4 < eight.tokens_per_second / one.tokens_per_second < 8.2
    assert eight.mfu(8e5) == pytest.approx(one.mfu(1e5))


def test_the_memory_plan_divides_what_each_strategy_shards():
    def memory(*words):
        return make_plan("model=gpt_large", "optim=adamw", "gpu.batch_size=1", *words, on=EIGHT).memory

    ddp, fsdp, zero = memory("parallel=ddp"), memory("parallel=fsdp"), memory("parallel=deepspeed")
    assert (fsdp.weights, fsdp.optimizer) == (ddp.weights // 8, ddp.optimizer // 8)
    assert (zero.weights, zero.optimizer) == (ddp.weights, ddp.optimizer // 8)
    assert 0.25 < memory("parallel.pipeline=4").weights / ddp.weights < 0.32


@pytest.mark.parametrize(
    ("words", "on", "remedy"),
    [
        ("parallel.pipeline=2 parallel=fsdp", CPU, "ddp only"),
        ("parallel.pipeline=2 parallel.tensor=2", CPU, "ddp only"),
        ("parallel.tensor=2 parallel=ddp", CPU, "Use parallel=fsdp"),
        ("parallel.tensor=2 parallel.devices=3", CPU, "parallel.devices=2"),
        ("parallel.tensor=3", CPU, "does not divide model.n_head=4"),
        ("parallel.pipeline=5", CPU, "4 layers"),
        ("parallel=deepspeed", CPU, "optim=adamw"),
        ("parallel=fsdp optim=adamw8bit", CPU, "optim=adamw,"),
        ("parallel=fsdp gpu.offload=true", CPU, "parallel=deepspeed"),
        ("parallel=fsdp optim._target_=torch.optim.SGD", CPU, "holds whole. Use parallel=ddp"),
        ("parallel=deepspeed optim._target_=torch.optim.SGD", CPU, "holds whole"),
        ("parallel.pipeline=2 optim._target_=torch.optim.SGD", CPU, "holds whole"),
        ("gpu.offload=true optim._target_=torch.optim.SGD", H100, "cannot move the state"),
        ("optim.name=adamw optim._target_=torch.optim.SGD", CPU, "Drop one"),
        ("parallel.zero_stage=3", CPU, "parallel=deepspeed"),
        ("parallel=fsdp", replace(T4, gpus=2), "gpu.precision=fp32"),
    ],
)
def test_what_is_not_supported_is_refused_with_a_remedy(words, on, remedy):
    with pytest.raises(UserError, match=remedy):
        make_plan("model=gpt_nano", *words.split(), on=on)


def test_several_machines_need_a_launcher(tmp_path, capsys):
    assert train.main([*TINY, "parallel.nodes=2", f"out={tmp_path / 'run'}"]) == 2
    assert "torchrun --nnodes=2" in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_a_batch_script_is_one_process_until_it_calls_srun(monkeypatch):
    for name, value in {"PROCID": 5, "NTASKS": 8, "NNODES": 2, "LOCALID": 1}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert external_member(ParallelConfig()) is None
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "8")
    member = external_member(ParallelConfig())
    assert as_launched(compose(TRAIN), member, ParallelConfig()).config.parallel == ParallelConfig(
        devices=4, nodes=2
    )
    with pytest.raises(UserError, match="--ntasks-per-node=8"):
        as_launched(compose(TRAIN), member, ParallelConfig(devices=8))


def test_diagnose_answers_for_eight_cards_that_are_not_here(text_file, capsys):
    words = ["gpu=h100", "parallel.devices=8", "model=gpt_xl", "train.batch_size=64", "train.seq_len=1024"]
    assert diagnose.main([*words, f"data.path={text_file}", "json=true"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (
        found["fits"] and found["layout"]["devices"] == 8 and found["batch_size"] * found["accumulation"] == 8
    )
