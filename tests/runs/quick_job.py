"""A stand-in for training, in a file of its own so that a job's process need not import torch."""

import os
import signal

from gptlab.errors import Interrupted, UserError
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
    summary = {
        "status": "finished",
        "val_loss": 1 + seed,
        "tokens_per_second": 1 + seed,
        "steps": os.getpid(),
    }
    RunFolder(claim_out(request.config.out)).write_summary(summary)
