import bz2
import csv
import gzip
import io
import json
import lzma
import tarfile
import unicodedata
import zipfile

import pyarrow
import pytest
from pyarrow import parquet
from warcio.warcwriter import WARCWriter

from gptlab.data import readers
from gptlab.data.readers import BAD_ROWS, BINARY, EMPTY, HIDDEN, NO_TEXT_FIELD, Tally, formats
from gptlab.errors import UserError
from tests.data.support import examples_in, stream_json_from
from tests.support import read_documents

TEXTS = [
    'Zoë said "no", twice; then left.',
    "Two lines,\nand a\ttab | bar",
    "  spaced \u2028 한국어 ",
    *(f"Plain sentence number {number}" for number in range(9)),
]
ROWS = [{"id": number, "title": f"No. {number}", "text": text} for number, text in enumerate(TEXTS)]


def as_lines(rows=ROWS):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def as_table(separator=",", columns=("id", "title", "text"), header=None):
    text = io.StringIO()
    rows = [header or columns, *([row[column] for column in columns] for row in ROWS)]
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows(rows)
    return text.getvalue()


def as_parquet(rows=ROWS):
    file = io.BytesIO()
    parquet.write_table(pyarrow.Table.from_pylist(rows), file, row_group_size=5)
    return file.getvalue()


def as_wet(compress=False):
    file = io.BytesIO()
    writer = WARCWriter(file, gzip=compress)
    writer.write_record(writer.create_warcinfo_record("a.wet", {"format": "WARC"}))
    for text in TEXTS:
        payload = io.BytesIO(text.encode())
        writer.write_record(writer.create_warc_record("urn:a", "conversion", payload, len(text.encode())))
    return file.getvalue()


