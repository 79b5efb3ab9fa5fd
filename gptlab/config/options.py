"""Declare config keys as dataclass fields, and check plain values against them.

OmegaConf's structured configs cannot express `int | Literal["auto"]` or a range, so Hydra composes
plain values and `parse` turns them into frozen dataclasses.
"""

import dataclasses
import math
import re
import types
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from operator import ge, gt, le, lt
from typing import Any, Literal, TypeVar, Union, get_args, get_origin

from gptlab.config.foreign_keys import our_key_for
from gptlab.errors import UserError, did_you_mean
from gptlab.units import parse_duration

Auto = Literal["auto"]
T = TypeVar("T")

_LONGEST_DAYS = 3650


@dataclass(frozen=True)
class Rule:
    doc: str
    at_least: float | None = None
    at_most: float | None = None
    above: float | None = None
    below: float | None = None
    verbatim: bool = False  # a path or a text, taken from the shell with no parsing
    duration: bool = False
    among: Collection[str] = ()  # the words that it takes, where a program may add to them
    takes_several: bool = False  # with commas between them, so a job file's list is joined and not swept
    can_sweep: bool = True  # false if commas join its parts even under -m
    needs_trust: bool = False  # it runs code or uploads, so a job file that came with a run may not set it

    def allows(self, value: float) -> bool:
        limits = ((ge, self.at_least), (gt, self.above), (le, self.at_most), (lt, self.below))
        is_within = all(holds(value, limit) for holds, limit in limits if limit is not None)
        return abs(value) < math.inf and is_within


def option(default: Any, doc: str, *limits: Any, **rule: Any) -> Any:
    """As in `option(16, "The adapters' rank.", 1, 2**14)`, where both limits are allowed values."""
    return dataclasses.field(default=default, metadata={"rule": Rule(doc, *limits, **rule)})


def auto(doc: str, *limits: Any, **rule: Any) -> Any:
    """A key that the plan settles, unless it is given."""
    return option("auto", doc, *limits, **rule)


def open_section(doc: str) -> Any:
    """A section whose keys the user names."""
    return dataclasses.field(default_factory=dict, metadata={"rule": Rule(doc)})


def rule_of(field: dataclasses.Field[Any]) -> Rule:
    return field.metadata["rule"]


def keys(schema: Any, prefix: str = "") -> Iterator[tuple[str, dataclasses.Field[Any]]]:
    """Every key of a schema, by its dotted name."""
    for field in dataclasses.fields(schema):
        if dataclasses.is_dataclass(field.type):
            yield from keys(field.type, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field


def parse(schema: type[T], values: object, prefix: str = "") -> T:
    if not isinstance(values, Mapping):
        example = next(keys(schema, prefix))[0]
        raise UserError(f"{prefix[:-1]} is a section, not a value. Set one of its keys, such as {example}.")
    fields = {field.name: field for field in dataclasses.fields(schema)}  # type: ignore[arg-type]
    if "_target_" in fields:
        values = _with_arguments(values, fields, prefix)
    parsed = {}
    for name, value in values.items():
        if name not in fields:
            raise UserError(unknown_keys([f"{prefix}{name}"], [key for key, _ in keys(schema, prefix)]))
        kind: Any = fields[name].type
        if isinstance(kind, type) and dataclasses.is_dataclass(kind):
            parsed[name] = parse(kind, value, f"{prefix}{name}.")
        else:
            parsed[name] = _parse_value(prefix + name, fields[name], value)
    return schema(**parsed)


def _with_arguments(values: Mapping[str, Any], known: Collection[str], prefix: str) -> dict[str, Any]:
    """Beside a `_target_`, a key that the section does not know is an argument for that class."""
    target, stored = values.get("_target_"), values.get("arguments", {})
    if not isinstance(stored, Mapping):
        raise UserError(f"{prefix}arguments is not a value. Give each argument as in +{prefix}eps=1e-6.")
    arguments = {**stored, **{name: value for name, value in values.items() if name not in known}}
    if arguments and target is None:
        raise UserError(
            unknown_keys([f"{prefix}{name}" for name in arguments], [prefix + name for name in known])
        )
    if target is not None and not re.fullmatch(r"\w+(\.\w+)+", str(target)):
        raise UserError(f"{prefix}_target_={target} names no class. Write it as module.Class.")
    if twice := next((name for name in arguments if name in known), None):
        raise UserError(f"{prefix}arguments.{twice} has a key of its own. Give {prefix}{twice}.")
    return {name: value for name, value in values.items() if name in known} | {"arguments": arguments}


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value}
    return flat


