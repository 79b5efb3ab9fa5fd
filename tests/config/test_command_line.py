import os
import subprocess
import sys

import pytest
import yaml
from hypothesis import example, given
from hypothesis import strategies as st

from gptlab.__main__ import VERBS, main
from gptlab.config.compose import CONF_DIR, EXPORT, FINETUNE, GENERATE, TRAIN, compose
from gptlab.config.reference import render
from gptlab.errors import UserError
from gptlab.units import parse_duration
from tests.support import ROOT


@pytest.mark.slow
@given(st.text(alphabet="ab1 ,='\"\\${}()[]:?*~+é\n\t#", max_size=12))
@example("Hello, world (it's 3=2+1)")
@example("${oc.env:HOME} \\${x} C:\\dir\\")
@example("???")
@example("\\???")
@example("null")
@example("007")
def test_a_prompt_arrives_as_the_shell_gave_it(prompt):
    assert compose(GENERATE, [f"prompt={prompt}"]).config.prompt == prompt


def test_a_path_arrives_as_the_shell_gave_it():
    config = compose(TRAIN, ["data.path=Mes écrits/a=b, [1].txt", "out=2026"]).config
    assert (config.data.path, config.out) == ("Mes écrits/a=b, [1].txt", "2026")


@pytest.mark.quick_cases(9)
@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("train.max_step=5", "Did you mean train.max_steps"),
        ("lr=1", "Did you mean optim.lr"),
        ("+train.speed=5", "Unknown key train.speed"),
        ("gpu=rtx4091", "Did you mean rtx4090"),
        ("experiment=none", "Choices: .*smoke"),
        ("gpu.precision=int4", "auto, fp32, bf16, fp16 or fp8"),
        ("train.max_steps=0", "at least 1"),
        ("train.max_steps=2.5", "whole number"),
        ("train.max_steps=true", "whole number"),
        ("train.max_steps=", "whole number"),
        ("train.seed=99999999999999999999999", "too large"),
        ("optim.lr=nan", "above 0"),
        ("model.dropout=1", "below 1"),
        ("train.max_time=soon", "90s, 20m or 8h"),
        ("train.max_time=0s", "90s, 20m or 8h"),
        ("gpu.batch_size=8,16", "add -m"),
        ("train.seed=(1", "Cannot read"),
        ("train.seed=${nowhere}", "nowhere"),
        ("optim.name=lion", "muon, adamw or adamw8bit"),
        ("+optim.nesterov=true", "Unknown key optim.nesterov"),
        ("+optim._target_=SGD", "module.Class"),
        ("train.max_time=9999999d", "at most 3650d"),
        ("book.txt", "key=value"),
    ],
)
def test_a_mistake_is_named_with_its_remedy(word, message):
    with pytest.raises(UserError, match=message):
        compose(TRAIN, [word])


@pytest.mark.parametrize(
    ("text", "seconds"), [("90s", 90), ("20m", 1200), ("1h30m", 5400), ("1.5H", 5400), (45, 45)]
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


def test_finetune_takes_an_experiment():
    assert compose(FINETUNE, ["experiment=quickstart"]).config.train.max_time == "60s"


def test_a_key_lists_each_of_its_values_once():
    with pytest.raises(UserError) as refusal:
        compose(EXPORT, ["quantize=q9"])
    assert str(refusal.value).count("q4_k_m") == 1 and "q2_k or null" in str(refusal.value)


def test_the_command_line_beats_an_experiment_which_beats_a_group():
    request = compose(TRAIN, ["train.max_steps=1e3", "experiment=smoke", "model=gpt_small"])
    assert (request.config.train.max_steps, request.config.model.n_layer) == (1000, 2)
    assert request.given("train.max_steps") and not request.given("model.n_layer")


def test_each_gpu_file_states_its_four_settings():
    for path in CONF_DIR.glob("gpu/*.yaml"):
        stated = yaml.safe_load(path.read_text(encoding="utf-8"))
        assert {"precision", "batch_size", "accumulation", "compile"} <= set(stated), path
        assert stated["name"] == path.stem


def test_a_users_own_file_needs_only_what_it_changes_and_is_checked(tmp_path, capsys):
    (tmp_path / "gpu").mkdir()
    (tmp_path / "gpu/mine.yaml").write_text("defaults: [8gb, _self_]\nbatch_size: 5\n", encoding="utf-8")
    (tmp_path / "gpu/typo.yaml").write_text("batchsize: 5\n", encoding="utf-8")
    assert main(["train", "--config-dir", str(tmp_path), "gpu=mine", "--cfg", "job"]) == 0
    gpu = yaml.safe_load(capsys.readouterr().out)["gpu"]
    assert (gpu["batch_size"], gpu["memory_gb"], gpu["fallback"]) == (5, 8, True)
    assert main(["train", "--config-dir", str(tmp_path), "gpu=typo"]) == 2
    assert "Did you mean gpu.batch_size" in capsys.readouterr().err


@pytest.mark.parametrize("verb", VERBS)
def test_help_has_examples_and_fits_a_screen(verb, capsys):
    assert main([verb, "--help"]) == 0
    text = capsys.readouterr().out
    assert f"gptlab {verb} " in text and len(text.splitlines()) < 30
    assert max(map(len, text.splitlines())) <= 100


def test_an_unknown_verb_is_a_users_mistake(capsys):
    assert main(["trian"]) == 2
    assert "Did you mean train?" in capsys.readouterr().err


def test_a_mistake_is_reported_without_importing_torch():
    code = "import sys; from gptlab.train import main; print(main(['train.seed=x']), 'torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True).stdout.split() == [
        b"2",
        b"False",
    ]


def test_help_imports_neither_torch_nor_numpy():
    command = [sys.executable, "-X", "importtime", "-m", "gptlab.train", "--help"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "hydra" in imported and not imported & {"torch", "numpy"}


def test_a_t4_offers_15_gib():
    assert compose(TRAIN, ["gpu=t4"]).config.gpu.memory_gb == 15


def test_the_config_reference_is_current():
    assert (ROOT / "docs/config.md").read_text(encoding="utf-8") == render(), "run `make docs`"


def test_an_unreadable_config_folder_is_left_out_with_one_warning(tmp_path, monkeypatch, caplog):
    folder, scandir = tmp_path / "locked", os.scandir

    def guarded(path="."):  # root may read anywhere
        if path == folder:
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setenv("GPTLAB_CONFIG", str(folder))
    monkeypatch.setattr(os, "scandir", guarded)
    assert compose(TRAIN).config == compose(TRAIN).config
    assert caplog.text.count(f"{folder} are not used: Permission denied") == 1
