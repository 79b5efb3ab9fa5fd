"""Running out of memory, and the settings that avoid it."""

import sys

import pytest
import torch
import yaml
from lightning.pytorch import Callback

from gptlab import train
from gptlab.errors import GptlabError
from gptlab.optim import states
from tests.support import TINY, read_json, read_rows

CUDA_ERROR = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
CPU_ERROR = RuntimeError("[enforce fail] DefaultCPUAllocator: can't allocate memory: you tried to allocate 9")


class Shortage(Callback):
    """From step 3 on, a pass of more than `most` sequences fails late, with some gradients already added."""

    def __init__(self, most, error=CUDA_ERROR, *, validating=False):
        self.most, self.error, self.validating = most, error, validating

    def on_train_start(self, trainer, module):
        def fail(*_):
            raise self.error

        def watch(_, inputs, hidden):
            if module.counters.step >= 2 and len(hidden) > self.most and self.validating != module.training:
                fail() if self.validating else hidden.register_hook(fail)

        module.model.dropout.register_forward_hook(watch)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("error", [CUDA_ERROR, CPU_ERROR, MemoryError()])
def test_a_step_that_runs_out_of_memory_is_repeated_in_halves_and_learns_the_same(
    fit_with, run_train, tmp_path, caplog, error
):
    summary = fit_with(Shortage(2, error))
    assert (summary["memory_retries"], summary["batch_size"], summary["accumulation"]) == (2, 2, 4)
    assert (
        "Out of memory at step 3, so it is repeated with gpu.batch_size=4 and gpu.accumulation=2"
        in caplog.text
    )
    assert read_json(tmp_path / "run/plan.json")["batch_size"] == 2
    for row, plain in zip(read_rows(summary["run"]), read_rows(run_train()["run"]), strict=True):
        assert [row[key] for key in ("tokens", "train_loss", "grad_norm")] == pytest.approx(
            [plain[key] for key in ("tokens", "train_loss", "grad_norm")], rel=1e-4
        )


@pytest.mark.slow
def test_a_validation_that_runs_out_of_memory_counts_each_token_once(fit_with, run_train):
    summary = fit_with(Shortage(3, validating=True))
    assert summary["memory_retries"] == 2
    assert summary["val_loss"] == pytest.approx(run_train()["val_loss"], rel=1e-5)


def test_when_one_sequence_with_recompute_is_too_much_the_run_ends_with_a_remedy(fit_with, caplog):
    with pytest.raises(GptlabError, match="no smaller micro-batch can help"):
        fit_with(Shortage(0))
    assert "gpu.batch_size=1 and gpu.accumulation=8, with gradient checkpointing" in caplog.text


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("optimizer", ["muon", "adamw", "adamw8bit"])
def test_offloading_changes_nothing_that_is_learned(run_train, monkeypatch, optimizer):
    monkeypatch.setattr(states, "BUNDLE_ELEMENTS", 5000)
    plain, offloaded = (run_train(f"optim={optimizer}", f"gpu.offload={on}") for on in ("false", "true"))
    assert offloaded["val_loss"] == pytest.approx(plain["val_loss"], rel=1e-5)


@pytest.mark.slow
def test_eight_bit_moments_take_a_quarter_of_the_room_and_learn_nearly_as_well(run_train):
    def moment_bytes(summary):
        saved = torch.load(f"{summary['run']}/checkpoints/step-00000060.ckpt", weights_only=True)
        return sum(
            t.nbytes for state in saved["optimizer_states"][0]["state"].values() for t in state.values()
        )

    full, small = (
        run_train(f"optim={name}", "model.d_model=128", "train.max_steps=60")
        for name in ("adamw", "adamw8bit")
    )
    assert small["val_loss"] != full["val_loss"] == pytest.approx(small["val_loss"], rel=0.05)
    assert moment_bytes(small) < 0.27 * moment_bytes(full)


def test_without_bitsandbytes_the_message_has_the_install_command(text_file, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "bitsandbytes.functional", None)
    assert train.main([*TINY, f"data.path={text_file}", "optim=adamw8bit", f"out={tmp_path / 'run'}"]) == 2
    assert 'pip install ".[8bit]"' in capsys.readouterr().err and not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize("words", [[], ["gpu.batch_size=8"]], ids=str)
def test_after_running_out_of_memory_the_runs_three_files_agree(fit_with, tmp_path, words):
    def sizes():
        config = yaml.safe_load((run / "config.yaml").read_text(encoding="utf-8"))["gpu"]
        record, plan = read_json(run / "run.json"), read_json(run / "plan.json")
        assert record["execution"]["batch_size"] == plan["batch_size"]
        return {
            (stored["batch_size"], stored["accumulation"])
            for stored in (config, plan, record["settled"]["gpu"])
        }

    run = tmp_path / "run"
    fit_with(Shortage(2), *words)
    assert sizes() == {(2, 4)}
    assert train.main([f"resume={run}", "train.max_steps=8"]) == 0 and sizes() == {(2, 4)}
