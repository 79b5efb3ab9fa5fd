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
# An earlier run counts with a weight of up to 1, and the formula with this. So a run of a far smaller model,
# whose weight is lower still, says little about a large one.
_FORMULA_WEIGHT = 0.02
_OLDER = 0.7  # what is left of a run's weight after each later run
_OTHER_KIND = 0.1  # what is left of the weight of a run that was computed in another way


def remember(plan: Plan, tokens_per_second: float) -> None:
    run = {**_described(plan), "ratio": tokens_per_second / _by_formula(plan)}
    with suppress(OSError, UserError):  # the run itself is done, and this only helps the next
        runs = [*_earlier_runs(), run][-_KEPT_RUNS:]
        _path().parent.mkdir(parents=True, exist_ok=True)
        write_json(_path(), {"format_version": FORMAT_VERSION, "runs": runs})


def corrected(plan: Plan) -> Plan:
    """The plan with its speed scaled by a weighted geometric mean of the earlier runs' errors."""
    planned = _described(plan)
    weights, log_ratios = [], []
    with suppress(UserError, KeyError, TypeError, ValueError):
        newest_first = [run for run in reversed(_earlier_runs()) if run["device"] == planned["device"]]
        for age, run in enumerate(newest_first):
            distance = math.log(run["flops_per_token"] / planned["flops_per_token"])
            alike = math.exp(-(distance**2) / 2) * (1 if run["kind"] == planned["kind"] else _OTHER_KIND)
            log_ratios.append(math.log(run["ratio"]))
            weights.append(alike * max(_OLDER**age, _OTHER_KIND))
    if sum(weights) < _FORMULA_WEIGHT:
        return plan
    total = sum(weight * log_ratio for weight, log_ratio in zip(weights, log_ratios, strict=True))
    mean = total / (sum(weights) + _FORMULA_WEIGHT)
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
