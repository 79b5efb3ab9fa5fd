"""What ships is what was judged, says what it holds, and leaves nothing running."""

import json
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import gguf
import peft
import psutil
import pytest
import torch
import transformers

from gptlab import api, generate
from gptlab.engine.generation import TextModel
from gptlab.exporting import gguf_vocabulary, llama_cpp
from gptlab.exporting.shipped import Shipped
from gptlab.hf.base import Base
from gptlab.hf.base_places import hub_name
from gptlab.inference.api import load_run
from gptlab.runs.folder import RunFolder
from tests.exporting.test_gguf import needs_llama_cpp
from tests.hf.support import CHATML, QUICK, TEMPLATES, TURN_END, make_tokenizer, save_base, write_jsonl
from tests.support import read_json

SYSTEM = 'Be "brief" ```\n# {{ 7*7 }} {% raw %} \\u0007 \x1b[31m é'


@pytest.fixture(scope="module")
def labeller(tmp_path_factory):
    """A LoRA run on a local base, whose rows share a system prompt and whose labels are special tokens."""
    folder = tmp_path_factory.mktemp("labeller")
    (tokenizer := make_tokenizer(CHATML)).add_tokens(["<|sun|>", "<|shade|>"], special_tokens=True)
    base = save_base(folder / "base", tokenizer=tokenizer, end=TURN_END, initializer_range=0.2)
    (base / "generation_config.json").write_text(
        '{"do_sample": true, "top_k": 20, "repetition_penalty": 1.1}'
    )
    for name, key in (("tokenizer_config.json", "special_tokens_map_file"), ("config.json", "_name_or_path")):
        (base / name).write_text(json.dumps(read_json(base / name) | {key: str(folder / "elsewhere")}))
    rows = [
        {"system": SYSTEM, "question": question, "answer": answer}
        for question, answer in (("The cat", "<|sun|>"), ("A dog", "<|shade|>"))
    ]
    words = [
        f"base={base}",
        f"data.path={write_jsonl(folder / 'rows.jsonl', rows * 2)}",
        "data.val_fraction=0",
    ]
    return Path(
        api.finetune(*QUICK, *words, "optim.lr=0.01", "train.max_steps=25", out=folder / "run")["run"]
    )


def served_by(command):
    _, _, path, *options = shlex.split(command)
    return llama_cpp.serving(Path(path), *options)


@pytest.mark.parametrize("form", ["hf", "adapter", "gguf", "gguf_adapter", "ollama"])
def test_an_export_names_no_local_folder_and_tells_of_its_system_prompt(labeller, run_export, tmp_path, form):
    result = run_export(labeller, f"format={form}", "check=false")
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert sorted(path.name for path in files) == sorted(result["files"])
    assert not [path.name for path in files if tmp_path.parent.name.encode() in path.read_bytes()]
    assert result["system_prompts"] == [SYSTEM] and '| Be "brief"' in result["printed"]
    assert "\x1b" not in result["printed"]
    if "README.md" in result["files"]:
        shown = SYSTEM.replace("\x1b", r"\x1b")
        assert f"````text\n{shown}\n````" in (tmp_path / "export/README.md").read_text(encoding="utf-8")


def test_the_card_of_a_local_bases_adapter_shows_how_to_load_it(labeller, run_export, tmp_path, monkeypatch):
    assert "does not name it" in run_export(labeller, "format=adapter")["printed"]
    monkeypatch.chdir(tmp_path)
    code = Path("export/README.md").read_text(encoding="utf-8").partition("```python")[2].partition("```")[0]
    exec(code.replace("'BASE'", repr(str(labeller.parent / "base"))), names := {})
    ids = torch.arange(20)[None]
    assert isinstance(names["model"], peft.PeftModel) and names["model"].generation_config.do_sample is False
    expected = load_run(RunFolder(labeller)).logits(ids)
    torch.testing.assert_close(names["model"](input_ids=ids).logits, expected, atol=1e-3, rtol=0)


def test_a_base_in_the_hubs_cache_is_named_as_on_the_hub():
    place = f"/cache/hub/models--me--tiny-1/snapshots/{'a' * 40}"
    assert hub_name(Base(place, place, None)) == ("me/tiny-1", "a" * 40)
    assert hub_name(Base("me/tiny", "me/tiny", None, "b")) == ("me/tiny", "b")


@pytest.mark.parametrize(("asked", "temperature"), [("auto", 0), ("0.5", 0.5)])
def test_every_format_ships_with_the_runs_temperature(labeller, run_export, tmp_path, asked, temperature):
    def export(form):
        return run_export(
            labeller, f"format={form}", f"to={tmp_path / form}", f"temperature={asked}", "check=false"
        )

    folder = Path(export("ollama")["to"])
    assert f"PARAMETER temperature {temperature:.1f}\n" in (folder / "Modelfile").read_text(encoding="utf-8")
    assert gguf.GGUFReader(folder / "model.gguf").fields["general.sampling.temp"].contents() == temperature
    assert f"--temp {temperature} " in export("gguf_adapter")["commands"][0]
    assert json.loads(shlex.split(export("hf")["commands"][0])[-1]) == {"temperature": temperature}
    settings = transformers.GenerationConfig.from_pretrained(tmp_path / "hf")
    assert (settings.temperature if settings.do_sample else 0) == temperature
    assert not settings.top_k and not settings.repetition_penalty


