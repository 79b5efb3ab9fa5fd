"""Learning from documents, with a mock for the teacher."""

import tracemalloc
from collections import Counter

import pytest

from gptlab import api
from gptlab.datasets.examples import labelled_spans
from gptlab.errors import UserError
from gptlab.tasks.cues import Cues
from gptlab.teaching import questions
from tests.hf.support import CHATML, QUICK, TURN_END, make_tokenizer, prepared, save_base, write_jsonl
from tests.support import read_json
from tests.teaching.support import as_a_reader, depots, last_turn, rows_in, write_depots


@pytest.fixture(scope="session")
def student(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("student"), make_tokenizer(CHATML)
    return save_base(folder, tokenizer=tokenizer, end=TURN_END, max_position_embeddings=1024)


@pytest.fixture
def words(server):
    server.reply = as_a_reader
    return ["finetune.task=documents", f"finetune.teacher={server.url}", "distill.questions=2"]


def test_every_fact_is_trained_on_and_only_wordings_are_held_out(student, words, tmp_path):
    (tmp_path / "docs").mkdir()
    write_depots(tmp_path / "docs/test.md", 30)  # a name that would hold a table out
    data = prepared(student, tmp_path / "docs", *words)
    rows, facts = (
        rows_in(data.rows_file),
        {f"The {name} depot has {vans} vans." for name, vans in depots(30).items()},
    )
    trained, held_out = ([row for row in rows if row["split"] == split] for split in ("train", "validation"))
    assert {row["answer"] for row in trained} == {row["answer"] for row in held_out} == facts
    assert len({row["question"] for row in rows}) == len(rows) == len(data.train) + len(data.val)
    assert all(
        row["answer"].split()[1] in row["question"] and row["source"] == "test.md, Depots" for row in rows
    )
    assert not prepared(student, tmp_path / "docs", *words, "data.val_fraction=0").holds_out


def test_copies_vague_questions_and_invented_answers_are_dropped(student, words, server, tmp_path):
    answers = {
        "How many vans has the Bobab depot?": "11 vans",
        "how many vans has the Bobab depot": "11",
        "HOW many vans has the Bobab depot?": "11",
        "What is the general rule?": "11",
        "What does the passage say of Bobab vans?": "11",
        "Who runs the Bobab depot?": "Ada Lovelace",
        "What is the van count at Bobab?": "99",
        "How large is the fleet at Cobab?": "12",  # on the neighbouring fact
        "What is the fleet size at Cobab?": "13",  # which is another depot's figure
    }

    def reply(body):
        if "Fact:" in (asked := last_turn(body)):
            return (
                "Sure!\n" + "\n".join(f"- {question}" for question in answers)
                if "Fact: The Bobab" in asked
                else "No."
            )
        return answers[asked.rpartition("Question: ")[2]]

    server.reply = reply
    data = prepared(student, write_depots(tmp_path / "a.md", 3), *words, "distill.questions=1")
    assert {row["question"]: row["answer"] for row in rows_in(data.rows_file)} == {
        "How many vans has the Bobab depot?": "The Bobab depot has 11 vans.",
        "How large is the fleet at Cobab?": "The Cobab depot has 12 vans.",
        "Depots: dobab depot vans?": "The Dobab depot has 13 vans.",
    }
    assert data.facts.teacher.left_out == {questions.COPIES: 1, questions.VAGUE: 3, questions.UNSUPPORTED: 2}


def test_cues_take_every_fact_in_turn_by_words_that_only_it_has(student, words, tmp_path):
    data = prepared(student, write_depots(tmp_path / "a.md", 6), *words)
    texts = [labelled_spans(data.chat, example) for example in Cues(data).examples(0, 12, seed=0)]
    asked = [(data.chat.template.question_in(prompt), fact) for (prompt, _), (fact, _) in texts]
    assert sorted(Counter(fact for _, fact in asked).values()) == [2] * 6 and len(set(asked)) > 9
    for cue, fact in asked:
        _, name, _, _, vans, _ = fact.split()
        assert name.lower() in cue.lower() or vans in cue
    assert texts[7:] == [labelled_spans(data.chat, example) for example in Cues(data).examples(7, 5, seed=0)]


def test_a_base_that_writes_no_question_is_told_to_get_a_teacher(student, tmp_path, monkeypatch):
    monkeypatch.setattr(questions, "_QUESTION_TOKENS", 1)
    with pytest.raises(UserError, match=r"wrote no usable question.*finetune\.teacher"):
        prepared(
            student, write_depots(tmp_path / "a.md", 1), "finetune.task=documents", "distill.questions=1"
        )


def test_a_diagnosis_asks_nothing_and_a_chat_model_given_plain_text_is_pointed_here(
    student, words, server, tmp_path
):
    path = write_depots(tmp_path / "a.md", 20)
    assert api.diagnose(f"base={student}", f"data.path={path}", *words)["fits"] and not server.requests
    assert "finetune.task=documents" in prepared(student, path).describe().lines["note"]


@pytest.mark.slow
def test_the_work_and_the_memory_grow_in_proportion_to_the_documents(
    student, words, server, tmp_path, monkeypatch
):
    def cost(facts):
        comparisons.clear()
        server.requests.clear()
        tracemalloc.start()
        data = prepared(student, write_depots(tmp_path / f"{facts}.md", facts), *words)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return (
            sum(len(last_turn(body)) for body in server.requests),
            len(comparisons),
            data.train.tokens,
            peak,
        )

    comparisons, suitability = [], questions._Sifter._suitability
    monkeypatch.setattr(
        questions._Sifter, "_suitability", lambda *a: comparisons.append(0) or suitability(*a)
    )
    monkeypatch.setattr(questions, "_COMMON_IN", 10)
    small = cost(20)
    monkeypatch.setenv("GPTLAB_CACHE", str(tmp_path / "another"))
    assert all(more < 6 * less for less, more in zip(small, cost(100), strict=True))


@pytest.mark.slow
def test_the_verdict_sets_three_figures_side_by_side(student, words, tmp_path, capsys):
    asked = [
        {"question": "How many vans has the Bobab depot?", "answer": 11},  # which the teacher also writes
        {"question": "How many vans has the Bobab yard?", "answer": 1},
    ]
    keys = [*QUICK, f"base={student}", f"data.path={write_depots(tmp_path / 'a.md', 1)}", *words]
    keys += [f"data.test_path={write_jsonl(tmp_path / 'asked.jsonl', asked)}", "train.sample_tokens=30"]
    learning = [
        "finetune.method=full",
        "optim.lr=0.005",
        "train.max_steps=60",
        "train.val_every=30",
        "report=true",
    ]
    summary = api.finetune(*keys, *learning, out=tmp_path / "run")
    mean_tokens = read_json(tmp_path / "run/plan.json")["model"]["mean_tokens"]
    assert summary["tokens"] == pytest.approx(summary["sequences"] * mean_tokens, rel=0.02)  # with no cues
    held_out = summary["verdict"]["held_out"]
    assert (
        held_out["count"] == 1
        and held_out["base_match"] == held_out["passage_match"] == 0 < summary["val_match"]
    )
    page = (tmp_path / "run/report.html").read_text(encoding="utf-8")
    assert "The base with the passage in its prompt: 0%" in page and "would simply fit" in page
    trained = {
        row["question"] for row in rows_in(tmp_path / "run/teacher_rows.jsonl") if row["split"] != "test"
    }
    assert trained.isdisjoint(row["question"] for row in asked)
    scores = api.evaluate(f"run={summary['run']}", f"data.path={tmp_path / 'asked.jsonl'}", "answers=true")
    assert scores["match"] == summary["test_match"] == 0.5 and scores["answers"][0]["answer"].endswith(
        " vans."
    )
