import json
import math
import shutil
import signal
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from gptlab import api, evaluate, finetune, train
from gptlab.benchmarks.faults import outcome
from gptlab.errors import GptlabError
from gptlab.files import write_json
from gptlab.inference.api import load_run
from gptlab.runs.folder import RunFolder
from tests.support import ROOT, TINY, At, crash_at, read_json, read_rows, sample_text, saved_steps, signal_at

# Several epochs, with dropout, uneven accumulation, and saves between logged rows.
HARD = (
    *(
        "data.max_tokens=1500",
        "model.dropout=0.1",
        "gpu.batch_size=3",
        "train.max_steps=14",
        "train.log_every=4",
    ),
    *("train.val_every=6", "train.val_tokens=32", "train.sample_tokens=5", "checkpoint.every_steps=5"),
)


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


def resume(run, *words, status=0):
    assert train.main([f"resume={run}", "report=false", *words]) == status
    return read_json(Path(run) / "summary.json")


def same(first, second):
    return outcome(RunFolder(Path(first))) == outcome(RunFolder(Path(second)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "words"),
    [
        (1, []),
        (6, []),
        (7, ["data.preload=false", "data.workers=2"]),
        (7, ["optim=adamw", "optim.schedule=cosine", "model.arch=gpt2"]),
        (7, ["optim=adamw8bit", "model.d_model=64", "gpu.offload=true"]),
        (7, ["gpu.precision=fp16", "checkpoint.compress=true"]),
        (7, ["train.max_steps=null", "train.epochs=2.5", "data.drop_last=false"]),
        (4, ["data.tokenizer=byte", "train.seq_len=8", "train.sampled_softmax=0.7"]),
        (14, []),  # which also cuts the last validation short
    ],
)
def test_an_interrupted_run_ends_as_the_unbroken_one_bit_for_bit(run_train, fit_with, run, step, words):
    unbroken = run_train(*HARD, *words)
    stopped = fit_with(signal_at(step), *HARD, *words)
    assert (stopped["status"], stopped["saved_step"]) == ("interrupted", step)
    resumed = resume(run)
    assert same(run, unbroken["run"]) and resumed["tokens"] == unbroken["tokens"]
    assert (
        resumed["train_seconds"] >= stopped["train_seconds"]
        and resumed["wall_seconds"] > stopped["wall_seconds"]
    )


@pytest.mark.slow
@pytest.mark.parametrize("step", [3, 10])  # before the first checkpoint, and with rows after the latest
def test_after_a_crash_rows_and_events_have_no_gaps_or_repeats(run_train, fit_with, run, step):
    with pytest.raises(ValueError, match="a crash"):
        fit_with(crash_at(step), *HARD, "train.log_every=1")
    with (run / "metrics.jsonl").open("a", encoding="utf-8") as file:
        file.write('{"step": 99, "tok')
    resume(run)
    assert same(run, run_train(*HARD, "train.log_every=1")["run"])
    events = EventAccumulator(str(run / "tensorboard"), {"tensors": 0}, purge_orphaned_data=False).Reload()
    assert [event.step for event in events.Scalars("loss/train")] == list(range(1, 15))
    assert [event.step for event in events.Tensors("sample/text_summary")] == [6, 12, 14]


@pytest.mark.slow
def test_with_other_gpu_settings_the_run_sees_the_same_batches(run_train, fit_with, run):
    words = [*HARD, "model.dropout=0", "train.log_every=1"]
    fit_with(signal_at(5), *words)
    assert (
        resume(run, "gpu=auto", "gpu.device=cpu", "gpu.precision=fp32", "gpu.recompute=true")["batch_size"]
        == 8
    )
    losses = [[row["train_loss"] for row in read_rows(folder)] for folder in (run, run_train(*words)["run"])]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


