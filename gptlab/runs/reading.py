"""All that a run has written so far, whether it has ended, goes on or crashed. Nothing here imports torch."""

import logging
import os
import shlex
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from gptlab.config.compose import CONF_DIR, FINETUNE, TRAIN, compose
from gptlab.config.options import flatten, show
from gptlab.config.overrides import key_name, unquote
from gptlab.config.released import as_released
from gptlab.config.schema import COMMAND_KEYS
from gptlab.errors import UserError
from gptlab.files import NewerFormat, read_versioned
from gptlab.runs import shapes
from gptlab.runs.folder import FORMAT_VERSION, RunFolder
from gptlab.runs.journal import read_rows
from gptlab.runs.metrics import METRIC, Metric
from gptlab.runs.migrations import migrate_summary, stored_metrics
from gptlab.runs.record import FORMAT_VERSION as RECORD_VERSION
from gptlab.runs.record import RECORD_FILE
from gptlab.runs.shapes import Shapes, has_shape

log = logging.getLogger(__name__)

_SIDES = ("trained", "held_out", "test")
_OF_A_FINISHED_RUN = ("steps", "tokens", "val_loss", "tokens_per_second")
_LAST_ROWS_BYTES = 2**17  # about 250 rows


class Damage:
    """Reads stored files for display. It keeps what is sound, and notes what is not."""

    def __init__(self) -> None:
        self.notes: dict[Path, list[str]] = {}

    def note(self, path: Path, fault: str) -> None:
        if fault not in (faults := self.notes.setdefault(path, [])):
            faults.append(fault)

    def sound(
        self, path: Path, values: dict[str, Any], wanted: Shapes, needed: Iterable[str]
    ) -> dict[str, Any]:
        """The values that are not null and not of a wrong shape."""
        kept = {key: value for key, value in values.items() if value is not None}
        if wrong := [key for key in wanted if key in kept and not has_shape(kept[key], wanted[key])]:
            self.note(path, f"has a wrong value for {', '.join(wrong)}")
        if missing := [key for key in needed if key not in kept]:
            self.note(path, f"lacks {', '.join(missing)}")
        return {key: value for key, value in kept.items() if key not in wrong}

    def read(self, path: Path, wanted: Shapes, needed: Iterable[str] | None = None) -> dict[str, Any]:
        """A JSON file's sound values. Every wanted key is needed, unless `needed` names fewer."""
        try:
            values = read_versioned(path, RECORD_VERSION if path.name == RECORD_FILE else FORMAT_VERSION)
        except NewerFormat:
            raise
        except (UserError, RecursionError):
            self.note(path, "is damaged or unreadable" if os.path.lexists(path) else "is missing")
            return {}
        return self.sound(path, values, wanted, wanted if needed is None else needed)

    def rows(
        self, path: Path, wanted: Shapes, needed: tuple[str, ...], last_bytes: int | None = None
    ) -> list[dict[str, Any]]:
        try:
            rows = [self.sound(path, row, wanted, needed) for row in read_rows(path, last_bytes)]
        except (OSError, RecursionError):
            self.note(path, "is damaged or unreadable")
            return []
        return [row for row in rows if all(key in row for key in needed)]

    def metrics(self, run: RunFolder) -> list[Metric]:
        """The metrics of the run's task."""
        path = run.path / RECORD_FILE
        if not run.has_begun:
            return []
        with suppress(TypeError, AttributeError):
            metrics = [METRIC.load(stored) for stored in stored_metrics(self.read(path, {}))]
            if all(has_shape(METRIC.dump(metric), shapes.METRIC) for metric in metrics):
                return metrics
        self.note(path, "has a wrong value for metrics")
        return []

    def summary(self, run: RunFolder, values: dict[str, Any] | None = None) -> dict[str, Any]:
        """The summary, which is empty until the run has ended. `values` stand in for the file's."""
        if values is None:
            values = self.read(run.summary, {}, ["status"]) if os.path.lexists(run.summary) else {}
        needed = _OF_A_FINISHED_RUN if values.get("status") == "finished" else ()
        values = self.sound(
            run.summary, values, shapes.SUMMARY | shapes.of_metrics(self.metrics(run)), needed
        )
        if verdict := values.get("verdict"):
            side = shapes.SIDE if "format_version" in verdict else shapes.SIDE_IN_FORMAT_1
            values["verdict"] = self.sound(run.summary, verdict, dict.fromkeys(_SIDES, side), ())
            values["run"] = str(run.path)  # the folder may have moved
        return migrate_summary(values)

    def __str__(self) -> str:
        if not self.notes:
            return ""
        listed = "; ".join(f"{path} {' and '.join(faults[:3])}" for path, faults in self.notes.items())
        return f"{listed}. The rest is shown. Restore the run from a copy to see it all."

    def warn(self) -> None:
        if self.notes:
            log.warning("%s", self)


