"""What the README, the docs and the notebooks tell users to do."""

import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest
import torch

import gptlab
from gptlab.__main__ import main
from gptlab.config.compose import VERBS, compose
from tests.hf.support import save_base, write_pairs
from tests.support import ROOT, sample_text
from tests.teaching.support import MockServer, as_a_reader, write_depots

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def commands(page):
    """Each as its verb and words, without any redirection."""
    blocks = re.findall(r"```sh\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    found = re.findall(
        r"^(?:python -m gptlab\.|gptlab )(.*)", "".join(blocks).replace("\\\n", ""), re.MULTILINE
    )
    return [shlex.split(line.partition(" > ")[0], comments=True) for line in found]


def snippets(name, heading=None):
    """The Python blocks of a page under docs/, or of one of its sections."""
    text = (ROOT / "docs" / name).read_text(encoding="utf-8")
    if heading:
        text = text.partition(f"# {heading}\n")[2].partition("\n##")[0]
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for target in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text(encoding="utf-8")):
        name, _, anchor = target.partition("#")
        path = page.parent / name if name else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            anchors = {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
            assert anchor in anchors, target


@pytest.mark.slow
def test_every_command_in_the_manual_has_valid_keys(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "tests/fixtures/format-2-dpo/run", "outputs/mail")
    job = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/jobs.md").read_text(encoding="utf-8"), re.DOTALL)[0]
    (tmp_path / "job.yaml").write_text(job, encoding="utf-8")
    verbs, checked = {verb.name: verb for verb in VERBS}, 0
    for name, *words in (command for page in PAGES for command in commands(page)):
        if name in verbs and not any(word.startswith("-") or word.endswith("=mine") for word in words):
            compose(verbs[name], words)
            checked += 1
    assert checked > 30


@pytest.mark.slow
def test_the_lightning_pages_snippets_run_in_order(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "book.txt").write_text(sample_text(), encoding="utf-8")
    write_pairs(tmp_path / "chat.jsonl")
    save_base(tmp_path / "HuggingFaceTB/SmolLM2-135M")  # a folder comes before the Hub's model of that name
    tiny, names = '"model.n_layer=1", "model.d_model=32", "train.seq_len=16"', {}
    for code in snippets("lightning.md"):
        exec(code.replace('"model=gpt_nano"', tiny), names)

    steps = {
        name: value.counters.step for name, value in names.items() if isinstance(value, gptlab.LanguageModule)
    }
    assert steps == dict.fromkeys(("module", "tuned", "resumed", "logged", "with_sgd"), 30) | {
        "first": 12,
        "loaded": 12,
    }
    if names["module"].plan.hardware.kind == "cpu":
        torch.testing.assert_close(
            names["resumed"].state_dict(), names["module"].state_dict(), rtol=0, atol=0
        )
    assert names["with_sgd"].optimizer.inner.defaults["nesterov"]
    heading = next(tmp_path.glob("logs/*/*/metrics.csv")).read_text(encoding="utf-8").partition("\n")[0]
    assert all(key in heading for key in ("train_loss", "val_loss", "/matrices", "/others"))


@pytest.mark.slow
def test_the_readmes_commands_run_in_order_in_a_short_form(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "books").mkdir()
    for seed in range(3):
        (tmp_path / f"books/{seed}.txt").write_text(
            "Once upon a time\n" + sample_text(400, seed), encoding="utf-8"
        )
    write_pairs(tmp_path / "chat.jsonl")
    for name, numbers in (("train", range(8)), ("test", [8]), ("new", [9])):
        rows = "".join(f"Where is parcel {number}?,shipping,low,{number}\n" for number in numbers)
        (tmp_path / f"{name}.csv").write_text(f"email,category,urgency,order_id\n{rows}", encoding="utf-8")
    sums = "".join(f"What is {number} + 1?,{number + 1}\n" for number in range(8))
    (tmp_path / "sums.csv").write_text(f"question,answer\n{sums}", encoding="utf-8")
    (tmp_path / "handbook").mkdir()
    write_depots(tmp_path / "handbook/depots.md", 2)
    tiny = [
        "model.n_layer=1",
        "model.d_model=32",
        "train.seq_len=16",
        "train.max_steps=4",
        "data.max_tokens=50000",
    ]
    short = {
        "diagnose": ["measure=false"],
        "train": [*tiny, "train.sample_tokens=5"],
        "finetune": [f"base={save_base(tmp_path / 'base')}", "train.max_steps=2", "train.sample_tokens=2"],
    }
    listed = commands(ROOT / "README.md")
    assert {"diagnose", "train", "generate", "export", "finetune"} <= {verb for verb, *_ in listed}
    with MockServer() as teacher:
        teacher.reply = as_a_reader
        short_for_a_key = {
            "finetune.reward=number": "grpo.max_tokens=4",
            "finetune.task=documents": f"finetune.teacher={teacher.url}",
        }
        for verb, *words in listed:
            words += [short_for_a_key[word] for word in words if word in short_for_a_key]
            resuming = any(word.startswith("resume=") for word in words)
            assert main([verb, *words, *([] if resuming else short.get(verb, []))]) == 0, words


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(path.name for path in (ROOT / "notebooks").glob("*.ipynb")))
@pytest.mark.usefixtures("forked_children")
def test_a_notebook_runs(name, tmp_path):
    shutil.copy(ROOT / "notebooks" / name, tmp_path)
    base = {"BASE": str(save_base(tmp_path / "base")), "IPYTHONDIR": str(tmp_path)}
    command = [sys.executable, "-m", "pytest", "--nbmake", "--nbmake-timeout=600", name]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | base, capture_output=True, encoding="utf-8")
    assert done.returncode == 0 and "1 passed" in done.stdout, done.stdout[-3000:]
