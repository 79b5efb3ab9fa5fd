"""A fine-tune's tokenizer with its chat template: which template that is, and from text to token ids."""

import datetime
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
import tokenizers
from jinja2 import TemplateError

from gptlab.data.chat.conversations import Conversation, Message, Turn, Unsupported
from gptlab.data.chat.template import PLAIN_TEMPLATE, SYSTEM_AS_USER, Template
from gptlab.errors import UserError, one_line
from gptlab.files import user_path

WINDOW_CHARACTERS, MARGIN_CHARACTERS = 2**17, 2**11
_SHORT_ANSWERS = (
    ("What is the capital of France?", "The capital of France is Paris."),
    ("Say hello.", "Hello! How can I help you today?"),
    ("What is 2 + 2? Answer briefly.", "2 + 2 = 4."),
)
_LEAST_CHANCE = 0.05  # chat models give the end of a turn over half, and base models next to nothing

# The mean chance that the model gives the last token of each of these texts, or None if it cannot be asked.
Asker = Callable[[list[list[int]]], float | None]


@dataclass(frozen=True)
class Chat:
    """The tokenizer holds the template, and its end token is the one that ends an answer."""

    tokenizer: Any
    origin: str  # whose template it is, and why
    date: str | None = None  # that the template is told, if it asks

    @classmethod
    def choose(
        cls, tokenizer: Any, trained_ends: Sequence[int], asked: str = "auto", ask: Asker = lambda _: None
    ) -> "Chat":
        """Give the tokenizer the template that `finetune.template` names, or one that the model can end."""
        known = [token for token in trained_ends if 0 <= token < len(tokenizer)]
        if tokenizer.eos_token_id is not None and not known:
            known = [tokenizer.eos_token_id]
        if not known:
            raise UserError("The base model has no end token, so answers could never stop. Use another base.")
        ends, first_end = tokenizer.convert_ids_to_tokens(known), tokenizer.eos_token
        stop = first_end if first_end in ends else ends[0]
        source, origin = _template_named(asked, tokenizer)
        tokenizer.eos_token = first_end or stop
        if source != PLAIN_TEMPLATE and (turn_end := _checked(source, origin, tokenizer).end_of_turn(ends)):
            doubted = asked == "auto" and turn_end not in ends
            # A base model often ships its chat twin's template, and an adapter cannot teach it new tokens.
            # But some chat models list no end of a turn in their config either.
            chance = ask(_short_answers(Template(source, tokenizer), tokenizer, turn_end)) if doubted else 1.0
            if chance is not None and chance >= _LEAST_CHANCE:
                stop = turn_end
            else:
                why = "is not known to stop" if chance is None else "was not trained to stop"
                source = PLAIN_TEMPLATE
                origin = f"a plain one, since the model {why} at {turn_end}"
                origin += " (finetune.template=model overrules that)"
        if source != PLAIN_TEMPLATE and "eos_token" in source and first_end not in (None, stop):
            source = f"{{%- set eos_token = {json.dumps(first_end, ensure_ascii=False)} %}}\n{source}"
        tokenizer.chat_template, tokenizer.eos_token = source, stop
        chat = cls(tokenizer, origin, date_for(source))
        if chat.start_ids() and not chat.render([{"role": "user", "content": "a"}]).startswith(
            tokenizer.bos_token
        ):
            tokenizer.chat_template = "{{ bos_token }}" + source
        return chat.with_system_turns()

    def with_system_turns(self) -> "Chat":
        if not Template(self.tokenizer.chat_template, self.tokenizer).shows_system:
            self.tokenizer.chat_template = SYSTEM_AS_USER + self.tokenizer.chat_template
        return replace(self)

    def with_defaults(self, system: str | None, *, thinking: bool) -> "Chat":
        """Change the tokenizer's template, so that it prompts as the examples did."""
        self.tokenizer.chat_template = self.template.with_defaults(system, thinking=thinking)
        return replace(self)

    @cached_property
    def template(self) -> Template:
        return Template(self.tokenizer.chat_template, self.tokenizer, self.date)

    @property
    def stop_id(self) -> int:
        return self.tokenizer.eos_token_id

    @cached_property
    def stop_ids(self) -> list[int]:
        """With the token that ends a tool call, if that is another."""
        call_end = self.template.call_ending.stop if self.tokenizer.chat_template else None
        return list(
            dict.fromkeys(
                [self.stop_id, *self.tokenizer.convert_tokens_to_ids([call_end] if call_end else [])]
            )
        )

    def render(self, messages: Sequence[Message]) -> str:
        """The prompt for the next answer."""
        turns: Any = [(message["role"], message["content"]) for message in messages]
        return self.template.prompt([Turn(*turn) for turn in turns])

    def encode(self, texts: list[str]) -> list[list[int]]:
        """The template has the start token already, so the tokenizer must not add another."""
        if not self.tokenizer.is_fast or len(texts) == 1:
            return (
                self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"] if texts else []
            )
        (model := self.tokenizer.backend_tokenizer).no_truncation()
        model.no_padding()
        return [encoding.ids for encoding in model.encode_batch_fast(texts, add_special_tokens=False)]

    def lacks(self, texts: Sequence[str]) -> str:
        """The characters that a char tokenizer from a gptlab run would silently leave out."""
        if not self.tokenizer.init_kwargs.get("gptlab_characters"):
            return ""
        missing = (
            set("".join(texts).replace(self.tokenizer.eos_token, "")) - self.tokenizer.get_vocab().keys()
        )
        return ", ".join(map(repr, sorted(missing)[:10]))

    def prompt_ids(self, prompt: str, *, raw: bool, first: Sequence[Message] = ()) -> list[int]:
        """A prompt as a user's turn in the template, after those `first`, or as it stands if `raw`."""
        if lacking := self.lacks([prompt]):
            raise UserError(f"The model's char tokenizer has no {lacking}. Leave that out of the prompt.")
        if raw:
            return self.start_ids() + self.encode([prompt])[0] or [self.stop_id]
        return self.encode([self.render([*first, {"role": "user", "content": prompt}])])[0]

    def conversation_ids(self, conversation: Conversation) -> list[int]:
        """The prompt for the answer that would come next, with the conversation's tools and calls."""
        turns, opening = conversation.turns, self.template.opening
        if lacking := self.lacks([turn.text for turn in turns]):
            raise UserError(f"The model's char tokenizer has no {lacking}. Leave that out of the prompt.")
        text = turns[0].text.rstrip()
        if len(turns) == 1 and text.endswith(opening.rstrip()) and self.template.special.search(opening):
            # It is in the template already, and training does not put it in again either.
            (ids,), start = self.encode([text.removesuffix(opening.rstrip()) + opening]), self.start_ids()
            return ids if ids[: len(start)] == start else start + ids
        try:
            adapted, _ = self.template.adapted(conversation)
            return self.encode([self.template.prompt(adapted.turns, adapted.tools)])[0]
        except (TemplateError, Unsupported) as error:
            raise UserError(f"The chat template refuses it: {one_line(error)}.") from error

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


