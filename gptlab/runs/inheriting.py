"""The config of a run that goes on from another's: what is taken over, and what may change."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from gptlab.config.compose import TRAIN, Request, compose
from gptlab.config.options import flatten, keys, parse, show, unflatten
from gptlab.config.overrides import key_name
from gptlab.config.schema import (
    COMMAND_KEYS,
    FIXED_KEYS,
    HELD_SECTIONS,
    LENGTH_KEYS,
    ModelConfig,
    TrainConfig,
)
from gptlab.errors import UserError
from gptlab.runs.record import RunRecord
from gptlab.urls import redact

log = logging.getLogger(__name__)

_FOLLOWING_DROPOUT = ("model.attention_dropout", "model.token_noise")
_OF_TRAINING = ("model.dropout", *_FOLLOWING_DROPOUT, "model.quick_dropout", "model.bigram_start")
_SHAPE_KEYS = tuple(key for key, _ in keys(ModelConfig, "model.") if key not in _OF_TRAINING)
_NOT_IN_MODEL_FILES = ("model.tied", "model.norm_eps", "model.rope_theta", "model.quick_dropout")
_TOKENIZER_KEYS = ("data.tokenizer", "data.vocab_size")
_FIXED_KEYS = (*_SHAPE_KEYS, *_TOKENIZER_KEYS, *FIXED_KEYS)


def resumed_requests(
    request: Request[TrainConfig], record: RunRecord, name: str
) -> tuple[Request[TrainConfig], Request[TrainConfig]]:
    """What is now asked for, and the same with every choice of the run's first plan held fixed."""
    stored = flatten(asdict(TrainConfig())) | flatten(record.requested)
    settled = stored | flatten(record.settled) | _tokenizer_of(record)
    new = flatten(asdict(request.config))
    given = _keys_given(request, record.overrides)
    changes = {key: new[key] for key in given if redact(new[key]) != stored.get(key)}
    changes.pop("weights", None)  # that key only chose the run's first weights
    if record.base and changes.get("base"):  # the base may have moved, which `confirm_base` finds out
        del changes["base"]
        without_base = tuple(word for word in request.overrides if key_name(word) != "base")
        request = replace(request, overrides=without_base)
    changes |= _new_layout(request, new)
    if any(new[key] not in (None, settled[key]) for key in changes.keys() & LENGTH_KEYS):
        # A new length replaces all the limits, since one that is used up would end the extension at once.
        changes |= {
            key: new[key] if request.given(key) or key in request.unchosen_keys else None
            for key in LENGTH_KEYS
        }
        changes.setdefault("train.end_early", False)
        settled |= dict.fromkeys(LENGTH_KEYS) | {"train.end_early": changes["train.end_early"]}
    differing = {key: value for key, value in changes.items() if value not in ("auto", settled.get(key))}
    if "model.dropout" in differing:
        settled |= {key: stored[key] for key in _FOLLOWING_DROPOUT}
    fixed = differing.keys() & _FIXED_KEYS
    _refuse(fixed, settled, new, f"{name} cannot be resumed with", "Drop that, or start a new run")
    _announce(differing)

    asked = stored | {key: value for key, value in changes.items() if key not in _FIXED_KEYS}
    asked |= {key: new[key] for key in COMMAND_KEYS}
    if request.given("checkpoint.upload"):  # the new value has the credentials, which were not stored
        asked["checkpoint.upload"] = new["checkpoint.upload"]
    unchanged = settled.keys() - {*differing, *COMMAND_KEYS}
    held = {key: settled[key] for key in unchanged if key.partition(".")[0] in HELD_SECTIONS}
    overrides = (*_standing_overrides(record, request), *request.overrides)
    return (
        Request(parse(TrainConfig, unflatten(asked)), overrides),
        Request(parse(TrainConfig, unflatten(asked | held)), overrides),
    )


def _announce(changes: dict[str, Any]) -> None:
    """Say which changes affect what is learned."""
    of_training = (key for key in changes.keys() - COMMAND_KEYS if not key.startswith(("gpu.", "parallel.")))
    if words := [f"{key}={show(changes[key])}" for key in of_training]:
        log.info("Changed from here on: %s", redact(" ".join(sorted(words))))