def unflatten(flat: Mapping[str, Any]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, name = key.split(".")
        inner = values
        for section in sections:
            inner = inner.setdefault(section, {})
        inner[name] = value
    return values


def unknown_keys(unknown: Sequence[str], known: Collection[str]) -> str:
    """The message that refuses them, with the key that was probably meant for each."""
    lines = []
    for key in unknown:
        ours = our_key_for(key, known)
        lines.append(f"{key}. In gptlab that is {ours}." if ours else f"{key}.{did_you_mean(key, known)}")
    if len(lines) == 1:
        return f"Unknown key {lines[0]} `--cfg job` lists every key."
    return "\n  ".join([f"{len(lines)} keys are unknown. `--cfg job` lists every key.", *lines])


def show(value: object) -> str:
    """A value as it would be written on the command line."""
    if value is None:
        return "null"
    if isinstance(value, bool):
        return "true" if value else "false"
    return f"{value:g}" if isinstance(value, float) else str(value)


def describe(field: dataclasses.Field[Any]) -> str:
    """The values a key takes, in words."""
    rule = rule_of(field)
    if rule.duration:
        return f"a time such as 90s, 20m or 8h (at most {_LONGEST_DAYS}d)"
    limits = {"at least": rule.at_least, "above": rule.above, "at most": rule.at_most, "below": rule.below}
    bounds = " and ".join(f"{words} {limit:,}" for words, limit in limits.items() if limit is not None)
    bounds = f" ({bounds})" if bounds else ""
    names = {int: "a whole number" + bounds, float: "a number" + bounds, str: "text", type(None): "null"}
    names[dict] = "named entries"
    words: list[str] = []
    for kind in _alternatives(field.type):
        words += _words(kind, rule) or [names[kind]]
    return " or ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def choices(field: dataclasses.Field[Any]) -> list[str]:
    """The fixed words that a key takes, such as `auto` and `true`."""
    return [word for kind in _alternatives(field.type) for word in _words(kind, rule_of(field))]


def _words(kind: Any, rule: Rule) -> Collection[str]:
    if kind is bool:
        return "true", "false"
    return rule.among if kind is str else get_args(kind)


def _alternatives(kind: Any) -> tuple[Any, ...]:
    return get_args(kind) if get_origin(kind) in (Union, types.UnionType) else (kind,)


def _parse_value(key: str, field: dataclasses.Field[Any], value: Any) -> Any:
    rule = rule_of(field)
    kinds = _alternatives(field.type)
    if value is None and type(None) in kinds:
        return None
    if isinstance(value, Mapping) and dict in kinds:
        return dict(value)
    if rule.takes_several and isinstance(value, list) and all(isinstance(name, str | int) for name in value):
        return ",".join(map(str, value))
    if rule.duration:
        with suppress(ValueError):
            if 0 < parse_duration(value) <= _LONGEST_DAYS * 86400:
                return str(value)
    elif isinstance(value, bool):
        if bool in kinds:
            return value
    elif isinstance(value, str):
        words = [word for kind in kinds for word in get_args(kind) or rule.among]
        if (str in kinds and not rule.among) or value in words:
            return value
        if value.lower() in words:  # llama.cpp spells q4_k_m as Q4_K_M
            return value.lower()
    elif isinstance(value, int | float) and rule.allows(value):
        if float in kinds:
            return float(value)
        if int in kinds and value == int(value):
            return int(value)
    large = isinstance(value, int | float) and rule.at_most is not None and value > rule.at_most
    fault = "too large" if large else "not valid"
    raise UserError(f"{key}={show(value)} is {fault}. Give {describe(field)}.")
