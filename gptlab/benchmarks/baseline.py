"""`suite=baseline`: the time that gptlab's CPU recipe takes to match the plain loop's loss."""

import logging
from pathlib import Path
from typing import Any

from gptlab.benchmarks.contest import gptlab_train, plain_loop, run_contest
from gptlab.config.compose import TRAIN, compose
from gptlab.config.schema import DataConfig
from gptlab.data.documents import Documents
from gptlab.data.download import DownloadError
from gptlab.data.readers.reading import Tally
from gptlab.data.sources import find_corpus
from gptlab.errors import UserError
from gptlab.files import write_text

log = logging.getLogger(__name__)

TARGET_RATIO = 4
MOST_CHARACTERS, FEWEST_CHARACTERS = 1_200_000, 10_000


def read_text(path: str | None) -> tuple[str, str]:
    """The name of the text, and as much of it as the two recipes are meant for."""
    try:
        corpus = find_corpus(
            DataConfig(path=path) if path else compose(TRAIN, ["data=shakespeare"]).config.data
        )
    except DownloadError as error:
        log.warning("%s Python's standard library stands in for it.", error)
        corpus = find_corpus(DataConfig())
    text = ""
    for _, piece in Documents(corpus.sources[0], Tally()):
        text += piece
        if len(text) > MOST_CHARACTERS:
            log.info("Using the first %s characters of %s.", f"{MOST_CHARACTERS:,}", corpus.name)
            break
    if len(text) < FEWEST_CHARACTERS:
        raise UserError(
            f"{corpus.name} has {len(text):,} characters, too few to compare on. Give about a million."
        )
    return corpus.name, text[:MOST_CHARACTERS]


def run_baseline(name: str, text: str, repeats: int, folder: Path) -> dict[str, Any]:
    path = folder / "text.txt"
    write_text(path, text)
    contestants = {
        "plain loop": plain_loop(text_path=str(path)),
        "gptlab": gptlab_train("experiment=shakespeare_cpu", "gpu=cpu", f"data.path={path}"),
    }
    results = run_contest(contestants, repeats, folder)
    return {"text": name, "contestants": results, **compare(results["plain loop"], results["gptlab"])}


def compare(plain: dict[str, Any], ours: dict[str, Any]) -> dict[str, Any]:
    ratio = plain["train_seconds"] / ours["train_seconds"]
    reached = ours["val_loss"] <= plain["val_loss"]
    met = reached and ratio >= TARGET_RATIO
    command_ratio = plain["command_seconds"] / ours["command_seconds"]
    verdict = (
        f"gptlab {'reached' if reached else 'did NOT reach'} the plain loop's loss, with {ratio:.1f}× less "
        f"training time ({command_ratio:.1f}× less for the whole command). The target, that loss with "
        f"{TARGET_RATIO}× less training time, is {'met' if met else 'MISSED'}."
    )
    return {
        "training_time_ratio": ratio,
        "command_time_ratio": command_ratio,
        "target_met": met,
        "verdict": verdict,
    }
