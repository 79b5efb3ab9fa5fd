"""gptlab knows a dump that it wrote, wherever it has been moved, by a checksum that ends its last line.

The checksum is spelled in spaces and tabs, which JSON ignores, so the rows are as they would be without it.
"""

import hashlib
import os
import re
from collections.abc import Iterable
from pathlib import Path

_BITS = 64
_SEALED_END = re.compile(rb"\}[ \t]{%d}\s*\Z" % _BITS)
_BLOCK_BYTES = 2**20


def write_sealed(path: Path, lines: Iterable[str]) -> int:
    """Write JSON objects, one to a line. Returns their number."""
    count, checksum = 0, hashlib.sha256()
    with path.open("wb") as file:
        for count, line in enumerate(lines, 1):
            content = (line if count == 1 else f"\n{line}").encode()
            checksum.update(content)
            file.write(content)
        file.write(_seal(checksum.digest()))
    return count


def has_seal(path: Path) -> bool:
    """Whether gptlab wrote the file, which may have been edited since."""
    with path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - 2 * _BITS))
        return bool(_SEALED_END.search(file.read()))


def is_unchanged(path: Path) -> bool:
    """Whether the file is, byte for byte, as gptlab wrote it."""
    if not has_seal(path):
        return False
    checksum, size = hashlib.sha256(), path.stat().st_size - _BITS - 1
    with path.open("rb") as file:
        while block := file.read(min(_BLOCK_BYTES, size - file.tell())):
            checksum.update(block)
        return file.read() == _seal(checksum.digest())


def _seal(digest: bytes) -> bytes:
    bits = "".join(f"{byte:08b}" for byte in digest)[:_BITS]
    return bits.replace("0", " ").replace("1", "\t").encode() + b"\n"
