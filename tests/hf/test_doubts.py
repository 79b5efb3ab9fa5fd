"""A reading that would leave out much, or guess the task, is refused, and the refusal's advice works."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

from gptlab import api, finetune, train
from gptlab.errors import UserError
from tests.hf.support import TURN_END, marked, prepared, write_jsonl
from tests.hf.test_layouts import base, turn  # noqa: F401
from tests.support import TINY, read_documents, read_json, sample_text

pytestmark = pytest.mark.usefixtures("short_verdict")

HERBS = ["basil", "mint", "sage", "thyme", "dill", "chives"]
STORY = "The {} was sown in April, thinned in May, and has been watered on every second day since then."


def rows_of(make):
    return [make(number, herb) for number, herb in enumerate(HERBS)]


def asked(number, herb, **more):
    return {"question": f"Where is the {herb}?", "answer": f"Near gate {'ABCDEF'[number]}.", **more}


def chat(number, herb, **more):
    return [
        turn("user", f"Where is the {herb}?"),
        turn("assistant", f"Near gate {'ABCDEF'[number]}.", **more),
    ]


def advice_in(refusal):
    """Each way to go on, as the words that a shell would make of it."""
    key = r"(?:finetune|data|train)\.\w+=(?:'[^']*'|[^\s'])+"
    ways = re.findall(rf"(?:give|as in) ({key}(?: {key})*)", str(refusal))
    return [shlex.split(way.rstrip(".,")) for way in ways]


@pytest.fixture
def read(base, tmp_path):  # noqa: F811
    """The task, and the first row's text with brackets round what carries loss."""

    def read(rows, *words):
        data = prepared(base, write_jsonl(tmp_path / "a.jsonl", rows), "data.val_fraction=0", *words)
        texts = marked(data)[::2]  # validation repeats the training rows
        text = next((text for text in texts if "basil" in text), texts[0])
        return data.rows.value, text.replace("<|im_start|>", "").replace(TURN_END, "|"), len(data.train)

    return read


