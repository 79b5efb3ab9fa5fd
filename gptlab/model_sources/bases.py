"""What `base=` names: a model, a run, or an adapter that is to be continued."""

import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from gptlab.config.compose import Request
from gptlab.config.schema import LoraConfig, TrainConfig, Which
from gptlab.data.cache import build_once, cache_key, content_digest
from gptlab.errors import UserError, one_line
from gptlab.files import user_path
from gptlab.hf.adapters import add_adapters, lora_keys, merge_adapters
from gptlab.hf.base import Base, loading
from gptlab.hf.base_places import remember_place
from gptlab.hf.given_adapters import check_adapter, obstacles_to_continuing, vocab_size_for
from gptlab.hf.results import is_a_run, is_result_of, stored_base, write_adapter
from gptlab.hf.saving import write_model
from gptlab.hf.streaming import StoredModel
from gptlab.hf.weights import as_causal_lm, dequantized, load_weights, same_logits, some_ids
from gptlab.model_sources import source_for
from gptlab.runs.folder import RunFolder
from gptlab.runs.loading import StoredWeights
from gptlab.runs.record import BaseRecord
from gptlab.staging import write_errors

log = logging.getLogger(__name__)

_ADAPTER_FILE = "adapter_config.json"


def find_base(name: str, which: Which = "auto") -> Base:
    """A run's weights are first written out for transformers or peft, in the cache."""
    if not is_a_run(name):
        if which != "auto":
            raise UserError(
                f"weights={which} picks among a run's weights, and base={name} is no run. Drop it."
            )
        folder = user_path(name)
        return _with_adapter(name, folder) if (folder / _ADAPTER_FILE).is_file() else Base.open(name)
    run = RunFolder(user_path(name))
    record, weights = run.record(), StoredWeights(run, which)
    source, identity = source_for(record.config), f"{record.id} {weights.entry.step} {weights.entry.sha256}"
    if weights.checkpoint["gptlab"]["averaged"]:
        identity += " averaged"

    def write(folder: Path) -> None:
        with write_errors(folder):
            if source.has_adapter:
                write_adapter(run, which, folder)
            else:
                write_model(source.as_stock(run, weights), folder)
            if record.base and record.base.plain and record.base.template.startswith("a plain one"):
                (folder / "chat_template.jinja").unlink(missing_ok=True)  # which it never learned

    if source.has_adapter:
        folder = build_once("adapters", cache_key(identity), write)[0]
        return _with_adapter(name, folder, stored_base(record, run))
    return replace(Base.open(name, str(build_once("bases", cache_key(identity), write)[0])), copied=True)


def note_place(recorded: BaseRecord, name: str) -> None:
    """Remember that a run's base is now at `name`. A `name` that is another model is refused."""
    if recorded.digest is None and name in (recorded.name, recorded.place):
        return
    remember_place(recorded, find_base(name).place if is_a_run(name) else str(user_path(name)), name)


def may_be_copied(name: str) -> bool:
    return is_a_run(name) or (user_path(name) / _ADAPTER_FILE).is_file()


def base_to_tune(request: Request[TrainConfig]) -> Base:
    """An adapter goes on as it is. If the keys ask for another kind, it is merged into a copy of its base."""
    config = request.config
    base = find_base(config.base or "", config.weights)
    if not base.adapter:
        return base
    stored, asked = lora_keys(base.adapter), vars(config.lora)
    given = (key for key in asked if request.given(f"lora.{key}") or asked[key] != getattr(LoraConfig, key))
    obstacles = [f"lora.{key}" for key in given if asked[key] not in ("auto", "all", stored.get(key))]
    if config.finetune.method == "full":
        obstacles.append("finetune.method=full")
    obstacles = obstacles or obstacles_to_continuing(base)
    if obstacles:
        return merged_copy(config.base or "", base, obstacles)
    return replace(base, adapter=base.adapter | {"inference_mode": False})


def _with_adapter(name: str, folder: Path, base: Base | None = None) -> Base:
    with loading(f"the adapter in base={name}"):
        stored: dict[str, Any] = json.loads((folder / _ADAPTER_FILE).read_bytes())
        if not any(folder.glob("adapter_model.*")):
            raise FileNotFoundError("it has no adapter_model.safetensors")
    check_adapter(name, stored)
    named = stored.get("base_model_name_or_path")
    if not (base := base or _base_of_result(folder, named)):
        if not named:
            raise UserError(
                f"base={name} does not name its base. Add base_model_name_or_path to its {_ADAPTER_FILE}."
            )
        base = Base.open(
            named, revision=stored.get("revision"), key=f"the base of {name}, base_model_name_or_path"
        )
    base = replace(base, text_only=True, vocab_size=None, trained_tokens=(), experts_in_4_bits=True)
    base = replace(base, adapter=stored, adapter_place=str(folder.absolute()))
    return replace(base, vocab_size=vocab_size_for(base))


def _base_of_result(folder: Path, named: str | None) -> Base | None:
    """If the adapter is a run's result, that run knows more of the base than its place."""
    run = RunFolder(folder.resolve().parent)
    if not (run.has_begun and (record := run.record()).base and is_result_of(record, folder)):
        return None
    if named and named != record.base.place:
        with suppress(UserError):
            note_place(record.base, named)
    return stored_base(record, run)


def merged_copy(name: str, base: Base, obstacles: Sequence[str]) -> Base:
    """Merge a base's adapter into a copy in the cache, and check that it gives the logits that peft gives."""
    cause = " and ".join(obstacles)

    @torch.no_grad()
    def write(folder: Path) -> None:
        network = dequantized(load_weights(base, "lora", torch.float32, "cpu"), base, torch.float32)
        wrapper = add_adapters(network, replace(base, text_only=False), LoraConfig()).eval()
        ids = some_ids(base.sized_config.get_text_config().vocab_size)
        with loading(f"the adapter in base={name}"):
            expected = wrapper(input_ids=ids, use_cache=False).logits
        refusal = f"The adapter of {name} cannot go on with {cause}, and cannot be merged into its base"
        remedy = f"Fine-tune that base, with base={base.place}."
        try:
            network = as_causal_lm(merge_adapters(wrapper), base)
        except (RuntimeError, ValueError, NotImplementedError, AttributeError, TypeError) as error:
            raise UserError(f"{refusal}: {one_line(error).rstrip('.')}. {remedy}") from error
        network.generation_config = type(network.generation_config)(eos_token_id=base.end_tokens())
        with write_errors(folder):
            for part in (network, base.tokenizer()):
                part.save_pretrained(folder)
        actual = StoredModel(Base.open(name, str(folder))).streamed().logits(ids)
        if not same_logits(actual, expected):
            raise UserError(f"{refusal} without changing what it computes. {remedy}")

    files = sorted(Path(base.adapter_place or "").glob("adapter_*"))
    folder, _ = build_once("bases", cache_key(f"{content_digest(files)} {base.identity()}"), write)
    log.warning(
        "The adapter of %s cannot go on with %s. It is merged into a copy of its base, which the run keeps.",
        name,
        cause,
    )
    return replace(Base.open(name, str(folder)), copied=True)
