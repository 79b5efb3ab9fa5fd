"""From the `data` config to the places that hold the text."""

import glob
import re
from dataclasses import dataclass, replace

import yaml

from gptlab.config.compose import CONF_DIR
from gptlab.config.options import parse
from gptlab.config.schema import DataConfig
from gptlab.data.download import download
from gptlab.data.hub import DEFAULT_TOKENS, HubSet
from gptlab.data.python_corpus import python_library
from gptlab.data.readers.decoding import check_encoding
from gptlab.data.readers.listing import Listing, list_files
from gptlab.errors import UserError
from gptlab.files import user_path

_MIX_ENTRY = re.compile(r"\s*(.+?):\s*(-?[\d.]+(?:e-?\d+)?)\s*(?:[,;]|$)", re.DOTALL)
_MIX_REMEDY = "Write each source with its weight, as in data.mix=books/:3,code/:1."


@dataclass(frozen=True)
class Source:
    name: str
    origin: Listing | HubSet
    settings: DataConfig  # how it is read
    max_tokens: int | None = None
    weight: float = 1.0


@dataclass(frozen=True)
class Corpus:
    sources: tuple[Source, ...]
    validation: Source | None

    @property
    def name(self) -> str:
        return " and ".join(source.name for source in self.sources)


def find_corpus(data: DataConfig) -> Corpus:
    check_encoding(data.encoding)
    validation = None
    if data.val_path is not None:
        validation = Source(data.val_path, list_files("data.val_path", data.val_path), data)
    if data.mix is None:
        return Corpus((_source(data, "data.path"),), validation)
    if data.path is not None:
        raise UserError(f"data.path and data.mix cannot both be given. {_MIX_REMEDY}")
    weights = _parse_mix(data.mix)
    sources = []
    for name, weight in weights:
        share = weight / sum(weight for _, weight in weights)
        budget = data.max_tokens and max(1, round(share * data.max_tokens))
        sources.append(
            replace(_source(_mixed(name, replace(data, max_tokens=budget)), "data.mix"), weight=share)
        )
    return Corpus(tuple(sources), validation)


def absolute_places(data: DataConfig) -> dict[str, str | None]:
    """The keys that hold paths, with values that mean the same in any working folder."""

    def anchored(value: str, *, surely_a_path: bool = False) -> str:
        path = user_path(value)
        return str(path.absolute()) if surely_a_path or path.exists() or glob.has_magic(value) else value

    return {
        "path": data.path and anchored(data.path, surely_a_path=True),
        "val_path": data.val_path and anchored(data.val_path, surely_a_path=True),
        "hub": data.hub and anchored(data.hub),
        "mix": data.mix and ",".join(f"{anchored(name)}:{weight!r}" for name, weight in _parse_mix(data.mix)),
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
        return Source(
            data.name, Listing((download(data.url, data.sha256),), alone=True), data, data.max_tokens
        )
    if data.name != "python":
        raise UserError(f"The corpus {data.name} has no source. Give data.path, data.hub or data.url.")
    settings = replace(data, format="text", encoding="auto")
    return Source("Python's standard library", Listing(python_library()), settings, data.max_tokens)


def _parse_mix(mix: str) -> list[tuple[str, float]]:
    weights: list[tuple[str, float]] = []
    position = 0
    while position < len(mix.rstrip()) or not weights:
        try:
            entry = _MIX_ENTRY.match(mix, position)
            weight = float(entry[2]) if entry else None
        except ValueError:
            weight = None
        if entry is None or weight is None:
            raise UserError(f"Cannot read `{mix[position:]}` in data.mix. {_MIX_REMEDY}")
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
