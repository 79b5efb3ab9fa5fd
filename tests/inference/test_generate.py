import io
import json
import shutil

import pytest

import gptlab
from gptlab import generate
from gptlab.engine.decoder import CachedDecoder
from gptlab.errors import UserError
from tests.support import read_json


@pytest.fixture
def sample(trained_run, capsys):
    def sample(*words, run=trained_run, status=0):
        capsys.readouterr()
        assert generate.main([f"run={run}", "max_tokens=50", "json=true", *words]) == status
        captured = capsys.readouterr()
        return captured.err if status else json.loads(captured.out)

    return sample


def test_a_seed_repeats_the_text_and_json_holds_the_continuation_alone(sample):
    first, again, other = (sample("prompt=The cat", f"seed={seed}") for seed in (1, 1, 2))
    assert first["text"] == again["text"] != other["text"]
    assert (len(first["text"]), len(first["token_ids"]), first["stop"]) == (50, 50, "length")
    assert sample("temperature=3")["text"] != sample("temperature=3")["text"]


def test_a_moved_run_needs_neither_its_data_nor_the_cache(sample, trained_run, tmp_path, monkeypatch):
    monkeypatch.setenv("GPTLAB_CACHE", str(tmp_path / "empty"))
    moved = shutil.copytree(trained_run, tmp_path / "it's moved, =1")
    assert sample("temperature=0", run=moved)["text"] == sample("temperature=0")["text"]


def test_mistakes_get_a_remedy(sample, trained_run, tmp_path):
    assert "does not exist" in sample(run=tmp_path / "nowhere", status=2)
    assert f"Try run={trained_run}" in sample(run=trained_run.parent, status=2)
    assert "'¿'" in sample("prompt=¿", status=2)
    damaged = shutil.copytree(trained_run, tmp_path / "damaged")
    for path in damaged.glob("checkpoints/*.ckpt"):
        path.write_bytes(path.read_bytes()[:1000])
    assert "damaged" in sample(run=damaged, status=2)


def test_stop_strings_end_the_text_and_the_streamed_text_is_the_result(sample, trained_run, capsys):
    whole = sample("prompt=The cat", "temperature=0")["text"]
    stopped = sample("prompt=The cat", "temperature=0", f"stop={json.dumps(['@', whole[20:24]])}")
    assert (stopped["text"], stopped["stop_string"]) == (whole[: whole.index(whole[20:24])], whole[20:24])
    assert generate.main([f"run={trained_run}", "max_tokens=50", "prompt=The cat", "temperature=0"]) == 0
    assert capsys.readouterr().out == f"The cat{whole}\n"


def test_prompts_come_from_a_file_or_stdin(sample, tmp_path, monkeypatch):
    content = 'The cat\r\n\r\n{"prompt": "A dog\\nZoë"}\r\n'
    (tmp_path / "prompts").write_bytes(content.encode("utf-16"))
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content.encode()), encoding="utf-8"))
    expected = [sample(f"prompt={prompt}", "temperature=0")["text"] for prompt in ("The cat", "A dog\nZoë")]
    for source in (tmp_path / "prompts", "-"):
        assert [
            completion["text"] for completion in sample(f"prompts={source}", "temperature=0")["completions"]
        ] == expected


def test_ctrl_c_keeps_the_answers_so_far_and_batch_size_sets_the_rows(
    trained_run, tmp_path, monkeypatch, capsys
):
    (tmp_path / "prompts").write_text("The cat\nA dog\nThe old\n", encoding="utf-8")
    step, rows_of_steps = CachedDecoder.step, []

    def interrupted(decoder, rows, *others):
        rows_of_steps.append(len(rows))
        if len(rows_of_steps) == 7:
            raise KeyboardInterrupt
        return step(decoder, rows, *others)

    monkeypatch.setattr(CachedDecoder, "step", interrupted)
    words = [
        f"prompts={tmp_path / 'prompts'}",
        "max_tokens=5",
        "temperature=0",
        "gpu.batch_size=2",
        "json=true",
    ]
    assert generate.main([f"run={trained_run}", *words]) == 130
    captured = capsys.readouterr()
    assert [row["prompt"] for row in json.loads(captured.out)["completions"]] == ["The cat", "A dog"]
    assert "2 of 3 answers" in captured.err and rows_of_steps == [2] * 5 + [1] * 2


def test_a_chat_remembers_its_turns_and_survives_a_mistyped_one(sample, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("Zoë\n/reset\nThe cat\n¿\nA dog\n"))
    turns = [message["content"] for message in sample("chat=true", "temperature=0")["messages"]]
    assert turns[::2] == ["The cat", "A dog"]
    assert turns[3] == sample("prompt=" + "\n".join([*turns[:3], ""]), "temperature=0", "stop=\\n")["text"]


def test_the_python_api_does_what_the_commands_do(sample, trained_run):
    model = gptlab.load(trained_run)
    text = model.generate("The cat", max_tokens=50, seed=1)
    assert (
        text
        == sample("prompt=The cat", "seed=1")["text"]
        == model.generate(["The cat", "A"], max_tokens=50, seed=1)[0]
    )
    assert model.evaluate().loss == pytest.approx(
        read_json(trained_run / "summary.json")["val_loss"], rel=1e-4
    )
    with pytest.raises(UserError, match="Did you mean temperature"):
        model.generate("The", temprature=1)
