"""From a file to streams of bytes: unpack it by what its first bytes say that it is."""

import bz2
import gzip
import lzma
import re
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import IO

from gptlab.data.cache import cache_folder
from gptlab.data.readers import HIDDEN, Stream, Tally, as_file
from gptlab.data.readers.file_names import (
    is_about_the_data,
    is_hidden,
    skip_about_file,
    sort_key,
    split_of_name,
    splits_by_name,
)
from gptlab.errors import UserError
from gptlab.files import zstd_module

HEAD_BYTES = 2**20
MAX_WRAPPINGS = 5
_MAGIC = ((rb"\x1f\x8b", gzip), (rb"\xfd7zXZ\x00", lzma), (rb"BZh[1-9](1AY&SY|\x17rE8P\x90)", bz2))
# Office documents, e-books, Java archives and checkpoints are zip files too, but their members are not texts.
_ZIPPED_DOCUMENT = re.compile(r"\[Content_Types\]\.xml|mimetype|META-INF/MANIFEST\.MF|[^/]+/data\.pkl")


def open_streams(path: Path, file: IO[bytes], tally: Tally, split: str | None = None) -> Iterator[Stream]:
    """The file itself, or each file that is packed in it. Each must be read before the next is asked for."""
    with _faults(str(path)):
        head = file.read(HEAD_BYTES)
        file.seek(0)
    return _unpack(Stream(str(path), head, file, split), tally, 0)


@contextmanager
def seekable(stream: Stream) -> Iterator[IO[bytes]]:
    """The stream's file, or a temporary copy if it cannot seek. Zip and Parquet are read from their end."""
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
        yield stream
        return
    for member in members:
        is_zipped_document = member.name == stream.name and not decompressed
        if is_zipped_document:
            yield member
        else:
            yield from _unpack(replace(member, split=stream.split or member.split), tally, depth + 1)


def _decompressed(stream: Stream) -> IO[bytes] | None:
    """A file of the stream's decompressed bytes, or None if it is not compressed."""
    if re.match(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", stream.head):  # the second is a skippable frame
        zstd = zstd_module()
        # Large dumps are often made with --long=31, which the default limit refuses.
        return zstd.ZstdFile(stream.file, options={zstd.DecompressionParameter.window_log_max: 31})
    return next((module.open(stream.file) for magic, module in _MAGIC if re.match(magic, stream.head)), None)


def _zip_members(stream: Stream, tally: Tally) -> Iterator[Stream]:
    """The archive's files. A zipped document is given whole, under its name."""
    with _faults(stream.name), seekable(stream) as file, zipfile.ZipFile(file) as archive:
        if any(map(_ZIPPED_DOCUMENT.fullmatch, archive.namelist())):
            yield replace(stream, file=file)
            return
        splits = splits_by_name([Path(name) for name in archive.namelist() if not name.endswith("/")])
        for member in sorted(archive.infolist(), key=lambda info: sort_key(PurePosixPath(info.filename))):
            if not member.is_dir() and (name := _member_name(stream, member.filename, tally)):
                if member.flag_bits & 1:  # encrypted
                    raise UserError(f"{name} needs a password. Unpack the archive, and give the folder.")
                with archive.open(member) as inner:
                    yield replace(_peek(name, inner), split=splits.get(Path(member.filename)))


def _tar_members(stream: Stream, tally: Tally) -> Iterator[Stream]:
    with _faults(stream.name), tarfile.open(fileobj=stream.file, mode="r|") as archive:
        for member in archive:
            file = archive.extractfile(member) if member.isfile() else None
            if file and (name := _member_name(stream, member.name, tally)):
                split = split_of_name(PurePosixPath(name).name)  # the other members' names are not known yet
                yield replace(_peek(name, file), split=split)
        while stream.file.read(HEAD_BYTES):  # a compressed file's checksum is at its very end
            pass


def _member_name(archive: Stream, member: str, tally: Tally) -> str | None:
    """The member's name for messages, or None if the member is skipped."""
    name, parts = f"{archive.name}/{member}", PurePosixPath(member).parts
    if any(map(is_hidden, parts)):
        tally.skip(HIDDEN, name)
        return None
    if len(parts) <= 2 and is_about_the_data(parts[-1]):
        skip_about_file(name, tally)
        return None
    return name


def _peek(name: str, file: IO[bytes]) -> Stream:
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
