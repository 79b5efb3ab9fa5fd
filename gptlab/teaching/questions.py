"""The rows of `finetune.task=documents`: a teacher's questions on every fact in some files.

The teacher writes questions on a fact, and then answers each with the passage in view. That answer has to be
in the passage, and shows which fact the question is about. The student learns that fact in the document's own
words, so nothing that the teacher invents can be learned, and each answer has all the details of its fact.
"""

import math
import random
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from gptlab.config.schema import TrainConfig
from gptlab.data.chat.conversations import Conversation, Turn
from gptlab.data.chat.layouts import TextOrChat, read_texts
from gptlab.data.chat.tokenizer import Chat
from gptlab.data.documents import Documents, Watcher, pieces
from gptlab.data.readers import Row, Tally
from gptlab.data.sources import Source
from gptlab.errors import UserError
from gptlab.judging.keywords import SMALL_WORDS, holds, keywords, telling_words
from gptlab.judging.matching import words
from gptlab.teaching import instructions
from gptlab.teaching.answering import answered_test_rows, one_source
from gptlab.teaching.passages import Passage, passages_in
from gptlab.teaching.replies import Ask, Reply
from gptlab.teaching.rows import HeldOutQuestion, TaughtRow, Written
from gptlab.teaching.teacher import Teacher
from gptlab.units import format_number

MOST_FACTS = 100_000  # about 3,000 pages; their questions are held in memory
MOST_HELD_OUT = 100
ROUNDS = 3  # a later one asks only about the facts that have few questions so far
_TEMPERATURE, _TOP_P = 0.8, 0.9
_QUESTION_TOKENS, _ANSWER_TOKENS = 32, 16
_FEWEST_TRAINED = 3  # a fact's questions are held out only as far as this many stay
_BETTER_MATCH = 1.5  # a question that suits another fact this many times as well would mislead
_COMMON_IN = 50  # facts; a word that more of them have does not pick one out

COPIES, VAGUE = "copies of a question", "questions that need their passage"
UNSUPPORTED = "answers that are not in the passage"
_QUESTION = re.compile(r"(?im)^\W*(?:(?:q(?:uestion)? ?)?\d+[.):]|q(?:uestion)?:)?[\s*_\"“]*(\S.*?[?？؟])")
_POINTS_AT_THE_PASSAGE = re.compile(
    r"(?i)\b(the|this) (passage|text|sentence|statement|paragraph|excerpt|fact|author|above|following)\b"
    r"|\b(mentioned|described|stated|referred)\b|\b(this|these|those)\b"
)


class _Question(NamedTuple):
    text: str
    short_answer: str = ""  # the teacher's


@dataclass(eq=False)
class _Fact:
    text: str
    passage: Passage
    questions: list[_Question] = field(default_factory=list)

    @property
    def surroundings(self) -> Passage:
        """With the facts on either side. In more text than that, a small teacher loses its place."""
        place = self.passage.facts.index(self.text)
        return self.passage._replace(facts=self.passage.facts[max(0, place - 1) : place + 2])


def document_rows(
    config: TrainConfig, teacher: Teacher, chat: Chat, watcher: Watcher, *, assumed: bool
) -> Written:
    """If `assumed`, the teacher is not asked, and the questions only have a usual length."""
    if config.data.val_path:
        raise UserError(
            "Every document is trained on, and only wordings of questions are held out. To score questions "
            f"of your own, give data.test_path={config.data.val_path} in place of data.val_path."
        )
    corpus, written = one_source(config, "documents"), Written()
    test_rows = answered_test_rows([corpus.test] if corpus.test else [], config, watcher)
    facts = _read_facts(corpus.sources[0], written, watcher)
    written.document_tokens = sum(map(len, chat.encode([fact.text for fact in facts])))
    # A test question that the teacher happens to write too must not be trained on.
    sifter = _Sifter(facts, written.left_out, taken=(row.conversation.turns[-2].text for row in test_rows))
    for fact in facts:
        asked = fact.passage.question  # by the document itself, as a FAQ's heading does
        if asked and fact.text == fact.passage.facts[0] and sifter.is_new(asked):
            fact.questions.append(_Question(asked))
    if assumed:
        _assume_questions(facts, teacher)
    else:
        _write_questions(facts, teacher, sifter)
    if unasked := [fact for fact in facts if not fact.questions]:
        for fact in unasked:
            fact.questions.append(_Question(_question_of_keywords(fact)))
        written.warnings.append(
            f"The teacher wrote no usable question on {format_number(len(unasked), 'fact')}, such as "
            f"{unasked[0].text!r}. Those are learned by their keywords alone; a larger teacher does better."
        )

    held_out = _held_out(facts, config)
    for fact in facts:
        for question in fact.questions:
            conversation = Conversation([Turn("user", question.text), Turn("assistant", fact.text)])
            is_held = question.text in held_out
            written.rows.append(
                TaughtRow(conversation, fact.passage.source, "validation" if is_held else "train")
            )
            if is_held:
                written.held_out.append(HeldOutQuestion(*question, fact.passage.text))
    written.by_teacher = len(written.rows)
    written.rows += test_rows
    return written