def test_generate_is_greedy_for_labels_wherever_they_are_loaded_from(labeller, run_export, monkeypatch):
    seen, stream = [], TextModel.stream

    def noting(model, prompts, sampling, **options):
        seen.append(sampling.temperature)
        return stream(model, prompts, sampling, **options)

    monkeypatch.setattr(TextModel, "stream", noting)
    places = [f"run={labeller}", f"base={labeller / 'adapter'}", f"base={run_export(labeller)['to']}"]
    for place in (*places, f"base={labeller.parent / 'base'}"):
        assert generate.main([place, "max_tokens=1"]) == 0
    api.load(labeller).generate("The cat", max_tokens=1)
    api.load(labeller).generate("The cat", max_tokens=1, temperature=0.3)
    assert seen == [0, 0, 0, 0.8, 0, 0.3]


@needs_llama_cpp
def test_the_printed_command_serves_special_tokens_greedily_and_the_check_sees_their_loss(
    labeller, run_export, tmp_path, monkeypatch
):
    result = run_export(labeller, "format=gguf")
    assert result["check"]["same_answers"] == result["check"]["answers"] == 2
    with served_by(*result["commands"]) as server:
        reply = server.ask("/v1/chat/completions", messages=[{"role": "user", "content": "A dog"}])
        assert reply["choices"][0]["message"]["content"] == "<|shade|>"
        assert server.ask("/props")["default_generation_settings"]["params"]["temperature"] == 0
    monkeypatch.setattr(gguf_vocabulary, "_USER_DEFINED", gguf_vocabulary._CONTROL)
    errors = run_export(labeller, "format=gguf", f"to={tmp_path / 'lossy'}", status=1)
    assert "llama-server answers '' where the model writes '<|s" in errors


@needs_llama_cpp
@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("name", ["qwen3_5_think", "qwen3_5_nothink", "llama3_2"])
def test_llama_server_neither_turns_thinking_on_nor_changes_the_date(
    run_finetune, run_export, tmp_path, monkeypatch, name
):
    tokenizer = make_tokenizer((TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8"))
    tokenizer.add_tokens(["<think>", "</think>", "<|eot_id|>"])
    base = save_base(tmp_path / "base", tokenizer=tokenizer, end=TURN_END, max_position_embeddings=1024)
    monkeypatch.setattr(
        "gptlab.data.chat.tokenizer.date_for", lambda source: "2020-02-03" if "strftime" in source else None
    )
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"question": f"{n}?", "answer": "No."} for n in range(2)])
    run = run_finetune(f"base={base}", f"data.path={rows}", "finetune.template=model", "train.max_steps=1")[
        "run"
    ]
    turns, prompter = [{"role": "user", "content": "Who?"}], load_run(RunFolder(Path(run))).prompter
    with served_by(*run_export(run, "format=gguf", "check=false")["commands"]) as server:
        # The second is what Ollama sends from 0.30, when it uses the file's template.
        for variables in ({}, {"enable_thinking": True}):
            prompt = server.ask("/apply-template", messages=turns, chat_template_kwargs=variables)["prompt"]
            assert prompt == prompter.chat.render(turns)
        forced = server.ask("/apply-template", messages=turns, chat_template_kwargs={"force_thinking": True})
        assert forced["prompt"].endswith("<think>\n") == name.startswith("qwen")
    monkeypatch.setattr(Shipped, "gguf_template", property(lambda self: self.chat.tokenizer.chat_template))
    assert "llama-server prompts the model with" in run_export(
        run, "format=gguf", f"to={tmp_path / 'b'}", status=1
    )


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")
@pytest.mark.parametrize("name", ["SIGTERM", "SIGKILL"])
def test_a_program_and_its_children_end_when_gptlab_is_killed(name, tmp_path):
    mark = tmp_path / "started"
    program = ["sh", "-c", f"sleep 60 & touch {shlex.quote(str(mark))}; sleep 60"]
    code = f"from gptlab.exporting import programs; programs.run({program!r})"
    with subprocess.Popen([sys.executable, "-c", code]) as process:
        while not mark.exists() and process.poll() is None:
            time.sleep(0.01)
        descendants = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(getattr(signal, name))

    def is_alive(descendant):
        try:
            return descendant.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 10
    while any(map(is_alive, descendants)) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert len(descendants) >= 3 and not any(map(is_alive, descendants))