PLAIN = "user\nWhere is the basil?|\nassistant\n[Near gate A.|]"
BASIL = STORY.format("basil")
WITH_STORY = PLAIN.replace("?|", f"?\n\n{BASIL}|")
ALL_LEARNED, AS_KTO = ("sft", PLAIN, 6), ("kto", PLAIN, 6)
# The rows, and what each way that their refusal gives leads to.
REFUSED = {
    "a label of 0 and 1": (
        lambda number, herb: asked(number, herb, label=number % 2),
        {"finetune.label_field=label": AS_KTO, "finetune.drop=label": ALL_LEARNED},
    ),
    "a label of yes and no": (
        lambda number, herb: asked(number, herb, Label=["Yes", "No"][number % 2]),
        {"finetune.label_field=label": AS_KTO, "finetune.drop=label": ALL_LEARNED},
    ),
    "a label of 1 to 5": (
        lambda number, herb: asked(number, herb, label=1 + number % 5),
        {"finetune.drop=label": ALL_LEARNED},
    ),
    "unrated answers": (
        lambda number, herb: asked(number, herb, label=[True, False, None][number % 3]),
        {"finetune.label_field=label": AS_KTO},
    ),
    "a reward": (
        lambda number, herb: asked(number, herb, reward=float(number % 2)),
        {"finetune.label_field=reward": AS_KTO, "finetune.drop=reward": ALL_LEARNED},
    ),
    "two scores, one oddly named": (
        lambda number, herb: asked(number, herb, helpfulness=number, **{"Rating (1, worst)": f"{number}/5"}),
        {"finetune.drop=helpfulness,rating_(1_worst)": ALL_LEARNED},
    ),
    "a nested verdict": (
        lambda number, herb: asked(number, herb, meta={"review": ["correct", "incorrect"][number % 2]}),
        {"finetune.label_field=meta.review": AS_KTO, "finetune.drop=meta": ALL_LEARNED},
    ),
    "a turn's score": (
        lambda number, herb: {"messages": chat(number, herb, score=number)},
        {"finetune.drop=score": ALL_LEARNED},
    ),
    "long text": (
        lambda number, herb: asked(number, herb, **{"Field notes": STORY.format(herb)}),
        {
            "finetune.prompt_field=question,field_notes": ("sft", WITH_STORY, 6),
            "finetune.answer_field=field_notes": ("sft", PLAIN.replace("Near gate A.", BASIL), 6),
            "finetune.drop=field_notes": ALL_LEARNED,
        },
    ),
    "a worked solution": (
        lambda number, herb: asked(number, herb, solution=STORY.format(herb)),
        {
            "finetune.answer_field=solution": ("sft", PLAIN.replace("Near gate A.", BASIL), 6),
            "finetune.drop=solution": ALL_LEARNED,
        },
    ),
    "documents beside a chat": (
        lambda number, herb: {"messages": chat(number, herb), "documents": [STORY.format(herb)]},
        {
            "finetune.prompt_field=documents": ("sft", PLAIN.replace("Where", f"{BASIL}\n\nWhere"), 6),
            "finetune.drop=documents": ALL_LEARNED,
        },
    ),
    "earlier turns": (
        lambda number, herb: asked(number, herb, before=[turn("user", "Hi"), turn("assistant", "Yo")]),
        {
            "finetune.prompt_field=question,before": ("sft", f"user\nHi|\nassistant\nYo|\n{PLAIN}", 6),
            "finetune.drop=before": ALL_LEARNED,
        },
    ),
    "choices in columns": (
        lambda number, herb: asked(number, herb, A="x", B="y", C="z"),
        {
            "finetune.prompt_field=question,a,b,c": ("sft", PLAIN.replace("?|", "?\n\nx\n\ny\n\nz|"), 6),
            "finetune.drop=a,b,c": ALL_LEARNED,
        },
    ),
    "one instruction for all": (
        lambda number, herb: {"instruction": "Count", "word": herb, "output": number},
        {
            "finetune.prompt_field=instruction,word": ("sft", "user\nCount\n\nbasil|\nassistant\n[0|]", 6),
            "finetune.answer_field=word": ("sft", "user\nCount|\nassistant\n[basil|]", 6),
            "finetune.drop=word": ("sft", "user\nCount|\nassistant\n[0|]", 6),
        },
    ),
    "a question beside an instruction": (
        lambda number, herb: asked(number, herb, instruction=f"Row {number}"),
        {
            "finetune.prompt_field=instruction,question": (
                "sft",
                PLAIN.replace("Where", "Row 0\n\nWhere"),
                6,
            ),
            "finetune.drop=question": ("sft", PLAIN.replace("Where is the basil?", "Row 0"), 6),
        },
    ),
    "a grade in words": (
        lambda number, herb: asked(number, herb, quality=["high", "low"][number % 2]),
        {"finetune.drop=quality": ALL_LEARNED},
    ),
    "a text and its class": (
        lambda number, herb: {"text": herb, "label": number % 2},
        {
            "finetune.prompt_field=text finetune.answer_field=label": (
                "sft",
                "user\nbasil|\nassistant\n[0|]",
                6,
            ),
            "data.text_field=text": ("sft", "[basil|]", 6),
        },
    ),
    "turns of unknown speakers": (
        lambda number, herb: {"speaker": ["Ann", "Bo"][number % 2], "text": herb},
        {"data.text_field=text": ("sft", "[basil|]", 6)},
    ),
    "pairs under an unknown header": (
        lambda number, herb: {
            "Frage": f"Where is the {herb}?",
            "chosen": "Near gate A.",
            "rejected": "Who knows.",
        },
        {"finetune.prompt_field=frage": ("dpo", PLAIN, 6)},
    ),
    "pairs that begin alike, beside a user's id": (
        lambda number, herb: {
            "user": f"u{number}",
            "mail": f"Where is the {herb} at this time?",
            "chosen": f"I say {BASIL}",
            "rejected": "I say no.",
        },
        {
            "finetune.prompt_field=mail": (
                "dpo",
                PLAIN.replace("?", " at this time?").replace("Near gate A.", f"I say {BASIL}"),
                6,
            ),
            "finetune.drop=mail": ("dpo", f"I say [{BASIL}|]", 6),
        },
    ),
    "replies with no roles": (
        lambda number, herb: {"text": f"Where is the {herb}?", "replies": [{"text": "Near gate A."}]},
        {
            "finetune.prompt_field=text finetune.answer_field=replies": ALL_LEARNED,
            "finetune.drop=replies": ("sft", "[Where is the basil?|]", 6),
        },
    ),
    "pairs with no prompt at all": (
        lambda number, herb: {"chosen": f"Some {herb}.", "rejected": "Who knows."},
        {"data.text_field=chosen": ("sft", "[Some basil.|]", 6)},
    ),
    "a prompt on every other row": (
        lambda number, herb: asked(number, herb) | ({"question": ""} if number % 2 else {}),
        {"data.skip_bad_rows=true": ("sft", PLAIN, 3)},
    ),
}


@pytest.mark.parametrize("kind", REFUSED)
def test_it_is_refused_and_every_way_that_the_refusal_gives_works(read, kind):
    make, expected = REFUSED[kind]
    with pytest.raises(UserError) as refusal:
        read(rows_of(make))
    assert {" ".join(words): read(rows_of(make), *words) for words in advice_in(refusal.value)} == expected


