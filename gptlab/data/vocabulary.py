"""Choose the tokenizer for a corpus, and fit it to the text."""

import re
from collections.abc import Iterator

from gptlab.config.schema import DataConfig
from gptlab.data.documents import Documents, Watcher
from gptlab.data.readers import Tally
from gptlab.data.sources import Corpus, HubSet, Source
from gptlab.data.tokenizer import ByteTokenizer, CharTokenizer, Tokenizer, train_bpe
from gptlab.units import format_count

# Below this, most subwords would be too rare to learn.
CHAR_LIMIT = 250_000
_SIZES = ((600e3, 2048), (30e6, 4096), (300e6, 16384))  # of a vocabulary, by the characters
BPE_SAMPLE_BYTES = 32_000_000
_SAMPLE_BYTES_PER_SUBWORD = 1000  # more takes longer, and finds the same subwords
_CHARACTERS_PER_SUBWORD = 4
# The trainer's memory and time grow with the distinct words. In text without spaces every run is one.
_LONG_RUN = re.compile(r"\S{64}")
_UNSPACED_COST = 8


class _Sample:
    """Every n-th piece of a text of unknown length, with n doubling whenever there are too many."""

    def __init__(self) -> None:
        self._kept: list[bytes] = []
        self._seen, self._stride, self._cost = 0, 1, 0

    def add(self, piece: str) -> None:
        if self._seen % self._stride == 0:
            self._kept.append(piece.encode("utf-8"))
            self._cost += _cost(self._kept[-1])
            self.thin(BPE_SAMPLE_BYTES)
        self._seen += 1

    def thin(self, most_bytes: int) -> None:
        while self._cost > most_bytes and len(self._kept) > 1:
            self._kept, self._stride = self._kept[::2], 2 * self._stride
            self._cost = sum(map(_cost, self._kept))

    def __iter__(self) -> Iterator[str]:
        for kept in self._kept:
            yield from _LONG_RUN.sub("\\g<0>\ud800", kept.decode("utf-8")).split("\ud800")


def _cost(piece: bytes) -> int:
    spaced = 12 * (piece.count(b" ") + piece.count(b"\n") + 1)  # as many bytes as usual words would fill
    return len(piece) + (_UNSPACED_COST - 1) * max(0, len(piece) - 2 * spaced)


def fit_vocabulary(corpus: Corpus, data: DataConfig, watcher: Watcher) -> tuple[Tokenizer, str | None]:
    """Read the corpus once, and learn its characters or subwords. With the reason, if `auto` chose which."""
    if data.tokenizer == "byte":
        return ByteTokenizer(), None
    by_character = data.tokenizer == "char"
    alphabet: set[str] = set()
    characters, sample, left_out = 0, _Sample(), []
    for source in corpus.sources:
        most = source.max_tokens and source.max_tokens * (1 if by_character else _CHARACTERS_PER_SUBWORD)
        # A stream would have to be fetched twice, so its start stands for the rest.
        streamed = isinstance(source.origin, HubSet) and not by_character and most and most > BPE_SAMPLE_BYTES
        read, tally = 0, Tally(data.skip_bad_rows)
        left_out.append(tally.splits)
        for piece in _pieces(source, BPE_SAMPLE_BYTES if streamed else most, tally, watcher):
            if by_character or characters + read < CHAR_LIMIT:
                alphabet.update(piece)
            if not by_character:
                sample.add(piece)
            read += len(piece)
        characters += most if streamed and most and read >= BPE_SAMPLE_BYTES else read

    reason = None
    if data.tokenizer == "auto" and data.vocab_size != "auto":
        reason = "data.vocab_size was given"
    elif data.tokenizer == "auto":
        by_character = characters < CHAR_LIMIT
        verdict = "too few" if by_character else "enough"
        reason = f"{format_count(characters)} characters are {verdict} to learn subwords from"
    if by_character:
        for source in corpus.held_out(left_out).sources:
            for piece in _pieces(source, None, Tally(data.skip_bad_rows), watcher):
                alphabet.update(piece)
        return CharTokenizer(alphabet), reason
    watcher("Learning a vocabulary", None)
    # The embedding should stay a small part of the model that this much text supports.
    by_size = next((size for most, size in _SIZES if characters < most), 32768)
    if data.vocab_size == "auto":
        sample.thin(_SAMPLE_BYTES_PER_SUBWORD * by_size)
    return train_bpe(sample, by_size if data.vocab_size == "auto" else data.vocab_size), reason


def _pieces(source: Source, most: int | None, tally: Tally, watcher: Watcher) -> Iterator[str]:
    documents, reported = Documents(source, tally, most), 0
    for _, piece in documents:
        if documents.characters >= reported:
            reported += 2**20
            share = max(documents.share_read(), documents.characters / most if most else 0)
            watcher(f"Reading {source.name}", share)
        yield piece
