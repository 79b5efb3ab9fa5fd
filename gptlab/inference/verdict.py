"""Did a fine-tune work? Its answers beside its base's, and how far it has moved on general text.

The base is asked first and the tuned model after, so the two need never be in memory together:

    before = ask_base(base_model, questions)
    rows, nats = answer_rows(tuned_model, before), forgetting(tuned_model, before)
"""

import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gptlab.data.chat.tokenizer import Chat
from gptlab.data.examples.general import MEASURED, general_prompts
from gptlab.data.examples.splits import PreparedExamples
from gptlab.data.examples.store import Examples, Tokens
from gptlab.engine.causal_lm import CausalLM
from gptlab.engine.generation import Completion, Prompt, Sampling, TextModel
from gptlab.engine.scoring import answer_example, label_distributions
from gptlab.inference.matching import final, kind_of, matches, tally, words
from gptlab.tasks.bases import continues_text
from gptlab.tasks.sft import ChatPrompter

GENERAL_TOKENS = _SHOWN_TOKENS = 16  # that the base writes for a general prompt, and for a question at least
_READ_TOKENS = 24
FEWEST_ROWS, MOST_ROWS = 8, 64  # of each side, in a run's verdict
_TYPICAL_ROWS = 500  # enough for each of 200 labels to come twice
_ROW_COST = 40  # a row takes about as long as its tokens do in training, so this keeps all rows near 5%


class Question(NamedTuple):
    ids: list[int]  # the whole prompt
    text: str  # its last user turn, without the template
    expected: str
    most_tokens: int  # of an answer
    cut: bool  # the expected answer is longer, so only its beginning is compared


class BaseSide(NamedTuple):
    questions: Sequence[Question]
    answers: list[Completion]
    general: list[Tokens]  # what the base wrote
    log_probabilities: list[Tensor]  # (tokens, vocabulary) for each of those texts


def questions_in(example: Tokens, chat: Chat, limit: int, *, spare: float = 1) -> Iterator[Question]:
    """One for each labelled answer. An answer may take `spare` times the expected tokens, up to `limit`."""
    ids, labelled = example.ids.tolist(), example.labelled
    for start, end in np.flatnonzero(np.diff(labelled, prepend=False, append=False)).reshape(-1, 2).tolist():
        if start:  # a plain text has no question
            ended = ids[end - 1] in chat.stop_ids
            expected = ids[start : end - ended]
            cut = not ended or len(expected) > limit
            most = min(limit, len(expected) if cut else int(spare * len(expected)) + 3)
            text = chat.template.question_in(chat.tokenizer.decode(ids[:start]))
            yield Question(ids[:start], text, _text(chat, expected[:limit]), max(1, most), cut)


def _text(chat: Chat, ids: list[int]) -> str:
    return chat.tokenizer.decode(ids, clean_up_tokenization_spaces=False).strip()


def greedy(model: TextModel, questions: Sequence[Question], *, brief: bool = False) -> list[Completion]:
    """If `brief`, an answer that can no longer match is cut short."""

    def cannot_match(question: Question, ids: list[int]) -> bool:
        if len(ids) < _SHOWN_TOKENS:
            return False
        said = words(model.prompter.decode(ids))[:-1]
        return said != words(question.expected)[: len(said)]

    prompts = [
        Prompt(question.ids, question.most_tokens, partial(cannot_match, question) if brief else None)
        for question in questions
    ]
    sampling = Sampling(
        max_tokens=max((prompt.max_tokens or 0 for prompt in prompts), default=0), temperature=0
    )
    return model.continue_all(prompts, sampling, progress="Answering")


@torch.no_grad()
def ask_base(
    model: TextModel, questions: Sequence[Question], *, general: bool = True, brief: bool = False
) -> BaseSide:
    prompter = model.prompter
    assert isinstance(prompter, ChatPrompter)
    prompts = general_prompts(MEASURED, prompter.chat, plain=prompter.plain) if general else []
    written = greedy(
        model, [*questions, *(Question(ids, "", "", GENERAL_TOKENS, True) for ids in prompts)], brief=brief
    )
    texts = [
        answer_example(model.model, prompt, _with_stop(answer, prompter.chat))
        for prompt, answer in zip(prompts, written[len(questions) :], strict=True)
    ]
    return BaseSide(questions, written[: len(questions)], texts, label_distributions(model.model, texts))


