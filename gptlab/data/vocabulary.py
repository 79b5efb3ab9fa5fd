"""Choose the tokenizer for a corpus, and fit it to the text."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from gptlab.config.schema import DataConfig
from gptlab.data.documents import Documents, Watcher
from gptlab.data.readers import Tally
from gptlab.data.sources import Corpus, HubSet, Source
from gptlab.data.tokenizer import ByteTokenizer, CharTokenizer, Tokenizer, train_bpe
from gptlab.units import format_count

# Below this, most subwords would be too rare to learn.
CHAR_LIMIT = 2_000_000
BPE_SAMPLE_BYTES = 32_000_000
# The embedding should stay a small part of the model that this much text supports.
_VOCAB_BELOW = ((30_000_000, 4096), (300_000_000, 16384))
_LARGEST_VOCAB = 32768
_CHARACTERS_PER_SUBWORD = 4
# The trainer's memory and time grow with the distinct words. In text without spaces every run is one.
_LONG_RUN = re.compile(r"\S{64}")
_UNSPACED_COST = 8


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Tokenizer
    reason: str | None = None  # why `auto` chose it


class _Sample:
    """Every n-th piece of a text of unknown length, with n doubling whenever there are too many."""

    def __init__(self) -> None:
        self._kept: list[bytes] = []
        self._seen, self._stride, self._cost = 0, 1, 0

    def add(self, piece: str) -> None:
        if self._seen % self._stride == 0:
            self._kept.append(piece.encode("utf-8"))
            self._cost += _cost(self._kept[-1])
            if self._cost > BPE_SAMPLE_BYTES:
                self._kept, self._stride = self._kept[::2], 2 * self._stride
                self._cost = sum(map(_cost, self._kept))
        self._seen += 1

    def __iter__(self) -> Iterator[str]:
        for kept in self._kept:
            yield from _LONG_RUN.sub("\\g<0>\ud800", kept.decode("utf-8")).split("\ud800")


def _cost(piece: bytes) -> int:
    spaced = 12 * (piece.count(b" ") + piece.count(b"\n") + 1)  # as many bytes as usual words would fill
    return len(piece) + (_UNSPACED_COST - 1) * max(0, len(piece) - 2 * spaced)


def fit_vocabulary(corpus: Corpus, data: DataConfig, watcher: Watcher) -> Vocabulary:
    """Read the corpus once, settle `data.tokenizer=auto`, and learn the characters or the subwords."""
    if data.tokenizer == "byte":
        return Vocabulary(ByteTokenizer())
    by_character = data.tokenizer == "char"
    alphabet: set[str] = set()
    characters, sample = 0, _Sample()
    for source in corpus.sources:
        most = source.max_tokens and source.max_tokens * (1 if by_character else _CHARACTERS_PER_SUBWORD)
        # A stream would have to be fetched twice, so its start stands for the rest.
        streamed = isinstance(source.origin, HubSet) and not by_character and most and most > BPE_SAMPLE_BYTES
        read = 0
        for piece in _pieces(source, BPE_SAMPLE_BYTES if streamed else most, watcher):
            if by_character or characters + read < CHAR_LIMIT:
                alphabet.update(piece)
            if not by_character:
                sample.add(piece)
            read += len(piece)
        characters += most if streamed and most and read >= BPE_SAMPLE_BYTES else read

    size = f"{format_count(characters)} characters"
    if data.tokenizer == "auto" and data.vocab_size != "auto":
        kind, reason = "bpe", "data.vocab_size was given"
    elif data.tokenizer == "auto" and characters < CHAR_LIMIT:
        kind, reason = "char", f"{size} are too few to learn subwords from"
    elif data.tokenizer == "auto":
        kind, reason = "bpe", f"{size} are enough to learn subwords from"
    else:
        kind, reason = data.tokenizer, None

    if kind == "char":
        for piece in _pieces(corpus.validation, None, watcher) if corpus.validation else ():
            alphabet.update(piece)
        return Vocabulary(CharTokenizer(alphabet), reason)
    watcher("Learning a vocabulary", None)
    by_size = next((vocab for below, vocab in _VOCAB_BELOW if characters < below), _LARGEST_VOCAB)
    return Vocabulary(train_bpe(sample, by_size if data.vocab_size == "auto" else data.vocab_size), reason)


def _pieces(source: Source, most: int | None, watcher: Watcher) -> Iterator[str]:
    documents, reported = Documents(source, Tally(source.settings.skip_bad_rows), most), 0
    for _, piece in documents:
        if documents.characters >= reported:
            reported += 2**20
            share = max(documents.share_read(), documents.characters / most if most else 0)
            watcher(f"Reading {source.name}", share)
        yield piece
