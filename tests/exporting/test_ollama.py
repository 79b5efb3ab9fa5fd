import json
import os
import shlex
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import pytest

from gptlab.data.chat import Chat
from gptlab.exporting import llama_cpp, ollama
from gptlab.inference.api import load_run
from gptlab.model.generation import Sampling
from gptlab.runs.folder import RunFolder
from tests.hf.support import CHATML, TEMPLATES, TURN_END, make_tokenizer, save_base, write_jsonl

needs_ollama = pytest.mark.skipif(not shutil.which("ollama"), reason="needs Ollama on PATH")
REAL = (
    *("llama3", "llama3_1", "llama3_2", "qwen2_5", "qwen3", "gemma", "gemma3", "mistral", "mistral_v2"),
    *("mistral_v3", "phi3", "phi3_5", "phi4", "phi4_mini", "smollm2"),
)
TURNS = [" Who {{ .Prompt }}?\n", "Zoë  ", "\tAnd then? é", "A dog.", "Why?"]
SYSTEMS = [
    'Say "no", é\n\n\t{{ .Prompt }} \\n\nPARAMETER seed 1',
    'End """\nPARAMETER seed 1\nSYSTEM """ \x1b\u200b"',
]


def chat_for(name, system=None):
    source = CHATML if name == "chatml" else (TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")
    tokenizer = make_tokenizer(source, adds_start=True)
    return Chat.choose(tokenizer, [tokenizer.eos_token_id], "model").with_defaults(system, thinking=False)


def messages(texts, system=None):
    turns = [{"role": "assistant" if n % 2 else "user", "content": own} for n, own in enumerate(texts)]
    return [{"role": "system", "content": system}] * bool(system) + turns


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A server of its own, with `run` for a command and `ask` for a request."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{probe.getsockname()[1]}"
    home = str(tmp_path_factory.mktemp("ollama"))
    variables = os.environ | {
        "OLLAMA_HOST": host,
        "HOME": home,
        "OLLAMA_MODELS": home,
        "OLLAMA_NO_CLOUD": "1",
    }
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    class Served:
        def run(self, command):
            done = subprocess.run(shlex.split(command), env=variables, capture_output=True, timeout=120)
            assert done.returncode == 0, done.stderr[-2000:]

        def ask(self, path, **body):
            with opener.open(
                f"http://{host}{path}", json.dumps(body).encode() if body else None, 120
            ) as reply:
                return json.load(reply)

    with subprocess.Popen(
        ["ollama", "serve"], env=variables, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as server:
        try:
            for _ in range(600):
                with suppress(OSError):
                    Served().ask("/api/version")
                    break
                time.sleep(0.1)
            yield Served()
        finally:
            server.terminate()


@pytest.mark.parametrize("name", REAL)
def test_the_frame_of_a_real_template_gives_its_prompts(name, caplog):
    chat = chat_for(name, "Be kind.")
    frame = ollama.Frame.of(chat)
    assert frame.default_system == "Be kind."
    for count in (1, 3, 5):
        for system in (None, "Be brief."):
            texts = [own.strip() for own in TURNS[:count]]
            assert frame.prompt(texts, system) == chat.render(messages(texts, system))
    assert 'SYSTEM """Be kind."""' in ollama.modelfile("m.gguf", chat, 64, plain=False)
    assert "chat of several" not in caplog.text and ("tools" in caplog.text) == chat.template.shows_tools


@pytest.mark.parametrize(
    ("source", "case"),
    [
        (CHATML.replace("{{ m.role }}", "{{ m.role }} {{ loop.index }}"), "a chat of several turns"),
        (CHATML.replace("{{ m.content }}", "{{ m.content | tojson }}"), "any chat"),
    ],
)
def test_a_template_that_ollama_cannot_follow_is_named(source, case, caplog):
    ollama.modelfile("m.gguf", Chat(make_tokenizer(source), ""), 64, plain=False)
    assert f"may differ from training's with {case}" in caplog.text


@needs_ollama
@pytest.mark.slow
@pytest.mark.xdist_group("ollama")
def test_ollama_renders_real_templates_and_any_system_prompt_as_training_did(
    served, run_finetune, run_export, tmp_path
):
    base = save_base(tmp_path / "base", max_position_embeddings=4096)
    folder = Path(run_export(run_finetune(f"base={base}")["run"], "format=ollama", "check=false")["to"])
    for name, default in [
        *((own, None) for own in REAL),
        *(("chatml", own) for own in SYSTEMS),
        ("mistral_v3", "Hi."),
    ]:
        chat = chat_for(name, default)
        (folder / "Modelfile").write_text(
            ollama.modelfile("model.gguf", chat, 4096, plain=False), encoding="utf-8"
        )
        served.run(f"ollama create frames -f {folder / 'Modelfile'}")
        assert "seed" not in served.ask("/api/show", model="frames")["parameters"]
        for turns in (
            messages(TURNS[:count], system) for count in (1, 5) for system in (None, " Be brief.\n")
        ):
            reply = served.ask(
                "/api/chat", model="frames", messages=turns, stream=False, _debug_render_only=True
            )
            assert "<s>" + reply["_debug_info"]["rendered_template"] == chat.render(turns), name


@needs_ollama
@pytest.mark.slow
@pytest.mark.xdist_group("ollama")
@pytest.mark.parametrize("template", [None, CHATML], ids=["plain", "chatml"])
def test_ollama_and_llama_cpp_give_the_runs_answers_over_two_turns(
    served, run_finetune, run_export, tmp_path, template
):
    tokenizer, facts = (
        make_tokenizer(template, adds_start=not template),
        {"Who sees?": "The cat.", "And then?": "A dog."},
    )
    base = save_base(tmp_path / "base", tokenizer=tokenizer, **{"end": TURN_END} if template else {})
    rows = write_jsonl(
        tmp_path / "chat.jsonl", [{"messages": messages([t for pair in facts.items() for t in pair])}] * 8
    )
    words = [
        f"base={base}",
        f"data.path={rows}",
        "finetune.method=full",
        "optim.lr=0.003",
        "train.max_steps=40",
    ]
    run = run_finetune(*words, "data.val_fraction=0", *["finetune.system=You keep a shed."] * bool(template))[
        "run"
    ]
    result, model = run_export(run, "format=ollama"), load_run(RunFolder(Path(run)))
    assert result["files"] == ["Modelfile", "README.md", "model.gguf"] and "WARNING" not in result["printed"]
    assert (
        result["check"]["same_answers"] == result["check"]["answers"]
        and result["commands"][1] == "ollama run export"
    )
    served.run(result["commands"][0])
    texts = []
    with llama_cpp.serving(Path(result["to"], "model.gguf"), 256) as server:
        for question, learned in facts.items():
            ids = model.prompter.conversation_ids(turns := messages([*texts, question]))
            (ours,) = model.continue_all([ids], Sampling(max_tokens=20, temperature=0))
            for other in (served, server):
                reply = other.ask(
                    "/v1/chat/completions", model="export", messages=turns, temperature=0, max_tokens=20
                )
                assert reply["choices"][0]["message"]["content"] == ours.text == learned
                assert reply["usage"]["prompt_tokens"] == len(ids)
            texts += [question, learned]
