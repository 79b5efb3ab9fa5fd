"""All that a run has written so far, whether it has ended, goes on or crashed. Nothing here imports torch."""

import logging
import os
import shlex
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from hydra.errors import HydraException

from gptlab.config.compose import CONF_DIR, Verb, compose
from gptlab.config.options import flatten, show
from gptlab.config.overrides import key_name, unquote
from gptlab.config.released import as_released
from gptlab.config.schema import COMMAND_KEYS
from gptlab.errors import UserError
from gptlab.files import NewerFormat, read_versioned
from gptlab.runs.folder import FORMAT_VERSION, RunFolder
from gptlab.runs.journal import read_rows
from gptlab.runs.metrics import METRIC, Metric
from gptlab.runs.migrations import stored_metrics
from gptlab.runs.record import FORMAT_VERSION as RECORD_VERSION
from gptlab.runs.record import RECORD_FILE

log = logging.getLogger(__name__)

# Left to `auto`, these would follow the device, and with them what is learned.
_SIZED_TO_THE_DEVICE = ("model.n_layer", "model.d_model")

# The shapes of the stored values that are shown. `float` is any number, `[x]` a list of x, `{str: x}` names
# with an x each, and any other dictionary has those keys.
OVERRIDES = ["key=value"]
_COSTS = ("tokens_per_second", "peak_memory_bytes", "train_seconds")
MEASURES = ("val_loss", "train_loss", "steps", "tokens", *_COSTS)
_NUMBERS = dict.fromkeys((*MEASURES, "val_bits_per_byte", "wall_seconds", "mfu"), float)
_ANSWERS = [{"prompt": str, "text": str, "stop": str}]
_ANSWERED = dict.fromkeys(("prompt", "expected", "answer", "base_answer", "stop", "base_stop"), str)
_JUDGED: dict[str, Any] = dict.fromkeys(("match", "base_match", "overlap"), float)
_JUDGED |= {"kind": str, "answers": [_ANSWERED | {"match": bool, "cut": bool}]}
_OPERATORS = [{"name": str, "calls": int, "seconds": float, "share": float}]
_SUMMARY = {
    **dict.fromkeys(("status", "error", "advice", "sample", "mfu_against", "result", "result_weights"), str),
    **_NUMBERS,
    **{"val_loss_before": float, "devices": int, "best_step": int, "trial": bool, "time_split": {str: float}},
    **{"computed_tokens": int, "answers_before": _ANSWERS, "answers": _ANSWERS},
    **dict.fromkeys(("overfit", "averaged", "ended_early"), bool),
    **{"result_step": int, "val_tokens": int, "latest_val_loss": float, "epochs": float, "suggestion": str},
    **{"forgetting": float, "held_out": bool, "verdict": {"examples": int, "memorized": bool}},
    "fast_paths": {str: {"used": bool}},
    "profile": {"steps": int, "trace": str, "operators": _OPERATORS},
}
_PLAN = {
    **{"model": {"n_layer": int, "d_model": int}, "hardware": {"name": str}, "precision": str, "trial": bool},
    **{"parameters": float, "tokens_per_second": float, "memory_bytes": float, "warnings": [str]},
}
_RECORD = {
    **{"overrides": OVERRIDES, "requested": dict, "settled": dict},
    "decisions": [{"key": str, "value": object, "reason": str}],
    "data": {"tokenizer": str, "vocab_size": int},
}
_METRIC = {"name": str, "label": str, "is_share": bool, "group": str}
_FLOOR = {"value": float, "finding": str, "remedy": str}
_ROW = _NUMBERS | dict.fromkeys(("step", "seconds", "unix_time", "lr", "grad_norm"), float)
_SAMPLE = {"step": int, "text": str}


def _has_shape(value: Any, shape: Any) -> bool:
    if shape is float or shape is int:  # NaN fails the comparison, and so does what no axis could hold
        return type(value) in (int, shape) and abs(value) < 1e100
    if isinstance(shape, list):
        return isinstance(value, list) and all(_has_shape(item, shape[0]) for item in value)
    if isinstance(shape, dict) and isinstance(value, dict):
        each = dict.fromkeys(value, shape[str]) if str in shape else shape
        return all(key in value and _has_shape(value[key], own) for key, own in each.items())
    if isinstance(shape, str) and isinstance(value, str):  # an override
        with suppress(HydraException):
            return bool(unquote(value))
    return isinstance(shape, type) and isinstance(value, shape)


def _is_sound(metric: Metric) -> bool:
    stored = METRIC.dump(metric)
    optional = {"higher_is_better": bool, "chart": str, "verdict": str, "floor": _FLOOR}
    return _has_shape(
        stored, _METRIC | {key: shape for key, shape in optional.items() if stored[key] is not None}
    )


def _metric_shapes(metrics: Sequence[Metric]) -> dict[str, Any]:
    return {key: float for metric in metrics for key in (metric.train_key, metric.val_key)}