@pytest.mark.slow
def test_a_moved_run_resumes_from_any_folder_and_from_the_cache_alone(
    run_train, fit_with, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    Path("own.txt").write_text(sample_text(seed=7), encoding="utf-8")
    unbroken = run_train(*HARD, "data.path=own.txt")["run"]
    fit_with(signal_at(7), *HARD, "data.path=own.txt")
    monkeypatch.chdir(unbroken)
    for name in ("moved", "cached", "elsewhere"):
        shutil.copytree(tmp_path / "run", tmp_path / name)
    resume(tmp_path / "moved")
    (tmp_path / "own.txt").rename(tmp_path / "renamed.txt")
    resume(tmp_path / "cached")
    assert "cached tokens are used" in capsys.readouterr().err
    monkeypatch.setenv("GPTLAB_CACHE", str(tmp_path / "empty cache"))
    resume(tmp_path / "elsewhere", status=2)
    assert "give its new place as data.path" in capsys.readouterr().err
    resume(tmp_path / "elsewhere", f"data.path={tmp_path / 'renamed.txt'}")
    assert all(same(tmp_path / name, unbroken) for name in ("moved", "cached", "elsewhere"))


@pytest.mark.quick_cases(5)
@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["model=gpt_nano"], "model.n_layer=4"),
        (["model.d_model=64"], "model.d_model=64 (it has 32)"),
        (["train.seq_len=16"], "train.seq_len=16 (it has 32)"),
        (["data.tokenizer=byte"], "data.tokenizer=byte (it has char)"),
        (["optim=adamw"], "optim.name=adamw"),
        (["train.batch_size=4"], "train.batch_size=4"),
        (["data.path=shorter.txt"], "characters where there were"),
        (["data.path=reversed.txt"], "as long as it was"),
        (["data.path=foreign.txt"], "it now has '¿'"),
        (["data.val_fraction=0.2"], "validation tokens where there were"),
        (["train.max_steps=30"], "already taken 60 steps"),
        (["out=other"], "Drop out"),
        (["init=other"], "Drop one"),
    ],
)
def test_what_would_be_another_run_is_refused_by_name_and_nothing_is_touched(
    trained_run, run, monkeypatch, tmp_path, capsys, words, message
):
    def contents():
        return {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}

    monkeypatch.chdir(tmp_path)
    texts = {"shorter": sample_text(900), "reversed": sample_text()[::-1], "foreign": sample_text() + "¿"}
    for name, text in texts.items():
        Path(f"{name}.txt").write_text(text, encoding="utf-8")
    before = shutil.copytree(trained_run, run) and contents()
    resume(run, *words, status=2)
    assert message in capsys.readouterr().err and contents() == before


@pytest.mark.slow
def test_resume_auto_starts_then_continues_then_does_nothing(run_train, fit_with, run, text_file, capsys):
    command = [*TINY, f"data.path={text_file}", *HARD, f"out={run}", "resume=auto"]
    run.mkdir()
    (run / ".gptlab").touch()  # an earlier job was killed just after it took the folder
    fit_with(signal_at(7), *command)
    assert train.main(command) == 0 and same(run, run_train(*HARD)["run"])
    summary = (run / "summary.json").read_bytes()
    assert train.main(command) == 0 and "already finished" in capsys.readouterr().out
    assert (run / "summary.json").read_bytes() == summary
    (run / "summary.json").unlink()  # as if killed after the last save
    assert train.main(command) == 0 and same(run, run_train(*HARD)["run"])
    assert train.main([*TINY, "resume=auto"]) == 2


