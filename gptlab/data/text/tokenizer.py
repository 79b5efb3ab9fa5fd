"""Text to ids and back: by character, by byte, or through a `tokenizers` model."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from gptlab.errors import UserError, did_you_mean
from gptlab.files import read_versioned, to_json, write_text

FORMAT_VERSION = 1
END_OF_TEXT = "<|endoftext|>"
BUILT_IN = ("auto", "char", "byte", "bpe")
# For models whose files don't name their end token, as GPT-2's don't.
_USUAL_END_TOKENS = (END_OF_TEXT, "</s>", "<|end_of_text|>", "<eos>", "[SEP]")
# The default model is exported as a Qwen 3. Ollama splits its text by this pattern, whatever the file says.
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)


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

    def contents(self) -> dict[str, Any]:
        """What `load_tokenizer` needs besides the kind."""
        return {}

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
        return "".join(self.characters[token] for token in ids if token != self.eos_id)

    def contents(self) -> dict[str, Any]:
        return {"characters": self.characters}


class ByteTokenizer(Tokenizer):
    kind = "byte"
    eos_id = 256
    vocab_size = 257

    def encode(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode("utf-8"), dtype=np.uint8)

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(token for token in ids if token != self.eos_id).decode("utf-8", errors="replace")


class SubwordTokenizer(Tokenizer):
    """`kind` is `bpe` when trained on the data, and `hf` when it came from a Hugging Face model."""

    def __init__(self, kind: str, model: tokenizers.Tokenizer, eos_token: str) -> None:
        model.no_truncation()
        model.no_padding()
        if model.token_to_id(eos_token) is None:
            model.add_special_tokens([eos_token])
        vocabulary = model.get_vocab()
        # A text that spells a special token out is still text, and must decode to itself.
        model.encode_special_tokens = True
        self.kind, self.model, self.eos_token = kind, model, eos_token
        self.eos_id = vocabulary[eos_token]
        self.vocab_size = max(vocabulary.values()) + 1

    def encode(self, text: str) -> np.ndarray:
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: list[str]) -> list[np.ndarray]:
        encodings = self.model.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, dtype=np.int32) for encoding in encodings]

    def decode(self, ids: Sequence[int]) -> str:
        return self.model.decode([token for token in ids if token != self.eos_id], skip_special_tokens=False)

    def contents(self) -> dict[str, Any]:
        return {"eos_token": self.eos_token, "model": json.loads(self.model.to_str())}


def train_bpe(texts: Iterable[str], vocab_size: int) -> SubwordTokenizer:
    """Byte-level BPE: every byte has a token, so any text can be encoded."""
    model = tokenizers.Tokenizer(tokenizers.models.BPE())
    splitters = tokenizers.pre_tokenizers
    words = splitters.Split(tokenizers.Regex(_QWEN_WORDS), "isolated")
    model.pre_tokenizer = splitters.Sequence(
        [words, splitters.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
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
    """The tokenizer that `Tokenizer.save` wrote."""
    stored = read_versioned(path, FORMAT_VERSION)
    if stored["kind"] == "char":
        return CharTokenizer(stored["characters"])
    if stored["kind"] == "byte":
        return ByteTokenizer()
    model = tokenizers.Tokenizer.from_str(json.dumps(stored["model"]))
    return SubwordTokenizer(stored["kind"], model, stored["eos_token"])


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), dtype="<u4")


def load_pretrained(name: str) -> SubwordTokenizer:
    """A Hugging Face model's tokenizer, by name or folder, without importing transformers."""
    try:
        model_file, config_file = _locate(name)
        model = tokenizers.Tokenizer.from_file(str(model_file))
        config = json.loads(config_file.read_text(encoding="utf-8")) if config_file else {}
    except Exception as error:  # `tokenizers` raises plain Exception, and the hub's client many kinds
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")
        raise UserError(
            f"Cannot load data.tokenizer={name} ({cause}).{did_you_mean(name, BUILT_IN)} Give "
            f"{', '.join(BUILT_IN)}, or a Hugging Face name or folder that has a tokenizer.json."
        ) from error
    eos_token = config.get("eos_token")
    if isinstance(eos_token, dict):
        eos_token = eos_token["content"]
    known = (token for token in _USUAL_END_TOKENS if model.token_to_id(token) is not None)
    return SubwordTokenizer("hf", model, eos_token or next(known, END_OF_TEXT))


def _locate(name: str) -> tuple[Path, Path | None]:
    path = Path(name).expanduser()
    if path.exists():
        model_file = path / "tokenizer.json" if path.is_dir() else path
        config_file = model_file.with_name("tokenizer_config.json")
        return model_file, config_file if config_file.is_file() else None
    if name.lower().removesuffix("s") in BUILT_IN:
        raise ValueError("no such tokenizer")

    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    model_file = Path(hf_hub_download(name, "tokenizer.json"))
    try:
        return model_file, Path(hf_hub_download(name, "tokenizer_config.json"))
    except EntryNotFoundError:
        return model_file, None
