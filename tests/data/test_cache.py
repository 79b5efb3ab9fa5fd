import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from gptlab.config.schema import DataConfig
from gptlab.data import cache as caching
from gptlab.data.text.prepare import prepare
from gptlab.data.text.tokenizer import train_bpe
from gptlab.errors import UserError
from tests.support import sample_text


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GPTLAB_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/prepared"


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(sample_text(), encoding="utf-8")
    return tmp_path / "text.txt"


def _prepare(path, **settings):
    return prepare(DataConfig(path=str(path), **settings))


def _folders(cache):
    return [path.name for path in cache.iterdir() if path.is_dir()]


def test_the_cache_follows_the_content_and_the_settings_and_not_the_path(text):
    first = _prepare(text)
    moved = text.rename(text.with_name("moved.txt"))
    assert not first.cached and _prepare(moved).cached
    assert _prepare(moved, val_fraction=0.2).facts.fingerprint != first.facts.fingerprint
    moved.write_text(sample_text(seed=1), encoding="utf-8")
    assert _prepare(moved).facts.fingerprint != first.facts.fingerprint


def test_another_tokenizer_in_the_same_folder_is_noticed(text, tmp_path):
    sizes = []
    for size in (280, 300):
        train_bpe([sample_text()], size).model.save(str(tmp_path / "tokenizer.json"))
        sizes.append(_prepare(text, tokenizer=str(tmp_path)).facts.vocab_size)
    assert sizes == [280, 300]


def test_an_untouched_corpus_is_not_read_again_and_an_edit_that_keeps_size_and_date_is_seen(
    text, monkeypatch
):
    monkeypatch.setattr(caching, "REMEMBER_FROM_BYTES", 0)
    for _ in range(2):
        time.sleep(0.05)  # a file that has only just been written is not trusted
        first = _prepare(text)
    with monkeypatch.context() as patch:
        patch.setattr(caching, "file_sha256", None)
        assert _prepare(text).cached
    before = text.stat()
    text.write_bytes(text.read_bytes().replace(b"cat", b"dog"))
    os.utime(text, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert _prepare(text).facts.fingerprint != first.facts.fingerprint


@pytest.mark.parametrize("name", ["tokens.bin", "data.json", "vocabulary.json"])
@pytest.mark.parametrize("damage", ["truncated", "altered", "deleted"])
def test_a_damaged_file_is_noticed_and_made_again(text, caplog, monkeypatch, name, damage):
    monkeypatch.setattr(caching, "REMEMBER_FROM_BYTES", 0)
    first = _prepare(text)
    tokens, path = (first.folder / "tokens.bin").read_bytes(), first.folder / name
    whole = path.read_bytes()
    at = whole.find(b'"train_tokens": ') + 17 if name == "data.json" else len(whole) - 4
    path.write_bytes(
        whole[:20] if damage == "truncated" else whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]
    )
    if damage == "deleted":
        path.unlink()
    again = _prepare(text)
    assert not again.cached and "damaged" in caplog.text
    assert again.facts == first.facts and (again.folder / "tokens.bin").read_bytes() == tokens


def test_a_refused_text_leaves_nothing_in_the_cache(text, cache):
    text.write_text("tiny", encoding="utf-8")
    with pytest.raises(UserError, match="too small"):
        _prepare(text)
    assert not _folders(cache)


def test_an_unwritable_cache_names_its_variable(text, monkeypatch):
    monkeypatch.setenv("GPTLAB_CACHE", str(text))
    with pytest.raises(UserError, match="GPTLAB_CACHE"):
        _prepare(text)


def test_of_concurrent_commands_one_prepares_and_the_rest_find_its_tokens(text, cache):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: _prepare(text, tokenizer="bpe"), range(4)))
    assert sorted(result.cached for result in results) == [False, True, True, True]
    assert _folders(cache) == [results[0].folder.name]


def test_tokens_of_a_text_that_changed_meanwhile_are_not_filed_under_its_old_content(text, caplog):
    config = DataConfig(path=str(text), tokenizer="byte")
    prepare(config, lambda *_: text.write_text(sample_text(seed=1), encoding="utf-8"))
    assert "changed while it was read" in caplog.text
    text.write_text(sample_text(), encoding="utf-8")
    assert not prepare(config).cached


def test_what_a_killed_command_left_is_never_used_and_is_cleared_away(text, cache):
    script = (
        "import os, sys\nfrom gptlab.config.schema import DataConfig\n"
        "from gptlab.data.text.prepare import prepare\n"
        "prepare(DataConfig(path=sys.argv[1], tokenizer='byte'), lambda *_: os.kill(os.getpid(), 9))"
    )
    assert subprocess.run([sys.executable, "-c", script, text]).returncode == -signal.SIGKILL
    assert [name.endswith(".partial") for name in _folders(cache)] == [True]
    other = _prepare(text, tokenizer="char")
    assert _folders(cache) == [other.folder.name]
    assert not _prepare(text, tokenizer="byte").cached


def test_a_users_own_files_in_the_cache_folder_are_left_alone(text, cache):
    users_files = [cache / "thesis.partial/draft.txt", cache / "thesis.lock"]
    users_files[0].parent.mkdir(parents=True)
    for path in users_files:
        path.write_text("mine", encoding="utf-8")
    _prepare(text)
    assert [path.read_text(encoding="utf-8") for path in users_files] == ["mine", "mine"]


def test_tokens_of_other_reading_rules_are_made_again_and_kept(text, monkeypatch):
    before = _prepare(text)
    monkeypatch.setattr("gptlab.data.text.prepare.RULES_VERSION", 99)
    assert not _prepare(text).cached and before.folder.is_dir()
