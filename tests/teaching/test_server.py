"""A teacher behind a server: a mock on loopback, and a real llama-server."""

import logging
import shutil
import threading

import pytest

from gptlab import api, finetune
from gptlab.data.chat.conversations import Conversation, Turn
from gptlab.errors import UserError
from gptlab.exporting import llama_cpp
from gptlab.teaching.replies import Ask
from tests.hf.support import CHATML, QUICK, TURN_END, make_tokenizer, save_base, write_jsonl
from tests.teaching.support import completion, last_turn, rows_in

KEY = "sk-made-up-123"


def asks(*prompts):
    return [Ask(Conversation([Turn("user", str(prompt))]), 16) for prompt in prompts]


@pytest.fixture
def words(tmp_path):
    base = save_base(tmp_path / "base", tokenizer=make_tokenizer(CHATML), end=TURN_END)
    prompts = write_jsonl(tmp_path / "prompts.jsonl", ({"prompt": f"topic {n}"} for n in range(10)))
    return [*QUICK, f"base={base}", f"data.path={prompts}"]


def test_requests_go_in_parallel_after_a_notice_and_none_goes_twice(server, caplog):
    together = threading.Barrier(4, timeout=20)

    def reply(body):
        assert f"Your data now goes to {server.url}" in caplog.text
        together.wait()
        return f"About {last_turn(body)}"

    server.reply = reply
    replies = server.teacher("distill.requests=4").ask(asks(*range(8), 3), "")
    assert [reply.text for reply in replies] == [f"About {n}" for n in (*range(8), 3)]
    assert server.teacher().ask(asks(5), "") == [replies[5]] and len(server.requests) == 8
    assert server.keys == {None} and {body["model"] for body in server.requests} == {"big"}
    server.models, server.reply = ["other"], lambda _: "New"
    assert server.teacher().ask(asks(5), "")[0].text == "New"


def test_a_busy_server_is_asked_again_when_it_says(server, monkeypatch):
    waits, failures = [], [(429, {}, {"Retry-After": 7}), (503, {}, {"Retry-After": 2})]
    monkeypatch.setattr("urllib3.util.retry.time.sleep", waits.append)
    server.reply = lambda _: failures.pop(0) if failures else "Here"
    assert server.teacher().ask(asks(1), "")[0].text == "Here" and [wait for wait in waits if wait >= 1] == [
        7,
        2,
    ]


def test_a_server_that_stops_answering_loses_nothing_that_it_gave(server):
    released = threading.Event()
    server.reply = lambda body: "Here" if int(last_turn(body)) < 3 or released.wait(20) else ""
    with pytest.raises(UserError, match=r"took over 0\.3 s.*distill\.request_seconds"):
        server.teacher("distill.requests=1", "distill.request_seconds=0.3").ask(asks(*range(4)), "")
    released.set()
    server.requests.clear()
    assert len(server.teacher().ask(asks(*range(4)), "")) == 4 and set(map(last_turn, server.requests)) == {
        "3"
    }


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (
            (401, {"error": {"message": f"Wrong key {KEY}"}}),
            r"401 Wrong key \*\*\*\. Check the key in GPTLAB_TEACHER_KEY",
        ),
        ((404, {"error": "model not found"}), "404 model not found. Check finetune.teacher_model"),
        ((400, {"error": "no such option"}), "refuses every prompt: 400 no such option"),
        ((500, {"error": "broken"}), "500 broken. The answers so far are cached"),
        ((307, {}, {"Location": "/elsewhere"}), "If you trust /elsewhere"),
        ((200, "a page"), "gave no chat completion"),
    ],
    ids=range(6),
)
def test_a_failure_gets_its_cause_and_a_remedy(server, monkeypatch, reply, message):
    monkeypatch.setenv("GPTLAB_TEACHER_KEY", f"{KEY}\n")
    server.reply = lambda _: reply
    with pytest.raises(UserError, match=message):
        server.teacher("distill.requests=1").ask(asks(*range(9)), "")
    assert server.keys == {f"Bearer {KEY}"}


def test_a_server_of_several_models_has_to_be_told_which(server):
    server.models = ["small", "big"]
    with pytest.raises(UserError, match=r"has small, big\. Name the teacher with finetune\.teacher_model"):
        server.teacher().ask(asks(1), "")
    server.url = server.url.removesuffix("/v1")
    assert server.teacher("finetune.teacher_model=small").ask(asks(1), "")[0].text == "About 1"


