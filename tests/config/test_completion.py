import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from gptlab.__main__ import main
from gptlab.config.completion import complete
from gptlab.config.compose import VERBS


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("gptlab tr", ["train"]),
        ("gptlab train train.max_s", ["train.max_steps="]),
        ("gptlab train gpu=rtx408", ["gpu=rtx4080", "gpu=rtx4080s"]),
        ("gptlab export format=g", ["format=gguf", "format=gguf_adapter"]),
        ("gptlab train data.path=bo", []),  # which leaves it to the shell
        ("gptlab generate prompt='Once upon", []),
        ("gptlab nothing ", []),
    ],
)
def test_verbs_keys_and_values_are_completed(line, offered):
    assert complete(line, VERBS) == offered


def test_a_users_own_files_are_offered(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/mine.yaml").touch()
    assert complete(f"gptlab train --config-dir '{tmp_path}' model=m", VERBS) == ["model=mine"]


def test_a_config_folder_that_cannot_be_read_is_passed_over(tmp_path, monkeypatch, capsys):
    def refusing(function):  # root may read anywhere
        def guarded(path=".", *more, **named):
            if str(path).startswith(str(tmp_path / "locked")):
                raise PermissionError(13, "Permission denied")
            return function(path, *more, **named)

        return guarded

    monkeypatch.setenv("GPTLAB_CONFIG", str(tmp_path / "locked"))
    for name in ("stat", "scandir"):
        monkeypatch.setattr(os, name, refusing(getattr(os, name)))
    assert main(["completion", "--line", "gptlab train --config-dir ~nobody-here gpu=t"]) == 0
    assert capsys.readouterr() == ("gpu=t4\n", "")


def test_an_unknown_shell_is_a_mistake(capsys):
    assert main(["completion", "csh"]) == 2
    assert "bash, zsh or fish" in capsys.readouterr().err


@pytest.mark.skipif(not shutil.which("bash") or sys.platform == "win32", reason="needs bash")
def test_bash_takes_the_script_and_replaces_only_the_value():
    script = """eval "$(gptlab completion bash)"; COMP_WORDBREAKS=' ='
    COMP_LINE='gptlab train model=gpt_me'; COMP_POINT=99; _gptlab; echo "${COMPREPLY[@]}" """
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(["bash", "-c", script], env=os.environ | {"PATH": path}, capture_output=True)
    assert done.stdout == b"gpt_medium\n"
