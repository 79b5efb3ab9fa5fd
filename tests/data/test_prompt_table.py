"""A table to fill in gives every row as it stands, with the prompt that training would find."""

import datetime
import json
import tracemalloc
from decimal import Decimal

import pytest

from gptlab.config.schema import DataConfig, FinetuningConfig
from gptlab.data.prompt_table import NO_PROMPT, PromptTable
from gptlab.errors import UserError
from tests.data.office_files import open_document
from tests.data.support import TABLE_FORMATS, examples_in, save_table

MAIL_KEYS = {"prompt_field": "email", "answer_field": "kind,id"}


def table_of(path, prompt_fields=(), **keys):
    return PromptTable(DataConfig(path=str(path)), FinetuningConfig(**keys), prompt_fields)


def prompts_of(table):
    return [row.prompt and [turn.text for turn in row.prompt.turns] for row in table]


def chat(*texts):
    roles = ("user", "assistant")
    return [{"role": roles[number % 2], "content": text} for number, text in enumerate(texts)]


@pytest.mark.parametrize("suffix", TABLE_FORMATS)
def test_every_row_and_column_is_kept_and_a_row_with_no_prompt_is_marked(tmp_path, suffix):
    rows = [
        {"ticket": "007", "Email": "Hi,\nZoë", "split": "test", "image": "a.png"},
        {"ticket": "008", "Email": " ", "split": "train", "image": "b.png"},
        {"ticket": "009", "Email": "Bye", "split": "val", "image": "c.png"},
    ]
    table = table_of(save_table(tmp_path / f"a.{suffix}", rows), **MAIL_KEYS)
    assert prompts_of(table) == [["Hi,\nZoë"], None, ["Bye"]]
    found = list(table)
    assert [row.problem for row in found] == [None, NO_PROMPT, None]
    assert [found[0].cells, found[2].cells] == [rows[0], rows[2]]
    assert (found[1].cells["ticket"], table.warnings()) == ("008", [])


@pytest.mark.parametrize("suffix", ["xlsx", "parquet"])
def test_values_keep_their_types(tmp_path, suffix):
    row = {"email": "a", "n": 7, "share": 0.5, "paid": False, "none": None, "day": datetime.date(2025, 3, 1)}
    row["sent"] = datetime.datetime(2025, 3, 1, 9, 30)
    if suffix == "parquet":
        row |= {"price": Decimal("1.50"), "file": b"\xff", "sizes": [1, 2], "wait": datetime.timedelta(1)}
    (found,) = table_of(save_table(tmp_path / f"a.{suffix}", [row]), **MAIL_KEYS)
    assert found.cells == row
    assert all(isinstance(found.cells[name], type(value)) for name, value in row.items())


@pytest.mark.parametrize(
    ("row", "answer_fields", "keys"),
    [
        ({"instruction": "Add", "input": "1 2", "system": "Be brief", "output": "3"}, ["output"], {}),
        ({"question": "Why?", "history": [["Hi", "Hello"]], "answer": "So"}, ["answer"], {"system": "Obey"}),
        ({"prompt": "Hi", "chosen": "Hello", "rejected": "Go"}, ["chosen", "rejected"], {}),
        ({"prompt": chat("Hi", "Hello", "Why?"), "completion": "So"}, ["completion"], {}),
        ({"messages": chat("Hi"), "context": "A shop", "response": "Hello"}, ["response"], {}),
        (
            {"a": "A", "b": "B", "c": "C", "d": None},
            ["c", "d"],
            {"prompt_field": "a,b", "answer_field": "c,d"},
        ),
        (
            {"q": "Hi", "w": "Yes", "l": "No"},
            ["w", "l"],
            {"prompt_field": "q", "answer_field": "w", "rejected_field": "l"},
        ),
    ],
    ids=["Alpaca", "history", "preferences", "chat prompt", "chat", "named", "named preferences"],
)
def test_the_prompt_is_that_of_training_with_or_without_the_answer(tmp_path, row, answer_fields, keys):
    labelled = save_table(tmp_path / "a.jsonl", [row])
    (example,), tally = examples_in(labelled, **keys)
    *prompt, answer = example.content.turns
    new = save_table(tmp_path / "b.jsonl", [{name: row[name] for name in row if name not in answer_fields}])
    for path, expected in ((labelled, answer.text), (new, None)):
        (found,) = table_of(path, tally.prompt_fields, **keys)
        assert [(turn.role, turn.text) for turn in found.prompt.turns] == [
            (turn.role, turn.text) for turn in prompt
        ]
        assert found.expected == expected


