import json
import shutil
from pathlib import Path

import pytest

from gptlab.data.chat.conversations import Call, Turn
from gptlab.data.chat.tokenizer import Chat
from gptlab.engine.generation import Sampling
from gptlab.errors import UserError
from gptlab.exporting import export as exporting
from gptlab.exporting import llama_cpp, ollama, programs
from gptlab.exporting.frame import Frame, conversation, example_tool, rendered
from gptlab.exporting.modelfile import modelfile
from gptlab.exporting.shipped import Shipped
from gptlab.inference.api import load_run
from gptlab.runs.folder import RunFolder
from tests.hf.support import CHATML, TEMPLATES, TURN_END, make_tokenizer, save_base, write_jsonl

needs_servers = pytest.mark.skipif(
    not (shutil.which("ollama") and shutil.which("llama-server")), reason="needs Ollama and llama.cpp on PATH"
)
# As Mistral's do, it has the tools and the system prompt at the last question, and calls in a list.
TOOLS_LAST = (
    "{% set asked = messages | selectattr('role', 'eq', 'user') | list %}{% for m in messages %}"
    "{% if m.role == 'user' %}{% if tools and m == asked[-1] %}[TOOLS]{{ tools | tojson }}{% endif %}[Q]"
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}|{% endif %}"
    "{{ m.content }}[/Q]"
    "{% elif m.tool_calls %}[CALLS]{{ m.tool_calls | map(attribute='function') | list | tojson }}<|im_end|>"
    "{% elif m.role == 'tool' %}[R]{{ m.content }}[/R]"
    "{% elif m.role == 'assistant' %}{{ m.content }}<|im_end|>{% endif %}{% endfor %}"
)
WITH_TOOLS = ("llama3_1", "llama3_2", "qwen2_5", "qwen3", "tools_last")
WITH_OTHER_CALLS = ("qwen3_5_think", "qwen3_5_nothink", "lfm2", "lfm2_2_5")  # which are not JSON
REAL = (
    *(*WITH_TOOLS, "llama3", "gemma", "gemma3", "mistral", "mistral_v2"),
    *("mistral_v3", "phi3", "phi3_5", "phi4", "phi4_mini", "smollm2"),
    *WITH_OTHER_CALLS,
)
TURNS = [" Who {{ .Prompt }}?\n", "Zoë  ", "\tAnd then? é", "A dog.", "Why?"]
SYSTEMS = [
    'Say "no", é\n\n\t{{ .Prompt }} \\n\nPARAMETER seed 1',
    'End """\nPARAMETER seed 1\nSYSTEM """ \x1b\u200b"',
]
WATER = {
    "type": "function",
    "function": {
        "name": "water",
        "description": 'Waters: a "bed", é <if> dry & {bare} \\',
        "parameters": {
            "type": "object",
            "properties": {
                "plant": {"type": "string", "enum": ["mint", "dill"]},
                "litres": {"type": "integer"},
            },
            "required": ["plant", "litres"],
        },
    },
}


