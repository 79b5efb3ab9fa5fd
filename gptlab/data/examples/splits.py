"""The examples of a fine-tune, cut to its length limit and split into training and validation."""

import hashlib
import logging
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gptlab.config.schema import TrainConfig
from gptlab.data.cache import cache_folder
from gptlab.data.chat.doubts import LABEL, TOPICS
from gptlab.data.chat.tokenizer import Chat
from gptlab.data.documents import Watcher, normalise, unwatched
from gptlab.data.examples.lengths import NO_LIMIT, HasPositions, length_limit, longest, windowed
from gptlab.data.examples.preferences import Preferences, Rows, index_for, kind_of_rows, length_warning
from gptlab.data.examples.store import (
    FACTS_FILE,
    FORMAT_VERSION,
    TOKENS_FILE,
    Examples,
    held_out,
    read_index,
)
from gptlab.data.examples.testing import TestSplit, scorable_split
from gptlab.data.examples.tokenizing import Habits, joined, open_examples, tokenize_examples
from gptlab.data.facts import NOTHING_HELD_OUT, DataFacts, Provenance, SourceFacts
from gptlab.data.sources import HeldOut, Source, find_corpus
from gptlab.errors import UserError
from gptlab.files import read_versioned
from gptlab.units import format_number

log = logging.getLogger(__name__)

VAL_FRACTION, MOST_VAL_EXAMPLES = 0.1, 500
_FEWEST_TOKENS = 16  # in a window of a very short text


@dataclass(frozen=True, kw_only=True)
class PreparedExamples:
    folder: Path
    facts: DataFacts
    provenance: Provenance
    chat: Chat
    train: Examples
    val: Examples
    seq_len: int
    cached: bool
    habits: Habits
    mix: tuple[tuple[int, float], ...]  # each source's examples in `train`, in that order, and its weight
    rows: Rows
    test: TestSplit | None = None

    @property
    def holds_out(self) -> bool:
        return self.provenance.validation != NOTHING_HELD_OUT

    @property
    def plain(self) -> bool:
        """Whether it is all text to learn whole, so that prompts are not to be wrapped."""
        return bool(self.train.index["plain"].all()) and 2 * self.habits.preformatted <= self.facts.documents


class Wanted(NamedTuple):
    """What a task asks of its examples."""

    rows: Rows | None = None  # None takes the kind that the data has
    holds_out: bool = True  # whether some are held out where `data.val_fraction` is auto
    tells_of_named_splits: bool = True  # false for a file that gptlab wrote


class _Part(NamedTuple):
    """The tokens of one source."""

    folder: Path
    stored: dict[str, Any]
    name: str = "examples"
    weight: float = 1.0


class _Sources(NamedTuple):
    train: list[_Part]
    val: list[_Part]
    val_origin: HeldOut
    never_trained: Sequence[_Part] = ()  # copies of their examples are left out of the training split


def doubts_accepted_for(rows: Rows | None) -> tuple[str, ...]:
    """Whoever asks for ratings has said that a field of true and false rates the answers."""
    return (LABEL,) if rows is Rows.RATINGS else ()


