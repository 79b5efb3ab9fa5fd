"""`dump=` knows its own files by their seal, not by their look."""

import json

import pytest

from gptlab.config.schema import DataConfig
from gptlab.data.dump import write_dump
from gptlab.data.readers import HIDDEN, Tally
from gptlab.errors import UserError
from tests.support import read_documents

ROWS = [{"split": "train", "text": "Learned"}, {"split": "val", "text": "Held out"}]


@pytest.fixture
def dump(tmp_path):
    (tmp_path / "a.txt").write_text("A text", encoding="utf-8")
    return lambda path: write_dump(str(path), ROWS, DataConfig(path=str(tmp_path)))


def test_a_dump_is_plain_json_lines_and_is_replaced_even_after_a_move(dump, tmp_path):
    dump(tmp_path / "seen.jsonl")
    moved = (tmp_path / "seen.jsonl").rename(tmp_path / "moved.jsonl")
    assert dump(moved) == 2
    assert [json.loads(line) for line in moved.read_text(encoding="utf-8").splitlines()] == ROWS


def test_a_file_that_looks_like_a_dump_or_an_edited_one_is_never_replaced(dump, tmp_path_factory):
    dump(path := tmp_path_factory.mktemp("elsewhere") / "seen.jsonl")
    sealed, alike = path.read_bytes(), "".join(json.dumps(row) + "\n" for row in ROWS).encode()
    for content in (alike, sealed.replace(b"Learned", b"Revised"), sealed + alike):
        path.write_bytes(content)
        with pytest.raises(UserError, match="never overwrites"):
            dump(path)
        assert path.read_bytes() == content


def test_a_dump_among_the_data_is_passed_over_unless_it_is_named(dump, tmp_path):
    dump(path := tmp_path / "seen.jsonl")
    assert read_documents(tmp_path, tally := Tally()) == read_documents(tmp_path / "*") == ["A text"]
    assert tally.skipped == {HIDDEN: 1}
    assert read_documents(path) == ["Learned"]
