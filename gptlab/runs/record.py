"""What a run is: `run.json`, and the `config.yaml` and `plan.json` that are written with it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from gptlab import __version__
from gptlab.config.options import parse
from gptlab.config.schema import DataConfig, TrainConfig
from gptlab.data.facts import FACTS, DataFacts
from gptlab.data.readers import RULES_VERSION
from gptlab.engine.execution import EXECUTION, Execution
from gptlab.errors import UserError, one_line
from gptlab.files import Serializer, read_versioned, write_json, write_text
from gptlab.planning.layout import LAYOUT, ONE_DEVICE, Layout
from gptlab.planning.settings import DECISION, Decision, Plan
from gptlab.runs.metrics import METRIC, Metric
from gptlab.runs.migrations import migrate_record
from gptlab.urls import redact

FORMAT_VERSION = 2
RECORD_FILE = "run.json"


@dataclass(frozen=True, kw_only=True)
class BaseRecord:
    """The pretrained model that a fine-tune began with."""

    name: str  # as it was given
    place: str  # on the Hub, or a folder
    revision: str | None
    digest: str | None  # of a folder's weights
    config: dict[str, Any] | None = None  # that folder's config.json
    template: str  # a phrase that says which chat template is used, and why
    plain: bool  # the examples were plain text, so prompts are not wrapped
    copied: bool = True  # whether a `base/` in the run's folder is its copy
    date: str | None = None  # what its chat template is given as today's date
    text_only: bool = False  # whether the parts for images and sound are left untrained
    adapter: dict[str, Any] | None = None  # peft's config of the adapter that the run continues
    adapter_place: str | None = None  # the folder with that adapter's first weights
    vocab_size: int | None = None  # its embeddings are resized to this many rows
    trained_tokens: Sequence[int] = ()  # ids that the base never learned, and the run trains
    experts_in_4_bits: bool = False  # whether QLoRA quantizes any experts that it has


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    """All that resuming needs to know. Both configs are plain values, without credentials."""

    id: str
    requested: dict[str, Any]  # as it was asked for
    settled: dict[str, Any]  # with the plan's choices in place of `auto`
    data: DataFacts
    overrides: Sequence[str] = ()
    decisions: Sequence[Decision] = ()
    device: str | None = None
    execution: Execution | None = None
    layout: Layout = ONE_DEVICE
    trial: bool = False
    init: str | None = None
    base: BaseRecord | None = None
    data_places: dict[str, str | None] = field(default_factory=dict)  # the data's paths, made absolute
    data_cache: str = ""
    reading_rules: int = 1  # the version of the rules by which its files became tokens
    earlier_fingerprint: str | None = None  # of its first tokens, if later reading rules changed them
    home: str | None = None  # the absolute folder in which its upload target was named
    unstamped_result: bool = False  # format 1 wrote a fine-tune's result with no mark of its run
    metrics: Sequence[Metric] = ()  # of its task

    @property
    def config(self) -> TrainConfig:
        """The settled config."""
        return parse(TrainConfig, self.settled)

    def unchanged_places(self, data: DataConfig) -> dict[str, Any]:
        """The stored absolute paths, for the keys of `data` that are still as the run was first given."""
        return {
            key: place
            for key, place in self.data_places.items()
            if getattr(data, key) == self.requested["data"][key]
        }

    def with_data(self, facts: DataFacts, cache: str) -> RunRecord:
        """The record once its data is found again. If new rules changed the data, the length still stays."""
        if self.reading_rules < RULES_VERSION and cache == self.data_cache:
            return self
        record = replace(self, data_cache=cache, reading_rules=RULES_VERSION)
        if facts.fingerprint == self.data.fingerprint:
            return record
        planned = replace(facts, train_tokens=self.data.train_tokens, examples=self.data.examples)
        return replace(record, data=planned, earlier_fingerprint=self.data.fingerprint)

    def following(self, plan: Plan, config: TrainConfig) -> RunRecord:
        """The record with the config as that plan settles it."""
        return replace(
            self,
            settled=redact(plan.resolve(config)),
            decisions=plan.decisions,
            device=plan.hardware.name,
            execution=plan.execution,
            layout=plan.layout,
            trial=plan.trial,
        )

    def save(self, folder: Path, plan: Plan | None) -> None:
        """Write all three files, so that they agree. `run.json` is last, since it makes the folder a run."""
        write_text(folder / "config.yaml", yaml.safe_dump(self.settled, sort_keys=False, allow_unicode=True))
        write_json(folder / "plan.json", plan.to_dict() if plan else {})
        write_json(folder / RECORD_FILE, self.to_dict())

    def to_dict(self) -> dict[str, Any]:
        return redact({**_RECORD.dump(self), "format_version": FORMAT_VERSION, "gptlab": __version__})

    @classmethod
    def read(cls, folder: Path) -> RunRecord:
        return cls.from_dict(read_versioned(folder / RECORD_FILE, FORMAT_VERSION), folder / RECORD_FILE)

    @classmethod
    def from_dict(cls, stored: dict[str, Any], path: Path) -> RunRecord:
        try:
            record = _RECORD.load(migrate_record(stored, path.parent))
            for config in (record.requested, record.settled):
                parse(TrainConfig, config)
            if bool(record.requested.get("base")) != bool(record.base):
                raise KeyError("base")
            if not (isinstance(record.id, str) and all(isinstance(word, str) for word in record.overrides)):
                raise TypeError
        except (KeyError, TypeError, AttributeError, ValueError, UserError) as error:
            cause = one_line(error) if isinstance(error, UserError) else "a part is missing or malformed"
            if cause.startswith("optim.name="):
                raise UserError(f"{path}: {cause} A rule of your own must be in RULES first.") from error
            raise UserError(f"{path} is damaged ({cause}). Restore it, or use another run.") from error
        return record


_RECORD = Serializer(
    RunRecord,
    "id init overrides requested settled device trial data_places data_cache home unstamped_result "
    "reading_rules earlier_fingerprint",
    base=Serializer(
        BaseRecord,
        "name place revision digest config template plain copied date text_only adapter adapter_place "
        "vocab_size trained_tokens experts_in_4_bits",
    ),
    data=FACTS,
    decisions=DECISION,
    execution=EXECUTION,
    layout=LAYOUT,
    metrics=METRIC,
)