def date_for(source: str) -> str | None:
    """Today's, if that template asks for it."""
    return datetime.date.today().isoformat() if "strftime_now" in source else None


def _template_named(asked: str, tokenizer: Any) -> tuple[str, str]:
    """Its source, and whose it is."""
    if asked == "plain":
        return PLAIN_TEMPLATE, "a plain one, as was asked"
    if asked in ("auto", "model") and tokenizer.chat_template:
        return tokenizer.get_chat_template(), "the model's own"
    if asked == "auto":
        return PLAIN_TEMPLATE, "a plain one, since the model has none"
    remedy = "Give auto, model, plain, or a file with a Jinja chat template"
    if asked == "model":
        raise UserError(
            f"finetune.template=model, but the base has no chat template. {remedy.replace('model, ', '')}."
        )
    try:
        source = user_path(asked).read_text(encoding="utf-8-sig")
        if asked.lower().endswith(".json"):  # a tokenizer_config.json
            source = json.loads(source)["chat_template"] + ""
    except (OSError, ValueError, KeyError, TypeError) as error:
        cause = getattr(error, "strerror", None) or "it holds no chat template in UTF-8"
        raise UserError(f"Cannot read finetune.template={asked}: {cause}. {remedy}.") from error
    return source, f"from {user_path(asked).name}"


def _checked(source: str, origin: str, tokenizer: Any) -> Template:
    remedy = "Give another as finetune.template, or finetune.template=plain."
    try:
        template = Template(source, tokenizer)
    except TemplateError as error:
        line = f" in line {error.lineno}" if hasattr(error, "lineno") else ""
        raise UserError(
            f"The chat template ({origin}) has a fault{line}: {one_line(error)}. {remedy}"
        ) from error
    if not template.renders_turns:
        raise UserError(
            f"The chat template ({origin}) does not show the `messages` that it is given. {remedy}"
        )
    return template


def _short_answers(template: Template, tokenizer: Any, stop: str) -> list[list[int]]:
    """Conversations that a chat model would end here, each with the token that ends it."""
    texts = []
    for question, answer in _SHORT_ANSWERS:
        messages = template.messages([Turn("user", question), Turn("assistant", answer)])
        before, _, after = template.render(messages, None, template.direct, prompt=False).rpartition(answer)
        texts.append(before + answer + (after.partition(stop)[0] if stop in after else "") + stop)
    return tokenizer(texts, add_special_tokens=False)["input_ids"]