def shipped_with(name, system=None):
    made_up = {"chatml": CHATML, "tools_last": TOOLS_LAST}
    source = made_up.get(name) or (TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")
    tokenizer = make_tokenizer(source, adds_start=True)
    chat = Chat.choose(tokenizer, [tokenizer.eos_token_id], "model").with_defaults(system, thinking=False)
    return Shipped(chat, False, 0.8)


def turns_of(texts, system=None):
    turns = [Turn("assistant" if n % 2 else "user", text) for n, text in enumerate(texts)]
    return [Turn("system", system), *turns] if system else turns


def messages(turns):
    return [
        {"role": turn.role, "content": turn.text}
        | ({"tool_calls": [{"function": call._asdict()} for call in turn.calls]} if turn.calls else {})
        for turn in turns
    ]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with ollama.serving(tmp_path_factory.mktemp("ollama")) as server:
        yield server


@pytest.mark.parametrize("name", REAL)
def test_the_frame_of_a_real_template_gives_its_prompts(name, caplog):
    shipped = shipped_with(name, "Be kind.")
    frame = Frame.of(shipped)
    assert frame.default_system == "Be kind."
    for count in (1, 3, 5):
        for system in (None, "Be brief."):
            turns = turns_of([text.strip() for text in TURNS[:count]], system)
            assert frame.prompt(turns) == shipped.chat.render(messages(turns))
    written = modelfile("m.gguf", shipped, 64)
    assert 'SYSTEM """Be kind."""' in written and (".Tools" in written) == (name in WITH_TOOLS)
    assert not caplog.text or name in WITH_OTHER_CALLS


@pytest.mark.parametrize(
    "source",
    [
        CHATML.replace("{{ m.role }}", "{{ m.role }} {{ loop.index }}"),
        CHATML.replace("{{ m.content }}", "{{ m.content | tojson }}"),
    ],
)
def test_a_template_that_ollama_cannot_follow_is_refused_and_served_as_gguf(
    source, run_finetune, run_export, tmp_path
):
    with pytest.raises(UserError, match="format=gguf"):
        modelfile("m.gguf", Shipped(Chat(make_tokenizer(source), ""), False, 0.8), 64)
    base = save_base(tmp_path / "base", tokenizer=make_tokenizer(source), end=TURN_END)
    assert run_export(run_finetune(f"base={base}")["run"], "format=gguf")["files"] == ["export.gguf"]


def test_tools_that_are_not_called_in_json_are_left_to_the_files_own_template(caplog):
    assert ".Tools" not in modelfile("m.gguf", shipped_with("qwen3_5_nothink"), 64)
    assert "tools need Ollama 0.30" in caplog.text


@needs_servers
@pytest.mark.slow
@pytest.mark.xdist_group("ollama")
def test_ollama_renders_real_templates_tools_and_any_system_prompt_as_training_did(
    served, run_finetune, run_export, tmp_path
):
    base = save_base(tmp_path / "base", max_position_embeddings=8192)
    folder = Path(run_export(run_finetune(f"base={base}")["run"], "format=ollama", "check=false")["to"])
    call = Call("water", {"litres": 2, "plant": 'a "<b>", é: {}'})
    round_trip = [
        Turn("user", "Go."),
        Turn("assistant", "", calls=(call,)),
        Turn("tool", 'Said: "ok"', answers=call),
    ]
    for name, default in [
        *((name, None) for name in REAL),
        *(("chatml", system) for system in SYSTEMS),
        ("mistral_v3", "Hi."),
    ]:
        shipped = shipped_with(name, default)
        (folder / "Modelfile").write_text(modelfile("model.gguf", shipped, 8192), encoding="utf-8")
        served.create("frames", folder / "Modelfile")
        assert "seed" not in served.ask("/api/show", model="frames")["parameters"]
        chats = [
            (turns_of(TURNS[:count], system), None) for count in (1, 5) for system in (None, " Be brief.\n")
        ]
        if name in WITH_TOOLS:
            more = [conversation(pattern) for pattern in ("Q", "SQCRAQ", "QTRCR", "QDRR")]
            chats += [(turns, [WATER, example_tool("find")]) for turns in (round_trip, *more)]
        for turns, tools in chats:
            if expected := rendered(shipped, turns, tools):  # Llama takes one call at a time
                request = {"messages": messages(turns), "tools": tools, "_debug_render_only": True}
                reply = served.ask("/api/chat", model="frames", stream=False, **request)
                assert "<s>" + reply["_debug_info"]["rendered_template"] == expected, name


@needs_servers
@pytest.mark.slow
@pytest.mark.xdist_group("ollama")
@pytest.mark.parametrize("template", [None, CHATML], ids=["plain", "chatml"])
def test_ollama_and_llama_cpp_give_the_runs_answers_over_two_turns(
    served, run_finetune, run_export, tmp_path, template
):
    tokenizer = make_tokenizer(template, adds_start=not template)
    tokenizer.add_tokens(["<|sun|>"], special_tokens=True)
    facts = {"Who sees?": "<|sun|> The cat.", "And then?": "A dog."}
    base = save_base(tmp_path / "base", tokenizer=tokenizer, **{"end": TURN_END} if template else {})
    chat = messages(turns_of([text for pair in facts.items() for text in pair]))
    rows = write_jsonl(tmp_path / "chat.jsonl", [{"messages": chat}] * 8)
    words = [
        f"base={base}",
        f"data.path={rows}",
        "finetune.method=full",
        "optim.lr=0.003",
        "train.max_steps=40",
    ]
    if template:
        words.append("finetune.system=You keep a shed.")
    run = run_finetune(*words, "data.val_fraction=0")["run"]
    result, model = run_export(run, "format=ollama"), load_run(RunFolder(Path(run)))
    assert result["files"] == ["Modelfile", "README.md", "model.gguf"] and "WARNING" not in result["printed"]
    assert result["check"]["same_answers"] == result["check"]["answers"]
    assert result["commands"] == [f"ollama create export -f {result['to']}/Modelfile", "ollama run export"]
    served.create("export", Path(result["to"], "Modelfile"))
    texts = []
    with llama_cpp.serving(Path(result["to"], "model.gguf"), *llama_cpp.server_options(256)) as server:
        for question, learned in facts.items():
            ids = model.prompter.conversation_ids(turns := messages(turns_of([*texts, question])))
            (ours,) = model.continue_all([ids], Sampling(max_tokens=20, temperature=0))
            for other in (served, server):  # with no temperature, since these answers are labels
                reply = other.ask("/v1/chat/completions", model="export", messages=turns, max_tokens=20)
                assert reply["choices"][0]["message"]["content"] == ours.text == learned
                assert reply["usage"]["prompt_tokens"] == len(ids)
            texts += [question, learned]


@needs_servers
@pytest.mark.slow
@pytest.mark.xdist_group("ollama")
def test_a_run_with_tools_makes_its_calls_in_both_servers(
    served, with_ollama, run_finetune, run_export, tmp_path
):
    source = (TEMPLATES / "qwen2_5.jinja").read_text(encoding="utf-8")
    words = ['{"name": "water", "arguments": {"plant": "mint", "litres": 2}}', "<tool_call>", "</tool_call>"]
    (tokenizer := make_tokenizer(source)).add_tokens(words)
    base = save_base(tmp_path / "base", tokenizer=tokenizer, end=TURN_END, max_position_embeddings=1024)
    asked, arguments = {"role": "user", "content": "See to the mint."}, {"plant": "mint", "litres": 2}
    calling = {"role": "assistant", "tool_calls": [{"function": {"name": "water", "arguments": arguments}}]}
    rows = write_jsonl(tmp_path / "calls.jsonl", [{"tools": [WATER], "messages": [asked, calling]}])
    keys = ["finetune.method=full", "optim.lr=0.003", "train.max_steps=25", "data.val_fraction=0"]
    result = run_export(run_finetune(f"base={base}", f"data.path={rows}", *keys)["run"], "format=ollama")
    assert result["check"]["same_answers"] == result["check"]["ollama"]["same_answers"] == 1
    served.create("calls", Path(result["to"], "Modelfile"))
    reply = served.ask("/v1/chat/completions", model="calls", messages=[asked], tools=[WATER])
    (call,) = reply["choices"][0]["message"]["tool_calls"]
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == ("water", arguments)


@needs_servers
@pytest.mark.slow
def test_the_check_asks_a_private_ollama_and_refuses_a_modelfile_that_prompts_otherwise(
    with_ollama, run_finetune, run_export, tmp_path, monkeypatch
):
    run, find = run_finetune()["run"], programs.find
    monkeypatch.setenv("OLLAMA_HOST", f"127.0.0.1:{programs.free_port()}")  # where nothing answers
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "users-store"))
    monkeypatch.setattr(programs, "find", lambda name: None if name == "llama-server" else find(name))
    with monkeypatch.context() as patch:
        patch.setattr(exporting, "modelfile", lambda *given: modelfile(*given).replace("User:", "Human:"))
        assert "Ollama prompts the model with 'Human:" in run_export(run, "format=ollama", status=1)
    assert run_export(run, "format=ollama")["check"]["ollama"]["answers"] == 16
    assert sorted(path.name for path in tmp_path.iterdir()) == ["export", "tuned-0"]
