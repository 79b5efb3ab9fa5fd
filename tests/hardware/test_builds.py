"""Choosing torch's build, with a script in place of the driver's `nvidia-smi`."""

import os
import subprocess
import sys

import pytest
import torch

from gptlab import diagnose, evaluate, export, generate, install, prepare, report
from gptlab.hardware import builds
from tests.support import ROOT, TINY

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the fake driver is a shell script")
OLD_DRIVER, RTX_4090 = "535.183.01, NVIDIA GeForce RTX 3060, 8.6", "580.95.05, NVIDIA GeForce RTX 4090, 8.9"
V100, RTX_5090 = "580.65.06, Tesla V100-SXM2-16GB, 7.0", "590.44, NVIDIA GeForce RTX 5090, 12.0"


@pytest.fixture
def driver(tmp_path, monkeypatch):
    def says(line):
        (script := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{line}'\n")
        script.chmod(0o755)

    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
    return says


def installed(monkeypatch, platform="linux", *, index_in_reach=True):
    """What pip is asked for, in turn."""
    calls = []

    def pip(words, cwd):
        calls.append(next(word for word in words if word.startswith(("torch", ".["))))
        assert "constraints.txt" in words
        return int("--extra-index-url" in words and not index_in_reach)

    with monkeypatch.context() as patch:
        patch.setattr(subprocess, "call", pip)
        patch.setattr(sys, "platform", platform)
        patch.setattr(sys, "base_prefix", "elsewhere")
        assert install.main() == 0
    assert calls[-1] == ".[finetune,export]"
    return calls[:-1]


@pytest.mark.parametrize(
    ("platform", "line", "build"),
    [
        ("linux", OLD_DRIVER, "cu126"),
        ("linux", V100, "cu126"),
        ("linux", "525.105.17, NVIDIA GeForce RTX 3060, 8.6", "cu126"),
        ("linux", "570.86.16, NVIDIA GeForce RTX 5090, 12.0", "cu129"),
        ("linux", "575.57, NVIDIA GeForce RTX 4090, 8.9", "cu126"),
        ("linux", RTX_5090, None),  # the default index has CUDA 13 for Linux
        ("win32", RTX_5090, "cu130"),
        ("win32", "560.94, NVIDIA GeForce RTX 4060, 8.9", "cu126"),
        ("win32", "581.29, NVIDIA GeForce GTX 1080, 6.1", "cu126"),
        ("darwin", RTX_4090, None),
        ("linux", "NVIDIA-SMI has failed because it could not communicate with the NVIDIA driver.", None),
        ("win32", "No devices were found", None),
    ],
)
def test_the_build_follows_the_driver_and_the_card(driver, monkeypatch, platform, line, build):
    driver(line)
    assert installed(monkeypatch, platform) == ([f"torch=={builds.TORCH}+{build}"] if build else [])


@pytest.mark.parametrize(
    ("variables", "card"),
    [
        ({}, "RTX 5090"),
        ({"CUDA_VISIBLE_DEVICES": "1,0"}, "GTX 1080"),
        ({"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, "GTX 1080"),
        ({"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": "1"}, "RTX 5090"),
        ({"CUDA_VISIBLE_DEVICES": "GPU-aa"}, "GTX 1080"),
    ],
)
def test_the_card_is_the_one_that_cuda_takes(driver, monkeypatch, variables, card):
    driver("580.65.06, GTX 1080, 6.1, GPU-aa11\n580.65.06, RTX 5090, 12.0, GPU-bb22")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert builds.find_driver().card == card


def test_without_a_driver_or_pytorchs_index_the_pinned_torch_is_installed(driver, monkeypatch, capsys):
    driver(V100)
    assert installed(monkeypatch, index_in_reach=False) and "could not be had" in capsys.readouterr().err
    monkeypatch.setenv("PATH", "")
    assert (
        not installed(monkeypatch) and f"\ntorch=={builds.TORCH}\n" in (ROOT / "constraints.txt").read_text()
    )


def test_the_installer_needs_no_package():
    subprocess.run([sys.executable, "-S", "-c", "import gptlab.install"], cwd=ROOT, check=True)


@pytest.mark.parametrize(
    ("line", "cuda", "words"),
    [
        (RTX_4090, None, ("has no CUDA", "+cu130")),
        (OLD_DRIVER, "13.0", ("needs driver 580", "+cu126")),
        (V100, "13.0", ("no kernels for the Tesla V100", "+cu126")),
        (RTX_5090, "12.6", ("no kernels", "+cu130")),
        ("575.57, NVIDIA GeForce RTX 5090, 12.0", "13.0", ("needs driver 580", "+cu129")),
        ("575.57, NVIDIA GeForce RTX 5090, 12.0", "12.9", ()),
        ("525.105.17, NVIDIA GeForce RTX 3060, 8.6", "12.6", ()),
        ("525.53, NVIDIA GeForce RTX 3060, 8.6", "12.6", ("too old", "update it to 580")),
        ("470.256.02, NVIDIA GeForce RTX 3060", "12.6", ("too old", "update it to 580")),
        (V100, "12.6", ()),
        (RTX_5090, "13.0", ()),
    ],
)
def test_a_wrong_build_is_named_with_the_command_that_mends_it(driver, line, cuda, words):
    driver(line)
    found = builds.problem(cuda, builds.find_driver())
    assert bool(found) == bool(words) and all(word in found for word in words)


@pytest.mark.slow
@pytest.mark.skipif(
    bool(torch.version.cuda) or sys.platform == "darwin", reason="needs torch for the CPU alone"
)
def test_every_verb_says_why_the_card_is_idle(driver, run_train, text_file, tmp_path, capsys):
    driver(V100)
    run, mend = f"run={run_train('gpu=auto')['run']}", f"pip install torch=={builds.TORCH}+cu126"
    assert mend in "".join(capsys.readouterr())
    for verb, *words in [
        (prepare, f"data.path={text_file}"),
        (diagnose, *TINY, "gpu=auto", f"data.path={text_file}", "measure=false"),
        (generate, run, "max_tokens=1"),
        (evaluate, run),
        (export, run, f"to={tmp_path / 'model'}"),
        (report, run),
    ]:
        assert verb.main(words) == 0 and mend in "".join(capsys.readouterr()), verb