def _standing_overrides(record: RunRecord, request: Request[TrainConfig]) -> list[str]:
    """The run's earlier overrides that the new ones do not replace. A new gpu file replaces every gpu key."""
    replaced = {*map(key_name, request.overrides), *COMMAND_KEYS}
    return [
        word
        for word in record.overrides
        if key_name(word) not in replaced and not (word.startswith("gpu.") and "gpu" in replaced)
    ]


def _new_layout(request: Request[TrainConfig], new: dict[str, Any]) -> dict[str, Any]:
    """A strategy that is named, or a single device, replaces the run's layout, and is not added to it."""
    is_named = any(map(request.given, ("parallel", "parallel.name", "parallel.tensor", "parallel.pipeline")))
    is_one_device = request.given("parallel.devices") and new["parallel.devices"] == 1
    if not (is_named or is_one_device):
        return {}
    return {f"parallel.{key}": new[f"parallel.{key}"] for key in ("name", "tensor", "pipeline", "zero_stage")}


def initialised_request(request: Request[TrainConfig], record: RunRecord, name: str) -> Request[TrainConfig]:
    """The request with the shape of the run whose weights it starts from."""
    defaults = flatten(asdict(TrainConfig()))
    source = defaults | flatten(record.settled) | _tokenizer_of(record)
    new = flatten(asdict(request.config))
    asked = {key: new[key] for key in _keys_given(request, ()) & {*_SHAPE_KEYS, *_TOKENIZER_KEYS}}
    original = defaults | flatten(record.requested)
    clashes = {key for key, value in asked.items() if value not in ("auto", source[key], original[key])}
    context = source["train.seq_len"]
    if source["model.arch"] == "gpt2" and new["train.seq_len"] != "auto" and new["train.seq_len"] > context:
        clashes.add("train.seq_len")  # the weights have no embeddings for further positions
    _refuse(clashes, source, new, f"The weights of init={name} do not suit", "Drop that")
    taken = {key: source[key] for key in _SHAPE_KEYS}
    if new["train.seq_len"] == "auto":
        taken["train.seq_len"] = context
    return replace(request, config=parse(TrainConfig, unflatten(new | taken)))


def _tokenizer_of(record: RunRecord) -> dict[str, Any]:
    return {"data.vocab_size": record.data.vocab_size}


def _keys_given(request: Request[TrainConfig], earlier_overrides: Sequence[str]) -> set[str]:
    """The keys that the command sets, directly or through a file."""
    named = set(map(key_name, request.overrides))
    new, defaults = flatten(asdict(request.config)), flatten(asdict(compose(TRAIN).config))
    changed = {key for key in new if new[key] != defaults.get(key)}

    by_file = {key for key in new if key.partition(".")[0] in named & {"gpu", "model", "optim"}}
    by_file -= set(_NOT_IN_MODEL_FILES) - changed
    by_file |= new.keys() & request.unchosen_keys
    if "experiment" in named:
        by_file |= changed
    if "data" in named:
        by_file |= {"data.name", "data.url", "data.sha256", "data.hub", "data.hub_config"}
        by_file |= {key for key in changed if key.startswith("data.")}
    # Naming the same files again does not undo the keys that were given beside them.
    if all(word in earlier_overrides for word in request.overrides if key_name(word) in TRAIN.groups):
        earlier = map(key_name, earlier_overrides)
        by_file -= {key for key in earlier if not (key.startswith("gpu.") and "gpu" in named)} - set(
            request.unchosen_keys
        )
    return (named & new.keys()) | by_file


def _refuse(keys: set[str], stored: dict[str, Any], new: dict[str, Any], opening: str, remedy: str) -> None:
    if keys:
        listed = ", ".join(f"{key}={show(new[key])} (it has {show(stored.get(key))})" for key in sorted(keys))
        raise UserError(f"{opening} {listed}. {remedy}.")
