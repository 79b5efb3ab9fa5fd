"""Conversations to token ids through a chat template, with loss on the answers and their stop token."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gptlab.data.conversations import Message
from gptlab.data.examples import Tokens
from gptlab.errors import UserError

PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message['role'] | capitalize }}:{{ '\\n' }}{{ message['content'] }}"
    "{{ eos_token if message['role'] == 'assistant' else '\\n\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{{ '\\n' }}{% endif %}"
)
_PROBE = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "Reply"}]


@dataclass(frozen=True)
class Chat:
    """The tokenizer holds the template, and its end token is the one that ends an answer."""

    tokenizer: Any
    origin: str  # whose template it is, and why

    @classmethod
    def choose(cls, tokenizer: Any, trained_ends: Sequence[int]) -> "Chat":
        known = [token for token in trained_ends if 0 <= token < len(tokenizer)]
        if tokenizer.eos_token_id is not None and not known:
            known = [tokenizer.eos_token_id]
        if not known:
            raise UserError("The base model has no end token, so answers could never stop. Use another base.")
        stop = tokenizer.eos_token_id if tokenizer.eos_token_id in known else known[0]
        template, origin = PLAIN_TEMPLATE, "a plain one, since the model has none"
        if tokenizer.chat_template:
            turn_end = _end_of_turn(tokenizer)
            if turn_end is None or turn_end in known:
                template, origin = tokenizer.get_chat_template(), "the model's own"
                stop = stop if turn_end is None else turn_end
            else:
                # A base model often ships its chat twin's template. An adapter cannot teach it new tokens.
                origin = (
                    f"a plain one, since the model was not trained to stop at {tokenizer.decode([turn_end])}"
                )
        tokenizer.chat_template, tokenizer.eos_token = template, tokenizer.convert_ids_to_tokens(stop)
        chat = cls(tokenizer, origin)
        if chat._start() and not chat.render(_PROBE[:1], prompt=True).startswith(tokenizer.bos_token):
            tokenizer.chat_template = "{{ bos_token }}" + template
        return chat

    @property
    def stop_id(self) -> int:
        return self.tokenizer.eos_token_id

    def render(self, messages: Sequence[Message], *, prompt: bool) -> str:
        return self.tokenizer.apply_chat_template(
            list(messages), tokenize=False, add_generation_prompt=prompt
        )

    def encode(self, texts: list[str]) -> list[list[int]]:
        """The template has the start token already, so the tokenizer must not add another."""
        return self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"] if texts else []

    def lacks(self, text: str) -> str:
        """The characters that a char tokenizer from a gptlab run would silently leave out."""
        if not self.tokenizer.init_kwargs.get("gptlab_characters"):
            return ""
        missing = set(text.replace(self.tokenizer.eos_token, "")) - self.tokenizer.get_vocab().keys()
        return ", ".join(map(repr, sorted(missing)[:10]))

    def prompt_ids(self, prompt: str, *, raw: bool) -> list[int]:
        if lacking := self.lacks(prompt):
            raise UserError(f"The model's char tokenizer has no {lacking}. Leave that out of the prompt.")
        if raw:
            return self._start() + self.encode([prompt])[0] or [self.stop_id]
        return self.encode([self.render([{"role": "user", "content": prompt}], prompt=True)])[0]

    def turns(self, messages: Sequence[Message]) -> Iterator[tuple[str, str]]:
        """Each answer with its stop token, after the very prompt that generation would give."""
        stop = self.tokenizer.eos_token
        for index, message in enumerate(messages):
            if message["role"] == "assistant" and index and message["content"].strip():
                prompt, whole = (
                    self.render(messages[:index], prompt=True),
                    self.render(messages[: index + 1], prompt=False),
                )
                answer = whole[len(prompt) :] if whole.startswith(prompt) else message["content"]
                # What a template puts after the stop token is never generated.
                before, found, after = answer.rpartition(stop)
                yield prompt, (before if found and len(after) < 32 else answer.rstrip()) + stop

    def label(self, turns: Sequence[tuple[str, str]], encoded: Iterator[list[int]]) -> list[Tokens]:
        """`encoded` gives the ids of each turn's prompt, then of that prompt with its answer.

        Turns share one sequence as long as each prompt starts with the turn before. A template that rewrites
        earlier turns, as Qwen3's does, gets a sequence for each.
        """
        sequences: list[tuple[list[int], list[bool]]] = []
        for _, answer in turns:
            prompt_ids, ids = next(encoded), next(encoded)
            if (
                ids[: len(prompt_ids)] != prompt_ids
            ):  # a token spans the border, and generation cannot undo it
                ids = prompt_ids + self.encode([answer])[0]
            earlier_ids, labelled = sequences[-1] if sequences else ([], [])
            if sequences and prompt_ids[: len(earlier_ids)] == earlier_ids:
                sequences.pop()
            else:
                labelled = []
            labelled = (
                labelled + [False] * (len(prompt_ids) - len(labelled)) + [True] * (len(ids) - len(prompt_ids))
            )
            sequences.append((ids, labelled))
        return [Tokens(np.array(ids), np.array(labelled)) for ids, labelled in sequences]

    def plain(self, ids: list[int]) -> Tokens:
        whole = [*self._start(), *ids, self.stop_id]
        return Tokens(np.array(whole), np.ones(len(whole), dtype=bool))

    def _start(self) -> list[int]:
        """The start token, if the tokenizer puts one before a text."""
        start = self.tokenizer.bos_token_id
        return [start] if start is not None and self.tokenizer("a")["input_ids"][:1] == [start] else []


def _end_of_turn(tokenizer: Any) -> int | None:
    """The first special token that the template puts after an answer."""
    after = tokenizer.apply_chat_template(_PROBE, tokenize=False).rpartition(_PROBE[1]["content"])[2]
    special = {*tokenizer.added_tokens_decoder, *tokenizer.all_special_ids}
    ids = tokenizer(after, add_special_tokens=False)["input_ids"]
    return next((token for token in ids if token in special and tokenizer.decode([token]).strip()), None)
