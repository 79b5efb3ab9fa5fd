"""A fine-tune's verdict on its page: the match rates, each field's score, and the wrong answers first."""

import difflib
import json
import re
from collections.abc import Mapping
from typing import Any

from gptlab.judging.matching import fields_in, shown_value, verdict_of, wilson_interval
from gptlab.reporting.figures import FORGETTING, TEST_MATCH, VAL_MATCH
from gptlab.reporting.page import Answer, Section, Span, Tile
from gptlab.reporting.verdict import HEAVY, SIDES, SLIGHT, judging_metric, reward_change, verdict_lines
from gptlab.runs.reading import RunView
from gptlab.units import capitalized, format_share

Side = Mapping[str, Any]  # the rows of one split that the verdict asked, with their scores
Row = Mapping[str, Any]

_FIRST_WRONG, _MOST_OTHERS = 10, 12
_PROMPT_CHARACTERS, _ANSWER_CHARACTERS = 700, 1500
_BASE_CHARACTERS = 160  # beside a judged answer, the base's only shows what has changed


def sides_of(view: RunView) -> dict[str, Side]:
    """The sides by their stored names, with the most telling first: the test, then the held-out rows."""
    verdict = verdict_of(view.summary)
    return {name: verdict[name] for name in reversed(SIDES) if name in verdict}


def has_verdict(view: RunView) -> bool:
    return view.summary.keys() >= {"verdict", "forgetting"}


def count_text(scores: Side) -> str:
    """As in "29 of 30, 95% interval 83–99%"."""
    low, high = wilson_interval(scores["right"], scores["count"])
    interval = f"{format_share(low).removesuffix('%')}–{format_share(high)}"
    return f"{scores['right']:,} of {scores['count']:,}, 95% interval {interval}"


def match_tiles(view: RunView) -> list[Tile]:
    """The rows that were trained on get a tile only if no others were asked."""
    sides, tiles = sides_of(view), []
    for name, figure in (("test", TEST_MATCH), ("held_out", VAL_MATCH)):
        if name in sides and figure.key in view.summary:
            tiles.append(_match_tile(figure.label, sides[name]))
    if "trained" in sides and "held_out" not in sides and _must_match(view, sides["trained"]):
        tiles.append(_match_tile("match on training rows", sides["trained"]))
    return tiles


def _match_tile(label: str, side: Side) -> Tile:
    detail = f"{count_text(side)}\nthe base: {format_share(side['base_match'])}"
    if "passage_match" in side:
        detail += f"; with the passage in its prompt: {format_share(side['passage_match'])}"
    return Tile(label, format_share(side["match"]), detail)


def forgetting_tile(nats: float) -> Tile:
    degree = "slight" if nats < SLIGHT else "marked" if nats < HEAVY else "heavy"
    return Tile(FORGETTING.label, FORGETTING.show(nats), f"{degree}, in nats a token")


def _must_match(view: RunView, side: Side) -> bool:
    """Whether an answer that differs from the expected one is wrong."""
    return side["kind"] != "long" and not judging_metric(view.summary, view.metrics)


def verdict_section(view: RunView) -> Section:
    lines = verdict_lines(view.summary, view.metrics)
    finding = lines.pop("verdict")
    return Section("Verdict", [finding], facts={capitalized(label): line for label, line in lines.items()})


def fields_section(view: RunView) -> Section:
    """Each field's score on each side. The confusions are those of the most telling side that has any."""
    sides = {SIDES[name]: side["fields"] for name, side in sides_of(view).items() if side.get("fields")}
    rows = []
    for name in dict.fromkeys(name for fields in sides.values() for name in fields):
        cells, confusions = [], []
        for title, fields in sides.items():
            scores = fields.get(name)
            cells.append(field_score(scores) if scores else None)
            if scores and scores["confusions"]:
                confusions.append(f"{title}: {_confusions(scores)}")
        rows.append([name, *cells, confusions[0] if confusions else "none"])
    return Section(
        "Fields", headings=["field", *sides, "commonest confusions (expected → answer)"], rows=rows
    )


def field_score(scores: Side) -> str:
    return f"{format_share(scores['right'] / max(1, scores['count']))}\n{count_text(scores)}"


def _confusions(scores: Side) -> str:
    return "; ".join(f"{mix['expected']} → {mix['answer']} ×{mix['count']}" for mix in scores["confusions"])


