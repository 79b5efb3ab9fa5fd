"""Conversations to token ids through a chat template, with loss on the answers and their stop token."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np
import tokenizers

from gptlab.data.conversations import Message
from gptlab.errors import UserError

PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message['role'] | capitalize }}:{{ '\\n' }}{{ message['content'] }}"
    "{{ eos_token if message['role'] == 'assistant' else '\\n\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{{ '\\n' }}{% endif %}"
)
WINDOW_CHARACTERS, MARGIN_CHARACTERS = 2**17, 2**11
_PROBE = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "Reply"}]


@dataclass(frozen=True)
class Chat:
    """The tokenizer holds the template, and its end token is the one that ends an answer."""

    tokenizer: Any
    origin: str  # whose template it is, and why

    @classmethod
    def choose(cls, tokenizer: Any, trained_ends: Sequence[int]) -> "Chat":
        """Give the tokenizer a template whose answers end with a token in `trained_ends`."""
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
                unknown = tokenizer.decode([turn_end])
                origin = f"a plain one, since the model was not trained to stop at {unknown}"
        tokenizer.chat_template, tokenizer.eos_token = template, tokenizer.convert_ids_to_tokens(stop)
        chat = cls(tokenizer, origin)
        if chat.start_ids() and not chat.render(_PROBE[:1], prompt=True).startswith(tokenizer.bos_token):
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
        """A prompt as a user's turn in the template, or as it stands if `raw`."""
        if lacking := self.lacks(prompt):
            raise UserError(f"The model's char tokenizer has no {lacking}. Leave that out of the prompt.")
        if raw:
            return self.start_ids() + self.encode([prompt])[0] or [self.stop_id]
        return self.encode([self.render([{"role": "user", "content": prompt}], prompt=True)])[0]

    def turn(self, messages: Sequence[Message]) -> tuple[str, str]:
        """The very prompt that generation would give, and the last message with its stop token."""
        stop, prompt = self.tokenizer.eos_token, self.render(messages[:-1], prompt=True)
        whole = self.render(messages, prompt=False)
        answer = whole[len(prompt) :] if whole.startswith(prompt) else messages[-1]["content"]
        del whole  # it may be huge
        # What a template puts after the stop token is never generated.
        body, found, after = answer.rpartition(stop)
        return prompt, (body if found and len(after) < 32 else answer.rstrip()) + stop

    def encode_all(self, texts: list[str]) -> list[np.ndarray]:
        """The ids that `encode` gives, in a few bytes of memory for each, however long the texts."""
        whole = [len(text) <= WINDOW_CHARACTERS or not self.tokenizer.is_fast for text in texts]
        short = iter(self.encode(list(compress(texts, whole))))
        return [
            np.array(next(short), "<u4") if fits else self._encode_long(text)
            for text, fits in zip(texts, whole, strict=True)
        ]

    def _encode_long(self, text: str) -> np.ndarray:
        """A tokenizer takes over 100 bytes for each character, so it is given overlapping windows.

        No place is safe to cut for every tokenizer: some add a space at the start, and some group digits in
        threes. So the next window starts where it proves to give the same tokens as this one, over a stretch
        that is a margin away from the edges of both.
        """
        parts, start, done, size, margin = [], 0, 0, WINDOW_CHARACTERS, MARGIN_CHARACTERS

        # A Unigram model weighs each word as a whole, so only BPE can be cut inside one.
        bpe = isinstance(self.tokenizer.backend_tokenizer.model, tokenizers.models.BPE)

        def tokens(first: int, end: int) -> np.ndarray:  # [tokens, 2]: the place in the text, and the id
            found = self.tokenizer(
                text[first:end], add_special_tokens=False, verbose=False, return_offsets_mapping=True
            )
            return np.array([[first + at for at, _ in found["offset_mapping"]], found["input_ids"]], "<u4").T

        def between(found: np.ndarray, first: int, end: int) -> np.ndarray:
            return found[(first <= found[:, 0]) & (found[:, 0] < end)]

        while (end := start + size) < len(text):
            window, cut = tokens(start, end), end - 2 * margin
            stretch = between(window, cut, cut + margin)
            can_cut = len(stretch) and (bpe or len(text[cut : cut + margin].split()) > 1)
            # In a run such as "-----", only one start in every token's length is in step.
            for at in range(cut - margin, cut - margin + margin // 8) if can_cut else ():
                if np.array_equal(between(tokens(at, end), cut, cut + margin), stretch):
                    parts.append(between(window, done, cut)[:, 1].copy())
                    start, done, size = at, cut, WINDOW_CHARACTERS
                    break
            else:
                size *= 2
        return np.concatenate([*parts, between(tokens(start, end), done, end)[:, 1]])

    def start_ids(self) -> list[int]:
        """The start token, if the tokenizer puts one before a text."""
        start = self.tokenizer.bos_token_id
        return [start] if start is not None and self.tokenizer("a")["input_ids"][:1] == [start] else []


def _end_of_turn(tokenizer: Any) -> int | None:
    """The first special token that the template puts after an answer."""
    after = tokenizer.apply_chat_template(_PROBE, tokenize=False).rpartition(_PROBE[1]["content"])[2]
    special = {*tokenizer.added_tokens_decoder, *tokenizer.all_special_ids}
    ids = tokenizer(after, add_special_tokens=False)["input_ids"]
    return next((token for token in ids if token in special and tokenizer.decode([token]).strip()), None)
