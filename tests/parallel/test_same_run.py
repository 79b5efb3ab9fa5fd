"""Each strategy trains what one process does, stops and resumes, and leaves a run that others can use."""

import json
import pickle
import shutil
from functools import partial

import pytest
import torch

from gptlab import export, finetune, generate, train
from gptlab.errors import UserError
from gptlab.files import file_sha256, write_json
from gptlab.runs.index import CheckpointIndex
from gptlab.runs.loading import load_checkpoint
from gptlab.runs.shards import read_shards
from tests.hf.support import QUICK, save_base, write_pairs, write_preferences
from tests.parallel.ranks import Command, run_together
from tests.support import TINY, read_json, read_rows, relative_error

# 7 sequences don't divide among the ranks, nor 4 into passes of 3. The clip is low enough always to act.
WORDS = (
    *(*TINY, "train.batch_size=7", "train.max_steps=6", "train.val_every=4", "train.sample_tokens=8"),
    *("train.clip=0.3", "train.val_tokens=300", "gpu.batch_size=2", "model.n_head=4", "model.n_kv_head=2"),
    "data.val_fraction=0.02",
)
STRATEGIES = ["parallel=ddp", "parallel=fsdp", "parallel.tensor=2", "parallel.pipeline=2"]
ZERO = ["parallel.zero_stage=2", "parallel.zero_stage=3", "gpu.offload=true"]
pytestmark = pytest.mark.slow
together = pytest.mark.xdist_group("ranks")


def weights(run):
    return dict(load_checkpoint(CheckpointIndex(run / "checkpoints"))[1]["state_dict"])


def alone(folder, *words, verb=train):
    assert verb.main([*words, f"out={folder}"]) == 0
    return folder


def broken_and_whole(folder, words, cases, *, tuning=False, cut_step=3):
    commands = {}
    for case in cases:
        case_words, command = (*words, *case.split()), partial(Command, tuning=tuning)
        commands[case] = command((*case_words, f"out={folder / case}"))
        commands[f"{case} cut"] = command((*case_words, f"out={folder / case}-cut"), signal_step=cut_step)
        commands[f"{case} resumed"] = command((f"resume={folder / case}-cut", "report=false"))
    return commands


def assert_same_run(run, reference, tolerance=1e-4):
    rows, expected = read_rows(run), read_rows(reference)
    assert [row["step"] for row in rows] == [row["step"] for row in expected]
    for key in ("tokens", "train_loss", "grad_norm", "val_loss"):
        assert [row.get(key, 0) for row in rows] == pytest.approx(
            [row.get(key, 0) for row in expected], rel=10 * tolerance
        )
    assert rows[-1]["val_loss"] == pytest.approx(expected[-1]["val_loss"], abs=tolerance)
    ours, theirs = weights(run), weights(reference)
    assert ours.keys() == theirs.keys()
    flat = [torch.cat([state[name].flatten() for name in theirs]) for state in (ours, theirs)]
    assert relative_error(*flat) < 10 * tolerance


def assert_resumed_exactly(folder, summaries, case, cut_step=3):
    cut = summaries[f"{case} cut"]
    assert (cut["status"], cut["saved_step"]) == ("interrupted", cut_step)
    whole, resumed = weights(folder / case), weights(folder / f"{case}-cut")
    assert all(torch.equal(whole[name], resumed[name]) for name in whole)
    assert summaries[f"{case} resumed"]["val_loss"] == summaries[case]["val_loss"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory, text_file):
    folder, words = tmp_path_factory.mktemp("ranks"), (*WORDS, f"data.path={text_file}")
    alone(folder / "alone", *words)
    commands = broken_and_whole(folder, words, STRATEGIES)
    # One run, handed from strategy to strategy, and left for one device to finish.
    commands["relay"] = Command((*words, "parallel.tensor=2", f"out={folder / 'relay'}"), signal_step=1)
    for step, key in ((2, "parallel.pipeline=2"), (3, "parallel=ddp"), (5, "parallel=fsdp")):
        report = "report=true" if key == "parallel=fsdp" else "report=false"  # its plots take a second
        commands[f"relay {key}"] = Command((f"resume={folder / 'relay'}", key, report), signal_step=step)
    upload = f"checkpoint.upload={folder / 'store'}"
    commands["uploaded"] = Command(
        (*words, "parallel=fsdp", upload, f"out={folder / 'uploaded'}"), signal_step=5
    )
    commands["counted"] = Command(
        (*words, "parallel=ddp", "gpu.batch_size=1", f"out={folder / 'c'}"), counted=True
    )
    return folder, run_together(commands)


