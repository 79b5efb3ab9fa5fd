import json

import pytest
import tokenizers
import transformers
from hypothesis import example, given
from hypothesis import strategies as st

from gptlab.data.text.tokenizer import (
    ByteTokenizer,
    CharTokenizer,
    load_pretrained,
    load_tokenizer,
    train_bpe,
)
from gptlab.errors import UserError
from tests.support import sample_text

BPE = train_bpe([sample_text()], 300)


@given(st.text())
@example("spelt out: <|endoftext|>")
def test_any_text_survives_encoding_and_decoding(text):
    for tokenizer in (ByteTokenizer(), BPE, CharTokenizer(text)):
        assert tokenizer.decode(tokenizer.encode(text).tolist()) == text


@pytest.mark.parametrize("tokenizer", [ByteTokenizer(), BPE, CharTokenizer(sample_text())])
def test_a_saved_tokenizer_is_the_same_tokenizer(tmp_path, tokenizer):
    tokenizer.save(tmp_path / "vocabulary.json")
    loaded, text = load_tokenizer(tmp_path / "vocabulary.json"), sample_text(5)
    assert (loaded.kind, loaded.vocab_size, loaded.eos_id) == (
        tokenizer.kind,
        tokenizer.vocab_size,
        tokenizer.eos_id,
    )
    assert list(loaded.encode(text)) == list(tokenizer.encode(text))


def test_a_new_vocabulary_splits_words_as_transformers_splits_qwens():
    text = "def f(x):\n\n    return 1234 + x_1  # It'S\tdone.\n"
    ours, qwens = BPE.model, transformers.Qwen2Tokenizer().backend_tokenizer
    assert ours.pre_tokenizer.pre_tokenize_str(text) == qwens.pre_tokenizer.pre_tokenize_str(text)


@pytest.mark.parametrize("missing", ["A", "😀"])
def test_a_character_that_the_tokenizer_lacks_is_named(missing):
    with pytest.raises(UserError, match=missing):
        CharTokenizer("abc").encode(f"a{missing}")


def test_a_folders_tokenizer_keeps_its_end_token_and_loses_its_truncation(tmp_path):
    model = tokenizers.Tokenizer.from_str(BPE.model.to_str())
    model.add_special_tokens(["<stop>"])
    model.enable_truncation(4)
    model.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": {"content": "<stop>"}}), "utf-8")
    loaded = load_pretrained(str(tmp_path))
    assert (loaded.eos_id, loaded.vocab_size) == (300, 301)
    assert list(loaded.encode(sample_text(5))) == list(BPE.encode(sample_text(5)))


def test_a_folder_without_a_tokenizer_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"tokenizer\.json"):
        load_pretrained(str(tmp_path))


@pytest.mark.slow
def test_gpt2s_tokenizer_loads_by_name():
    tokenizer = load_pretrained("openai-community/gpt2")
    assert (tokenizer.vocab_size, tokenizer.eos_id) == (50257, 50256)
    assert list(tokenizer.encode("Hello world")) == [15496, 995]