def answer_sections(view: RunView) -> list[Section]:
    """Every wrong answer that the run has kept, and then a few of the others."""
    wrong, others, wrong_count = [], [], 0
    sides = sides_of(view)
    for name, side in sides.items():
        if not _must_match(view, side):
            others += [
                _plain_answer(SIDES[name], row) for row in side["answers"][: _MOST_OTHERS // len(sides)]
            ]
            continue
        wrong += [_judged_answer(SIDES[name], row) for row in side["answers"] if not row["match"]]
        right = [row for row in side["answers"] if row["match"]]
        others += [_judged_answer(SIDES[name], row) for row in right[: _MOST_OTHERS // len(sides)]]
        wrong_count += side["count"] - side["right"]
    if not any(_must_match(view, side) for side in sides.values()):
        return [Section("Answers", answers=others)]
    asked = sum(side["count"] for side in sides.values())
    note = f"{wrong_count:,} of the {asked:,} answers that were checked. What differs is marked."
    if wrong_count > len(wrong):
        note += f" The run has kept {len(wrong):,}; `evaluate answers=true to=FILE` writes every row."
    more = wrong[_FIRST_WRONG:]
    return [
        Section("Wrong answers", [note] if wrong else [], answers=wrong[:_FIRST_WRONG]),
        Section(f"{len(more):,} more wrong answers", answers=more, folded=True),
        Section("Some right answers", answers=others, folded=bool(wrong)),
    ]


def _plain_answer(title: str, row: Row) -> Answer:
    texts = {
        "in the data": row["expected"],
        "tuned": _answer_text(row),
        "the base": _answer_text(row, "base_"),
    }
    if not row["expected"]:  # a checker needs none
        del texts["in the data"]
    caption = ": ".join(filter(None, [title, reward_change(row)]))
    return Answer(caption, _prompt(row), {name: [Span(_cut(text))] for name, text in texts.items()}, False)


def _judged_answer(title: str, row: Row) -> Answer:
    expected, answered = fields_in(row["expected"]), fields_in(row["answer"])
    if row["match"]:
        caption, expected_spans, answer_spans = (
            "right",
            [Span(_cut(row["expected"]))],
            [Span(_cut(row["answer"]))],
        )
    elif expected is not None and answered is not None and expected != answered:
        differing = [name for name in expected | answered if _value(expected, name) != _value(answered, name)]
        caption = f"differs in {', '.join(differing)}"
        expected_spans = _field_spans(expected, answered, differing)
        answer_spans = _field_spans(answered, expected, differing)
    else:
        caption = "is no JSON object" if expected is not None and answered is None else "differs"
        expected_spans, answer_spans = _word_spans(_cut(row["expected"]), _cut(_answer_text(row)))
    texts = {"expected": expected_spans, "tuned": answer_spans}
    texts["the base"] = [Span(_cut(_answer_text(row, "base_"), _BASE_CHARACTERS))]
    if "passage_answer" in row:
        texts["the base, with the passage"] = [Span(_cut(row["passage_answer"], _BASE_CHARACTERS))]
    return Answer(f"{title}: {caption}", _prompt(row), texts, not row["match"])


def _value(fields: Mapping[str, Any], name: str) -> list[Any]:
    """The field's value in a list, which is empty if the field is missing, and so differs from null."""
    return [fields[name]] if name in fields else []


def _field_spans(fields: Mapping[str, Any], other: Mapping[str, Any], differing: list[str]) -> list[Span]:
    """A line for each field."""
    spans = []
    for name in dict.fromkeys([*fields, *differing]):
        shown = shown_value(fields[name]) if name in fields else "(missing)"
        if name in differing and name in fields and name in other and shown == shown_value(other[name]):
            shown = json.dumps(fields[name], ensure_ascii=False)  # which tells "1" from 1
        spans += [Span(f"{name}: {_cut(shown)}", name in differing), Span("\n")]
    return spans[:-1]


def _word_spans(expected: str, answer: str) -> tuple[list[Span], list[Span]]:
    """Both texts, with the words that the other lacks marked."""
    expected_words, answer_words = (re.findall(r"\w+|\W", text) for text in (expected, answer))
    expected_folded, answer_folded = (
        [word.casefold() for word in words] for words in (expected_words, answer_words)
    )
    matcher = difflib.SequenceMatcher(None, expected_folded, answer_folded, autojunk=False)
    expected_spans, answer_spans = [], []
    for change, expected_start, expected_end, answer_start, answer_end in matcher.get_opcodes():
        expected_spans.append(Span("".join(expected_words[expected_start:expected_end]), change != "equal"))
        answer_spans.append(Span("".join(answer_words[answer_start:answer_end]), change != "equal"))
    return expected_spans, answer_spans


def _answer_text(row: Row, prefix: str = "") -> str:
    text = row[f"{prefix}answer"]
    return f"{text}…" if row[f"{prefix}stop"] == "length" else text


def _cut(text: str, most: int = _ANSWER_CHARACTERS) -> str:
    text = text.strip()
    return text if len(text) <= most else f"{text[:most]}…"


def _prompt(row: Row) -> str:
    prompt = re.sub(r"\n\s*\n", "\n", row["prompt"].strip())
    return prompt if len(prompt) <= _PROMPT_CHARACTERS else f"…{prompt[-_PROMPT_CHARACTERS:]}"
