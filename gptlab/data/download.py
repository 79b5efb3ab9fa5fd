"""Fetch a named corpus once, and keep it only if its hash is right."""

import hashlib
import logging
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from gptlab.data.cache import cache_error, cache_folder
from gptlab.errors import UserError
from gptlab.files import atomic_write, file_sha256

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 30


class DownloadError(UserError):
    def __init__(self, url: str, cause: object) -> None:
        super().__init__(
            f"Cannot download {url}: {cause}. Try again, or fetch it yourself and give data.path."
        )


def download(url: str, sha256: str) -> Path:
    sha256 = sha256.lower()
    path = cache_folder("downloads") / f"{hashlib.sha256(sha256.encode()).hexdigest()[:24]}.txt"
    if path.is_file() and file_sha256(path) == sha256:
        return path
    log.info("Downloading %s", url)
    try:
        with urlopen(url, timeout=TIMEOUT_SECONDS) as response:
            content = response.read()
    except (OSError, HTTPException, ValueError) as error:
        raise DownloadError(url, getattr(error, "reason", error)) from error
    if (found := hashlib.sha256(content).hexdigest()) != sha256:
        raise DownloadError(url, f"its SHA-256 is {found}, not the expected {sha256}")
    try:
        with atomic_write(path) as file:
            file.write(content)
    except OSError as error:
        raise cache_error(error) from error
    return path