def _read_facts(source: Source, written: Written, watcher: Watcher) -> list[_Fact]:
    """Every file is read, whatever split its name suggests. A table's rows are documents."""
    tally, text_field = Tally(source.settings.skip_bad_rows), source.settings.text_field
    documents = Documents(Source(source.name, source.origin, source.settings, split=None), tally)

    def from_rows(name: str, kind: str, rows: Iterator[Row]) -> Iterator[tuple[str, str]]:
        return ((name, text) for text in read_texts(name, kind, rows, text_field, tally))

    facts: dict[tuple[str, str], _Fact] = {}  # once each, since a page's header comes again and again
    for name, text in documents.read(
        TextOrChat(text_field), from_rows, lambda name, _, chunks: (name, "".join(pieces(chunks)))
    ):
        watcher("Reading the documents", documents.share_read())
        for passage in passages_in(Path(name).name, text):
            for fact in filter(keywords, passage.facts):
                facts.setdefault((passage.topic, fact), _Fact(fact, passage))
        if len(facts) > MOST_FACTS:
            raise UserError(
                f"{source.name} has over {MOST_FACTS:,} sentences, which is the limit. Give fewer."
            )
    if not facts:
        raise documents.refusal or UserError(f"{source.name} holds no text to ask about. Check the files.")
    written.warnings += tally.warnings()
    return list(facts.values())


def _question_asks(fact: _Fact, teacher: Teacher, round_number: int) -> list[Ask]:
    """Half as many again as are wanted, since some will be dropped."""
    lists = math.ceil(1.5 * teacher.keys.questions / instructions.QUESTIONS_IN_A_LIST)
    conversation = instructions.asking_for_questions(fact.passage.topic, fact.text)
    room = _room(teacher, instructions.QUESTIONS_IN_A_LIST * _QUESTION_TOKENS)
    return [
        Ask(conversation, room, _TEMPERATURE, round_number * lists + draw, _TOP_P) for draw in range(lists)
    ]


def _answer_ask(fact: _Fact, question: str, teacher: Teacher) -> Ask:
    return Ask(
        instructions.asking_for_an_answer(fact.surroundings.text, question), _room(teacher, _ANSWER_TOKENS)
    )


def _room(teacher: Teacher, tokens: int) -> int:
    """A server's model may reason first whether or not it is asked to."""
    return teacher.keys.max_tokens if teacher.may_reason else tokens


