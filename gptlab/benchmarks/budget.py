"""`suite=budget`: what the defaults make of a text and a time limit, beside those of the first release."""

import io
import math
import subprocess
import tarfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path
from typing import Any

from gptlab.benchmarks import texts
from gptlab.benchmarks.contest import Bench, Rows, gptlab_train, verdict
from gptlab.config.compose import CONF_DIR
from gptlab.errors import UserError
from gptlab.files import user_path

RELEASE = "82e78a5"
SMALL, MEDIUM, LARGE = 120_000, 1_000_000, 4_000_000  # in characters
BUDGETS, LARGE_BUDGET = (30, 90, 300), 150  # in seconds
MOST_RISE, LEAST_GAIN, LEAST_SPEEDUP = 0.005, 0.03, 1.6
_LIKELY_SPEEDUP, _GREATEST_SPEEDUP = 2.5, 4
_MEASURES = ("val_bits_per_byte", "command_seconds", "parameters", "epochs")


@dataclass
class Case:
    """One text. Its last tenth is a file of its own, so that every tokenizer is scored on the same bytes."""

    bench: Bench
    name: str
    text: str
    rows: Rows = field(default_factory=dict)

    def run(self, seconds: float | None, release: Path | None = None) -> dict[str, Any]:
        """Each has a cache of its own, so tokenizing counts too."""
        folder = self.bench.folder.absolute() / self.name.replace(", ", "-").replace(" ", "")
        folder.mkdir(exist_ok=True)
        cut, own = len(self.text) * 9 // 10, folder / str(len(self.rows))
        words = [f"data.path={texts.save_text(folder, self.text[:cut], 'train')}"]
        words += [f"data.val_path={texts.save_text(folder, self.text[cut:], 'val')}"]
        words += [f"train.max_time={seconds:g}s"] if seconds else []
        environment = {"GPTLAB_CACHE": str(own / "cache")}
        if release:
            environment |= {"PYTHONPATH": str(release), "PYTHONSAFEPATH": "1"}
        name = f"{RELEASE}, " * bool(release) + (f"{seconds:g} s" if seconds else "default length")
        contestant = {name: gptlab_train(*words)}
        self.rows |= self.bench.contest(contestant, str(own), environment=environment, measures=_MEASURES)
        return self.rows[name]


def run_budget(bench: Bench) -> dict[str, Any]:
    release, data = first_release(bench.config.release, bench.folder), bench.config.data
    code = texts.read_beginning(None, LARGE)
    sources = {"prose": (bench.text, texts.read_beginning(data.large_path, LARGE) if data.large_path else "")}
    sources["code"] = (code, code)
    cases, checks, notes = list[Case](), dict[str, bool](), list[str]()
    for kind, (text, large) in sources.items():
        for label, size, source in (("120 KB", SMALL, text), ("1 MB", MEDIUM, text), ("4 MB", LARGE, large)):
            if len(source) < size:
                key = "data.large_path" if size == LARGE else "data.path"
                notes.append(f"{label} of {kind} is left out. Give a {key} of that size.")
                continue
            cases.append(case := Case(bench, f"{kind}, {label}", source[:size]))
            checks |= _against_the_clock(case, release) if size == LARGE else _with_more_time(case)
            if size == SMALL:
                before, now = case.run(None, release), case.rows[f"{BUDGETS[-1]} s"]
                gain = 1 - now["val_bits_per_byte"] / before["val_bits_per_byte"]
                line = f"{case.name}: the longest run is {gain:.1%} below {RELEASE}'s default run"
                checks[f"{line} (target: {LEAST_GAIN:.0%})"] = gain >= LEAST_GAIN
    return {"tables": {case.name: case.rows for case in cases}, **verdict(checks, notes)}


def _with_more_time(case: Case) -> dict[str, bool]:
    rise = worst_rise({seconds: case.run(seconds)["val_bits_per_byte"] for seconds in BUDGETS})
    line = f"{case.name}: more time changes bits per byte by {rise:+.1%} at worst (target: {MOST_RISE:+.1%})"
    return {line: rise <= MOST_RISE}


def worst_rise(by_seconds: Mapping[int, float]) -> float:
    return max(by_seconds[more] / by_seconds[less] - 1 for less, more in combinations(sorted(by_seconds), 2))


def _against_the_clock(case: Case, release: Path) -> dict[str, bool]:
    """Two limits are tried, so the ratio is a lower bound."""
    before = case.run(LARGE_BUDGET, release)

    def speedup(aim: float) -> float:
        now = case.run(math.floor(10 * before["command_seconds"] / aim) / 10)
        reached = now["val_bits_per_byte"] <= before["val_bits_per_byte"]
        return reached * before["command_seconds"] / now["command_seconds"]

    ratio = speedup(_LIKELY_SPEEDUP)
    ratio = max(ratio, speedup(_GREATEST_SPEEDUP if ratio else LEAST_SPEEDUP))
    found = f"{ratio:.1f}× sooner" if ratio else "in neither run"
    line = f"{case.name}: the command reaches {RELEASE}'s bits per byte {found} (target: {LEAST_SPEEDUP}×)"
    return {line: ratio >= LEAST_SPEEDUP}


def first_release(given: str | None, folder: Path) -> Path:
    """Its source: where the user has it, or from this clone's own history."""
    if given:
        if not ((path := user_path(given).absolute()) / "gptlab/train.py").is_file():
            raise UserError(f"release={given} has no gptlab/train.py. Give a checkout of {RELEASE}.")
        return path
    words = ["git", "-C", str(CONF_DIR.parent), "archive", RELEASE, "gptlab", "conf"]
    try:
        archive = subprocess.run(words, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        raise UserError(
            f"suite=budget runs commit {RELEASE} too, and git finds none here. Give its checkout as release=."
        ) from error
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        for member in filter(tarfile.TarInfo.isfile, files):
            (path := folder / RELEASE / member.name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(files.extractfile(member).read())  # type: ignore[union-attr]
    return (folder / RELEASE).absolute()
