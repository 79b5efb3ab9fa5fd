"""Turn conversations into token ids through a chat template, with labels on the answers."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np
from jinja2 import TemplateError

from gptlab.data.chat.conversations import Conversation, Unsupported
from gptlab.data.chat.layouts import Example
from gptlab.data.chat.template import SYSTEM_AS_USER
from gptlab.data.chat.tokenizer import Chat
from gptlab.data.examples.store import (
    LABELLED,
)
from gptlab.data.readers import BAD_ROWS, NO_ANSWER, Tally, batched
from gptlab.errors import UserError, one_line

BATCH_CHARACTERS = 2**18
_ANCHOR_CHARACTERS = 32
# What data that was written for another model ends its answers with.
_USUAL_ENDS = (
    *("</s>", "<eos>", "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<end_of_turn>"),
    "<｜end▁of▁sentence｜>",
)

# The text of one sequence: a prompt and its answer, then what lies before the next answer, and so on.
Pieces = list[str]
Sequences = list[tuple[np.ndarray, int]]  # as they are stored, each with the place of its first label


class _Anchored(NamedTuple):
    """A piece of text as it is tokenized: behind an anchor, since a text's start may get other tokens."""

    head: str  # the beginning that it shares with other prompts, whose ids are known already
    anchor: str
    text: str  # the anchor, and then the piece without its head