def as_zip(members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def as_tar(content):
    file, member = io.BytesIO(), tarfile.TarInfo("./rows")
    member.size = len(content)
    with tarfile.open(fileobj=file, mode="w:gz") as archive:
        archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


TEXT_FORMS = {
    "jsonl": as_lines(),
    "json": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "csv": as_table(),
    "tsv": as_table("\t"),
}
FORMS = {
    **{form: text.encode() for form, text in TEXT_FORMS.items()},
    "parquet": as_parquet(),
    "wet": as_wet(),
}
PACKERS = {
    "gz": gzip.compress,
    "xz": lzma.compress,
    "bz2": bz2.compress,
    "zst": lambda content: pyarrow.compress(content, "zstd", asbytes=True),
    "zip": lambda content: as_zip({"__MACOSX/._rows": b"\0\5", "folder/": b"", "folder/rows": content}),
    "tgz": as_tar,
}


@pytest.fixture
def read(tmp_path):
    def read(name, content, **settings):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_documents(tmp_path / name, **settings)

    return read


@pytest.mark.parametrize("form", FORMS)
def test_the_content_decides_the_format_whatever_the_name_or_the_packing(read, form):
    for name in (f"a.{form}", f"A.{form.upper()}", "rows", "rows.txt"):
        assert read(name, FORMS[form]) == TEXTS, name
    for suffix, pack in PACKERS.items():
        assert read(f"a.{form}.{suffix}", pack(FORMS[form])) == read("packed", pack(FORMS[form])) == TEXTS


def test_a_wet_file_compressed_record_by_record_is_read_to_its_end(read):
    assert read("a.warc.wet.gz", as_wet(compress=True)) == TEXTS


@pytest.mark.parametrize("end", [b"\r\n", b"\r"])
def test_a_wet_file_saved_with_other_line_ends_is_refused_since_its_lengths_no_longer_hold(read, end):
    saved = as_wet().replace(b"\r\n", b"\n").replace(b"\n", end)
    with pytest.raises(UserError, match=r"record \d: .* Download the file again"):
        read("a.wet", saved)


@pytest.mark.parametrize("form", TEXT_FORMS)
def test_however_rows_were_saved_they_read_the_same(read, form):
    clean = TEXT_FORMS[form]
    saved = [
        *(clean.encode(codec) for codec in ("utf-8-sig", "utf-16")),
        clean.replace("\n", "\r\n"),
        unicodedata.normalize("NFD", clean),
        "\n \n" + clean + "\n\n",
        clean.rstrip("\n"),
        clean.replace("text", "Text"),
        f"```{form}\n{clean}\n```\n",
    ]
    for number, content in enumerate(saved):
        assert read(f"a.{form}", content) == TEXTS, number


@pytest.mark.parametrize(
    "content",
    [
        as_table(";"),
        as_table("|"),
        "sep=;\n" + as_table(";"),
        "Our stories, 2024\n\n" + as_table(";"),
        "Text,,\n,,\n" + as_table(),
        as_table(header=("ID", "Title", " TEXT ")),
        as_table(header=("", "text_id", "review")),
        as_table().replace("\n3,", "\n,,\n\n3,"),
        as_table().replace("\n3,", "\nid,title,text\n3,"),
        as_table(columns=("text",)),
        "Our stories\n" + as_table(columns=("text",)),
        as_table(columns=("text",)).removeprefix("text\n"),
        as_table().partition("\n")[2],
    ],
    ids=range(13),
)
def test_a_table_is_read_with_any_separator_title_or_header(read, content):
    assert read("a.csv", content) == TEXTS


def test_tables_written_without_quoting_keep_their_commas_and_quotes(read):
    assert read("a.csv", "text\nOne, two\nThree, four\n") == ["One, two", "Three, four"]
    assert read("a.tsv", 'id\ttext\n1\t"Go," he said\n2\t"Open\n3\tend\n') == [
        '"Go," he said',
        '"Open',
        "end",
    ]
    assert read("a.csv", 'id, text\n1, "One, two"\n2, three\n') == ["One, two", "three"]


@pytest.mark.parametrize("streamed_from", [2**22, 40])
@pytest.mark.parametrize(
    "value",
    [
        ROWS,
        TEXTS,
        {"version": 1, "authors": [{"name": "A"}], "data": ROWS},
        {"old": ROWS[:5], "new": ROWS[5:]},
        {"text": TEXTS},
        {str(row["id"]): row for row in ROWS},
        {column: {str(row["id"]): row[column] for row in ROWS} for column in ("id", "text")},
    ],
    ids=range(7),
)
def test_the_usual_layouts_of_json_give_their_rows(read, monkeypatch, value, streamed_from):
    stream_json_from(monkeypatch, streamed_from)
    assert read("a.json", json.dumps(value)) == read("a.json", json.dumps(value, indent=1)) == TEXTS


def test_json_values_that_cross_the_readers_buffer_are_whole(read, monkeypatch):
    stream_json_from(monkeypatch, 2**10)
    rows = [{"n": 12345.678, "ok": True, "text": "é\\" * (number % 97) + "x"} for number in range(300)]
    rows.append({"text": "long " * 1000})
    for content in (json.dumps(rows), json.dumps({"data": rows})):
        assert read("a.json", content) == [row["text"] for row in rows]


@pytest.mark.parametrize(
    "content",
    [
        "[Verse 1]\nLa la la\n",
        "{\\rtf1 not json}\n",
        "Story\nOnce, long ago, there was\na king.\n",
        "| id | text |\n|---|---|\n| 1 | a |\n\nAnd prose.\n",
        'text, content = read()\nprint({"text": text})\nexit()\n',
        '{"title": "Front matter"}\n\nThen a\nlong\nessay.\n',
    ],
    ids=range(6),
)
def test_prose_and_code_that_look_like_data_stay_text(read, content):
    assert read("a.txt", content) == [content]


def test_a_format_can_be_named(read):
    assert read("a.jsonl", as_lines(), format="text") == [as_lines()]


def test_a_field_is_named_by_itself_by_a_path_or_with_others(read):
    content = as_lines([{"Q": "Why not?", "A": "Why indeed.", "meta": {"note": "By the way"}}] * 2)
    with pytest.raises(UserError, match=r"Q, A, meta.*data\.text_field"):
        read("a.jsonl", content)
    with pytest.raises(UserError, match="Did you mean meta"):
        read("a.jsonl", content, text_field="metas")
    assert read("a.jsonl", content, text_field="meta.note") == ["By the way"] * 2
    assert read("a.jsonl", content, text_field="q,a") == ["Why not?\n\nWhy indeed."] * 2


def test_a_title_is_not_taken_for_the_text_of_a_conversation(read):
    with pytest.raises(UserError, match="not clear"):
        read("a.jsonl", as_lines([{"title": "A chat", "turns": [{"say": "Hello there, you"}]}] * 2))


@pytest.mark.parametrize(
    ("name", "content", "place"),
    [
        (
            "a.jsonl",
            as_lines(ROWS[:2]) + '\n{"text": "cut\n' + as_lines(ROWS[2:]),
            "line 4: it is not valid JSON",
        ),
        ("a.jsonl", "{oops\n" + as_lines(), "line 1: it is not valid JSON"),
        ("a.jsonl", as_lines([*ROWS, {"id": 1}]), "line 13: it has no field text"),
        ("a.jsonl", as_lines([*ROWS, {"text": 4}]), "line 13: its field text is a number"),
        ("a.jsonl", as_lines([*ROWS, [1]]), "line 13: it has no field text"),
        (
            "a.jsonl",
            as_lines().encode() + b'{"text": "caf\xe9"}',
            "line 13: it is not utf-8",
        ),
        ("a.jsonl", as_lines() + "[" * 100_000, "line 13: it is nested more than 100"),
        (
            "a.jsonl",
            as_lines() + '{"text": "a", "b": ' + "[" * 100 + "]" * 100 + "}",
            "line 13: it is nested",
        ),
        ("a.json", json.dumps([*ROWS, {}], indent=0), r"line 62 \(row 13\): it has no field"),
        ("a.csv", as_table() + "1,2,three, four\n", "line 15: it has 4 cells"),
        ("a.csv", as_table().replace("\n3,", '\n1,2,"open\n3,'), "line 6: its quotation marks"),
        ("a.csv", as_table().encode() + b"1,2,caf\xe9", "line 15: it is not utf-8"),
        (
            "a.wet",
            as_wet() + as_wet()[:-20].rpartition(b"WARC/1.0")[2].join([b"WARC/1.0", b""]),
            "record 14: it is cut",
        ),
    ],
    ids=range(13),
)
def test_a_broken_row_is_named_or_skipped_and_counted(read, name, content, place):
    with pytest.raises(UserError, match=rf"{name}, {place}") as refusal:
        read(name, content)
    # In a file of another encoding, that would skip every row with an accent.
    assert ("data.skip_bad_rows=true" in str(refusal.value)) == ("data.encoding" not in str(refusal.value))
    tally = Tally(skip_bad_rows=True)
    assert read(name, content, tally=tally) == TEXTS
    assert tally.skipped == {BAD_ROWS: 1}


def test_skipping_is_not_advised_where_it_would_lose_a_whole_kind_of_row(read):
    rows = [{"text": "A text"}, *({"body": "Another", "text": [1]} for _ in range(5))]
    with pytest.raises(UserError, match=r"line 2: .* At least 4 more rows are broken too") as refusal:
        read("a.jsonl", as_lines(rows))
    assert "skip_bad_rows" not in str(refusal.value)


@pytest.mark.parametrize("codec", ["shift_jis", "cp1251", "gb18030"])
@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.jsonl"])
def test_an_encoding_error_says_which_languages_cp1252_is_for(read, name, codec):
    content = {"a.txt": "Привет\n", "a.csv": "text\nПривет\n", "a.jsonl": '{"text": "Привет"}\n' * 2}[name]
    with pytest.raises(
        UserError, match=r"data\.encoding=cp1252 .* Excel on Windows, .* Western European"
    ) as refusal:
        read(name, content.encode(codec))
    assert "skip_bad_rows" not in str(refusal.value)
    assert read(name, content.encode(codec), encoding=codec)[0].strip() == "Привет"


SENTENCES = [f"Is item {number} for baking?{{0}}Item {number} is for baking bread." for number in range(8)]


def typed(separator, header="question{0}text", **lines):
    rows = [lines.get(f"line_{number}", row) for number, row in enumerate(SENTENCES, 2)]
    return "\n".join([header, *rows]).format(separator) + "\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            typed(",", line_3='Why?,"An open quote', line_7='How wide?,It is 5"'),
            "line 3: a stray quotation .* line 7",
        ),
        (typed(",", "question,text,", line_4="Why?,For bread, and cake."), "line 4: a comma cuts"),
        (typed(",", "question,text,", line_5="How much?,It is 1,200 euros."), "line 5: a comma cuts"),
        (typed(",", "question,text,topic", line_4="Why?,For bread, and cake."), "line 4: a comma cuts"),
    ],
    ids=range(4),
)
def test_a_stray_quote_or_comma_that_would_shift_cells_is_named_by_its_line(read, content, message):
    with pytest.raises(UserError, match=message):
        read("a.csv", content)


