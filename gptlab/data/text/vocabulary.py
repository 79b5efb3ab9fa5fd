"""Choose the tokenizer for a corpus, and fit it to the text."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from gptlab.config.schema import DataConfig
from gptlab.data.documents import Documents, Piece, Watcher
from gptlab.data.readers import Tally
from gptlab.data.sources import Corpus, HubSet, Source
from gptlab.data.text.tokenizer import ByteTokenizer, CharTokenizer, Tokenizer, train_bpe
from gptlab.data.text.validation_split import VAL_FRACTION
from gptlab.data.text.vocabulary_sample import Sample
from gptlab.units import format_count

# Below this many characters, most subwords would be too rare to learn.
CHAR_LIMIT = 250_000
# A vocabulary's size, for a text with fewer characters than each key.
_SIZES = {600e3: 2048, 30e6: 4096, 300e6: 16384, math.inf: 32768}
BPE_SAMPLE_BYTES = 32_000_000
_SAMPLE_BYTES_PER_SUBWORD = 1000  # more takes longer, and finds the same subwords
_CHARACTERS_PER_SUBWORD = 4


@dataclass
class Vocabulary:
    tokenizer: Tokenizer
    reason: str | None = None  # why `auto` chose this kind of tokenizer
    sample: Sample | None = None  # the text that the subwords were learned from
    most_tokens: int = 0

    def learn_again(self) -> None:
        """Learn the subwords anew, after the sample has changed."""
        assert self.sample
        self.tokenizer = train_bpe(self.sample, self.most_tokens)


def fit_vocabulary(corpus: Corpus, data: DataConfig, watcher: Watcher) -> Vocabulary:
    """Read the corpus once, and learn its characters or subwords."""
    if data.tokenizer == "byte":
        return Vocabulary(ByteTokenizer())
    by_character = data.tokenizer == "char"
    alphabet: set[str] = set()
    characters, sample, left_out = 0, Sample(BPE_SAMPLE_BYTES), []
    for source in corpus.sources:
        most = source.max_tokens  # the most characters to read
        if most and not by_character:
            most *= _CHARACTERS_PER_SUBWORD
        # A stream would have to be fetched twice, so its start stands for the rest.
        only_start = isinstance(source.origin, HubSet) and not by_character and (most or 0) > BPE_SAMPLE_BYTES
        read, tally = 0, Tally(data.skip_bad_rows)
        left_out.append(tally.splits)
        pieces = _pieces(source, BPE_SAMPLE_BYTES if only_start else most, tally, watcher)
        if not by_character:
            pieces = sample.reading(source, pieces)
        for piece in pieces:
            if by_character or characters + read < CHAR_LIMIT:
                alphabet.update(piece.text)
            read += len(piece.text)
        characters += most if most and only_start and read >= BPE_SAMPLE_BYTES else read

    reason, named_splits = None, corpus.held_out(left_out).sources
    if data.tokenizer == "auto" and data.vocab_size != "auto":
        reason = "data.vocab_size was given"
    elif data.tokenizer == "auto":
        by_character = characters < CHAR_LIMIT
        verdict = "too few" if by_character else "enough"
        reason = f"{format_count(characters)} characters are {verdict} to learn subwords from"
    if by_character:
        for source in named_splits:
            for piece in _pieces(source, None, Tally(data.skip_bad_rows), watcher):
                alphabet.update(piece.text)
        return Vocabulary(CharTokenizer(alphabet), reason)
    watcher("Learning a vocabulary", None)
    if data.val_fraction and not named_splits:
        # A smaller share is harder to foresee, and a miss means tokenizing the corpus again.
        sample.leave_out_expected(
            VAL_FRACTION if data.val_fraction == "auto" else max(VAL_FRACTION, data.val_fraction)
        )
    # The embedding should stay a small part of the model that this much text supports.
    size = next(size for limit, size in _SIZES.items() if characters < limit)
    if data.vocab_size == "auto":
        sample.thin(_SAMPLE_BYTES_PER_SUBWORD * size)
    else:
        size = data.vocab_size
    return Vocabulary(train_bpe(sample, size), reason, sample, size)


def _pieces(source: Source, most: int | None, tally: Tally, watcher: Watcher) -> Iterator[Piece]:
    documents, reported = Documents(source, tally, most), 0
    for piece in documents:
        if documents.characters >= reported:
            reported += 2**20
            share = max(documents.share_read(), documents.characters / most if most else 0)
            watcher(f"Reading {source.name}", share)
        yield piece
