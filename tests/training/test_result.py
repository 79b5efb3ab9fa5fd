"""A run's result: which weights it is, and that every verb takes those."""

import random
import shutil
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from transformers import AutoModelForCausalLM

import gptlab
from gptlab import diagnose, export, prepare, train
from gptlab.benchmarks.faults import outcome
from gptlab.runs.folder import RunFolder
from gptlab.training.result import _overfitted
from tests.support import TINY, read_json, read_rows, signal_at

BY_HEART = ("train.max_steps=120", "train.val_every=10", "model.dropout=0", "model.tied=true")
AVERAGED = ("train.max_steps=30", "train.val_every=10", "train.average=0.2", "optim.schedule=constant")


@pytest.fixture(scope="module")
def overfitted(tmp_path_factory):
    """On words in a random order, which can only be learned by heart."""
    folder, rng = tmp_path_factory.mktemp("overfitted"), random.Random(0)
    text = " ".join(rng.choices(["one", "two", "three", "four", "five", "six", "seven"], k=400))
    (folder / "text.txt").write_text(text, encoding="utf-8")
    words = [*TINY, *BY_HEART, f"data.path={folder / 'text.txt'}", "data.val_fraction=0.7", "report=true"]
    words += ["train.average=0", "train.val_tokens=512", "train.sample_tokens=8", f"out={folder / 'run'}"]
    assert train.main(words) == 0
    return folder / "run"


def loss_of(run, **weights):
    return gptlab.load(run, **weights).evaluate().loss


def test_the_summary_of_an_overfitted_run_describes_its_best_weights(overfitted):
    summary = read_json(overfitted / "summary.json")
    assert summary["overfit"] and summary["result_step"] == summary["best_step"] < summary["steps"]
    assert summary["val_loss"] == pytest.approx(loss_of(overfitted), rel=1e-5)
    assert summary["latest_val_loss"] == pytest.approx(loss_of(overfitted, weights="latest"), rel=1e-5)
    assert summary["val_loss"] < 0.9 * summary["latest_val_loss"]


@pytest.mark.parametrize(
    ("best", "last", "overfit"),
    [(0.0045, 0.0047, False), (0.0045, 0.02, True), (3, 3.01, False), (3, 3.02, True)],
)
def test_a_tiny_rise_of_the_validation_loss_is_not_called_overfitting(best, last, overfit):
    rows = [{"train_loss": 0.003, "val_loss": best}, {"train_loss": 0.001, "val_loss": last}]
    assert _overfitted(rows, {"best_loss": best, "val_part_loss": last, "stale_validations": 1}) == overfit


def test_the_closing_lines_and_the_report_say_so_and_what_to_do(overfitted, capsys):
    assert train.main([f"resume={overfitted}"]) == 0
    for text in (capsys.readouterr().out, (overfitted / "report.html").read_text(encoding="utf-8")):
        assert "The run overfitted" in text and "train.epochs=" in text and "weights=latest" in text


def test_a_run_that_kept_improving_says_nothing_of_it(run_train, capsys):
    summary = run_train("train.max_steps=20", "train.val_every=5")
    assert (summary["overfit"], summary["result_weights"], summary["result_step"]) == (False, "latest", 20)
    assert "overfit" not in capsys.readouterr().out


@pytest.mark.parametrize("which", ["auto", "latest"])
def test_export_and_init_take_the_result_unless_told_otherwise(overfitted, tmp_path, which):
    given = [] if which == "auto" else [f"weights={which}"]
    assert export.main([f"run={overfitted}", f"to={tmp_path / 'hf'}", *given]) == 0
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "hf").model.norm.weight
    assert torch.equal(exported, gptlab.load(overfitted, weights=which)._model.model.norm.weight)
    text = f"data.path={overfitted.parent / 'text.txt'}"
    module, _ = gptlab.build(f"init={overfitted}", text, "gpu=cpu", *given)
    assert torch.equal(exported, module.model.norm.weight)