def _write_questions(facts: Sequence[_Fact], teacher: Teacher, sifter: "_Sifter") -> None:
    wanted, replies = teacher.keys.questions, list[Reply]()
    for round_number in range(ROUNDS):
        if not (lacking := [fact for fact in facts if len(fact.questions) <= wanted // 2**round_number]):
            break
        asks = [(fact, ask) for fact in lacking for ask in _question_asks(fact, teacher, round_number)]
        replies = teacher.ask([ask for _, ask in asks], "The teacher writes questions")
        drafts = [
            (fact, question)
            for (fact, _), reply in zip(asks, replies, strict=True)
            for question in _QUESTION.findall(reply.text)
            if sifter.is_worth_answering(question, fact)
        ]
        answers = teacher.ask([_answer_ask(*draft, teacher) for draft in drafts], "The teacher answers them")
        for (fact, question), answer in zip(drafts, answers, strict=True):
            sifter.place(question, answer, fact)
    for fact in facts:  # or one that draws its neighbours' questions would be the answer to everything
        del fact.questions[2 * wanted :]
    if not any(fact.questions for fact in facts):
        example = next((reply for reply in replies if reply.text), replies[0])
        said = example.refusal or (f"it wrote {example.text[:200]!r}" if example.text else "it wrote nothing")
        raise UserError(
            f"The teacher {teacher.name} wrote no usable question: {said}. Give a larger, instruction-tuned "
            "model as finetune.teacher."
        )


def _assume_questions(facts: Sequence[_Fact], teacher: Teacher) -> None:
    for fact in facts:
        question = _question_of_keywords(fact)
        fact.questions += [
            _Question(f"{number} {question}", fact.text) for number in range(teacher.keys.questions)
        ]
    teacher.seconds += teacher.estimate_seconds(
        [ask for fact in facts for ask in _question_asks(fact, teacher, 0)]
    )
    teacher.seconds += teacher.estimate_seconds(
        [_answer_ask(fact, question.text, teacher) for fact in facts for question in fact.questions]
    )


def _question_of_keywords(fact: _Fact) -> str:
    subject = [word for word in words(fact.text) if word not in SMALL_WORDS and word.isalpha()][:8]
    topic = f"{fact.passage.topic}: " if fact.passage.topic else ""
    return f"{topic}{' '.join(subject) or fact.text}?"


class _Sifter:
    """Drops the questions that would teach nothing or something wrong, and gives the rest to their facts."""

    def __init__(self, facts: Sequence[_Fact], left_out: Counter[str], taken: Iterable[str]) -> None:
        self._left_out, self._seen = left_out, {tuple(words(question)) for question in taken}
        self._with_word, self._in_passage = (
            defaultdict[str, list[_Fact]](list),
            defaultdict[Passage, list[_Fact]](list),
        )
        for fact in facts:
            self._in_passage[fact.passage].append(fact)
            for word in keywords(fact.text):
                self._with_word[word].append(fact)
        self._fact_count = len(facts)

    def _suitability(self, question: str, fact: _Fact) -> float:
        """The keywords that the two share, each weighted by its rarity. Those of a heading count half."""
        in_fact, in_topic = keywords(fact.text), keywords(fact.passage.topic)
        return sum(
            math.log(1 + self._fact_count / max(1, len(self._with_word.get(word, ()))))
            * (1 if word in in_fact else 0.5)
            for word in sorted(keywords(question) & (in_fact | in_topic))
        )

    def is_new(self, question: str) -> bool:
        """It is then taken."""
        wording = tuple(words(question))
        is_copy = wording in self._seen
        self._seen.add(wording)
        if is_copy:
            self._left_out[COPIES] += 1
        return not is_copy

    def is_worth_answering(self, question: str, fact: _Fact) -> bool:
        from_the_passage = keywords(question) & keywords(fact.surroundings.text)
        pointer = _POINTS_AT_THE_PASSAGE.search(question)
        from_the_examples = keywords(question) & keywords(instructions.EXAMPLES_SUBJECTS) - from_the_passage
        if pointer or from_the_examples or not from_the_passage or len(keywords(question)) < 2:
            self._left_out[VAGUE] += 1
            return False
        return self.is_new(question)

    def place(self, question: str, reply: Reply, asked_about: _Fact) -> None:
        short_answer = reply.text.strip().partition("\n")[0]
        is_yes_or_no = words(short_answer)[:1] in (["yes"], ["no"]) and not telling_words(
            short_answer, question
        )

        def supports(fact: _Fact) -> bool:
            if is_yes_or_no:  # any question can be answered so, and this one has to be about the fact
                return 2 * len(keywords(question) & keywords(fact.text)) > len(keywords(question))
            return bool(telling_words(short_answer, question)) and holds(fact.text, short_answer, question)

        candidates = list(filter(supports, self._in_passage[asked_about.passage]))
        if reply.refusal or not candidates:
            self._left_out[UNSUPPORTED] += 1
            return
        fact = max(candidates, key=lambda fact: (self._suitability(question, fact), fact is asked_about))
        holders = (self._with_word.get(word, ()) for word in keywords(question))
        rivals = (rival for facts in holders if len(facts) <= _COMMON_IN for rival in facts)
        best = max((self._suitability(question, rival) for rival in rivals), default=0.0)
        if not 0 < self._suitability(question, fact) >= best / _BETTER_MATCH:
            self._left_out[VAGUE] += 1
            return
        fact.questions.append(_Question(question, "" if is_yes_or_no or reply.is_cut else short_answer))


def _held_out(facts: Sequence[_Fact], config: TrainConfig) -> set[str]:
    """Questions that can be judged by their short answers, spread over the facts."""
    generator, spare = random.Random(config.data.split_seed), []
    for fact in facts:
        judgeable = [question.text for question in fact.questions if question.short_answer]
        generator.shuffle(judgeable)
        ranked = enumerate(judgeable[: max(0, len(fact.questions) - _FEWEST_TRAINED)])
        spare += [(rank, generator.random(), question) for rank, question in ranked]
    if config.data.val_fraction == "auto":
        count = min(MOST_HELD_OUT, len(facts))
    else:
        count = math.ceil(config.data.val_fraction * sum(len(fact.questions) for fact in facts))
    return {question for _, _, question in sorted(spare)[:count]}
