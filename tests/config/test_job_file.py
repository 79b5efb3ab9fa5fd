"""A job file stands for a command's keys, and a run's `config.yaml` is one."""

import json
import shlex
import shutil
from dataclasses import asdict, replace
from pathlib import Path

import pytest
import yaml

from gptlab import api, train
from gptlab.__main__ import main
from gptlab.config import foreign_keys
from gptlab.config.arguments import read_arguments
from gptlab.config.compose import CONF_DIR, EXPORT, FINETUNE, GENERATE, TRAIN, VERBS, compose
from gptlab.config.options import flatten, keys
from gptlab.errors import UserError
from gptlab.runs.folder import RunFolder
from gptlab.runs.inheriting import resumed_requests
from gptlab.runs.reading import Damage, RunView
from tests.support import ROOT, TINY, read_json, read_rows


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def job(text, name="job.yaml"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text, encoding="utf-8")
    return name


@pytest.fixture
def sent():
    """Someone's run with a module in it. Its `config.yaml` can be given other values."""
    shutil.copytree(ROOT / "tests/fixtures/format-1/run", "sent")
    Path("sent/notes.py").touch()

    def with_config(**values):
        config = yaml.safe_load(Path("sent/config.yaml").read_text(encoding="utf-8"))
        for key, value in values.items():
            config[key] = config.get(key, {}) | value if isinstance(value, dict) else value
        return job(yaml.safe_dump(config), "sent/config.yaml")

    return with_config


@pytest.mark.parametrize(
    ("verb", "text", "words"),
    [
        (FINETUNE, "base: a/b\nlora: {rank: 4}\noptim.lr: 1e-4", "base=a/b lora.rank=4 optim.lr=1e-4"),
        (
            FINETUNE,
            "finetune:\n  answer_field: [a, b]\n  memorize: yes",
            "finetune.answer_field=a,b finetune.memorize=true",
        ),
        (
            FINETUNE,
            "lora: {rank: 4, alpha: '${lora.rank}'}\nout: r${lora.rank}",
            "lora.rank=4 lora.alpha=4 out=r4",
        ),
        (TRAIN, "gpu: rtx4090\ngpu.batch_size: '8'\ndata:\nexperiment:", "gpu=rtx4090 gpu.batch_size=8"),
        (TRAIN, "defaults: [override /gpu: t4]\ngpu: {compile: false}", "gpu=t4 gpu.compile=false"),
        (
            TRAIN,
            "out: 2026-01-01\ntrain: {max_time: 90, clip: .5}",
            "out=2026-01-01 train.max_time=90 train.clip=0.5",
        ),
        (TRAIN, "optim: {_target_: a.B, eps: 1e-6}", "optim._target_=a.B optim.eps=1e-6"),
        (
            TRAIN,
            "callbacks: {a: {_target_: m.C, at: [1, b], by: {val/x: 1}}}",
            "callbacks.a._target_=m.C callbacks.a.at=[1,b] callbacks.a.by={val/x:1}",
        ),
        (GENERATE, "prompt: 007\nsystem: no\nstop: [a, 1]", 'prompt=007 system=no \'stop=["a", "1"]\''),
        (GENERATE, "prompt: |\n  It's a, (b)\n  \\${c}", '"prompt=It\'s a, (b)\n${c}"'),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_a_file_means_what_the_same_words_would(verb, text, words):
    assert compose(verb, [job(text)]).config == compose(verb, shlex.split(words)).config


@pytest.mark.parametrize("verb", VERBS, ids=lambda verb: verb.name)
def test_every_verb_takes_back_the_config_that_it_prints(verb, capsys):
    assert main([verb.name, job("json: true"), "--cfg", "job"]) == 0
    assert compose(verb, [job(capsys.readouterr().out)]).config == replace(compose(verb).config, json=True)


def test_an_experiments_file_is_a_job_file():
    as_a_job = compose(TRAIN, [str(CONF_DIR / "experiment/shakespeare_cpu.yaml")])
    assert as_a_job.config == compose(TRAIN, ["experiment=shakespeare_cpu"]).config


def test_the_command_line_beats_the_file_which_beats_those_that_it_lists(caplog):
    job("lora: {rank: 2, dropout: 0.1}\ntrain.seed: 1", "jobs/common.yaml")
    name = job("defaults: [common]\nlora.rank: 4\ntrain.seed: 2\ngpu: {device: cpu}", "jobs/mail.yaml")
    request = compose(FINETUNE, ["lora.rank=8", name, "gpu=t4"])
    config = request.config
    assert (config.lora.rank, config.lora.dropout, config.train.seed, config.gpu.device) == (
        8,
        0.1,
        2,
        "cuda",
    )
    assert request.given("train.seed") and "replaces the job file's gpu.device" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lora: {rnak: 4}", r"job.yaml: Unknown key lora.rnak. Did you mean lora.rank\?"),
        ("lora.rank: 0", "lora.rank=0 is not valid"),
        ("lora.rank: [4, 8]", "add -m to sweep"),
        ("lora.rank: [[4]]", "takes a value"),
        ("gpu: rtx4091", "Did you mean rtx4090"),
        ("gpu: ../a", "there is no gpu=../a"),
        ("base: a\nbase: b", "line 2: base is there twice"),
        ("lora.rank: 1\nlora: {rank: 2}", "sets lora.rank twice"),
        ("base: a\n\tout: b", "job.yaml, line 2"),
        ("base: !!python/name:os.getcwd ''", "line 1"),
        ("lora.rank=4", "is not a job file"),
        ("", "is not a job file"),
        ("a=b: 1", "is not a key"),
        ("a: &a {b: *a}", "nested without end"),
        ("defaults: [job]", "includes itself"),
        ("defaults: [other]", "Cannot read the job file other.yaml"),
        ("trust: true", "cannot give itself"),
    ],
)
def test_a_mistake_in_the_file_is_named(text, message):
    with pytest.raises(UserError, match=message):
        compose(FINETUNE, [job(text)])


