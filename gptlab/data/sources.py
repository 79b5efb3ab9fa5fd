"""From the `data` config to the places that hold the text: files, the Hub, a download or Python itself."""

import glob
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import yaml

from gptlab.config.compose import CONF_DIR
from gptlab.config.options import parse
from gptlab.config.schema import DataConfig
from gptlab.data.corpora import download, python_library
from gptlab.data.readers import Row, numbered
from gptlab.data.readers.decoding import codec_named
from gptlab.data.readers.listing import Listing, list_files, several_places
from gptlab.errors import UserError, is_network_error, one_line
from gptlab.files import user_path

DEFAULT_TOKENS = 1_000_000_000  # where a Hub stream stops, since some hold trillions
_MIX_ENTRY = re.compile(r"\s*(?P<name>.+?):\s*(?P<weight>-?[\d.]+(?:e-?\d+)?)\s*(?:[,;]|$)", re.DOTALL)
_MIX_REMEDY = "Write each source with its weight, as in data.mix=books/:3,code/:1."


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
        except Exception as error:  # the library, the Hub's client and the network raise many kinds
            cause = one_line(error)[:300].rstrip(".")
            keys = "data.hub, data.hub_config and data.hub_split"
            if is_network_error(error):
                keys = "the network"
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
    split: str | None = "train"  # the one to read, of the splits that its files name; None reads all


@dataclass(frozen=True)
class Corpus:
    sources: tuple[Source, ...]
    validation: Source | None
    test: Source | None = None

    @property
    def name(self) -> str:
        return " and ".join(source.name for source in self.sources)

    def held_out(self, left_out: Sequence[Mapping[str, str]]) -> "HeldOut":
        """What is not trained on. `left_out` has, for each source, the other splits that reading it met."""
        data, places = self.sources[0].settings, [place for splits in left_out for place in splits.values()]
        notices = [f"Held out by name, and never trained on: {'; '.join(places)}."] if places else []
        sources_with_splits = list(zip(self.sources, left_out, strict=True))
        val = [split_of(source, "val") for source, splits in sources_with_splits if "val" in splits]
        test = [split_of(source, "test") for source, splits in sources_with_splits if "test" in splits]
        scored, unused = ([self.test], test) if self.test else (test, [])
        if self.validation:
            return HeldOut([self.validation], "data.val_path", notices, val + unused, scored)
        if len(val) < len(self.sources) or data.val_fraction != "auto":
            return HeldOut([], "", notices, val + unused, scored)
        return HeldOut(val, "the validation split", notices, unused, scored)


def split_of(source: Source, split: str | None) -> Source:
    """One split of a source. If files are named for that split, the others need not be read again."""
    origin = source.origin
    if isinstance(origin, Listing):
        named_files = tuple(path for path in origin.files if origin.splits.get(path) == split)
        origin = replace(origin, files=named_files or origin.files)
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
            weight = float(entry["weight"])
        except ValueError:
            raise UserError(f"Cannot read `{mix[position:]}` in data.mix. {_MIX_REMEDY}") from None
        name = entry["name"]
        if not 0 < weight < 1e15:
            raise UserError(f"The weight of {name} in data.mix is {entry['weight']}. Give a number above 0.")
        weights.append((name, weight))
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
