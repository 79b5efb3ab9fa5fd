"""Bring the files of an earlier release's run up to today's, so that the run does what it did then."""

import copy
from contextlib import suppress
from pathlib import Path
from typing import Any

from gptlab.config.released import as_released
from gptlab.data.facts import FACTS, DataFacts
from gptlab.errors import UserError
from gptlab.files import read_versioned

# Preference tuning was the only kind of training with metrics before records stored them.
_PREFERENCE_METRICS: list[dict[str, Any]] = [
    {
        "name": "preference_accuracy",
        "label": "preference accuracy",
        "higher_is_better": True,
        "is_share": True,
        "verdict": "It has moved towards the better answer in $value of the $rows.",
        "floor": {
            "value": 0.6,
            "finding": "The preference is NOT learned: it is followed in only $value of the $rows.",
            "remedy": "Add rows that differ in one clear way, or train for longer.",
        },
    },
    {"name": "preference_margin", "label": "margin", "higher_is_better": True},
    {"name": "chosen_reward", "label": "chosen reward", "chart": "Rewards"},
    {"name": "rejected_reward", "label": "rejected reward", "chart": "Rewards"},
    {
        "name": "chosen_gain",
        "label": "chosen gain per token",
        "floor": {
            "value": -0.7,
            "finding": "The chosen answers' likelihood has collapsed ($value nats a token), so the model may "
            "write neither kind of answer.",
            "remedy": "Raise dpo.sft_weight, or lower optim.lr.",
        },
    },
]


def migrate_record(stored: dict[str, Any], folder: Path) -> dict[str, Any]:
    if stored["format_version"] == 1:
        stored = _from_format_1(stored, folder)
    configs = {key: as_released(stored[key]) for key in ("requested", "settled")}
    return stored | configs | {"metrics": stored_metrics(stored)}


def stored_metrics(stored: dict[str, Any]) -> list[dict[str, Any]]:
    """The `metrics` of a `run.json`, also of one that was written before it had them."""
    if "metrics" in stored:
        return stored["metrics"]
    if stored.get("data", {}).get("preferences"):
        return [metric | {"group": "preference"} for metric in _PREFERENCE_METRICS]
    return []


def migrate_summary(summary: dict[str, Any]) -> dict[str, Any]:
    """A verdict of format 1 came with no `val_match`. Long and preferred answers have none."""
    verdict = summary.get("verdict", {})
    held_out = None if "format_version" in verdict else verdict.get("held_out")
    if held_out and held_out["kind"] != "long" and "val_preference_accuracy" not in summary:
        return summary | {"val_match": held_out["match"]}
    return summary


def _from_format_1(stored: dict[str, Any], folder: Path) -> dict[str, Any]:
    stored = copy.deepcopy(stored)
    if stored["data"].keys() == {"vocab_size"}:  # a model that was imported for `init`
        stored["data"] = FACTS.dump(DataFacts.assumed(0, 0, stored["data"]["vocab_size"]))
    # A relative `out` says nothing of where the run lay.
    out = stored["settled"].get("out") or ""
    if Path(out).is_absolute():
        stored["home"] = out
    if stored.get("base"):  # a fine-tune ran with these values, whatever it was asked for
        for config in (stored["requested"], stored["settled"]):
            config["data"] |= {"drop_last": False, "preload": False, "workers": 0, "pin_memory": False}
        with suppress(UserError):
            stored["unstamped_result"] = "result" in read_versioned(folder / "summary.json", 1)
    return stored
