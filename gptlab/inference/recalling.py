"""The verdict of a run on documents: new wordings of questions, with and without their passages."""

import time
from collections.abc import Sequence
from typing import Any

from gptlab.datasets.examples import ChatPrompter
from gptlab.engine.causal_lm import CausalLM
from gptlab.engine.generation import TextModel
from gptlab.inference.answer_form import ANSWER_FORM, AnswerForm
from gptlab.inference.verdict import (
    FACT_TOKENS,
    Question,
    answer_rows,
    ask_base,
    every_question,
    forgetting,
    greedy,
    rows_to_store,
)
from gptlab.judging.keywords import holds
from gptlab.judging.matching import VERDICT_VERSION, judged
from gptlab.teaching.dataset import TaughtDataset
from gptlab.teaching.instructions import with_passage


def documents_verdict(
    model: CausalLM, data: TaughtDataset, *, limit: int, cuda_graphs: bool
) -> dict[str, Any]:
    """Keys of a finished run's summary. With a `limit` of 0, only the rows of `data.test_path` are asked."""
    began, prompter = time.perf_counter(), data.prompter()
    text_model = TextModel(model, prompter, cuda_graphs=cuda_graphs)
    held_out = data.held_out_questions if limit else []
    sides = {"held_out": [_asked(prompter, row.question, row.short_answer, limit) for row in held_out]}
    if data.test:
        test = every_question(data.test.examples, data.chat)
        sides["test"] = [question._replace(most_tokens=FACT_TOKENS) for question in test]
    open_book = [_asked(prompter, with_passage(row.passage, row.question), "", limit) for row in held_out]
    with model.as_base():
        before = ask_base(text_model, [question for side in sides.values() for question in side])
        with_passages = [answer.text.strip() for answer in greedy(text_model, open_book)]
    keys: dict[str, Any] = {"forgetting": forgetting(text_model, before)}
    rows = iter(answer_rows(text_model, before))

    assert data.facts.teacher
    verdict: dict[str, Any] = {
        "format_version": VERDICT_VERSION,
        "examples": len(data.train),
        "memorized": True,
        "kind": "facts",
        "form": ANSWER_FORM.dump(AnswerForm()),
        "documents_fit_a_prompt": data.facts.teacher.documents_fit_a_prompt,
    }
    for name, questions in sides.items():
        if questions:
            side = judged([next(rows) for _ in questions], "facts")
            if name == "held_out":
                _add_open_book(side, with_passages)
            verdict[name] = side | {"answers": rows_to_store(side["answers"])}
            keys["test_match" if name == "test" else "val_match"] = side["match"]
    return keys | {"verdict": verdict | {"seconds": time.perf_counter() - began}}


def _asked(prompter: ChatPrompter, text: str, expected: str, limit: int) -> Question:
    return Question(prompter.prompt_ids(text), text, expected, limit, cut=False)


def _add_open_book(side: dict[str, Any], answers: Sequence[str]) -> None:
    for row, answer in zip(side["answers"], answers, strict=True):
        row["passage_answer"] = answer
    right = sum(holds(row["passage_answer"], row["expected"], row["prompt"]) for row in side["answers"])
    side["passage_match"] = right / side["count"]
