"""A fine-tune's tokenizer with its chat template: which template that is, and from text to token ids."""

import datetime
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, cast

import numpy as np
from jinja2 import TemplateError

from gptlab.data.chat.conversations import Conversation, Message, Role, Turn, Unsupported
from gptlab.data.chat.long_texts import encode_in_windows, needs_windows
from gptlab.data.chat.template import PLAIN_TEMPLATE, SYSTEM_AS_USER, Template
from gptlab.errors import UserError, one_line
from gptlab.files import user_path

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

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

    tokenizer: "PreTrainedTokenizerBase"
    origin: str  # whose template it is, and why
    date: str | None = None  # the template is told that this is today, if it asks

    @classmethod
    def choose(
        cls,
        tokenizer: "PreTrainedTokenizerBase",
        trained_ends: Sequence[int],
        asked: str = "auto",
        ask: Asker = lambda _: None,
    ) -> "Chat":
        """Give the tokenizer the template that `finetune.template` names, or one that the model can end.

        `trained_ends` are the ids that the model's config says it stops at.
        """
        ends, original_end = _end_tokens(tokenizer, trained_ends), tokenizer.eos_token
        stop = original_end if original_end in ends else ends[0]
        source, origin = _template_named(asked, tokenizer)
        tokenizer.eos_token = original_end or stop
        turn_end = None if source == PLAIN_TEMPLATE else _checked(source, origin, tokenizer).end_of_turn(ends)
        if turn_end:
            # A base model often ships its chat twin's template, and an adapter cannot teach it new tokens.
            # But some chat models list no end of a turn in their config either, so the model is asked.
            chance: float | None = 1.0
            if asked == "auto" and turn_end not in ends:
                chance = ask(_short_answers(Template(source, tokenizer), tokenizer, turn_end))
            if chance is not None and chance >= _LEAST_CHANCE:
                stop = turn_end
            else:
                why = "is not known to stop" if chance is None else "was not trained to stop"
                source = PLAIN_TEMPLATE
                origin = f"a plain one, since the model {why} at {turn_end}"
                origin += " (finetune.template=model overrules that)"
        if source != PLAIN_TEMPLATE and "eos_token" in source and original_end not in (None, stop):
            # The tokenizer's end token is about to change, and the template must go on writing the old one.
            source = f"{{%- set eos_token = {json.dumps(original_end, ensure_ascii=False)} %}}\n{source}"
        tokenizer.chat_template, tokenizer.eos_token = source, stop
        chat = cls(tokenizer, origin, date_for(source))
        if chat.start_ids() and not chat.template.prompt([Turn("user", "a")]).startswith(tokenizer.bos_token):
            tokenizer.chat_template = "{{ bos_token }}" + source
        return chat.with_system_turns()

    def with_system_turns(self) -> "Chat":
        """If the template has no place for a system prompt, make it put one in the first user turn."""
        if not Template(self.tokenizer.chat_template, self.tokenizer).shows_system:
            self.tokenizer.chat_template = SYSTEM_AS_USER + self.tokenizer.chat_template
        return replace(self)  # a copy, which has no cached `template`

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
        """The token that ends an answer, and the one that ends a tool call if that is another."""
        ids = [self.stop_id]
        if self.tokenizer.chat_template and (call_end := self.template.call_ending.stop):
            ids += self.tokenizer.convert_tokens_to_ids([call_end])
        return list(dict.fromkeys(ids))

    def render(self, messages: Sequence[Message]) -> str:
        """The prompt for the next answer."""
        turns = [Turn(cast(Role, message["role"]), message["content"]) for message in messages]
        return self.template.prompt(turns)

    def encode(self, texts: list[str]) -> list[list[int]]:
        """The template has the start token already, so the tokenizer must not add another."""
        if not texts:
            return []
        if not self.tokenizer.is_fast or len(texts) == 1:
            return self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        backend = self.tokenizer.backend_tokenizer
        backend.no_truncation()
        backend.no_padding()
        return [encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=False)]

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
            ids = self.start_ids() + self.encode([prompt])[0]
            return ids or [self.stop_id]  # a model needs at least one token to go on from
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
        tokenizer = self.tokenizer
        short_ids = iter(self.encode([text for text in texts if not needs_windows(tokenizer, text)]))
        return [
            encode_in_windows(tokenizer, text)
            if needs_windows(tokenizer, text)
            else np.array(next(short_ids), "<u4")
            for text in texts
        ]

    def start_ids(self) -> list[int]:
        """The start token, if the tokenizer puts one before a text."""
        start = self.tokenizer.bos_token_id
        return [start] if start is not None and self.tokenizer("a")["input_ids"][:1] == [start] else []


def date_for(source: str) -> str | None:
    """Today's date, if the template with this source asks for it."""
    return datetime.date.today().isoformat() if "strftime_now" in source else None


def _end_tokens(tokenizer: "PreTrainedTokenizerBase", trained_ends: Sequence[int]) -> list[str]:
    ids = [token for token in trained_ends if 0 <= token < len(tokenizer)]
    if not ids and tokenizer.eos_token_id is not None:
        ids = [tokenizer.eos_token_id]
    if not ids:
        raise UserError("The base model has no end token, so answers could never stop. Use another base.")
    return tokenizer.convert_ids_to_tokens(ids)


def _template_named(asked: str, tokenizer: "PreTrainedTokenizerBase") -> tuple[str, str]:
    """The source of the template that `finetune.template` names, and where it comes from."""
    if asked == "plain":
        return PLAIN_TEMPLATE, "a plain one, as was asked"
    if asked in ("auto", "model") and tokenizer.chat_template:
        return tokenizer.get_chat_template(), "the model's own"
    if asked == "auto":
        return PLAIN_TEMPLATE, "a plain one, since the model has none"
    if asked == "model":
        raise UserError(
            "finetune.template=model, but the base has no chat template. Give auto, plain, or a file with a "
            "Jinja chat template."
        )
    try:
        source = user_path(asked).read_text(encoding="utf-8-sig")
        if asked.lower().endswith(".json"):  # a tokenizer_config.json
            source = json.loads(source)["chat_template"]
            if not isinstance(source, str):
                raise TypeError(source)
    except (OSError, ValueError, KeyError, TypeError) as error:
        cause = getattr(error, "strerror", None) or "it holds no chat template in UTF-8"
        remedy = "Give auto, model, plain, or a file with a Jinja chat template"
        raise UserError(f"Cannot read finetune.template={asked}: {cause}. {remedy}.") from error
    return source, f"from {user_path(asked).name}"


def _checked(source: str, origin: str, tokenizer: "PreTrainedTokenizerBase") -> Template:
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


def _short_answers(template: Template, tokenizer: "PreTrainedTokenizerBase", stop: str) -> list[list[int]]:
    """Conversations that a chat model would end here, each with the token that ends it."""
    texts = []
    for question, answer in _SHORT_ANSWERS:
        messages = template.messages([Turn("user", question), Turn("assistant", answer)])
        before, _, after = template.render(messages, None, template.direct, prompt=False).rpartition(answer)
        spacing = after.partition(stop)[0] if stop in after else ""
        texts.append(before + answer + spacing + stop)
    return tokenizer(texts, add_special_tokens=False)["input_ids"]