def test_reasoning_is_learned_only_if_asked_for(server):
    server.reply = lambda _: completion("Four.", reasoning_content="2 and 2")
    assert server.teacher().ask(asks(1), "")[0].text == "Four."
    assert (
        server.teacher("distill.reasoning=true").ask(asks(1), "")[0].text
        == "<think>\n2 and 2\n</think>\n\nFour."
    )


@pytest.mark.parametrize(
    ("teacher", "message"),
    [
        (f"http://me:{KEY}@localhost/v1", "no login and no query"),
        (f"http://localhost/v1?key={KEY}", "no login and no query"),
        ("localhost:11434", "Give finetune.teacher=http://localhost:11434"),
        ("file:///models", "is no server's URL"),
    ],
    ids=range(4),
)
def test_a_url_that_cannot_be_used_is_refused_without_showing_its_key(teacher, message, capsys):
    assert finetune.main(["base=x", "data.path=x", f"finetune.teacher={teacher}"]) == 2
    assert message in (said := "".join(capsys.readouterr())) and KEY not in said


@pytest.mark.slow
def test_a_run_learns_only_whole_answers_keeps_no_key_and_is_sent_safely(
    server, words, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("GPTLAB_TEACHER_KEY", KEY)
    odd = {
        "0": completion("Half an", "length"),
        "1": " ",
        "2": (400, {"error": "too long"}),
        "3": f"Key {KEY}",
    }
    server.reply = lambda body: odd.get(last_turn(body)[-1], "A whole answer.")
    run = tmp_path / "run"
    assert finetune.main([*words, f"finetune.teacher={server.url}", "report=true", f"out={run}"]) == 0
    said = "".join(capsys.readouterr())
    assert "the teacher's text, since a server" in said and "400 too long" in said
    assert (
        "answers cut at distill.max_tokens: 1; empty answers: 1; prompts that the teacher refused: 1" in said
    )
    assert [row["answer"] for row in rows_in(run / "teacher_rows.jsonl")] == [
        "Key ***",
        *["A whole answer."] * 6,
    ]
    stored = (path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert KEY not in said and not any(KEY.encode() in content for content in stored)

    sent = shutil.copytree(run, tmp_path / "sent")
    monkeypatch.setenv("GPTLAB_CACHE", str(tmp_path / "another"))
    server.requests.clear()
    assert finetune.main([str(sent / "config.yaml"), f"out={tmp_path / 'again'}"]) == 2
    assert "add trust=true" in capsys.readouterr().err
    assert api.finetune(f"resume={sent}", "train.max_steps=6", "report=false")["steps"] == 6
    assert not server.requests
    assert api.prepare(str(sent / "config.yaml"), "trust=true")["teacher"]["rows"] == 7


def test_a_job_file_sends_nothing_off_the_machine_without_trust(tmp_path, capsys):
    (job := tmp_path / "job.yaml").write_text("base: x\nfinetune:\n  teacher: https://teacher.invalid/v1\n")
    assert finetune.main([str(job)]) == 2 and "would send your data" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp on PATH")
def test_a_real_llama_server_teaches(words, tmp_path, monkeypatch, caplog):
    rows = ({"question": f"topic {n}", "answer": "The cat sees."} for n in range(16))
    learning = [
        f"data.path={write_jsonl(tmp_path / 'a.jsonl', rows)}",
        "finetune.method=full",
        "optim.lr=0.01",
    ]
    taught = api.finetune(*words, *learning, "train.max_steps=25", out=tmp_path / "taught")
    api.export(f"run={taught['run']}", "format=gguf", "check=false", f"to={tmp_path / 'teacher.gguf'}")
    with (
        llama_cpp.serving(tmp_path / "teacher.gguf", "--jinja", slots=2) as served,
        caplog.at_level(logging.INFO),
    ):
        url = f"finetune.teacher={served._address}"
        with pytest.raises(UserError, match=r"401.*Put its key in GPTLAB_TEACHER_KEY"):
            api.prepare(*words, url)
        monkeypatch.setenv("GPTLAB_TEACHER_KEY", served._key)
        with pytest.raises(UserError, match=r"cut at distill\.max_tokens: 10"):
            api.prepare(*words, url, "distill.max_tokens=2")
        api.finetune(*words, url, out=tmp_path / "run")
    assert [row["answer"] for row in rows_in(tmp_path / "run/teacher_rows.jsonl")] == ["The cat sees."] * 10
