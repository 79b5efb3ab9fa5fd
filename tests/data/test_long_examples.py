import json
import random
import subprocess
import sys

import pytest
import tokenizers
import transformers
from tokenizers import normalizers, pre_tokenizers

from gptlab.config.schema import DataConfig, FinetuningConfig
from gptlab.data.chat import long_texts
from gptlab.data.chat.template import Template
from gptlab.data.chat.tokenizer import Chat
from gptlab.data.documents import unwatched
from gptlab.data.examples import tokenizing
from gptlab.data.sources import find_corpus
from tests.data.support import stream_json_from
from tests.hf.support import CHATML, END, TURN_END, make_tokenizer, save_base, write_jsonl
from tests.support import sample_text

_RANDOM = random.Random(0)
TEXTS = {
    "prose": sample_text(400),
    "one letter": "a" + "x" * 9000,
    "digits": "".join(_RANDOM.choices("0123456789", k=9000)),
    "no spaces": "".join(_RANDOM.choices("我们今天去北京😀", k=9000)),
    "spacing": "".join(_RANDOM.choices([" ", "   ", "\n", "cat", END, "---"], k=3000)),
}
SPLITTERS = {
    "bytes": (None, pre_tokenizers.ByteLevel(add_prefix_space=False)),
    "digits in threes": (None, pre_tokenizers.Split(tokenizers.Regex(r"\d{1,3}| ?[^\s\d]+|\s+"), "isolated")),
    "sentencepiece": (normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]), None),
    "metaspace": (None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
}
TEMPLATES = {
    "plain": None,
    "chatml": CHATML,
    "rewrites": CHATML.replace("{{ m.c", "{{ '<think>' if loop.last and m.role == 'assistant' }}{{ m.c"),
    "numbers its turns": CHATML.replace("{{ m.c", "Round {{ loop.index }}: {{ m.c"),
    "refuses to start in the middle": "{{ raise_exception('no') if messages[0].role == 'tool' }}" + CHATML,
}


def chat_with(template):
    tokenizer = make_tokenizer(template, adds_start=True)
    return Chat.choose(tokenizer, [tokenizer.convert_tokens_to_ids(TURN_END if template else END)])


def conversation(exchanges):
    messages = [{"role": "system", "content": "Be brief."}]
    for number in range(exchanges):
        asked = {"role": "tool" if number % 7 == 3 else "user", "content": sample_text(2, seed=number)}
        answer = "" if number == 5 else f"Answer {number}."
        messages += [asked, {"role": "assistant", "content": answer}]
    return {"messages": messages}


@pytest.fixture
def tokenize(tmp_path, monkeypatch):
    def tokenize(rows, chat, cache):
        monkeypatch.setenv("GPTLAB_CACHE", str(tmp_path / cache))
        (source,) = find_corpus(DataConfig(path=str(write_jsonl(tmp_path / "a.jsonl", rows)))).sources
        return tokenizing.tokenize_examples(source, FinetuningConfig(), chat, unwatched)[1]

    return tokenize


@pytest.mark.parametrize("splitter", SPLITTERS)
def test_a_long_text_gets_the_tokens_of_the_whole_from_small_windows(monkeypatch, splitter):
    monkeypatch.setattr(long_texts, "WINDOW_CHARACTERS", 2000)
    monkeypatch.setattr(long_texts, "MARGIN_CHARACTERS", 256)
    model = tokenizers.Tokenizer(tokenizers.models.BPE())
    model.normalizer, model.pre_tokenizer = SPLITTERS[splitter]
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=400, special_tokens=[END], max_token_length=16)
    model.train_from_iterator([text[:1500] for text in TEXTS.values()], trainer)
    stock, lengths = transformers.PreTrainedTokenizerFast(tokenizer_object=model), []

    def tokenizer(text, **options):
        lengths.append(len(text))
        return stock(text, **options)

    tokenizer.is_fast, tokenizer.backend_tokenizer = True, model
    for name, text in TEXTS.items():
        assert Chat(tokenizer, "").encode_all([text])[0].tolist() == model.encode(text).ids, name
    assert max(lengths) == 2000


def test_a_unigram_tokenizer_is_never_cut_inside_a_word(monkeypatch):
    monkeypatch.setattr(long_texts, "WINDOW_CHARACTERS", 2000)
    monkeypatch.setattr(long_texts, "MARGIN_CHARACTERS", 256)
    model = tokenizers.Tokenizer(tokenizers.models.Unigram([("▁", -1), ("x", -1), ("x" * 7, -1)]))
    model.pre_tokenizer = pre_tokenizers.Metaspace()
    chat = Chat(transformers.PreTrainedTokenizerFast(tokenizer_object=model), "")
    text = "x" * 9001 + " xxxxxxxxx" * 900
    assert chat.encode_all([text])[0].tolist() == model.encode(text).ids


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_long_chat_gets_the_tokens_that_rendering_every_history_gives(tokenize, monkeypatch, template):
    rows, chat = [conversation(1), conversation(14), conversation(2)], chat_with(TEMPLATES[template])
    slow = tokenize(rows, chat, "slow")
    monkeypatch.setattr("gptlab.data.examples.encoder.BATCH_CHARACTERS", 1)
    assert tokenize(rows, chat, "fast") == slow


@pytest.mark.parametrize("template", ["plain", "chatml"])
def test_the_work_on_a_chat_grows_in_proportion_to_its_turns(tokenize, monkeypatch, template):
    chat, render, rendered = chat_with(TEMPLATES[template]), Template.render, []
    monkeypatch.setattr(
        Template,
        "render",
        lambda self, turns, *a, **k: rendered.append(len(turns)) or render(self, turns, *a, **k),
    )
    assert tokenize([conversation(300)], chat, "cache")["rows"] == 1
    assert 300 < sum(rendered) < 20 * 300


def test_a_chat_too_long_to_be_loaded_as_a_wrapped_list_is_still_one_row(tokenize, monkeypatch):
    stream_json_from(monkeypatch, 100)
    assert tokenize([conversation(200)], chat_with(None), "cache")["rows"] == 1


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_a_row_of_20_mb_is_prepared_in_under_1_gib(tmp_path):
    rows = [{"prompt": "Who?", "answer": answer} for answer in (sample_text(800) * 1000, "Zoë.", "A dog.")]
    assert len(json.dumps(rows)) > 20e6
    script = (
        "import sys\nfrom gptlab.prepare import main\nassert main(sys.argv[1:]) == 0\n"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    words = [f"base={save_base(tmp_path / 'base')}", f"data.path={write_jsonl(tmp_path / 'a.jsonl', rows)}"]
    words.append("train.seq_len=256")
    printed = subprocess.run([sys.executable, "-c", script, *words], capture_output=True, check=True).stdout
    assert int(printed.split()[-1]) < 2**20
