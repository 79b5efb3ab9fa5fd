"""From a path to streams of bytes: list its files, and unpack each by what its first bytes say it is."""

import bz2
import glob
import gzip
import lzma
import os
import re
import shutil
import tarfile
import tempfile
import unicodedata
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import chain, takewhile
from pathlib import Path, PurePath, PurePosixPath
from typing import IO, Any

from gptlab.data.cache import cache_folder
from gptlab.data.readers import ABOUT, HIDDEN, Stream, Tally, as_file, split_named
from gptlab.data.seal import has_seal
from gptlab.errors import UserError, did_you_mean
from gptlab.files import RUN_MARK, user_path, zstd_module
from gptlab.places import cache_root

_SYSTEM_NAMES = {"__macosx", "thumbs.db", "desktop.ini"}
HEAD_BYTES = 2**20
MAX_WRAPPINGS = 5
_WRAPPER_SUFFIXES = re.compile(r"(\.(gz|gzip|xz|bz2|zst|zstd))+$")
_MAGIC = ((rb"\x1f\x8b", gzip), (rb"\xfd7zXZ\x00", lzma), (rb"BZh[1-9](1AY&SY|\x17rE8P\x90)", bz2))
# Office documents, e-books, Java archives and checkpoints are zip files too, but their members are not texts.
_ZIPPED_DOCUMENT = re.compile(r"\[Content_Types\]\.xml|mimetype|META-INF/MANIFEST\.MF|[^/]+/data\.pkl")

_ROW_SUFFIXES = (
    *(".jsonl", ".ndjson", ".jsonlines", ".json", ".csv", ".tsv"),
    *(".parquet", ".arrow", ".feather", ".xlsx", ".ods"),
)
_SPLIT_SUFFIXES = (*_ROW_SUFFIXES, ".txt", ".raw", ".tokens", "")  # test.py is no split
_ABOUT = re.compile(
    r"((?i:read_?me|licen[cs]e|copying)|(README|LICEN[CS]E)[-_.][\w.-]+?)(?i:\.(md|markdown|txt|rst))?"
    r"|dataset_(infos?|dict)\.json|CITATION\.cff"
    r"|state\.json|cache-\w+\.arrow"  # which `datasets` keeps beside a saved data set
)


class MissingData(UserError):
    """Nothing is at the path."""


@dataclass(frozen=True)
class Listing:
    files: tuple[Path, ...]
    hidden: tuple[Path, ...] = ()
    alone: bool = False  # whether one file was named, which is part of the key in the cache
    about: tuple[Path, ...] = ()  # READMEs and licences, which are not read
    splits: dict[Path, str] = field(default_factory=dict)  # of the files whose names give them one


def is_hidden(name: str) -> bool:
    return (name.startswith((".", "~$")) and name not in (".", "..")) or name.lower() in _SYSTEM_NAMES


def list_files(key: str, value: str) -> Listing:
    """The files of a file, a folder or a glob, in an order that is the same on every machine."""
    if not value:
        raise UserError(f"{key} is empty. Give a file, a folder or a glob.")
    if len(places := several_places(value)) > 1:
        listings = [list_files(key, place) for place in places]
        named, hidden_ones, about = (
            tuple(dict.fromkeys(path for listing in listings for path in getattr(listing, part)))
            for part in ("files", "hidden", "about")
        )
        splits = _splits(named)
        for listing in listings:
            splits |= listing.splits
        return Listing(named, hidden_ones, about=about, splits=splits)
    path = user_path(value)
    try:
        # What exists is taken by its name, even if that has brackets or a star in it.
        if path.is_file():
            return Listing((path,), alone=True)
        if path.exists() and not path.is_dir():
            raise UserError(f"{key}={value} is a pipe or a device. Save the text to a file, and give that.")
        found = [path] if path.is_dir() else _matches(path)
        if not found and glob.has_magic(value):
            raise MissingData(
                f"{key}={value} matches no file. Check the pattern; ** reaches into subfolders."
            )
        if not found:
            hint = did_you_mean(path.name, (sibling.name for sibling in path.parent.glob("*")))
            raise MissingData(
                f"{key}={value} does not exist (looked for {path.absolute()}).{hint} Check the path."
            )
        hidden: list[Path] = []
        seen: set[Path] = set()
        files = {file for match in found for file in _walk(match, hidden, seen)}
    except OSError as error:
        where = error.filename or value
        raise UserError(f"Cannot read {where}: {error.strerror}. Check {key} and its rights.") from error
    if not files:
        others = " but hidden ones, runs and dumps" if hidden else ""
        raise UserError(f"{key}={value} holds no files{others}. Check the path.")
    ordered = sorted(files, key=sort_key)
    # In a tree of pages or of code, a README further down is a text like any other.
    folders = {min(ordered, key=lambda file: len(file.parts)).parent if not path.is_dir() else path}
    folders |= {file.parent for file in ordered if suffix_of(file.name) in _ROW_SUFFIXES}
    about = tuple(file for file in ordered if _ABOUT.fullmatch(file.name) and file.parent in folders)
    about = about if len(about) < len(ordered) else ()
    kept = tuple(file for file in ordered if file not in about)
    return Listing(kept, tuple(hidden), about=about, splits=_splits(kept))


