"""A model with its tokenizer, ready to continue text: the native GPT, or one of transformers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gptlab.data.conversations import Message
from gptlab.data.text import normalise
from gptlab.data.tokenizer import Tokenizer
from gptlab.hf.base import Base
from gptlab.hf.chat import Chat
from gptlab.inference.decoders import NativeDecoder, StockDecoder
from gptlab.inference.sampling import Completion, OnText, Sampling, continue_all
from gptlab.model.gpt import GPT


@dataclass(frozen=True)
class TrainedModel:
    model: GPT
    tokenizer: Tokenizer
    start_token: int
    plain = True  # it continues a text, and has no template

    def prompt_ids(self, prompt: str, *, raw: bool = False) -> list[int]:
        """An empty prompt stands for the start of a document."""
        return self.tokenizer.encode(normalise(prompt)).tolist() or [self.start_token]

    def conversation_ids(self, messages: Sequence[Message]) -> list[int]:
        return self.prompt_ids("".join(message["content"] + "\n" for message in messages))

    def logits(self, ids: Tensor) -> Tensor:
        return self.model.logits(self.model(ids.to(self.model.embedding.weight.device)))

    def complete(self, prompt: str, sampling: Sampling) -> Completion:
        return self.continue_all([self.prompt_ids(prompt)], sampling)[0]

    @torch.inference_mode()
    def continue_all(
        self,
        prompts: Sequence[list[int]],
        sampling: Sampling,
        on_text: OnText | None = None,
        first_number: int = 0,
        *,
        endless: bool = False,
    ) -> list[Completion]:
        decoder = NativeDecoder(self.model, len(prompts), max(map(len, prompts)) + sampling.max_tokens)
        end = None if endless else self.tokenizer.eos_id
        return continue_all(
            decoder,
            prompts,
            sampling,
            decode=self.tokenizer.decode,
            end_token=end,
            on_text=on_text,
            first_number=first_number,
        )


@dataclass(frozen=True)
class TunedModel:
    model: Any  # of transformers, in eval mode
    base: Base | None
    chat: Chat
    plain: bool  # it was trained on plain text, so a prompt is not wrapped

    def prompt_ids(self, prompt: str, *, raw: bool = False) -> list[int]:
        return self.chat.prompt_ids(normalise(prompt), raw=raw or self.plain)

    def conversation_ids(self, messages: Sequence[Message]) -> list[int]:
        self.prompt_ids(messages[-1]["content"])  # which names any character that the tokenizer lacks
        if self.plain:
            return self.prompt_ids("".join(message["content"] + "\n" for message in messages))
        return self.chat.encode([normalise(self.chat.render(messages, prompt=True))])[0]

    def logits(self, ids: Tensor) -> Tensor:
        return self.model(input_ids=ids.to(self.model.device), use_cache=False).logits

    def complete(self, prompt: str, sampling: Sampling, *, raw: bool = False) -> Completion:
        return self.continue_all([self.prompt_ids(prompt, raw=raw)], sampling)[0]

    # Not inference mode: some layers keep tensors from their first call, which training could then not use.
    @torch.no_grad()
    def continue_all(
        self,
        prompts: Sequence[list[int]],
        sampling: Sampling,
        on_text: OnText | None = None,
        first_number: int = 0,
        *,
        endless: bool = False,
    ) -> list[Completion]:
        tokenizer, end = self.chat.tokenizer, None if endless else self.chat.stop_id
        decoder = StockDecoder(self.model, len(tokenizer))
        return continue_all(
            decoder,
            prompts,
            sampling,
            decode=tokenizer.decode,
            end_token=end,
            on_text=on_text,
            first_number=first_number,
        )


AnyModel = TrainedModel | TunedModel
