"""The pages of fine-tunes lead with how many answers are right."""

import csv
import shutil

import pytest

from gptlab.runs.sweep_table import gather_rows, record_job, write_csv
from tests.reporting.support import (
    FIXTURES,
    HOSTILE,
    edit_json,
    finished_fine_tune,
    mail_side,
    page_of,
    side_of,
)
from tests.support import read_json

pytestmark = pytest.mark.usefixtures("quick_plots")


def test_the_page_names_base_and_data_and_then_the_match_rates_and_forgetting(tmp_path):
    sides = {"trained": mail_side(7, 1), "held_out": mail_side(8), "test": mail_side(29, 1)}
    page = page_of(finished_fine_tune(tmp_path / "run", **sides))
    assert page.texts["dt"][:7] == [
        "Base",
        "Data",
        "Method",
        "Model",
        "test match",
        "held-out match",
        "forgetting",
    ]
    assert (
        "format-1-lora/base" in page.text and "sheet.jsonl" in page.text and "bits per byte" not in page.text
    )
    assert "29 of 30, 95% interval 83–99%" in page.text and "8 of 8, 95% interval 68–100%" in page.text
    assert page.texts["h2"][:4] == ["Verdict", "Fields", "Wrong answers", "Learning"]
    assert ["urgency", "97%", "100%", "88%", "test: high → low ×1"] in page.rows
    assert page.texts["h3"][:3] == [
        "test: differs in urgency",
        "trained on: differs in urgency",
        "test: right",
    ]
    assert page.texts["mark"] == ["urgency: high", "urgency: low"] * 2


@pytest.mark.parametrize(
    ("expected", "answer", "marked"),
    [
        ("It is in Paris.", "it is in Lyon.", ["Paris", "Lyon"]),
        ('{"a": "1", "b": 2}', '{"a": 1, "b": 2}', ['a: "1"', "a: 1"]),
        ('{"a": null}', '{"b": 2}', ["a: (empty)", "b: (missing)", "b: 2", "a: (missing)"]),
        ('{"a": 1}', '{"a": 1', ["}"]),
        ('{"a": "b"}', f'{{"a": "{HOSTILE}"}}', ["a: b", f"a: {HOSTILE}"]),
    ],
)
def test_what_differs_is_marked_and_stays_text(tmp_path, expected, answer, marked):
    page = page_of(finished_fine_tune(tmp_path / "run", trained=side_of([(expected, answer)])))
    assert page.texts["mark"] == marked and "match on training rows" in page.texts["dt"]


def test_long_answers_are_not_called_wrong(tmp_path):
    page = page_of(finished_fine_tune(tmp_path / "run", trained=side_of([("a b " * 20, "b c " * 20)])))
    assert "Answers" in page.texts["h2"] and not page.texts["mark"] and "Wrong answers" not in page.text


def test_a_verdict_of_an_earlier_release_gets_its_match_rate(tmp_path):
    run, side = finished_fine_tune(tmp_path / "run"), mail_side(3, 1)
    old = {key: side[key] for key in ("answers", "kind", "match", "base_match", "overlap", "parses")}
    edit_json(
        run / "summary.json", verdict={"examples": 9, "memorized": False, "trained": old, "held_out": old}
    )
    page = page_of(run)
    assert "held-out match75%3 of 4" in page.text and "urgency: low" in page.texts["mark"]


@pytest.mark.parametrize("key", ["count", "fields", "kind", "answers", "parses"])
def test_a_damaged_side_is_named_and_the_others_are_shown(tmp_path, key):
    run = finished_fine_tune(
        tmp_path / "run", trained=mail_side(8), test=mail_side(3, 1), held_out=mail_side(8)
    )
    verdict = read_json(run / "summary.json")["verdict"]
    edit_json(run / "summary.json", verdict=verdict | {"test": verdict["test"] | {key: "x"}})
    page = page_of(run)
    assert "wrong value for test" in page.text and "8 of 8" in page.text and "3 of 4" not in page.text


@pytest.fixture
def two_jobs(tmp_path):
    """The second has more held-out answers right, although the first has the better loss and test score."""
    sides = [
        {"val_loss": 0.1, "held_out": mail_side(7, 3), "test": mail_side(10)},
        {"val_loss": 0.9, "held_out": mail_side(9, 1), "test": mail_side(8, 2)},
    ]
    return [finished_fine_tune(tmp_path / f"s/{job}", trained=mail_side(8), **sides[job]) for job in (0, 1)]


def test_a_comparison_names_the_best_by_held_out_matches_and_has_no_empty_row(two_jobs):
    page = page_of(two_jobs[0], f"compare={two_jobs[1]}")
    assert (
        "best by held-out matchs/190%\n9 of 10" in page.text.replace("\\", "/")
        and "may be chance" in page.text
    )
    assert page.rows[2:4] == [["held-out match", "70%", "90%"], ["test match", "100%", "80%"]]
    assert all(len(row) > 1 for row in page.rows) and "preference" not in page.text


def test_the_losses_of_different_tasks_name_no_best_run(two_jobs, tmp_path):
    other = shutil.copytree(FIXTURES / "format-2-dpo/run", tmp_path / "pairs")
    edit_json(other / "summary.json", status="finished")
    page = page_of(two_jobs[0], f"compare={other}")
    assert "best by" not in page.text and "different tasks" in page.text
    assert ["data", "sheet.jsonl", "preferences.jsonl"] in page.rows


def test_so_does_a_sweep_in_its_page_and_its_table(two_jobs):
    sweep = two_jobs[0].parent
    for job, rank in zip(two_jobs, (8, 32), strict=True):
        record_job(job, [f"lora.rank={rank}"], 0, "")
    write_csv(sweep, gather_rows(sweep))
    with (sweep / "sweep.csv").open(encoding="utf-8") as file:
        rows = [(row["val_match"], row["test_match"], row["best"]) for row in csv.DictReader(file)]
    assert rows == [("0.7", "1.0", "false"), ("0.9", "0.8", "true")]
    page = page_of(sweep)
    assert "best by held-out matchlora.rank=32" in page.text and page.rows[2][-1] == "best held-out match"
    assert "7 of 10, 95% interval 40–89%" in page.text
    assert next(iter(page.images)) == "match-by-lora.rank"
