"""Find the base that a run was tuned on, unchanged, where it was or where the user says that it has moved."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gptlab.data.cache import cache_folder, cache_key, writing_to_cache
from gptlab.errors import UserError
from gptlab.files import to_json, write_text
from gptlab.hf.base import Base, stored_config, weights_digest
from gptlab.runs.record import BaseRecord

_CACHED_SNAPSHOT = re.compile(r"/models--([^/]+?)--([^/]+)/snapshots/([0-9a-f]{40})$")


class HubName(NamedTuple):
    name: str
    revision: str | None


def hub_name(base: Base) -> HubName | None:
    """The base's name on the Hub. None for a local folder, unless that is in the Hub's cache."""
    if cached := _CACHED_SNAPSHOT.search(Path(base.place).as_posix()):
        return HubName(f"{cached[1]}/{cached[2]}", cached[3])
    return None if Path(base.place).is_absolute() else HubName(base.place, base.revision)


def open_recorded(recorded: BaseRecord, place: str) -> Base:
    """Open the base at `place`, where the run expects it, or else at a place that was remembered."""
    if difference := _difference(recorded, place):
        if not (moved := _remembered_place(recorded)):
            raise UserError(
                f"The run was tuned on {place}, {difference}. Restore it. If it is now elsewhere, add "
                "base=FOLDER to run=RUN or resume=RUN, which gptlab then remembers."
            )
        place = moved
    return Base.open(recorded.name, place, recorded.revision)


def remember_place(recorded: BaseRecord, place: str, name: str) -> None:
    """Note that the run's base is now at `place`, or refuse another model. `name` is as the user typed it."""
    if recorded.digest is None:
        raise UserError(
            f"The run was tuned on {recorded.place}, and loads it from the Hub. Drop base={name}."
        )
    if difference := _difference(recorded, place):
        raise UserError(
            f"The run was not tuned on base={name}, {difference}. Give the folder that was {recorded.place}, "
            "or drop base."
        )
    with writing_to_cache():
        write_text(_remembered_place_file(recorded), to_json(str(Path(place).absolute())))


def _remembered_place_file(recorded: BaseRecord) -> Path:
    return cache_folder("places") / cache_key(f"{recorded.digest} {recorded.config}")


def _remembered_place(recorded: BaseRecord) -> str | None:
    with suppress(OSError, ValueError, UserError):
        if not _difference(recorded, place := json.loads(_remembered_place_file(recorded).read_bytes())):
            return place
    return None


def _difference(recorded: BaseRecord, place: str) -> str | None:
    """How the model at `place` differs from the recorded one, as a clause to follow the place's name."""
    if (digest := weights_digest(place)) != recorded.digest:
        return "whose weights have changed" if digest else "which is gone or holds no weights"
    if recorded.config is None:  # a model on the Hub, or a run that kept only the weights' hash
        return None
    before, now = recorded.config, stored_config(place) or {}
    changes = [
        f"{key} was {to_json(before.get(key))} and is {to_json(now.get(key))}"
        for key in sorted(before.keys() | now.keys())
        if to_json(before.get(key)) != to_json(now.get(key))
    ]
    return f"whose config.json has changed ({'; '.join(changes)[:300]})" if changes else None
