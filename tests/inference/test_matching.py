import pytest

from gptlab.inference.matching import kind_of, matches, overlap, tally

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
        [{"expected": wanted, "answer": own, "base_answer": "spam"} for wanted, own in pairs], "labels"
    )
    assert (figures["match"], figures["base_match"]) == (0.2, 0.6)
    assert [tuple(own.values()) for own in figures["confusions"]] == [("spam", "ham", 3), ("ham", "spam", 1)]
    rows = [
        {"expected": '{"a": 1}', "answer": own, "base_answer": "No"}
        for own in ('{"a": 2}', '{"a": 1}', "{", "")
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
