import json
import re
import shutil
import tracemalloc

import numpy as np
import pytest

from gptlab import prepare as verb
from gptlab.config.schema import DataConfig
from gptlab.data.text import encoding, validation_split, vocabulary
from gptlab.data.text.prepare import prepare
from tests.data.support import stream_json_from
from tests.support import sample_text, split_documents, write_rows


@pytest.fixture
def prepared(tmp_path):
    def prepared(text, name="text.txt", **settings):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return prepare(DataConfig(path=str(tmp_path / name), **settings))

    return prepared


@pytest.mark.parametrize("kind", ["char", "byte", "bpe"])
def test_the_splits_are_the_text_with_its_last_tenth_held_out(prepared, kind):
    data = prepared(sample_text(), tokenizer=kind)
    decode, facts = data.tokenizer().decode, data.facts
    assert isinstance(data.train(), np.memmap)
    assert decode([*data.train(), *data.val()]) == sample_text()
    assert facts.train_tokens == int(0.9 * (facts.train_tokens + facts.val_tokens))
    assert facts.val_bytes == len(decode(data.val().tolist()).encode())
    assert decode([facts.start_token]).endswith("\n")


def test_a_validation_file_is_the_whole_validation_split(prepared, tmp_path):
    (tmp_path / "val.txt").write_text("Quite other ¿letters?", encoding="utf-8")
    data = prepared(sample_text(), val_path=str(tmp_path / "val.txt"))
    assert data.facts.train_tokens == len(sample_text())
    assert data.tokenizer().decode(data.val().tolist()) == "Quite other ¿letters?"


@pytest.mark.parametrize("kind", ["auto", "char", "byte", "bpe"])
def test_max_tokens_caps_what_is_read(prepared, kind):
    text = sample_text(4000) + "".join(map(chr, range(0x4E00, 0x4E10)))
    facts = prepared(text, tokenizer=kind, max_tokens=1000).facts
    assert (facts.train_tokens, facts.val_tokens) == (900, 100)


def test_auto_takes_subwords_for_a_larger_text_and_says_why(prepared, monkeypatch):
    assert prepared(sample_text(seed=4)).facts.tokenizer == "char"
    monkeypatch.setattr(vocabulary, "CHAR_LIMIT", 1000)
    facts = prepared(sample_text(seed=5)).facts
    assert facts.tokenizer == "bpe" and "enough" in facts.tokenizer_reason


def test_an_id_above_65535_survives(prepared):
    text = "".join(map(chr, range(0xF0000, 0xF0000 + 70_001)))
    assert prepared(text, tokenizer="char").val()[-1] == 70_000


def test_the_default_corpus_is_documents_with_end_tokens_and_needs_no_download():
    data = prepare(DataConfig(tokenizer="byte", max_tokens=1_000_000))
    eos = data.tokenizer().eos_id
    assert data.facts.documents > 5 and data.facts.start_token == eos
    assert (data.train() == eos).sum() + (data.val() == eos).sum() >= data.facts.documents - 1
    assert "import " in data.tokenizer().decode(data.train().tolist())


def _stories(count):
    return [f"{number}: {sample_text(1 + number % 7, seed=number)}" for number in range(count)]


@pytest.mark.parametrize("count", [12, 60, 700])
def test_whole_documents_are_held_out_and_copies_stay_on_one_side(tmp_path, monkeypatch, count):
    monkeypatch.setattr(validation_split, "_BLOCK_ROWS", 50)
    monkeypatch.setattr(validation_split, "_BLOCK_BYTES", 64)
    texts = _stories(count) * 3
    data = prepare(DataConfig(path=write_rows(tmp_path / "a.jsonl", texts), tokenizer="byte"))
    train, val = split_documents(data, data.train()), split_documents(data, data.val())
    assert train == [text for text in texts if text not in val]
    assert val == [text for text in texts if text in val]
    share = data.facts.val_tokens / (data.facts.train_tokens + data.facts.val_tokens)
    assert share == pytest.approx(0.1, abs=1.5 / count + 0.002)
    assert (data.facts.documents, data.facts.characters) == (len(texts), sum(map(len, texts)))


def test_the_split_follows_its_seed_and_not_the_order_of_the_rows(tmp_path):
    def held_out(texts, **settings):
        data = prepare(DataConfig(path=write_rows(tmp_path / "a.jsonl", texts), **settings))
        return set(split_documents(data, data.val()))

    assert held_out(_stories(200)) == held_out(_stories(200)[::-1]) != held_out(_stories(200), split_seed=1)


def test_one_long_book_among_short_notes_is_not_held_out(tmp_path):
    data = prepare(DataConfig(path=write_rows(tmp_path / "a.jsonl", [*"abcdefghijklm", sample_text()])))
    assert data.provenance.validation == "the end of the text"
    assert data.facts.val_tokens == pytest.approx(data.facts.train_tokens / 9, abs=2)


