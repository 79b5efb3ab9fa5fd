"""Open a file, and unpack what it holds. Its first bytes say what it is, whatever its name."""

import bz2
import gzip
import io
import lzma
import re
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any

from gptlab.data.cache import cache_folder
from gptlab.data.readers.listing import is_hidden, sort_key
from gptlab.data.readers.reading import HIDDEN, Tally
from gptlab.errors import UserError
from gptlab.files import zstd_module

HEAD_BYTES = 2**20
MAX_WRAPPINGS = 5

_WRAPPER_SUFFIXES = re.compile(r"(\.(gz|gzip|xz|bz2|zst|zstd))+$")
_ZIP = (b"PK\x03\x04", b"PK\x05\x06")
# Office documents, e-books, Java archives and checkpoints are zip files too, but not of text.
_ZIPPED_DOCUMENT = re.compile(r"\[Content_Types\]\.xml|mimetype|META-INF/MANIFEST\.MF|[^/]+/data\.pkl")


@dataclass(frozen=True)
class Stream:
    name: str  # for messages: a path, and the member if it is in an archive
    head: bytes  # its first bytes, which `file` has yet to give
    file: IO[bytes]
    alone: bool


def suffix_of(name: str) -> str:
    """In lower case, and from before any compression's suffix."""
    return PurePosixPath(_WRAPPER_SUFFIXES.sub("", name.lower().replace("\\", "/"))).suffix


def open_streams(path: Path, file: IO[bytes], tally: Tally, *, alone: bool) -> Iterator[Stream]:
    """Each must be read before the next is asked for."""
    with _faults(str(path)):
        head = file.read(HEAD_BYTES)
        file.seek(0)
    return _unpack(Stream(str(path), head, file, alone), tally, 0)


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
    if opener := _decompressor(stream.head):
        inner = iter([_peek(stream.name, opener(stream.file), alone=stream.alone)])
    elif stream.head.startswith(_ZIP):
        inner = _zip_members(stream, tally)
    elif stream.head[257:265] in (b"ustar\x0000", b"ustar  \x00"):
        inner = _tar_members(stream, tally)
    else:
        yield stream
        return
    for member in inner:
        if member is stream:
            yield stream
        else:
            yield from _unpack(member, tally, depth + 1)


def _decompressor(head: bytes) -> Callable[[IO[bytes]], Any] | None:
    if head.startswith(b"\x1f\x8b"):
        return gzip.open
    if head.startswith(b"\xfd7zXZ\x00"):
        return lzma.open
    if re.match(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)", head):
        return bz2.open
    if re.match(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", head):  # the second is a skippable frame
        return _open_zstd
    return None


def _open_zstd(file: IO[bytes]) -> Any:
    zstd = zstd_module()
    # Large dumps are often made with --long=31, which the default limit refuses.
    return zstd.ZstdFile(file, options={zstd.DecompressionParameter.window_log_max: 31})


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
                    yield _peek(name, inner, alone=False)


def _tar_members(stream: Stream, tally: Tally) -> Iterator[Stream]:
    with _faults(stream.name), tarfile.open(fileobj=stream.file, mode="r|") as archive:
        for member in archive:
            if member.isfile() and (name := _visible(stream, member.name, tally)):
                yield _peek(name, archive.extractfile(member), alone=False)
        while stream.file.read(HEAD_BYTES):  # a compressed file's checksum is at its very end
            pass


def _visible(archive: Stream, member: str, tally: Tally) -> str | None:
    name = f"{archive.name}/{member}"
    if any(map(is_hidden, PurePosixPath(member).parts)):
        tally.skip(HIDDEN, name)
        return None
    return name


def _peek(name: str, file: Any, *, alone: bool) -> Stream:
    with _faults(name):
        head = file.read(HEAD_BYTES)
    return Stream(name, head, io.BufferedReader(_Rewound(name, head, file), 2**16), alone)


class _Rewound(io.RawIOBase):
    """A stream that cannot seek, with the bytes that were looked at put back."""

    def __init__(self, name: str, head: bytes, rest: IO[bytes]) -> None:
        self._name, self._head, self._rest = name, io.BytesIO(head), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with _faults(self._name):
            content = self._head.read(len(buffer)) or self._rest.read(len(buffer))
        buffer[: len(content)] = content
        return len(content)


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