class Damage:
    """Reads stored files for display. It keeps what is sound, and notes what is not."""

    def __init__(self) -> None:
        self.notes: dict[Path, list[str]] = {}

    def note(self, path: Path, fault: str) -> None:
        if fault not in (faults := self.notes.setdefault(path, [])):
            faults.append(fault)

    def sound(
        self, path: Path, values: dict[str, Any], shapes: dict[str, Any], needed: Iterable[str]
    ) -> dict[str, Any]:
        """The values that are not null and not of a wrong shape."""
        kept = {key: value for key, value in values.items() if value is not None}
        if wrong := [key for key in shapes if key in kept and not _has_shape(kept[key], shapes[key])]:
            self.note(path, f"has a wrong value for {', '.join(wrong)}")
        if missing := [key for key in needed if key not in kept]:
            self.note(path, f"lacks {', '.join(missing)}")
        return {key: value for key, value in kept.items() if key not in wrong}

    def read(self, path: Path, shapes: dict[str, Any], needed: Iterable[str] | None = None) -> dict[str, Any]:
        try:
            values = read_versioned(path, RECORD_VERSION if path.name == RECORD_FILE else FORMAT_VERSION)
        except NewerFormat:
            raise
        except (UserError, RecursionError):
            self.note(path, "is damaged or unreadable" if os.path.lexists(path) else "is missing")
            return {}
        return self.sound(path, values, shapes, shapes if needed is None else needed)

    def rows(self, path: Path, shapes: dict[str, Any], needed: tuple[str, ...]) -> list[dict[str, Any]]:
        try:
            rows = [self.sound(path, row, shapes, needed) for row in read_rows(path)]
        except (OSError, RecursionError):
            self.note(path, "is damaged or unreadable")
            return []
        return [row for row in rows if all(key in row for key in needed)]

    def metrics(self, run: RunFolder) -> list[Metric]:
        """Those of the run's task."""
        path = run.path / RECORD_FILE
        if not run.has_begun:
            return []
        with suppress(TypeError, AttributeError):
            metrics = [METRIC.load(stored) for stored in stored_metrics(self.read(path, {}))]
            if all(map(_is_sound, metrics)):
                return metrics
        self.note(path, "has a wrong value for metrics")
        return []

    def summary(self, run: RunFolder, values: dict[str, Any] | None = None) -> dict[str, Any]:
        """Empty until the run has ended. `values` stand in for the file's."""
        if values is None:
            values = self.read(run.summary, {}, ["status"]) if os.path.lexists(run.summary) else {}
        needed = ("steps", "tokens", "val_loss", "tokens_per_second") * (values.get("status") == "finished")
        values = self.sound(run.summary, values, _SUMMARY | _metric_shapes(self.metrics(run)), needed)
        if "verdict" in values:
            values["verdict"] = self.sound(
                run.summary, values["verdict"], dict.fromkeys(("trained", "held_out"), _JUDGED), ()
            )
            values.setdefault("run", str(run.path))
        return values

    def __str__(self) -> str:
        faults = "; ".join(f"{path} {' and '.join(own[:3])}" for path, own in self.notes.items())
        return faults and f"{faults}. The rest is shown. Restore the run from a copy to see it all."

    def warn(self) -> None:
        if self.notes:
            log.warning("%s", self)


@dataclass(frozen=True, kw_only=True)
class RunView:
    """Any key may be absent. Those that are shown have their right shapes."""

    run: RunFolder
    status: str  # the summary's, or `in progress`, `crashed`, or `unknown` if the summary is damaged
    record: dict[str, Any]
    plan: dict[str, Any]
    metrics: list[Metric]
    summary: dict[str, Any]
    rows: list[dict[str, Any]]
    samples: list[dict[str, Any]]

    @classmethod
    def of(cls, run: RunFolder, damage: Damage) -> Self:
        summary = damage.summary(run)
        metrics = damage.metrics(run)
        return cls(
            run=run,
            status=summary.get("status") or unrecorded_status(run),
            record=damage.read(run.path / "run.json", _RECORD),
            plan=damage.read(run.path / "plan.json", _PLAN),
            metrics=metrics,
            summary=summary,
            rows=damage.rows(run.metrics, _ROW | _metric_shapes(metrics), ("step",)),
            samples=damage.rows(run.samples, _SAMPLE, ("step", "text")),
        )

    @property
    def settings(self) -> dict[str, Any]:
        settled = flatten(self.record.get("settled", {}))
        return {key: value for key, value in settled.items() if key not in COMMAND_KEYS}

    def series(self, x: str, y: str) -> tuple[list[float], list[float]]:
        rows = [row for row in self.rows if row.get(x) is not None and row.get(y) is not None]
        return [row[x] for row in rows], [row[y] for row in rows]

    def latest(self, key: str) -> Any:
        """From the summary, or else from the last row that has it."""
        rows = (self.summary, *reversed(self.rows))
        return next((row[key] for row in rows if row.get(key) is not None), None)

    def command(self, verb: Verb) -> str:
        """That repeats the run. What the user's own config files set is spelled out, so it needs none."""
        if not self.record.keys() >= {"overrides", "requested"}:
            return "The command is not known, since run.json is damaged."
        words = []
        for override in self.record["overrides"]:
            word, key = unquote(override), key_name(override)
            own_file = key in verb.groups and not (CONF_DIR / f"{word.replace('=', '/', 1)}.yaml").exists()
            for_this_command = key in COMMAND_KEYS or key.startswith("hydra") or word == "checkpoint.upload="
            if not (own_file or for_this_command):
                words.append(word)
        with suppress(UserError):
            known = flatten(asdict(compose(verb, words).config))
            wanted = flatten(as_released(self.record["requested"]))
            if "model" in verb.groups:
                sized = (*_SIZED_TO_THE_DEVICE, *["model.d_mlp"] * bool(wanted.get("train.max_time")))
                wanted |= {key: value for key, value in self.settings.items() if key in sized}
            for key, value in wanted.items():
                if key not in COMMAND_KEYS and (key not in known or value != known[key]):
                    shown = value if isinstance(value, float) else show(value)  # floats, unrounded
                    words.append(f"{'+' * (key not in known)}{key}={shown}")
        return shlex.join(["python", "-m", f"gptlab.{verb.name}", *words])


def unrecorded_status(run: RunFolder) -> str:
    return "in progress" if run.is_locked() else "unknown" if os.path.lexists(run.summary) else "crashed"