@together
@pytest.mark.parametrize("case", STRATEGIES)
def test_two_processes_match_one_then_resume_in_mid_epoch_and_export(runs, case, tmp_path, capsys):
    folder, summaries = runs
    assert_same_run(folder / case, folder / "alone")
    assert_resumed_exactly(folder, summaries, case)
    assert summaries[case]["sample"] == read_json(folder / "alone/summary.json")["sample"]
    assert export.main([f"run={folder / case}-cut", f"to={tmp_path / 'model'}"]) == 0
    texts = []
    for run in (case, "alone"):
        capsys.readouterr()
        assert generate.main([f"run={folder / run}", "temperature=0", "max_tokens=9", "json=true"]) == 0
        texts.append(json.loads(capsys.readouterr().out)["text"])
    assert texts[0] == texts[1]


@together
def test_a_run_goes_on_under_each_other_strategy_and_on_one_device(runs):
    folder, summaries = runs
    assert read_json(folder / "relay/run.json")["layout"]["strategy"] == "fsdp"
    assert summaries["relay parallel=fsdp"]["saved_step"] == 5 and (folder / "relay/report.html").is_file()
    assert train.main([f"resume={folder / 'relay'}", "parallel.devices=1"]) == 0
    assert_same_run(folder / "relay", folder / "alone")


@together
def test_a_sharded_run_resumes_from_its_upload(runs, tmp_path):
    folder, _ = runs
    assert (
        train.main([f"resume=file://{folder / 'store'}", f"out={tmp_path / 'run'}", "parallel.devices=1"])
        == 0
    )
    assert_same_run(tmp_path / "run", folder / "alone")


@together
def test_ddp_exchanges_gradients_once_a_step_however_many_passes_it_has(runs):
    summary = runs[1]["counted"]
    assert (summary["accumulation"], summary["exchanges"]) == (4, summary["steps"])


@together
def test_fsdp_holds_half_of_what_ddp_does(runs):
    held = [runs[1][f"parallel={name}"]["state_bytes"] for name in ("fsdp", "ddp")]
    assert 0.49 < held[0] / held[1] < 0.55


@together
@pytest.mark.parametrize("name", ["__1_0.distcp", ".metadata", "manifest.json", "rest.ckpt"])
def test_a_damaged_shard_falls_back_to_the_checkpoint_before(runs, tmp_path, name, caplog):
    shutil.copytree(runs[0] / "parallel=fsdp/checkpoints", tmp_path / "checkpoints")
    path = tmp_path / "checkpoints/step-00000006.shards" / name
    path.write_bytes(path.read_bytes()[:-9])
    assert load_checkpoint(CheckpointIndex(tmp_path / "checkpoints"))[0].step == 4
    assert "Falling back to step 4" in caplog.text


@together
def test_reading_shards_runs_no_pickled_code(runs, tmp_path):
    class Trap:
        def __reduce__(self):
            return shutil.copy, (__file__, str(tmp_path / "ran"))

    path = shutil.copytree(runs[0] / "parallel=fsdp/checkpoints/step-00000006.shards", tmp_path / "a.shards")
    (path / ".metadata").write_bytes(pickle.dumps(Trap()))
    manifest = read_json(path / "manifest.json")
    manifest["files"][".metadata"] = file_sha256(path / ".metadata")
    write_json(path / "manifest.json", manifest)
    with pytest.raises(UserError, match="damaged"):
        read_shards(path, None)
    assert not (tmp_path / "ran").exists()


def test_deepspeed_matches_one_process_then_resumes_and_exports(tmp_path, text_file):
    words = (*WORDS, f"data.path={text_file}", "optim=adamw")
    commands = broken_and_whole(tmp_path, (*words, "parallel=deepspeed"), ZERO)
    in_bf16 = ("parallel=deepspeed", "parallel.zero_stage=3", "gpu.offload=true", "gpu.precision=bf16")
    commands["bf16"] = Command((*words, *in_bf16, f"out={tmp_path / 'bf16'}"), signal_step=3)
    summaries, reference = run_together(commands), alone(tmp_path / "alone", *words)
    for case in ZERO:
        assert_same_run(tmp_path / case, reference)
        assert_resumed_exactly(tmp_path, summaries, case)
    assert export.main([f"run={tmp_path / ZERO[1]}-cut", f"to={tmp_path / 'model'}"]) == 0
    assert train.main([f"resume={tmp_path / 'bf16'}", "parallel.devices=1"]) == 0
    assert_same_run(tmp_path / "bf16", reference, 0.02)


def test_the_strategies_combine_on_four_processes(tmp_path, text_file):
    words = (*WORDS, f"data.path={text_file}", "model.n_layer=5", "parallel.devices=4", "gpu.batch_size=1")
    cases = ["parallel=fsdp parallel.tensor=2", "parallel.pipeline=2", "parallel.pipeline=4"]
    summaries = run_together(broken_and_whole(tmp_path, words, cases), 4)
    reference = alone(tmp_path / "alone", *words, "parallel.devices=1")
    for case in cases:
        assert_same_run(tmp_path / case, reference)
        assert_resumed_exactly(tmp_path, summaries, case)


