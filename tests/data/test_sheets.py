"""A spreadsheet gives the rows that its program shows."""

import io
import zipfile

import pytest

from gptlab.config.schema import DataConfig
from gptlab.data.readers import ERROR_CELLS, HIDDEN_CELLS, HIDDEN_COLUMNS, HIDDEN_ROWS, Stream, Tally
from gptlab.data.readers.formats import open_contents
from gptlab.data.readers.text_field import TextField
from gptlab.errors import UserError
from tests.data.office_files import FORMATS, open_document, workbook
from tests.data.test_readers import as_zip
from tests.support import read_documents


def rows_of(content, tally=None):
    stream = Stream("book", content, io.BytesIO(content))
    tables = open_contents(stream, DataConfig(), TextField("question,text"), tally or Tally())
    return [row.value for table in tables for row in table.rows]


def edited(content, old, new):
    with zipfile.ZipFile(io.BytesIO(content)) as book:
        parts = {name: book.read(name) for name in book.namelist()}
    assert any(old in part for part in parts.values())
    return as_zip({name: part.replace(old, new) for name, part in parts.items()})


def calc_sheet(*rows, columns=""):
    return open_document("spreadsheet", f'<table:table table:name="S">{columns}{"".join(rows)}</table:table>')


def calc_row(*cells, attributes=""):
    written = (cell if cell.startswith("<table") else calc_cell(cell) for cell in cells)
    return f"<table:table-row {attributes}>{''.join(written)}</table:table-row>"


def calc_cell(text, attributes=""):
    return f"<table:table-cell {attributes}><text:p>{text}</text:p></table:table-cell>"


def test_a_number_is_spelled_as_the_sheet_shows_it():
    assert rows_of(workbook([["text"], *([cell] for cell in FORMATS.values())])) == [
        {"text": shown} for shown in FORMATS
    ]


def test_where_the_file_does_not_say_how_a_value_is_shown_it_is_plain():
    cells = [[(45717, "mm-dd-yy")], [(-1.5, "yyyy-mm-dd")], [(45718, "[$-407]d. mmmm yyyy")]]
    assert [row["text"] for row in rows_of(workbook([["text"], *cells]))] == [
        "2025-03-01",
        "-1.5",
        "2025-03-02",
    ]


def test_what_is_hidden_is_left_out_and_counted():
    rows = [
        ["question", "pin", "answer"],
        ["SECRET", 1, "SECRET"],
        ["Why?", 2, "So."],
        ["How?", 3, ("SECRET", ";;;")],
        ["Who?", 4, "#N/A"],
    ]
    found = rows_of(workbook(rows, hidden=[2, "B"]), tally := Tally())
    assert [list(row.values()) for row in found] == [["Why?", "So."], ["How?", ""], ["Who?", ""]]
    assert tally.skipped == {HIDDEN_ROWS: 1, HIDDEN_COLUMNS: 1, HIDDEN_CELLS: 1, ERROR_CELLS: 1}
    assert "Skipped hidden columns: 1. The first: book, sheet Sheet, column B." in tally.warnings()


def test_calcs_hidden_and_filtered_rows_and_its_merges_are_read_alike():
    content = calc_sheet(
        calc_row("question", "pin", "answer"),
        calc_row(
            "SECRET", "1", "SECRET", attributes='table:visibility="filter" table:number-rows-repeated="2"'
        ),
        calc_row("Why?", "2", calc_cell("So.", 'table:number-rows-spanned="2"')),
        calc_row("How?", "3", "<table:covered-table-cell><text:p>SECRET</text:p></table:covered-table-cell>"),
        calc_row(calc_cell("", 'office:value="4711"')),
        columns='<table:table-column/><table:table-column table:visibility="collapse"/>',
    )
    tally = Tally()
    assert rows_of(content, tally) == [
        {"question": question, "answer": "So."} for question in ("Why?", "How?")
    ]
    assert tally.skipped == {HIDDEN_ROWS: 2, HIDDEN_COLUMNS: 1, HIDDEN_CELLS: 1}


@pytest.mark.parametrize(("hidden", "place"), [("B", "column B"), (2, "row 2")])
def test_a_refusal_says_that_what_it_misses_may_be_hidden(tmp_path, hidden, place):
    rows = [["id", "text"], [1, "A text"]]
    (path := tmp_path / "a.xlsx").write_bytes(workbook(rows, hidden=[hidden]))
    with pytest.raises(UserError, match=f"such as {place}, are not read: show any"):
        read_documents(path)
    path.write_bytes(workbook(rows))
    assert read_documents(path) == ["A text"]


HEADER = ["question", "answer", "label"]
FILLED = [["Why?", "So.", "FALSE"], ["How?", "So.", "FALSE"]]


@pytest.mark.parametrize(
    ("rows", "merges"),
    [
        ([HEADER, ["Why?", "So.", False], ["How?"]], ["B2:B3", "C2:C3"]),
        ([HEADER, ["Why?", "So.", False], ["How?"]], ["B2:B900", "C2:C3"]),
        ([["Question"], HEADER, *FILLED, ["Total", None, 2]], ["A1:C1", "A5:B5"]),
        ([HEADER, FILLED[0], [], FILLED[1]], ["A2:A3", "B2:B3", "C2:C3"]),
        ([[a, b, None, c] for a, b, c in (HEADER, *FILLED)], ["B1:C1", "B2:C2", "B3:C3"]),
        ([["question", "What we say"], [None, "answer", "label"], *FILLED], ["A1:A2", "B1:C1"]),
        ([["Text", None, "Review"], HEADER, *FILLED], ["A1:B1"]),
    ],
    ids=["down", "past the end", "title and total", "tall rows", "wide column", "two levels", "groups"],
)
def test_a_merged_value_fills_its_range(rows, merges):
    assert rows_of(workbook(rows, merges)) == [dict(zip(HEADER, row, strict=True)) for row in FILLED]


def test_a_heading_across_the_table_is_not_its_own_answer():
    rows = rows_of(workbook([HEADER, ["Part one"], *FILLED], ["A2:C2"]))
    assert rows[0] == {"question": "Part one", "answer": "", "label": ""}


def test_a_formula_that_was_never_calculated_is_refused():
    content = workbook([["question", "answer"], ["Add 2 and 2.", "=2+2"]])
    with_zero = edited(content, b"<v></v>", b"<v>0</v>")  # as XlsxWriter saves it
    in_calc = calc_sheet(
        calc_row("question", "answer"), calc_row("Add.", '<table:table-cell table:formula="=4"/>')
    )
    for uncalculated in (content, with_zero, in_calc):
        with pytest.raises(UserError, match=r"never calculated, as in cell B2\. Open it"):
            rows_of(uncalculated)
    assert rows_of(edited(content, b"<v></v>", b"<v>4</v>"))[0]["answer"] == "4"
    assert rows_of(edited(with_zero, b' fullCalcOnLoad="1"', b""))[0]["answer"] == "0"
    assert rows_of(edited(content, b'<c r="B2">', b'<c r="B2" t="str">'))[0]["answer"] == ""


@pytest.mark.parametrize(
    "row",
    [
        calc_row('a<text:s text:c="3000000000"/>b'),
        calc_row(
            calc_cell("a", 'table:number-columns-repeated="9999"'),
            attributes='table:number-rows-repeated="99999"',
        ),
    ],
    ids=["spaces", "cells"],
)
def test_a_small_sheet_that_repeats_itself_beyond_the_limit_is_refused(row):
    with pytest.raises(UserError, match="more than the limit of"):
        rows_of(calc_sheet(calc_row("text"), row))