class Encoder:
    """Each piece of text is tokenized once. A prompt gets the very ids that it gets in generation."""

    def __init__(self, chat: Chat, tally: Tally) -> None:
        self._chat, self._template, self._tally = chat, chat.template, tally
        self._start, self._special = chat.start_ids(), set(chat.tokenizer.all_special_ids)
        self._special -= {chat.tokenizer.unk_token_id} - {chat.stop_id}
        self._anchor_ids = lru_cache(64)(lambda anchor: chat.encode_all([anchor])[0])
        self._joins_system = SYSTEM_AS_USER in chat.template.bare
        # Most pieces follow one of these texts, and nothing before its last special token bears on them.
        ends = (self._template.ending.stop, self._template.call_ending.stop, chat.tokenizer.eos_token)
        self._ends = tuple({*filter(None, ends), *_USUAL_ENDS})
        self._anchors = {
            ending: ending[
                max((found.start() for found in self._template.special.finditer(ending)), default=0) :
            ]
            for ending in (self._template.opening, *ends)
            if ending and len(ending) > 4
        }

    def encode(self, examples: Iterable[Example]) -> Iterator[tuple[Example, Sequences, Sequences]]:
        """Each usable example with its sequences, and with the one of any rejected side."""
        rendered = ((example, sides) for example in examples if any(sides := self._sides(example)))

        def size(item: tuple[Example, list[list[Pieces]]]) -> int:
            return sum(len(text) + 64 for side in item[1] for texts in side for text in texts)

        for batch in batched(rendered, size, BATCH_CHARACTERS):
            everything = [pieces for _, sides in batch for side in sides for pieces in side]
            head, anchor = self._shared_head([pieces[0] for pieces in everything if len(pieces) > 1])
            anchored = []
            for pieces in everything:
                if len(pieces) > 1 and head:
                    anchored.append(_Anchored(head, anchor, anchor + pieces[0][len(head) :]))
                else:
                    anchored.append(_Anchored("", "", pieces[0]))
                for before, text in pairwise(pieces):
                    ending = self._anchor(before)
                    anchored.append(_Anchored("", ending, ending + text))
            encoded = zip(anchored, self._chat.encode_all([piece.text for piece in anchored]), strict=True)
            for example, sides in batch:
                chosen, rejected = (
                    [sequence for pieces in side for sequence in self._sequences(pieces, encoded)]
                    for side in sides
                )
                if rejected and len(chosen) + len(rejected) > 2:
                    notice = "The chat template rewrites earlier turns, so a pair is compared only on the"
                    self._tally.notices.setdefault(
                        "parted", f"{notice} answer at which it parts, as in {example.name}, {example.place}."
                    )
                yield example, chosen[:1] if rejected else chosen, rejected[:1]

    def _sides(self, example: Example) -> list[list[Pieces]]:
        """The sequences of the chosen side, and of the rejected side."""
        chosen = self._render(example)
        if chosen and example.rejected:
            return [chosen, self._render(example._replace(content=example.rejected))]
        return [chosen, []]

    def _sequences(
        self, pieces: Pieces, encoded: Iterator[tuple[_Anchored, np.ndarray]]
    ) -> Iterable[tuple[np.ndarray, int]]:
        if len(pieces) == 1:
            return [(self._whole_text(pieces[0], next(encoded)[1]), 1)]
        return self._labelled(pieces, encoded)

    def _shared_head(self, prompts: list[str]) -> tuple[str, str]:
        """What all these begin with, such as a system prompt, up to a special token; and that token."""
        first, last = min(prompts, default=""), max(prompts, default="")
        shared = (
            token
            for token in self._template.special.finditer(first)
            if last.startswith(first[: token.end() + 1])
        )
        if not (found := list(islice(shared, 16))):
            return "", ""
        return first[: found[-1].end()], found[-1][0]

    def _anchor(self, before: str) -> str:
        """The end of a piece, behind which the next piece is tokenized."""
        for ending, anchor in self._anchors.items():
            if before.endswith(ending):
                return anchor
        return before[-_ANCHOR_CHARACTERS:]

    def _labelled(
        self, pieces: Pieces, encoded: Iterator[tuple[_Anchored, np.ndarray]]
    ) -> Iterator[tuple[np.ndarray, int]]:
        parts: list[np.ndarray] = []
        forced = False  # whether a token spanned the last boundary, which generation cannot undo
        for number, text in enumerate(pieces):
            (head, anchor, _), ids = next(encoded)
            known = self._anchor_ids(anchor)
            fits = ids[: len(known)].data == known.data
            if number % 2:
                parts.append((ids[len(known) :] if fits else self._chat.encode_all([text])[0]) | LABELLED)
                forced = not fits
            elif not number:
                parts = (
                    [np.concatenate([self._anchor_ids(head), ids[len(known) :]])]
                    if fits
                    else self._chat.encode_all([text])
                )
            elif fits and not forced:
                parts.append(ids[len(known) :])
            else:  # the next prompt has other tokens for what was said, so it starts a sequence of its own
                yield np.concatenate(parts), len(parts[0])
                parts = self._chat.encode_all(["".join(pieces[: number + 1])])
        yield np.concatenate(parts), len(parts[0])

    def _whole_text(self, text: str, ids: np.ndarray) -> np.ndarray:
        """A text that was written in a template has its start and its end already."""
        start = self._start if ids[:1].tolist() != self._start else []
        if text[-1].isspace() and text.rstrip()[-1] == ">":
            bare = self._chat.encode_all([text.rstrip()])[0]
            ids = bare if bare[-1] in self._special else ids
        end = [] if ids[-1] in self._special else [self._chat.stop_id]
        return np.concatenate([np.array(start, "<u4"), ids, np.array(end, "<u4")]) | LABELLED

    def _render(self, example: Example) -> list[Pieces]:
        """The example's sequences, or none if it is left out. A plain text is one piece."""
        name, place, content = example.name, example.place, example.content
        where, tally = f"{name}, {place}", self._tally
        try:
            if isinstance(content, str):
                sequences = [[content]] if content.strip() else []
            else:
                sequences = self._chat_text(content, where)
            if not sequences:
                tally.skip(NO_ANSWER, where)
            elif lacking := self._chat.lacks(sequences[-1]):
                raise TemplateError(f"the base's tokenizer has no {lacking}. Use another base")
        except Unsupported as error:
            raise error.at(name, place) from None
        except TemplateError as error:
            cause = one_line(error)
            if not cause.startswith("the base's"):
                cause = (
                    f"the chat template refuses it ({cause}). Correct it, or give another finetune.template"
                )
            if not tally.skip_bad_rows:
                raise UserError(f"{where}: {cause}.") from None
            tally.skip(BAD_ROWS, f"{where}: {cause}")
            return []
        return sequences

    def _without_ends(self, conversation: Conversation) -> Conversation:
        """The template ends each answer, so an end that its text has already would be learned twice."""
        turns = list(conversation.turns)
        for at, turn in enumerate(turns):
            while turn.role == "assistant" and (text := turns[at].text.rstrip()).endswith(self._ends):
                end = max(filter(text.endswith, self._ends), key=len)
                if end == "</s>" != self._chat.tokenizer.eos_token and "<s>" in text:  # it is HTML
                    break
                turns[at] = turn._replace(text=text.removesuffix(end).rstrip())
        return replace(conversation, turns=turns)

    def _written_out(self, conversation: Conversation) -> Pieces | None:
        """A prompt that is in the template already is not put into it again."""
        opening, turns, tokenizer = self._template.opening, conversation.turns, self._chat.tokenizer
        if [turn.role for turn in turns] != ["user", "assistant"] or not conversation.answers():
            return None
        prompt, answer = turns[0].text.rstrip(), turns[1]
        if not (prompt.endswith(opening.rstrip()) and self._template.special.search(opening)):
            return None
        if conversation.tools or answer.calls:
            return None
        if self._start and not prompt.startswith(tokenizer.bos_token):
            prompt = tokenizer.bos_token + prompt
        spacing = opening.removeprefix(opening.rstrip())
        return [prompt + spacing, answer.thought_inline().text + tokenizer.eos_token]

    def _chat_text(self, conversation: Conversation, where: str) -> list[Pieces]:
        template, notices = self._template, self._tally.notices
        conversation = self._without_ends(conversation)
        if written_out := self._written_out(conversation):
            return [written_out]
        conversation, lost = template.adapted(conversation)
        if lost:
            notices.setdefault(
                "call text",
                f"The chat template shows no text beside a tool call, so that is left out, as in {where}.",
            )
        if self._joins_system and conversation.system is not None:
            notices.setdefault(
                "system",
                "The chat template has no system turn, so a system prompt opens the first user turn.",
            )
        turns, tools, answers = conversation.turns, conversation.tools, conversation.answers()
        messages = template.messages(turns)

        def exchange(first: int, at: int) -> tuple[str, str]:
            return template.exchange(turns[first : at + 1], messages[first : at + 1], tools)

        if len(answers) == 1:
            return [list(exchange(0, answers[0]))]
        long = (
            len(answers) > 2 and sum(len(turn.text) + 64 for turn in turns) * len(answers) > BATCH_CHARACTERS
        )
        return _long_sequences(answers, exchange) if long else _sequences(exchange(0, at) for at in answers)