def test_cells_that_only_look_shifted_are_read(read):
    texts = read("a.tsv", typed("\t", line_3='Why?\t"An open quote', line_7='How wide?\tIt is 5"'))
    assert (len(texts), texts[1], texts[5]) == (8, '"An open quote', 'It is 5"')
    for cell in (
        "Like this:\nname,age\nBo,3",
        "First, mix the flour with the water.\nThen, bake it for an hour or so.",
    ):
        assert read("a.csv", typed(",", line_3=f'How?,"{cell}"'))[1] == cell
    assert read("a.csv", typed(",", "question,text,", line_3="Why?,For bread,a note"))[1] == "For bread"
    assert len(read("a.csv", typed(",") + "Total,8\n")) == 8


def test_a_header_decides_the_separator_though_every_row_has_a_comma(read):
    with pytest.raises(UserError, match="Its fields are Frage, Antwort"):
        read("a.csv", "Frage;Antwort\n" + "What is that thing for?;It is for bread, and for cake.\n" * 9)


def test_fields_that_nothing_reads_are_named_wherever_they_occur(read):
    tally, rows = Tally(), [*[{"text": "a", "url": None}] * 300, {"text": "b", "late": 0}]
    read("a.json", json.dumps({"version": 2, "data": rows}), tally=tally)
    read("a.parquet", as_parquet([{"text": "a", "scores": [1, 2]}]), tally=tally)
    assert list(tally.unused) == ["version", "late", "scores"]


