"""`suite=faults`: kill a run at random moments, and see that every resume ends as the unbroken run does."""

import logging
import multiprocessing
import os
import random
import shutil
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from gptlab.benchmarks.contest import Bench, verdict
from gptlab.benchmarks.texts import save_text, stand_in_text
from gptlab.config.compose import TRAIN, compose
from gptlab.config.output import show_messages
from gptlab.errors import GptlabError
from gptlab.reporting.data import data_in_view
from gptlab.runs.folder import RunFolder
from gptlab.runs.index import CheckpointIndex
from gptlab.runs.journal import read_rows
from gptlab.runs.loading import load_checkpoint
from gptlab.runs.resume import find_start
from gptlab.training.run import fit, launch

log = logging.getLogger(__name__)

# Dropout, uneven accumulation, a worker, several epochs, and saves between logged rows.
RECIPE = (
    *("gpu=cpu", "gpu.compile=false", "gpu.batch_size=3"),
    *("model.n_layer=2", "model.d_model=64", "model.dropout=0.1"),
    *("data.workers=1", "data.preload=false", "train.seq_len=32", "train.batch_size=8", "train.max_steps=60"),
    *("train.log_every=2", "train.val_every=25", "train.sample_tokens=8", "checkpoint.every_steps=3"),
)
_EXACT_COLUMNS = ("step", "tokens", "train_loss", "val_loss", "lr", "grad_norm")
_SIGNALS = ("kill", "kill during a save", "kill", "kill during a save", "SIGTERM", "SIGINT")
_LONGEST_SECONDS = 300


def _train(words: Sequence[str], output: Path) -> None:
    if sys.platform != "win32":
        os.setpgid(0, 0)
    with output.open("w", encoding="utf-8") as sys.stdout:
        sys.stderr = sys.stdout
        show_messages()
        try:
            with find_start(compose(TRAIN, words)) as start:
                fit(launch(start, data_in_view(start)))
        except KeyboardInterrupt:
            pass
        except Exception:
            log.exception("The run failed.")
            sys.exit(1)


def outcome(run: RunFolder) -> dict[str, Any]:
    """Everything in which a resumed run must equal the unbroken one, bit for bit."""
    checkpoint = load_checkpoint(CheckpointIndex(run.checkpoints))[1]
    states = checkpoint["optimizer_states"][0]["state"].values()
    moments = [moment for state in states for moment in state.values()]
    return {
        "weights": torch.cat([tensor.flatten() for tensor in checkpoint["state_dict"].values()]).tolist(),
        "optimizer": torch.cat([tensor.flatten() for tensor in moments]).tolist(),
        "rows": [{key: row.get(key) for key in _EXACT_COLUMNS} for row in read_rows(run.metrics)],
        "samples": read_rows(run.samples),
        "val_loss": (run.finished_summary() or {}).get("val_loss"),
    }


def _attempt(text: Path, run: RunFolder, fault: str | None = None, delay: float = 0) -> str:
    """Train or resume, with the fault after `delay` seconds.

    Returns `finished`, `killed`, `killed during a save` or `signalled`.
    """
    # Forked from a server that has done the imports, a process starts in a moment, not in seconds.
    context: Any = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
    if sys.platform != "win32":
        context.set_forkserver_preload([__name__])
    words, output = [f"data.path={text}", f"out={run.path}", "resume=auto"], text.with_name("output.txt")
    process = context.Process(target=_train, args=([*RECIPE, *words], output))
    process.start()
    process.join(delay if fault else _LONGEST_SECONDS)
    writing = f".step-*.{process.pid}.partial"
    while fault == "kill during a save" and process.is_alive() and not any(run.checkpoints.glob(writing)):
        time.sleep(0.0005)
    if process.exitcode == 1 or (fault is None and process.is_alive()):
        process.kill()
        raise GptlabError(f"A resumed run failed:\n{output.read_text(encoding='utf-8')[-2000:]}")
    if not process.is_alive():
        return "finished"
    if fault in ("SIGTERM", "SIGINT") and sys.platform != "win32":
        try:
            os.killpg(process.pid, getattr(signal, fault))
        except ProcessLookupError:  # it has no group of its own yet
            process.kill()
        process.join(_LONGEST_SECONDS)
        return "signalled"
    process.kill()  # its worker lives on for a moment, as after a real kill
    process.join()
    return "killed during a save" if any(run.checkpoints.glob(writing)) else "killed"


def run_faults(bench: Bench) -> dict[str, Any]:
    folder, kills, rng = bench.folder, bench.config.kills, random.Random(0)
    text, unbroken = save_text(folder, stand_in_text(6000, 60)), RunFolder(folder / "unbroken")
    _attempt(text, RunFolder(folder / "warm-up"))
    started = time.perf_counter()
    _attempt(text, unbroken)
    seconds, expected = time.perf_counter() - started, outcome(unbroken)

    counts = dict.fromkeys(("killed", "killed during a save", "signalled"), 0)
    runs, differing = 0, []
    while (kills_done := counts["killed"] + counts["killed during a save"]) < kills:
        run, runs = RunFolder(folder / f"broken-{runs}"), runs + 1
        while kills_done < kills:
            ended = _attempt(text, run, rng.choice(_SIGNALS), rng.uniform(0, 0.6 * seconds))
            if ended == "finished":
                break
            counts[ended] += 1
            if ended != "signalled":
                kills_done += 1
        _attempt(text, run)
        if wrong := [part for part, value in outcome(run).items() if value != expected[part]]:
            differing.append({"run": str(run.path), "differs_in": wrong})
        else:
            shutil.rmtree(run.path)
        log.info("%d of %d kills, in %d runs", kills_done, kills, runs)
    line = f"After {kills_done} kills ({counts['killed during a save']} during a save) and "
    line += f"{counts['signalled']} signals, "
    line += f"{runs - len(differing)} of {runs} runs ended identical to the unbroken run"
    tables = {"Faults": {kind: {"count": count} for kind, count in counts.items()}}
    judged = verdict({f"{line} (target: all)": not differing})
    return {"tables": tables, "faults": counts, "runs": runs, "differing": differing, **judged}
