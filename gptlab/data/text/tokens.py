"""Prepared tokens on disk: `tokens.bin` holds each source's training tokens, then the validation split."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from gptlab.data.cache import content_digest
from gptlab.data.facts import FACTS, PROVENANCE, DataFacts, Provenance
from gptlab.data.text.tokenizer import Tokenizer, load_tokenizer
from gptlab.files import read_versioned, to_json, write_json

FORMAT_VERSION = 1
FACTS_FILE, TOKENS_FILE, TOKENIZER_FILE = "data.json", "tokens.bin", "vocabulary.json"


def token_dtype(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size <= 2**16 else "<u4")


@dataclass(frozen=True)
class PreparedData:
    folder: Path
    facts: DataFacts
    provenance: Provenance
    cached: bool = field(default=True, compare=False)

    @classmethod
    def open(cls, folder: Path, *, reread: bool = False) -> Self:
        stored = read_versioned(folder / FACTS_FILE, FORMAT_VERSION)
        content = {key: stored.get(key) for key in ("facts", "provenance")}
        if not _checksums(folder, content, reread=reread).items() <= stored.items():
            raise ValueError(f"{folder} is not whole")
        return cls(folder, FACTS.load(stored["facts"]), PROVENANCE.load(stored["provenance"]))

    def save(self) -> None:
        """Describe the folder, whose tokens and tokenizer are written."""
        content = {"facts": FACTS.dump(self.facts), "provenance": PROVENANCE.dump(self.provenance)}
        content |= _checksums(self.folder, content, reread=True)
        write_json(self.folder / FACTS_FILE, {"format_version": FORMAT_VERSION, **content})

    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.folder / TOKENIZER_FILE)

    def train(self) -> np.ndarray:
        return self._mapped()[: self.facts.train_tokens]

    def val(self) -> np.ndarray:
        return self._mapped()[self.facts.train_tokens :]

    def _mapped(self) -> np.ndarray:
        return np.memmap(self.folder / TOKENS_FILE, dtype=token_dtype(self.facts.vocab_size), mode="r")


def _checksums(folder: Path, content: dict[str, Any], *, reread: bool) -> dict[str, Any]:
    files = {"files_checksum": content_digest([folder / TOKENS_FILE, folder / TOKENIZER_FILE], reread=reread)}
    return files | {"checksum": hashlib.sha256(to_json(content | files).encode()).hexdigest()}
