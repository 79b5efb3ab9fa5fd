"""From a document to the facts that are asked about."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gptlab.judging.keywords import holds, keywords
from gptlab.teaching.passages import PASSAGE_WORDS, passages_in

CASES = {
    "sentences": (
        "Dr. Li pays 3.50 euros, e.g. for tea. No. 4 is shut.",
        ["Dr. Li pays 3.50 euros, e.g. for tea.", "No. 4 is shut."],
    ),
    "leaning": (
        "The key is red. It opens the shed. Bins go out early.",
        ["The key is red. It opens the shed.", "Bins go out early."],
    ),
    "wrapped": (
        "Send the parcel back within 45 days, with the yellow label that\nNordpost put in the box.",
        ["Send the parcel back within 45 days, with the yellow label that Nordpost put in the box."],
    ),
    "named values": ("Phone: 555 0199\nFax: 555 0100", ["Phone: 555 0199", "Fax: 555 0100"]),
    "short list": ("Bring:\n• a torch\n• two ropes", ["Bring: a torch; two ropes."]),
    "long list": (
        "At night:\n" + "".join(f"- guard {n} locks{' every single door' * 6}\n" for n in range(3)),
        [f"At night: guard {n} locks{' every single door' * 6}." for n in range(3)],
    ),
    "table": (
        "| Grade | Pay | Days |\n|---|---|---|\n| A | 50 | |\n| B | 60 | 25 |",
        ["Grade: A; Pay: 50.", "Grade: B; Pay: 60; Days: 25."],
    ),
    "table of a page": ("Grade | Pay\nA | 50", ["Grade: A; Pay: 50."]),
    "markup": (
        "---\ntitle: x\n---\nSee **the** [form](https://a.example/f).",
        ["See the form (https://a.example/f)."],
    ),
    "short lines": (
        "Rules\n\nNo dogs\nNo smoking\n\n# End\nGo home.",
        ["No dogs.", "No smoking.", "Go home."],
    ),
    "chinese": ("办公室八点开门。访客戴橙色胸牌。", ["办公室八点开门。", "访客戴橙色胸牌。"]),
}


@pytest.mark.parametrize("case", CASES)
def test_each_fact_can_stand_as_an_answer(case):
    text, facts = CASES[case]
    assert [fact for passage in passages_in("a.md", text) for fact in passage.facts] == facts


def test_a_question_in_the_document_keeps_its_short_answer_whole():
    (passage,) = passages_in("a", "Do you ship abroad?\nYes. Parcels go to Denmark.")
    assert (passage.question, passage.facts) == ("Do you ship abroad?", ("Yes. Parcels go to Denmark.",))


def test_a_passage_knows_its_headings_whether_they_are_marked_or_not():
    marked = "# Leave\n## Sickness\nCall early.\n## Holiday\nAsk first."
    plain = "Leave\n\nSickness\nCall early.\n\nHoliday\n\nAsk first."
    for text in (marked, plain):
        found = [(passage.source, passage.topic) for passage in passages_in("a", text)]
        assert found == [("a, Sickness", "Leave: Sickness"), ("a, Holiday", "Leave: Holiday")]


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["", "- ", "1. ", "  * ", "> ", "x | "]),
            st.integers(0, 200),
            st.sampled_from([".", ":", ";", ""]),
            st.sampled_from(["\n", "\n\n", " "]),
        ),
        min_size=1,
        max_size=12,
    )
)
def test_no_figure_is_lost_and_no_passage_is_long(lines):
    text = "".join(
        f"{start}Item {1000 + n}{' word' * length}{end}{gap}"
        for n, (start, length, end, gap) in enumerate(lines)
    )
    passages = list(passages_in("a", text))
    assert {str(1000 + n) for n in range(len(lines))} <= keywords(
        " ".join(passage.text for passage in passages)
    )
    assert all(
        len(passage.facts) == 1 or len(" ".join(passage.facts).split()) <= PASSAGE_WORDS
        for passage in passages
    )


@pytest.mark.parametrize(
    ("text", "short_answer", "right"),
    [
        ("The notice period is ten weeks.", "10 weeks", True),
        ("Salaries are paid on the 24th.", "24", True),
        ("You get 127 days.", "27", False),
        ("You get 12 days of holiday.", "27 days of holiday", False),
        ("Ask Tomas Berg.", "tomas berg", True),
        ("The notice is nothing.", "no", False),
        ("The period is long.", "the period is short", False),
    ],
    ids=range(7),
)
def test_a_sentence_holds_an_answer_by_whole_words_that_the_question_does_not_give(text, short_answer, right):
    assert holds(text, short_answer, "How long is the period?") is right
