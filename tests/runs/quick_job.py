"""A stand-in for training, in a file of its own so that a job's process need not import torch."""

import os
import signal
import time

from gptlab.errors import Interrupted, UserError
from gptlab.processes import catching_stop_signals
from gptlab.runs.folder import RunFolder, claim_out


def quick_job(request, **_):
    seed = request.config.train.seed
    if seed == 1:
        raise UserError("a mistake")
    if seed == 2:
        raise ValueError("a fault")
    if seed == 3:
        os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
    if seed == 4:
        raise Interrupted("stopped", signal.SIGINT)
    if seed > 100:
        _signal_the_sweep(seed - 100, RunFolder(claim_out(request.config.out)))
    summary = {
        "status": "finished",
        "val_loss": 1 + seed,
        "tokens_per_second": 1 + seed,
        "steps": os.getpid(),
    }
    RunFolder(claim_out(request.config.out)).write_summary(summary)


def _signal_the_sweep(number, run):
    """Then save and stop, when the sweep passes the signal on or some seconds have gone by."""
    with catching_stop_signals(lambda _: None) as received:
        os.kill(os.getppid(), number)
        for _ in range(300):
            time.sleep(0 if received else 0.01)
        run.write_summary({"status": "interrupted", "steps": len(received)})
    raise Interrupted("saved", signal.SIGTERM)
