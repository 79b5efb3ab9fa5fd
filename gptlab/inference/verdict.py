"""Did a fine-tune work? Its answers beside its base's, and how far it has moved on general text.

The base is asked first and the tuned model after, so the two need never be in memory together:

    before = ask_base(base_model, questions)
    rows, nats = answer_rows(tuned_model, before), forgetting(tuned_model, before)
"""

import math
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gptlab.data.chat.tokenizer import Chat
from gptlab.data.examples.general import MEASURED, general_prompts
from gptlab.data.examples.splits import MOST_VAL_EXAMPLES
from gptlab.data.examples.store import Examples, Tokens
from gptlab.datasets.examples import ChatPrompter, ExampleDataset
from gptlab.engine.causal_lm import CausalLM
from gptlab.engine.generation import Completion, Prompt, Sampling, TextModel
from gptlab.engine.scoring import answer_example, label_distributions
from gptlab.inference.answer_form import ANSWER_FORM, AnswerForm
from gptlab.judging.matching import VERDICT_VERSION, final, judged, kind_of, matches, words

GENERAL_TOKENS = 16  # that the base writes for each general prompt
MOST_ANSWER_TOKENS = 1024  # in `evaluate`, and for the rows of `data.test_path`
FACT_TOKENS = 96  # for an answer that is a sentence from a document, however short the expected one is
FEWEST_SAMPLED, MOST_SAMPLED = 8, 64  # rows of a split that is only sampled
MOST_HELD_OUT = MOST_VAL_EXAMPLES  # so a validation split that gptlab chose is asked whole
MOST_STORED = 100  # rows of each side that a run's summary keeps
_SHOWN_TOKENS = 16  # an answer that cannot match still gets this many, to be shown
_READ_TOKENS = 24  # the least room for an answer that is to be read, not matched
_TYPICAL_ROWS = 500  # enough for each of 200 labels to come twice
_SAMPLE_SHARE = 0.025  # asking a row costs about as much as training on it twice, so this costs about 5%
_WHOLE = 2**31  # as a limit on tokens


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


class _Side(NamedTuple):
    questions: list[Question]
    total: int  # how many the split has


def _answer_spans(example: Tokens) -> list[list[int]]:
    """The start and the end of each labelled answer. A plain text has none, since it has no question."""
    spans = np.flatnonzero(np.diff(example.labelled, prepend=False, append=False)).reshape(-1, 2)
    return spans[spans[:, 0] > 0].tolist()


def questions_in(example: Tokens, chat: Chat, limit: int, *, spare: float = 1) -> Iterator[Question]:
    """One for each labelled answer. An answer may take `spare` times the expected tokens, up to `limit`."""
    ids = example.ids.tolist()
    for start, end in _answer_spans(example):
        has_stop = ids[end - 1] in chat.stop_ids
        expected = ids[start : end - 1] if has_stop else ids[start:end]
        cut = not has_stop or len(expected) > limit
        room = len(expected) if cut else int(spare * len(expected)) + 3
        text = chat.template.question_in(chat.tokenizer.decode(ids[:start]))
        yield Question(ids[:start], text, _text(chat, expected[:limit]), max(1, min(limit, room)), cut)


def every_question(examples: Examples, chat: Chat) -> list[Question]:
    """The questions of `evaluate` and of `data.test_path`, whose answers have room to go wrong."""
    return [
        question
        for example in examples
        for question in questions_in(example, chat, MOST_ANSWER_TOKENS, spare=2)
    ]


def _text(chat: Chat, ids: list[int]) -> str:
    return chat.tokenizer.decode(ids, clean_up_tokenization_spaces=False).strip()


def greedy(model: TextModel, questions: Sequence[Question], *, brief: bool = False) -> list[Completion]:
    """The likeliest answers. If `brief`, an answer that can no longer match is cut short."""

    def cannot_match(question: Question, ids: list[int]) -> bool:
        if len(ids) < _SHOWN_TOKENS:
            return False
        said = words(model.prompter.decode(ids))[:-1]  # the last word may be unfinished
        return said != words(question.expected)[: len(said)]

    prompts = [
        Prompt(question.ids, question.most_tokens, partial(cannot_match, question) if brief else None)
        for question in questions
    ]
    longest = max((question.most_tokens for question in questions), default=0)
    return model.continue_all(prompts, Sampling(max_tokens=longest, temperature=0), progress="Answering")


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
    """A row for each question. With no `model`, the base's answers are the ones that are judged."""
    asked = before.questions
    answers = greedy(model, asked) if model else before.answers
    return [
        {
            "prompt": question.text,
            "expected": question.expected,
            "answer": answer.text.strip(),
            "base_answer": base.text.strip(),
            "match": matches(answer.text, question.expected),
            "confidence": math.exp(answer.logprob),
            "stop": answer.stop,
            "base_stop": base.stop,
            "cut": question.cut,
        }
        for question, answer, base in zip(asked, answers, before.answers, strict=True)
    ]