def test_broken_json_is_named_by_line(read):
    with pytest.raises(UserError, match=r"a\.json, line 3: it is not valid JSON"):
        read("a.json", '[\n{"text": "a"},\n{"text": oops},\n{"text": "b"}]')
    with pytest.raises(UserError, match="line 2: it holds a number with thousands of digits"):
        read("a.json", '[\n{"text": "a", "id": ' + "1" * 5000 + "}]")


@pytest.mark.parametrize("form", [*TEXT_FORMS, "parquet", "wet"])
def test_a_record_beyond_the_limit_is_refused(read, monkeypatch, form):
    monkeypatch.setattr(readers, "MAX_RECORD_CHARACTERS", 30)
    with pytest.raises(UserError, match="limit of 30 characters"):
        read(f"a.{form}", FORMS[form])


def test_half_a_character_is_replaced_with_a_notice(read):
    tally = Tally()
    assert read("a.jsonl", '{"text": "cut \\ud83d"}\n' * 2, tally=tally) == ["cut \ufffd"] * 2
    assert "line 1" in tally.notices["surrogates"]


@pytest.mark.parametrize("suffix", PACKERS)
def test_a_download_that_was_cut_short_is_refused(read, suffix):
    packed = PACKERS[suffix](as_lines().encode())
    with pytest.raises(UserError, match=rf"a\.{suffix}.* is damaged or cut short"):
        read(f"a.{suffix}", packed[:-6])


def test_a_cut_parquet_file_and_endless_packing_are_refused(read):
    with pytest.raises(UserError, match="not a whole Parquet file"):
        read("a.parquet", as_parquet()[:-30])
    content = b"text"
    for _ in range(7):
        content = gzip.compress(content)
    with pytest.raises(UserError, match="packed more than 5 times"):
        read("a.gz", content)


def test_a_folder_is_read_in_order_and_what_is_not_text_is_counted(tmp_path):
    files = {
        "b/code.py": b"print(1)\n",
        "a.md": b"# Title\n",
        "c.jsonl.gz": gzip.compress(as_lines().encode()),
        ".git/config": b"secret",
        ".hidden": b"secret",
        "outputs/run/.gptlab": b"",
        "outputs/run/config.yaml": b"a: 1",
        "photo.jpg": b"\xff\xd8\xff\xe0",
        "blob": bytes(range(256)),
        "essay.docx": as_zip({"[Content_Types].xml": "<a/>"}),
        "empty.txt": b"",
        "package.json": b'{"name": "a", "version": 1}',
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    (tmp_path / "b/loop").symlink_to(tmp_path)
    tally = Tally()
    assert read_documents(tmp_path, tally) == ["# Title\n", "print(1)\n", *TEXTS]
    assert tally.skipped == {HIDDEN: 3, BINARY: 3, EMPTY: 1, NO_TEXT_FIELD: 1}


def test_a_glob_may_lie_in_a_folder_whose_name_looks_like_one(tmp_path):
    (tmp_path / "Books [old]/more").mkdir(parents=True)
    for name in ("a.txt", "b.md", "more/c.txt"):
        (tmp_path / "Books [old]" / name).write_text(name, encoding="utf-8")
    assert read_documents(tmp_path / "Books [old]/*.txt") == ["a.txt"]
    assert read_documents(tmp_path / "Books [old]/**/*.txt") == ["a.txt", "more/c.txt"]
    assert read_documents(tmp_path / "Books [old]/**") == ["a.txt", "b.md", "more/c.txt"]


def test_an_encoding_given_for_one_legacy_file_garbles_none_of_the_folders_others(tmp_path):
    for codec in ("cp1252", "utf-8", "utf-16"):
        (tmp_path / codec).write_bytes("café au lait".encode(codec))
    with pytest.raises(UserError, match=r"utf-8 is UTF-8, .* with a byte order mark"):
        read_documents(tmp_path, encoding="cp1252")
    (tmp_path / "utf-8").write_bytes("café au lait".encode("utf-8-sig"))
    assert read_documents(tmp_path, encoding="cp1252") == ["café au lait"] * 3


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ('[{"text": "a\tb\nc"}, {"text": "NaN,]", "x": [NaN, -Infinity, 1e400]},\n]', ["a\tb\nc", "NaN,]"]),
        (
            '[{"text": "\\ud83d \\ud83d\\ude00 \\udc00", "id": 123456789012345678901234}]',
            ["\ufffd 😀 \ufffd"],
        ),
        ('[{"text": "a"}]\n\ufeff[{"text": "b"}]\x1a', ["a", "b"]),
    ],
    ids=range(3),
)
def test_json_that_a_strict_parser_refuses_is_read(read, content, texts):
    assert read("a.json", content) == texts


