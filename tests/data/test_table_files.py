import csv
import datetime
import json

import openpyxl
import pytest
from pyarrow import parquet

from gptlab.data import table_files
from gptlab.data.readers import Number
from gptlab.data.table_files import check_room, destination, write_table
from gptlab.errors import UserError

FORMULAS = ["=1+1", "+49 30 1", "-2+3", "@SUM(A1)", "\t=1", " =1"]
TEXTS = ["007", "-5", "-", "#N/A", 'Zoë said "no",\r\nand left', "TRUE"]


def written(path, rows, **options):
    columns = list(dict.fromkeys(column for row in rows for column in row))
    return write_table(path, columns, lambda: rows, **options)


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def test_in_csv_a_formula_stands_behind_an_apostrophe_and_all_else_is_as_it_was(tmp_path, caplog):
    assert written(tmp_path / "a.csv", [{"=name": text} for text in FORMULAS + TEXTS]) == 7
    assert [cell for (cell,) in read_csv(tmp_path / "a.csv")] == [
        *(f"'{text}" for text in ["=name", *FORMULAS]),
        *TEXTS,
    ]
    assert "behind an apostrophe: 7 cells" in caplog.text
    written(tmp_path / "b.csv", [{"a": "ë"}], for_excel=True)
    assert (tmp_path / "b.csv").read_bytes() == "\ufeffa\r\në\r\n".encode()


def test_in_xlsx_every_text_is_a_text_cell(tmp_path):
    assert written(tmp_path / "a.xlsx", [{"a": text} for text in [*FORMULAS, *TEXTS, "\a _x0041_"]]) == 6
    cells = [cell for (cell,) in openpyxl.load_workbook(tmp_path / "a.xlsx").active["A2:A14"]]
    assert [cell.value for cell in cells] == [*FORMULAS, *TEXTS, "_x0007_ _x005F_x0041_"]
    assert {cell.data_type for cell in cells} == {"s"}


def test_values_keep_their_types_as_far_as_each_format_has_them(tmp_path):
    noon = datetime.datetime(2020, 1, 2, 12)
    row = {"id": 2**60, "price": Number("1.50"), "long": Number("0.12345678901234567891"), "when": noon}
    rows = [row | {"ok": True, "tags": ["é", None], "none": None}]
    for suffix in ("csv", "xlsx", "jsonl", "parquet"):
        written(tmp_path / f"a.{suffix}", rows)
    big, long, when, tags = str(2**60), "0.12345678901234567891", "2020-01-02T12:00:00", '["é", null]'
    assert read_csv(tmp_path / "a.csv")[1] == [big, "1.50", long, when, "true", tags, ""]
    sheet = list(openpyxl.load_workbook(tmp_path / "a.xlsx").active.values)
    assert sheet[1] == (big, 1.5, long, noon, True, tags, None)
    line = json.loads((tmp_path / "a.jsonl").read_bytes(), parse_float=str)
    assert list(line.values()) == [2**60, "1.50", long, when, True, ["é", None], None]
    assert parquet.read_table(tmp_path / "a.parquet").to_pylist() == [rows[0] | {"long": long}]


def test_a_parquet_column_gets_the_type_that_holds_its_last_row_too(tmp_path, monkeypatch):
    monkeypatch.setattr(table_files, "_PARQUET_BATCH_CHARACTERS", 1)
    rows = [
        {"late": None, "wider": 1, "mixed": 1, "large": 2**60 + 1, "empty": {}},
        {"late": 3, "wider": 1.5, "mixed": "a", "large": 0.5, "new": "b"},
    ]
    written(tmp_path / "a.parquet", rows)
    assert parquet.read_table(tmp_path / "a.parquet").to_pydict() == {
        "late": [None, 3],
        "wider": [1.0, 1.5],
        "mixed": ["1", "a"],
        "large": [str(2**60 + 1), "0.5"],
        "empty": ["{}", None],
        "new": [None, "b"],
    }


@pytest.mark.parametrize(
    ("name", "message"),
    [("taken.csv", "never overwrites"), ("a.txt", ".csv, .xlsx"), ("taken.csv/a.csv", "not a folder")],
)
def test_a_place_that_cannot_be_written_is_refused_before_the_work(tmp_path, name, message):
    (tmp_path / "taken.csv").touch()
    with pytest.raises(UserError, match=message):
        destination(str(tmp_path / name))


def test_what_a_sheet_cannot_hold_is_refused_or_counted(tmp_path, caplog):
    check_room(tmp_path / "a.csv", rows=2**20, columns=1, longest_cell=40_000)
    with pytest.raises(UserError, match="1,048,576 rows, and xlsx holds 1,048,575"):
        check_room(tmp_path / "a.xlsx", rows=2**20, columns=1, longest_cell=1)
    written(tmp_path / "a.xlsx", [{"a": "x" * 40_000}])
    assert "1 cell had more than the 32,767 characters" in caplog.text
