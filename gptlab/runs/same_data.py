"""The tokens for a run that starts from another, or goes on: with its tokenizer, and checked against it."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from gptlab.config.options import parse
from gptlab.config.schema import DataConfig
from gptlab.data.cache import cache_folder
from gptlab.data.prepare import prepare
from gptlab.data.readers.listing import MissingData
from gptlab.data.tokenizer import Tokenizer, UnknownCharacters, load_tokenizer
from gptlab.data.tokens import DataFacts, PreparedData
from gptlab.errors import UserError
from gptlab.runs.start import Start

log = logging.getLogger(__name__)

Prepare = Callable[..., PreparedData]
_PLACE_KEYS = ("path", "val_path", "mix", "hub")
_COMPARED = {
    "documents": "documents",
    "characters": "characters",
    "train_tokens": "training tokens",
    "val_tokens": "validation tokens",
}


def data_for(start: Start, prepare: Prepare = prepare) -> PreparedData:
    config = start.request.config.data
    if start.run and start.record:
        return _same_as_before(
            config, start.record, load_tokenizer(start.run.vocabulary), prepare, str(start.run.path)
        )
    if start.source is None:
        return prepare(config)
    try:
        return prepare(config, tokenizer=load_tokenizer(start.source.vocabulary))
    except UnknownCharacters as error:
        raise UserError(
            f"The data has {error.listed}, which the char tokenizer of init={start.source.path} lacks. Take "
            "that out of the data, or start from a run with data.tokenizer=byte or bpe."
        ) from error


def _same_as_before(
    config: DataConfig, record: dict[str, Any], tokenizer: Tokenizer, prepare: Prepare, name: str
) -> PreparedData:
    before, stored = DataFacts.from_dict(record["data"]), record["requested"]["data"]
    refusals: list[UserError] = []
    for attempt in places_to_try(config, record):
        try:
            data = prepare(attempt, tokenizer=tokenizer)
            if not (changes := differences(before, data.facts)):
                return data
        except MissingData as error:
            refusals.append(error)
            continue
        except UnknownCharacters as error:
            changes = f"it now has {error.listed}"
        refusals.insert(0, changed_data(name, changes, "init"))
    if not isinstance(refusals[0], MissingData):
        raise refusals[0]
    if config == parse(DataConfig, stored):
        with suppress(OSError, ValueError, UserError):
            data = PreparedData.open(cache_folder("prepared") / record["data_cache"])
            if data.facts.fingerprint == before.fingerprint:
                log.warning("The run's text is no longer where it was, so its cached tokens are used.")
                return replace(data, facts=before)
    raise UserError(f"{refusals[0]} If the run's text has moved, give its new place as data.path.")


def places_to_try(config: DataConfig, record: dict[str, Any]) -> list[DataConfig]:
    """First where the files were, whatever the working folder is now; then by the path as it was typed."""
    stored = record["requested"]["data"]
    anchored = {key: record["data_places"][key] for key in _PLACE_KEYS if getattr(config, key) == stored[key]}
    return list(dict.fromkeys([replace(config, **anchored), config]))


def changed_data(run: str, changes: str, key: str) -> UserError:
    return UserError(
        f"The data has changed since {run} began: {changes}. Restore it, or start a new run from this one's "
        f"weights with {key}={run}."
    )


def differences(before: DataFacts, now: DataFacts) -> str:
    if before.fingerprint == now.fingerprint:
        weights = [[round(source.weight, 9) for source in facts.sources] for facts in (before, now)]
        return (
            ""
            if weights[0] == weights[1]
            else f"the weights of data.mix were {weights[0]} and are {weights[1]}"
        )
    changed = [
        f"{getattr(now, key):,} {words} where there were {getattr(before, key):,}"
        for key, words in _COMPARED.items()
        if getattr(now, key) != getattr(before, key)
    ]
    return (
        "it has " + ", ".join(changed)
        if changed
        else "it is as long as it was, but its text or its split differs"
    )
