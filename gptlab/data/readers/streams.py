"""From a path to streams of bytes: list its files, and unpack each by what its first bytes say it is."""

import bz2
import glob
import gzip
import lzma
import re
import shutil
import tarfile
import tempfile
import unicodedata
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path, PurePath, PurePosixPath
from typing import IO, Any

from gptlab.data.cache import cache_folder
from gptlab.data.readers import HIDDEN, Stream, Tally, as_file
from gptlab.errors import UserError, did_you_mean
from gptlab.files import RUN_MARK, user_path, zstd_module
from gptlab.places import cache_root

_SYSTEM_NAMES = {"__macosx", "thumbs.db", "desktop.ini"}
HEAD_BYTES = 2**20
MAX_WRAPPINGS = 5
_WRAPPER_SUFFIXES = re.compile(r"(\.(gz|gzip|xz|bz2|zst|zstd))+$")
_MAGIC = ((rb"\x1f\x8b", gzip), (rb"\xfd7zXZ\x00", lzma), (rb"BZh[1-9](1AY&SY|\x17rE8P\x90)", bz2))
# Office documents, e-books, Java archives and checkpoints are zip files too, but not of text.
_ZIPPED_DOCUMENT = re.compile(r"\[Content_Types\]\.xml|mimetype|META-INF/MANIFEST\.MF|[^/]+/data\.pkl")


class MissingData(UserError):
    """Nothing is at the path."""


@dataclass(frozen=True)
class Listing:
    files: tuple[Path, ...]
    hidden: tuple[Path, ...] = ()
    alone: bool = False  # whether one file was named, which is part of the key in the cache


def is_hidden(name: str) -> bool:
    return (name.startswith((".", "~$")) and name not in (".", "..")) or name.lower() in _SYSTEM_NAMES


def list_files(key: str, value: str) -> Listing:
    """The files of a file, a folder or a glob, in an order that is the same on every machine."""
    if not value:
        raise UserError(f"{key} is empty. Give a file, a folder or a glob.")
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
        raise UserError(
            f"{key}={value} holds no files{' but hidden ones' if hidden else ''}. Check the path."
        )
    return Listing(tuple(sorted(files, key=sort_key)), tuple(hidden))


def sort_key(path: PurePath) -> tuple[list[str], str]:
    return [unicodedata.normalize("NFC", part) for part in path.parts], str(path)


def _matches(pattern: Path) -> list[Path]:
    # The folders that exist are no part of the pattern: "Books [old]/*.txt" means that folder.
    root = next(folder for folder in pattern.parents if folder.is_dir())
    names = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    return sorted(root / name for name in names)


def _walk(path: Path, hidden: list[Path], seen: set[Path]) -> Iterator[Path]:
    if path.is_file():
        yield path
    elif not path.is_dir():  # a pipe, or a link to nothing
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


def open_streams(path: Path, file: IO[bytes], tally: Tally) -> Iterator[Stream]:
    """Each must be read before the next is asked for."""
    with _faults(str(path)):
        head = file.read(HEAD_BYTES)
        file.seek(0)
    return _unpack(Stream(str(path), head, file), tally, 0)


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
        yield from [stream] if member is stream else _unpack(member, tally, depth + 1)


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
            yield stream
            return
        for member in sorted(archive.infolist(), key=lambda info: sort_key(PurePosixPath(info.filename))):
            if not member.is_dir() and (name := _visible(stream, member.filename, tally)):
                if member.flag_bits & 1:
                    raise UserError(f"{name} needs a password. Unpack the archive, and give the folder.")
                with archive.open(member) as inner:
                    yield _peek(name, inner)


def _tar_members(stream: Stream, tally: Tally) -> Iterator[Stream]:
    with _faults(stream.name), tarfile.open(fileobj=stream.file, mode="r|") as archive:
        for member in archive:
            if member.isfile() and (name := _visible(stream, member.name, tally)):
                yield _peek(name, archive.extractfile(member))
        while stream.file.read(HEAD_BYTES):  # a compressed file's checksum is at its very end
            pass


def _visible(archive: Stream, member: str, tally: Tally) -> str | None:
    name = f"{archive.name}/{member}"
    if any(map(is_hidden, PurePosixPath(member).parts)):
        tally.skip(HIDDEN, name)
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
