"""What a file's name says: its suffix, its split, and whether it is hidden or only about the data."""

import re
import unicodedata
from collections.abc import Hashable, Iterator, Sequence
from itertools import takewhile
from pathlib import Path, PurePath, PurePosixPath
from typing import NamedTuple

from gptlab.data.readers import ABOUT, Tally, split_named

ROW_SUFFIXES = (
    *(".jsonl", ".ndjson", ".jsonlines", ".json", ".csv", ".tsv"),
    *(".parquet", ".arrow", ".feather", ".xlsx", ".ods"),
)
_SPLIT_SUFFIXES = (*ROW_SUFFIXES, ".txt", ".raw", ".tokens", "")  # test.py is no split
_COMPRESSION_SUFFIXES = re.compile(r"(\.(gz|gzip|xz|bz2|zst|zstd))+$")
_SYSTEM_NAMES = {"__macosx", "thumbs.db", "desktop.ini"}
_ABOUT = re.compile(
    r"((?i:read_?me|licen[cs]e|copying)|(README|LICEN[CS]E)[-_.][\w.-]+?)(?i:\.(md|markdown|txt|rst))?"
    r"|dataset_(infos?|dict)\.json|CITATION\.cff"
    r"|state\.json|cache-\w+\.arrow"  # which `datasets` keeps beside a saved data set
)


class _SplitWord(NamedTuple):
    split: str
    position: Hashable  # equal for two words that stand at the same place in paths that are otherwise alike


def suffix_of(name: str) -> str:
    """The suffix in lower case, from before that of any compression."""
    return PurePosixPath(_COMPRESSION_SUFFIXES.sub("", name.lower().replace("\\", "/"))).suffix


def is_hidden(name: str) -> bool:
    return (name.startswith((".", "~$")) and name not in (".", "..")) or name.lower() in _SYSTEM_NAMES


def is_about_the_data(name: str) -> bool:
    """Whether the file is a README, a licence or a data set's metadata."""
    return bool(_ABOUT.fullmatch(name))


def skip_about_file(name: str, tally: Tally) -> None:
    tally.skip_file(ABOUT, name, f"{name} is about the data, and no part of it. To train on it, rename it.")


def sort_key(path: PurePath) -> tuple[list[str], str]:
    """Gives the same order on every machine, although macOS spells accents in names differently."""
    return [unicodedata.normalize("NFC", part) for part in path.parts], str(path)


def splits_by_name(paths: Sequence[Path]) -> dict[Path, str]:
    """`test.jsonl` is a split anywhere; `test.txt`, `qa_test.csv` and `test/` only beside their `train`."""
    levels = zip(*(path.parent.parts for path in paths), strict=False)
    shared_depth = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    words = {
        path: list(_split_words(path, shared_depth))
        for path in paths
        if suffix_of(path.name) in _SPLIT_SUFFIXES
    }
    train_positions = {word.position for found in words.values() for word in found if word.split == "train"}
    splits = {}
    for path, found in words.items():
        beside_train = (word.split for word in found if word.position in train_positions)
        if split := split_of_name(path.name) or next(beside_train, None):
            splits[path] = split
    return splits


def split_of_name(name: str) -> str | None:
    """The split of a table with a name such as `valid.jsonl.gz` or `test-00000-of-00001.parquet`."""
    found = re.match(r"([a-z]+)([-_.]?\d+(-of-\d+[-\w]*)?)?\.", name.lower())
    return split_named(found[1]) if found and suffix_of(name) in ROW_SUFFIXES else None


def _split_words(path: Path, shared_depth: int) -> Iterator[_SplitWord]:
    """The words that name a split, in the file's name and in the folders that not all the files share."""
    name, suffix = path.name.lower(), suffix_of(path.name)
    for word in re.findall("[a-z]+", name):
        if split := split_named(word):
            # Texts have titles, so their names must be alike but for that word.
            rest = "" if suffix in ROW_SUFFIXES else re.sub(rf"{word}|[\W\d_]", "", name)
            yield _SplitWord(split, (path.parent, suffix, rest))
    for depth in range(shared_depth, len(path.parts) - 1):
        if split := split_named(path.parts[depth]):
            yield _SplitWord(split, path.parts[:depth])