@pytest.mark.parametrize("limit", range(400, 412))
def test_a_token_budget_is_met_exactly_wherever_it_cuts(tmp_path, limit):
    texts = [f"{number:04d}" for number in range(500)]
    data = prepare(DataConfig(path=write_rows(tmp_path / "a.jsonl", texts), max_tokens=limit))
    assert data.facts.train_tokens + data.facts.val_tokens == limit
    assert data.facts.documents == -(-limit // 5)


def test_a_vocabulary_is_learned_from_a_bounded_sample_spread_over_the_text(tmp_path, monkeypatch):
    seen = []
    train_bpe = vocabulary.train_bpe
    monkeypatch.setattr(vocabulary, "BPE_SAMPLE_BYTES", 5000)
    monkeypatch.setattr(
        vocabulary, "train_bpe", lambda texts, size: seen.extend(texts) or train_bpe(seen, size)
    )
    prepare(DataConfig(path=write_rows(tmp_path / "a.jsonl", _stories(1001)), tokenizer="bpe"))
    assert 2000 < len("".join(seen).encode()) <= 5000
    assert seen[0].startswith("0:") and int(seen[-1].partition(":")[0]) > 900


@pytest.mark.parametrize(
    "keys",
    [{}, {"val_fraction": 0.4}, {"max_tokens": 3000}, {"max_tokens": 3000, "split_seed": 3}],
    ids=["usual", "large", "limit", "seed"],
)
@pytest.mark.parametrize("form", ["documents", "one text"])
def test_a_vocabulary_has_not_seen_the_held_out_text(tmp_path, monkeypatch, form, keys):
    samples, train_bpe = [], vocabulary.train_bpe
    monkeypatch.setattr(
        vocabulary, "train_bpe", lambda texts, size: samples.append([*texts]) or train_bpe(samples[-1], size)
    )
    texts = [f"<{number}> {sample_text(1 + number % 5, seed=number)}" for number in range(300)]
    path = write_rows(tmp_path / "a.jsonl", texts if form == "documents" else ["".join(texts)])
    data = prepare(DataConfig(path=path, tokenizer="bpe", vocab_size=300, **keys))
    ids = np.fromfile(data.folder / "tokens.bin", "<u2").tolist()
    sides = map(data.tokenizer().decode, (ids[: data.facts.train_tokens], ids[data.facts.train_tokens :]))
    trained, held, seen = (set(re.findall(r"<\d+>", text)) for text in (*sides, "".join(samples[-1])))
    assert held and not held & seen and len(trained & seen) > 0.7 * len(trained)
    assert len(samples) == 1 or "max_tokens" in keys  # the corpus is tokenized once
    # A run that has lost its cache finds the same split from its tokenizer alone.
    tokenizer = data.tokenizer()
    shutil.rmtree(data.folder)
    again = prepare(DataConfig(path=path, tokenizer="bpe", vocab_size=300, **keys), tokenizer=tokenizer)
    assert again.facts.fingerprint == data.facts.fingerprint


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("form", ["one line", "lines", "list", "wrapped list", "table"])
def test_memory_does_not_grow_with_the_corpus(tmp_path, monkeypatch, form):
    monkeypatch.setattr(encoding, "BATCH_CHARACTERS", 2**16)
    stream_json_from(monkeypatch, 2**16)

    def peak_bytes(megabytes):
        texts = [f"{number} " + "word " * 2000 for number in range(100 * megabytes)]
        rows = [{"text": text} for text in texts]
        content = {
            "one line": "".join(texts),
            "lines": "\n".join(map(json.dumps, rows)),
            "list": json.dumps(rows),
            "wrapped list": json.dumps({"data": rows}),
            "table": "\n".join(["text", *texts]),
        }
        (tmp_path / "corpus").write_text(content[form], encoding="utf-8")
        tracemalloc.start()
        facts = prepare(
            DataConfig(path=str(tmp_path / "corpus"), tokenizer="byte", val_fraction=0.01 / megabytes)
        ).facts
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert facts.characters == sum(map(len, texts))
        return peak

    assert peak_bytes(20) < peak_bytes(4) + 3 * 10**6


def test_the_command_reports_the_data_and_what_it_supports(tmp_path, capsys):
    (tmp_path / "Mes écrits [a=b]").mkdir()
    write_rows(tmp_path / "Mes écrits [a=b]/rows", [*_stories(99), ""])
    (tmp_path / "Mes écrits [a=b]/.DS_Store").write_bytes(b"\0")
    words = [f"data.path={tmp_path}/Mes écrits [a=b]", "data.tokenizer=byte", "json=true"]
    assert verb.main(words) == 0
    printed = capsys.readouterr()
    first = json.loads(printed.out)
    assert (first["documents"], first["vocab_size"], first["cached"]) == (99, 257, False)
    assert first["train_tokens"] + first["val_tokens"] == len("".join(_stories(99)).encode()) + 99
    for part in (
        "JSON Lines, field text",
        "hidden files and folders: 1",
        "empty files and rows: 1",
        "gpt_nano",
    ):
        assert part in printed.err
    assert verb.main(words) == 0
    again = json.loads(capsys.readouterr().out)
    assert again["cached"] and again["fingerprint"] == first["fingerprint"]