def test_other_tools_keys_are_refused_with_ours():
    ours = {"learning_rate": "optim.lr", "lora_r": "lora.rank", "num_train_epochs": "train.epochs"}
    ours |= {"max_seq_length": "train.seq_len", "report_to": "loggers", "peft.r": "lora.rank"}
    with pytest.raises(UserError) as refusal:
        compose(FINETUNE, [job(yaml.safe_dump(dict.fromkeys(ours, 1)))])
    for foreign, key in ours.items():
        advice = f"{foreign}. In gptlab that is {key}"
        assert advice in str(refusal.value)
        with pytest.raises(UserError, match=advice):
            compose(FINETUNE, [f"{foreign}=1"])
    known = {name for verb in VERBS for name in (*dict(keys(verb.schema)), *verb.groups)}
    assert all(foreign_keys.our_key_for(name, known) for name in foreign_keys._OUR_KEYS)


def test_paths_are_relative_to_the_working_folder(caplog):
    job("", "jobs/a.txt")
    assert compose(TRAIN, [job("data.path: a.txt", "jobs/a.yaml")]).config.data.path == "a.txt"
    assert f"give data.path={Path('jobs/a.txt')}" in caplog.text


def test_a_list_is_swept_unless_its_key_takes_several_values():
    text = "lora: {rank: [4, 8], targets: [q, v]}\nbase: [a, b]\nhydra.sweeper.params: {train.seed: '1,2'}"
    words = ["-m", job(text), "finetune.answer_field=a,b"]
    assert read_arguments(words, FINETUNE.schema, FINETUNE.groups).overrides == (
        *("lora.rank=4,8", "lora.targets='q,v'", "base='a','b'", "train.seed=1,2"),
        "finetune.answer_field='a,b'",
    )


def test_python_finds_the_verb_from_the_file():
    assert api._verb_of([job("base: a")]) is FINETUNE and api._verb_of(["job.yaml", "base=null"]) is TRAIN


@pytest.mark.slow
def test_a_runs_config_repeats_the_run_in_a_new_folder(trained_run, capsys):
    before = {file: file.read_bytes() for file in trained_run.glob("*.json*")}
    assert train.main([str(trained_run / "config.yaml"), "json=true", "report=false"]) == 0
    again = Path(json.loads(capsys.readouterr().out)["run"])
    assert again.parts[0] == "outputs" and before == {file: file.read_bytes() for file in before}
    assert [row["train_loss"] for row in read_rows(again)] == [
        row["train_loss"] for row in read_rows(trained_run)
    ]
    assert read_json(again / "run.json")["overrides"] == ["json=true", "report=false"]


