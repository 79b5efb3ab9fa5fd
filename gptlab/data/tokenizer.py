"""Text to ids and back: by character, by byte, or through a `tokenizers` model."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from gptlab.errors import UserError
from gptlab.files import read_versioned, to_json, write_text

FORMAT_VERSION = 1
END_OF_TEXT = "<|endoftext|>"


class UnknownCharacters(UserError):
    def __init__(self, characters: set[str]) -> None:
        self.listed = ", ".join(map(repr, sorted(characters)[:10]))
        super().__init__(
            f"The training text has no {self.listed}, so its char tokenizer lacks that. "
            "Leave it out, or train with data.tokenizer=byte or bpe."
        )


class Tokenizer(ABC):
    kind: str
    vocab_size: int
    eos_id: int

    @abstractmethod
    def encode(self, text: str) -> np.ndarray: ...

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """The text of `ids`, without end-of-text tokens."""

    @abstractmethod
    def contents(self) -> dict[str, Any]:
        """What `load_tokenizer` needs besides the kind."""

    def encode_batch(self, texts: list[str]) -> list[np.ndarray]:
        return [self.encode(text) for text in texts]

    def save(self, path: Path) -> None:
        write_text(path, to_json({"format_version": FORMAT_VERSION, "kind": self.kind, **self.contents()}))


class CharTokenizer(Tokenizer):
    kind = "char"

    def __init__(self, characters: Iterable[str]) -> None:
        self.characters = "".join(sorted(set(characters)))
        self.eos_id = len(self.characters)
        self.vocab_size = self.eos_id + 1
        points = _code_points(self.characters)
        # One entry past the highest known character stands for all higher ones.
        self._ids = np.full(int(points.max(initial=0)) + 2, -1, dtype=np.int32)
        self._ids[points] = np.arange(len(points))

    def encode(self, text: str) -> np.ndarray:
        ids = self._ids.take(_code_points(text), mode="clip")
        if (ids < 0).any():
            raise UnknownCharacters(set(text) - set(self.characters))
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return "".join(self.characters[i] for i in ids if i != self.eos_id)

    def contents(self) -> dict[str, Any]:
        return {"characters": self.characters}


class ByteTokenizer(Tokenizer):
    kind = "byte"
    eos_id = 256
    vocab_size = 257

    def encode(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode("utf-8"), dtype=np.uint8)

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(i for i in ids if i != self.eos_id).decode("utf-8", errors="replace")

    def contents(self) -> dict[str, Any]:
        return {}


class SubwordTokenizer(Tokenizer):
    """`kind` is `bpe` when trained on the data, and `hf` when it came from a Hugging Face model."""

    def __init__(self, kind: str, model: Any, eos_token: str) -> None:
        model.no_truncation()
        model.no_padding()
        if model.token_to_id(eos_token) is None:
            model.add_special_tokens([eos_token])
        # A text that spells a special token out is still text, and must decode to itself.
        model.encode_special_tokens = True
        self.kind, self.model, self.eos_token = kind, model, eos_token
        self.eos_id = model.token_to_id(eos_token)
        self.vocab_size = max(model.get_vocab().values()) + 1

    def encode(self, text: str) -> np.ndarray:
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: list[str]) -> list[np.ndarray]:
        encodings = self.model.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, dtype=np.int32) for encoding in encodings]

    def decode(self, ids: Sequence[int]) -> str:
        return self.model.decode([i for i in ids if i != self.eos_id], skip_special_tokens=False)

    def contents(self) -> dict[str, Any]:
        return {"eos_token": self.eos_token, "model": json.loads(self.model.to_str())}


def train_bpe(texts: Iterable[str], vocab_size: int) -> SubwordTokenizer:
    """Byte-level BPE, as GPT-2's: every byte has a token, so any text can be encoded."""
    model = tokenizers.Tokenizer(tokenizers.models.BPE())
    model.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    model.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=2,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    model.train_from_iterator(texts, trainer)
    return SubwordTokenizer("bpe", model, END_OF_TEXT)


def load_tokenizer(path: Path) -> Tokenizer:
    stored = read_versioned(path, FORMAT_VERSION)
    if stored["kind"] == "char":
        return CharTokenizer(stored["characters"])
    if stored["kind"] == "byte":
        return ByteTokenizer()
    model = tokenizers.Tokenizer.from_str(json.dumps(stored["model"]))
    return SubwordTokenizer(stored["kind"], model, stored["eos_token"])


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), dtype="<u4")
