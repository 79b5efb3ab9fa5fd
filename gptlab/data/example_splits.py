"""The examples of a fine-tune, cut to its length limit and split."""

import hashlib
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gptlab.config.schema import TrainConfig
from gptlab.data.chat import Chat
from gptlab.data.documents import Watcher, unwatched
from gptlab.data.examples import INDEX_FILE, INDEX_ROW, Examples, held_out
from gptlab.data.sources import find_corpus
from gptlab.data.tokenizing import tokenize_examples
from gptlab.data.tokens import DataFacts, Provenance, SourceFacts
from gptlab.errors import UserError
from gptlab.units import format_number

log = logging.getLogger(__name__)

USUAL_LIMIT = 2048
_WINDOWS, _SHORTEST_WINDOW = 32, 128
VAL_FRACTION, MOST_VAL_EXAMPLES = 0.1, 500


@dataclass(frozen=True)
class PreparedExamples:
    folder: Path
    facts: DataFacts
    provenance: Provenance
    base: Any  # the `hf.base.Base` whose tokenizer made them
    chat: Chat
    train: Examples
    val: Examples
    seq_len: int
    cached: bool

    @property
    def plain(self) -> bool:
        """Whether it is all text to learn whole, so that prompts are not to be wrapped."""
        return bool(self.train.index["plain"].all())


def prepare_examples(
    config: TrainConfig, base: Any, chat: Chat, watcher: Watcher = unwatched
) -> PreparedExamples:
    data = config.data
    if not (data.path or data.hub) or data.mix:
        raise UserError("Fine-tuning takes its examples from data.path or data.hub. Give one of them.")
    corpus = find_corpus(data)
    folder, stored = tokenize_examples(corpus.sources[0], config.finetune, chat, watcher)
    index = read_index(folder)
    most, seq_len = base.most_positions, config.train.seq_len
    if seq_len == "auto":
        limit = _plain_limit(int(index["length"].sum())) if index["plain"].all() else USUAL_LIMIT
        seq_len = min(most or limit, limit, -(-int(index["length"].max()) // 64) * 64)
    elif most and seq_len > most:
        raise UserError(
            f"train.seq_len={seq_len} is more than the positions of base={base.name}. Give {most} or less."
        )
    train = Examples(folder, index := windowed(index, seq_len), seq_len)
    dropped, cut, warnings = train.dropped, train.cut, stored["warnings"]
    if len(train) < (1 if corpus.validation else 2):
        remedy = f"train.seq_len={seq_len} leaves {dropped:,} with no answer, so raise it."
        raise UserError(
            f"{corpus.name} has {format_number(len(train), 'usable example')}, too few to train and "
            f"validate on. {remedy if dropped else 'Give more.'}"
        )

    if corpus.validation:
        val_folder, val_stored = tokenize_examples(corpus.validation, config.finetune, chat, watcher)
        val = Examples(val_folder, windowed(read_index(val_folder), seq_len), seq_len)
        dropped, cut, split = dropped + val.dropped, cut + val.cut, val_stored["checksum"]
        warnings += val_stored["warnings"]
    else:
        usual = min(VAL_FRACTION, MOST_VAL_EXAMPLES / len(train))
        share = usual if data.val_fraction == "auto" else data.val_fraction
        held = held_out(train.index, max(1, round(share * len(train))), data.split_seed)
        train, val = (Examples(folder, train.index[side], seq_len) for side in (~held, held))
        split = hashlib.sha256(held.tobytes()).hexdigest()
    if not len(val):
        raise UserError(
            "No example is left to validate on. Give more different ones, or a larger train.seq_len."
        )

    if cut or dropped:
        warnings.append(
            f"train.seq_len={seq_len} cuts {format_number(cut, 'example')} short, and drops {dropped:,} "
            f"whose answer would be lost whole. The longest has {int(index['length'].max()):,} tokens."
        )
    for warning in warnings:
        log.warning(warning)
    validation = "data.val_path" if corpus.validation else "whole rows"
    provenance = Provenance(stored["formats"], stored["skipped"], warnings, validation, 0.0, cut, dropped)
    val_targets, val_bytes = answer_bytes(val, chat)
    facts = DataFacts(
        documents=stored["rows"],
        characters=stored["characters"],
        text_bytes=stored["characters"],
        train_tokens=int(train.lengths.sum()),
        val_tokens=int(val.lengths.sum()),
        val_bytes=val_bytes,
        vocab_size=len(chat.tokenizer),
        tokenizer="hf",
        tokenizer_reason=None,
        end_token=chat.stop_id,
        start_token=chat.stop_id,
        fingerprint=hashlib.sha256(f"{stored['checksum']} {split} {seq_len}".encode()).hexdigest()[:16],
        sources=(SourceFacts("examples", int(train.lengths.sum()), 1.0),),
        examples=len(train),
        val_targets=val_targets,
    )
    return PreparedExamples(folder, facts, provenance, base, chat, train, val, seq_len, stored["cached"])


def _plain_limit(tokens: int) -> int:
    """Raw text can be cut anywhere, so a short one gets shorter windows, and with them enough steps."""
    return min(USUAL_LIMIT, max(_SHORTEST_WINDOW, (1 << (tokens // _WINDOWS).bit_length()) // 2))


def read_index(folder: Path) -> np.ndarray:
    return np.fromfile(folder / INDEX_FILE, INDEX_ROW)


def windowed(index: np.ndarray, seq_len: int) -> np.ndarray:
    """A long plain text loses nothing: it becomes several examples, each sharing a token with the next."""
    counts = np.where(index["plain"], -(-(index["length"].astype(np.int64) - 1) // (seq_len - 1)), 1)
    windows = np.repeat(index, counts)
    offsets = (np.arange(len(windows)) - np.repeat(np.cumsum(counts) - counts, counts)) * (seq_len - 1)
    windows["start"] += offsets.astype(np.uint64)
    rest = windows["length"] - offsets
    windows["length"] = np.where(windows["plain"], np.minimum(rest, seq_len), rest)
    if len(np.unique(index["hash"])) < 10:  # too few texts to hold whole ones out
        windows["hash"] += offsets.astype(np.uint64)
    return windows


def answer_bytes(examples: Examples, chat: Chat) -> tuple[int, int]:
    """The tokens that carry loss, and the bytes of their text."""
    answers = [ids[1:][labelled[1:]].tolist() for ids, labelled in examples]
    texts = (chat.tokenizer.decode(answer, skip_special_tokens=True) for answer in answers)
    return sum(map(len, answers)), sum(len(text.encode()) for text in texts)
