"""From the `data` config to the places that hold the text: files, the Hub, a download or Python itself."""

import glob
import hashlib
import logging
import os
import re
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from http.client import HTTPException
from pathlib import Path
from typing import NamedTuple
from urllib.request import urlopen

import yaml

from gptlab.config.compose import CONF_DIR
from gptlab.config.options import parse
from gptlab.config.schema import DataConfig
from gptlab.data.cache import cache_folder, cache_key, writing_to_cache
from gptlab.data.readers import Row, numbered
from gptlab.data.readers.decoding import codec_named
from gptlab.data.readers.streams import Listing, list_files, several_places
from gptlab.errors import UserError, is_network_error, one_line
from gptlab.files import atomic_write, file_sha256, user_path, write_text

log = logging.getLogger(__name__)

DEFAULT_TOKENS = 1_000_000_000  # some data sets hold trillions
_MIX_ENTRY = re.compile(r"\s*(.+?):\s*(-?[\d.]+(?:e-?\d+)?)\s*(?:[,;]|$)", re.DOTALL)
_MIX_REMEDY = "Write each source with its weight, as in data.mix=books/:3,code/:1."
# Tests hold deliberately broken text, `encodings` is tables, and installed packages differ by user.
_SKIPPED_FOLDERS = {
    *("test", "tests", "idle_test", "lib2to3", "encodings", "pydoc_data", "site-packages", "dist-packages")
}


@dataclass(frozen=True)
class HubSet:
    """A Hugging Face data set, streamed: only as much is fetched as is read."""

    name: str  # on the Hub, or a folder laid out as there
    config: str | None
    split: str
    revision: str | None

    def rows(self) -> Iterator[Row]:
        try:
            import datasets

            datasets.disable_progress_bars()
            stream = datasets.load_dataset(
                self.name, self.config, split=self.split, revision=self.revision, streaming=True
            )
            yield from numbered(stream.decode(False) if stream.features else stream)
        except Exception as error:  # the library, the Hub's client and the network each have their own
            cause = one_line(error)[:300].rstrip(".")
            keys = (
                "the network" if is_network_error(error) else "data.hub, data.hub_config and data.hub_split"
            )
            raise UserError(
                f"Cannot stream the data set {self.name}: {cause}. Check {keys}, or download its files and "
                "give data.path."
            ) from error


@dataclass(frozen=True)
class Source:
    name: str
    origin: Listing | HubSet
    settings: DataConfig  # how it is read
    max_tokens: int | None = None
    weight: float = 1.0
    split: str | None = "train"  # which of the splits that its files name; None is all


@dataclass(frozen=True)
class Corpus:
    sources: tuple[Source, ...]
    validation: Source | None
    test: Source | None = None

    @property
    def name(self) -> str:
        return " and ".join(source.name for source in self.sources)

    def held_out(self, left_out: Sequence[Mapping[str, str]]) -> "HeldOut":
        """`left_out` has, for each source, the other splits that reading it met, with their first places."""
        data, places = self.sources[0].settings, [place for splits in left_out for place in splits.values()]
        notices = [f"Held out by name, and never trained on: {'; '.join(places)}."] if places else []
        met = list(zip(self.sources, left_out, strict=True))
        val, test = (
            [split_of(source, split) for source, splits in met if split in splits]
            for split in ("val", "test")
        )
        scored, unused = ([self.test], test) if self.test else (test, [])
        if self.validation:
            return HeldOut([self.validation], "data.val_path", notices, val + unused, scored)
        if len(val) < len(met) or data.val_fraction != "auto":
            return HeldOut([], "", notices, val + unused, scored)
        return HeldOut(val, "the validation split", notices, unused, scored)


def split_of(source: Source, split: str | None) -> Source:
    """If files are named for it, the others need not be read again."""
    origin = source.origin
    if isinstance(origin, Listing) and (files := [p for p in origin.files if origin.splits.get(p) == split]):
        origin = replace(origin, files=tuple(files))
    return replace(source, origin=origin, split=split, max_tokens=None)


class HeldOut(NamedTuple):
    sources: list[Source]  # to validate on; with none, a share of the training data is held out
    title: str
    notices: list[str]
    others: Sequence[Source] = ()  # the named splits that nothing is trained, validated or tested on
    test: Sequence[Source] = ()  # `data.test_path`, or else the test split that the data names


def find_corpus(data: DataConfig) -> Corpus:
    """The sources that `data` names, with their files listed but not yet read."""
    codec_named(data.encoding)
    validation = _held_out_source(data, "data.val_path", data.val_path)
    test = _held_out_source(data, "data.test_path", data.test_path)

    def for_training(source: Source) -> Source:
        return _without(_without(source, validation, "data.val_path"), test, "data.test_path")

    if data.mix is None:
        return Corpus((for_training(_source(data, "data.path")),), validation, test)
    if data.path is not None:
        raise UserError(f"data.path and data.mix cannot both be given. {_MIX_REMEDY}")
    weights = parse_mix(data.mix)
    sources = []
    for name, weight in weights:
        share = weight / sum(weight for _, weight in weights)
        budget = data.max_tokens and max(1, round(share * data.max_tokens))
        source = _source(_mixed(name, replace(data, max_tokens=budget)), "data.mix")
        sources.append(replace(for_training(source), weight=share))
    return Corpus(tuple(sources), validation, test)


def _held_out_source(data: DataConfig, key: str, path: str | None) -> Source | None:
    return None if path is None else Source(path, list_files(key, path), data, split=None)


def whole_source(data: DataConfig) -> Source:
    """All of `data.path`, whichever splits it names: what `evaluate` scores."""
    return replace(find_corpus(data).sources[0], split=None)