@pytest.mark.parametrize(
    ("more", "tolerance"),
    [
        ("model.arch=gpt2 model.n_kv_head=4 optim=adamw data.separator=! data.mask_documents=true", 1e-4),
        ("model.tied=false gpu.recompute=true train.label_smoothing=0.1 gpu.precision=bf16", 0.02),
        ("gpu.compile=default gpu.batch_size=1", 1e-4),
    ],
)
def test_every_strategy_takes_the_other_settings(tmp_path, text_file, more, tolerance, capfd):
    words = (*WORDS, f"data.path={text_file}", *more.split())
    # Only tensor parallelism puts exchanges inside the graphs. The others' kernels are those of one process.
    commands = {
        case: Command((*words, case, f"out={tmp_path / case}"), inductor="tensor" in case)
        for case in STRATEGIES
    }
    run_together(commands)
    assert "without compiled layers" not in capfd.readouterr().err
    reference = alone(tmp_path / "alone", *words, "gpu.compile=false")
    for case in STRATEGIES:
        assert_same_run(tmp_path / case, reference, tolerance)


def test_a_resume_is_exact_with_dropout(tmp_path, text_file):
    words = (*WORDS, f"data.path={text_file}", "model.dropout=0.2")
    summaries = run_together(broken_and_whole(tmp_path, words, STRATEGIES))
    for case in STRATEGIES:
        assert_resumed_exactly(tmp_path, summaries, case)


@pytest.mark.parametrize(("family", "method"), [("llama", "lora"), ("gpt2", "full")])
def test_a_fine_tune_on_two_processes_matches_one(tmp_path, family, method):
    base, pairs = save_base(tmp_path / "base", family), write_pairs(tmp_path / "pairs.jsonl")
    words = (
        *(*QUICK, f"base={base}", f"data.path={pairs}", f"finetune.method={method}", "train.max_steps=8"),
        *(
            "train.batch_size=5",
            "gpu.batch_size=1",
            "train.sample_tokens=4",
            "train.sample_prompt=Who?",
            "train.val_every=4",
            "optim.lr=0.001",
        ),
    )
    cases = [
        "parallel=ddp",
        "parallel=fsdp",
        "parallel=deepspeed",
        "parallel=deepspeed parallel.zero_stage=3",
    ]
    commands = broken_and_whole(tmp_path, words, cases, tuning=True, cut_step=5)
    in_bf16 = (
        *words,
        "parallel=fsdp",
        "gpu.precision=bf16",
        "gpu.recompute=true",
        f"out={tmp_path / 'bf16'}",
    )
    summaries = run_together(commands | {"bf16": Command(in_bf16, tuning=True)})
    reference = alone(tmp_path / "alone", *words, verb=finetune)
    expected = read_json(reference / "summary.json")
    for case in cases:
        assert_same_run(tmp_path / case, reference, 5e-4)
        assert_resumed_exactly(tmp_path, summaries, case, cut_step=5)
        assert summaries[case]["answers"] == expected["answers"]
        assert summaries[case]["val_loss_before"] == pytest.approx(expected["val_loss_before"], abs=1e-4)
    assert summaries["bf16"]["val_loss"] == pytest.approx(expected["val_loss"], abs=0.05)
    assert export.main([f"run={tmp_path / cases[1]}", f"to={tmp_path / 'model'}"]) == 0


@pytest.mark.parametrize("task", ["dpo", "kto"])
def test_preferences_on_two_processes_match_one(tmp_path, monkeypatch, task):
    rows = write_preferences(tmp_path / "rows.jsonl", labelled=task == "kto")
    words = (*QUICK, f"base={save_base(tmp_path / 'base')}", f"data.path={rows}", "train.max_steps=8")
    words += (
        "train.batch_size=5",
        "gpu.batch_size=1",
        "train.val_every=4",
        "optim.lr=0.001",
        "data.val_fraction=0.25",
    )
    cases = ["parallel=fsdp", "parallel=ddp"] if task == "dpo" else ["parallel=ddp"]
    summaries = run_together(broken_and_whole(tmp_path, words, cases, tuning=True, cut_step=5))
    monkeypatch.setenv("GPTLAB_CACHE", str(tmp_path / "other"))  # so that it scores the reference itself
    reference = alone(tmp_path / "alone", *words, verb=finetune)
    for case in cases:
        assert_same_run(tmp_path / case, reference, 5e-4)
        assert_resumed_exactly(tmp_path, summaries, case, cut_step=5)
        for key in ("val_preference_accuracy", "val_chosen_reward"):
            assert summaries[case][key] == pytest.approx(read_json(reference / "summary.json")[key], abs=1e-3)
