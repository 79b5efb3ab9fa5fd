import pytest

from gptlab.judging.matching import (
    judged,
    kind_of,
    matches,
    overlap,
    share_text,
    tally,
    verdict_of,
    wilson_interval,
)
from gptlab.runs.migrations import migrate_summary

CALL = '<tool_call>\n{"name": "count", "arguments": {"bin": 3, "all": true}}\n</tool_call>'


@pytest.mark.parametrize(
    ("answer", "expected", "right"),
    [
        ("it costs  €499", "It costs €499.", True),
        ("“It’s fine!”", "It's fine", True),
        ("It costs €149.", "It costs €499.", False),
        ("It costs $499.", "It costs €499.", False),
        ("5", "-5", False),
        ("5", ".5", False),
        ("49.9", "4.99", False),
        ("Yes, and more", "Yes", False),
        ("", "?", False),
        ("<think>\nOne way\n</think>\n\n4", "<think>\nAnother\n</think>\n\n4", True),
        ('```json\n{"b": [1, 2], "a": 1.0}\n```', '{"a": 1, "b": [1,2]}', True),
        ('{"a": "2"}', '{"a": "2.0"}', True),
        ('{"a": "1.1"}', '{"a": "1.10"}', False),
        ('{"a": "X"}', '{"a": "x"}', False),
        ('{"a": 1', '{"a": 1}', False),
        ('Sure: {"a": 1}', '{"a": 1}', False),
        ('<tool_call>{"arguments":{"all":true,"bin":3},"name":"count"}</tool_call>', CALL, True),
        (CALL.replace("3", "4"), CALL, False),
    ],
)
def test_an_answer_matches_if_it_says_the_same(answer, expected, right):
    assert matches(answer, expected) is right


def test_overlap_is_the_f1_score_of_the_words():
    assert overlap("The cat sees the moon.", "the cat sleeps") == pytest.approx(2 * 2 / 8)


def test_answers_are_judged_by_their_kind():
    kinds = [["spam", "Ham.", "ham", "Spam"], [CALL], ["word " * 30], ["It costs €4.", "Yes", "See [1]."]]
    assert list(map(kind_of, kinds)) == ["labels", "json", "long", "short"]
    pairs = [("spam", "ham"), ("spam", "Ham"), ("spam", "ham"), ("ham", "spam"), ("ham", "Ham.")]
    figures = tally(
        [{"expected": wanted, "answer": answer, "base_answer": "spam"} for wanted, answer in pairs], "labels"
    )
    assert (figures["match"], figures["base_match"]) == (0.2, 0.6)
    assert [tuple(confusion.values()) for confusion in figures["confusions"]] == [
        ("spam", "ham", 3),
        ("ham", "spam", 1),
    ]
    rows = [
        {"expected": '{"a": 1}', "answer": answer, "base_answer": "No"}
        for answer in ('{"a": 2}', '{"a": 1}', "{", "")
    ]
    assert [tally(rows, "json")[key] for key in ("match", "parses", "base_parses")] == [0.25, 0.5, 0]


@pytest.mark.parametrize(
    ("answer", "expected", "share"),
    [
        ("薄荷每两天浇一次水。", "薄荷每三天浇一次水", 8 / 9),
        ("種は四月にまく。", "種は五月にまく。", 6 / 7),
        ("用GPU训练，很快", "用 GPU 训练", 2 * 4 / 10),
        ("กินขาว", "กินขาม", 5 / 6),
    ],
)
def test_in_a_script_with_no_spaces_the_overlap_is_of_characters(answer, expected, share):
    assert overlap(answer, expected) == pytest.approx(share) and not matches(answer, expected)


def test_labels_may_be_many_or_phrases_and_length_counts_in_any_script():
    many = [f"intent_{n}" for n in range(77)] * 3
    phrases = ["Refund for a late delivery", "Question on an invoice"] * 5
    kinds = [many, phrases, ["非常满意", "不满意"] * 2, ["薄荷喜欢湿润的土壤" * 8, "罗勒需要阳光" * 12]]
    assert list(map(kind_of, kinds)) == ["labels", "labels", "labels", "long"]


@pytest.mark.parametrize(
    ("right", "count", "interval"),
    [(81, 263, [0.2553, 0.3662]), (0, 20, [0, 0.1611]), (1, 29, [0.0061, 0.1718]), (8, 8, [0.6756, 1])],
)
def test_the_interval_is_wilsons(right, count, interval):
    assert wilson_interval(right, count) == pytest.approx(interval, abs=1e-4)


def test_a_share_never_reads_as_more_certain_than_it_is():
    assert share_text(8, 8) == "8 of 8 (100%; 95% interval 68–100%)"
    assert share_text(1999, 2000) == "1,999 of 2,000 (99%; 95% interval 99–99%)"


def answered(expected, answer, base_answer="No"):
    row = {"expected": expected, "answer": answer, "base_answer": base_answer, "cut": False}
    return row | {"match": matches(answer, expected)}


def test_each_field_is_scored_with_its_confusions():
    expected = '{"kind": "tool", "bin": "7", "note": null}'
    side = judged(
        [
            answered(expected, '{"note": null, "bin": "7", "kind": "tool"}', '{"kind": "tool"}'),
            answered(expected, '{"kind": "toy", "bin": 7, "note": null}'),
            answered(expected, '{"kind": "toy", "bin": "7"}'),
            answered(expected, '{"kind": "tool", "bin": "7", "note": "red"}'),
            answered(expected, '{"kind": "tool", '),
        ]
    )
    assert (side["right"], side["count"]) == (1, 5)
    assert [(name, field["right"], field["base_match"]) for name, field in side["fields"].items()] == [
        ("kind", 2, 0.2),
        ("bin", 3, 0),
        ("note", 2, 0),
    ]
    confusions = [[tuple(mix.values()) for mix in field["confusions"]] for field in side["fields"].values()]
    assert confusions == [
        [("tool", "toy", 2), ("tool", "(missing)", 1)],
        [('"7"', "7", 1), ("7", "(missing)", 1)],
        [("(empty)", "(missing)", 2), ("(empty)", "red", 1)],
    ]
    assert [row["wrong_fields"] for row in side["answers"]] == [
        [],
        ["kind", "bin"],
        ["kind", "note"],
        ["note"],
        ["kind", "bin", "note"],
    ]


def test_a_verdict_of_the_first_format_gets_its_counts_and_fields():
    rows = [answered('{"a": 1}', '{"a": 1}'), answered('{"a": 1}', '{"a": 2}')]
    stored = {"answers": rows, "kind": "json", "match": 0.5, "base_match": 0, "overlap": 0.75}
    summary = {"verdict": {"examples": 9, "memorized": False, "held_out": stored}}
    side = verdict_of(summary)["held_out"]
    assert (side["right"], side["count"], side["fields"]["a"]["match"]) == (1, 2, 0.5)
    assert side["answers"][1]["wrong_fields"] == ["a"] and "base_overlap" not in side
    assert migrate_summary(summary)["val_match"] == 0.5
    assert "val_match" not in migrate_summary(summary | {"val_preference_accuracy": 1})
    assert migrate_summary({}) == verdict_of({}) == {}