def several_places(value: str) -> list[str]:
    """The places in `a.jsonl,b.jsonl`, if it is no name itself and the first of them exists."""
    places = [part.strip(" '\"") for part in re.split("[,;]", value.removeprefix("[").removesuffix("]"))]
    places = list(filter(None, places))
    if len(places) < 2 or os.path.lexists(user_path(value)):
        return [value]
    first = user_path(places[0])
    return places if os.path.lexists(first) or (glob.has_magic(places[0]) and _matches(first)) else [value]


def _splits(paths: Sequence[Path]) -> dict[Path, str]:
    """`test.jsonl` is a split anywhere; `test.txt`, `qa_test.csv` and `test/` only beside their `train`."""
    levels = zip(*(path.parts[:-1] for path in paths), strict=False)
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    found = {
        path: list(_split_words(path, shared)) for path in paths if suffix_of(path.name) in _SPLIT_SUFFIXES
    }
    trained = {spot for words in found.values() for split, spot in words if split == "train"}
    splits = {
        path: _plain_split(path.name) or next((split for split, spot in words if spot in trained), None)
        for path, words in found.items()
    }
    return {path: split for path, split in splits.items() if split}


def _split_words(path: Path, shared: int) -> Iterator[tuple[str, object]]:
    """The splits that its name's words and its folders below the `shared` ones name, each with its spot."""
    for word in re.findall("[a-z]+", path.name.lower()):
        if split := split_named(word):
            # Texts have titles, so theirs must be alike but for that word.
            suffix = suffix_of(path.name)
            rest = "" if suffix in _ROW_SUFFIXES else re.sub(rf"{word}|[\W\d_]", "", path.name.lower())
            yield split, (path.parent, suffix, rest)
    for depth in range(shared, len(path.parts) - 1):
        if split := split_named(path.parts[depth]):
            yield split, path.parts[:depth]


def _plain_split(name: str) -> str | None:
    """As in `valid.jsonl.gz` and `test-00000-of-00001.parquet`."""
    found = re.match(r"([a-z]+)([-_.]?\d+(-of-\d+[-\w]*)?)?\.", name.lower())
    return split_named(found[1]) if found and suffix_of(name) in _ROW_SUFFIXES else None


def pass_over(name: str, tally: Tally) -> None:
    tally.skip_file(ABOUT, name, f"{name} is about the data, and no part of it. To train on it, rename it.")


def sort_key(path: PurePath) -> tuple[list[str], str]:
    return [unicodedata.normalize("NFC", part) for part in path.parts], str(path)


def _matches(pattern: Path) -> list[Path]:
    # The folders that exist are no part of the pattern: "Books [old]/*.txt" means that folder.
    root = next(folder for folder in pattern.parents if folder.is_dir())
    names = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    in_a_run = cache(lambda folder: _is_ours(root / folder))
    # A pattern passes over runs, as a folder does. The last of the parents is `root` itself.
    return sorted(
        root / name for name in names if not any(map(in_a_run, [Path(name), *Path(name).parents][:-1]))
    )


def _walk(path: Path, hidden: list[Path], seen: set[Path]) -> Iterator[Path]:
    if path.is_file() and not has_seal(path):
        yield path
    elif not path.is_dir():  # a dump, a pipe, or a link to nothing
        hidden.append(path)
    elif (real := path.resolve()) not in seen:  # links can form a loop
        seen.add(real)
        for child in sorted(path.iterdir()):
            if is_hidden(child.name) or (child.is_dir() and _is_ours(child)):
                hidden.append(child)
            else:
                yield from _walk(child, hidden, seen)


def _is_ours(folder: Path) -> bool:
    """Runs and the cache may lie among the texts, and must not become part of the next run's data."""
    return (folder / RUN_MARK).exists() or folder.resolve() == cache_root().resolve()


def suffix_of(name: str) -> str:
    """In lower case, and from before any compression's suffix."""
    return PurePosixPath(_WRAPPER_SUFFIXES.sub("", name.lower().replace("\\", "/"))).suffix


