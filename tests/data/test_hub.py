import pyarrow
import pytest
from pyarrow import parquet

from gptlab.config.compose import TRAIN, compose
from gptlab.config.schema import DataConfig
from gptlab.data.sources import find_corpus
from gptlab.data.text.prepare import prepare
from gptlab.errors import UserError
from tests.support import sample_text, write_rows

TEXTS = [f"{number}. {sample_text(3, seed=number)}" for number in range(300)]


@pytest.fixture
def data_set(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    (tmp_path / "set").mkdir()
    for shard in range(3):
        table = pyarrow.table({"id": range(100), "text": TEXTS[100 * shard :][:100]})
        parquet.write_table(table, tmp_path / f"set/train-0000{shard}-of-00003.parquet")
    return tmp_path / "set"


def test_a_streamed_data_set_gives_the_tokens_of_the_same_rows_in_a_file(data_set, tmp_path):
    streamed = prepare(DataConfig(hub=str(data_set)))
    assert streamed.facts.documents == 300
    assert (
        streamed.facts.fingerprint
        == prepare(DataConfig(path=write_rows(tmp_path / "rows", TEXTS))).facts.fingerprint
    )
    assert prepare(DataConfig(hub=str(data_set))).cached


def test_a_stream_is_read_no_further_than_its_budget(data_set):
    (data_set / "train-00002-of-00003.parquet").write_bytes(b"never opened")
    facts = prepare(DataConfig(hub=str(data_set), max_tokens=2000, tokenizer="bpe")).facts
    assert facts.train_tokens + facts.val_tokens == 2000
    with pytest.raises(UserError, match="Cannot stream"):
        prepare(DataConfig(hub=str(data_set)))


def test_a_missing_split_is_one_message(data_set):
    with pytest.raises(UserError, match=r"Cannot stream.*nope.*data\.hub_split"):
        prepare(DataConfig(hub=str(data_set), hub_split="nope"))


@pytest.mark.parametrize("name", ["tinystories", "fineweb_edu"])
def test_a_named_stream_has_a_budget_and_gives_way_to_a_path(name, text_file):
    (source,) = find_corpus(compose(TRAIN, [f"data={name}"]).config.data).sources
    assert "/" in source.origin.name and source.max_tokens == 10**9
    (source,) = find_corpus(compose(TRAIN, [f"data={name}", f"data.path={text_file}"]).config.data).sources
    assert source.origin.files == (text_file,) and source.max_tokens is None
