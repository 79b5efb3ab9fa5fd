"""Correct a plan's speed by how earlier runs on this machine compared with the formula.

Only the estimate that is shown changes. A plan's choices never depend on it, so a command repeats as it ran.
"""

import math
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from gptlab.errors import UserError
from gptlab.files import NewerFormat, read_versioned, write_json
from gptlab.places import cache_root
from gptlab.planning.settings import Plan

FORMAT_VERSION = 1
_KEPT_RUNS = 50
_FORMULA_WEIGHT = 0.02  # beside 1 for the same run, so that a far smaller model says little about a large one
_OLDER = 0.7  # what is left of a run's weight after each later one
_OTHER_KIND = 0.1  # and of one that was computed in another way


def remember(plan: Plan, tokens_per_second: float) -> None:
    run = {**_described(plan), "ratio": tokens_per_second / _by_formula(plan)}
    with suppress(OSError, UserError):  # the run itself is done, and this only helps the next
        runs = [*_earlier_runs(), run][-_KEPT_RUNS:]
        _path().parent.mkdir(parents=True, exist_ok=True)
        write_json(_path(), {"format_version": FORMAT_VERSION, "runs": runs})


def corrected(plan: Plan) -> Plan:
    ours, weights, ratios = _described(plan), [], []
    with suppress(UserError, KeyError, TypeError, ValueError):
        for age, run in enumerate(
            own for own in reversed(_earlier_runs()) if own["device"] == ours["device"]
        ):
            distance = math.log(run["flops_per_token"] / ours["flops_per_token"])
            alike = math.exp(-(distance**2) / 2) * (1 if run["kind"] == ours["kind"] else _OTHER_KIND)
            ratios.append(math.log(run["ratio"]))
            weights.append(alike * max(_OLDER**age, _OTHER_KIND))
    if sum(weights) < _FORMULA_WEIGHT:
        return plan
    mean = sum(w * ratio for w, ratio in zip(weights, ratios, strict=True)) / (sum(weights) + _FORMULA_WEIGHT)
    return replace(plan.at_rate(_by_formula(plan) * math.exp(mean)), earlier_runs=len(weights))


def _by_formula(plan: Plan) -> float:
    return plan.global_batch_size * plan.model.workload.mean_tokens / plan.step_time().seconds


def _described(plan: Plan) -> dict[str, Any]:
    hardware, run = plan.hardware, plan.execution
    return {
        "device": [hardware.name, hardware.cores if hardware.kind == "cpu" else 0, plan.layout.ranks],
        "kind": [
            plan.model.training_label,
            run.precision_name,
            bool(run.compile),
            run.cuda_graphs,
        ],
        "flops_per_token": plan.model.flops_per_token,
    }


def _earlier_runs() -> list[dict[str, Any]]:
    """A damaged file counts as none, and one from a newer gptlab is left alone."""
    try:
        return list(read_versioned(_path(), FORMAT_VERSION)["runs"])
    except NewerFormat:
        raise
    except (OSError, UserError, KeyError, TypeError, ValueError):
        return []


def _path() -> Path:
    return cache_root() / "speeds.json"
