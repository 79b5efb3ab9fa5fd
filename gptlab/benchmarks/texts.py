"""The texts that the suites train on, and the keys that they share."""

import logging
from pathlib import Path

import numpy as np

from gptlab.config.compose import TRAIN, compose
from gptlab.config.schema import DataConfig
from gptlab.data.corpora import DownloadError
from gptlab.data.documents import Documents
from gptlab.data.readers import Tally
from gptlab.data.sources import Corpus, find_corpus
from gptlab.errors import UserError
from gptlab.files import write_text

log = logging.getLogger(__name__)

MOST_CHARACTERS, FEWEST_CHARACTERS = 1_200_000, 10_000
GPT2_VOCAB_SIZE = 50257
# Keys that leave out all that a run does beside its steps.
SPEED_ONLY = ("train.val_every=0", "train.sample_tokens=0", "checkpoint.enabled=false", "report=false")
# Keys that keep the model the same, however often a stand-in text is repeated.
PLAIN_MODEL = ("model.dropout=0", "model.tied=true", "train.average=0")
_SIZE_KEYS = {"layers": "model.n_layer", "width": "model.d_model", "heads": "model.n_head"}
_SIZE_KEYS |= {"context": "train.seq_len", "batch_size": "train.batch_size", "steps": "train.max_steps"}


def read_text(path: str | None) -> tuple[str, str]:
    """The text's name, and its first `MOST_CHARACTERS`. The default text is tiny Shakespeare."""
    config = DataConfig(path=path) if path else compose(TRAIN, ["data=shakespeare"]).config.data
    try:
        corpus = find_corpus(config)
    except DownloadError as error:
        log.warning("%s Python's standard library stands in for it.", error)
        corpus = find_corpus(DataConfig())
    return corpus.name, _beginning(corpus)


def read_lines(path: str | None) -> tuple[str, str]:
    """The text's name, and enough of its lines to draw a corpus from. The default is Python's library."""
    (source,) = find_corpus(DataConfig(path=path)).sources
    text = "".join(piece for _, piece in Documents(source, Tally(), 20_000_000))
    if len(text.splitlines()) < 1000:
        raise UserError(f"{source.name} has under 1,000 lines, too few to make a corpus from. Give more.")
    return source.name, text


def read_beginning(path: str | None = None, most: int = MOST_CHARACTERS) -> str:
    """The first `most` characters of the text at `path`, or of Python's library."""
    return _beginning(find_corpus(DataConfig(path=path)), most)


def _beginning(corpus: Corpus, most: int = MOST_CHARACTERS) -> str:
    text = ""
    for _, piece in Documents(corpus.sources[0], Tally()):
        text += piece
        if len(text) > most:
            log.info("Using the first %s characters of %s.", f"{most:,}", corpus.name)
            break
    if len(text) < FEWEST_CHARACTERS:
        raise UserError(
            f"{corpus.name} has {len(text):,} characters, too few to compare on. Give about a million."
        )
    return text[:most]


def save_text(folder: Path, text: str, name: str = "text") -> Path:
    write_text(path := folder / f"{name}.txt", text)
    return path


def stand_in_text(characters: int = 2_000_000, vocab_size: int = GPT2_VOCAB_SIZE) -> str:
    """Random text that gives the char tokenizer that vocabulary size, with a language's skew.

    Speed depends on the vocabulary's size, not on what the tokens say.
    """
    # Private-use characters, which no normalisation alters. The end-of-text token makes up the count.
    alphabet = 0xF0000 + np.arange(vocab_size - 1)
    zipf = 1 / np.arange(1, len(alphabet) + 1)
    drawn = np.random.default_rng(0).choice(alphabet, characters - len(alphabet), p=zipf / zipf.sum())
    return np.concatenate([alphabet, drawn]).astype("<u4").tobytes().decode("utf-32-le")


def character_words(folder: Path, vocab_size: int = 66, val_fraction: float = 0.005) -> list[str]:
    """The keys for a stand-in text, with little of it to validate on."""
    path = save_text(folder, stand_in_text(300_000, vocab_size), f"text-{vocab_size}")
    return [f"data.path={path}", "data.tokenizer=char", f"data.val_fraction={val_fraction}", *PLAIN_MODEL]


def size_words(**settings: object) -> list[str]:
    """gptlab's keys for the sizes among a plain loop's settings."""
    return [f"{key}={settings[name]}" for name, key in _SIZE_KEYS.items() if name in settings]
