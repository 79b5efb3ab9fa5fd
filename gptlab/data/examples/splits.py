"""The examples of a fine-tune, cut to its length limit and split."""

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
from gptlab.data.chat.doubts import TOPICS
from gptlab.data.chat.tokenizer import Chat
from gptlab.data.documents import Watcher, normalise, unwatched
from gptlab.data.examples.preferences import Preferences, length_warning, rows_for, task_of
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

USUAL_LIMIT = 2048  # of a window of plain text
_WINDOWS, _SHORTEST_WINDOW, _FEWEST_TOKENS = 32, 128, 16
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
    habits: Habits
    mix: tuple[tuple[int, float], ...]  # each source's examples in `train`, in that order, and its weight
    task: str = "sft"  # that the examples were taken for
    test: TestSplit | None = None

    @property
    def holds_out(self) -> bool:
        return self.provenance.validation != NOTHING_HELD_OUT

    @property
    def plain(self) -> bool:
        """Whether it is all text to learn whole, so that prompts are not to be wrapped."""
        return bool(self.train.index["plain"].all()) and 2 * self.habits.preformatted <= self.facts.documents


class _Part(NamedTuple):
    """The tokens of one source."""

    folder: Path
    stored: dict[str, Any]
    name: str = "examples"
    weight: float = 1.0


def prepare_examples(
    config: TrainConfig, base: Any, chat: Chat, watcher: Watcher = unwatched, *, settled: bool = False
) -> PreparedExamples:
    """Unless it is `settled`, as a resumed run's is, the template takes the examples' habits as defaults.

    A settled run also reads what it began with, where a new one would be refused for a doubt.
    """
    if not (config.data.path or config.data.hub or config.data.mix):
        raise UserError("Fine-tuning takes its examples from data.path or data.hub. Give one of them.")
    corpus, keys = find_corpus(config.data), config.finetune

    def read(sources: Sequence[Source], accepted: Collection[str] = TOPICS if settled else ()) -> list[_Part]:
        return [
            _Part(*tokenize_examples(source, keys, chat, watcher, accepted), source.name, source.weight)
            for source in sources
        ]

    habits = _habits(parts := read(corpus.sources))
    if not settled and habits.chats:
        system = habits.system if habits.system is not None or keys.system is None else normalise(keys.system)
        chat = chat.with_defaults(system, thinking=2 * habits.thinking >= habits.answers)
    elif keys.system is not None and not habits.chats:
        log.warning("finetune.system has no effect, since plain texts are learned with no template.")
    held = corpus.held_out([part.stored["splits"] for part in parts])

    def read_if_answered(sources: Sequence[Source]) -> list[_Part]:
        """A named split may come without its answers, and then has no copies and no score."""
        readable: list[_Part] = []
        for source in sources:
            with suppress(UserError):
                readable += read([source], TOPICS)
        return readable

    val_parts = read(held.sources)
    test_parts = read(held.test) if corpus.test else read_if_answered(held.test)
    never_trained = val_parts + test_parts + read_if_answered(held.others)
    data = _split(config, base, chat, parts, val_parts, held, never_trained)
    warnings = list(data.provenance.warnings)
    if test_parts:
        folder = joined([part.folder for part in test_parts])
        examples = examples_for("sft", folder, base.most_positions or 2**31)[0]
        path, preferences = config.data.test_path, data.facts.preferences
        test = scorable_split(examples, data.train, data.val, path=path, preferences=preferences)
        data = replace(data, test=test)
        if test and not settled:
            warnings += [warning for part in test_parts for warning in part.stored["warnings"]]
            warnings += test.warnings()
    for warning in dict.fromkeys(warnings):
        log.warning(warning)
    return data


def cached_examples(
    config: TrainConfig, base: Any, chat: Chat, name: str, fingerprint: str
) -> PreparedExamples | None:
    """Those that an earlier release left in the cache under that name, if they are still there."""
    folder, named = (
        cache_folder("examples") / name,
        HeldOut([], "data.val_path" if config.data.val_path else "the split that the data names", []),
    )
    with suppress(OSError, ValueError, KeyError, UserError):
        part, val_parts = _Part(folder, open_examples(folder) | {"cached": True}), []
        # A run does not name the folder of its validation files, but only one gives its fingerprint.
        for path in (
            folder.parent.glob(f"*/{FACTS_FILE}") if config.data.val_path or part.stored.get("splits") else ()
        ):
            with suppress(KeyError, UserError):
                checksum = read_versioned(path, FORMAT_VERSION)["checksum"]
                splits = (checksum, f"{checksum} {config.finetune.task}")
                if fingerprint in (
                    _fingerprint([part], split, int(config.train.seq_len)) for split in splits
                ):
                    val_parts = [_Part(path.parent, open_examples(path.parent))]
        if (data := _split(config, base, chat, [part], val_parts, named)).facts.fingerprint == fingerprint:
            return data
    return None