def _without(source: Source, held: Source | None, key: str) -> Source:
    """The source without the held-out files that `key` names, which may lie among the others."""
    if not (held and isinstance(held.origin, Listing) and isinstance(source.origin, Listing)):
        return source
    taken = {path.resolve() for path in held.origin.files}
    if not (files := tuple(path for path in source.origin.files if path.resolve() not in taken)):
        raise UserError(
            f"{key} is never trained on, and it holds all of {source.name}. Give other files to hold out, "
            f"or drop {key}."
        )
    return replace(source, origin=replace(source.origin, files=files))


def absolute_places(data: DataConfig) -> dict[str, str | None]:
    """The keys that hold paths, with values that mean the same in any working folder."""

    def anchored(value: str, *, surely_a_path: bool = False) -> str:
        if len(places := several_places(value)) > 1:
            return ",".join(anchored(place, surely_a_path=True) for place in places)
        path = user_path(value)
        return str(path.absolute()) if surely_a_path or path.exists() or glob.has_magic(value) else value

    return {
        "path": data.path and anchored(data.path, surely_a_path=True),
        "val_path": data.val_path and anchored(data.val_path, surely_a_path=True),
        "test_path": data.test_path and anchored(data.test_path, surely_a_path=True),
        "hub": data.hub and anchored(data.hub),
        "mix": data.mix and ",".join(f"{anchored(name)}:{weight!r}" for name, weight in parse_mix(data.mix)),
    }


def _source(data: DataConfig, key: str) -> Source:
    if data.path is not None:
        return Source(data.path, list_files(key, data.path), data, data.max_tokens)
    if data.hub:
        hub = HubSet(data.hub, data.hub_config, data.hub_split, data.hub_revision)
        return Source(data.hub, hub, data, data.max_tokens or DEFAULT_TOKENS)
    if data.url:
        if not data.sha256:
            raise UserError("data.url has no data.sha256 to check the download against. Give both.")
        listing = Listing((download(data.url, data.sha256),), alone=True)
        return Source(data.name, listing, data, data.max_tokens)
    if data.name != "python":
        raise UserError(f"The corpus {data.name} has no source. Give data.path, data.hub or data.url.")
    settings = replace(data, format="text", encoding="auto")
    return Source("Python's standard library", Listing(python_library()), settings, data.max_tokens)


def parse_mix(mix: str) -> list[tuple[str, float]]:
    weights: list[tuple[str, float]] = []
    position = 0
    while position < len(mix.rstrip()) or not weights:
        try:
            if not (entry := _MIX_ENTRY.match(mix, position)):
                raise ValueError(mix)
            weight = float(entry[2])
        except ValueError:
            raise UserError(f"Cannot read `{mix[position:]}` in data.mix. {_MIX_REMEDY}") from None
        if not 0 < weight < 1e15:
            raise UserError(f"The weight of {entry[1]} in data.mix is {entry[2]}. Give a number above 0.")
        weights.append((entry[1], weight))
        position = entry.end()
    return weights


def _mixed(name: str, data: DataConfig) -> DataConfig:
    """The config that would name this source alone: a path, else a named corpus, or `hub:NAME`."""
    data = replace(data, name="python", url=None, hub=None, hub_config=None)
    if name.startswith("hub:"):
        return replace(data, hub=name.removeprefix("hub:"))
    named = {path.stem: path for path in (CONF_DIR / "data").glob("*.yaml")}
    if name in named and not user_path(name).exists():
        values = yaml.safe_load(named[name].read_text(encoding="utf-8"))
        checked = parse(DataConfig, values, "data.")
        return replace(data, **{key: getattr(checked, key) for key in values})
    return replace(data, path=name)


class DownloadError(UserError):
    def __init__(self, url: str, cause: object) -> None:
        super().__init__(
            f"Cannot download {url}: {cause}. Try again, or fetch it yourself and give data.path."
        )


def download(url: str, sha256: str) -> Path:
    """Fetch a named corpus once, and keep it only if its hash is right."""
    sha256 = sha256.lower()
    path = cache_folder("downloads") / f"{cache_key(sha256)}.txt"
    if path.is_file() and file_sha256(path) == sha256:
        return path
    log.info("Downloading %s", url)
    try:
        with urlopen(url, timeout=30) as response:
            content = response.read()
    except (OSError, HTTPException, ValueError) as error:
        raise DownloadError(url, getattr(error, "reason", error)) from error
    if (found := hashlib.sha256(content).hexdigest()) != sha256:
        raise DownloadError(url, f"its SHA-256 is {found}, not the expected {sha256}")
    with writing_to_cache(), atomic_write(path) as file:
        file.write(content)
    return path


def python_library() -> tuple[Path, ...]:
    """The default corpus: the running interpreter's library and docs."""
    root = Path(sysconfig.get_path("stdlib"))
    files: list[Path] = []
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = [name for name in subfolders if name not in _SKIPPED_FOLDERS]
        files += [Path(folder, n) for n in names if n.endswith(".py") and not n.startswith("_sysconfigdata")]
    files = [path for path in files if path.is_file() and path.stat().st_size]
    if not files:
        raise UserError(f"This Python has no library sources in {root} to train on. Give data.path.")
    # In a fixed shuffled order, so that the part within data.max_tokens is like the rest.
    files.sort(key=lambda path: hashlib.sha256(os.fsencode(path.relative_to(root))).digest())
    return (*_python_docs(), *files)


def _python_docs() -> list[Path]:
    """The pages of `help()` as prose. Their module holds them as quoted strings."""
    try:
        from pydoc_data.topics import topics
    except ImportError:  # some distributions package them apart
        return []
    text = "\n\n".join(topics.values())
    path = cache_folder("python") / f"{cache_key(text)}.txt"
    with writing_to_cache():
        if not path.is_file():
            write_text(path, text)
    return [path]