def prepare_examples(
    config: TrainConfig,
    base: HasPositions,
    chat: Chat,
    wanted: Wanted,
    watcher: Watcher = unwatched,
    *,
    resumed: bool = False,
) -> PreparedExamples:
    """In a new run, the template takes the examples' habits as its defaults.

    A `resumed` run keeps its template, and reads what it began with where a new one would be refused.
    """
    if not (config.data.path or config.data.hub or config.data.mix):
        raise UserError("Fine-tuning takes its examples from data.path or data.hub. Give one of them.")
    corpus, keys = find_corpus(config.data), config.finetune
    accepted = TOPICS if resumed else doubts_accepted_for(wanted.rows)

    def read(sources: Sequence[Source], doubts: Collection[str] = accepted) -> list[_Part]:
        return [
            _Part(*tokenize_examples(source, keys, chat, watcher, doubts), source.name, source.weight)
            for source in sources
        ]

    parts = read(corpus.sources)
    habits = _habits(parts)
    if not resumed and habits.chats:
        system = habits.system
        if system is None and keys.system is not None:
            system = normalise(keys.system)
        chat = chat.with_defaults(system, thinking=2 * habits.thinking >= habits.answers)
    elif keys.system is not None and not habits.chats:
        log.warning("finetune.system has no effect, since plain texts are learned with no template.")

    def read_if_answered(sources: Sequence[Source]) -> list[_Part]:
        """A named split may come without its answers, and then has no copies and no score."""
        readable: list[_Part] = []
        for source in sources:
            with suppress(UserError):
                readable += read([source], TOPICS)
        return readable

    held = corpus.held_out([part.stored["splits"] for part in parts])
    val_parts = read(held.sources)
    test_parts = read(held.test) if corpus.test else read_if_answered(held.test)
    never_trained = val_parts + test_parts + read_if_answered(held.others)
    data = _split(config, base, chat, wanted, _Sources(parts, val_parts, held, never_trained))
    warnings = list(data.provenance.warnings)
    if test_parts:
        folder = joined([part.folder for part in test_parts])
        examples = examples_for(Rows.ANSWERS, folder, base.most_positions or NO_LIMIT)[0]
        path, preferences = config.data.test_path, data.facts.preferences
        test = scorable_split(examples, data.train, data.val, path=path, preferences=preferences)
        data = replace(data, test=test)
        if test and not resumed:
            warnings += [warning for part in test_parts for warning in part.stored["warnings"]]
            warnings += test.warnings()
    for warning in dict.fromkeys(warnings):
        log.warning(warning)
    return data


def cached_examples(
    config: TrainConfig, base: HasPositions, chat: Chat, wanted: Wanted, name: str, fingerprint: str
) -> PreparedExamples | None:
    """The examples that an earlier release left in the cache under that name, if they are still there."""
    folder, kind = cache_folder("examples") / name, wanted.rows or Rows.ANSWERS
    val_origin = HeldOut([], "data.val_path" if config.data.val_path else "the split that the data names", [])
    with suppress(OSError, ValueError, KeyError, UserError):
        part, val_parts = _Part(folder, open_examples(folder) | {"cached": True}), []
        has_val_files = config.data.val_path or part.stored.get("splits")
        # A run does not name the folder of its validation files, but only one gives its fingerprint.
        for path in folder.parent.glob(f"*/{FACTS_FILE}") if has_val_files else ():
            with suppress(KeyError, UserError):
                checksum = read_versioned(path, FORMAT_VERSION)["checksum"]
                for split in (checksum, f"{checksum} {kind.value}"):
                    if _fingerprint([part], split, int(config.train.seq_len)) == fingerprint:
                        val_parts = [_Part(path.parent, open_examples(path.parent))]
        data = _split(config, base, chat, wanted, _Sources([part], val_parts, val_origin))
        if data.facts.fingerprint == fingerprint:
            return data
    return None


def examples_for(
    kind: Rows, folder: Path, seq_len: int, taken: np.ndarray | None = None
) -> tuple[Examples, dict[str, int]]:
    """A folder's examples, or those `taken`, as that kind of rows; and counts of what that leaves out."""
    index = read_index(folder)
    index, left_out = index_for(kind, index if taken is None else index[taken], seq_len)
    if kind is Rows.ANSWERS:
        return Examples(folder, windowed(index, seq_len), seq_len), left_out
    return Preferences(folder, index, seq_len), left_out


def answer_bytes(examples: Examples, chat: Chat) -> tuple[int, int]:
    """The number of tokens that carry loss, and the bytes of their text."""
    answers = [example.targets.tolist() for example in examples]
    texts = (chat.tokenizer.decode(answer, skip_special_tokens=True) for answer in answers)
    return sum(map(len, answers)), sum(len(text.encode()) for text in texts)


