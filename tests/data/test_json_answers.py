"""Several answer columns are learned as one JSON object."""

import datetime
import json

import pytest

from gptlab.config.arguments import read_arguments
from gptlab.config.compose import FINETUNE, compose
from gptlab.config.options import parse
from gptlab.config.schema import FinetuningConfig
from gptlab.errors import UserError
from tests.data.support import TABLE_FORMATS, examples_in, save_table

DAY = datetime.datetime(2025, 3, 1)
ORDERS = [
    {"mail": "Wo ist 00123?", "id": "00123", "city": "Köln", "count": 7, "paid": True, "note": None},
    {"mail": "Where is it?", "id": None, "city": " 東京 ", "count": None, "paid": False, "note": None},
]


def answers_in(path, answer_field, prompt_field="mail"):
    examples, _ = examples_in(path, prompt_field=prompt_field, answer_field=answer_field)
    return [example.content.turns[-1].text for example in examples]


@pytest.mark.parametrize("suffix", TABLE_FORMATS)
def test_every_format_gives_the_same_answers_in_the_given_order(tmp_path, suffix):
    path = save_table(tmp_path / f"a.{suffix}", ORDERS)
    assert answers_in(path, "city,id,count,paid,note") == [
        '{"city": "Köln", "id": "00123", "count": "7", "paid": true, "note": null}',
        '{"city": "東京", "id": null, "count": null, "paid": false, "note": null}',
    ]


@pytest.mark.parametrize("suffix", TABLE_FORMATS)
def test_whole_numbers_that_pandas_saved_as_floats_lose_their_decimal_point(tmp_path, suffix):
    rows = [{"mail": "a", "id": 48213.0, "price": 2.5}, {"mail": "b", "id": None, "price": 0.1}]
    assert answers_in(save_table(tmp_path / f"a.{suffix}", rows), "id,price") == [
        '{"id": "48213", "price": "2.5"}',
        '{"id": null, "price": "0.1"}',
    ]


def test_cells_stay_as_typed_and_a_list_stays_a_list(tmp_path):
    (tmp_path / "a.csv").write_text('mail,version,tags\na,2.0,"[""x"", ""y""]"\nb,1.50,[]\nc,1e3,None\n')
    assert list(map(json.loads, answers_in(tmp_path / "a.csv", "version,tags"))) == [
        {"version": "2.0", "tags": ["x", "y"]},
        {"version": "1.50", "tags": []},
        {"version": "1e3", "tags": "None"},
    ]


def test_a_timestamp_in_parquet_can_be_an_answer(tmp_path):
    path = save_table(tmp_path / "a.parquet", [{"mail": "a", "due": DAY, "sent": DAY.replace(hour=9)}])
    assert answers_in(path, "due,sent") == ['{"due": "2025-03-01", "sent": "2025-03-01 09:00:00"}']


@pytest.mark.parametrize(
    ("given", "answer"),
    [
        ("City, State", "Reno, NV"),
        ("a,b", "both"),
        ("KIND, city, state,a,b", '{"KIND": "x", "city, state": "Reno, NV", "a,b": "both"}'),
        ("[kind,city_state]", '{"kind": "x", "city_state": "Reno, NV"}'),
        ("['kind', 'City, State']", '{"kind": "x", "City, State": "Reno, NV"}'),
        ("kind,kind,", "x"),
    ],
)
def test_names_may_hold_commas_and_differ_in_case(tmp_path, given, answer):
    rows = [{"Subject, body": "Hi", "Kind": "x", "City, State": "Reno, NV", "a,b": "both"}]
    assert answers_in(save_table(tmp_path / "a.csv", rows), given, "Subject, body") == [answer]


def test_an_answer_column_with_a_special_name_is_only_an_answer(tmp_path):
    row = {"question": "Hi", "context": "work", "tools": "saw", "label": "bad", "weight": "2", "system": "OS"}
    names = "context,tools,label,weight,system"
    (example,), _ = examples_in(save_table(tmp_path / "a.csv", [row]), answer_field=names)
    prompt, answer = example.content.turns
    assert (prompt.text, example.bad, example.content.tools) == ("Hi", False, None)
    assert json.loads(answer.text) == {name: row[name] for name in names.split(",")}


def test_a_row_with_every_answer_empty_is_not_learned_unless_it_says_null(tmp_path):
    (tmp_path / "a.csv").write_text("mail,a,b\none,x,\ntwo,,\nthree,null,\n")
    examples, tally = examples_in(tmp_path / "a.csv", prompt_field="mail", answer_field="a,b")
    assert [example.content.answers() for example in examples] == [[1], [], [1]]
    assert examples[2].content.turns[-1].text == '{"a": null, "b": null}'
    assert "write null in one of its cells" in tally.warnings()[0]


@pytest.mark.parametrize("count", [1, 60])
def test_a_mistyped_name_is_refused_and_not_learned_as_null(tmp_path, count):
    with pytest.raises(UserError, match=r"has no field cty\. Did you mean city\?.*finetune\.answer_field"):
        answers_in(save_table(tmp_path / "a.csv", ORDERS * count), "id,cty")


def test_a_key_that_only_late_rows_have_is_null_in_the_others(tmp_path):
    rows = [{"mail": "a", "kind": "x"}] * 60 + [{"mail": "b", "id": "7"}]
    answers = answers_in(save_table(tmp_path / "a.jsonl", rows), "kind,id")
    assert answers[-2:] == ['{"kind": "x", "id": null}', '{"kind": null, "id": "7"}']


def test_an_unclear_table_is_shown_keys_that_read_it(tmp_path):
    rows = [
        {
            "ticket": number,
            "Mail": f"Where is my order A-{number}7?",
            "Kind": "late",
            "order id": f"A-{number}7",
        }
        for number in range(3)
    ]
    path = save_table(tmp_path / "a.csv", rows)
    with pytest.raises(
        UserError, match=r"prompt_field=Mail finetune\.answer_field='Kind,order id' \(several"
    ):
        examples_in(path)
    _, tally = examples_in(path, prompt_field="Mail", answer_field="Kind,order id")
    assert (tally.prompt_fields, tally.answer_fields) == (["mail"], ["Kind", "order id"])


def test_a_text_beside_a_label_and_another_class_is_shown_the_form_for_several(tmp_path):
    rows = [{"id": number, "text": "It broke.", "label": "bad", "team": "repairs"} for number in range(3)]
    with pytest.raises(UserError, match=r"prompt_field=text finetune\.answer_field=label,team\."):
        examples_in(save_table(tmp_path / "a.csv", rows))


def test_the_names_can_be_typed_bare_or_listed_in_a_file():
    assert compose(FINETUNE, ["finetune.answer_field=a,b c,d"]).config.finetune.answer_field == "a,b c,d"
    assert parse(FinetuningConfig, {"answer_field": ["a", "b", 2024]}).answer_field == "a,b,2024"
    swept = read_arguments(["-m", "finetune.answer_field=[a,b]"], FINETUNE.schema, FINETUNE.groups)
    assert swept.overrides == ("finetune.answer_field='[a,b]'",)