def _with_stop(answer: Completion, chat: Chat) -> list[int]:
    return [*answer.token_ids, chat.stop_id] if answer.stop == "eos" else answer.token_ids


@torch.no_grad()
def forgetting(model: TextModel, before: BaseSide) -> float:
    """The mean KL divergence from the base, in nats a token."""
    pairs = zip(before.log_probabilities, label_distributions(model.model, before.general), strict=True)
    divergences = [(base.exp() * (base - tuned)).nansum(-1) for base, tuned in pairs]
    return max(0.0, float(torch.cat(divergences).mean()))


def answer_rows(model: TextModel | None, before: BaseSide) -> list[dict[str, Any]]:
    """With no `model`, the base is the one that is judged."""
    asked = before.questions
    answers = greedy(model, asked) if model else before.answers
    return [
        {
            "prompt": question.text,
            "expected": question.expected,
            "answer": answer.text.strip(),
            "base_answer": base.text.strip(),
            "match": matches(answer.text, question.expected),
            "stop": answer.stop,
            "base_stop": base.stop,
            "cut": question.cut,
        }
        for question, answer, base in zip(asked, answers, before.answers, strict=True)
    ]


def judged(rows: Sequence[dict[str, Any]], kind: str | None = None) -> dict[str, Any]:
    kind = kind or kind_of([row["expected"] for row in rows])
    return {"answers": list(rows), "kind": kind, **tally(rows, kind)}


def run_verdict(
    model: CausalLM, data: PreparedExamples, *, limit: int, trained_tokens: int, every_row: bool
) -> dict[str, Any]:
    """Keys of a finished run's summary. `limit` is on an answer's tokens, and 0 asks for no answers."""
    began, prompter = time.perf_counter(), ChatPrompter(data.chat, continues_text(data))
    text_model = TextModel(model, prompter)
    affordable = trained_tokens / _ROW_COST / float(data.train.lengths.mean())
    count = MOST_ROWS if every_row else int(min(MOST_ROWS, max(FEWEST_ROWS, affordable / 2)))
    count = FEWEST_ROWS if data.facts.preferences else count
    sides = {"trained": data.train.good(), **({"held_out": data.val.good()} if data.holds_out else {})}
    asked = {name: _sample(examples, data.chat, count, limit) for name, examples in sides.items() if limit}
    questions = [question for side in asked.values() for question in side]
    expected = _typical_answers(data)
    kind = kind_of(expected) if expected else ""
    brief = kind in ("short", "labels") and all(final(text) == text for text in expected)  # with no reasoning
    if data.facts.preferences:  # its answers are to be read, not matched
        fewest, brief = min(limit, _READ_TOKENS), False
        questions = [
            question._replace(most_tokens=max(question.most_tokens, fewest)) for question in questions
        ]
    with model.as_base():
        before = ask_base(text_model, questions, brief=brief)
    moved, rows = forgetting(text_model, before), iter(answer_rows(text_model, before))
    verdict: dict[str, Any] = {"examples": len(data.train), "memorized": every_row, "kind": kind}
    if data.plain and not prompter.plain:
        verdict["text_in_chat_model"] = True
    for name, side in asked.items():
        if side:
            verdict[name] = judged([next(rows) for _ in side], kind)
            if brief:  # it would be of answers that were cut short
                del verdict[name]["base_overlap"]
    return {"forgetting": moved, "verdict": verdict | {"seconds": time.perf_counter() - began}}


def kind_of_answers(data: PreparedExamples) -> str:
    """As `kind_of` names it. Empty for plain text."""
    expected = _typical_answers(data)
    return kind_of(expected) if expected else ""


def _typical_answers(data: PreparedExamples) -> list[str]:
    return [question.expected for question in _sample(data.train.good(), data.chat, _TYPICAL_ROWS, 2**16)]


def _sample(examples: Examples, chat: Chat, count: int, limit: int) -> list[Question]:
    """The same in every run on that data. Of a chat's answers, each is as likely to be drawn."""
    random, chats = np.random.default_rng(0), np.flatnonzero(examples.index["plain"] == 0)
    drawn = (
        list(questions_in(examples[at], chat, limit)) for at in np.sort(random.permutation(chats)[:count])
    )
    return [found[random.integers(len(found))] for found in drawn if found]
