"""The shapes of the stored values that reports show, so that a damaged value can be left out.

In a shape, `float` is any number, `[x]` is a list of x, a set has the allowed words, and `{str: x}` maps any
names to an x each. Any other dictionary has those keys, of which one that ends in `?` may be absent or null.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from hydra.errors import HydraException

from gptlab.config.overrides import unquote
from gptlab.runs.metrics import Metric

Shapes = dict[str, Any]

_OVERRIDE = "key=value"
OVERRIDES = [_OVERRIDE]
_NUMBERS: Shapes = dict.fromkeys(
    (
        *("val_loss", "train_loss", "val_bits_per_byte", "steps", "tokens"),
        *("tokens_per_second", "mfu", "peak_memory_bytes", "train_seconds", "wall_seconds"),
    ),
    float,
)
_SAMPLED_ANSWERS = [{"prompt": str, "text": str, "stop": str}]
SUMMARY: Shapes = {
    **_NUMBERS,
    **dict.fromkeys(("val_loss_before", "latest_val_loss", "epochs"), float),
    **dict.fromkeys(("val_match", "test_match", "forgetting"), float),
    **dict.fromkeys(("devices", "best_step", "result_step", "computed_tokens", "val_tokens"), int),
    **dict.fromkeys(("trial", "overfit", "averaged", "ended_early", "held_out"), bool),
    **dict.fromkeys(("status", "error", "advice", "suggestion", "sample", "mfu_against"), str),
    **dict.fromkeys(("result", "result_weights"), str),
    "time_split": {str: float},
    "teacher": {"name": str, "rows": int},
    "answers_before": _SAMPLED_ANSWERS,
    "answers": _SAMPLED_ANSWERS,
    "verdict": {"examples": int, "memorized": bool, "kind?": str},
    "fast_paths": {str: {"used": bool}},
    "profile": {
        "steps": int,
        "trace": str,
        "operators": [{"name": str, "calls": int, "seconds": float, "share": float}],
    },
}
_CONFUSIONS = [{"expected": str, "answer": str, "count": int}]
_JUDGED_ANSWER: Shapes = {
    **dict.fromkeys(("prompt", "expected", "answer", "base_answer", "stop", "base_stop"), str),
    "match": bool,
    "cut": bool,
    "wrong_fields?": [str],
    "passage_answer?": str,
}
# One side of a verdict: the rows that were trained on, held out, or kept for the test.
SIDE_IN_FORMAT_1: Shapes = {
    **dict.fromkeys(("match", "base_match", "overlap", "base_overlap?", "parses?", "base_parses?"), float),
    "kind": {"json", "labels", "short", "long", "facts"},
    "answers": [_JUDGED_ANSWER],
    "confusions?": _CONFUSIONS,
}
SIDE: Shapes = {
    **SIDE_IN_FORMAT_1,
    **dict.fromkeys(("count", "right", "total", "cut", "seen_in_training?"), int),
    "passage_match?": float,
    "fields?": {str: {"count": int, "right": int, "base_match": float, "confusions": _CONFUSIONS}},
}
PLAN: Shapes = {
    "model": {"n_layer": int, "d_model": int},
    "hardware": {"name": str},
    "length": {"max_steps?": int, "max_seconds?": float},
    "precision": str,
    "trial": bool,
    "warnings": [str],
    **dict.fromkeys(("parameters", "tokens_per_second", "memory_bytes"), float),
}
RECORD: Shapes = {
    "overrides": OVERRIDES,
    "requested": dict,
    "settled": dict,
    "decisions": [{"key": str, "value": object, "reason": str}],
    "data": {"tokenizer": str, "vocab_size": int, "examples?": int},
}
METRIC: Shapes = {
    **dict.fromkeys(("name", "label", "group", "chart?", "verdict?"), str),
    "is_share": bool,
    "higher_is_better?": bool,
    "is_objective?": bool,
    "floor?": {"value": float, "finding": str, "remedy": str},
}
ROW: Shapes = _NUMBERS | dict.fromkeys(("step", "seconds", "unix_time", "lr", "grad_norm"), float)
SAMPLE: Shapes = {"step": int, "text": str}
JOB: Shapes = {"overrides": OVERRIDES, "exit_status": int, "error": str}


def of_metrics(metrics: Sequence[Metric]) -> Shapes:
    keys = ((metric.train_key, metric.val_key, f"{metric.val_key}_before") for metric in metrics)
    return {key: float for of_metric in keys for key in of_metric}


def has_shape(value: Any, shape: Any) -> bool:
    if shape is float or shape is int:  # NaN fails the comparison, as does a number too large for an axis
        return type(value) in (int, shape) and abs(value) < 1e100
    if isinstance(shape, list):
        return isinstance(value, list) and all(has_shape(item, shape[0]) for item in value)
    if isinstance(shape, set):
        return isinstance(value, str) and value in shape
    if isinstance(shape, dict):
        return isinstance(value, dict) and _has_keys(value, shape)
    if shape == _OVERRIDE:
        with suppress(HydraException):
            return isinstance(value, str) and bool(unquote(value))
        return False
    return isinstance(value, shape)


def _has_keys(values: dict[str, Any], shapes: dict[Any, Any]) -> bool:
    if str in shapes:
        return all(has_shape(value, shapes[str]) for value in values.values())
    for marked_key, shape in shapes.items():
        key = marked_key.removesuffix("?")
        is_left_out = key != marked_key and values.get(key) is None
        if not (is_left_out or (key in values and has_shape(values[key], shape))):
            return False
    return True