@dataclass(frozen=True, kw_only=True)
class RunView:
    """A run's files as plain values. Any key may be absent, but those that are shown have the right shape."""

    run: RunFolder
    status: str  # the summary's, or `in progress`, `crashed`, or `unknown` if the summary is damaged
    record: dict[str, Any]
    plan: dict[str, Any]
    metrics: list[Metric]
    summary: dict[str, Any]
    rows: list[dict[str, Any]]
    samples: list[dict[str, Any]]

    @classmethod
    def of(cls, run: RunFolder, damage: Damage, *, history: bool = True) -> Self:
        """Without `history`, it has no samples, and of an unfinished run only the last rows."""
        summary, metrics = damage.summary(run), damage.metrics(run)
        rows = []
        if history or summary.get("status") != "finished":
            last_bytes = None if history else _LAST_ROWS_BYTES
            rows = damage.rows(run.metrics, shapes.ROW | shapes.of_metrics(metrics), ("step",), last_bytes)
        return cls(
            run=run,
            status=summary.get("status") or unrecorded_status(run),
            record=damage.read(run.path / RECORD_FILE, shapes.RECORD),
            plan=damage.read(run.path / "plan.json", shapes.PLAN),
            metrics=metrics,
            summary=summary,
            rows=rows,
            samples=damage.rows(run.samples, shapes.SAMPLE, ("step", "text")) if history else [],
        )

    @property
    def settings(self) -> dict[str, Any]:
        settled = flatten(self.record.get("settled", {}))
        return {key: value for key, value in settled.items() if key not in COMMAND_KEYS}

    @property
    def base(self) -> str | None:
        """The model that a fine-tune began with, as it was named."""
        return self._first_setting("base")

    @property
    def data_name(self) -> str | None:
        return self._first_setting("data.path", "data.mix", "data.hub", "data.name")

    def _first_setting(self, *keys: str) -> str | None:
        settings = self.settings
        return next((str(settings[key]) for key in keys if settings.get(key)), None)

    def series(self, x: str, y: str) -> tuple[list[float], list[float]]:
        rows = [row for row in self.rows if row.get(x) is not None and row.get(y) is not None]
        return [row[x] for row in rows], [row[y] for row in rows]

    def latest(self, key: str) -> Any:
        """The value in the summary, or else in the last row that has it."""
        rows = (self.summary, *reversed(self.rows))
        return next((row[key] for row in rows if row.get(key) is not None), None)

    def command(self) -> str:
        """A command that repeats the run. It spells out what the user's files set, so it needs none."""
        if not self.record.keys() >= {"overrides", "requested"}:
            return "The command is not known, since run.json is damaged."
        verb = FINETUNE if self.record.get("base") else TRAIN
        words = []
        for override in self.record["overrides"]:
            word, key = unquote(override), key_name(override)
            is_users_file = (
                key in verb.groups and not (CONF_DIR / f"{word.replace('=', '/', 1)}.yaml").exists()
            )
            for_that_command = key in COMMAND_KEYS or key.startswith("hydra") or word == "checkpoint.upload="
            if not (is_users_file or for_that_command or "${" in word):  # values are spelled out below
                words.append(word)
        with suppress(UserError):
            from_words = flatten(asdict(compose(verb, words).config))
            wanted = flatten(as_released(self.record["requested"]))
            if "model" in verb.groups:
                # Left to `auto`, these would follow the device, and so change what is learned.
                sizes = ["model.n_layer", "model.d_model"]
                if wanted.get("train.max_time"):
                    sizes.append("model.d_mlp")
                wanted |= {key: value for key, value in self.settings.items() if key in sizes}
            for key, value in wanted.items():
                if key not in COMMAND_KEYS and (key not in from_words or value != from_words[key]):
                    shown = value if isinstance(value, float) else show(value)  # `show` would round a float
                    words.append(f"{key}={shown}" if key in from_words else f"+{key}={shown}")
        return shlex.join(["python", "-m", f"gptlab.{verb.name}", *words])


def unrecorded_status(run: RunFolder) -> str:
    """The status of a run whose summary gives none."""
    if run.is_locked():
        return "in progress"
    return "unknown" if os.path.lexists(run.summary) else "crashed"