def test_the_result_outlasts_its_index_and_a_lost_summary_is_announced(overfitted, tmp_path, caplog):
    run = shutil.copytree(overfitted, tmp_path / "run")
    (run / "checkpoints/index.json").unlink()
    assert loss_of(run) == loss_of(overfitted) and not caplog.text
    (run / "summary.json").write_text("{", encoding="utf-8")
    assert loss_of(run) == loss_of(overfitted, weights="latest") and "the latest are used" in caplog.text


def test_weights_is_refused_where_it_would_choose_nothing(overfitted, text_file, capsys):
    assert train.main([f"data.path={text_file}", "weights=best"]) == 2
    assert train.main([f"resume={overfitted}", "weights=best"]) == 2
    errors = capsys.readouterr().err
    assert "init=RUN" in errors and "goes on from the latest" in errors


def test_an_average_that_wins_is_the_result_and_training_never_sees_it(run_train):
    averaged, plain = run_train(*AVERAGED), run_train(*AVERAGED, "train.average=0")
    assert averaged["averaged"] and averaged["val_loss"] < plain["val_loss"]
    assert loss_of(averaged["run"]) == pytest.approx(averaged["val_loss"], rel=1e-5)
    assert loss_of(averaged["run"], weights="latest") == loss_of(plain["run"])


def test_an_average_that_loses_is_left_aside(run_train):
    words = ("train.max_steps=10", "model.tied=true")  # the loss is still falling fast
    summary = run_train(*words, "train.average=1")
    assert not summary["averaged"] and summary["val_loss"] == run_train(*words)["val_loss"]


@pytest.mark.slow
@pytest.mark.parametrize("step", [10, 15, 30])
def test_a_resumed_run_ends_with_the_same_average(run_train, fit_with, step):
    words = (*AVERAGED, "model.dropout=0.1", "model.token_noise=0.1", "train.val_tokens=256")
    unbroken, run = run_train(*words), Path(fit_with(signal_at(step), *words)["run"])
    assert train.main([f"resume={run}"]) == 0
    assert outcome(RunFolder(run)) == outcome(RunFolder(Path(unbroken["run"])))
    assert loss_of(run) == loss_of(unbroken["run"])


@pytest.mark.slow
def test_a_run_with_time_to_spare_ends_early_says_so_and_can_be_extended(run_train, capsys):
    summary = run_train("train.max_steps=null", "train.max_time=10h", "data.max_tokens=400")
    assert summary["ended_early"] and round(summary["epochs"]) <= 28
    assert "ended before its time limit" in capsys.readouterr().out
    assert train.main([f"resume={summary['run']}", f"train.max_steps={summary['steps'] + 3}"]) == 0
    assert read_rows(summary["run"])[-1]["step"] == summary["steps"] + 3
    assert not read_json(Path(summary["run"]) / "summary.json")["ended_early"]


def test_a_sampled_last_validation_scores_that_many_tokens_and_says_so(fit_with):
    class Count(Callback):
        tokens = 0

        def on_validation_batch_end(self, trainer, module, outputs, batch, *_):
            self.tokens += batch.tokens

    summary = fit_with(count := Count(), "train.val_tokens=128", "train.last_val_tokens=640")
    assert summary["val_tokens"] == count.tokens == 640


@pytest.mark.slow
def test_a_small_text_gets_the_advice_to_adapt_a_model_unless_it_does(
    text_file, trained_run, tmp_path, capsys
):
    words = [*TINY, f"data.path={text_file}"]
    for verb, more in ((prepare, []), (diagnose, ["measure=false"]), (train, ["resume=auto"])):
        assert verb.main([*words, *more, f"out={tmp_path / 'a'}"]) == 0
        assert f"finetune base=HuggingFaceTB/SmolLM2-135M data.path={text_file}" in capsys.readouterr().out
        assert verb.main([*words, *more, f"init={trained_run}", f"out={tmp_path / 'b'}"]) == 0
        said = capsys.readouterr().out
        assert "From scratch" not in said and "is ideal" not in said