def _habits(parts: Sequence[_Part]) -> Habits:
    of_parts = [Habits(**part.stored.get("habits", {})) for part in parts]
    systems = {habits.system for habits in of_parts if habits.chats}
    return Habits(
        chats=sum(habits.chats for habits in of_parts),
        system=systems.pop() if len(systems) == 1 else None,
        answers=sum(habits.answers for habits in of_parts),
        thinking=sum(habits.thinking for habits in of_parts),
        preformatted=sum(habits.preformatted for habits in of_parts),
    )


def _fingerprint(parts: Sequence[_Part], split: str, seq_len: int) -> str:
    checksums = " ".join(part.stored["checksum"] for part in parts)
    return hashlib.sha256(f"{checksums} {split} {seq_len}".encode()).hexdigest()[:16]


def _copies(index: np.ndarray, held: Sequence[_Part]) -> np.ndarray:
    """Which examples are among the held-out ones. None, if all are: the same data was given twice."""
    hashes = np.concatenate([index["hash"][:0], *(read_index(part.folder)["hash"] for part in held)])
    copies = np.isin(index["hash"], hashes)
    return np.zeros_like(copies) if copies.all() else copies


def _split(
    config: TrainConfig, base: HasPositions, chat: Chat, wanted: Wanted, sources: _Sources
) -> PreparedExamples:
    parts, val_parts = sources.train, sources.val
    name = " and ".join(part.name for part in parts)
    val_share = config.data.val_fraction
    if val_share == "auto" and not wanted.holds_out:
        val_share = 0.0
    folder = joined([part.folder for part in parts])
    index = read_index(folder)
    kind = kind_of_rows(index, wanted.rows, name)
    copies = _copies(index, sources.never_trained)
    index = index_for(kind, index[~copies], NO_LIMIT)[0]
    val_index = np.concatenate([index[:0], *(read_index(part.folder) for part in val_parts)])
    seq_len = length_limit(config, base, index, index_for(kind, val_index, NO_LIMIT)[0])
    train, left_out = examples_for(kind, folder, seq_len, ~copies)
    if copies.any():
        left_out["copies of held-out examples"] = int(copies.sum())
    is_one_text = kind is Rows.ANSWERS and len(train) == 1 and train.index["plain"].all()
    if is_one_text and val_share and not val_parts and train.lengths[0] >= 2 * _FEWEST_TOKENS:
        if config.train.seq_len == "auto":  # cut it in four, so that a piece can be held out
            seq_len = max(_FEWEST_TOKENS, -(-int(train.lengths[0]) // 4)) + 1
        train = Examples(folder, windowed(index, seq_len), seq_len)
    dropped, cut = train.dropped, train.cut

    warnings = [*dict.fromkeys(warning for part in parts + val_parts for warning in part.stored["warnings"])]
    if wanted.tells_of_named_splits:
        warnings += sources.val_origin.notices
    if left_out:
        counts = ", ".join(f"{reason}: {count:,}" for reason, count in left_out.items())
        warnings.append(f"Left out of {kind.value}: {counts}.")
    if warning := length_warning(train):
        warnings.append(warning)
    if len(train) < (1 if val_parts or not val_share else 2):
        usable = format_number(len(train), "usable example")
        problem, remedy = f"{name} has {usable}, too few to train and validate on.", "Give more."
        if dropped:
            remedy = f"train.seq_len={seq_len} leaves {dropped:,} with no answer, so raise it."
        raise UserError(" ".join([problem, remedy, *warnings]))

    # `split` says how the validation examples were chosen, for the fingerprint.
    if val_parts:
        val = examples_for(kind, joined([part.folder for part in val_parts]), seq_len)[0]
        dropped, cut = dropped + val.dropped, cut + val.cut
        split, validation = " ".join(part.stored["checksum"] for part in val_parts), sources.val_origin.title
        if np.isin(train.index["hash"], val.index["hash"]).any():
            warnings.append("The validation examples are trained on too, so their loss says little.")
    elif not val_share:
        val = train.subset(slice(None, None, -(-len(train) // MOST_VAL_EXAMPLES)))
        split, validation = "none", NOTHING_HELD_OUT
    else:
        if val_share == "auto":
            val_share = min(VAL_FRACTION, MOST_VAL_EXAMPLES / len(train))
        is_held = held_out(train.index, max(1, round(val_share * len(train))), config.data.split_seed)
        train, val = train.subset(~is_held), train.subset(is_held)
        split, validation = hashlib.sha256(is_held.tobytes()).hexdigest(), "whole rows"
    if copies.any():
        split += " " + hashlib.sha256(copies.tobytes()).hexdigest()
    if not len(val):
        if val_parts and kind is Rows.PAIRS and not val.dropped:
            raise UserError(f"{validation} has no preference pair to validate on. Give pairs there too.")
        raise UserError(
            "No example is left to validate on. Give more different ones, or a larger train.seq_len."
        )
    if isinstance(train, Preferences) and isinstance(val, Preferences):
        val.donors = train
        split += f" {kind.value}"
    if cut or dropped:
        warnings.append(
            f"train.seq_len={seq_len} cuts {format_number(cut, 'example')} short, and drops {dropped:,} "
            f"whose answer would be lost whole. The longest has {longest(index):,} tokens."
        )

    unused = (field for part in parts + val_parts for field in part.stored.get("unused_fields", ()))
    provenance = Provenance(
        formats=_summed(parts, "formats"),
        skipped=_summed(parts, "skipped") | left_out,
        warnings=warnings,
        validation=validation,
        tokenize_seconds=0.0,
        cut=cut,
        dropped=dropped,
        unused_fields=[*dict.fromkeys(unused)],
    )
    example_counts, token_counts = _counts_by_source(parts, train)
    return PreparedExamples(
        folder=folder,
        facts=_facts(parts, token_counts, train, val, chat, _fingerprint(parts, split, seq_len)),
        provenance=provenance,
        chat=chat,
        train=train,
        val=val,
        seq_len=seq_len,
        cached=all(part.stored["cached"] for part in parts),
        habits=_habits(parts),
        mix=tuple((int(count), part.weight) for part, count in zip(parts, example_counts, strict=True)),
        rows=kind,
    )


def _summed(parts: Sequence[_Part], key: str) -> dict[str, int]:
    return dict(sum((Counter(part.stored[key]) for part in parts), Counter[str]()))


def _counts_by_source(parts: Sequence[_Part], train: Examples) -> tuple[np.ndarray, np.ndarray]:
    """Each source's training examples, and their tokens."""
    ends = np.cumsum([(part.folder / TOKENS_FILE).stat().st_size // 4 for part in parts])
    source_of = np.searchsorted(ends, train.index["start"], side="right")
    examples = np.bincount(source_of, minlength=len(parts))
    if not examples.all():
        raise UserError(
            f"{parts[int(examples.argmin())].name} has no example left to train on. Give more, or drop it."
        )
    return examples, np.bincount(source_of, train.lengths, len(parts))


def _facts(
    parts: Sequence[_Part],
    token_counts: np.ndarray,
    train: Examples,
    val: Examples,
    chat: Chat,
    fingerprint: str,
) -> DataFacts:
    val_targets, val_bytes = answer_bytes(val, chat)
    characters = sum(part.stored["characters"] for part in parts)
    return DataFacts(
        documents=sum(part.stored["rows"] for part in parts),
        characters=characters,
        text_bytes=characters,
        train_tokens=train.tokens,
        val_tokens=val.tokens,
        val_bytes=val_bytes,
        vocab_size=len(chat.tokenizer),
        tokenizer="hf",
        tokenizer_reason=None,
        end_token=chat.stop_id,
        start_token=chat.stop_id,
        fingerprint=fingerprint,
        sources=tuple(
            SourceFacts(part.name, int(tokens), part.weight)
            for part, tokens in zip(parts, token_counts, strict=True)
        ),
        examples=len(train),
        val_targets=val_targets,
        preferences=isinstance(train, Preferences),
        bad_share=float(train.index["bad"].mean()),
        prompt_fields=parts[0].stored.get("prompt_fields", []),
        answer_fields=parts[0].stored.get("answer_fields", []),
    )
