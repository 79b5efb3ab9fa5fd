"""The snippets of docs/architecture.md add a task, an optimizer and a reader, with no other file changed."""

import json

import pytest
import torch

import gptlab
from gptlab import api
from gptlab.data.readers import READERS
from gptlab.data.readers.formats import import_readers
from gptlab.errors import UserError
from gptlab.optim.rules import RULES
from gptlab.tasks import TASKS
from tests.hf.support import QUICK, save_base, write_pairs
from tests.support import TINY, read_documents, read_json, read_rows, sample_text, signal_at
from tests.test_manual import snippets


@pytest.fixture(autouse=True)
def _as_it_was(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    import_readers()
    before = [(registry, dict(registry)) for registry in (TASKS, RULES, READERS)]
    yield
    for registry, entries in before:
        registry.clear()
        registry.update(entries)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_base(tmp_path_factory.mktemp("extending") / "base")


def follow(heading):
    (code,) = snippets("architecture.md", heading)
    exec(code, {"__name__": "snippet"})


def weights(run, step):
    return torch.load(f"{run}/checkpoints/step-{step:08d}.ckpt", weights_only=True)["state_dict"]


def test_a_new_task_trains_with_its_loss_and_its_run_can_be_used(base, tmp_path):
    words = [*QUICK, f"base={base}", f"data.path={write_pairs(tmp_path / 'pairs.jsonl')}", "optim.lr=0.01"]
    with pytest.raises(UserError, match="focal"):
        api.finetune(*words, "finetune.task=focal")
    follow("Adding a task")
    plain, focal = (api.finetune(*words, f"finetune.task={name}", out=name) for name in ("sft", "focal"))

    # Both take their first step from the same weights, where (1 - p)² is a little below 1.
    assert 0.9 < read_rows("focal")[0]["train_loss"] / read_rows("sft")[0]["train_loss"] < 0.999
    assert focal["val_loss_before"] == plain["val_loss_before"] > focal["val_loss"] != plain["val_loss"]
    assert gptlab.load("focal", device="cpu").evaluate().loss == pytest.approx(focal["val_loss"], rel=1e-4)
    assert (tmp_path / "focal/adapter/adapter_model.safetensors").is_file()


def test_a_new_optimizer_takes_its_own_steps_and_resumes_with_its_state(text_file, fit_with):
    words = [*TINY, f"data.path={text_file}", "optim.name=signum", "optim.weight_decay=0", "model.tied=true"]
    with pytest.raises(UserError, match="signum"):
        api.train(*words)
    follow("Adding an optimizer")
    api.train(*words, "train.log_every=1", "checkpoint.every_steps=1", "checkpoint.keep=6", out="whole")

    rows = read_rows("whole")
    assert rows[-1]["train_loss"] < rows[0]["train_loss"]
    before, after = weights("whole", 2), weights("whole", 3)
    moves = torch.cat([(after[name] - before[name]).flatten() for name in after]).abs()
    moved = moves[moves > 0]  # the embedding's padding has no gradient
    assert len(moved) > 0.9 * len(moves)
    assert [moved.min().item(), moved.max().item()] == pytest.approx([rows[2]["lr"]] * 2, rel=1e-3)

    assert fit_with(signal_at(3), *words)["status"] == "interrupted"
    api.train("resume=run", "report=false")
    torch.testing.assert_close(weights("run", 6), weights("whole", 6), rtol=0, atol=0)


def test_a_new_reader_serves_pretraining_and_fine_tuning(base, tmp_path):
    def write(name, rows):
        tables = ("".join(f"{key} = {json.dumps(text)}\n" for key, text in row.items()) for row in rows)
        (tmp_path / name).write_text("".join(f"[[row]]\n{table}" for table in tables), encoding="utf-8")

    texts = [sample_text(20, seed) for seed in range(30)]
    write("texts.toml", ({"text": text} for text in texts))
    write("pairs.toml", ({"question": text[:60], "answer": text[60:80]} for text in texts))
    assert read_documents("texts.toml") != texts
    follow("Adding a reader")
    assert read_documents("texts.toml") == texts

    assert api.train(*TINY, "data.path=texts.toml", out="pretrained")["steps"] == 6
    assert read_json("pretrained/run.json")["data"]["documents"] == 30
    tuned = api.finetune(*QUICK, f"base={base}", "data.path=pairs.toml", out="tuned")
    assert tuned["val_loss"] < tuned["val_loss_before"] and not read_json("tuned/run.json")["base"]["plain"]
