import json

import pytest

from gptlab.inference.answer_form import ANSWER_FORM, AnswerForm

ROWS = [{"kind": ["tool", "toy"][n % 2], "order": f"A{n}" if n % 3 else None} for n in range(20)]
FORM = AnswerForm.of(map(json.dumps, ROWS), "json")


def test_only_a_field_whose_values_repeat_has_labels():
    assert AnswerForm(True, ["kind", "order"], [], {"kind": ["tool", "toy"]}) == FORM
    assert ANSWER_FORM.load(json.loads(json.dumps(ANSWER_FORM.dump(FORM)))) == FORM


@pytest.mark.parametrize(
    ("answer", "cells", "problems"),
    [
        ('{"order": "Z9", "kind": "toy"}', ["toy", "Z9"], {}),
        ('<think>{"a": 1}</think>{"kind": "toy", "order": null}', ["toy", None], {}),
        ('{"kind": "Toy", "order": null}', ["Toy", None], {"unknown_label": "kind=Toy"}),
        ('{"kind": null, "order": null}', [None, None], {"unknown_label": "kind=(empty)"}),
        ('{"kind": "toy"}', ["toy", None], {"other_fields": '{"kind": "toy"}'}),
        ('{"kind": "toy", "order": 1, "x": 2}', ["toy", 1], {"other_fields": '"x": 2'}),
        ('{"kind": "toy", ', [None, None], {"not_parsed": '{"kind": "toy",'}),
    ],
)
def test_an_odd_answer_is_marked_and_none_of_it_is_lost(answer, cells, problems):
    reading = FORM.read(answer)
    assert reading.cells == cells and reading.problems.keys() == problems.keys()
    assert all(text in reading.problems[kind] for kind, text in problems.items())


def test_a_lone_label_is_known_as_the_verdict_would_match_it():
    form = AnswerForm.of(["spam", "ham", "spam"], "labels")
    assert form.read(" Spam.") == (["Spam."], {})
    assert list(form.read("eggs").problems) == ["unknown_label"]


def test_answers_that_are_no_rows_stay_in_one_column():
    lists = AnswerForm.of(["[1]", '{"a": 1}'], "json")
    keyed = AnswerForm.of([json.dumps({f"name {n}": 1}) for n in range(99)], "json")
    mixed = AnswerForm.of(['{"a": 1}', '{"a": 1}', "No call is needed."], "json")
    assert lists == keyed == AnswerForm(is_json=True) and mixed == AnswerForm()
    assert lists.read("[1") == (["[1"], {"not_parsed": "not JSON"}) and mixed.read("[1") == (["[1"], {})


def test_a_field_that_training_sometimes_left_out_may_be_missing():
    assert AnswerForm.of(['{"a": 1}', '{"a": 1, "b": [2]}'], "json").read('{"a": 1}') == ([1, None], {})