@pytest.mark.slow
def test_an_extended_run_warms_up_from_where_it_is_and_decays_to_its_new_end(
    trained_run, run, tmp_path, fit_with
):
    twin = shutil.copytree(trained_run, tmp_path / "twin")
    before = read_json(shutil.copytree(trained_run, run) / "summary.json")
    after = resume(twin, "train.max_steps=120", "train.log_every=1")
    rates = {row["step"]: row["lr"] for row in read_rows(twin)}
    peak = read_json(trained_run / "plan.json")["optimizer"]["lr"]
    assert rates[60] < rates[61] < rates[62] < 0.5 * rates[75] and rates[75] == peak
    assert rates[120] < 0.05 * rates[75] and after["val_loss"] < before["val_loss"]
    fit_with(
        signal_at(65), f"resume={run}", "train.max_steps=120", "train.log_every=1", "train.sample_tokens=30"
    )
    resume(run)
    assert same(run, twin)


def test_a_run_by_the_clock_continues_its_schedule(fit_with, run, monkeypatch):
    class Clock(Callback):
        now = 1000.0

        def monotonic(self):
            return self.now

        perf_counter = monotonic

        def on_train_batch_start(self, trainer, module, *_):
            self.now += 10
            if module.counters.step == 11:
                signal.raise_signal(signal.SIGTERM)

    clock, words = (
        Clock(),
        ["train.max_steps=null", "train.max_time=205s", "optim.warmup=1", "train.log_every=1"],
    )
    monkeypatch.setattr("gptlab.training.clock.time", clock)
    assert fit_with(clock, *words)["steps"] == 12
    clock.now += 10_000  # time that is not spent on the run does not count
    summary = fit_with(clock, *words, f"resume={run}")
    rates = [row["lr"] for row in read_rows(run)]
    assert (summary["steps"], summary["wall_seconds"]) == (20, 200)
    assert rates[10] > rates[11] > rates[12] >= rates[13] > 3 * rates[-1]


@pytest.mark.slow
def test_a_run_that_lacks_todays_keys_resumes_as_its_release_did(run_train, fit_with, run):
    released = {"model.quick_dropout": "false", "optim.quick_muon": "false", "train.average": "0"}
    words = [*HARD, "model.tied=true", *(f"{key}={value}" for key, value in released.items())]
    fit_with(signal_at(7), *words)
    record = read_json(run / "run.json")
    for key in (*released, "model.attention_dropout", "model.token_noise", "model.bigram_start"):
        section, name = key.split(".")
        del record["requested"][section][name], record["settled"][section][name]
    write_json(run / "run.json", record)
    resume(run)
    assert same(run, run_train(*words)["run"])


def test_two_commands_cannot_write_one_run(trained_run, run, capsys, monkeypatch):
    monkeypatch.setattr("gptlab.runs.folder.LOCK_SECONDS", 0)
    with RunFolder(shutil.copytree(trained_run, run)).locked():
        resume(run, "train.max_steps=70", status=2)
    assert "Another process is training" in capsys.readouterr().err


@pytest.mark.slow
def test_a_second_ctrl_c_leaves_at_once_and_harms_nothing(run_train, fit_with, run):
    twice = At([8], lambda _: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    summary = fit_with(twice, *HARD)
    assert (summary["status"], summary["steps"]) == ("interrupted", 7)
    resume(run)
    assert same(run, run_train(*HARD)["run"])


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("name", "verb", "words"),
    [
        ("format-1", train, []),
        ("format-1-lora", finetune, []),
        ("format-1-sharded", train, ["parallel.devices=1"]),
        pytest.param("format-1-sharded", train, [], marks=pytest.mark.slow),
        ("format-2-averaged", train, []),
        ("format-2-dpo", finetune, []),
        ("format-2-memorize", finetune, []),
    ],
)
def test_a_run_that_an_earlier_release_saved_still_resumes(
    run, tmp_path, monkeypatch, capsys, name, verb, words
):
    """The fixtures are as their releases wrote them, but for the paths in the record, which are relative."""
    fixture = ROOT / "tests/fixtures" / name
    monkeypatch.chdir(fixture)
    monkeypatch.setenv("GPTLAB_CACHE", str(tmp_path / "empty cache"))
    assert verb.main([f"resume={shutil.copytree(fixture / 'run', run)}", *words]) == 0
    summary, expected = read_json(run / "summary.json"), read_json(fixture / "unbroken.json")
    rows, expected_rows = read_rows(run), expected.pop("rows")
    assert [row["step"] for row in rows] == [row["step"] for row in expected_rows]
    # Rounding differs between processors. Other batches or lost moments would differ by far more.
    for found, unbroken in zip([*rows, summary], [*expected_rows, expected], strict=True):
        assert {key: found[key] for key in unbroken} == pytest.approx(unbroken, rel=1e-3)
    capsys.readouterr()
    assert evaluate.main([f"run={run}", "json=true"]) == 0
    scored = json.loads(capsys.readouterr().out)
    assert scored.get("preference_loss", scored["loss"]) == pytest.approx(expected["val_loss"], rel=1e-3)
    assert api.load(run, device="cpu").generate("The cat", max_tokens=4, temperature=0)