def _habits(parts: Sequence[_Part]) -> Habits:
    each = [Habits(**part.stored.get("habits", {})) for part in parts]
    systems = {habits.system for habits in each if habits.chats}
    counts: Any = {
        key: sum(vars(habits)[key] for habits in each) for key in vars(Habits()) if key != "system"
    }
    return Habits(system=systems.pop() if len(systems) == 1 else None, **counts)


def _fingerprint(parts: Sequence[_Part], split: str, seq_len: int) -> str:
    checksums = " ".join(part.stored["checksum"] for part in parts)
    return hashlib.sha256(f"{checksums} {split} {seq_len}".encode()).hexdigest()[:16]


def _length_limit(config: TrainConfig, base: Any, index: np.ndarray, val_index: np.ndarray) -> int:
    """By default no answer is cut, since it would lose its conclusion and its stop token."""
    most, seq_len = base.most_positions, config.train.seq_len
    if seq_len == "auto":
        whole = _not_windowed(np.concatenate([index, val_index]))
        if most and (needed := _longest(whole)) > most:
            too_long = np.count_nonzero(np.maximum(whole["length"], whole["rejected_length"]) > most)
            raise UserError(
                f"base={base.name} has {most:,} positions, too few for {too_long:,} of the "
                f"{format_number(len(whole), 'example')}: the longest has {needed:,} tokens. Shorten those "
                f"or use another base, or give train.seq_len={most} to train on them without their ends."
            )
        window = _plain_limit(int(index["length"].sum())) if index["plain"].all() else USUAL_LIMIT
        limit = max(min(window, _longest(index)), _longest(whole))
        return min(most or 2**31, -(-limit // 64) * 64)
    if most and seq_len > most:
        raise UserError(
            f"train.seq_len={seq_len} is more than the positions of base={base.name}. Give {most} or less."
        )
    return seq_len


def _not_windowed(index: np.ndarray) -> np.ndarray:
    return index[(index["plain"] == 0) | (index["rejected_length"] > 0)]


def needed_length(folder: Path) -> int:
    """The limit that cuts none of its answers."""
    return _longest(_not_windowed(read_index(folder)))


def _longest(index: np.ndarray) -> int:
    return int(max(index["length"].max(initial=1), index["rejected_length"].max(initial=1)))


def _copies(index: np.ndarray, held: Sequence[_Part]) -> np.ndarray:
    """Which examples are among the held-out ones. None, if all are: the same data was given twice."""
    hashes = np.concatenate([index["hash"][:0], *(read_index(part.folder)["hash"] for part in held)])
    copies = np.isin(index["hash"], hashes)
    return np.zeros_like(copies) if copies.all() else copies


def examples_for(
    task: str, folder: Path, seq_len: int, taken: np.ndarray | None = None
) -> tuple[Examples, dict[str, int]]:
    """A folder's examples, or those `taken`, as that task takes them, and counts of what it leaves out."""
    index = read_index(folder)
    index, left_out = rows_for(task, index if taken is None else index[taken], seq_len)
    if task in ("dpo", "kto"):
        return Preferences(folder, index, seq_len), left_out
    return Examples(folder, windowed(index, seq_len), seq_len), left_out


def _split(
    config: TrainConfig,
    base: Any,
    chat: Chat,
    parts: list[_Part],
    val_parts: list[_Part],
    named: HeldOut,
    never_trained: Sequence[_Part] = (),
) -> PreparedExamples:
    """Copies of the examples that are `never_trained` are left out of the training split."""
    data, name = config.data, " and ".join(part.name for part in parts)
    share = 0.0 if config.finetune.memorize and data.val_fraction == "auto" else data.val_fraction
    whole = read_index(folder := joined([part.folder for part in parts]))
    asked = "sft" if config.finetune.memorize else config.finetune.task
    task = task_of(whole, asked, name)
    copies = _copies(whole, never_trained)
    whole = rows_for(task, whole[~copies], 2**31)[0]
    val_index = np.concatenate([whole[:0], *(read_index(part.folder) for part in val_parts)])
    seq_len = _length_limit(config, base, whole, rows_for(task, val_index, 2**31)[0])
    train, left_out = examples_for(task, folder, seq_len, ~copies)
    if copies.any():
        left_out["copies of held-out examples"] = int(copies.sum())
    kind = type(train)
    if (
        len(train) == 1
        and kind is Examples
        and train.index["plain"].all()
        and not val_parts
        and share
        and train.lengths[0] >= 2 * _FEWEST_TOKENS
    ):
        # One short text is cut in four, so that a piece can be held out.
        seq_len = (
            max(_FEWEST_TOKENS, -(-int(train.lengths[0]) // 4)) + 1
            if config.train.seq_len == "auto"
            else seq_len
        )
        train = Examples(folder, windowed(whole, seq_len), seq_len)
    dropped, cut = train.dropped, train.cut
    warnings = [
        *dict.fromkeys(warning for part in parts + val_parts for warning in part.stored["warnings"]),
        *named.notices,
    ]
    counts_left_out = ", ".join(f"{key}: {count:,}" for key, count in left_out.items())
    if left_out:
        warnings.append(f"Left out of {task}: {counts_left_out}.")
    warnings += filter(None, [length_warning(train)])
    if len(train) < (1 if val_parts or not share else 2):
        remedy = f"train.seq_len={seq_len} leaves {dropped:,} with no answer, so raise it."
        problem = (
            f"{name} has {format_number(len(train), 'usable example')}, too few to train and validate on."
        )
        raise UserError(" ".join([problem, remedy if dropped else "Give more.", *warnings]))

    if val_parts:
        val_folder = joined([part.folder for part in val_parts])
        val = examples_for(task, val_folder, seq_len)[0]
        dropped, cut = dropped + val.dropped, cut + val.cut
        split = " ".join(part.stored["checksum"] for part in val_parts)
        if np.isin(train.index["hash"], val.index["hash"]).any():
            warnings.append("The validation examples are trained on too, so their loss says little.")
    elif not share:
        val, split = kind(folder, train.index[:: -(-len(train) // MOST_VAL_EXAMPLES)], seq_len), "none"
    else:
        share = min(VAL_FRACTION, MOST_VAL_EXAMPLES / len(train)) if share == "auto" else share
        held = held_out(train.index, max(1, round(share * len(train))), data.split_seed)
        train, val = (kind(folder, train.index[side], seq_len) for side in (~held, held))
        split = hashlib.sha256(held.tobytes()).hexdigest()
    if copies.any():
        split += " " + hashlib.sha256(copies.tobytes()).hexdigest()
    if not len(val):
        raise UserError(
            f"{named.title} has no preference pair to validate on. Give pairs there too."
            if val_parts and task == "dpo" and not val.dropped
            else "No example is left to validate on. Give more different ones, or a larger train.seq_len."
        )
    if isinstance(train, Preferences) and isinstance(val, Preferences):
        train.split, val.others, split = "train", train, f"{split} {task}"
    if cut or dropped:
        warnings.append(
            f"train.seq_len={seq_len} cuts {format_number(cut, 'example')} short, and drops {dropped:,} "
            f"whose answer would be lost whole. The longest has {_longest(whole):,} tokens."
        )

    ends = np.cumsum([(part.folder / TOKENS_FILE).stat().st_size // 4 for part in parts])
    source_of = np.searchsorted(ends, train.index["start"], side="right")
    counts, tokens = (np.bincount(source_of, weights, len(parts)) for weights in (None, train.lengths))
    if not counts.all():
        raise UserError(
            f"{parts[counts.argmin()].name} has no example left to train on. Give more, or drop it."
        )
    formats, skipped = (
        dict(sum((Counter(part.stored[key]) for part in parts), Counter[str]()))
        for key in ("formats", "skipped")
    )
    skipped |= left_out
    unused = [
        *dict.fromkeys(field for part in parts + val_parts for field in part.stored.get("unused_fields", ()))
    ]
    validation = named.title if val_parts else "whole rows" if share else NOTHING_HELD_OUT
    provenance = Provenance(formats, skipped, warnings, validation, 0.0, cut, dropped, unused)
    val_targets, val_bytes = answer_bytes(val, chat)
    characters = sum(part.stored["characters"] for part in parts)
    facts = DataFacts(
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
        fingerprint=_fingerprint(parts, split, seq_len),
        sources=tuple(
            SourceFacts(part.name, int(count), part.weight) for part, count in zip(parts, tokens, strict=True)
        ),
        examples=len(train),
        val_targets=val_targets,
        prompt_fields=parts[0].stored.get("prompt_fields", []),
        answer_fields=parts[0].stored.get("answer_fields", []),
        preferences=kind is Preferences,
    )
    mix = tuple((int(count), part.weight) for part, count in zip(parts, counts, strict=True))
    cached = all(part.stored["cached"] for part in parts)
    return PreparedExamples(
        folder, facts, provenance, base, chat, train, val, seq_len, cached, _habits(parts), mix, task
    )


def _plain_limit(tokens: int) -> int:
    """Raw text can be cut anywhere, so a short one gets shorter windows, and with them enough steps."""
    return min(USUAL_LIMIT, max(_SHORTEST_WINDOW, (1 << (tokens // _WINDOWS).bit_length()) // 2))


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
