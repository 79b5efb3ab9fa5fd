"""`gptlab.build` with a Trainer of the user's own."""

import csv
import shutil

import pytest
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

import gptlab
from gptlab import api
from gptlab.errors import UserError
from tests.hf.support import save_base, write_pairs
from tests.support import ROOT, TINY, read_json, read_rows


@pytest.fixture(scope="module")
def tasks(tmp_path_factory, text_file):
    """The keys of each task, with dropout and uneven gradient accumulation."""
    folder = tmp_path_factory.mktemp("stock")
    base, pairs = save_base(folder / "base"), write_pairs(folder / "pairs.jsonl")
    shared = ["gpu=cpu", "gpu.precision=fp32", "train.max_steps=30"]
    return {
        "pretrain": [*TINY, *shared, f"data.path={text_file}", "model.dropout=0.1", "gpu.batch_size=3"],
        "sft": [*shared, f"base={base}", f"data.path={pairs}", "lora.dropout=0.1", "lora.rank=4"],
    }


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fit(parts, ckpt_path=None, **options):
    trainer = Trainer(**{"max_steps": 30, "enable_progress_bar": False, "accelerator": "cpu"} | options)
    trainer.fit(parts[0], datamodule=parts[1], ckpt_path=ckpt_path)
    return trainer


def same_weights(first, second):
    ours, theirs = first.state_dict(), second.state_dict()
    return ours.keys() == theirs.keys() and all(ours[name].equal(theirs[name]) for name in ours)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["pretrain", "sft"])
@pytest.mark.parametrize("words", [[], ["+optim._target_=torch.optim.SGD", "+optim.momentum=0.9"]], ids=str)
def test_a_fit_that_is_saved_at_step_12_and_resumed_ends_as_an_unbroken_one(tasks, task, words):
    untrained, whole, cut, after_end, midway = (gptlab.build(*tasks[task], *words) for _ in range(5))
    every = ModelCheckpoint("saved", "{step}", every_n_train_steps=12, save_top_k=-1)
    trainer = fit(whole, callbacks=[every])
    assert isinstance(trainer.optimizers[0], torch.optim.SGD) == bool(words)
    fit(cut, max_steps=12).save_checkpoint("ended.ckpt")
    assert fit(after_end, "ended.ckpt").global_step == 30
    assert fit(midway, "saved/step=12.ckpt", val_check_interval=4, enable_progress_bar=True).global_step == 30
    assert same_weights(after_end[0], whole[0]) and same_weights(midway[0], whole[0])
    assert not same_weights(untrained[0], whole[0])


@pytest.mark.slow
@pytest.mark.parametrize("task", ["pretrain", "sft"])
def test_it_learns_what_the_command_does_and_tells_lightning(tasks, task, tmp_path):
    verb = api.finetune if task == "sft" else api.train
    summary = verb(*tasks[task], "train.log_every=1", "train.sample_tokens=0", "report=false", out="run")
    module, data = gptlab.build(*tasks[task])
    trainer = fit(
        (module, data), logger=CSVLogger("."), log_every_n_steps=1, callbacks=[LearningRateMonitor()]
    )
    assert trainer.callback_metrics["val_loss"] == pytest.approx(summary["val_loss"], rel=1e-6)
    assert trainer.callback_metrics["train_loss"] == pytest.approx(summary["train_loss"], rel=1e-6)
    with next(tmp_path.glob("lightning_logs/*/metrics.csv")).open(encoding="utf-8") as file:
        logged = list(csv.DictReader(file))
    (rate_key,) = (key for key in logged[0] if key.endswith("/matrices"))
    for ours, theirs in (("train_loss", "train_loss"), ("lr", rate_key)):
        values = [float(row[theirs]) for row in logged if row[theirs]]
        assert values[-30:] == pytest.approx([row[ours] for row in read_rows("run")], rel=1e-5)

    for path in (trainer.checkpoint_callback.best_model_path, "run/checkpoints/step-00000030.ckpt"):
        loaded = gptlab.LanguageModule.load_from_checkpoint(path)
        assert same_weights(loaded, module)
    (scores,) = Trainer(logger=False, accelerator="cpu").validate(loaded, datamodule=data, verbose=False)
    assert scores["val_loss"] == pytest.approx(summary["val_loss"], rel=1e-6)


def test_a_checkpoint_of_the_first_release_resumes_and_loads(tmp_path, monkeypatch):
    monkeypatch.chdir(fixture := shutil.copytree(ROOT / "tests/fixtures/format-1-lora", tmp_path / "copy"))
    words = [word.replace("'", "") for word in read_json("run/run.json")["overrides"] if word[:4] != "out="]
    trainer = fit(gptlab.build(*words), path := "run/checkpoints/step-00000005.ckpt", max_steps=12)
    expected = read_json(fixture / "unbroken.json")["val_loss"]
    assert trainer.callback_metrics["val_loss"] == pytest.approx(expected, rel=1e-3)
    loaded, stored = gptlab.LanguageModule.load_from_checkpoint(path), torch.load(path)["state_dict"]
    assert all(weight.equal(stored[name]) for name, weight in loaded.state_dict().items())


def test_training_ends_with_the_schedule_whatever_the_trainer_allows(tasks, capsys):
    words = [*tasks["pretrain"], "train.max_steps=5"]
    trainer = fit(gptlab.build(*words), max_steps=9)
    assert trainer.global_step == 5 and "The schedule ends at step 5" in capsys.readouterr().err
    assert (
        fit(gptlab.build(*words), trainer.checkpoint_callback.best_model_path, max_steps=-1).global_step == 5
    )


def test_the_plans_precision_holds_under_any_trainer(tasks):
    class Watch(Callback):
        def on_train_start(self, trainer, module):
            self.types = set()
            module.model.norm.register_forward_hook(lambda *call: self.types.add(call[2].dtype))

    fit(gptlab.build(*tasks["pretrain"], "gpu.precision=bf16"), max_steps=1, callbacks=[watch := Watch()])
    assert watch.types == {torch.bfloat16}
    with pytest.raises(UserError, match="16-mixed"):
        fit(gptlab.build(*tasks["pretrain"], "gpu.precision=fp16"))


def test_determinism_is_asked_of_the_trainer(tasks):
    torch.use_deterministic_algorithms(False)
    with pytest.raises(UserError, match="deterministic=True"):
        fit(gptlab.build(*tasks["pretrain"], "gpu.deterministic=true"))


def test_other_data_and_the_keys_of_a_run_are_refused(tasks):
    fit(gptlab.build(*tasks["pretrain"]), max_steps=2).save_checkpoint("a.ckpt")
    with pytest.raises(UserError, match="other data"):
        fit(gptlab.build(*tasks["pretrain"], "data.val_fraction=0.3"), "a.ckpt")
    for word in ("out=a", "parallel.devices=2"):
        with pytest.raises(UserError, match="build"):
            gptlab.build(*tasks["pretrain"], word)