class TestInit:
    def test_starts_a_new_run_with_anothers_weights_shape_and_tokenizer(self, trained_run, tmp_path):
        (tmp_path / "new.txt").write_text(sample_text(300, seed=3).replace("Zoë", "A dog"), encoding="utf-8")
        words = [f"data.path={tmp_path / 'new.txt'}", "gpu=cpu", "train.max_steps=2", "train.sample_tokens=0"]
        assert train.main([*words, f"init={trained_run}", f"out={tmp_path / 'new'}"]) == 0
        old, new = (load_run(RunFolder(folder)) for folder in (trained_run, tmp_path / "new"))
        assert (
            new.model.spec == old.model.spec
            and new.prompter.tokenizer.contents() == old.prompter.tokenizer.contents()
        )
        first = read_rows(tmp_path / "new")[0]
        assert first["step"] == 1 and first["train_loss"] < 1

    def test_that_died_before_its_first_save_starts_from_those_weights_again(
        self, trained_run, fit_with, run
    ):
        with pytest.raises(ValueError, match="a crash"):
            fit_with(crash_at(2), f"init={trained_run}")
        resume(run)
        assert read_rows(run)[0]["train_loss"] < 1

    def test_refuses_another_shape_and_unknown_characters(self, trained_run, tmp_path, capsys):
        (tmp_path / "new.txt").write_text(sample_text() + "¿", encoding="utf-8")
        words = [f"data.path={tmp_path / 'new.txt'}", f"init={trained_run}", f"out={tmp_path / 'new'}"]
        assert train.main([*words, "model.n_layer=3"]) == train.main(words) == 2
        errors = capsys.readouterr().err
        assert "model.n_layer=3 (it has 2)" in errors and "'¿'" in errors and not (tmp_path / "new").exists()


class TestDivergence:
    def test_one_bad_step_is_skipped_and_counted(self, fit_with, caplog):
        summary = fit_with(At([3], lambda module: module.model.norm.weight.grad.fill_(math.inf)))
        assert (summary["status"], summary["skipped_steps"]) == ("finished", 1)
        assert "1 of 6 steps had a non-finite gradient" in caplog.text

    def test_that_persists_stops_the_run_and_resuming_goes_back_to_before_it(self, fit_with, run_train, run):
        class Ruin(Callback):
            def on_train_batch_end(self, trainer, module, *_):
                if module.counters.step == 7:  # just before that step is saved
                    module.model.norm.weight.data[0] = math.nan

        words = ["train.max_steps=40", "train.val_every=0", "checkpoint.every_steps=1", "checkpoint.keep=1"]
        with pytest.raises(GptlabError, match=r"10 steps up to step 17.*optim\.lr.*from step 6"):
            fit_with(Ruin(), *words)
        assert saved_steps(run) == [6, 7]
        assert all(torch.isfinite(p).all() for p in load_run(RunFolder(run)).model.parameters())
        resume(run)
        assert same(run, run_train(*words)["run"])
