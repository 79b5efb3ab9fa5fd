"""A run never deletes or overwrites what it did not write, nor its own results."""

import errno
import json
import shutil
from pathlib import Path

import pytest

from gptlab import evaluate, export, finetune, generate, train
from gptlab.data.readers.listing import list_files
from tests.support import ROOT, TINY, read_json

QUICK = ("gpu=cpu", "data.path=pairs.jsonl", "train.max_steps=2", "train.sample_tokens=0", "report=false")


@pytest.fixture(autouse=True)
def _beside_a_base(tmp_path, monkeypatch):
    """The working folder has `base`, `pairs.jsonl`, and an interrupted LoRA `run` of the first release."""
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/fixtures/format-1-lora", tmp_path / "work"))


def contents(folder):
    return {
        path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"
    }


def put(path, text="mine"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, encoding="utf-8")
    return Path(path)


@pytest.mark.parametrize(
    ("method", "name"),
    [
        ("full", "model"),
        ("lora", "adapter"),
        ("lora", "tokenizer"),
        ("lora", "samples.jsonl"),
        ("lora", "checkpoints"),
    ],
)
def test_an_out_that_holds_what_the_run_would_write_is_refused(capsys, method, name):
    shutil.copytree("base", f"proj/{name}")
    before = contents("proj")
    assert finetune.main([*QUICK, f"base=proj/{name}", f"finetune.method={method}", "out=proj"]) == 2
    assert f"already holds {name}" in capsys.readouterr().err and contents("proj") == before


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["base=base", "out=base"], "holds a model"),
        (["base=org/name", "out=base"], "holds a model"),
        (["base=org/name", "out=org/name/run"], "base=org/name would mean this run"),
        (["data.path=rows", "out=rows/../rows"], "would take the run's files for data"),
        (["data.path=rows/*.jsonl", "out=rows"], "would take the run's files for data"),
        (["data.mix=rows:1,pairs.jsonl:1", "out=rows"], "would take the run's files for data"),
        (["data.val_path=rows", "out=rows/more"], "would lose rows/more/b.jsonl"),
        (["data.path=rows/**/*.jsonl", "out=rows/more"], "would lose rows/more/b.jsonl"),
        (["-m", "data.path=pairs.jsonl,rows", "out=rows"], "would take the run's files for data"),
    ],
)
def test_an_out_that_would_change_what_a_base_or_data_means_is_refused(capsys, words, cause):
    put("rows/a.jsonl"), put("rows/more/b.jsonl")
    before = sorted(Path().rglob("*"))
    assert finetune.main(["base=base", *words]) == 2
    assert cause in capsys.readouterr().err.replace("\\", "/") and sorted(Path().rglob("*")) == before


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("path", "out"), [("rows/**/*.jsonl", "rows/run"), ("rows/a.jsonl", "rows"), ("rows", "base/run")]
)
def test_an_out_among_the_data_or_inside_the_base_changes_neither(path, out):
    Path("rows").mkdir()
    shutil.copy("pairs.jsonl", "rows/a.jsonl")
    assert finetune.main([*QUICK, "base=base", f"data.path={path}", f"out={out}"]) == 0
    assert list_files("data.path", path).files == (Path("rows/a.jsonl"),)


@pytest.mark.slow
def test_other_files_in_out_stay_and_are_not_taken_for_the_runs():
    shutil.copytree("base", "proj/model")
    (
        put("proj/base/notes.txt"),
        put("proj/adapter.partial/a"),
        put("proj/tokenizer.partial/a"),
        put("proj/.a.partial"),
    )
    before = contents("proj")
    assert finetune.main([*QUICK, "base=proj/model", "out=proj"]) == 0
    assert (
        finetune.main(["resume=proj", "train.max_steps=3"])
        == generate.main(["run=proj", "max_tokens=1"])
        == 0
    )
    assert contents("proj").items() >= before.items()


@pytest.mark.slow
@pytest.mark.parametrize("first_release", [False, True])
def test_an_extended_run_replaces_its_own_result_and_keeps_what_was_added(first_release):
    from safetensors.torch import load_file, save_file

    original, weights = Path("run/run.json").read_bytes(), Path("run/adapter/adapter_model.safetensors")
    assert finetune.main(["resume=run"]) == 0
    if first_release:  # whose result had no stamp
        save_file(
            {name: tensor.clone() for name, tensor in load_file(weights).items()}, weights, {"format": "pt"}
        )
        Path("run/run.json").write_bytes(original)
    card, before = put("run/adapter/README.md"), weights.read_bytes()
    assert finetune.main(["resume=run", "train.max_steps=14"]) == 0
    assert weights.read_bytes() != before and card.exists() and not Path("run/adapter-2").exists()


def test_a_folder_that_took_the_results_name_meanwhile_is_left_alone(capsys):
    mine = put("run/adapter/adapter_config.json")
    assert finetune.main(["resume=run"]) == 0 and "left alone" in capsys.readouterr().err
    assert contents("run/adapter") == {mine: b"mine"}
    assert Path(read_json("run/summary.json")["result"]) == Path("run/adapter-2")
    assert Path("run/adapter-2/adapter_model.safetensors").exists()


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("finished", [True, False])
@pytest.mark.parametrize(
    "words", [["resume=run"], ["resume=auto", "out=run"], ["resume=run", "train.max_steps=40"]]
)
def test_a_run_whose_checkpoints_are_gone_is_not_started_again(capsys, finished, words):
    assert not finished or finetune.main(["resume=run"]) == 0
    shutil.rmtree("run/checkpoints")
    before = contents("run")
    assert finetune.main(words) == 2 and "no checkpoint to go on from" in capsys.readouterr().err
    assert contents("run") == before


def test_a_full_disk_at_the_start_is_one_message_and_frees_the_folder(monkeypatch, capsys):
    def full(*_, **__):
        raise Exception(f"No space left on device (os error {errno.ENOSPC})")  # as tokenizers does

    with monkeypatch.context() as patch:
        patch.setattr("transformers.PreTrainedTokenizerBase.save_pretrained", full)
        assert finetune.main([*QUICK, "base=base", "out=new"]) == 2
    assert "Free some space" in capsys.readouterr().err and not Path("new").exists()
    assert finetune.main([*QUICK, "base=base", "out=new"]) == 0


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("kept", [(), ("id", "data"), ("id", "data", "requested", "settled")])
def test_a_record_that_lacks_its_parts_is_one_message_in_every_verb(text_file, capsys, kept):
    record = read_json("run/run.json")
    put("run/run.json", json.dumps({key: record[key] for key in ("format_version", *kept)}))
    for verb, words in (
        *((finetune, ["resume=run"]), (finetune, [*QUICK, "base=run"]), (train, [*TINY, "init=run"])),
        *((generate, ["run=run"]), (evaluate, ["run=run"]), (export, ["run=run", "to=model"])),
    ):
        assert verb.main(words) == 2 and "run.json is damaged" in capsys.readouterr().err


@pytest.mark.slow
def test_a_summary_that_holds_only_its_version_is_written_again():
    assert finetune.main(["resume=run"]) == 0
    whole = read_json("run/summary.json")
    put("run/summary.json", '{"format_version": 1}')
    assert finetune.main(["resume=run"]) == 0
    keys = ("status", "steps", "val_loss", "val_loss_before", "answers", "result", "train_seconds")
    assert [read_json("run/summary.json")[key] for key in keys] == [whole[key] for key in keys]