@pytest.mark.slow
def test_a_job_with_resume_auto_goes_on_and_its_page_repeats_it_without_the_file(text_file):
    lines = [word.replace("=", ": ") for word in TINY]
    name = job("\n".join([*lines, f"data.path: {text_file}", "out: run-${train.seed}", "resume: auto"]))
    assert train.main([name]) == 0 and train.main([name, "train.max_steps=8"]) == 0
    assert read_json(Path("run-0/summary.json"))["steps"] == 8
    words = shlex.split(RunView.of(RunFolder(Path("run-0")), Damage()).command())[3:]
    wanted = compose(TRAIN, [name, "train.max_steps=8"]).config
    repeated = compose(TRAIN, words).config
    assert name not in words and (repeated.model, repeated.data) == (wanted.model, wanted.data)
    assert (repeated.train.max_steps, repeated.out, repeated.resume) == (8, None, None)


def test_a_resume_obeys_an_edit_of_the_runs_config(sent):
    request = compose(TRAIN, [sent(train={"max_steps": 40, "clip": 0.5}), "resume=sent"])
    _, planned = resumed_requests(request, RunFolder(Path("sent")).record(), "sent")
    assert (planned.config.train.max_steps, planned.config.train.clip) == (40, 0.5)


@pytest.mark.parametrize("fixture", ["format-1", "format-2-dpo"])
def test_an_earlier_releases_config_has_the_values_that_ran(fixture):
    run = RunFolder(ROOT / "tests/fixtures" / fixture / "run")
    request, ran = compose(TRAIN, [str(run.path / "config.yaml")]), flatten(asdict(run.record().config))
    differing = {key for key, value in flatten(asdict(request.config)).items() if value != ran[key]}
    assert differing <= {"out", "report", "gpu.accumulation"} and not request.overrides


def test_typed_keys_do_not_clash_with_what_the_plan_chose(sent):
    name = sent(train={"sample_prompt": "${a"})
    config = compose(TRAIN, [name, "train.epochs=3", "gpu=t4"]).config
    assert (config.train.epochs, config.train.max_steps, config.train.sample_prompt) == (3, None, "${a")
    assert config.gpu == compose(TRAIN, ["gpu=t4"]).config.gpu
    with pytest.raises(UserError, match="experiment would change nothing"):
        compose(TRAIN, [name, "experiment=smoke"])
    with pytest.raises(UserError, match="give run=FOLDER"):
        compose(GENERATE, [name])


def test_a_copy_of_a_runs_config_neither_resumes_nor_overwrites_it(sent, capsys):
    shutil.copy(sent(out="sent", resume="auto", trust=True), "copy.yaml")
    assert train.main(["copy.yaml"]) == 2
    assert (
        "resume in copy.yaml is ignored" in (printed := capsys.readouterr().err) and "holds a run" in printed
    )
    assert not compose(TRAIN, ["copy.yaml"]).config.trust


@pytest.mark.parametrize(
    "values",
    [
        {"callbacks": {"a": "sent.notes.X"}},
        {"loggers": {"a": {"_target_": "sent.notes.X"}}},
        {"optim": {"_target_": "sent.notes.X"}},
    ],
    ids=lambda values: next(iter(values)),
)
def test_code_that_came_with_a_run_needs_trust(sent, values):
    names = [
        sent(**values, trust=True),
        job(yaml.safe_dump(values), "sent/job.yaml"),
        job("defaults: [sent/job]"),
    ]
    for name in names:
        with pytest.raises(UserError, match=r"sent\.notes\.X, whose code came with it.*trust=true"):
            compose(TRAIN, [name])
        assert "sent.notes.X" in str(compose(TRAIN, [name, "trust=true"]).config)
    assert "sent.notes.X" in str(compose(TRAIN, [job(yaml.safe_dump(values))]).config)  # the user's own file


def test_an_upload_target_that_came_with_a_run_waits_for_trust(sent, caplog):
    name = sent(checkpoint={"upload": "store"})
    assert compose(TRAIN, [name]).config.checkpoint.upload is None and "WITHOUT uploading" in caplog.text
    assert compose(TRAIN, [name, "trust=true"]).config.checkpoint.upload == "store"
    assert compose(TRAIN, [name, "checkpoint.upload=mine"]).config.checkpoint.upload == "mine"


@pytest.mark.parametrize(
    ("verb", "text"),
    [
        (EXPORT, "push: a/b"),
        (TRAIN, "resume: store"),
        (TRAIN, "hydra.job.name: a"),
        (GENERATE, "prompt: ${oc.env:PATH}"),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_so_does_whatever_else_could_run_code_or_send_something_away(sent, verb, text):
    with pytest.raises(UserError, match=r"came with a run.*trust=true"):
        compose(verb, [job(text, "sent/job.yaml")])
    assert compose(verb, ["sent/job.yaml", "trust=true"]).overrides
