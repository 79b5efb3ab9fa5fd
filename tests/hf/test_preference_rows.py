"""Preferences in each layout that people bring, checked on what `prepare dump=` writes."""

import json

import pytest

from gptlab import api
from gptlab.errors import UserError
from tests.hf.support import TURN_END, write_jsonl
from tests.hf.test_layouts import base, shared, turn  # noqa: F401

ASKED, GOOD, BAD = turn("user", "Bolts?"), turn("assistant", "It has 40."), turn("assistant", "A fish.")
PAIR = {"prompt": "Bolts?", "chosen": "It has 40.", "rejected": "A fish."}
EARLIER = [turn("user", "Hi."), turn("assistant", "Hello.")]
TOLD = "\n\nHuman: Hi.\n\nAssistant: Hello.\n\nHuman: Bolts?\n\nAssistant:"


@pytest.fixture
def prepare(base, tmp_path):  # noqa: F811
    def prepare(rows, *words):
        path = tmp_path / ("a.csv" if isinstance(rows, str) else "a.jsonl")
        path.write_text(rows, encoding="utf-8") if isinstance(rows, str) else write_jsonl(path, rows)
        result = api.prepare(
            f"base={base}", f"data.path={path}", "data.val_fraction=0", *words, dump=tmp_path / "dump"
        )
        text = (
            (tmp_path / "dump").read_text(encoding="utf-8").replace(TURN_END, "|").replace("<|im_start|>", "")
        )
        dumped = list(map(json.loads, text.splitlines()))
        return result | {"rows": [(row["text"], row["learned"], row.get("rejected")) for row in dumped]}

    return prepare


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize(
    "row",
    [
        PAIR,
        {"Question": "Bolts?", "Good_Answer": "It has 40.", "Bad_Answer": "A fish."},
        {"instruction": "Bolts?", "input": "", "output": "It has 40.", "rejected_response": "A fish."},
        {"prompt": [ASKED], "chosen": [GOOD], "rejected": [BAD]},
        {"context": [ASKED], "chosen": [GOOD], "rejected": [BAD]},
        {"user": "u1", "Customer question": "Bolts?", "chosen": "It has 40.", "rejected": "A fish."},
        {"chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]},
        {"prompt": "Bolts?", "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD], "messages": [ASKED, GOOD]},
        {
            "conversations": shared(("human", "Bolts?")),
            "chosen": shared(("gpt", "It has 40."))[0],
            "rejected": "A fish.",
        },
        {"messages": [ASKED, GOOD], "rejected_response": "A fish."},
        {"input": {"messages": [ASKED]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
        {
            "chosen": "Human: Bolts?\n\nAssistant: It has 40.",
            "rejected": "Human: Bolts?\n\nAssistant: A fish.",
        },
    ],
    ids=range(12),
)
def test_every_form_of_a_pair_gives_the_same(prepare, row):
    text = "user\nBolts?|\nassistant\nIt has 40.|"
    assert prepare([row])["rows"] == [(text, ["It has 40.|"], ["A fish.|"])]
    assert prepare([row], "finetune.task=sft")["rows"] == [(text, ["It has 40.|"], None)]
    assert [sequence[1:] for sequence in prepare([row], "finetune.task=kto")["rows"]] == [
        (["It has 40.|"], None),
        ([], ["A fish.|"]),
    ]


@pytest.mark.parametrize(
    "row",
    [
        {"chosen": [*EARLIER, ASKED, GOOD], "rejected": [*EARLIER, ASKED, BAD], "prompt": "Bolts?"},
        {"messages": [*EARLIER, ASKED], "chosen": GOOD, "rejected": BAD},
        {"chosen": f"{TOLD} It has 40.", "rejected": f"{TOLD} A fish."},
        PAIR | {"prompt": TOLD},
        PAIR | {"history": [["Hi.", "Hello."]]},
    ],
    ids=range(5),
)
def test_the_answers_that_both_sides_begin_with_are_only_context(prepare, row):
    text = "user\nHi.|\nassistant\nHello.|\nuser\nBolts?|\nassistant\nIt has 40.|"
    assert prepare([row])["rows"] == [(text, ["It has 40.|"], ["A fish.|"])]


def test_two_plain_texts_are_compared_from_where_they_part(prepare):
    rows = prepare([{"chosen": "The cat sees the café.", "rejected": "The cat sees a dog."}])["rows"]
    assert rows == [("The cat sees the café.|", [" the café.|"], [" a dog.|"])]


def test_named_fields_make_pairs_or_labels_of_any_sheet_and_a_named_side_stands_alone(prepare):
    fields = ("finetune.prompt_field=q", "finetune.answer_field=A", "finetune.rejected_field=B")
    assert prepare("q;A;B\nBolts?;0;1\n", *fields)["rows"][0][1:] == (["0|"], ["1|"])
    rated = prepare("question,answer,vote\nA?,a,Up\nB?,b,down\n", "finetune.label_field=vote")
    assert [sequence[1:] for sequence in rated["rows"]] == [(["a|"], None), ([], ["b|"])]
    alone = prepare([PAIR], "finetune.answer_field=chosen")
    assert (alone["rows"][0][1:], alone["unused_fields"]) == ((["It has 40.|"], None), ["rejected"])


@pytest.mark.quick_cases(4)
@pytest.mark.parametrize(
    ("good", "bad"), [(True, False), ("TRUE", "False"), (1, 0), (1, -1), ("Good", "bad"), ("yes", "no")]
)
@pytest.mark.parametrize("field", ["label", "kto_tag"])
def test_a_bad_answer_is_never_learned_however_late_it_comes(prepare, field, good, bad):
    rows = [
        *[{"messages": [*EARLIER, ASKED, GOOD], field: good}] * 60,
        {"messages": [*EARLIER, ASKED, BAD], field: bad},
    ]
    words = []
    if field == "label" and str(bad) in ("0", "-1", "no"):
        with pytest.raises(UserError, match=r"finetune\.label_field=label"):
            prepare(rows)
        words = ["finetune.label_field=label"]
    assert [row[1:] for row in prepare(rows, *words)["rows"][-2:]] == [
        (["It has 40.|"], None),
        ([], ["A fish.|"]),
    ]
    learned = prepare(rows, "finetune.task=sft", *words)
    assert len(learned["rows"]) == 60 and learned["skipped"] == {"bad answers": 1}


def test_good_and_bad_answers_may_be_in_files_of_their_own(base, tmp_path):  # noqa: F811
    for name, answer, more in (("good", "40", {}), ("bad", "fish", {"label": False})):
        write_jsonl(
            tmp_path / f"{name}.jsonl",
            ({"prompt": f"{number}?", "completion": answer, **more} for number in range(5)),
        )
    mix = f"data.mix={tmp_path / 'good.jsonl'}:1,{tmp_path / 'bad.jsonl'}:1"
    api.prepare(f"base={base}", mix, dump=tmp_path / "dump")
    rows = map(json.loads, (tmp_path / "dump").read_text(encoding="utf-8").splitlines())
    assert sorted((row["learned"], row.get("rejected", [])) for row in rows) == [
        *[([], [f"fish{TURN_END}"])] * 5,
        *[([f"40{TURN_END}"], [])] * 5,
    ]


def test_pairs_that_are_equal_or_equal_once_cut_are_counted_and_dropped(prepare):
    long = "The cat sees. " * 30
    rows = [PAIR, PAIR | {"rejected": "It has 40."}, PAIR | {"chosen": long + "a", "rejected": long + "b"}]
    found = prepare([*rows, PAIR | {"rejected": ""}, PAIR], "train.seq_len=64")
    assert len(found["rows"]) == 2 and found["skipped"] == {
        "equal pairs": 1,
        "pairs that are equal in their first 64 tokens": 1,
        "examples with no rejected answer": 1,
    }


@pytest.mark.parametrize("longer", ["chosen", "rejected"])
def test_chosen_answers_that_are_just_the_longer_ones_get_a_warning(prepare, longer):
    rows = [
        PAIR | {"prompt": f"{number}?", longer: "The cat sees the old sailor. " * 3} for number in range(12)
    ]
    assert any("longer one in 100%" in warning for warning in prepare(rows)["warnings"]) == (
        longer == "chosen"
    )


RATED = {"prompt": "Bolts?", "completion": "40"}


@pytest.mark.parametrize(
    ("rows", "words", "message"),
    [
        (
            [RATED | {"label": number} for number in range(3)],
            [],
            "label 2 in line 3 is neither good nor bad.*finetune.drop=label",
        ),
        ([RATED | {"label": False}], [], "Every answer .* is labelled bad"),
        ([RATED, RATED | {"label": False}], ["finetune.task=dpo"], "use finetune.task=kto"),
        ([RATED], ["finetune.task=kto"], "needs bad answers too"),
        ([*[RATED] * 60, PAIR], [], "Only 1 of the 61 examples"),
        (
            [{"chosen": [ASKED, GOOD], "rejected": [turn("user", "Nuts?"), BAD]}],
            [],
            "part at a turn that is no answer",
        ),
        ([PAIR | {"rejected": PAIR["chosen"]}], [], "equal pairs: 1"),
    ],
    ids=range(7),
)
def test_what_is_unclear_gets_its_cause(prepare, rows, words, message):
    with pytest.raises(UserError, match=message):
        prepare(rows, *words)


@pytest.mark.parametrize("more", [{"label": "billing"}, {"label": 3}, {"good": 4, "bad": 0}])
def test_fields_that_only_have_such_a_name_change_nothing(prepare, more):
    found = prepare([RATED | more])
    assert found["rows"][0][1:] == (["40|"], None) and found["unused_fields"] == list(more)
