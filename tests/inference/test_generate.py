import io
import json
import shutil
from collections import Counter

import pytest
import torch

import gptlab
from gptlab import generate
from gptlab.data.text.tokenizer import ByteTokenizer, CharTokenizer
from gptlab.datasets.text import PlainPrompter
from gptlab.engine.generation import Sampling, TextModel, TextStream, choose_token
from gptlab.errors import UserError
from gptlab.model.kv_cache import CachedGPT
from tests.support import randomised, read_json, small_shape

LETTERS = CharTokenizer(map(chr, range(65, 65 + 49)))


def shares(**settings):
    logits, generator = torch.tensor([0.05, 0.5, 0.3, 0.15]).log(), torch.Generator().manual_seed(0)
    counts = Counter(choose_token(logits, Sampling(max_tokens=1, **settings), generator) for _ in range(2000))
    return {token: count / 2000 for token, count in counts.items()}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"temperature": 1}, {0: 0.05, 1: 0.5, 2: 0.3, 3: 0.15}),
        ({"temperature": 0.5}, {0: 0.007, 1: 0.685, 2: 0.247, 3: 0.062}),
        ({"temperature": 0}, {1: 1}),
        ({"temperature": 1e-300}, {1: 1}),
        ({"temperature": 1, "top_k": 2}, {1: 0.625, 2: 0.375}),
        ({"temperature": 1, "top_k": 99, "top_p": 0.85}, {1: 0.526, 2: 0.316, 3: 0.158}),
        ({"temperature": 1, "top_p": 0.01}, {1: 1}),
        ({"temperature": 1, "min_p": 0.5}, {1: 0.625, 2: 0.375}),
    ],
)
def test_tokens_are_drawn_as_the_settings_say(settings, expected):
    assert shares(**settings) == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("arch", ["modern", "gpt2"])
def test_greedy_text_is_the_uncached_models_and_goes_on_past_the_context(arch):
    model = randomised(small_shape(arch)).eval()
    model.embedding.weight.data[LETTERS.eos_id] = 0
    new = (
        TextModel(model, PlainPrompter(LETTERS, 0))
        .complete("ABC", Sampling(max_tokens=40, temperature=0))
        .token_ids
    )
    ids = [0, 1, 2, *new]
    assert len(new) == 40
    assert model.logits(model(torch.tensor([ids[:16]])))[0, 2:].argmax(-1).tolist() == ids[3:17]
    assert model.logits(model(torch.tensor([ids[5:21]])))[0, 11:].argmax(-1).tolist() == ids[17:22]


def test_sampling_stops_at_the_end_token_and_never_draws_padding():
    sampling = Sampling(max_tokens=2000, temperature=100, seed=0)
    completion = TextModel(randomised(small_shape()).eval(), PlainPrompter(LETTERS, 0)).complete(
        "A" * 40, sampling
    )
    assert completion.stop == "eos" and max(completion.token_ids) < LETTERS.eos_id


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


SHAPES = [
    small_shape(),
    small_shape(n_kv_head=2, qk_norm=False),
    small_shape("gpt2"),
    small_shape(d_head=12, tied=False),
]


@pytest.mark.parametrize("shape", SHAPES)
@torch.inference_mode()
def test_the_cache_gives_the_uncached_logits_for_rows_of_different_lengths(shape, device):
    model, ids = randomised(shape).to(device).eval(), torch.randint(50, (3, 16), device=device)
    expected, decoder, at = model.logits(model(ids)), CachedGPT(model, 3, 16), [5, 1, 9]
    for row, length in enumerate(at):
        assert torch.allclose(
            decoder.prefill([row], [ids[row, :length].tolist()])[0], expected[row, length - 1], atol=1e-4
        )
    for rows in ([0, 1, 2], [0, 2], [1], [0, 1, 2]):
        scores = decoder.decode(rows, [int(ids[row, at[row]]) for row in rows])
        assert torch.allclose(scores, torch.stack([expected[row, at[row]] for row in rows]), atol=1e-4)
        at = [place + (row in rows) for row, place in enumerate(at)]


def test_a_batch_gives_each_prompt_the_text_that_it_gets_alone_past_the_context_too():
    model, prompts = (
        TextModel(randomised(small_shape()).eval(), PlainPrompter(LETTERS, 0)),
        [[1], [2, 3, 4, 5, 6], list(range(20))],
    )
    sampling = Sampling(max_tokens=40, temperature=1, seed=3)
    alone = [
        model.continue_all([ids], sampling, first_number=n)[0].token_ids for n, ids in enumerate(prompts)
    ]
    assert [own.token_ids for own in model.continue_all(prompts, sampling)] == alone and max(
        map(len, alone)
    ) > 16


def test_a_repetition_penalty_lowers_seen_tokens_whatever_their_sign():
    sampling = Sampling(max_tokens=1, temperature=0, repetition_penalty=2)
    for logits in ([3.0, 2.0], [-2.0, -3.0]):
        assert choose_token(torch.tensor(logits), sampling, None, [0]) == 1


def test_a_stream_shows_whole_characters_and_nothing_of_a_stop_string():
    tokenizer = ByteTokenizer()
    stream = TextStream(tokenizer.decode, list("é".encode()), ["END", "\n\n"])
    shown = [stream.add(byte) for byte in "a😀 EN한END".encode()]
    assert list(filter(None, shown)) == ["a", "😀", " ", "EN한"]
    assert (stream.finish(), stream.text, stream.stopped_by) == ("", "a😀 EN한", "END")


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
            own["text"] for own in sample(f"prompts={source}", "temperature=0")["completions"]
        ] == expected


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