def test_cells_of_an_ods_keep_their_types_and_an_id_keeps_its_zeros(tmp_path):
    cells = {
        "email": ('"string"', "Hi"),
        "share": ('"percentage" office:value="0.5"', "50%"),
        "id": ('"float" office:value="123"', "00123"),
        "day": ('"date" office:date-value="2025-03-01"', "01.03.25"),
    }
    cell = "<table:table-cell office:value-type={}><text:p>{}</text:p></table:table-cell>".format
    header = "".join(cell('"string"', name) for name in cells)
    values = "".join(cell(attributes, text) for attributes, text in cells.values())
    rows = "".join(f"<table:table-row>{row}</table:table-row>" for row in (header, values))
    (tmp_path / "a.ods").write_bytes(open_document("spreadsheet", f"<table:table>{rows}</table:table>"))
    (row,) = table_of(tmp_path / "a.ods", **MAIL_KEYS)
    assert row.cells == {"email": "Hi", "share": 0.5, "id": "00123", "day": datetime.date(2025, 3, 1)}


def test_a_chat_is_asked_up_to_its_last_answer(tmp_path):
    chats = [chat("a", "b", "c", "d"), chat("e"), [], [{"role": "ghost", "content": "f"}]]
    table = table_of(save_table(tmp_path / "a.jsonl", [{"messages": turns} for turns in chats]))
    assert prompts_of(table) == [["a", "b", "c"], ["e"], None, None]
    answered, _, empty, broken = table
    assert (answered.expected, empty.problem) == ("d", NO_PROMPT)
    assert "has the role 'ghost'" in broken.problem


def test_a_table_with_a_turn_to_a_row_gives_a_row_for_each_conversation_with_its_id(tmp_path):
    (tmp_path / "a.csv").write_text("chat_id,role,content\n7,user,a\n8,user,d\n7,assistant,b\n7,user,c\n")
    table = table_of(tmp_path / "a.csv")
    assert prompts_of(table) == [["a", "b", "c"], ["d"]]
    assert [row.cells["chat_id"] for row in table] == ["7", "8"]


def test_the_field_that_the_run_found_wins_over_a_more_usual_one(tmp_path):
    path = save_table(tmp_path / "a.csv", [{"instruction": "a note", "question": "Why?"}])
    assert prompts_of(table_of(path, ["question"])) == [["Why?"]]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "Mails of March;\n;\nid;EMAIL\n1;a, b\n;\n2;c\n"),
        ("a.csv", "email\na, b\nc\n"),
        ("a.csv", 'id,prompt\n1,"a, b"\n2,c\n'),
        ("a.txt", "a, b\n\nc\n"),
        ("a.json", '["a, b", "c"]'),
        ("a.json", '{"data": [{"id": 1, "mails": [{"email": "a, b"}, {"email": "c"}]}]}'),
    ],
    ids=["title", "one column", "usual name", "lines", "strings", "nested"],
)
def test_prompts_are_found_however_the_file_was_saved(tmp_path, name, content):
    (tmp_path / name).write_text(content, encoding="utf-16")
    assert prompts_of(table_of(tmp_path / name, **MAIL_KEYS)) == [["a, b"], ["c"]]


@pytest.mark.parametrize(
    ("content", "prompt_field", "message"),
    [
        ("id,mail\n1,a\n", "email", "has no field email, which the run read.*Its fields are id, mail"),
        ("ticket\n1000\n1001\n", "email", "has no field email"),
        ("id,subject\n1,a\n", "subject,body", "has no field body"),
        ("id,mail\n1,a\n", None, "not clear which field"),
        ("id,email\n", "email", "has no rows"),
        ("id,email\n1,a\n2,b,c\n", "email", "line 3: it has 3 cells"),
    ],
)
def test_a_table_whose_prompts_cannot_be_told_is_refused(tmp_path, content, prompt_field, message):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(UserError, match=message):
        list(table_of(tmp_path / "a.csv", prompt_field=prompt_field))


def test_a_separator_at_the_end_of_each_line_adds_no_column(tmp_path):
    (tmp_path / "a.csv").write_text("id,email,note,\n1,a,,\n")
    (row,) = table_of(tmp_path / "a.csv", **MAIL_KEYS)
    assert row.cells == {"id": "1", "email": "a", "note": ""}


def test_memory_does_not_grow_with_the_rows(tmp_path):
    line = json.dumps({"email": "a" * 20_000}) + "\n"
    (tmp_path / "a.jsonl").write_text(line * 1000)
    tracemalloc.start()
    try:
        count = sum(1 for _ in table_of(tmp_path / "a.jsonl", **MAIL_KEYS))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert count == 1000
    assert peak < len(line) * count / 2
