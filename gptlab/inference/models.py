"""A model with its tokenizer, ready to continue text: the native GPT, or one of transformers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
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

# A decoder, the function from ids to text, and the token that ends an answer.
_Decoding = tuple[NativeDecoder | StockDecoder, Callable[[list[int]], str], int | None]


class _Continuing(ABC):
    @abstractmethod
    def prompt_ids(self, prompt: str, *, raw: bool = False) -> list[int]: ...

    @abstractmethod
    def _decoding(self, sequences: int, length: int) -> AbstractContextManager[_Decoding]: ...

    def complete(self, prompt: str, sampling: Sampling, *, raw: bool = False) -> Completion:
        return self.continue_all([self.prompt_ids(prompt, raw=raw)], sampling)[0]

    def continue_all(
        self,
        prompts: Sequence[list[int]],
        sampling: Sampling,
        on_text: OnText | None = None,
        first_number: int = 0,
        *,
        endless: bool = False,
    ) -> list[Completion]:
        length = max(map(len, prompts)) + sampling.max_tokens
        with self._decoding(len(prompts), length) as (decoder, decode, end_token):
            return continue_all(
                decoder,
                prompts,
                sampling,
                decode=decode,
                end_token=None if endless else end_token,
                on_text=on_text,
                first_number=first_number,
            )


@dataclass(frozen=True)
class TrainedModel(_Continuing):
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

    @contextmanager
    def _decoding(self, sequences: int, length: int) -> Iterator[_Decoding]:
        with torch.inference_mode():
            yield NativeDecoder(self.model, sequences, length), self.tokenizer.decode, self.tokenizer.eos_id


@dataclass(frozen=True)
class TunedModel(_Continuing):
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

    @contextmanager
    def _decoding(self, sequences: int, length: int) -> Iterator[_Decoding]:
        tokenizer = self.chat.tokenizer
        # Not inference mode: some layers keep tensors from their first call, which training could not use.
        with torch.no_grad():
            yield StockDecoder(self.model, len(tokenizer)), tokenizer.decode, self.chat.stop_id


AnyModel = TrainedModel | TunedModel
