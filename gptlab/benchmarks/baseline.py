"""`suite=baseline`: the time that gptlab's CPU recipe takes to match the plain loop's loss."""

import logging
from pathlib import Path
from typing import Any

from gptlab.benchmarks.contest import ask, gptlab_train, plain_loop, probe, run_contest, verdict
from gptlab.benchmarks.texts import save_text
from gptlab.config.compose import TRAIN, compose

log = logging.getLogger(__name__)

RECIPE = ("experiment=shakespeare_cpu", "gpu=cpu")
TARGETS = {True: (15, 6), False: (10, 5)}  # in training and for the command, by whether bf16 is native
_LONGEST = 3  # of the runs that are tried, in the recipe's own lengths


def run_baseline(name: str, text: str, repeats: int, folder: Path, *, native_bf16: bool) -> dict[str, Any]:
    path = save_text(folder, text)
    plain, words = plain_loop(text_path=str(path)), [*RECIPE, f"data.path={path}"]
    log.info("Running the plain loop, for its loss")
    first = ask(plain)
    log.info("Searching for the shortest run that reaches %.3f", first["val_loss"])
    most_steps = round(_LONGEST * (compose(TRAIN, words).config.train.max_steps or 0))
    steps = ask(probe("shortest", words=words, target=first["val_loss"], most_steps=most_steps))["steps"]
    contestants = {
        "plain loop": plain,
        "gptlab": gptlab_train(*words, f"train.max_steps={steps}"),
        "gptlab, default length": gptlab_train(*words),
    }
    results = run_contest(contestants, repeats, folder, begun={"plain loop": first})
    judged = compare(results["plain loop"], results["gptlab"], native_bf16=native_bf16)
    return {"text": name, "steps": steps, "contestants": results, **judged}


def compare(plain: dict[str, Any], ours: dict[str, Any], *, native_bf16: bool) -> dict[str, Any]:
    training, command = (plain[key] / ours[key] for key in ("train_seconds", "command_seconds"))
    for_training, for_command = TARGETS[native_bf16]
    checks = {
        f"gptlab ends at {ours['val_loss']:.3f} (target: the plain loop's {plain['val_loss']:.3f})": (
            ours["val_loss"] <= plain["val_loss"]
        ),
        f"It trains for {training:.1f}× less time (target: {for_training}×)": training >= for_training,
        f"Its whole command takes {command:.1f}× less (target: {for_command}×)": command >= for_command,
    }
    return {"training_time_ratio": training, "command_time_ratio": command, **verdict(checks)}