def test_advice_keeps_what_was_dropped_already(read):
    rows = rows_of(lambda number, herb: asked(number, herb, score=number, image="a.png"))
    with pytest.raises(UserError) as refusal:
        read(rows, "finetune.drop=image")
    assert advice_in(refusal.value) == [["finetune.drop=image,score"]]
    assert read(rows, "finetune.drop=image,score") == ALL_LEARNED


def test_numbers_rate_answers_only_for_a_command_that_says_so(read):
    rows = rows_of(lambda number, herb: asked(number, herb, label=1 - number % 2))
    assert read(rows, "finetune.task=kto") == AS_KTO
    assert read(rows, "finetune.task=sft", "finetune.label_field=label") == ("sft", PLAIN, 3)
    for words in ([], ["finetune.task=sft"]):  # though the tokens are in the cache by now
        with pytest.raises(UserError, match=r"the field label \(1, 0\)"):
            read(rows, *words)


def test_true_and_false_are_no_rating_where_the_answers_say_the_same(read):
    rows = rows_of(
        lambda number, herb: {
            "question": herb,
            "answer": ["No, never.", "Yes."][number % 2],
            "label": number % 2 > 0,
        }
    )
    with pytest.raises(UserError, match="a class that they state"):
        read(rows)


def test_ids_dates_titles_and_copies_stay_a_note(base, tmp_path):  # noqa: F811
    def make(number, herb):
        row = asked(number, herb)
        return row | {
            "id": f"0f8fad5b-d9cb-469f-a165-7086772895{number}e",
            "created_at": f"Monday the {number}th of March 2025 at ten in the morning",
            "url": f"https://example.org/a/very/long/path/to/the/page/about/{herb}",
            "title": f"All that there is to know about {herb}",
            "remark": "Written for the guide to the garden.",
            "text": f"Below is a question. Answer it.\n### {row['question']}\n### {row['answer']}",
            "transcript": chat(number, herb),
            "score": 1.0,
            "difficulty_rating": number,
        }

    data = prepared(base, write_jsonl(tmp_path / "a.jsonl", rows_of(make)))
    assert data.provenance.unused_fields == list(make(0, "basil"))[2:]


def test_pretraining_refuses_a_text_field_that_holds_a_small_part(tmp_path):
    path = write_jsonl(
        tmp_path / "a.jsonl", rows_of(lambda _, herb: {"text": herb, "Diary": STORY.format(herb)})
    )
    with pytest.raises(UserError, match="not in text but in Diary") as refusal:
        read_documents(path)
    fields = [words[0].removeprefix("data.text_field=") for words in advice_in(refusal.value)]
    assert [read_documents(path, text_field=field)[0] for field in fields] == [f"basil\n\n{BASIL}", "basil"]


def as_an_earlier_release_left_it(run, section, key):
    record = read_json(run / "run.json") | {"reading_rules": 2, "data_cache": "gone"}
    for config in ("requested", "settled"):
        del record[config][section][key]
    (run / "run.json").write_text(json.dumps(record), encoding="utf-8")
    return record["data"]["fingerprint"]


def test_a_stored_fine_tune_goes_on_with_the_rows_that_it_began_with(run_finetune, tmp_path):
    rows = rows_of(
        lambda number, herb: asked(number, herb, label=number % 2, reward=number, notes=STORY.format(herb))
    )
    words = ("finetune.label_field=label", "finetune.task=sft", "finetune.prompt_field=question")
    run = Path(run_finetune(f"data.path={write_jsonl(tmp_path / 'a.jsonl', rows)}", *words)["run"])
    as_an_earlier_release_left_it(run, "finetune", "label_field")
    fingerprint = as_an_earlier_release_left_it(run, "finetune", "prompt_field")
    assert finetune.main([f"resume={run}", "train.max_steps=5"]) == 0
    assert read_json(run / "run.json")["data"]["fingerprint"] == fingerprint


def test_a_stored_pretraining_run_does_too(tmp_path, monkeypatch):
    monkeypatch.setenv("GPTLAB_CACHE", str(tmp_path / "cache"))
    rows = [{"text": sample_text(3, number), "more": sample_text(9, 100 + number)} for number in range(30)]
    words = [f"data.path={write_jsonl(tmp_path / 'a.jsonl', rows)}", f"out={tmp_path / 'run'}"]
    assert train.main([*TINY, *words, "data.text_field=text"]) == 0
    fingerprint = as_an_earlier_release_left_it(tmp_path / "run", "data", "text_field")
    shutil.rmtree(tmp_path / "cache")
    with pytest.raises(UserError, match="not in text but in more"):
        api.prepare(words[0])
    assert train.main([f"resume={tmp_path / 'run'}", "train.max_steps=30"]) == 0
    assert read_json(tmp_path / "run/run.json")["data"]["fingerprint"] == fingerprint