def open_streams(path: Path, file: IO[bytes], tally: Tally, split: str | None = None) -> Iterator[Stream]:
    """Each must be read before the next is asked for."""
    with _faults(str(path)):
        head = file.read(HEAD_BYTES)
        file.seek(0)
    return _unpack(Stream(str(path), head, file, split), tally, 0)


@contextmanager
def seekable(stream: Stream) -> Iterator[IO[bytes]]:
    """Zip and Parquet files are read from their end."""
    if stream.file.seekable():
        yield stream.file
        return
    with tempfile.TemporaryFile(dir=cache_folder("unpacked")) as copy:
        shutil.copyfileobj(stream.file, copy)
        copy.seek(0)
        yield copy


def _unpack(stream: Stream, tally: Tally, depth: int) -> Iterator[Stream]:
    if depth > MAX_WRAPPINGS:
        raise UserError(f"{stream.name} is packed more than {MAX_WRAPPINGS} times over. Unpack it first.")
    if decompressed := _decompressed(stream):
        members = iter([_peek(stream.name, decompressed)])
    elif stream.head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        members = _zip_members(stream, tally)
    elif stream.head[257:265] in (b"ustar\x0000", b"ustar  \x00"):
        members = _tar_members(stream, tally)
    else:
        members = iter([stream])
    for member in members:
        if member.name == stream.name and not decompressed:
            yield member
        else:
            yield from _unpack(replace(member, split=stream.split or member.split), tally, depth + 1)


def _decompressed(stream: Stream) -> Any:
    """None if it is not compressed."""
    if re.match(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", stream.head):  # the second is a skippable frame
        zstd = zstd_module()
        # Large dumps are often made with --long=31, which the default limit refuses.
        return zstd.ZstdFile(stream.file, options={zstd.DecompressionParameter.window_log_max: 31})
    return next((kind.open(stream.file) for magic, kind in _MAGIC if re.match(magic, stream.head)), None)


def _zip_members(stream: Stream, tally: Tally) -> Iterator[Stream]:
    with _faults(stream.name), seekable(stream) as file, zipfile.ZipFile(file) as archive:
        if any(map(_ZIPPED_DOCUMENT.fullmatch, archive.namelist())):
            yield replace(stream, file=file)
            return
        splits = _splits([Path(name) for name in archive.namelist() if not name.endswith("/")])
        for member in sorted(archive.infolist(), key=lambda info: sort_key(PurePosixPath(info.filename))):
            if not member.is_dir() and (name := _visible(stream, member.filename, tally)):
                if member.flag_bits & 1:
                    raise UserError(f"{name} needs a password. Unpack the archive, and give the folder.")
                with archive.open(member) as inner:
                    yield replace(_peek(name, inner), split=splits.get(Path(member.filename)))


def _tar_members(stream: Stream, tally: Tally) -> Iterator[Stream]:
    with _faults(stream.name), tarfile.open(fileobj=stream.file, mode="r|") as archive:
        for member in archive:
            if member.isfile() and (name := _visible(stream, member.name, tally)):
                split = _plain_split(PurePosixPath(name).name)  # its other members are yet to come
                yield replace(_peek(name, archive.extractfile(member)), split=split)
        while stream.file.read(HEAD_BYTES):  # a compressed file's checksum is at its very end
            pass


def _visible(archive: Stream, member: str, tally: Tally) -> str | None:
    name = f"{archive.name}/{member}"
    if any(map(is_hidden, PurePosixPath(member).parts)):
        tally.skip(HIDDEN, name)
        return None
    if len(parts := PurePosixPath(member).parts) <= 2 and _ABOUT.fullmatch(parts[-1]):
        pass_over(name, tally)
        return None
    return name


def _peek(name: str, file: Any) -> Stream:
    """A stream that cannot seek, with the bytes that were looked at put back."""

    def read() -> bytes:
        with _faults(name):
            return file.read(HEAD_BYTES)

    head = read()
    return Stream(name, head, as_file(chain([head], iter(read, b""))))


@contextmanager
def _faults(name: str) -> Iterator[None]:
    known = (OSError, EOFError, NotImplementedError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)
    try:
        yield
    except Exception as error:
        # ZstdError is matched by name, since its module is imported only when a file needs it.
        if not isinstance(error, (*known, tarfile.TarError)) and type(error).__name__ != "ZstdError":
            raise
        cause = str(getattr(error, "strerror", None) or error).rstrip(".")
        raise UserError(
            f"{name} is damaged or cut short ({cause}). Copy or download it again, or unpack it yourself."
        ) from error
