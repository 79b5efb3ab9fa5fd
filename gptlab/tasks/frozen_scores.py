"""The cache of what a frozen model computes, such as a reference's scores or a base's anchors."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from gptlab.data.cache import build_once, cache_folder, cache_key
from gptlab.files import check_version
from gptlab.parallel.group import ALONE, ProcessGroup

_FORMAT_VERSION = 1

Scores = dict[str, Any]  # tensors, in any plain containers


def cached_scores(
    section: str, file: str, identity: str, compute: Callable[[], Scores], group: ProcessGroup = ALONE
) -> Scores:
    """`identity` names all that the scores depend on. Every rank of the `group` takes part in `compute`."""
    key = cache_key(identity)

    def read(folder: Path) -> Scores:
        try:
            stored = torch.load(folder / file, weights_only=True)
        except Exception as error:  # whatever is wrong with it, it is made again
            raise ValueError(folder) from error
        check_version(stored, _FORMAT_VERSION, folder)
        return stored

    def store(scores: Callable[[], Scores]) -> Path:
        def write(folder: Path) -> None:
            torch.save({"format_version": _FORMAT_VERSION, **scores()}, folder / file)

        return build_once(section, key, write, check=read)[0]

    if group.size == 1:  # under the cache's lock, so that the jobs of a sweep compute them once
        return read(store(compute))
    cached = None
    if group.is_rank_zero:
        with suppress(OSError, ValueError):
            cached = read(cache_folder(section) / key)
    if (cached := group.broadcast(cached)) is not None:
        return cached
    computed = compute()
    if group.is_rank_zero:
        store(lambda: computed)
    return computed