def run_verdict(
    model: CausalLM,
    data: ExampleDataset,
    *,
    limit: int,
    trained_tokens: int,
    every_row: bool,
    cuda_graphs: bool,
) -> dict[str, Any]:
    """Keys of a finished run's summary.

    `limit` is on an answer's tokens. With 0, only the rows of `data.test_path` are asked.
    """
    began = time.perf_counter()
    prompter = data.prompter()
    text_model = TextModel(model, prompter, cuda_graphs=cuda_graphs)
    typical = _typical_answers(data)
    kind = kind_of(typical) if typical else ""
    sides = _sides_to_ask(data, kind, limit, _sample_size(data, trained_tokens, every_row=every_row))
    has_reasoning = any(final(answer) != answer for answer in typical)
    brief = kind in ("short", "labels") and not has_reasoning and not data.facts.preferences
    with model.as_base():
        questions = [question for side in sides.values() for question in side.questions]
        before = ask_base(text_model, questions, brief=brief)
    keys: dict[str, Any] = {"forgetting": forgetting(text_model, before)}
    rows = iter(answer_rows(text_model, before))

    verdict: dict[str, Any] = {
        "format_version": VERDICT_VERSION,
        "examples": len(data.train),
        "memorized": every_row,
        "kind": kind,
        "form": ANSWER_FORM.dump(form_of_answers(data, kind)),
    }
    if data.plain and not prompter.plain:
        verdict["text_in_chat_model"] = True
    for name, side in sides.items():
        figures = judged([next(rows) for _ in side.questions], kind or None)
        if brief:  # the base's answers were cut short, so their overlap would be wrong
            del figures["base_overlap"]
        verdict[name] = figures | {"total": side.total, "answers": rows_to_store(figures["answers"])}
    if "held_out" in verdict and _can_match(data, kind):
        keys["val_match"] = verdict["held_out"]["match"]
    if data.test and "test" in verdict:
        keys["test_match"] = verdict["test"]["match"]
        verdict["test"]["seen_in_training"] = data.test.seen_in_training
    return keys | {"verdict": verdict | {"seconds": time.perf_counter() - began}}


def _can_match(data: ExampleDataset, kind: str) -> bool:
    """Whether the answers are meant to come back word for word, which makes every row worth asking."""
    return kind in ("json", "labels", "short") and not data.facts.preferences


def _sample_size(data: ExampleDataset, trained_tokens: int, *, every_row: bool) -> int:
    if data.facts.preferences:
        return FEWEST_SAMPLED
    if every_row:
        return MOST_SAMPLED
    affordable = _SAMPLE_SHARE * trained_tokens / float(data.train.lengths.mean())
    return int(min(MOST_SAMPLED, max(FEWEST_SAMPLED, affordable / 2)))  # two splits may be sampled


def _sides_to_ask(data: ExampleDataset, kind: str, limit: int, sample_size: int) -> dict[str, _Side]:
    held_out_size = MOST_HELD_OUT if _can_match(data, kind) else sample_size
    # JSON that is cut short does not parse, and one long value would then count against every field.
    spare = 2 if kind == "json" else 1

    def sampled(examples: Examples, count: int) -> _Side:
        questions = _sample(examples, data.chat, count, limit, spare)
        if data.facts.preferences:
            least = min(limit, _READ_TOKENS)
            questions = [
                question._replace(most_tokens=max(question.most_tokens, least)) for question in questions
            ]
        return _Side(questions, int(np.count_nonzero(examples.index["plain"] == 0)))

    sides = {}
    if limit:
        sides["trained"] = sampled(data.train.good(), sample_size)
    if limit and data.holds_out:
        sides["held_out"] = sampled(data.val.good(), held_out_size)
    if data.test and data.test.requested:
        questions = every_question(data.test.examples, data.chat)
        sides["test"] = _Side(questions, len(questions))
    elif data.test and limit:
        sides["test"] = sampled(data.test.examples, held_out_size)
    return {name: side for name, side in sides.items() if side.questions}


def expected_questions(data: ExampleDataset) -> int:
    """About how many questions the run's verdict will ask, for a run that must leave time for them."""
    sides = _sides_to_ask(data, kind_of_answers(data), 1, FEWEST_SAMPLED)
    return sum(len(side.questions) for side in sides.values())


def rows_to_store(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """At most `MOST_STORED` rows, in their order. Right ones are the first to be left out."""
    wrong_first = sorted(range(len(rows)), key=lambda number: rows[number]["match"])
    return [rows[number] for number in sorted(wrong_first[:MOST_STORED])]


def kind_of_answers(data: ExampleDataset) -> str:
    """The kind of the training answers, as `kind_of` names it. It is empty for plain text."""
    expected = _typical_answers(data)
    return kind_of(expected) if expected else ""


def form_of_answers(data: ExampleDataset, kind: str) -> AnswerForm:
    """It reads every training answer, since a label may be in one row only."""

    def whole_answers() -> Iterator[str]:
        for example in data.train.good():
            for start, end in _answer_spans(example):
                if example.ids[end - 1] in data.chat.stop_ids:
                    yield _text(data.chat, example.ids[start : end - 1].tolist())

    return AnswerForm.of(whole_answers(), kind)


def _typical_answers(data: ExampleDataset) -> list[str]:
    return [question.expected for question in _sample(data.train.good(), data.chat, _TYPICAL_ROWS, _WHOLE)]


def _sample(examples: Examples, chat: Chat, count: int, limit: int, spare: float = 1) -> list[Question]:
    """One question from each of up to `count` chats. Every run on the same data draws the same ones."""
    random = np.random.default_rng(0)
    chats = np.flatnonzero(examples.index["plain"] == 0)
    drawn = []
    for number in np.sort(random.permutation(chats)[:count]):
        if questions := list(questions_in(examples[number], chat, limit, spare=spare)):
            drawn.append(questions[random.integers(len(questions))])
    return drawn