def _sequences(exchanges: Iterable[tuple[str, str]]) -> list[Pieces]:
    """Answers share one sequence as long as each prompt starts with the exchange before.

    A template that rewrites earlier turns, as Qwen3's does, gets a sequence for each.
    """
    sequences: list[Pieces] = []
    said = None
    for prompt, answer in exchanges:
        if said is not None and prompt.startswith(said):
            sequences[-1] += prompt[len(said) :], answer
        else:
            sequences.append([prompt, answer])
        said = prompt + answer
    return sequences


def _long_sequences(answers: list[int], exchange: Callable[[int, int], tuple[str, str]]) -> list[Pieces]:
    """What `_sequences` gives, in linear time: rendering every answer after its whole history is quadratic.

    What an answer adds to its sequence is found with only the exchange before it as history. The sequence is
    then rendered once, whole, and must end with just that text. If it does not, as under a template that
    numbers its turns, it is made the slow way.
    """
    runs: list[tuple[list[int], Pieces]] = []  # the answers of each sequence, and its pieces but the first
    try:
        for number, at in enumerate(answers):
            first = answers[number - 2] + 1 if number > 1 else 0
            *_, last = _sequences(
                exchange(first, answer) for answer in answers[max(0, number - 1) : number + 1]
            )
            if len(last) == 2:
                runs.append(([at], last[1:]))
            else:
                runs[-1][0].append(at)
                runs[-1][1].extend(last[2:])
    except (TemplateError, Unsupported):  # it will not have a conversation start in the middle
        runs = [(answers, [])]
    sequences = []
    for run, pieces in runs:
        whole, tail = "".join(exchange(0, run[-1])), "".join(pieces)
        if tail and whole.endswith(tail):
            sequences.append([whole[: -len(tail)], *pieces])
        else:
            sequences += _sequences(exchange(0, at) for at in run)
    return sequences
