import gzip
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gptlab.data import documents
from gptlab.data.documents import normalise, pieces
from gptlab.data.readers import BAD_BYTES, Tally, decoding, plain_text
from gptlab.data.text.tokenizer import train_bpe
from gptlab.errors import UserError
from tests.support import read_documents, sample_text

CLEAN = sample_text(60) + "한국어" * 40 + "é" * 90


@pytest.fixture(autouse=True)
def _many_borders(monkeypatch):
    monkeypatch.setattr(documents, "PIECE_CHARACTERS", 37)
    monkeypatch.setattr(plain_text, "CHUNK_CHARACTERS", 23)


@pytest.fixture
def read(tmp_path):
    def read(content, encoding="auto", **settings):
        (tmp_path / "text").write_bytes(content)
        return read_documents(tmp_path / "text", encoding=encoding, **settings)

    return read


@pytest.mark.parametrize(
    "content",
    [
        *(CLEAN.encode(codec) for codec in ("utf-8", "utf-8-sig", "utf-16")),
        ("\ufeff" + CLEAN).encode("utf-16-be"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        unicodedata.normalize("NFD", CLEAN).encode(),
    ],
    ids=range(7),
)
def test_however_a_text_was_saved_it_reads_the_same(read, content):
    assert "".join(read(content)) == CLEAN


def test_a_legacy_encoding_is_named_by_line_and_read_when_given(read):
    content = "one\ntwo\ncafé\n".encode("cp1252")
    with pytest.raises(UserError, match=r"line 3.*data\.encoding=cp1252"):
        read(content)
    assert read(content, "cp1252") == ["one\ntwo\ncafé\n"]


@pytest.mark.parametrize(
    ("content", "encoding", "message"),
    [
        (bytes(range(256)), "auto", "binary"),
        (bytes(range(256)), "latin-1", "binary"),
        (b"%PDF-1.7 text", "latin-1", "damaged or cut short"),
        ("no mark".encode("utf-16-le"), "auto", "utf-16-le"),
        *((f"\ufeff{text}".encode("utf-32-le"), "auto", "UTF-32") for text in ("text", "中文", "😀")),
        ("\ufefftext".encode("utf-32-be"), "cp1252", "UTF-32"),
        (b"A line\n", "utf-16-le", "is UTF-8, and would be garbled"),
        (b"text", "klingon", "not a text encoding"),
        (b"text", "base64", "not a text encoding"),
    ],
)
def test_what_is_not_text_is_refused(read, content, encoding, message):
    with pytest.raises(UserError, match=message):
        read(content, encoding)


def test_spacing_and_stray_control_characters_are_part_of_the_text(read):
    content = "a \0\u00a0b  \n \n\x1b[0m\n\n"
    assert read(content.encode()) == [content]


def test_a_byte_order_mark_outranks_the_encoding_that_was_given(read):
    assert read("café".encode("utf-16"), "cp1252") == read("café".encode("utf-8-sig"), "cp1252") == ["café"]


def test_undecodable_bytes_can_be_skipped_and_are_counted(read):
    tally = Tally(skip_bad_rows=True)
    assert read(b"one \xff two \xfe", tally=tally) == ["one  two "]
    assert tally.skipped == {BAD_BYTES: 2}


def test_a_separator_splits_a_text_wherever_the_chunks_end(read):
    stories = [f"Story {number}" + "." * number for number in range(40)]
    content = "\n<|endoftext|>\n".join(stories).encode()
    assert read(content, separator="\\n<|endoftext|>\\n") == stories
    assert read(content) == read(content + b"\n<|endoftext|>") == stories
    assert read(content, format="text") == [content.decode()]


@given(st.text("ab é\u0301\r\n\u1112\u1161\u11ab", max_size=200), st.integers(1, 50))
def test_pieces_do_not_depend_on_the_chunks(content, size):
    chunked = list(pieces(content[start : start + size] for start in range(0, len(content), size)))
    assert chunked == list(pieces([normalise(content)]))
    assert "".join(chunked) == normalise(content)


def test_pieces_are_bounded_even_on_one_endless_word():
    assert max(map(len, pieces(["x" * 5000]))) == 37


def test_cutting_into_pieces_changes_no_token():
    whole = sample_text(200).replace("!\n", "!  \n\n    ")
    tokenizer = train_bpe([whole], 400)
    encoded = tokenizer.encode_batch(list(pieces([whole])))
    assert len(encoded) > 100
    assert [i for piece in encoded for i in piece] == list(tokenizer.encode(whole))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_late_first_accent_is_never_garbled(read, monkeypatch, pack):
    monkeypatch.undo()
    content = "plain\n" * 200_000 + "Crème"
    assert read(pack(content.encode("cp1252")), "cp1252") == [content]
    with pytest.raises(UserError, match="is UTF-8, and would be garbled as cp1252"):
        read(pack(content.encode()), "cp1252")


def test_damaged_utf_8_is_not_blamed_on_its_encoding(read):
    content = "Crème brûlée ".encode() + b"\xff"
    with pytest.raises(UserError, match=r"Correct it, or give data\.skip_bad_rows=true"):
        read(content)
    assert read(content, skip_bad_rows=True) == ["Crème brûlée "]
    with pytest.raises(UserError, match="would be garbled"):
        read(content, "cp1252")


@pytest.mark.parametrize("codec", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("shift", range(4))
def test_a_character_across_the_end_of_a_block_is_whole(read, monkeypatch, codec, shift):
    monkeypatch.setattr(decoding, "_BLOCK_BYTES", 2**13)
    content = "a" * shift + "😀" * 5000
    assert read(content.encode(codec), "cp1252") == [content]


@pytest.mark.parametrize(
    ("content", "codec"),
    [
        ("é", "cp1252"),
        ("中文", "gbk"),
        ("こんにちは", "iso2022_jp"),
        ("no mark", "utf-16-le"),
        ("Всё", "cp1251"),
    ],
)
def test_a_short_file_is_read_in_the_encoding_that_was_given(read, content, codec):
    assert read(content.encode(codec), codec) == [content]


def test_a_byte_order_mark_holds_when_damage_follows_it(read):
    content = "ab".encode("utf-16") + b"\xd8\xd8" + "cd".encode("utf-16")[2:]
    assert read(content, skip_bad_rows=True) == ["abcd"]
