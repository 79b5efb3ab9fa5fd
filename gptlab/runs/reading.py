"""All that a run has written so far, whether it has ended, goes on or crashed. Nothing here imports torch."""

import shlex
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any, Self

from gptlab.config.arguments import key_name, unquote
from gptlab.config.compose import CONF_DIR, FINETUNE, TRAIN, compose
from gptlab.config.options import flatten, show
from gptlab.errors import UserError
from gptlab.files import read_versioned
from gptlab.runs.folder import FORMAT_VERSION, RunFolder
from gptlab.runs.journal import read_rows
from gptlab.runs.settings import COMMAND_KEYS

# Left to `auto`, these would follow the device, and with them what is learned.
_SIZED_TO_THE_DEVICE = ("model.n_layer", "model.d_model")


@dataclass(frozen=True, kw_only=True)
class RunView:
    run: RunFolder
    status: str  # the summary's, or `in progress`, or `crashed`
    record: dict[str, Any]
    plan: dict[str, Any]
    summary: dict[str, Any]  # empty until the run has ended
    rows: list[dict[str, Any]]
    samples: list[dict[str, Any]]

    @classmethod
    def of(cls, run: RunFolder) -> Self:
        def stored(name: str) -> dict[str, Any]:
            return read_versioned(run.path / name, FORMAT_VERSION) if (run.path / name).exists() else {}

        summary = stored("summary.json")
        return cls(
            run=run,
            status=summary.get("status") or ("in progress" if run.is_locked() else "crashed"),
            record=run.record(),
            plan=stored("plan.json"),
            summary=summary,
            rows=read_rows(run.metrics),
            samples=read_rows(run.samples),
        )

    @property
    def settings(self) -> dict[str, Any]:
        return {
            key: value for key, value in flatten(self.record["settled"]).items() if key not in COMMAND_KEYS
        }

    def series(self, x: str, y: str) -> tuple[list[float], list[float]]:
        rows = [row for row in self.rows if row.get(x) is not None and row.get(y) is not None]
        return [row[x] for row in rows], [row[y] for row in rows]

    def latest(self, key: str) -> Any:
        """From the summary, or else from the last row that has it."""
        rows = (self.summary, *reversed(self.rows))
        return next((row[key] for row in rows if row.get(key) is not None), None)

    def command(self) -> str:
        """That repeats the run. What the user's own config files set is spelled out, so it needs none."""
        verb, words = FINETUNE if self.record.get("base") else TRAIN, []
        for override in self.record["overrides"]:
            word, key = unquote(override), key_name(override)
            own_file = key in verb.groups and not (CONF_DIR / f"{word.replace('=', '/', 1)}.yaml").exists()
            if not (
                own_file or key in COMMAND_KEYS or key.startswith("hydra") or word == "checkpoint.upload="
            ):
                words.append(word)
        with suppress(UserError):
            known = flatten(asdict(compose(verb, words).config))
            wanted = flatten(self.record["requested"])
            wanted |= {key: self.settings[key] for key in _SIZED_TO_THE_DEVICE if verb is TRAIN}
            for key, value in wanted.items():
                if key not in COMMAND_KEYS and (key not in known or value != known[key]):
                    shown = value if isinstance(value, float) else show(value)  # floats, unrounded
                    words.append(f"{'+' * (key not in known)}{key}={shown}")
        return shlex.join(["python", "-m", f"gptlab.{verb.name}", *words])