@pytest.mark.parametrize(
    ("end", "cause"),
    [
        (b'{"text": "b', "the file is cut short"),
        (b'{"text": "\xe9"}]', "it is not utf-8"),
        (b"[" * 200 + b"]" * 201, "it is nested"),
        (b'{"text": oops}]', "it is not valid JSON"),
        (b"1" * 5000 + b"]", "it holds a number with thousands of digits"),
    ],
    ids=range(5),
)
@pytest.mark.parametrize(("streamed_from", "place"), [(2**22, "line 2"), (8, "after row 1")])
def test_json_is_read_up_to_its_first_fault_if_bad_rows_are_skipped(
    read, monkeypatch, streamed_from, place, end, cause
):
    stream_json_from(monkeypatch, streamed_from)
    content = b'[\n{"text": "a"}, ' + end
    with pytest.raises(UserError, match=f"{place}: {cause}"):
        read("a.json", content)
    assert read("a.json", content, skip_bad_rows=True) == ["a"]


def test_a_huge_json_file_must_be_strict_and_have_no_endless_record(read, monkeypatch):
    stream_json_from(monkeypatch, 8)
    with pytest.raises(UserError, match=r"must be strict, with no NaN.*JSON Lines"):
        read("a.json", '[{"text": "a", "score": NaN}]')
    monkeypatch.setattr(readers, "MAX_RECORD_CHARACTERS", 100)
    assert read("a.json", json.dumps([{"text": "a"}] * 50)) == ["a"] * 50
    with pytest.raises(UserError, match="limit of 100 characters"):
        read("a.json", json.dumps([{"text": "a", "id": "b" * 200}]))


@pytest.mark.parametrize("streamed_from", [2**22, 8])
def test_a_number_in_json_keeps_its_digits(tmp_path, monkeypatch, streamed_from):
    stream_json_from(monkeypatch, streamed_from)
    (tmp_path / "a.json").write_text(
        '[{"prompt": "a", "answer": 1.50}, {"prompt": "b", "answer": 0.0000001}]'
    )
    examples, _ = examples_in(tmp_path / "a.json")
    assert [example.content.turns[-1].text for example in examples] == ["1.50", "0.0000001"]


TOY_READER = """
from gptlab.data.readers import Row, reader

@reader("Toy", lambda stream: stream.head.startswith(b"TOY\\n"))
def read_toy(stream, tally):
    stream.file.readline()
    for number, line in enumerate(stream.file, 2):
        yield Row(f"line {number}", {"text": line.decode().strip()})
"""


def test_a_new_format_is_one_file_among_the_readers(read, tmp_path, monkeypatch):
    (tmp_path / "toy.py").write_text(TOY_READER, encoding="utf-8")
    monkeypatch.setattr(readers, "__path__", [*readers.__path__, str(tmp_path)])
    formats.import_readers.cache_clear()
    tally = Tally()
    try:
        assert read("a.gz", gzip.compress(b"TOY\none\ntwo\n"), tally=tally) == ["one", "two"]
    finally:
        del readers.READERS["Toy"]
    assert tally.formats == {"Toy, field text": 1}
