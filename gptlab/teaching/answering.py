"""The rows of `finetune.task=distill`: the data's prompts, each with its own answer or the teacher's."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gptlab.config.rewards import code_rewards, parse_rewards
from gptlab.config.schema import TrainConfig
from gptlab.data.chat.conversations import Conversation, Turn, as_context
from gptlab.data.chat.ratings import LABEL_FIELDS, rating
from gptlab.data.chat.tokenizer import Chat
from gptlab.data.documents import Watcher
from gptlab.data.prompt_table import PromptRow
from gptlab.data.readers.fields import fold
from gptlab.data.sources import Corpus, Source, find_corpus
from gptlab.datasets.prompts import columns_of, read_prompts
from gptlab.errors import UserError
from gptlab.judging.checker import Answer, CheckedRow, Checker, total_rewards
from gptlab.teaching.local import USUAL_SHARE_OF_LIMIT
from gptlab.teaching.replies import Ask, Reply
from gptlab.teaching.rows import Split, TaughtRow, Written
from gptlab.teaching.teacher import Teacher

DRAWS_FOR_A_CHECKER, DRAWING_TEMPERATURE = 4, 0.8
_CHECKED_AT_ONCE = 64  # answers, as in a step of GRPO, so that the same time limit suits


class _Open(NamedTuple):
    """A row that the teacher is to answer."""

    row: PromptRow
    split: Split

    @property
    def prompt(self) -> Conversation:
        assert self.row.prompt
        return replace(self.row.prompt, turns=as_context(self.row.prompt.turns))

    def answered(self, text: str) -> TaughtRow:
        conversation = replace(self.prompt, turns=[*self.prompt.turns, Turn("assistant", text)])
        return TaughtRow(conversation, self.row.place, self.split)


def answered_rows(
    config: TrainConfig, teacher: Teacher, chat: Chat, watcher: Watcher, *, assumed: bool
) -> Written:
    """If `assumed`, the teacher is not asked, and the answers only have a usual length."""
    written = Written()
    open_rows = _read(config, written, watcher)
    keys, reward = config.distill, config.finetune.reward
    draws = (DRAWS_FOR_A_CHECKER if reward else 1) if keys.draws == "auto" else keys.draws
    if draws > 1 and not reward:
        raise UserError("distill.draws needs a checker to pick the best. Give finetune.reward, or drop it.")
    temperature = keys.temperature
    if temperature == "auto":
        temperature = DRAWING_TEMPERATURE if draws > 1 else 0.0
    asks = [Ask(row.prompt, keys.max_tokens, temperature, draw) for row in open_rows for draw in range(draws)]
    if assumed:
        teacher.seconds += teacher.estimate_seconds(asks)
        filler = "a" + " a" * int(USUAL_SHARE_OF_LIMIT * keys.max_tokens)
        written.rows += [row.answered(filler) for row in open_rows]
        written.by_teacher = len(open_rows)
        return written

    checked = [CheckedRow.of(row.row) for row in open_rows] if reward else []
    checker = Checker(reward, config.finetune.reward_seconds, columns_of(checked)) if reward else None
    if checker:
        checker.try_on(checked)
    replies = teacher.ask(asks, "The teacher answers")
    rewards = _rewards(checker, checked, replies, chat, watcher) if checker else np.zeros(len(replies))
    is_right_or_wrong = bool(reward) and not code_rewards(reward)
    for number, row in enumerate(open_rows):
        drawn = range(number * draws, (number + 1) * draws)
        usable = [draw for draw in drawn if not replies[draw].problem]
        best = max(usable, key=lambda draw: np.nan_to_num(rewards[draw], nan=-math.inf), default=None)
        if best is None:
            written.left_out[replies[drawn[0]].problem or ""] += 1
        elif is_right_or_wrong and rewards[best] == 0:
            written.left_out["prompts with no right answer"] += 1
        else:
            written.rows.append(row.answered(replies[best].text))
            written.by_teacher += 1
    if refusal := next((reply.refusal for reply in replies if reply.refusal), None):
        written.warnings.append(f"The first prompt that the teacher refused: {refusal}.")
    return written


def _read(config: TrainConfig, written: Written, watcher: Watcher) -> list[_Open]:
    """Rows that have their answers go into `written`. The others are returned."""
    corpus = one_source(config, "prompts")
    read = read_prompts(corpus.sources[0], config, watcher)
    if config.finetune.task == "auto" and _are_documents(read.plain_texts):
        raise UserError(
            f"{corpus.name} holds documents, and a teacher answers prompts. To learn what they say, give "
            "finetune.task=documents. To take each line for a prompt, give finetune.task=distill."
        )
    named = corpus.held_out([read.other_splits])
    written.warnings += named.notices
    parts: list[tuple[Split, PromptRow]] = [("train", row) for row in read.rows]
    for source in named.sources:
        parts += [("validation", row) for row in read_prompts(source, config, watcher).rows]
    written.warnings += read.warnings
    written.left_out += Counter({f"rows with {problem}": count for problem, count in read.skipped.items()})

    # Then a row's answer is not there to be learned, but for the checker to judge the teacher's by.
    reward = config.finetune.reward
    is_reference = bool(reward) and (
        all(row.answer for _, row in parts) or not all(part.place for part in parse_rewards(reward or ""))
    )
    open_rows = []
    for split, row in parts:
        if row.answer and not is_reference and not _is_rated_bad(row, config):
            written.rows.append(given_row(row, split))
        else:
            open_rows.append(_Open(row, split))
    written.rows += answered_test_rows(named.test, config, watcher)
    return open_rows


def one_source(config: TrainConfig, content: str) -> Corpus:
    data = config.data
    if data.mix or not (data.path or data.hub):
        raise UserError(
            f"A teacher takes its {content} from data.path or data.hub. Give one, and no data.mix."
        )
    return find_corpus(data)


def _are_documents(plain_texts: Sequence[str]) -> bool:
    """One .txt file is taken for a list of prompts."""
    return len(plain_texts) > 1 or any(not name.lower().endswith(".txt") for name in plain_texts)


def _is_rated_bad(row: PromptRow, config: TrainConfig) -> bool:
    """Such an answer is replaced, as a missing one is. A bare `label` of 0 or no may as well be a class."""
    if named := config.finetune.label_field:
        labels = [cell for name, cell in row.cells.items() if fold(name) == fold(named)]
        return any(rating(label, named=True) is False for label in labels)
    labels = [cell for name, cell in row.cells.items() if fold(name) in LABEL_FIELDS]
    return any(str(label).strip().lower() in ("false", "bad") for label in labels)


def given_row(row: PromptRow, split: Split) -> TaughtRow:
    assert row.prompt
    return TaughtRow(replace(row.prompt, turns=[*row.prompt.turns, *row.answer]), row.place, split)


def answered_test_rows(sources: Sequence[Source], config: TrainConfig, watcher: Watcher) -> list[TaughtRow]:
    """A test split is scored by its own answers, and the teacher never sees it."""
    rows = [row for source in sources for row in read_prompts(source, config, watcher).rows if row.answer]
    if config.data.test_path and not rows:
        raise UserError(f"data.test_path={config.data.test_path} has no answers to score by. Add them.")
    return [given_row(row, "test") for row in rows]


def _rewards(
    checker: Checker, rows: Sequence[CheckedRow], replies: Sequence[Reply], chat: Chat, watcher: Watcher
) -> np.ndarray:
    """One for each reply. It is NaN for one that is not usable, or that the checker leaves unjudged."""
    draws, rewards = len(replies) // len(rows), np.full(len(replies), np.nan)
    usable = [number for number, reply in enumerate(replies) if not reply.problem]
    for first in range(0, len(usable), _CHECKED_AT_ONCE):
        watcher("Checking the teacher's answers", first / len(usable))
        numbers = usable[first : first + _CHECKED_AT_ONCE]
        texts = [replies[number].text for number in numbers]
        answers = zip(numbers, texts, chat.encode(texts), strict=True)
        rewards[numbers] = total_rewards(
            checker([Answer(rows[number // draws], text, ids) for number, text, ids in answers])
        )
    return rewards
