import gzip

import openpyxl
import pytest

from gptlab.errors import UserError
from gptlab.inference.prompts import read_prompts

ASKED = ["Who, then?", "Say\nwhy."]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", 'id,Question,answer\n1,"Who, then?",Zoë\n2,"Say\nwhy.",No\n', ASKED),
        ("a.csv", 'prompt\n"Who, then?"\n"Say\nwhy."\n', ASKED),
        ("a.tsv", 'question\tanswer\nWho, then?\tZoë\n"Say\nwhy."\tNo\n', ASKED),
        ("a.txt", 'id;prompt\n1;Who, then?\n2;"Say\nwhy."\n', ASKED),
        ("a.json", '[\n  {"prompt": "Who, then?"},\n  {"prompt": "Say\\nwhy."}\n]', ASKED),
        ("a.json", '["Who, then?", "Say\\nwhy."]', ASKED),
        ("a.jsonl", '{"question": "Who, then?"}\n{"question": "Say\\nwhy."}\n', ASKED),
        ("a.csv.gz", 'question,answer\n"Who, then?",Zoë\n"Say\nwhy.",No\n', ASKED),
        ("a.csv", "instruction,input\nAdd.,1 + 2\nGreet.,\n", ["Add.\n\n1 + 2", "Greet."]),
        (
            "a.txt",
            "Who, then?\nWell, why?\n[1] And so?\n12\n",
            ["Who, then?", "Well, why?", "[1] And so?", "12"],
        ),
    ],
)
def test_a_table_gives_its_rows_and_a_text_its_lines(tmp_path, name, content, expected):
    (path := tmp_path / name).write_bytes(
        gzip.compress(content.encode()) if ".gz" in name else content.encode()
    )
    assert read_prompts(str(path)) == expected


def test_a_sheet_gives_the_column_that_the_run_was_trained_on(tmp_path):
    book = openpyxl.Workbook()
    for row in [("ticket", "email"), *enumerate(ASKED)]:
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    assert read_prompts(str(tmp_path / "a.xlsx"), "email") == ASKED


@pytest.mark.parametrize(
    ("content", "message", "mended"),
    [
        (b"ticket,email\n1,Help me\n", "Name that one `prompt`", b"ticket,prompt\n1,Help me\n"),
        (b"system,prompt\nBe brief,Help me\n", "give its text as system=", b"prompt\nHelp me\n"),
        (b"id,prompt\n1,Help me\n2,\n", "line 3 has no prompt", b"id,prompt\n1,Help me\n"),
        (b"id,prompt\n1,Caf\xe9 or tea?\n", "UTF-8", b"id,prompt\n1,Help me\n"),
    ],
)
def test_a_table_that_is_unclear_is_refused_with_advice_that_works(tmp_path, content, message, mended):
    (path := tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(UserError, match=message) as refusal:
        read_prompts(str(path))
    assert "data." not in str(refusal.value)
    path.write_bytes(mended)
    assert read_prompts(str(path)) == ["Help me"]


def test_a_table_is_known_without_its_suffix(tmp_path):
    (path := tmp_path / "export").write_text(
        'ticket,email\n1,"Who, then?"\n2,"Say\nwhy."\n', encoding="utf-8"
    )
    assert read_prompts(str(path), "email") == ASKED
    with pytest.raises(UserError, match="Name that one `prompt`"):
        read_prompts(str(path))
